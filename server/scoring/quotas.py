"""A team's remaining quota, and the check of a new submission against it."""

from dataclasses import dataclass
from datetime import datetime, time, timedelta

from sqlalchemy import ColumnElement, func, select

from gridarena.server.errors import TooManyRequests
from gridarena.server.scoring.deadlines import format_local_time
from gridarena.server.storage.database import Db
from gridarena.server.storage.models import Challenge, File, Submission, Team


@dataclass(frozen=True)
class Quota:
    """The remaining counts, where None is unlimited. An unfinished submission counts as both scored and failed."""

    today: int | None
    total: int | None
    failed_today: int | None
    failed_total: int | None
    storage_bytes: int
    resets_at: datetime
    submissions: int | None
    """How many more can be scored today, under the binding limit."""
    explanation: str | None
    """Names the binding limit."""


def get_remaining_quota(db: Db, challenge: Challenge, team: Team | None, now: datetime) -> Quota:
    limits, zone = challenge.spec.quota, challenge.spec.zone
    midnight = datetime.combine(now.astimezone(zone).date(), time.min, zone)
    charged_at = func.coalesce(Submission.charged_at, Submission.created_at)
    is_today = (charged_at >= midnight) & (charged_at < midnight + timedelta(days=1))
    is_of_team = Submission.team_id == (team.id if team else None)

    def count_remaining(limit: int | None, charge: str, *conditions: ColumnElement[bool]) -> int | None:
        if limit is None:
            return None
        used = select(func.count()).where(is_of_team, Submission.charge.in_((charge, "pending")), *conditions)
        return max(0, limit - db.scalars(used).one())

    uses_storage = (Submission.charge != "free") | Submission.question.is_not(None)
    stored_bytes = select(func.sum(File.size)).select_from(Submission).join(File, File.submission_id == Submission.id)
    used_bytes = db.scalar(stored_bytes.where(is_of_team, ~Submission.pruned, uses_storage))
    counts = {
        "today": count_remaining(limits.per_day, "scored", is_today),
        "total": count_remaining(limits.total, "scored"),
        "failed_today": count_remaining(limits.failed_per_day, "failed", is_today),
        "failed_total": count_remaining(limits.failed_total, "failed"),
    }
    submissions, explanation = _find_binding_limit(**counts)
    return Quota(
        **counts,
        storage_bytes=max(0, int(limits.storage_mb * 1e6) - int(used_bytes or 0)),
        resets_at=midnight + timedelta(days=1),
        submissions=submissions,
        explanation=explanation,
    )


def _find_binding_limit(
    today: int | None, total: int | None, failed_today: int | None, failed_total: int | None
) -> tuple[int | None, str | None]:
    if total == 0:
        return 0, "The total is used up"
    if failed_total == 0:
        return 0, "No failed attempts are left"
    if failed_today == 0:
        return 0, "No failed attempts are left today"
    if total is not None and (today is None or total <= today):
        return total, "In all"
    if today is None:
        return None, None
    return today, "Today" if total is None else f"Today, of {total} in all"


def check_quota(db: Db, challenge: Challenge, team: Team | None, size: int, now: datetime) -> None:
    quota, limits = get_remaining_quota(db, challenge, team, now), challenge.spec.quota
    reset_notice = f"The count starts again on {format_local_time(challenge, quota.resets_at)}."
    for remaining, description, remedy in (
        (quota.total, f"{limits.total} scored submissions in all", "Ask an organiser if you need more."),
        (quota.failed_total, f"{limits.failed_total} failed attempts in all", "Ask an organiser if you need more."),
        (quota.today, f"{limits.per_day} scored submissions a day", reset_notice),
        (quota.failed_today, f"{limits.failed_per_day} failed attempts a day", reset_notice),
    ):
        if remaining == 0:
            raise TooManyRequests(
                f"Your team has reached its quota of {description}, counting any not yet finished. {remedy}"
            )
    check_storage(challenge, quota, size)


def check_storage(challenge: Challenge, quota: Quota, size: int) -> None:
    if size > quota.storage_bytes:
        limit_mb = challenge.spec.quota.storage_mb
        raise TooManyRequests(
            f"This upload of {size / 1e6:.1f} MB would exceed your team's {limit_mb:g} MB of storage. "
            "Delete the files of an old submission, on its page."
        )
