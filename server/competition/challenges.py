"""Validates and saves challenges, links them to their courses, and submits their baselines."""

import secrets
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from datetime import datetime
from math import inf
from pathlib import Path
from typing import Any

from sqlalchemy import bindparam, func, select, update
from sqlalchemy.orm import joinedload

from gridarena.evaluator.results.metrics import BUILT_IN_METRICS
from gridarena.evaluator.sandbox import get_readable_source_reason
from gridarena.plugins.errors import OptionError, suggest_name
from gridarena.plugins.registry import get_registry
from gridarena.server.competition import submissions, toml_edits, uploads
from gridarena.server.competition.uploads import Upload, open_upload
from gridarena.server.competition.versions import begin_version
from gridarena.server.courses import courses, enrolment, teams
from gridarena.server.courses.courses import Scope
from gridarena.server.courses.permissions import Access, Permissions
from gridarena.server.courses.plan import Plan
from gridarena.server.courses.team_assignment import apply_course_teams
from gridarena.server.errors import ApiError, Forbidden, NotFound
from gridarena.server.jobs import run_queue
from gridarena.server.scoring import deadlines, results, standings
from gridarena.server.spec import ChallengeSpec, make_spec_error, parse_spec
from gridarena.server.storage.app_context import AppContext
from gridarena.server.storage.database import Db
from gridarena.server.storage.models import (
    UNFINISHED,
    Challenge,
    Course,
    Member,
    Removal,
    StoredSuite,
    Student,
    Submission,
    Team,
    User,
    utc_now,
)

FIRST_CHALLENGE = "doorkey-6x6"
"""A new server waits for this challenge's `dqn` baseline, so that the home page has a score."""
MAX_LIMITS = {
    "memory_mb": 262_144,
    "gpu_memory_mb": 262_144,
    "wall_seconds": 604_800,
    "answer_seconds": 604_800,
    "cpu_seconds": 604_800,
    "threads": 4096,
    "output_bytes": 1 << 30,
}
_SELECT_BY_SLUG = select(Challenge).where(Challenge.slug == bindparam("slug"))


@dataclass(frozen=True)
class Draft:
    """A validated challenge with the suites of its tasks. It can be stored once."""

    source: str
    spec: ChallengeSpec
    suites: list[StoredSuite]


def find_challenge(db: Db, slug: str) -> Challenge | None:
    return db.scalar(_SELECT_BY_SLUG, {"slug": slug})


def get_challenge(db: Db, slug: str) -> Challenge:
    if challenge := find_challenge(db, slug):
        return challenge
    slugs = db.scalars(select(Challenge.slug)).all()
    raise NotFound(f"There is no challenge {slug!r}.{suggest_name(slug, slugs)} Known: {', '.join(slugs) or 'none'}.")


def save_challenge(app_context: AppContext, db: Db, source: str) -> Challenge:
    """Create or update the challenge that the TOML `source` defines, without a preview."""
    challenge = store_draft(db, make_draft(db, source), None, Plan())
    add_baselines(app_context, db, challenge)
    return challenge


def make_draft(db: Db, source: str) -> Draft:
    """Validate `source` and build its suites. This is slow, so call it before taking the write lock.

    The checks beyond `parse_spec` run only here, because a stored challenge must always load.
    """
    from gridarena.server.storage.suites import create_suites  # It imports Numba.

    spec = parse_spec(source)
    _validate_rules(spec)
    db.release()
    suites = create_suites(spec)
    _validate_scores(spec, suites)
    for env_id in sorted(spec.hidden_env_ids):
        if reason := get_readable_source_reason(env_id):
            raise make_spec_error(reason)
    return Draft(source, spec, suites)


def find_affected_scopes(db: Db, draft: Draft) -> list[Scope]:
    """Return the challenge and the course whose results storing `draft` may change."""
    found = (find_challenge(db, draft.spec.slug), courses.find_course(db, draft.spec.course or ""))
    return [scope for scope in found if scope]


