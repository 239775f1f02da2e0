"""Exporting and erasing one user's data."""

import hashlib
import io
import json
import re
import zipfile

import pytest
from server_agents import make_left_wall_follower, make_spinning_agent, make_wall_follower
from server_organiser import apply_preview, get_user_id, make_members_challenge_toml, make_user_client
from server_site import UserClient, format_time_in_hours
from server_terms import cache_site_state, create_course, get_marks, send_upload, upload_and_score
from site_snapshots import sign_in
from sqlalchemy import select

from gridarena.server.accounts import auth
from gridarena.server.accounts.details import MentionMatcher
from gridarena.server.competition import challenges, toml_edits
from gridarena.server.courses import self_service, teams
from gridarena.server.storage.models import Base

ROSTER = """username,email,student id,name,team
markerold,markermail@example.org,73914682,Markerfirst Markerlast,
s2,s2@example.org,1002,Student Two,
s3,s3@example.org,1003,Student Three,
"""
MARKERS = ("markerold", "markername", "markermail", "73914682", "markerfirst", "markerlast", "markertoken")
PRINTING_AGENT = b"""
class Agent:
    def act(self, observation):
        print("/home/markerfirst/agent")
        return 1 if observation["image"][3, 5, 0] == 2 else 2
"""


def edit_challenge(site, slug, **edits):
    with site.app_context.open_session() as db:
        source = challenges.get_challenge(db, slug).source
    site.save_challenge(toml_edits.apply_toml_edits(source, edits))


def find_markers(site):
    """In every row of every table and, with SQLite, in every byte of the data directory."""
    with site.app_context.open_session() as db:
        contents = {
            name: repr(db.execute(select(table)).all()).encode() for name, table in Base.metadata.tables.items()
        }
    contents |= {path.name: path.read_bytes() for path in site.app_context.settings.data.rglob("*") if path.is_file()}
    return {(name, marker) for name, data in contents.items() for marker in MARKERS if marker.encode() in data.lower()}


@cache_site_state
def populate_marked_student(site, admin_cli):
    """The marked student has been renamed, has solo work, and shares a team with s2 that is named after them."""
    lecturer = create_course(site, ROSTER)
    upload_and_score(site, "markerold", "lab", make_wall_follower("markerlast"), "Markerlast_lab.onnx")
    upload_and_score(site, "markerold", "project", make_spinning_agent("markerlast"))
    admin_cli.run("move s2 markerold --challenge project --yes")
    admin_cli.run(f"extend person:markerold {format_time_in_hours(48)} --challenge project")
    admin_cli.enrol(ROSTER.replace("markerold", "markername"), "--course autumn --yes")
    upload_and_score(site, "markername", "project", PRINTING_AGENT, "markerlastmarkerfirst_late.py")
    upload_and_score(site, "s2", "project", make_left_wall_follower(), "s2_and_markername.onnx")
    copied_id = upload_and_score(site, "s3", "project", make_left_wall_follower())
    upload_and_score(site, "s3", "lab", make_left_wall_follower())
    lecturer.post_form(f"/submissions/{copied_id}/hide", reason="Copied from Markerfirst Markerlast (73914682)")
    site.disqualify_team("s3", "See the mail from MarkerMail@example.org", "project")
    upload_and_score(site, "markername", "course", make_wall_follower("public"))
    UserClient(site, None, None).post_form("/sign-in", name="markername", password="wrong")
    with site.app_context.open_session() as db:
        user, project = auth.get_user(db, "markername"), challenges.get_challenge(db, "project")
        auth.issue_token(db, user, label="markertoken")
        self_service.set_alias(db, teams.find_user_team(db, project, user), "Markerfirst Markerlast and friends")


@pytest.fixture
def lecturer(site):
    populate_marked_student(site)
    return sign_in(site, "lecturer")


