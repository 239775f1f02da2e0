"""The API's resources for challenges and submissions, filtered for one viewer. The pages render the same ones."""

import re
import shlex
from collections.abc import Sequence
from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from gridarena.plugins.checkpoint import get_primary_suffix
from gridarena.plugins.options import format_option_value
from gridarena.server.competition import challenges, final_choice, questions, task_visibility
from gridarena.server.competition.access import Viewer
from gridarena.server.competition.task_visibility import HiddenTaskScore
from gridarena.server.competition.uploads import get_upload_limit
from gridarena.server.jobs import run_queue
from gridarena.server.scoring import deadlines, results, standings
from gridarena.server.scoring.deadlines import Phase, get_team_phase
from gridarena.server.scoring.quotas import Quota, get_remaining_quota
from gridarena.server.spec import AttachmentPolicy, ChallengeSpec, LimitsSpec, QuotaSpec, TaskVisibility
from gridarena.server.storage.models import UNFINISHED, File, Run, Score, StoredSuite, Submission, utc_now
from gridarena.server.web import context

_NEXT_STEPS = {
    "submission": "Fix what the message names and upload again. `gridarena evaluate` gives the same message on your "
    "own machine, at no cost to your quota.",
    "waiting": "Choose its options on the submission's page, or upload it again with them. This cost you no quota.",
    "answered": "Its options have been given. The result is that of submission {answer_id}.",
    "expired": "Its options were never given, and your team can no longer give them.",
    "hidden": "It ran on the open tasks, so look for what it assumes about them, such as a size or an episode's "
    "length. This counts as a scored submission in your quota.",
    "server": "Nothing is wrong with your file as far as we know, and this cost you no quota. Upload it again, and "
    "tell an organiser if it fails again.",
}


class SeedRange(BaseModel):
    start: int
    stop: int


class TaskView(BaseModel):
    label: str
    env: str
    env_kwargs: dict[str, Any]
    public_seeds: SeedRange
    private_seed_count: int
    minigrid_version: str | None
    versions: dict[str, str] = Field(description="Of the packages that decide which episode a seed gives.")
    low: float | None = Field(description="With `high`, the figures on this task that count as 0 and as 1.")
    high: float | None
    suite_digest: str
    best_possible: float | None


class HiddenTaskView(BaseModel):
    label: str
    visibility: TaskVisibility = Field(description="A hidden task counts on both boards, and a final one at the close.")
    definition: TaskView | None = Field(description="For organisers, and for everyone once it is published.")


class Participation(BaseModel):
    team: str | None
    team_id: int | None
    phase: Phase = Field(description="For your team, as are the deadline and the close.")
    deadline: datetime | None = Field(description="With your team's extensions.")
    closes_at: datetime | None = Field(description="The end of the late window.")
    late_penalty: float | None = Field(description="The share that an upload would lose now. Null after the close.")
    quota_left: Quota


class Progress(BaseModel):
    done: int
    total: int


class ChallengeSummary(BaseModel):
    slug: str
    title: str
    phase: Phase
    deadline: datetime | None
    joined: bool = Field(description="Whether you have a team in it.")


class ChallengeView(ChallengeSummary):
    description: str = Field(description="Markdown.")
    version: int
    tasks: list[TaskView] = Field(description="The open tasks.")
    hidden_tasks: list[HiddenTaskView] = Field(description="The others. Their indices follow those of `tasks`.")
    rank_by: str
    ranked_by: str = Field(description="The same in words.")
    final: Literal["seeds", "exact"] = Field(description="What the final ranks rest on: private seeds, or all starts.")
    unseen_layouts: bool = Field(description="Whether every private episode begins unlike all the public ones.")
    allow_code: bool
    allow_full_view: bool
    agents: list[str] | None = Field(description="The accepted readers. Null accepts all.")
    limits: LimitsSpec
    assume: dict[str, Any] = Field(description="The options for a file that leaves them open.")
    attachments: AttachmentPolicy
    max_upload_bytes: int
    quota: QuotaSpec
    team_size: int
    timezone: str
    opens: datetime | None
    freeze: datetime | None
    late_days: float
    late_penalty: float
    thresholds: dict[str, float]
    rescoring: Progress | None
    you: Participation | None


class TaskResult(BaseModel):
    """The summary that `gridarena evaluate --json` prints, without its episodes."""

    model_config = ConfigDict(extra="allow")

    label: str
    env: str
    mean_return: float
    ci95: tuple[float, float]
    success_rate: float
    device: str
    options: dict[str, Any]
    calibrated: list[str] = Field(description="The options that were guessed.")
    assumed: list[str] = Field(default=[], description="The options that the challenge assumed.")
    forward_pass: str | None = Field(default=None, description="For weights without code: every step that was run.")
    execution_path: str | None = Field(default=None, description="Batched, or one observation at a time and why.")
    best_possible: float | None
    output: str | None = Field(description="What the agent printed. For its own team.")


