"""The API's resources for a public run: its episodes, replays, diagnosis and explanations."""

import math
from typing import Literal

from pydantic import BaseModel, Field

from gridarena.evaluator.results.episodes import sort_worst_first
from gridarena.plugins.errors import TaskError
from gridarena.server.errors import ServiceUnavailable
from gridarena.server.reports import diagnoses, renderings
from gridarena.server.scoring import results
from gridarena.server.storage.database import Db
from gridarena.server.storage.models import Run
from gridarena.server.web import transfers
from gridarena.server.web.context import get_current_user

DEFAULT_WAIT_SECONDS = 50
"""Below the 60 seconds after which proxies and clients commonly time out."""


class ReplayQuery(BaseModel):
    task: int = Field(default=0, ge=0, description="Its index among the challenge's tasks.")
    wait: float | None = Field(
        default=None,
        ge=0,
        allow_inf_nan=False,
        description="Respond with 202 and `rendering` if it is not rendered after this many seconds. "
        f"The default is to wait {DEFAULT_WAIT_SECONDS} seconds, and then to respond with 503.",
    )


class EpisodeView(BaseModel):
    seed: int
    steps: int
    outcome: str
    total_reward: float


class EpisodePage(BaseModel):
    total: int
    offset: int
    episodes: list[EpisodeView]


class FrameView(BaseModel):
    changes: list[list[int]] = Field(description="Cells unlike the last frame's, as x, y, type, colour, state.")
    position: list[int]
    direction: int
    carrying: list[int] | None
    view: list[int] = Field(description="The agent's observation, flattened from (x, y, channel).")
    action: int | None
    reward: float


class PictureView(BaseModel):
    step: int
    action: int | list[int | float] | None
    action_name: str | None = Field(default=None, description="For an action with components, their names and values.")
    reward: float = Field(description="Of all the steps since the picture before.")
    picture: str | None = Field(description="A data: address. Null where the server cannot draw the task.")


class RenderingView(BaseModel):
    state: Literal["queued", "running"]
    progress: float = Field(description="From 0 to 1.")


class ReplayView(EpisodeView):
    """A Minigrid task has a mission, sizes and frames. Any other has pictures, of at most 200 of its steps."""

    mission: str | None = None
    width: int | None = None
    height: int | None = None
    view_size: int | None = None
    frames: list[FrameView] = []
    pictures: list[PictureView] = []
    milliseconds: int | None = Field(default=None, description="For how long each picture is shown.")
    rendering: RenderingView | None = Field(default=None, description="Set, with status 202, until it has pictures.")


class FailureGroupView(BaseModel):
    stage: str = Field(description="How far these episodes got.")
    count: int = Field(description="Among the failures that were examined.")
    share: float = Field(description="Of all episodes. An estimate where not every failure was examined.")
    mean_return: float
    lost_return: float | None
    endings: list[tuple[str, int]] = Field(description="What they did in the end, and how many did so.")
    example_seed: int


class DiagnosisView(BaseModel):
    episode_count: int
    won: int
    failed: int
    examined: int = Field(description="How many of the failures are in the groups. Of very many, a sample.")
    groups: list[FailureGroupView] = Field(description="The largest first.")
    unused_actions: list[str] = Field(description="The solver wins with these, and the agent never takes them.")
    best_return: float | None = Field(description="The mean return and the two losses add up to this.")
    best_is_reachable: bool = Field(description="It is that of the shortest wins, and not the most that the task pays.")
    lost_to_failures: float | None
    lost_to_extra_steps: float | None
    slowest_win_seed: int | None = Field(description="The win that lost the most.")
    worst_seed: int
    success_threshold: float | None = Field(description="The lowest return of a success, where the return decides.")
    endings: list[tuple[str, int]] = Field(description="For a task without a goal, how many episodes had each ending.")
    headline: str
    remarks: list[str]
    text: str = Field(description="All of it, for a terminal.")


class LoopView(BaseModel):
    first_step: int
    length: int


class ScoresView(BaseModel):
    kind: Literal["values", "logits", "probabilities"]
    steps: list[list[float | None]] = Field(description="For each step, a score for each action, or null without one.")


