"""Passwords, tokens, roles, registration and signing in."""

import re

import pytest
from server_organiser import get_user_id
from server_site import PASSWORD, Site, UserClient, make_challenge_toml

from gridarena.server.accounts import auth
from gridarena.server.logs import redact_secrets
from gridarena.server.settings import Settings


@pytest.fixture
def student(site):
    return site.add_user("student-1")


@pytest.fixture
def admin(site):
    return site.add_user("admin", "admin")


@pytest.fixture
def reset_link(site, student, admin):
    page = admin.post_form(f"/admin/people/{get_user_id(site, 'student-1')}/reset")
    return re.search(r"/password/[\w-]+", page.text)[0]


def make_anonymous_client(site):
    return UserClient(site, None, None)


def get_signed_in_name(client):
    return client.browser.get("/api/v1/me").json.get("name")


def test_a_reset_revokes_all_credentials(student, reset_link):
    assert (get_signed_in_name(student), student.request_api("GET", "/me").status_code) == (None, 401)


def test_a_reset_link_sets_the_password_once(site, student, reset_link):
    assert student.browser.get(reset_link).status_code == 200
    assert "10 to 1,000 characters" in student.post_form(reset_link, password="short").text
    student.post_form(reset_link, password=PASSWORD)
    assert get_signed_in_name(student) == "student-1"
    assert make_anonymous_client(site).post_form(reset_link, password=PASSWORD).status_code == 404
    site.anonymous.post_form("/sign-in", name=" Student-1", password=PASSWORD)
    assert get_signed_in_name(site.anonymous) == "student-1"


def test_only_an_admin_resets_a_password(site, admin):
    organiser = site.add_user("organiser", "organiser")
    assert organiser.post_form(f"/admin/people/{get_user_id(site, 'admin')}/reset").status_code == 403


def test_only_an_admin_changes_a_role(site, admin):
    organiser = site.add_user("organiser", "organiser")
    path = f"/admin/people/{get_user_id(site, 'organiser')}/role"
    assert organiser.post_form(path, role="admin").status_code == 403
    admin.post_form(path, role="participant")
    assert organiser.browser.get("/admin").status_code == 403


def test_the_last_admin_cannot_be_demoted(site, admin):
    path = f"/admin/people/{get_user_id(site, 'admin')}/role"
    assert "must be an admin" in admin.post_form(path, role="participant").text


def test_failed_sign_ins_are_rate_limited_per_address(site, student):
    student.post_form("/account/password", password=PASSWORD)

    def request_token(password, address):
        options = {"json": {"name": "student-1", "password": password}, "environ_base": {"REMOTE_ADDR": address}}
        return site.anonymous.request_api("POST", "/tokens", **options).status_code

    assert [request_token("wrong", "192.0.2.1") for _ in range(11)] == [401] * 10 + [429]
    assert (request_token(PASSWORD, "192.0.2.1"), request_token(PASSWORD, "192.0.2.2")) == (429, 201)


def test_a_token_is_stored_hashed(site, student):
    with site.app_context.open_session() as db:
        assert student.token not in str(vars(auth.find_token(db, student.token, "api")))


def test_logs_contain_no_secrets(student):
    logged = redact_secrets(f"GET /link/{student.token} on postgresql://arena:hunter2@db/arena")
    assert logged == "GET /link/*** on postgresql://***@db/arena"


def test_only_its_owner_revokes_a_token(site, student):
    path = f"/tokens/{student.get('/me')['tokens'][0]['id']}"
    assert site.add_user("student-2").request_api("DELETE", path).status_code == 404
    assert student.request_api("DELETE", path).status_code == 204
    assert student.request_api("GET", "/me").status_code == 401


def test_registration_requires_an_active_join_code(site, admin):
    site.save_challenge(make_challenge_toml(visibility="members"))
    client = make_anonymous_client(site)
    assert client.post_form("/join", code="", name="new", password=PASSWORD).status_code == 404
    page = admin.post_form("/admin/challenges/course/join-code", enabled="")
    code = re.search('id="join-code">([^<]+)', page.text)[1]
    assert client.post_form("/join", code=code, name="ADMIN", password=PASSWORD).status_code == 409
    joined = client.post_form("/join", code=code.lower().replace("-", " "), name="new", password=PASSWORD)
    assert (joined.request.path, joined.status_code) == ("/challenges/course/team", 200)
    admin.post_form("/admin/challenges/course/join-code")
    assert make_anonymous_client(site).post_form("/join", code=code, name="late", password=PASSWORD).status_code == 404


@pytest.mark.parametrize(
    ("requested", "expected"), [("/account", "/account"), ("//example.org", "/"), ("/\\example.org", "/")]
)
def test_signing_in_redirects_only_within_the_site(site, student, requested, expected):
    student.post_form("/account/password", password=PASSWORD)
    response = site.anonymous.post_form(f"/sign-in?next={requested}", name="student-1", password=PASSWORD)
    assert response.history[0].location == expected


@pytest.mark.parametrize("proxies", [0, 1])
def test_forwarded_headers_are_trusted_only_behind_a_declared_proxy(tmp_path, proxies):
    site = Site(Settings(data=tmp_path, proxies=proxies))
    site.save_challenge(make_challenge_toml())
    headers = {"X-Forwarded-Proto": "https", "X-Forwarded-Host": "example.org", "X-Forwarded-Prefix": "/arena"}
    page = site.anonymous.browser.get("/challenges/course/rules", headers=headers).text
    cookie = site.anonymous.browser.get("/sign-in", headers=headers).headers["Set-Cookie"]
    assert (">https://example.org/arena<" in page, "Secure" in cookie) == (bool(proxies),) * 2
    assert all(link.startswith("/arena/") == proxies for link in re.findall('(?:href|src)="(/[^"]*)', page))
    assert "HttpOnly" in cookie
