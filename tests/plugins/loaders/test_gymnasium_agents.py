"""Each format, on tasks other than Minigrid's, against the loop that its author would write."""

import pickle

import gymnasium
import numpy as np
import pytest
import torch
from networks import randomize_weights, save_onnx
from reference_loop import get_steps_and_returns, run_gymnasium_loop
from torch import nn
from torchscript_files import trace_module

import gridarena
from gridarena.evaluator.envs.task import Task
from gridarena.evaluator.evaluation import Entry, Rules, evaluate_entry
from gridarena.evaluator.suites import load_suite
from gridarena.plugins.errors import CheckpointError, OptionsNeeded
from gridarena.plugins.options import CHOICES, Options

SEEDS, SHORT = range(5), {"max_episode_steps": 30}


def evaluate_file(path, env, seeds=SEEDS, env_kwargs=SHORT, **options):
    entry = Entry({path.name: path}, options=Options.parse(options))
    return evaluate_entry(entry, load_suite(Task(env, env_kwargs), seeds), None)


def assert_matches_reference(result, env, act, **env_kwargs):
    expected = run_gymnasium_loop(lambda: gymnasium.make(env, **SHORT | env_kwargs), act, SEEDS)
    assert np.array(get_steps_and_returns(result)) == pytest.approx(np.array(expected), rel=1e-4)


def make_mlp(inputs, outputs, *last):
    return randomize_weights(nn.Sequential(nn.Linear(inputs, 32), nn.Tanh(), nn.Linear(32, outputs), *last))


def make_reference_act(env, module, postprocess=np.argmax):
    space = gymnasium.make(env).observation_space

    @torch.no_grad()
    def act(observation):
        return postprocess(module(torch.tensor(gymnasium.spaces.flatten(space, observation)).float()).numpy())

    return act


@pytest.mark.parametrize(
    ("env", "inputs", "outputs"),
    [
        ("CartPole-v1", 4, 2),
        ("LunarLander-v3", 8, 4),
        ("Taxi-v4", 500, 6),
        ("Blackjack-v1", 45, 2),
        ("Pendulum-v1", 3, 1),
    ],
)
def test_every_form_of_a_module_matches_the_reference(tmp_path, env, inputs, outputs):
    module, example = make_mlp(inputs, outputs), (torch.zeros(1, inputs),)
    act = make_reference_act(env, module, np.argmax if outputs > 1 else lambda values: values.clip(-2, 2))
    save_onnx(module, tmp_path / "own.onnx", example)
    trace_module(module, example).save(tmp_path / "script.pt")
    gridarena.export(module, tmp_path / "exported.onnx", env=env, env_kwargs=SHORT)
    for path in tmp_path.iterdir():
        assert_matches_reference(evaluate_file(path, env), env, act)
    assert_matches_reference(gridarena.evaluate(module, env, SEEDS, env_kwargs=SHORT), env, act)


def test_a_network_may_take_a_states_number(tmp_path):
    module = randomize_weights(nn.Sequential(nn.Embedding(16, 8), nn.Linear(8, 4)))
    save_onnx(module, path := tmp_path / "agent.onnx", (torch.zeros(1, dtype=torch.int64),))
    assert_matches_reference(
        evaluate_file(path, "FrozenLake-v1"),
        "FrozenLake-v1",
        lambda observation: module(torch.tensor(observation)).argmax().item(),
    )


@pytest.mark.parametrize(
    ("output", "postprocess"),
    [
        ("raw", lambda values: values.clip(-2, 2)),
        ("tanh", np.tanh),
        ("tanh_rescaled", lambda values: 2 * np.tanh(values)),
    ],
)
def test_a_state_dict_with_a_continuous_output(tmp_path, output, postprocess):
    torch.save((module := make_mlp(3, 1)).state_dict(), path := tmp_path / "actor.pth")
    result = evaluate_file(path, "Pendulum-v1", activation="tanh", output=output)
    assert_matches_reference(result, "Pendulum-v1", make_reference_act("Pendulum-v1", module, postprocess))


@pytest.mark.parametrize("file_format", ["onnx", "state dict", "torchscript"])
def test_a_continuous_episode_does_not_depend_on_its_batch(tmp_path, file_format):
    module = randomize_weights(
        nn.Sequential(nn.Linear(3, 400), nn.ReLU(), nn.Linear(400, 300), nn.ReLU(), nn.Linear(300, 1)), gain=1
    )
    path, example = tmp_path / "agent", (torch.zeros(1, 3),)
    if file_format == "onnx":
        save_onnx(module, path, example)
    elif file_format == "torchscript":
        trace_module(module, example).save(path)
    else:
        torch.save(module.state_dict(), path)
    options = {"activation": "relu", "output": "tanh"}
    full_batch = list(evaluate_file(path, "Pendulum-v1", range(70), **options).episodes)
    for seeds in ([3], [68, 69], range(20, 33)):
        assert list(evaluate_file(path, "Pendulum-v1", seeds, **options).episodes) == [
            full_batch[seed] for seed in seeds
        ]


def make_balancing_mlp():
    """With ReLU it balances CartPole. With any other activation it always pushes one way."""
    module = nn.Sequential(nn.Linear(4, 1), nn.ReLU(), nn.Linear(1, 2))
    values = [[[0.1, 0.5, 10, 2]], [50], [[0], [1]], [50, 0]]
    module.load_state_dict({name: torch.tensor(value) for name, value in zip(module.state_dict(), values, strict=True)})
    return module


