"""Loads a Stable-Baselines3 model in memory. Its own submodules run, so any features extractor is supported."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from gridarena.plugins.api import Setup
from gridarena.plugins.errors import CheckpointError
from gridarena.plugins.loaders.sb3.gymnasium_checks import (
    SavedSpace,
    check_action_space,
    verify_gymnasium_model,
    was_normalised,
)
from gridarena.plugins.loaders.sb3.minigrid_checks import (
    TrainingSpace,
    create_rebuild_error,
    declare_labels,
    find_candidate_options,
    mark_action_map_as_guess,
)
from gridarena.plugins.loaders.sb3.network import Actor
from gridarena.plugins.loaders.sb3.normalisation import Normalisation, Statistics, TrainingRecord
from gridarena.plugins.loaders.torch.call_inference import infer_step_from_example
from gridarena.plugins.loaders.torch.introspection import copy_for_evaluation
from gridarena.plugins.loaders.torch.layers import Lambda
from gridarena.plugins.loaders.torch.policy import TorchPolicy
from gridarena.plugins.loaders.torch.step import StepModule
from gridarena.plugins.options import Options
from gridarena.plugins.transforms.arrays import map_arrays, to_arrays
from gridarena.plugins.transforms.layouts import get_layout
from gridarena.plugins.transforms.pipeline import Transform

_SUPPORTED_METHODS = [
    f"{kind}Policy._predict"
    for kind in ("ActorCritic", "RecurrentActorCritic", "DQN", "SAC", "TD3", "QRDQN", "TQC", "CrossQ", "ARS")
]


def is_sb3_model(agent: object) -> bool:
    """Whether `agent` is a model. Raises `CheckpointError` for a model's policy, actor or method.

    Their `forward` samples or leaves actions between -1 and 1, and they lack the model's wrappers. A DQN's `q_net` is
    an ordinary module, whose `forward` gives the Q-values.
    """
    owner = getattr(agent, "__self__", agent)
    class_names = {kind.__name__ for kind in type(owner).__mro__ if kind.__module__.startswith("stable_baselines3.")}
    is_model, is_policy = "BaseAlgorithm" in class_names, "BasePolicy" in class_names and "QNetwork" not in class_names
    if is_policy or (is_model and owner is not agent):
        part = "policy or actor" if is_policy else "method"
        raise CheckpointError(f"This is a Stable-Baselines3 model's {part}. Give the model itself.")
    return is_model


def has_known_actor(model: Any) -> bool:
    """Whether its policy chooses actions as one of the algorithms whose submodules `_build_head` knows."""
    return type(model.policy)._predict.__qualname__ in _SUPPORTED_METHODS


def create_sb3_policy(model: Any, setup: Setup) -> TorchPolicy:
    setup = declare_training_actions(model, declare_labels(setup, vars(model.action_space)), checks_observations=True)
    actor, states = _extract_actor(model, setup, normalises=True)
    lacks_statistics: bool | None
    if setup.spaces.has_grid_image:
        candidates, lacks_statistics = _find_minigrid_candidates(model, actor, setup), False
    else:
        observations, actions = map(_convert_space, (model.observation_space, model.action_space))
        record, statistics = _read_record(model), _read_statistics(model)
        candidates, lacks_statistics = verify_gymnasium_model(
            observations, actions, record, statistics, setup, squashes=False
        )
    example = torch.zeros(1, *_convert_space(model.observation_space).shape, device=setup.device)
    shapes = dict.fromkeys(map(get_layout, candidates), tuple(example.shape))
    step = StepModule(actor, example, (example, *states))
    policy = TorchPolicy(step, step.create_signature(shapes), setup)
    policy.set_candidates(candidates)
    # A model that has stepped its current environment received its observations from it.
    if lacks_statistics is None and (model._last_obs is None or not model.get_env()):
        policy.guesses = [*policy.guesses, "scale"]
    mark_action_map_as_guess(policy, getattr(model.action_space, "n", setup.action_count), setup)
    return policy


def create_transformed_policy(
    model: Any, setup: Setup, transform: Transform, example: Any, *, normalises: bool
) -> TorchPolicy:
    """Return the policy of a model behind the caller's `transform`. `example` is one of its outputs."""
    setup = declare_training_actions(model, setup, checks_observations=False)
    actor, states = _extract_actor(model, setup, normalises=normalises)
    step, signature = infer_step_from_example(actor, to_arrays(example), setup.device, states=states)
    policy = TorchPolicy(step, signature, setup, transform)
    mark_action_map_as_guess(policy, getattr(model.action_space, "n", setup.action_count), setup)
    return policy


def convert_for_predict(model: Any, value: Any) -> Any:
    """Convert `value` as `predict` does, which transposes an image to the model's channel order."""
    tensors, _ = model.policy.obs_to_tensor(to_arrays(value))
    return map_arrays(lambda tensor: tensor[0], tensors)


def declare_training_actions(model: Any, setup: Setup, *, checks_observations: bool) -> Setup:
    # It imports Gymnasium, which an agent that is not a Stable-Baselines3 model does not need.
    from gridarena.plugins.loaders.sb3.training_env import verify_training_env

    return setup.with_default_options(verify_training_env(model, setup, checks_observations=checks_observations))


def _find_minigrid_candidates(model: Any, actor: Actor, setup: Setup) -> list[Options]:
    space, rows = model.observation_space, model._last_obs
    is_bytes = space.dtype == np.uint8
    if actor.normalisation:
        rows = model.get_vec_normalize_env().get_original_obs()
        is_bytes = rows.dtype == np.uint8
    last = rows[0] if isinstance(rows, np.ndarray) and rows.size else None
    return find_candidate_options(
        TrainingSpace(type(space).__name__, space.shape or (), is_bytes, last, vars(space)), setup
    )


