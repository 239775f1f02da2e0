"""Enrolment in a course or a challenge: by a roster, one user at a time, or by the join code."""

import base64
import binascii
from collections.abc import Sequence
from functools import partial
from typing import Any

from flask import redirect, render_template, request
from flask.typing import ResponseReturnValue
from wtforms import BooleanField, Form, SelectMultipleField, StringField

from gridarena.server.accounts import details
from gridarena.server.courses import enrolment
from gridarena.server.courses.courses import Scope
from gridarena.server.courses.permissions import Permissions
from gridarena.server.courses.plan import Plan
from gridarena.server.courses.rosters import importing, parsing, spreadsheets
from gridarena.server.errors import ApiError, PayloadTooLarge
from gridarena.server.reports import exports
from gridarena.server.reports.previews import preview_change
from gridarena.server.storage.models import User
from gridarena.server.web import context
from gridarena.server.web.admin.blueprint import get_scope_url, is_confirmed, is_harmless_or_confirmed, route_scopes
from gridarena.server.web.context import flash_outcome, get_db, require_user

_MAX_ROSTER_BYTES = 2_500_000
"""The preview's form resends the file in Base64, which must fit in MAX_CONTENT_LENGTH."""
_ENCODINGS = {
    "utf_8": "UTF-8",
    "utf_16": "UTF-16",
    "cp1252": "Western European (Windows-1252)",
    "cp1250": "Central European (Windows-1250)",
    "cp1251": "Cyrillic (Windows-1251)",
    "cp1253": "Greek (Windows-1253)",
    "cp1254": "Turkish (Windows-1254)",
    "cp1255": "Hebrew (Windows-1255)",
    "cp1256": "Arabic (Windows-1256)",
    "cp1257": "Baltic (Windows-1257)",
    "cp1258": "Vietnamese (Windows-1258)",
    "mac_roman": "Western European (Mac)",
    "gb18030": "Chinese, simplified (GB 18030)",
    "cp950": "Chinese, traditional (Big5)",
    "cp932": "Japanese (Shift JIS)",
    "cp949": "Korean (Windows-949)",
}


class RosterForm(Form):
    """The import options. The fields `column.FIELD` and `same.LINE` depend on the file, and are read by prefix."""

    saved = StringField(default="")
    encoding = StringField()
    shown_encoding = StringField()
    team_groups = SelectMultipleField(default=[])
    remove_missing = BooleanField("Remove the people who are missing from the file", false_values=())
    override = BooleanField("Let the file win over moves and removals made since the last import", false_values=())
    trust_names = BooleanField("Whoever joined by the code under a listed user name is that person", false_values=())

    def get_import_options(self) -> importing.ImportOptions:
        same = _get_prefixed_fields("same.").items()
        names = {int(line): name for line, name in same if name and line.isdecimal() and len(line) < 10}
        return importing.ImportOptions(names, self.trust_names.data, self.override.data, self.remove_missing.data)


@route_scopes("/roster", "POST")
def import_roster(scope: Scope) -> ResponseReturnValue:
    form = RosterForm(request.form)
    content = _read_roster_file(form.saved.data)
    form.saved.data = base64.urlsafe_b64encode(content).decode()
    headings = {field: text for field, text in _get_prefixed_fields("column.").items() if field in spreadsheets.FIELDS}
    if form.encoding.data != form.shown_encoding.data:
        headings = {}  # They were decoded with another encoding, and may not match any more.
    options = form.get_import_options()
    values: dict[str, Any] = {"form": form, "encodings": _ENCODINGS, "sheet": None, "groups": [], "preview": None}
    try:
        sheet = spreadsheets.open_sheet(content, form.encoding.data or None, headings)
        values |= {"sheet": sheet, "fields": spreadsheets.FIELDS, "groups": parsing.list_groups(sheet)}
        roster = parsing.parse_roster(sheet, form.team_groups.data)
        change = partial(importing.import_roster, get_db(), scope, roster, options, require_user())
        values["preview"] = preview = preview_change(get_db(), [scope], change, is_confirmed)
    except ApiError as error:
        return render_template("admin/roster.html", error=error, names_by_line={}, **values), error.status
    if preview.is_applied:
        return _render_links(preview.value.invitations, f"Enrolled {preview.value.user_count} people.")
    return render_template("admin/roster.html", error=None, names_by_line=options.user_names_by_line, **values)


def _read_roster_file(resent: str) -> bytes:
    """Return the uploaded file, or else the Base64 copy that the preview's form has resent."""
    try:
        upload = request.files.get("roster")
        content = upload.read() if upload else base64.urlsafe_b64decode(resent.encode())
    except binascii.Error:
        raise ApiError("The roster did not arrive whole. Choose the file again.") from None
    if len(content) > _MAX_ROSTER_BYTES:
        raise PayloadTooLarge(
            f"A roster may have {_MAX_ROSTER_BYTES / 1e6:g} MB. Delete the columns that are not needed."
        )
    return content


def _get_prefixed_fields(prefix: str) -> dict[str, str]:
    return {name.removeprefix(prefix): value for name, value in request.form.items() if name.startswith(prefix)}


@route_scopes("/people", "POST")
def enrol_user(scope: Scope) -> ResponseReturnValue:
    with flash_outcome():
        user_details = details.validate_details(*(request.form.get(name, "") for name in details.UserDetails._fields))
        change = partial(importing.import_single_user, get_db(), scope, user_details, require_user())
        preview = preview_change(get_db(), [scope], change, is_harmless_or_confirmed)
        if preview.is_applied:
            return _render_links(preview.value.invitations, "They are enrolled.")
        return render_template(
            "admin/preview.html", title="Add a person", preview=preview, back_url=get_scope_url(scope)
        )
    return redirect(get_scope_url(scope), 303)


@route_scopes("/links", "POST")
def create_password_links(scope: Scope) -> str:
    with get_db().begin_write():
        users = enrolment.list_enrolled_users(get_db(), scope)
        invitations = importing.invite_users(get_db(), users, Permissions(get_db(), require_user()), plan := Plan())
        get_db().log(scope, f"Made password links for {len(invitations)} people")
    return _render_links(invitations, "".join(f"{note}. " for note in plan.notes))


def _render_links(invitations: Sequence[tuple[User, str]], message: str) -> str:
    links = exports.build_invitation_table(context.get_public_url(), invitations)
    return render_template("admin/links.html", message=message, links=links)


@route_scopes("/join-code", "POST")
def set_join_code(scope: Scope) -> ResponseReturnValue:
    enrolment.set_join_code(get_db(), scope, enabled="enabled" in request.form)
    return redirect(get_scope_url(scope), 303)
