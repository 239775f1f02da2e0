"""The advice in each rejection of a network is followed, and the result equals a plain loop."""

import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from advice import CARTPOLE, SEEDS, evaluate_episodes, expect_advice, run_push_episodes
from checkpoints import DOORKEY
from networks import save_onnx, write_zip
from reference_loop import run_gymnasium_loop
from torch import distributions, nn
from torchscript_files import script_module, trace_module

import gridarena
from gridarena.plugins.loaders.torch.torchscript import load_script_module

pytestmark = pytest.mark.filterwarnings("ignore")
EXAMPLE = (torch.zeros(1, 4),)


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Push(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 2)
        self.layer.load_state_dict({"weight": torch.tensor([[0.0] * 4, [0, 0, 1, 0]]), "bias": torch.zeros(2)})

    def forward(self, inputs):
        return self.layer(inputs)


def create_model(**members):
    return type("Model", (Push,), members)()


def act(self, observation):
    return int(self.layer(torch.as_tensor(observation)).argmax())


def assert_pushes(agent, **arguments):
    assert evaluate_episodes(agent, **arguments) == run_push_episodes()


def export_model(model, **arguments):
    return gridarena.export(model, "agent.onnx", env=CARTPOLE, **arguments)


def test_state_dict_of_an_unknown_network():
    model = create_model(forward=lambda self, inputs: self.layer(inputs) * self.gain)
    model.gain = nn.Parameter(torch.ones(1))
    torch.save(model.state_dict(), "model.pt")
    with expect_advice(
        "Where its class is defined, save it", "import gridarena, pickle, torch", "model = MyNetwork()"
    ) as advice:
        evaluate_episodes("model.pt")
    exec(advice.code, {"MyNetwork": lambda: model})
    assert_pushes("agent.onnx")


def test_several_state_dicts():
    torch.save({"first": Push().state_dict(), "second": nn.Sequential(nn.Linear(4, 2)).state_dict()}, "model.pt")
    with expect_advice("Save only the one that acts") as advice:
        evaluate_episodes("model.pt")
    exec(advice.find(r"acts: (.*)\."), {"torch": torch, "model": Push(), "path": "model.pt"})
    assert_pushes("model.pt")


def test_too_many_layers():
    model = nn.Sequential(Push().layer, *(nn.Linear(2, 2) for _ in range(200)))
    for layer in model[1:]:
        layer.load_state_dict({"weight": torch.eye(2), "bias": torch.zeros(2)})
    torch.save(model.state_dict(), "model.pt")
    with expect_advice("Save the model with gridarena.export"):
        evaluate_episodes("model.pt")
    assert_pushes(export_model(model))


def test_strided_convolution():
    model = nn.Sequential(nn.Conv2d(3, 2, 3, stride=2), nn.ReLU(), nn.Flatten(), nn.Linear(18, 7))
    torch.save(model.state_dict(), "model.pt")
    with expect_advice("It has strides or pooling") as advice:
        evaluate_episodes("model.pt", DOORKEY)
    code = advice.find(r"with (gridarena\.export\(.*\))")
    with expect_advice("Give the options of its training") as question:  # It is untrained, so no trial proves any.
        exec(code, {"gridarena": gridarena, "model": model})
    keywords = question.code.splitlines()[0].partition("#")[0]
    exec(f"{code[:-1]}, {keywords})", {"gridarena": gridarena, "model": model})
    options = eval(f"dict({keywords})")
    assert evaluate_episodes("agent.onnx", DOORKEY) == evaluate_episodes(model, DOORKEY, options=options)


def test_input_of_another_size():
    (model := nn.Linear(1, 2)).load_state_dict({"weight": torch.tensor([[0.0], [1]]), "bias": torch.zeros(2)})
    torch.save(nn.Sequential(model).state_dict(), "model.pt")
    with expect_advice("prepared in another way", "act(observation) does that work"):
        evaluate_episodes("model.pt")
    assert_pushes(model, preprocess=lambda observation: observation[2:3])


def test_input_of_the_other_view():
    torch.save(nn.Sequential(nn.Linear(108, 7)).state_dict(), "model.pt")
    options = {"axes": "cyx", "scale": 1}
    with expect_advice("It would fit the other view") as advice:
        evaluate_episodes("model.pt", DOORKEY, options=options)
    assert evaluate_episodes("model.pt", DOORKEY, options=options | advice.find_options())


def test_stack_without_preprocess():
    with expect_advice("stack needs a function that makes a frame") as advice:
        evaluate_episodes(Push(), stack=2)
    preprocess = eval(advice.find(r"or preprocess=(lambda obs: obs) where"))
    assert_pushes(lambda frames: int(frames[-1][2] > 0), stack=2, preprocess=preprocess)


