"""Loads an agent's `.py` file: alone, beside one file of weights, or zipped with its dependencies."""

import contextlib
import importlib.machinery
import importlib.util
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath
from types import ModuleType
from typing import Any

from gridarena.plugins.api import Policy, Setup
from gridarena.plugins.checkpoint import LINE_START, Checkpoint, is_python_source
from gridarena.plugins.errors import CheckpointError, EntryPointNeeded, OptionError, suggest_name
from gridarena.plugins.loaders.archives import has_archive_members, open_archive
from gridarena.plugins.loaders.entry_points import EntryPoint, find_entry_point, is_abstract_class, resolve_entry_point
from gridarena.plugins.loaders.simple_agents import (
    bind_constructor,
    can_bind_arguments,
    create_simple_policy,
    list_action_methods,
)
from gridarena.plugins.loaders.untrained import (
    DataFiles,
    describe_missing_weights,
    has_same_weights,
    reject_missing_weights,
)
from gridarena.plugins.randomness import install_seeded_entropy, seed_everything

_DEFINES_AGENT = re.compile(LINE_START + rb"(?:class[ \t]+Agent\b|Agent[ \t]*=)")
_DEFINES_POLICY = re.compile(LINE_START + rb"class[ \t]+\w+[ \t]*\([^)]*\bPolicy\b")
_CONTRACT = (
    "It must define a class with a method act(self, observation) that returns an action, or one subclass of "
    "gridarena.Policy. For a method or a function of another name, give the option entry_point=module:Class.method."
)
_agent_import_paths: list[str] = []


def recognise(checkpoint: Checkpoint) -> bool:
    if any(map(is_python_source, checkpoint.files.values())):
        return True
    # TorchScript keeps its code in .py files too.
    sources = {} if has_archive_members(checkpoint, "constants.pkl") else _read_zipped_sources(checkpoint)
    is_sb3_model = bool(sources) and has_archive_members(checkpoint, "data", "policy.pth")
    return bool(_find_entry_files(sources) if is_sb3_model else sources)


def load(checkpoint: Checkpoint, setup: Setup) -> Policy:
    sources, paths_by_name = _unpack(checkpoint)
    entry = _select_entry_point(checkpoint.name, sources, setup.options.entry_point)
    main, paths = paths_by_name[entry.path], paths_by_name.values()
    files = DataFiles(main, paths)
    for file_name in checkpoint.files:
        if path := paths_by_name.get(Path(file_name).name):
            checkpoint.use(file_name, partial(files.was_opened, path))
    if checkpoint.head.startswith(b"PK") and files.weight_names and len(checkpoint.files) == 1:
        checkpoint.use(checkpoint.name, files.was_any_opened)
    root = main.parents[len(PurePosixPath(entry.path).parts) - 1]
    common_directory = Path(os.path.commonpath([path.parent for path in paths]))
    # Weights are opened relative to the agent's directory, unless that contains only code.
    has_data = any(path.suffix != ".py" and path.is_relative_to(main.parent) for path in paths)
    directory = main.parent if has_data else common_directory
    _prepend_import_paths([main.parent, common_directory, root])
    module = _create_module(main)
    script_context = _ScriptContext(module, main, directory)
    if checkpoint.is_confined:
        install_seeded_entropy()
    with script_context, _report_missing_files():
        seed_everything(0)
        module.__spec__.loader.exec_module(module)
        policy = _build_policy(module, entry, setup, files, sources[entry.path])
    if checkpoint.is_confined:
        script_context.__enter__()  # The process serves only this agent.
    else:
        policy.call_context = script_context
    return policy


