"""Archiving, restoring and deleting courses and challenges."""

import io
import re
from urllib.parse import urlsplit

import pytest
from server_agents import make_left_wall_follower, make_wall_follower
from server_organiser import apply_preview, get_team_id, get_user_id, make_members_challenge_toml, make_user_client
from server_site import PASSWORD, UserClient, format_time_in_hours
from server_terms import (
    ROSTER,
    create_course,
    create_scored_course,
    get_marks,
    get_notices,
    send_upload,
    upload_and_score,
)
from site_snapshots import sign_in
from sqlalchemy import func, select

from gridarena.server.courses import courses, enrolment
from gridarena.server.storage.models import Base

ALLOWED_ENDPOINTS = {"copy_course", "set_archived", "delete_scope", "add_staff", "remove_staff"}


def count_rows(site):
    with site.app_context.open_session() as db:
        return {
            name: db.scalar(select(func.count()).select_from(table)) for name, table in Base.metadata.tables.items()
        }


@pytest.mark.parametrize("scope", ["--course autumn", "--challenge project"])
def test_archiving_is_a_reversible_block_on_uploads(site, admin_cli, scope):
    create_scored_course(site)
    marks, s3 = get_marks(admin_cli), make_user_client(site, "s3")
    for _ in range(2):
        admin_cli.run(f"archive {scope}")
    response = send_upload(s3, "project", make_wall_follower("later"))
    assert (response.status_code, "is archived" in response.json["error"]) == (409, True)
    assert get_marks(admin_cli) == marks
    assert s3.request_api("GET", "/submissions/3/files/model.onnx").data == make_left_wall_follower()
    assert send_upload(s3, "lab", make_wall_follower("later")).status_code == (409 if "course" in scope else 201)

    admin_cli.run(f"archive {scope} --undo")
    upload_and_score(site, "s3", "project", make_wall_follower("later"))
    assert get_marks(admin_cli)["s3"][1] == 95.5


def test_every_route_that_writes_to_an_archived_scope_is_rejected(site, admin_cli):
    create_scored_course(site)
    admin, outsider = site.add_user("admin", "admin"), site.add_user("outsider", "organiser")
    values = {"slug": "project", "course": "autumn", "submission_id": 2, "user_id": get_user_id(site, "s1")}
    values |= {"team_id": get_team_id(site, "Red", "project"), "action": "name"}
    requests = [
        (method, re.sub(r"<(?:[^<>]+:)?(\w+)>", lambda match: str(values.get(match[1], 1)), rule.rule))
        for rule in site.app.url_map.iter_rules()
        if rule.arguments & {"slug", "course", "submission_id"}
        and rule.endpoint.removeprefix("admin.") not in ALLOWED_ENDPOINTS
        for method in rule.methods - {"GET", "HEAD", "OPTIONS"}
    ]
    assert len(requests) > 30

    def send_request(client, method, path):
        is_api = path.startswith("/api/v1")
        response = client.request_api(method, path.removeprefix("/api/v1")) if is_api else client.post_form(path)
        return response.status_code, "is archived" in response.text

    outsider_responses = [send_request(outsider, *request) for request in requests]
    admin_cli.run("archive --course autumn")
    assert {request: send_request(admin, *request) for request in requests} == dict.fromkeys(requests, (409, True))
    assert [send_request(outsider, *request) for request in requests] == outsider_responses


def test_commands_cannot_change_an_archived_course(site, admin_cli):
    create_scored_course(site)
    admin_cli.run("archive --course autumn")
    admin_cli.write_file("hand-ins/s1.onnx", make_wall_follower("hand-in"))
    new_challenge = admin_cli.write_file("new.toml", make_members_challenge_toml('course = "autumn"', "quiz"))
    for command in (
        admin_cli.make_import_command(ROSTER + "s4,s4@example.org,1004,Student Four,Blue\n", "--course autumn --yes"),
        "move s1 Blue --challenge project --yes",
        "remove s1 --course autumn --yes",
        f"extend s1 {format_time_in_hours(48)} --challenge lab --yes",
        "submit-folder hand-ins --challenge lab",
        f"save-challenge {new_challenge} --yes",
        "save-course autumn --title Renamed",
        "add-user s5 --course autumn",
        "archive --challenge lab --undo",
        "delete --challenge lab --yes",
    ):
        assert "The course autumn is archived" in admin_cli.run_rejected(command), command


