"""Times one warm evaluation in a process of its own, so that the peak memory is that evaluation's."""

import hashlib
import json
import os
import statistics
import subprocess
import sys
import time
from typing import NamedTuple

from memory import read_peak_mb

_MIN_TOTAL_SECONDS = 1.5


class Measurement(NamedTuple):
    seconds: float
    peak_mb: float
    steps: list[int]
    digest: str
    """Of every episode's seed, steps, outcome, return and recorded actions."""


def measure_evaluation(path, env, count, cores=None, **settings) -> Measurement:
    case = json.dumps([str(path), env, count, {"device": "cpu"} | settings])
    confine = cores and (lambda: os.sched_setaffinity(0, cores))
    return Measurement(*json.loads(subprocess.check_output([sys.executable, __file__, case], preexec_fn=confine)))


def main(path, env, count, settings):
    import gridarena
    from gridarena.evaluator.envs.task import Task
    from gridarena.evaluator.suites import load_suite

    load_suite(Task(env, settings.get("env_kwargs", {})), range(count))
    for _ in range(3):  # A reader's slow imports reach the third sandbox that follows its first use.
        gridarena.evaluate(path, env, range(2), **settings)
    times, peak = [], [0.0]

    def record_final_peak(done):
        if done == count:
            peak[0] = read_peak_mb(os.getpid())

    while sum(times) < _MIN_TOTAL_SECONDS and len(times) < 9:
        time.sleep(0.1)  # The sandbox preforks its next process, as it does between uploads.
        started = time.perf_counter()
        result = gridarena.evaluate(path, env, range(count), progress=None if times else record_final_peak, **settings)
        times.append(time.perf_counter() - started)
    digest = hashlib.sha256(repr((list(result.episodes), list(result.episodes.actions))).encode()).hexdigest()
    print(json.dumps([statistics.median(times), peak[0], result.episodes.steps.tolist(), digest]))


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