def store_draft(db: Db, draft: Draft, organiser: User | None, plan: Plan) -> Challenge:
    """Create or update the challenge, and queue rescoring if needed. Call `add_baselines` after the commit.

    Raises:
        Forbidden: `organiser` (None for the CLI) does not manage the course that the draft names.
    """
    spec = draft.spec
    with db.begin_write():
        challenge = find_challenge(db, spec.slug)
        is_new_version = challenge is None or challenge.spec.get_scoring_rules() != spec.get_scoring_rules()
        # A new challenge gets its course's teams with its members.
        has_course_teams = challenge is None or (challenge.spec.team_size > 1 and challenge.spec.course == spec.course)
        if challenge is None:
            db.add(challenge := Challenge(slug=spec.slug, source=draft.source, secret=secrets.token_hex(), version=0))
            challenge.creator_id = organiser.id if organiser else None
            plan.added.append(f"The challenge {spec.slug}")
            db.log(challenge, "Created the challenge")
        elif changes := describe_changes(challenge.spec, spec):
            plan.changed += changes
            plan.warnings += _describe_disclosures(challenge, spec)
            db.log(challenge, f"Changed {'; '.join(changes)}")
        challenge.source = draft.source
        db.flush()
        _sync_course(db, challenge, organiser, plan)
        if not has_course_teams:
            standings.update_close_time(db, challenge)
            apply_course_teams(db, challenge, plan)
        if is_new_version:
            begin_version(db, challenge, draft.suites, plan)
        has_submissions = Team.id.in_(select(Submission.team_id).where(Submission.challenge_id == challenge.id))
        standings.update_penalties(db, challenge, db.scalars(select(Team).where(has_submissions)).all())
    return challenge


def _describe_disclosures(challenge: Challenge, new: ChallengeSpec) -> list[str]:
    """Return a warning for each task that `new` reveals, or hides although participants could see it."""
    old, warnings = challenge.spec, []
    was_open, is_open = ([(task.env, task.kwargs) for task in spec.open_tasks] for spec in (old, new))
    for task in old.hidden_tasks:
        if (task.env, task.kwargs) in is_open and (task.env, task.kwargs) not in was_open:
            warnings.append(f"{task.label} becomes open: participants see its id, arguments and replays at once.")
    for task in new.hidden_tasks:
        if (task.env, task.kwargs) in was_open and (task.env, task.kwargs) not in is_open:
            warnings.append(f"{task.label} has been open, so participants may know it already.")
    if new.publish_variants and not old.publish_variants:
        when = "now" if deadlines.is_closed(challenge) else "when it has closed for every team"
        warnings.append(f"Everyone who can see the challenge sees its hidden and final tasks {when}.")
    return warnings


def set_variants_published(db: Db, challenge: Challenge, is_published: bool, plan: Plan) -> None:
    with db.begin_write():
        source = toml_edits.apply_toml_edits(challenge.source, {"publish_variants": is_published or None})
        plan.warnings += _describe_disclosures(challenge, parse_spec(source))
        _replace_source(db, challenge, source, plan)


def set_weight(db: Db, challenge: Challenge, raw_weight: str, plan: Plan) -> None:
    with db.begin_write():
        try:
            source = toml_edits.apply_toml_edits(challenge.source, {"weight": float(raw_weight)})
        except ValueError:
            raise ApiError(f"A weight is a number, such as 2 or 0.5, and {raw_weight!r} is not one.") from None
        _replace_source(db, challenge, source, plan)


def _replace_source(db: Db, challenge: Challenge, source: str, plan: Plan) -> None:
    """Store an edit that changes no scoring rule, deadline or course."""
    for change in describe_changes(challenge.spec, parse_spec(source)):
        plan.changed.append(f"{challenge.slug}, {change}")
        db.log(challenge, f"Changed {change}")
    challenge.source = source


def describe_changes(old: ChallengeSpec, new: ChallengeSpec) -> list[str]:
    """Return a line for each key whose value differs."""
    before, after = _flatten_spec(old), _flatten_spec(new)
    return [
        "the description"
        if key == "description"
        else f"{key}: from {_format_value(old, old_value)} to {_format_value(new, new_value)}"
        for key in before | after
        if (old_value := before.get(key)) != (new_value := after.get(key))
    ]


def _flatten_spec(spec: ChallengeSpec) -> dict[str, Any]:
    tasks = [f"{task.env} {task.model_dump(exclude={'env'}, exclude_defaults=True) or ''}" for task in spec.tasks]
    return toml_edits.flatten_tables(spec.model_dump()) | {"tasks": [task.strip() for task in tasks]}


def _format_value(spec: ChallengeSpec, value: Any) -> str:
    if isinstance(value, datetime):
        return f"{value.astimezone(spec.zone):%Y-%m-%d %H:%M:%S} ({spec.timezone})"
    if isinstance(value, list):
        return ", ".join(map(str, value))
    if isinstance(value, bool):
        return str(value).lower()
    return "none" if value is None else f"{value:.12g}" if isinstance(value, float) else str(value)


