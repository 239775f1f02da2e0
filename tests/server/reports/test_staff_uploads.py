"""An upload by an organiser of the challenge is shown, and takes no rank."""

from server_agents import make_spinning_agent, make_wall_follower
from server_organiser import get_user_id
from server_site import format_time_in_hours, make_challenge_toml

from gridarena.cli.remote_output import print_leaderboard, print_overview


def test_a_staff_upload_is_displayed_without_affecting_results(site, admin_cli, capsys):
    site.save_challenge(make_challenge_toml("thresholds = { pass = 0.5 }"))
    admin, student = site.add_user("admin", "admin"), site.add_user("student-1")
    student.score(make_spinning_agent())
    admin.upload(make_wall_follower())
    assert admin_cli.get_grades("note")["student-1"] is None
    site.run_worker()
    site.save_challenge(make_challenge_toml(f"thresholds = {{ pass = 0.5 }}\ndeadline = {format_time_in_hours(0)}"))
    for name in ("public", "final"):
        board = student.get(f"/challenges/course/leaderboard?board={name}")
        actual = [
            [entry[key] for key in ("team", "staff", "rank", "rank_range", "grade")] for entry in board["entries"]
        ]
        assert actual == [["admin", True, None, None, None], ["student-1", False, 1, [1, 1], None]]
        assert board["team_count"] == 1
    assert admin_cli.get_grades("final_rank", "note") == {
        "admin": (None, "Staff uploads take no rank"),
        "student-1": (1, None),
    }
    assert "badge staff" in student.browser.get("/challenges/course").text
    assert "Staff uploads take no rank" in admin.browser.get("/challenges/course/team").text
    print_leaderboard(board)
    print_overview(admin.get("/challenges/course"), admin.get("/challenges/course/standing"), [])
    output = capsys.readouterr().out
    assert ["admin (staff)" in output, "Final rank: none (staff)" in output] == [True, True]


def test_a_staff_upload_gives_a_teammate_no_grade(site, admin_cli):
    admin, student = site.add_user("admin", "admin", team="Red"), site.add_user("student-1", team="Red")
    admin.request_api("POST", f"/submissions/{admin.score(make_wall_follower())['id']}/choose")
    assert admin_cli.get_grades("final_score")["student-1"] is None
    student.score(make_spinning_agent())
    assert admin_cli.get_grades("submission", "final_rank")["student-1"] == (2, 1)


def test_a_student_who_becomes_staff_keeps_their_result(site, admin_cli):
    site.add_user("student-1").score(make_wall_follower())
    site.add_user("admin", "admin").post_form(f"/admin/people/{get_user_id(site, 'student-1')}/role", role="admin")
    site.save_challenge(make_challenge_toml("team_size = 2"))
    assert admin_cli.get_grades("final_rank") == {"student-1": 1}
