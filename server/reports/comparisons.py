"""Compares two submissions on the same seeds."""

from typing import NamedTuple

import numpy as np

from gridarena.plugins.hooks import Episode
from gridarena.server.competition import task_visibility
from gridarena.server.competition.access import Viewer
from gridarena.server.errors import ApiError
from gridarena.server.reports import rankings
from gridarena.server.reports.significance import SeedSet, SubmissionScore, compare_intervals, run_paired_tests
from gridarena.server.scoring import results, standings
from gridarena.server.storage.database import Db
from gridarena.server.storage.models import Score, Submission

_MAX_OWN_SUBMISSIONS = 100


class ScoreDifference(NamedTuple):
    lead: float
    """The first score minus the second."""
    separated: bool


def compare_scores(db: Db, first: Submission, second: Submission, *, private: bool) -> ScoreDifference | None:
    """Apply the test behind a leaderboard's rank ranges. Returns None unless both have a score on those seeds."""
    challenge, pair, intervals = first.challenge, [], []
    for submission in (first, second):
        if not (score := db.get(Score, (submission.id, submission.challenge.version, private))):
            return None
        penalty = submission.penalty or 0.0
        pair.append(SubmissionScore(submission.id, standings.get_penalised_score(score.figure, penalty), penalty))
        is_point = score.figure_low == score.figure_high
        intervals.append(None if is_point else standings.get_penalised_interval(score, penalty))
    if rankings.is_exact(challenge, "final" if private else "public"):
        separated = compare_intervals([entry.score for entry in pair], intervals)
    else:
        separated = run_paired_tests(db, SeedSet.from_challenge(challenge, private=private), pair).separated
    return ScoreDifference(pair[0].score - pair[1].score, bool(separated[0, 1]))


class Comparison:
    """Compares the public episodes that `viewer` may see. A win is one in which `first` has the higher return."""

    def __init__(self, viewer: Viewer, first: Submission, second: Submission) -> None:
        if first.challenge_id != second.challenge_id:
            raise ApiError("Those submissions are to different challenges, so they share no seeds.")
        runs = results.get_runs(viewer.db, first.id, first.challenge.version, private=False)
        tasks = range(max(1, len(task_visibility.filter_visible_runs(viewer, runs))))
        self._first, self._second = (
            [results.load_episodes(task_visibility.get_public_run(viewer, submission, task)) for task in tasks]
            for submission in (first, second)
        )
        self._deltas = np.array([self._first[task].returns - self._second[task].returns for task in tasks])
        self._masks = {"all": self._deltas != 0, "wins": self._deltas > 0, "losses": self._deltas < 0}
        self.counts = {kind: int(mask.sum()) for kind, mask in self._masks.items()}
        self.equal = self._deltas.size - self.counts["all"]

    def get_differing_episodes(self, kind: str, offset: int, limit: int) -> list[tuple[int, Episode, Episode]]:
        """Return (task, first episode, second episode) for a key of `counts`, the largest difference first."""
        magnitudes = np.abs(self._deltas) * self._masks[kind]
        order = np.argsort(-magnitudes, axis=None, kind="stable")[: self.counts[kind]][offset : offset + limit]
        positions = (divmod(index, self._deltas.shape[1]) for index in order.tolist())
        return [(task, self._first[task][seed], self._second[task][seed]) for task, seed in positions]


def list_comparison_candidates(
    viewer: Viewer, submission: Submission, selected: Submission | None = None
) -> dict[str, list[tuple[int, str, float]]]:
    """Return (submission id, name, score) by group, for all that `viewer` can compare with `submission`."""
    db, board, team = viewer.db, viewer.resolve_board(None), viewer.team
    rows, suffix = rankings.get_ranking(db, viewer.challenge, board).rows, ", by final score" * (board == "final")
    other_teams = [row for row in rows if not row.baseline and row.team_id != (team and team.id)]
    own_rows = db.execute(standings.select_eligible(team).limit(_MAX_OWN_SUBMISSIONS)).all() if team else []
    groups = {
        f"Teams{suffix}": [(row.submission, row.team, row.score) for row in other_teams],
        f"Baselines{suffix}": [(row.submission, row.team, row.score) for row in rows if row.baseline],
        "Your submissions": [(row.id, f"Submission {row.id}", row.score) for row in own_rows],
    }
    if selected and not any(selected.id == choice[0] for group in groups.values() for choice in group):
        score = db.get_one(Score, (selected.id, viewer.challenge.version, False))
        name = f"{selected.team.display_name} (#{selected.id})"
        groups["Other"] = [(selected.id, name, standings.get_penalised_score(score.figure, selected.penalty))]
    others = {name: [choice for choice in group if choice[0] != submission.id] for name, group in groups.items()}
    return {name: group for name, group in others.items() if group}
