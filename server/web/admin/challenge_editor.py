"""Creates and edits a challenge, in a form or as TOML.

The page carries `base`, the stored TOML when editing began, and `source`, the current TOML.
"""

from importlib.resources import files

from flask import flash, redirect, render_template, request
from flask.typing import ResponseReturnValue

from gridarena.server.competition import challenges, toml_edits
from gridarena.server.courses import courses
from gridarena.server.courses.plan import Plan
from gridarena.server.errors import ApiError, Conflict
from gridarena.server.reports.previews import preview_change
from gridarena.server.spec import parse_spec
from gridarena.server.storage.models import Challenge
from gridarena.server.web import context
from gridarena.server.web.admin.blueprint import CHALLENGE, admin, get_scope_url, is_harmless_or_confirmed
from gridarena.server.web.admin.challenge_form import ChallengeForm
from gridarena.server.web.context import get_db, require_user


@admin.route("/new-challenge", methods=["GET", "POST"])
def create_challenge() -> ResponseReturnValue:
    if request.method == "POST":
        return _handle_submit(None)
    source = (files("gridarena.server.competition") / "new_challenge.toml").read_text("utf-8")
    source = toml_edits.apply_toml_edits(source, {"course": request.args.get("course") or None})
    return _open_editor(source, "", request.args.get("view"))


@admin.route(f"{CHALLENGE}/edit", methods=["GET", "POST"])
def edit_challenge(scope: Challenge) -> ResponseReturnValue:
    if request.method == "POST":
        return _handle_submit(scope)
    return _open_editor(scope.source, scope.source, request.args.get("view"))


def _open_editor(source: str, base: str, view: str | None) -> str:
    return _render_editor(source, base, None if view == "toml" else ChallengeForm(source))


def _render_editor(source: str, base: str, form: ChallengeForm | None, error: ApiError | None = None) -> str:
    """Render the form view, or the TOML view if `form` is None."""
    managed = courses.list_managed_courses(get_db(), require_user())
    return render_template("admin/edit.html", source=source, base=base, form=form, error=error, courses=managed)


def _handle_submit(edited: Challenge | None) -> ResponseReturnValue:
    submitted, base = (request.form.get(name, "").replace("\r\n", "\n") for name in ("source", "base"))
    view, form = request.form.get("view", "toml"), None
    try:
        if view == "form" and "title" in request.form:  # A preview's form has a view, but no fields.
            form = ChallengeForm(submitted, request.form)
        source = form.build_toml() if form else submitted
        if "show" in request.form:
            return _open_editor(source, base, request.form["show"])
        return _save_challenge(edited, source, base, view)
    except ApiError as error:
        return _render_editor(submitted, base, form, error), error.status


def _save_challenge(edited: Challenge | None, source: str, base: str, view: str) -> ResponseReturnValue:
    slug = parse_spec(source).slug
    if edited and slug != edited.slug:
        raise Conflict(f"The slug must stay {edited.slug}. To make another challenge, use New challenge.")
    stored = edited.source if edited else source
    # A three-way merge: apply only this organiser's edits, so that a concurrent save is kept.
    is_stale = edited is not None and stored.replace("\r\n", "\n") != base
    merged = toml_edits.apply_toml_edits(stored, toml_edits.compute_toml_edits(base, source)) if is_stale else source
    draft = challenges.make_draft(get_db(), merged)

    def change(plan: Plan) -> Challenge:
        existing = challenges.find_challenge(get_db(), slug)
        if existing and not edited and (existing.source != source or not courses.can_manage(require_user(), existing)):
            raise Conflict(f"There is already a challenge {slug}. Choose another slug.")
        if existing and existing.source != stored:
            raise Conflict("Someone else has just saved this challenge. Preview again to see both changes together.")
        if is_stale and (concurrent_changes := challenges.describe_changes(parse_spec(base), parse_spec(stored))):
            plan.warnings.append(
                f"Since you began editing, someone else has changed {'; '.join(concurrent_changes)}. "
                "Those changes stay, except where one is listed under Changed."
            )
        return challenges.store_draft(get_db(), draft, require_user(), plan)

    preview = preview_change(
        get_db(), challenges.find_affected_scopes(get_db(), draft), change, is_harmless_or_confirmed
    )
    if not preview.is_applied:
        fields = {"source": source, "base": base, "view": view}
        return render_template("admin/preview.html", title="Save the challenge", preview=preview, fields=fields)
    challenges.add_baselines(context.get_app_context(), get_db(), preview.value)
    flash(f"Saved. This is version {preview.value.version} of what is scored.", "success")
    return redirect(get_scope_url(preview.value), 303)
