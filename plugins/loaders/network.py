"""The part of a network's policy that ONNX Runtime and torch share: input transform, recurrent state and action head.

This module must not import torch, since the sandbox runs ONNX files without it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

import numpy as np

from gridarena.plugins.api import Batch, EpisodeMemory, Policy, Setup
from gridarena.plugins.errors import CheckpointError, OptionError
from gridarena.plugins.loaders.output_roles import assign_roles, classify_scores, match_state_outputs
from gridarena.plugins.options import Options
from gridarena.plugins.spaces import Box
from gridarena.plugins.transforms.arrays import convert_like, iter_arrays
from gridarena.plugins.transforms.encoders import create_transform, to_action
from gridarena.plugins.transforms.layouts import (
    AuxiliaryInput,
    Shape,
    create_input_mismatch_error,
    expand_action_maps,
    find_layouts,
    format_shape,
    get_layout,
    has_mission,
    iter_layout_groups,
    list_input_candidates,
    may_be_scaled,
)
from gridarena.plugins.transforms.pipeline import Transform, TransformRunner

DeclaredShape = Sequence[int | None]
"""A graph's declared shape, with None for a dynamic axis."""
ForwardFunction = Callable[[list[Any]], list[Any]]
"""Maps the inputs and then the states to the outputs. Each array has a leading axis with one row per observation."""

PROBE_COUNT = 4
_EMPTY_CELL, _WALL_CELL = (1, 0, 0), (2, 5, 0)
_MAX_TRACED_BATCH_SIZE = 4096


class MissionInput(NamedTuple):
    """An input that the loader computes from the mission texts. It requires `Signature.output_size`."""

    read: Callable[[Batch], Any]
    part: str = "mission"


@dataclass
class Signature:
    """A network's inputs and outputs for one observation."""

    shapes: Mapping[Options, Shape]
    """The shape of the observation input, for each candidate layout."""
    dtype: np.dtype = field(default_factory=lambda: np.dtype(np.float32))
    states: Sequence[np.ndarray] = ()
    """The initial recurrent state."""
    output_names: Sequence[str] = ()
    extras: Sequence[AuxiliaryInput | MissionInput] = ()
    """The inputs between the observation and the states."""
    examples: Sequence[np.ndarray] = ()
    """With the author's transform: a valid value of each input other than the states."""
    output_size: int | None = None
    """The size of the first output, if the rest are known to be the states. The network is then not probed."""

    def create_probes(self) -> list[np.ndarray]:
        """Return `PROBE_COUNT` rows of each input. The values are valid codes in every channel of Minigrid's image."""
        states = [(_generate_noise(state.shape, 5) / 8).astype(state.dtype) + state for state in self.states]
        if self.examples:
            return [*(np.stack([example] * PROBE_COUNT) for example in self.examples), *states]
        shape = next(iter(self.shapes.values()))
        observations = _generate_noise(shape, 3).astype(self.dtype)
        if self.dtype.kind != "f" and shape[-1:] == (3,):
            # A lookup table has rows only for the cells that exist.
            observations = np.where(observations[..., :1], _EMPTY_CELL, _WALL_CELL).astype(self.dtype)
        extras = [extra.encode(np.arange(PROBE_COUNT)) for extra in self.extras if isinstance(extra, AuxiliaryInput)]
        return [observations, *extras, *states]


class RecurrentState:
    """Carries state from one batch to the next, as NumPy arrays or as tensors that stay on their device."""

    def __init__(self, initial_states: Sequence[Any]) -> None:
        self._initial_states, self._memory = initial_states, EpisodeMemory()
        self.states = [state[None] for state in initial_states]
        """The caller assigns the network's state outputs after each batch."""

    def gather(self, batch: Batch) -> list[Any]:
        """Return each state with one row per episode of `batch`."""
        if not self._initial_states:
            return []
        rows, states = self._memory.previous_rows(batch), list(map(_reshape_like, self.states, self._initial_states))
        if np.array_equal(rows, np.arange(len(states[0]))):
            return states
        indices = convert_like(rows, states[0])
        states = [state[indices] for state in states]
        if batch.first.any():
            indices = convert_like(np.flatnonzero(batch.first), states[0])
            for state, initial_state in zip(states, self._initial_states, strict=True):
                state[indices] = initial_state
        return states


