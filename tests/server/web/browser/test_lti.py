"""A course in an LMS on another site, which frames the tool in a browser that blocks third-party cookies."""

import pytest
from browsers import BrowserUser, record_page_errors, serve_site
from lti_platform import FakeLtiPlatform
from playwright.sync_api import expect
from server_organiser import make_members_challenge_toml

_COOKIE_CONTROLS = {
    "enableThirdPartyCookieRestriction": True,
    "disableThirdPartyCookieMetadata": True,
    "disableThirdPartyCookieHeuristics": True,
}
_HAS_COOKIES = """() => {
    document.cookie = "probe=1; SameSite=None; Secure";
    return document.cookie.includes("probe");
}"""


@pytest.fixture
def platform(site):
    with serve_site(site) as url:
        platform = FakeLtiPlatform(site, url.replace("127.0.0.1", "localhost"))
        yield platform
        platform.close()


@pytest.mark.parametrize("database_url", [None])
def test_an_instructor_adds_an_assignment_and_a_student_opens_it(browser, site, platform):
    site.save_challenge(make_members_challenge_toml('course = "term"'))
    admin, errors = site.add_user("admin", "admin"), []
    admin.post_form("/admin/lms", **platform.registration)
    with browser.new_context() as context:
        context.on("page", lambda page: record_page_errors(page, errors))
        cookie = admin.browser.get_cookie("gridarena").value
        context.add_cookies([{"name": "gridarena", "value": cookie, "url": platform.tool_url, "sameSite": "Lax"}])
        page = context.new_page()
        frame, devtools = page.frame_locator("iframe"), context.new_cdp_session(page)
        devtools.send("Network.enable")
        devtools.send("Network.setCookieControls", _COOKIE_CONTROLS)

        def open_tab(link_name):
            with context.expect_page() as new_page:
                frame.get_by_role("link", name=link_name).click()
            return BrowserUser(new_page.value, "laptop")

        page.goto(f"{platform.url}/frame?user=teacher")
        instructor = open_tab("Link the course")
        assert not page.frames[1].evaluate(_HAS_COOKIES)
        instructor.select_option("Course", "term")
        instructor.press("Link")
        instructor.expect_text("The course is linked")
        instructor.check_page()
        frame.get_by_role("button", name="Continue").click()
        frame.get_by_role("button", name="Add Course").click()
        expect(frame.locator("body")).to_have_text("Added assignment 1")

        page.goto(f"{platform.url}/open?user=teacher&item=1")
        page.wait_for_url("**/admin/challenges/course")

        page.goto(f"{platform.url}/frame?user=ann&item=1")
        student = open_tab("Open GridArena")
        student.expect_text("ann@example.org", "header")
        assert student.page.url == f"{platform.tool_url}/challenges/course"
    assert errors == []
