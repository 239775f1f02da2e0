import csv
import io

import pytest
from server_agents import ROOM_ENV, make_left_wall_follower, make_spinning_agent, make_wall_follower
from server_organiser import apply_preview, get_team_id
from server_site import format_time_in_hours, make_challenge_toml


def get_team_names(entries):
    return [entry["team"] for entry in entries]


def read_gradebook(admin):
    text = admin.browser.get("/admin/challenges/course/gradebook.csv").text
    return {row["username"]: row for row in csv.DictReader(io.StringIO(text))}


def test_each_team_has_one_entry_with_ties_ordered_by_arrival(site):
    first, second, last = (site.add_user(name) for name in ("zed", "abe", "last"))
    first.score(make_spinning_agent())
    early = first.upload(make_wall_follower()).json["id"]
    second.score(make_wall_follower())
    first.score(make_wall_follower(salt="later"))
    last.score(make_spinning_agent())
    board = site.anonymous.get_leaderboard()
    assert [(entry["rank"], entry["team"], entry["group"], entry["tied"]) for entry in board] == [
        (1, "zed", 1, True),
        (2, "abe", 1, True),
        (3, "last", 2, False),
    ]
    assert board[0]["submission"] == early
    assert [
        entry for offset in range(3) for entry in site.anonymous.get_leaderboard(f"offset={offset}&limit=1")
    ] == board


def test_unequal_scores_that_the_seeds_cannot_separate_are_marked(site):
    right, left = (
        site.add_user("right").score(make_wall_follower()),
        site.add_user("left").score(make_left_wall_follower()),
    )
    assert right["result"]["mean_return"] != left["result"]["mean_return"]
    assert [entry["tied"] for entry in site.anonymous.get_leaderboard()] == [True, True]
    page = site.anonymous.browser.get(f"/submissions/{right['id']}/compare?with={left['id']}").text
    assert "cannot separate them" in page
    assert "/replay?" in page


def test_baselines_are_unranked_entries_with_a_gap(site):
    site.save_challenge(make_challenge_toml(baselines=True))
    site.add_user("student-1").score(make_spinning_agent())
    board = site.anonymous.get("/challenges/course/leaderboard")
    baseline = next(entry for entry in board["entries"] if entry["team"] == "random")
    assert (baseline["rank"], baseline["baseline"], board["entries"][-1]["rank"]) == (None, True, 1)
    assert 0 < baseline["mean_return"] < board["best_possible"] < 1
    assert baseline["gap"] == pytest.approx(board["best_possible"] - baseline["mean_return"])


def test_several_tasks_rank_by_the_mean_of_their_means(site):
    site.save_challenge(make_challenge_toml().replace("tasks = [", 'tasks = [{ env = "MiniGrid-DoorKey-5x5-v0" }, '))
    student = site.add_user("student-1")
    result = student.score(make_wall_follower())["result"]
    assert [task["env"] for task in result["tasks"]] == ["MiniGrid-DoorKey-5x5-v0", ROOM_ENV]
    assert result["mean_return"] == pytest.approx(sum(task["mean_return"] for task in result["tasks"]) / 2)
    assert result["ci95"][0] < result["mean_return"] < result["ci95"][1]
    assert student.browser.get("/submissions/1").text.count("Watch replays") == 2


def test_final_ranks_use_the_chosen_submission_on_private_seeds(site):
    site.save_challenge(
        make_challenge_toml(f"deadline = {format_time_in_hours(1)}\nthresholds = {{ pass = 0.5, perfect = 1 }}")
    )
    selector, other, admin = site.add_user("selector"), site.add_user("other"), site.add_user("admin", "admin")
    site.add_user("absent", team="absent")
    best, worse = selector.score(make_wall_follower()), selector.score(make_spinning_agent())
    other.score(make_wall_follower())
    assert selector.request_api("POST", f"/submissions/{worse['id']}/choose").json["chosen"]
    assert other.request_api("POST", f"/submissions/{best['id']}/choose").status_code == 403
    assert get_team_names(other.get_leaderboard()) == ["selector", "other"]

    site.save_challenge(
        make_challenge_toml(f"deadline = {format_time_in_hours(0)}\nthresholds = {{ pass = 0.5, perfect = 1 }}")
    )
    final = other.get_leaderboard()
    assert get_team_names(final) == ["other", "selector"]
    assert final[0]["mean_return"] != best["result"]["mean_return"]
    assert selector.request_api("POST", f"/submissions/{best['id']}/choose").status_code == 403
    grades = {name: (row["final_rank"], row["grade"], row["note"]) for name, row in read_gradebook(admin).items()}
    assert grades == {"other": ("1", "pass", ""), "selector": ("2", "", ""), "absent": ("", "", "No scored submission")}