def test_graph_that_samples():
    sampler = create_model(forward=lambda self, inputs: self.layer(inputs).softmax(-1).multinomial(1))
    with expect_advice("Export it to give its logits or probabilities") as advice:
        evaluate_episodes(save_onnx(sampler, "model.onnx", EXAMPLE))
    options = advice.find_options()
    episodes = evaluate_episodes(save_onnx(Push(), "model.onnx", EXAMPLE), options=options)
    assert episodes == evaluate_episodes(Push(), options=options) != run_push_episodes()
    with expect_advice("Export one that returns its logits") as advice:
        export_model(sampler)
    assert evaluate_episodes(export_model(Push(), actions=advice.find(r'actions="(\w+)"'))) == episodes


def test_graph_in_training_mode():
    model = nn.Sequential(Push(), nn.Dropout())
    with expect_advice("Call model.eval() before exporting"):
        evaluate_episodes(save_onnx(model, "model.onnx", EXAMPLE, training=torch.onnx.TrainingMode.PRESERVE))
    assert_pushes(save_onnx(model.eval(), "model.onnx", EXAMPLE, training=torch.onnx.TrainingMode.PRESERVE))


def test_graph_without_its_weights():
    graph = onnx.load(save_onnx(Push(), "model.onnx", EXAMPLE))
    onnx.save(graph, "model.onnx", save_as_external_data=True, size_threshold=0, location="model.onnx.data")
    Path("model.onnx.data").unlink()
    with expect_advice("or export one file with torch.onnx.export"):
        evaluate_episodes("model.onnx")
    assert_pushes(save_onnx(Push(), "model.onnx", EXAMPLE, external_data=False))


def test_graph_with_a_newer_ir_version():
    (model := onnx.load(save_onnx(Push(), "model.onnx", EXAMPLE))).ir_version = 31
    onnx.save(model, "model.onnx")
    with expect_advice("before onnx.save") as advice:
        evaluate_episodes("model.onnx")
    exec(advice.find(r"Set (.*) before"), {"model": model})
    onnx.save(model, "model.onnx")
    assert_pushes("model.onnx")


def test_graph_with_another_input():
    model = create_model(forward=lambda self, inputs, goal: self.layer(inputs + goal.sum()))
    with expect_advice("For other inputs, save it") as advice:
        evaluate_episodes(save_onnx(model, "model.onnx", (*EXAMPLE, torch.zeros(1, 3))))
    names = {"gridarena": gridarena, "model": model, "path": "agent.bundle"}
    names["function"] = lambda observation: (observation, np.zeros(3, np.float32))
    exec(advice.find(r"with (gridarena\.export\(.*)\)") + f", env={CARTPOLE!r})", names)
    assert_pushes("agent.bundle")


class Recurrent(Push):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(4, 3)

    def forward(self, inputs, state):
        state = self.cell(inputs, state)
        return self.layer(inputs) + 0 * state[:, :2], state


def test_recurrent_module_without_a_state():
    class Forgetful(Recurrent):
        def forward(self, inputs):
            return super().forward(inputs, None)[0]

    with expect_advice("so it would forget everything"):
        evaluate_episodes(Forgetful())
    assert_pushes(export_model(Recurrent()))


def test_state_in_an_attribute():
    class Stateful(Recurrent):
        def forward(self, inputs):
            scores, self.hidden = super().forward(inputs, self.hidden)
            return scores

    (model := Stateful()).hidden = torch.ones(1, 3)
    with expect_advice("Give the module a reset() that sets the state"):
        evaluate_episodes(model)
    Stateful.reset = lambda self: setattr(self, "hidden", torch.zeros(1, 3))
    assert_pushes(model)
    with expect_advice("Pass the state in and out instead"):
        export_model(model)
    assert_pushes(export_model(Recurrent()))


def test_initial_state_that_is_not_zeros():
    class Primed(Recurrent):
        def forward(self, inputs, state=None):
            return super().forward(inputs, torch.ones(1, 3) if state is None else state)

    with expect_advice("Say how it starts") as advice:
        evaluate_episodes(Primed())
    names = {"gridarena": gridarena, "model": Primed(), "path": "agent.onnx", "initial_state": torch.ones(1, 3)}
    exec(advice.find(r"starts: (.*)\)\.") + f", env={CARTPOLE!r})", names)
    assert_pushes("agent.onnx")
    (model := Recurrent()).h0 = nn.Parameter(torch.ones(1, 3))
    with expect_advice("Pass the initial state as state="):
        evaluate_episodes(model)
    assert_pushes(model, state=model.h0)


