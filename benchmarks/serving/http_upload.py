"""From an upload's first byte to its public score, with checkpoints that the server has not seen. Then the pages."""

import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from harness import (
    DOORKEY,
    Row,
    compute_reference_lengths,
    export_onnx,
    make_course_mlp,
    measure_median_time,
    read_peak_mb,
)
from server_process import Server

UPLOADS = 20
SIZED = 'slug = "seeds-{0}"\ntitle = "Sized"\nvisibility = "public"\nbaselines = false\npublic_seeds = {0}\n'
SIZED += f'private_seeds = 2\ntasks = [{{{{ env = "{DOORKEY}" }}}}]'
PAGES = {
    "The home page": "/",
    "A submission's page": "/submissions/{id}",
    "Its replay page": "/submissions/{id}/replay",
    "One replay's frames": "/api/v1/submissions/{id}/episodes/0",
    "A comparison": "/submissions/{id}/compare?with=1",
    "The history page": "/challenges/doorkey-6x6/history",
}


def run_benchmark() -> Iterator[Row]:
    plain = measure_median_time(partial(compute_reference_lengths, make_course_mlp(), DOORKEY, range(1000)), 3)
    with tempfile.TemporaryDirectory() as name:
        path = Path(name) / "model.onnx"
        files = [export_onnx(make_course_mlp(seed=seed), path).read_bytes() for seed in range(3 * UPLOADS)]
        with Server(Path(name)) as server:
            yield from _measure_server(server, files, path, plain)


def _measure_server(server: Server, files: list[bytes], path: Path, plain: float) -> Iterator[Row]:
    token, ids = server.add_user("organiser", "--role", "organiser"), []

    def upload(slug: str = "doorkey-6x6") -> None:
        response = server.upload(token, files.pop(), slug)
        assert (response.status_code, response.json()["status"]) == (201, "scored"), response.text
        ids.append(response.json()["id"])

    def submit() -> None:
        path.write_bytes(files.pop())
        server.run("submit", path, "--server", server.address, "--token", token, "--challenge", "doorkey-6x6")

    def measure_when_idle(action: Callable[[], None], repeats: int) -> float:
        return statistics.median(
            server.wait_until_idle(token) or measure_median_time(action, 1) for _ in range(repeats)
        )

    def build_row(case: str, measured: float, peer: float, peer_name: str = "plain loop", target: float = 1) -> Row:
        return Row(case, measured, peer, peer_name, target=target, peak_mb=read_peak_mb(server.process.pid))

    yield build_row("Cold: a new server's first upload, 1,000 seeds", measure_median_time(upload, 1), plain)
    yield build_row("Upload to public score, 1,000 seeds", measure_when_idle(upload, UPLOADS), plain, target=15)
    yield build_row("The same, with uploads back to back", measure_median_time(upload, UPLOADS), plain, target=15)
    shown = ids[-1]
    yield build_row("`gridarena submit`, whole process, 1,000 seeds", measure_when_idle(submit, 5), plain)
    for count in (50, 100_000):
        path.with_suffix(".toml").write_text(SIZED.format(count))
        server.run("admin", "save-challenge", path.with_suffix(".toml"))
        measured = measure_when_idle(partial(upload, f"seeds-{count}"), 5)
        yield build_row(
            f"Upload to public score, {count:,} seeds", measured, plain * count / 1000, "plain loop, from 1000 seeds"
        )

    def measure_view(route: str) -> float:
        return measure_median_time(lambda: server.http.get(route).raise_for_status(), 41)

    server.wait_until_idle(token)
    time.sleep(1)
    routes = {case: route.format(id=shown) for case, route in PAGES.items()}
    for case, route in (routes | {"A submission's page, 100,000 seeds": f"/submissions/{ids[-1]}"}).items():
        yield Row(case, measure_view(route), peak_mb=read_peak_mb(server.process.pid))
