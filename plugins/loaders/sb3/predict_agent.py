"""Runs a Stable-Baselines3 model through its own `predict`, where its actor cannot be extracted as one network."""

import inspect
from typing import Any

from gridarena.plugins.api import Policy, Setup
from gridarena.plugins.errors import CheckpointError
from gridarena.plugins.loaders.sb3.in_process import (
    declare_training_actions,
    has_known_actor,
    is_sb3_model,
    read_normalisation,
)
from gridarena.plugins.loaders.simple_agents import create_simple_policy
from gridarena.plugins.options import Options
from gridarena.plugins.spaces import to_gymnasium
from gridarena.plugins.transforms.pipeline import Transform

_ARRAY_SPACES = {"MultiDiscrete", "MultiBinary"}


def create_predict_policy(model: Any, setup: Setup, transform: Transform | None) -> Policy | None:
    """Return None unless `model` has its own way to choose actions, or spaces that only `predict` handles."""
    if not is_sb3_model(model):
        return None
    is_dict = hasattr(model.observation_space, "spaces") and not setup.spaces.has_grid_image
    has_array_space = {type(model.observation_space).__name__, type(model.action_space).__name__} & _ARRAY_SPACES
    if has_known_actor(model) and not is_dict and not has_array_space:
        return None
    setup = declare_training_actions(model, setup, checks_observations=not transform)
    if not transform:
        _check_space("observation", model.observation_space, to_gymnasium(setup.observation_space), setup)
    if not setup.options.action_map:
        _check_space("action", model.action_space, to_gymnasium(setup.action_space), setup)
    normaliser = None
    if not (transform and transform.has_vector_wrappers):
        normaliser = model.get_vec_normalize_env()
        if not normaliser and not is_dict:
            read_normalisation(model, setup)  # It rejects a model that has lost its VecNormalize.
    agent_class = _MaskedAgent if "action_masks" in inspect.signature(model.predict).parameters else _PredictAgent
    agent = agent_class(model, normaliser, is_greedy=setup.options.actions != "sample")
    policy = create_simple_policy(agent, setup, transform=transform, checks_exploration=False)
    policy.conventions = [Options(action_map=setup.options.action_map)]
    return policy


class _PredictAgent:
    def __init__(self, model: Any, normaliser: Any, *, is_greedy: bool) -> None:
        self._predict, self._is_greedy = model.predict, is_greedy
        self._normalise = normaliser.normalize_obs if normaliser else lambda observation: observation
        self.reset()

    def reset(self) -> None:
        self._state = None

    def act(self, observation: Any) -> Any:
        return self._predict_action(observation)

    def _predict_action(self, observation: Any, **keywords: Any) -> Any:
        observation = self._normalise(observation)
        action, self._state = self._predict(observation, self._state, deterministic=self._is_greedy, **keywords)
        return action


class _MaskedAgent(_PredictAgent):
    def act(self, observation: Any, info: dict[str, Any]) -> Any:  # type: ignore[override]
        if "action_mask" not in info:
            raise CheckpointError(
                'This model takes action masks, and the task does not pass info["action_mask"]. Give a function of the '
                "observation that computes the mask, and returns model.predict(observation, action_masks=mask, "
                "deterministic=True)[0]."
            )
        return self._predict_action(observation, action_masks=info["action_mask"].astype(bool))


def _check_space(kind: str, trained: Any, actual: Any, setup: Setup) -> None:
    """`predict` transposes an image itself, so the order of an array's axes is ignored."""

    def describe(space: Any) -> Any:
        if isinstance(subspaces := getattr(space, "spaces", None), dict):
            return {name: describe(subspace) for name, subspace in subspaces.items()}
        return sorted(space.shape) if kind == "observation" and len(space.shape or ()) == 3 else space

    if describe(trained) != describe(actual):
        raise CheckpointError(
            f"This model's {kind} space is {trained}, and that of {setup.env} is {actual}. If wrappers changed it, "
            "give the wrapped environment as env=."
        )
