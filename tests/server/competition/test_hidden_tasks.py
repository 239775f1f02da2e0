import io
import json
import pickle
from unittest import mock

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec
from gymnasium.envs.toy_text import FrozenLakeEnv
from server_agents import make_wall_follower
from server_organiser import apply_preview
from server_site import format_time_in_hours

from gridarena.cli.remote_output import print_overview, print_submission
from gridarena.evaluator.challenge import load_challenge
from gridarena.evaluator.evaluate import evaluate_object
from gridarena.plugins.options import Options
from gridarena.plugins.transforms.pipeline import AgentConfig
from gridarena.server.competition import toml_edits
from gridarena.server.errors import ApiError
from gridarena.server.jobs import hidden_tasks, leases
from gridarena.server.spec import parse_spec

OPEN = '{ env = "MiniGrid-Empty-5x5-v0" }'
HIDDEN = '{ env = "MiniGrid-Empty-6x6-v0", visibility = "hidden", label = "Larger" }'
FINAL = '{ env = "MiniGrid-Empty-8x8-v0", visibility = "final" }'
# The wall follower takes 5, 7 and 11 of at most 100, 144 and 256 steps.
OPEN_RETURN, HIDDEN_RETURN, FINAL_RETURN = (1 - 0.9 * share for share in (5 / 100, 7 / 144, 11 / 256))
FAILING_AGENT = """
class Agent:
    def reset(self):
        self.step_count = 0

    def act(self, observation):
        self.step_count += 1
        if self.step_count > {max_steps}:
            print("zqoutput")
            raise ValueError("zqerror")
        return 1 if observation["image"][3, 5, 0] == 2 else 2
"""


def make_source(extra="", tasks=(FINAL, HIDDEN, OPEN), hours=1):
    return f"""
slug = "course"
title = "Course"
visibility = "public"
baselines = false
public_seeds = 2
private_seeds = 3
deadline = {format_time_in_hours(hours)}
tasks = [{", ".join(tasks)}]
{extra}
"""


@pytest.fixture
def student(site):
    site.save_challenge(make_source())
    return site.add_user("student")


def test_a_hidden_task_counts_on_both_boards_and_a_final_one_at_the_close(site, student, admin_cli):
    site.save_challenge(make_source('course = "rl"'))
    admin_cli.enrol("username\nstudent\n", "--course rl")
    submission = student.score(make_wall_follower())
    result = submission["result"]
    assert result["score"] == pytest.approx((OPEN_RETURN + HIDDEN_RETURN) / 2)
    assert result["hidden_tasks"] == [{"label": "Larger", "score": pytest.approx(HIDDEN_RETURN)}]
    assert ([task["env"] for task in result["tasks"]], result["best_possible"]) == (["MiniGrid-Empty-5x5-v0"], None)
    assert submission["private_result"] is None
    assert student.get_leaderboard()[0]["score"] == result["score"]

    site.save_challenge(make_source('course = "rl"', hours=0))
    final_score = pytest.approx((OPEN_RETURN + HIDDEN_RETURN + FINAL_RETURN) / 3)
    private = student.get(f"/submissions/{submission['id']}")["private_result"]
    assert private["hidden_tasks"][1] == {"label": "Final task 1", "score": pytest.approx(FINAL_RETURN)}
    assert (private["score"], len(private["tasks"])) == (final_score, 1)
    assert (student.get_leaderboard()[0]["score"], student.get_leaderboard()[0]["gap"]) == (final_score, None)
    assert admin_cli.get_grades("final_score")["student"] == final_score


def test_exact_final_ranks_include_hidden_and_final_tasks(site, student):
    student.score(make_wall_follower())
    site.save_challenge(make_source('final = "exact"', hours=0))
    site.run_worker()
    [entry] = student.get_leaderboard()
    assert (entry["exact"], entry["score"]) == (True, pytest.approx((OPEN_RETURN + HIDDEN_RETURN + FINAL_RETURN) / 3))


def test_statistics_other_than_the_score_cover_the_open_tasks(site, student):
    tasks = (OPEN, HIDDEN.replace("{ env", "{ kwargs = { max_steps = 3 }, env"))
    site.save_challenge(make_source('rank_by = "success_rate"', tasks))
    student.score(make_wall_follower())
    [entry] = student.get_leaderboard()
    assert (entry["score"], entry["success_rate"], entry["mean_return"]) == (0.5, 1, pytest.approx(OPEN_RETURN))


def test_an_interval_does_not_depend_on_a_hidden_step_limit(site, student):
    intervals = []
    for step_limit in (137, 411):
        hidden = f'{{ env = "CartPole-v1", kwargs = {{ max_episode_steps = {step_limit} }}, visibility = "hidden" }}'
        site.save_challenge(make_source(tasks=('{ env = "CartPole-v1" }', hidden)))
        agent = b"class Agent:\n    def act(self, observation):\n        return 0\n"
        intervals.append(student.score(agent, name="agent.py")["result"]["score_ci95"])
    assert intervals[0] == intervals[1]


