"""Sessions, and forms that arrive twice."""

import re
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest
from server_organiser import apply_preview
from server_provider import FakeOidcProvider
from server_site import PASSWORD, Site, UserClient, make_challenge_toml

from gridarena.server.accounts import auth
from gridarena.server.competition import challenges
from gridarena.server.courses import enrolment
from gridarena.server.settings import Settings

NEW_PASSWORD = "another long phrase"


def make_anonymous_client(site):
    return UserClient(site, None, None)


def clone_session(client):
    copy = make_anonymous_client(client.site)
    copy.browser.set_cookie("gridarena", client.browser.get_cookie("gridarena").value)
    return copy


def get_user_name(client):
    return client.browser.get("/api/v1/me").json.get("name")


def get_hidden_fields(client, page):
    return dict(re.findall(r'type="hidden" name="(\w+)" value="([^"]*)"', client.browser.get(page).text))


def create_join_code(site):
    with site.app_context.open_session() as db:
        enrolment.set_join_code(db, challenge := challenges.get_challenge(db, "course"), enabled=True)
        return challenge.join_code


@pytest.fixture(params=["after the response", "with the old cookie"])
def send_twice(request):
    """A browser may send the second request before or after it receives the first response's cookie."""

    def send_twice(client, page, action, **fields):
        fields = get_hidden_fields(client, page) | fields
        second = client if request.param == "after the response" else clone_session(client)
        responses = [sender.browser.post(action, data=fields, follow_redirects=True) for sender in (client, second)]
        for response in responses:
            assert (response.status_code, response.request.path) == (200, responses[0].request.path)
            assert "notice error" not in response.text
        return second

    return send_twice


def test_session_forms_are_idempotent(site, send_twice):
    account = {"name": "new", "password": PASSWORD}
    client = send_twice(make_anonymous_client(site), "/join", "/join", code=create_join_code(site), **account)
    assert get_user_name(client) == "new"
    client = send_twice(client, "/account", "/sign-out")
    assert get_user_name(client) is None
    assert get_user_name(send_twice(client, "/sign-in", "/sign-in", **account)) == "new"


def test_password_forms_are_idempotent(site, send_twice):
    with site.app_context.open_session() as db:
        link = f"/password/{auth.create_password_link(db, auth.add_user(db, 'new'))}"
    client = send_twice(make_anonymous_client(site), link, link, name="new", password=PASSWORD)
    assert make_anonymous_client(site).post_form(link, name="new", password=NEW_PASSWORD).status_code == 404
    change = {"name": "new", "current": PASSWORD, "password": NEW_PASSWORD}
    client = send_twice(client, "/account", "/account/password", **change)
    assert get_user_name(client) == "new"
    assert "not your current password" in client.post_form("/account/password", **change | {"password": "x" * 10}).text


@pytest.mark.parametrize("has_hidden_fields", [True, False])
def test_swapped_password_fields_change_nothing(site, has_hidden_fields):
    student = site.add_user("student-1")
    student.post_form("/account/password", password=PASSWORD)
    form = get_hidden_fields(student, "/account") if has_hidden_fields else {}
    form |= {"name": "student-1", "current": NEW_PASSWORD, "password": PASSWORD, "revoke_tokens": "on"}
    page = student.post_form("/account/password", **form).text
    assert "Your password is set" not in page
    assert "nothing has changed. You typed your current password under New password" in page
    assert student.request_api("GET", "/me").status_code == 200
    assert [attempt_sign_in(site, "student-1", password) for password in (NEW_PASSWORD, PASSWORD)] == [401, 200]


def attempt_sign_in(site, name, password):
    return make_anonymous_client(site).post_form("/sign-in", name=name, password=password).status_code


def test_a_reset_ends_the_lockout_of_that_user_only(site, admin_cli):
    for name in ("student-1", "student-2"):
        site.add_user(name)
        assert [attempt_sign_in(site, name, "wrong") for _ in range(11)] == [401] * 10 + [429]
    link = urlsplit(admin_cli.run("reset-password student-1").stdout.strip()).path
    assert [attempt_sign_in(site, "student-1", PASSWORD) for _ in range(11)] == [401] * 10 + [429]
    make_anonymous_client(site).post_form(link, password=PASSWORD)
    assert [attempt_sign_in(site, name, PASSWORD) for name in ("student-1", "student-2")] == [200, 429]


def test_saving_a_challenge_is_idempotent(site):
    admin, first = site.add_user("admin", "admin"), make_challenge_toml().replace('"course"', '"second"')
    for path, source, base in (
        ("/admin/new-challenge", first, ""),
        ("/admin/challenges/second/edit", first + "team_size = 3", first),
    ):
        preview = admin.post_form(path, source=source, base=base, view="toml")
        responses = [preview if "Saved." in preview.text else apply_preview(admin, preview)]
        fields = {"source": source, "base": base, "view": "toml"}
        responses.append(admin.post_form(path, **fields) if responses[0] is preview else apply_preview(admin, preview))
        assert ["Saved." in response.text and "notice error" not in response.text for response in responses] == [
            True,
            True,
        ]


