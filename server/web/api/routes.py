"""The JSON API. Each docstring here is its operation's description in OpenAPI."""

from datetime import datetime
from typing import Any, Literal

from apiflask import APIBlueprint
from flask import Response
from pydantic import BaseModel, Field
from sqlalchemy import func, select

from gridarena.server.accounts import auth
from gridarena.server.competition import access, attachments, final_choice, submissions, task_visibility, uploads
from gridarena.server.reports import exports, leaderboards
from gridarena.server.reports.leaderboards import Leaderboard
from gridarena.server.reports.team_standing import TeamStanding, get_team_standing
from gridarena.server.storage.models import Run, Submission
from gridarena.server.web import context, transfers
from gridarena.server.web.api import episodes, resources, runtime
from gridarena.server.web.context import get_current_user, get_db, require_user

api = APIBlueprint("api", __name__, url_prefix="/api/v1")
diagnosis_api = APIBlueprint("diagnosis", __name__, url_prefix=api.url_prefix)

_BINARY = {"type": "string", "format": "binary"}
UPLOAD_BODY: dict[str, Any] = {
    "type": "object",
    "required": ["checkpoint"],
    "properties": {
        "checkpoint": {"type": "array", "items": _BINARY, "minItems": 1, "maxItems": uploads.MAX_UPLOAD_FILES},
        "attachment": {"type": "array", "items": _BINARY, "maxItems": attachments.MAX_ATTACHMENTS},
        "agent": {"type": "string", "description": "The reader to use. By default the file's content decides."},
        "options": {"type": "string", "description": "A JSON object, or KEY=VALUE pairs."},
    },
}


def _describe_response(status: int, description: str, content: dict[str, Any]) -> Any:
    return {status: {"description": description, "content": content}}


class PageQuery(BaseModel):
    offset: int = Field(default=0, ge=0, le=10**9)
    limit: int = Field(default=50, ge=1, le=1000)


class BoardQuery(BaseModel):
    board: Literal["public", "frozen", "final"] | None = Field(
        default=None,
        description="By default, final once it has closed. `frozen` is the public board as participants see it.",
    )


class BoardPageQuery(PageQuery, BoardQuery):
    q: str = Field(default="", max_length=200, description="Only entries whose name holds this text, in any case.")


class TaskQuery(BaseModel):
    task: int = Field(default=0, ge=0, description="Its index among the challenge's tasks.")


class EpisodeQuery(PageQuery, TaskQuery):
    order: Literal["seed", "worst"] = "seed"


class WaitQuery(BaseModel):
    wait: float = Field(
        default=0, ge=0, allow_inf_nan=False, description="Respond when it ends, or after this many seconds."
    )


class ChallengePage(BaseModel):
    total: int
    offset: int
    challenges: list[resources.ChallengeSummary]


class SubmissionPage(BaseModel):
    total: int
    offset: int
    submissions: list[resources.SubmissionView]


class Answer(BaseModel):
    options: dict[str, Any] | str = Field(description="An object, or KEY=VALUE pairs as in an upload.")


class Credentials(BaseModel):
    name: str = Field(max_length=200)
    password: str = Field(max_length=1000)
    label: str = Field(default="", max_length=200)


class NewToken(BaseModel):
    token: str


class TokenView(BaseModel):
    id: int
    label: str
    created_at: datetime


class Me(BaseModel):
    name: str
    role: str
    tokens: list[TokenView]


@api.get("/challenges")
@api.input(PageQuery, location="query", arg_name="page")
@api.output(ChallengePage)
def list_challenges(page: PageQuery) -> ChallengePage:
    """List the challenges that you may see."""
    viewers = access.list_visible_challenges(get_db(), get_current_user())
    summaries = [resources.build_challenge_summary(viewer) for viewer in viewers[page.offset :][: page.limit]]
    return ChallengePage(total=len(viewers), offset=page.offset, challenges=summaries)


@api.get("/challenges/<slug>")
@api.output(resources.ChallengeView)
def get_challenge(slug: str) -> resources.ChallengeView:
    """Get a challenge's tasks, public seeds and rules, with your deadline and quota."""
    return resources.build_challenge_view(context.get_viewer(slug))


@api.get("/challenges/<slug>/leaderboard")
@api.input(BoardPageQuery, location="query", arg_name="query")
@api.output(Leaderboard)
def get_leaderboard(slug: str, query: BoardPageQuery) -> Response:
    """Get a leaderboard, best first."""
    viewer = context.get_viewer(slug)
    snapshot = leaderboards.get_snapshot(get_db(), viewer.challenge, viewer.resolve_board(query.board))
    board = snapshot.get_page(query.offset, query.limit, search=query.q, own_team=viewer.team)
    return Response(board.model_dump_json(), mimetype="application/json")


