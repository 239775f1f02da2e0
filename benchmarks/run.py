"""Runs the benchmarks that are named, or the default ones, and prints one table. Exits 1 if a target is missed."""

import os
import sys
from importlib import import_module
from pathlib import Path

# Peers get torch on one thread, which is their fastest setting for networks this small.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

sys.path.extend(map(str, Path(__file__).parents[1].glob("benchmarks/*/")))
sys.path.extend(map(str, Path(__file__).parents[1].glob("tests/support/*/")))

from harness import Row

DEFAULT_BENCHMARKS = [
    "evaluation",
    "command_line",
    "http_upload",
    "engine",
    "batched",
    "babyai",
    "gymnasium_tasks",
    "code_agents",
    "bundles",
    "agent_kinds",
    "formats",
    "gpu",
    "prepared",
    "exact",
    "suites_and_replays",
    "diagnosis",
    "leaderboard",
    "large_challenge",
    "burst",
    "scheduling",
    "rosters",
]


def format_value(value: float | None, unit: str) -> str:
    if value is None:
        return ""
    if unit == "s" and value < 1:
        return f"{value * 1e3:.3g} ms"
    return f"{value / 1e6:.3g} M {unit}" if value >= 1e5 else f"{value:.4g} {unit}"


def format_row(row: Row) -> tuple[str, bool]:
    ratio = row.ratio
    is_missed = ratio is not None and row.target is not None and ratio < row.target
    cells = [
        row.case,
        format_value(row.value, row.unit),
        row.peer_name,
        format_value(row.peer_value, row.unit),
        "" if ratio is None else f"{ratio:.0f}x" if ratio >= 100 else f"{ratio:.3g}x",
        "" if row.target is None else f"{row.target:.3g}x{' MISSED' * is_missed}",
        "" if row.peak_mb is None else f"{row.peak_mb:.0f} MB",
    ]
    return f"| {' | '.join(cells)} |", is_missed


def main() -> int:
    print("| Case | GridArena | Peer | Peer's figure | Ratio | Target | Peak memory |\n|---|--:|---|--:|--:|--:|--:|")
    missed = False
    for name in sys.argv[1:] or DEFAULT_BENCHMARKS:
        for row in import_module(name).run_benchmark():
            text, is_missed = format_row(row)
            print(text, flush=True)
            missed |= is_missed
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
