"""`gridarena.submit`, and the steps that it shares with `gridarena submit`."""

import os
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from html import escape
from pathlib import Path
from typing import Any

from gridarena.client import Client, ServerError
from gridarena.client.session import open_client
from gridarena.plugins.errors import GridArenaError, OptionError

_UNFINISHED = ("queued", "running")


class Submission(dict[str, Any]):
    """A submission as the API gives it. Its fields, and those of its `result`, are attributes too."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name] if name in self else (self["result"] or {})[name]
        except KeyError:
            raise AttributeError(name) from None

    def __repr__(self) -> str:
        return "\n".join([*self._format_lines(), self.url])

    def _repr_html_(self) -> str:
        paragraphs = [*map(escape, self._format_lines()), f'<a href="{escape(self.url)}">See its page and replays</a>']
        return "".join(f"<p>{paragraph}</p>" for paragraph in paragraphs)

    def _format_lines(self) -> list[str]:
        heading = f"Submission {self.id} to {self.challenge}"
        if not self.result:
            return [f"{heading} is {self.status}."]
        low, high = self.score_ci95
        score = f"{heading} scored {self.score:.7f} (95% interval {low:.4f} to {high:.4f})."
        hidden_scores = [f"{task['label']}: {task['score']:.7f}" for task in self.result.get("hidden_tasks", ())]
        return [score, *hidden_scores, *dict.fromkeys(note for task in self.tasks for note in task["notes"])]


def submit(
    model_or_path: Any,
    challenge: str | None = None,
    *,
    env: Any = None,
    preprocess: Callable[[Any], Any] | None = None,
    stack: int | None = None,
    action_map: Sequence[int] | None = None,
    state: Any = None,
    options: Mapping[str, Any] | None = None,
    agent: str | None = None,
    attachments: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] = (),
    server: str | None = None,
    token: str | None = None,
    wait: bool = True,
) -> Submission:
    """Upload an agent to a challenge, and return the submission with its public score.

    Args:
        model_or_path: A checkpoint's path, or anything that `evaluate` takes. It is sent as a data file where that
            acts exactly as it does, and otherwise as a bundle.
        challenge: Its slug. By default the one that you are in.
        env: The wrapped environment that the model was trained on. Only its wrappers are used.
        preprocess, stack, action_map, state: As for `export`.
        options, agent: As for `evaluate`.
        attachments: Files such as a report, if the challenge accepts them.
        server, token: By default GRIDARENA_SERVER and GRIDARENA_TOKEN, or those of the last `gridarena login`.
        wait: Whether to wait for the score.

    Returns:
        The submission as the API describes it. With `wait=False` it may have no result yet.

    Raises:
        GridArenaError: The agent cannot be exported, the server rejects it, or it gets no score.
    """
    from gridarena.evaluator.arguments import read_arguments
    from gridarena.evaluator.challenge import build_rules
    from gridarena.evaluator.envs.sources import is_factory
    from gridarena.evaluator.export.format_selection import Target, write_submission
    from gridarena.plugins.checkpoint import find_checkpoint_files
    from gridarena.plugins.options import format_options

    if is_factory(env):
        raise OptionError("A challenge sets the task. Give env= the wrapped environment itself, or leave it out.")
    tasks, agent_config = read_arguments(
        env, None, options, preprocess=preprocess, stack=stack, action_map=action_map, state=state, is_scored=False
    )
    attachments = [attachments] if isinstance(attachments, str | os.PathLike) else attachments
    attached_paths = [Path(attachment).expanduser() for attachment in attachments]
    with open_client(server, token) as client, tempfile.TemporaryDirectory() as directory:
        client.me()  # Fail on a missing token before the export, which is slow.
        challenge_view, notes = client.challenge(challenge or get_default_challenge(client)), []
        if isinstance(model_or_path, str | os.PathLike):
            agent_config.validate_for_file()
            path, declared_options = Path(model_or_path).expanduser(), [format_options(agent_config.options.to_dict())]
        elif agent:
            raise OptionError("agent names the reader of a file, so leave it out for a model in memory.")
        else:
            target = Target(
                build_rules(challenge_view),
                has_hidden_tasks=bool(challenge_view.get("hidden_tasks")),
                max_bytes=challenge_view["max_upload_bytes"],
                get_runtime=partial(_get_runtime, client),
            )
            path, calibration = write_submission(model_or_path, agent_config, Path(directory), target)
            declared_options, notes = [], calibration.get_notes()
        if env is not None:
            notes += _describe_other_tasks(tasks, build_rules(challenge_view).tasks)
        files = find_checkpoint_files(path)
        submission = upload_files(client, challenge_view, files, agent, declared_options, attachments=attached_paths)
        submission = wait_for_result(client, submission) if wait else submission
    raise_if_unscored(submission)
    for task in (submission["result"] or {}).get("tasks", ()):
        task["notes"][:0] = notes
    return Submission(submission)


def _describe_other_tasks(given_tasks: Sequence[Any], challenge_tasks: Sequence[Any]) -> list[str]:
    """Return a note for each task of `env` that the challenge lacks, since the author's own loop scores differently."""
    from gridarena.evaluator.envs.task import INFO_KEYS, SUCCESS_THRESHOLD

    def format_task(task: Any) -> str:
        pairs = [f"{key}={value!r}" for key, value in task.kwargs.items() if key not in (INFO_KEYS, SUCCESS_THRESHOLD)]
        return f"{task.env} with {', '.join(pairs)}" if pairs else str(task.env)

    expected = list(map(format_task, challenge_tasks))
    return [
        f"env= is {name}, and the challenge is scored on {'; '.join(expected) or 'hidden tasks'}. Only the wrappers of "
        "env= are used, so your own loop may give another score."
        for name in map(format_task, given_tasks)
        if name not in expected
    ]


