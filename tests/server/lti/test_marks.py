"""Marks through Assignment and Grade Services, and the life cycle of LTI's tables."""

import io
import json
import re
import threading
import zipfile
from unittest import mock

import pytest
from flask import request
from lti_platform import make_member
from server_agents import make_wall_follower
from server_organiser import apply_preview, make_members_challenge_toml, make_user_client
from server_site import Site, format_time_in_hours
from sqlalchemy import func, select

from gridarena.server.accounts import auth
from gridarena.server.competition import erasure
from gridarena.server.courses.plan import Plan
from gridarena.server.lti import client, marks
from gridarena.server.ops import backup
from gridarena.server.reports.personal_data import write_personal_data
from gridarena.server.settings import Settings
from gridarena.server.storage.models import BackgroundJob, LtiIdentity, LtiMark

RELEASE_PATH, SENDING_PATH = "/admin/challenges/course/lms/release", "/admin/challenges/course/lms/sending"
EXPECTED_SCORES = {("course", "id-ann"): (9.55, 10), ("course", "id-bob"): (0, 10)}


@pytest.fixture(autouse=True)
def linked_students(platform):
    """`cat` has no identity, and nobody has opened the assignment."""
    for tag in ("", "other-task", "course"):
        platform.add_line_item(tag)
    for name in ("ann", "bob"):
        platform.launch(make_member(name))


def release_marks(organiser):
    apply_preview(organiser, organiser.post_form(RELEASE_PATH))


def poll(site):
    site.run_jobs(hours_ahead=1)


def get_statuses(organiser):
    page = organiser.browser.get("/admin/courses/term/lms").text
    return dict(re.findall(r'<td class="name">(\w+)<.*?<span class="badge \w+">([^<]+)', page, re.DOTALL))


def count_score_requests(platform):
    return sum(path.endswith("/scores") for path in platform.requests)


def count_rows(site, model, **columns):
    with site.app_context.open_session() as db:
        return db.scalar(select(func.count()).select_from(model).filter_by(**columns))


def test_the_first_release_is_previewed_and_corrections_follow(platform, site, organiser, admin_cli):
    preview = organiser.post_form(RELEASE_PATH)
    for line in ("ann: 9.55 of 10", "bob: 0 of 10", "cat gets no mark"):
        assert line in preview.text
    poll(site)
    assert (platform.scores, get_statuses(organiser)["ann"]) == ({}, "not released")
    for _ in range(2):
        apply_preview(organiser, preview)
        poll(site)
    assert (platform.scores, count_score_requests(platform)) == (EXPECTED_SCORES, 2)
    assert get_statuses(organiser) == {"ann": "sent", "bob": "sent", "cat": "no LMS account"}

    site.disqualify_team("ann", "copied")
    platform.launch(make_member("cat", lis_person_sourcedid="3"))
    make_user_client(site, "bob").score(make_wall_follower("bob"))
    site.save_challenge(make_members_challenge_toml('course = "term"\npoints = 20'))
    poll(site)
    points = admin_cli.get_grades("course_points", of="--course term")
    assert points == {"ann": 0, "bob": 19.1, "cat": 0}
    assert platform.scores == {("course", f"id-{name}"): (value, 20) for name, value in points.items()}


def test_a_mark_that_changes_after_the_preview_is_previewed_again(site, organiser):
    preview = organiser.post_form(RELEASE_PATH)
    site.disqualify_team("ann", "copied")
    assert "Nothing is applied yet" in apply_preview(organiser, preview).text


def test_a_pending_mark_is_not_sent(platform, site, organiser):
    make_user_client(site, "bob").upload(make_wall_follower("bob"))
    release_marks(organiser)
    poll(site)
    assert (platform.scores, get_statuses(organiser)["bob"]) == ({("course", "id-ann"): (9.55, 10)}, "not final")
    site.run_worker()
    poll(site)
    assert platform.scores["course", "id-bob"] == (9.55, 10)


def test_no_mark_is_sent_while_the_private_scores_are_secret(platform, site, organiser):
    release_marks(organiser)
    site.save_challenge(make_members_challenge_toml(f'course = "term"\ndeadline = {format_time_in_hours(1)}'))
    site.run_worker()
    assert platform.scores == {}
    organiser.post_form(SENDING_PATH, stop="")
    assert "has not closed" in organiser.post_form(RELEASE_PATH).text


def test_a_refused_mark_is_retried_later_and_does_not_block_the_others(platform, site, organiser):
    platform.intercept = lambda: ("", 422) if b"id-ann" in request.data else None
    release_marks(organiser)
    for _ in range(2):
        poll(site)
    assert get_statuses(organiser) == {"ann": "failed", "bob": "sent", "cat": "no LMS account"}
    page = organiser.browser.get("/admin/courses/term/lms")
    assert "(HTTP 422). Check that its course still has this student" in page.text
    assert count_score_requests(platform) == 2
    platform.intercept = lambda: None
    with mock.patch.object(marks, "utc_now", lambda now=marks.utc_now: now() + 1.5 * marks._POLL_INTERVAL):
        poll(site)
    assert platform.scores == EXPECTED_SCORES


