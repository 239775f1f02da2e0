import pytest
from server_agents import make_left_wall_follower, make_spinning_agent, make_wall_follower
from server_organiser import parse_csv
from server_site import format_time_in_hours, make_challenge_toml

from gridarena.server.jobs.worker import Worker

FINAL = "/challenges/course/leaderboard?board=final"


@pytest.fixture
def organiser(site):
    return site.add_user("organiser", "admin")


def get_pending_names(person):
    board, page = person.get(FINAL), person.browser.get("/challenges/course?board=final").text
    names = [team["team"] for team in board["awaited"]]
    notice = page.partition('id="provisional"')[2].partition("</div>")[0]
    assert board["provisional"] == bool(notice) == bool(names)
    assert all(name in notice for name in names)
    return names


def test_a_final_board_names_the_teams_that_it_waits_for_until_their_runs_end(site, organiser):
    done, late = site.add_user("done"), site.add_user("late")
    done.score(make_spinning_agent())
    assert get_pending_names(organiser) == []
    late.upload(make_wall_follower())
    site.save_challenge(make_challenge_toml(f"deadline = {format_time_in_hours(0)}"))
    assert get_pending_names(site.anonymous) == ["late"]
    site.run_worker(private=False)
    assert (get_pending_names(site.anonymous), [entry["team"] for entry in done.get_leaderboard("board=final")]) == (
        ["late"],
        ["done"],
    )
    assert done.get("/challenges/course/standing")["final"]["provisional"]
    assert parse_csv(done.request_api("GET", "/challenges/course/leaderboard.csv").text)[0]["provisional"] == "True"
    assert "rovisional" in done.browser.get("/challenges/course/team").text
    assert "rovisional" in done.browser.get("/").text
    assert not done.get("/challenges/course/leaderboard?board=public")["provisional"]
    site.run_worker()
    assert (get_pending_names(site.anonymous), [entry["team"] for entry in done.get_leaderboard("board=final")]) == (
        [],
        ["late", "done"],
    )
    assert "rovisional" not in done.browser.get("/challenges/course/team").text + done.browser.get("/").text


def test_it_waits_only_for_the_private_run_that_counts(site, organiser):
    student = site.add_user("student-1")
    for agent in (make_spinning_agent(), make_wall_follower()):
        student.upload(agent)
    site.run_worker(private=False)
    Worker(site.app_context, None).run_time_slice()
    assert get_pending_names(organiser) == []
    student.request_api("POST", "/submissions/1/choose")
    assert get_pending_names(organiser) == ["student-1"]
    site.disqualify_team("student-1", "A reason")
    assert get_pending_names(organiser) == []


def test_scoring_again_makes_it_provisional_again(site, organiser):
    site.add_user("student-1").score(make_left_wall_follower())
    site.save_challenge(make_challenge_toml(public_seeds=30))
    assert get_pending_names(organiser) == ["student-1"]
    site.run_worker()
    assert get_pending_names(organiser) == []
