"""The commands that run, check, prune, back up and move an installation."""

from pathlib import Path
from typing import Annotated

import typer

from gridarena.cli.admin.common import create_app_context, open_data_directory, require_unix
from gridarena.cli.options import Data, make_argument
from gridarena.plugins.errors import GridArenaError

Directory = Annotated[Path, make_argument("DIR")]
Workers = Annotated[
    int | None, typer.Option(metavar="N", help="How many runs to execute at once. By default one a core, 2 to 8.")
]
Device = Annotated[str | None, typer.Option(metavar="auto|cpu|cuda", help="Where networks compute. By default auto.")]
TrustUploads = Annotated[
    bool | None, typer.Option("--trust-uploads", help="Where there can be no sandbox, run uploads without one.")
]


def run_server(
    data: Data = None,
    bind: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Where to listen. By default 127.0.0.1:8000.")
    ] = None,
    workers: Workers = None,
    device: Device = None,
    trust_uploads: TrustUploads = None,
) -> None:
    """Run the site, its API and its workers."""
    require_unix()
    from gridarena.server.ops import serving
    from gridarena.server.settings import load_settings

    serving.serve(load_settings(data=data, bind=bind, workers=workers, device=device, trust_uploads=trust_uploads))


def run_worker(
    data: Data = None, workers: Workers = None, device: Device = None, trust_uploads: TrustUploads = None
) -> None:
    """Score a server's submissions. It needs the server's data directory, or its database and bucket."""
    app_context = create_app_context(data, workers=workers, device=device, trust_uploads=trust_uploads)
    from gridarena.server.ops import serving

    serving.run_workers(app_context.settings)


def check_machine(data: Data = None) -> None:
    """Check this machine. It tries the sandbox, GPU, plugins, database, file store and broker."""
    require_unix()
    from gridarena.server.ops.doctor import run_checks
    from gridarena.server.settings import load_settings

    failed = []
    for component, is_ok, detail in run_checks(load_settings(data=data)):
        print(f"{'ok' if is_ok else 'FAIL':5}{component:10}{detail}")
        failed += [] if is_ok else [component]
    if failed:
        raise GridArenaError(f"Something is wrong with: {', '.join(failed)}.")


def prune_files(
    keep: Annotated[int, typer.Option(metavar="N", min=0, help="Also keep each team's newest few.")] = 3,
    include_open: Annotated[
        bool,
        typer.Option("--include-open", help="Also prune open challenges, where any file may yet count."),
    ] = False,
    trim_replays: Annotated[
        bool, typer.Option("--trim-replays", help="Also delete a pruned run's replays beyond its first 256 KB.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Count, and delete nothing.")] = False,
    data: Data = None,
) -> None:
    """Delete the files that no board of a closed challenge needs. Their scores and replays stay."""
    with open_data_directory(data) as (app_context, db):
        from gridarena.server.competition import pruning, replay_trimming

        pruned = pruning.prune_files(app_context, db, keep=keep, dry_run=dry_run, include_open=include_open)
        megabytes = sum(submission.size for submission in pruned) / 1e6
        pruned_ids = [submission.id for submission in pruned]
        freed_bytes = replay_trimming.trim_replays(db, pruned_ids, dry_run=dry_run) if trim_replays else 0
    print(f"{'Would delete' if dry_run else 'Deleted'} the files of {len(pruned)} submissions, {megabytes:.1f} MB.")
    if trim_replays:
        print(f"{'Would delete' if dry_run else 'Deleted'} {freed_bytes / 1e6:.1f} MB of replays.")
    if not include_open:
        print("Challenges that have not closed are skipped, since any of their submissions may yet count.")


def create_backup(directory: Directory, data: Data = None) -> None:
    """Copy the database and the files into a new directory. The server may be running."""
    with open_data_directory(data) as (app_context, _):
        from gridarena.server.ops import backup

        backup.create_backup(app_context, directory)
    print(f"Backed up to {directory}.")


def restore_backup(directory: Directory, data: Data = None) -> None:
    """Fill an empty installation from a backup."""
    with open_data_directory(data, may_create=True) as (app_context, _):
        from gridarena.server.ops import backup

        backup.restore_backup(directory, app_context)
    print(f"Restored {directory}.")


def move_database(
    database_url: Annotated[str, make_argument("URL")],
    storage_url: Annotated[str | None, typer.Option(metavar="URL", help="Copy the files to this bucket too.")] = None,
    data: Data = None,
) -> None:
    """Copy a stopped installation into PostgreSQL. URL is that of an empty database."""
    with open_data_directory(data) as (app_context, _):
        from gridarena.server.ops import backup

        backup.move_installation(app_context, database_url, storage_url)
    settings = "GRIDARENA_DATABASE_URL" + " and GRIDARENA_STORAGE_URL" * bool(storage_url)
    print(f"Copied. Set {settings} and start the server. The old data is untouched.")
