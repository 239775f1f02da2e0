"""Single sign-on, against a provider on loopback."""

import re

import pytest
from joserfc.jwk import ECKey
from server_provider import FakeOidcProvider
from server_site import PASSWORD, Site, UserClient

from gridarena.server.accounts import auth, oidc
from gridarena.server.settings import Settings

EMAIL = "s1@example.org"
VERIFIED = {"email": EMAIL, "email_verified": True}
ENTRA = "https://login.microsoftonline.com/00000000-1111-2222-3333-444444444444/v2.0"
"""Only a name in the tokens. Every request goes to the provider on loopback."""


@pytest.fixture
def provider():
    oidc.fetch_provider_metadata.cache_clear()
    with FakeOidcProvider() as provider:
        yield provider


@pytest.fixture
def site(tmp_path, provider):
    site = Site(Settings(data=tmp_path, oidc_issuer=provider.address, oidc_client_id="arena", oidc_client_secret="s"))
    with site.app_context.open_session() as db:
        auth.add_user(db, "student-1", email=EMAIL)
    return site


def complete_login(client, provider, start="/sign-in/provider"):
    redirect = client.browser.get(start)
    return client.browser.get(provider.approve(redirect.location)) if redirect.location else redirect


def get_signed_in_name(client):
    page = client.browser.get("/account")
    return re.search("<h1>(.*?)</h1>", page.text)[1] if page.status_code == 200 else None


def try_sign_in(site, provider):
    client = UserClient(site, None, None)
    assert complete_login(client, provider).status_code in (302, 403)
    return get_signed_in_name(client)


@pytest.mark.parametrize(
    ("claims", "user_info", "is_admitted"),
    [
        (VERIFIED | {"email": "S1@Example.org"}, {}, True),
        (VERIFIED | {"email_verified": "true"}, {}, True),
        ({}, VERIFIED, True),
        ({"email": EMAIL}, VERIFIED, True),
        (VERIFIED | {"email_verified": False}, {}, False),
        (VERIFIED | {"email_verified": "false"}, {}, False),
        (VERIFIED | {"email": "stranger@example.org"}, {}, False),
        (VERIFIED | {"email": [EMAIL]}, {}, False),
        ({"email": EMAIL}, {"email": EMAIL}, False),
        ({"email": EMAIL}, VERIFIED | {"email": "stranger@example.org"}, False),
        ({}, VERIFIED | {"sub": "somebody else"}, False),
        ({"email": EMAIL, "preferred_username": EMAIL, "xms_edov": True}, {}, False),
        ({}, {"iss": ENTRA, "preferred_username": EMAIL}, False),
        (VERIFIED | {"aud": "another site"}, {}, False),
        (VERIFIED | {"iss": "another provider"}, {}, False),
        (VERIFIED | {"nonce": "another attempt"}, {}, False),
        (VERIFIED | {"exp": 1}, {}, False),
    ],
)
def test_only_a_verified_address_on_the_roster_is_admitted(site, provider, claims, user_info, is_admitted):
    provider.claims, provider.user_info = claims, user_info
    assert try_sign_in(site, provider) == ("student-1" if is_admitted else None)


@pytest.mark.parametrize(
    ("claims", "is_admitted"),
    [
        ({"preferred_username": EMAIL}, True),
        ({"preferred_username": "abc123@example.org", "email": EMAIL, "xms_edov": True}, True),
        ({"preferred_username": "abc123@example.org", "email": EMAIL}, False),
        ({"preferred_username": EMAIL, "email": EMAIL, "idp": "live.com"}, False),
        ({"preferred_username": EMAIL, "acct": 1}, False),
        ({"preferred_username": EMAIL, "tid": "9188040d-6c67-4c5b-b112-36a304b66dad"}, False),
    ],
)
def test_entra_sign_in_names_are_trusted_only_for_tenant_members(site, provider, claims, is_admitted, monkeypatch):
    fetch_json = oidc._fetch_json
    monkeypatch.setattr(oidc, "_fetch_json", lambda url: fetch_json(url.replace(ENTRA, provider.address)))
    site.app_context.settings = site.app_context.settings.model_copy(update={"oidc_issuer": ENTRA})
    provider.issuer, provider.claims = ENTRA, claims
    assert try_sign_in(site, provider) == ("student-1" if is_admitted else None)
    assert "profile" in provider.authorization_params["scope"]


def test_a_provider_that_names_another_issuer_is_rejected(site, provider, caplog):
    provider.issuer, provider.claims = ENTRA, {"preferred_username": EMAIL}
    assert complete_login(site.anonymous, provider).status_code == 503
    assert f"names the issuer {ENTRA}, and not {provider.address}" in caplog.text


