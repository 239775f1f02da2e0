"""Exports a network as ONNX, with its preprocessing declared in the file or built into the graph."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from gridarena.evaluator.envs.suite import Suite
from gridarena.evaluator.envs.task import Vocabulary
from gridarena.evaluator.evaluation import Rules, create_setup
from gridarena.evaluator.export.options import settle_options
from gridarena.evaluator.export.tables import write_table
from gridarena.evaluator.export.traced_transforms import TransformedNetwork
from gridarena.evaluator.export.verification import load_exported, verify_export
from gridarena.evaluator.in_process import get_example_observation, open_policy
from gridarena.evaluator.rollout.calibration import Calibration
from gridarena.evaluator.rollout.notes import check_unused_entries
from gridarena.evaluator.suites import load_suite
from gridarena.plugins.api import Policy
from gridarena.plugins.errors import AgentError, CheckpointError
from gridarena.plugins.loaders.onnx import reader, writer
from gridarena.plugins.loaders.torch.action_method import MethodCall
from gridarena.plugins.loaders.torch.module_loader import ObservationMethodPolicy, SelectedMethod, select_method
from gridarena.plugins.loaders.torch.policy import TorchPolicy
from gridarena.plugins.loaders.torch.traced_method import TracedMethod
from gridarena.plugins.options import Options
from gridarena.plugins.spaces import Discrete
from gridarena.plugins.transforms.action_wrapper import WrappedActionPolicy
from gridarena.plugins.transforms.lookup_table import NotSeparableError, create_lookup_transform, depends_on_mission
from gridarena.plugins.transforms.pipeline import AgentConfig, Transform
from gridarena.plugins.transforms.scenes import get_required_view

_MAX_MISSIONS = 2000


def write_network(
    policy: Policy,
    path: Path,
    suites: Sequence[Suite],
    seeds: Iterable[int],
    config: AgentConfig,
    rules: Rules,
    reference: Policy | None = None,
) -> Calibration:
    """Write a file that acts as `reference`, which defaults to the network `policy`, on the small `suites`.

    Missions and observations are collected from the initial states of `seeds`.
    """
    network = policy.policy if isinstance(policy, WrappedActionPolicy) else policy
    assert isinstance(network, TorchPolicy)
    check_unused_entries(network)
    if not reference:
        # An action method may sample or keep a log without affecting its action, so only the comparison judges one.
        writer.check_exportable(network)
        reference = policy
    calibration = settle_options(policy, suites, config.options, rules)
    # `actions` stays undeclared unless the caller declared it, so that a result can still recommend sampling.
    options = replace(calibration.options, actions=config.options.actions)
    network.use(options)
    if (transform := network.custom_transform) and not suites[0].spaces.has_grid_image:
        _write_transformed(network, transform, config.action_wrapper, reference, path, suites, options)
    elif transform:
        _write_preprocessed(network, transform, reference, path, suites, seeds, options)
    else:
        _write_verified(writer.serialize_network(network, options), reference, path, suites, options)
    return calibration


def write_action_method(
    reference: Policy,
    model: Any,
    path: Path,
    suites: Sequence[Suite],
    seeds: Iterable[int],
    config: AgentConfig,
    rules: Rules,
) -> Calibration:
    """Write a trace of the action method of `model`, its `forward` or a table, whichever first acts as `reference`."""
    calibration = settle_options(reference, suites, config.options, rules)
    config = replace(config, options=replace(calibration.options, actions=config.options.actions))
    samples = calibration.options.actions == "sample"

    def write_graph(module: Any) -> None:
        with open_policy(SelectedMethod(module, "forward"), config, suites[0], "cpu") as (network, _):
            write_network(network, path, suites, seeds, config, rules, reference)

    selected, setup = select_method(model), create_setup(suites[0], config.options)
    assert selected
    call = MethodCall.inspect_method(selected.module, selected.find_name(), setup, is_greedy=True)
    traced = TracedMethod(selected.module, call, returns_probabilities=samples)
    # The verification compares greedy actions, which says nothing about the probabilities that `forward` returns.
    writers = [partial(write_graph, module) for module in ([traced] if samples else [traced, selected.module])]
    if setup.spaces.has_grid_image or isinstance(setup.spaces.observation, Discrete):
        # A table is exact, but a graph with a transform serves more tasks.
        is_preferred = isinstance(reference, ObservationMethodPolicy) and not reference.transform
        write_actions = partial(write_table, reference, path, suites, seeds, calibration.options)
        writers.insert(0 if is_preferred else len(writers), write_actions)
    errors = []
    for write in writers:
        try:
            write()
            return calibration
        except (CheckpointError, AgentError) as error:
            errors.append(error)
    raise CheckpointError(
        f"No file of data acts as the module's own {reference.action_method} does, so nothing was written. Switch off "
        "any exploration that it takes from an attribute. Then move what it computes into forward, in torch, and pass "
        "model.forward in place of the model."
    ) from errors[0]


def _write_transformed(
    network: TorchPolicy,
    transform: Transform,
    action_wrapper: Any,
    reference: Policy,
    path: Path,
    suites: Sequence[Suite],
    options: Options,
) -> None:
    """Trace the preprocessing of one of Gymnasium's tasks. On discrete states a table may replace the graph."""
    space, example = suites[0].spaces.observation, get_example_observation(suites[0], options)
    try:
        if action_wrapper and options.output not in (None, "raw"):
            raise CheckpointError(f"An ONNX file cannot apply RescaleAction after the option output={options.output}.")
        module: Any = TransformedNetwork(network, transform, action_wrapper, space, example)
        file_options = replace(options, encoding="raw" if isinstance(space, Discrete) else None)
        graph = writer.serialize_preprocessed_network(module, file_options, [])
        _write_verified(graph, reference, path, suites, options)
    except CheckpointError:
        if not isinstance(space, Discrete) or not network.memoryless:
            raise
        write_table(reference, path, suites, suites[0].seeds.tolist(), options)