def test_two_joins_in_parallel_make_one_account(site):
    first, form = make_anonymous_client(site), {"code": create_join_code(site), "name": "new", "password": PASSWORD}
    form |= get_hidden_fields(first, "/join")
    clients = [first, clone_session(first)]
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda sender: sender.browser.post("/join", data=form).status_code, clients)) == [303, 303]
    assert [get_user_name(sender) for sender in clients] == ["new", "new"]


def test_the_token_of_a_form_from_before_signing_in_opens_no_other_form(site):
    site.add_user("student-1").post_form("/account/password", password=PASSWORD)
    client = make_anonymous_client(site)
    form = get_hidden_fields(client, "/sign-in")
    client.browser.post("/sign-in", data=form | {"name": "student-1", "password": PASSWORD})
    assert client.browser.post("/account/tokens", data=form | {"label": ""}).status_code == 403


def test_signing_out_ends_only_that_session_on_the_server(site):
    student, other_browser = site.add_user("student-1"), make_anonymous_client(site)
    student.post_form("/account/password", password=PASSWORD)
    other_browser.post_form("/sign-in", name="student-1", password=PASSWORD)
    file = f"/api/v1/submissions/{student.upload(b'weights').json['id']}/files/model.onnx"
    copy = clone_session(student)
    assert copy.browser.get(file).data == b"weights"
    student.post_form("/sign-out")
    assert (copy.browser.get(file).status_code, get_user_name(other_browser)) == (401, "student-1")


def test_a_new_password_ends_copied_sessions(site):
    student = site.add_user("student-1")
    copy = clone_session(student)
    student.post_form("/account/password", password=PASSWORD)
    assert (get_user_name(copy), student.request_api("GET", "/me").status_code) == (None, 200)


def test_a_new_password_revokes_tokens_on_request(site):
    student = site.add_user("student-1")
    student.post_form("/account/password", password=PASSWORD)
    student.post_form("/account/password", current=PASSWORD, password=NEW_PASSWORD, revoke_tokens="on")
    assert (get_user_name(student), student.request_api("GET", "/me").status_code) == ("student-1", 401)


def create_token(client, form):
    return re.search(r"ga_\w+", client.browser.post("/account/tokens", data=form | {"label": "laptop"}).text)[0]


def test_a_reload_shows_the_same_token(site):
    student = site.add_user("student-1")
    form = get_hidden_fields(student, "/account")
    first = create_token(student, form)
    assert (create_token(student, form), len(student.get("/me")["tokens"])) == (first, 2)


def test_a_stale_revocation_keeps_a_newer_token(site):
    student = site.add_user("student-1")
    form = get_hidden_fields(student, "/account")
    first = create_token(student, form)
    revoke_path = f"/account/tokens/{student.get('/me')['tokens'][-1]['id']}/revoke"
    student.post_form(revoke_path)
    second = create_token(student, form)
    assert "The token is revoked" in student.post_form(revoke_path).text
    statuses = [UserClient(site, "", token).request_api("GET", "/me").status_code for token in (first, second)]
    assert statuses == [401, 200]
    assert create_token(student, get_hidden_fields(student, "/account")) != second


def test_mistyped_join_codes_block_only_that_browser(site):
    code, blocked_client = create_join_code(site), make_anonymous_client(site)
    account = {"name": "new", "password": PASSWORD}
    assert [blocked_client.post_form("/join", code="AAAA", **account).status_code for _ in range(11)] == [404] * 10 + [
        429
    ]
    assert make_anonymous_client(site).post_form("/join", code=code, **account).status_code == 200


def test_a_members_link_looks_like_a_missing_one(site):
    site.save_challenge(make_challenge_toml(visibility="members"))
    hidden, absent = (site.anonymous.browser.get(f"/challenges/{slug}/rules?a=1") for slug in ("course", "absent"))
    assert (hidden.status_code, hidden.text.replace("course", "absent")) == (absent.status_code, absent.text)


def test_single_sign_on_returns_to_a_members_link(tmp_path):
    with FakeOidcProvider() as provider:
        provider.claims = {"email": "s1@example.org", "email_verified": True}
        settings = Settings(data=tmp_path, oidc_issuer=provider.issuer, oidc_client_id="arena", oidc_client_secret="s")
        site = Site(settings)
        site.save_challenge(make_challenge_toml(visibility="members"))
        site.add_user("student-1", team="pair")
        with site.app_context.open_session() as db:
            auth.set_email(db, auth.get_user(db, "student-1"), "s1@example.org")
        browser = site.anonymous.browser
        hidden = browser.get("/challenges/course/rules?a=1")
        sign_in = browser.get(re.search('primary" href="([^"]+)">Sign in', hidden.text)[1])
        provider_redirect = browser.get(re.search('href="([^"]+)">Use single sign-on', sign_in.text)[1])
        callback = browser.get(provider.approve(provider_redirect.location), follow_redirects=True)
    assert (callback.status_code, callback.request.full_path) == (200, "/challenges/course/rules?a=1")
