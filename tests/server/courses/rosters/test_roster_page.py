"""The import page and the CLI, on unreadable files and on LMS exports."""

import html
import io
import os
from pathlib import Path

import pytest
from server_organiser import apply_preview, parse_form_fields

PAGE = "/admin/challenges/course/roster"
UNREADABLE_FILES = {
    "empty": (b"", "The roster is empty"),
    "unclosed quote": (b'username,name\na,"A\nb,B\n', "Line 2 of the roster opens a quotation mark"),
    "binary": (bytes(range(129, 256)) + b"\x81\x8d\x00\xd8", "not a text file"),
    "truncated xlsx": (b"PK\x03\x04\x14\x00", "not a readable .xlsx workbook"),
    "xls": (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(600), "Save it as .xlsx"),
}


@pytest.fixture
def admin(site):
    return site.add_user("admin", "admin")


def upload_roster(admin, content, **fields):
    return admin.post_form(PAGE, roster=(io.BytesIO(content), "roster"), **fields)


@pytest.mark.parametrize(("content", "message"), UNREADABLE_FILES.values(), ids=UNREADABLE_FILES)
def test_an_unreadable_file_gives_its_cause_in_both_interfaces(admin, admin_cli, content, message):
    page = upload_roster(admin, content)
    assert (page.status_code, message in page.text, 'type="file"' in page.text) == (400, True, True)
    assert message in admin_cli.run_rejected(admin_cli.make_import_command(content))


@pytest.mark.parametrize("encoding", ["utf_8", "utf_16", "hex", "nonsense"])
def test_a_wrong_encoding_can_be_changed_on_the_page(admin, admin_cli, encoding):
    page = upload_roster(admin, "username,name\na,Świt\n".encode("cp1250") + b"\n", encoding=encoding)
    assert page.status_code == 400
    fields = {name: value for name, value in parse_form_fields(page).items() if name != "roster"}
    apply_preview(admin, admin.post_form(PAGE, **fields | {"encoding": "cp1250"}))
    assert admin_cli.get_grades("full_name") == {"a": "Świt"}


def get_expected_rows(names, student_ids, teams):
    return dict(zip(names, zip(student_ids, teams, strict=True), strict=True))


EMAILS = [f"s{number}@example.org" for number in range(1, 5)]
NUMBERS = ["1001", "1002", "1003", "1004"]
EXPECTED_ROWS = {
    "blackboard-groups.csv": get_expected_rows(["s1", "s2"], ["M1001", "M1002"], ["Team_1"] * 2),
    "canvas-grades.csv": get_expected_rows(["s1", "s2"], ["U1001", "U1002"], ["s1", "s2"]),
    "canvas-groups.csv": get_expected_rows(["s1", "s2"], ["U1001", "U1002"], ["Tide"] * 2),
    "gradescope.csv": {EMAILS[0]: ("1001", "s1")},
    "moodle-german.csv": {EMAILS[0]: ("1001", "T1")},
    "moodle-participants.csv": get_expected_rows(EMAILS, NUMBERS, ["Team 1", "Team 1", "s3", "s4"]),
    "moodle-worksheet.csv": get_expected_rows(EMAILS[:2], ["", ""], ["s1", "s2"]),
    "spreadsheet.xlsx": get_expected_rows(["ana", "bob", "cleo", "dan"], NUMBERS, ["Team 1"] * 2 + ["Team 2"] * 2),
    "typed-teams.csv": get_expected_rows(["s1", "s2", "s3", "s4", "s5"], [""] * 5, ["1", "1", "s3", "s4", "s5"]),
    "unclosed-quote.csv": {},
    "windows-1250.csv": {"s1": ("", "s1")},
}
GERMAN_COLUMNS = {"email": "E-Mail-Adresse", "student_id": "ID-Nummer", "team": "Gruppen"}
# By file: a text of the first response, and the answer to it as form fields and as options.
FIRST_RESPONSES = {
    "gradescope.csv": ("staff@example.org has the role Instructor", {}, ""),
    "moodle-german.csv": (
        "Match them by hand",
        {f"column.{field}": heading for field, heading in GERMAN_COLUMNS.items()},
        " ".join(f"--column {field}={heading}" for field, heading in GERMAN_COLUMNS.items()),
    ),
    "moodle-participants.csv": ("Say which of them are teams", {"team_groups": "Team 1"}, "--teams 'Team *'"),
    "unclosed-quote.csv": ("Line 2 of the roster opens a quotation mark", {}, ""),
    "windows-1250.csv": ("is read as cp1252", {"encoding": "cp1250"}, "--encoding windows-1250"),
}
SAMPLE_DIRECTORY = os.environ.get("GRIDARENA_TEST_ROSTERS")
SAMPLES = sorted(path for path in Path(SAMPLE_DIRECTORY).iterdir() if path.suffix != ".md") if SAMPLE_DIRECTORY else []


@pytest.mark.skipif(not SAMPLE_DIRECTORY, reason="GRIDARENA_TEST_ROSTERS is not set")
@pytest.mark.parametrize("interface", ["page", "command line"])
@pytest.mark.parametrize("path", SAMPLES, ids=lambda path: path.name)
def test_an_lms_export_gives_the_expected_users(admin, admin_cli, path, interface):
    message, fields, options = FIRST_RESPONSES.get(path.name, ("Columns used", {}, ""))
    content, expected = path.read_bytes(), EXPECTED_ROWS[path.name]
    if interface == "page":
        page = upload_roster(admin, content)
        first_response = html.unescape(page.text)
        if expected:
            apply_preview(admin, admin.post_form(PAGE, **parse_form_fields(page) | fields))
    elif options or not expected:
        first_response = admin_cli.run_rejected(admin_cli.make_import_command(content))
        if expected:
            admin_cli.enrol(content, f"--challenge course {options}")
    else:
        first_response = admin_cli.run(admin_cli.make_import_command(content)).output
    assert message in first_response
    assert admin_cli.get_grades("student_id", "team") == expected
    if path.name == "windows-1250.csv":
        assert admin_cli.get_grades("full_name") == {"s1": "Łódź Świt"}
