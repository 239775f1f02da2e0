"""Bundles and reference traces: what a file keeps of its agent, and which changes its trace detects."""

import base64
import importlib
import json
import zipfile
import zlib

import numpy as np
import onnx
import pytest
import torch
from advice import expect_advice
from notebook_agents import CARTPOLE, CELLS, DOORKEY, TASK_KWARGS, TAXI, run_cell, run_plain_loop
from reference_loop import get_steps_and_returns, run_gymnasium_loop

import gridarena
from gridarena.evaluator.rollout import collector, sharding
from gridarena.plugins.errors import CheckpointError, OptionError
from gridarena.plugins.loaders import bundle
from gridarena.plugins.loaders.pickling import _GpuPickler

pytestmark = pytest.mark.filterwarnings("ignore")

SEEDS = range(4)
MISMATCH = r"seed 42949672\d\d, at step \d+, its author's agent chose action (\d) and the file chose (?!\1)\d"
LINEAR = "w = np.array([0.1, 0.5, 10.0, 2.0])\nagent = lambda o: int(o @ w > 0)"


def evaluate_episodes(agent, env=CARTPOLE, seeds=SEEDS, **arguments):
    return get_steps_and_returns(gridarena.evaluate(agent, env, seeds, env_kwargs=TASK_KWARGS[env], **arguments))


def export_cell(source, path, env=CARTPOLE):
    names = run_cell(source, env)
    arguments = {"env": env, "env_kwargs": TASK_KWARGS[env]} | names.get("arguments", {})
    return gridarena.export(names["agent"], path, **arguments)


def edit_member(path, name, edit):
    with zipfile.ZipFile(path) as archive:
        members = {member: archive.read(member) for member in archive.namelist()}
    members[name] = edit(members[name])
    with zipfile.ZipFile(path, "w") as archive:
        for member, content in members.items():
            if content is not None:
                archive.writestr(member, content)


def edit_graph(path, edit):
    edit(model := onnx.load(path))
    onnx.save(model, path)


def test_a_bundle_with_altered_weights_fails_its_trace_and_is_scored_without_one(tmp_path):
    path, weights = export_cell(LINEAR, tmp_path / "agent.bundle"), np.array([0.1, 0.5, 10.0, 2.0])
    edit_member(path, bundle.AGENT_NAME, lambda content: content.replace(weights.tobytes(), (weights**2).tobytes()))
    with pytest.raises(CheckpointError, match=MISMATCH):
        evaluate_episodes(path)
    edit_member(path, bundle.TRACE_NAME, lambda _: None)
    assert evaluate_episodes(path) == evaluate_episodes(lambda observation: int(observation @ weights**2 > 0))


@pytest.mark.parametrize(
    ("member", "edit", "message"),
    [
        (bundle.TRACE_NAME, lambda content: content[:-40], "trace is damaged"),
        (bundle.TRACE_NAME, lambda _: zlib.compress(bytes(9 << 20)), "or 8 MB"),
        (bundle.MANIFEST_NAME, lambda _: b"[]", "truncated or damaged"),
        (bundle.MANIFEST_NAME, lambda text: json.dumps(json.loads(text) | {"python": "3.9"}), "with Python 3.9"),
        (bundle.MANIFEST_NAME, lambda text: text.replace(b'"numpy"', b'"numpy_extras"'), "refers to numpy_extras"),
    ],
)
def test_a_bundle_that_cannot_be_loaded_is_rejected_with_the_cause(tmp_path, member, edit, message):
    edit_member(path := export_cell(LINEAR, tmp_path / "agent.bundle"), member, edit)
    with pytest.raises(CheckpointError, match=message):
        evaluate_episodes(path)