def test_the_join_code_of_an_archived_course_creates_no_account(site, admin_cli):
    create_course(site)
    with site.app_context.open_session() as db:
        enrolment.set_join_code(db, course := courses.get_course(db, "autumn"), enabled=True)
    admin_cli.run("archive --course autumn")
    page = UserClient(site, None, None).post_form("/join", code=course.join_code, name="late", password=PASSWORD)
    assert "is archived" in get_notices(page)
    assert "No user is named" in admin_cli.run_rejected("reset-password late")


def test_the_copy_of_an_archived_course_is_writable(site, admin_cli):
    create_scored_course(site)
    admin_cli.run("archive --course autumn")
    admin_cli.run("copy-course autumn spring --shift-days 7")
    assert list(admin_cli.enrol(ROSTER, "--course spring --yes")) == ["s1", "s2", "s3"]


def test_a_course_roster_moves_nobody_in_an_archived_challenge(site, admin_cli):
    create_scored_course(site)
    admin_cli.run("archive --challenge project")
    admin_cli.enrol(ROSTER.replace("Two,Red", "Two,Blue"), "--course autumn --yes")
    assert admin_cli.get_grades("team", of="--challenge project") == {"s1": "Red", "s2": "Red", "s3": "Blue"}


def test_restoring_a_course_leaves_a_challenge_that_was_archived_by_itself(site, admin_cli):
    lecturer = create_course(site)
    assert "Archive</button>" in lecturer.browser.get("/admin/challenges/lab").text

    def get_home_page_slugs():
        cards, _, archived = lecturer.browser.get("/").text.partition("Archived challenges")
        return [set(re.findall(r'href="/challenges/(\w+)"', part)) - {"course"} for part in (cards, archived)]

    lecturer.post_form("/admin/challenges/lab/archive")
    assert get_home_page_slugs() == [{"project"}, {"lab"}]
    assert "Autumn is archived" in get_notices(lecturer.post_form("/admin/courses/autumn/archive"))
    assert get_home_page_slugs() == [set(), {"lab", "project"}]
    lecturer.post_form("/admin/courses/autumn/archive", restore="")
    assert get_home_page_slugs() == [{"project"}, {"lab"}]


def test_deleting_a_mistaken_copy_leaves_no_row_or_file_of_it(site, admin_cli):
    lecturer = create_scored_course(site)
    marks, files, row_counts = get_marks(admin_cli), site.list_stored_files(), count_rows(site)
    admin_cli.run("copy-course autumn spring --shift-days 7")
    admin_cli.run("save-course spring --staff lecturer")
    admin_cli.enrol(ROSTER, "--course spring --yes")
    for content in (
        make_wall_follower("trial"),
        make_wall_follower("lab"),
    ):  # The second file is also a submission to autumn.
        assert send_upload(lecturer, "spring-lab", content).status_code == 201

    preview = lecturer.post_form("/admin/courses/spring/delete")
    assert "the challenge spring-lab, with its submissions (2)" in preview.text
    assert lecturer.browser.get("/admin/courses/spring").status_code == 200
    assert apply_preview(lecturer, preview).request.path == "/admin/courses"
    site.run_worker()
    assert (get_marks(admin_cli), site.list_stored_files()) == (marks, files)
    changed_tables = {name for name, count in count_rows(site).items() if count != row_counts[name]}
    assert changed_tables <= {"actions", "tokens", "tombstones"}


def test_deleting_a_course_keeps_its_accounts_without_their_links(site, admin_cli):
    lecturer = site.add_user("lecturer", "organiser")
    for slug in ("typo", "autumn"):
        admin_cli.run(f"save-course {slug} --staff lecturer")
    link = admin_cli.enrol(ROSTER, "--course typo")["s1"]["link"]
    account_id = get_user_id(site, "s1")
    admin_cli.run("delete --course typo --yes")
    assert site.anonymous.browser.get(urlsplit(link).path).status_code == 404
    apply_preview(
        lecturer, lecturer.post_form("/admin/courses/autumn/roster", roster=(io.BytesIO(ROSTER.encode()), "a.csv"))
    )
    assert [*admin_cli.get_grades("total", of="--course autumn")] == ["s1", "s2", "s3"]
    assert get_user_id(site, "s1") == account_id


