"""A submission's page with its forms, its replays, and the comparison of two submissions."""

import numpy as np
from apiflask import APIBlueprint
from flask import render_template, request
from flask.typing import ResponseReturnValue
from sqlalchemy import select

from gridarena.evaluator.envs.outcomes import FINISHED, SUCCESS
from gridarena.server.competition import (
    attachments,
    final_choice,
    pruning,
    submissions,
    task_visibility,
    uploads,
    versions,
)
from gridarena.server.errors import Forbidden
from gridarena.server.jobs import run_queue
from gridarena.server.reports import comparisons
from gridarena.server.scoring import results
from gridarena.server.scoring.deadlines import get_team_phase
from gridarena.server.storage.models import Run, Score, Submission, utc_now
from gridarena.server.web import context, transfers
from gridarena.server.web.api import resources
from gridarena.server.web.api.episodes import build_episode_page
from gridarena.server.web.context import (
    flash_outcome,
    get_db,
    get_int_argument,
    redirect_to,
    require_user,
)
from gridarena.server.web.pages import charts
from gridarena.server.web.pages.tables import PAGE_SIZE, get_page_offset

submission_pages = APIBlueprint(
    "submission", __name__, url_prefix="/submissions/<int:submission_id>", enable_openapi=False
)


@submission_pages.get("")
def show_submission(submission_id: int) -> str:
    context.limit_anonymous_requests()
    viewer, submission = context.load_submission(submission_id)
    view, version = resources.build_submission_view(viewer, submission), viewer.challenge.version
    runs = results.get_runs(get_db(), submission.id, version, private=False) if view.result else []
    is_open = get_team_phase(submission.challenge, submission.team).phase != "closed"
    is_own, final_id = viewer.can_manage_submission(submission), None
    if is_own:
        final_id = final_choice.find_visible_choice(get_db(), submission.team, can_view_private=viewer.can_view_private)
    earlier_scores = select(Score).where(Score.submission_id == submission.id, Score.version < version, ~Score.private)
    return render_template(
        "submission.html",
        viewer=viewer,
        submission=submission,
        view=view,
        histograms=[_build_histogram(run) for run in task_visibility.filter_visible_runs(viewer, runs)],
        earlier_scores=get_db().scalars(earlier_scores.order_by(Score.version)).all(),
        comparison_candidates=comparisons.list_comparison_candidates(viewer, submission) if view.result else {},
        is_final_choice=final_id == submission.id,
        can_choose=is_own and (viewer.is_organiser or is_open),
        can_attach=is_own and is_open and not attachments.get_replacement_rejection_reason(submission, utc_now()),
        rejection_reason=final_choice.get_rejection_reason(get_db(), submission),
        private_runs=results.get_runs(get_db(), submission.id, version, private=True) if viewer.is_organiser else [],
    )


def _build_histogram(run: Run) -> list[charts.Bar | None]:
    episodes = results.load_episodes(run)
    return charts.build_histogram(episodes.returns, np.isin(episodes.outcomes, (SUCCESS, FINISHED)))


@submission_pages.get("/replay")
def show_replay(submission_id: int) -> str:
    context.limit_anonymous_requests()
    viewer, submission = context.load_submission(submission_id)
    task = get_int_argument("task")
    offset = get_page_offset(viewer.challenge.spec.public_seeds)
    page = build_episode_page(task_visibility.get_public_run(viewer, submission, task), "worst", offset, PAGE_SIZE)
    seed = get_int_argument("seed", page.episodes[0].seed)
    return render_template("replay.html", viewer=viewer, submission=submission, task=task, page=page, seed=seed)


@submission_pages.get("/compare")
def compare_submissions(submission_id: int) -> str:
    context.limit_anonymous_requests()
    viewer, first = context.load_submission(submission_id)
    second_viewer, second = context.load_submission(get_int_argument("with"))
    comparison = comparisons.Comparison(viewer, first, second)
    selected_kind = next((kind for kind in comparison.counts if kind == request.args.get("show")), "all")
    return render_template(
        "compare.html",
        viewer=viewer,
        submission=first,
        pair=[resources.build_submission_view(viewer, first), resources.build_submission_view(second_viewer, second)],
        comparison=comparison,
        verdicts={
            "public": comparisons.compare_scores(get_db(), first, second, private=False),
            "private": viewer.can_view_private and comparisons.compare_scores(get_db(), first, second, private=True),
        },
        comparison_candidates=comparisons.list_comparison_candidates(viewer, first, second),
        selected_kind=selected_kind,
        offset=get_page_offset(comparison.counts[selected_kind]),
    )


