"""Rosters saved as .xlsx workbooks."""

import io
import random
import zipfile

import pytest
from openpyxl import Workbook

from gridarena.server.courses.rosters.parsing import parse_roster
from gridarena.server.courses.rosters.spreadsheets import open_sheet
from gridarena.server.errors import ApiError, PayloadTooLarge

ROWS = [["Class list"], [], ["Username", "Student ID", "Team"], ["a", 1001, 7], ["b", "0042", 7.0], ["c", 3.0, None]]
EXPECTED = [(4, "a", "1001", "7"), (5, "b", "0042", "7"), (6, "c", "3", "")]


@pytest.fixture
def workbook():
    workbook = Workbook()
    for row in ROWS:
        workbook.active.append(row)
    return workbook


def save_workbook(workbook):
    workbook.save(buffer := io.BytesIO())
    return buffer.getvalue()


def replace_worksheet_xml(content, old, new):
    with zipfile.ZipFile(io.BytesIO(content)) as source, zipfile.ZipFile(buffer := io.BytesIO(), "w") as target:
        assert old in source.read("xl/worksheets/sheet1.xml")
        for entry in source.infolist():
            data = source.read(entry)
            target.writestr(entry, data.replace(old, new) if "worksheets/" in entry.filename else data)
    return buffer.getvalue()


def read_entries(content):
    entries = parse_roster(open_sheet(content)).entries
    return [(entry.line, entry.details.name, entry.details.student_id, entry.team) for entry in entries]


def test_numbers_are_read_as_displayed(workbook):
    assert read_entries(save_workbook(workbook)) == EXPECTED
    workbook.active["B4"].number_format = "000000"
    assert read_entries(save_workbook(workbook))[0][2] == "001001"


def test_a_team_cell_merged_over_several_rows_applies_to_each(workbook):
    workbook.active.merge_cells("A1:C1")
    workbook.active.merge_cells("C4:C5")
    assert read_entries(save_workbook(workbook)) == EXPECTED


def test_the_active_worksheet_is_read_with_a_warning_about_the_others(workbook):
    workbook.create_sheet("Empty")
    assert parse_roster(open_sheet(save_workbook(workbook))).diagnostics.warnings == []
    workbook.active = second = workbook.create_sheet("Spring")
    for row in (["username"], ["z"]):
        second.append(row)
    roster = parse_roster(open_sheet(save_workbook(workbook)))
    assert [entry.details.name for entry in roster.entries] == ["z"]
    assert "These worksheets are ignored: Sheet." in roster.diagnostics.warnings[0]


def test_an_active_worksheet_without_headings_is_skipped(workbook):
    workbook.active = notes = workbook.create_sheet("Notes", 0)
    notes.append(["Ask the office for updates", "=1+1"])
    assert read_entries(save_workbook(workbook)) == EXPECTED


def test_a_formula_requires_a_stored_result(workbook):
    workbook.active["C4"] = "=3+4"
    content = save_workbook(workbook)
    with pytest.raises(ApiError, match=r"Cell C4 .* formula without a stored result"):
        read_entries(content)
    assert read_entries(replace_worksheet_xml(content, b"</f><v />", b"</f><v>7</v>")) == EXPECTED
    empty_text = replace_worksheet_xml(content, b'<c r="C4">', b'<c r="C4" t="str">')
    assert read_entries(empty_text)[0][3] == ""


@pytest.mark.parametrize(
    ("cell", "value", "message"),
    [("B4", 12345678901234567, "Line 4 .* rounded its student ID"), ("C5", "#REF!", "Line 5 .* error #REF!")],
)
def test_a_value_that_the_spreadsheet_has_lost_is_rejected(workbook, cell, value, message):
    workbook.active[cell] = value
    with pytest.raises(ApiError, match=message):
        read_entries(save_workbook(workbook))


@pytest.mark.parametrize(
    ("new_xml", "message"),
    [
        (b"</sheetData>" + b" " * 10_000_000, "unpacks to"),
        (b'<row r="1048576"><c r="XFD1048576"><v>1</v></c></row></sheetData>', "spans 17,179,869,184 cells"),
        (b'</sheetData><mergeCells><mergeCell ref="A1:XFD1048576"/></mergeCells>', "spans 17,179,869,184 cells"),
    ],
    ids=["unpacked size", "a distant cell", "a merged range"],
)
def test_a_workbook_past_a_limit_is_rejected(workbook, new_xml, message):
    with pytest.raises(PayloadTooLarge, match=message):
        read_entries(replace_worksheet_xml(save_workbook(workbook), b"</sheetData>", new_xml))


def test_a_damaged_workbook_is_rejected_or_read_correctly(workbook):
    content, rng = save_workbook(workbook), random.Random(0)
    for _ in range(60):
        index = rng.randrange(4, len(content))
        damaged = content[:index] + rng.choice([b"", rng.randbytes(1) + content[index + 1 :]])
        try:
            assert read_entries(damaged) == EXPECTED
        except ApiError as error:
            assert "The roster" in str(error)
