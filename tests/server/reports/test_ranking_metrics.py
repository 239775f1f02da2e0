"""Challenges on Gymnasium's tasks: negative returns, rank_by and normalised scores."""

import numpy as np
import pytest
from installing import ROOT
from server_site import format_time_in_hours, make_challenge_toml

import gridarena
from gridarena.plugins.registry import get_registry
from gridarena.server.errors import ApiError


def make_agent_source(expression):
    return f"class Agent:\n    def act(self, observation):\n        return {expression}\n".encode()


def make_tasks_toml(tasks, extra=""):
    return make_challenge_toml(extra, env="TASKS", public_seeds=12).replace('{ env = "TASKS" }', tasks)


def make_frozen_lake_toml(rank_by):
    """One slippery step. Aiming right earns 9 a third of the time. Aiming left earns nothing."""
    lake = 'desc = ["FFF", "FSG", "FFF"], reward_schedule = [9, -1, 0], max_episode_steps = 1'
    return make_tasks_toml(f'{{ env = "FrozenLake-v1", kwargs = {{ {lake} }} }}', f'rank_by = "{rank_by}"')


def test_rank_by_decides_the_order(site, monkeypatch):
    site.save_challenge(make_frozen_lake_toml("mean"))
    first, second = (site.add_user(name, team=name) for name in ("student-1", "student-2"))
    risky, _ = first.score(make_agent_source(2), name="agent.py"), second.score(make_agent_source(0), name="agent.py")
    returns = np.array(
        [episode["total_reward"] for episode in first.get(f"/submissions/{risky['id']}/episodes")["episodes"]]
    )
    assert [entry["team"] for entry in first.get_leaderboard()] == ["student-1", "student-2"]
    site.save_challenge(make_frozen_lake_toml("mean_minus_std"))
    site.run_worker()
    safe, entry = first.get_leaderboard()
    assert (safe["team"], entry["mean_return"], entry["gap"]) == ("student-2", risky["result"]["mean_return"], None)
    assert entry["score"] == pytest.approx(returns.mean() - returns.std())
    assert entry["score_ci95"][0] < entry["score"] < entry["score_ci95"][1]
    exported = site.add_user("admin-1", role="admin").browser.get("/admin/challenges/course/submissions.json").json
    assert [row["public_figure"] for row in exported if row["version"] == 3] == [entry["score"], safe["score"]]
    assert "less its standard deviation" in first.browser.get(f"/submissions/{risky['id']}").text

    calm = gridarena.MetricSpec(
        "calm", lambda episodes: -sum(episode.total_reward**2 for episode in episodes) / len(episodes)
    )
    monkeypatch.setitem(get_registry().metrics, calm.name, calm)
    site.save_challenge(make_frozen_lake_toml("calm"))
    site.run_worker()
    assert [entry["score"] for entry in first.get_leaderboard()] == pytest.approx([0, -np.mean(returns**2)])


def test_a_late_penalty_lowers_a_negative_normalised_score(site):
    short = "kwargs = { max_episode_steps = 20 }"
    tasks = f'{{ env = "MountainCar-v0", {short}, low = -10, high = 0 }}, {{ env = "CartPole-v1", low = 5, high = 55 }}'
    site.save_challenge(
        make_tasks_toml(tasks, f"deadline = {format_time_in_hours(-1)}\nlate_days = 2\nlate_penalty = 0.1")
    )
    student = site.add_user("student-1", team="team-1")
    result = student.score(make_agent_source(0), name="agent.py")["result"]
    metric = (-1 + (gridarena.evaluate(lambda _: 0, "CartPole-v1", range(12)).mean_return - 5) / 50) / 2
    assert (result["figure"], result["score"]) == pytest.approx((metric, 1.1 * metric))
    assert student.get_leaderboard()[0]["score"] == result["score"] < result["figure"] < 0


def test_the_example_course_is_accepted(site):
    for path in (ROOT / "examples" / "term").iterdir():
        site.save_challenge(path.read_text().replace("course =", 'baselines = false\nvisibility = "public"\ncourse ='))
    assert site.anonymous.get("/challenges/lander")["rank_by"] == "mean_minus_std"


def test_a_task_without_a_success_criterion_renders_its_results(site):
    site.save_challenge(make_tasks_toml('{ env = "Pendulum-v1", kwargs = { max_episode_steps = 5 } }'))
    student = site.add_user("student-1", team="team-1")
    submission_id = student.score(make_agent_source("[0.5]"), name="agent.py")["id"]
    for page in ("/challenges/course", f"/submissions/{submission_id}"):
        response = student.browser.get(page, follow_redirects=True)
        assert (response.status_code, "Success" in response.text, "team-1" in response.text) == (200, False, True)
    student.request_api("GET", f"/submissions/{submission_id}/episodes/3?wait=0")
    site.run_jobs()
    replay = student.get(f"/submissions/{submission_id}/episodes/3")
    assert [frame["action"] for frame in replay["pictures"]] == [None] + [[0.5]] * 5
    assert sum(frame["reward"] for frame in replay["pictures"]) == pytest.approx(replay["total_reward"])


@pytest.mark.parametrize(
    ("tasks", "extra", "message"),
    [
        ('{ env = "Taxi-v4" }, { env = "CartPole-v1" }', "", "different scales"),
        ('{ env = "Taxi-v4", low = 0, high = 8 }, { env = "CartPole-v1" }', "", "for every task or for none"),
        ('{ env = "Taxi-v4", low = 8, high = 0 }', "", "high above low"),
        ('{ env = "Taxi-v4", low = 8 }', "", "both low and high"),
        ('{ env = "Taxi-v4" }', 'rank_by = "IQM"', "Did you mean iqm"),
        ('{ env = "Taxi-v4" }', 'rank_by = "iqm"\nfinal = "exact"', "cannot go with rank_by"),
        ('{ env = "Taxi-v4" }', 'rank_by = "success_rate"\nthresholds = { pass = 80 }', "write 0.8"),
    ],
)
def test_an_invalid_ranking_is_rejected(site, tasks, extra, message):
    with pytest.raises(ApiError, match=message):
        site.save_challenge(make_tasks_toml(tasks, extra))
