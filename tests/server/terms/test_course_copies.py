"""Copying a course for a new term, and moving a challenge between courses."""

from datetime import UTC, datetime

import pytest
from server_agents import make_wall_follower
from server_organiser import apply_preview, make_members_challenge_toml, make_user_client
from server_terms import create_course, create_scored_course, get_marks, get_notices, upload_and_score
from sqlalchemy import select

from gridarena.server.competition import challenges, toml_edits
from gridarena.server.courses import courses
from gridarena.server.jobs import run_queue
from gridarena.server.storage import suites
from gridarena.server.storage.models import Challenge, Submission, Team

NEW_CLASS = "username,student id,team\nn1,2001,Red\nn2,2002,Red\n"


def get_challenge(site, slug):
    with site.app_context.open_session() as db:
        return challenges.get_challenge(db, slug)


def get_private_seeds(site, slug):
    with site.app_context.open_session() as db:
        [suite] = run_queue.get_current_suites(db, challenges.get_challenge(db, slug), private=True)
        return set(suites.open_suite(db, suite).seeds)


def get_slugs(site):
    with site.app_context.open_session() as db:
        return set(db.scalars(select(Challenge.slug)))


def test_a_copy_has_the_same_challenges_with_new_seeds(site, admin_cli):
    create_scored_course(site)
    admin_cli.run("copy-course autumn spring --shift-days 182 --title Spring")

    with site.app_context.open_session() as db:
        course = courses.get_course(db, "spring")
        assert (course.title, course.staff, course.join_code) == ("Spring", [], None)
    for slug in ("lab", "project"):
        original, copy = (get_challenge(site, name).spec for name in (slug, f"spring-{slug}"))
        changed = {"slug", "course", "deadline"}
        assert copy.model_dump(exclude=changed) == original.model_dump(exclude=changed)
        assert (copy.course, (copy.deadline - original.deadline).days) == ("spring", 182)
        assert get_private_seeds(site, slug).isdisjoint(get_private_seeds(site, f"spring-{slug}"))


def test_a_copy_shares_no_students_or_submissions(site, admin_cli):
    create_scored_course(site)
    old_marks = get_marks(admin_cli)
    admin_cli.run("copy-course autumn spring --shift-days 182")
    new_slugs = ("spring-lab", "spring-project")
    assert get_marks(admin_cli, "spring", new_slugs) == {}

    admin_cli.enrol(NEW_CLASS, "--course spring")
    assert get_marks(admin_cli, "spring", new_slugs) == dict.fromkeys(("n1", "n2"), (None, None, None))
    assert make_user_client(site, "n1").request_api("GET", "/submissions/2/files/model.onnx").status_code == 404
    upload_and_score(site, "n1", "spring-project", make_wall_follower("project"))
    assert get_marks(admin_cli, "spring", new_slugs) == dict.fromkeys(("n1", "n2"), (None, 95.5, 95.5))
    assert get_marks(admin_cli) == old_marks


@pytest.mark.parametrize(
    ("line", "shift_days", "expected"),
    [
        ("deadline = 2030-01-15 17:00", 182, datetime(2030, 7, 16, 15, tzinfo=UTC)),
        ('deadline = "2030-01-15 17:00"', 182, datetime(2030, 7, 16, 15, tzinfo=UTC)),
        ("deadline = 2030-01-15T16:00:00Z", 182, datetime(2030, 7, 16, 15, tzinfo=UTC)),
        ("deadline = 2030-07-16 17:00", -182, datetime(2030, 1, 15, 16, tzinfo=UTC)),
        ("deadline = 2030-01-15", 182, datetime(2030, 7, 16, 21, 59, 59, 999999, tzinfo=UTC)),
        ("opens = 2030-01-15", 182, datetime(2030, 7, 15, 22, tzinfo=UTC)),
        ("freeze = 2030-01-15 09:30\ndeadline = 2030-01-20", 182, datetime(2030, 7, 16, 7, 30, tzinfo=UTC)),
        ("deadline = 2030-10-27T02:30:00+01:00", 0, datetime(2030, 10, 27, 1, 30, tzinfo=UTC)),
    ],
)
def test_dates_shift_by_calendar_days_in_the_time_zone(site, admin_cli, line, shift_days, expected):
    site.save_challenge(
        make_members_challenge_toml(
            f'course = "autumn"\ntimezone = "Europe/Paris"\n{line}  # Ask the registry first', "lab"
        )
    )
    admin_cli.run(f"copy-course autumn spring --shift-days {shift_days}")
    copy = get_challenge(site, "spring-lab")
    assert getattr(copy.spec, line.split()[0]) == expected
    assert "# Ask the registry first" in copy.source


def test_a_copy_of_a_copy_replaces_the_course_slug_in_each_challenge_slug(site, admin_cli):
    for slug in ("lab", "lab-rl", "girl"):
        site.save_challenge(make_members_challenge_toml('course = "rl"', slug))
    admin_cli.run("copy-course rl rl-2031 --shift-days 364")
    admin_cli.run("copy-course rl-2031 rl-2032 --shift-days 364")
    assert {slug for slug in get_slugs(site) if "2032" in slug} == {"rl-2032-lab", "lab-rl-2032", "rl-2032-girl"}