def test_no_option_is_guessed_however_well_a_candidate_scores(tmp_path):
    torch.save(make_balancing_mlp().state_dict(), path := tmp_path / "good.pth")
    with pytest.raises(OptionsNeeded, match="Nothing is guessed on CartPole-v1") as raised:
        evaluate_file(path, "CartPole-v1", env_kwargs={})
    assert [trial.options["activation"] for trial in raised.value.trials] == list(CHOICES["activation"])
    assert raised.value.trials[0].mean_return == 500
    assert evaluate_file(path, "CartPole-v1", env_kwargs={}, activation="relu").mean_return == 500
    rules, suite = Rules(assume=Options(activation="relu")), load_suite(Task("CartPole-v1"), SEEDS)
    result = evaluate_entry(Entry({path.name: path}), suite, None, rules=rules)
    assert (result.mean_return, result.calibrated, result.assumed) == (500, [], ["activation"])
    torch.save(make_mlp(3, 1).state_dict(), unjudged := tmp_path / "pendulum.pth")
    with pytest.raises(OptionsNeeded, match="which activation and output it was trained with"):
        evaluate_file(unjudged, "Pendulum-v1")


class ActionAndValue(nn.Module):
    def __init__(self):
        super().__init__()
        self.both = make_mlp(3, 2)

    def forward(self, observation):
        return self.both(observation).split(1, dim=1)


def test_of_two_outputs_that_could_be_the_action_the_named_one_is_taken(tmp_path):
    module, path, example = ActionAndValue(), tmp_path / "agent.onnx", (torch.zeros(1, 3),)
    save_onnx(module, path, example)
    with pytest.raises(CheckpointError, match="could each be its action"):
        evaluate_file(path, "Pendulum-v1")
    save_onnx(module, path, example, output_names=["value", "action"])
    assert_matches_reference(
        evaluate_file(path, "Pendulum-v1"),
        "Pendulum-v1",
        make_reference_act("Pendulum-v1", module.both, lambda both: both[1:]),
    )


@pytest.mark.parametrize(
    ("env", "inputs", "outputs", "message"),
    [
        ("CartPole-v1", 8, 2, r"gives observations of Box\(\[4\], float32\) and has 2 actions"),
        ("LunarLander-v3", 8, 2, "2 outputs.* 4 actions"),
        ("Pendulum-v1", 3, 2, "2 outputs.*a continuous action of 1 value"),
    ],
)
def test_a_network_for_another_task_is_rejected(tmp_path, env, inputs, outputs, message):
    save_onnx(make_mlp(inputs, outputs), tmp_path / "agent.onnx", (torch.zeros(1, inputs),))
    torch.save(make_mlp(inputs, outputs).state_dict(), tmp_path / "agent.pth")
    for path in tmp_path.iterdir():
        with pytest.raises(CheckpointError, match=message):
            evaluate_file(path, env)


def test_a_minigrid_agent_is_rejected_on_another_task():
    for agent in ("dqn", "lstm", "tabular"):
        path = gridarena.plugins.registry.get_registry().get_agent(agent).weights["MiniGrid-DoorKey-6x6-v0"]
        with pytest.raises(CheckpointError, match="CartPole-v1"):
            evaluate_file(path, "CartPole-v1")


def save_table(path, values, **metadata):
    with path.open("wb") as file:
        if path.suffix == ".npy":
            np.save(file, values)
        else:
            pickle.dump({"qtable": values, **metadata} if metadata else values, file)
    return path


@pytest.mark.parametrize(
    ("name", "metadata"), [("q.npy", {}), ("q.pkl", {}), ("q.pkl", {"env_id": "Taxi-v3", "gamma": 0.9})]
)
def test_a_q_table(tmp_path, name, metadata):
    values = np.asfortranarray(np.random.default_rng(0).random((500, 6)))
    result = gridarena.evaluate(save_table(tmp_path / name, values, **metadata), "Taxi-v4", SEEDS, env_kwargs=SHORT)
    assert result.agent == "q-table"
    assert_matches_reference(result, "Taxi-v4", lambda state: values[state].argmax())


def test_a_q_table_with_an_axis_for_each_part_of_the_state(tmp_path):
    values = np.random.default_rng(0).random((32, 11, 2, 2))
    result = evaluate_file(save_table(tmp_path / "q.npy", values), "Blackjack-v1")
    assert_matches_reference(result, "Blackjack-v1", lambda state: values[state].argmax())


@pytest.mark.parametrize(
    ("env", "metadata", "message"),
    [
        ("FrozenLake8x8-v1", {}, r"shape \[16,4\].*the shape \[64,4\]"),
        ("FrozenLake-v1", {"env_id": "CliffWalking-v0"}, "trained on CliffWalking-v0"),
        ("FrozenLake-v1", {"slippery": False}, "with is_slippery=False, and this task has is_slippery=True"),
        ("CartPole-v1", {}, "not discrete"),
        ("MiniGrid-Empty-5x5-v0", {}, "not discrete"),
    ],
)
def test_a_q_table_for_another_task_is_rejected(tmp_path, env, metadata, message):
    with pytest.raises(CheckpointError, match=message):
        evaluate_file(save_table(tmp_path / "q.pkl", np.zeros((16, 4)), **metadata), env, env_kwargs={})


def test_a_truncated_q_table_is_rejected(tmp_path):
    path = save_table(tmp_path / "q.npy", np.zeros((16, 4)))
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(CheckpointError, match="truncated"):
        evaluate_file(path, "FrozenLake-v1")


def test_a_function_of_a_numbered_state_is_exported_as_a_q_table(tmp_path):
    path = gridarena.export(lambda state: state * 7 % 6, tmp_path / "agent.npy", env="Taxi-v4", seeds=range(20))
    assert_matches_reference(evaluate_file(path, "Taxi-v4"), "Taxi-v4", lambda state: state * 7 % 6)
