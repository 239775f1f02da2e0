"""Every entry of a checkpoint is used, is on the allow-list, or rejects the file by name."""

import argparse
import collections
import pickle
import re

import numpy as np
import pytest
import safetensors
import safetensors.numpy
import safetensors.torch
import torch
from checkpoints import DOORKEY
from networks import ActorCritic, randomize_weights
from reference_loop import get_steps_and_returns, run_gymnasium_loop
from torch import nn

import gridarena
from gridarena.evaluator.envs.task import Task
from gridarena.evaluator.evaluation import Entry, evaluate_entry
from gridarena.evaluator.rollout.calibration import Calibration
from gridarena.evaluator.suites import load_suite
from gridarena.plugins.errors import CheckpointError
from gridarena.plugins.options import Options
from gridarena.plugins.registry import get_registry

CARTPOLE, SEEDS, TANH = "CartPole-v1", range(4), Options(activation="tanh")
NETWORK = randomize_weights(nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 2)), seed=3)
WEIGHTS = NETWORK.state_dict()


def evaluate_file(path, env=CARTPOLE, options=TANH, settled=None):
    return evaluate_entry(Entry({path.name: path}, None, options, settled), load_suite(Task(env), SEEDS), None)


def run_reference_loop():
    return run_gymnasium_loop(CARTPOLE, lambda observation: NETWORK(torch.tensor(observation)).argmax().item(), SEEDS)


@pytest.mark.parametrize(
    ("contents", "name"),
    [
        ({"model": WEIGHTS, "obs_mean": torch.ones(4), "obs_std": torch.ones(4)}, "['obs_mean'], ['obs_std']"),
        ({"model": WEIGHTS, "mu": np.ones(4)}, "['mu']"),
        ({"model": WEIGHTS, "state_mean": [0.5] * 4}, "['state_mean']"),
        ({"model": WEIGHTS, "running_mean": np.ones(4)}, "['running_mean']"),
        ({"model": WEIGHTS, "max_value": 255}, "['max_value']"),
        ({"model": WEIGHTS, "frame_skip": 4}, "['frame_skip']"),
        ({"model": WEIGHTS, "random_projection": np.eye(4)}, "['random_projection']"),
        ({"model": WEIGHTS, "config": {"lr": 0.1, "clip_obs": 5.0}}, "['config']['clip_obs']"),
        ({"model": WEIGHTS, "args": argparse.Namespace(normalize=True)}, "['args'].normalize"),
        ({"model": WEIGHTS, "encoder": nn.LayerNorm(4).state_dict()}, "['encoder']['weight']"),
        ({"model": WEIGHTS, "preprocess": np.tanh}, "['preprocess']"),
        ({**WEIGHTS, "obs_mean": np.ones(4)}, "['obs_mean']"),
        ({**WEIGHTS, "obs_mean": torch.ones(4)}, "obs_mean [4]"),
        ({**WEIGHTS, "target_position": torch.ones(4)}, "target_position [4]"),
        ((WEIGHTS, np.ones(4)), "[1]"),
    ],
)
def test_unknown_entry_is_rejected_by_name(tmp_path, contents, name):
    torch.save(contents, path := tmp_path / "model.pt")
    with pytest.raises(CheckpointError, match=re.escape(name)):
        evaluate_file(path)


def test_training_state_is_allowed(tmp_path):
    optimizer = torch.optim.Adam(NETWORK.parameters())
    contents = {
        "target_net": WEIGHTS,
        "policy_net": WEIGHTS,
        "critic_state_dict": nn.Linear(4, 1).state_dict(),
        "actor_optimizer_state_dict": optimizer.state_dict(),
        "lr_scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 5).state_dict(),
        "episode_rewards": [1.0] * 500,
        "bestMeanReward": np.float32(3),
        "global_step": torch.tensor(7),
        "log_std": torch.zeros(2),
        "replay_buffer": collections.deque([np.ones(4)]),
        "torch_rng_state": torch.get_rng_state(),
        "obs_rms": None,
        "config": {"env": CARTPOLE, "hidden_sizes": (16,), "gamma": 0.99, "clip_range": 0.2, "normalize_obs": False},
    }
    torch.save(contents, path := tmp_path / "model.pt")
    assert get_steps_and_returns(evaluate_file(path)) == run_reference_loop()


