"""Makes a task's reference environment with its wrappers, or raises `TaskError` with the cause and the remedy."""

import contextlib
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from importlib.util import find_spec
from threading import Lock
from traceback import extract_tb
from typing import Any

import gymnasium
from cachetools import LRUCache, cached
from gymnasium.envs.registration import EnvSpec
from gymnasium.error import DependencyNotInstalled
from gymnasium.wrappers import TimeLimit
from minigrid.minigrid_env import MiniGridEnv  # Importing Minigrid registers its ids.

from gridarena.evaluator.envs.global_generators import (
    GlobalGenerators,
    isolate_generators,
    refers_to_shared_generators,
    uses_global_generators,
)
from gridarena.evaluator.envs.task import DEFAULT_MAX_EPISODE_STEPS, RESERVED_ARGUMENTS, Task
from gridarena.plugins.errors import TaskError, suggest_name
from gridarena.plugins.registry import TASK_LIBRARY_PACKAGES, get_package_name, get_registry
from gridarena.plugins.transforms.task_wrappers import TASK_WRAPPERS

OBSERVATION_WRAPPERS = {name for name in TASK_WRAPPERS if name.endswith("Observation")} - {"MaxAndSkipObservation"}
"""The wrappers that change neither the dynamics nor the rewards."""
_EXAMPLE = '["FlattenObservation", {name = "FrameStackObservation", stack_size = 4}]'
_EXTRAS = {"box2d": "box2d", "mujoco": "mujoco", "imageio": "mujoco", "opencv": "atari"}
"""By a package name in an import error, the GridArena extra that installs the package."""
_ATARI_ID = re.compile(r"ALE/.*|\w+(NoFrameskip|Deterministic)-v\d|(Pong|Breakout|SpaceInvaders)-v\d")


def apply_wrappers(env: Any, specs: Any) -> Any:
    for wrapper_class, arguments in parse_wrappers(specs):
        env = wrapper_class(env, **restore_tuples(arguments))
    return env


def parse_wrappers(specs: Any) -> Iterator[tuple[type, dict[str, Any]]]:
    """Yield each wrapper's class and arguments, innermost first. A spec is a name, or a dict with arguments too."""
    if not isinstance(specs, list) or not all(isinstance(spec, str | dict) for spec in specs):
        raise TaskError(f"wrappers must be a list such as {_EXAMPLE}, got {specs!r:.80}.")
    for spec in specs:
        arguments = {"name": spec} if isinstance(spec, str) else dict(spec)
        name = arguments.pop("name", None)
        if name not in TASK_WRAPPERS:
            hint = suggest_name(str(name), TASK_WRAPPERS) if name else f" Write them as in {_EXAMPLE}."
            allowed = ", ".join(TASK_WRAPPERS)
            raise TaskError(f"A task cannot have the wrapper {name or spec!r}.{hint} Wrappers: {allowed}.")
        yield getattr(gymnasium.wrappers, name), arguments


def restore_tuples(arguments: dict[str, Any]) -> dict[str, Any]:
    """Arguments are stored as JSON, which converts every tuple to a list."""
    return {name: tuple(value) if isinstance(value, list) else value for name, value in arguments.items()}


def make_env(task: Task, *, render: bool = False) -> Any:
    """Make the task's environment. It has a time limit, and leaves the caller's global generators unchanged."""
    if "render_mode" in task.kwargs:
        raise TaskError("render_mode is not a task argument. Use --gif to see an episode.")
    if _is_library_task(task):
        return _construct_env(task, render)
    with GlobalGenerators():
        env = _construct_env(task, render)
    if _uses_shared_generators(task, env):
        isolate_generators(env)
    return env


def is_sequential(task: Task) -> bool:
    """Whether the task uses generators that its instances share, so that only one episode may run at a time."""
    if _is_library_task(task):
        return False
    with make_env(task) as env:
        return _uses_shared_generators(task, env)


