"""The result row and the timing functions that all benchmarks share."""

import math
import os
import statistics
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass

from checkpoints import DOORKEY, compute_reference_lengths, export_onnx, make_course_mlp
from installing import ROOT
from memory import read_peak_mb

__all__ = [
    "DOORKEY",
    "Row",
    "compute_reference_lengths",
    "export_onnx",
    "make_course_mlp",
    "measure_median_time",
    "read_peak_mb",
    "run_peer",
]


@dataclass(frozen=True)
class Row:
    case: str
    value: float
    peer_value: float | None = None
    peer_name: str = ""
    unit: str = "s"
    target: float | None = None
    """The minimum ratio that passes."""
    peak_mb: float | None = None

    @property
    def ratio(self) -> float | None:
        """The speed-up over the peer, whether the unit is a time or a rate."""
        if self.peer_value is None:
            return None
        better, worse = (self.value, self.peer_value) if self.unit.endswith("/s") else (self.peer_value, self.value)
        return better / worse if worse else math.inf


def measure_median_time(function: Callable[[], object], repeats: int = 5) -> float:
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        function()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def run_peer(script: str, *arguments: object) -> float:
    """The number that a script prints in the peers' environment, where it may use every core."""
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    command = [ROOT / ".venv-peers/bin/python", ROOT / "benchmarks" / "peers" / script, *map(str, arguments)]
    return float(subprocess.check_output(command, env=environment).split()[-1])
