"""Which account a platform's user gets, at a launch and through the roster, and what its session may do."""

import html
import io
import re

import pytest
from flask import redirect, request
from lti_platform import INSTRUCTOR, LEARNER, ROSTER_CLAIM, TEACHER, FakeLtiPlatform, make_member
from server_agents import make_spinning_agent, make_wall_follower
from server_organiser import apply_preview, get_user_id, make_members_challenge_toml, make_user_client
from server_site import PASSWORD, UserClient

from gridarena.server.accounts import auth

ROSTER_PATH = "/admin/courses/term/lms/roster"


def launch_as(platform, member, **options):
    """Return the user name that `member` is signed in as, or the status of the rejection."""
    client, page = platform.launch(member, **options)
    return client.browser.get("/api/v1/me").json["name"] if page.status_code == 200 else page.status_code


def list_students(admin_cli, course="term"):
    return admin_cli.get_grades("email", of=f"--course {course}")


@pytest.fixture
def staff_email(site, organiser, admin_cli):
    """The organiser is also on the roster."""
    with site.app_context.open_session() as db:
        auth.set_email(db, auth.get_user(db, "organiser"), "organiser@example.org")
    admin_cli.enrol("username\norganiser\n", "--course term --yes")
    return "organiser@example.org"


def test_a_student_on_the_roster_stays_one_person(platform, admin_cli):
    assert launch_as(platform, make_member("ann", email="ANN@example.org")) == "ann"
    assert launch_as(platform, make_member("ann", email="bob@example.org")) == "ann"
    assert launch_as(platform, make_member("cat", name="Cat Orr")) == 409
    assert launch_as(platform, make_member("cat", lis_person_sourcedid="003")) == "cat"
    assert launch_as(platform, make_member("eve", lis_person_sourcedid="2")) == 409
    assert launch_as(platform, make_member("anonymous", email=None, name=None)) == 409
    assert [launch_as(platform, make_member("dan")) for _ in range(2)] == ["dan@example.org"] * 2
    assert [*list_students(admin_cli)] == ["ann", "bob", "cat", "dan@example.org"]


def test_a_student_with_a_second_email_gets_no_second_account(platform, organiser, site):
    """Otherwise the LMS would receive the 0 marks of the empty account."""
    member = make_member("alias", name="Ann Lee")
    assert launch_as(platform, member) == 409
    namesake = make_member("namesake", name="Bob Lee", lis_person_sourcedid="77")
    assert launch_as(platform, namesake) == "namesake@example.org"
    platform.members = [member]
    assert "The user ann" in organiser.post_form(ROSTER_PATH).text
    apply_preview(organiser, organiser.post_form(ROSTER_PATH, **{"same.1": "ann"}))
    assert launch_as(platform, member) == "ann"


def test_an_asserted_email_opens_no_account_of_staff_another_course_or_another_subject(platform, staff_email):
    launch_as(platform, make_member("ann"))
    for index, email in enumerate([staff_email, "zoe@example.org", "ann@example.org"]):
        member = make_member(f"eve{index}", email=email, ext_user_username=email.partition("@")[0])
        assert re.fullmatch(r"student-\w{8}", launch_as(platform, member))


def test_a_session_and_its_tokens_are_limited_to_the_course(platform, site, admin_cli):
    site.save_challenge(make_members_challenge_toml(slug="open").replace("members", "public"))
    admin_cli.enrol("username\nann\n", "--course other --yes")
    full_client = make_user_client(site, "ann")
    upload = {"checkpoint": (io.BytesIO(make_wall_follower()), "model.onnx")}
    submission_id = full_client.request_api("POST", "/challenges/other-task/submissions", data=upload).json["id"]
    full_token_ids = [token["id"] for token in full_client.get("/me")["tokens"]]

    client, _ = platform.launch(make_member("ann"))
    client.token = re.search(r"ga_\w+", client.post_form("/account/tokens", label="laptop").text)[0]
    assert [challenge["slug"] for challenge in client.get("/challenges")["challenges"]] == ["course"]
    assert client.upload(make_spinning_agent()).status_code == 201
    assert [token["label"] for token in client.get("/me")["tokens"]] == ["laptop"]
    for path in ("/challenges/other-task", "/challenges/open", f"/submissions/{submission_id}"):
        assert client.browser.get(path).status_code == client.request_api("GET", path).status_code == 404
    assert client.request_api("DELETE", f"/tokens/{full_token_ids[0]}").status_code == 404
    for path in ("/account/password", "/join", "/account/provider/link", "/account/provider/unlink"):
        assert client.post_form(path, password=PASSWORD, code="x").status_code == 403
    assert full_client.request_api("GET", f"/submissions/{submission_id}").status_code == 200


@pytest.mark.parametrize("action", ["promote", "unlink the account", "unlink the course"])
def test_a_session_ends_with_its_identity(platform, site, organiser, action):
    client, _ = platform.launch(make_member("ann"))
    if action == "promote":
        with site.app_context.open_session() as db:
            auth.set_role(db, auth.get_user(db, "ann"), "admin")
        assert launch_as(platform, make_member("ann")) == 403
    else:
        infix = f"people/{get_user_id(site, 'ann')}/" if action == "unlink the account" else ""
        apply_preview(organiser, organiser.post_form(f"/admin/courses/term/lms/{infix}unlink"))
    assert client.browser.get("/api/v1/me").status_code == 401


