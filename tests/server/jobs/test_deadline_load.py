"""Uploads while processes are killed. GRIDARENA_TEST_UPLOADS=500 gives the full size."""

import os
import random
import signal
import subprocess
import threading
from collections import ChainMap, Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx2
import pytest
from installing import GRIDARENA
from server_agents import ROOM_ENV, make_left_wall_follower, make_spinning_agent, make_wall_follower
from server_process import Server, get_children, get_descendants, wait_until
from server_services import Redis, create_bucket_url, create_database, needs_cluster
from server_site import Site, make_challenge_toml
from sqlalchemy import func, select

import gridarena
from gridarena.server.settings import Settings
from gridarena.server.storage.models import UNFINISHED, Run, Score, Submission

UPLOADS = int(os.environ.get("GRIDARENA_TEST_UPLOADS", 60))
AGENTS = (make_wall_follower, make_left_wall_follower, make_spinning_agent)


def is_running(pid):
    with suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def get_lease_holder_pids(db):
    return [int(name.split(":")[1]) for name in db.scalars(select(Run.worker).where(Run.state == "running"))]


def kill_random_process(rng, pids):
    with suppress(IndexError, ProcessLookupError):
        os.kill(rng.choice(pids), signal.SIGKILL)


def upload_until_acknowledged(server, token, content):
    def try_upload():
        with suppress(httpx2.TransportError):
            response = server.upload(token, content, "course", wait=0.3)
            assert response.status_code in (200, 201, 503), response.text
            return response.json().get("id")

    return wait_until(try_upload)


@pytest.mark.parametrize("machines", ["one", pytest.param("many", marks=needs_cluster)])
def test_every_acknowledged_upload_gets_exactly_one_correct_score(machines, tmp_path):
    with ExitStack() as stack:
        shared, redis = {}, None
        if machines == "many":
            redis = stack.enter_context(Redis())
            database_url = stack.enter_context(create_database())
            shared = {"database_url": database_url, "storage_url": create_bucket_url(), "broker_url": redis.url}
        site = Site(Settings(data=tmp_path / "data", **shared))
        stack.callback(site.app_context.engine.dispose)
        site.add_light_built_in_challenges()
        site.save_challenge(make_challenge_toml())
        tokens = [site.add_user(f"student-{key}").token for key in range(UPLOADS // 10)]
        admin = site.add_user("admin", "admin")
        # On many machines the server scores nothing itself, and the worker shares no directory with it.
        settings = shared | {"lease_seconds": 3, "workers": 0 if redis else 2, "preload_torch": False}
        server = stack.enter_context(Server(tmp_path, **settings))
        supervisors = [server.process]
        if redis:
            command = [GRIDARENA, "worker", "--workers", "2", "--data", tmp_path / "elsewhere"]
            supervisors.append(stack.enter_context(subprocess.Popen(command, env=server.environment)))
            stack.callback(supervisors[1].terminate)
        server.upload(admin.token, make_wall_follower(), "course").raise_for_status()

        rng, uploaded, scored = random.Random(0), threading.Event(), threading.Event()

        def kill_web_workers():
            """Wait for a round of uploads between kills. Otherwise a client could starve on a loaded machine."""
            threshold = 0
            with site.app_context.open_session() as db:
                while not uploaded.wait(rng.uniform(0.3, 1.5)):
                    if (latest_id := db.scalar(func.max(Submission.id))) < threshold:
                        continue
                    threshold = latest_id + len(tokens)
                    kill_random_process(rng, server.get_web_worker_pids())
                    if redis:
                        redis.stop()
                        redis.start()

        def kill_workers():
            """Kill a worker during a run, at intervals measured in scored runs, so that it has time to restart."""
            threshold = 0
            with site.app_context.open_session() as db:
                while not scored.wait(0.01):
                    scored_count = db.scalar(select(func.count()).where(Run.state == "scored"))
                    if scored_count < threshold:
                        scored.wait(0.1)
                        continue
                    busy = [
                        pid
                        for pid in get_lease_holder_pids(db)
                        if pid in get_children(supervisors[-1].pid) and is_running(pid)
                    ]
                    if not busy:
                        continue
                    victim = rng.choice(busy)
                    kill_random_process(
                        rng, list(get_children(victim)) if threshold and rng.random() < 0.3 else [victim]
                    )
                    if threshold or victim in get_lease_holder_pids(
                        db
                    ):  # The first kill is repeated until it orphans a run.
                        threshold = scored_count + rng.randint(15, 35)

        def run_client(index):
            salts = range(index, UPLOADS, len(tokens))
            return {
                upload_until_acknowledged(server, tokens[index], AGENTS[salt % 3](salt)): salt % 3 for salt in salts
            }

        uploaded_ids = select(Submission.id).where(Submission.user_id.is_not(None))
        with ThreadPoolExecutor(len(tokens) + 2) as pool, site.app_context.open_session() as db:
            killers = [pool.submit(kill_web_workers), pool.submit(kill_workers)]
            try:
                acknowledged = dict(ChainMap(*pool.map(run_client, range(len(tokens)))))
                uploaded.set()
                unfinished = select(Run.id).where(Run.submission_id.in_(uploaded_ids), Run.state.in_(UNFINISHED))
                wait_until(lambda: not db.scalar(unfinished), 600)
            finally:
                uploaded.set()
                scored.set()
            assert [killer.result() for killer in killers] == [None, None]
            assert len(acknowledged) == len(db.scalars(uploaded_ids).all()) - 1 == UPLOADS
            assert db.scalars(select(Run.error).where(Run.state != "scored")).all() == []
            assert db.scalar(func.max(Run.attempts)) > 1
            scores = db.scalars(select(Score).where(Score.submission_id.in_(acknowledged))).all()

        expected = []
        for agent in AGENTS:
            (path := tmp_path / "local.onnx").write_bytes(agent())
            expected.append(gridarena.evaluate(path, env=ROOM_ENV, seeds=range(40)).mean_return)
        assert Counter(score.submission_id for score in scores) == dict.fromkeys(acknowledged, 2)
        public = {score.submission_id: score.mean_return for score in scores if not score.private}
        assert public == {key: expected[kind] for key, kind in acknowledged.items()}
        assert len(admin.get_leaderboard("limit=1000")) == len(tokens) + 1

        pids = [pid for supervisor in supervisors for pid in get_descendants(supervisor.pid)]
        for supervisor in supervisors:
            supervisor.terminate()
        assert [supervisor.wait(60) for supervisor in supervisors] == [0] * len(supervisors)
        wait_until(lambda: not any(map(is_running, pids)))
