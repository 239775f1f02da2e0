"""The action names, stages and endings of Gymnasium's own tasks.

On a kernel, a step's `env` is not stepped, its `info` is empty and its arrays are lists. The callbacks of a task that
has a kernel therefore read only constants from `env`.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import ActionWrapper
from gymnasium.spaces import Discrete
from gymnasium.wrappers import ClipAction, RescaleAction, StickyAction

from gridarena.evaluator.envs.base import replay_actions
from gridarena.evaluator.envs.factory import iter_layers, make_env
from gridarena.evaluator.envs.gymnasium.reference import is_goal_terminated
from gridarena.evaluator.envs.outcomes import RUNNING
from gridarena.evaluator.envs.suite import Suite
from gridarena.evaluator.envs.task import Task
from gridarena.evaluator.envs.tracing import EpisodeTrace
from gridarena.plugins.errors import TaskError
from gridarena.plugins.hooks import Step, TaskDescription

_PICK_UP, _DROP_OFF, _ILLEGAL_ACTION_REWARD, _IN_TAXI = 4, 5, -10, 4
_CLIFF_REWARD = -100
_UPRIGHT_COSINE = math.cos(math.radians(15))
_HALFWAY_UPHILL = 0.0
"""The valley is at -0.52, and the flag at 0.45 or 0.5."""


def _is_terminated(step: Step) -> bool:
    return step.terminated


def _is_at_lake_goal(step: Step) -> bool:
    return step.terminated and step.env.desc.flat[step.observation] == b"G"


def _describe_lake_ending(step: Step) -> str | None:
    if not step.terminated:
        return "stayed on the ice until the time limit"
    return "reached the goal" if _is_at_lake_goal(step) else "fell into a hole"


def _describe_blackjack_ending(step: Step) -> str | None:
    if not step.terminated:
        return None
    if step.action:
        return "went bust"
    return "beat the dealer" if step.reward > 0 else "stuck and lost" if step.reward else "drew"


def _describe_cart_pole_ending(step: Step) -> str:
    if not step.terminated:
        return "kept the pole up until the time limit"
    # The observation is rounded, so it is not compared with the limit that the state has exceeded.
    position, _, angle, _ = map(abs, step.observation)
    has_fallen = angle / step.env.theta_threshold_radians > position / step.env.x_threshold
    return "ended when the pole fell" if has_fallen else "ended when the cart left the track"


def _describe_pendulum_ending(step: Step) -> str:
    cosine, _, angular_velocity = step.observation
    if cosine > _UPRIGHT_COSINE and abs(angular_velocity) < 1:
        return "ended balanced upright"
    return "ended above the horizontal, but not balanced" if cosine > 0 else "ended below the horizontal"


def _get_acrobot_height(step: Step) -> float:
    """The tip's height above the pivot, in link lengths."""
    cosine_1, sine_1, cosine_2, sine_2, _, _ = step.observation
    return -cosine_1 - (cosine_1 * cosine_2 - sine_1 * sine_2)


def _has_landed(step: Step) -> bool:
    """Box2D puts a body to sleep when it has come to rest."""
    return step.terminated and not step.env.lander.awake and not step.env.game_over


def _describe_lander_ending(step: Step) -> str:
    env = step.env
    if _has_landed(step):
        return (
            f"landed {'between' if env.helipad_x1 <= env.lander.position.x <= env.helipad_x2 else 'outside'} the flags"
        )
    if step.terminated:
        return "crashed" if env.game_over else "flew out of bounds"
    if any(leg.ground_contact for leg in env.legs):
        return "touched down, but had not come to rest at the time limit"
    return "kept flying until the time limit"


def _has_finished_course(step: Step) -> bool:
    return step.terminated and not step.env.game_over and step.env.hull.position.x > 0


def _describe_walker_ending(step: Step) -> str:
    if not step.terminated:
        return "stayed up until the time limit, short of the end"
    if step.env.game_over:
        return "fell over"
    return "reached the end of the course" if _has_finished_course(step) else "walked backwards off the course"


