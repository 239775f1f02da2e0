import csv
import io
import re

import pytest
from server_agents import ROOM_ENV, make_left_wall_follower, make_slow_agent, make_spinning_agent, make_wall_follower
from server_site import format_time_in_hours, make_challenge_toml
from sqlalchemy import select

import gridarena
from gridarena.cli.remote_output import print_leaderboard, print_submission
from gridarena.evaluator.envs import suite as suite_module
from gridarena.evaluator.suites import load_suite
from gridarena.server.errors import ApiError
from gridarena.server.storage.models import StoredSuite
from gridarena.server.storage.suites import open_suite

EXACT, UNSEEN = 'final = "exact"', "unseen_layouts = true"


@pytest.fixture(autouse=True)
def small_stratified_suites(monkeypatch):
    """These agents are deterministic, so their estimates do not depend on the number of repeats."""
    monkeypatch.setattr(suite_module, "_STRATIFIED_EPISODES", 100)


def open_suites(site, version=2):
    """Return the public and the private suite."""
    with site.app_context.open_session() as db:
        stored = db.scalars(select(StoredSuite).filter_by(version=version).order_by(StoredSuite.private)).all()
        return [open_suite(db, suite) for suite in stored]


def test_equal_exact_scores_share_a_final_rank(site, tmp_path):
    site.save_challenge(make_challenge_toml(EXACT))
    organiser = site.add_user("organiser", "admin")
    first = site.add_user("first").score(make_wall_follower())
    site.add_user("second").score(make_wall_follower(salt="the same policy"))
    site.add_user("last").score(make_spinning_agent())
    (tmp_path / "model.onnx").write_bytes(make_wall_follower())
    exact = gridarena.evaluate(tmp_path / "model.onnx", ROOM_ENV, "all").mean_return

    final = organiser.get("/challenges/course/leaderboard?board=final")
    assert final["exact"] and final["best_possible"] > exact
    assert [
        (entry["rank"], entry["rank_range"], entry["score_ci95"], entry["exact"]) for entry in final["entries"]
    ] == [
        (1, [1, 1], [exact, exact], True),
        (1, [1, 1], [exact, exact], True),
        (3, [3, 3], [0, 0], True),
    ]
    assert [(entry["rank"], entry["exact"]) for entry in site.anonymous.get_leaderboard()] == [
        (1, False),
        (2, False),
        (3, False),
    ]
    assert first["result"]["mean_return"] != exact and first["private_result"] is None

    gradebook = csv.DictReader(io.StringIO(organiser.browser.get("/admin/challenges/course/gradebook.csv").text))
    assert {row["username"]: row["final_rank"] for row in gradebook} == {"first": "1", "second": "1", "last": "3"}
    assert organiser.browser.get("/challenges/course?board=final").text.count("<small>exact</small>") == 3
    assert "Over every start" in organiser.browser.get(f"/submissions/{first['id']}").text
    assert "exact return over every possible start" in organiser.browser.get("/challenges/course/rules").text


def test_code_gets_an_estimate_of_the_mean_over_several_tasks(site, tmp_path):
    rooms = [ROOM_ENV, "MiniGrid-Empty-Random-5x5-v0"]
    site.save_challenge(make_challenge_toml(EXACT).replace("}]", f'}}, {{ env = "{rooms[1]}" }}]'))
    site.add_user("network").score(make_left_wall_follower())
    site.add_user("code").score(make_slow_agent(0), name="agent.py")
    site.add_user("spinner").score(make_spinning_agent())
    entries = {entry["team"]: entry for entry in site.add_user("organiser", "admin").get_leaderboard("board=final")}
    for team, content in (("network", make_left_wall_follower()), ("code", make_wall_follower())):
        (tmp_path / "model.onnx").write_bytes(content)
        exact = gridarena.evaluate(tmp_path / "model.onnx", rooms, "all").mean_return
        assert entries[team]["score"] == pytest.approx(exact, abs=1e-11)
    low, high = entries["code"]["score_ci95"]
    assert entries["network"]["exact"] and not entries["code"]["exact"] and low < entries["code"]["score"] < high
    assert entries["spinner"]["rank_range"] == [3, 3]


