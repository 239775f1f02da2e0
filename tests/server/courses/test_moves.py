"""Moves, removals and extensions, and their effect on submissions."""

import pytest
from server_agents import make_left_wall_follower, make_spinning_agent, make_wall_follower
from server_organiser import apply_preview, get_team_id, get_user_id, make_members_challenge_toml, make_user_client
from server_site import format_time_in_hours

from gridarena.server.storage.models import Team

MANAGE = "/admin/challenges/course"
ON = "--challenge course --yes"
LATE = "late_days = 2\nlate_penalty = 0.1\nthresholds = { pass = 0.9 }"


@pytest.fixture
def clients(site, admin_cli):
    """The deadline was an hour ago."""
    site.save_challenge(make_members_challenge_toml(f"deadline = {format_time_in_hours(-1)}\n{LATE}"))
    admin_cli.enrol("username,team\na,Red\nb,Red\nc,Blue\nd,Blue\nsolo,\n")
    return {name: make_user_client(site, name) for name in ("a", "b", "c", "d", "solo")}


def get_ranked_teams(client):
    return [entry["team"] for entry in client.get_leaderboard()]


@pytest.mark.parametrize("method", ["command", "roster"])
def test_solo_submissions_follow_their_owner(site, admin_cli, clients, method):
    def move(team):
        command = f"move solo '{team}' --challenge course" if method == "command" else None
        command = command or admin_cli.make_import_command(f"username,team\nsolo,{team}\na,Red\n")
        plan = admin_cli.run_rejected(command)
        admin_cli.run(f"{command} --yes")
        return plan

    site.extend_deadline("solo", format_time_in_hours(1))
    clients["solo"].score(make_wall_follower())
    clients["a"].score(make_spinning_agent())
    before = admin_cli.get_grades("team", "final_score", "grade")
    assert "course, b: grade from none to pass" in move("Red")
    assert admin_cli.get_grades("team", "grade")["solo"] == ("Red", "pass")
    assert get_ranked_teams(clients["a"]) == ["Red"]
    move("")
    assert admin_cli.get_grades("team", "final_score", "grade") == before
    assert get_ranked_teams(clients["a"]) == ["solo", "Red"]


def test_a_teams_submissions_stay_until_its_last_member_leaves(admin_cli, clients):
    clients["a"].score(make_wall_follower())
    admin_cli.run(f"move a Blue {ON}")
    assert get_ranked_teams(clients["a"]) == ["Red"]
    admin_cli.run(f"move b Blue {ON}")
    assert get_ranked_teams(clients["a"]) == ["Blue"]


def test_a_newcomers_choice_does_not_displace_the_teams_best(admin_cli, clients):
    clients["a"].score(make_wall_follower())
    clients["solo"].request_api("POST", f"/submissions/{clients['solo'].score(make_spinning_agent())['id']}/choose")
    admin_cli.run(f"move solo Red {ON}")
    assert admin_cli.get_grades("submission")["a"] == 1


def test_moving_someone_with_an_extension_changes_no_penalty(site, admin_cli, clients):
    site.extend_deadline("a", format_time_in_hours(1))
    clients["a"].score(make_wall_follower())
    clients["c"].score(make_wall_follower())
    admin_cli.run(f"move a Blue {ON}")
    for _ in ("moved", "and after everything is assessed again"):
        assert admin_cli.get_grades("late_penalty") == {"a": 0.1, "b": 0, "c": 0.1, "d": 0.1, "solo": None}
        site.save_challenge(make_members_challenge_toml(f"deadline = {format_time_in_hours(-2)}\n{LATE}"))
        site.extend_deadline("b", format_time_in_hours(-1.5))
        site.extend_deadline("d", format_time_in_hours(-1.5))
    assert "course, b: grade from pass to none" in admin_cli.run("extend a '' --challenge course").stdout


def test_a_solo_teams_extension_follows_its_member(site, admin_cli, clients):
    site.extend_deadline("team:solo", format_time_in_hours(1))
    clients["solo"].score(make_wall_follower())
    admin_cli.run(f"move solo Red {ON}")
    site.save_challenge(make_members_challenge_toml(f"deadline = {format_time_in_hours(-2)}\n{LATE}"))
    clients["solo"].score(make_left_wall_follower())
    assert [item["late_penalty"] for item in clients["a"].get("/challenges/course/submissions")["submissions"]] == [
        0,
        0,
    ]


def test_the_invite_code_changes_when_a_member_leaves(site, admin_cli, clients):
    def get_invite_code():
        with site.app_context.open_session() as db:
            return db.get(Team, get_team_id(site, "Red")).invite_code

    codes = [get_invite_code()]
    for command in ("move a Blue", "move c Red", "remove c"):
        admin_cli.run(f"{command} {ON}")
        codes.append(get_invite_code())
    assert [codes.index(item) for item in codes] == [0, 1, 1, 3]


