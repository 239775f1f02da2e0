"""500 distinct checkpoints from 50 clients, scored on public and private seeds. Then re-scoring, and memory."""

import re
import statistics
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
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
from server_process import Server, get_descendants
from sqlalchemy import func, select

from gridarena.server.accounts import auth
from gridarena.server.competition import challenges
from gridarena.server.settings import Settings
from gridarena.server.storage.app_context import AppContext
from gridarena.server.storage.models import Score, Submission

BURST, CLIENTS, TOTAL_COUNT = 500, 50, 5000


def read_pss_mb(server: Server) -> float:
    """Of all its processes, with shared pages counted once."""
    kilobytes = 0
    for pid in (server.process.pid, *get_descendants(server.process.pid)):
        with suppress(OSError):
            kilobytes += int(re.findall(r"^Pss: +(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text(), re.M)[0])
    return kilobytes / 1000


def run_benchmark() -> Iterator[Row]:
    model = make_course_mlp()
    three_plain = measure_median_time(
        lambda: [compute_reference_lengths(model, DOORKEY, range(11_000)) for _ in range(3)], 1
    )
    with tempfile.TemporaryDirectory() as name, Server(Path(name)) as server:
        exported = export_onnx(model, Path(name) / "model.onnx").read_bytes()
        bias = model.fc[-1].bias.detach().numpy()
        before, after = exported.split(bias.tobytes())
        organiser = server.add_user("organiser", "--role", "organiser")
        app_context = AppContext(Settings(data=server.data))
        db = app_context.open_session()
        tokens = [auth.issue_token(db, auth.add_user(db, f"student-{number}")) for number in range(CLIENTS)]

        def send(number: int) -> None:
            distinct = before + (bias + number / TOTAL_COUNT).tobytes() + after
            assert server.upload(tokens[number % CLIENTS], distinct, wait=0).status_code == 201

        def score(numbers: range) -> None:
            with ThreadPoolExecutor(CLIENTS) as clients:
                list(clients.map(send, numbers))
            server.wait_until_idle(organiser)
            uploaded = select(func.count()).select_from(Score).join(Submission).where(Submission.user_id.is_not(None))
            assert db.scalar(uploaded.where(Score.version == db.scalar(func.max(Score.version)))) == 2 * numbers.stop

        def rescore() -> None:
            source = challenges.get_challenge(db, "doorkey-6x6").source
            challenges.save_challenge(app_context, db, f"allow_code = false\n{source}")
            score(range(BURST, BURST))

        page_times, done = [], threading.Event()

        def browse() -> None:
            while not done.wait(0.25):
                page_times.append(server.http.get("/challenges/doorkey-6x6").raise_for_status().elapsed.total_seconds())

        server.wait_until_idle(organiser)
        with ThreadPoolExecutor(1) as reader:
            browsing = reader.submit(browse)
            try:
                elapsed = measure_median_time(lambda: score(range(BURST)), 1)
            finally:
                done.set()
        browsing.result()
        peer = "plain loop on 3 of them"
        peak = read_peak_mb(server.process.pid)
        yield Row(
            f"A burst of {BURST} checkpoints, 11,000 seeds each", elapsed, three_plain, peer, target=1, peak_mb=peak
        )
        idle = measure_median_time(lambda: server.http.get("/challenges/doorkey-6x6").raise_for_status(), 41)
        for which, seconds in (("median", statistics.median(page_times)), ("slowest", max(page_times))):
            yield Row(f"The leaderboard page during the burst, {which}", seconds, idle, "when idle", peak_mb=peak)
        elapsed = measure_median_time(rescore, 1)
        yield Row(
            f"Re-scoring those {BURST} on a new version",
            elapsed,
            three_plain,
            peer,
            peak_mb=read_peak_mb(server.process.pid),
        )
        early = read_pss_mb(server)
        score(range(BURST, TOTAL_COUNT))
        case = f"Memory after {TOTAL_COUNT:,} submissions"
        yield Row(case, read_pss_mb(server), early, f"after {BURST}", "MB", 0.9, read_peak_mb(server.process.pid))
        db.close()
