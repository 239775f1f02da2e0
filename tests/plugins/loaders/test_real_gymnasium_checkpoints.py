"""Every file that gymnasium/expected.json lists gives its returns, on this machine and over HTTP."""

import io
import json
import os
from pathlib import Path

import numpy as np
import pytest
from server_site import Site, make_challenge_toml

import gridarena
from gridarena.evaluator.results.statistics import compute_mean
from gridarena.plugins.checkpoint import find_checkpoint_files
from gridarena.server.settings import Settings

_LIST = Path(os.environ.get("GRIDARENA_TEST_CHECKPOINTS", ""), "gymnasium", "expected.json")
EXPECTED = json.loads(_LIST.read_text()) if _LIST.is_file() else {}


SERVER_SEED_COUNT = 5


@pytest.fixture(scope="module", params=EXPECTED)
def evaluated(request):
    entry, path = EXPECTED[request.param], _LIST.parent / request.param
    arguments = {name: entry.get(name, {}) for name in ("env_kwargs", "options")}
    return entry, path, gridarena.evaluate(path, entry["env"], range(len(entry["returns"])), **arguments)


def test_a_file_gives_its_expected_returns(evaluated):
    entry, path, result = evaluated
    expected = np.array(entry["returns"])
    print(path.name, result.mean_return, entry["mean_return"], np.abs(result.episodes.returns - expected).max())
    assert result.sandboxed
    if entry.get("chaotic"):
        # Rounding changes each episode, so only the means can agree.
        assert result.ci95[0] < entry["mean_return"] < result.ci95[1]
    else:
        assert result.episodes.steps.tolist() == entry["steps"]
        # The expected returns come from float32, one row at a time, which rounds continuous actions differently.
        assert result.episodes.returns == pytest.approx(expected, rel=5e-4, abs=1e-5)


def test_a_server_gives_the_same_returns(evaluated, tmp_path):
    entry, path, result = evaluated
    kwargs, options = entry.get("env_kwargs", {}), entry.get("options", {})
    site = Site(Settings(data=tmp_path))
    arguments = ", ".join(f"{key} = {json.dumps(value)}" for key, value in kwargs.items())
    site.save_challenge(
        make_challenge_toml(env=entry["env"], public_seeds=SERVER_SEED_COUNT).replace(
            '" }]', f'", kwargs = {{ {arguments} }} }}]'
        )
    )
    student = site.add_user("student-1", team="team-1")
    files = [(io.BytesIO(file.read_bytes()), file.name) for file in find_checkpoint_files(path).values()]
    fields = {"checkpoint": files, "options": json.dumps(options)}
    number = student.request_api("POST", "/challenges/course/submissions", data=fields).json["id"]
    site.run_worker(private=False)
    expected = compute_mean(result.episodes.returns[:SERVER_SEED_COUNT])
    assert student.get(f"/submissions/{number}")["result"]["mean_return"] == expected
