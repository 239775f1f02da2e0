"""Runs a policy that acts in the space of a `RescaleAction` wrapper."""

from dataclasses import replace
from typing import Any

import numpy as np

from gridarena.plugins.api import Batch, Policy, PolicyInfo, Setup
from gridarena.plugins.errors import AgentError
from gridarena.plugins.options import Options
from gridarena.plugins.spaces import Box


def apply_wrapper_space(setup: Setup, wrapper: Any) -> Setup:
    """Return `setup` with the action space of `wrapper`."""
    space = wrapper.action_space
    low, high = (np.unique(bound).tolist() for bound in (space.low, space.high))
    bounds = [
        values[0] if len(values) == 1 else tuple(bound.ravel().tolist())
        for values, bound in ((low, space.low), (high, space.high))
    ]
    return replace(setup, spaces=replace(setup.spaces, action=Box(space.shape, str(space.dtype), *bounds)))


class WrappedActionPolicy(Policy):
    """Passes each action of `policy` through `wrapper.action`."""

    def __init__(self, policy: Policy, wrapper: Any) -> None:
        self.policy, self.wrapper = policy, wrapper
        vars(self).update(vars(PolicyInfo.from_policy(policy)))

    def use(self, convention: Options) -> None:
        self.policy.use(convention)

    def has_drawn_random_numbers(self) -> bool:
        return self.policy.has_drawn_random_numbers()

    def count_flops(self) -> int | None:
        return self.policy.count_flops()

    def act(self, batch: Batch) -> np.ndarray:
        space = self.wrapper.action_space
        actions = np.asarray(self.policy.act(batch), space.dtype).reshape(len(batch), -1)
        if actions.shape[1] != space.low.size:
            raise AgentError(f"its action has {actions.shape[1]} values where the task's has {space.low.size}.")
        return np.array([self.wrapper.action(action.reshape(space.shape)).ravel() for action in actions])
