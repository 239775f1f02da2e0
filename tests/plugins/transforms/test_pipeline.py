"""The NumPy, torch and ONNX forms of a transform agree, on seeded random pipelines and observations."""

import io
import random
import subprocess
import sys
import warnings
from math import prod

import numpy as np
import onnxruntime
import pytest
import torch

from gridarena import Batch, Options
from gridarena.plugins.errors import OptionError
from gridarena.plugins.options import CHOICES
from gridarena.plugins.spaces import Box, Discrete, Spaces, make_minigrid_spaces
from gridarena.plugins.transforms.arrays import iter_arrays, map_arrays, to_arrays
from gridarena.plugins.transforms.encoders import create_transform
from gridarena.plugins.transforms.layouts import MISSION_SIZES, get_image_shape
from gridarena.plugins.transforms.lookup_table import create_lookup_transform
from gridarena.plugins.transforms.pipeline import FrameStack, Transform, TransformRunner
from gridarena.plugins.transforms.scenes import list_possible_cells

ROW_COUNT, STEP_COUNT, TILE_SIZE = 3, 6, 4
IMAGE_SHAPE = (3, 5, 3)
MINIGRID = make_minigrid_spaces(7, IMAGE_SHAPE[:2], IMAGE_SHAPE[:2])
MISSIONS = ["go to the red door", "get a key"]
FLAT = Spaces({"cell": Discrete(5, start=2), "speed": Box((2, 3), "float32", -1, 1)}, Discrete(2))


def sample_observations(rng, spaces, view="partial"):
    if spaces is FLAT:
        return {"cell": rng.integers(2, 7, ROW_COUNT), "speed": rng.random((ROW_COUNT, 2, 3), np.float32)}
    cells = np.array(list_possible_cells(view), np.uint8)
    return {
        "image": cells[rng.integers(len(cells), size=(ROW_COUNT, *IMAGE_SHAPE[:2]))],
        "direction": rng.integers(4, size=ROW_COUNT, dtype=np.uint8),
        "mission": rng.integers(len(MISSIONS), size=ROW_COUNT, dtype=np.int32),
    }


def sample_image_transform(rng, encoding, view="partial"):
    scales = [None, 10.0, 255.0, *[(10.0, 5.0, 3.0)] * (encoding in ("raw", "pixels"))]
    axes, direction = rng.choice(CHOICES["axes"]), rng.choice(CHOICES["direction"])
    options = Options(axes, rng.choice(scales), view=view, encoding=encoding, direction=direction)
    shape = get_image_shape(options, IMAGE_SHAPE, TILE_SIZE)
    return create_transform(options, MINIGRID, shape if direction == "none" else (prod(shape) + 4,))


def add_random_frame_stack(rng, transform):
    size = rng.choice([0, 1, 2, 4])
    frame_stack = FrameStack(size, rng.choice([None, 0, -1]), pads_with_zeros=rng.random() < 0.5)
    return transform.with_frame_stack(frame_stack) if size else transform


def preprocess(observation):
    image = observation["image"]
    return image.T * 0.25, image[..., 1] * 0.5, np.array([observation["direction"], len(observation["mission"])])


def sample_lookup_transform(rng):
    original = add_random_frame_stack(rng, Transform().append(preprocess))
    example = {"image": np.ones(IMAGE_SHAPE, np.uint8), "direction": 0, "mission": MISSIONS[0]}
    return create_lookup_transform(original, example, MISSIONS, "partial")[0], original


def sample_transform(rng, kind):
    """Return a transform, its spaces and the view that it takes."""
    if kind == "lookup":
        return sample_lookup_transform(rng)[0], MINIGRID, "partial"
    if kind == "flat":
        options = Options(encoding=rng.choice([None, "onehot"]), scale=rng.choice([None, 3.0]))
        transform = create_transform(options, FLAT, (11 if options.encoding else 7,))
    elif kind == "function":
        transform = Transform().append(lambda observation: observation["speed"]).append(lambda speed: speed * speed)
    elif kind == "scene":
        return add_random_frame_stack(rng, sample_image_transform(rng, "pixels", "full")), MINIGRID, "scene"
    else:
        return add_random_frame_stack(rng, sample_image_transform(rng, kind)), MINIGRID, "partial"
    return add_random_frame_stack(rng, transform), FLAT, None


def iter_batches(seed, spaces, view="partial"):
    """Yield batches in which episodes start at random and change rows."""
    rng, episodes = np.random.default_rng(seed), np.arange(ROW_COUNT)
    for step in range(STEP_COUNT):
        is_first = (rng.random(ROW_COUNT) < 0.3) | (step == 0)
        episodes = np.where(is_first, np.arange(ROW_COUNT) + step * ROW_COUNT, rng.permutation(episodes))
        yield Batch(spaces, list(sample_observations(rng, spaces, view).values()), MISSIONS, episodes, is_first)


class TransformModule(torch.nn.Module):
    def __init__(self, transform):
        super().__init__()
        self.transform = transform

    def forward(self, observations, is_first, history):
        inputs, history = self.transform.apply(observations, history, is_first)
        return *iter_arrays(inputs), *([history] if self.transform.frame_stack else [])


def create_onnx_function(transform, observations):
    tensors = map_arrays(torch.tensor, observations)
    history = transform.apply(tensors)[1]
    example = (tensors, torch.zeros(ROW_COUNT, dtype=torch.bool), history)
    names = [*observations, "is_first", *["history"] * (history is not None)]
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(TransformModule(transform), example, file := io.BytesIO(), input_names=names, dynamo=False)
    session = onnxruntime.InferenceSession(file.getvalue())
    return lambda inputs: session.run(None, {value.name: inputs[value.name] for value in session.get_inputs()})