def test_outputs_without_a_role():
    def return_distribution(distribution):
        return {"forward": lambda self, inputs: distribution(self.layer(inputs))}

    gaussian = return_distribution(lambda scores: distributions.Normal(scores, 1))
    laplace = return_distribution(lambda scores: distributions.Laplace(scores, 1))
    one_float = {"forward": lambda self, inputs: self.layer(inputs)[..., 1:].sigmoid()}
    cleanrl = {"get_action_and_value": lambda self, inputs, action=None: (self.layer(inputs).argmax(-1),) * 4}
    with expect_advice("that returns the task's action"):
        evaluate_episodes(create_model(**gaussian))
    with expect_advice("which has no known role"):
        evaluate_episodes(create_model(**laplace))
    with expect_advice("does not choose from one Categorical"):
        evaluate_episodes(create_model(**cleanrl))
    with expect_advice("so its threshold is not known") as advice:
        evaluate_episodes(create_model(**one_float))
    for members in (gaussian, laplace, cleanrl):
        assert_pushes(create_model(**members, act=act))
    expression = advice.find(r"such as (.*), and pass")
    assert_pushes(create_model(**one_float, act=eval(f"lambda self, observation: {expression}", {"torch": torch})))


def test_choice_of_a_method():
    model = create_model(get_action=act, select_action=act)
    with expect_advice("The module has several action methods") as advice:
        evaluate_episodes(model)
    assert_pushes(eval(advice.find(r"such as (model\.\w+)")))

    def pi(self, inputs):
        return self.layer(inputs)

    model = create_model(forward=nn.Module.forward, pi=pi)
    with expect_advice("has no forward and no action method") as advice:
        evaluate_episodes(model)
    assert_pushes(eval(advice.find(r"such as (model\.\w+)")))
    model = create_model(act=lambda self, observation: observation.missing)
    with expect_advice("If forward alone gives its scores") as advice:
        evaluate_episodes(model)
    assert_pushes(eval(advice.find(r"pass (model\.\w+)")))
    model = create_model(act=act)
    with expect_advice("both before and after preprocess"):
        evaluate_episodes(model, preprocess=np.sign)
    for agent in (model.act, model.forward):
        assert_pushes(agent, preprocess=np.sign)


def test_encoding_of_a_discrete_state():
    model = nn.Sequential(nn.AdaptiveMaxPool1d(1), nn.Linear(1, 4))
    with expect_advice("both one-hot and as its number") as advice:
        evaluate_episodes(model, "FrozenLake-v1")
    options = advice.find_options()
    expected = run_gymnasium_loop("FrozenLake-v1", lambda _: int(model(torch.ones(1, 1)).argmax()), SEEDS)
    assert evaluate_episodes(model, "FrozenLake-v1", options=options) == expected


def test_archives_that_torch_cannot_read(monkeypatch):
    trace_module(Push(), *EXAMPLE).save("traced.pt")
    with monkeypatch.context() as patch, expect_advice("can no longer load") as advice:
        patch.setitem(sys.modules, "torch.jit._serialization", None)
        load_script_module(gridarena.Checkpoint({"traced.pt": Path("traced.pt")}, write_file=None), "cpu")
    code = advice.find(r"with (gridarena\.export\(.*\))")
    exec(code, {"gridarena": gridarena, "model": Push(), "task_id": CARTPOLE})
    assert_pushes("agent.onnx")
    torch.export.save(torch.export.export(Push(), EXAMPLE), "model.pt2")
    with zipfile.ZipFile("model.pt2") as archive:
        members = {name: b"{" if name.endswith(".json") else archive.read(name) for name in archive.namelist()}
    with expect_advice("writes a file that any version reads"):
        evaluate_episodes(write_zip(Path("other.pt2"), members))
    assert_pushes(export_model(Push()))


def test_torchscript_that_names_cuda():
    class OnCuda(Push):
        def forward(self, image):
            return self.layer(image + torch.zeros(1, device="cuda").cuda())

    class OnInputDevice(Push):
        def forward(self, image):
            return self.layer(image + torch.zeros(1, device=image.device))

    script_module(OnCuda()).save("model.pt")
    with expect_advice("Take the device from the input"):
        evaluate_episodes("model.pt", device="cpu")
    script_module(OnInputDevice()).save("model.pt")
    assert_pushes("model.pt")


def test_preprocess_that_keeps_a_state():
    frames = []
    with expect_advice("use stack= for earlier frames"):
        evaluate_episodes(Push(), preprocess=lambda observation: frames.append(0) or observation * len(frames))
    assert_pushes(nn.Sequential(nn.Flatten(), Push()), preprocess=np.float32, stack=1)