def _build_policy(module: ModuleType, entry: EntryPoint, setup: Setup, files: DataFiles, source: bytes) -> Policy:
    agent, shared = _get_agent(module, entry), _list_module_level_objects()
    if _is_policy(agent):
        policy: Policy = bind_constructor(agent, setup)()
        policy.rng_roots = shared
        return policy
    is_factory = isinstance(agent, type) or entry.name == "Agent"
    construct = bind_constructor(agent, setup) if is_factory else lambda: agent

    def build() -> Any:
        with _report_missing_files():
            return construct()

    if isinstance(agent, type):
        _check_module_instances(module, agent, entry, files, build)
    create_policy = partial(
        create_simple_policy, agent, replace(setup, options=replace(setup.options, entry_point=None)), shared=shared
    )
    # `Agent().act` is written for GridArena. Any other code is written for training, and may be untrained or explore.
    has_act = entry.method == "act" or (not entry.method and (hasattr(agent, "act") or not _has_methods(agent)))
    if entry.name == "Agent" and has_act and can_bind_arguments(agent, 0):
        method = entry.method if isinstance(agent, type) else "act"
        return create_policy(method=method, rebuild=build, checks_exploration=False)
    context = partial(reject_missing_weights, files, describe_missing_weights(files, source, build, shared))
    return create_policy(method=entry.method, rebuild=build if is_factory else None, first_step_context=context)


def _check_module_instances(
    module: ModuleType, agent_class: type, entry: EntryPoint, files: DataFiles, build: Callable[[], Any]
) -> None:
    """Raise `EntryPointNeeded` if `module` has instances of `agent_class`, and `build` lacks their weights."""
    instances = {name: value for name, value in vars(module).items() if type(value) is agent_class}
    if not instances:
        return
    seed_everything(0)  # As before the module ran, so that weights that are never loaded are equal.
    new_agent = build()
    if not any(has_same_weights(instance, new_agent, files) for instance in instances.values()):
        raise EntryPointNeeded(
            f"This code is not scored, because a new {entry.name} lacks the weights that the file loads or trains in "
            f"{', '.join(list(instances)[:5])}. To score the class, load them in __init__, and move the other code "
            'under `if __name__ == "__main__"`. Otherwise name the instance.',
            [str(entry._replace(name=name)) for name in instances],
        )


def _has_methods(agent: Any) -> bool:
    return isinstance(agent, type) and bool(list_action_methods(agent))


def _is_policy(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, Policy)


class _ScriptContext:
    """Emulates running `main` in `directory` without arguments, since many files call `parse_args()` on import.

    Its module is also `__main__`, to which the pickles that the script wrote refer.
    """

    def __init__(self, module: ModuleType, main: Path, directory: Path) -> None:
        self._module, self._main, self._chdir = module, main, contextlib.chdir(directory)

    def __enter__(self) -> None:
        self._chdir.__enter__()
        self._original_argv, sys.argv = sys.argv, [self._main.name]
        self._original_module, sys.modules["__main__"] = sys.modules["__main__"], self._module

    def __exit__(self, *_: object) -> None:
        sys.argv, sys.modules["__main__"] = self._original_argv, self._original_module
        self._chdir.__exit__()


def _read_zipped_sources(checkpoint: Checkpoint) -> dict[str, bytes]:
    archive = open_archive(checkpoint)
    if not archive:
        return {}
    return {path: archive.read(path) for path in archive.members if path.endswith(".py") and "/." not in f"/{path}"}


def _find_entry_files(sources: dict[str, bytes]) -> list[str]:
    """Return the best candidates for the agent's file: one with `Agent`, then agent.py, then the least nested."""
    ranks, is_abstract = {}, is_abstract_class(sources, "Agent")
    for path, source in sources.items():
        is_named = PurePosixPath(path).name.lower() == "agent.py"
        if not is_abstract and (_DEFINES_AGENT.search(source) or (is_named and _has_agent_binding(source))):
            ranks[path] = (0, not is_named, path.count("/"))
        elif _DEFINES_POLICY.search(source) and b"gridarena" in source:
            ranks[path] = (1, not is_named, path.count("/"))
    best = min(ranks.values(), default=None)
    return [path for path, rank in ranks.items() if rank == best]


def _has_agent_binding(source: bytes) -> bool:
    """Whether the source may bind the name `Agent` in any way, such as an import."""
    return bool(re.search(rb"\b(class|def|as)\s+Agent\b|\bimport\s+(\([^)]*|.*)\bAgent\b|\bAgent\s*(:.*)?=", source))


