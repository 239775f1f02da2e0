"""Finds the classes and functions in Python sources that could be the agent. The sources are parsed, and not run."""

import ast
import re
from collections.abc import Iterator, Mapping
from pathlib import PurePosixPath
from typing import NamedTuple

from gridarena.plugins.errors import CheckpointError, EntryPointNeeded, OptionError, suggest_name
from gridarena.plugins.loaders.allow_lists import is_action_method_name

_SUPPLIED_PARAMETERS = ("reward", "info", "epsilon", "eps")


class EntryPoint(NamedTuple):
    path: str
    """The source's path in the upload."""
    name: str
    """The class or function."""
    method: str | None = None

    def __str__(self) -> str:
        module = _get_module_name(self.path)
        prefix = f"{module}:" if re.fullmatch(r"[\w.-]{1,120}", module) else ""
        return prefix + ".".join(filter(None, [self.name, self.method]))


class _Definition(NamedTuple):
    path: str
    node: ast.ClassDef | ast.FunctionDef


def find_entry_point(sources: Mapping[str, bytes]) -> EntryPoint | None:
    """Return the only candidate, or None if there is none. Raises `EntryPointNeeded` if there are several."""
    candidates = list_entry_points(sources)
    return _select_entry_point(candidates) if candidates else None


def resolve_entry_point(text: str, sources: Mapping[str, bytes]) -> EntryPoint:
    """Return what the option `entry_point` names. With one source, its module may have any name."""
    module, _, target = text.rpartition(":")
    name, _, method = target.partition(".")
    if module and len(sources) > 1:
        sources = _select_module(module, sources)
    candidates = list_entry_points(sources)
    paths = list(dict.fromkeys(path for path, node in _iter_definitions(sources) if node.name == name))
    if not paths and not method and (matches := [entry for entry in candidates if entry.method == name]):
        return _select_entry_point(matches)
    # A name that is imported or assigned has no definition, and is looked up when the module has run.
    paths = paths or (list(sources) if len(sources) == 1 else [])
    if not paths:
        hint = suggest_name(name, [node.name for _, node in _iter_definitions(sources)])
        raise OptionError(f"Option entry_point names {name}, which no .py file defines.{hint}")
    matches = [entry for entry in candidates if entry.name == name and not method]
    return _select_entry_point(matches or [EntryPoint(path, name, method or None) for path in paths])


def list_entry_points(sources: Mapping[str, bytes]) -> list[EntryPoint]:
    """Return each action method and action function, except those of the parts that another candidate uses."""
    definitions = list(_iter_definitions(sources))
    classes = {node.name: node for _, node in definitions if isinstance(node, ast.ClassDef)}
    candidates: list[tuple[_Definition, list[str | None]]] = []
    for definition in definitions:
        if isinstance(node := definition.node, ast.ClassDef):
            if methods := _list_action_methods(node, classes):
                candidates.append((definition, [*methods]))
        elif _is_action_function(node, is_method=False):
            candidates.append((definition, [None]))
    used_names = {name for (_, node), _ in candidates for name in _list_used_names(node)}
    agents = [
        (definition, methods)
        for definition, methods in candidates
        if not (definition.node.name in used_names and _may_be_part(definition.node, methods, classes))
    ]
    return [EntryPoint(path, node.name, method) for (path, node), methods in agents or candidates for method in methods]


def is_abstract_class(sources: Mapping[str, bytes], name: str) -> bool:
    """Whether the class `name` has subclasses, and only they implement its action methods."""
    nodes = [node for _, node in _iter_definitions(sources)]
    statements = [statement for node in nodes if node.name == name for statement in node.body]
    methods = [node for node in statements if isinstance(node, ast.FunctionDef) and is_action_method_name(node.name)]
    return bool(methods) and all(map(_is_abstract, methods)) and any(name in _list_base_names(node) for node in nodes)


def _select_entry_point(candidates: list[EntryPoint]) -> EntryPoint:
    if len(candidates) == 1:
        return candidates[0]
    names = list(map(str, candidates))
    if len(set(names)) < len(names):
        paths = " and ".join(dict.fromkeys(entry.path for entry in candidates))
        raise CheckpointError(f"{paths:.300} define the same agent. Leave out all but one of them.")
    raise EntryPointNeeded("This code is not scored, because several parts of it could be the agent.", names)