def assert_equal_trees(actual, expected):
    for actual_array, expected_array in zip(iter_arrays(actual), iter_arrays(expected), strict=True):
        np.testing.assert_array_equal(actual_array, expected_array, strict=True)


KINDS = ["raw", "objects", "onehot", "pixels", "scene", "flat", "function", "lookup"]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", KINDS)
def test_numpy_torch_and_onnx_agree(kind, seed):
    transform, spaces, view = sample_transform(random.Random(f"{kind}{seed}"), kind)
    batches = list(iter_batches(seed, spaces, view))
    run_onnx = create_onnx_function(transform, batches[0].observation)
    history = torch_history = None
    # A graph always takes a history. The first batch starts every episode, so these values must have no effect.
    onnx_history = transform.apply(batches[-1].observation)[1]
    for batch in batches:
        expected, history = transform.apply(batch.observation, history, batch.first)
        tensors, is_first = map_arrays(torch.tensor, (batch.observation, batch.first))
        actual, torch_history = transform.apply(tensors, torch_history, is_first)
        assert_equal_trees(to_arrays(actual), expected)
        outputs = run_onnx(batch.observation | {"is_first": batch.first, "history": onnx_history})
        onnx_history = outputs.pop() if transform.frame_stack else None
        assert_equal_trees(tuple(outputs), expected)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "lookup"])
def test_a_runner_equals_each_episode_on_its_own(kind):
    rng = random.Random(kind)
    transform, spaces, view = sample_transform(rng, kind)
    while transform.stack_size == 1:
        transform, spaces, view = sample_transform(rng, kind)
    runner, episodes = TransformRunner(transform, "cpu"), {}
    for batch in iter_batches(0, spaces, view):
        inputs = runner(batch)
        for row, episode in enumerate(batch.episode):
            transform_observation = episodes.setdefault(episode, transform.start_episode())
            expected = transform_observation(batch.take(slice(row, row + 1)).get_first_observation())
            np.testing.assert_array_equal(inputs[row].numpy(), expected)
            expected[...] = inputs[row] = -1  # An agent may modify its input.


@pytest.mark.parametrize("kind", KINDS)
def test_a_runner_computes_on_its_device_without_reading_values(kind):
    transform, spaces, view = sample_transform(random.Random(kind), kind)
    on_host, on_device = TransformRunner(transform), TransformRunner(transform, "meta")
    for batch in iter_batches(0, spaces, view):
        for array, tensor in zip(iter_arrays(on_host(batch)), iter_arrays(on_device(batch)), strict=True):
            assert (tensor.device.type, tensor.shape) == ("meta", array.shape)


@pytest.mark.parametrize("seed", range(4))
def test_a_lookup_table_equals_the_transform_that_it_tabulates(seed):
    actual, expected = map(TransformRunner, sample_lookup_transform(random.Random(seed)))
    for batch in iter_batches(seed, MINIGRID):
        flattened = map_arrays(lambda array: array.reshape(ROW_COUNT, -1).astype(np.float32), expected(batch))
        assert_equal_trees(actual(batch), flattened)


def test_torch_encodes_missions_as_numpy_does():
    transform = create_transform(Options("xyc", 10.0), MINIGRID, (prod(IMAGE_SHAPE) + MISSION_SIZES[0],))
    batch = next(iter_batches(0, MINIGRID))
    actual, _ = transform.apply({"image": torch.tensor(batch.image), "mission": batch.mission})
    assert_equal_trees(actual.numpy(), TransformRunner(transform)(batch))


@pytest.mark.parametrize("cell", [(11, 0, 0), (2, 6, 0), (2, 0, 1)])
def test_torch_does_not_render_an_unknown_cell_as_another(cell):
    transform = create_transform(Options(encoding="pixels"), MINIGRID, (prod(IMAGE_SHAPE) * TILE_SIZE**2,))
    with pytest.raises(IndexError):
        transform.apply({"image": torch.tensor(cell, dtype=torch.uint8).expand(1, *IMAGE_SHAPE)})


@pytest.mark.parametrize("stack", [None, 2])
def test_inputs_of_varying_size_are_rejected(stack):
    transform = Transform.from_preprocess(np.zeros, stack)
    with pytest.raises(OptionError, match="Pad them"):
        transform.apply([2] if stack else [1, 2], transform.apply([1])[1])


def test_a_function_that_modifies_its_argument_does_not_change_the_batch():
    batch = np.ones((ROW_COUNT, 2))
    inputs, _ = Transform().append(lambda row: np.negative(row, out=row)).apply(batch)
    assert (inputs.sum(), batch.sum()) == (-2 * ROW_COUNT, 2 * ROW_COUNT)


def test_the_numpy_path_does_not_import_torch():
    code = """
import sys, numpy as np
from gridarena.plugins.options import Options
from gridarena.plugins.spaces import make_minigrid_spaces
from gridarena.plugins.transforms import encoders, lookup_table, pipeline
transform = encoders.create_transform(Options(encoding="onehot"), make_minigrid_spaces(7, (7, 7), (7, 7)), (980,))
inputs, _ = transform.with_frame_stack(pipeline.FrameStack(2)).apply({"image": np.ones((5, 7, 7, 3), np.uint8)})
print(inputs.shape, {"torch", "minigrid", "gymnasium"} & sys.modules.keys())
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "(5, 2, 980) set()\n"