def _select_entry_point(name: str, sources: dict[str, bytes], option: str | None) -> EntryPoint:
    """The option comes first, then class `Agent` or a `Policy`, then the only other candidate."""
    if option:
        return resolve_entry_point(option, sources)
    paths = _find_entry_files(sources)
    if len(paths) > 1:
        raise CheckpointError(
            f"Class Agent or a Policy is in {' and '.join(paths[:5])}. Name the one that is meant agent.py."
        )
    if not paths and (entry := find_entry_point(sources)):
        return entry
    if not paths and len(sources) != 1:
        raise CheckpointError(f"No .py file in {name} is an agent. {_CONTRACT}")
    return EntryPoint([*paths, *sources][0], "Agent")


def _unpack(checkpoint: Checkpoint) -> tuple[dict[str, bytes], dict[str, Path]]:
    """Write the files to the run's directory. Return the Python sources and each file's path, both by name."""
    is_unzipped = any(map(is_python_source, checkpoint.files.values()))
    if not is_unzipped and (archive := open_archive(checkpoint)):
        paths_by_name = {path: checkpoint.write_file(path, archive.read(path)) for path in archive.members}
        return _read_zipped_sources(checkpoint), paths_by_name
    files = {Path(name).name: path for name, path in checkpoint.files.items()}
    sources = {name: path.read_bytes() for name, path in files.items() if is_python_source(path)}
    return sources, {name: checkpoint.write_file(name, path.read_bytes()) for name, path in files.items()}


def _prepend_import_paths(directories: list[Path]) -> None:
    """Also unload the previous agent's modules, which would shadow this one's in an unconfined process."""
    sys.path[:] = [entry for entry in sys.path if entry not in _agent_import_paths]
    for name in _get_agent_modules():
        del sys.modules[name]
    _agent_import_paths[:] = map(str, directories)
    sys.path[:0] = _agent_import_paths


def _get_agent_modules() -> dict[str, Any]:
    """Return the namespace of each module that was imported from the agent's files."""
    namespaces = {name: getattr(module, "__dict__", {}) for name, module in list(sys.modules.items())}
    directories = tuple(_agent_import_paths)
    return {name: names for name, names in namespaces.items() if str(names.get("__file__")).startswith(directories)}


def _list_module_level_objects() -> list[Any]:
    modules = _get_agent_modules()
    values = [value for names in modules.values() for name, value in names.items() if not name.startswith("__")]
    classes = [value for value in values if isinstance(value, type) and value.__module__ in modules]
    return values + [value for cls in classes for value in vars(cls).values()]


def _create_module(main: Path) -> Any:
    name = main.stem if main.stem.isidentifier() and main.stem not in sys.modules else "submitted_agent"
    loader = importlib.machinery.SourceFileLoader(name, str(main))
    # Loaded as a package, so that `from .network import Net` works as well as `from network import Net`.
    spec = importlib.util.spec_from_file_location(
        name, main, loader=loader, submodule_search_locations=[str(main.parent)]
    )
    assert spec
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    return module


def _get_agent(module: ModuleType, entry: EntryPoint) -> Any:
    """Return the class, function or object that `entry` names. A missing `Agent` stands for the only `Policy`."""
    agent, file_name = getattr(module, entry.name, None), PurePosixPath(entry.path).name
    if callable(agent) or (agent is not None and entry.name != "Agent"):
        return agent
    if entry.name != "Agent":
        hint = suggest_name(entry.name, vars(module))
        raise OptionError(f"Option entry_point names {entry.name}, which {file_name} does not define.{hint}")
    classes = {cls for cls in vars(module).values() if _is_policy(cls) and cls.__module__ == module.__name__}
    policies = [cls for cls in classes if not inspect.isabstract(cls)]
    if len(policies) > 1:
        names = sorted(str(EntryPoint(entry.path, cls.__name__)) for cls in policies)
        raise EntryPointNeeded(f"{file_name} defines several policies.", names)
    if not policies:
        raise CheckpointError(f"{file_name} has no class Agent, and no other agent. {_CONTRACT}")
    return policies[0]


@contextlib.contextmanager
def _report_missing_files() -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise CheckpointError(
            f"The agent opens {Path(str(error.filename or error)).name}, which is not there. Zip the .py file "
            "together with the files that it needs, and open them by a relative path."
        ) from error