class ScoreView(BaseModel):
    mean_return: float
    ci95: tuple[float, float]
    success_rate: float
    ranked_by: str = Field(description="What the challenge ranks by, in words.")
    figure: float = Field(description="The value of that.")
    score: float = Field(description="The figure less any late penalty.")
    score_ci95: tuple[float, float]
    exact: bool = Field(description="Whether the score is the true expected one.")
    best_possible: float | None
    agent: str
    device: str
    tasks: list[TaskResult] = Field(description="The tasks that you may see.")
    hidden_tasks: list[HiddenTaskScore] = Field(description="The tasks that are not open.")


class FileView(BaseModel):
    name: str
    size: int
    sha256: str


class Candidate(BaseModel):
    options: dict[str, Any]
    mean_return: float
    success_rate: float
    episode_count: int


class SubmissionView(BaseModel):
    id: int
    url: str
    challenge: str
    version: int
    team: str
    submitted_at: datetime
    status: Literal["queued", "running", "scored", "failed", "cancelled"]
    question_state: questions.QuestionState | None = Field(
        default=None, description="Set if `status` is failed only because it asked for its options."
    )
    late_penalty: float | None = Field(description="Null if it came after its team's close, and so does not count.")
    queue_position: int | None = None
    progress: Progress | None = Field(default=None, description="Public episodes.")
    result: ScoreView | None = None
    private_result: ScoreView | None = Field(default=None, description="Once the challenge has closed for every team.")
    error: str | None = Field(default=None, description="This and the fields below are for its own team.")
    fault: Literal["submission", "server"] | None = None
    next_step: str | None = None
    candidates: list[Candidate] | None = Field(default=None, description="Options to choose from, while you may.")
    answered_by: int | None = Field(default=None, description="The latest submission of its files with options.")
    output: str | None = Field(default=None, description="What a failed agent printed.")
    private_error: str | None = Field(default=None, description="Why a private run failed, once it has closed.")
    hidden: str | None = None
    chosen: bool | None = None
    counting_instead: int | None = Field(default=None, description="A chosen one that counts, though it scores less.")
    files: list[FileView] | None = None
    attachments: list[FileView] | None = None
    reproduce: str | None = None


def build_challenge_summary(viewer: Viewer) -> ChallengeSummary:
    computed_fields = {"phase": deadlines.get_phase(viewer.challenge), "joined": viewer.team is not None}
    return ChallengeSummary.model_validate(dict(viewer.challenge.spec) | computed_fields)


def build_challenge_view(viewer: Viewer) -> ChallengeView:
    db, challenge, spec = viewer.db, viewer.challenge, viewer.challenge.spec
    suites = run_queue.get_current_suites(db, challenge, private=False)
    hidden_tasks = [
        HiddenTaskView(
            label=task.label,
            visibility=task.visibility,
            definition=_build_task_view(spec, suite)
            if task_visibility.can_view_task(viewer, task.visibility)
            else None,
        )
        for task, suite in zip(spec.tasks, suites, strict=True)
        if task.visibility != "open"
    ]
    rescoring = challenges.get_rescoring_progress(db, challenge)
    you = viewer.user and Participation(
        team=viewer.team.display_name if viewer.team else None,
        team_id=viewer.team.id if viewer.team else None,
        **get_team_phase(challenge, viewer.team)._asdict(),
        quota_left=get_remaining_quota(db, challenge, viewer.team, utc_now()),
    )
    computed_fields = {
        "version": challenge.version,
        "tasks": [_build_task_view(spec, suite) for suite in suites if suite.visibility == "open"],
        "hidden_tasks": hidden_tasks,
        "ranked_by": results.get_metric_name(suites),
        "max_upload_bytes": get_upload_limit(context.get_app_context(), challenge),
        "rescoring": rescoring and Progress(done=rescoring[0], total=rescoring[1]),
        "you": you,
    }
    return ChallengeView.model_validate(dict(spec) | dict(build_challenge_summary(viewer)) | computed_fields)


def _build_task_view(spec: ChallengeSpec, suite: StoredSuite) -> TaskView:
    task = spec.tasks[suite.task]
    return TaskView(
        label=task.label,
        env=suite.facts["env"],
        env_kwargs=suite.facts["env_kwargs"],
        public_seeds=SeedRange(start=0, stop=spec.public_seeds),
        private_seed_count=spec.private_seeds,
        minigrid_version=suite.facts["versions"].get("minigrid"),
        versions=suite.facts["versions"],
        low=task.low,
        high=task.high,
        suite_digest=suite.facts["digest"],
        best_possible=suite.best_return,
    )