def test_arrival_decides_lateness_not_scoring(site):
    student = site.add_user("student-1")
    student.upload(make_wall_follower())
    site.save_challenge(make_challenge_toml(f"deadline = {format_time_in_hours(0)}"))
    assert "closed on" in student.upload(make_spinning_agent()).json["error"]
    site.run_worker()
    assert [entry["late_penalty"] for entry in student.get_leaderboard()] == [0]


def test_an_extension_reduces_the_daily_late_penalty(site):
    site.save_challenge(
        make_challenge_toml(f"deadline = {format_time_in_hours(-30)}\nlate_days = 2\nlate_penalty = 0.1")
    )
    student, admin = site.add_user("student-1", team="pair"), site.add_user("admin", "admin")
    site.add_user("student-2", team="pair")
    student.score(make_wall_follower())
    (entry,) = student.get_leaderboard()
    assert entry["score"] == pytest.approx(0.8 * entry["mean_return"])
    assert entry["score_ci95"] == pytest.approx([0.8 * end for end in entry["ci95"]])
    graded = read_gradebook(admin)["student-1"]
    assert float(graded["ci95_low"]) < float(graded["final_score"]) < float(graded["ci95_high"]) <= 0.8
    for name, hours, penalty in (("pair", -1, 0.1), ("student-2", 1, 0)):
        site.extend_deadline(name, format_time_in_hours(hours))
        assert student.get_leaderboard()[0]["late_penalty"] == penalty


def test_a_late_score_that_meets_a_threshold_exactly_earns_it(site):
    assert 0.955 - 0.1 * 0.955 < 0.8595
    rules = (
        f"deadline = {format_time_in_hours(-1)}\nlate_days = 1\nlate_penalty = 0.1\nthresholds = {{ pass = 0.8595 }}"
    )
    site.save_challenge(make_challenge_toml(rules, env="MiniGrid-Empty-5x5-v0"))
    assert site.add_user("student-1").score(make_wall_follower())["result"]["score"] == 0.8595
    assert read_gradebook(site.add_user("admin", "admin"))["student-1"]["grade"] == "pass"


def test_an_extension_keeps_the_challenge_open_for_one_team(site):
    site.save_challenge(make_challenge_toml(f"deadline = {format_time_in_hours(-1)}\nteam_size = 2"))
    extended, rival = site.add_user("student-1", team="a"), site.add_user("rival", team="b")
    site.extend_deadline("a", format_time_in_hours(1))
    assert (extended.upload(make_wall_follower()).status_code, rival.upload(make_wall_follower()).status_code) == (
        201,
        403,
    )
    assert rival.request_api("GET", "/challenges/course/leaderboard?board=final").status_code == 403


def test_uploads_are_rejected_before_the_opening(site):
    site.save_challenge(make_challenge_toml(f"opens = {format_time_in_hours(1)}"))
    assert "opens on" in site.add_user("student-1").upload(make_wall_follower()).json["error"]


def test_a_frozen_board_hides_later_submissions_from_rivals(site):
    student, rival, admin = site.add_user("student-1"), site.add_user("rival"), site.add_user("admin", "admin")
    student.score(make_spinning_agent())
    site.save_challenge(
        make_challenge_toml(f"freeze = {format_time_in_hours(0)}\ndeadline = {format_time_in_hours(1)}")
    )
    later = student.score(make_wall_follower())
    assert [client.get_leaderboard()[0]["score"] for client in (rival, admin)] == [0, later["result"]["score"]]
    assert rival.request_api("GET", f"/submissions/{later['id']}").status_code == 404
    score_text = f"{later['result']['score']:.4f}"
    assert [score_text in client.browser.get("/challenges/course/history").text for client in (rival, student)] == [
        False,
        True,
    ]
    assert (
        score_text
        not in rival.browser.get("/").text + rival.request_api("GET", "/challenges/course/leaderboard.csv").text
    )


