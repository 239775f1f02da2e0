"""A course's one roster, its staff and its join code."""

import io
import re

import pytest
from server_agents import make_wall_follower
from server_organiser import (
    apply_preview,
    get_user_id,
    make_members_challenge_toml,
    make_user_client,
    parse_csv,
    parse_form_fields,
)
from server_site import PASSWORD, UserClient

TERM = 'course = "term"\n'
ROSTER = "username,team\na,Red\nb,Red\nc,Blue\nd,Blue\n"


@pytest.fixture
def teacher(site, admin_cli):
    """Of the course `term`, whose challenges are `course` for pairs and `solo`."""
    teacher = site.add_user("teacher", "organiser")
    admin_cli.run("save-course term --staff teacher")
    site.save_challenge(make_members_challenge_toml(f"{TERM}team_size = 2"))
    admin_cli.enrol(ROSTER, "--course term")
    site.save_challenge(make_members_challenge_toml(TERM, "solo"))
    return teacher


def get_teams(admin_cli):
    return admin_cli.get_grades("course_team", "solo_team", of="--course term")


def test_one_roster_serves_challenges_whose_teams_differ(site, admin_cli, teacher):
    assert get_teams(admin_cli) == {"a": ("Red", "a"), "b": ("Red", "b"), "c": ("Blue", "c"), "d": ("Blue", "d")}
    site.save_challenge(make_members_challenge_toml(f"{TERM}team_size = 2", "project"))
    admin_cli.enrol("username,team\na,X\nc,X\nb,Y\nd,Y\ne,Y\n", "--challenge project --yes")
    assert get_teams(admin_cli)["e"] == ("e", "e")
    admin_cli.enrol(ROSTER.replace("b,Red", "b,Blue"), "--course term --yes")
    assert admin_cli.get_grades("course_team", "project_team", of="--course term")["b"] == ("Blue", "Y")
    admin_cli.run("remove e --course term --yes")
    assert [list(admin_cli.get_grades("team", of=f"--challenge {slug}")) for slug in ("solo", "project")] == [
        [*"abcd"]
    ] * 2


def test_new_teams_for_the_course_do_not_change_a_closed_challenge(site, admin_cli, teacher):
    site.save_challenge(make_members_challenge_toml(f"{TERM}team_size = 2\ndeadline = 2001-01-01"))
    admin_cli.enrol("username,team\na,Rose\nb,Rose\nc,Blue\nd,Green\n", "--course term --yes")
    assert [team for team, _ in get_teams(admin_cli).values()] == ["Rose", "Rose", "Blue", "Blue"]


def test_the_join_code_admits_to_every_challenge_except_after_a_removal(site, admin_cli, teacher):
    code = re.search(r'id="join-code">([^<]+)', teacher.post_form("/admin/courses/term/join-code", enabled="").text)[1]
    assert code in teacher.browser.get("/admin/challenges/solo").text
    client = UserClient(site, "e", None)
    client.post_form("/join", code=code, name="e", password=PASSWORD)
    assert get_teams(admin_cli)["e"] == ("e", "e")
    admin_cli.run("remove e --challenge solo --yes")
    assert "You were removed" in client.post_form("/join", code=code).text
    assert "e" not in get_teams(admin_cli)


@pytest.fixture
def other(site, teacher):
    """An organiser outside the course, who created the challenge `open`. The challenge `course` is public."""
    other = site.add_user("other", "organiser")
    site.save_challenge(make_members_challenge_toml(f"{TERM}team_size = 2").replace("members", "public"))
    other.post_form("/admin/new-challenge", source=make_members_challenge_toml(slug="open"))
    return other


def test_a_challenge_without_a_course_is_managed_only_by_its_creator(teacher, other):
    assert [client.browser.get("/admin/challenges/open").status_code for client in (other, teacher)] == [200, 404]


