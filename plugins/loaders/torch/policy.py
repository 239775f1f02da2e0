"""The policy of every torch network, whether a loader built the module or its author did."""

import copy
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from gridarena.plugins.api import ACTIVATION, Batch, Setup, format_unbatched_path
from gridarena.plugins.loaders.network import (
    NetworkPolicy,
    RecurrentState,
    Signature,
    are_outputs_close,
    create_missing_state_error,
    run_row_by_row,
)
from gridarena.plugins.loaders.torch.batching import (
    BATCHING_ERRORS,
    BatchFunction,
    find_native_batch,
    run_in_chunks,
    vectorize_module,
)
from gridarena.plugins.loaders.torch.flops import count_call_flops
from gridarena.plugins.loaders.torch.introspection import copy_module, get_last_line, list_attribute_values
from gridarena.plugins.loaders.torch.layers import Activation
from gridarena.plugins.loaders.torch.step import StepModule, disable_jit_optimization, to_numpy
from gridarena.plugins.options import Options
from gridarena.plugins.randomness import get_random_states, seed_everything
from gridarena.plugins.simple import AgentFactory
from gridarena.plugins.transforms.arrays import upload
from gridarena.plugins.transforms.pipeline import Transform

RANDOMNESS_TRIAL_LENGTH = 256
"""The number of calls in each of the two trials that show whether random numbers change a module's actions."""
_CHUNK_SIZE = 1024
"""The number of rows in one call of an author's module, which keeps its activations in the CPU's caches."""
_GPU_CHUNK_VALUES = 1 << 24
"""On a GPU, a call has as many more rows as hold this many values of the observation."""


