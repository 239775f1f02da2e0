"""Enumerates a task's initial states by running Minigrid's own generator on every sequence of random draws.

A second generator could diverge from Minigrid's. Only the rejection sampling in `place_obj` is replaced, since its
retries would make the sequences infinite.
"""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterator, MutableSequence, Sequence
from fractions import Fraction
from functools import partial
from typing import Any, NoReturn

import numpy as np
from minigrid.minigrid_env import MiniGridEnv

from gridarena.evaluator.envs.factory import make_env
from gridarena.evaluator.envs.initial_states import InitialStateCollector
from gridarena.evaluator.envs.minigrid.capture import capture_state
from gridarena.evaluator.envs.minigrid.env import MinigridStates, get_initial_states
from gridarena.evaluator.envs.suite import EnumerationError, Suite
from gridarena.evaluator.envs.task import Vocabulary

MAX_DRAW_SEQUENCES = 200_000
_MAX_CELLS = 400 * MAX_DRAW_SEQUENCES
"""Summed over all generated grids. It lowers the limit of sequences for very large grids."""
_MAX_DRAWS = 500
_PROBES = 64


def iter_resets(env: Any) -> Iterator[Fraction]:
    """Reset `env` with each sequence of draws, and yield the sequence's probability. `env` is unusable afterwards."""
    rng = _ScriptedGenerator()
    env.np_random, env.place_obj = rng, partial(_place_object, env, rng)
    limit = min(MAX_DRAW_SEQUENCES, _MAX_CELLS // (env.width * env.height))
    limit_error = EnumerationError(f"Its generator's random draws can fall in more than {limit:,} ways.")
    if _estimate_sequence_count(env, rng) > limit:
        raise limit_error
    script: list[int] | None = []
    for _ in range(limit):
        rng.load_script(script or [], get_default=lambda count: 0)
        env.reset()
        yield Fraction(rng.numerator, rng.denominator)
        if (script := rng.get_next_script()) is None:
            return
    raise limit_error


class _ScriptedGenerator:
    """Replaces NumPy's generator, and returns the choices of a script."""

    def load_script(self, script: Sequence[int], get_default: Callable[[int], int]) -> None:
        self._script, self._get_default = script, get_default
        self.choices: list[int] = []
        self.counts: list[int] = []
        self.numerator = self.denominator = 1

    def get_next_script(self) -> list[int] | None:
        """Return the next sequence in depth-first order, or None after the last."""
        for position in reversed(range(len(self.choices))):
            if self.choices[position] + 1 < self.counts[position]:
                return [*self.choices[:position], self.choices[position] + 1]
        return None

    def integers(self, low: int, high: int) -> int:
        self.denominator *= int(high - low)
        return low + self._choose(int(high - low))

    def choice(self, values: Sequence[Any]) -> Any:
        return values[self.integers(0, len(values))]

    def shuffle(self, values: MutableSequence[Any]) -> None:
        """Equal values are one choice, with their combined probability."""
        remaining = list(values)
        for position in range(len(values)):
            distinct = list(dict.fromkeys(remaining))
            values[position] = distinct[self._choose(len(distinct))]
            self.numerator *= remaining.count(values[position])
            self.denominator *= len(remaining)
            remaining.remove(values[position])

    def __getattr__(self, name: str) -> NoReturn:
        raise EnumerationError(f"Its generator draws with `{name}`, whose results cannot be listed.")

    def _choose(self, count: int) -> int:
        position = len(self.choices)
        if position == _MAX_DRAWS:
            raise EnumerationError("Its generator draws again until a layout fits, so its draws have no end.")
        if count < 1:
            raise EnumerationError("Its generator can run out of room, with these arguments.")
        self.choices.append(self._script[position] if position < len(self._script) else self._get_default(count))
        self.counts.append(count)
        return self.choices[-1]


def _estimate_sequence_count(env: Any, rng: _ScriptedGenerator) -> int:
    """Knuth's estimate of a tree's size, so that a large task is rejected immediately."""
    sampler, total = random.Random(0), 0
    for _ in range(_PROBES):
        rng.load_script([], get_default=sampler.randrange)
        env.reset()
        total += math.prod(rng.counts)
    return total // _PROBES


def _place_object(
    env: Any,
    rng: _ScriptedGenerator,
    obj: Any,
    top: Sequence[int] | None = None,
    size: Sequence[int] | None = None,
    reject_fn: Callable[[Any, tuple[int, int]], bool] | None = None,
    max_tries: float = math.inf,
) -> tuple[int, int]:
    """Minigrid samples cells until one is free, which is equivalent to one uniform draw among the free cells."""
    left, upper = (max(coordinate, 0) for coordinate in top or (0, 0))
    width, height = size or (env.grid.width, env.grid.height)
    free = [
        (x, y)
        for x in range(left, min(left + width, env.grid.width))
        for y in range(upper, min(upper + height, env.grid.height))
        if env.grid.get(x, y) is None and (x, y) != tuple(env.agent_pos) and not (reject_fn and reject_fn(env, (x, y)))
    ]
    return MiniGridEnv.place_obj(env, obj, rng.choice(free), (1, 1))


def enumerate_initial_states(sample: Suite) -> tuple[MinigridStates, np.ndarray]:
    if sample.task.env.startswith("BabyAI-"):
        raise EnumerationError("BabyAI draws a level again until it is valid, so its draws have no end.")
    if (sample_states := get_initial_states(sample)) is None:
        raise EnumerationError("It has no kernel, and only a kernel can run an episode from a listed start.")
    if not sample_states.params.is_deterministic:
        raise EnumerationError("Its steps are random, and it publishes no table of their probabilities.")
    env = make_env(sample.task)
    env.gen_obs = dict
    probabilities: dict[tuple[bytes, str], Fraction] = defaultdict(Fraction)
    for probability in iter_resets(env):
        probabilities[capture_state(sample_states.params, env), env.mission] += probability
    collector, vocabulary = InitialStateCollector(), Vocabulary()
    for state, mission in probabilities:
        collector.add(state, mission.encode())
    mission_indices = np.array([vocabulary.encode(mission) for _, mission in probabilities], np.int32)
    states = MinigridStates(sample_states.params, *collector.finish(), mission_indices, vocabulary.texts)
    if not set(sample_states.iter_keys()) <= set(states.iter_keys()):
        raise EnumerationError("The installed Minigrid has reset it to a start that the list of its draws lacks.")
    return states, np.array(list(map(float, probabilities.values())))
