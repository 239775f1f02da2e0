"""Splits an environment object into its layers, and derives the task that it was made as."""

import copy
from typing import Any, NamedTuple

import gymnasium

from gridarena.plugins.errors import OptionError, TaskError

DESCRIPTION_ATTRIBUTE = "gridarena_description"
"""The attribute in which the environments of `make_vec` store what `read_wrappers` returns for them."""
TASK_ID_REMEDY = "Give the task's id as env=, with preprocess=, stack= and action_map= for what the wrappers do."

# They change no observation, action or reward, and some hold files. A TimeLimit becomes an argument of the task.
_PASSIVE_WRAPPERS = {
    *("Monitor", "OrderEnforcing", "PassiveEnvChecker", "RecordEpisodeStatistics", "RecordVideo", "RenderCollection"),
    *("TimeLimit", "HumanRendering", "VecCheckNan", "VecMonitor", "VecVideoRecorder", "Autoreset"),
}


class Layers(NamedTuple):
    """Passive wrappers are omitted, and each list has the innermost layer first."""

    vector_layers: list[Any]
    """A vector environment, followed by its wrappers."""
    wrappers: list[Any]
    base: Any
    """The unwrapped environment. For `make_vec`, the vector environment, which describes itself."""


class StepRecorder:
    """Records what reaches an unwrapped environment through its wrappers, and its latest observation."""

    def __init__(self, env: Any) -> None:
        self._reset_env, self._step_env, self.observation = env.reset, env.step, None
        env.reset, env.step = self._reset, self._step
        self.clear()

    def clear(self) -> None:
        self.resets: list[tuple[int | None, Any]] = []
        """The seed and the options of each reset."""
        self.actions: list[Any] = []

    def _reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self.resets.append((seed, options or None))
        action_count, result = len(self.actions), self._reset_env(seed=seed, options=options)
        del self.actions[action_count:]  # LunarLander's own reset takes a step.
        return self._record_observation(result)

    def _step(self, action: Any) -> Any:
        self.actions.append(action)
        return self._record_observation(self._step_env(action))

    def _record_observation(self, result: Any) -> Any:
        self.observation = copy.deepcopy(result[0])
        return result


def is_environment(value: object) -> bool:
    return isinstance(value, gymnasium.Env | gymnasium.vector.VectorEnv) or hasattr(value, "env_is_wrapped")


def split_layers(env: Any) -> Layers:
    """Return the layers of `env`. A vector environment is represented by its first member."""
    vector_layers = []
    while not isinstance(env, gymnasium.Env) and DESCRIPTION_ATTRIBUTE not in vars(env):
        vector_layers.append(env)
        if not (inner_envs := _list_inner_envs(env)):
            raise OptionError(
                f"The environments of a {type(env).__name__} are not accessible. Give one of them as env=."
            )
        env = inner_envs[0]
    wrappers = _list_wrappers(env)
    return Layers(_drop_passive(vector_layers), _drop_passive(wrappers), wrappers[-1].env if wrappers else env)


def list_members(env: Any) -> list[Any]:
    """Return the single environments in `env`. A vector environment that runs on a kernel has none."""
    if isinstance(env, gymnasium.Env):
        return [env]
    return [member for inner_env in _list_inner_envs(env) for member in list_members(inner_env)]


def is_registered(env: Any) -> bool:
    return env.unwrapped.spec is not None and env.unwrapped.spec.id in gymnasium.registry


def read_task_arguments(env: Any) -> tuple[str, dict[str, Any]]:
    """Return the id of a single environment, and the arguments in which it differs from the registered task.

    For an unregistered one, return the name of its class and its time limit.
    """
    spec = env.unwrapped.spec
    # A spec has only the outermost limit, and misses one that was assigned afterwards, as tutorials do.
    limits = [vars(layer)["_max_episode_steps"] for layer in _list_wrappers(env) if _is_time_limit(layer)]
    if not is_registered(env):
        return type(env.unwrapped).__name__, {"max_episode_steps": min(limits)} if limits else {}
    registered = gymnasium.registry[spec.id]
    kwargs = {
        name: value
        for name, value in spec.kwargs.items()
        if name != "render_mode" and repr(registered.kwargs.get(name, ...)) != repr(value)
    }
    if not limits and registered.max_episode_steps:
        raise TaskError(
            f"This environment has no TimeLimit, and {spec.id} has one of {registered.max_episode_steps} steps. "
            "Give env= with its TimeLimit, or give the task's id and max_episode_steps in env_kwargs."
        )
    if limits and min(limits) != registered.max_episode_steps:
        kwargs["max_episode_steps"] = min(limits)
    return spec.id, kwargs


def _is_time_limit(layer: Any) -> bool:
    return type(layer) is gymnasium.wrappers.TimeLimit


def _list_wrappers(env: Any) -> list[Any]:
    """Return the wrappers of `env`, outermost first."""
    wrappers = []
    while isinstance(env, gymnasium.Wrapper):
        wrappers.append(env)
        env = env.env
    return wrappers


def _list_inner_envs(vector_env: Any) -> list[Any]:
    attributes = vars(vector_env)
    return attributes.get("envs") or [attributes[name] for name in ("venv", "env") if name in attributes][:1]


def _drop_passive(layers: list[Any]) -> list[Any]:
    return [layer for layer in reversed(layers) if not _is_passive(layer)]


def _is_passive(layer: Any) -> bool:
    is_from_library = type(layer).__module__.partition(".")[0] in ("gymnasium", "stable_baselines3")
    return is_from_library and type(layer).__name__ in _PASSIVE_WRAPPERS and "step" not in vars(layer)
