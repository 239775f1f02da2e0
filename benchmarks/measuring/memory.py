"""Peak memory, read from /proc."""

import re
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path


def read_peak_mb(pid: int) -> float:
    """The summed peaks of a running process and its descendants. Pages that they share count once for each."""
    total = 0.0
    with suppress(OSError):
        total += sum(map(int, re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text()))) / 1024
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            total += sum(read_peak_mb(int(child)) for child in children.read_text().split())
    return total


def measure_process_peak_mb(*command: object, **settings) -> float:
    """Run a command and poll its memory. Polling slows it, so time it in a separate run."""
    peak = 0.0
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, **settings) as process:
        while process.poll() is None:
            peak = max(peak, read_peak_mb(process.pid))
            time.sleep(0.002)
    assert process.returncode == 0
    return peak


def measure_script_peak_mb(*lines: str) -> float:
    return measure_process_peak_mb(sys.executable, "-c", "\n".join(lines))
