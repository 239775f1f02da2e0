import hashlib
import inspect
import tempfile
from functools import cache
from importlib.metadata import version
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from checkpoints import DOORKEY, CourseMlp, make_course_mlp
from minigrid.wrappers import FlatObsWrapper
from networks import (
    IMAGE,
    LSTM_STATE,
    RAW_OPTIONS,
    SETUP,
    Cnn,
    Dueling,
    FunctionModule,
    GruCell,
    Lstm,
    evaluate_actions,
    evaluate_in_process,
    open_checkpoint,
    randomize_weights,
    run_module_episodes,
    run_reference_episodes,
    save_onnx,
)
from onnxruntime.quantization import quantize_dynamic
from torch import nn
from torch.nn import functional

import gridarena
from gridarena import CheckpointError
from gridarena.plugins.api import BATCHED
from gridarena.plugins.errors import AgentError, OptionError
from gridarena.plugins.loaders.onnx import reader as onnx_reader

FREE_BATCH = {"input_names": ["image"], "dynamic_axes": {"image": {0: "batch"}}}


def make_mlp(outputs=7):
    return randomize_weights(CourseMlp((147, 32, outputs), nn.Tanh))


@pytest.fixture
def save_cached_onnx(request):
    """`save_onnx`, with the test's file kept between runs, since each dynamo export takes about a second."""
    sources = [Path(inspect.getfile(item)).read_bytes() for item in (make_mlp, save_onnx, CourseMlp)]
    key = repr([request.node.name, *sources, *map(version, ("torch", "onnx", "onnxscript"))])
    directory = request.config.cache.mkdir("onnx") / hashlib.sha256(key.encode()).hexdigest()

    def save(module, *args, **kwargs):
        if not directory.exists():
            temporary_directory = Path(tempfile.mkdtemp(dir=directory.parent))
            save_onnx(module, temporary_directory / "model.onnx", *args, **kwargs)
            temporary_directory.rename(directory)
        return directory / "model.onnx"

    return save


def get_execution_path(path):
    return onnx_reader.load(open_checkpoint(path), SETUP).execution_path


def apply_attention(layers, image):
    cells = layers[0](image.flatten(2).transpose(1, 2))
    weights = (cells @ cells.transpose(1, 2) / 8).softmax(-1)
    return layers[2](layers[1](weights @ cells - cells).flatten(1))


def apply_embedding(layers, image):
    kinds, colours = image[:, 0].long(), functional.one_hot(image[:, 1].long(), 11).float()
    return (9 * layers[1](torch.cat([layers[0](kinds), colours], dim=-1)[:, 1:].reshape(1, -1))).sin()


NETWORKS = {
    "mlp": lambda: CourseMlp((147, 32, 7), nn.Tanh),
    "cnn": Cnn,
    "batch-coupled": Dueling,
    "norms": lambda: nn.Sequential(
        nn.ZeroPad2d(1), nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.LayerNorm(196), nn.Linear(196, 7)
    ),
    "attention": lambda: FunctionModule(
        nn.ModuleList([nn.Linear(3, 4), nn.LayerNorm(4), nn.Linear(196, 7)]), apply_attention
    ),
    "embedding": lambda: FunctionModule(nn.ModuleList([nn.Embedding(11, 2), nn.Linear(42 * 13, 7)]), apply_embedding),
}


@cache
def get_expected_actions(name):
    return run_module_episodes(randomize_weights(NETWORKS[name]()))


@pytest.mark.parametrize(
    "export",
    [{"opset_version": 11}, {"opset_version": 17, **FREE_BATCH}, {"dynamo": True}],
    ids=["opset-11", "free-batch", "dynamo"],
)
@pytest.mark.parametrize("name", NETWORKS)
def test_batched_graph_acts_as_its_module(save_cached_onnx, name, export):
    path = save_cached_onnx(randomize_weights(NETWORKS[name]()), **export)
    assert evaluate_actions(path, **RAW_OPTIONS) == get_expected_actions(name)
    assert get_execution_path(path) == BATCHED


@pytest.mark.parametrize("export", [{"opset_version": 10}, {"dynamo": True}], ids=["opset-10", "dynamo"])
def test_cnn_without_a_batch_axis(save_cached_onnx, export):
    module = randomize_weights(nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Flatten(-3), nn.Linear(100, 7)))
    path = save_cached_onnx(module, (IMAGE[0],), **export)
    assert evaluate_actions(path, **RAW_OPTIONS) == run_module_episodes(module)
    assert get_execution_path(path) == BATCHED