@api.get("/challenges/<slug>/leaderboard.csv")
@api.input(BoardQuery, location="query", arg_name="query")
@api.doc(responses=_describe_response(200, "The board", {"text/csv": {"schema": {"type": "string"}}}))
def get_leaderboard_csv(slug: str, query: BoardQuery) -> Response:
    """Get a whole leaderboard as CSV."""
    context.limit_anonymous_requests()
    viewer = context.get_viewer(slug)
    board_name = viewer.resolve_board(query.board)
    board = leaderboards.get_snapshot(get_db(), viewer.challenge, board_name, require_ranges=True).get_page()
    return transfers.make_csv_response(exports.build_leaderboard_table(board).to_csv(), f"{slug}-{board.board}.csv")


@api.get("/challenges/<slug>/standing")
@api.output(TeamStanding)
@api.doc(security="token")
def get_standing(slug: str) -> TeamStanding:
    """Get your team's rank, the submission that counts and, after the close, its final result."""
    require_user()
    return get_team_standing(context.get_viewer(slug))


@api.post("/challenges/<slug>/submissions")
@api.input(WaitQuery, location="query", arg_name="query")
@api.output(resources.SubmissionView, status_code=201)
@api.doc(security="token")
def create_submission(slug: str, query: WaitQuery) -> tuple[resources.SubmissionView, int]:
    """Upload a checkpoint.

    It is safe to repeat: the same files and options from the same team get 200 and the first submission. Other
    attachments then replace its own, unless they would be later than it was.
    """
    require_user()
    viewer = context.get_viewer(slug)
    transfers.receive_upload(viewer)
    submission, is_new = transfers.submit_upload(viewer)
    transfers.wait_until_finished(submission, query.wait)
    return resources.build_submission_view(viewer, submission), 201 if is_new else 200


@api.get("/challenges/<slug>/submissions")
@api.input(PageQuery, location="query", arg_name="page")
@api.output(SubmissionPage)
@api.doc(security="token")
def list_submissions(slug: str, page: PageQuery) -> SubmissionPage:
    """List your team's submissions, newest first."""
    require_user()
    viewer = context.get_viewer(slug)
    is_own = Submission.team_id == (viewer.team and viewer.team.id)
    query = select(Submission).where(is_own).order_by(-Submission.id).offset(page.offset).limit(page.limit)
    views = [resources.build_submission_view(viewer, submission) for submission in get_db().scalars(query).all()]
    total = get_db().scalars(select(func.count()).where(is_own)).one()
    return SubmissionPage(total=total, offset=page.offset, submissions=views)


@api.get("/submissions/<int:submission_id>")
@api.input(WaitQuery, location="query", arg_name="query")
@api.output(resources.SubmissionView)
def get_submission(submission_id: int, query: WaitQuery) -> resources.SubmissionView:
    """Get a submission's status and result."""
    viewer, submission = context.load_submission(submission_id)
    transfers.wait_until_finished(submission, query.wait)
    return resources.build_submission_view(viewer, submission)


@api.post("/submissions/<int:submission_id>/options")
@api.input(Answer, arg_name="body")
@api.input(WaitQuery, location="query", arg_name="query")
@api.output(resources.SubmissionView)
@api.doc(security="token")
def resubmit_with_options(submission_id: int, body: Answer, query: WaitQuery) -> resources.SubmissionView:
    """Score the files of a submission that has `candidates` with these options. It gives the new submission."""
    viewer, original = context.load_own_submission(submission_id)
    options = uploads.parse_options([body.options]) if isinstance(body.options, str) else body.options
    submission = submissions.resubmit_with_options(get_db(), original, options, by_organiser=viewer.is_organiser)
    transfers.wait_until_finished(submission, query.wait)
    return resources.build_submission_view(viewer, submission)


@api.post("/submissions/<int:submission_id>/cancel")
@api.output(resources.SubmissionView)
@api.doc(security="token")
def cancel_submission(submission_id: int) -> resources.SubmissionView:
    """Cancel an unfinished submission, at no cost to your quota."""
    viewer, submission = context.load_own_submission(submission_id)
    submissions.cancel_submission(context.get_app_context(), get_db(), submission)
    return resources.build_submission_view(viewer, submission)


@api.post("/submissions/<int:submission_id>/choose")
@api.output(resources.SubmissionView)
@api.doc(security="token")
def choose_submission(submission_id: int) -> resources.SubmissionView:
    """Choose the submission that your team's final rank comes from."""
    viewer, submission = context.load_own_submission(submission_id)
    final_choice.choose_submission(get_db(), submission, by_organiser=viewer.is_organiser)
    return resources.build_submission_view(viewer, submission)


