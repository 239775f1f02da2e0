"""An export or an erasure covers only text about the user, although their identifiers are common words."""

import json
import zipfile

import pytest
from server_agents import make_left_wall_follower, make_wall_follower
from server_organiser import get_user_id, make_members_challenge_toml, make_user_client
from server_terms import cache_site_state, create_course, upload_and_score
from site_snapshots import sign_in
from sqlalchemy import select

from gridarena.server.storage.models import Action, Member, Student, Submission, Team, User

ROSTER = """username,email,student id,name,team
s1,s1@example.org,1001,Student One,Free Will
s2,s2@example.org,1002,Student Two,Free Will
"""
WILL = "will,will@example.org,1000,Will Wood,\n"
HIDE_REASON, DISQUALIFICATION_REASON = "Over 1000 lines; we will review it", "The panel will meet on Monday"


@cache_site_state
def create_courses(site, admin_cli, course_slug):
    """`will` studies in `course_slug`. Text about s1 and s2 in `autumn` has his user name and his ID as words."""
    lecturer = create_course(site, ROSTER)
    site.save_challenge(make_members_challenge_toml('course = "other"', "quiz"))
    admin_cli.enrol(f"{ROSTER.splitlines()[0]}\n{WILL}", f"--course {course_slug} --yes")
    lecturer.post_form(
        f"/submissions/{upload_and_score(site, 's1', 'lab', make_wall_follower())}/hide", reason=HIDE_REASON
    )
    site.disqualify_team("Free Will", DISQUALIFICATION_REASON, "project")
    site.save_challenge(make_members_challenge_toml('course = "autumn"\nquota = { total = 1000 }', "lab"))


def read_texts(site):
    columns = (Action.text, Team.name, Team.disqualified, Submission.hidden, Member.roster_team, Student.roster_team)
    with site.app_context.open_session() as db:
        return {(str(column), text) for column in columns for text in db.scalars(select(column)) if text}


def export_log(admin_cli, user_name):
    admin_cli.run(f"export-person {user_name} {user_name}.zip")
    document = json.loads(zipfile.ZipFile(admin_cli.directory / f"{user_name}.zip").read("person.json"))
    return [entry["text"] for entry in document["log"]]


@pytest.mark.parametrize("course_slug", ["other", "autumn"])
def test_the_export_has_only_entries_that_reference_the_user(site, admin_cli, course_slug):
    create_courses(site, course_slug)
    assert [text for text in export_log(admin_cli, "will") if text != "Added participant will"] == []
    for user_name, expected in (("s1", [True, True]), ("s2", [False, True])):
        log = " ".join(export_log(admin_cli, user_name))
        assert ["Hid submission" in log, "meet on Monday" in log] == expected


def test_an_entry_stays_with_its_actor_when_another_user_takes_the_name(site, admin_cli):
    lecturer = create_course(site, ROSTER)
    lecturer.post_form("/admin/courses/autumn/join-code", enabled="")
    with site.app_context.open_session() as db, db.begin_write():
        user = db.get(User, get_user_id(site, "lecturer"))
        user.name = user.key = "renamed"
    successor = site.add_user("lecturer", "organiser")
    assert "Made a new join code" in export_log(admin_cli, "renamed")
    assert export_log(admin_cli, "lecturer") == ["Added organiser lecturer"]
    assert "join code" not in successor.browser.get("/admin/log").text


@pytest.mark.parametrize("course_slug", ["other", "autumn"])
def test_erasure_changes_no_text_about_other_users(site, admin_cli, course_slug):
    create_courses(site, course_slug)
    before = read_texts(site)
    output = admin_cli.run("erase-person will --yes").stdout
    assert before - read_texts(site) <= {("Action.text", "Added participant will"), ("Team.name", "will")}
    for text in (HIDE_REASON, DISQUALIFICATION_REASON, "Free Will"):
        assert (f"“{text}” may mean them, and is unchanged" in output) == (course_slug == "autumn")
    assert "quota.total" not in output


@pytest.mark.parametrize("course_slug", ["other", "autumn"])
def test_replace_ambiguous_applies_only_in_the_users_courses(site, admin_cli, course_slug):
    create_courses(site, course_slug)
    admin_cli.run("erase-person will --replace-ambiguous --yes")
    texts = read_texts(site)
    assert (("Submission.hidden", HIDE_REASON) in texts) == (course_slug == "other")
    assert any("quota.total: from none to 1000" in text for _, text in texts)


def test_the_preview_quotes_every_text_that_erasure_rewrites(site, admin_cli):
    create_courses(site, "autumn")
    lecturer = sign_in(site, "lecturer")
    lecturer.post_form(
        f"/submissions/{upload_and_score(site, 's2', 'lab', make_wall_follower())}/hide", reason="Copied from Will Wood"
    )
    admin_cli.run("move will 'Team Will' --challenge project --yes")
    admin_cli.run("move s2 'Team Will' --challenge project --yes")
    before, pseudonym = read_texts(site), f"erased-{get_user_id(site, 'will')}"
    preview = admin_cli.run("erase-person will --dry-run").stdout
    admin_cli.run("erase-person will --yes")
    after = read_texts(site)
    assert {("Submission.hidden", f"Copied from {pseudonym}"), ("Team.name", f"Team {pseudonym}")} <= after
    assert [text for _, text in before - after if f"“{text}” becomes" not in preview] == ["will"]  # His deleted team.


def test_the_preview_of_erasing_an_organiser_names_the_courses_left_without_staff(site, admin_cli):
    create_course(site)
    site.add_user("assistant", "organiser")
    admin_cli.run("save-course spring --staff lecturer --staff assistant")
    preview = admin_cli.run("erase-person lecturer --dry-run").stdout
    assert [f"{slug} is left with no staff" in preview for slug in ("autumn", "spring")] == [True, False]


def test_a_retained_submission_can_be_reproduced_after_its_uploader_is_erased(site, admin_cli):
    lecturer = create_course(site, ROSTER)
    submission_id = upload_and_score(site, "s1", "project", make_left_wall_follower())
    admin_cli.run("erase-person s1 --yes")
    command = make_user_client(site, "s2").get(f"/submissions/{submission_id}")["reproduce"]
    assert command.startswith("gridarena evaluate checkpoint.onnx --challenge project")
    assert "An erased user, of Free Will" in lecturer.browser.get(f"/submissions/{submission_id}").text
