"""What several commands share: option declarations, parsers for option values, and the progress bar."""

import ast
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any

import typer

from gridarena.plugins.errors import OptionError


def make_argument(name: str, **constraints: Any) -> Any:
    """Declare a positional argument. It is hidden, because Typer's list would show its Python type."""
    return typer.Argument(metavar=name, hidden=True, **constraints)


ENV_HELP = "The task, such as MiniGrid-DoorKey-6x6-v0, or module:Class."

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Data = Annotated[Path | None, typer.Option(metavar="DIR", help="The server's data directory. By default ./data.")]
Device = Annotated[str, typer.Option(metavar="auto|cpu|cuda", help="Where a neural agent computes.")]
EnvArgs = Annotated[
    list[str] | None,
    typer.Option("--env-arg", metavar="KEY=VALUE", help="An argument of the task, such as max_steps=100. Repeatable."),
]
AgentOptions = Annotated[
    list[str] | None,
    typer.Option("--option", metavar="KEY=VALUE", help="How the agent is run, such as scale=255. Repeatable."),
]
Reader = Annotated[
    str | None,
    typer.Option("--agent", metavar="NAME", help="The reader to use. By default the file's content decides."),
]
Server = Annotated[
    str | None, typer.Option(metavar="URL", help="The server. By default GRIDARENA_SERVER, or your last login's.")
]
TrustCode = Annotated[bool, typer.Option("--trust-code", help="Run code even where it cannot be confined.")]


def parse_pairs(values: list[str] | None, flag: str) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for pair in values or []:
        key, separator, value = (part.strip() for part in pair.partition("="))
        if not key or not separator:
            raise OptionError(f"{flag} takes KEY=VALUE, not {pair!r}.")
        if pairs.setdefault(key, value) != value:
            raise OptionError(f"{flag} gives {key} twice: as {pairs[key]!r} and as {value!r}.")
    return pairs


def parse_env_args(values: list[str] | None) -> dict[str, Any]:
    """Parse --env-arg values as Python or JSON literals. Any other value stays a string."""
    return {key: _parse_literal(value) for key, value in parse_pairs(values, "--env-arg").items()}


def parse_seeds(text: str) -> range | list[int] | str:
    if text.strip().lower() == "all":
        return "all"
    try:
        if ":" in text:
            start, stop = text.split(":")
            return range(int(start.strip() or 0), int(stop))
        return [int(seed) for seed in text.strip(", ").split(",")]
    except ValueError:
        raise OptionError(
            f"--seeds cannot be {text!r}. Give a range such as 0:200 (seeds 0 to 199), a list such as 3,17,42, or all."
        ) from None


def _parse_literal(text: str) -> Any:
    with suppress(ValueError, SyntaxError, TypeError):
        return json.loads(json.dumps(ast.literal_eval(text)))
    for candidate in (text, text.lower().replace("none", "null").replace("(", "[").replace(")", "]")):
        with suppress(ValueError):
            return json.loads(candidate)
    return text


@contextmanager
def open_progress_bar() -> Iterator[Callable[[str, int, int], None]]:
    """Yield a callback that takes (label, done, total). The bar is transient, and shown only on a terminal."""
    if not sys.stderr.isatty():
        yield lambda label, done, total: None
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("")

        @lru_cache(1)  # An evaluation reports after every step, mostly with unchanged values.
        def update_progress(label: str, done: int, total: int) -> None:
            bar.update(task, description=escape(label), completed=done, total=total)

        yield update_progress
