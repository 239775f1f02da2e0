import pytest
import torch
from networks import ActorCritic, evaluate_actions, randomize_weights, run_reference_episodes

from gridarena import CheckpointError

GO_TO_DOOR = "MiniGrid-GoToDoor-5x5-v0"
WORDS = ["go", "to", "the", "door", "red", "green", "blue", "purple", "yellow", "grey"]
VOCABULARY = {word: token for token, word in enumerate(WORDS, 1)}


@pytest.mark.parametrize("has_memory", [False, True])
@pytest.mark.parametrize("vocabulary", [None, VOCABULARY], ids=["no text", "text"])
def test_status_file_acts_as_its_network(tmp_path, has_memory, vocabulary):
    model = randomize_weights(ActorCritic(has_memory, vocabulary))
    torch.save({"num_frames": 9, "model_state": model.state_dict(), "vocab": VOCABULARY}, path := tmp_path / "status")
    assert evaluate_actions(path, GO_TO_DOOR, actions="greedy") == run_reference_episodes(
        model.select_action, env_id=GO_TO_DOOR
    )
    assert evaluate_actions(path, GO_TO_DOOR) == evaluate_actions(path, GO_TO_DOOR, actions="sample")


def test_text_without_its_vocabulary_is_rejected(tmp_path):
    torch.save(ActorCritic(False, VOCABULARY).state_dict(), path := tmp_path / "model.pt")
    with pytest.raises(CheckpointError, match="has no vocab"):
        evaluate_actions(path)