def get_rescoring_progress(db: Db, challenge: Challenge) -> tuple[int, int] | None:
    """Return (done, total) submissions while a new version is being scored, or else None."""
    if challenge.version == 1:
        return None
    in_challenge = Submission.challenge_id == challenge.id
    pending_count = db.scalar(
        select(func.count()).where(in_challenge, Submission.status.in_(UNFINISHED), Submission.charge != "pending")
    )
    if not pending_count:
        return None
    total = db.scalars(select(func.count()).where(in_challenge, Submission.status != "cancelled")).one()
    return total - pending_count, total


def _validate_rules(spec: ChallengeSpec) -> None:
    try:
        for name in spec.agents or ():
            get_registry().get_agent(name)
    except OptionError as error:
        raise make_spec_error(f"agents: {error}") from None
    if spec.rank_by not in (known := [*BUILT_IN_METRICS, *get_registry().metrics]):
        hint = suggest_name(spec.rank_by, known)
        raise make_spec_error(f"rank_by cannot be {spec.rank_by!r}.{hint} Choose from {', '.join(known)}.")
    for name, value in spec.limits.model_dump(exclude_none=True).items():
        if value > MAX_LIMITS[name]:
            raise make_spec_error(f"limits.{name} can be at most {MAX_LIMITS[name]:,}, not {value:,}.")
    for task in spec.tasks:
        if "success_threshold" in task.kwargs:
            raise make_spec_error(f"success_threshold is a key of the task {task.env}. Move it out of kwargs.")
    for name in spec.thresholds:
        if name in ChallengeSpec.model_fields:
            raise make_spec_error(
                f"{name} is below [thresholds], where it would name a grade. Move it above the first table."
            )
    if spec.freeze and spec.deadline and spec.freeze > spec.deadline:
        raise make_spec_error("The freeze must not come after the deadline.")


def _validate_scores(spec: ChallengeSpec, suites: Sequence[StoredSuite]) -> None:
    """Reject thresholds and marks above the highest score that the tasks can give."""
    _validate_scales(spec, suites)
    max_score = results.get_score_upper_bound(suites)
    thresholds = {f"thresholds.{name}": min_score for name, min_score in spec.thresholds.items()}
    for key, score in (thresholds | spec.model_dump(include={"zero_marks", "full_marks"}, exclude_unset=True)).items():
        if max_score is not None and score is not None and score > max_score:
            hint = f" For {score:g}%, write {score / 100 * max_score:g}." if max_score > 0 and score <= 100 else ""
            raise make_spec_error(f"{key} is {score:g}, but no score here can be above {max_score:g}.{hint}")
    if spec.course and spec.weight and spec.full_marks is None and max_score is None:
        raise make_spec_error(
            "The highest score of its tasks is not known, so its course cannot compute marks. Give full_marks, the "
            "score that gets 100 marks, or set weight = 0."
        )
    for task, suite in zip(spec.tasks, (suite for suite in suites if not suite.private), strict=True):
        threshold, max_return = task.success_threshold, suite.facts["return_bounds"][1]
        if threshold is not None and max_return is not None and threshold > max_return:
            raise make_spec_error(
                f"success_threshold is {threshold:g}, but no return of {task.env} is above {max_return:g}."
            )


def _validate_scales(spec: ChallengeSpec, suites: Sequence[StoredSuite]) -> None:
    """Require `low` and `high` where the task with the largest returns would dominate the mean."""
    if len({task.env for task in spec.tasks}) == 1 or spec.tasks[0].low is not None:
        return
    bounds = [bound for suite in suites if not suite.private for bound in suite.facts["return_bounds"]]
    if spec.rank_by in ("mean", "mean_minus_std", "iqm") and any(bound is None or abs(bound) > 1 for bound in bounds):
        raise make_spec_error(
            "Its tasks have returns on different scales. Give each task low and high, the returns that count as 0 and "
            "as 1, such as a random agent's and a good agent's."
        )


def find_baseline_agents(spec: ChallengeSpec) -> dict[str, Path | None]:
    """Return the weights file, by agent name, of each agent that ships one file for all the open tasks."""
    weights_by_agent: dict[str, Path | None] = {}
    for name, agent in sorted(get_registry().agents.items()):
        paths = {agent.weights.get(task.env) for task in spec.open_tasks}
        if name == "random" or (len(paths) == 1 and None not in paths):
            weights_by_agent[name] = paths.pop()
    return weights_by_agent


def add_course_baselines(app_context: AppContext, db: Db, course: Course) -> None:
    for challenge in courses.list_roster_challenges(db, course):
        add_baselines(app_context, db, challenge)


