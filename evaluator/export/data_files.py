"""Writes an agent as a data file with a reference trace: a network as ONNX, and any other agent as a table."""

import math
import sys
from collections.abc import Iterable, Sequence, Sized
from dataclasses import replace
from pathlib import Path
from typing import Any

from gridarena.evaluator.envs.suite import Suite
from gridarena.evaluator.evaluation import Rules, check_view
from gridarena.evaluator.export.recording import TraceRecorder
from gridarena.evaluator.export.tables import write_table
from gridarena.evaluator.export.verification import load_exported, open_checkpoint
from gridarena.evaluator.in_process import open_policy
from gridarena.evaluator.rollout.calibration import Calibration, list_candidates
from gridarena.evaluator.rollout.notes import check_unused_entries
from gridarena.evaluator.sandbox.runner import recognise_checkpoint
from gridarena.evaluator.suites import Seeds
from gridarena.plugins.api import Policy
from gridarena.plugins.errors import CheckpointError, OptionsNeeded, TaskError
from gridarena.plugins.loaders.allow_lists import CLEANRL_METHOD
from gridarena.plugins.loaders.traced_files import attach_trace
from gridarena.plugins.options import Options
from gridarena.plugins.transforms.pipeline import AgentConfig

DEFAULT_SEEDS = range(5000)
_TRACE_EPISODE_STEPS = 64


class ConversionError(CheckpointError):
    """The agent runs, and no data file acts as it does."""


def write_data_file(
    model: Any,
    config: AgentConfig,
    path: Path,
    suites: Sequence[Suite],
    seeds: Seeds,
    rules: Rules,
    table_timeout_seconds: float = math.inf,
) -> Calibration:
    """Write `model` to `path`, and return the options that it was written with.

    Args:
        suites: A small suite for each task, of seeds that no score uses.
        seeds: The seeds from whose initial states a table's observations, or the missions, are collected.
    """
    options = config.options
    if len({repr(suite.spaces.select_view(options.view).observation) for suite in suites}) > 1:
        raise TaskError("These tasks have observations of different shapes, so one data file cannot serve them all.")
    seeds = seeds if isinstance(seeds, Sized) or not isinstance(seeds, Iterable) else list(seeds)
    with open_policy(_convert_to_float32(model), config, suites[0], "cpu") as (policy, is_network):
        check_unused_entries(policy)
        try:
            # `networks` imports torch, which a table does not need.
            if policy.action_method:
                from gridarena.evaluator.export.networks import write_action_method

                calibration = write_action_method(policy, model, path, suites, seeds, config, rules)  # type: ignore[arg-type]
            elif is_network:
                from gridarena.evaluator.export.networks import write_network

                calibration = write_network(policy, path, suites, seeds, config, rules)  # type: ignore[arg-type]
            else:
                calibration = Calibration(options.with_defaults(policy.conventions[0]))
                check_view(calibration.options, rules)
                write_table(policy, path, suites, seeds, calibration.options, table_timeout_seconds)
            _add_trace(policy, path, suites[0], calibration.options)
        except OptionsNeeded:
            raise
        except CheckpointError as error:
            raise ConversionError(str(error)) from error
    return calibration


def _add_trace(policy: Policy, path: Path, suite: Suite, options: Options) -> None:
    """Record `policy` under `options`, and store the trace with the options that the file declares in their place."""
    spec = recognise_checkpoint(open_checkpoint(path), "numpy")
    assert spec
    file_options = list_candidates(load_exported(spec.load, path, suite), Options(), Options())[0]
    trace = TraceRecorder(policy, suite, options, _TRACE_EPISODE_STEPS).record()
    attach_trace(open_checkpoint(path), replace(trace, setup=replace(trace.setup, options=file_options)))
    load_exported(spec.load, path, suite)  # It replays the trace.


def _convert_to_float32(model: Any) -> Any:
    """ONNX Runtime has few operators for float64 and bfloat16."""
    if not (torch := sys.modules.get("torch")) or not isinstance(model, torch.nn.Module):
        return model
    from gridarena.plugins.loaders.torch.introspection import copy_module, find_action_method

    is_unsupported = any(weight.dtype in (torch.float64, torch.bfloat16) for weight in model.parameters())
    # An action method converts its input to the module's own type.
    return (
        copy_module(model).float() if is_unsupported and find_action_method(model) in (None, CLEANRL_METHOD) else model
    )
