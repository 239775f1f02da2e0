"""Whole processes, against the plain loop as a script. A cold one starts with an empty cache, as on a new machine."""

import inspect
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from harness import DOORKEY, Row, compute_reference_lengths, export_onnx, make_course_mlp, measure_median_time
from installing import GRIDARENA
from memory import measure_process_peak_mb

PLAIN_SCRIPT = f"""
import sys, gymnasium, minigrid, torch
{inspect.getsource(compute_reference_lengths)}
model = torch.load(sys.argv[1], weights_only=False)
print(compute_reference_lengths(model, {DOORKEY!r}, range(int(sys.argv[2]))))
"""
API_SCRIPT = f"import sys, gridarena; gridarena.evaluate(sys.argv[1], {DOORKEY!r}, range(1000))"
PEER = "plain loop as a script"


def run_command(*command: object, **settings) -> None:
    subprocess.run([str(part) for part in command], check=True, stdout=subprocess.DEVNULL, **settings)


def measure_process_time(*command: object, repeats: int = 7) -> float:
    run_command(*command)
    return measure_median_time(lambda: run_command(*command), repeats)


def measure_warm_command(case: str, command: list, peer: float, peer_name: str = PEER, target: float = 1) -> Row:
    return Row(
        case, measure_process_time(*command), peer, peer_name, target=target, peak_mb=measure_process_peak_mb(*command)
    )


def measure_cold_command(case: str, command: list, peer: float) -> Row:
    with tempfile.TemporaryDirectory() as one, tempfile.TemporaryDirectory() as other:
        seconds = measure_median_time(lambda: run_command(*command, env=os.environ | {"GRIDARENA_CACHE": one}), 1)
        peak = measure_process_peak_mb(*command, env=os.environ | {"GRIDARENA_CACHE": other})
    return Row(case, seconds, peer, PEER, peak_mb=peak)


def run_benchmark() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as directory:
        model, module_file, weights = make_course_mlp(), Path(directory, "module.pt"), Path(directory, "weights.pt")
        torch.save(model.fc, module_file)
        torch.save(model.state_dict(), weights)
        exported = export_onnx(model, Path(directory, "model.onnx"))
        script = [sys.executable, "-c", PLAIN_SCRIPT, module_file]
        plain = {count: measure_process_time(*script, count, repeats=3) for count in (50, 1000)}
        plain[20_000] = measure_median_time(lambda: run_command(*script, 20_000), 1)

        def build_command(path: Path, count: int, *flags: str) -> list:
            return [GRIDARENA, "evaluate", path, "--env", DOORKEY, "--seeds", f"0:{count}", *flags]

        for count, target in ((50, 1), (1000, 4), (20_000, 1)):
            case = f"`gridarena evaluate x.onnx`, {count:,} seeds"
            yield measure_warm_command(case, build_command(exported, count), plain[count], target=target)
        yield measure_warm_command("The same with `--json`", build_command(exported, 20_000, "--json"), plain[20_000])
        yield measure_warm_command("`gridarena evaluate x.pt`, 1,000 seeds", build_command(weights, 1000), plain[1000])
        script = [sys.executable, "-c", API_SCRIPT, exported]
        yield measure_warm_command("A new Python that calls `gridarena.evaluate`, 1,000 seeds", script, plain[1000])
        for count in (1000, 20_000):
            yield measure_cold_command(
                f"Cold `gridarena evaluate x.onnx`, {count:,} seeds", build_command(exported, count), plain[count]
            )
    bare = measure_process_time(sys.executable, "-c", "pass", repeats=21)
    yield measure_warm_command("`gridarena --help`", [GRIDARENA, "--help"], bare, "bare Python", 0.1)