def test_episodes_are_for_organisers_until_published_and_closed_for_every_team(site, student):
    path, admin = f"/submissions/{student.score(make_wall_follower())['id']}", site.add_user("admin", "admin")

    def get_statuses(client):
        routes = ("episodes", "episodes/0", "episodes/0/explanation", "diagnosis")
        statuses = {client.request_api("GET", f"{path}/{route}?task=1").status_code for route in routes}
        return statuses | {client.browser.get(f"{path}/replay?task=1").status_code}

    def set_published(value):
        apply_preview(admin, admin.post_form("/admin/challenges/course/variants", publish=value))

    assert (get_statuses(student), get_statuses(site.anonymous), get_statuses(admin)) == ({404}, {404}, {200})
    assert "2 are equal" in student.browser.get(f"{path}/compare?with=1").text
    set_published("true")
    assert get_statuses(student) == {404}
    site.save_challenge(make_source("publish_variants = true", hours=0))
    assert get_statuses(student) == {200}
    assert student.get("/challenges/course")["hidden_tasks"][1]["definition"]["env"] == "MiniGrid-Empty-8x8-v0"
    site.extend_deadline("student", format_time_in_hours(1))
    assert get_statuses(site.anonymous) == {404}
    site.extend_deadline("student", "")
    assert get_statuses(site.anonymous) == {200}
    set_published("false")
    assert get_statuses(student) == {404}


def test_rules_and_replays_describe_published_variants(site, student):
    submission_id, restriction = student.score(make_wall_follower())["id"], "its score and nothing else"
    assert restriction in student.browser.get("/challenges/course/rules").text
    site.save_challenge(make_source("publish_variants = true", hours=0))
    assert restriction not in student.browser.get("/challenges/course/rules").text
    assert "<span>Larger</span>" in student.browser.get(f"/submissions/{submission_id}/replay?task=1").text


def test_a_failure_on_a_hidden_task_gives_only_its_label_and_costs_a_scored_submission(site, student):
    site.save_challenge(make_source("quota = { total = 2 }"))
    failed = student.score(FAILING_AGENT.format(max_steps=5).encode(), name="agent.py")
    assert failed["error"].startswith("The agent failed on Larger.")
    assert "zq" not in json.dumps(failed) + student.browser.get(f"/submissions/{failed['id']}").text
    assert student.get("/challenges/course")["you"]["quota_left"]["total"] == 1
    organiser_view = site.add_user("admin", "admin").get(f"/submissions/{failed['id']}")
    assert "zqerror" in organiser_view["error"]
    assert "zqoutput" in organiser_view["output"]

    failed = student.score(FAILING_AGENT.format(max_steps=0).encode(), name="agent.py")
    assert "zqerror" in failed["error"]
    assert student.get("/challenges/course")["you"]["quota_left"]["total"] == 1


def test_a_failure_on_a_final_task_gives_only_its_label_after_the_close(site, student):
    submission = student.score(FAILING_AGENT.format(max_steps=7).encode(), name="agent.py")
    assert (submission["status"], submission["private_error"]) == ("scored", None)
    site.save_challenge(make_source(hours=0))
    views = [student.get(f"/submissions/{submission['id']}"), student.get("/challenges/course/standing")]
    assert all("failed on Final task 1" in json.dumps(view) and "zq" not in json.dumps(view) for view in views)
    assert "The final rank comes from" not in student.browser.get("/challenges/course/team").text


def test_the_command_line_prints_the_final_score_or_the_private_error(site, student, capsys):
    failing_student = site.add_user("other")
    scored_id = student.score(make_wall_follower())["id"]
    failed_id = failing_student.score(FAILING_AGENT.format(max_steps=7).encode(), name="agent.py")["id"]
    site.save_challenge(make_source(hours=0))
    print_submission(student.get(f"/submissions/{scored_id}"))
    assert f"Final score   {(OPEN_RETURN + HIDDEN_RETURN + FINAL_RETURN) / 3:.7f}" in capsys.readouterr().out
    print_submission(failing_student.get(f"/submissions/{failed_id}"))
    assert "private run failed: The agent failed on Final task 1" in capsys.readouterr().out
    print_overview(failing_student.get("/challenges/course"), failing_student.get("/challenges/course/standing"), [])
    output = capsys.readouterr().out
    assert "No final rank" in output and "counts for the final rank" not in output


def test_a_hidden_run_shows_no_progress_and_cannot_be_cancelled(site, student):
    submission_id = student.upload(make_wall_follower()).json["id"]
    with site.app_context.open_session() as db:
        leases.complete_run(db, leases.Lease.from_run(site.claim_run(db)), {"neural": False}, b"", "")
        hidden_run = site.claim_run(db)
        with db.begin_write():
            hidden_run.episodes_done = 1
    assert student.get(f"/submissions/{submission_id}")["progress"] == {"done": 2, "total": 2}
    assert student.request_api("POST", f"/submissions/{submission_id}/cancel").status_code == 409


