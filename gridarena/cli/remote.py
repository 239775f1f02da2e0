"""A participant's commands: `login`, `submit`, `status` and `leaderboard`."""

import json
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from gridarena.cli.options import AgentOptions, AsJson, Reader, Server, make_argument, open_progress_bar
from gridarena.plugins.errors import GridArenaError

if TYPE_CHECKING:
    from gridarena.client import Client

Token = Annotated[
    str | None, typer.Option(metavar="SECRET", help="Your API token. By default GRIDARENA_TOKEN, or your last login's.")
]
Slug = Annotated[
    str | None, typer.Option("--challenge", metavar="SLUG", help="The challenge. By default the one that you are in.")
]


def log_in(
    server: Server = None,
    name: Annotated[str | None, typer.Option("--name", metavar="NAME", help="Your user name or email.")] = None,
    token: Annotated[
        str | None, typer.Option(metavar="SECRET", help="Save this token, and ask for no password.")
    ] = None,
) -> None:
    """Sign in to a server, and save a token for the other commands."""
    import platform

    from gridarena.client.session import open_client, save_login

    if token is None:
        with open_client(server) as client:
            name = name or typer.prompt(f"Name or email at {client.server}")
            password = typer.prompt("Password", hide_input=True)
            token = client.create_token(name, password, f"gridarena login on {platform.node()}")
    with open_client(server, token) as client:
        user_name = client.me()["name"]
        print(f"Signed in to {client.server} as {user_name}. The token is in {save_login(client.server, token)}.")


def submit_checkpoint(
    checkpoint: Annotated[list[Path], make_argument("CHECKPOINT", exists=True, dir_okay=False)],
    challenge: Slug = None,
    attach: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", exists=True, dir_okay=False, help="Attach a file, such as a report. Repeatable."),
    ] = None,
    option: AgentOptions = None,
    agent: Reader = None,
    wait: Annotated[bool, typer.Option(help="Wait for the score.")] = True,
    server: Server = None,
    token: Token = None,
    as_json: AsJson = False,
) -> None:
    """Upload a checkpoint and print its public score.

    CHECKPOINT is one file, or a model and its weights. Its .onnx.data or vecnormalize.pkl is found beside it.
    A document among them, such as report.pdf, is sent as an attachment.
    """
    from gridarena.client.session import open_client
    from gridarena.client.submission import get_default_challenge, upload_files
    from gridarena.plugins.checkpoint import find_checkpoint_files, is_report

    checkpoint_paths = [path for path in checkpoint if not is_report(path.name)] or checkpoint
    attachments = list(dict.fromkeys([*(path for path in checkpoint if path not in checkpoint_paths), *(attach or ())]))
    files: dict[str, Path] = {}
    for path in checkpoint_paths:
        for name, file in (find_checkpoint_files(path) if len(checkpoint_paths) == 1 else {path.name: path}).items():
            if not files.setdefault(name, file).samefile(file):
                raise GridArenaError(f"Two of the files are named {name}. Send one checkpoint at a time.")
    with open_client(server, token) as client:
        challenge_view = client.challenge(challenge or get_default_challenge(client))
        with open_progress_bar() as update_progress:
            progress = partial(update_progress, "Uploading")
            submission = upload_files(client, challenge_view, files, agent, option or [], progress, attachments)
        submission = _wait_with_progress(client, submission) if wait else submission
        _report_submission(submission, as_json)
    if not as_json and any(set(task["outcomes"]) - {"success", "finished"} for task in _get_task_results(submission)):
        print(f"  To see why it fails: gridarena status {submission['id']}")


def show_status(
    submission: Annotated[int | None, make_argument("ID", min=0)] = None,
    challenge: Slug = None,
    wait: Annotated[bool, typer.Option("--wait", help="Wait until it ends.")] = False,
    server: Server = None,
    token: Token = None,
    as_json: AsJson = False,
) -> None:
    """Show one submission with its diagnosis, or where your team stands.

    Without a submission's ID it shows your rank, your deadline, your quota and your latest submissions.
    """
    from gridarena.cli.remote_output import print_diagnosis, print_overview
    from gridarena.client.session import open_client
    from gridarena.client.submission import get_default_challenge

    with open_client(server, token) as client:
        if submission is not None:
            submission_view = client.submission(submission)
            submission_view = _wait_with_progress(client, submission_view) if wait else submission_view
            _report_submission(submission_view, as_json)
            for task_index, task in enumerate([] if as_json else _get_task_results(submission_view)):
                print_diagnosis(task.get("label") or task["env"], client.diagnosis(submission, task_index))
            return
        slug = challenge or get_default_challenge(client)
        challenge_view, standing = client.challenge(slug), client.standing(slug)
        recent_submissions = client.submissions(slug, limit=10)
    if as_json:
        print(json.dumps({"challenge": challenge_view, "standing": standing, "submissions": recent_submissions}))
    else:
        print_overview(challenge_view, standing, recent_submissions)


def show_leaderboard(
    challenge: Slug = None,
    board: Annotated[
        Literal["public", "final"] | None,
        typer.Option(metavar="public|final", help="Which board. By default final, once the challenge has closed."),
    ] = None,
    limit: Annotated[int, typer.Option(metavar="N", min=1, max=1000, help="How many entries.")] = 50,
    search: Annotated[str, typer.Option(metavar="TEXT", help="Only entries whose name holds this text.")] = "",
    server: Server = None,
    token: Token = None,
    as_json: AsJson = False,
) -> None:
    """Show a challenge's leaderboard."""
    from gridarena.cli.remote_output import print_leaderboard
    from gridarena.client.session import open_client
    from gridarena.client.submission import get_default_challenge

    with open_client(server, token) as client:
        leaderboard = client.leaderboard(challenge or get_default_challenge(client), board, limit=limit, search=search)
    if as_json:
        print(json.dumps(leaderboard))
    else:
        print_leaderboard(leaderboard)


def _wait_with_progress(client: Client, submission: dict[str, Any]) -> dict[str, Any]:
    from gridarena.cli.remote_output import format_status
    from gridarena.client.submission import wait_for_result

    with open_progress_bar() as update_progress:

        def on_update(update: dict[str, Any]) -> None:
            update_progress(format_status(update), update["progress"]["done"], update["progress"]["total"])

        return wait_for_result(client, submission, on_update)


def _get_task_results(submission: dict[str, Any]) -> list[dict[str, Any]]:
    return submission["result"]["tasks"] if submission["result"] else []


def _report_submission(submission: dict[str, Any], as_json: bool) -> None:
    from gridarena.cli.remote_output import print_submission
    from gridarena.client.submission import raise_if_unscored

    if as_json:
        print(json.dumps(submission))
    else:
        print_submission(submission)
    raise_if_unscored(submission)