@pytest.mark.parametrize("failure", ["silence", "slow body"])
def test_a_platform_that_hangs_times_out(platform, site, organiser, failure):
    release_marks(organiser)
    is_finished = threading.Event()

    def stream_slowly():
        while not is_finished.wait(0.02):
            yield " "

    platform.intercept = lambda: stream_slowly() if failure == "slow body" else str(is_finished.wait(60))
    with mock.patch.object(client, "TIMEOUT_SECONDS", 0.2):
        poll(site)
    is_finished.set()
    assert "did not respond in time" in organiser.browser.get("/admin/courses/term/lms").text
    platform.intercept = lambda: None
    organiser.post_form(SENDING_PATH)
    site.run_jobs()
    assert platform.scores == EXPECTED_SCORES


def test_no_request_to_the_platform_holds_the_write_lock(platform, site, organiser):
    """Each request writes to the database before it is answered, and would otherwise time out."""

    def write_log_entry():
        with site.app_context.open_session() as db, db.begin_write():
            db.log(None, "A concurrent write")

    platform.intercept, platform.members = write_log_entry, [make_member("dan")]
    assert organiser.post_form("/admin/courses/term/lms/roster").status_code == 200
    release_marks(organiser)
    poll(site)
    assert platform.scores == EXPECTED_SCORES


def test_a_correction_whose_response_was_lost_is_undone_too(platform, site, organiser):
    release_marks(organiser)
    poll(site)
    site.disqualify_team("ann", "copied")
    platform.intercept = lambda: ("", 504) if request.path.endswith("/scores") else None
    poll(site)
    platform.scores["course", "id-ann"], platform.intercept = (0, 10), lambda: None
    site.disqualify_team("ann", None)
    poll(site)
    assert platform.scores == EXPECTED_SCORES


def test_sending_continues_over_batches_and_can_be_repeated_and_stopped(platform, site, organiser):
    release_marks(organiser)
    with mock.patch.object(marks, "_MAX_BATCH_SIZE", 1):
        site.run_jobs()
    assert platform.scores == EXPECTED_SCORES
    platform.scores.clear()
    organiser.post_form(SENDING_PATH, all="")
    site.run_jobs()
    assert platform.scores == EXPECTED_SCORES
    organiser.post_form(SENDING_PATH, stop="")
    site.disqualify_team("ann", "copied")
    poll(site)
    assert (platform.scores, count_rows(site, BackgroundJob, kind="lti_marks")) == (EXPECTED_SCORES, 0)


def test_an_assignment_that_is_recreated_or_selected_again_needs_its_own_release(platform, site, organiser):
    site.save_challenge(make_members_challenge_toml('course = "term"', "second"))
    release_marks(organiser)
    platform.line_items[3] = "second"
    platform.launch(make_member("ann"), item_id=3)
    platform.launch(make_member("ann"), item_id=platform.add_line_item("course"))
    poll(site)
    assert platform.scores == {}
    del platform.line_items[4]
    assert "no graded assignment" in organiser.post_form(RELEASE_PATH).text


def test_an_archived_course_sends_nothing_and_its_copy_is_not_linked(platform, site, organiser, admin_cli):
    release_marks(organiser)
    organiser.post_form("/admin/courses/term/archive")
    poll(site)
    assert platform.scores == {}
    admin_cli.run("copy-course term next --shift-days 0")
    assert admin_cli.run("save-course next --staff organiser")
    assert "is not linked" in organiser.browser.get("/admin/courses/next/lms").text
    organiser.post_form("/admin/courses/term/archive", restore="")
    poll(site)
    assert platform.scores == EXPECTED_SCORES


def test_identities_and_marks_are_exported_backed_up_and_erased(platform, site, organiser, tmp_path):
    release_marks(organiser)
    poll(site)
    backup.create_backup(site.app_context, tmp_path / "backup")
    with site.app_context.open_session() as db:
        write_personal_data(site.app_context, db, auth.get_user(db, "ann"), output := io.BytesIO())
        erasure.erase_user(site.app_context, db, auth.get_user(db, "ann"), Plan())
    [identity] = json.loads(zipfile.ZipFile(output).read("person.json"))["lms_accounts"]
    assert (identity["subject"], [mark["score"] for mark in identity["marks"]]) == ("id-ann", [9.55])
    assert (count_rows(site, LtiIdentity), count_rows(site, LtiMark)) == (1, 1)

    platform.site = restored = Site(Settings(data=tmp_path / "backup", database_url=None))
    platform.tool_keys = site.anonymous.browser.get("/lti/keys").json
    restored.disqualify_team("ann", "copied")
    poll(restored)
    restored.app_context.close()
    assert (platform.scores["course", "id-ann"], count_score_requests(platform)) == ((0, 10), 3)