def test_an_altered_graph_fails_its_trace_on_any_task_and_under_any_options(tmp_path):
    def scale_output(factor):
        def edit(model):
            for tensor in model.graph.initializer:
                tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor) * factor, tensor.name))

        return edit

    source = "agent, arguments = nn.Sequential(nn.Flatten(), nn.Linear(147, 7)), {'axes': 'xyc', 'scale': 1}"
    path = export_cell(source, tmp_path / "agent.onnx", DOORKEY)
    cases = [(DOORKEY, {}), ("MiniGrid-Empty-5x5-v0", {}), (DOORKEY, {"scale": 10})]
    edit_graph(path, scale_output(np.float32(1.5)))  # It changes the scores and no action.
    for env, options in cases:
        assert gridarena.evaluate(path, env, [0], options=options).agent == "onnx"
    edit_graph(path, scale_output(-1))
    for env, options in cases:
        with pytest.raises(CheckpointError, match=MISMATCH):
            gridarena.evaluate(path, env, [0], options=options)
    edit_graph(path, lambda model: setattr(model.metadata_props[-1], "value", base64.b64encode(b"x").decode()))
    with pytest.raises(CheckpointError, match="trace is damaged"):
        evaluate_episodes(path, DOORKEY)


def test_a_continuous_action_may_differ_within_the_tolerance(tmp_path):
    def add_to_bias(offset):
        def edit(model):
            bias = next(tensor for tensor in model.graph.initializer if list(tensor.dims) == [1])
            bias.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(bias) + offset, bias.name))

        return edit

    source = "agent, arguments = nn.Linear(3, 1), {'output': 'raw'}\nagent.weight.data *= 0.1"
    edit_graph(path := export_cell(source, tmp_path / "agent.onnx", "Pendulum-v1"), add_to_bias(0.0008))
    assert len(evaluate_episodes(path, "Pendulum-v1")) == len(SEEDS)
    edit_graph(path, add_to_bias(0.0008))
    with pytest.raises(CheckpointError, match="at step 1, its author's agent chose action"):
        evaluate_episodes(path, "Pendulum-v1")


def test_an_altered_table_fails_its_trace(tmp_path):
    path = export_cell("agent = lambda state: state % 4", tmp_path / "agent.npy", TAXI)
    assert evaluate_episodes(path, TAXI) == evaluate_episodes(lambda state: state % 4, TAXI)
    table = np.load(path, mmap_mode="r+")
    table[:] = np.roll(table, 1, axis=1)
    table.flush()
    with pytest.raises(CheckpointError, match=MISMATCH):
        evaluate_episodes(path, TAXI)


def test_a_random_agent_has_the_episodes_of_a_local_evaluation(tmp_path):
    source = """
from random import choice
class Agent:
    def __init__(self):
        self.rng, self.space = np.random.default_rng(), gym.spaces.Discrete(2)
    def act(self, observation):
        return choice([self.space.sample(), self.rng.integers(2), np.random.randint(2), torch.randint(2, ()).item()])
agent = Agent()
"""
    agent = run_cell(source)["agent"]
    path = gridarena.export(agent, tmp_path / "agent.bundle", env=CARTPOLE)
    assert evaluate_episodes(path, seeds=range(12)) == evaluate_episodes(agent, seeds=range(12))


def test_a_generator_without_a_seed_does_not_fail_the_trace(tmp_path):
    path = export_cell("agent = lambda _: np.random.default_rng().integers(2)", tmp_path / "agent.bundle")
    assert evaluate_episodes(path) == evaluate_episodes(path)


@pytest.mark.parametrize(("style", "carries_state"), [("state that outlives an episode", True), ("lambda", False)])
def test_a_long_run_has_the_episodes_of_the_authors_loop(tmp_path, monkeypatch, style, carries_state):
    monkeypatch.setitem(TASK_KWARGS, CARTPOLE, {"max_episode_steps": 14})
    path = export_cell(source := CELLS[style].source, tmp_path / "agent.bundle")
    assert json.loads(zipfile.ZipFile(path).read(bundle.MANIFEST_NAME))["carries_state"] is carries_state
    assert evaluate_episodes(path, seeds=range(500)) == run_plain_loop(run_cell(source), range(500))


