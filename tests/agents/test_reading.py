"""How `lstm` reads a mission."""

import pytest
import torch

import gridarena
from gridarena.agents.lstm.network import GRID_NETWORKS, GridInputs
from gridarena.agents.lstm.trainer import RecurrentPpoLearner
from gridarena.agents.training.run import TrainingRun

BALL_TO_KEY, KEY_TO_BALL = "put the ball next to the key", "put the key next to the ball"


def compute_values(words, texts):
    """The network's value of one view under each of the missions."""
    torch.manual_seed(0)
    network, count = GRID_NETWORKS[words]("lstm", 16, 9, 7), len(texts)
    cells, direction = torch.randint(198, (1, 1, 9)).expand(1, count, 9), torch.zeros(1, count, dtype=torch.long)
    inputs = GridInputs(cells, direction, torch.arange(count)[None], torch.ones(1, count, dtype=torch.bool))
    missions = network.extend_missions(network.extend_missions(torch.empty(0), texts[:1]), texts)
    return network(inputs, missions, torch.zeros(count, network.core.state_size))[1][0]


@pytest.mark.parametrize(("words", "is_order_sensitive"), [("ordered", True), ("bag", False)])
def test_word_order_counts_unless_the_words_are_a_bag(words, is_order_sensitive):
    first, second = compute_values(words, [BALL_TO_KEY, KEY_TO_BALL]).tolist()
    assert (abs(first - second) > 1e-4) == is_order_sensitive


def test_a_missions_encoding_does_not_depend_on_its_batch():
    batched = compute_values("ordered", [BALL_TO_KEY, "", "go on " * 100])
    assert batched.isfinite().all()
    torch.testing.assert_close(batched[:1], compute_values("ordered", [BALL_TO_KEY]))


def test_the_reading_preset_trains_a_scorable_checkpoint(tmp_path):
    task, settings = "MiniGrid-GoToDoor-5x5-v0", {"preset": "reading", "steps": "512", "envs": "16", "validations": "1"}
    training = gridarena.Training(task, 0, tmp_path / "agent.safetensors", "cpu", settings=settings)
    learner = RecurrentPpoLearner(training)
    before = learner.network.embed_words.weight.clone()
    list(TrainingRun(training, learner).run_iterations())
    assert not torch.equal(before, learner.network.embed_words.weight)
    assert gridarena.evaluate(training.out, task, range(5)).agent == "lstm"