@submission_pages.post("/cancel")
def cancel_submission(submission_id: int) -> ResponseReturnValue:
    _, submission = context.load_own_submission(submission_id)
    with flash_outcome("Cancelled, at no cost to your quota."):
        submissions.cancel_submission(context.get_app_context(), get_db(), submission)
    return _redirect_to_submission(submission_id)


@submission_pages.post("/options")
def resubmit_with_options(submission_id: int) -> ResponseReturnValue:
    viewer, submission = context.load_own_submission(submission_id)
    with flash_outcome():
        options = uploads.parse_options([request.form["options"]])
        submission = submissions.resubmit_with_options(get_db(), submission, options, by_organiser=viewer.is_organiser)
        transfers.wait_until_finished(submission, 1)
    return _redirect_to_submission(submission.id)


@submission_pages.post("/attachments")
def replace_attachments(submission_id: int) -> ResponseReturnValue:
    _, submission = context.load_own_submission(submission_id)
    with flash_outcome("The attachments are saved."):
        files = transfers.list_uploaded_files("attachment")
        submissions.submit_attachments(context.get_app_context(), get_db(), submission, require_user(), files)
    return _redirect_to_submission(submission_id)


@submission_pages.post("/choose")
def choose_submission(submission_id: int) -> ResponseReturnValue:
    viewer, submission = context.load_own_submission(submission_id)
    with flash_outcome("The team's final rank will come from this submission."):
        final_choice.choose_submission(get_db(), submission, by_organiser=viewer.is_organiser)
    return _redirect_to_submission(submission_id)


@submission_pages.post("/withdraw-choice")
def withdraw_choice(submission_id: int) -> ResponseReturnValue:
    viewer, submission = context.load_own_submission(submission_id)
    with flash_outcome("The team's final rank will come from its best public submission."):
        final_choice.withdraw_choice(get_db(), submission, by_organiser=viewer.is_organiser)
    if request.args.get("back") == "team":
        return redirect_to("challenge.show_team", slug=viewer.challenge.slug)
    return _redirect_to_submission(submission_id)


@submission_pages.post("/delete-files")
def delete_files(submission_id: int) -> ResponseReturnValue:
    _, submission = context.load_own_submission(submission_id)
    with flash_outcome("The files are deleted. The result stays."):
        pruning.delete_files(context.get_app_context(), get_db(), submission)
    return _redirect_to_submission(submission_id)


@submission_pages.post("/hide")
def set_hidden(submission_id: int) -> ResponseReturnValue:
    submission = _load_managed_submission(submission_id)
    with flash_outcome():
        submissions.set_hidden(get_db(), submission, request.form.get("reason"))
    return _redirect_to_submission(submission_id)


@submission_pages.post("/run-again")
def rerun_submission(submission_id: int) -> ResponseReturnValue:
    submission = _load_managed_submission(submission_id)
    with flash_outcome("Its failed runs are queued again."):
        run_queue.requeue_failed_runs(get_db(), submission)
    return _redirect_to_submission(submission_id)


@submission_pages.post("/accept-loss")
def accept_loss(submission_id: int) -> ResponseReturnValue:
    submission = _load_managed_submission(submission_id)
    with flash_outcome("The team is graded without its deleted submissions."):
        versions.accept_lost_results(get_db(), submission.team)
    return _redirect_to_submission(submission_id)


def _load_managed_submission(submission_id: int) -> Submission:
    require_user()
    viewer, submission = context.load_submission(submission_id)
    if not viewer.is_organiser:
        raise Forbidden("That is for this challenge's organisers.")
    return submission


def _redirect_to_submission(submission_id: int) -> ResponseReturnValue:
    return redirect_to(".show_submission", submission_id=submission_id)
