"""Challenges whose arguments are legal but extreme, with a worker whose memory is capped."""

import re
import resource
from pathlib import Path

import pytest
from server_agents import make_spinning_agent
from server_site import make_challenge_toml
from sqlalchemy import select

from gridarena.server.competition.toml_edits import apply_toml_edits
from gridarena.server.errors import ApiError
from gridarena.server.storage.models import Score

pytestmark = pytest.mark.parametrize("database_url", [None])


@pytest.fixture(autouse=True)
def memory_cap():
    """A worker begins with under 1 GB, so 3 GB more is what a cap of 4 GB leaves it."""
    used_bytes = int(re.search(r"VmData:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10
    old_limits = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (used_bytes + (3 << 30), old_limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_DATA, old_limits)


def make_empty_room_toml(kwargs, extra=""):
    return make_challenge_toml(extra, env="MiniGrid-Empty-5x5-v0").replace(
        '-v0" }', f'-v0", kwargs = {{ {kwargs} }} }}'
    )


@pytest.mark.parametrize(
    ("kwargs", "steps", "seed_counts"),
    [
        # Every seed gives the same initial state, and Minigrid takes 0.1 s to generate it at this size.
        ("size = 253", 4 * 253**2, {"public_seeds": 4, "private_seeds": 4}),
        ("max_steps = 1000000000", 10**9, {}),
    ],
)
def test_the_largest_tasks_are_scored_on_both_suites(site, kwargs, steps, seed_counts):
    site.save_challenge(apply_toml_edits(make_empty_room_toml(kwargs), seed_counts))
    student = site.add_user("student-1")
    submission = student.score(make_spinning_agent())
    replay = student.get(f"/submissions/{submission['id']}/episodes/0")

    with site.app_context.open_session() as db:
        assert {(score.private, score.mean_return) for score in db.scalars(select(Score))} == {(False, 0), (True, 0)}
    assert replay["steps"] == steps
    assert 100 < len(replay["frames"]) <= 10_001


@pytest.mark.parametrize(
    ("kwargs", "extra", "cause"),
    [
        ("size = 10000", "", "needs over 2048 MB of memory"),
        ("max_steps = 10000000000", "", "max_steps can be at most 2,000,000,000"),
        ("", "limits = { memory_mb = 100000000000000 }", "limits.memory_mb can be at most 262,144"),
    ],
)
def test_a_task_past_a_limit_is_rejected_when_it_is_saved(site, kwargs, extra, cause):
    with pytest.raises(ApiError, match=cause):
        site.save_challenge(make_empty_room_toml(kwargs, extra))
    assert site.anonymous.get("/challenges/course")["tasks"][0]["env_kwargs"] == {}
