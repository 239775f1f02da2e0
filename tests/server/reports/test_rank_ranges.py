import csv
from unittest import mock

import pytest
from cachetools import LRUCache
from server_agents import make_left_wall_follower, make_spinning_agent, make_wall_follower
from site_snapshots import populate_site, sign_in
from sqlalchemy import func, select

from gridarena.server.jobs import background_queue, rank_range_queue
from gridarena.server.reports import leaderboards, significance
from gridarena.server.reports.rankings import LeaderboardCache
from gridarena.server.scoring import results
from gridarena.server.storage.database import delete_cascading
from gridarena.server.storage.models import Challenge, StoredPairedTests

BOARD = "/challenges/course/leaderboard"
TEAM_COUNT = 6


def add_teams(site):
    agents = [make_wall_follower(), make_wall_follower("again"), make_left_wall_follower()]
    for number, agent in enumerate([*agents, *[make_spinning_agent()] * 3]):
        site.add_user(f"student-{number}").upload(agent)
    site.add_user("admin", "admin")
    site.run_worker()


@pytest.fixture
def admin(site):
    populate_site(site, add_teams)
    return sign_in(site, "admin")


@pytest.fixture
def decoder(monkeypatch):
    monkeypatch.setattr(results, "get_metric_by_seed", spy := mock.Mock(wraps=results.get_metric_by_seed))
    return spy


def clear_process_caches(monkeypatch, max_cached_runs=100):
    monkeypatch.setattr(significance, "_returns_cache", LRUCache(max_cached_runs))
    monkeypatch.setattr(leaderboards, "_snapshots", LeaderboardCache(8))


def limit_decoding(monkeypatch, submission_count):
    monkeypatch.setattr(rank_range_queue, "get_decoding_limit", lambda *_: submission_count)


@pytest.mark.parametrize("board", ["public", "final"])
def test_a_first_view_of_stored_ranges_decodes_no_run(site, admin, decoder, monkeypatch, board):
    expected = admin.get(f"{BOARD}?board={board}")
    assert {tuple(entry["rank_range"]) for entry in expected["entries"]} >= {(4, 6), (1, 3)}
    clear_process_caches(monkeypatch)
    limit_decoding(monkeypatch, 0)
    decoder.reset_mock()
    unknown = dict.fromkeys(["rank_range", "group", "tied"])
    entries = [entry | unknown for entry in expected["entries"]]
    assert admin.get(f"{BOARD}?board={board}") == expected | {"ranges_pending": True, "entries": entries}
    assert "still being computed" in admin.browser.get(f"/challenges/course?board={board}").text
    assert decoder.call_count == 0

    site.run_jobs()
    assert admin.get(f"{BOARD}?board={board}") == expected
    clear_process_caches(monkeypatch)
    assert admin.get(f"{BOARD}?board={board}") == expected
    assert "still being computed" not in admin.browser.get(f"/challenges/course?board={board}").text
    assert decoder.call_count == TEAM_COUNT


def test_ranges_of_earlier_scores_are_never_shown_or_exported(site, admin, monkeypatch):
    limit_decoding(monkeypatch, 0)
    admin.get(BOARD)
    site.run_jobs()
    assert admin.get_leaderboard()[-1]["rank_range"] == [4, 6]
    student = sign_in(site, "student-5")
    student.upload(make_wall_follower("improved"))
    site.run_worker()
    with site.app_context.open_session() as db:
        assert background_queue.find_job(db, rank_range_queue.RANK_RANGE_JOB, "1/final")
    site.run_jobs(hours_ahead=1)
    clear_process_caches(monkeypatch)
    assert admin.get_leaderboard()[-1]["rank_range"] == [5, 6]

    admin.post_form(f"/submissions/{TEAM_COUNT + 1}/hide", reason="Copied")
    assert {entry["rank_range"] for entry in admin.get_leaderboard()} == {None}
    assert "Its range is still being computed" in student.browser.get("/challenges/course/team").text
    rows = list(csv.DictReader(admin.request_api("GET", f"{BOARD}.csv").text.splitlines()))
    assert [(row["rank_best"], row["rank_worst"]) for row in rows[3:]] == [("4", "6")] * 3


def test_a_new_score_decodes_only_the_runs_that_exceed_the_cache(site, admin, decoder, monkeypatch):
    clear_process_caches(monkeypatch, max_cached_runs=TEAM_COUNT - 1)
    monkeypatch.setattr(significance, "_MAX_BLOCK_SIZE", 1)
    seeds = significance.SeedSet(1, False, 40)
    scores = [significance.SubmissionScore(number + 1, 0.5, 0) for number in range(TEAM_COUNT)]
    with site.app_context.open_session() as db:
        tests = significance.run_paired_tests(db, seeds, scores)
        for penalty in (0.1, 0.2, 0.3):
            decoder.reset_mock()
            scores[-1] = scores[-1]._replace(penalty=penalty)
            tests = significance.run_paired_tests(db, seeds, scores, tests)
            assert 1 <= decoder.call_count <= 2


def test_requests_fill_the_cache_within_their_limit_without_a_worker(admin, decoder, monkeypatch):
    limit_decoding(monkeypatch, 2)
    observed = [(admin.get(BOARD)["ranges_pending"], decoder.call_count) for _ in range(4)]
    assert observed == [(True, 2), (True, 4), (False, 6), (False, 6)]


def test_a_deleted_challenge_leaves_no_tests_or_jobs(site, admin, monkeypatch):
    limit_decoding(monkeypatch, 0)
    admin.get(BOARD)
    site.run_jobs()
    admin.get(f"{BOARD}?board=final")
    with site.app_context.open_session() as db:
        count_query = select(func.count()).select_from(StoredPairedTests)
        assert db.scalar(count_query) == 1
        with db.begin_write():
            delete_cascading(db, Challenge, Challenge.id == 1)
        site.run_jobs()
        assert db.scalar(count_query) == 0
        assert background_queue.find_job(db, rank_range_queue.RANK_RANGE_JOB, "1/final") is None
