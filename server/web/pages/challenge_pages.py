"""The home page, a challenge's pages, and the forms of its Team page."""

from apiflask import APIBlueprint
from flask import flash, jsonify, redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue

from gridarena.plugins.registry import get_registry
from gridarena.server.accounts import auth
from gridarena.server.competition import access, challenges
from gridarena.server.courses import self_service, teams
from gridarena.server.errors import ApiError
from gridarena.server.reports import leaderboards, rankings
from gridarena.server.reports.leaderboards import get_score_histories
from gridarena.server.reports.pending_results import get_pending_teams
from gridarena.server.reports.team_standing import get_team_standing
from gridarena.server.storage.models import Submission, utc_now
from gridarena.server.text import normalize_line
from gridarena.server.web import context, transfers
from gridarena.server.web.api import resources
from gridarena.server.web.context import (
    flash_outcome,
    get_current_user,
    get_db,
    get_int_argument,
    redirect_to,
    require_user,
)
from gridarena.server.web.pages import charts
from gridarena.server.web.pages.tables import (
    PAGE_SIZE,
    get_page_offset,
    get_page_start,
    get_row_renderer,
    paginate_submissions,
)
from gridarena.server.web.pages.templating import replace_query

challenge_pages = APIBlueprint("challenge", __name__, enable_openapi=False)


@challenge_pages.get("/")
def show_home() -> str:
    viewers = access.list_visible_challenges(get_db(), get_current_user())
    archived = [viewer.challenge for viewer in viewers if viewer.challenge.is_read_only]
    boards = [(viewer, viewer.resolve_board(None)) for viewer in viewers if not viewer.challenge.is_read_only]
    closed_challenges = [viewer.challenge for viewer, board_name in boards if board_name == "final"]
    provisional = {closed.id for closed in closed_challenges if get_pending_teams(get_db(), closed)}
    cards = [
        (viewer, board_name, rankings.get_ranking(get_db(), viewer.challenge, board_name))
        for viewer, board_name in boards
    ]
    return render_template("home.html", cards=cards, provisional=provisional, archived=archived)


@challenge_pages.get("/challenges/<slug>")
def show_leaderboard(slug: str) -> str:
    viewer, search = context.get_viewer(slug), normalize_line(request.args.get("q", "")[:200])
    snapshot = leaderboards.get_snapshot(get_db(), viewer.challenge, viewer.resolve_board(request.args.get("board")))
    board = snapshot.get_page(get_int_argument("offset"), PAGE_SIZE, search=search, own_team=viewer.team)
    if board.offset != get_page_offset(board.total):
        board = snapshot.get_page(get_page_offset(board.total), PAGE_SIZE, search=search, own_team=viewer.team)
    renderer, pinned = get_row_renderer(snapshot), None
    if board.you:
        own_page_url = replace_query(q=None, offset=get_page_start(snapshot.ranking.index_by_team[board.you.team_id]))
        pinned = renderer.render_pinned(board.you, f"{own_page_url}#you")
    return render_template(
        "leaderboard.html",
        viewer=viewer,
        board=board,
        search=search,
        pinned=pinned,
        rows=renderer.render_page(board),
        rescoring=challenges.get_rescoring_progress(get_db(), viewer.challenge),
    )


@challenge_pages.get("/challenges/<slug>/rules")
def show_rules(slug: str) -> str:
    viewer = context.get_viewer(slug)
    return render_template("rules.html", viewer=viewer, view=resources.build_challenge_view(viewer))


@challenge_pages.get("/challenges/<slug>/history")
def show_history(slug: str) -> str:
    viewer = context.get_viewer(slug)
    board_name = viewer.resolve_board("frozen" if request.args.get("board") == "frozen" else "public")
    histories = get_score_histories(viewer, board_name)
    end = min(filter(None, [utc_now(), viewer.challenge.closes_at]))
    chart = histories and charts.build_timeline(histories, end)
    return render_template("history.html", viewer=viewer, board_name=board_name, chart=chart)