class ExplanationView(BaseModel):
    """Steps are counted from 1."""

    action_names: list[str] = Field(description="Empty unless the action space is Discrete.")
    actions: list[int] = Field(description="The agent's, as indices of `action_names`, where that is not empty.")
    loop: LoopView | None
    first_wrong_step: int | None = Field(description="The first step that leaves every shortest win.")
    solver_frames: list[FrameView] = Field(description="A shortest win that follows the agent until that step.")
    remarks: list[str]
    scores: ScoresView | None = Field(description="For the submission's own team and the organisers only.")
    why_no_scores: str | None


def build_episode_page(run: Run, order: Literal["seed", "worst"], offset: int, limit: int) -> EpisodePage:
    episodes = results.load_episodes(run)
    indices = sort_worst_first(episodes.returns, episodes.steps) if order == "worst" else episodes.seeds
    views = [EpisodeView(**episodes[index]._asdict()) for index in indices[offset : offset + limit].tolist()]
    return EpisodePage(total=len(episodes), offset=offset, episodes=views)


def build_replay_view(db: Db, run: Run, seed: int, wait: float | None = None) -> ReplayView:
    """If a worker does not render it within `wait` seconds, the view has `rendering`. Without `wait`, that raises."""
    replay = diagnoses.get_replay(db, run, seed, with_scores=False)
    episode = replay.episode._asdict()
    try:
        content = replay.suite.family.build_replay(replay.suite, seed, replay.actions.tobytes())
    except TaskError as error:
        raise ServiceUnavailable(str(error)) from None
    user, status = get_current_user(), None

    def poll_rendering() -> bool:
        nonlocal content, status
        if not (content := renderings.find_rendering(db, run, seed)):
            status = renderings.request_rendering(db, run, seed, user.id if user else None)
        return bool(content)

    if not content and not poll_rendering():
        transfers.wait_until(poll_rendering, run.submission_id, DEFAULT_WAIT_SECONDS if wait is None else wait)
    if content:
        return ReplayView(**episode, **content)
    if wait is None:
        raise ServiceUnavailable("This replay is still waiting for a worker to render it. Try again in a moment.")
    return ReplayView(**episode, rendering=RenderingView.model_validate(status, from_attributes=True))


def build_diagnosis_view(db: Db, run: Run) -> DiagnosisView:
    diagnosis = diagnoses.get_diagnosis(db, run)
    fields = diagnosis.to_dict()
    for group in (fields, *fields["groups"]):
        group["endings"] = list(group["endings"].items())  # A JSON object has no order.
    return DiagnosisView(**fields, headline=diagnosis.headline, remarks=diagnosis.remarks, text=str(diagnosis))


def build_explanation_view(db: Db, run: Run, seed: int, *, is_own: bool, is_pruned: bool) -> ExplanationView:
    replay = diagnoses.get_replay(db, run, seed, with_scores=is_own)
    with diagnoses.lock_analysis():
        suite, solver_actions, loop, remarks = replay.suite, replay.solver_actions, replay.loop, replay.remarks
        solution = None
        if solver_actions is not None and replay.first_wrong_step:
            solution = suite.family.build_replay(suite, seed, solver_actions.tobytes())
    scores, no_scores_reason = None, None
    if replay.scores is not None:
        rows = [[score if math.isfinite(score) else None for score in row] for row in replay.scores.tolist()]
        scores = ScoresView.model_validate({"kind": replay.score_kind, "steps": rows})
    elif not is_own:
        no_scores_reason = "The agent's scores for each action are shown to its own team."
    elif is_pruned:
        no_scores_reason = "The agent's scores for each action were deleted with its files."
    elif replay.score_kind:
        no_scores_reason = "In a long run, the agent's scores are kept only for the worst episodes of each ending."
    else:
        no_scores_reason = (
            "This run has no scores for each action. An agent that answers with an action alone gives none."
        )
    return ExplanationView(
        action_names=replay.action_names,
        actions=replay.actions.tolist() if replay.action_names else [],
        loop=LoopView(**loop._asdict()) if loop else None,
        first_wrong_step=replay.first_wrong_step,
        solver_frames=solution["frames"] if solution else [],
        remarks=remarks,
        scores=scores,
        why_no_scores=no_scores_reason,
    )