def test_compare_judges_exact_scores_as_the_board_does(site):
    site.save_challenge(make_challenge_toml(EXACT))
    agents = {
        "a.onnx": make_wall_follower(),
        "same.onnx": make_wall_follower(salt="the same"),
        "b.onnx": make_spinning_agent(),
        "c.py": make_slow_agent(0),
    }
    submission_ids = [
        site.add_user(name.replace(".", "-")).score(content, name=name)["id"] for name, content in agents.items()
    ]
    organiser = site.add_user("organiser", "admin")

    def get_verdict(other):
        page = organiser.browser.get(f"/submissions/{submission_ids[0]}/compare?with={other}").text
        return re.search(r"The final score, over every start, (.*?)[.:]", page)[1]

    assert list(map(get_verdict, submission_ids[1:])) == [
        "cannot separate them",
        "separates them",
        "cannot separate them",
    ]


def test_a_participant_sees_an_exact_score_labelled_as_exact(site, capsys):
    site.save_challenge(make_challenge_toml(EXACT))
    student = site.add_user("student")
    submission_id = student.score(make_wall_follower())["id"]
    site.save_challenge(make_challenge_toml(f"{EXACT}\ndeadline = {format_time_in_hours(0)}"))
    page = student.browser.get("/challenges/course/team").text
    final = page[page.index("Final rank") : page.index("Public rank")]
    assert "<small>exact</small>" in final and "Paired" not in final
    print_submission(student.get(f"/submissions/{submission_id}"))
    assert re.search(r"Private +0\.\d{7}  \(exact\)", capsys.readouterr().out)
    print_leaderboard(student.get("/challenges/course/leaderboard"))
    board = capsys.readouterr().out
    assert re.search(r"0\.\d{6} +exact", board) and "paired" not in board


def test_the_ids_of_exact_episodes_are_secret(site):
    site.save_challenge(make_challenge_toml(EXACT))
    private = open_suites(site)[1]
    enumerated = load_suite(private.task, "all")
    assert private.digest == enumerated.digest and not set(private.episode_ids) & set(enumerated.episode_ids)


def test_changing_the_final_scores_every_submission_again(site):
    organiser = site.add_user("organiser", "admin")
    site.add_user("student").score(make_wall_follower())
    [sampled] = organiser.get_leaderboard("board=final")
    for extra, is_exact in ((EXACT, True), ("", False)):
        site.save_challenge(make_challenge_toml(extra))
        site.run_worker()
        [entry] = organiser.get_leaderboard("board=final")
        assert entry["exact"] == is_exact == (entry["score"] != sampled["score"])


def test_private_episodes_can_be_restricted_to_unseen_layouts(site):
    site.save_challenge(make_challenge_toml(public_seeds=20))
    public, private = open_suites(site)
    assert private.count_shared_states(public) > 0
    site.save_challenge(make_challenge_toml(UNSEEN, public_seeds=20))
    public, private = open_suites(site, version=3)
    assert private.count_shared_states(public) == 0 and len(private.seeds) == 60
    site.add_user("student").score(make_wall_follower())
    assert site.add_user("organiser", "admin").get_leaderboard("board=final")[0]["success_rate"] == 1


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (
            make_challenge_toml(EXACT, env="MiniGrid-FourRooms-v0"),
            "FourRooms-v0 cannot be scored exactly.*200,000 ways",
        ),
        (make_challenge_toml(UNSEEN, public_seeds=200), r"too few: \d% of other episodes"),
        (make_challenge_toml(UNSEEN, env="FrozenLake-v1"), "steps are random"),
        (make_challenge_toml(f"{EXACT}\n{UNSEEN}"), "cannot go with unseen_layouts"),
    ],
)
def test_saving_rejects_a_final_mode_that_the_task_does_not_support(site, source, cause):
    with pytest.raises(ApiError, match=cause):
        site.save_challenge(source)
    assert site.anonymous.get("/challenges/course")["version"] == 1
