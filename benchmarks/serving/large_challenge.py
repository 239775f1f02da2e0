"""What pages and rank ranges cost on a challenge of 100,000 seeds. The episodes are synthetic."""

import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

from harness import Row, measure_median_time, read_peak_mb
from large_runs import SEED_COUNT, enlarge_public_runs
from leaderboard import add_teams, make_first_view_row, run_rank_range_jobs
from server_agents import make_spinning_agent
from server_process import Server
from server_site import Site, make_challenge_toml

from gridarena.server.competition import challenges
from gridarena.server.jobs import rank_range_queue
from gridarena.server.scoring import results
from gridarena.server.settings import Settings

TEAM_COUNT, REQUEST_COUNT = 341, 20


def create_site(directory: str, public_seeds: int) -> Site:
    site = Site(Settings(data=Path(directory, "data")))
    site.add_light_built_in_challenges()
    site.save_challenge(make_challenge_toml(public_seeds=public_seeds))
    return site


def measure_submission_views(directory: str) -> Iterator[Row]:
    site = create_site(directory, 40)
    path = f"/submissions/{site.add_user('student').score(make_spinning_agent())['id']}"
    with Server(Path(directory), workers=0) as server, ThreadPoolExecutor(REQUEST_COUNT) as pool:

        def request_page(_: object = None) -> None:
            server.http.get(path).raise_for_status()

        list(pool.map(request_page, range(REQUEST_COUNT)))
        enlarge_public_runs(site.app_context)
        peak_before = read_peak_mb(server.process.pid)
        list(pool.map(request_page, range(REQUEST_COUNT)))
        added_mb = read_peak_mb(server.process.pid) - peak_before
        case = "a submission with 64 MB of actions"
        yield Row(f"Memory added by {REQUEST_COUNT} concurrent views of {case}", added_mb, 300, "the target", "MB", 1)
        yield Row(f"An anonymous view of {case}", measure_median_time(request_page))


def measure_rank_ranges(directory: str) -> Iterator[Row]:
    site, size = create_site(directory, SEED_COUNT), f"{TEAM_COUNT} teams on {SEED_COUNT:,} seeds"
    with mock.patch.object(results, "get_metric_by_seed", side_effect=results.get_metric_by_seed) as decoder:
        for numbers in (range(TEAM_COUNT - 1), range(TEAM_COUNT - 1, TEAM_COUNT)):
            add_teams(site.app_context, numbers, "course")
            with site.app_context.open_session() as db:
                rank_range_queue.request_board(db, challenges.get_challenge(db, "course"), "public")
            decoder.reset_mock()
            seconds = run_rank_range_jobs(site.app_context)
            yield Row(f"A worker's rank ranges for {len(numbers)} new of {size}", seconds)
        yield Row(f"Runs decoded for one new score, {size}", decoder.call_count, unit="runs")
    with Server(Path(directory), workers=0, web_workers=1) as server:
        server.http.get("/challenges/doorkey-6x6").raise_for_status()  # Compiles the templates.
        seconds = measure_median_time(lambda: server.http.get("/challenges/course").raise_for_status(), 1)
        yield make_first_view_row(f"with stored ranges, {size}", seconds)


def run_benchmark() -> Iterator[Row]:
    for measure in (measure_submission_views, measure_rank_ranges):
        with tempfile.TemporaryDirectory() as directory:
            yield from measure(directory)
