"""`gridarena plugins`: lists, creates and checks plugins."""

import json
import keyword
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gridarena.cli.options import AsJson, make_argument
from gridarena.plugins.errors import GridArenaError, OptionError

if TYPE_CHECKING:
    from gridarena.evaluator.contract import CheckResult

app = typer.Typer(help="List, create and check plugins.", no_args_is_help=True)

_TEMPLATE_DIRECTORY = Path(__file__).with_name("plugin_template")
_TASK_TEMPLATE_DIRECTORY = Path(__file__).with_name("task_template")
_DEFAULT_ENV = "MiniGrid-DoorKey-6x6-v0"


@app.command("list")
def list_plugins(as_json: AsJson = False) -> None:
    """Show each installed plugin, where it comes from and what it provides."""
    from gridarena.plugins.registry import get_registry, log

    log.disabled = True  # The listing reports broken plugins itself.
    plugins = get_registry().plugins
    if as_json:
        fields = ("name", "origin", "provides", "error")
        print(json.dumps([{field: getattr(plugin, field) for field in fields} for plugin in plugins]))
        return
    for plugin in plugins:
        print(f"{plugin.name} ({plugin.origin}){f' is broken: {plugin.error}' if plugin.error else ''}")
        for name in plugin.provides:
            spec = get_registry().agents.get(name)
            print(f"  {name:<14} {spec.description if spec else ''}".rstrip())


@app.command("new")
def create_plugin(
    name: Annotated[str, make_argument("NAME")],
    parent: Annotated[Path, typer.Option("--in", metavar="DIR", help="Where to create its directory.")] = Path(),
    is_task: Annotated[bool, typer.Option("--task", help="Write a task in place of an agent.")] = False,
) -> None:
    """Write a new plugin.

    It is an installable package in the directory NAME, whose small agent of that name trains, saves and loads.
    With --task it has an environment and a challenge for it instead.
    """
    from importlib.util import find_spec
    from shlex import quote
    from string import Template

    from gridarena.plugins.registry import get_registry

    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9]*([-_][A-Za-z0-9]+)*", name) or len(name) > 40 or keyword.iskeyword(name):
        raise OptionError(f"{name!r} cannot be a plugin's name. Use up to 40 letters, digits and -, as in my-agent.")
    module, directory = f"gridarena_{name.lower().replace('-', '_')}", parent / name
    if name in get_registry().agents or name in {plugin.name for plugin in get_registry().plugins} or find_spec(module):
        raise OptionError(f"An agent or plugin named {name} is already installed. Choose another name.")
    if directory.exists():
        raise OptionError(f"{directory} already exists. Choose another name, or remove it.")
    title = "".join(word[0].upper() + word[1:] for word in re.split("[-_]", name))
    values = {"name": name, "module": module, "title": title, "slug": name.lower().replace("_", "-")}
    if is_task and f"{title}-v0" in _list_env_ids():
        raise OptionError(f"A task named {title}-v0 is already installed. Choose another name.")
    template_directory = _TASK_TEMPLATE_DIRECTORY if is_task else _TEMPLATE_DIRECTORY
    for source in template_directory.rglob("*.template"):
        target = directory / str(source.relative_to(template_directory).with_suffix("")).replace("MODULE", module)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(Template(source.read_text("utf-8")).substitute(values), "utf-8")
    commands = [
        f"gridarena train {name} --env {_DEFAULT_ENV} --out {name}.npz",
        f"gridarena evaluate {name}.npz --env {_DEFAULT_ENV}",
        f"gridarena plugins check {name} --checkpoint {name}.npz",
    ]
    if is_task:
        commands = [
            f"gridarena plugins check {name}",
            f"gridarena evaluate random --env {title}-v0",
            f"gridarena admin save-challenge {quote(str(directory / 'challenge.toml'))}",
        ]
    print(
        f"Wrote {directory}. Next:", f"pip install --editable {quote(str(directory.absolute()))}", *commands, sep="\n  "
    )


def _list_env_ids() -> list[str]:
    from gridarena.evaluator.envs.factory import list_env_ids

    return list_env_ids()


def _find_tasks(name: str) -> list[str]:
    """Return the tasks that `name` stands for: those of a plugin, or itself."""
    from gridarena.plugins.registry import get_registry

    registry = get_registry()
    if plugin := next((plugin for plugin in registry.plugins if plugin.name == name), None):
        if plugin.error:
            raise GridArenaError(f"The plugin {name} is broken. {plugin.error}")
        return [env_id for env_id in plugin.provides if env_id in registry.environments]
    return [name] if ":" in name or name in _list_env_ids() else []


def _report_checks(name: str, env: str, results: Iterable[CheckResult]) -> None:
    failure_count = 0
    for result in results:
        print(f"FAIL  {result.check}: {result.failure}" if result.failure else f"ok    {result.check}")
        failure_count += bool(result.failure)
    if failure_count:
        raise GridArenaError(f"{name} fails {failure_count} of the checks{f' on {env}' if env != name else ''}.")


@app.command("check")
def check_plugin(
    name: Annotated[str, make_argument("NAME")],
    checkpoint: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="By default its shipped weights, or a new training's."),
    ] = None,
    env: Annotated[str | None, typer.Option(metavar="ID", help=f"The task. By default {_DEFAULT_ENV}.")] = None,
) -> None:
    """Check that an agent keeps the policy contract, or that a task can be scored and replayed.

    NAME is an installed agent or reader, a plugin with tasks, a task's id or module:Class. Every failure is reported.
    """
    import tempfile

    from gridarena.evaluator.contract import SEEDS, ContractChecker, check_task
    from gridarena.evaluator.envs.sources import create_task
    from gridarena.evaluator.evaluation import Entry
    from gridarena.evaluator.sandbox import get_shared_sandbox, get_unconfined_reason
    from gridarena.evaluator.suites import load_suite
    from gridarena.plugins.checkpoint import find_checkpoint_files
    from gridarena.plugins.hooks import Training
    from gridarena.plugins.registry import get_registry

    if name not in get_registry().agents and (env_ids := _find_tasks(name)):
        results = (result for env_id in env_ids for result in check_task(create_task(env_id, {})))
        return _report_checks(name, name, results)
    spec = get_registry().get_agent(name)
    if spec.runs_code and get_unconfined_reason():
        raise GridArenaError(f"{name} files are code, and this machine cannot confine it: {get_unconfined_reason()}.")
    env = env or (
        _DEFAULT_ENV if checkpoint or _DEFAULT_ENV in spec.weights else next(iter(spec.weights), _DEFAULT_ENV)
    )
    suite = load_suite(create_task(env, {}), SEEDS)
    checkpoint = checkpoint or spec.weights.get(env)
    with tempfile.TemporaryDirectory() as temporary_directory:
        if not checkpoint and spec.recognise:
            if not spec.train:
                raise OptionError(f"{name} has no weights for {env} and no trainer. Give a file with --checkpoint.")
            checkpoint = Path(temporary_directory, "checkpoint")
            spec.train(Training(env, seed=0, out=checkpoint))
        entry = Entry(find_checkpoint_files(checkpoint) if checkpoint else {}, name)
        sandbox = None if get_unconfined_reason() else get_shared_sandbox()
        return _report_checks(name, env, ContractChecker(entry, suite, sandbox).run_checks())