@challenge_pages.get("/challenges/<slug>/submit")
def show_upload_form(slug: str) -> str:
    require_user()
    viewer = context.get_viewer(slug)
    readers = [name for name, agent in get_registry().agents.items() if agent.recognise]
    view = resources.build_challenge_view(viewer)
    return render_template("upload.html", viewer=viewer, view=view, readers=sorted(view.agents or readers))


@challenge_pages.post("/challenges/<slug>/submit")
def upload_checkpoint(slug: str) -> ResponseReturnValue:
    submission, is_new = transfers.submit_upload(context.get_viewer(slug))
    if not is_new:
        message = "Your team has sent these files and options before. This is that submission, and it cost no quota."
        names = ", ".join(file.name for file in submission.attachments)
        flash(f"{message} Its attachments are now: {names}." if names else message, "info")
    transfers.wait_until_finished(submission, 1)
    url = url_for("submission.show_submission", submission_id=submission.id)
    return jsonify(url=url) if request.accept_mimetypes.best == "application/json" else redirect(url, 303)


@challenge_pages.get("/challenges/<slug>/team")
def show_team(slug: str) -> str:
    user, viewer = require_user(), context.get_viewer(slug)
    team = viewer.team
    teammates = [member for member in team.members if member.user_id != user.id] if team else []
    rejection_reasons = {
        "change": self_service.get_team_lock_reason(viewer.challenge, team),
        "join": self_service.get_join_rejection_reason(get_db(), viewer.challenge, team),
        "remove": {member: self_service.get_removal_rejection_reason(get_db(), member) for member in teammates},
    }
    return render_template(
        "team.html",
        rejection_reasons=rejection_reasons,
        viewer=viewer,
        view=resources.build_challenge_view(viewer),
        standing=get_team_standing(viewer),
        page=paginate_submissions(viewer, Submission.team_id == (viewer.team and viewer.team.id)),
    )


@challenge_pages.post("/challenges/<slug>/team/alias")
def set_alias(slug: str) -> ResponseReturnValue:
    user, viewer = require_user(), context.get_viewer(slug)
    with flash_outcome("The board now shows that name."):
        self_service.set_alias(
            get_db(), teams.ensure_membership(get_db(), viewer.challenge, user), request.form["alias"]
        )
    return redirect_to(".show_team", slug=slug)


@challenge_pages.post("/challenges/<slug>/team/join")
def join_team(slug: str) -> ResponseReturnValue:
    user, viewer = require_user(), context.get_viewer(slug)
    with flash_outcome("You have joined the team."):
        with auth.limit_failed_attempts(get_db(), context.get_client_address(), f"teams {user.id}"):
            self_service.get_team_by_invite_code(get_db(), viewer.challenge, request.form["code"])
        self_service.join_team(get_db(), viewer.challenge, user, request.form["code"])
    return redirect_to(".show_team", slug=slug)


@challenge_pages.post("/challenges/<slug>/team/leave")
def leave_team(slug: str) -> ResponseReturnValue:
    user, viewer = require_user(), context.get_viewer(slug)
    with flash_outcome("You have left the team."):
        self_service.leave_team(get_db(), viewer.challenge, user, _get_form_id("team"))
    return redirect_to(".show_team", slug=slug)


@challenge_pages.post("/challenges/<slug>/team/remove")
def remove_member(slug: str) -> ResponseReturnValue:
    user, viewer = require_user(), context.get_viewer(slug)
    with flash_outcome("They are no longer in your team, and the code that they knew no longer works."):
        self_service.remove_member(get_db(), viewer.challenge, user, _get_form_id("user"))
    return redirect_to(".show_team", slug=slug)


@challenge_pages.post("/challenges/<slug>/team/code")
def rotate_invite_code(slug: str) -> ResponseReturnValue:
    user, viewer = require_user(), context.get_viewer(slug)
    with flash_outcome("Your team has a new code. No earlier one works."):
        self_service.rotate_invite_code(get_db(), viewer.challenge, user, request.form.get("code", ""))
    return redirect_to(".show_team", slug=slug)


def _get_form_id(name: str) -> int:
    if (value := request.form.get(name, type=int)) is None:
        raise ApiError(f"The form names no {name}. Reload the page and try again.")
    return value