def has_default_time_limit(task: Task) -> bool:
    with make_env(task) as env:
        return getattr(env, "is_default_time_limit", False)


def _is_library_task(task: Task) -> bool:
    if task.factory or task.env in get_registry().environments:
        return False
    entry_point = get_registered_spec(task.env).entry_point
    return isinstance(entry_point, str) and get_package_name(entry_point) in TASK_LIBRARY_PACKAGES


@cached(LRUCache(64), lambda task, env: (repr(task), task.factory, type(env.unwrapped)), Lock())
def _uses_shared_generators(task: Task, env: Any) -> bool:
    with GlobalGenerators(), _construct_env(task, render=False) as probe:
        if probe.unwrapped is env.unwrapped:
            raise TaskError(f"{task.env} returns the same environment each time. It must make a new one.")
        layers = list(iter_layers(env))
        probe_ids = {id(value) for layer in iter_layers(probe) for value in vars(layer).values()}
        shared_values = [value for layer in layers for value in vars(layer).values() if id(value) in probe_ids]
        return refers_to_shared_generators([*map(type, layers), *shared_values]) or uses_global_generators(probe)


def _construct_env(task: Task, render: bool) -> Any:
    plugin = get_registry().environments.get(task.env)
    factory = task.factory or (plugin.make if plugin else None)
    spec = None if factory else get_registered_spec(task.env)
    kwargs = restore_tuples({**task.kwargs, "render_mode": "rgb_array"} if render else {**task.kwargs})
    kwargs = {name: value for name, value in kwargs.items() if name not in RESERVED_ARGUMENTS}
    try:
        env = _call_factory(factory, kwargs) if factory else gymnasium.make(_disable_checks(spec), **kwargs)
        env = apply_wrappers(env, task.kwargs.get("wrappers", []))
        if not _has_time_limit(env):
            env = TimeLimit(env, kwargs.get("max_episode_steps") or DEFAULT_MAX_EPISODE_STEPS)
            vars(env)["is_default_time_limit"] = not kwargs.get("max_episode_steps")
        return env
    except TaskError:
        raise
    except Exception as error:
        raise _translate_error(task, error) from error


def _call_factory(factory: Callable[..., Any], kwargs: dict[str, Any]) -> Any:
    """`max_episode_steps` and `render_mode` are applied afterwards if the factory does not take them.

    Its signature cannot tell, since it may forward `**kwargs`.
    """
    try:
        env = factory(**kwargs)
    except TypeError as error:
        names = kwargs.keys() & {"max_episode_steps", "render_mode"}
        rejected = [name for name in names if re.search(f"keyword argument '{name}'|takes no arguments", str(error))]
        if not rejected:
            raise
        env = _call_factory(factory, {name: value for name, value in kwargs.items() if name not in rejected})
        if "render_mode" in rejected:
            env.unwrapped.render_mode = kwargs["render_mode"]
        if "max_episode_steps" in rejected:
            env = TimeLimit(_remove_time_limits(env), kwargs["max_episode_steps"])
    if not isinstance(env, gymnasium.Env):
        raise TypeError(f"it is a {type(env).__name__}, and must be a single gymnasium.Env")
    return env


def _remove_time_limits(env: Any) -> Any:
    if isinstance(env, gymnasium.Wrapper):
        env.env = _remove_time_limits(env.env)
    return env.env if type(env) is TimeLimit else env


def _has_time_limit(env: Any) -> bool:
    """Minigrid and Atari's emulator count the steps themselves."""
    max_frames = getattr(env.unwrapped.spec, "kwargs", {}).get("max_num_frames_per_episode")
    return bool(max_frames) or any(isinstance(layer, TimeLimit | MiniGridEnv) for layer in iter_layers(env))


def iter_layers(env: Any) -> Iterator[Any]:
    """Yield the wrappers from the outermost inwards, and then the unwrapped environment."""
    yield env
    while env is not env.unwrapped:
        yield (env := env.env)


