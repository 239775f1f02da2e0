"""Previews the effect of a change on ranks, grades and penalties.

A preview makes the real change in a transaction, compares the results before and after it, and rolls back. Separate
code that predicted the effect could disagree with the change.
"""

import gc
import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from sqlalchemy import select

from gridarena.server.courses import courses, enrolment
from gridarena.server.courses.courses import Scope
from gridarena.server.courses.plan import Plan
from gridarena.server.reports.gradebooks import GradebookColumn, compute_total
from gridarena.server.scoring import deadlines
from gridarena.server.storage.database import Db
from gridarena.server.storage.models import Challenge, Course, Member, Submission, User

_MEMBER_FIELDS = ("grade", "final_score", "late_penalty", "final_rank", "public_score", "public_rank")
_PENDING = "not yet known"
_REOPENS, _CLOSES = "opens again, and its final ranks are hidden", "closes, and shows its final ranks"
_MARKS = {"marks", "total"}
_RANKS = {"final_rank", "public_rank"}


class Effect(NamedTuple):
    scope_slug: str
    """The slug of a challenge or a course."""
    subject: str
    changes: dict[str, tuple[Any, Any]]
    """Each field's value before and after."""

    def __str__(self) -> str:
        descriptions = (
            f"{name.replace('_', ' ')} from {_format_value(old)} to {_format_value(new)}"
            for name, (old, new) in self.changes.items()
        )
        return f"{self.scope_slug}, {self.subject}: {', '.join(descriptions)}"


@dataclass
class Preview[T]:
    plan: Plan
    effects: list[Effect]
    changes_published: bool
    """It changes the results of a challenge that has closed."""
    value: T
    """The change's return value. It is valid only if `is_applied`."""
    is_applied: bool = False

    @property
    def is_harmless(self) -> bool:
        """Whether it only adds records, with no warning and no effect on a result."""
        return self.plan.is_additive and not (self.plan.warnings or self.effects)

    @property
    def is_noop(self) -> bool:
        return self.plan.is_additive and not (self.plan.added or self.effects)

    @property
    def digest(self) -> str:
        """A hash of the content. A confirmation applies the change only if this has not changed."""
        return hashlib.sha256(repr((self.plan, self.effects)).encode()).hexdigest()

    def get_sections(self) -> dict[str, list[str]]:
        """Return the lines under each heading, the most important section first."""
        sections = self.plan.get_sections()
        first = {heading: sections.pop(heading) for heading in ("Check", "Notes") if heading in sections}
        results = {"Ranks, grades and penalties": [str(effect) for effect in self.effects]} if self.effects else {}
        return first | results | sections


class _Rollback(Exception):
    pass


