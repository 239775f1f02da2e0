"""The endpoints that an LTI platform sends browsers to: the login, the launch, deep linking, and the public keys.

A browser may refuse cookies in the platform's frame, and without a cookie a launch cannot be bound to the browser that
began it. An assignment therefore opens in a tab of its own, where the whole login is first-party. Deep linking must
end in the frame, and can stay there because it starts no session.
"""

from typing import Any
from urllib.parse import urlencode

from apiflask import APIBlueprint
from flask import Response, flash, g, jsonify, make_response, redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue

from gridarena.server.courses import courses
from gridarena.server.errors import ApiError, Conflict, Forbidden, NotFound
from gridarena.server.lti import identities, keys, launches, links, platforms, services
from gridarena.server.lti.messages import Launch, LaunchUser
from gridarena.server.storage.models import LtiLink, LtiPlatform
from gridarena.server.web import context
from gridarena.server.web.context import get_current_user, get_db

lti_pages = APIBlueprint("lti", __name__, url_prefix="/lti", enable_openapi=False)

_LOGIN_PARAMETERS = ("iss", "client_id", "login_hint", "lti_message_hint", "target_link_uri")


@lti_pages.app_template_global()
def get_lti_url(name: str) -> str:
    return f"{context.get_public_url()}/lti/{name}"


@lti_pages.errorhandler(ApiError)
def _render_error(error: ApiError) -> ResponseReturnValue:
    """Any site may frame this page, which has no controls, so that a wrong registration shows its cause."""
    g.frame_ancestors = "*"
    return render_template("lti/error.html", message=str(error)), error.status


def _render_frameable(platform: LtiPlatform, template: str, **values: Any) -> str:
    """These pages must not write the session: a cross-site POST lacks its cookie, which would be overwritten."""
    g.frame_ancestors = " ".join(platforms.list_origins(platform))
    return render_template(f"lti/{template}.html", platform=platform, **values)


@lti_pages.get("/keys")
def get_public_keys() -> Response:
    return jsonify(keys.get_public_key_set(get_db()))


@lti_pages.route("/login", methods=["GET", "POST"])
def receive_login() -> ResponseReturnValue:
    platform, parameters = _parse_login_request()
    if parameters.get("target_link_uri", "").partition("?")[0] == get_lti_url("select"):
        _, url = launches.begin_login(get_db(), platform, parameters, get_lti_url("launch"), is_deep_linking=True)
        return redirect(url, 303)
    start_url = url_for(".start_login") + "?" + urlencode(parameters)
    return _render_frameable(platform, "open", start_url=start_url)


@lti_pages.get("/start")
def start_login() -> ResponseReturnValue:
    """Each login has its own cookie, so that several tabs can log in at once."""
    platform, parameters = _parse_login_request()
    login, url = launches.begin_login(get_db(), platform, parameters, get_lti_url("launch"), is_deep_linking=False)
    response = make_response(redirect(url, 303))
    response.set_cookie(_get_cookie_name(login), "1", launches.LOGIN_LIFETIME, **_get_cookie_options())
    return response


def _parse_login_request() -> tuple[LtiPlatform, dict[str, str]]:
    platforms.check_extra_installed()
    parameters = {name: request.values[name] for name in _LOGIN_PARAMETERS if request.values.get(name)}
    if not parameters.keys() >= {"iss", "login_hint"}:
        raise ApiError("An LTI login needs the parameters iss and login_hint. Open the assignment from your course.")
    return platforms.get_platform_by_issuer(get_db(), parameters["iss"], parameters.get("client_id")), parameters


def _get_cookie_name(login: launches.Login) -> str:
    return f"gridarena_lti_{login.nonce}"


def _get_cookie_options() -> dict[str, Any]:
    is_secure = context.get_public_url().startswith("https:")
    return {"path": url_for(".receive_launch"), "secure": is_secure, "httponly": True, "samesite": "Lax"}


