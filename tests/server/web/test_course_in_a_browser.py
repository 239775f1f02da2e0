"""A whole course in Chromium, against a real server."""

import csv
import re
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest
from browsers import CHROMIUM, record_page_errors
from playwright.sync_api import expect, sync_playwright
from server_agents import make_spinning_agent, make_wall_follower
from server_process import wait_until
from server_site import PASSWORD, create_small_server, format_time_in_hours, make_challenge_toml

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not installed")

DROP_FILE = """bytes => {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([new Uint8Array(bytes)], "dropped.onnx"));
    document.querySelector(".dropzone").dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
}"""


@pytest.fixture
def server(tmp_path):
    with create_small_server(tmp_path) as server:
        yield server


@pytest.fixture
def open_page(server):
    """Return a function that opens a page in a new browser context. Any page error fails the test."""
    errors = []
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=CHROMIUM) as browser:

        def open_page():
            page = browser.new_context(base_url=server.address, timezone_id="Asia/Tokyo", locale="en-GB").new_page()
            record_page_errors(page, errors)
            return page

        yield open_page
    assert errors == []


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def accept_invitation(page, link):
    page.goto(link)
    page.get_by_label("Password").fill(PASSWORD)
    page.keyboard.press("Enter")
    expect(page.get_by_text("Your password is set")).to_be_visible()
    return page


def save_course(admin, path, deadline):
    admin.goto(f"{path}?view=toml")
    rules = f"team_size = 2\ndeadline = {deadline}\nthresholds = {{ pass = 0.5 }}"
    admin.get_by_label("The challenge, in TOML").fill(make_challenge_toml(rules, visibility="members"))
    for button in ("Create",) if "new" in path else ("Preview", "Apply"):
        press(admin, button)
    expect(admin.get_by_text("Saved. This is version 1")).to_be_visible()


def upload(page, content):
    page.goto("/challenges/course/submit")
    page.evaluate(DROP_FILE, list(content))
    press(page, "Upload and score")


def download_rows(page, link):
    with page.expect_download() as download:
        page.get_by_role("link", name=link).click()
    return {row["username"]: row for row in csv.DictReader(download.value.path().read_text().splitlines())}


def test_a_course_from_roster_to_gradebook(server, open_page):
    link = re.search(r"http\S+", server.invoke("admin", "add-user", "teacher", "--role", "admin"))[0]
    admin = accept_invitation(open_page(), link)
    deadline = format_time_in_hours(2)
    save_course(admin, "/admin/new-challenge", deadline)

    roster = b"Username;Email\r\nstudent-1;s1@example.org\r\nstudent-2;s2@example.org\r\nrival;r@example.org\r\n"
    admin.get_by_label("Roster").set_input_files({"name": "roster.csv", "mimeType": "text/csv", "buffer": roster})
    press(admin, "Preview")
    press(admin, "Apply")
    invited = download_rows(admin, "Download for a mail merge")
    founder, partner, rival = (accept_invitation(open_page(), row["link"]) for row in invited.values())

    founder.goto("/account")
    press(founder, "Sign out")
    founder.goto("/challenges/course/team")
    founder.get_by_label("Name or email").fill("s1@example.org")
    founder.get_by_label("Password").fill(PASSWORD)
    press(founder, "Sign in")
    in_tokyo = datetime.fromisoformat(deadline).astimezone(ZoneInfo("Asia/Tokyo"))
    expect(founder.locator(".stat time")).to_contain_text(f"{in_tokyo:%H:%M}")
    founder.get_by_label("Name on the board").fill("<b>Walkers</b>")
    press(founder, "Rename")
    partner.goto("/challenges/course/team")
    partner.get_by_label("Another team's code").fill(founder.locator("#invite-code").inner_text())
    press(partner, "Join team")
    expect(partner.get_by_text("student-1, student-2")).to_be_visible()

    upload(partner, b"")
    expect(partner.get_by_role("alert")).to_contain_text("dropped.onnx is empty")
    upload(partner, make_wall_follower())
    expect(partner.locator(".stat", has_text="Success rate")).to_contain_text("100%")
    partner.get_by_role("link", name="Watch replays").click()
    expect(partner.locator("#caption")).to_contain_text("Step 0 of")
    first_frame = partner.locator("#world").evaluate("canvas => canvas.toDataURL()")
    press(partner, "Step forward")
    expect(partner.locator("#caption")).to_contain_text("Step 1 of")
    assert partner.locator("#world").evaluate("canvas => canvas.toDataURL()") != first_frame
    press(partner, "Play")
    expect(partner.locator("#caption")).to_contain_text("went forward · return 0.")
    founder.goto("/challenges/course")
    expect(founder.locator("tr.own")).to_contain_text("<b>Walkers</b>")

    rival.goto("/challenges/course/submit")  # A closed challenge has no form, so this one is opened in time.
    rival.evaluate(DROP_FILE, list(make_spinning_agent()))
    save_course(admin, "/admin/challenges/course/edit", format_time_in_hours(0))
    press(rival, "Upload and score")
    expect(rival.get_by_role("alert")).to_contain_text("closed on")

    def extend_rival(until):
        admin.get_by_role("link", name="Extend rival").click()
        admin.get_by_label("Until").fill(until)
        press(admin, "Extend")
        press(admin, "Apply")
        expect(admin.get_by_role("status")).to_contain_text("Set the deadline of rival")

    extend_rival(format_time_in_hours(1))
    press(rival, "Upload and score")
    expect(rival.locator(".stat", has_text="Mean return")).to_contain_text("0.0000")
    founder.reload()
    expect(founder.get_by_role("heading", name="Public leaderboard")).to_be_visible()
    admin.reload()
    extend_rival(format_time_in_hours(0))

    wait_until(lambda: founder.reload() and founder.locator("tr[data-team]").count() == 2)
    expect(founder.get_by_role("heading", name="Final ranks")).to_be_visible()
    expect(founder.locator("tr[data-team] a")).to_have_text(["<b>Walkers</b>", "rival"])
    grades = {name: (row["final_rank"], row["grade"]) for name, row in download_rows(admin, "Gradebook as CSV").items()}
    assert grades == {"student-1": ("1", "pass"), "student-2": ("1", "pass"), "rival": ("2", "")}