@contextmanager
def _pause_garbage_collector() -> Iterator[None]:
    """Scanning a large roster's live ORM objects takes a third of an import. The write lock serialises the callers."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def preview_change[T](
    db: Db,
    scopes: Sequence[Scope],
    change: Callable[[Plan], T],
    should_apply: Callable[[Preview[T]], bool],
    *,
    allow_archived: bool = False,
) -> Preview[T]:
    """Run `change` on `scopes`, and commit only if `should_apply` returns True. Call it outside `begin_write()`."""
    with suppress(_Rollback), db.begin_write(), _pause_garbage_collector():
        for scope in () if allow_archived else scopes:
            courses.check_not_archived(scope)
        before, plan = _Snapshot(db, scopes), Plan()
        value = change(plan)
        db.flush()
        after = _Snapshot(db, before.reload_scopes(db))
        after.mask_rescored_metrics(before)
        effects = _compute_effects(before, after)
        for slug, was_closed in before.is_closed.items():
            if after.is_closed.get(slug, was_closed) != was_closed:
                plan.notes.append(f"{slug} {_REOPENS if was_closed else _CLOSES}.")
        preview = Preview(plan, effects, any(before.is_closed.get(effect.scope_slug) for effect in effects), value)
        preview.is_applied = should_apply(preview)
        if not preview.is_applied:
            raise _Rollback
    return preview


class _Snapshot:
    """`metrics` is keyed by (slug, user id) or by (slug, submission label)."""

    def __init__(self, db: Db, scopes: Iterable[Scope]) -> None:
        self.metrics: dict[tuple[str, int | str], dict[str, Any]] = {}
        self.is_closed: dict[str, bool] = {}
        self._versions: dict[str, int] = {}
        self._pending_user_ids: dict[str, set[int]] = {}
        self.names = dict(db.execute(select(User.id, User.name)).all())
        self.guest_names: dict[int, str] = {}
        roster_scopes = {courses.get_roster_scope(scope) for scope in scopes}
        self._course_ids = [roster_scope.id for roster_scope in roster_scopes if isinstance(roster_scope, Course)]
        for roster_scope in roster_scopes:
            columns = [GradebookColumn(db, challenge) for challenge in courses.list_roster_challenges(db, roster_scope)]
            for column in columns:
                self._add_challenge(db, column)
            if isinstance(roster_scope, Course):
                for user_id in db.scalars(enrolment.select_enrolled_ids(roster_scope)):
                    total = compute_total(columns, user_id)
                    is_pending = any(column.counts and column.get_result(user_id).is_pending for column in columns)
                    self.metrics.setdefault((roster_scope.slug, user_id), {})["total"] = (
                        _PENDING if is_pending else total
                    )

    def reload_scopes(self, db: Db) -> list[Scope]:
        """Return its courses and challenges that still exist, including a course that a challenge has left."""
        return [
            *db.scalars(select(Course).where(Course.id.in_(self._course_ids))),
            *db.scalars(select(Challenge).where(Challenge.slug.in_(self.is_closed))),
        ]

    def mask_rescored_metrics(self, before: _Snapshot) -> None:
        """On a version that is new since `before`, a queued team's metrics are unknown, and so is every rank."""
        for (slug, subject), metrics in self.metrics.items():
            pending_ids = self._pending_user_ids.get(slug)
            if pending_ids and isinstance(subject, int) and self._versions[slug] != before._versions.get(slug):
                for name in _MEMBER_FIELDS if subject in pending_ids else _RANKS:
                    metrics[name] = None if before.metrics.get((slug, subject), {}).get(name) is None else _PENDING

    def _add_challenge(self, db: Db, column: GradebookColumn) -> None:
        challenge = column.challenge
        self.is_closed[challenge.slug] = deadlines.is_closed(challenge)
        self._versions[challenge.slug] = challenge.version
        self._pending_user_ids[challenge.slug] = {
            user_id for user_id in column.teams if column.get_result(user_id).is_being_scored
        }
        guests = select(User).join(Member).where(Member.challenge_id == challenge.id, Member.is_guest)
        self.guest_names |= {user.id: user.masked_name for user in db.scalars(guests)}
        for user_id in column.teams:
            result = column.get_result(user_id)
            metrics = self.metrics.setdefault((challenge.slug, user_id), {})
            metrics |= {name: getattr(result, name) for name in _MEMBER_FIELDS}
            metrics["marks"] = _PENDING if result.is_pending else column.get_marks(user_id)
        late = select(Submission.id, Submission.penalty).where(Submission.penalty.is_distinct_from(0))
        for submission_id, penalty in db.execute(late.where(Submission.challenge_id == challenge.id)):
            label = f"submission {submission_id}"
            self.metrics[challenge.slug, label] = {"penalty": "too late" if penalty is None else penalty}


def _compute_effects(before: _Snapshot, after: _Snapshot) -> list[Effect]:
    effects, names = [], before.names | after.names | before.guest_names | after.guest_names
    for slug, subject in before.metrics.keys() | after.metrics.keys():
        old, new = before.metrics.get((slug, subject), {}), after.metrics.get((slug, subject), {})
        if changes := _compare_fields(old, new):
            effects.append(Effect(slug, names[subject] if isinstance(subject, int) else subject, changes))
    return sorted(effects, key=lambda effect: (effect.changes.keys() <= _RANKS, effect.scope_slug, effect.subject))


def _compare_fields(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Gaining or losing a gradebook row whose marks or total is 0 is not a change of grade."""
    return {
        name: (old.get(name), new.get(name))
        for name, value in {**old, **new}.items()
        if old.get(name) != new.get(name) and not (name in _MARKS and value == 0 and not (old and new))
    }


def _format_value(value: Any) -> str:
    return "none" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)
