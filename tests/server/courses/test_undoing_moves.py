"""Moving someone into a team and back restores their choice and their disqualification."""

import pytest
from server_agents import make_left_wall_follower, make_spinning_agent, make_wall_follower
from server_organiser import make_members_challenge_toml, make_user_client


@pytest.fixture
def clients(site, admin_cli):
    site.save_challenge(make_members_challenge_toml("team_size = 4"))
    admin_cli.enrol("username,team\na,Red\nb,Red\nc,Blue\nd,Blue\nsolo,\n")
    return {name: make_user_client(site, name) for name in ("a", "b", "c", "d", "solo")}


def move_user(admin_cli, name, *team_names):
    for team_name in team_names:
        admin_cli.run(f"move {name} '{team_name}' --challenge course --yes")


def choose_submission(client, submission_id):
    assert client.request_api("POST", f"/submissions/{submission_id}/choose").status_code == 200


def get_results(admin_cli):
    return admin_cli.get_grades("team", "submission", "final_score", "note")


@pytest.mark.parametrize("route", [["Red"], ["Blue"], ["Red", "Blue"]], ids="-".join)
def test_a_solo_student_keeps_their_choice(admin_cli, clients, route):
    clients["a"].score(make_wall_follower())
    clients["solo"].score(make_left_wall_follower())
    clients["solo"].score(make_wall_follower("solo"))
    choose_submission(clients["solo"], clients["solo"].score(make_spinning_agent())["id"])
    before = get_results(admin_cli)
    for _ in range(2):
        move_user(admin_cli, "solo", *route, "")
        assert get_results(admin_cli) == before
    clients["solo"].request_api("DELETE", "/submissions/4/choose")
    move_user(admin_cli, "solo", *route, "")
    assert admin_cli.get_grades("final_score")["solo"] == 0.955


def test_a_teams_choice_of_a_members_work_stays_the_teams(admin_cli, clients):
    clients["a"].score(make_wall_follower())
    clients["solo"].score(make_wall_follower("solo"))
    clients["solo"].score(make_spinning_agent())
    move_user(admin_cli, "solo", "Red")
    choose_submission(clients["a"], 3)
    for team_name, expected in (("", (1, 2)), ("Red", (3, 3))):
        move_user(admin_cli, "solo", team_name)
        counting = admin_cli.get_grades("submission")
        assert (counting["a"], counting["solo"]) == expected


@pytest.mark.parametrize(("team_choice_id", "expected_id"), [(None, 2), (3, 3)])
def test_a_team_gets_its_choice_back_although_one_member_chose_another_while_alone(
    admin_cli, clients, team_choice_id, expected_id
):
    move_user(admin_cli, "c", "")
    choose_submission(clients["solo"], clients["solo"].score(make_spinning_agent())["id"])
    clients["c"].score(make_wall_follower())
    clients["c"].score(make_left_wall_follower())
    move_user(admin_cli, "c", "solo")
    clients["solo"].request_api("DELETE", "/submissions/1/choose")
    if team_choice_id:
        choose_submission(clients["solo"], team_choice_id)
    for team_name, expected in (("", 1), ("solo", expected_id)):
        move_user(admin_cli, "c", team_name)
        assert admin_cli.get_grades("submission")["solo"] == expected


def test_a_choice_made_since_the_move_is_not_replaced_when_the_newcomer_leaves(admin_cli, clients):
    choose_submission(clients["a"], clients["a"].score(make_spinning_agent())["id"])
    move_user(admin_cli, "solo", "Red")
    choose_submission(clients["a"], clients["a"].score(make_left_wall_follower())["id"])
    move_user(admin_cli, "solo", "")
    assert admin_cli.get_grades("submission")["a"] == 2


@pytest.mark.parametrize("has_submitted", [True, False])
@pytest.mark.parametrize("route", [["Red"], ["Red", "Blue"]], ids="-".join)
def test_a_solo_student_keeps_their_disqualification(site, admin_cli, clients, route, has_submitted):
    clients["a"].score(make_spinning_agent())
    if has_submitted:
        clients["solo"].score(make_wall_follower())
    reinstated = get_results(admin_cli)
    site.disqualify_team("solo", "Copied")
    disqualified = get_results(admin_cli)
    move_user(admin_cli, "solo", *route)
    assert admin_cli.get_grades("submission", "note")["a"] == (1, None)
    move_user(admin_cli, "solo", "")
    assert get_results(admin_cli) == disqualified
    site.disqualify_team("solo", None)
    assert get_results(admin_cli) == reinstated
    move_user(admin_cli, "solo", "Red", "")
    assert get_results(admin_cli) == reinstated


def test_a_round_trip_through_a_disqualified_team_disqualifies_nobody(site, admin_cli, clients):
    clients["solo"].score(make_wall_follower())
    site.disqualify_team("Blue", "Copied")
    before = get_results(admin_cli)
    move_user(admin_cli, "solo", "Blue", "")
    assert get_results(admin_cli) == before


def test_reinstating_a_team_reinstates_its_former_members(site, admin_cli, clients):
    site.disqualify_team("Blue", "Copied")
    move_user(admin_cli, "c", "Red")
    site.disqualify_team("Blue", None)
    move_user(admin_cli, "c", "")
    assert admin_cli.get_grades("note")["c"] == "No scored submission"
