"""A seed gives the same episode in every release: the same initial state, random stream and actions.

stored/golden_episodes.json has the expected values. A change to one of them changes published scores.
"""

import hashlib
import json
from pathlib import Path

import pytest

import gridarena

EXPECTED = json.loads((Path(__file__).parent / "stored" / "golden_episodes.json").read_text())
SAMPLING_AGENT = """
import random

class Agent:
    def act(self, observation):
        return random.randrange(2)
"""


def summarise_episodes(case, directory):
    agent, env, actions = case.split()
    if agent == "agent.py":
        (agent := directory / agent).write_text(SAMPLING_AGENT)
    options = None if actions == "default" else {"actions": actions}
    episodes = gridarena.evaluate(agent, env, range(6), options=options, device="cpu").episodes
    digest = hashlib.sha256(b"".join(episodes.actions)).hexdigest()[:16]
    return {"steps": episodes.steps.tolist(), "action_digest": digest, "returns": episodes.returns.tolist()}


@pytest.mark.parametrize("case", EXPECTED)
def test_episodes_are_unchanged(case, tmp_path):
    expected = EXPECTED[case]
    assert summarise_episodes(case, tmp_path) == expected | {"returns": pytest.approx(expected["returns"], abs=1e-6)}
