"""Adapts a simple agent, an object with an action method and an optional `reset()`, to the batched `Policy`."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from dataclasses import replace
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from gridarena.plugins.api import Batch, Policy
from gridarena.plugins.errors import AgentError, CheckpointError
from gridarena.plugins.options import NETWORK_OPTIONS, Options
from gridarena.plugins.randomness import RngUseDetector, find_generators, seed_everything, seed_generators
from gridarena.plugins.spaces import Box, Spaces
from gridarena.plugins.transforms.hidden_state import check_missing_key
from gridarena.plugins.transforms.pipeline import Transform

EPISODES_PER_AGENT = 250
"""An agent with `reset()` runs this many consecutive seeds, so that each such block is independent."""
FEEDBACK_GETTERS: dict[str, Callable[[Batch], Any]] = {
    "reward": lambda batch: batch.reward.item(0),
    "info": Batch.get_first_info,
}


class AgentFactory:
    """Builds an agent with `reset()` once for each block of episodes, and one without it for every episode.

    An agent is rebuilt and never copied, because no copy of an arbitrary object is guaranteed to be faithful.
    """

    def __init__(self, build: Callable[[], Any], shared: Iterable[Any] = ()) -> None:
        """`shared` has the objects that outlive an agent, such as its module's variables."""
        self._build = build
        self._shared_generators, self._shared = find_generators(shared)
        self._agent: Any = None
        self.reset()

    def reset(self) -> None:
        self._remaining_episodes, self.rng_detector = 0, RngUseDetector()

    def start_episode(self, episode: int) -> Any:
        self.rng_detector.end_episode()
        if not self._remaining_episodes:
            seed_everything(~episode)
            seed_generators(self._shared_generators, ~episode)
            if (agent := self._build()) is not self._agent:
                agent_generators, _ = find_generators([agent], skipped=self._shared)
                self._agent, self._generators = agent, self._shared_generators + agent_generators
            self._remaining_episodes = EPISODES_PER_AGENT if hasattr(agent, "reset") else 1
        self._remaining_episodes -= 1
        self.rng_detector.start_episode(self._generators, episode)
        if hasattr(self._agent, "reset"):
            self._agent.reset()
        return self._agent


class ActionCall(NamedTuple):
    """How a simple agent is called."""

    method: str
    keywords: dict[str, Any]
    """The arguments beside the observation that are the same at every step."""
    feedback: Sequence[str]
    """Which of the parameters `reward` and `info` the method has."""
    observation_keyword: str | None
    """The observation's parameter, if one of `feedback` precedes it."""
    exploration_error: CheckpointError | None
    """Raised if the agent draws random numbers in a greedy run."""


class SimplePolicy(Policy):
    """Runs a simple agent one episode at a time. `create_simple_policy` builds it."""

    # Agents may keep state in their module or class, which concurrent episodes would share.
    max_episodes = 1
    ignores = NETWORK_OPTIONS
    hash_state: Callable[[], bytes | None] | None = None
    """Returns a digest of the agent's state, or None if it cannot be computed. `has_carried_state` needs it."""
    _first_step: tuple[Batch, bytes | None] | None = None

    def __init__(
        self,
        agents: AgentFactory,
        inspect_agent: Callable[[Any], ActionCall],
        transform: Transform | None = None,
        first_step_context: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> None:
        """`inspect_agent` is called once, with the first agent. `first_step_context` surrounds the first step."""
        self._agents, self._inspect_agent, self._transform = agents, inspect_agent, transform
        self._first_step_context, self._is_inspected = first_step_context, False

    def use(self, convention: Options) -> None:
        super().use(convention)
        self._agents.reset()
        self._first_step = None

    def has_carried_state(self) -> bool:
        """Repeat the first step. No state has carried over if that leaves the agent with the same digest as before."""
        if not self.hash_state or not self._first_step:
            return False
        batch, digest = self._first_step
        self.act(batch)
        return digest is None or self.hash_state() != digest

    def has_drawn_random_numbers(self) -> bool:
        has_drawn = self._agents.rng_detector.was_rng_used()
        if has_drawn and self._call.exploration_error and self.convention.actions != "sample":
            raise self._call.exploration_error
        return has_drawn

    def act(self, batch: Batch) -> np.ndarray:
        if not batch.first.item(0):
            return self._step(batch)
        with nullcontext() if self._is_inspected else self._first_step_context():
            self._agent = self._agents.start_episode(batch.episode.item(0))
            self._transform_observation = self._transform.start_episode() if self._transform else None
            if not self._is_inspected:
                self._call, self._is_inspected = self._inspect_agent(self._agent), True
            actions = self._step(batch)
        if self.hash_state and not self._first_step:
            arrays = ("parts", "episode", "first", "reward_rows", "info_rows")
            copies = {name: deepcopy(getattr(batch, name)) for name in arrays}
            self._first_step = replace(batch, **copies), self.hash_state()
        if self._call.exploration_error:  # It fails early. Later draws are found after the last episode.
            self.has_drawn_random_numbers()
        return actions

    def _step(self, batch: Batch) -> np.ndarray:
        call = self._call
        try:
            observation = batch.get_first_observation()
            if self._transform_observation:
                observation = self._transform_observation(observation)
            method, keywords = getattr(self._agent, call.method), call.keywords
            if call.feedback:
                keywords = keywords | {name: FEEDBACK_GETTERS[name](batch) for name in call.feedback}
            if call.observation_keyword:
                result = method(**{call.observation_keyword: observation}, **keywords)
            else:
                result = method(observation, **keywords)
        except KeyError as error:
            check_missing_key(error)
            raise
        return np.array([extract_action(result, batch.spaces)])


def extract_action(result: Any, spaces: Spaces) -> Any:
    """Return the action in a method's `result`, which may be `(action, log_prob)`. A continuous one is a flat list."""
    if type(result) is int and not spaces.has_array_actions:
        return result
    values = _flatten_numbers(result)
    if values is not None and (spaces.has_array_actions or len(values) == 1):
        return values if spaces.has_array_actions else values[0]
    items = map(_flatten_numbers, result) if isinstance(result, tuple | list) else ()
    actions = [values for values in items if values and _has_action_type(values, spaces)]
    if len(actions) == 1:
        return actions[0] if spaces.has_array_actions else actions[0][0]
    cause = "in which several items could be the action" if actions else "which is not one action"
    raise AgentError(f"it returned {result!r:.80}, {cause}. Return the action alone.")


def _flatten_numbers(value: Any) -> list[Any] | None:
    """Return the numbers in a scalar, an array or a flat sequence, or None for any other value."""
    if hasattr(value, "reshape"):
        values = value.reshape(-1).tolist()
    else:
        values = list(value) if isinstance(value, list | tuple) else [value]
    return values if all(isinstance(item, Real) for item in values) else None


def _has_action_type(values: list[Any], spaces: Spaces) -> bool:
    """Bounds are ignored: they would select different items at different steps."""
    if isinstance(spaces.action, Box):
        has_type = isinstance(values[0], Integral) if spaces.action.is_integer else not isinstance(values[0], bool)
        return has_type and len(values) == spaces.action_count
    return len(values) == 1 and isinstance(values[0], Integral) and not isinstance(values[0], bool)