def test_state_that_changes_only_after_the_traced_episodes_is_not_lost_between_shards(tmp_path):
    source = """
seen = set()
def agent(observation):
    if observation[0] == 21 and observation[1] == 1:
        seen.add(21)
    return int(observation[0] < (21 if seen else 17))
"""
    path = gridarena.export(run_cell(source)["agent"], tmp_path / "agent.bundle", env="Blackjack-v1")
    assert json.loads(zipfile.ZipFile(path).read(bundle.MANIFEST_NAME))["carries_state"] is False
    expected = run_gymnasium_loop("Blackjack-v1", run_cell(source)["agent"], range(1000))
    assert get_steps_and_returns(gridarena.evaluate(path, "Blackjack-v1", range(1000))) == expected


@pytest.mark.parametrize("style", ["lambda", "planner with state"])
def test_a_run_without_carried_state_keeps_its_shards(tmp_path, monkeypatch, style):
    env, _, source = CELLS[style]
    path, results = export_cell(source, tmp_path / "agent.bundle", env), []
    monkeypatch.setattr(sharding, "EPISODES_PER_AGENT", 3)
    monkeypatch.setattr(
        collector, "collect_shards", lambda *arguments: results.append(sharding.collect_shards(*arguments))
    )
    evaluate_episodes(path, env, range(6))
    assert results and all(results)


def test_an_agent_that_opens_a_file_is_told_to_load_it_first(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("gains.npy", np.ones(4))
    with pytest.raises(CheckpointError, match="Load what the agent needs into a variable"):
        export_cell("agent = lambda o: int(np.load('gains.npy') @ o > 0)", "agent.bundle")
    export_cell("gains = np.load('gains.npy')\nagent = lambda o: int(gains @ o > 0)", "agent.bundle")


def test_state_that_reset_clears_does_not_prevent_sharding(tmp_path):
    path = export_cell(CELLS["planner with state"].source, tmp_path / "agent.bundle", DOORKEY)
    assert json.loads(zipfile.ZipFile(path).read(bundle.MANIFEST_NAME))["carries_state"] is False


def test_the_users_own_modules_are_included(tmp_path, monkeypatch):
    sources = {
        "homework/__init__.py": "",
        "homework/settings.py": "import homework.policy\nTHRESHOLD = 9",
        "homework/policy.py": "from homework import settings\ndef act(o):\n    from homework_gains import GAINS\n"
        "    return int(o @ GAINS > settings.THRESHOLD)",
        "homework_gains.py": "GAINS = [0, 0, 3, 1]",
    }
    (tmp_path / "homework").mkdir()
    for name, source in sources.items():
        (tmp_path / name).write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    policy = importlib.import_module("homework.policy")
    policy.settings.THRESHOLD = 0.01
    path = gridarena.export(policy.act, tmp_path / "agent.bundle", env=CARTPOLE)
    for name in sources:
        (tmp_path / name).unlink()
    assert evaluate_episodes(path) == evaluate_episodes(policy.act)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("actions = (step % 2 for step in range(9999))\nagent = lambda _: next(actions)", "cannot pickle 'generator'"),
        (
            "class Agent:\n    action = 0\n    __getstate__ = lambda self: None\n"
            "    act = lambda self, _: self.action\nagent = Agent()\nagent.action = 1",
            "nothing was written.*" + MISMATCH,
        ),
    ],
)
def test_an_agent_that_pickling_cannot_keep_is_not_written(tmp_path, source, message):
    with pytest.raises(CheckpointError, match=message):
        export_cell(source, tmp_path / "agent.bundle")
    assert not list(tmp_path.iterdir())


def test_a_bundle_rejects_other_options_than_its_own(tmp_path):
    path = gridarena.export(lambda _: 0, tmp_path / "agent.bundle", env=CARTPOLE, action_map=[1, 0])
    assert evaluate_episodes(path) == evaluate_episodes(lambda _: 1)
    with pytest.raises(OptionError, match="exported with action_map=1,0"):
        evaluate_episodes(path, action_map=[0, 1])