def test_erasure_removes_every_identifier_without_changing_other_marks(site, admin_cli, lecturer):
    # The team's work is now on time only by their extension.
    edit_challenge(site, "project", deadline=format_time_in_hours(-1))
    admin_cli.run("archive --course autumn")
    marks, erased_client = get_marks(admin_cli), make_user_client(site, "markername")
    assert (marks.pop("markername"), marks["s2"]) == ((95.5, 95.5, 95.5), (None, 95.5, 71.62))
    deadline = admin_cli.get_grades("deadline", of="--challenge project")["s2"]
    assert {marker for _, marker in find_markers(site)} == set(MARKERS)

    assert "run the command again with --yes" in admin_cli.run_rejected("erase-person markername")
    assert len(site.list_stored_files()) == 5
    output = admin_cli.run("erase-person markermail@example.org --yes").stdout
    assert "keeps these submissions, with the content of their files unchanged: 3." in output

    # The one remaining marker is inside the file that gives s2 their mark.
    retained_digest = hashlib.sha256(PRINTING_AGENT).hexdigest()
    assert find_markers(site) == {(retained_digest, "markerfirst")}
    assert site.list_stored_files() == {retained_digest, hashlib.sha256(make_left_wall_follower()).hexdigest()}
    assert get_marks(admin_cli) == marks
    assert erased_client.request_api("GET", "/me").status_code == 401

    admin_cli.run("archive --course autumn --undo")
    edit_challenge(site, "project", public_seeds=3)
    site.run_worker()
    assert get_marks(admin_cli) == marks
    assert admin_cli.get_grades("deadline", of="--challenge project")["s2"] == deadline
    for path in ("/admin/challenges/project", "/admin/log", "/submissions/3", "/challenges/project", "/"):
        assert lecturer.browser.get(path).status_code == 200


@pytest.mark.parametrize("teammate_state", ["enrolled", "removed", "disqualified", "rescoring"])
def test_solo_submissions_are_kept_if_a_teammates_mark_depends_on_them(site, admin_cli, teammate_state):
    create_course(site, ROSTER)
    upload_and_score(site, "markerold", "project", make_wall_follower(), "markerlast.onnx")
    admin_cli.run("move s2 Red --challenge project --yes")
    admin_cli.run("move markerold Red --challenge project --yes")
    if teammate_state == "removed":
        admin_cli.run("remove s2 --course autumn --yes")
    elif teammate_state == "disqualified":
        site.disqualify_team("Red", "Under review", "project")
    elif teammate_state == "rescoring":
        edit_challenge(site, "project", public_seeds=3)

    admin_cli.run("erase-person markerold --yes")
    admin_cli.enrol("username,student id\ns2,1002\n", "--course autumn --override --yes")
    site.disqualify_team("Red", None, "project")
    site.run_worker()
    assert get_marks(admin_cli)["s2"] == (None, 95.5, 95.5)
    assert find_markers(site) == set()


def test_only_an_admin_exports_on_the_page(site, lecturer):
    path = f"/admin/people/{get_user_id(site, 'markername')}/data.zip"
    assert lecturer.browser.get(path).status_code == 403
    with site.add_user("admin", "admin").browser.get(path) as response:
        assert response.headers["Cache-Control"] == "no-store"
        assert "person.json" in zipfile.ZipFile(io.BytesIO(response.data)).namelist()


def test_only_an_admin_erases_on_the_page(site, admin_cli, lecturer):
    admin, path = site.add_user("admin", "admin"), f"/admin/people/{get_user_id(site, 'markername')}"
    assert lecturer.post_form(f"{path}/erase").status_code == 403
    assert [f"{path}/erase" in client.browser.get(path).text for client in (lecturer, admin)] == [False, True]
    preview = admin.post_form(f"{path}/erase")
    assert "markername" in get_marks(admin_cli)
    assert "The person is erased" in apply_preview(admin, preview).text
    assert "markername" not in get_marks(admin_cli)
    assert apply_preview(admin, preview).status_code == 404


