import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

from large_runs import enlarge_public_runs
from server_agents import make_spinning_agent, make_wall_follower
from server_site import API
from sqlalchemy import update

from gridarena.server.accounts import auth
from gridarena.server.scoring import results
from gridarena.server.storage.models import Attempt, utc_now

EPISODE_PATHS = [
    "/submissions/1",
    "/submissions/1/replay",
    "/submissions/1/compare?with=2",
    f"{API}/submissions/1/episodes?order=worst",
    f"{API}/submissions/1/episodes/0",
]


def score_two_submissions(site):
    student = site.add_user("student-1")
    student.score(make_wall_follower())
    student.score(make_spinning_agent())
    return student


def measure_peak_mb(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


def test_memory_use_is_independent_of_the_recorded_actions(site):
    score_two_submissions(site)

    def request_path(path):
        assert site.app.test_client().get(path).status_code == 200, path

    for path in EPISODE_PATHS:  # Load the modules and templates before tracing.
        request_path(path)
    expected_actions = enlarge_public_runs(site.app_context)
    with ThreadPoolExecutor(20) as pool:
        assert measure_peak_mb(lambda: list(pool.map(request_path, EPISODE_PATHS * 4))) < 300
    assert measure_peak_mb(lambda: request_path("/submissions/1")) < 15

    with site.app_context.open_session() as db:
        actions = results.load_episodes(results.get_runs(db, 1, 1, private=False)[0]).actions
        assert measure_peak_mb(lambda: actions[99_998]) < 15
        assert [actions[index] for index in (0, 2, -2)] == [expected_actions[index] for index in (0, 2, -2)]
        assert list(actions) == expected_actions


def test_only_expensive_anonymous_requests_are_rate_limited(site, monkeypatch):
    student = score_two_submissions(site)
    api_paths = ["submissions/1/diagnosis", "submissions/1/episodes/0/explanation", "challenges/course/leaderboard.csv"]
    paths = EPISODE_PATHS + [f"{API}/{path}" for path in api_paths]
    monkeypatch.setattr(auth, "MAX_ANONYMOUS_REQUESTS_PER_MINUTE", len(paths))
    monkeypatch.setattr(auth, "MAX_ATTEMPTS_PER_ADDRESS", 1)

    def get_statuses(client, **options):
        return {client.browser.get(path, **options).status_code for path in paths}

    assert [get_statuses(client) for client in (student, site.anonymous) * 2] == [{200}, {200}, {200}, {429}]
    assert "Sign in, or try again in a minute" in site.anonymous.browser.get("/submissions/1").text
    assert student.request_api("GET", "/submissions/1/episodes").status_code == 200
    assert site.anonymous.browser.get("/challenges/course").status_code == 200
    assert "do not match" in site.anonymous.post_form("/sign-in", name="student-1", password="a wrong password").text
    assert get_statuses(site.anonymous, environ_base={"REMOTE_ADDR": "192.0.2.1"}) == {200}

    with site.app_context.open_session() as db, db.begin_write():
        db.execute(update(Attempt).values(created_at=utc_now() - timedelta(seconds=61)))
    assert get_statuses(site.anonymous) == {200}
