"""Parses the rows of a sheet into roster entries."""

import codecs
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from gridarena.server.accounts.details import UserDetails, validate_details
from gridarena.server.courses.plan import Plan
from gridarena.server.courses.rosters.spreadsheets import FIELDS, SINGLE_TEAM_HEADINGS, Sheet, strip_punctuation
from gridarena.server.errors import ApiError
from gridarena.server.text import normalize_name, validate_name

MAX_ROSTER_ENTRIES = 10_000
_NON_STUDENT_LABELS = {"points possible", "student, test", "test student", "total", "totals"}
_NULL_VALUES = {"", "na", "none", "null", "nan", "tbd", "tba"}
_NO_TEAM_VALUES = {"defaultgroup", "nogroup", "nogroups", "noteam", "unassigned", "alone", "solo", "individual"}
_FORMULA_ERRORS = {"#REF!", "#VALUE!", "#NAME?", "#DIV/0!", "#NUM!", "#SPILL!"}
_GROUPED_DIGITS = re.compile(r"\d{1,3}([,.' ]\d{3})+")
_STAFF = re.compile(r"\b(instructor|teacher|ta|assistant|tutor|reader|grader|observer|designer|manager|staff)\b")


@dataclass(frozen=True)
class RosterEntry:
    line: int
    details: UserDetails
    """A field that the file omits is empty."""
    team: str | None
    """Empty for a solo team, and None if the file has no team column."""
    alias: str
    user_id: int | None = None
    """The account, if an LMS has identified it before."""
    default_name: str = ""
    """The user name of a new account, if `details` has no user name and no email."""


@dataclass(frozen=True)
class Roster:
    entries: list[RosterEntry]
    diagnostics: Plan
    """The notes and warnings from parsing."""
    is_from_lms: bool = False
    """Students may have edited their details, so these match only accounts on the roster. Nobody needs a password."""


def parse_roster(sheet: Sheet, team_groups: Sequence[str] = ()) -> Roster:
    """Parse `sheet`. If a cell lists several groups, `team_groups` has the names or glob patterns of the teams."""
    if not sheet.columns.keys() & {"username", "email", "student_id"}:
        raise ApiError(
            f"The roster has no column that is known to hold a user name or an email. Its headings are: "
            f"{', '.join(sheet.headings)[:500]}. Match them by hand (on the command line, --column email=HEADING)."
        )
    _describe_sheet(sheet, plan := Plan())
    entries = []
    for line, row in sheet.rows:
        cells = {field: sheet.get_cell(row, field) for field in FIELDS}
        if not any(cells.values()):
            continue
        if reason := _get_skip_reason(row, cells):
            plan.notes.append(f"Line {line} is left out: {reason}")
            continue
        try:
            if any(map(str.strip, row[len(sheet.headings) :])):
                raise ApiError("It has more cells than there are headings. Quote any cell that contains a comma.")
            entries.append(_parse_entry(line, cells, "team" in sheet.columns))
        except ApiError as error:
            raise ApiError(f"Line {line} of the roster: {error}") from None
    if groups := list_groups(sheet):
        entries = _choose_teams(entries, groups, team_groups)
    entries = _remove_duplicates(entries)
    if not 1 <= len(entries) <= MAX_ROSTER_ENTRIES:
        raise ApiError(f"The roster lists {len(entries):,} people. It must list 1 to {MAX_ROSTER_ENTRIES:,}.")
    if grouped := [entry for entry in entries if _GROUPED_DIGITS.fullmatch(entry.details.student_id)]:
        plan.warnings.append(
            f"Line {grouped[0].line} has the student ID {grouped[0].details.student_id}, which is stored as written. "
            "If a spreadsheet added the thousands separators, format that column as text and import the file again."
        )
    return Roster(entries, plan)


def _describe_sheet(sheet: Sheet, plan: Plan) -> None:
    used = [f"{sheet.headings[index]} ({FIELDS[field]})" for field, index in sheet.columns.items()]
    plan.notes.append(f"Columns used: {', '.join(used)}")
    if sheet.ignored_headings:
        plan.notes.append(f"Columns ignored: {', '.join(sheet.ignored_headings)}")
    for field, pattern in (("team", r"team|group"), ("email", r"mail")):
        similar = [heading for heading in sheet.ignored_headings if re.search(pattern, strip_punctuation(heading))]
        if similar and field not in sheet.columns:
            plan.warnings.append(
                f"The column {similar[0]} is ignored. If it holds each person's {field}, match it by hand "
                f'(on the command line, --column "{field}={similar[0]}").'
            )
    if sheet.workbook:
        plan.notes.append(f"The worksheet {sheet.workbook.title} is read")
        if sheet.workbook.other_titles:
            plan.warnings.append(
                f"These worksheets are ignored: {', '.join(sheet.workbook.other_titles)}. "
                "To import one of them, select it and save the file again."
            )
    if sheet.encoding is None:
        return
    encoding = codecs.lookup(sheet.encoding).name
    if sheet.is_encoding_certain:
        plan.notes.append(f"The file is read as {encoding}")
        return
    accented = [cell for _, row in sheet.rows for cell in row if not cell.isascii()]
    plan.warnings.append(
        f"The file does not say how it is encoded, and is read as {encoding}, which gives: "
        f"{'; '.join(accented[:5] or sheet.headings)}. If that is garbled, choose another encoding "
        "(on the command line, --encoding windows-1250, for example)."
    )


