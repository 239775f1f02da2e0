"""Registration, linking, deep linking, and the validation of launches."""

import base64
import html
import json
import time
from unittest import mock

import pytest
import route_crawler
from joserfc.jwk import RSAKey
from lti_platform import CLAIM, DEEP_LINKING_CLAIM, TEACHER, get_key, make_member, post_launch
from server_organiser import apply_preview, parse_form_fields
from server_site import UserClient

from gridarena.server.lti import launches, platforms

ANN = make_member("ann")


def get_user_name(client):
    return client.browser.get("/api/v1/me").json.get("name")


def assert_rejected(client, page, expected_message):
    assert page.status_code in (403, 404, 502)
    assert expected_message in html.unescape(page.text)
    assert get_user_name(client) is None


def test_a_launch_signs_in_and_opens_the_challenge(platform):
    client, page = platform.launch(ANN, item_id=platform.add_line_item("course"))
    assert (get_user_name(client), page.request.path) == ("ann", "/challenges/course")
    assert "frame-ancestors 'none'" in page.headers["Content-Security-Policy"]


def test_invalid_claims_are_rejected(platform):
    now = int(time.time())
    for claims, expected_message in [
        ({"exp": now - 120}, "expired"),
        ({"exp": None}, "exp"),
        ({"exp": "never"}, "exp"),
        ({"iat": now + 600}, "ID token"),
        ({"iss": "https://elsewhere.example"}, "iss"),
        ({"aud": "another-client"}, "aud"),
        ({"aud": ["client", "another-client"]}, "several audiences"),
        ({"aud": ["client", "another-client"], "azp": "another-client"}, "azp"),
        ({"nonce": "another-nonce"}, "nonce"),
        ({"nonce": None}, "nonce"),
        ({"sub": None}, "sub"),
        ({f"{CLAIM}deployment_id": "unknown"}, "deployment ID 'unknown'"),
        ({f"{CLAIM}deployment_id": "spare"}, "not linked yet"),
        ({f"{CLAIM}context": {"id": "unknown"}}, "not linked yet"),
        ({f"{CLAIM}context": None}, "context"),
        ({f"{CLAIM}target_link_uri": "http://localhost.example/lti/launch"}, "addressed to"),
        ({f"{CLAIM}target_link_uri": None}, "addressed to"),
        ({f"{CLAIM}version": "1.1"}, "version"),
        ({f"{CLAIM}message_type": "LtiSubmissionReviewRequest"}, "message_type"),
        ({f"{CLAIM}resource_link": None}, "no resource link"),
        ({f"{CLAIM}roles": ["http://purl.imsglobal.org/vocab/lis/v2/institution/person#Instructor"]}, "Your role"),
    ]:
        assert_rejected(*platform.launch(ANN, claims=claims), expected_message)
    assert get_user_name(platform.launch(ANN, claims={"aud": ["client", "x"], "azp": "client"})[0]) == "ann"


def test_wrong_signatures_are_rejected(platform, site):
    client = UserClient(site, None, None)
    form = platform.begin_launch(client, ANN)
    _, payload, signature = form["id_token"].split(".")
    for algorithm, suffix in [("none", ""), ("HS256", signature)]:
        header = base64.urlsafe_b64encode(json.dumps({"alg": algorithm, "kid": "first"}).encode()).decode().rstrip("=")
        assert_rejected(client, post_launch(client, form | {"id_token": f"{header}.{payload}.{suffix}"}), "ID token")
    for id_token in ("", "a.b.c", "W10.W10.W10", "é"):
        assert_rejected(client, post_launch(client, form | {"id_token": id_token}), "ID token")
    platform.signing_key = RSAKey.import_key(get_key("second").as_pem(private=True), {"kid": "first"})
    assert_rejected(*platform.launch(ANN), "bad_signature")
    platform.signing_key = get_key("second")
    assert_rejected(*platform.launch(ANN), "publishes no key")


def test_a_launch_is_accepted_once_and_only_in_the_browser_that_began_it(platform, site):
    client, other_client = UserClient(site, None, None), UserClient(site, None, None)
    form = platform.begin_launch(client, ANN)
    platform.begin_launch(other_client, make_member("bob"))
    assert_rejected(other_client, post_launch(other_client, form), "another browser")
    assert_rejected(client, post_launch(client, form | {"state": form["state"] + "x"}), "state is invalid")
    with mock.patch.object(launches, "LOGIN_LIFETIME", -launches.LOGIN_LIFETIME):
        assert_rejected(client, post_launch(client, form), "has expired")
    assert post_launch(client, form).status_code == 200

    with site.app_context.open_session() as db:
        other_client.browser.set_cookie(f"gridarena_lti_{launches.load_login(db, form['state']).nonce}", "1")
    assert_rejected(other_client, post_launch(other_client, form), "used already")


def test_the_cookieless_login_of_deep_linking_cannot_sign_in(platform):
    claims = {f"{CLAIM}message_type": "LtiResourceLinkRequest"}
    assert_rejected(*platform.launch(ANN, is_deep_linking=True, claims=claims), "for deep linking")
    for member in (ANN, make_member("parent", "Mentor")):
        assert_rejected(*platform.launch(member, is_deep_linking=True), "Your role")


def test_the_platform_rotates_its_key(platform):
    platform.launch(ANN)
    assert sum(path.startswith("/keys") for path in platform.requests) == 1
    platform.published_keys, platform.signing_key = [get_key("second")], get_key("second")
    assert get_user_name(platform.launch(ANN)[0]) == "ann"
    platform.signing_key = get_key("first")
    assert_rejected(*platform.launch(ANN), "publishes no key")


