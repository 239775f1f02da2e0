import numpy as np
import pytest
from checkpoints import DOORKEY
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import gridarena
from gridarena.plugins.registry import get_registry

AGENTS = ["dqn", "lstm", "tabular"]


def get_shipped_weights(agent):
    return get_registry().get_agent(agent).weights[DOORKEY]


def write_modified_weights(agent, path, metadata=None, tensors=None):
    with safe_open(get_shipped_weights(agent), "numpy") as file:
        save_file(load_file(get_shipped_weights(agent)) | (tensors or {}), path, file.metadata() | (metadata or {}))
    return path


@pytest.mark.parametrize("agent", AGENTS)
def test_a_file_is_recognised_by_its_content(agent, tmp_path):
    result = gridarena.evaluate(write_modified_weights(agent, tmp_path / "final.pt"), DOORKEY)
    assert (result.agent, result.neural, result.calibrated) == (agent, agent != "tabular", [])
    assert result.episodes == gridarena.evaluate(agent, DOORKEY).episodes


@pytest.mark.parametrize("agent", AGENTS)
def test_an_unusable_file_is_rejected(agent, tmp_path):
    path = tmp_path / "agent.safetensors"
    path.write_bytes(get_shipped_weights(agent).read_bytes()[:-100])
    with pytest.raises(gridarena.CheckpointError, match="truncated"):
        gridarena.evaluate(path, DOORKEY)
    with pytest.raises(gridarena.CheckpointError, match="Upgrade"):
        gridarena.evaluate(write_modified_weights(agent, path, {"agent_version": "2"}), DOORKEY)
    with pytest.raises(gridarena.CheckpointError, match=f"not written by gridarena train {agent}"):
        gridarena.evaluate(get_shipped_weights(AGENTS[AGENTS.index(agent) - 1]), DOORKEY, agent=agent)
    with pytest.raises(gridarena.CheckpointError, match="another task"):
        gridarena.evaluate(get_shipped_weights(agent), DOORKEY, range(3), env_kwargs={"agent_view_size": 5})


@pytest.mark.parametrize(
    ("metadata", "tensors"),
    [
        ({"core": "gru"}, None),
        ({"core": "transformer"}, None),
        ({"cells": "many"}, None),
        (None, {"actor.weight": np.zeros((7, 100_000), np.float32)}),
        (None, {"actor.weight": np.zeros(7, np.float32)}),
        (None, {"extra": np.zeros(1)}),
    ],
)
def test_an_inconsistent_lstm_file_is_rejected(metadata, tensors, tmp_path):
    with pytest.raises(gridarena.CheckpointError, match="extra" if "extra" in (tensors or ()) else "damaged"):
        gridarena.evaluate(write_modified_weights("lstm", tmp_path / "agent.safetensors", metadata, tensors), DOORKEY)


@pytest.mark.gpu
@pytest.mark.parametrize("agent", ["dqn", "lstm"])
def test_shipped_weights_give_the_same_episodes_on_a_gpu(agent):
    on_gpu = gridarena.evaluate(agent, DOORKEY, device="cuda")
    assert on_gpu.device == "cuda"
    assert on_gpu.episodes == gridarena.evaluate(agent, DOORKEY, device="cpu").episodes
