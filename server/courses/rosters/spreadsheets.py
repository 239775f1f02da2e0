"""Reads a CSV or .xlsx file as rows of text, and maps its headings to roster fields."""

import csv
import io
import re
import warnings
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from gridarena.server.errors import ApiError, PayloadTooLarge
from gridarena.server.text import decode_text, is_email, normalize_line, normalize_name

if TYPE_CHECKING:
    from openpyxl.cell.cell import Cell, MergedCell
    from openpyxl.worksheet.worksheet import Worksheet

FIELDS = {
    "username": "User name",
    "email": "Email",
    "student_id": "Student ID",
    "full_name": "Full name",
    "first_name": "First name",
    "last_name": "Last name",
    "team": "Team",
    "alias": "Alias",
    "role": "Role",
}
SINGLE_TEAM_HEADINGS = (
    *("team", "teamname", "teamnumber", "teamno", "projectteam", "projectgroup"),
    *("group", "groupname", "groupnumber", "groupno", "groupcode", "teamid"),
)
"""Headings under which a cell names one team. Under any other, it may list several groups."""
# Each field's headings, without case, spaces or punctuation. The first one present is used.
_HEADINGS = {
    "username": ("username", "login", "loginid", "sisloginid", "netid", "user", "userid"),
    "email": ("email", "emailaddress", "mail", "studentemail", "primaryemail"),
    "student_id": ("studentid", "studentnumber", "idnumber", "sid", "orgdefinedid", "sisuserid", "id"),
    "full_name": ("fullname", "name", "student", "studentname"),
    "first_name": ("firstname", "givenname", "forename"),
    "last_name": ("lastname", "surname", "familyname"),
    "team": (*SINGLE_TEAM_HEADINGS, "groups"),
    "alias": ("alias", "displayname", "nickname"),
    "role": ("role", "roles"),
}
_MAX_HEADING_SEARCH_ROWS = 100
_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
"""The magic bytes of zip archives (.xlsx, .ods, .numbers) and compound files (.xls, encrypted .xlsx)."""
MAX_UNPACKED_BYTES = 10_000_000
MAX_CELL_COUNT = 500_000
_MAX_EXACT_NUMBER = 10**15
"""Spreadsheet programs keep 15 significant digits."""
# openpyxl creates an object for every cell of such a range while it loads the file.
_EXPANDED_RANGE = re.compile(rb"""<(?:\w+:)?(?:mergeCell|hyperlink)\b[^<>]*?\bref=["']([^"'<>]+)""")
_REMEDY = "Copy the roster's cells into a new workbook, or save the sheet as CSV UTF-8."
Rows = list[tuple[int, list[str]]]
"""(line number, cells) for each row."""


class Workbook(NamedTuple):
    title: str
    """The title of the worksheet that was read."""
    other_titles: list[str]
    """The titles of the other visible, non-empty worksheets."""
    rows: list[list[str]]


@dataclass(frozen=True)
class Sheet:
    encoding: str | None
    """None for a workbook."""
    is_encoding_certain: bool
    workbook: Workbook | None
    headings: list[str]
    columns: dict[str, int]
    rows: Rows

    def get_cell(self, row: list[str], field: str) -> str:
        index = self.columns.get(field, len(row))
        return normalize_line(row[index]) if index < len(row) else ""

    @property
    def ignored_headings(self) -> list[str]:
        used_indices = self.columns.values()
        return [heading for index, heading in enumerate(self.headings) if heading and index not in used_indices]