def test_launches_do_not_each_wait_for_a_key_set_that_has_failed(unlinked_platform):
    unlinked_platform.intercept = lambda: ("", 503)
    for _ in range(2):
        assert_rejected(*unlinked_platform.launch(ANN), "HTTP 503")
    assert len(unlinked_platform.requests) == 1


def test_only_a_limited_number_of_launches_wait_for_a_key_set(unlinked_platform):
    platform, results = unlinked_platform, []
    platform.intercept = lambda: results.append(platform.launch(ANN))
    with mock.patch.object(launches, "_MAX_WAITING_LAUNCHES", 1):
        assert "not linked yet" in platform.launch(ANN)[1].text
    assert_rejected(*results[0], "Many launches are waiting")


def select_challenge(platform, slug="course"):
    client, page = platform.launch(TEACHER, is_deep_linking=True)
    assert f"frame-ancestors {platform.url}" in page.headers["Content-Security-Policy"]
    assert "Other-Task" not in page.text
    return client.browser.post("/lti/select", data=parse_form_fields(page) | {"challenge": slug})


def test_deep_linking_returns_a_signed_assignment(platform):
    [form] = route_crawler.parse_forms(select_challenge(platform))
    claims = platform.verify(form.fields["JWT"], platform.url)
    assert (form.action, claims[f"{DEEP_LINKING_CLAIM}data"]) == (f"{platform.url}/return", "x")
    assert claims[f"{DEEP_LINKING_CLAIM}content_items"] == [
        {
            "type": "ltiResourceLink",
            "title": "Course",
            "url": "http://localhost/lti/launch",
            "lineItem": {"scoreMaximum": 10, "label": "Course", "tag": "course"},
            "custom": {"challenge": "course"},
        }
    ]
    assert select_challenge(platform, "other-task").status_code == 409
    claims = {f"{DEEP_LINKING_CLAIM}deep_linking_settings": {"deep_link_return_url": "javascript:alert(1)"}}
    assert_rejected(*platform.launch(TEACHER, is_deep_linking=True, claims=claims), "not in its registration")


def test_the_site_rotates_its_key_to_one_that_platforms_have_cached(platform, admin):
    def sign_message():
        return route_crawler.parse_forms(select_challenge(platform))[0].fields["JWT"]

    def get_key_ids():
        return {key["kid"] for key in admin.browser.get("/lti/keys").json["keys"]}

    def rotate_twice_with_one_form():
        key_id = parse_form_fields(admin.browser.get("/admin/lms"))["key_id"]
        for _ in range(2):
            admin.post_form("/admin/lms/keys", key_id=key_id)
        return key_id

    old_message, old_key_set = sign_message(), admin.browser.get("/lti/keys").json
    assert all(key.keys() == {"kty", "n", "e", "kid", "alg", "use"} for key in old_key_set["keys"])
    old_key_id = rotate_twice_with_one_form()
    platform.verify(old_message, platform.url)
    platform.tool_keys, new_message = old_key_set, sign_message()
    platform.verify(new_message, platform.url)
    assert new_message.split(".")[0] != old_message.split(".")[0]
    rotate_twice_with_one_form()
    assert old_key_id not in get_key_ids()


def test_linking_needs_an_instructors_launch_and_a_managed_course(unlinked_platform, organiser, admin):
    platform = unlinked_platform
    assert platform.launch(TEACHER)[1].request.path == "/sign-in"
    assert organiser.post_form("/admin/lms/link?ticket=forged", course="term").status_code == 403
    assert "not on its staff" in platform.link_course(organiser, "other").text
    url = platform.launch(TEACHER, organiser)[1].request.full_path
    for _ in range(2):
        assert "Deep &lt;RL&gt;" in organiser.post_form(url, course="term").text
    assert "linked to another course" in admin.post_form(url, course="other").text
    assert "Unlink it first" in platform.link_course(organiser, context="next-term").text


def test_an_instructors_launch_never_signs_in(platform, organiser):
    item_id = platform.add_line_item("course")
    client, page = platform.launch(TEACHER | {"email": "ann@example.org"}, item_id=item_id)
    assert (get_user_name(client), page.request.path) == (None, "/sign-in")
    assert platform.launch(TEACHER, organiser, item_id=item_id)[1].request.path == "/admin/challenges/course"


def test_registration_is_validated_and_can_be_undone(platform, admin, organiser):
    for changes, expected_message in [
        ({"token_url": "http://lms.example/token"}, "must be a URL"),
        ({"extra_origins": "https://a.example;script-src"}, "must be a URL"),
        ({"key_set_url": "https://a.example@b.example/"}, "must be a URL"),
        ({"client_id": " "}, "Client ID must have"),
        ({"name": "Second"}, "already has that issuer"),
        ({}, "is saved"),
    ]:
        assert expected_message in admin.post_form("/admin/lms", **platform.registration | changes).text
    assert organiser.post_form("/admin/lms", **platform.registration).status_code == 403
    client, _ = platform.launch(ANN)
    assert "Renamed" in admin.post_form("/admin/lms?platform=1", **platform.registration | {"name": "Renamed"}).text
    apply_preview(admin, admin.post_form("/admin/lms/1/delete"))
    assert_rejected(client, client.browser.post("/lti/login", data=platform.make_login(ANN)), "do not identify")


@pytest.mark.parametrize("path", ["/admin/lms", "/lti/login"])
def test_without_the_extra_the_pages_say_what_to_install(admin, path):
    with mock.patch.object(platforms, "find_spec", return_value=None):
        assert "gridarena[lti]" in admin.browser.get(path).text
