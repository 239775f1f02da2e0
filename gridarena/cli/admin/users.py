"""The admin commands for users: accounts, rosters, teams, extensions and personal data."""

import json
import sys
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import typer

from gridarena.cli.admin import common
from gridarena.cli.options import AsJson, Data, make_argument, parse_pairs
from gridarena.plugins.errors import GridArenaError

Name = Annotated[str, make_argument("NAME")]


def add_user(
    name: Name,
    role: Annotated[
        Literal["participant", "organiser", "admin"],
        typer.Option(metavar="ROLE", help="participant, organiser or admin."),
    ] = "participant",
    email: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="For signing in, also by single sign-on.")
    ] = None,
    challenge: Annotated[str | None, typer.Option(metavar="SLUG", help="Enrol them in this challenge.")] = None,
    course: Annotated[
        str | None, typer.Option(metavar="SLUG", help="Enrol them in this course, or put an organiser on its staff.")
    ] = None,
    data: Data = None,
    as_json: AsJson = False,
) -> None:
    """Add a user. Prints their API token and a link that sets their password."""
    with common.open_data_directory(data, may_create=True) as (app_context, db), db.begin_write():
        from gridarena.server.accounts import auth
        from gridarena.server.courses import courses, enrolment
        from gridarena.server.courses.plan import Plan
        from gridarena.server.reports import exports

        user = auth.add_user(db, name, role=role, email=email)
        if course and user.is_organiser:
            courses.add_staff(db, courses.get_course(db, course), user)
        elif challenge or course:
            enrolment.enrol_users(db, common.load_scope(db, challenge, course), [user], Plan())
        token = auth.issue_token(db, user, label="from add-user")
        link = exports.build_password_link(app_context.get_public_url(db), auth.create_password_link(db, user))
    text = f"Added {user.name}.\nAPI token:     {token}\nPassword link: {link}"
    print(json.dumps({"name": user.name, "token": token, "password_link": link}) if as_json else text)


def reset_password(name: Name, data: Data = None) -> None:
    """Reset a user's password. Revokes their sessions and tokens too, and prints a link that sets a new one."""
    with common.open_data_directory(data) as (app_context, db):
        from gridarena.server.accounts import auth
        from gridarena.server.reports import exports

        secret = auth.reset_password(db, auth.get_user(db, name))
        print(exports.build_password_link(app_context.get_public_url(db), secret))


def import_roster(
    file: common.File,
    challenge: common.ChallengeOrNone = None,
    course: common.CourseOrNone = None,
    encoding: Annotated[str | None, typer.Option(metavar="NAME", help="The file's, such as windows-1250.")] = None,
    column: Annotated[
        list[str] | None,
        typer.Option(metavar="FIELD=HEADING", help="Match a column by hand, such as email=E-Mail. Repeatable."),
    ] = None,
    teams: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help='Which of several groups are teams, such as "Team *". Repeatable.'),
    ] = None,
    same: Annotated[
        list[str] | None, typer.Option(metavar="LINE=NAME", help="This line is this existing user. Repeatable.")
    ] = None,
    trust_names: Annotated[
        bool, typer.Option("--trust-names", help="Whoever joined by a code under a listed name is that person.")
    ] = False,
    override: Annotated[
        bool, typer.Option("--override", help="Let the file undo moves and removals made since the last import.")
    ] = False,
    remove_missing: Annotated[bool, typer.Option("--remove-missing", help="Remove those who are not listed.")] = False,
    dry_run: common.DryRun = False,
    yes: common.Yes = False,
    data: Data = None,
) -> None:
    """Enrol the people in a CSV or .xlsx file. Prints a password link for each who needs one, as CSV.

    A file that only adds people, and causes no warning, is applied at once. Any other prints its plan and needs --yes.
    """
    headings_by_field, same_users = parse_pairs(column, "--column"), parse_pairs(same, "--same")
    if invalid := [line for line in same_users if not line.isdecimal()]:
        raise GridArenaError(f"--same takes a line's number, such as 3=student-1, and not {invalid[0]!r}.")
    with common.open_data_directory(data) as (app_context, db):
        from gridarena.server.courses.rosters import importing, parsing, spreadsheets
        from gridarena.server.reports import exports

        scope = common.load_scope(db, challenge, course)
        db.release()
        roster = parsing.parse_roster(
            spreadsheets.open_sheet(file.read_bytes(), encoding, headings_by_field), teams or []
        )
        names_by_line = {int(line): name for line, name in same_users.items()}
        import_options = importing.ImportOptions(names_by_line, trust_names, override, remove_missing)
        change = partial(importing.import_roster, db, scope, roster, import_options, None)
        imported = common.apply_with_preview(db, [scope], change, yes=yes, dry_run=dry_run, out=sys.stderr).value
        if not dry_run:
            table = exports.build_invitation_table(app_context.get_public_url(db), imported.invitations)
            sys.stdout.buffer.write(table.to_csv().encode())
            invited_count = len(imported.invitations)
            print(
                f"Enrolled {imported.user_count} people, of whom {invited_count} have no password yet.", file=sys.stderr
            )


