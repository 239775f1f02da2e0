"""`gridarena.export`: writes an agent as one file: data, which every challenge accepts, or a bundle."""

import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from gridarena.evaluator.arguments import read_arguments
from gridarena.evaluator.evaluation import LOCAL_RULES
from gridarena.evaluator.export.bundles import create_bundle, verify_bundle
from gridarena.evaluator.export.data_files import DEFAULT_SEEDS, ConversionError, write_data_file
from gridarena.evaluator.rollout.calibration import SCREENING_SEEDS
from gridarena.evaluator.suites import load_suite
from gridarena.plugins.errors import CheckpointError, TaskError

DEFAULT_ENV = "MiniGrid-DoorKey-6x6-v0"
_BUNDLE_ADVICE = (
    'Where a challenge allows code, gridarena.submit sends such an agent as a bundle, which the path "agent.bundle" '
    "writes too."
)


def export(
    model: Any,
    path: str | PathLike[str],
    *,
    env: Any = DEFAULT_ENV,
    env_kwargs: Mapping[str, Any] | None = None,
    preprocess: Callable[[Any], Any] | None = None,
    stack: int | None = None,
    action_map: Sequence[int] | None = None,
    state: Any = None,
    seeds: Iterable[int] = DEFAULT_SEEDS,
    **options: Any,
) -> Path:
    """Write an agent as one file, with a reference trace. The file is written only if it acts as the agent does.

    Args:
        model: A torch module, a CleanRL agent or a Stable-Baselines3 model, which becomes ONNX. A function of the
            observation, or an object with `act(observation)`, becomes a table of actions. Any of them can be a bundle.
        path: The file to write, which is a bundle if its suffix is ".bundle". Its directory must exist. An existing
            file is replaced only on success.
        env: The task's id, a list of ids, or the wrapped environment that the model was trained on.
        env_kwargs: The keyword arguments of the tasks.
        preprocess: A function from one observation to the network's input, or to a tuple with one item for each
            argument of `forward`.
        stack: The number of most recent inputs to stack on a new first axis. An episode's first input fills the stack.
        action_map: The task's action for each of the network's outputs.
        state: A recurrent module's initial state, if it is not zeros.
        seeds: The seeds from whose initial states a table's observations, or the missions, are collected.
        **options: Such as `axes="cxy"`, `scale=255`, `view="full"` or `actions="sample"`. They are stored in the file.

    Returns:
        The path of the file.

    Raises:
        TaskError: `env` or `env_kwargs` is invalid, or the environment differs from its registered task.
        OptionError: An option, `preprocess`, `stack` or a wrapper of `env` is invalid or unsupported.
        OptionsNeeded: Trials could not determine an undeclared option. The message lists the candidates.
        CheckpointError: `model` is no agent, the file does not act as it does, or `path` cannot be written.
        AgentError: The agent raised an exception or returned an invalid action.
    """
    tasks, config = read_arguments(
        env,
        env_kwargs,
        options,
        preprocess=preprocess,
        stack=stack,
        action_map=action_map,
        state=state,
        is_scored=False,
    )
    if not isinstance(path, str | PathLike):
        raise CheckpointError(f'export takes the agent and then a path such as "agent.onnx", not {path!r:.80}.')
    target = Path(path).expanduser()
    if not target.parent.is_dir() or target.is_dir():
        cause = f"{target} is a directory" if target.is_dir() else f"There is no directory {target.parent}"
        raise CheckpointError(f"{cause}, so {target.name} cannot be written.")
    if not tasks:
        raise TaskError(f'Name the task that the agent is for, as in env="{DEFAULT_ENV}".')
    suites = [load_suite(task, SCREENING_SEEDS) for task in tasks]
    with tempfile.TemporaryDirectory(dir=target.parent) as directory:
        temporary_path = Path(directory) / target.name
        if target.suffix.lower() == ".bundle":
            create_bundle(model, config, suites, LOCAL_RULES).write(temporary_path)
            verify_bundle(temporary_path, suites[0], LOCAL_RULES)
        else:
            try:
                write_data_file(model, config, temporary_path, suites, seeds, LOCAL_RULES)
            except ConversionError as error:
                raise CheckpointError(f"{error} {_BUNDLE_ADVICE}") from error
        temporary_path.replace(target)
    return target
