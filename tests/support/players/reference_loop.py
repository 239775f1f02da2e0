"""A reference rollout loop on unmodified Gymnasium, and small controllers for its tasks."""

import random
from typing import Any, NamedTuple

import gymnasium
import numpy as np


def run_gymnasium_loop(make, act, seeds):
    """Each seed's (steps, return), in a new environment. `make` is an id or a function."""
    episodes = []
    for seed in seeds:
        env = gymnasium.make(make) if isinstance(make, str) else make()
        (observation, _), steps, total, is_over = env.reset(seed=seed), 0, 0.0, False
        while not is_over:
            observation, reward, terminated, truncated, _ = env.step(act(observation))
            steps, total, is_over = steps + 1, total + float(reward), terminated or truncated
        episodes.append((steps, total))
    return episodes


def get_steps_and_returns(result):
    return [(episode.steps, episode.total_reward) for episode in result.episodes]


def compute_swing_up_torque(observation):
    cosine, sine, spin = observation
    energy_needed = 15 * (1 - cosine) - spin * spin / 2
    torque = -10 * sine - 2 * spin if cosine > 0.85 else np.sign(spin) * energy_needed
    return np.clip([torque], -2, 2).astype(np.float32)


CONTROLLERS = {
    "CartPole-v1": lambda observation: int(
        0.1 * observation[0] + 0.5 * observation[1] + 10 * observation[2] + 2 * observation[3] > 0
    ),
    "Pendulum-v1": compute_swing_up_torque,
    "MountainCar-v0": lambda observation: 2 * int(observation[1] >= 0),
    "MountainCarContinuous-v0": lambda observation: np.array([np.tanh(300 * observation[1] + 0.3)], np.float32),
    "Acrobot-v1": lambda observation: 2 * int(observation[5] > 0),
}


class FunctionAgent:
    """A simple agent made of a function."""

    def __init__(self, act):
        self.act = act


class Transition(NamedTuple):
    action: Any
    observation: Any
    reward: float
    terminated: bool
    info: dict


def record_transitions(env, act, seed):
    """Run one episode. The global generators are seeded as GridArena documents it."""
    random.seed(seed)
    (observation, _), transitions, is_over = env.reset(seed=seed), [], False
    while not is_over:
        action = act(observation)
        observation, reward, terminated, truncated, info = env.step(action)
        transitions.append(Transition(action, observation, float(reward), terminated, info))
        is_over = terminated or truncated
    return transitions


def control_lander(observation):
    """The heuristic of Gymnasium's LunarLander module, which lands on most seeds."""
    x, y, x_speed, y_speed, angle, spin, left_contact, right_contact = observation.tolist()
    turn = (min(max(x * 0.5 + x_speed, -0.4), 0.4) - angle) * 0.5 - spin
    lift = (0.55 * abs(x) - y) * 0.5 - y_speed * 0.5
    if left_contact or right_contact:
        turn, lift = 0, -y_speed * 0.5
    return 2 if lift > max(abs(turn), 0.05) else 3 if turn < -0.05 else 1 if turn > 0.05 else 0


def compute_optimal_actions(env_id, **kwargs):
    """Return the best action in each state of a tabular task, by value iteration."""
    table = gymnasium.make(env_id, **kwargs).unwrapped.P
    values = [0.0] * len(table)
    for _ in range(25):
        q_values = [
            [sum(p * (reward + 0.9 * values[to] * (not ends)) for p, to, reward, ends in rows) for rows in row.values()]
            for row in table.values()
        ]
        values = list(map(max, q_values))
    return np.argmax(q_values, axis=1).tolist()