def test_the_names_of_gpus_are_saved_for_the_cpu(tmp_path):
    with (tmp_path / "agent.pkl").open("w+b") as file:
        _GpuPickler(file, {}).dump([torch.device("cuda"), "cuda:1", lambda: torch.cuda.__name__])
        file.seek(0)
        device, name, function = bundle._Unpickler(file).load()
    assert (device, name, function()) == (torch.device("cpu"), "cpu", "torch.cuda")


@pytest.mark.parametrize(
    "style", ["CleanRL's continuous PPO", "CleanRL's SAC", "A2C behind RescaleAction and a frame stack"]
)
def test_wrappers_are_built_into_an_onnx_file(tmp_path, style):
    env, _, source = CELLS[style]
    actual = evaluate_episodes(export_cell(source, tmp_path / "agent.onnx", env), env)
    assert np.array(actual) == pytest.approx(np.array(run_plain_loop(run_cell(source, env), SEEDS)), rel=1e-3)


@pytest.mark.parametrize("style", ["QR-DQN", "TQC", "CrossQ", "ARS", "MaskablePPO"])
def test_the_advice_for_a_zip_of_sb3_contrib_works(tmp_path, monkeypatch, style):
    monkeypatch.chdir(tmp_path)
    env, _, source = CELLS[style]
    names = run_cell(source, env)
    names["agent"].save("model.zip")
    with expect_advice("Load it where its code is") as advice:
        evaluate_episodes("model.zip", env)
    call = advice.find(r"(gridarena\.export\(.*\))")
    path = eval(call, {"gridarena": gridarena, "model": type(names["agent"]).load("model.zip")})
    assert np.array(evaluate_episodes(path, env)) == pytest.approx(np.array(run_plain_loop(names, SEEDS)), rel=1e-3)


def test_a_file_that_is_no_bundle_is_rejected_with_the_call_that_writes_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "agent.py").write_text("import numpy")
    with expect_advice("is not a bundle") as advice:
        gridarena.evaluate("agent.py", CARTPOLE, SEEDS, agent="bundle")
    names = run_cell(LINEAR)
    path = eval(advice.find(r"(gridarena\.export\(.*\))"), {"gridarena": gridarena, "agent": names["agent"]})
    assert evaluate_episodes(path) == run_plain_loop(names, SEEDS)


def test_a_masked_model_on_a_task_without_masks_is_scored_through_a_function():
    names = run_cell("from sb3_contrib import MaskablePPO\nmodel = create_model(MaskablePPO, make_task())")
    with expect_advice("This model takes action masks") as advice:
        evaluate_episodes(names["model"])
    call = advice.find(r"returns (model\.predict.*\])")
    names |= {"mask": np.array([False, True]), "agent": lambda _: 1}
    assert evaluate_episodes(eval(f"lambda observation: {call}", names)) == run_plain_loop(names, SEEDS)


def test_a_model_with_dict_observations_needs_its_wrappers():
    names = run_cell(CELLS["A2C with Dict observations"].source)
    names["agent"].env = None
    with expect_advice("If wrappers changed it"):
        evaluate_episodes(names["agent"])
    result = gridarena.evaluate(names["agent"], names["make_env"](), SEEDS)
    assert get_steps_and_returns(result) == run_plain_loop(names, SEEDS)


def test_the_binned_table_of_a_student(tmp_path, real_checkpoints):
    expected = json.loads((real_checkpoints / "students/expected.json").read_text())["binned_mountaincar.pkl"]
    source = f"""
import pickle
with open({str(real_checkpoints / "students/binned_mountaincar.pkl")!r}, "rb") as file:
    q = pickle.load(file)
space = make_task().observation_space
edges = [np.linspace(space.low[axis], space.high[axis], 20) for axis in range(2)]
agent = lambda o: np.argmax(q[np.digitize(o[0], edges[0]), np.digitize(o[1], edges[1])])
"""
    path = export_cell(source, tmp_path / "agent.bundle", expected["env"])
    result = gridarena.evaluate(path, expected["env"], range(20), env_kwargs=expected["env_kwargs"])
    assert result.episodes.returns.tolist() == expected["returns"]
