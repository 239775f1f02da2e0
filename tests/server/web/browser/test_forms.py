"""Accounts, teams and uploads, on a laptop, on a phone, and by keyboard alone."""

from playwright.sync_api import expect
from server_site import PASSWORD

from gridarena.server.accounts import auth
from gridarena.server.competition import challenges
from gridarena.server.courses import enrolment

TEAM = "/challenges/course/team"
DROP_FILE = """name => {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([name], name));
    document.querySelector(".dropzone").dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
}"""


def press_twice(user, name):
    """Press the button again while the first request is in flight."""
    button = user.page.get_by_role("button", name=name, exact=True)
    if user.device == "laptop":
        button.dblclick(delay=20)
    else:
        button.evaluate("button => button.addEventListener('click', () => setTimeout(() => button.click(), 20))")
        user.activate(button)


def test_the_account_lifecycle(cohort, visit, device):
    cohort.enter_phase("open", visibility="members")
    with cohort.site.app_context.open_session() as db:
        enrolment.set_join_code(db, challenge := challenges.get_challenge(db, "course"), enabled=True)
    user = visit("/join")
    user.fill("Join code", challenge.join_code)
    user.fill("Choose a user name", name := f"newcomer-{device}")
    user.fill("Password", PASSWORD)
    user.check_page()
    press_twice(user, "Join")
    user.expect_text("Your submissions")

    user.follow(name)
    user.fill("What it is for", "laptop")
    user.press("New token")
    token = user.page.locator(".command code").inner_text()
    user.page.reload()
    user.expect_text(token)
    expect(user.page.get_by_role("button", name="Revoke")).to_have_count(1)
    user.check_page()
    user.fill("Current password", PASSWORD)
    user.fill("New password", PASSWORD + "!")
    user.activate(user.page.get_by_label("Also revoke my API tokens"), "Space")
    press_twice(user, "Set password")
    user.expect_text("Your API tokens are revoked", ".notice")
    expect(user.page.get_by_role("button", name="Revoke")).to_have_count(0)

    cookies = user.page.context.cookies()
    user.press("Sign out")
    user.expect_text("Sign in", "header")
    user.page.context.add_cookies(cookies)
    user.page.goto("/challenges/course/rules")
    user.expect_text("sign in and you will come back")
    user.check_page()
    user.activate(user.page.get_by_role("main").get_by_role("link", name="Sign in"))
    user.fill("Name or email", name)
    user.fill("Password", PASSWORD + "!")
    user.check_page()
    user.press("Sign in")
    user.expect_text("How it is scored")


def test_an_invitation_survives_a_double_press(cohort, visit, device):
    with cohort.site.app_context.open_session() as db:
        secret = auth.create_password_link(db, auth.add_user(db, f"invited-{device}"))
    user = visit(f"/password/{secret}")
    user.fill("Password", PASSWORD)
    press_twice(user, "Set password and sign in")
    user.expect_text("Your password is set", ".notice")


def test_the_team_lifecycle(cohort, visit, device):
    clients = [cohort.site.add_user(f"{name}-{device}") for name in ("founder", "partner")]
    clients[1].request_api("POST", f"/submissions/{clients[1].upload(b'a mistake').json['id']}/cancel")
    founder, partner = (visit(TEAM, client) for client in clients)

    def get_invite_code():
        return founder.page.locator("#invite-code").inner_text()

    def join(invite_code, outcome):
        partner.fill("Another team's code", invite_code)
        partner.press("Join team")
        partner.expect_text(outcome, ".notice")

    founder.press("Get a code to invite others")
    first = get_invite_code()
    founder.press("New code")
    expect(founder.page.locator("#invite-code")).not_to_have_text(first)
    join(first, "No team has that invitation code")
    join(second := get_invite_code(), "You have joined")
    founder.page.reload()
    founder.check_page()
    founder.press(f"Remove partner-{device}")
    founder.expect_text("no longer in your team")
    partner.page.reload()
    join(second, "No team has that invitation code")
    join(get_invite_code(), "You have joined")
    partner.press("Leave team")
    partner.expect_text("You have left the team")
    expect(partner.page.get_by_role("heading", name=f"partner-{device}")).to_be_visible()


def test_a_models_second_file_is_added_to_the_first(cohort, visit, device):
    user = visit("/challenges/course/submit", cohort.site.add_user(f"uploader-{device}"))
    list_items = user.page.locator(".file-list li")
    for name in ("old.onnx", "old.onnx.data"):
        user.page.evaluate(DROP_FILE, name)
    expect(list_items).to_contain_text(["old.onnx", "old.onnx.data"])
    user.check_page()
    user.page.evaluate(DROP_FILE, "model.onnx")
    expect(list_items).to_have_count(1)
    user.press("Remove model.onnx")
    for name in ("model.onnx.data", "model.onnx"):
        user.page.locator("[type=file]").set_input_files({"name": name, "mimeType": "", "buffer": name.encode()})
    user.press("Upload and score")
    expect(user.page.locator("a[href*='/files/']")).to_have_text(["model.onnx", "model.onnx.data"])
    user.press("Cancel")
    user.expect_text("Cancelled")