def test_a_copy_gets_its_own_baselines(site, admin_cli):
    site.save_challenge(
        toml_edits.apply_toml_edits(make_members_challenge_toml('course = "autumn"', "lab"), {"baselines": True})
    )
    admin_cli.run("copy-course autumn spring --shift-days 7")
    with site.app_context.open_session() as db:
        names = select(Team.name).join(Submission).join(Challenge, Challenge.id == Team.challenge_id)
        original, copy = (set(db.scalars(names.where(Challenge.slug == slug))) for slug in ("lab", "spring-lab"))
    assert "random" in original
    assert copy == original


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("autumn autumn --shift-days 7", "There is already a course autumn"),
        ("autum spring --shift-days 7", "There is no course 'autum'"),
        ("autumn 'Spring Term' --shift-days 7", "lowercase letters"),
        ("autumn spring --shift-days 99999999999", "between -3660 and 3660 days"),
        (f"autumn {'s' * 55} --shift-days 7", "would exceed 60 characters"),
        ("autumn taken --shift-days 7", "There is already a challenge taken-project"),
    ],
)
def test_a_rejected_copy_creates_nothing(site, admin_cli, arguments, message):
    create_course(site)
    site.save_challenge(make_members_challenge_toml(slug="taken-project"))
    slugs = get_slugs(site)
    assert message in admin_cli.run_rejected(f"copy-course {arguments}")
    assert get_slugs(site) == slugs
    assert "There is no course" in admin_cli.run_rejected("export gradebook --course taken")


def test_the_page_applies_a_previewed_copy_once(site, admin_cli):
    lecturer = create_course(site)
    assert "Copy for a new term" in lecturer.browser.get("/admin/courses/autumn").text
    form = {"new_slug": "spring", "new_title": "Spring", "shift_days": "-30"}
    rejected = lecturer.post_form("/admin/courses/autumn/copy", **form | {"shift_days": "a year"})
    assert "whole number of days" in get_notices(rejected)

    preview = lecturer.post_form("/admin/courses/autumn/copy", **form)
    assert "The deadline of spring-lab is in the past" in preview.text
    assert "spring-lab" not in get_slugs(site)
    for _ in range(2):
        page = apply_preview(lecturer, preview)
        assert (page.request.path, "notice error" in page.text) == ("/admin/courses/spring", False)
    assert get_slugs(site) == {"course", "lab", "project", "spring-lab", "spring-project"}


def test_only_the_staff_can_copy_a_course(site, admin_cli):
    lecturer, other_organiser = create_course(site), site.add_user("other", "organiser")
    form = {"new_slug": "spring", "new_title": "Spring", "shift_days": "7"}
    assert other_organiser.post_form("/admin/courses/autumn/copy", **form).status_code == 404
    apply_preview(lecturer, lecturer.post_form("/admin/courses/autumn/copy", **form))
    assert lecturer.browser.get("/admin/courses/spring").status_code == 200
    assert other_organiser.browser.get("/admin/courses/spring").status_code == 404


def test_an_empty_course_advises_copying(site, admin_cli):
    admin_cli.run("save-course spring")
    page = site.add_user("admin", "admin").browser.get("/admin/courses/spring").text
    assert "press “Copy for a new term” on that course" in page
    assert "give it the course" not in page


@pytest.mark.parametrize("destination", ["spring", "unknown", None])
def test_the_preview_of_moving_a_challenge_gives_the_totals_of_both_courses(site, admin_cli, destination):
    create_scored_course(site)
    site.save_challenge(make_members_challenge_toml('course = "spring"', "quiz"))
    admin_cli.enrol("username,student id\nn1,2001\n", "--course spring")
    upload_and_score(site, "n1", "quiz", make_wall_follower("quiz"))
    assert admin_cli.get_grades("total", of="--course autumn") == {"s1": 95.5, "s2": 71.62, "s3": 66.9}

    source = toml_edits.apply_toml_edits(get_challenge(site, "project").source, {"course": destination})
    output = admin_cli.run(f"save-challenge {admin_cli.write_file('project.toml', source)} --yes").stdout
    expected = {"autumn, s2: total from 71.62 to 0", "autumn, s3: total from 66.9 to 0"}
    new_totals = {
        "spring": {"s1": 71.62, "s2": 71.62, "s3": 66.9, "n1": 23.88},
        "unknown": {"s1": 95.5, "s2": 95.5, "s3": 89.2},
    }.get(destination, {})
    for name, total in new_totals.items():
        expected.add(f"{destination}, {name}: total from {95.5 if name == 'n1' else 'none'} to {total}")
    assert {line.strip() for line in output.splitlines() if ": total from" in line} == expected
    assert admin_cli.get_grades("total", of="--course autumn") == {"s1": 95.5, "s2": 0, "s3": 0}
    if destination:
        assert admin_cli.get_grades("total", of=f"--course {destination}") == new_totals
        assert f"This enrols 3 students of autumn in {destination}" in output


def test_challenges_whose_derived_slugs_would_collide_are_copied(site, admin_cli):
    for slug in ("q", "fall-q", "fall-fall-q", "fall-r"):
        site.save_challenge(make_members_challenge_toml('course = "fall"', slug))
    slugs = get_slugs(site)
    admin_cli.run("copy-course fall spring --shift-days 0")
    assert get_slugs(site) - slugs == {"spring-q", "spring-fall-q", "spring-fall-fall-q", "spring-r"}
