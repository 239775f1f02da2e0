"""Which account and which team a roster's line belongs to, across corrections, terms and courses."""

import io
import itertools
from urllib.parse import urlsplit

import pytest
from server_agents import make_left_wall_follower, make_wall_follower
from server_organiser import (
    apply_preview,
    get_user_id,
    make_members_challenge_toml,
    make_user_client,
    parse_form_fields,
)
from server_site import PASSWORD, UserClient

from gridarena.server.courses import courses, enrolment

TERM = 'course = "term"\n'
YES = "--course term --yes"
HEADER = "username,email,student id,name\n"


@pytest.fixture(autouse=True)
def term(site):
    site.save_challenge(make_members_challenge_toml(f"{TERM}team_size = 2"))


def get_join_code(site, slug="term"):
    with site.app_context.open_session() as db:
        enrolment.set_join_code(db, course := courses.get_course(db, slug), enabled=True)
    return course.join_code


def upload_roster(organiser, text, slug="term"):
    return organiser.post_form(f"/admin/courses/{slug}/roster", roster=(io.BytesIO(text.encode()), "roster.csv"))


OTHER_COLUMNS = [
    columns for count in (1, 2, 3) for columns in itertools.combinations(("username", "email", "name"), count)
]


@pytest.mark.parametrize("columns", [columns for columns in OTHER_COLUMNS if columns != ("name",)], ids="+".join)
def test_correcting_swapped_student_ids_keeps_each_account_with_its_owner(site, admin_cli, columns):
    def format_roster(student_ids):
        rows = [{"username": name, "email": f"{name}@example.org", "name": f"Student {name}"} for name in "abc"]
        lines = [",".join([*map(row.get, columns), number]) for row, number in zip(rows, student_ids, strict=True)]
        return "\n".join([",".join([*columns, "sid"]), *lines])

    names = list(admin_cli.enrol(format_roster("213"), YES))
    (first := make_user_client(site, names[0])).score(make_wall_follower())
    account_ids = [get_user_id(site, name) for name in names]
    for student_ids in ("123", "123", "231", "213"):
        admin_cli.enrol(format_roster(student_ids), YES)
        assert ([get_user_id(site, name) for name in names], first.get("/me")["name"]) == (account_ids, names[0])
        expected = zip(student_ids, [1, None, None], strict=True)
        assert admin_cli.get_grades("student_id", "final_rank") == dict(zip(names, expected, strict=True))


def test_a_tie_between_two_identifiers_needs_a_manual_match(site, admin_cli):
    admin_cli.enrol("username,sid\na,1\nb,2\n", YES)
    first_id = get_user_id(site, "a")
    swapped = "username,sid\nb,1\na,2\n"
    assert "--same 2=a" in admin_cli.run_rejected(admin_cli.make_import_command(swapped, "--course term"))
    admin_cli.enrol(swapped, f"{YES} --same 2=a --same 3=b")
    assert get_user_id(site, "b") == first_id


def test_a_new_class_with_last_terms_student_ids_gets_new_accounts(site, admin_cli):
    admin_cli.enrol(f"{HEADER}a,a@example.org,1,Student A\n", YES)
    make_user_client(site, "a").score(make_wall_follower())
    roster = f"{HEADER}x,x@example.org,1,Student X\n"
    assert "a stays enrolled with the same student ID" in admin_cli.run_rejected(
        admin_cli.make_import_command(roster, "--course term")
    )
    admin_cli.enrol(roster, YES)
    assert admin_cli.get_grades("final_rank") == {"a": 1, "x": None}


def test_a_line_that_shares_only_its_student_id_raises_a_warning(admin_cli):
    admin_cli.enrol("email,sid\na@example.org,1\n", YES)
    assert "takes over that account" in admin_cli.run_rejected(
        admin_cli.make_import_command("email,sid\nx@example.org,1\n", "--course term")
    )


@pytest.mark.parametrize("option", ["", "--remove-missing"])
def test_a_new_class_does_not_inherit_the_work_of_teams_with_the_same_names(site, admin_cli, option):
    old_roster = "username,team\na,Team 1\nb,Team 1\nc,Team 2\n"
    admin_cli.enrol(old_roster, YES)
    submission_id = make_user_client(site, "a").score(make_wall_follower())["id"]
    site.disqualify_team("Team 2", "Copied")
    new_roster = "username,team\nx,Team 1\ny,team 1\nz,Team 2\n"
    assert "Team 1 is a new team" in admin_cli.run_rejected(
        admin_cli.make_import_command(new_roster, f"--course term {option}")
    )
    for _ in range(2):
        admin_cli.enrol(new_roster, f"{YES} {option}")
        grades = admin_cli.get_grades("team", "final_rank", "note")
        assert [grades[name] for name in "xyz"] == [
            (f"Team {number}", None, "No scored submission") for number in "112"
        ]
    assert (
        make_user_client(site, "x").request_api("GET", f"/submissions/{submission_id}/files/model.onnx").status_code
        == 403
    )
    if not option:
        assert (grades["b"], grades["c"][2]) == (("Team 1 (earlier)", 1, None), "Disqualified: Copied")
        site.save_challenge(make_members_challenge_toml(f"{TERM}team_size = 2", "later"))
        later_teams = admin_cli.get_grades("team", of="--challenge later")
        assert [later_teams[name] for name in "abxy"] == ["Team 1 (earlier)"] * 2 + ["Team 1"] * 2

    admin_cli.enrol(old_roster, f"{YES} --override")
    grades = admin_cli.get_grades("team", "final_rank")
    assert (grades["a"], grades["b"], grades["x"][1]) == (("Team 1", 1), ("Team 1", 1), None)


