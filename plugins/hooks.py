"""The hooks that a plugin may implement, with the types of their arguments and results."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import pluggy

from gridarena.plugins.checkpoint import Checkpoint, Runtime

if TYPE_CHECKING:
    from gridarena.plugins.api import Policy, Setup

PROJECT = "gridarena"
hookspec = pluggy.HookspecMarker(PROJECT)
hookimpl = pluggy.HookimplMarker(PROJECT)


@hookspec
def register_agents() -> Iterable[AgentSpec]:
    """Register agents and checkpoint loaders. Called in every process when it starts.

    If a registration hook raises, returns another type or repeats a registered name, its plugin is named in a
    warning and excluded, and the other plugins' hooks are called again.

    Returns:
        The specs, in the order in which they are offered a file. The first that recognises the file loads it.
    """
    raise NotImplementedError


@hookspec
def register_environments() -> Iterable[EnvironmentSpec]:
    """Register tasks. Called, and isolated on failure, like `register_agents`.

    Returns:
        The specs, whose ids evaluations and challenges can then use.
    """
    raise NotImplementedError


@hookspec
def register_metrics() -> Iterable[MetricSpec]:
    """Register metrics. Called, and isolated on failure, like `register_agents`.

    Returns:
        The specs. Each is computed for every result, and a challenge can rank by it.
    """
    raise NotImplementedError


@hookspec
def submission_scored(submission: ScoredSubmission) -> None:
    """Called in the worker after a public score is stored. An exception is logged, and stops no other plugin.

    Args:
        submission: The submission's identity and its public result.
    """


@dataclass(frozen=True)
class Training:
    """The arguments of `gridarena train`, as a trainer receives them."""

    env: str
    seed: int
    out: Path
    device: str = "auto"
    env_kwargs: Mapping[str, Any] = field(default_factory=dict)
    settings: Mapping[str, str] = field(default_factory=dict)
    """Hyperparameters, as unparsed strings."""


@dataclass(frozen=True)
class AgentSpec:
    """An agent, or a checkpoint loader, which is an agent without a trainer."""

    name: str
    load: Callable[[Checkpoint, Setup], Policy]
    """Builds the policy. It raises `CheckpointError` with a message for the user."""
    recognise: Callable[[Checkpoint], bool] | None = None
    """Tests a file's content, without executing it. None means that the agent needs no file."""
    description: str = ""
    neural: bool = False
    """Whether the agent benefits from a GPU."""
    runs_code: bool = False
    """Whether the file is a program. Its actions are never memoized, and a challenge may reject it."""
    runtime: Runtime = "numpy"
    """The sandbox that it runs in: "numpy" has ONNX Runtime and starts fast, "torch" has torch."""
    preload: Sequence[str] = ()
    """Modules that the fork server imports once. A preforked process calls their `warm_up()` while it is idle."""
    preload_on_use: Sequence[str] = ()
    """Slow imports, which are preloaded only after this agent's first use, and always for runs on a GPU."""
    preload_on_gpu: Sequence[str] = ()
    """Modules that are preloaded only for runs on a GPU, which all have the runtime "torch"."""
    train: Callable[[Training], None] | None = None
    weights: Mapping[str, Path] = field(default_factory=dict)
    """Shipped checkpoints, by task id."""

    @property
    def may_use_gpu(self) -> bool:
        return self.neural or self.runs_code


class Step(NamedTuple):
    """One step of a replayed episode, as the unwrapped environment took and returned it, before any wrapper."""

    env: Any
    """The unwrapped environment, after the step. A callback must not modify it."""
    action: Any
    observation: Any
    reward: float
    terminated: bool
    """False at the last step of an episode that reached its time limit."""
    info: Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class TaskDescription:
    """The terms in which diagnoses and replays describe a task. They are never used for scoring."""

    action_names: Sequence[str] = ()
    """A name for each action of a Discrete space, or for each component of any other action space."""
    stages: Mapping[str, Callable[[Step], bool]] = field(default_factory=dict)
    """The milestones in order, each with a predicate. The keys are in the past tense: "picked up the parcel"."""
    mistakes: Mapping[str, Callable[[Step], bool]] = field(default_factory=dict)
    """Steps that an agent should avoid, each with a predicate. The keys complete "kept ...": "hitting a shelf"."""
    describe_ending: Callable[[Step], str | None] | None = None
    """Maps an episode's last step to a phrase in the past tense, such as "ran out of fuel", or to None."""
    termination: str | None = None
    """The ending of every failure that terminated, unless `describe_ending` gives one. It needs no replay."""

    @property
    def has_callbacks(self) -> bool:
        return bool(self.stages or self.mistakes or self.describe_ending)


@dataclass(frozen=True)
class EnvironmentSpec(TaskDescription):
    """A plugin's task. `make` takes the task's keyword arguments and returns a Gymnasium environment."""

    id: str
    make: Callable[..., Any]


class Episode(NamedTuple):
    """The result of the episode of one seed."""

    seed: int
    steps: int
    outcome: str
    """One of success, failure, lava, timeout, loop and finished."""
    total_reward: float


@dataclass(frozen=True)
class MetricSpec:
    """A metric that is added to every result. `compute` takes the episodes and returns a number."""

    name: str
    compute: Callable[[Sequence[Episode]], float]


@dataclass(frozen=True)
class ScoredSubmission:
    """A submission's public result."""

    id: int
    challenge: str
    team: str
    agent: str
    mean_return: float
    ci95: tuple[float, float]
    figure: float | None = None
    """The value of the challenge's ranking metric, before any late penalty."""


def import_lazily(module: str, function: str) -> Callable[..., Any]:
    """Return a function that imports `module` on its first call, so that registering a spec imports nothing."""
    return lambda *arguments: getattr(import_module(module), function)(*arguments)
