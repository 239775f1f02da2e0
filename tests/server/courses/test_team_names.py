"""An organiser removes a user from the team that is named after them."""

import pytest
from server_agents import make_wall_follower
from server_organiser import make_members_challenge_toml, make_user_client


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("move ann ''", {"ann": "ann", "bob": "bob"}),
        ("move ann Red", {"ann": "Red", "bob": "bob"}),
        ("remove ann", {"bob": "bob"}),
    ],
)
def test_the_team_takes_the_name_of_a_remaining_member(site, admin_cli, command, expected):
    site.save_challenge(make_members_challenge_toml("team_size = 2"))
    admin_cli.enrol("username\nann\nbob\n")
    admin_cli.run("move bob ann --challenge course --yes")
    make_user_client(site, "bob").score(make_wall_follower())
    assert "The team ann is renamed bob" in admin_cli.run(f"{command} --challenge course --yes").stdout
    assert admin_cli.get_grades("team") == expected


def test_a_name_from_a_roster_stays(site, admin_cli):
    site.save_challenge(make_members_challenge_toml("team_size = 2"))
    admin_cli.enrol("username,team\nann,ann\nbob,ann\n")
    admin_cli.run("move ann '' --challenge course --yes")
    assert admin_cli.get_grades("team") == {"ann": "ann 2", "bob": "ann"}
