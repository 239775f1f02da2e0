"""The files for Canvas and Moodle, applied to a gradebook by the rules of each importer."""

import csv

import pytest
from server_agents import make_spinning_agent, make_wall_follower
from server_organiser import (
    AdminCli,
    apply_preview,
    get_user_id,
    make_members_challenge_toml,
    make_user_client,
    parse_csv,
)
from site_snapshots import populate_site

ROSTER = "username,name,sid\nann,Ann Lee,1\nbob,Bob Ray,2\ncat,Cat Orr,3\n"
EARLIER_GRADE = 7


def import_into_canvas(text, points_by_title):
    """A percentage is scaled to an existing assignment's points, a number is not, and an empty cell erases."""
    header, points_row, *rows = csv.reader(text.splitlines())
    assert "Points Possible" in points_row[0]
    grades = {(name, title): EARLIER_GRADE for name in ("ann", "bob", "cat") for title in points_by_title}
    for row in rows:
        for title, new_points, cell in list(zip(header, points_row, row, strict=True))[5:]:
            scale = points_by_title.get(title, float(new_points)) / 100 if cell.endswith("%") else 1
            grades[row[3], title] = round(scale * float(cell.removesuffix("%")), 5) if cell else None
    return grades


def import_into_moodle(text, heading, maximum):
    """Nothing is scaled, a value above the maximum aborts the import, and an empty cell erases."""
    grades = dict.fromkeys(("ann", "bob", "cat"), EARLIER_GRADE)
    for row in parse_csv(text):
        grades[row["Username"]] = float(row[heading]) if row[heading] else None
        if (grades[row["Username"]] or 0) > maximum:
            return "aborted"
    return grades


def export_file(admin_cli, name, scope="--course term"):
    return admin_cli.run(f"export {name} {scope}").stdout


def add_scored_course(site):
    """`course` is out of 10 points. In it `ann` has 95.5 marks, `bob` has 0 and `cat` has no submission."""
    site.save_challenge(make_members_challenge_toml('course = "term"\npoints = 10'))
    AdminCli(site).enrol(ROSTER, "--course term")
    make_user_client(site, "ann").score(make_wall_follower())
    make_user_client(site, "bob").score(make_spinning_agent())


@pytest.fixture(autouse=True)
def scored_course(site):
    populate_site(site, add_scored_course)


@pytest.mark.parametrize(("points_by_title", "expected"), [({"Course": 10}, 9.55), ({"Course": 40}, 38.2), ({}, 9.55)])
def test_canvas_gets_the_right_share_of_any_assignments_points(admin_cli, points_by_title, expected):
    grades = import_into_canvas(export_file(admin_cli, "canvas"), points_by_title)
    assert grades == {("ann", "Course"): expected, ("bob", "Course"): 0, ("cat", "Course"): 0}


def test_moodle_gets_points(admin_cli):
    text = export_file(admin_cli, "moodle")
    assert import_into_moodle(text, "Course (out of 10)", maximum=10) == {"ann": 9.55, "bob": 0, "cat": 0}


def test_moodle_rejects_points_above_a_smaller_maximum(admin_cli):
    text = export_file(admin_cli, "moodle")
    assert import_into_moodle(text, "Course (out of 10)", maximum=5) == "aborted"


def test_points_do_not_change_the_total(admin_cli):
    assert admin_cli.get_grades("course_marks", "course_points", "total", of="--course term")["ann"] == (
        95.5,
        9.55,
        95.5,
    )


def test_full_marks_are_never_rounded_above_the_points(site, admin_cli):
    site.save_challenge(make_members_challenge_toml('course = "term"\npoints = 6.666666\nfull_marks = 0.9'))
    assert import_into_moodle(export_file(admin_cli, "moodle"), "Course (out of 6.666666)", 6.666666)["ann"] == 6.666666


@pytest.mark.parametrize("cause", ["not yet due", "being scored"])
def test_an_unknown_mark_leaves_the_earlier_grade(site, admin_cli, cause):
    site.save_challenge(make_members_challenge_toml('course = "term"\ndeadline = 2001-01-01', "missed"))
    if cause == "not yet due":
        site.save_challenge(make_members_challenge_toml('course = "term"\npoints = 10\ndeadline = 2999-01-01'))
    else:
        make_user_client(site, "cat").upload(make_wall_follower("cat"))
    expected = {"ann": 9.55, "bob": 0, "cat": EARLIER_GRADE}
    canvas, moodle = (export_file(admin_cli, name, "--challenge course") for name in ("canvas", "moodle"))
    assert import_into_canvas(canvas, {"Course": 10}) == {(name, "Course"): grade for name, grade in expected.items()}
    assert import_into_moodle(moodle, "Course (out of 10)", maximum=10) == expected
    assert all("Left out: 1 student without a mark yet" in text for text in (canvas, moodle))

    canvas, moodle = (export_file(admin_cli, name) for name in ("canvas", "moodle"))
    grades = import_into_canvas(canvas, {"Course": 10, "Missed": 10})
    assert {(title, grade) for (_, title), grade in grades.items()} == {("Course", EARLIER_GRADE), ("Missed", 0)}
    assert list(parse_csv(moodle)[0])[4:] == ["Missed", "Note"]
    assert all("Left out: course" in text for text in (canvas, moodle))


def test_no_name_id_or_title_makes_an_importer_read_another_row_or_column(site, admin_cli):
    site.save_challenge(make_members_challenge_toml('course = "term"').replace('"Course"', '"ID"'))
    admin = site.add_user("admin", "admin")
    for name, student_id, full_name in (("bob", "1", "Ann Lee"), ("cat", "3", "Points Possible")):
        address = f"/admin/courses/term/people/{get_user_id(site, name)}"
        apply_preview(admin, admin.post_form(address, name=name, email="", student_id=student_id, full_name=full_name))
    rows = parse_csv(export_file(admin_cli, "canvas"))[1:]
    assert [(row["Student"], row["SIS User ID"], row["course"]) for row in rows] == [
        ("Ann Lee (ann)", "", "95.5%"),
        ("Ann Lee (bob)", "", "0%"),
        ("points possible", "3", "0%"),
    ]
    assert [row["ID number"] for row in parse_csv(export_file(admin_cli, "moodle"))] == ["(none)", "(none)", "3"]


def test_only_a_courses_moodle_file_has_a_total(admin_cli):
    headers = [
        parse_csv(export_file(admin_cli, "moodle", scope))[0] for scope in ("--course term", "--challenge course")
    ]
    assert ["Total" in header for header in headers] == [True, False]
