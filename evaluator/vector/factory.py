"""`gridarena.make_vec` and `gridarena.make_sb3_vec`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib.util import find_spec
from numbers import Integral
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv

from gridarena.evaluator.arguments import read_arguments
from gridarena.evaluator.envs.suite import VectorSettings
from gridarena.evaluator.envs.task import Task
from gridarena.evaluator.in_process import get_example_observation
from gridarena.evaluator.suites import load_suite
from gridarena.evaluator.vector.adapter import make_vector_env
from gridarena.evaluator.vector.wrappers import MapActions, TransformObservations
from gridarena.plugins.api import Setup
from gridarena.plugins.errors import GridArenaError, OptionError
from gridarena.plugins.options import Options, label_spaces
from gridarena.plugins.transforms.arrays import to_arrays
from gridarena.plugins.transforms.encoders import create_transform
from gridarena.plugins.transforms.env_layers import DESCRIPTION_ATTRIBUTE
from gridarena.plugins.transforms.layouts import iter_layout_groups
from gridarena.plugins.transforms.pipeline import AgentConfig, FrameStack, Transform
from gridarena.plugins.transforms.scenes import get_required_view

POOL_FIRST_SEED = 1 << 40
"""Far above the seeds that evaluations use."""


def make_vec(
    env: Any,
    num_envs: int,
    *,
    view: str = "partial",
    image_only: bool = False,
    axes: str | None = None,
    scale: float | Sequence[float] | None = None,
    encoding: str | None = None,
    direction: str | None = None,
    preprocess: Callable[[Any], Any] | None = None,
    stack: int | None = None,
    action_map: Sequence[int] | None = None,
    render_mode: str | None = None,
    autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
    start_pool: int | None = 20_000,
    threads: int = 1,
    copy: bool = True,
    **env_kwargs: Any,
) -> VectorEnv:
    """Make a vector environment, on the task's kernels if it has them and otherwise on its reference environment.

    Pass the result as `env=` to `export`, `evaluate` or `submit`, which then read the preprocessing from it.

    Args:
        env: The task's id, "module:Class", a class or function that makes an environment, or one to copy.
        num_envs: The number of sub-environments. `reset(seed=s)` resets sub-environment i with the seed s + i.
        view: "full" selects Minigrid's whole grid.
        image_only: Returns Minigrid's image instead of its dict. The next four arguments and `stack` imply it.
        axes: The option of that name, as are `scale`, `encoding` and `direction`.
        preprocess: Maps one observation to an array, instead of those four options.
        stack: The number of observations to stack on a new first axis. The first observation pads the stack.
        action_map: For each action of the vector environment, the task's action.
        render_mode: "rgb_array" enables `render`.
        autoreset_mode: One of Gymnasium's three modes.
        start_pool: The number of pregenerated initial states that later episodes sample. With None, each is generated
            at its reset, which is slower and gives exactly the episodes of a `SyncVectorEnv`.
        threads: The number of threads that step Minigrid's kernels.
        copy: With False, the next step may overwrite the returned observations.
        **env_kwargs: The task's arguments.

    Returns:
        A `gymnasium.vector.VectorEnv`.

    Raises:
        GridArenaError: The task or another argument is invalid.
    """
    if not isinstance(num_envs, Integral) or num_envs < 1:
        raise OptionError(f"num_envs must be a positive integer, got {num_envs!r}.")
    if render_mode not in (None, "rgb_array"):
        raise OptionError(f'render_mode must be "rgb_array" or None, got {render_mode!r}.')
    image_options = Options.parse({"axes": axes, "scale": scale, "encoding": encoding, "direction": direction})
    options = image_options.with_defaults(Options.parse({"view": view, "action_map": action_map}))
    task, custom_transform = _read_task(env, env_kwargs), Transform.from_preprocess(preprocess or _identity, stack)
    pool = load_suite(task, range(POOL_FIRST_SEED, POOL_FIRST_SEED + (start_pool or 1)))
    if (option_names := " and ".join(image_options.to_dict())) and (preprocess or not pool.spaces.has_grid_image):
        reason = (
            "preprocess makes the whole observation" if preprocess else f"{task.env} does not give Minigrid's images"
        )
        raise OptionError(f"Leave out {option_names}: {reason}.")
    mode, required_view = AutoresetMode(autoreset_mode), get_required_view(options)
    settings = VectorSettings(int(num_envs), required_view, mode, bool(start_pool), threads, copy, bool(render_mode))
    envs = make_vector_env(pool, settings)

    transform, input_options = None, Options()
    if not preprocess and pool.spaces.has_grid_image and (image_only or option_names or stack):
        transform, frame_space, input_options = _create_image_transform(Setup(task.env, pool.spaces, options, "cpu"))
        transform = transform.with_frame_stack(FrameStack(stack)) if stack else transform
        envs = TransformObservations(envs, transform, frame_space)
    elif custom_transform and (preprocess or stack):
        frame = custom_transform.compute_frame(get_example_observation(pool, Options(view=options.view)))
        envs = TransformObservations(envs, custom_transform, _infer_space(to_arrays(frame)))
        # An agent that was trained on these environments expects arrays, whatever preprocess returns.
        transform = replace(custom_transform.append(to_arrays), has_preprocess=False)
    if options.action_map:
        envs = MapActions(envs, options.action_map, pool.spaces)

    task_options = Options(view=options.view, action_map=options.action_map)
    config = AgentConfig(replace(task_options, encoding="scene" if required_view == "scene" else None), transform)
    setattr(envs, DESCRIPTION_ATTRIBUTE, (task.factory or task.env, dict(task.kwargs), config))
    label_spaces(envs, None if preprocess or stack else input_options, task_options)
    return envs


def make_sb3_vec(env: Any, n_envs: int = 1, *, seed: int | None = None, **arguments: Any) -> Any:
    """Make a vector environment for Stable-Baselines3. A Minigrid task returns only its image.

    Args:
        env: As for `make_vec`.
        n_envs: The number of sub-environments.
        seed: The seed of the first reset.
        **arguments: Those of `make_vec`, except `autoreset_mode`, `copy` and `image_only`.

    Returns:
        A `VecEnv` that reports episode statistics.

    Raises:
        GridArenaError: Stable-Baselines3 is not installed, or an argument is invalid.
    """
    if not find_spec("stable_baselines3"):
        raise GridArenaError("make_sb3_vec needs Stable-Baselines3. Run: pip install stable-baselines3")
    if reserved_names := arguments.keys() & {"autoreset_mode", "copy", "image_only"}:
        raise OptionError(
            f"Leave out {min(reserved_names)}: Stable-Baselines3 requires the value that make_sb3_vec sets."
        )
    from gridarena.evaluator.vector.sb3 import Sb3VecEnv

    envs = Sb3VecEnv(make_vec(env, n_envs, image_only=True, autoreset_mode=AutoresetMode.SAME_STEP, **arguments))
    if seed is not None:
        envs.seed(seed)
    return envs


def _read_task(env: Any, env_kwargs: dict[str, Any]) -> Task:
    tasks, config = read_arguments([env], env_kwargs, None)
    if config.transform or config.options != Options():
        raise OptionError(
            "make_vec does not copy the wrappers of env. Leave them out and give preprocess, stack or action_map, or "
            "give a function that makes the wrapped environment."
        )
    return tasks[0]


def _create_image_transform(setup: Setup) -> tuple[Transform, spaces.Box, Options]:
    """Return the transform of Minigrid's image, its space and its complete options.

    The image stays uint8 wherever one of Minigrid's own wrappers would produce it.
    """
    declared = setup.options
    if declared.encoding == "scene":
        raise OptionError('To render the whole grid, give encoding="pixels" and view="full".')
    axes = "yxc" if declared.encoding == "pixels" else "xyc"
    options = declared.with_defaults(Options(axes=axes, scale=1.0, encoding="raw", direction="none"))
    is_image = options.encoding in ("raw", "pixels") and options.direction == "none"
    dtype = np.uint8 if is_image and not (declared.axes or declared.scale) else np.float32
    (shape,) = next(iter_layout_groups(replace(setup, options=options))).values()
    high = 1 if options.encoding == "onehot" else 255 / np.min(options.scale or 1)
    return (
        create_transform(options, setup.spaces, shape, dtype),
        spaces.Box(0, dtype(max(high, 1)), shape, dtype),
        options,
    )


def _infer_space(frame: Any) -> spaces.Space:
    if isinstance(frame, dict):
        return spaces.Dict({name: _infer_space(part) for name, part in frame.items()})
    if isinstance(frame, tuple):
        return spaces.Tuple(map(_infer_space, frame))
    if frame.dtype.kind in "iu":
        return spaces.Box(np.iinfo(frame.dtype).min, np.iinfo(frame.dtype).max, frame.shape, frame.dtype)
    low, high = (0, 1) if frame.dtype.kind == "b" else (-np.inf, np.inf)
    return spaces.Box(low, high, frame.shape, frame.dtype)


def _identity(observation: Any) -> Any:
    return observation
