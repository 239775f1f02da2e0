"""Parses the arguments of `evaluate`, `export` and `submit` that describe the tasks and how an agent is run."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from gridarena.evaluator.envs.sources import create_task, is_factory
from gridarena.evaluator.envs.task import Task
from gridarena.plugins.errors import OptionError, TaskError
from gridarena.plugins.options import Options
from gridarena.plugins.transforms.pipeline import AgentConfig, Transform

_INPUT_OPTIONS = ("axes", "scale", "encoding", "direction")


def read_arguments(
    env: Any,
    env_kwargs: Mapping[str, Any] | None,
    options: Mapping[str, Any] | Options | None,
    *,
    preprocess: Any = None,
    stack: int | None = None,
    action_map: Sequence[int] | None = None,
    state: Any = None,
    is_scored: bool = True,
) -> tuple[list[Task], AgentConfig]:
    """`env` is what `create_task` takes, a list of those, or None. Unless `is_scored`, its rewards do not matter."""
    if not isinstance(env_kwargs or {}, Mapping):
        raise TaskError(f'env_kwargs is a dict such as {{"max_steps": 100}}, not {env_kwargs!r:.80}.')
    declared = _merge_options(Options.parse(options), Options.parse({"action_map": action_map}))
    custom_transform = Transform.from_preprocess(preprocess, stack)
    if custom_transform and (conflicts := _format_input_options(declared)):
        raise OptionError(f"preprocess makes the network's whole input, so leave out {conflicts}.")
    tasks, config = [], AgentConfig(declared, custom_transform, state)
    for item in env if isinstance(env, list | tuple) else [] if env is None else [env]:
        if isinstance(item, str) or is_factory(item):
            tasks.append(create_task(item, env_kwargs or {}))
            continue
        task, env_config = _read_env_object(item, is_scored)
        tasks.append(replace(task, kwargs={**task.kwargs, **(env_kwargs or {})}))
        if env_config.transform:
            if config.transform is not custom_transform:
                raise OptionError("Only one of the tasks in env= may have wrappers. Give the others by their ids.")
            if conflicts := _format_input_options(config.options):
                raise OptionError(
                    f"The wrappers make the network's input, so leave out {conflicts}, or give the task's id."
                )
            transform = env_config.transform.compose(custom_transform)
            config = replace(config, transform=transform, action_wrapper=env_config.action_wrapper)
        config = replace(config, options=_merge_options(config.options, env_config.options))
    if duplicates := [task.env for index, task in enumerate(tasks) if task in tasks[:index]]:
        raise TaskError(f"{duplicates[0]} is given twice, which would count it twice.")
    return tasks, config


def read_tasks(env: Any, env_kwargs: Mapping[str, Any] | None) -> list[Task]:
    """Parse `env` for a call that scores only files, which rules out wrappers that change an agent's input."""
    tasks, config = read_arguments(env, env_kwargs, None)
    if config.transform or config.options != Options():
        raise OptionError("The wrappers of env= are for a model in memory. Give the task's id, and options for files.")
    return tasks


def _read_env_object(env: Any, is_scored: bool) -> tuple[Task, AgentConfig]:
    # These import Gymnasium, which is slow. If the caller has not imported it, `env` is no environment.
    if "gymnasium" in sys.modules:
        from gridarena.evaluator.envs.global_generators import GlobalGenerators
        from gridarena.evaluator.envs.validation import verify_env_object
        from gridarena.plugins.transforms.env_layers import is_environment
        from gridarena.plugins.transforms.wrappers import read_wrappers
    if "gymnasium" not in sys.modules or not is_environment(env):
        raise TaskError(
            'env is a task\'s id such as "MiniGrid-DoorKey-6x6-v0", an environment, its class or factory, or a list, '
            f"not {env!r:.80}."
        )
    with GlobalGenerators():
        source, kwargs, config = read_wrappers(env, is_scored=is_scored)
        verify_env_object(env, task := create_task(source, kwargs))
    return task, config


def _format_input_options(options: Options) -> str:
    return " and ".join(name for name in _INPUT_OPTIONS if getattr(options, name) not in (None, 1))


def _merge_options(first: Options, second: Options) -> Options:
    for name, value in vars(first).items():
        if value is not None and (other := getattr(second, name)) not in (None, value):
            raise OptionError(f"{name} is given as {value} and as {other}. Leave one out.")
    return first.with_defaults(second)
