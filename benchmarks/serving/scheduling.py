"""Waits while slow agents are being scored: on a real server with two workers, and in a simulated deadline."""

import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from harness import Row, export_onnx, make_course_mlp, measure_median_time
from queue_simulation import Simulation, generate_deadline_load
from server_agents import make_hanging_agent, make_slow_agent
from server_process import Server, get_descendants, wait_until

SLOW_SECONDS, UPLOADS = 600, 9


def run_benchmark() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as name, Server(Path(name), workers=2) as server:
        yield from _measure_server(server, Path(name))
    for workers in (2, 64):
        yield from measure_simulation(workers)


def _measure_server(server: Server, directory: Path) -> Iterator[Row]:
    files = [export_onnx(make_course_mlp(seed=seed), directory / "model.onnx").read_bytes() for seed in range(UPLOADS)]
    organiser = server.add_user("organiser", "--role", "organiser")
    tokens = [server.add_user(f"student-{number}") for number in range(2)]
    server.wait_until_idle(organiser)

    def count_agents() -> int:
        return sum(Path(f"/proc/{pid}/cwd/agent.py").exists() for pid in get_descendants(server.process.pid))

    def occupy_both_workers(source: bytes) -> list[int]:
        ids = [server.upload(token, source, wait=0, name="agent.py").json()["id"] for token in tokens]
        wait_until(lambda: count_agents() == len(tokens))
        time.sleep(1)
        return ids

    def cancel(ids: list[int]) -> None:
        for token, number in zip(tokens, ids, strict=True):
            headers = {"Authorization": f"Bearer {token}"}
            server.http.post(f"/api/v1/submissions/{number}/cancel", headers=headers).raise_for_status()
        wait_until(lambda: not count_agents())

    def upload() -> None:
        assert server.upload(organiser, files.pop()).json()["status"] == "scored"

    sleeping = occupy_both_workers(make_slow_agent(0.05))
    slowest = max(measure_median_time(upload, 1) for _ in range(UPLOADS))
    yield Row(f"Upload to score beside two sleeping agents, slowest of {UPLOADS}", slowest, 3, "the promise", target=1)
    cancel(sleeping)
    hung = occupy_both_workers(make_hanging_agent())
    yield Row(
        "Cancelling two hung runs, until both have gone",
        measure_median_time(lambda: cancel(hung), 1),
        2,
        "the promise",
        target=1,
    )


def measure_simulation(workers: int) -> Iterator[Row]:
    quick, slow = generate_deadline_load(SLOW_SECONDS)
    Simulation(quick + slow, workers)
    case, waits = f"Simulated deadline on {workers} workers", [job.latency for job in quick]
    yield Row(f"{case}: a quick upload's wait, median", statistics.median(waits))
    yield Row(f"{case}: a quick upload's wait, longest", max(waits), 3, "the promise", target=1)
    yield Row(f"{case}: a quick team's private run, longest", max(job.private.latency for job in quick))
    yield Row(f"{case}: a slow upload's wait, longest", max(job.latency for job in slow))
    jobs = [job for upload in quick + slow for job in (upload, upload.private)]
    lower_bound = max(sum(job.seconds for job in jobs) / workers, *(job.seconds + job.private.seconds for job in slow))
    yield Row(f"{case}: until the last run ends", max(job.end for job in jobs), lower_bound, "the least possible")
