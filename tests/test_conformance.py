"""Every feature, for a winning and a failing agent, on every family of tasks, against a plain loop.

The cases are the product of `TASKS`, `AGENTS` and `FEATURES`. A new row or a new `@register_feature` adds its cases.
"""

import base64
import io
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from html import unescape
from pathlib import Path

import courier_plugin
import gymnasium
import minigrid  # noqa: F401
import numpy as np
import pytest
from browsers import serve_site
from installing import SitePackages
from PIL import Image
from reference_loop import (
    CONTROLLERS,
    compute_optimal_actions,
    control_lander,
    get_steps_and_returns,
    record_transitions,
)
from server_site import Site

import gridarena
from gridarena.client.submission import Submission
from gridarena.evaluator.envs.task import Task
from gridarena.evaluator.suites import FAMILIES, load_suite
from gridarena.plugins.registry import get_registry
from gridarena.server.settings import Settings

SEEDS = range(3)
AGENTS = ("winning", "failing")
MINIGRID_ACTIONS = ["left", "right", "forward", "pickup", "drop", "toggle", "done"]
PLUGIN_SPECS = {spec.id: spec for spec in courier_plugin.register_environments()}
TAXI_ACTIONS = compute_optimal_actions("Taxi-v4")


def follow_walls(observation):
    return 1 if observation["image"][3, 5, 0] == 2 else 2


def go_to_object(observation):
    """The agent is at (3, 6) of its view. Keys, balls and boxes are the types 5 to 7."""
    for x, y in np.argwhere(np.isin(observation["image"][..., 0], (5, 6, 7))):
        return 2 if y < 6 else int(x > 3)
    return 0


def deliver_parcel(observation):
    position, has_parcel = observation
    return -1 if has_parcel else int(position < 6)


@dataclass(frozen=True)
class TaskRow:
    env: str
    winning: Callable
    failing: Callable
    stage: str
    """With `ending`, the diagnosis of every episode of the failing agent."""
    ending: str
    format_action: Callable
    """Maps an action of the environment to its expected name."""
    kwargs: dict = field(default_factory=dict)
    threshold: float | None = None
    """The return that a success needs, if the return decides."""

    def make_env(self):
        if self.env in PLUGIN_SPECS:
            return PLUGIN_SPECS[self.env].make()
        return gymnasium.make(self.env, **{k: v for k, v in self.kwargs.items() if k != "success_threshold"})


TASKS = {
    "minigrid": TaskRow(
        *("MiniGrid-Empty-Random-6x6-v0", follow_walls, lambda _: 0),
        *("never reached the goal", "kept turning on the spot", MINIGRID_ACTIONS.__getitem__),
    ),
    "babyai": TaskRow(
        *("BabyAI-GoToObjS6-v1", go_to_object, lambda _: 4),
        *("never reached the mission's object", "kept choosing drop, to no effect", MINIGRID_ACTIONS.__getitem__),
    ),
    "classic-control": TaskRow(
        *("CartPole-v1", CONTROLLERS["CartPole-v1"], lambda _: 1),
        *("ended when the pole fell", "kept choosing push right", ["push left", "push right"].__getitem__),
        kwargs={"max_episode_steps": 20, "success_threshold": 20},
        threshold=20,
    ),
    "tabular": TaskRow(
        *("Taxi-v4", lambda state: TAXI_ACTIONS[state], lambda _: 5),
        *("never picked up the passenger", "kept attempting illegal drop-offs"),
        ["south", "north", "east", "west", "pick up", "drop off"].__getitem__,
        kwargs={"max_episode_steps": 30},
    ),
    "box2d": TaskRow(
        *("LunarLander-v3", control_lander, lambda _: 0, "crashed", "kept choosing idle"),
        ["idle", "left engine", "main engine", "right engine"].__getitem__,
        threshold=200,
    ),
    "plugin": TaskRow(
        *("Courier-v0", deliver_parcel, lambda _: 1, "never loaded the parcel", "kept walking into the wall"),
        {-1: "west", 0: "load", 1: "east"}.get,
    ),
    "plugin-multi-discrete": TaskRow(
        "MultiDiscreteCourier-v0",
        lambda observation: np.array([deliver_parcel(observation) + 1, 1]),
        lambda _: np.array([1, 0]),
        *("never loaded the parcel", "kept choosing direction 1, load 0"),
        lambda action: "direction {}, load {}".format(*action),
    ),
    "plugin-multi-binary": TaskRow(
        "MultiBinaryCourier-v0",
        lambda observation: np.array([observation[1], 1 - observation[1], 1], np.int8),
        lambda _: np.array([1, 0, 0], np.int8),
        *("never loaded the parcel", "left through the door"),
        lambda action: "west {}, east {}, load {}".format(*action),
    ),
}