def test_submissions_follow_the_members_when_their_team_name_is_reused(site, admin_cli):
    admin_cli.enrol("username,team\na,Red\nb,Red\nc,Blue\nd,Blue\n", YES)
    make_user_client(site, "a").score(make_wall_follower())
    admin_cli.enrol("username,team\na,\nb,\nx,Red\ny,Red\n", YES)
    ranks = admin_cli.get_grades("final_rank")
    assert [ranks[name] for name in "axy"] == [1, None, None]


def test_a_team_that_shares_one_member_with_the_stored_team_is_that_team(site, admin_cli):
    admin_cli.enrol("username,team\na,Red\n", YES)
    make_user_client(site, "a").score(make_wall_follower())
    admin_cli.enrol("username,team\na,Red\nb,Red\n", YES)
    assert admin_cli.get_grades("team", "final_rank") == dict.fromkeys("ab", ("Red", 1))


def test_raising_team_size_applies_the_rosters_teams(site, admin_cli):
    roster, solo_option = "username,team\na,Red\nb,Red\nc,\n", "--challenge solo"
    site.save_challenge(make_members_challenge_toml(TERM, "solo"))
    admin_cli.enrol(roster, YES)
    source = make_members_challenge_toml(f"{TERM}team_size = 2", "solo")
    command = f"save-challenge {admin_cli.write_file('solo.toml', source)}"
    assert "b: from b to Red" in admin_cli.run_rejected(command)
    admin_cli.run(f"{command} --yes")
    assert admin_cli.get_grades("team", of=solo_option) == {"a": "Red", "b": "Red", "c": "c"}
    assert "stays in" not in admin_cli.run(admin_cli.make_import_command(roster, "--course term")).output


def test_an_old_roster_undoes_no_move_when_every_team_has_one_member(admin_cli):
    roster = "username,team\na,Red\nb,Red\n"
    admin_cli.enrol(roster, YES)
    for move in ("a Green", "b Gold"):
        admin_cli.run(f"move {move} --challenge course --yes")
    admin_cli.enrol(roster, YES)
    assert admin_cli.get_grades("team") == {"a": "Green", "b": "Gold"}


def test_an_import_can_apply_teams_that_were_never_applied(site, admin_cli, monkeypatch):
    """Release 0.2.0 left a challenge in this state when its team_size was raised."""
    roster = "username,team\na,Red\nb,Red\n"
    site.save_challenge(make_members_challenge_toml(TERM))
    admin_cli.enrol(roster, YES)
    monkeypatch.setattr("gridarena.server.competition.challenges.apply_course_teams", lambda *_: None)
    site.save_challenge(make_members_challenge_toml(f"{TERM}team_size = 2"))
    assert admin_cli.get_grades("team") == {"a": "a", "b": "b"}
    output = admin_cli.run_rejected(admin_cli.make_import_command(roster, "--course term"))
    assert "a stays in a in course. The file says Red, but so did the last import." in output
    admin_cli.enrol(roster, f"{YES} --override")
    assert admin_cli.get_grades("team") == {"a": "Red", "b": "Red"}


@pytest.mark.parametrize("identifier", ["S1@example.org", "login1", "s1", "1001", "student one"])
def test_a_join_code_neither_opens_nor_duplicates_a_rostered_account(site, admin_cli, identifier):
    link = admin_cli.enrol(f"{HEADER}login1,s1@example.org,1001,Student One\n", YES)["login1"]["link"]
    client, code = UserClient(site, None, None), get_join_code(site)
    response = client.post_form("/join", code=code, name=identifier, password=PASSWORD)
    assert (response.status_code, "use the password link" in response.text) == (409, True)
    assert client.post_form("/sign-in", name="login1", password=PASSWORD).status_code == 401

    client.post_form(urlsplit(link).path, password=PASSWORD)
    response = UserClient(site, None, None).post_form("/join", code=code, name="s1@example.org", password=PASSWORD)
    assert "You are enrolled" in response.text
    assert list(admin_cli.get_grades("team")) == ["login1"]