def test_only_an_admin_deletes_archived_submissions(site, admin_cli):
    lecturer, admin = create_scored_course(site), site.add_user("admin", "admin")
    for scope in ("--course autumn", "--challenge project"):
        assert "has participants' submissions" in admin_cli.run_rejected(f"delete {scope} --yes")
    admin_cli.run("archive --challenge project")
    assert "Only an admin" in get_notices(lecturer.post_form("/admin/challenges/project/delete"))
    assert "run the command again with --yes" in admin_cli.run_rejected("delete --challenge project")

    preview = admin.post_form("/admin/challenges/project/delete")
    assert "autumn, s2: total from 71.62 to 0" in preview.text
    assert apply_preview(admin, preview).request.path == "/admin/courses/autumn"
    assert get_marks(admin_cli, slugs=["lab"]) == {"s1": (95.5, 95.5), "s2": (None, 0), "s3": (None, 0)}
    assert len(site.list_stored_files()) == 1


def test_a_reused_slug_inherits_no_id_board_or_log_entry(site, admin_cli):
    first, second = site.add_user("first", "organiser"), site.add_user("second", "organiser")
    source = make_members_challenge_toml(slug="quiz")
    first.post_form("/admin/new-challenge", source=source, base="", view="toml")
    admin_cli.enrol("username\nmarker-student\n", "--challenge quiz")
    admin_cli.run("remove marker-student --challenge quiz --yes")
    old_id = upload_and_score(site, "first", "quiz", make_left_wall_follower())
    assert [entry["team"] for entry in first.get("/challenges/quiz/leaderboard")["entries"]] == ["first"]
    apply_preview(first, first.post_form("/admin/challenges/quiz/delete"))

    second.post_form("/admin/new-challenge", source=source, base="", view="toml")
    assert second.get("/challenges/quiz/leaderboard")["entries"] == []
    assert upload_and_score(site, "second", "quiz", make_wall_follower()) > old_id
    assert "marker-student" not in second.browser.get("/admin/log").text
    assert "quiz (deleted): Removed marker-student" in site.add_user("admin", "admin").browser.get("/admin/log").text


def test_a_built_in_challenge_cannot_be_deleted(site, admin_cli):
    site.save_challenge(make_members_challenge_toml(slug="empty-5x5"))
    assert "Archive it instead" in admin_cli.run_rejected("delete --challenge empty-5x5 --yes")


@pytest.mark.parametrize("scope", ["--course autumn", "--challenge project"])
def test_archived_pages_offer_no_form_that_is_rejected(site, admin_cli, scope):
    lecturer = create_scored_course(site)
    site.save_challenge(
        make_members_challenge_toml(
            f'course = "autumn"\nteam_size = 3\nlate_days = 2\ndeadline = {format_time_in_hours(-1)}', "project"
        )
    )
    s1, user_path = sign_in(site, "s1"), f"people/{get_user_id(site, 's1')}"
    assert "An upload now is late" in s1.browser.get("/challenges/project/team").text
    admin_cli.run(f"archive {scope}")
    suffixes = ("", "/edit", f"/{user_path}", f"/teams/{get_team_id(site, 'Red', 'project')}")
    pages = [(lecturer, f"/admin/challenges/project{suffix}") for suffix in suffixes]
    pages += [(viewer, path) for viewer in (lecturer, s1) for path in ("/submissions/2", "/challenges/project/submit")]
    pages.append((s1, "/challenges/project/team"))
    if "course" in scope:
        pages += [(lecturer, f"/admin/courses/autumn{suffix}") for suffix in ("", "/gradebook", f"/{user_path}")]
    endpoints = set()
    for viewer, path in pages:
        page = viewer.browser.get(path)
        assert (page.status_code, "An upload now is late" in page.text) == (200, False)
        for action in re.findall(r'<form method="post" action="([^"?]*)', page.text):
            endpoints.add(site.app.url_map.bind("").match(action or path, "POST")[0].removeprefix("admin."))
    assert endpoints == (ALLOWED_ENDPOINTS if "course" in scope else {"set_archived", "delete_scope"})


def test_a_roster_preview_advises_restoring_an_archived_challenge(site, admin_cli):
    create_course(site)
    admin_cli.run("archive --challenge project")
    roster = admin_cli.write_file("changed.csv", ROSTER.replace("Two,Red", "Two,Blue"))
    result = admin_cli.run(f"import-roster {roster} --course autumn --dry-run")
    assert "Restore that challenge and import the file into it" in result.stdout + result.stderr