def build_submission_view(viewer: Viewer, submission: Submission) -> SubmissionView:
    db, challenge, is_own = viewer.db, viewer.challenge, viewer.can_manage_submission(submission)
    question = questions.get_question(db, submission)
    view = SubmissionView(
        id=submission.id,
        url=f"{context.get_public_url()}/submissions/{submission.id}",
        challenge=challenge.slug,
        version=challenge.version,
        team=submission.team.display_name,
        submitted_at=submission.created_at,
        status=submission.status,  # type: ignore[arg-type]
        question_state=question.state if question else None,
        late_penalty=submission.penalty,
    )
    runs = results.get_runs(db, submission.id, challenge.version, private=False)
    visible_runs = task_visibility.filter_visible_runs(viewer, runs)
    if submission.status == "scored":
        view.result = _build_score_view(viewer, submission, runs, with_output=is_own)
    if submission.status == "scored" and viewer.can_view_private:
        private_runs = results.get_runs(db, submission.id, challenge.version, private=True)
        view.private_result = _build_score_view(viewer, submission, private_runs, with_output=viewer.is_organiser)
        view.private_error = task_visibility.get_visible_error(viewer, private_runs) if is_own else None
    if submission.status in UNFINISHED:
        seeds = challenge.spec.public_seeds
        done = sum(seeds if run.state == "scored" else run.episodes_done for run in visible_runs)
        view.progress = Progress(done=done, total=seeds * len(visible_runs))
        if submission.status == "queued" and (queued := [run for run in runs if run.state == "queued"]):
            view.queue_position = max(1, run_queue.get_queue_position(db, queued[0]))
    if not is_own:
        return view
    can_answer = question and questions.is_answerable(submission, by_organiser=viewer.is_organiser)
    trials = submission.question if can_answer else None
    answer_id = question.answer_id if question else None
    has_hidden_failure = any(run.state == "failed" and run.suite.visibility != "open" for run in runs)
    cause = "hidden" if has_hidden_failure and submission.fault == "submission" else submission.fault
    next_step = _NEXT_STEPS.get(question.state if question else cause or "")
    if view.result:
        view.counting_instead = final_choice.find_overriding_choice(
            db, submission, can_view_private=viewer.can_view_private
        )
    owner_fields = {
        "candidates": trials and [Candidate(**trial) for trial in trials["candidates"]],
        "answered_by": answer_id,
        "error": task_visibility.get_visible_error(viewer, runs) if has_hidden_failure else submission.error,
        "fault": submission.fault,
        "next_step": next_step and next_step.format(answer_id=answer_id),
        "output": next((run.output for run in visible_runs if run.state == "failed"), None),
        "hidden": submission.hidden,
        "chosen": submission.chosen,
        "files": _build_file_views(submission.files),
        "attachments": _build_file_views(submission.attachments),
        "reproduce": _build_reproduce_command(submission, view.result),
    }
    return view.model_copy(update=owner_fields)


def _build_file_views(files: Sequence[File]) -> list[FileView]:
    return [FileView(name=file.name, size=file.size, sha256=file.digest) for file in files]


def _build_score_view(
    viewer: Viewer, submission: Submission, runs: Sequence[Run], *, with_output: bool
) -> ScoreView | None:
    score = viewer.db.get(Score, (submission.id, runs[0].suite.version, runs[0].suite.private)) if runs else None
    if not score:
        return None
    tasks = [
        TaskResult(
            **run.summary or {},
            label=viewer.challenge.spec.tasks[run.suite.task].label,
            best_possible=run.suite.best_return,
            output=run.output if with_output else None,
        )
        for run in task_visibility.filter_visible_runs(viewer, runs)
    ]
    return ScoreView(
        mean_return=score.mean_return,
        ci95=(score.low, score.high),
        success_rate=score.success_rate,
        ranked_by=results.get_metric_name([run.suite for run in runs]),
        figure=score.figure,
        score=standings.get_penalised_score(score.figure, submission.penalty),
        score_ci95=standings.get_penalised_interval(score, submission.penalty),
        exact=all((run.summary or {}).get("exact") for run in runs),
        best_possible=results.get_best_possible_score([run.suite for run in runs]),
        agent=score.agent,
        device=tasks[0].device,
        tasks=tasks,
        hidden_tasks=task_visibility.list_hidden_scores(viewer, runs),
    )


def _build_reproduce_command(submission: Submission, result: ScoreView | None) -> str:
    file_names = [re.sub("^-", "./-", file.name) for file in submission.files]
    names = sorted(file_names, key=lambda name: (not name.endswith(".py"), bool(get_primary_suffix(name))))
    is_shipped = submission.team.is_baseline or not names
    target, zip_command = (submission.agent or "") if is_shipped else names[0], ""
    if len(names) > 1 and target.endswith(".py"):  # Only a model's second file is found beside it.
        target = f"submission-{submission.id}.zip"
        zip_command = f"{shlex.join(['python', '-m', 'zipfile', '--create', target, *names])} && "
    arguments = ["gridarena", "evaluate", target, "--challenge", submission.challenge.slug]
    arguments += ["--server", context.get_public_url()]
    if submission.agent and not is_shipped:
        arguments += ["--agent", submission.agent]
    # Pin the calibrated and assumed options: the challenge's defaults or the calibration may change.
    scored = result.tasks[0] if result else None
    inferred_options = {name: scored.options[name] for name in (*scored.calibrated, *scored.assumed)} if scored else {}
    for name, value in (submission.options | inferred_options).items():
        arguments += ["--option", f"{name}={format_option_value(value)}"]
    return zip_command + shlex.join(arguments)
