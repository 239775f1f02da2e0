"""Builds a policy from an object in the caller's own process."""

import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from gridarena.evaluator.devices import resolve_device
from gridarena.evaluator.envs.suite import Suite
from gridarena.evaluator.envs.task import Vocabulary
from gridarena.plugins.api import Batch, Policy, Setup
from gridarena.plugins.loaders.objects import create_object_policy, is_torch_agent
from gridarena.plugins.options import Options
from gridarena.plugins.transforms.pipeline import AgentConfig
from gridarena.plugins.transforms.scenes import get_required_view


@contextmanager
def open_policy(
    agent: Any, config: AgentConfig, suite: Suite, device: str, *, is_greedy: bool = True
) -> Iterator[tuple[Policy, bool]]:
    """Yield the policy for `agent`, and whether it is a network. Unless `is_greedy`, a module's action method samples.

    A module runs as a copy, so its mode and device do not change, and the global random state is restored afterwards.
    A simple agent is not copied, since no copy of an arbitrary object is certain to be faithful.
    """
    setup = Setup(suite.task.env, suite.spaces, config.options, device, env_kwargs=suite.task.kwargs)
    if is_torch_agent(agent):
        setup = replace(setup, device=resolve_device(device))
    with preserve_global_state():
        get_observation = partial(get_example_observation, suite, config.options)
        yield create_object_policy(agent, config, setup, get_observation, is_greedy=is_greedy)


def get_example_observation(suite: Suite, options: Options) -> Any:
    texts, first = Vocabulary(), np.arange(1)
    parts = suite.make_env(first, texts, get_required_view(options)).reset()
    return Batch(suite.spaces.select_view(options.view), parts, texts.texts, first, first == 0).get_first_observation()


def count_weight_bytes(agent: Any) -> int:
    """Return the size of the parameters of a torch module, exported program or Stable-Baselines3 model, or 0."""
    if torch := sys.modules.get("torch"):
        for network in (agent, getattr(agent, "policy", None), getattr(agent, "__self__", None)):
            if isinstance(network, torch.nn.Module | torch.export.ExportedProgram):
                return sum(parameter.numel() * parameter.element_size() for parameter in network.parameters())
    return 0


@contextmanager
def preserve_global_state() -> Iterator[None]:
    """Restore the global random state on exit. Inside the block torch has one thread, as in the sandbox."""
    with ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        if torch := sys.modules.get("torch"):
            gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
            restore.enter_context(torch.random.fork_rng(devices=gpus))
            restore.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        yield
