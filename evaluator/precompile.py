"""Compiles the kernels into the cache by calling each of them once, so that no later run compiles."""

import numpy as np

from gridarena.evaluator.envs.task import Task
from gridarena.evaluator.rollout.collector import RolloutCollector
from gridarena.evaluator.suites import build_suite
from gridarena.evaluator.vector import make_vec
from gridarena.plugins.api import Batch, Policy
from gridarena.plugins.options import Options

# All the tasks of a family share their kernels.
_TASKS = ("MiniGrid-Empty-5x5-v0", "CartPole-v1")


class _UniformPolicy(Policy):
    deterministic = memoryless = True

    def act(self, batch: Batch) -> np.ndarray:
        return np.zeros((len(batch), batch.spaces.action_count))


def compile_kernels() -> None:
    for env in _TASKS:
        suite = build_suite(Task(env), range(2))
        for actions in ("greedy", "sample"):
            RolloutCollector(_UniformPolicy()).collect(suite, Options(actions=actions))
        envs = make_vec(env, 2, start_pool=2)
        envs.reset(seed=0)
        envs.step(envs.action_space.sample())
        envs.close()