def test_the_organiser_can_make_a_second_account_the_rostered_one(site, admin_cli):
    roster = "username,email,sid,team\ns1,s1@example.org,1001,Red\ns2,s2@example.org,1002,Red\n"
    unused_link = admin_cli.enrol(roster, YES)["s1"]["link"]
    UserClient(site, None, None).post_form("/join", code=get_join_code(site), name="nickname", password=PASSWORD)
    (registered_client := make_user_client(site, "nickname")).score(make_left_wall_follower())
    admin = site.add_user("admin", "admin")
    preview = upload_roster(admin, roster)
    assert '<select name="same.2">' in preview.text
    apply_preview(admin, admin.post_form(preview.request.path, **parse_form_fields(preview) | {"same.2": "nickname"}))
    assert admin_cli.get_grades("student_id", "team", "final_rank") == {
        "s1": ("1001", "Red", 1),
        "s2": ("1002", "Red", 1),
    }
    assert (registered_client.get("/me")["name"], site.anonymous.browser.get(unused_link).status_code) == ("s1", 404)
    assert "Check" not in admin_cli.run(admin_cli.make_import_command(roster, "--course term")).output


def test_the_cli_does_not_merge_different_students_of_two_courses(site, admin_cli):
    admin_cli.run("save-course next")
    admin_cli.enrol(f"{HEADER}s1,a@example.org,1,Student A\n", YES)
    admin_cli.enrol(f"{HEADER}s1,x@example.org,1,Student X\n", "--course next --yes")
    assert admin_cli.get_grades("email") == {"s1": "a@example.org"}
    assert admin_cli.get_grades("email", of="--course next") == {"x@example.org": "x@example.org"}
    admin_cli.run("save-course third")
    assert "by the user name alone" in admin_cli.run_rejected(
        admin_cli.make_import_command("username\ns1\n", "--course third")
    )


class TestAnotherOrganiser:
    """They manage the course `next`, and the student `s1` is in `term`."""

    @pytest.fixture
    def organiser(self, site, admin_cli):
        admin_cli.enrol(f"{HEADER}s1,s1@example.org,1001,Student One\n", YES)
        organiser = site.add_user("organiser", "organiser")
        organiser.post_form("/admin/courses", slug="next", title="Next")
        return organiser

    @pytest.mark.parametrize("line", [",s1@example.org,1001,", "s1,,1001,One Student", "x,s1@example.org,01001,Other"])
    @pytest.mark.parametrize("is_removed", [False, True], ids=["enrolled", "removed"])
    def test_gets_no_link_for_a_student_whom_they_enrol(self, site, admin_cli, organiser, line, is_removed):
        if is_removed:
            admin_cli.run(f"remove s1 {YES}")
        links_page = apply_preview(organiser, upload_roster(organiser, HEADER + line, "next"))
        assert admin_cli.get_grades("full_name", of="--course next") == {"s1": "Student One"}
        assert "/password/" not in links_page.text + organiser.post_form("/admin/courses/next/links").text
        fields = {"name": "s1", "email": "own@example.org", "student_id": "", "full_name": ""}
        assert "Ask an admin" in organiser.post_form(f"/admin/people/{get_user_id(site, 's1')}", **fields).text

    @pytest.mark.parametrize("line", [",s1@example.org,,", "s1@example.org,,,", ",s1@example.org,7,Student One"])
    def test_cannot_enrol_a_student_by_email_alone(self, admin_cli, organiser, line):
        assert "belongs to an account outside your courses" in upload_roster(organiser, HEADER + line, "next").text
        assert admin_cli.get_grades("email", of="--course next") == {}

    @pytest.mark.parametrize("line", ["s1,,,", "s1,,1001,", "x,,1001,Student One", "s1,x@example.org,1001,Student X"])
    def test_gets_a_new_account_for_a_line_with_the_same_user_name_or_id(self, site, admin_cli, organiser, line):
        preview = upload_roster(organiser, HEADER + line, "next")
        assert "s1@example.org" not in preview.text + apply_preview(organiser, preview).text
        assert "s1" not in admin_cli.get_grades("email", of="--course next")
        assert admin_cli.get_grades("email", "full_name") == {"s1": ("s1@example.org", "Student One")}

    def test_sees_a_student_who_enters_their_join_code(self, site, admin_cli, organiser):
        assert "Student One" not in organiser.browser.get("/admin/people").text
        client = UserClient(site, None, None)
        client.post_form(urlsplit(admin_cli.enrol("username\ns1\n", YES)["s1"]["link"]).path, password=PASSWORD)
        client.post_form("/join", code=get_join_code(site, "next"))
        assert "Student One" in organiser.browser.get("/admin/people").text