def move_user(
    name: Name,
    team: Annotated[str, make_argument("TEAM")],
    challenge: common.Slug,
    dry_run: common.DryRun = False,
    yes: common.Yes = False,
    data: Data = None,
) -> None:
    """Move a person into a team, new or old. An empty TEAM gives them a team of their own."""
    with common.open_data_directory(data) as (_, db):
        from gridarena.server.courses import enrolment, team_assignment

        scope = common.load_challenge(db, challenge)
        change = partial(team_assignment.assign_team, db, scope, enrolment.resolve_user(db, scope, name), team)
        if common.apply_with_preview(db, [scope], change, yes=yes, dry_run=dry_run).is_noop:
            print(f"{name} is already there.")


def remove_user(
    name: Name,
    challenge: common.ChallengeOrNone = None,
    course: common.CourseOrNone = None,
    dry_run: common.DryRun = False,
    yes: common.Yes = False,
    data: Data = None,
) -> None:
    """Remove a person from a challenge, or from a course and all its challenges. Their submissions are kept."""
    with common.open_data_directory(data) as (_, db):
        from gridarena.server.courses import enrolment

        scope = common.load_scope(db, challenge, course)
        change = partial(enrolment.remove_users, db, scope, [enrolment.resolve_user(db, scope, name)])
        common.apply_with_preview(db, [scope], change, yes=yes, dry_run=dry_run)


def extend_deadline(
    name: Name,
    until: Annotated[str, make_argument("UNTIL")],
    challenge: common.Slug,
    dry_run: common.DryRun = False,
    yes: common.Yes = False,
    data: Data = None,
) -> None:
    """Give a person or a team a later deadline. UNTIL is like 2030-05-31 or "2030-05-31 17:00", or empty for none.

    It needs --yes if it changes the results of a challenge that has closed.
    """
    with common.open_data_directory(data) as (_, db):
        from gridarena.server.courses import enrolment, teams

        scope = common.load_challenge(db, challenge)
        change = partial(teams.set_extension, db, enrolment.resolve_member_or_team(db, scope, name), until)
        is_safe = common.preserves_published_results
        if common.apply_with_preview(db, [scope], change, yes=yes, dry_run=dry_run, is_safe=is_safe).is_noop:
            print(f"Nothing was changed: {name} {'already has that' if until.strip() else 'has no'} extension.")


def export_user(name: Name, file: Annotated[Path, make_argument("FILE")], data: Data = None) -> None:
    """Write a person's account, results, files and log entries to a new zip. NAME is a user name or an email."""
    with common.open_data_directory(data) as (app_context, db):
        from gridarena.server.accounts import auth
        from gridarena.server.reports import personal_data

        user = auth.get_user(db, name)
        common.write_private_file(file, partial(personal_data.write_personal_data, app_context, db, user))
        print(f"Wrote the data of {user.name} to {file}.")


def erase_user(
    name: Name,
    replace_ambiguous: Annotated[
        bool, typer.Option("--replace-ambiguous", help='Also change the text that the preview says "may mean them".')
    ] = False,
    dry_run: common.DryRun = False,
    yes: common.Yes = False,
    data: Data = None,
) -> None:
    """Erase a person from every course, the log and the file store. Their teammates keep their marks."""
    with common.open_data_directory(data) as (app_context, db):
        from gridarena.server.accounts import auth
        from gridarena.server.competition import erasure

        user = auth.get_user(db, name)
        change = partial(erasure.erase_user, app_context, db, user, replace_ambiguous=replace_ambiguous)
        common.apply_with_preview(
            db, erasure.find_scopes(db, user), change, yes=yes, dry_run=dry_run, allow_archived=True
        )