def test_an_organiser_cannot_manage_another_course(site, teacher, other):
    submission_id = make_user_client(site, "a").score(make_wall_follower())["id"]
    own_submission_id = other.score(make_wall_follower("own"))["id"]

    urls = site.app.url_map.bind("localhost")
    values = {"slug": "course", "course": "term", "user_id": get_user_id(site, "a"), "team_id": 1}
    values |= {"action": "name", "name": "gradebook", "file_format": "csv"}
    for rule in site.app.url_map.iter_rules():
        if rule.endpoint.startswith("admin.") and rule.arguments & {"slug", "course"}:
            method = "POST" if "POST" in rule.methods else "GET"
            path = urls.build(rule.endpoint, {name: values[name] for name in rule.arguments}, method)
            response = other.post_form(path) if method == "POST" else other.browser.get(path)
            assert response.status_code in (403, 404), path
    assert other.request_api("GET", f"/submissions/{submission_id}/files/model.onnx").status_code == 403
    assert other.request_api("GET", "/challenges/course/leaderboard?board=final").status_code == 403
    assert other.post_form(f"/submissions/{own_submission_id}/hide", reason="Mine").status_code == 403
    assert other.browser.get(f"/admin/people/{get_user_id(site, 'a')}").status_code == 404
    for page, secret in (("/admin/log", "Imported a roster"), ("/admin/people", ">a</a>"), ("/admin/courses", "Solo")):
        assert [secret in client.browser.get(page).text for client in (teacher, other)] == [True, False], page
    form = parse_form_fields(other.browser.get("/admin/challenges/open/edit")) | {"course": "term"}
    assert "not on the staff" in other.post_form("/admin/challenges/open/edit", **form).text


def test_access_follows_the_staff_list(site, teacher, other):
    teacher.post_form("/admin/courses/term/staff", name="other")
    assert other.browser.get("/admin/courses/term/gradebook").status_code == 200
    teacher.post_form(f"/admin/courses/term/staff/{get_user_id(site, 'other')}/remove")
    assert other.browser.get("/admin/courses/term/gradebook").status_code == 404


def test_listing_another_courses_student_gives_no_access_to_their_account(site, admin_cli, teacher):
    other = site.add_user("other", "organiser")
    other.post_form("/admin/courses", slug="next", title="Next")
    admin_cli.enrol("username,sid,email\na,7,a@example.org\n", "--course term --yes")
    roster = (io.BytesIO(b"username,sid,email\na,7,a@example.org\nz,8,\n"), "roster.csv")
    links = apply_preview(other, other.post_form("/admin/courses/next/roster", roster=roster))
    assert [links.text.count("<code>"), other.post_form("/admin/courses/next/links").text.count("<code>")] == [1, 1]
    fields = {"name": "a", "email": "other@example.org", "student_id": "", "full_name": ""}
    assert "Ask an admin" in other.post_form(f"/admin/courses/next/people/{get_user_id(site, 'a')}", **fields).text
    assert admin_cli.get_grades("email", of="--course next") == {"a": "a@example.org", "z": None}


def test_a_challenge_brings_its_members_into_a_course(site, admin_cli, teacher):
    site.save_challenge(make_members_challenge_toml(slug="old"))
    admin_cli.enrol("username\nz\n", "--challenge old")
    admin_cli.run(f"save-challenge {admin_cli.write_file('old.toml', make_members_challenge_toml(TERM, 'old'))} --yes")
    assert list(admin_cli.get_grades("old_team", of="--course term").values()) == [*"abcdz"]


def test_a_mistyped_course_raises_a_warning(admin_cli, teacher):
    mistyped = admin_cli.write_file("new.toml", make_members_challenge_toml('course = "trem"', "new"))
    assert "Did you mean term" in admin_cli.run_rejected(f"save-challenge {mistyped}")


def test_a_student_who_organises_elsewhere_is_in_the_gradebook(site, admin_cli, teacher):
    site.add_user("tutor", "organiser")
    admin_cli.enrol("username\ntutor\n", "--course term --yes")
    assert get_teams(admin_cli)["tutor"] == ("tutor", "tutor")


def test_user_search_matches_normalized_identifiers(site, admin_cli, teacher):
    admin_cli.enrol("username,name,sid\nf,Émile Un,U1001\n", "--course term")
    for page in ("people", "courses/term", "courses/term/gradebook", "challenges/solo"):
        for query in ("Émile", "un éMILE", "emile", "u1001"):
            assert "Émile Un" in teacher.browser.get(f"/admin/{page}", query_string={"find": query}).text
        assert "Nobody matches" in teacher.browser.get(f"/admin/{page}?find=u1002").text
    assert parse_csv(teacher.browser.get("/admin/courses/term/gradebook.csv").text)[-1]["full_name"] == "Émile Un"


def test_reloading_after_a_reset_keeps_its_link_valid(site):
    admin = site.add_user("admin", "admin")
    site.add_user("a")
    page = admin.post_form(f"/admin/people/{get_user_id(site, 'a')}/reset")
    assert (page.request.method, admin.browser.get(page.request.path).status_code) == ("GET", 200)
    assert site.anonymous.browser.get(re.search(r"/password/[\w-]+", page.text)[0]).status_code == 200
