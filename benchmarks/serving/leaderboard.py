"""What a leaderboard costs beside a trivial route on the same server, and what the exports cost, at two sizes.

The submissions are synthetic rows, and only each team's best has episodes: a leaderboard reads no others.
"""

import http.client
import statistics
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from itertools import pairwise, starmap
from pathlib import Path
from urllib.parse import urlsplit

import httpx2
import numpy as np
from harness import Row, measure_median_time, read_peak_mb
from server_process import Server
from sqlalchemy import func, insert, select, update

from gridarena.evaluator.envs.outcomes import SUCCESS
from gridarena.evaluator.results.episodes import Episodes
from gridarena.server.accounts import auth
from gridarena.server.competition import challenges
from gridarena.server.courses import teams
from gridarena.server.jobs import run_queue
from gridarena.server.jobs.background import BackgroundExecutor
from gridarena.server.reports.rank_ranges import COMPUTE_RANK_RANGES
from gridarena.server.scoring import standings
from gridarena.server.settings import Settings
from gridarena.server.storage.app_context import AppContext
from gridarena.server.storage.models import Run, Score, Submission

SLUG = "doorkey-6x6"
PER_TEAM = 40
SIZES = (500, 5000)
PAGE, API = f"/challenges/{SLUG}", f"/api/v1/challenges/{SLUG}/leaderboard"
CASES = {
    "page": (PAGE, None),
    "API": (API, None),
    "page, a new search by a ranked student": (PAGE + "?q=ent-{}", "student-79"),
    "API, a new search": (API + "?q=ent-{}", None),
    "page, final, a new search by an organiser": (PAGE + "?board=final&q=ent-{}", "admin"),
}
"""Each has a path, which takes the round's number, and a user to be signed in as."""


def add_teams(app_context: AppContext, numbers: range, slug: str = SLUG) -> None:
    rng = np.random.default_rng(numbers.start)
    with app_context.open_session() as db, db.begin_write():
        challenge = challenges.get_challenge(db, slug)
        suites = [run_queue.get_current_suites(db, challenge, private=private)[0] for private in (False, True)]
        for number in numbers:
            team = teams.ensure_membership(db, challenge, auth.add_user(db, f"student-{number}"))
            first = db.scalars(select(func.coalesce(func.max(Submission.id), 0))).one() + 1
            same = {"challenge_id": challenge.id, "team_id": team.id, "options": {}, "size": 0, "penalty": 0}
            same |= {"status": "scored", "charge": "scored"}
            db.execute(insert(Submission), [same | {"fingerprint": str(index)} for index in range(PER_TEAM)])
            score = {
                "version": 1,
                "agent": "onnx",
                "low": 0,
                "high": 1,
                "success_rate": 1,
                "figure_low": 0,
                "figure_high": 1,
            }
            for suite in suites:
                count = suite.facts["seed_count"]
                steps = rng.integers(8, 16 + number % 50, count)
                episodes = Episodes(np.arange(count), steps, np.full(count, SUCCESS), 1 - 0.9 * steps / 360)
                means = enumerate((episodes.returns.mean() - np.arange(PER_TEAM) / 100).tolist(), first)
                scores = [
                    {"submission_id": one, "mean_return": mean, "figure": mean, "private": suite.private}
                    for one, mean in means
                ]
                db.execute(insert(Score), [score | one for one in scores])
                run = {
                    "priority": run_queue.UPLOAD_PRIORITY,
                    "queue": "cpu",
                    "state": "scored",
                    "episodes": episodes.to_bytes(),
                }
                db.add(Run(submission_id=first, suite=suite, team_id=team.id, **run))
            standings.refresh(db, team)


def run_rank_range_jobs(app_context: AppContext) -> float:
    """Execute the due jobs in this process, and return the duration in seconds."""
    executor, started = BackgroundExecutor(app_context, None, [COMPUTE_RANK_RANGES]), time.perf_counter()
    while job := executor.acquire_job(COMPUTE_RANK_RANGES):
        job.execute()
    return time.perf_counter() - started


def make_first_view_row(case: str, seconds: float) -> Row:
    return Row(f"The first view {case}", seconds, 0.3, "the target", target=1)


def run_benchmark() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as directory, Server(Path(directory), workers=0) as server:
        app_context = AppContext(Settings(data=server.data))
        server.http.get(PAGE).raise_for_status()  # Compiles the templates.

        with app_context.open_session() as db:
            secret = auth.issue_token(db, auth.get_user(db, "admin"), "sign-in")
        server.http.get(f"/link/{secret}")

        def export(name: str) -> None:
            server.http.get(f"/admin/challenges/{SLUG}/{name}.csv").raise_for_status()

        peak = partial(read_peak_mb, server.process.pid)

        def get_cookie(name: str) -> dict[str, str]:
            with app_context.open_session() as db:
                secret = auth.issue_token(db, auth.get_user(db, name), "sign-in")
            signed_in = httpx2.get(f"{server.address}/link/{secret}", trust_env=False)
            # The next page removes the flashed message from the cookie.
            greeted = httpx2.get(server.address, cookies=signed_in.cookies, trust_env=False)
            return {"Cookie": f"gridarena={greeted.cookies['gridarena']}"}

        def measure_request(path: str, user: str | None = None) -> float:
            # The standard library's client, so that little of the time is the client's own.
            started = time.perf_counter()
            connection.request("GET", path, headers=cookies.get(user, {}))
            response = connection.getresponse()
            assert response.read() and response.status == 200
            return time.perf_counter() - started

        for added in starmap(range, pairwise((0, *SIZES))):
            add_teams(app_context, added)
            size = f"{added.stop:,} teams, {added.stop * PER_TEAM:,} submissions"
            cookies = {user: get_cookie(user) for _, user in CASES.values() if user}
            connection = http.client.HTTPConnection(urlsplit(server.address).netloc)
            for board, request in {"public": (PAGE,), "final": (f"{PAGE}?board=final", "admin")}.items():
                yield make_first_view_row(f"of the {board} board, ranges pending, {size}", measure_request(*request))
                seconds = run_rank_range_jobs(app_context)
                yield Row(f"A worker's rank ranges for {len(added):,} new teams, {board} board, {size}", seconds)
                connection.close()  # The keep-alive timeout may have passed.
                yield make_first_view_row(f"of the {board} board, ranges stored, {size}", measure_request(*request))
            cases = [("/healthz", None), *CASES.values()]
            rounds = [[measure_request(path.format(number), user) for path, user in cases] for number in range(500)]
            trivial, *medians = map(statistics.median, zip(*rounds, strict=True))
            for case, median in zip(CASES, medians, strict=True):
                yield Row(f"Leaderboard {case}, {size}", median, trivial, "/healthz", target=1 / 5, peak_mb=peak())
            after_change = []
            for number in added[:20]:
                with app_context.open_session() as db, db.begin_write():
                    team = teams.find_team(db, challenges.get_challenge(db, SLUG), f"student-{number}")
                    db.execute(update(Submission).filter_by(team_id=team.id).values(penalty=0.001))
                    standings.refresh(db, team)
                after_change.append(measure_request(PAGE))
            yield make_first_view_row(f"after a score changes, {size}", statistics.median(after_change))
            connection.close()
            for name in ("gradebook", "submissions"):
                yield Row(
                    f"Export of the {name}, {size}", measure_median_time(partial(export, name), 1), peak_mb=peak()
                )