def test_graph_traced_on_a_training_batch(tmp_path):
    path = save_onnx(make_mlp(), tmp_path / "model.onnx", (torch.ones(32, 3, 7, 7),))
    assert evaluate_actions(path, **RAW_OPTIONS) == get_expected_actions("mlp")


@pytest.mark.parametrize(
    ("module", "example", "reason"),
    [
        (make_mlp(), torch.ones(32, 3, 7, 7), "the graph has a fixed batch size of 32"),
        (
            FunctionModule(make_mlp(), lambda network, image: network(image.cumsum(1))),
            IMAGE,
            "no batching rule fits its operator CumSum",
        ),
    ],
)
def test_result_says_why_a_graph_is_not_batched(tmp_path, module, example, reason):
    path = save_onnx(module, tmp_path / "model.onnx", (example,))
    result = gridarena.evaluate(path, DOORKEY, range(2), options=RAW_OPTIONS)
    assert result.execution_path == f"one observation at a time: {reason}"


def test_an_unexpected_error_in_batching_is_not_hidden(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_reader, "add_batch_axis", lambda *arguments: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        get_execution_path(save_onnx(make_mlp(), tmp_path / "model.onnx"))


def test_stack_of_frames_is_not_mistaken_for_a_batch(tmp_path):
    module = nn.Sequential(nn.Flatten(0), nn.Linear(4 * 147, 7))
    with pytest.raises(CheckpointError, match=r"takes input \[4,3,7,7\]"):
        evaluate_actions(save_onnx(module, tmp_path / "model.onnx", (torch.ones(4, 3, 7, 7),)))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64, torch.float64, torch.float16])
def test_input_types(tmp_path, dtype):
    module = FunctionModule(make_mlp(), lambda network, image: network(image.float()))
    path = save_onnx(module, tmp_path / "model.onnx", (IMAGE.to(dtype),))
    assert evaluate_actions(path, **RAW_OPTIONS) == run_module_episodes(module)
    if not dtype.is_floating_point:
        with pytest.raises(OptionError, match="takes integers"):
            evaluate_actions(path, scale=255)


@pytest.mark.parametrize(
    ("outputs", "kind"),
    [
        (lambda scores: scores, "values"),
        (lambda scores: scores.softmax(1), "probabilities"),
        (lambda scores: scores.log_softmax(1), "logits"),
        (lambda scores: (scores.sum(1), scores), "logits"),
        (lambda scores: (scores, scores.softmax(1), scores.repeat(1, 3)), "logits"),
        (lambda scores: scores.argmax(), "values"),
        (lambda scores: scores.argmax(1).float(), "values"),
        (lambda scores: (scores.argmax(1), scores.sum(1, keepdim=True), scores.log_softmax(1).amax(1)), "values"),
    ],
)
def test_output_kinds(tmp_path, outputs, kind):
    path = save_onnx(
        FunctionModule(make_mlp(), lambda network, image: outputs(network(image))), tmp_path / "model.onnx"
    )
    assert evaluate_actions(path, **RAW_OPTIONS) == get_expected_actions("mlp")
    assert onnx_reader.load(open_checkpoint(path), SETUP).scores == kind


def test_three_actions_are_the_first_three(tmp_path):
    assert evaluate_actions(save_onnx(make_mlp(3), tmp_path / "model.onnx"), **RAW_OPTIONS) == run_module_episodes(
        make_mlp(3)
    )


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize(("network", "state"), [(Lstm, LSTM_STATE), (GruCell, torch.zeros(1, 7))])
def test_recurrent_state_follows_its_episode(save_cached_onnx, network, state, dynamo):
    module = randomize_weights(network())
    path = save_cached_onnx(module, (IMAGE, state), dynamo)
    assert evaluate_actions(path, **RAW_OPTIONS) == run_module_episodes(module, state)
    assert get_execution_path(path) == BATCHED


def run_session_episodes(path):
    session = onnxruntime.InferenceSession(path)
    name = session.get_inputs()[0].name
    return run_reference_episodes(
        lambda observation, _: (
            session.run(None, {name: observation["image"].T[None].astype(np.float32)})[0].argmax(),
            None,
        )
    )


def test_quantised_graph_acts_as_for_one_observation(tmp_path):
    quantize_dynamic(save_onnx(make_mlp(), tmp_path / "float.onnx", **FREE_BATCH), tmp_path / "model.onnx")
    assert evaluate_actions(tmp_path / "model.onnx", **RAW_OPTIONS) == run_session_episodes(tmp_path / "model.onnx")


def test_norm_in_training_mode_acts_as_for_one_observation(tmp_path):
    module = randomize_weights(NETWORKS["norms"]())
    path = save_onnx(module, tmp_path / "model.onnx", training=torch.onnx.TrainingMode.TRAINING, **FREE_BATCH)
    assert evaluate_actions(path, **RAW_OPTIONS) == run_session_episodes(path)