def add_baselines(app_context: AppContext, db: Db, challenge: Challenge) -> None:
    """Submit each baseline agent that has not been submitted yet, unless the challenge is archived."""
    if challenge.is_read_only or not challenge.spec.baselines:
        return
    for name, path in find_baseline_agents(challenge.spec).items():
        is_first = (challenge.slug, name) == (FIRST_CHALLENGE, "dqn")
        priority = run_queue.UPLOAD_PRIORITY if is_first else run_queue.BACKGROUND_PRIORITY
        source = nullcontext(Upload([], name, {})) if path is None else open_upload({path.name: path}, inf, name)
        with source as upload, uploads.store_upload(app_context, db, upload):
            team = teams.find_team(db, challenge, name, is_baseline=True)
            team = team or teams.add_team(db, challenge, name, is_baseline=True)
            if not submissions.find_duplicate(db, team, upload, utc_now()):
                submissions.create_submission(db, team, None, upload, utc_now(), priority)


def _sync_course(db: Db, challenge: Challenge, organiser: User | None, plan: Plan) -> None:
    """Move `challenge` into the course that its TOML names, or out of its course. Call it inside `begin_write()`."""
    slug = challenge.spec.course
    if slug == (challenge.course and challenge.course.slug):
        return
    previous = challenge.course
    challenge.course = course = _get_or_create_course(db, slug, organiser, plan) if slug else None
    if course is None:
        challenge.creator_id = organiser.id if organiser else None
        plan.notes.append(f"Its members stay. Only {'you and ' if organiser else ''}admins can manage it.")
        return
    plan.notes.append(f"Only admins and the staff of {course.slug} can manage it.")
    if challenge.join_code:
        plan.notes.append("The course's join code is the only one from now on.")
        course.join_code, challenge.join_code = course.join_code or challenge.join_code, None
    _merge_rosters(db, challenge, course, previous, plan)


def _get_or_create_course(db: Db, slug: str, organiser: User | None, plan: Plan) -> Course:
    course = courses.find_course(db, slug)
    if course is None:
        known = courses.list_managed_courses(db, organiser) if organiser else db.scalars(select(Course)).all()
        hint = suggest_name(slug, [course.slug for course in known])
        (plan.warnings if hint else plan.notes).append(f"There is no course {slug} yet, so this creates it.{hint}")
        return courses.add_course(db, slug, slug, organiser)
    if Permissions(db, organiser).get_access(course) < Access.MANAGE:
        raise Forbidden(f"You are not on the staff of the course {slug}. Ask one of its organisers to add you.")
    return course


def _merge_rosters(db: Db, challenge: Challenge, course: Course, previous: Course | None, plan: Plan) -> None:
    """Enrol the course's students in `challenge` and, unless it is public, its members in the course."""
    student_query = select(Student).where(Student.course_id == course.id).options(joinedload(Student.user))
    students = {student.user: student.roster_team for student in db.scalars(student_query.order_by(Student.id))}
    members = enrolment.list_enrolled_users(db, challenge)
    guest_ids = set(db.scalars(select(Member.user_id).where(Member.challenge_id == challenge.id, Member.is_guest)))
    outsiders = [user for user in members if user not in students and not user.is_organiser]
    is_public = challenge.spec.visibility == "public"
    joining = [user for user in outsiders if not is_public and user.id not in guest_ids]
    if guest_count := len(outsiders) - len(joining):
        plan.notes.append(f"{guest_count} of its members are not on the course's roster, or in its gradebook.")
    if joining and previous:
        plan.warnings.append(
            f"This enrols {len(joining)} students of {previous.slug} in {course.slug}, with their work and marks. "
            "For a new term, copy the course instead (on the command line, `gridarena admin copy-course`)."
        )
    plan.added += [f"{user.name}, to the course" for user in joining]
    for user in members:
        students.pop(user, None)
    if students:
        plan.added.append(f"The {len(students)} students of the course who are not yet in this challenge")
    # If it has members already, `apply_course_teams` forms the teams, since one may span old and new members.
    team_names = {
        user: team for user, team in students.items() if team and challenge.spec.team_size > 1 and not members
    }
    enrolment.enrol_users(db, course, [*students, *joining], plan, {challenge: team_names})
    if is_public:  # The course's staff must not gain the details of people who are not on its roster.
        for model in (Member, Removal):
            is_outsider = model.user_id.not_in(enrolment.select_enrolled_ids(course))
            db.execute(update(model).where(model.challenge_id == challenge.id, is_outsider).values(is_guest=True))
