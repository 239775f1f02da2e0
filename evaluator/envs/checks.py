"""The checks of `gridarena plugins check` for the parts of a task that scoring does not use. Each returns a failure."""

import gymnasium
import numpy as np

from gridarena.evaluator.envs.factory import make_env, reset_env
from gridarena.evaluator.envs.info import stack_info
from gridarena.evaluator.envs.suite import Suite
from gridarena.evaluator.envs.task import Task
from gridarena.plugins.hooks import Step, TaskDescription
from gridarena.plugins.registry import get_registry
from gridarena.plugins.transforms.env_layers import StepRecorder

_MAX_STEPS = 1000


def check_description(suite: Suite) -> str | None:
    """Call the plugin's callbacks on random episodes, and batch the `info` that agents get."""
    description = get_registry().environments.get(suite.task.env) or TaskDescription()
    if len(description.action_names) not in (0, suite.spaces.action_count):
        return f"action_names has {len(description.action_names)} names, and needs {suite.spaces.action_count}."
    for seed in suite.seeds.tolist():
        with make_env(suite.task) as env:
            recorder = StepRecorder(env.unwrapped)
            reset_env(env, seed)
            env.action_space.seed(seed)
            for _ in range(_MAX_STEPS):
                try:
                    _, reward, terminated, truncated, info = env.step(env.action_space.sample())
                    step = Step(env.unwrapped, recorder.actions[-1], recorder.observation, reward, terminated, info)
                    for predicate in (*description.stages.values(), *description.mistakes.values()):
                        bool(predicate(step))
                    if (terminated or truncated) and description.describe_ending:
                        description.describe_ending(step)
                except Exception as error:
                    return f"with seed {seed}, a step or a callback raised {type(error).__name__}: {error}"
                stack_info(suite.task, [info])
                if terminated or truncated:
                    break
    return None


def check_rendering(task: Task) -> str | None:
    with make_env(task) as env:
        if type(env.unwrapped).render is gymnasium.Env.render:
            return None
    with make_env(task, render=True) as env:
        try:
            reset_env(env, 0)
            image = np.asarray(env.render())
        except Exception as error:
            return f"it raised {type(error).__name__}: {error}"
    if image.ndim != 3 or image.shape[2] not in (3, 4):
        return f'with render_mode="rgb_array", render must return shape (height, width, 3), got {image.shape}.'
    return None