def test_a_move_does_not_clear_a_disqualification(site, admin_cli, clients):
    clients["solo"].score(make_wall_follower())
    site.disqualify_team("solo", "Copied")
    site.disqualify_team("Blue", "Copied too")
    admin_cli.run(f"move c Green {ON}")
    assert admin_cli.get_grades("note")["c"] == "Disqualified: Copied too"
    assert "solo leaves the disqualified team" in admin_cli.run(f"move solo Red {ON}").stdout
    assert get_ranked_teams(clients["a"]) == []


def test_a_removal_is_reversible(site, admin_cli, clients):
    clients["solo"].score(make_wall_follower())
    clients["a"].score(make_spinning_agent())
    before = admin_cli.get_grades("team", "final_rank")
    assert "course, a: final rank from 2 to 1" in admin_cli.run_rejected("remove solo --challenge course")
    admin_cli.run(f"remove solo {ON}")
    assert (get_ranked_teams(clients["a"]), clients["solo"].upload(make_wall_follower()).status_code) == (["Red"], 404)
    assert "Nobody in course" in admin_cli.run_rejected(f"remove solo {ON}")
    admin = site.add_user("admin", "admin")
    apply_preview(admin, admin.post_form(f"{MANAGE}/people", name="solo"))
    assert admin_cli.get_grades("team", "final_rank") == before


def test_clearing_a_teams_extension_clears_its_members(site, admin_cli, clients):
    site.extend_deadline("a", format_time_in_hours(1))
    clients["a"].score(make_wall_follower())
    assert "still has until" in admin_cli.run("extend b '' --challenge course").stdout
    assert admin_cli.get_grades("late_penalty")["a"] == 0
    assert "Took away the extension of the team Red" in admin_cli.run("extend Red '' --challenge course").stdout
    assert admin_cli.get_grades("late_penalty")["a"] == 0.1
    assert "Nothing was changed" in admin_cli.run("extend Red '' --challenge course").stdout


def test_an_ambiguous_member_or_team_name_is_rejected(site, admin_cli, clients):
    admin_cli.run(f"move a Blue {ON}")
    admin_cli.run(f"move b a {ON}")
    assert "both a person and a team" in admin_cli.run_rejected("extend a 2999-01-01 --challenge course")
    admin_cli.run("extend team:a 2999-01-01 --challenge course")
    assert [name for name, deadline in admin_cli.get_grades("deadline").items() if deadline.startswith("2999")] == ["b"]


def test_an_extension_that_changes_published_results_needs_a_yes(site, admin_cli, clients):
    clients["a"].score(make_wall_follower())
    site.save_challenge(make_members_challenge_toml(f"deadline = 2001-01-01\n{LATE}"))
    assert "--yes" in admin_cli.run_rejected("extend a 2999-01-01 --challenge course")
    assert "final ranks are hidden" in admin_cli.run(f"extend a 2999-01-01 {ON}").stdout


def test_the_admin_forms_are_idempotent_after_a_preview(site, admin_cli, clients):
    admin = site.add_user("admin", "admin")
    user_path, team = f"{MANAGE}/people/{get_user_id(site, 'a')}", f"{MANAGE}/teams/{get_team_id(site, 'Blue')}"
    details = {"name": "aa", "email": "A@example.org", "student_id": "7", "full_name": "Émile"}
    for path, fields in [
        (f"{team}/name", {"name": "a"}),
        (f"{user_path}/move", {"team": get_team_id(site, "Blue")}),
        (f"{user_path}/extension", {"until": "2999-01-01"}),
        (user_path, details),
        (f"{team}/disqualification", {"reason": "Copied"}),
        (f"{MANAGE}/people/{get_user_id(site, 'd')}/remove", {}),
    ]:
        columns = ("team", "email", "deadline", "note")
        before, preview = admin_cli.get_grades(*columns), admin.post_form(path, **fields)
        assert admin_cli.get_grades(*columns) == before
        for _ in range(2):
            assert 'class="notice success" role' in apply_preview(admin, preview).text
        assert admin_cli.get_grades(*columns) != before
    assert admin_cli.get_grades("team", "email")["aa"] == ("a", "a@example.org")
    assert [name for name, note in admin_cli.get_grades("note").items() if "Copied" in note] == ["aa", "c"]
    assert "already called" in admin.post_form(f"{team}/name", name="red").text
    assert "belongs to the user b" in admin.post_form(user_path, **details | {"name": "b"}).text


def test_a_stale_preview_is_not_applied(site, admin_cli, clients):
    admin = site.add_user("admin", "admin")
    preview = admin.post_form(f"{MANAGE}/people/{get_user_id(site, 'a')}/move", new_team="Green")
    clients["b"].score(make_wall_follower())
    repeated = apply_preview(admin, preview)
    assert ("no longer what you last saw" in repeated.text, admin_cli.get_grades("team")["a"]) == (True, "Red")
    apply_preview(admin, repeated)
    assert admin_cli.get_grades("team")["a"] == "Green"
