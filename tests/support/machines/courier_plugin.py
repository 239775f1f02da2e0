"""A plugin whose tasks name their actions and stages. A courier fetches a parcel from the end of a corridor."""

import random

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit

import gridarena

LENGTH, MAX_STEPS = 6, 24


class Courier(gymnasium.Env):
    """Its actions start at -1, and it draws from the `random` module."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 5}  # noqa: RUF012
    observation_space = spaces.Box(0, LENGTH, (2,), np.float32)
    action_space = spaces.Discrete(3, start=-1)

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.has_parcel = random.randrange(2, LENGTH), False
        return self._observe(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        move, is_loading = self._decode(action)
        self.is_blocked = self.position + move > LENGTH
        self.position = min(self.position + move, LENGTH)
        self.has_parcel |= is_loading and self.position == LENGTH
        is_delivered = self.has_parcel and self.position == 0
        reward = 10 * is_delivered - random.random() / 10
        return self._observe(), reward, is_delivered or self.position < 0, False, {"is_success": is_delivered}

    def render(self):
        image = np.zeros((32, 32 * (LENGTH + 2), 3), np.uint8)
        image[:, 32 * (self.position + 1) : 32 * (self.position + 2), int(self.has_parcel)] = 255
        return image

    def _decode(self, action):
        return action, action == 0

    def _observe(self):
        return np.array([max(self.position, 0), self.has_parcel], np.float32)


class MultiDiscreteCourier(Courier):
    action_space = spaces.MultiDiscrete([3, 2])

    def _decode(self, action):
        return int(action[0]) - 1, bool(action[1])


class MultiBinaryCourier(Courier):
    action_space = spaces.MultiBinary(3)

    def _decode(self, action):
        return int(action[1]) - int(action[0]), bool(action[2])


def make_spec(env_id, env_class, action_names):
    return gridarena.EnvironmentSpec(
        env_id,
        lambda render_mode=None: TimeLimit(env_class(render_mode), MAX_STEPS),
        action_names=action_names,
        stages={
            "loaded the parcel": lambda step: step.env.has_parcel,
            "delivered it": lambda step: step.info["is_success"],
        },
        mistakes={"walking into the wall": lambda step: step.env.is_blocked},
        describe_ending=lambda step: "left through the door" if step.env.position < 0 else None,
    )


@gridarena.hookimpl
def register_environments():
    return [
        make_spec("Courier-v0", Courier, ["west", "load", "east"]),
        make_spec("MultiDiscreteCourier-v0", MultiDiscreteCourier, ["direction", "load"]),
        make_spec("MultiBinaryCourier-v0", MultiBinaryCourier, ["west", "east", "load"]),
    ]