def _get_runtime(client: Client) -> dict[str, Any] | None:
    try:
        return client.runtime()
    except ServerError as error:
        if error.status != 404:
            raise
        return None


def get_default_challenge(client: Client) -> str:
    """Return the slug of the user's only challenge, or of the server's first if they have joined none."""
    summaries = client.challenges()
    slugs = [
        challenge["slug"] for challenge in [summary for summary in summaries if summary["joined"]] or summaries[:1]
    ]
    if len(slugs) != 1:
        raise GridArenaError(f"Say which challenge with --challenge. You are in: {', '.join(slugs) or 'none'}.")
    return slugs[0]


def upload_files(
    client: Client,
    challenge: dict[str, Any],
    files: Mapping[str, Path],
    agent: str | None,
    options: Sequence[str],
    progress: Callable[[int, int], None] = lambda sent, size: None,
    attachments: Sequence[Path] = (),
) -> dict[str, Any]:
    if missing := [path for path in attachments if not path.is_file()]:
        raise GridArenaError(f"There is no attachment {missing[0]}.")
    size, limit = sum(path.stat().st_size for path in [*files.values(), *attachments]), challenge["max_upload_bytes"]
    if size > limit:
        name = next(iter(files)) + " with its attachments" * bool(attachments)
        raise GridArenaError(f"{name} is too large: {size / 1e6:.1f} MB, and the limit is {limit / 1e6:g} MB.")
    return client.submit(challenge["slug"], files, agent, options, lambda sent: progress(sent, size), attachments)


def wait_for_result(
    client: Client, submission: dict[str, Any], on_update: Callable[[dict[str, Any]], None] = lambda _: None
) -> dict[str, Any]:
    while submission["status"] in _UNFINISHED:
        on_update(submission)
        next_poll = time.monotonic() + 1
        submission = client.submission(submission["id"], wait=1)
        if submission["status"] in _UNFINISHED:  # A busy server responds without waiting.
            time.sleep(max(0, next_poll - time.monotonic()))
    return submission


def raise_if_unscored(submission: dict[str, Any]) -> None:
    if submission["status"] in ("failed", "cancelled"):
        reason = "\n".join(filter(None, [submission["error"], submission["next_step"]]))
        raise GridArenaError(f"Submission {submission['id']} has no score. {reason}")
