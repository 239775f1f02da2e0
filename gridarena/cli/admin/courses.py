"""The admin commands for courses and challenges: saving, copying, archiving, deleting, bulk upload and export."""

import sys
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import typer

from gridarena.cli.admin import common
from gridarena.cli.options import AsJson, Data, make_argument
from gridarena.plugins.errors import GridArenaError


def save_course(
    slug: Annotated[str, make_argument("SLUG")],
    title: Annotated[str | None, typer.Option(metavar="TEXT", help="By default the slug.")] = None,
    staff: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Add an organiser to its staff. Repeatable.")
    ] = None,
    data: Data = None,
) -> None:
    """Create a course, or change its title or add to its staff. A challenge joins it with `course = "SLUG"`."""
    with common.open_data_directory(data, may_create=True) as (app_context, db), db.begin_write():
        from gridarena.server.accounts import auth
        from gridarena.server.courses import courses

        course = courses.find_course(db, slug) or courses.add_course(db, slug, slug, None)
        if title:
            courses.check_not_archived(course)
            courses.set_title(db, course, title)
        for name in staff or ():
            courses.add_staff(db, course, auth.get_user(db, name))
        names = ", ".join(user.name for user in course.staff) or "none, so only admins manage it"
        print(f"Saved {course.title}. Staff: {names}.\n{app_context.get_public_url(db)}/admin/courses/{course.slug}")


def save_challenge(
    file: common.File, dry_run: common.DryRun = False, yes: common.Yes = False, data: Data = None
) -> None:
    """Create a challenge from a TOML file. A change to one that exists prints its plan and needs --yes."""
    with common.open_data_directory(data, may_create=True) as (app_context, db):
        from gridarena.server import text
        from gridarena.server.competition import challenges
        from gridarena.server.scoring import deadlines

        draft = challenges.make_draft(db, text.decode_text(file.read_bytes())[0])
        change = partial(challenges.store_draft, db, draft, None)
        scopes = challenges.find_affected_scopes(db, draft)
        saved = common.apply_with_preview(db, scopes, change, yes=yes, dry_run=dry_run).value
        if not dry_run:
            challenges.add_baselines(app_context, db, saved)
            deadline = deadlines.format_local_time(saved, saved.spec.deadline) if saved.spec.deadline else "none"
            print(f"Saved {saved.spec.title}, version {saved.version}. Deadline: {deadline}.")
            print(f"{app_context.get_public_url(db)}/challenges/{saved.slug}")


def submit_directory(
    directory: Annotated[Path, make_argument("DIR", exists=True, file_okay=False)],
    challenge: common.Slug,
    arrived: Annotated[
        str | None, typer.Option(metavar="TIME", help="When they arrived. By default they count as on time.")
    ] = None,
    dry_run: common.DryRun = False,
    yes: common.Yes = False,
    data: Data = None,
) -> None:
    """Submit a course system's download. Each checkpoint goes to the person whom its name points to.

    Run again with another --arrived, it corrects their times. That needs --yes if it changes the results of a
    challenge that has closed.
    """
    with common.open_data_directory(data) as (app_context, db):
        from gridarena.server.competition import bulk_upload
        from gridarena.server.courses import courses
        from gridarena.server.scoring import deadlines

        scope = common.load_challenge(db, challenge)
        courses.check_not_archived(scope)
        arrival = deadlines.parse_local_time(scope, arrived) if arrived else None
        entries = bulk_upload.scan_directory(app_context, db, scope, directory)
        if arrival:
            change = partial(bulk_upload.correct_arrivals, db, scope, entries, arrival)
            common.apply_with_preview(
                db, [scope], change, yes=yes, dry_run=dry_run, is_safe=common.preserves_published_results
            )
        if not dry_run:
            bulk_upload.submit_entries(app_context, db, scope, entries, arrival)
        for entry in entries:
            paths = (*entry.files.values(), *entry.reports)
            print(f"{' with '.join(str(path.relative_to(directory)) for path in paths)}: {entry}")
    if rejected_count := sum(bool(entry.error) for entry in entries):
        raise GridArenaError(
            f"Not submitted: {rejected_count}. Fix them and run this again: the others will not repeat."
        )


