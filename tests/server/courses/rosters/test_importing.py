"""Importing a roster, and importing it again with corrections."""

import io

import pytest
from server_agents import make_wall_follower
from server_organiser import (
    apply_preview,
    get_user_id,
    make_members_challenge_toml,
    make_user_client,
    parse_form_fields,
)
from server_site import PASSWORD, UserClient
from sqlalchemy import event, func, select

from gridarena.server.accounts import auth
from gridarena.server.competition import challenges
from gridarena.server.courses import enrolment
from gridarena.server.courses.plan import Plan
from gridarena.server.courses.rosters import importing, parsing, spreadsheets
from gridarena.server.storage.models import User

YES = "--challenge course --yes"
ROSTER = "username,email,student id,team\n"


def count_users(site):
    with site.app_context.open_session() as db:
        return db.scalar(select(func.count(User.id)))


def join_by_code(site, name):
    with site.app_context.open_session() as db:
        enrolment.set_join_code(db, challenge := challenges.get_challenge(db, "course"), enabled=True)
    client = UserClient(site, name, None)
    assert client.post_form("/join", code=challenge.join_code, name=name, password=PASSWORD).status_code == 200
    return make_user_client(site, name)


def test_only_an_additive_roster_without_warnings_is_applied_at_once(site, admin_cli):
    first = "email,group\na@example.org,Red\nb@example.org,red\nc@example.org,\n"
    assert (
        "Line 4: c@example.org"
        in admin_cli.run(admin_cli.make_import_command(first, "--challenge course --dry-run")).stdout
    )
    assert count_users(site) == 0
    assert len(admin_cli.enrol(first)) == 3
    assert list(admin_cli.enrol("email\nd@example.org\n")) == ["d@example.org"]
    assert list(admin_cli.get_grades("team").values()) == ["Red", "Red", "c", "d"]

    moving = "email,group\nb@example.org,Red\nc@example.org,Red\ne@example.org,\n"
    plan = admin_cli.run_rejected(admin_cli.make_import_command(moving))
    assert ["c@example.org: from c to Red" in plan, "file:\n  a@example.org" in plan, "--yes" in plan] == [True] * 3
    assert count_users(site) == 4
    admin_cli.enrol(moving, YES)
    assert list(admin_cli.get_grades("team").values()) == ["Red", "Red", "Red", "d", "e"]


def test_a_rejected_line_rolls_back_the_import(site, admin_cli):
    admin_cli.enrol(f"{ROSTER}a,a@example.org,1,\nb,b@example.org,2,\n")
    output = admin_cli.run_rejected(
        admin_cli.make_import_command(f"{ROSTER}c,c@example.org,3,\na,b@example.org,1,\n", YES)
    )
    assert "Line 3 of the roster has the email b@example.org, which belongs to the user b" in output
    assert count_users(site) == 2


@pytest.fixture
def roster_with_emails(site, admin_cli):
    """Of three enrolled users without emails: `a` has a password, and `b` is an admin."""
    admin_cli.enrol("username\na\nb\nc\n")
    with site.app_context.open_session() as db:
        auth.set_password(db, auth.get_user(db, "a"), "a hash")
        auth.set_role(db, auth.get_user(db, "b"), "admin")
    return "username,email\na,a@example.org\nb,b@example.org\nc,C@example.org\n"


def test_only_participants_without_a_password_get_links(admin_cli, roster_with_emails):
    assert list(admin_cli.enrol(roster_with_emails, YES)) == ["c"]


def test_an_import_does_not_change_an_organisers_email(admin_cli, roster_with_emails):
    preview = admin_cli.run_rejected(admin_cli.make_import_command(roster_with_emails))
    assert "a: email from none to a@example.org" in preview
    admin_cli.enrol(roster_with_emails, YES)
    assert admin_cli.get_grades("email") == {"a": "a@example.org", "b": None, "c": "c@example.org"}


@pytest.mark.parametrize(
    ("original", "corrected"),
    [
        ("s1,s1@exmaple.org,1001", "s1,s1@example.org,1001"),
        ("s1,s1@exmaple.org,", "s1,s1@example.org,"),
        ("sl,s1@example.org,", "s1,s1@example.org,"),
        ("sl,s1@exmaple.org,001001", "s1,s1@example.org,1001"),
        ("s1,s1@example.org,1010", "s1,s1@example.org,1001"),
    ],
)
def test_a_corrected_detail_updates_the_same_account(site, admin_cli, original, corrected):
    (old_link,) = (row["link"] for row in admin_cli.enrol(f"{ROSTER}{original},\n").values())
    before = get_user_id(site, original.partition(",")[0])
    assert "Changed:" in admin_cli.run_rejected(admin_cli.make_import_command(f"{ROSTER}{corrected},\n"))
    admin_cli.enrol(f"{ROSTER}{corrected},\n", YES)
    assert (get_user_id(site, "s1"), count_users(site)) == (before, 1)
    assert admin_cli.get_grades("email", "team") == {"s1": ("s1@example.org", "s1")}
    assert site.anonymous.browser.get(old_link).status_code == (404 if "exmaple" in original else 200)


