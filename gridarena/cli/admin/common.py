"""What the admin commands share: opening the data directory, resolving a scope, and previewing a change."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING, Annotated, Any, TextIO

import typer

from gridarena.cli.options import make_argument
from gridarena.plugins.errors import GridArenaError

if TYPE_CHECKING:
    from gridarena.server.courses.courses import Scope
    from gridarena.server.courses.plan import Plan
    from gridarena.server.reports.previews import Preview
    from gridarena.server.storage.app_context import AppContext
    from gridarena.server.storage.database import Db
    from gridarena.server.storage.models import Challenge

Slug = Annotated[str, typer.Option("--challenge", metavar="SLUG", help="The challenge.")]
ChallengeOrNone = Annotated[str | None, typer.Option("--challenge", metavar="SLUG", help="The challenge.")]
CourseOrNone = Annotated[str | None, typer.Option("--course", metavar="SLUG", help="Or the course.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Print what would change, and change nothing.")]
Yes = Annotated[bool, typer.Option("--yes", help="Apply the change, whatever its plan says.")]
File = Annotated[Path, make_argument("FILE", exists=True, dir_okay=False)]


def write_private_file(path: Path, write: Callable[[IO[bytes]], None]) -> None:
    """Create `path` for its owner alone. It is removed if `write` fails."""
    if path.exists():
        raise GridArenaError(f"{path} exists. Name a new file.")
    with open(path, "xb", opener=partial(os.open, mode=0o600)) as output:
        try:
            write(output)
        except BaseException:
            path.unlink()
            raise


def require_unix() -> None:
    if sys.platform == "win32":
        raise GridArenaError("A server needs Linux. On Windows, run it under WSL 2.")


def create_app_context(data: Path | None, *, may_create: bool = False, **overrides: Any) -> AppContext:
    require_unix()
    from gridarena.server.settings import load_settings
    from gridarena.server.storage.app_context import AppContext
    from gridarena.server.storage.database import SQLITE_FILE

    settings = load_settings(data=data, **overrides)
    if not (may_create or settings.database_url or (settings.data / SQLITE_FILE).exists()):
        raise GridArenaError(f"{settings.data} is not a server's data directory. Name one with --data.")
    app_context = AppContext(settings)
    app_context.upgrade_database()
    return app_context


@contextmanager
def open_data_directory(data: Path | None, *, may_create: bool = False) -> Iterator[tuple[AppContext, Db]]:
    app_context = create_app_context(data, may_create=may_create)
    try:
        with app_context.open_session() as db:
            yield app_context, db
    except OSError as error:
        raise GridArenaError(str(error)) from None
    finally:
        app_context.engine.dispose()


def load_challenge(db: Db, slug: str) -> Challenge:
    from gridarena.server.competition.challenges import get_challenge

    return get_challenge(db, slug)


def load_scope(db: Db, challenge: str | None, course: str | None) -> Scope:
    from gridarena.server.courses.courses import get_course

    if bool(challenge) == bool(course):
        raise GridArenaError("Give either --challenge SLUG or --course SLUG.")
    return load_challenge(db, challenge) if challenge else get_course(db, course or "")


def apply_with_preview[T](
    db: Db,
    scopes: Sequence[Scope],
    change: Callable[[Plan], T],
    *,
    yes: bool,
    dry_run: bool,
    is_safe: Callable[[Preview[T]], bool] = lambda preview: preview.is_harmless,
    out: TextIO | None = None,
    allow_archived: bool = False,
) -> Preview[T]:
    """Print the plan of `change`, and apply it if `yes` is set or `is_safe` accepts its preview.

    Raises:
        GridArenaError: The change needs --yes. A dry run returns its preview instead.
    """
    from gridarena.server.reports.previews import preview_change

    def should_apply(preview: Preview[T]) -> bool:
        return not dry_run and (yes or is_safe(preview))

    preview = preview_change(db, scopes, change, should_apply, allow_archived=allow_archived)
    for heading, lines in preview.get_sections().items():
        print(f"{heading}:", *lines, sep="\n  ", file=sys.stdout if dry_run else out)
    if dry_run:
        print("This was a dry run, so nothing was changed.")
    elif not preview.is_applied:
        raise GridArenaError("Nothing was changed. If this plan is right, run the command again with --yes.")
    return preview


def preserves_published_results[T](preview: Preview[T]) -> bool:
    """The `is_safe` check for a command whose arguments name everything that it changes."""
    return not preview.changes_published