@lti_pages.post("/launch")
def receive_launch() -> ResponseReturnValue:
    if "id_token" not in request.form:
        cause = request.form.get("error", "no ID token")[:80]
        raise Forbidden(f"The LMS did not complete an LTI 1.3 login ({cause}). Open the assignment again there.")
    login = launches.load_login(get_db(), request.form.get("state", ""))
    platform = platforms.get_platform(get_db(), login.platform_id)
    if not login.is_deep_linking and _get_cookie_name(login) not in request.cookies:
        if "is_repost" in request.form:
            raise Forbidden("This launch began in another browser, or cookies are off. Open the assignment again.")
        # A cross-site POST carries no SameSite=Lax cookie, and the same form does once this site posts it.
        fields = {"id_token": request.form["id_token"], "state": request.form["state"], "is_repost": "1"}
        return render_template("lti/post.html", action=url_for(".receive_launch"), fields=fields)
    launch, member = launches.validate_launch(get_db(), login, request.form["id_token"], context.get_public_url())
    response = make_response(_handle_launch(platform, launch, member))
    response.delete_cookie(_get_cookie_name(login), **_get_cookie_options())
    return response


def _handle_launch(platform: LtiPlatform, launch: Launch, member: LaunchUser) -> ResponseReturnValue:
    link = links.find_link(get_db(), platform, launch)
    if link:
        links.record_launch(get_db(), link, launch)
    if launch.is_deep_linking and member.can_select_content:
        return _render_challenges(platform, link, launches.issue_ticket(get_db(), platform, launch))
    if launch.is_deep_linking or not (member.is_staff or member.is_student):
        raise Forbidden("Your role in this LMS course does not allow that. Organisers can sign in here directly.")
    if link is None and member.is_staff:
        return redirect(url_for("admin.link_lms", ticket=launches.issue_ticket(get_db(), platform, launch)), 303)
    if link is None:
        raise NotFound("This LMS course is not linked yet. Ask your instructor to open this assignment once.")
    return _open_assignment(link, launch, member)


def _open_assignment(link: LtiLink, launch: Launch, member: LaunchUser) -> ResponseReturnValue:
    user, challenge = get_current_user(), links.find_challenge(get_db(), link, launch.challenge_slug)
    if member.is_staff:
        url = url_for("admin.show_lms", course=link.course.slug)
        url = url_for("admin.show_challenge", slug=challenge.slug) if challenge else url
        if not courses.can_manage(user, link.course):
            flash("An LMS signs in only students. Sign in with your organiser's account.", "info")
            url = url_for("account.sign_in", next=url)
    else:
        get_db().actor, get_db().actor_id = link.platform.name, None  # Not whoever was signed in before.
        identity = identities.resolve_student(get_db(), link, member)
        if user is not identity.user or context.is_lti_session():
            context.sign_in(identity.user, identity.id)
        url = (
            url_for("challenge.show_leaderboard", slug=challenge.slug) if challenge else url_for("challenge.show_home")
        )
    if launch.challenge_slug and not challenge:
        flash(
            "This assignment's challenge is not in the linked course. The instructor must select it again.", "warning"
        )
    return redirect(url, 303)


@lti_pages.post("/select")
def select_challenge() -> str:
    ticket = request.form.get("ticket", "")
    platform, launch = launches.load_ticket(get_db(), ticket)
    if not launch.is_deep_linking:
        raise Forbidden("This launch is not a deep linking request. Select the content in your LMS.")
    link = links.find_link(get_db(), platform, launch)
    if not (link and "challenge" in request.form):
        return _render_challenges(platform, link, ticket)
    if not (challenge := links.find_challenge(get_db(), link, request.form["challenge"])):
        raise Conflict("That challenge is not in the linked course. Select the content again.")
    courses.check_not_archived(challenge)
    with services.open_client(get_db(), platform) as client:
        fields = {"JWT": client.sign_deep_link(launch, get_lti_url("launch"), challenge.spec)}
    g.form_action = " ".join(platforms.list_origins(platform))
    return _render_frameable(platform, "post", action=launch.return_url, fields=fields)


def _render_challenges(platform: LtiPlatform, link: LtiLink | None, ticket: str) -> str:
    challenges = courses.list_roster_challenges(get_db(), link.course) if link else []
    specs = [challenge.spec for challenge in challenges if not challenge.is_read_only]
    return _render_frameable(platform, "select", link=link, ticket=ticket, specs=specs)
