"""The `gridarena` command. Each command imports its dependencies when it runs, so that start-up stays fast."""

import gc
import sys
from collections import Counter
from collections.abc import Sequence
from itertools import takewhile
from typing import Annotated, Any

import typer

from gridarena.cli import admin, evaluate, plugins, remote, train
from gridarena.cli.admin import installation
from gridarena.plugins.errors import GridArenaError, OptionError

app = typer.Typer(
    help="Evaluate agents on Minigrid and Gymnasium tasks, and run a leaderboard for them.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"gridarena {version('gridarena')}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


app.command("evaluate")(evaluate.evaluate_checkpoints)
app.command("train")(train.train_agent)
app.command("study")(evaluate.run_study)
app.command("compile")(evaluate.compile_kernels)
app.command("serve")(installation.run_server)
app.command("worker")(installation.run_worker)
app.command("doctor")(installation.check_machine)
app.command("login")(remote.log_in)
app.command("submit")(remote.submit_checkpoint)
app.command("status")(remote.show_status)
app.command("leaderboard")(remote.show_leaderboard)
app.add_typer(admin.app, name="admin")
app.add_typer(plugins.app, name="plugins")


def _reject_repeated_options(arguments: Sequence[str]) -> None:
    """Raise `OptionError` if a single-valued option is repeated. The parser would silently keep the last value."""
    flags = (word.partition("=")[0] for word in takewhile("--".__ne__, arguments) if word.startswith("--"))
    if not (repeated := {flag for flag, count in Counter(flags).items() if count > 1}):
        return
    command: Any = typer.main.get_command(app)
    for word in arguments:
        command = getattr(command, "commands", {}).get(word, command)
    for option in command.params:
        if (names := repeated.intersection(option.opts)) and not (option.multiple or option.is_flag):
            raise OptionError(f"{min(names)} is given more than once, and takes one value. Leave the others out.")


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        _reject_repeated_options(sys.argv[1:])
        app()
    except GridArenaError as error:
        sys.exit(f"Error: {error}")
    finally:
        gc.freeze()  # A final collection of Numba's or torch's objects would delay the exit by 0.1 s.
