"""A roster, nginx under a sub-path, Chromium and a real OpenID provider."""

import csv
import os
import subprocess
from contextlib import contextmanager

import pytest
from browsers import CHROMIUM
from installing import ROOT
from playwright.sync_api import expect, sync_playwright
from server_process import wait_until
from server_proxy import needs_nginx, serve_behind_nginx
from server_services import find_free_port, is_listening
from server_site import PASSWORD, Site, make_challenge_toml

from gridarena.server.settings import Settings

PROVIDER = os.environ.get("GRIDARENA_TEST_OIDC_PROVIDER")
pytestmark = [needs_nginx, pytest.mark.skipif(not (CHROMIUM and PROVIDER), reason="needs Chromium and oidc-provider")]


@contextmanager
def run_provider(port, redirect_url):
    command = ["node", ROOT / "tests/support/servers/oidc_provider.mjs", PROVIDER, str(port), redirect_url]
    with subprocess.Popen(command) as process:
        try:
            wait_until(lambda: is_listening(port))
            yield
        finally:
            process.terminate()


def sign_in_at_provider(page, link, name):
    page.get_by_role("link", name=link).click()
    page.get_by_label("Provider name").fill(name)
    page.keyboard.press("Enter")


def test_users_on_a_roster_sign_in_or_link_their_account(tmp_path):
    site = Site(Settings(data=tmp_path / "data"))
    site.add_light_built_in_challenges()
    site.save_challenge(make_challenge_toml(visibility="members"))
    (roster := tmp_path / "roster.csv").write_text(
        "username,email\nstudent-1,s1@example.org\nstudent-2,s2@example.org\n"
    )
    port = find_free_port()
    settings = {"oidc_issuer": f"http://127.0.0.1:{port}", "oidc_client_id": "arena", "oidc_client_secret": "secret"}
    expect.set_options(timeout=60_000)
    with (
        serve_behind_nginx(tmp_path, "/arena", workers=0, **settings) as (server, _),
        run_provider(port, f"{server.address}/sign-in/provider"),
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=CHROMIUM) as browser,
    ):
        imported = server.run("admin", "import-roster", roster, "--challenge", "course").stdout
        links = [cell for row in csv.reader(imported.splitlines()) for cell in row if "/password/" in cell]

        def visit(address):
            page = browser.new_context(ignore_https_errors=True).new_page()
            page.goto(address)
            return page

        def sign_in_from_rules_page(name):
            page = visit(f"{server.address}/challenges/course/rules")
            page.get_by_role("link", name="Sign in").first.click()
            sign_in_at_provider(page, "Use single sign-on", name)
            return page

        page = sign_in_from_rules_page("s1")
        expect(page).to_have_url(f"{server.address}/challenges/course/rules")
        expect(page.get_by_role("link", name="student-1")).to_be_visible()
        expect(sign_in_from_rules_page("stranger").get_by_text("No account here")).to_be_visible()
        expect(sign_in_from_rules_page("unconfirmed").get_by_text("did not confirm")).to_be_visible()

        page = visit(links[1])
        page.get_by_label("Password").fill(PASSWORD)
        page.keyboard.press("Enter")
        page.get_by_role("link", name="student-2").click()
        sign_in_at_provider(page, "Link my account", "unconfirmed")
        page.get_by_role("button", name="Link").click()
        expect(page.get_by_role("button", name="Unlink")).to_be_visible()
        expect(sign_in_from_rules_page("unconfirmed").get_by_role("link", name="student-2")).to_be_visible()
