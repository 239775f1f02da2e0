"""Generated agents, in memory, saved and exported. Each equals a reference loop, or is rejected with its cause.

A case says which of the two it expects, so rejecting everything fails as surely as misreading.
"""

import argparse
import pickle
import random
import re
from functools import partial
from itertools import count, product

import generated_agents as generated
import numpy as np
import pytest
import safetensors.torch
import torch
from generated_agents import METHOD_BODIES, METHOD_NAMES, OUTPUTS, TASKS, Network, add_methods, compute_true_action
from networks import save_onnx
from torchscript_files import trace_methods, trace_module

import gridarena
from gridarena.evaluator.arguments import read_arguments
from gridarena.evaluator.envs.task import Task
from gridarena.evaluator.evaluate import evaluate_object
from gridarena.evaluator.evaluation import Entry, Rules, evaluate_entry
from gridarena.evaluator.suites import load_suite
from gridarena.plugins.errors import CheckpointError, OptionsNeeded
from gridarena.plugins.options import Options

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning", "ignore::FutureWarning")

SEEDS = range(3)
ALLOWED_ENTRIES = {
    "epoch": 3,
    "flags": {"double_dqn": True, "use_per": True},
    "optimizer": {"state": {}, "param_groups": [{"lr": 0.1}]},
    "episode_rewards": np.arange(9.0),
    "args": argparse.Namespace(gamma=0.9, batch_size=32),
    "critic": torch.nn.Linear(3, 1).state_dict(),
}
STATISTICS_NAMES = ["obs_mean", "mu", "state_offset", "normalizer", "running_mean", "input_shift"]


def generate_cases(seed, *dimensions):
    """One case for each combination, with its own generator of further choices."""
    generator = random.Random(seed)
    return [(*values, generator.randrange(1000)) for values in product(*dimensions)]


def run_reference_loop(task, act):
    """Return each episode's actions, or its return where actions are continuous."""
    episodes = []
    for seed in SEEDS:
        env, actions, total, is_done = task.make_env(), [], 0.0, False
        observation, _ = env.reset(seed=seed)
        while not is_done:
            actions.append(act(observation))
            observation, reward, terminated, truncated, _ = env.step(actions[-1])
            total, is_done = total + float(reward), terminated or truncated
        episodes.append(total if task.has_array_actions else bytes(actions))
    return episodes


def assert_same_episodes(actual, expected):
    assert actual == (expected if isinstance(expected[0], bytes) else pytest.approx(expected, rel=1e-3, abs=1e-4))


def run_gridarena(task, agent, form, path, **options):
    """The same, for `agent` itself or after it has been written to `path` in `form`."""
    options, example = task.options | options, (torch.zeros(1, task.input_size),)
    suite = load_suite(Task(task.env, task.env_kwargs), SEEDS)
    if form == "exported":
        # Export verifies the file on whole episodes, so short ones save time. The result is compared on longer ones.
        gridarena.export(
            agent, path, env=task.env, env_kwargs=dict.fromkeys(task.env_kwargs, 6), seeds=range(300), **options
        )
        options = {}
    elif form == "onnx":
        save_onnx(agent, path, example)
    elif form == "torchscript":
        names = ["forward", *(name for name in METHOD_NAMES if hasattr(agent, name))]
        (trace_methods(agent, dict.fromkeys(names, example)) if names[1:] else trace_module(agent, example)).save(path)
    if form == "in_process":
        result = evaluate_object(
            agent, read_arguments(None, None, options)[1], suite, Rules(), "cpu", record_actions=True
        )
    else:
        result = evaluate_entry(
            Entry({path.name: path}, None, Options.parse(options)), suite, None, record_actions=True
        )
    return result.episodes.returns.tolist() if task.has_array_actions else list(result.episodes.actions)


@pytest.mark.parametrize(
    ("name", "form", "seed"),
    [
        case
        for case in generate_cases(1, OUTPUTS, ["in_process", "exported", "torchscript", "onnx"])
        if case[1] in ("in_process", "exported") or OUTPUTS[case[0]].is_traceable
    ],
)
def test_output_types(tmp_path, name, form, seed):
    case = OUTPUTS[name]
    task = random.Random(seed).choice(case.tasks)
    network = Network(task, seed, case.format_output)
    if case.rejection:
        with pytest.raises(CheckpointError, match=case.rejection):
            run_gridarena(task, network, form, tmp_path / "agent")
    else:
        expected = run_reference_loop(task, partial(compute_true_action, network, finish=case.finish))
        assert_same_episodes(run_gridarena(task, network, form, tmp_path / "agent"), expected)