def test_swapped_emails_are_swapped_back(admin_cli):
    admin_cli.enrol(f"{ROSTER}a,b@example.org,1,\nb,a@example.org,2,\n")
    admin_cli.enrol(f"{ROSTER}a,a@example.org,1,\nb,b@example.org,2,\n", YES)
    assert admin_cli.get_grades("email", "student_id") == {"a": ("a@example.org", "1"), "b": ("b@example.org", "2")}


def test_a_corrected_user_name_without_other_details_needs_a_manual_match(site, admin_cli):
    admin_cli.enrol("username\na\nbb\n")
    assert "--same LINE=NAME" in admin_cli.run_rejected(admin_cli.make_import_command("username\na\nb\n"))
    admin_cli.enrol("username\na\nb\n", f"{YES} --same 3=bb")
    assert (list(admin_cli.get_grades("team")), count_users(site)) == (["a", "b"], 2)


@pytest.mark.parametrize("files", [["s1,1001\ns1,1002\n"], ["s1,1001\n", "s1,1002\n"]], ids=["one file", "two files"])
def test_two_students_with_one_user_name_get_two_accounts(site, admin_cli, files):
    for lines in files[:-1]:
        admin_cli.enrol(f"username,sid\n{lines}")
    assert "has the user name s1-2" in admin_cli.run_rejected(
        admin_cli.make_import_command(f"username,sid\n{files[-1]}")
    )
    for _ in range(2):
        admin_cli.enrol(f"username,sid\n{files[-1]}", YES)
        assert admin_cli.get_grades("student_id") == {"s1": "1001", "s1-2": "1002"}


def test_two_courses_may_reuse_student_ids(site, admin_cli):
    site.save_challenge(make_members_challenge_toml(slug="other"))
    admin_cli.enrol("id,email\n1,a@example.org\n", "--challenge other")
    admin_cli.enrol("id,email\n1,b@example.org\n", YES)
    assert list(admin_cli.get_grades("team", of="--challenge other")) + list(admin_cli.get_grades("team")) == [
        "a@example.org",
        "b@example.org",
    ]


@pytest.mark.parametrize("registered_name", ["s1", "s1@example.org"])
def test_a_self_registered_account_does_not_inherit_the_listed_user_name(site, admin_cli, registered_name):
    other_user = join_by_code(site, registered_name)
    roster = f"{ROSTER}s1,s1@example.org,1001,Red\ns2,s2@example.org,1002,Red\n"
    assert "who chose that name with a join code" in admin_cli.run_rejected(admin_cli.make_import_command(roster))
    assert list(admin_cli.enrol(roster, YES)) == ["s1", "s2"]
    assert other_user.get("/me")["name"] == "s1-2"
    assert admin_cli.get_grades("student_id", "team") == {
        "s1": ("1001", "Red"),
        "s1-2": ("", "s1-2"),
        "s2": ("1002", "Red"),
    }


@pytest.mark.parametrize("option", ["--same 2=s1", "--trust-names"])
def test_the_organiser_can_match_a_self_registered_account(site, admin_cli, option):
    join_by_code(site, "s1")
    assert admin_cli.enrol("username,team\ns1,Red\n", f"{YES} {option}") == {}
    assert admin_cli.enrol("username,team\ns1,Red\n") == {}
    assert admin_cli.get_grades("team") == {"s1": "Red"}


@pytest.mark.parametrize("corrected", ["a,Team 04\nb,Team 04\nc,Team 04\n", "a,Team 04\nb,Team 04\n"])
def test_renaming_a_team_by_roster_keeps_its_state(site, admin_cli, corrected):
    site.save_challenge(make_members_challenge_toml("thresholds = { pass = 0.5 }\nquota = { total = 3 }"))
    admin_cli.enrol("username,team\na,Taem 04\nb,Taem 04\nc,Taem 04\n")
    (member := make_user_client(site, "a")).score(make_wall_follower())
    plan = admin_cli.run_rejected(admin_cli.make_import_command(f"username,team\n{corrected}"))
    assert ["Taem 04 is renamed Team 04" in plan, "Ranks, grades" in plan] == [True, False]
    admin_cli.enrol(f"username,team\n{corrected}", YES)
    assert admin_cli.get_grades("team", "final_rank", "grade") == dict.fromkeys("abc", ("Team 04", 1, "pass"))
    assert [entry["team"] for entry in member.get_leaderboard()] == ["Team 04"]
    assert member.get("/challenges/course")["you"]["quota_left"]["total"] == 2