class TorchPolicy(NetworkPolicy):
    """A module with its transform, recurrent state and action head, on one device.

    A module that a loader built maps a batch of inputs and states to the head's values and the next states. An
    author's module comes in a `StepModule`, and is probed to select its execution path.
    """

    is_stateful = False
    """Whether a call changes the module's attributes."""
    batch_function: BatchFunction | None = None
    """What calls an author's module on a batch: `torch.vmap`, or a `NativeBatch`."""

    def __init__(
        self,
        module: nn.Module,
        signature: Signature,
        setup: Setup,
        transform: Transform | None = None,
        probed: list[np.ndarray] | None = None,
    ) -> None:
        """`module` must be on `setup.device` and belong to this policy. See `NetworkPolicy` for the rest."""
        self.module: Any = module
        self.device = setup.device
        self._factory: AgentFactory | None = None
        self._forward: Callable[[list[Any]], Sequence[torch.Tensor]] | None = None
        """Like `run`, but leaves the outputs on the device. None if the module takes one observation at a time."""
        # On the host, NumPy is faster than torch. The author's transform is Python code, which always runs there.
        self._transform_device = "cuda" if setup.device == "cuda" and not signature.examples else None
        self._activations = [part for part in module.modules() if isinstance(part, Activation)]
        if isinstance(module, StepModule):
            self.ignores, original = ("activation", "extractor"), module.wrapped_module
            module.wrapped_module = copy_module(original)
            run, probes = partial(run_row_by_row, partial(self._call_step, module)), signature.create_probes()
            probed = self._probe_module(run, probes, takes_state=bool(signature.states))
            super().__init__(run, replace(signature, output_names=module.output_names), setup, probed, transform)
            if reason := self._isolate_episodes(original) or self._vectorize_module(probes, probed):
                self.execution_path = format_unbatched_path(reason)
        else:
            # A loader computes in float64 only to make the head's float32 values independent of the batch size.
            self._forward = partial(self._call_built_module, rounds_head=probed is None)
            super().__init__(self._run_batch, signature, setup, probed, transform)
            self._move_state_to_device()

    def use(self, convention: Options) -> None:
        super().use(convention)
        for activation in self._activations:
            if activation.name == ACTIVATION:
                activation.function = getattr(nn.functional, str(convention.activation))
        if self._factory:
            self._factory.reset()

    def has_drawn_random_numbers(self) -> bool:
        return self._factory is not None and self._factory.rng_detector.was_rng_used()

    def has_random_actions(self) -> bool:
        """Whether the seed changes the head's values on a sequence of probes."""

        def run_trial(seed: int) -> np.ndarray:
            inputs = [rows.repeat(RANDOMNESS_TRIAL_LENGTH // len(rows), 0) for rows in self.signature.create_probes()]
            seed_everything(seed)
            return run_row_by_row(partial(self._call_step, copy_module(self.module)), inputs)[self.roles.head]

        return self.is_random and not np.array_equal(run_trial(0), run_trial(1), equal_nan=True)

    def count_flops(self) -> int | None:
        if self.flop_count is not None:
            return self.flop_count
        if isinstance(self.module, StepModule):
            inputs = [rows[0, ...] for rows in self.signature.create_probes()]
            return count_call_flops(partial(self._call_step, copy_module(self.module), inputs))
        # A loader's module may cache what it computes from a mission, so a copy acts, and its second step counts.
        policy, spaces = copy.deepcopy(self), self._setup.spaces.select_view(self.conventions[0].view)
        parts = [np.zeros((1, *part.shape), part.dtype) for part in spaces.parts]
        act = partial(policy.act, Batch(spaces, parts, ["go"], np.zeros(1, np.int64), np.ones(1, bool)))
        policy.use(self.conventions[0])
        act()
        return count_call_flops(act)

    def _probe_module(self, run: Any, probes: list[np.ndarray], *, takes_state: bool) -> list[np.ndarray]:
        """Set `is_random` and `is_stateful`, and return the outputs for `probes`."""
        module, graph = self.module.wrapped_module, self.module.get_script_graph()
        seed_everything(0)
        random_states, attributes = get_random_states(), _capture_attributes(module)
        probed = run(probes)
        self.is_random = random_states != get_random_states()
        self.is_stateful = attributes != _capture_attributes(module) or "prim::SetAttr" in graph
        self.is_stateful |= not self.is_random and not are_outputs_close(run(probes), probed)
        recurrent_parts = [name for name, _ in module.named_parameters() if "weight_hh" in name]
        recurrent_parts += re.findall(r"aten::(?:lstm|gru)\w*", graph)
        if recurrent_parts and not takes_state and not self.is_stateful:
            raise create_missing_state_error(f"it has {recurrent_parts[0]}")
        return probed

    def _isolate_episodes(self, original: nn.Module) -> str | None:
        """Give each episode its own seed and attributes if the module needs them, and return the reason."""
        if not (self.is_random or self.is_stateful):
            return None
        self.deterministic, self.memoryless, self.max_episodes = False, False, 1
        probed_module = self.module.wrapped_module
        is_mutated = self.is_stateful or not all(map(torch.equal, probed_module.parameters(), original.parameters()))
        self._factory = AgentFactory(partial(copy_module, original) if is_mutated else lambda: probed_module)
        return "the module keeps state in its attributes" if self.is_stateful else "the module draws random numbers"

    def _vectorize_module(self, probes: list[np.ndarray], expected: list[np.ndarray]) -> str | None:
        """Switch to batches in which each row gets the output that it would get alone, or return why not."""
        if self._setup.spaces.has_array_actions:
            return "in float32 a continuous action depends on the batch size"
        function = vectorize_module(self.module)
        try:
            actual = self._call_step(function, probes)
        except BATCHING_ERRORS as error:
            return f"torch.vmap cannot batch the module ({type(error).__name__}: {get_last_line(error):.100})"
        if not are_outputs_close(actual, expected):
            return "torch.vmap changes the module's outputs"
        if self.module.batch_size == 1 and (self.device == "cuda" or self.signature.states):
            with torch.no_grad(), disable_jit_optimization():
                inputs = [upload(rows, self.device) for rows in probes]
                function = find_native_batch(self.module, function, inputs) or function
        self.batch_function = function
        chunk_size = max(_CHUNK_SIZE, _GPU_CHUNK_VALUES // probes[0][0].size if self.device == "cuda" else 0)
        chunked = partial(run_in_chunks, function, max(1, chunk_size // self.module.batch_size))
        self._forward, self.run = partial(self._call_authors_module, chunked), self._run_batch
        self._move_state_to_device()
        return None

    def _move_state_to_device(self) -> None:
        # Transferring a large state from a GPU and back would take longer than computing it.
        states = [torch.tensor(state, device=self.device) for state in self.signature.states]
        self._recurrent_state = RecurrentState(states)

    def _compute_outputs(self, batch: Batch, inputs: list[Any]) -> list[Any]:
        if self._forward:
            return self._read_outputs(list(self._forward(inputs)), needs_scores=batch.needs_scores)
        if not self._factory:
            return self.run(inputs)
        if batch.first.item(0):
            self.module.wrapped_module = self._factory.start_episode(batch.episode.item(0))
        return [output[None] for output in self._call_step(self.module.forward, [rows[0] for rows in inputs])]

    def _read_outputs(self, outputs: list[Any], *, needs_scores: bool) -> list[Any]:
        """Copy the head and its duplicates to the host. From a GPU, the greedy actions replace unneeded scores.

        The scores are still copied if a row's maximum is NaN or infinite, so that the evaluator reports it.
        """
        head, duplicates = self.roles.head, self.roles.duplicates
        is_scores = (
            self._output_size > 1 and outputs[head].is_floating_point() and not self._setup.spaces.has_array_actions
        )
        if self.device == "cuda" and is_scores and not needs_scores and not duplicates:
            best_scores, greedy_actions = outputs[head].reshape(-1, self._output_size).max(1)
            (actions,) = to_numpy([torch.where(best_scores.isfinite(), greedy_actions, -1)])
            if actions.min() >= 0:
                outputs[head] = actions
                return outputs
        for index in (head, *duplicates):
            (outputs[index],) = to_numpy([outputs[index]])
        return outputs

    def _run_batch(self, inputs: list[Any]) -> list[np.ndarray]:
        assert self._forward
        return to_numpy(self._forward(inputs))

    @torch.inference_mode()
    def _call_built_module(self, inputs: list[Any], *, rounds_head: bool) -> list[torch.Tensor]:
        outputs = self.module.forward(*[upload(rows, self.device) for rows in inputs])
        head, *others = outputs if isinstance(outputs, tuple) else (outputs,)
        return [head.float() if rounds_head else head, *others]

    @torch.no_grad()
    def _call_authors_module(self, function: BatchFunction, inputs: list[Any]) -> Sequence[torch.Tensor]:
        with disable_jit_optimization():
            # A module may write into its inputs.
            return function(*(upload(values, self.device).clone() for values in inputs))

    def _call_step(self, function: BatchFunction, inputs: list[Any]) -> list[np.ndarray]:
        # A module may return a buffer that its next call overwrites.
        return [output.copy() for output in to_numpy(self._call_authors_module(function, inputs))]


def _capture_attributes(module: nn.Module) -> list[bytes]:
    """Return the values of the buffers and attributes through which one call could affect the next."""
    values = [value for value in list_attribute_values(module) if not isinstance(value, nn.Parameter)]
    arrays = to_numpy([value for value in values if isinstance(value, torch.Tensor)])
    arrays += [np.asarray(value) for value in values if isinstance(value, np.ndarray | int | float | str)]
    return [array.tobytes() for array in arrays]