class Case:
    """One agent on one task. What several features need is computed once."""

    def __init__(self, cases, slug, agent, url, user):
        self.slug, self.agent, self.url, self.user = slug, agent, url, user
        self.row, self.is_winning, self._cases = TASKS[slug], agent == "winning", cases
        self.act = getattr(self.row, agent)
        self.transitions = [record_transitions(self.row.make_env(), self.act, seed) for seed in SEEDS]
        self.episodes = [(len(steps), sum(step.reward for step in steps)) for steps in self.transitions]
        self.action_names = [self.row.format_action(step.action) for step in self.transitions[0]]

    @property
    def rival(self):
        return self._cases[self.slug, AGENTS[self.is_winning]]

    @cached_property
    def result(self):
        return gridarena.evaluate(self.act, self.row.env, SEEDS, env_kwargs=self.row.kwargs)

    @cached_property
    def submission(self):
        queued = gridarena.submit(self.act, self.slug, server=self.url, token=self.user.token, wait=False)
        self.user.site.run_worker(private=False)
        return Submission(self.user.get(f"/submissions/{queued.id}"))

    def get_page(self, suffix):
        response = self.user.browser.get(f"/submissions/{self.submission.id}{suffix}")
        assert response.status_code == 200, response.text
        return response.text

    def get_resource(self, name):
        return self.user.get(f"/submissions/{self.submission.id}/{name}")

    def assert_episodes(self, steps_and_returns):
        np.testing.assert_allclose(steps_and_returns, self.episodes, rtol=1e-9)


def make_challenge_toml(slug, row):
    keys = {"max_episode_steps": "kwargs.max_episode_steps"}
    arguments = "".join(f", {keys.get(name, name)} = {value}" for name, value in row.kwargs.items())
    return f"""
slug = "{slug}"
title = "{slug}"
visibility = "public"
baselines = false
allow_code = true
public_seeds = {len(SEEDS)}
private_seeds = 2
tasks = [{{ env = "{row.env}"{arguments} }}]
"""


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    """The plugin is registered in this process, and installed for the processes that render its replays."""
    directory = tmp_path_factory.mktemp("conformance")
    packages = SitePackages(directory)
    packages.add_plugin("courier_plugin", Path(courier_plugin.__file__).read_text())
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("PYTHONPATH", str(packages.packages))
        for env_id, spec in PLUGIN_SPECS.items():
            monkeypatch.setitem(get_registry().environments, env_id, spec)
        site = Site(Settings(data=directory / "data"))
        for slug, row in TASKS.items():
            site.save_challenge(make_challenge_toml(slug, row))
        users, cases = {agent: site.add_user(agent) for agent in AGENTS}, {}
        with serve_site(site) as url:
            cases |= {(slug, agent): Case(cases, slug, agent, url, users[agent]) for slug in TASKS for agent in AGENTS}
            yield cases
        site.app_context.close()


FEATURES = {}


def register_feature(check):
    FEATURES[check.__name__.removeprefix("check_")] = check
    return check


def open_image(url):
    return Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))


@register_feature
def check_evaluate(case, directory):
    case.assert_episodes(get_steps_and_returns(case.result))
    assert case.result.success_rate == case.is_winning


@register_feature
def check_export(case, directory):
    task = {"env": case.row.env, "env_kwargs": case.row.kwargs}
    path = gridarena.export(case.act, directory / "agent.bundle", **task)
    case.assert_episodes(get_steps_and_returns(gridarena.evaluate(path, seeds=SEEDS, **task)))


@register_feature
def check_submit(case, directory):
    episodes = case.get_resource("episodes")["episodes"]
    case.assert_episodes([(episode["steps"], episode["total_reward"]) for episode in episodes])
    assert [episode["outcome"] == "success" for episode in episodes] == [case.is_winning] * len(SEEDS)
    assert case.submission.mean_return == pytest.approx(np.mean([total for _, total in case.episodes]))
    assert "Diagnosis" in case.get_page("")