def test_cleanrl_checkpoint_is_accounted_for(tmp_path):
    layers = nn.ModuleDict({"critic": nn.Linear(4, 1), "actor": NETWORK})
    arguments = {"exp_name": "ppo", "torch_deterministic": True, "env_id": CARTPOLE, "anneal_lr": True, "start_e": 1}
    arguments |= {"norm_adv": True, "clip_coef": 0.2, "clip_vloss": True, "max_grad_norm": 0.5, "hf_entity": ""}
    contents = {"model_weights": layers.state_dict(), "args": arguments}
    torch.save(contents, path := tmp_path / "ppo.cleanrl_model")
    assert get_steps_and_returns(evaluate_file(path)) == run_reference_loop()
    torch.save(contents | {"obs_rms": argparse.Namespace(mean=np.ones(4), var=np.ones(4))}, path)
    with pytest.raises(CheckpointError, match=r"\['obs_rms'\]\.mean, \['obs_rms'\]\.var"):
        evaluate_file(path)


def test_activation_entry_declares_the_option(tmp_path):
    torch.save({"model": WEIGHTS, "config": {"activation": "Tanh"}}, path := tmp_path / "model.pt")
    assert get_steps_and_returns(evaluate_file(path, options=Options())) == run_reference_loop()


def test_safetensors_metadata_is_accounted_for(tmp_path):
    safetensors.torch.save_file(WEIGHTS, path := tmp_path / "model.safetensors", {"format": "pt"})
    assert get_steps_and_returns(evaluate_file(path)) == run_reference_loop()
    safetensors.torch.save_file(WEIGHTS, path, {"format": "pt", "obs_mean": "[1, 2, 3, 4]"})
    with pytest.raises(CheckpointError, match=r"metadata\['obs_mean'\]"):
        evaluate_file(path)


def test_torch_ac_entries_are_accounted_for(tmp_path):
    status = {"model_state": ActorCritic(False, None).state_dict(), "num_frames": 9, "obs_scale": 10}
    torch.save(status, path := tmp_path / "status.pt")
    with pytest.raises(CheckpointError, match=r"actions: \['obs_scale'\]\."):
        evaluate_file(path, DOORKEY, Options())


def test_q_table_entries_are_accounted_for(tmp_path):
    contents = {"qtable": np.zeros((500, 6)), "gamma": 0.9, "state_index": np.arange(500)[::-1]}
    (path := tmp_path / "q.pkl").write_bytes(pickle.dumps(contents))
    with pytest.raises(CheckpointError, match=r"actions: \['state_index'\]\."):
        evaluate_file(path, "Taxi-v4", Options())


@pytest.mark.parametrize(
    ("dump", "contents", "env"),
    [
        (pickle.dump, WEIGHTS, CARTPOLE),
        (pickle.dump, np.zeros((500, 6)), "Taxi-v4"),
        (lambda array, file: np.save(file, array), np.zeros((500, 6)), "Taxi-v4"),
    ],
)
def test_second_object_in_one_file_is_rejected(tmp_path, dump, contents, env):
    with (path := tmp_path / "model").open("wb") as file:
        dump(contents, file)
        dump(np.ones(4), file)
    with pytest.raises(CheckpointError, match="data after the file's first object"):
        evaluate_file(path, env)


@pytest.mark.parametrize(
    ("agent", "env"), [("dqn", CARTPOLE), ("lstm", "Pendulum-v1"), ("tabular", "Taxi-v4"), ("tabular", DOORKEY)]
)
def test_reference_agent_with_an_added_tensor_is_rejected_by_name(tmp_path, agent, env):
    source = get_registry().get_agent(agent).weights[env]
    with safetensors.safe_open(source, "np") as file:
        tensors = safetensors.numpy.load_file(source) | {"obs_mean": np.ones(4, np.float32)}
        safetensors.numpy.save_file(tensors, path := tmp_path / "model.safetensors", file.metadata())
    with pytest.raises(CheckpointError, match="obs_mean"):
        evaluate_file(path, env, Options())


@pytest.fixture
def rescored_result(tmp_path):
    torch.save({"model": WEIGHTS, "obs_mean": torch.ones(4)}, path := tmp_path / "model.pt")
    return evaluate_file(path, options=Options(), settled=Calibration(TANH, guessed=["activation"]))


def test_stored_submission_keeps_its_score(rescored_result):
    assert get_steps_and_returns(rescored_result) == run_reference_loop()


def test_stored_submission_names_its_unused_entries(rescored_result):
    assert any("not used: ['obs_mean']" in note for note in rescored_result.notes)


def test_rejection_crosses_the_sandbox(tmp_path):
    torch.save({"model": WEIGHTS, "obs_mean": torch.ones(4)}, path := tmp_path / "model.pt")
    with pytest.raises(CheckpointError, match=r"\['obs_mean'\].*gridarena\.submit"):
        gridarena.evaluate(path, CARTPOLE, SEEDS)
