"""The changes that participants make to their own teams."""

import re

import pytest
from server_agents import make_spinning_agent, make_wall_follower
from server_site import format_time_in_hours, make_challenge_toml

TEAM = "/challenges/course/team"


def get_team_page(client):
    return client.browser.get(TEAM).text


def get_invite_code(client):
    return re.search('id="invite-code">([^<]+)', get_team_page(client))[1]


def get_team_id(client):
    return client.get("/challenges/course")["you"]["team_id"]


def list_removable_ids(client):
    return re.findall(r'name="user" value="(\d+)"', get_team_page(client))


def is_success(response):
    return "notice success" in response.text and "notice error" not in response.text


@pytest.fixture
def pair(site):
    site.save_challenge(make_challenge_toml("team_size = 3"))
    founder, partner = site.add_user("student-1"), site.add_user("student-2")
    founder.post_form(f"{TEAM}/code")
    assert is_success(partner.post_form(f"{TEAM}/join", code=get_invite_code(founder)))
    return founder, partner


@pytest.fixture
def aliased_team_code(site):
    """The invite code of a team with one of two slots free, whose alias is Key Finders."""
    site.save_challenge(make_challenge_toml("team_size = 2"))
    founder = site.add_user("student-1")
    founder.post_form(f"{TEAM}/alias", alias="Key Finders")
    return get_invite_code(founder)


def test_an_invite_code_admits_users_up_to_the_team_size(site, aliased_team_code):
    partner, third = site.add_user("student-2"), site.add_user("student-3")
    assert "student-1, student-2" in partner.post_form(f"{TEAM}/join", code=aliased_team_code).text
    assert "team is full" in third.post_form(f"{TEAM}/join", code=aliased_team_code).text
    assert partner.get("/challenges/course")["you"]["team"] == "Key Finders"


def test_a_user_who_has_submitted_cannot_join_a_team(site, aliased_team_code):
    student = site.add_user("student-2")
    student.upload(b"anything")
    assert "already submitted" in student.post_form(f"{TEAM}/join", code=aliased_team_code).text


def test_an_alias_must_be_unique(site, aliased_team_code):
    assert "already called" in site.add_user("student-2").post_form(f"{TEAM}/alias", alias="key  finders").text


@pytest.mark.parametrize("action", ["leave", "remove"])
def test_a_former_member_cannot_rejoin_with_the_old_code(pair, action):
    founder, partner = pair
    file = f"/submissions/{founder.score(make_wall_follower())['id']}/files/model.onnx"
    old_code = get_invite_code(partner)
    actor, form = (
        (partner, {"team": get_team_id(partner)})
        if action == "leave"
        else (founder, {"user": list_removable_ids(founder)[0]})
    )
    assert is_success(actor.post_form(f"{TEAM}/{action}", **form))
    after_first = (get_team_id(founder), get_team_id(partner), get_invite_code(founder))
    assert is_success(actor.post_form(f"{TEAM}/{action}", **form))
    assert (get_team_id(founder), get_team_id(partner), get_invite_code(founder)) == after_first

    assert "No team has that invitation code" in partner.post_form(f"{TEAM}/join", code=old_code).text
    assert [client.request_api("GET", file).status_code for client in pair] == [200, 403]
    assert [entry["team_id"] for entry in founder.get_leaderboard()] == [get_team_id(founder)]
    assert is_success(partner.post_form(f"{TEAM}/join", code=get_invite_code(founder)))


def test_rotating_the_invite_code_is_idempotent(site, pair):
    founder, _ = pair
    old_code = get_invite_code(founder)
    founder.post_form(f"{TEAM}/code", code=old_code)
    new_code = get_invite_code(founder)
    founder.post_form(f"{TEAM}/code", code=old_code)
    assert get_invite_code(founder) == new_code != old_code
    assert not is_success(site.add_user("student-3").post_form(f"{TEAM}/join", code=old_code))


def test_a_repeated_join_that_filled_the_team_succeeds(site, pair):
    third, code = site.add_user("student-3"), get_invite_code(pair[0])
    assert all(is_success(third.post_form(f"{TEAM}/join", code=code)) for _ in range(2))


def test_teammates_cannot_take_away_a_members_grade(site, pair):
    founder, partner = pair
    (partner_id,), (founder_id,) = list_removable_ids(founder), list_removable_ids(partner)
    partner.score(make_wall_follower())
    assert "has submitted for this team" in founder.post_form(f"{TEAM}/remove", user=partner_id).text
    site.add_user("stranger", team="other").post_form(f"{TEAM}/remove", user=founder_id)
    site.save_challenge(make_challenge_toml(f"team_size = 3\ndeadline = {format_time_in_hours(-1)}\nlate_days = 1"))
    assert "After the deadline" in partner.post_form(f"{TEAM}/remove", user=founder_id).text
    site.save_challenge(make_challenge_toml(f"team_size = 3\ndeadline = {format_time_in_hours(-1)}"))
    assert "has closed" in partner.post_form(f"{TEAM}/leave", team=get_team_id(partner)).text
    site.save_challenge(make_challenge_toml("team_size = 3"))
    site.disqualify_team("student-1", "Copied")
    assert "disqualified, so only" in partner.post_form(f"{TEAM}/leave", team=get_team_id(partner)).text
    assert get_team_id(founder) == get_team_id(partner)


def test_only_a_scored_or_unfinished_upload_prevents_joining(site, pair):
    unscored, scored = site.add_user("unscored"), site.add_user("scored")
    assert unscored.score(b"not a model")["status"] == "failed"
    queued_id = unscored.upload(make_wall_follower()).json["id"]
    assert "Cancel it to join another team" in get_team_page(unscored)
    for _ in range(2):
        assert is_success(unscored.post_form(f"/submissions/{queued_id}/cancel"))
    assert "Join team" in get_team_page(unscored)
    scored.score(make_spinning_agent())
    assert "only an organiser can move you" in get_team_page(scored)
    assert not is_success(scored.post_form(f"{TEAM}/join", code=get_invite_code(pair[0])))
    assert is_success(unscored.post_form(f"{TEAM}/join", code=get_invite_code(pair[0])))


def test_a_new_user_named_like_an_alias_gets_a_distinct_team_name(site):
    first = site.add_user("student-1")
    first.post_form(f"{TEAM}/alias", alias="Key Finders")
    first.score(make_wall_follower())
    site.add_user("key finders").score(make_spinning_agent())
    assert [entry["team"] for entry in first.get_leaderboard()] == ["Key Finders", "key finders 2"]
    assert first.browser.get("/challenges/course/history").text.count('<li class="series-') == 2


@pytest.mark.parametrize("alias", ["", "student-1"])
def test_a_team_whose_founder_leaves_is_named_after_a_remaining_member(pair, alias):
    founder, partner = pair
    founder.post_form(f"{TEAM}/alias", alias=alias)
    partner.score(make_wall_follower())
    assert is_success(founder.post_form(f"{TEAM}/leave", team=get_team_id(founder)))
    founder.score(make_spinning_agent())
    assert [(entry["team"], entry["submission"]) for entry in partner.get_leaderboard()] == [
        ("student-2", 1),
        ("student-1", 2),
    ]
