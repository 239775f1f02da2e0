import pytest
from browsers import CHROMIUM, DEVICES, BrowserUser, record_page_errors, serve_site
from playwright.sync_api import expect, sync_playwright


@pytest.fixture(scope="session")
def base_url(scored_cohort):
    with serve_site(scored_cohort.site) as url:
        yield url


@pytest.fixture(scope="module")
def browser():
    if CHROMIUM is None:
        pytest.skip("Chromium is not installed")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=CHROMIUM) as browser:
        yield browser


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture
def visit(browser, base_url, device):
    """Return a function that opens a path as a user, or signed out. Any page error fails the test."""
    contexts, errors = [], []

    def visit(path, user=None):
        contexts.append(context := browser.new_context(base_url=base_url, **DEVICES[device]))
        if user:
            cookie = user.browser.get_cookie("gridarena").value
            context.add_cookies([{"name": "gridarena", "value": cookie, "url": base_url}])
        page = context.new_page()
        record_page_errors(page, errors)
        page.goto(path)
        return BrowserUser(page, device)

    yield visit
    for context in contexts:
        context.close()
    assert errors == []
