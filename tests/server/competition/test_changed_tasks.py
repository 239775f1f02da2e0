"""Challenges on tasks whose arguments or rewards differ from the registered ones."""

import io
import json
from dataclasses import replace

import numpy as np
import pytest
from gymnasium.wrappers import TransformReward
from minigrid.envs import EmptyEnv
from server_site import make_challenge_toml
from sqlalchemy import select

import gridarena
from gridarena.evaluator.envs.task import Task
from gridarena.evaluator.suites import load_suite, unpack_suite
from gridarena.plugins.registry import get_registry
from gridarena.server.errors import ApiError
from gridarena.server.storage import suites
from gridarena.server.storage.models import Challenge, StoredSuite

BALANCER = b"""class Agent:
    def act(self, obs):
        return int(0.1 * obs[0] + 0.5 * obs[1] + 10 * obs[2] + 2 * obs[3] > 0)
"""
BY_SUCCESS = 'rank_by = "success_rate"'
SHORT = "kwargs = { max_episode_steps = 20 }"


def make_source(env, task_keys="", extra=""):
    return make_challenge_toml(extra, env=env).replace('" }]', f'", {task_keys} }}]' if task_keys else '" }]')


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (make_source("CartPole-v1", SHORT, BY_SUCCESS), "needs a definition of success.*Give the task a success_thr"),
        (make_source("Pendulum-v1", "", BY_SUCCESS), "Pendulum-v1 has none"),
        (make_source("CartPole-v1", f"{SHORT}, success_threshold = 195"), "no return of CartPole-v1 is above 20"),
        (make_source("CartPole-v1", "success_threshold = true"), "success_threshold"),
        (make_source("CartPole-v1", "kwargs = { success_threshold = 9 }"), "Move it out of kwargs"),
        (make_source("FrozenLake-v1", 'kwargs = { is_slippery = "false" }'), "is_slippery .* must be true or false"),
        (make_source("Pendulum-v1", 'kwargs = { g = "9,81" }'), "g of Pendulum-v1 must be a number"),
    ],
    ids=lambda value: value[-25:],
)
def test_a_challenge_with_undefined_scoring_is_rejected_when_it_is_saved(site, source, cause):
    with pytest.raises(ApiError, match=cause):
        site.save_challenge(source)


def test_a_success_threshold_ranks_a_changed_task(site):
    site.save_challenge(make_source("CartPole-v1", f"{SHORT}, success_threshold = 20", BY_SUCCESS))
    admin = site.add_user("admin", "admin")
    submission = site.add_user("student").score(BALANCER, name="agent.py")
    submission = admin.get(f"/submissions/{submission['id']}")
    assert submission["result"]["score"] == submission["private_result"]["score"] == 1


def test_changing_a_success_threshold_keeps_the_private_seeds(site):
    for threshold in (20, 19):
        site.save_challenge(make_source("CartPole-v1", f"{SHORT}, success_threshold = {threshold}", BY_SUCCESS))
    with site.app_context.open_session() as db:
        private = db.scalars(select(StoredSuite).filter_by(private=True).order_by(StoredSuite.version)).all()
        assert [(suite.version, suite.seed_version) for suite in private[-2:]] == [(2, 2), (3, 2)]


def test_full_marks_are_required_in_a_course_where_the_highest_return_is_unknown(site, monkeypatch):
    plugin = gridarena.EnvironmentSpec("Own-v0", lambda: TransformReward(EmptyEnv(5), lambda reward: 10 * reward))
    monkeypatch.setitem(get_registry().environments, plugin.id, plugin)
    with pytest.raises(ApiError, match="Give full_marks"):
        site.save_challenge(make_source(plugin.id, "", 'course = "term"'))
    site.save_challenge(make_source(plugin.id, "", "full_marks = 9.5"))


def convert_to_format_1(suite):
    """As 0.2.0 stored it, without a Minigrid task's bounds and threshold."""
    arrays = dict(np.load(io.BytesIO(suite.to_bytes())))
    metadata = json.loads(arrays["facts"].item()) | {"format": 1}
    if suite.family.name == "Minigrid":
        del metadata["bounds"], metadata["threshold"]
    np.savez(packed := io.BytesIO(), **arrays | {"facts": np.bytes_(json.dumps(metadata))})
    return packed.getvalue()


def test_a_stored_challenge_keeps_its_threshold_on_private_seeds_that_are_generated_later(site):
    """0.2.0 accepted a float for a flag, and kept the threshold of 475."""
    kwargs = {"max_episode_steps": 600, "sutton_barto_reward": 0.0}
    site.save_challenge(make_source("CartPole-v1"))
    public = replace(load_suite(Task("CartPole-v1", kwargs, is_stored=True), range(40)), reward_threshold=475.0)
    with site.app_context.open_session() as db, db.begin_write():
        challenge = db.scalars(select(Challenge)).one()
        task_keys = "kwargs = { max_episode_steps = 600, sutton_barto_reward = 0.0 }"
        challenge.source = make_source("CartPole-v1", task_keys, BY_SUCCESS)
        for stored in db.scalars(select(StoredSuite).filter_by(version=challenge.version)):
            stored.facts = stored.facts | {"env_kwargs": kwargs, "measure": {"rank_by": "success_rate"}}
            if not stored.private:
                stored.packed, stored.facts = convert_to_format_1(public), stored.facts | suites._get_metadata(public)
    submission = site.add_user("student").score(BALANCER, name="agent.py")
    submission = site.add_user("admin", "admin").get(f"/submissions/{submission['id']}")
    assert submission["result"]["score"] == submission["private_result"]["score"] == 1


def test_a_minigrid_suite_in_format_1_keeps_its_bounds(monkeypatch):
    plugin = gridarena.EnvironmentSpec("Own-v0", lambda: TransformReward(EmptyEnv(5), lambda reward: reward))
    monkeypatch.setitem(get_registry().environments, plugin.id, plugin)
    stored = unpack_suite(convert_to_format_1(load_suite(Task(plugin.id), [0])))
    assert stored.return_bounds == (0, 1)
    assert 0 < stored.reward_threshold < 1e-300