def test_an_issuer_may_end_with_a_slash(site, provider):
    provider.issuer, provider.claims = f"{provider.address}/", VERIFIED
    assert try_sign_in(site, provider) == "student-1"


@pytest.mark.parametrize(
    ("methods", "header_and_body"),
    [
        (None, ("s", None)),
        (["client_secret_post", "client_secret_basic"], ("s", None)),
        (["private_key_jwt", "client_secret_post"], (None, "s")),
    ],
)
def test_the_client_secret_is_sent_by_a_method_that_the_provider_lists(site, provider, methods, header_and_body):
    provider.claims = VERIFIED
    provider.extra_metadata = {"token_endpoint_auth_methods_supported": methods} if methods else {}
    assert (try_sign_in(site, provider), provider.client_secrets) == ("student-1", header_and_body)


def test_signatures_are_checked_also_on_user_info(site, provider):
    provider.signs_user_info, provider.user_info = True, VERIFIED
    assert try_sign_in(site, provider) == "student-1"
    provider.signing_key = ECKey.generate_key()
    assert try_sign_in(site, provider) is None


def test_the_first_identity_keeps_the_account_when_its_email_changes(site, provider):
    provider.claims = VERIFIED
    assert try_sign_in(site, provider) == "student-1"
    provider.claims = VERIFIED | {"sub": "the next owner of the address"}
    assert try_sign_in(site, provider) is None
    provider.claims = {}
    assert try_sign_in(site, provider) == "student-1"


@pytest.mark.parametrize("path", ["/.well-known/openid-configuration", "/token", "/keys", "/user-info"])
def test_an_invalid_provider_response_gives_503_until_it_recovers(site, provider, path):
    provider.user_info = VERIFIED
    for override in (
        "<html>Maintenance</html>",
        ("<html>Bad gateway</html>", 502),
        ("<html>No</html>", 401),
        [],
        {"a": 1},
    ):
        provider.response_overrides[path] = override
        response = complete_login(site.anonymous, provider)
        assert (response.status_code, "did not send a valid response" in response.text) == (503, True), override
    provider.response_overrides.clear()
    assert try_sign_in(site, provider) == "student-1"


@pytest.mark.parametrize(("requested", "expected"), [("/account", "/account"), ("//example.org/", "/")])
def test_the_callback_redirects_once_to_the_requested_local_page(site, provider, requested, expected):
    provider.claims, browser = VERIFIED, site.anonymous.browser
    first_tab = browser.get(f"/sign-in/provider?next={requested}").location
    browser.get("/sign-in/provider")
    callback_url = provider.approve(first_tab)
    assert UserClient(site, None, None).browser.get(callback_url).status_code == 403
    assert [browser.get(callback_url).location for _ in range(2)] == [expected, "/"]


def test_cancelling_at_the_provider_signs_nobody_in(site, provider):
    callback_url = provider.approve(site.anonymous.browser.get("/sign-in/provider").location)
    response = site.anonymous.browser.get(callback_url.replace("code=code", "error=access_denied"))
    assert (response.status_code, "cancelled" in response.text, get_signed_in_name(site.anonymous)) == (403, True, None)


def test_linking_an_identity_needs_confirmation(site, provider):
    provider.claims = {"email": "unconfirmed@example.org"}
    student = site.add_user("student-2")
    confirm_url = complete_login(student, provider, "/account/provider").location
    assert "unconfirmed@example.org" in student.browser.get(confirm_url).text
    assert try_sign_in(site, provider) is None
    assert "is linked" in student.post_form(confirm_url).text
    assert student.post_form(confirm_url).status_code == 200
    assert try_sign_in(site, provider) == "student-2"


@pytest.fixture
def linked_student(site, provider):
    student = site.add_user("student-2")
    student.post_form(complete_login(student, provider, "/account/provider").location)
    return student


def test_an_identity_cannot_be_linked_to_two_accounts(site, provider, linked_student):
    other = site.add_user("student-3")
    assert "another account" in other.post_form(complete_login(other, provider, "/account/provider").location).text


def test_unlinking_requires_a_password(site, provider, linked_student):
    student = linked_student
    assert "Set a password first" in student.post_form("/account/provider/unlink").text
    assert try_sign_in(site, provider) == "student-2"
    student.post_form("/account/password", password=PASSWORD)
    student.post_form("/account/provider/unlink")
    assert try_sign_in(site, provider) is None


def test_resetting_an_account_unlinks_its_identity(site, provider, linked_student):
    with site.app_context.open_session() as db:
        auth.reset_password(db, auth.get_user(db, "student-2"))
    assert try_sign_in(site, provider) is None