class NetworkPolicy(Policy):
    """Runs a forward function between an input transform and an action head."""

    deterministic = True
    is_random = False
    """Whether the network draws random numbers."""
    output_transform: str | None = None
    """A value of the option `output` that the file's format fixes."""
    flop_count: int | None = None
    """The operations for one observation, if the loader has counted them."""
    _transform_device: str | None = None
    """The device of the tensors that the transform returns, or None for NumPy arrays."""

    def __init__(
        self,
        run: ForwardFunction,
        signature: Signature,
        setup: Setup,
        probed: list[np.ndarray] | None = None,
        transform: Transform | None = None,
    ) -> None:
        """Assign a role to each output, and list the candidate options.

        Args:
            run: The network.
            signature: Its inputs and outputs.
            setup: The task and the declared options.
            probed: The outputs of `run` for the signature's probes, if the caller has computed them.
            transform: Replaces the transform that the options describe.

        Raises:
            CheckpointError: The outputs do not fit the task, or their roles are ambiguous.
            OptionError: The option `scale` is declared for an integer input.
        """
        self.run, self.signature, self.custom_transform, self._setup = run, signature, transform, setup
        self._recurrent_state = RecurrentState(signature.states)
        self.memoryless = not signature.states and (not transform or transform.stack_size == 1)
        if not transform:
            parts, shapes = {extra.part for extra in signature.extras}, signature.shapes
            self.reads_direction = "direction" in parts or any(layout.direction for layout in shapes)
            self.reads_mission = "mission" in parts or any(has_mission(shape, setup) for shape in shapes.values())
        takes_floats = signature.dtype.kind == "f"
        if not takes_floats and setup.options.scale not in (None, 1):
            raise OptionError(f"The model takes integers ({signature.dtype}), so its scale can only be 1.")

        if signature.output_size is None:
            outputs = [output.reshape(PROBE_COUNT, -1) for output in probed or run(signature.create_probes())]
            self.state_indices = match_state_outputs([state.size for state in signature.states], outputs)
        else:
            # These values are neither actions, probabilities nor log-probabilities.
            outputs = [np.arange(signature.output_size)[None] - 0.5]
            self.state_indices = list(range(1, 1 + len(signature.states)))
        candidates = {index: output for index, output in enumerate(outputs) if index not in self.state_indices}
        self.roles = assign_roles(candidates, signature.output_names, setup, is_random=self.is_random)
        head, name = outputs[self.roles.head], signature.output_names[self.roles.head] if signature.output_names else ""
        self.scores, self._output_size = classify_scores(head, name, is_alone=len(candidates) == 1), head.shape[1]
        is_scaled = takes_floats and may_be_scaled(setup)
        self.set_candidates(list_input_candidates(list(signature.shapes), scaled=is_scaled) or [Options()])

    def set_candidates(self, candidates: Sequence[Options]) -> None:
        """Set `conventions` to `candidates`, combined with the possible action maps and the declared options."""
        if self._output_size > 1:
            candidates = expand_action_maps(candidates, self._output_size, self._setup)
        declared = self._setup.options
        self.conventions = list(dict.fromkeys(map(declared.with_defaults, candidates)))
        # The input size implies a single channel, which could hold colours as well as objects.
        self.guesses = ["encoding"] if self.conventions[0].encoding == "objects" and not declared.encoding else []

    def use(self, convention: Options) -> None:
        super().use(convention)
        transform = self.custom_transform or create_transform(
            convention, self._setup.spaces, self.signature.shapes[get_layout(convention)], self.signature.dtype
        )
        self._transform_runner = TransformRunner(transform, self._transform_device)

    def act(self, batch: Batch) -> np.ndarray:
        outputs = self._compute_outputs(batch, [*self._compute_inputs(batch), *self._recurrent_state.gather(batch)])
        self._recurrent_state.states = [outputs[index] for index in self.state_indices]
        self.roles.check_duplicates(outputs, len(batch))
        head = outputs[self.roles.head].reshape(len(batch), -1)
        if isinstance(space := batch.spaces.action, Box):
            return to_action(head, self.output_transform or self.convention.output, space)
        return head[:, 0] if head.shape[1] == 1 else head

    def count_flops(self) -> int | None:
        return self.flop_count

    def _compute_inputs(self, batch: Batch) -> list[Any]:
        inputs = self._transform_runner(batch)
        if not self.signature.examples:
            return [inputs, *(extra.read(batch) for extra in self.signature.extras)]
        try:
            pairs = zip(iter_arrays(inputs), self.signature.examples, strict=True)
            return [np.asarray(rows, example.dtype).reshape(len(batch), *example.shape) for rows, example in pairs]
        except ValueError:
            raise OptionError(
                "preprocess gives arrays of other sizes from one observation to the next. Pad them to a fixed size."
            ) from None

    def _compute_outputs(self, batch: Batch, inputs: list[Any]) -> list[Any]:
        return self.run(inputs)


