"""Builds the policy of an agent that is a Python object, whether in its author's process or from a bundle."""

import sys
from collections.abc import Callable, Sequence
from copy import copy, deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from gridarena.plugins.api import Policy, Setup
from gridarena.plugins.errors import CheckpointError, GridArenaError, OptionError
from gridarena.plugins.loaders.simple_agents import create_simple_policy, is_simple_agent, select_action_method
from gridarena.plugins.transforms.action_wrapper import WrappedActionPolicy, apply_wrapper_space
from gridarena.plugins.transforms.arrays import iter_arrays, to_arrays
from gridarena.plugins.transforms.hidden_state import reject_hidden_state
from gridarena.plugins.transforms.pipeline import AgentConfig, Transform


def create_object_policy(
    agent: Any,
    config: AgentConfig,
    setup: Setup,
    get_observation: Callable[[], Any],
    *,
    is_greedy: bool,
    generators: Sequence[Any] = (),
) -> tuple[Policy, bool]:
    """Return the policy for `agent`, and whether it is a network.

    Args:
        get_observation: Returns an example observation, from which a network's inputs are inferred.
        is_greedy: If False, a module's action method samples.
        generators: A simple agent's generators, in the order in which they are seeded. By default they are searched.
    """
    if wrapper := config.action_wrapper:
        config, setup = replace(config, action_wrapper=None), apply_wrapper_space(setup, wrapper)
        policy, is_network = create_object_policy(
            _detach_training_env(agent), config, setup, get_observation, is_greedy=is_greedy, generators=generators
        )
        return WrappedActionPolicy(policy, wrapper), is_network
    if (entry_point := setup.options.entry_point) and hasattr(agent, "forward"):
        name = entry_point.rpartition(":")[2].rpartition(".")[2]
        agent = agent if name == type(agent).__name__ else getattr(agent, select_action_method(agent, name))
    if is_torch_agent(agent):
        from gridarena.plugins.loaders.sb3.predict_agent import create_predict_policy

        if predict_policy := create_predict_policy(agent, setup, config.transform):
            return predict_policy, False
        return _create_network_policy(agent, config, setup, get_observation(), is_greedy), True
    if isinstance(agent, Policy) and not config.transform:
        return agent, False
    if is_simple_agent(agent):
        settings: dict[str, Any] = {"transform": config.transform, "first_step_context": reject_hidden_state}
        return create_simple_policy(agent, setup, shared=generators, **settings), False
    hint = " A state dict must first be loaded into its module, or saved as a file." if isinstance(agent, dict) else ""
    raise CheckpointError(
        f"A {type(agent).__name__} is not an agent. Give a checkpoint's path, a function of the observation, an object "
        f"with act(observation), a torch module, a Stable-Baselines3 model or a gridarena.Policy.{hint}"
    )


def is_torch_agent(agent: Any) -> bool:
    """Whether `agent` is a torch module, a method of one, an exported program or a Stable-Baselines3 model."""
    if not (torch := sys.modules.get("torch")) or isinstance(agent, Policy):
        return False
    from gridarena.plugins.loaders.sb3.in_process import is_sb3_model
    from gridarena.plugins.loaders.torch.module_loader import select_method

    return is_sb3_model(agent) or isinstance(agent, torch.export.ExportedProgram) or bool(select_method(agent))


def _detach_training_env(agent: Any) -> Any:
    """A Stable-Baselines3 model would be rejected for the action wrapper of its own environment."""
    if is_torch_agent(agent) and hasattr(agent, "get_env"):
        agent = copy(agent)
        agent.env = None
    return agent


def _create_network_policy(agent: Any, config: AgentConfig, setup: Setup, observation: Any, is_greedy: bool) -> Policy:
    from gridarena.plugins.loaders.sb3 import in_process as sb3
    from gridarena.plugins.loaders.torch import torch_export
    from gridarena.plugins.loaders.torch.module_loader import ModuleInputs, create_module_policy, select_method

    is_sb3, transform = sb3.is_sb3_model(agent), config.transform
    is_program = isinstance(agent, sys.modules["torch"].export.ExportedProgram)
    if selected := select_method(agent.module() if is_program and transform else agent):
        example = _compute_example_input(transform, observation) if transform else None
        inputs = ModuleInputs(observation, transform, example, config.initial_state)
        return create_module_policy(selected, setup, inputs, is_greedy=is_greedy)
    if not transform:
        return sb3.create_sb3_policy(agent, setup) if is_sb3 else torch_export.create_program_policy(agent, setup)
    transform = transform.append(partial(sb3.convert_for_predict, agent))
    example, normalises = _compute_example_input(transform, observation), not transform.has_vector_wrappers
    return sb3.create_transformed_policy(agent, setup, transform, example, normalises=normalises)


def _compute_example_input(transform: Transform, observation: Any) -> Any:
    try:
        with reject_hidden_state():
            first, second = (to_arrays(transform.start_episode()(deepcopy(observation))) for _ in range(2))
    except GridArenaError:
        raise
    except Exception as error:
        raise OptionError(
            f"preprocess raised {type(error).__name__}: {error}. It is given one observation, as the task gives it."
        ) from error
    if not all(map(np.array_equal, iter_arrays(first), iter_arrays(second))):
        raise OptionError(
            "preprocess gives two different results for one observation, so it keeps a state or draws random "
            "numbers. Freeze its running statistics, and use stack= for earlier frames."
        )
    return first