def list_env_ids() -> list[str]:
    return [*gymnasium.registry, *get_registry().environments]


def make_and_reset(task: Task) -> Any:
    """Most invalid arguments raise an error only at the first reset."""
    env = make_env(task)
    try_reset(task, env, 0)
    return env


def try_reset(task: Task, env: Any, seed: int | None) -> None:
    try:
        reset_env(env, seed)
    except Exception as error:
        raise _translate_error(task, error) from error


def reset_env(env: Any, seed: int | None) -> Any:
    return reset_with_info(env, seed)[0]


def reset_with_info(env: Any, seed: int | None) -> tuple[Any, dict[str, Any]]:
    # A task may print while it generates a layout, which would corrupt the output of --json.
    with contextlib.redirect_stdout(None):
        return env.reset(seed=seed)


def get_registered_spec(env_id: str) -> EnvSpec:
    if env_id not in gymnasium.registry and find_spec("ale_py"):
        import ale_py  # Importing it registers its ids.

        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    if spec := gymnasium.registry.get(env_id):
        return spec
    if _ATARI_ID.fullmatch(env_id) and not find_spec("ale_py"):
        raise _make_missing_extra_error(env_id, "atari")
    if successor := _find_successor(env_id):
        raise _make_retired_error(env_id, successor)
    if ":" in env_id:
        raise TaskError(
            f"No task is named {env_id!r}, and a challenge cannot import one. Install it as a plugin's task: "
            "gridarena plugins new NAME --task"
        )
    env_ids = list_env_ids()
    hint = suggest_name(env_id, env_ids) or suggest_name(f"MiniGrid-{env_id}", env_ids)
    raise TaskError(f"No task is named {env_id!r}.{hint}")


def _find_successor(env_id: str) -> str | None:
    """Return the id of the task's latest version, if that is later than `env_id`."""
    name, _, version = env_id.rpartition("-v")
    versions = [spec.version or 0 for key, spec in list(gymnasium.registry.items()) if key.startswith(f"{name}-v")]
    return f"{name}-v{max(versions)}" if version.isdecimal() and int(version) < max(versions, default=0) else None


def _disable_checks(spec: Any) -> EnvSpec:
    return replace(spec, order_enforce=False, disable_env_checker=True)


def _make_retired_error(env_id: str, successor: str) -> TaskError:
    return TaskError(f"{env_id} has been retired. Its successor is {successor}, whose dynamics may differ slightly.")


def _make_missing_extra_error(env_id: str, extra: str) -> TaskError:
    # Box2D has no wheel, and its build runs swig without declaring it.
    pip = "pip install swig && pip install --no-build-isolation" if extra == "box2d" else "pip install"
    return TaskError(f'{env_id} needs packages that are not installed. Run: {pip} "gridarena[{extra}]"')


def _translate_error(task: Task, error: Exception) -> TaskError:
    if task.env.startswith("MiniGrid-WFC-"):
        return TaskError(f"{task.env} cannot run: Minigrid's wheel lacks the pattern files of its WFC tasks.")
    if isinstance(error, ImportError | DependencyNotInstalled):
        # Gymnasium keeps some retired ids in its registry, only to raise this.
        if callable(getattr(gymnasium.registry.get(task.env), "entry_point", None)) and (
            new := _find_successor(task.env)
        ):
            return _make_retired_error(task.env, new)
        if extra := next((extra for word, extra in _EXTRAS.items() if word in str(error).lower()), None):
            return _make_missing_extra_error(task.env, extra)
    arguments = f" with the arguments {task.kwargs}" if task.kwargs else ""
    # Most arguments are checked with a bare assert, whose line is then the only explanation.
    reason = str(error).partition(" was raised from")[0] or f"it fails `{extract_tb(error.__traceback__)[-1].line}`"
    return TaskError(f"{task.env} cannot be made{arguments}: {reason.rstrip('.')}{'' if reason.endswith('?') else '.'}")