def test_the_only_admin_cannot_be_erased(site, admin_cli):
    admin = site.add_user("admin", "admin")
    assert admin.post_form(f"/admin/people/{get_user_id(site, 'admin')}/erase").status_code == 409
    assert "is the only admin" in admin_cli.run_rejected("erase-person admin --yes")


def test_erasing_an_organiser_keeps_their_course(site, admin_cli):
    site.save_challenge(
        make_members_challenge_toml('course = "autumn"\ndescription = "Ask markername for help."', "lab")
    )
    admin_cli.enrol("username\ns1\n", "--course autumn")
    organiser = site.add_user("markername", "organiser")
    admin_cli.run("save-course autumn --staff markername")
    submission_id = send_upload(make_user_client(site, "s1"), "lab", make_wall_follower()).json["id"]
    organiser.post_form(f"/submissions/{submission_id}/cancel")
    erased_id = get_user_id(site, "markername")

    assert "description of lab mentions them" in admin_cli.run("erase-person markername --yes").stdout
    assert {name for name, _ in find_markers(site)} == {"challenges", "gridarena.db"} - (
        {"gridarena.db"} if site.app_context.settings.database_url else set()
    )
    assert (
        make_user_client(site, "s1").get(f"/submissions/{submission_id}")["error"]
        == f"Cancelled by erased-{erased_id}."
    )


def test_an_erased_users_id_is_not_reused(site, admin_cli):
    site.add_user("markername")
    erased_id = get_user_id(site, "markername")
    admin_cli.run("erase-person markername --yes")
    site.add_user("newcomer")
    assert get_user_id(site, "newcomer") > erased_id


def test_the_export_contains_only_the_users_own_data(site, admin_cli, lecturer):
    admin_cli.run("export-person markername person.zip")
    assert "person.zip exists" in admin_cli.run_rejected("export-person markername person.zip")
    archive = zipfile.ZipFile(admin_cli.directory / "person.zip")
    text = archive.read("person.json").decode()
    document = json.loads(text)
    assert all(marker in text.lower() for marker in MARKERS)
    assert [submission["id"] for submission in document["submissions"]] == [1, 2, 3, 4, 7]
    assert archive.read("submissions/1/Markerlast_lab.onnx") == make_wall_follower("markerlast")
    assert len(archive.namelist()) == 6
    assert "Changed the details of markerold" in [entry["text"] for entry in document["log"]]
    text = re.sub(r"\d\d:\d\d:\d\d\.\d+", "", text)  # A time's microseconds may contain a student ID.
    assert not any(secret in text for secret in ("s3", "s2@", "Student T", "1002", "digest", "hash", "lecturer"))
    assert '"private": true' not in text
    assert "marks" not in text


def test_the_export_has_marks_only_for_closed_challenges(site, admin_cli, lecturer):
    edit_challenge(site, "lab", deadline=format_time_in_hours(0))
    admin_cli.run("export-person markername closed.zip")
    document = json.loads(zipfile.ZipFile(admin_cli.directory / "closed.zip").read("person.json"))
    assert {entry["challenge"]: entry.get("marks") for entry in document["challenges"]} == {
        "lab": 95.5,
        "project": None,
        "course": None,
    }


def test_mentions_are_whole_identifiers_that_no_other_user_has(site, admin_cli):
    roster = "username,student id,name\nann,2030,Ann Lee\nann-2,7,Ann Lee\nanna,8,Anna Lee\n"
    admin_cli.enrol(roster)
    with site.app_context.open_session() as db:
        matcher = MentionMatcher(db, auth.get_user(db, "ann"))
    for text, expected in {
        "Removed ann-2, anna and ANN.": "Removed ann-2, anna and X.",
        "ann_model.onnx, channel": "X_model.onnx, channel",
        "Ann Lee": "Ann Lee",
        "ID 2030 sent submission 2030 on 2030-05-31": "ID X sent submission 2030 on 2030-05-31",
    }.items():
        assert matcher.replace_user(text, "X") == expected
    assert matcher.replace_others("Moved ann-2 from 7 to ann", "Y") == "Moved Y from 7 to ann"