def _get_module_name(path: str) -> str:
    return path.removesuffix(".py").replace("/", ".")


def _select_module(module: str, sources: Mapping[str, bytes]) -> dict[str, bytes]:
    name = _get_module_name(module)
    paths = [path for path in sources if _get_module_name(path) == name]
    paths = paths or [path for path in sources if _get_module_name(path).endswith(f".{name}")]
    if not paths:
        hint = suggest_name(name, [PurePosixPath(path).stem for path in sources])
        raise OptionError(f"Option entry_point names the module {module}, and there is no such .py file.{hint}")
    return {path: sources[path] for path in paths}


def _iter_definitions(sources: Mapping[str, bytes]) -> Iterator[_Definition]:
    for path, source in sources.items():
        try:
            statements = ast.parse(source).body
        except SyntaxError, ValueError, RecursionError:  # The import reports it, if the agent needs this file.
            continue
        # A script that was a notebook may define a name several times, and the last definition counts.
        nodes = {node.name: node for node in statements if isinstance(node, ast.ClassDef | ast.FunctionDef)}
        yield from (_Definition(path, node) for node in nodes.values())


def _list_ancestors(node: ast.ClassDef, classes: Mapping[str, ast.ClassDef]) -> list[ast.ClassDef]:
    """Return `node` and its base classes in the sources, nearest first."""
    ancestors = [node]
    for ancestor in ancestors:
        bases = [classes[name] for name in _list_base_names(ancestor) if name in classes]
        ancestors += [base for base in bases if base not in ancestors]
    return ancestors


def _list_base_names(node: ast.AST) -> list[str]:
    return [ast.unparse(base).rpartition(".")[2] for base in getattr(node, "bases", ())]


def _list_action_methods(node: ast.ClassDef, classes: Mapping[str, ast.ClassDef]) -> list[str]:
    statements = [statement for ancestor in reversed(_list_ancestors(node, classes)) for statement in ancestor.body]
    methods = {statement.name: statement for statement in statements if isinstance(statement, ast.FunctionDef)}
    return [name for name, method in methods.items() if _is_action_function(method, is_method=True)]


def _is_action_function(node: ast.FunctionDef, *, is_method: bool) -> bool:
    if not is_action_method_name(node.name) or _is_abstract(node):
        return False
    has_self = is_method and "staticmethod" not in map(ast.unparse, node.decorator_list)
    parameters = [parameter.arg for parameter in [*node.args.posonlyargs, *node.args.args]]
    # An action wrapper, a noise process or an environment takes an action, and not an observation.
    if len(parameters) <= has_self or parameters[has_self] in ("action", "actions"):
        return False
    # A function such as choose_action(q_table, state) is a helper, since it cannot be called with an observation.
    required = parameters[1 : len(parameters) - len(node.args.defaults)]
    return is_method or all(name in _SUPPLIED_PARAMETERS for name in required)


def _is_abstract(node: ast.FunctionDef) -> bool:
    """Whether the body has only a docstring, `pass`, `...` or `raise`."""
    return all(
        isinstance(statement, ast.Pass | ast.Raise)
        or (isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant))
        for statement in node.body
    )


def _list_used_names(node: ast.ClassDef | ast.FunctionDef) -> set[str]:
    children = [child for statement in node.body for child in ast.walk(statement)]
    names = {child.id for child in children if isinstance(child, ast.Name)}
    return (names | {child.attr for child in children if isinstance(child, ast.Attribute)}) - {node.name}


def _may_be_part(node: ast.AST, methods: list[str | None], classes: Mapping[str, ast.ClassDef]) -> bool:
    """Whether it is a function, a network or an estimator. One agent that uses another leaves the choice open."""
    if not isinstance(node, ast.ClassDef) or methods == ["predict"]:
        return True
    return any("Module" in _list_base_names(ancestor) for ancestor in _list_ancestors(node, classes))