def open_sheet(content: bytes, encoding: str | None = None, heading_overrides: Mapping[str, str] = {}) -> Sheet:
    """Read `content`. `heading_overrides` maps a field to its heading, or to "" to ignore the field."""
    if unknown := heading_overrides.keys() - FIELDS.keys():
        raise ApiError(f"A roster has no field {min(unknown)!r}. Choose from {', '.join(FIELDS)}.")
    workbook = _read_workbook(content) if content.startswith(_WORKBOOK_SIGNATURES) else None
    if workbook:
        used_encoding, is_certain, rows = None, True, list(enumerate(workbook.rows, 1))
        _, heading_index = _find_headings({"": rows[:_MAX_HEADING_SEARCH_ROWS]})
    else:
        text, used_encoding = decode_text(content, encoding)
        is_certain = bool(encoding) or used_encoding.startswith("utf") or text.isascii()
        first_rows = {separator: _parse_csv(text, separator, _MAX_HEADING_SEARCH_ROWS) for separator in ",;\t|"}
        separator, heading_index = _find_headings(first_rows)
        rows = _parse_csv(text, separator)
        _check_quotes(rows, separator)
    headings = [normalize_line(cell) for cell in rows[heading_index][1]]
    overrides = {field: _get_column_index(headings, heading) for field, heading in heading_overrides.items() if heading}
    columns = {
        field: index
        for field, index in _match_known_columns(headings).items()
        if field not in heading_overrides and index not in overrides.values()
    }
    data_rows = [row for row in rows[heading_index + 1 :] if row[1] != rows[heading_index][1]]
    return Sheet(used_encoding, is_certain, workbook, headings, columns | overrides, data_rows)


def strip_punctuation(heading: str) -> str:
    return re.sub(r"[\W_]", "", normalize_name(heading))


def _find_headings(rows_by_separator: Mapping[str, Rows]) -> tuple[str, int]:
    """Return the separator and the index of the row with the most known headings, or else with the most cells."""
    ranks = {
        (separator, index): (len(_match_known_columns(row)), 0) if _has_headings([row]) else (0, sum(map(bool, row)))
        for separator, rows in rows_by_separator.items()
        for index, (_, row) in enumerate(rows)
        if any(row)
    }
    if not ranks:
        raise ApiError("The roster is empty. It needs a row of headings, and a row for each person.")
    return max(ranks, key=ranks.__getitem__)


def _has_headings(rows: list[list[str]]) -> bool:
    """Return whether one of the first `rows` has known headings that identify a user."""
    return any(
        fields & {"username", "email"} or ("student_id" in fields and len(fields) > 1)
        for fields in (_match_known_columns(row).keys() for row in rows[:_MAX_HEADING_SEARCH_ROWS])
    )


def _match_known_columns(row: list[str]) -> dict[str, int]:
    headings = [strip_punctuation(cell) for cell in row]
    # In Canvas's files `ID` is Canvas's own number, and `user_id` is the student ID.
    if "sisloginid" in headings:
        headings = ["" if heading == "id" else heading for heading in headings]
    if "canvasuserid" in headings:
        headings = ["sisuserid" if heading == "userid" else heading for heading in headings]
    return {
        field: headings.index(found[0])
        for field, known in _HEADINGS.items()
        if (found := [heading for heading in known if heading in headings])
    }


def _get_column_index(headings: list[str], requested: str) -> int:
    keys = [normalize_name(heading) for heading in headings]
    if normalize_name(requested) not in keys:
        raise ApiError(f"The roster has no column {requested!r}. Its headings are: {', '.join(headings)}.")
    if is_email(requested):
        raise ApiError(f"{requested} looks like a person, not a heading. Put a row of headings above it in the roster.")
    return keys.index(normalize_name(requested))


def _parse_csv(text: str, separator: str, max_rows: int | None = None) -> Rows:
    """The last row is empty, unless a quotation mark is unclosed."""
    reader = csv.reader(io.StringIO(f"{text}\n\n", newline=""), delimiter=separator, skipinitialspace=True)
    rows, line = [], 1
    try:
        for row in reader:
            rows.append((line, row))
            line = reader.line_num + 1
            if len(rows) == max_rows:
                break
    except csv.Error as error:
        if max_rows is None:
            raise ApiError(f"Line {line} of the roster is not CSV: {error}. Is a quotation mark left open?") from None
    return rows


