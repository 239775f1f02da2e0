"""What recording for a diagnosis adds to a score, and how long the diagnosis takes on request."""

import json
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

from harness import DOORKEY, Row, export_onnx, make_course_mlp, measure_median_time
from memory import measure_script_peak_mb
from server_site import Site, make_challenge_toml

import gridarena
from gridarena.evaluator.envs.task import Task
from gridarena.evaluator.evaluate import evaluate_locally
from gridarena.evaluator.evaluation import LOCAL_RULES, Entry
from gridarena.evaluator.results.diagnosis import diagnose
from gridarena.evaluator.rollout.buffer import RolloutBuffer
from gridarena.evaluator.sandbox import get_shared_sandbox
from gridarena.evaluator.suites import load_suite
from gridarena.server.jobs.worker import Worker
from gridarena.server.settings import Settings

SEEDS, PAIRS = 1000, 21
MIN_RATIO = 1 / 1.1
DECLARED = {"axes": "cyx", "scale": 1}
AGENTS = {
    "trained MLP": (True, {}),
    "untrained MLP": (False, DECLARED),
    "untrained MLP that samples": (False, DECLARED | {"actions": "sample"}),
}


def run_benchmark() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as name:
        site = Site(Settings(data=Path(name, "data")))
        site.save_challenge(make_challenge_toml(env=DOORKEY, public_seeds=SEEDS))
        worker = Worker(site.app_context, get_shared_sandbox())
        for agent, (trained, options) in AGENTS.items():
            paths = [
                export_onnx(make_course_mlp(trained, seed), Path(name, f"{seed}.onnx")) for seed in range(2 * PAIRS)
            ]
            with_scores, without = _measure_alternating(partial(_upload, site, worker, options), paths)
            case = f"Upload to public score in one process, {agent}"
            yield Row(case, with_scores, without, "keeping no scores", target=MIN_RATIO)
            recording, plain = _measure_alternating(partial(_evaluate, options), paths)
            yield Row(f"Python API, {agent}", recording, plain, "recording nothing", target=MIN_RATIO)
            episodes = gridarena.evaluate(paths[0], DOORKEY, range(SEEDS), options=options).episodes
            yield Row(f"Its diagnosis, {SEEDS:,} seeds", measure_median_time(partial(diagnose, episodes)))

    call = f"gridarena.evaluate('random', {DOORKEY!r}, range(100_000))"
    result = gridarena.evaluate("random", DOORKEY, range(100_000))
    peak = measure_script_peak_mb("import gridarena", f"{call}.diagnosis")
    yield Row(
        "A random agent's diagnosis, 100,000 seeds",
        measure_median_time(partial(diagnose, result.episodes)),
        peak_mb=peak,
    )


def _measure_alternating(timed: Callable[[Path, bool], float], paths: list[Path]) -> tuple[float, float]:
    """The median times with the recording and without it. Each call gets a new file, so that no cache applies."""
    times = [timed(path, index % 2 == 0) for index, path in enumerate(paths)]
    return statistics.median(times[::2]), statistics.median(times[1::2])


def _upload(site: Site, worker: Worker, options: dict, path: Path, keeps_scores: bool) -> float:
    """Without HTTP's own time, which would only make the share smaller. Actions are kept anyway, for replays."""
    student, add = site.add_user(f"student-{time.monotonic_ns()}"), RolloutBuffer.add
    with (
        nullcontext()
        if keeps_scores
        else patch.object(RolloutBuffer, "add", lambda self, taken, _: add(self, taken, None))
    ):
        started = time.perf_counter()
        number = student.upload(path.read_bytes(), options=json.dumps(options)).json["id"]
        while worker.run_time_slice(is_burst=True):  # Private runs wait.
            pass
        assert student.get(f"/submissions/{number}")["status"] == "scored"
        return time.perf_counter() - started


def _evaluate(options: dict, path: Path, records: bool) -> float:
    entry = Entry({path.name: path}, options=gridarena.Options.parse(options))
    rules = LOCAL_RULES if records else replace(LOCAL_RULES, recorded_seeds=0)
    return measure_median_time(lambda: evaluate_locally(entry, load_suite(Task(DOORKEY), range(SEEDS)), rules=rules), 1)
