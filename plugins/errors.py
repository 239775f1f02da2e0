"""The exception classes. Each message names the cause and the remedy, and is shown without a traceback."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from typing import Any, NamedTuple

TASK_ARGUMENTS = "env=TASK"
"""A placeholder in an `UnknownCheckpoint` message for the task's arguments, which recognition does not have."""


class GridArenaError(Exception):
    """The base class of every error that GridArena reports."""


class TaskError(GridArenaError):
    """The task, its arguments or its seeds are invalid."""


class OptionError(GridArenaError):
    """An option, device or agent name is invalid."""


class CheckpointError(GridArenaError):
    """The file cannot be loaded, or does not match the task."""


class UnknownCheckpoint(CheckpointError):
    """A loader identifies the file but cannot run it. Raised to the user only if no other loader accepts the file."""


class Trial(NamedTuple):
    """A network's result under one set of candidate options, on seeds that no score uses."""

    options: dict[str, Any]
    mean_return: float
    success_rate: float
    episode_count: int


class OptionsNeeded(CheckpointError):
    """Neither the file nor calibration determines the network's options. `trials` has the best candidates."""

    def __init__(self, cause: str, trials: Sequence[Trial], advice: str) -> None:
        super().__init__(f"{cause} {advice}")
        self.cause, self.trials = cause, trials


class EntryPointNeeded(OptionsNeeded):
    """Several classes or methods could be the agent. None is run, so each of `trials` has no episodes."""

    def __init__(self, cause: str, entry_points: Sequence[str]) -> None:
        lines = "".join(f"\n    --option entry_point={entry_point}" for entry_point in entry_points)
        trials = [Trial({"entry_point": entry_point}, 0.0, 0.0, 0) for entry_point in entry_points]
        super().__init__(cause, trials, f"Give the one that chooses the actions:\n{lines}")
        self.entry_points = entry_points


class AgentError(GridArenaError):
    """The agent raised, returned an invalid action or exceeded a limit. `cause` is a clause: "it chose action 9."."""

    def __init__(self, cause: str, limit: str | None = None) -> None:
        super().__init__(cause)
        self.limit = limit
        self.step: int | None = None
        self.output = ""

    def __str__(self) -> str:
        return f"The agent failed{f' at step {self.step}' if self.step else ''}: {self.args[0]}"


class GpuRequiredError(AgentError):
    """The agent's own code requested CUDA in a run without a GPU."""


class SandboxError(GridArenaError):
    """The machine or the sandbox failed. The agent is not at fault."""


def suggest_name(name: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the closest of `known` to `name`, or an empty string if none is close."""
    names_by_casefold = {candidate.casefold(): candidate for candidate in known}
    matches = get_close_matches(name.casefold(), names_by_casefold, n=1)
    return f" Did you mean {names_by_casefold[matches[0]]}?" if matches else ""