def _convert_space(space: Any) -> SavedSpace:
    if hasattr(space, "low"):
        return SavedSpace("Box", space.shape, str(space.dtype), np.array([space.low, space.high], float).reshape(2, -1))
    if np.isscalar(getattr(space, "n", ())):
        return SavedSpace(type(space).__name__, (int(space.n),), start=int(getattr(space, "start", 0)))
    return SavedSpace(type(space).__name__, ())


def _read_record(model: Any) -> TrainingRecord:
    is_off_policy = hasattr(model, "replay_buffer")
    return TrainingRecord.from_attributes(
        vars(model), model._last_obs, model._last_original_obs, is_off_policy=is_off_policy
    )


def _read_statistics(model: Any) -> Statistics | None:
    wrapper = model.get_vec_normalize_env()
    return Statistics.from_wrapper(wrapper) if wrapper else None


def _extract_actor(model: Any, setup: Setup, *, normalises: bool) -> tuple[Actor, list[torch.Tensor]]:
    """Return a copy of the model's actor, and its initial recurrent state.

    With `normalises`, it includes the VecNormalize that the model was trained behind.
    """
    if setup.spaces.has_grid_image and (type(model.action_space).__name__ != "Discrete" or model.action_space.start):
        raise create_rebuild_error(f"the action space {model.action_space}", setup)
    if not setup.spaces.has_grid_image:
        check_action_space(_convert_space(model.action_space), setup)
    normalisation = read_normalisation(model, setup) if normalises else None
    policy: Any = copy_for_evaluation(model.policy, setup.device)
    lstm_weights = policy.lstm_actor.all_weights if hasattr(policy, "lstm_actor") else []
    actor = Actor(normalisation, Lambda(_extract_features, policy), lstm_weights, _build_head(policy))
    return actor.to(setup.device).eval(), [torch.zeros(1, size, device=setup.device) for size in actor.state_sizes]


def _is_missing_statistics(model: Any, setup: Setup) -> bool:
    """Whether it shows that it was trained behind a VecNormalize that it no longer has."""
    last, original = model._last_obs, model._last_original_obs
    if model.get_vec_normalize_env() or not isinstance(original, np.ndarray):
        return False
    if setup.spaces.has_grid_image and last is not None:
        return bool(last.min() < 0 <= original.min())
    if setup.options.scale:
        return False
    if setup.spaces.has_grid_image:
        return not (hasattr(model.policy, "q_net") and len(model.observation_space.shape) == 3)
    return bool(was_normalised(_convert_space(model.observation_space), _read_record(model), setup))


def read_normalisation(model: Any, setup: Setup) -> Normalisation | None:
    if _is_missing_statistics(model, setup):
        raise CheckpointError(
            "This model seems to have been trained with VecNormalize, whose statistics it lacks. Load it with "
            "env=VecNormalize.load(...). If another wrapper changed its observations, give the wrapped environment as "
            "env=. If none did, give the option scale=1."
        )
    if not (statistics := _read_statistics(model)):
        return None
    shape = model.get_vec_normalize_env().observation_space.shape
    if contradiction := statistics.find_contradiction(_read_record(model), shape):
        raise CheckpointError(
            f"This model's VecNormalize holds the statistics of another model: {contradiction}. Load those of its "
            "training with env=VecNormalize.load(...)."
        )
    return statistics.normalisation


def _extract_features(policy: Any, observation: Any) -> torch.Tensor:
    # This module is imported for every torch agent, and Stable-Baselines3 may not be installed.
    from stable_baselines3.common.policies import BaseModel

    if hasattr(policy.observation_space, "n") and observation.shape[-1] > 1:
        observation = observation.argmax(-1)  # The library applies the one-hot encoding itself.
    if hasattr(policy, "actor"):
        return policy.actor.extract_features(observation, policy.actor.features_extractor)
    if hasattr(policy, "q_net") or hasattr(policy, "quantile_net"):
        return observation  # The Q-network calls its own extractor.
    if not hasattr(policy, "mlp_extractor"):  # ARS
        return policy.extract_features(observation, policy.features_extractor)
    return BaseModel.extract_features(policy, observation, policy.pi_features_extractor)


def _build_head(policy: Any) -> nn.Module:
    """Return the submodules that map features to scores, or to a continuous action."""
    unscale = Lambda(partial(_unscale_action, policy.action_space))
    if actor := getattr(policy, "actor", None):
        layers = [actor.latent_pi, actor.mu, nn.Tanh()] if hasattr(actor, "latent_pi") else [actor.mu]
        return nn.Sequential(*layers, unscale)
    if hasattr(policy, "q_net"):
        return policy.q_net
    if hasattr(policy, "quantile_net"):
        return nn.Sequential(policy.quantile_net, Lambda(lambda quantiles: quantiles.mean(1)))
    if not hasattr(policy, "mlp_extractor"):  # ARS has any tanh in its network.
        return nn.Sequential(policy.action_net, *[unscale] * policy.squash_output)
    layers = [Lambda(lambda mlp, features: mlp.forward_actor(features), policy.mlp_extractor), policy.action_net]
    if hasattr(policy.action_space, "n"):
        return nn.Sequential(*layers, nn.LogSoftmax(-1))
    return nn.Sequential(*layers, nn.Tanh(), unscale) if policy.squash_output else nn.Sequential(*layers)


def _unscale_action(space: Any, squashed: torch.Tensor) -> torch.Tensor:
    """Map values between -1 and 1 to the bounds of `space`."""
    low, high = (squashed.new_tensor(bound.ravel()) for bound in (space.low, space.high))
    return low + 0.5 * (squashed + 1) * (high - low)