def _get_skip_reason(row: list[str], cells: dict[str, str]) -> str | None:
    for label in (next(filter(None, map(str.strip, row))), cells["full_name"]):
        if normalize_name(label) in _NON_STUDENT_LABELS and "@" not in cells["email"]:
            return f"{label} is not a person"
    role = normalize_name(cells["role"])
    if _STAFF.search(role) and "student" not in role:
        return f"{cells['username'] or cells['email']} has the role {cells['role']}"
    return None


def _parse_entry(line: int, cells: dict[str, str], has_teams: bool) -> RosterEntry:
    def get_value(field: str, null_values: set[str] = _NULL_VALUES) -> str:
        text = cells[field]
        return "" if text.isascii() and strip_punctuation(text) in null_values else text.strip("\N{EN DASH}\N{EM DASH}")

    if errors := _FORMULA_ERRORS.intersection(cells.values()):
        raise ApiError(f"It has the spreadsheet error {min(errors)}. Correct that cell's formula.")
    # Brightspace puts # before a user name or a number, and a spreadsheet may put .0 after one.
    name = cells["username"].removeprefix("#")
    student_id = unicodedata.normalize("NFKC", get_value("student_id")).removeprefix("#").removesuffix(".0")
    if not (name or get_value("email") or student_id):
        raise ApiError("It has no user name or email. Fill one in, or delete the line.")
    if name and (" " in name or not any(map(str.isalnum, name))):
        raise ApiError(f"It has {name!r} where a user name belongs. Fix or delete the line.")
    if re.fullmatch(r"\d([.,]\d+)?E\+\d+", student_id, re.IGNORECASE):
        raise ApiError(f"A spreadsheet has rounded its student ID to {student_id}. Format that column as text.")
    full_name = cells["full_name"] or f"{cells['first_name']} {cells['last_name']}".strip()
    team, alias = re.sub(r"^(\d+)\.0$", r"\1", get_value("team", _NULL_VALUES | _NO_TEAM_VALUES)), get_value("alias")
    details = validate_details(name, get_value("email"), student_id, full_name)
    return RosterEntry(line, details, team if has_teams else None, alias and validate_name(alias, "An alias", 60))


def list_groups(sheet: Sheet) -> list[str]:
    """Return all groups if any row has several. Moodle lists a student's lab, tutorial and team in one cell."""
    if "team" not in sheet.columns or strip_punctuation(sheet.headings[sheet.columns["team"]]) in SINGLE_TEAM_HEADINGS:
        return []
    listed = [_split_groups(sheet.get_cell(row, "team")) for _, row in sheet.rows]
    return sorted({group for groups in listed for group in groups}) if any(len(row) > 1 for row in listed) else []


def _split_groups(cell: str) -> list[str]:
    return [group.strip() for group in cell.split(",") if group.strip()]


def _choose_teams(entries: list[RosterEntry], groups: list[str], patterns: Sequence[str]) -> list[RosterEntry]:
    keys = {normalize_name(pattern) for pattern in patterns}
    group_keys = {group: normalize_name(group) for group in groups}
    chosen = {group for group, key in group_keys.items() if key in keys or any(fnmatchcase(key, glob) for glob in keys)}
    if not chosen:
        raise ApiError(
            f"The roster puts people in several groups: {', '.join(groups)[:500]}. Say which of them are teams "
            '(on the command line, --teams "Team *", for example), or leave the column out (--column team=).'
        )
    assigned = []
    for entry in entries:
        teams = [group for group in _split_groups(entry.team or "") if group in chosen]
        if len(teams) > 1:
            raise ApiError(f"Line {entry.line} of the roster is in two teams, {teams[0]} and {teams[1]}. Choose one.")
        assigned.append(replace(entry, team=teams[0] if teams else ""))
    return assigned


def _remove_duplicates(entries: list[RosterEntry]) -> list[RosterEntry]:
    """Two entries with one user name are two users if their student IDs or emails differ."""
    first_by_key: dict[tuple[str, str], RosterEntry] = {}
    unique = []
    for entry in entries:
        details = entry.details.normalize()
        keys = [("student ID", details.student_id), ("email", details.email), ("user name", details.name)]
        label, value = next((key for key in keys if key[1] and key in first_by_key), ("", ""))
        first = first_by_key[label, value] if label else entry
        is_distinct = (first.details.student_id and entry.details.student_id) or (first.details.email and details.email)
        is_same_team = normalize_name(first.team or "") == normalize_name(entry.team or "")
        if not label or (label == "user name" and is_distinct):
            unique.append(entry)
            first_by_key |= {key: entry for key in keys if key not in first_by_key}
        elif first.details.normalize() != details or not is_same_team:
            raise ApiError(
                f"Lines {first.line} and {entry.line} of the roster have one {label}, {value}, "
                "but disagree about the rest. Correct or delete one."
            )
    return unique