@pytest.mark.parametrize(
    ("body", "form", "kind", "seed"),
    [
        case
        for case in generate_cases(
            2, METHOD_BODIES, ["in_process", "exported", "torchscript"], ["discrete", "continuous", "minigrid"]
        )
        if (case[1] != "torchscript" or case[0] is generated.act_on_tensor)
        and (case[2] != "minigrid" or case[0] is not generated.act_through_a_list)
    ],
)
def test_action_methods(tmp_path, body, form, kind, seed):
    generator = random.Random(seed)
    tasks = {"discrete": TASKS[:2], "minigrid": TASKS[2:3], "continuous": generated.CONTINUOUS_TASKS}[kind]
    task, name = generator.choice(tasks), generator.choice(METHOD_NAMES[: -1 if form == "torchscript" else None])
    for network_seed in count(seed):
        network = add_methods(Network(task, network_seed), **{name: body})
        expected = run_reference_loop(task, partial(compute_true_action, network, normalises=True))
        is_forward_equivalent = run_reference_loop(task, partial(compute_true_action, network)) == expected
        if not is_forward_equivalent and (task.has_array_actions or len(set(b"".join(expected))) > 1):
            break
    if body is generated.act_through_a_list and form == "exported":
        with pytest.raises(CheckpointError, match=f"No file of data acts as the module's own {name}"):
            run_gridarena(task, network, form, tmp_path / "agent")
        assert not list(tmp_path.iterdir())
    else:
        assert_same_episodes(run_gridarena(task, network, form, tmp_path / "agent"), expected)


@pytest.mark.parametrize(
    ("member", "form", "seed"),
    [
        *generate_cases(3, ["buffer"], ["in_process", "exported", "torchscript"]),
        *generate_cases(4, ["array", "method"], ["in_process", "exported"]),
        *generate_cases(6, ["parameter"], ["in_process", "exported", "torchscript"]),
        *generate_cases(7, ["list", "dict", "object", "scalar"], ["in_process", "exported"]),
    ],
)
def test_members_that_forward_does_not_use(tmp_path, member, form, seed):
    generator = random.Random(seed)
    task, name = generator.choice(TASKS), generator.choice(STATISTICS_NAMES)
    network = Network(task, seed)
    if member == "buffer":
        network.register_buffer(name, torch.tensor(network.mean))
    elif member == "array":
        setattr(network, name, network.mean)
    elif member == "parameter":
        setattr(network, name, torch.nn.Parameter(torch.tensor(network.mean), requires_grad=False))
    elif member == "method":
        add_methods(network, **{name: generated.act_on_tensor})
    else:
        values = {"list": network.mean.tolist(), "dict": {"mean": network.mean}, "scalar": 0.5}
        setattr(network, name, values.get(member, argparse.Namespace(mean=network.mean, count=3)))
        member = "attribute"
    with pytest.raises(CheckpointError, match=f"the {member} {name}"):
        run_gridarena(task, network, form, tmp_path / "agent")


@pytest.mark.parametrize(
    ("task", "has_statistics", "seed"),
    generate_cases(5, TASKS, [False, True]),
    ids=lambda value: getattr(value, "env", None),
)
def test_checkpoint_entries(tmp_path, task, has_statistics, seed):
    generator, path = random.Random(seed), tmp_path / "agent"
    network, name = Network(task, seed), generator.choice(STATISTICS_NAMES)
    contents = {"model": network.actor.state_dict(), **dict(generator.sample(list(ALLOWED_ENTRIES.items()), 3))}
    if has_statistics:
        statistics = {name: generator.choice([np.array, torch.tensor, np.ndarray.tolist])(network.mean)}
        contents |= generator.choice([statistics, {"config": statistics}, {"extra": argparse.Namespace(**statistics)}])
    generator.choice([torch.save, lambda value, path: path.write_bytes(pickle.dumps(value))])(contents, path)
    options = {"activation": "tanh"} | ({"output": "raw"} if task.has_array_actions else {})
    if has_statistics:
        with pytest.raises(CheckpointError, match=f"would not be used.*{re.escape(name)}"):
            run_gridarena(task, None, "saved", path, **options)
    else:
        expected = run_reference_loop(task, partial(compute_true_action, network))
        assert_same_episodes(run_gridarena(task, None, "saved", path, **options), expected)


def test_activation_is_not_guessed_from_a_return(tmp_path):
    """This tanh network always pushes one way. With ReLU its weights would balance the pole for all 500 steps."""
    weights = {"0.weight": [[0.1, 0.5, 10, 2]], "0.bias": [50.0], "2.weight": [[0.0], [1.0]], "2.bias": [50.0, 0.0]}
    safetensors.torch.save_file(
        {key: torch.tensor(value) for key, value in weights.items()}, path := tmp_path / "agent"
    )
    with pytest.raises(OptionsNeeded, match=r"0: Linear\(4, 1\) -> <activation> -> 2: Linear\(1, 2\) -> argmax"):
        evaluate_entry(Entry({path.name: path}), load_suite(Task("CartPole-v1"), SEEDS), None)
