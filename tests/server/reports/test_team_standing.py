import pytest
from server_agents import make_left_wall_follower, make_spinning_agent, make_wall_follower
from server_class import build_overfitted_agent
from server_site import format_time_in_hours, make_challenge_toml

from gridarena.cli.remote_output import print_leaderboard, print_overview, print_submission

STANDING = "/challenges/course/standing"


def test_a_choice_can_be_revoked_except_by_a_stale_request(site):
    student = site.add_user("student-1")
    worst, other, best = (
        student.score(agent)["id"]
        for agent in (make_spinning_agent(), make_spinning_agent("again"), make_wall_follower())
    )
    for submission_id in (other, worst):
        student.request_api("POST", f"/submissions/{submission_id}/choose")
    assert [student.get(f"/submissions/{submission_id}")["counting_instead"] for submission_id in (best, other)] == [
        worst,
        None,
    ]
    assert student.request_api("DELETE", f"/submissions/{other}/choose").status_code == 409
    assert [student.request_api("DELETE", f"/submissions/{worst}/choose").status_code for _ in range(2)] == [200, 200]
    counting = student.get(STANDING)["counting"]
    assert (counting["submission"], counting["chosen"]) == (best, False)
    assert all("are deleted" in student.post_form(f"/submissions/{worst}/delete-files").text for _ in range(2))
    assert "files are deleted" in student.request_api("POST", f"/submissions/{worst}/choose").json["error"]


def test_a_team_whose_only_submission_failed_in_private_is_told_after_the_close(site):
    site.save_challenge(make_challenge_toml(f"deadline = {format_time_in_hours(1)}"))
    student, admin = site.add_user("student-1"), site.add_user("admin", "admin")
    student.upload(build_overfitted_agent(), name="agent.py")
    site.run_worker(private=False)
    assert admin.get("/challenges/course/leaderboard?board=final")["unranked"] == []
    site.run_worker()
    assert [row["team"] for row in admin.get("/challenges/course/leaderboard?board=final")["unranked"]] == ["student-1"]
    assert student.get(STANDING)["unranked"] is None
    site.save_challenge(make_challenge_toml(f"deadline = {format_time_in_hours(0)}"))
    assert "failed on the private seeds" in student.get(STANDING)["unranked"]


@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        ("", None),
        ("total = 1", 0),
        ("per_day = 3, total = 1", 0),
        ("per_day = 3, total = 9", 2),
        ("failed_total = 1", 0),
    ],
)
def test_the_quota_shown_is_the_one_that_the_next_upload_meets(site, limits, expected):
    site.save_challenge(make_challenge_toml(f"quota = {{ {limits} }}"))
    student = site.add_user("student-1")
    student.upload(make_wall_follower())
    assert student.get("/challenges/course")["you"]["quota_left"]["submissions"] == expected
    assert (student.upload(make_left_wall_follower()).status_code == 429) == (expected == 0)


def test_an_extension_gives_a_team_a_phase_of_its_own(site):
    site.save_challenge(
        make_challenge_toml(f"deadline = {format_time_in_hours(-30)}\nlate_days = 1\nlate_penalty = 0.1")
    )
    clients = [site.add_user(name, team=name) for name in ("plain", "late", "extended")]
    site.extend_deadline("late", format_time_in_hours(-1))
    site.extend_deadline("extended", format_time_in_hours(1))
    phases = [client.get("/challenges/course")["you"] for client in clients]
    assert [(phase["phase"], phase["late_penalty"]) for phase in phases] == [
        ("closed", None),
        ("closing", 0.1),
        ("open", 0),
    ]
    assert ["Upload and score" in client.browser.get("/challenges/course/submit").text for client in clients] == [
        0,
        1,
        1,
    ]


def test_the_cli_prints_the_same_standing(site, capsys):
    site.save_challenge(
        make_challenge_toml(
            f"deadline = {format_time_in_hours(-1)}\nlate_days = 1\nlate_penalty = 0.125\nquota = {{ total = 2 }}"
        )
    )
    student = site.add_user("student-1")
    student.request_api("POST", f"/submissions/{student.score(make_spinning_agent())['id']}/choose")
    print_submission(better := student.score(make_wall_follower()))
    print_overview(student.get("/challenges/course"), student.get(STANDING), [better])
    print_leaderboard(student.get("/challenges/course/leaderboard?q=nobody"))
    output = capsys.readouterr().out
    for line in (
        "submission 1, which was chosen and still counts",
        f"Public rank: 1 of 1 (range 1-1), score {better['result']['score']:.4f}",
        "An upload now loses 12.5%",
        "Submissions left: 0 (the total is used up)",
        "student-1 (you)",
    ):
        assert line in output