def test_moderation_with_a_reason_is_reversible(site):
    student, admin = site.add_user("student-1"), site.add_user("admin", "admin")
    best, worse = student.score(make_wall_follower()), student.score(make_spinning_agent())
    assert "reason must have" in admin.post_form(f"/submissions/{best['id']}/hide", reason=" ").text
    admin.post_form(f"/submissions/{best['id']}/hide", reason="Copied")
    assert student.get_leaderboard()[0]["submission"] == worse["id"]
    assert student.get(f"/submissions/{best['id']}")["hidden"] == "Copied"
    disqualification = f"/admin/challenges/course/teams/{get_team_id(site, 'student-1')}/disqualification"
    assert "reason must have" in admin.post_form(disqualification, reason=" ").text
    apply_preview(admin, admin.post_form(disqualification, reason="Copied twice"))
    assert student.get_leaderboard() == admin.get_leaderboard("board=final") == []
    assert "disqualified: Copied twice" in student.upload(make_left_wall_follower()).json["error"]
    assert "Disqualified student-1: Copied twice" in admin.browser.get("/admin/log").text
    apply_preview(admin, admin.post_form(disqualification))
    admin.post_form(f"/submissions/{best['id']}/hide")
    assert student.get_leaderboard()[0]["submission"] == best["id"]


def test_organisers_see_similarity_warnings(site):
    admin = site.add_user("admin", "admin")
    site.add_user("student-1").score(make_wall_follower())
    site.add_user("student-2").score(make_spinning_agent())
    assert "The same file" not in admin.browser.get("/admin/challenges/course").text
    site.add_user("rival").score(make_wall_follower())
    page = admin.browser.get("/admin/challenges/course").text
    flagged = page.partition("Possible copies")[2].partition("</section>")[0]
    assert "The same file" in flagged
    assert [name in flagged for name in ("student-1", "rival", "student-2")] == [True, True, False]
    assert "of the 60 private episodes" in page


def test_a_scoring_change_creates_a_version_that_keeps_old_results(site):
    site.save_challenge(make_challenge_toml("quota = { total = 5 }"))
    student, admin = site.add_user("student-1"), site.add_user("admin", "admin")
    before = student.score(make_wall_follower())
    assert before["version"] == 1
    site.save_challenge(make_challenge_toml("quota = { total = 5 }", public_seeds=30))
    assert student.get("/challenges/course")["rescoring"] == {"done": 0, "total": 1}
    assert "0 of 1 are done" in student.browser.get("/challenges/course").text
    assert student.get_leaderboard() == []
    site.run_worker()
    after, challenge = student.get(f"/submissions/{before['id']}"), student.get("/challenges/course")
    assert (after["version"], after["result"]["tasks"][0]["episode_count"]) == (2, 30)
    assert (challenge["rescoring"], challenge["you"]["quota_left"]["total"]) == (None, 4)
    exported = admin.browser.get("/admin/challenges/course/submissions.json").json
    assert [row["public_mean"] for row in exported] == [
        submission["result"]["mean_return"] for submission in (before, after)
    ]


def test_the_export_has_all_that_is_known_of_each_submission(site):
    student, admin = site.add_user("=student"), site.add_user("admin", "admin")
    uploads = [
        student.score(make_wall_follower(), options="scale=1"),
        student.score(make_wall_follower()[:999], agent="onnx", name="cut.onnx"),
    ]
    scored, failed = (admin.get(f"/submissions/{submission['id']}") for submission in uploads)

    def build_expected_row(view, **overrides):
        row = {"submission": view["id"], "version": 1, "team": "=student", "username": "=student"}
        row |= {"submitted_at": view["submitted_at"][:19] + "+00:00", "status": view["status"], "late_penalty": 0.0}
        for seeds, result in (("public", view["result"]), ("private", view["private_result"])):
            metrics = [result["mean_return"], *result["ci95"], result["success_rate"]] if result else [None] * 4
            row[f"{seeds}_figure"] = metrics[0]
            row |= {
                f"{seeds}_{name}": value
                for name, value in zip(("mean", "low", "high", "success"), metrics, strict=True)
            }
        row |= {"files": view["files"][0]["name"], "sha256": view["files"][0]["sha256"], "error": view["error"]}
        return row | {"agent": "onnx", "chosen": False, "hidden": None} | overrides

    rows = [build_expected_row(scored, options='{"scale": 1.0}'), build_expected_row(failed, options="{}")]
    assert scored["private_result"] and failed["error"]
    assert admin.browser.get("/admin/challenges/course/submissions.json").json == rows
    csv_rows = list(csv.DictReader(admin.browser.get("/admin/challenges/course/submissions.csv").text.splitlines()))
    assert [(row["team"], row["submitted_at"]) for row in csv_rows] == [
        ("'=student", row["submitted_at"]) for row in rows
    ]