_MOUNTAIN_CAR_STAGES = {
    "climbed halfway up the right hill": lambda step: step.observation[0] >= _HALFWAY_UPHILL or step.terminated,
    "reached the flag": _is_terminated,
}
_LEG_JOINTS = ("thigh", "leg", "foot")
_DESCRIPTIONS = {
    "TaxiEnv": TaskDescription(
        action_names=("south", "north", "east", "west", "pick up", "drop off"),
        stages={
            # The state is ((row * 5 + column) * 5 + passenger) * 4 + destination.
            "picked up the passenger": lambda step: step.observation // 4 % 5 == _IN_TAXI,
            "delivered the passenger": _is_terminated,
        },
        mistakes={
            "attempting illegal pick-ups": lambda step: (
                step.action == _PICK_UP and step.reward == _ILLEGAL_ACTION_REWARD
            ),
            "attempting illegal drop-offs": lambda step: (
                step.action == _DROP_OFF and step.reward == _ILLEGAL_ACTION_REWARD
            ),
        },
    ),
    "FrozenLakeEnv": TaskDescription(
        action_names=("left", "down", "right", "up"),
        stages={"reached the goal": _is_at_lake_goal},
        describe_ending=_describe_lake_ending,
    ),
    "CliffWalkingEnv": TaskDescription(
        action_names=("up", "right", "down", "left"),
        stages={"reached the goal": _is_terminated},
        mistakes={"falling off the cliff": lambda step: step.reward == _CLIFF_REWARD},
    ),
    "BlackjackEnv": TaskDescription(action_names=("stick", "hit"), describe_ending=_describe_blackjack_ending),
    "CartPoleEnv": TaskDescription(
        action_names=("push left", "push right"), describe_ending=_describe_cart_pole_ending
    ),
    "MountainCarEnv": TaskDescription(action_names=("push left", "coast", "push right"), stages=_MOUNTAIN_CAR_STAGES),
    "Continuous_MountainCarEnv": TaskDescription(action_names=("force",), stages=_MOUNTAIN_CAR_STAGES),
    "AcrobotEnv": TaskDescription(
        action_names=("torque -1", "torque 0", "torque +1"),
        stages={
            "swung the tip above the pivot": lambda step: _get_acrobot_height(step) > 0,
            "swung it above the line": _is_terminated,
        },
    ),
    "PendulumEnv": TaskDescription(action_names=("torque",), describe_ending=_describe_pendulum_ending),
    "LunarLander": TaskDescription(
        action_names=("idle", "left engine", "main engine", "right engine"),
        stages={"landed": _has_landed},
        describe_ending=_describe_lander_ending,
    ),
    "BipedalWalker": TaskDescription(
        action_names=("hip 1", "knee 1", "hip 2", "knee 2"),
        stages={"reached the end of the course": _has_finished_course},
        describe_ending=_describe_walker_ending,
    ),
    # The tasks below have no callbacks, since replaying their episodes would take too long.
    "CarRacing": TaskDescription(action_names=("idle", "steer right", "steer left", "gas", "brake")),
    "InvertedPendulumEnv": TaskDescription(action_names=("force",), termination="ended when the pole fell"),
    "InvertedDoublePendulumEnv": TaskDescription(action_names=("force",), termination="ended when the poles fell"),
    "HopperEnv": TaskDescription(action_names=_LEG_JOINTS, termination="fell over"),
    "Walker2dEnv": TaskDescription(
        action_names=[f"{side} {joint}" for side in ("right", "left") for joint in _LEG_JOINTS], termination="fell over"
    ),
    "HalfCheetahEnv": TaskDescription(
        action_names=[f"{side} {joint}" for side in ("back", "front") for joint in ("thigh", "shin", "foot")]
    ),
    "AntEnv": TaskDescription(termination="left the range of healthy heights"),
    "HumanoidEnv": TaskDescription(termination="fell over"),
}
"""By the name of the unwrapped environment's class."""
_CONTINUOUS_ACTION_NAMES = {"LunarLander": ("main engine", "side engines"), "CarRacing": ("steering", "gas", "brake")}


def describe_task(task: Task) -> TaskDescription:
    try:
        with make_env(task) as env:
            return _describe_env(env)
    except TaskError:  # A web server may lack a package that its workers have.
        return TaskDescription()


def ends_at_goal(task: Task) -> bool:
    with suppress(TaskError), make_env(task) as env:
        return is_goal_terminated(task, env)
    return False


def trace_kernel_episodes(suite: Suite, traces: Sequence[EpisodeTrace]) -> None:
    env, reference = suite.make_env(np.array([trace.episode.seed_index for trace in traces])), make_env(suite.task)
    env.reset()
    for actions, slots, (observations,) in replay_actions(env, [trace.episode.actions for trace in traces]):
        rows = np.arange(len(slots)) if traces[0].needs_every_step else np.flatnonzero(env.outcomes[slots])
        slots, observations = slots[rows], observations[rows]
        columns = (slots, actions[rows], env.rewards[slots], env.terminated[slots], env.outcomes[slots])
        for observation, slot, action, reward, terminated, outcome in zip(
            observations.tolist(), *(column.tolist() for column in columns), strict=True
        ):
            step = Step(reference.unwrapped, action, observation, reward, terminated, {})
            traces[slot].add_step(env.step_count, step)
            if outcome != RUNNING:
                traces[slot].end_episode(step)


def _describe_env(env: Any) -> TaskDescription:
    """A subclass or a custom wrapper may change any rule, so it gets no description."""
    layers, inner = list(iter_layers(env)), env.unwrapped
    if not all(type(layer).__module__.startswith(("gymnasium.", "ale_py.")) for layer in layers):
        return TaskDescription()
    name = type(inner).__name__
    if name == "AtariEnv":
        description = TaskDescription(action_names=[meaning.lower() for meaning in inner.get_action_meanings()])
    else:
        description = _DESCRIPTIONS.get(name, TaskDescription())
    if name in ("AtariEnv", *_CONTINUOUS_ACTION_NAMES) and not isinstance(inner.action_space, Discrete):
        description = replace(description, action_names=_CONTINUOUS_ACTION_NAMES.get(name, ()))
    is_remapped = any(
        isinstance(layer, ActionWrapper) and not isinstance(layer, ClipAction | RescaleAction | StickyAction)
        for layer in layers
    )
    return replace(description, action_names=()) if is_remapped else description