def test_teams_that_swap_names_keep_their_own_state(site, admin_cli):
    admin_cli.enrol("username,team\na,1\nb,1\nc,2\nd,2\n")
    make_user_client(site, "a").score(make_wall_follower())
    site.disqualify_team("2", "Copied")
    admin_cli.enrol("username,team\na,2\nb,2\nc,1\nd,1\n", YES)
    grades = admin_cli.get_grades("team", "final_rank", "note")
    assert (grades["b"], grades["d"]) == (("2", 1, None), ("1", None, "Disqualified: Copied"))


def test_an_old_roster_undoes_changes_only_with_override(admin_cli):
    old = "username,team\na,Red\nb,Red\nc,Blue\nd,Blue\ne,Red\n"
    admin_cli.enrol(old)
    admin_cli.run("move b Blue --challenge course --yes")
    admin_cli.run("remove d --challenge course --yes")
    plan = admin_cli.run_rejected(admin_cli.make_import_command(old))
    assert ["b stays in Blue" in plan, "d was removed, and stays out" in plan] == [True, True]
    assert list(admin_cli.enrol(old, YES)) == ["a", "b", "c", "e"]
    admin_cli.enrol(old.replace("Red", "Rose"), YES)
    assert admin_cli.get_grades("team") == {"a": "Rose", "b": "Blue", "c": "Blue", "e": "Rose"}
    admin_cli.enrol(old, f"{YES} --override")
    assert admin_cli.get_grades("team") == {"a": "Red", "b": "Red", "c": "Blue", "d": "Blue", "e": "Red"}


def test_missing_users_are_removed_on_request(admin_cli):
    admin_cli.enrol("username\na\nb\n")
    admin_cli.enrol("username\na\n", f"{YES} --remove-missing")
    assert list(admin_cli.get_grades("team")) == ["a"]


def test_an_alias_is_dropped_when_a_roster_uses_it_as_a_team_name(admin_cli):
    admin_cli.enrol("username,alias\na,Red\n")
    assert "a loses its alias Red" in admin_cli.run_rejected(admin_cli.make_import_command("username,team\nb,Red\n"))


def test_the_page_accepts_manual_parsing_options(site, admin_cli):
    admin, path = site.add_user("admin", "admin"), "/admin/challenges/course/roster"
    content = 'Imię;Poczta;Grupy\nŚwit;a@example.org;"Lab 1, T1"\n'.encode("cp1250")
    page = admin.post_form(path, roster=(io.BytesIO(content), "roster.csv"))
    assert "no column that is known" in page.text
    page = admin.post_form(path, **parse_form_fields(page) | {"encoding": "cp1250"})
    matched = {"column.email": "Poczta", "column.full_name": "Imię", "column.team": "Grupy"}
    page = admin.post_form(path, **parse_form_fields(page) | matched)
    assert "Which groups are teams?" in page.text
    preview = admin.post_form(path, **parse_form_fields(page), team_groups="T1")
    assert ("Line 2: a@example.org (Świt), in T1" in preview.text, count_users(site)) == (True, 1)
    for _ in range(2):
        assert "/password/" in apply_preview(admin, preview).text
    assert admin_cli.get_grades("full_name", "team") == {"a@example.org": ("Świt", "T1")}


def test_the_number_of_selects_does_not_grow_with_the_roster(site):
    def count_selects(first, count):
        lines = "".join(f"s{n},s{n}@example.org,{n},Team {n // 3}\n" for n in range(first, first + count))
        roster, statements = parsing.parse_roster(spreadsheets.open_sheet(f"{ROSTER}{lines}".encode())), []
        event.listen(site.app_context.engine, "before_cursor_execute", lambda *call: statements.append(call[2]))
        with site.app_context.open_session() as db:
            importing.import_roster(
                db, challenges.get_challenge(db, "course"), roster, importing.ImportOptions(), None, Plan()
            )
        return sum(statement.startswith("SELECT") for statement in statements)

    count_selects(3, 3)
    assert count_selects(30, 3) == count_selects(300, 300)
