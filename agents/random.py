"""The baseline agent, whose actions are uniformly random."""

import numpy as np

from gridarena.plugins.api import Batch, Policy, Setup
from gridarena.plugins.checkpoint import Checkpoint
from gridarena.plugins.hooks import AgentSpec, hookimpl
from gridarena.plugins.options import Options
from gridarena.plugins.spaces import Box, Discrete


class RandomPolicy(Policy):
    def __init__(self, space: Discrete | Box) -> None:
        self._space = space
        self._generators: dict[int, np.random.Generator] = {}
        if isinstance(space, Discrete):
            # Its scores are constant. The evaluator samples from them, with each episode's own stream.
            self.deterministic = self.memoryless = True
            self.conventions = (Options(actions="sample"),)

    def act(self, batch: Batch) -> np.ndarray:
        if isinstance(self._space, Discrete):
            return np.zeros((len(batch), self._space.n))
        # Each episode has its own generator, so its actions do not depend on the batch.
        self._generators = {
            episode: np.random.default_rng(episode) if is_first else self._generators[episode]
            for episode, is_first in zip(batch.episode.tolist(), batch.first.tolist(), strict=True)
        }
        if self._space.is_integer:
            return np.concatenate([self._space.sample(rng, 1) for rng in self._generators.values()])
        low, high = self._space.get_finite_bounds()
        return low + (high - low) * np.array([rng.random(self._space.size) for rng in self._generators.values()])


def load(checkpoint: Checkpoint, setup: Setup) -> Policy:
    return RandomPolicy(setup.action_space)


@hookimpl
def register_agents() -> list[AgentSpec]:
    return [AgentSpec("random", load, description="Uniformly random actions")]
