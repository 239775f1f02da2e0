"""Finds the submissions that one team may have copied from another, for organisers. It changes no score."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cache
from itertools import combinations
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple

from cachetools import LRUCache, cached
from sqlalchemy import func, select
from sqlalchemy.orm import joinedload

from gridarena.evaluator.similarity.behaviour import Behaviour, Kind
from gridarena.evaluator.similarity.comparison import MAX_MATCHED_TEAMS, Match, find_matches, is_derived_from
from gridarena.plugins.registry import get_registry
from gridarena.server.reports.tables import Table
from gridarena.server.storage.database import Db
from gridarena.server.storage.files import compute_digest
from gridarena.server.storage.models import Challenge, File, Standing, StoredBehaviour, Submission, Team

MAX_COMPARED_SUBMISSIONS = 3000
"""Beyond this, outputs are compared only for each team's ranked submissions and its share of the newest."""
_MIN_CODE_NODES, _MIN_GENERIC_CODE_NODES = 50, 150
_GENERIC_KINDS = {Kind.CONVERGED, Kind.FLAWLESS_ACTIONS, Kind.TRIVIAL}
"""Independent agents of these kinds can be identical."""

type Pair = tuple[int, int]


class Exemption(StrEnum):
    CONVERGED = "Its table has converged to the optimal values, which is no evidence either way"
    COMMON = f"Over {MAX_MATCHED_TEAMS} teams have this agent, so it probably has a public source"
    GENERIC = "Another team has the same file or code, but it is too simple or too predictable to be evidence"
    STARTER = "It is a baseline or a starter file"


class Flag(NamedTuple):
    first: Submission
    second: Submission
    similarity: float
    evidence: str


@dataclass(frozen=True)
class SimilarityReport:
    flags: Sequence[Flag]
    """In the order of the second submission's arrival, and then of the first's."""
    exemptions: Mapping[Exemption, Sequence[Submission]]
    """Each team's earliest submission that is not flagged for this reason."""
    unprobed_count: int

    @property
    def earliest_flags(self) -> list[Flag]:
        """For each flagged submission, its match that arrived first."""
        return list({flag.second.id: flag for flag in reversed(self.flags)}.values())[::-1]


def build_similarity_report(db: Db, challenge: Challenge) -> SimilarityReport:
    """An upload by the challenge's staff is a starter file, unless it is hidden."""
    comparison = _Comparison(db, challenge)
    comparison.compare_behaviours()
    comparison.compare_code()
    comparison.compare_files()
    return comparison.build_report()


def build_similarity_table(db: Db, challenge: Challenge) -> Table:
    """Team A submitted first. A row without a team B is no flag: it says why a submission cannot be judged."""
    report, rows = build_similarity_report(db, challenge), []
    for first, second, similarity, evidence in report.flags:
        times = [submission.created_at.isoformat("T", "seconds") for submission in (first, second)]
        text = f"{evidence}. Submission {first.id} came first, at {times[0]}, and submission {second.id} at {times[1]}."
        rows.append([first.team.name, second.team.name, first.id, second.id, round(similarity, 4), text])
    for exemption in (Exemption.CONVERGED, Exemption.COMMON):
        for submission in report.exemptions.get(exemption, ()):
            rows.append([submission.team.name, None, submission.id, None, None, f"Not flagged. {exemption}."])
    return Table("team_a team_b submission_a submission_b similarity evidence", rows)


