"""Chooses the file that `gridarena.submit` uploads: a data file where that is exact, and otherwise a bundle."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gridarena.evaluator.envs.suite import ALL, Suite
from gridarena.evaluator.evaluation import Rules
from gridarena.evaluator.export.bundles import Bundle, create_bundle, describe_largest_attributes, verify_bundle
from gridarena.evaluator.export.data_files import DEFAULT_SEEDS, ConversionError, write_data_file
from gridarena.evaluator.rollout.calibration import SCREENING_SEEDS, Calibration
from gridarena.evaluator.suites import load_suite
from gridarena.plugins.errors import AgentError, CheckpointError, TaskError
from gridarena.plugins.loaders.objects import is_torch_agent
from gridarena.plugins.loaders.onnx.graph import is_onnx_file
from gridarena.plugins.loaders.onnx.reader import MISSIONS_KEY
from gridarena.plugins.loaders.pickling import BundleError, hash_state
from gridarena.plugins.registry import get_registry
from gridarena.plugins.spaces import Box, Discrete
from gridarena.plugins.transforms.pipeline import AgentConfig

_TABLE_TIMEOUT_SECONDS = 20


@dataclass(frozen=True)
class Target:
    """The challenge and the server that a file is written for."""

    rules: Rules
    has_hidden_tasks: bool
    max_bytes: int
    get_runtime: Callable[[], dict[str, Any] | None]
    """Returns the server's `python` and `packages`, or None for a server that is too old to run bundles."""


def write_submission(agent: Any, config: AgentConfig, directory: Path, target: Target) -> tuple[Path, Calibration]:
    """Write `agent` into `directory`, and return the file's path with the options that it was written with.

    Where no bundle can be sent, a data file that agrees with the agent within the trace's tolerance replaces it.
    """
    rules, path = target.rules, directory / "agent.onnx"
    suites = [load_suite(task, SCREENING_SEEDS) for task in rules.tasks]
    if not rules.allow_code or (rules.agents is not None and "bundle" not in rules.agents):
        try:
            return path, write_data_file(agent, config, path, suites, DEFAULT_SEEDS, rules)
        except ConversionError as error:
            raise CheckpointError(
                f"This agent needs a bundle, which this challenge does not accept, so nothing was uploaded. {error}"
            ) from error
    # A simple agent is pickled first, since running it on every observation could change it.
    is_network = is_torch_agent(agent)
    if is_network and (calibration := _write_exact_network(agent, config, path, suites, target)):
        return path, calibration
    try:
        bundle = create_bundle(agent, config, suites, rules)
        if bundle.is_stateless and (calibration := _write_exact_table(agent, config, path, suites, target)):
            return path, calibration
        return _write_bundle(agent, bundle, directory / "agent.bundle", suites[0], target), bundle.calibration
    except BundleError:
        with suppress(ConversionError, AgentError, TaskError):
            return path, write_data_file(agent, config, path, suites, DEFAULT_SEEDS, rules)
        raise


def _write_exact_network(
    agent: Any, config: AgentConfig, path: Path, suites: Sequence[Suite], target: Target
) -> Calibration | None:
    """ONNX Runtime rounds differently from torch, which changes every episode that has continuous actions."""
    spaces = suites[0].spaces
    if isinstance(spaces.action, Box) and not spaces.action.is_integer:
        return None
    try:
        calibration = write_data_file(agent, config, path, suites, DEFAULT_SEEDS, target.rules)
    except ConversionError, TaskError:
        return None
    if not is_onnx_file(path):
        return calibration if isinstance(spaces.observation, Discrete) else None
    return None if target.has_hidden_tasks and MISSIONS_KEY.encode() in path.read_bytes() else calibration


def _write_exact_table(
    agent: Any, config: AgentConfig, path: Path, suites: Sequence[Suite], target: Target
) -> Calibration | None:
    """A table is exact only if it has a row for every observation, from every initial state of every task."""
    spaces = suites[0].spaces
    is_discrete = isinstance(spaces.observation, Discrete)
    if is_discrete or (spaces.has_grid_image and not target.has_hidden_tasks):
        with suppress(BundleError, ConversionError, AgentError, TaskError):
            seeds = DEFAULT_SEEDS if is_discrete else ALL
            digest = hash_state([agent, config])
            calibration = write_data_file(agent, config, path, suites, seeds, target.rules, _TABLE_TIMEOUT_SECONDS)
            # Its state may change only on an observation that the trace lacks.
            return calibration if hash_state([agent, config]) == digest else None
    return None


def _write_bundle(agent: Any, bundle: Bundle, path: Path, suite: Suite, target: Target) -> Path:
    if (runtime := target.get_runtime()) is None:
        raise BundleError("This agent needs a bundle, and the server's GridArena is too old to run one.")
    task_packages = [get_registry().find_environment_package(task.env) for task in target.rules.tasks]
    packages = {*runtime["packages"], *task_packages}
    if reason := bundle.manifest.get_incompatibility(runtime["python"], packages.__contains__, "the server"):
        raise BundleError(f"Nothing was uploaded. {reason}")
    bundle.write(path)
    if (size := path.stat().st_size) > target.max_bytes:
        raise BundleError(
            f"The agent's bundle is too large: {size / 1e6:.1f} MB, and the limit is {target.max_bytes / 1e6:g} MB. "
            f"{describe_largest_attributes(agent)}"
        )
    verify_bundle(path, suite, target.rules)
    return path