def test_a_launch_keeps_the_same_users_full_session_and_replaces_another_users(platform, site):
    client = UserClient(site, None, None)
    with site.app_context.open_session() as db:
        client.browser.get(f"/link/{auth.issue_token(db, auth.get_user(db, 'ann'), 'sign-in')}")
    platform.launch(make_member("ann"), client)
    assert "Set password" in client.browser.get("/account").text
    assert launch_as(platform, make_member("bob"), client=client) == "bob"
    assert "Set password" not in client.browser.get("/account").text


def test_a_removed_student_stays_out_and_an_archived_course_admits_nobody_new(platform, admin_cli, organiser):
    assert [launch_as(platform, make_member(name)) for name in ("ann", "bob")] == ["ann", "bob"]
    admin_cli.run("remove bob --course term --yes")
    assert launch_as(platform, make_member("bob")) == 403
    organiser.post_form("/admin/courses/term/archive")
    assert [launch_as(platform, make_member(name)) for name in ("ann", "dan")] == ["ann", 409]
    assert organiser.post_form(ROSTER_PATH).status_code == 409


def test_a_returning_student_has_one_account_in_two_courses(platform, admin, admin_cli):
    platform.link_course(admin, "other", context="other")
    platform.members = [make_member("ann"), make_member("bob")]
    assert [launch_as(platform, member) for member in platform.members] == ["ann", "bob"]
    client, _ = platform.launch(make_member("ann"), context="other")
    assert client.browser.get("/challenges/course").status_code == 404
    apply_preview(admin, admin.post_form("/admin/courses/other/lms/roster"))
    assert [*list_students(admin_cli, "other")] == ["ann", "bob", "zoe"]


def test_the_roster_is_previewed_and_imported_from_all_pages(platform, organiser, admin_cli):
    platform.members = [
        TEACHER,
        make_member("ann"),
        make_member("tutor", roles=[LEARNER, f"{INSTRUCTOR.replace('#', '/')}#TeachingAssistant"]),
        make_member("cat", "Learner", name="Cat Orr", lis_person_sourcedid="3"),
        make_member("dropped", status="Inactive"),
        make_member("tester", roles=[LEARNER, "http://purl.imsglobal.org/vocab/lti/system/person#TestUser"]),
        make_member("dan", user_id=17, ext_user_username="dan", email="not an email"),
    ]
    preview = organiser.post_form(ROSTER_PATH)
    assert "Missing from the file" in preview.text
    assert [*list_students(admin_cli)] == ["ann", "bob", "cat"]
    for _ in range(2):
        assert "Enrolled 3 people" in apply_preview(organiser, preview).text
    expected = {"ann": "ann@example.org", "bob": "bob@example.org", "cat": "cat@example.org", "dan": None}
    assert list_students(admin_cli) == expected
    assert launch_as(platform, make_member("dan", user_id="17")) == "dan"

    platform.members[1] |= {"email": "new@example.org", "name": "New Name"}
    apply_preview(organiser, organiser.post_form(ROSTER_PATH, remove_missing="on"))
    assert list_students(admin_cli) == {"ann": "new@example.org", "cat": "cat@example.org", "dan": None}


def test_not_even_an_admins_import_links_staff_or_another_courses_student(platform, admin, admin_cli, staff_email):
    platform.members = [
        make_member("eve", email=staff_email, ext_user_username="organiser"),
        make_member("zoe", lis_person_sourcedid="9", ext_user_username="zoe"),
        *(make_member(name, email="shared@example.org") for name in ("twin", "other-twin")),
    ]
    preview = admin.post_form(ROSTER_PATH)
    assert "without its email zoe@example.org" in preview.text
    apply_preview(admin, preview)
    names = {launch_as(platform, member) for member in platform.members}
    assert len(names) == 4
    assert all(name.startswith("student-") for name in names)
    assert list_students(admin_cli, "other") == {"zoe": "zoe@example.org"}


def test_an_import_warns_before_it_moves_an_account_to_another_subject(platform, organiser):
    old_client, _ = platform.launch(make_member("ann"))
    platform.members = [make_member("ann", user_id="recreated")]
    preview = organiser.post_form(ROSTER_PATH)
    assert "ann loses the link" in preview.text
    apply_preview(organiser, preview)
    assert launch_as(platform, platform.members[0]) == "ann"
    assert old_client.browser.get("/api/v1/me").status_code == 401


def test_a_roster_that_is_incomplete_or_elsewhere_is_not_imported(platform, organiser, site):
    elsewhere = FakeLtiPlatform(site)
    platform.members = [make_member(name) for name in ("ann", "bob", "dan")]
    for respond, expected_message in [
        (lambda: ("", 500), "HTTP 500"),
        (lambda: "<html>", "invalid response"),
        (lambda: {"error": "no members"}, "invalid response"),
        (lambda: {"members": [{"roles": []}]}, "user_id"),
        (lambda: ({"members": []}, {"Link": f"<{elsewhere.url}/members>; rel=next"}), "not in its registration"),
        (lambda: redirect(f"{elsewhere.url}/members"), "not in its registration"),
    ]:
        platform.intercept = lambda respond=respond: respond() if "start" in request.args else None
        page = organiser.post_form(ROSTER_PATH)
        assert (page.status_code, 'name="confirm"' in page.text) == (502, False)
        assert expected_message in html.unescape(page.text)
    platform.launch(TEACHER, claims={ROSTER_CLAIM: {"context_memberships_url": f"{elsewhere.url}/members"}})
    assert "not in its registration" in organiser.post_form(ROSTER_PATH).text
    elsewhere.close()
    assert elsewhere.requests == []