class _Comparison:
    """Collects matches and exemptions by submission id. Where several kinds of evidence apply, the last is shown."""

    def __init__(self, db: Db, challenge: Challenge) -> None:
        self._db, self._challenge = db, challenge
        columns = (Submission.id, Submission.team_id, Submission.by_staff, Submission.hidden)
        query = select(*columns).join(Team).where(Submission.challenge_id == challenge.id, ~Team.is_baseline)
        submissions = db.execute(query.order_by(Submission.created_at, Submission.id)).all()
        self._team_ids = {row.id: row.team_id for row in submissions if not row.by_staff}
        self._arrival_order = {row.id: index for index, row in enumerate(submissions)}
        self._starter_ids = {row.id for row in submissions if row.by_staff and not row.hidden}
        fields = [column for column in StoredBehaviour.__table__.c if column.name != "packed"]
        probed = select(*fields).join(Submission).where(Submission.challenge_id == challenge.id)
        rows = db.execute(probed.order_by(StoredBehaviour.submission_id, StoredBehaviour.task)).all()
        self._starter_rows = [row for row in rows if row.submission_id in self._starter_ids]
        self._rows = [row for row in rows if row.submission_id in self._team_ids]
        self._code_rows = {row.submission_id: row for row in self._rows if row.code_digest}
        self._generic_ids = {row.submission_id for row in self._rows if row.kind in _GENERIC_KINDS}
        self._matches: dict[Pair, Match] = {}
        self._exemptions: dict[int, Exemption] = {}

    def compare_behaviours(self) -> None:
        starter_code = {row.code_digest for row in self._starter_rows} - {None}
        for row in self._rows:
            if row.baseline or row.code_digest in starter_code:
                self._exemptions[row.submission_id] = Exemption.STARTER
            elif row.kind == Kind.CONVERGED:
                self._exemptions.setdefault(row.submission_id, Exemption.CONVERGED)
        compared_ids = self._select_compared_ids()
        for digest in dict.fromkeys(row.probe_digest for row in self._rows):
            ids = (row.submission_id for row in self._rows if row.probe_digest == digest)
            teams = tuple((key, self._team_ids[key]) for key in dict.fromkeys(ids) if key in compared_ids)
            starter_ids = tuple(row.submission_id for row in self._starter_rows if row.probe_digest == digest)
            derived_ids, matches = _compare_outputs(self._db, self._challenge.secret, digest, teams, starter_ids)
            self._exemptions |= dict.fromkeys(derived_ids, Exemption.STARTER)
            self._matches |= matches

    def compare_code(self) -> None:
        for ids in self._group_across_teams((row.code_digest, key) for key, row in self._code_rows.items()):
            node_count = self._code_rows[ids[0]].code_node_count
            if node_count >= (_MIN_CODE_NODES if self._generic_ids.isdisjoint(ids) else _MIN_GENERIC_CODE_NODES):
                self._add_group(ids, "The same code, apart from comments, names and layout")
            elif node_count:
                self._add_exemptions(ids, Exemption.GENERIC)

    def compare_files(self) -> None:
        """Two ONNX exports of one architecture differ only in their weights, so only the largest file is evidence."""
        query = select(File.digest, File.submission_id).join(Submission).where(~File.is_attachment)
        query = query.where(Submission.challenge_id == self._challenge.id)
        starter_digests = {digest for digest, key in self._db.execute(query) if key in self._starter_ids}
        for agent in get_registry().agents.values():
            starter_digests.update(map(_compute_file_digest, agent.weights.values()))
        largest_files = self._db.execute(query.where(2 * File.size >= Submission.size))
        keys = ((digest, key) for digest, key in largest_files if digest not in starter_digests)
        for ids in self._group_across_teams(keys):
            if self._generic_ids.isdisjoint(ids):
                self._add_group(ids, "The same file")
            else:
                self._add_exemptions(ids, Exemption.GENERIC)

    def build_report(self) -> SimilarityReport:
        order, team_ids = self._arrival_order, self._team_ids
        exempt_ids = {key for key, exemption in self._exemptions.items() if exemption is Exemption.STARTER}
        # For each submission, its earliest match in each other team.
        earliest: defaultdict[int, dict[int, int]] = defaultdict(dict)
        edges = [edge for pair in self._matches if exempt_ids.isdisjoint(pair) for edge in (pair, pair[::-1])]
        for key, other in sorted(edges, key=lambda edge: order[edge[1]]):
            earliest[key].setdefault(team_ids[other], other)
        common_ids = {key for key, by_team in earliest.items() if len(by_team) >= MAX_MATCHED_TEAMS}
        self._add_exemptions(common_ids, Exemption.COMMON)
        pairs = [
            (first, second)
            for second in sorted(earliest.keys() - common_ids, key=order.__getitem__)
            for first in earliest[second].values()
            # A team that uploads its own agent again has not copied it from the team that copied it in between.
            if first not in common_ids and order[first] < order[earliest[first][team_ids[second]]]
        ]
        flagged_ids = {key for pair in pairs for key in pair}
        exempt: dict[tuple[Exemption, int], int] = {}
        for key in sorted(self._exemptions.keys() - flagged_ids, key=order.__getitem__):
            exempt.setdefault((self._exemptions[key], team_ids[key]), key)
        query = select(Submission).where(Submission.id.in_({*flagged_ids, *exempt.values()}))
        submissions = {row.id: row for row in self._db.scalars(query.options(joinedload(Submission.team)))}
        flags = [Flag(submissions[a], submissions[b], *self._matches[min(a, b), max(a, b)]) for a, b in pairs]
        exemptions = defaultdict(list)
        for (exemption, _), key in exempt.items():
            exemptions[exemption].append(submissions[key])
        return SimilarityReport(flags, dict(exemptions), self._count_unprobed())

    def _select_compared_ids(self) -> set[int]:
        probed_ids = {row.submission_id for row in self._rows}
        if len(probed_ids) <= MAX_COMPARED_SUBMISSIONS:
            return probed_ids
        ids_by_team = defaultdict(list)
        for key in sorted(probed_ids):
            ids_by_team[self._team_ids[key]].append(key)
        count = max(1, MAX_COMPARED_SUBMISSIONS // len(ids_by_team))
        ranked_ids = self._db.scalars(select(Standing.submission_id).filter_by(challenge_id=self._challenge.id))
        return {*ranked_ids, *(key for ids in ids_by_team.values() for key in ids[-count:])}

    def _group_across_teams(self, keyed_ids: Iterable[tuple[Hashable, int]]) -> list[list[int]]:
        groups = defaultdict(set)
        for value, key in keyed_ids:
            if key in self._team_ids:
                groups[value].add(key)
        return [sorted(ids) for ids in groups.values() if len({self._team_ids[key] for key in ids}) > 1]

    def _add_group(self, ids: Sequence[int], evidence: str) -> None:
        if len({self._team_ids[key] for key in ids}) > MAX_MATCHED_TEAMS:
            self._add_exemptions(ids, Exemption.COMMON)
            return
        for pair in combinations(ids, 2):
            # Programs that share one file, such as a template, may differ in their weights.
            code_digests = {self._code_rows[key].code_digest for key in pair if key in self._code_rows}
            if self._team_ids[pair[0]] != self._team_ids[pair[1]] and len(code_digests) < 2:
                self._matches[pair] = Match(1.0, evidence)

    def _add_exemptions(self, ids: Iterable[int], exemption: Exemption) -> None:
        for key in ids:
            self._exemptions.setdefault(key, exemption)

    def _count_unprobed(self) -> int:
        is_probed = select(StoredBehaviour.task).filter_by(submission_id=Submission.id).exists()
        query = select(func.count(Submission.id)).join(Team).where(~Team.is_baseline, ~Submission.pruned, ~is_probed)
        is_scored = (Submission.challenge_id == self._challenge.id) & (Submission.status == "scored")
        return self._db.scalars(query.where(is_scored)).one()


@cached(LRUCache(16), key=lambda db, *arguments: arguments, lock=Lock())
def _compare_outputs(
    db: Db, secret: str, probe_digest: str, teams: tuple[Pair, ...], starter_ids: tuple[int, ...]
) -> tuple[set[int], dict[Pair, Match]]:
    """Return the submissions that derive from a starter file, and the matches among the others.

    `teams` has each submission's id, ascending, with its team's. `secret` distinguishes sites in the cache's key.
    """
    team_ids = dict(teams)
    query = select(StoredBehaviour.submission_id, StoredBehaviour.packed).filter_by(probe_digest=probe_digest)
    rows: Any = db.execute(query.where(StoredBehaviour.submission_id.in_([*team_ids, *starter_ids])))
    behaviours = {key: Behaviour.from_bytes(packed) for key, packed in rows}
    starters = [behaviours.pop(key) for key in starter_ids if key in behaviours]
    derived_ids = {key for key, own in behaviours.items() if any(is_derived_from(own, other) for other in starters)}
    ids = sorted(behaviours.keys() - derived_ids)
    matches = find_matches([behaviours[key] for key in ids], [team_ids[key] for key in ids])
    return derived_ids, {(ids[first], ids[second]): match for (first, second), match in matches.items()}


@cache
def _compute_file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return compute_digest(file)
