"""When a team's final submission fails in private, its next one counts."""

import re

import pytest
from server_agents import make_spinning_agent, make_wall_follower
from server_class import build_overfitted_agent
from server_site import format_time_in_hours, make_challenge_toml
from site_snapshots import populate_site, sign_in

from gridarena.cli.remote_output import print_overview
from gridarena.plugins.errors import CheckpointError
from gridarena.server.jobs import leases

STANDING = "/challenges/course/standing"
FINAL_BOARD = "/challenges/course/leaderboard?board=final"
SPINNING_ID, OVERFITTED_ID, FOLLOWER_ID = 1, 2, 3


def add_public_scores(site):
    """The overfitted agent and the wall follower have the same public score, so the earlier one is the team's best."""
    site.save_challenge(make_challenge_toml(f"deadline = {format_time_in_hours(1)}"))
    student = site.add_user("student-1")
    student.upload(make_spinning_agent())
    student.upload(build_overfitted_agent(), name="agent.py")
    student.upload(make_wall_follower())
    site.run_worker(private=False)


def add_private_scores(site):
    populate_site(site, add_public_scores)
    site.run_worker()


@pytest.fixture
def student(site):
    populate_site(site, add_private_scores)
    return sign_in(site, "student-1")


def close_challenge(site):
    site.save_challenge(make_challenge_toml(f"deadline = {format_time_in_hours(0)}"))


def test_the_gradebook_uses_the_next_submission(site, admin_cli, student):
    close_challenge(site)
    expected_score = student.get(f"/submissions/{FOLLOWER_ID}")["private_result"]["score"]
    note = f"Submission {FOLLOWER_ID} counts, since {OVERFITTED_ID} failed in its private run"
    assert expected_score > 0.9
    assert admin_cli.get_grades("submission", "final_score", "note") == {
        "student-1": (FOLLOWER_ID, expected_score, note)
    }
    assert admin_cli.get_canvas_marks() == {"student-1": f"{round(100 * expected_score, 2):g}%"}


def test_the_team_sees_the_fallback_after_the_close(site, student, capsys):
    close_challenge(site)
    standing = student.get(STANDING)
    assert (standing["counting"]["submission"], standing["counting"]["replaces"]) == (FOLLOWER_ID, OVERFITTED_ID)
    assert (standing["final"]["entry"]["rank"], student.get(FINAL_BOARD)["unranked"]) == (1, [])
    assert (
        f"submission {OVERFITTED_ID}</a> failed on the private" in student.browser.get("/challenges/course/team").text
    )
    print_overview(student.get("/challenges/course"), standing, [])
    assert f"because submission {OVERFITTED_ID} failed in its private run" in capsys.readouterr().out


def test_the_files_of_the_fallback_cannot_be_deleted_after_the_close(site, student):
    close_challenge(site)
    assert "still needed" in student.post_form(f"/submissions/{FOLLOWER_ID}/delete-files").text


def test_a_chosen_submission_that_fails_falls_back_too(site, admin_cli, student):
    for chosen_id, expected_id in ((SPINNING_ID, SPINNING_ID), (OVERFITTED_ID, FOLLOWER_ID)):
        assert student.request_api("POST", f"/submissions/{chosen_id}/choose").status_code == 200
        assert admin_cli.get_grades("submission") == {"student-1": expected_id}


def test_before_the_close_nothing_reveals_the_fallback_to_the_team(site, admin_cli):
    populate_site(site, add_public_scores)
    student = sign_in(site, "student-1")

    def read_choice():
        pages = ["/challenges/course/team", *(f"/submissions/{key}" for key in (1, 2, 3))]
        return student.get(STANDING)["counting"], ["badge final" in student.browser.get(page).text for page in pages]

    before = read_choice()
    site.run_worker()
    assert read_choice() == before
    assert "Would delete the files of 2 submissions" in admin_cli.run("prune --include-open --keep 0 --dry-run").stdout
    assert "files are deleted" in student.post_form(f"/submissions/{FOLLOWER_ID}/delete-files").text
    assert admin_cli.get_grades("submission") == {"student-1": FOLLOWER_ID}


def test_the_gradebook_follows_a_fallback_that_a_retry_undoes(site, admin_cli):
    student, admin = site.add_user("student-1"), site.add_user("admin", "admin")
    for agent in (make_wall_follower(), make_spinning_agent()):
        student.upload(agent)
    site.run_worker(private=False)
    with site.app_context.open_session() as db:
        leases.fail_run(db, leases.Lease.from_run(site.claim_run(db)), CheckpointError("out of time"))
    assert (admin.get(FINAL_BOARD)["provisional"], admin_cli.get_canvas_marks()) == (True, {})
    site.run_worker()
    assert admin_cli.get_grades("submission") == {"student-1": 2}
    admin.post_form("/submissions/1/run-again")
    assert admin_cli.get_canvas_marks() == {}
    site.run_worker()
    assert admin_cli.get_grades("submission", "note") == {"student-1": (1, None)}


def test_a_fault_of_the_server_causes_no_fallback(site, admin_cli):
    student = site.add_user("student-1")
    for agent in (make_wall_follower(), make_spinning_agent()):
        student.upload(agent)
    site.run_worker(private=False)
    with site.app_context.open_session() as db:
        leases.handle_missing_plugin(db, leases.Lease.from_run(site.claim_run(db)), "missing")
    site.run_worker()
    final_score, note = admin_cli.get_grades("final_score", "note")["student-1"]
    assert (final_score, note.endswith("The server failed on submission 1")) == (None, True)


def test_pruning_keeps_every_file_that_counts_or_may_yet_count(site, admin_cli, student):
    assert "the files of 0 submissions" in admin_cli.run("prune --keep 0").stdout
    site.save_challenge(make_challenge_toml(f"deadline = {format_time_in_hours(0)}\nlimits = {{ threads = 64 }}"))
    site.run_worker(private=False)
    assert "the files of 0 submissions" in admin_cli.run("prune --keep 0").stdout
    site.run_worker()
    assert "the files of 1 submissions" in admin_cli.run("prune --keep 0").stdout
    assert student.request_api("GET", f"/submissions/{SPINNING_ID}/files/model.onnx").status_code == 404
    close_challenge(site)
    site.run_worker()
    assert admin_cli.get_grades("submission") == {"student-1": FOLLOWER_ID}


def test_the_preview_of_an_edit_states_no_result_that_depends_on_queued_runs(site, admin_cli, student):
    def save_challenge(rules):
        source = admin_cli.write_file(
            "course.toml", make_challenge_toml(f"deadline = {format_time_in_hours(1)}\n{rules}")
        )
        return admin_cli.run(f"save-challenge {source} --yes").stdout

    admin_cli.run("prune --include-open --keep 0")
    preview = save_challenge("limits = { threads = 64 }")
    assert "student-1 may lose its result" in preview
    assert "student-1 loses" not in preview
    site.run_worker()
    for output in (preview, save_challenge("")):  # The undo restores the pruned scores and queues the other submission.
        assert set(re.findall(r"(?:score|rank|marks) from [^,]+? to ([^,\n]+)", output)) == {"not yet known"}
