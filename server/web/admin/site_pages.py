"""The queue and the log. An organiser sees only the entries of the challenges that they manage."""

from flask import render_template
from sqlalchemy import func, or_, select, true

from gridarena.server.courses import courses
from gridarena.server.jobs import background_queue, run_queue
from gridarena.server.ops import metrics
from gridarena.server.ops.job_kinds import JOB_KINDS
from gridarena.server.storage.models import Action, Challenge, Run, StoredSuite, Submission, User
from gridarena.server.text import mask_email
from gridarena.server.web.admin.blueprint import admin
from gridarena.server.web.context import (
    get_db,
    get_permissions,
    require_user,
)
from gridarena.server.web.pages.tables import PAGE_SIZE, get_page_offset


@admin.get("")
def show_queue() -> str:
    managed_ids = {challenge.id for challenge in courses.list_managed_challenges(get_db(), require_user())}
    running = select(Run).where(Run.state == "running").order_by(Run.id)
    is_server_fault = Run.submission.has(Submission.fault == "server")
    failed = select(Run).where(Run.state == "failed", (Run.priority == run_queue.PRIVATE_PRIORITY) | is_server_fault)
    is_current = (StoredSuite.challenge_id == Challenge.id) & (StoredSuite.version == Challenge.version)
    failed = failed.join(StoredSuite).join(Challenge, is_current).where(Challenge.id.in_(managed_ids))
    return render_template(
        "admin/queue.html",
        managed_ids=managed_ids,
        counts=metrics.count_unfinished_runs(get_db()),
        job_kinds=JOB_KINDS,
        job_counts=background_queue.count_jobs(get_db()),
        workers=run_queue.get_active_workers(get_db()),
        running=get_db().scalars(running).all(),
        failed=get_db().scalars(failed.order_by(Run.id.desc()).limit(PAGE_SIZE)).all(),
    )


@admin.get("/log")
def show_log() -> str:
    user = require_user()
    is_managed = or_(
        Action.challenge.in_([challenge.slug for challenge in courses.list_managed_challenges(get_db(), user)]),
        Action.course.in_([course.slug for course in courses.list_managed_courses(get_db(), user)]),
        Action.actor_id == user.id,
    )
    is_visible = true() if user.role == "admin" else is_managed
    total = get_db().scalars(select(func.count(Action.id)).where(is_visible)).one()
    offset = get_page_offset(total)
    query = select(Action).where(is_visible).order_by(Action.id.desc()).offset(offset).limit(PAGE_SIZE)
    actions = get_db().scalars(query).all()
    actor_names = {action.actor: mask_email(action.actor) for action in actions}
    for actor in get_db().scalars(select(User).where(User.name.in_(actor_names))).all():
        actor_names[actor.name] = get_permissions().get_details(actor).name
    return render_template("admin/log.html", actions=actions, actor_names=actor_names, offset=offset, total=total)