def find_observation_input(
    inputs: Sequence[DeclaredShape], output: DeclaredShape, setup: Setup
) -> tuple[int, dict[Options, Shape], int]:
    """Return the index of a graph's observation input, its shape for each layout, and the graph's fixed batch size."""
    for index, declared_shape in enumerate(inputs):
        if shapes := _find_input_shapes(declared_shape, setup):
            return index, shapes, 1
    first = inputs[0] if inputs else []
    # A leading axis that the output lacks is a frame stack, not a batch.
    is_batch = len(first) in (2, 4) and 1 < (first[0] or 0) <= _MAX_TRACED_BATCH_SIZE and output[:1] == first[:1]
    if is_batch and (shapes := _find_input_shapes([1, *first[1:]], setup)):
        return 0, shapes, first[0] or 1
    input_text = " and ".join(format_shape([size or "N" for size in shape]) for shape in inputs[:8]) or "nothing"
    description = f"input {input_text} and gives {prod(filter(None, output))} outputs"
    raise create_input_mismatch_error(setup, description, prod(filter(None, first)))


def select_first_copy(outputs: Sequence[Any], copies: int, state_shapes: Sequence[Shape]) -> list[Any]:
    """Return the first row of each output of a graph that received `copies` of one observation. States stay whole."""
    if copies == 1:
        return list(outputs)
    return [rows if rows.shape in state_shapes or rows.shape[:1] != (copies,) else rows[:1] for rows in outputs]


def run_row_by_row(run_one: ForwardFunction, inputs: list[Any]) -> list[np.ndarray]:
    results = [run_one([rows[index, ...] for rows in inputs]) for index in range(len(inputs[0]))]
    return [np.stack(output) for output in zip(*results, strict=True)]


def are_outputs_close(actual: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> bool:
    """Whether the outputs are equal up to rounding error."""
    return len(actual) == len(expected) and all(
        left.shape == right.shape and np.allclose(left, right, *_get_tolerances(right), equal_nan=True)
        for left, right in zip(actual, expected, strict=True)
    )


def create_missing_state_error(evidence: str) -> CheckpointError:
    return CheckpointError(
        f"The model is recurrent ({evidence}) but does not take its state as an input, so it would forget everything "
        "at each step. Give it forward(image, state) -> (scores, state), and save it with gridarena.export."
    )


def _find_input_shapes(declared_shape: DeclaredShape, setup: Setup) -> dict[Options, Shape]:
    """Read dynamic axes as batch axes, or failing that as the image's own."""
    shape = tuple(size or 1 for size in declared_shape)
    if layouts := find_layouts(shape, setup):
        return dict.fromkeys(layouts, shape)
    shapes = {}
    for layout, image_shape in next(iter_layout_groups(setup), {}).items():
        pairs = zip(declared_shape[-3:], image_shape, strict=True)
        fits = len(shape) >= len(image_shape) == 3 and all(size in (None, expected) for size, expected in pairs)
        if fits and prod(shape[:-3]) == 1:
            shapes[layout] = (*shape[:-3], *image_shape)
    return {layout: shape for layout, shape in shapes.items() if shape == next(iter(shapes.values()))}


def _reshape_like(rows: Any, example: Any) -> Any:
    rows = rows.reshape(-1, *example.shape)
    return rows.astype(example.dtype, copy=False) if isinstance(rows, np.ndarray) else rows.to(example.dtype)


def _get_tolerances(values: np.ndarray) -> tuple[float, float]:
    relative = 1e-2 if values.dtype == np.float16 else 1e-4
    return relative, relative * float(np.abs(values[np.isfinite(values)].astype(float)).max(initial=1e-2))


def _generate_noise(shape: Shape, level_count: int) -> np.ndarray:
    # Importing and seeding NumPy's generators would take longer than loading a small network.
    return (np.sin(np.arange(PROBE_COUNT * prod(shape)) ** 2) * 1e4 // 1 % level_count).reshape(PROBE_COUNT, *shape)
