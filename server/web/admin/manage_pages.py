"""A challenge's Manage tab: its teams and members, the forms that change them, and its exports."""

from functools import partial

from flask import Response, g, render_template, request
from flask.typing import ResponseReturnValue

from gridarena.server.competition import challenges
from gridarena.server.courses import team_assignment, teams
from gridarena.server.courses.courses import Scope
from gridarena.server.courses.plan import Plan
from gridarena.server.errors import NotFound
from gridarena.server.jobs import run_queue
from gridarena.server.reports import exports, gradebooks, submission_archive
from gridarena.server.reports.similarity import build_similarity_report
from gridarena.server.storage.models import Challenge, Submission, Team
from gridarena.server.text import is_query_match
from gridarena.server.web import context, transfers
from gridarena.server.web.admin.blueprint import CHALLENGE, admin, apply_with_preview, get_scope_url, route_scopes
from gridarena.server.web.admin.user_pages import load_user
from gridarena.server.web.context import (
    get_db,
    get_int_argument,
    get_permissions,
    require_user,
)
from gridarena.server.web.pages.tables import paginate, paginate_submissions

_USER, _TEAM = f"{CHALLENGE}/people/<int:user_id>", f"{CHALLENGE}/teams/<int:team_id>"


@admin.get(CHALLENGE)
def show_challenge(scope: Challenge) -> str:
    query, all_teams = request.args.get("find", ""), teams.list_teams(get_db(), scope, with_members=True)
    permissions = get_permissions()
    matches = [
        team
        for team in all_teams
        if is_query_match(query, team.name, team.alias)
        or any(is_query_match(query, team.name, *permissions.get_details(member.user)) for member in team.members)
    ]
    results = gradebooks.get_team_results(get_db(), scope)
    return render_template(
        "admin/manage.html",
        page=paginate(matches),
        member_count=sum(len(team.members) for team in all_teams),
        team_count=sum(bool(team.members) for team in all_teams),
        results=results,
        warning=gradebooks.get_incomplete_warning(results),
        empty_ranked_teams=[team for team in all_teams if not team.members and results[team.id].public_rank],
        private_suites=run_queue.get_current_suites(get_db(), scope, private=True),
        similarity=build_similarity_report(get_db(), scope),
        rescoring=challenges.get_rescoring_progress(get_db(), scope),
    )


@admin.get(f"{CHALLENGE}/submissions")
def list_submissions(scope: Challenge) -> str:
    team_filter = [Submission.team_id == get_int_argument("team")] if "team" in request.args else []
    page = paginate_submissions(g.viewer, Submission.challenge_id == scope.id, *team_filter)
    return render_template("admin/submissions.html", page=page)


@route_scopes("/<any(gradebook, canvas, moodle, submissions, similarity):name>.<any(csv, json):file_format>", "GET")
def export_table(scope: Scope, name: str, file_format: str) -> Response:
    table = exports.build_export(get_db(), scope, name, require_user())
    if file_format == "json":
        return Response(table.to_json(), mimetype="application/json")
    suffix = "-incomplete" if table.warning else ""
    return transfers.make_csv_response(table.to_csv(), f"{scope.slug}-{name}{suffix}.csv")


@admin.get(f"{CHALLENGE}/files.zip")
def export_files(scope: Challenge) -> Response:
    write = partial(
        submission_archive.write_submission_archive, context.get_app_context(), get_db(), scope, actor=require_user()
    )
    return transfers.send_archive(write, f"{scope.slug}-files.zip")


@admin.post(f"{CHALLENGE}/variants")
def publish_variants(scope: Challenge) -> ResponseReturnValue:
    is_published = request.form.get("publish") == "true"
    change = partial(challenges.set_variants_published, get_db(), scope, is_published)
    title = "Publish the hidden tasks" if is_published else "Hide the tasks again"
    return apply_with_preview(scope, title, change, form_url=get_scope_url(scope))


@admin.post(f"{_USER}/move")
def move_user(scope: Challenge, user_id: int) -> ResponseReturnValue:
    """Move the user to the team named in `new_team`, else to the team with the ID `team`, else to their own."""

    def change(plan: Plan) -> None:
        team_id = request.form.get("team", type=int)
        name = request.form.get("new_team", "").strip() or (_load_team(scope, team_id).name if team_id else "")
        team_assignment.assign_team(get_db(), scope, load_user(user_id), name, plan)

    return apply_with_preview(
        scope, "Move a person", change, form_url=get_scope_url(scope, "show_user", user_id=user_id)
    )


@admin.post(f"{_USER}/extension")
def extend_deadline(scope: Challenge, user_id: int) -> ResponseReturnValue:
    member = teams.find_member(get_db(), scope, load_user(user_id))
    if member is None:
        raise NotFound("That person is not a member of this challenge.")
    change = partial(teams.set_extension, get_db(), member, _get_extension_text())
    return apply_with_preview(
        scope, "Change a deadline", change, form_url=get_scope_url(scope, "show_user", user_id=user_id)
    )


@admin.get(_TEAM)
def show_team(scope: Challenge, team_id: int) -> str:
    return render_template("admin/team.html", team=_load_team(scope, team_id))


@admin.post(f"{_TEAM}/<any(name, extension, disqualification, rank):action>")
def change_team(scope: Challenge, team_id: int, action: str) -> ResponseReturnValue:
    team = _load_team(scope, team_id)
    title, change = {
        "name": ("Rename a team", partial(teams.rename_team, get_db(), team, request.form.get("name", ""))),
        "extension": ("Change a deadline", partial(teams.set_extension, get_db(), team, _get_extension_text())),
        "disqualification": (
            "Disqualification",
            partial(teams.set_disqualification, get_db(), team, request.form.get("reason")),
        ),
        "rank": ("Take a team off the boards", partial(teams.remove_empty_team_standings, get_db(), team)),
    }[action]
    return apply_with_preview(scope, title, change, form_url=get_scope_url(scope, "show_team", team_id=team_id))


def _get_extension_text() -> str:
    return "" if "clear" in request.form else request.form.get("until", "")


def _load_team(challenge: Challenge, team_id: int) -> Team:
    team = get_db().get(Team, team_id) if 0 < team_id < 2**31 else None
    if team is None or team.challenge_id != challenge.id or team.is_baseline:
        raise NotFound("That team is no longer in this challenge.")
    return team