def _write_preprocessed(
    network: TorchPolicy,
    transform: Transform,
    reference: Policy,
    path: Path,
    suites: Sequence[Suite],
    seeds: Iterable[int],
    options: Options,
) -> None:
    """Convert `transform` to a lookup table, or else trace it, or else write the whole agent as a table of actions."""
    example = get_example_observation(suites[0], options)
    reads_mission = depends_on_mission(transform, example, [text for suite in suites for text in _list_missions(suite)])
    missions = list(dict.fromkeys([example["mission"], *(_collect_missions(suites, seeds) if reads_mission else ())]))

    def write_graph(module: writer.PreprocessedNetwork) -> None:
        graph = writer.serialize_preprocessed_network(module, options, missions)
        _write_verified(graph, reference, path, suites, options)

    with suppress(NotSeparableError):
        lookup, reads_direction = create_lookup_transform(transform, example, missions, get_required_view(options))
        input_names = ["image", *["direction"] * reads_direction, *["mission"] * reads_mission]
        return write_graph(writer.PreprocessedNetwork(network, lookup, example, input_names, is_lookup=True))
    if not transform.frame_stack and not reads_mission:
        module = writer.PreprocessedNetwork(network, transform, example, ["image", "direction"], is_lookup=False)
        if module.can_run_on_tensors():
            with suppress(CheckpointError):
                return write_graph(module)
    cause = (
        "The preprocessing computes a value from several cells at once, in a way that torch cannot trace, or gives "
        "arrays of varying size. Move that computation into the network's forward."
    )
    if not network.memoryless:
        raise CheckpointError(cause)
    try:
        return write_table(reference, path, suites, seeds, options)
    except CheckpointError as error:
        raise CheckpointError(f"{cause} The agent cannot be written as a table of actions either.") from error


def _write_verified(graph: bytes, reference: Policy, path: Path, suites: Sequence[Suite], options: Options) -> None:
    path.write_bytes(graph)
    for suite in suites:
        verify_export(reference, load_exported(reader.load, path, suite), suite, options)


def _list_missions(suite: Suite) -> list[str]:
    """Return the missions of the initial states, in order of first occurrence."""
    vocabulary, batch_size = Vocabulary(), suite.family.get_max_batch_size(suite)
    for start in range(0, len(suite.seeds), batch_size):
        indices = np.arange(len(suite.seeds))[start : start + batch_size]
        suite.make_env(indices, vocabulary).reset()
    return vocabulary.texts


def _collect_missions(suites: Sequence[Suite], seeds: Iterable[int]) -> list[str]:
    """Return all missions of the tasks. If the second half of `seeds` adds one, further seeds would add more."""
    missions = []
    for suite in suites:
        halves = np.array_split(load_suite(suite.task, seeds).seeds, 2)
        first, second = (_list_missions(load_suite(suite.task, half)) for half in halves)
        if not set(second) <= set(first) or len(first) > _MAX_MISSIONS:
            seed_count = sum(map(len, halves))
            raise CheckpointError(
                f"The preprocessing reads the mission, and {seed_count:,} seeds do not show all of {suite.task.env}'s. "
                f"If it has under {_MAX_MISSIONS:,}, give more, as in seeds=range({10 * seed_count})."
            )
        missions += first
    return missions