@register_feature
def check_replay(case, directory):
    local, transitions = case.result.replay(0), case.transitions[0]
    assert [local.format_action(step + 1) for step in range(len(local.actions))] == case.action_names

    case.user.request_api("GET", f"/submissions/{case.submission.id}/episodes/0?wait=0")
    case.user.site.run_jobs()
    served = case.get_resource("episodes/0")
    frames = served["pictures"] or served["frames"]
    assert [frame["action"] for frame in frames[1:]] == [np.asarray(step.action).tolist() for step in transitions]
    assert [frame["reward"] for frame in frames[1:]] == pytest.approx([step.reward for step in transitions])
    if served["pictures"]:
        assert [frame["action_name"] for frame in frames[1:]] == case.action_names
        assert all(np.ptp(open_image(frame["picture"])) > 100 for frame in (frames[0], frames[-1]))
    else:
        assert [frame["view"] for frame in frames[1:]] == [t.observation["image"].ravel().tolist() for t in transitions]
    assert "Replays of" in case.get_page("/replay?seed=0")


@register_feature
def check_explanation(case, directory):
    local, served = case.result.replay(0), case.get_resource("episodes/0/explanation")
    assert served["remarks"] == local.remarks
    if np.ndim(case.transitions[0][0].action):
        assert served["actions"] == served["action_names"] == []
    else:
        assert [served["action_names"][action] for action in served["actions"]] == case.action_names
    if local.solver_actions is not None:
        solver_actions = iter(local.solver_actions.tolist())
        solution = record_transitions(case.row.make_env(), lambda _: next(solver_actions), 0)
        assert solution[-1].reward > 0 and len(solution) <= case.episodes[0][0]
    elif not case.is_winning:
        assert served["remarks"][0] == f"It {case.row.stage}; it {case.row.ending}."
    if served["loop"]:
        assert not case.is_winning
        first, length = served["loop"]["first_step"], served["loop"]["length"]
        observations = [repr(step.observation) for step in case.transitions[0][first - 1 :]]
        assert observations[length:] == observations[:-length]


@register_feature
def check_gif(case, directory):
    replay = case.result.replay(0)
    replay.save_gif(directory / "replay.gif")
    step_count = replay.loop.last_step if replay.loop else case.episodes[0][0]
    solver_step_count = len(replay.solver_actions) if replay.first_wrong_step else 0
    with Image.open(directory / "replay.gif") as gif:
        assert gif.n_frames == max(step_count, solver_step_count) + 1


@register_feature
def check_diagnosis(case, directory):
    local, served, row = case.result.diagnosis, case.get_resource("diagnosis"), case.row
    assert served["text"] == str(local)
    expected = [] if case.is_winning else [(row.stage, {row.ending: len(SEEDS)})]
    assert [(group["stage"], dict(group["endings"])) for group in served["groups"]] == expected
    assert (served["failed"], served["success_threshold"]) == (len(SEEDS) * (not case.is_winning), row.threshold)
    assert (f"at least {row.threshold}." in served["text"]) == bool(row.threshold and not case.is_winning)
    returns = [total for _, total in case.episodes]
    assert returns[served["worst_seed"]] == min(returns)
    if served["best_return"] is not None:
        losses = served["lost_to_failures"] + served["lost_to_extra_steps"]
        assert np.mean(returns) + losses == pytest.approx(served["best_return"])


@register_feature
def check_compare(case, directory):
    page = case.get_page(f"/compare?with={case.rival.submission.id}")
    differences = [own - other for (_, own), (_, other) in zip(case.episodes, case.rival.episodes, strict=True)]
    assert all((difference > 0) == case.is_winning for difference in differences)
    assert f"Wins ({len(SEEDS) * case.is_winning})" in page
    expected = [f"{difference:+.4f}" for difference in sorted(differences, key=abs, reverse=True)]
    assert re.findall(r'<td class="number">([+-][\d.]+)</td>', page) == expected


@register_feature
def check_notebook_display(case, directory):
    html = unescape(case.result._repr_html_())
    assert f">{np.mean([total for _, total in case.episodes]):.4f}</b>" in html
    assert ("No episode failed" in html) == case.is_winning
    assert (case.row.stage in html and case.row.ending in html) != case.is_winning
    assert open_image(re.search('<img src="([^"]+)"', html)[1]).n_frames > 1
    assert f"{case.submission.score:.7f}" in case.submission._repr_html_()


@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize("agent", AGENTS)
@pytest.mark.parametrize("task", TASKS)
def test_a_feature_agrees_with_a_plain_loop(cases, task, agent, feature, tmp_path):
    FEATURES[feature](cases[task, agent], tmp_path)


def test_every_registered_family_has_a_row(cases):
    assert {load_suite(Task(row.env, row.kwargs), SEEDS).family.name for row in TASKS.values()} == set(FAMILIES)