@api.delete("/submissions/<int:submission_id>/choose")
@api.output(resources.SubmissionView)
@api.doc(security="token")
def withdraw_choice(submission_id: int) -> resources.SubmissionView:
    """Take the choice of this submission back, so that your team's best public one counts again."""
    viewer, submission = context.load_own_submission(submission_id)
    final_choice.withdraw_choice(get_db(), submission, by_organiser=viewer.is_organiser)
    return resources.build_submission_view(viewer, submission)


@api.get("/submissions/<int:submission_id>/episodes")
@api.input(EpisodeQuery, location="query", arg_name="query")
@api.output(episodes.EpisodePage)
def list_episodes(submission_id: int, query: EpisodeQuery) -> episodes.EpisodePage:
    """List a submission's public episodes."""
    run = _load_public_run(submission_id, query.task)
    return episodes.build_episode_page(run, query.order, query.offset, query.limit)


@api.get("/submissions/<int:submission_id>/episodes/<int:seed>")
@api.input(episodes.ReplayQuery, location="query", arg_name="query")
@api.output(episodes.ReplayView)
@api.doc(responses={202: "It is still being rendered. The body is the same, with `rendering` and no pictures."})
def get_replay(submission_id: int, seed: int, query: episodes.ReplayQuery) -> tuple[episodes.ReplayView, int]:
    """Get every frame of one public episode."""
    view = episodes.build_replay_view(get_db(), _load_public_run(submission_id, query.task), seed, query.wait)
    return view, 202 if view.rendering else 200


@diagnosis_api.get("/submissions/<int:submission_id>/diagnosis")
@diagnosis_api.input(TaskQuery, location="query", arg_name="query")
@diagnosis_api.output(episodes.DiagnosisView)
def get_diagnosis(submission_id: int, query: TaskQuery) -> episodes.DiagnosisView:
    """Get a submission's public failures, grouped by how far they got, and where its return is lost."""
    return episodes.build_diagnosis_view(get_db(), _load_public_run(submission_id, query.task))


@diagnosis_api.get("/submissions/<int:submission_id>/episodes/<int:seed>/explanation")
@diagnosis_api.input(TaskQuery, location="query", arg_name="query")
@diagnosis_api.output(episodes.ExplanationView)
def get_explanation(submission_id: int, seed: int, query: TaskQuery) -> episodes.ExplanationView:
    """Get one public episode's loop, its first wrong step, the solver's episode and the agent's scores."""
    viewer, submission = context.load_submission(submission_id)
    is_own, run = viewer.can_manage_submission(submission), _load_public_run(submission_id, query.task)
    return episodes.build_explanation_view(get_db(), run, seed, is_own=is_own, is_pruned=submission.pruned)


def _load_public_run(submission_id: int, task_index: int) -> Run:
    context.limit_anonymous_requests()
    return task_visibility.get_public_run(*context.load_submission(submission_id), task_index)


@api.get("/submissions/<int:submission_id>/files/<name>")
@api.doc(
    security="token", responses=_describe_response(200, "The file", {"application/octet-stream": {"schema": _BINARY}})
)
def download_file(submission_id: int, name: str) -> Response:
    """Download one of your team's files."""
    return transfers.send_submission_file(context.load_own_submission(submission_id)[1], name)


@api.get("/runtime")
@api.output(runtime.RuntimeView)
@api.doc(security="token")
def get_runtime() -> runtime.RuntimeView:
    """Get the Python version and the packages with which uploaded code runs."""
    require_user()
    return runtime.build_runtime_view()


@api.get("/me")
@api.output(Me)
@api.doc(security="token")
def get_me() -> Me:
    """Get your name, role and tokens."""
    user = require_user()
    tokens = [TokenView.model_validate(token, from_attributes=True) for token in auth.list_api_tokens(get_db(), user)]
    return Me(name=user.name, role=user.role, tokens=tokens)


@api.post("/tokens")
@api.input(Credentials, arg_name="credentials")
@api.output(NewToken, status_code=201)
def create_token(credentials: Credentials) -> NewToken:
    """Exchange your name and password for a token."""
    user = auth.authenticate_user(get_db(), credentials.name, credentials.password, context.get_client_address())
    return NewToken(token=auth.issue_token(get_db(), user, label=credentials.label))


@api.delete("/tokens/<int:token_id>")
@api.doc(security="token", responses=_describe_response(204, "Revoked", {}))
def revoke_token(token_id: int) -> Response:
    """Revoke one of your tokens."""
    auth.revoke_token(get_db(), require_user(), token_id)
    return Response(status=204)