def export_table(
    table: Annotated[
        Literal["gradebook", "canvas", "moodle", "submissions", "similarity"],
        make_argument("gradebook|canvas|moodle|submissions|similarity"),
    ],
    challenge: common.ChallengeOrNone = None,
    course: common.CourseOrNone = None,
    data: Data = None,
    as_json: AsJson = False,
) -> None:
    """Print the gradebook as CSV, plainly or for Canvas or Moodle. Or print every submission, or possible copies."""
    with common.open_data_directory(data) as (_, db):
        from gridarena.server.reports import exports

        exported = exports.build_export(db, common.load_scope(db, challenge, course), table)
        sys.stdout.buffer.write((exported.to_json() if as_json else exported.to_csv()).encode())
    if exported.warning:
        print(f"{exported.warning}. Export it again later.", file=sys.stderr)


def export_files(file: Annotated[Path, make_argument("FILE")], challenge: common.Slug, data: Data = None) -> None:
    """Write each team's counting submission and its attachments to a new zip."""
    with common.open_data_directory(data) as (app_context, db):
        from gridarena.server.reports.submission_archive import write_submission_archive

        scope = common.load_challenge(db, challenge)
        common.write_private_file(file, partial(write_submission_archive, app_context, db, scope))
        print(f"Wrote the submissions that count in {scope.slug} to {file}. Its index.csv lists every team.")


def copy_course(
    old: Annotated[str, make_argument("OLD")],
    new: Annotated[str, make_argument("NEW")],
    shift_days: Annotated[
        int, typer.Option(metavar="N", help="Calendar days to add to every date. 364 keeps the weekdays.")
    ],
    title: Annotated[str, typer.Option(metavar="TEXT", help="By default the slug NEW.", show_default=False)] = "",
    dry_run: common.DryRun = False,
    data: Data = None,
) -> None:
    """Copy a course for a new term: the same challenges, new private seeds, and no people or submissions."""
    with common.open_data_directory(data) as (app_context, db):
        from gridarena.server.competition import challenges, lifecycle
        from gridarena.server.courses import courses

        draft = lifecycle.make_course_draft(db, courses.get_course(db, old), new, title, shift_days)
        change = partial(lifecycle.store_course_draft, db, draft, None)
        course = common.apply_with_preview(db, [], change, yes=True, dry_run=dry_run).value
        if not dry_run:
            challenges.add_course_baselines(app_context, db, course)
            print(f"It has no staff yet. Add some with `gridarena admin save-course {new} --staff NAME`.")
            print(f"{app_context.get_public_url(db)}/admin/courses/{new}")


def archive_scope(
    challenge: common.ChallengeOrNone = None,
    course: common.CourseOrNone = None,
    undo: Annotated[bool, typer.Option("--undo", help="Restore it instead.")] = False,
    data: Data = None,
) -> None:
    """Make a course or a challenge read-only, and take it off the home page. Marks and exports stay."""
    with common.open_data_directory(data) as (_, db):
        from gridarena.server.courses import courses

        scope = common.load_scope(db, challenge, course)
        courses.set_archived(db, scope, archived=not undo)
        print(f"{scope.slug} is {'restored' if undo else 'archived'}.")


def delete_scope(
    challenge: common.ChallengeOrNone = None,
    course: common.CourseOrNone = None,
    dry_run: common.DryRun = False,
    yes: common.Yes = False,
    data: Data = None,
) -> None:
    """Delete a challenge, or a course and its challenges. One with participants' submissions must be archived first."""
    with common.open_data_directory(data) as (app_context, db):
        from gridarena.server.competition import lifecycle

        scope = common.load_scope(db, challenge, course)
        change = partial(lifecycle.delete_scope, app_context, db, scope, None)
        common.apply_with_preview(db, [scope], change, yes=yes, dry_run=dry_run, allow_archived=True)