def _check_quotes(rows: Rows, separator: str) -> None:
    """Reject an unclosed quotation mark, which would merge the following rows into one cell."""
    for line, row in rows:
        next_lines = [rest for cell in row if "\n" in cell or "\r" in cell for rest in cell.splitlines()[1:]]
        if any(rest.count(separator) >= len(row) - 1 for rest in next_lines) or (row and line == rows[-1][0]):
            raise ApiError(f'Line {line} of the roster opens a quotation mark (") and does not close it.')


def _read_workbook(content: bytes) -> Workbook:
    """Read the active worksheet or, if it has no known headings, the first visible one that has."""
    from openpyxl import load_workbook  # Slow to import, and most rosters are CSV.

    try:
        _check_size(content)
        with warnings.catch_warnings(action="ignore"):  # About styles and extensions, which a roster does not need.
            values, formulas = (load_workbook(io.BytesIO(content), data_only=flag) for flag in (True, False))
        sheets = [sheet for sheet in values.worksheets if sheet.sheet_state == "visible"]
        sheets.sort(key=lambda sheet: sheet is not values.active)
        default_sheet = sheets[0]
    except ApiError:
        raise
    except Exception:  # openpyxl passes on any error of zipfile, zlib or the XML parser, and has no base class.
        raise ApiError(
            "The roster is not a readable .xlsx workbook. It may be damaged, encrypted, or an .xls, .ods or .numbers "
            "file. Save it as .xlsx without a password, or as CSV UTF-8."
        ) from None
    _check_cell_count(sum(sheet.max_row * sheet.max_column for sheet in sheets))
    selected = next((sheet for sheet in sheets if _has_headings(_read_rows(sheet))), default_sheet)
    _check_formula_results(selected, formulas[selected.title])
    other_titles = [sheet.title for sheet in sheets if sheet is not selected and sheet.max_row > 1]
    return Workbook(selected.title, other_titles, _read_rows(selected))


def _check_size(content: bytes) -> None:
    from openpyxl.worksheet.cell_range import CellRange

    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        unpacked_bytes = sum(entry.file_size for entry in archive.infolist())
        if unpacked_bytes > MAX_UNPACKED_BYTES:
            raise PayloadTooLarge(
                f"The roster unpacks to {unpacked_bytes:,} bytes, and the limit is {MAX_UNPACKED_BYTES:,}. {_REMEDY}"
            )
        references = [found for entry in archive.infolist() for found in _EXPANDED_RANGE.findall(archive.read(entry))]
    sizes = (CellRange(reference.decode()).size for reference in references)
    _check_cell_count(sum(size["rows"] * size["columns"] for size in sizes))


def _check_cell_count(cell_count: int) -> None:
    if cell_count > MAX_CELL_COUNT:
        raise PayloadTooLarge(f"The roster spans {cell_count:,} cells, and the limit is {MAX_CELL_COUNT:,}. {_REMEDY}")


def _check_formula_results(values: Worksheet, formulas: Worksheet) -> None:
    for row in values.iter_rows():
        for cell in row:
            if cell.value is None and cell.data_type == "n" and formulas[cell.coordinate].data_type == "f":
                raise ApiError(
                    f"Cell {cell.coordinate} of the roster has a formula without a stored result. "
                    "Open the file in a spreadsheet program and save it again."
                )


def _read_rows(values: Worksheet) -> list[list[str]]:
    rows = [[_format_cell(cell) for cell in row] for row in values.iter_rows(min_row=1, min_col=1)]
    # A team's name is often one cell, merged down over its members' rows.
    for merged in values.merged_cells.ranges:
        for row_values in rows[merged.min_row : merged.max_row]:
            row_values[merged.min_col - 1] = rows[merged.min_row - 1][merged.min_col - 1]
    return rows


def _format_cell(cell: Cell | MergedCell) -> str:
    value = cell.value
    if isinstance(value, bool) or not isinstance(value, int | float):
        return "" if value is None else str(value)
    if abs(value) >= _MAX_EXACT_NUMBER:
        return f"{value:E}"
    width = len(cell.number_format) if set(cell.number_format) == {"0"} else 0  # A format such as 000000 pads IDs.
    return f"{value:.15g}".zfill(width)
