"""One team's ranks and counting submission, for its Team page and `gridarena status`."""

from typing import Literal

from pydantic import BaseModel, Field

from gridarena.server.competition import task_visibility
from gridarena.server.competition.access import Viewer
from gridarena.server.competition.final_choice import find_visible_choice
from gridarena.server.reports.leaderboards import LeaderboardEntry, get_snapshot
from gridarena.server.reports.pending_results import find_lost_results
from gridarena.server.scoring import deadlines, results, standings
from gridarena.server.storage.models import Submission, Team


class LeaderboardPosition(BaseModel):
    board: Literal["public", "frozen", "final"]
    team_count: int
    entry: LeaderboardEntry
    provisional: bool = Field(description="Whether this is a final board that still waits for results.")


class CountingSubmission(BaseModel):
    submission: int
    public_score: float
    chosen: bool = Field(description="Whether the team chose it. If not, it is the team's best on the public seeds.")
    best_submission: int
    best_public_score: float
    replaces: int | None = Field(description="After the close, the chosen or best submission that failed in private.")


class TeamStanding(BaseModel):
    public: LeaderboardPosition | None = Field(
        default=None, description="During a freeze, as it was when the board froze."
    )
    counting: CountingSubmission | None = Field(
        default=None, description="The submission that the final rank comes from."
    )
    final: LeaderboardPosition | None = Field(default=None, description="Once the challenge has closed for every team.")
    unranked: str | None = Field(default=None, description="Why the team has no final rank, once it has closed.")


def get_team_standing(viewer: Viewer) -> TeamStanding:
    team, is_closed = viewer.team, deadlines.is_closed(viewer.challenge)
    if team is None:
        return TeamStanding()
    counting = None if team.disqualified else _get_counting_submission(viewer, team)
    final = _get_position(viewer, "final") if is_closed else None
    return TeamStanding(
        public=_get_position(viewer, viewer.resolve_board("public")),
        counting=counting,
        final=final,
        unranked=_get_unranked_reason(viewer, team, counting) if is_closed and not final else None,
    )


def _get_position(viewer: Viewer, board: str) -> LeaderboardPosition | None:
    snapshot = get_snapshot(viewer.db, viewer.challenge, board)
    entry = snapshot.get_team_entry(viewer.team)
    if entry is None:
        return None
    team_count, provisional = snapshot.ranking.team_count, bool(snapshot.pending_teams)
    return LeaderboardPosition(board=board, team_count=team_count, entry=entry, provisional=provisional)  # type: ignore[arg-type]


def _get_counting_submission(viewer: Viewer, team: Team) -> CountingSubmission | None:
    db = viewer.db
    choice = find_visible_choice(db, team, can_view_private=viewer.can_view_private)
    first_choice = standings.find_final_choice(db, team)
    scores = {row.id: round(row.score, 12) for row in db.execute(standings.select_eligible(team))}
    if choice is None or choice not in scores:
        return None
    best = next(iter(scores))
    return CountingSubmission(
        submission=choice,
        public_score=scores[choice],
        chosen=db.get_one(Submission, choice).chosen,
        best_submission=best,
        best_public_score=scores[best],
        replaces=None if choice == first_choice else first_choice,
    )


def _get_unranked_reason(viewer: Viewer, team: Team, counting: CountingSubmission | None) -> str:
    if team.disqualified:
        return "Your team is disqualified."
    if find_lost_results(viewer.db, viewer.challenge).get(team.id):
        return "The challenge changed after your submission's files were deleted. Ask an organiser to score them again."
    if counting is None:
        return "Your team has no scored submission that counts."
    runs = results.get_runs(viewer.db, counting.submission, viewer.challenge.version, private=True)
    stage = "in its exact run" if viewer.challenge.spec.final == "exact" else "on the private seeds"
    if error := task_visibility.get_visible_error(viewer, runs):
        return f"Submission {counting.submission} failed {stage}. An organiser can run it again. The error was: {error}"
    return f"Submission {counting.submission} is still waiting for its result {stage}."