def test_flat_input_with_the_mission(tmp_path):
    module = randomize_weights(nn.Linear(2835, 7))
    path = save_onnx(module, tmp_path / "model.onnx", (torch.ones(1, 2835),))
    expected = run_reference_episodes(
        lambda observation, _: (module(torch.tensor(observation).float()).argmax(), None), FlatObsWrapper
    )
    assert evaluate_actions(path, scale=1) == expected


def test_channels_last_is_calibrated(tmp_path):
    module = FunctionModule(make_course_mlp(), lambda network, image: network(image.permute(0, 3, 2, 1) * 10))
    result = gridarena.evaluate(save_onnx(module, tmp_path / "model.onnx", (torch.ones(1, 7, 7, 3),)), DOORKEY)
    assert (result.options["axes"], result.options["scale"]) == ("xyc", 10)
    assert result.mean_return > 0.9


@pytest.mark.parametrize(
    ("module", "cause"),
    [
        (FunctionModule(make_mlp(), lambda network, image: network(image).softmax(1).multinomial(1)), "Multinomial"),
        (
            FunctionModule(make_mlp(), lambda network, image: network(image + torch.randn_like(image))),
            "RandomNormalLike",
        ),
        (FunctionModule(Lstm(), lambda network, image: network(image)[0]), "recurrent.*LSTM.*forget"),
        (FunctionModule(GruCell(), lambda network, image: network(image, None)[0]), "recurrent.*weight_ih.*forget"),
        (FunctionModule(make_mlp(), lambda network, image: (network(image), -network(image))), "disagree"),
        (make_mlp(1), "neither an action nor a score"),
        (make_mlp(18), "18 outputs.*another task"),
        (make_mlp(5), "which axes, scale and action_map it was trained with"),
    ],
)
def test_unsuitable_graph_is_rejected(tmp_path, module, cause):
    with pytest.raises(CheckpointError, match=cause):
        evaluate_actions(save_onnx(module, tmp_path / "model.onnx"))


def test_dropout_left_on_is_rejected(tmp_path):
    with pytest.raises(CheckpointError, match="Dropout in training mode"):
        evaluate_actions(save_onnx(Cnn(), tmp_path / "model.onnx", training=torch.onnx.TrainingMode.TRAINING))


def test_an_input_that_is_no_state_is_rejected(tmp_path):
    class WithDirection(Dueling):
        def forward(self, image, direction):
            return super().forward(image + direction), self.body(image.flatten(1)).sum(1)

    with pytest.raises(CheckpointError, match="Beside the image"):
        evaluate_actions(save_onnx(WithDirection(), tmp_path / "model.onnx", (IMAGE, torch.ones(1))))


@pytest.mark.parametrize(
    ("outputs", "cause"), [(lambda scores: scores * torch.nan, "NaN"), (lambda scores: scores.argmax() * 0 + 9, "9")]
)
def test_invalid_outputs_name_their_step(tmp_path, outputs, cause):
    path = save_onnx(
        FunctionModule(make_mlp(), lambda network, image: outputs(network(image))), tmp_path / "model.onnx"
    )
    with pytest.raises(AgentError, match=f"step 1: .*{cause}"):
        evaluate_actions(path)


def test_the_other_view_is_suggested(tmp_path):
    path = save_onnx(CourseMlp((108, 8, 7)), tmp_path / "model.onnx", (torch.ones(1, 3, 6, 6),))
    with pytest.raises(CheckpointError, match="view=full"):
        evaluate_actions(path)
    assert len(evaluate_actions(path, view="full", **RAW_OPTIONS)) == 8


@pytest.mark.parametrize("location", ["../weights", "{directory}/weights", "a/../../weights", "C:\\weights"])
def test_weights_outside_the_upload_are_rejected(tmp_path, location):
    path = save_onnx(make_mlp(), tmp_path / "model.onnx")
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="model.onnx.data")
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location.format(directory=tmp_path)
    path.write_bytes(model.SerializeToString())
    with pytest.raises(CheckpointError, match="outside the upload"):
        evaluate_in_process(path)


@pytest.mark.gpu
def test_runs_on_a_gpu(tmp_path):
    path = save_onnx(make_course_mlp(), tmp_path / "model.onnx")
    on_gpu, on_cpu = (gridarena.evaluate(path, DOORKEY, device=device) for device in ("cuda", "cpu"))
    assert (on_gpu.device, on_cpu.device) == ("cuda", "cpu")
    assert list(on_gpu.episodes) == list(on_cpu.episodes)
