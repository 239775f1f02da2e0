"""A course's gradebook, and the files that it is exported as."""

import csv

import pytest
from server_agents import make_wall_follower
from server_organiser import (
    AdminCli,
    apply_preview,
    make_members_challenge_toml,
    make_user_client,
    parse_csv,
    parse_form_fields,
)
from site_snapshots import populate_site

COURSE = "/admin/courses/term"
OMISSION = "Left out: later, where some students have no mark yet"
FIRST = 'course = "term"\nthresholds = { pass = 0.9 }\nzero_marks = 0.5'


def add_scored_course(site):
    """`a` has 0.955 in `course`, which is 91 marks. Nobody has handed in `missed`, and `later` is not yet due."""
    site.save_challenge(make_members_challenge_toml(FIRST))
    site.save_challenge(make_members_challenge_toml('course = "term"\nweight = 3\ndeadline = 2001-01-01', "missed"))
    later = make_members_challenge_toml('course = "term"\ndeadline = 2999-01-01', "later")
    site.save_challenge(later.replace('"Later"', '"Final Score (2)"'))
    AdminCli(site).enrol("username,name,sid,email\na,Émile Un,U1,a@example.org\nb,,,\n", "--course term")
    make_user_client(site, "a").score(make_wall_follower())


@pytest.fixture
def admin(site):
    populate_site(site, add_scored_course)
    return site.add_user("admin", "admin")


def read_export(admin, name):
    return list(csv.reader(admin.browser.get(f"{COURSE}/{name}.csv").data.decode("utf-8-sig").splitlines()))


def test_the_total_is_the_weighted_mean_of_what_is_due(admin_cli, admin):
    def get_marks():
        return admin_cli.get_grades(
            "course_marks", "course_grade", "missed_marks", "later_marks", "total", of="--course term"
        )

    assert get_marks() == {"a": (91, "pass", 0, None, 22.75), "b": (0, None, 0, None, 0)}
    page = admin.browser.get(f"{COURSE}/gradebook")
    assert "22.75" in page.text
    preview = admin.post_form(f"{COURSE}/weights", **parse_form_fields(page) | {"weight.missed": "0.3"})
    assert "term, a: total from 22.75 to 70" in preview.text
    apply_preview(admin, preview)
    assert get_marks()["a"][-1] == 70
    assert "weight: Input should be" in admin.post_form(f"{COURSE}/weights", **{"weight.missed": "-1"}).text


def test_canvas_export_has_the_layout_that_its_importer_reads(admin):
    assert read_export(admin, "canvas") == [
        ["Student", "ID", "SIS User ID", "SIS Login ID", "Section", "Course", "Missed"],
        [f"Points Possible ({OMISSION})", "", "", "", "", "100", "100"],
        ["Émile Un", "", "U1", "a", "", "91%", "0%"],
        ["b", "", "", "b", "", "0%", "0%"],
    ]


def test_moodle_export_has_the_layout_that_its_importer_reads(admin):
    assert read_export(admin, "moodle") == [
        ["ID number", "Email address", "Username", "Name", "Course", "Missed", "Total", "Note"],
        ["U1", "a@example.org", "a", "Émile Un", "91.0", "0.0", "22.75", OMISSION],
        ["(none)", "(none)", "b", "b", "0.0", "0.0", "0.0", OMISSION],
    ]


def test_a_non_ascii_gradebook_has_a_byte_order_mark(admin):
    for address in (f"{COURSE}/gradebook.csv", "/admin/challenges/course/gradebook.csv"):
        assert admin.browser.get(address).data.startswith(b"\xef\xbb\xbfusername,")


def test_a_gradebook_says_that_it_is_incomplete_until_the_last_run_has_ended(site, admin_cli, admin):
    site.save_challenge(make_members_challenge_toml(f"{FIRST}\nallow_code = false"))
    for private in (False, True):
        notes = admin_cli.get_grades("note")
        assert notes["a"] == "Incomplete: 1 team is still being scored. Still being scored"
        assert notes["b"] == "Incomplete: 1 team is still being scored. No scored submission"
        for name in ("gradebook", "canvas", "moodle"):
            response = admin.browser.get(f"{COURSE}/{name}.csv")
            assert ["Incomplete" in response.text, "incomplete" in response.headers["Content-Disposition"]] == [
                True,
                True,
            ]
        graded = parse_csv(admin.browser.get(f"{COURSE}/gradebook.csv").text)[0]
        assert (graded["course_marks"], graded["total"]) == ("", "")
        for page in (f"{COURSE}/gradebook", "/admin/challenges/course"):
            assert "badge incomplete" in admin.browser.get(page).text
        site.run_worker(private=private)
    assert admin_cli.get_grades("note", "grade")["a"] == (None, "pass")
    assert "ncomplete" not in admin.browser.get(f"{COURSE}/gradebook").text + str(read_export(admin, "canvas"))