def test_changing_a_visibility_rescores_and_changing_a_label_does_not(site, student, admin_cli):
    submission_id = student.score(make_wall_follower())["id"]
    site.save_challenge(make_source().replace("Larger", "Other"))
    assert student.get(f"/submissions/{submission_id}")["result"]["hidden_tasks"][0]["label"] == "Other"
    for visibility, score in (("final", OPEN_RETURN), ("open", (OPEN_RETURN + HIDDEN_RETURN) / 2)):
        name = admin_cli.write_file("edit.toml", make_source().replace('"hidden"', f'"{visibility}"'))
        output = admin_cli.run(f"save-challenge {name} --yes").output
        assert ("becomes open" in output) == (visibility == "open")
        site.run_worker()
        assert student.get_leaderboard()[0]["score"] == pytest.approx(score)


def test_a_copy_of_the_course_is_not_published(site, student, admin_cli):
    site.save_challenge(make_source('course = "old"\npublish_variants = true', hours=0))
    assert student.get("/challenges/course")["hidden_tasks"][0]["definition"]
    admin_cli.run("copy-course old new --shift-days 0")
    assert [task["definition"] for task in student.get("/challenges/new-course")["hidden_tasks"]] == [None, None]


def test_local_evaluation_runs_the_open_tasks_and_says_so(student):
    [suite], rules = load_challenge(student.get("/challenges/course"))
    notes = evaluate_object(lambda observation: 0, AgentConfig(Options()), suite, rules, "cpu").notes
    assert [note.rpartition(": ")[2] for note in notes if "open tasks only" in note] == ["Larger.", "Final task 1."]


def test_a_table_that_names_its_training_task_is_scored_on_a_variant(site, student):
    variant = '{ env = "FrozenLake-v1", kwargs = { is_slippery = false }, visibility = "hidden" }'
    site.save_challenge(make_source(tasks=('{ env = "FrozenLake-v1" }', variant)))
    table = np.eye(4, dtype=np.float32)[[1, 0, 0, 0, 1, 0, 0, 0, 2, 1, 0, 0, 0, 2, 2, 0]]
    content = pickle.dumps({"env_id": "FrozenLake-v1", "slippery": True, "qtable": table})
    result = student.score(content, name="table.pkl")["result"]
    assert result["hidden_tasks"][0]["score"] == 1


def test_a_stable_baselines3_model_is_scored_on_a_variant(site, student):
    from stable_baselines3 import PPO

    tasks = ('{ env = "Pendulum-v1" }', '{ env = "Pendulum-v1", kwargs = { g = 3.0 }, visibility = "hidden" }')
    site.save_challenge(make_source(tasks=tasks))
    model = PPO("MlpPolicy", "Pendulum-v1", n_steps=8, batch_size=8, n_epochs=1, seed=0, device="cpu").learn(8)
    model.save(content := io.BytesIO())
    env, total_reward = gymnasium.make("Pendulum-v1", g=3.0), 0
    for seed in range(2):
        observation, _ = env.reset(seed=seed)
        for _ in range(200):
            observation, reward, *_ = env.step(model.predict(observation, deterministic=True)[0])
            total_reward += reward
    result = student.score(content.getvalue(), name="model.zip")["result"]
    assert result["hidden_tasks"][0]["score"] == pytest.approx(total_reward / 2, rel=1e-3)


@pytest.mark.parametrize(
    ("tasks", "message"), [((HIDDEN, FINAL), "at least one task"), ((OPEN, HIDDEN, HIDDEN), "label 'Larger'")]
)
def test_invalid_tasks_are_rejected(tasks, message):
    with pytest.raises(ApiError, match=message):
        parse_spec(make_source(tasks=tasks))


class ReadableLake(FrozenLakeEnv):
    pass


def test_a_hidden_task_whose_source_is_readable_is_rejected(site, monkeypatch):
    monkeypatch.setitem(gymnasium.registry, "Readable-v0", EnvSpec("Readable-v0", ReadableLake, max_episode_steps=5))
    tasks = ['{ env = "FrozenLake-v1" }', '{ env = "Readable-v0", visibility = "hidden" }']
    with pytest.raises(ApiError, match="could read the source of Readable-v0"):
        site.save_challenge(
            make_source('rank_by = "success_rate"', tasks).replace('" }]', '", success_threshold = 1 }]')
        )


def test_a_plugin_is_not_importable_while_any_challenge_hides_one_of_its_tasks(site, student):
    registry = mock.Mock(private_packages={"course"}, find_environment_package=lambda env_id: "course")
    other_spec = parse_spec(make_source(tasks=[OPEN]))
    for extra, expected_count in (("", 0), ("publish_variants = true", 1)):
        site.save_challenge(make_source(extra, hours=0))
        with site.app_context.open_session() as db, mock.patch.object(hidden_tasks, "get_registry", lambda: registry):
            assert len(hidden_tasks.list_importable_tasks(db, other_spec)) == expected_count


def test_open_tasks_keep_the_scoring_rules_of_earlier_releases():
    source = make_source(tasks=[OPEN])
    labelled = toml_edits.apply_toml_edits(source, {"tasks": [{"env": "MiniGrid-Empty-5x5-v0", "label": "Room"}]})
    rules = parse_spec(labelled).get_scoring_rules()
    assert "visibilities" not in rules
    assert rules["tasks"] == [{"env": "MiniGrid-Empty-5x5-v0", "kwargs": {}}]
