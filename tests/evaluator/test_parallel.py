import os
import sys
import time
from contextlib import nullcontext
from functools import partial

import pytest
from shard_workers import force_shard_workers

from gridarena.evaluator import parallel
from gridarena.evaluator.envs.task import Task
from gridarena.evaluator.parallel import map_shards, run_in_subprocess
from gridarena.evaluator.suites import build_suite
from gridarena.plugins.errors import OptionError
from gridarena.server.settings import Settings

SCRIPT_WITHOUT_MAIN_GUARD = """
import os
from gridarena.evaluator.parallel import run_in_subprocess
print("started", flush=True)
print(run_in_subprocess(os.getppid) == os.getpid())
"""


def test_the_caller_runs_the_shard_that_a_worker_fails_at(monkeypatch, tmp_path):
    stolen = force_shard_workers(monkeypatch, tmp_path, 2, shard_count=2)
    factory = partial(nullcontext, {5: "five", 4: "four", 2: "never reached"}.__getitem__)
    assert list(map_shards(6, lambda index, _: index, factory)) == [0, 1, 2, 3, "four", "five"]
    assert stolen == [4, 5]


def test_workers_have_the_lowest_priority(monkeypatch, tmp_path):
    force_shard_workers(monkeypatch, tmp_path, 2, shard_count=1, niceness=parallel._WORKER_NICENESS)
    assert list(map_shards(2, lambda *_: None, partial(nullcontext, os.nice))) == [None, 19]


def test_workers_release_their_slots_when_the_job_ends(monkeypatch, tmp_path):
    stolen = force_shard_workers(monkeypatch, tmp_path, 2, shard_count=1)
    assert (list(map_shards(2, lambda *_: None, partial(nullcontext, str))), stolen) == ([None, "1"], [1])
    deadline = time.monotonic() + 60
    while not list(parallel.acquire_worker_slots(2)):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_run_in_subprocess_passes_the_environment():
    assert run_in_subprocess(os.getenv, "GRIDARENA_TEST_VALUE", env={"GRIDARENA_TEST_VALUE": "set"}) == "set"


def test_run_in_subprocess_keeps_stdout_out_of_the_result(capfd):
    assert run_in_subprocess(os.write, 1, b"printed") == 7
    assert capfd.readouterr() == ("", "printed")


@pytest.mark.parametrize(
    ("call", "timeout", "error_type", "message"),
    [
        ((int, "x"), None, ValueError, "invalid literal"),
        ((parallel.abort_call, OptionError("aborted")), None, OptionError, "aborted"),
        ((os._exit, 3), None, parallel.WorkerExitError, "status 3"),
        ((sys.exit, 4), None, parallel.WorkerExitError, "status 4"),
        ((time.sleep, 600), 0.05, TimeoutError, None),
    ],
)
def test_run_in_subprocess_raises_the_cause_of_a_failure(call, timeout, error_type, message):
    with pytest.raises(error_type, match=message):
        run_in_subprocess(*call, timeout=timeout)


def test_a_script_without_a_main_guard_runs_once(python_site, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT_WITHOUT_MAIN_GUARD)
    process = python_site.run(sys.executable, "script.py")
    assert (process.stdout, process.stderr) == ("started\nTrue\n", "")


def test_all_evaluations_share_the_worker_slots(monkeypatch, tmp_path):
    monkeypatch.setattr(parallel, "get_cache_directory", lambda: tmp_path)
    monkeypatch.setattr(parallel, "_WORKER_MEMORY_BYTES", 1)
    slots = parallel.acquire_worker_slots(4)
    next(slots)
    assert len(list(parallel.acquire_worker_slots(4))) == 2
    monkeypatch.setattr(parallel, "_WORKER_MEMORY_BYTES", 1 << 60)
    assert not list(parallel.acquire_worker_slots(4))


def test_an_invalid_core_count_is_rejected(monkeypatch):
    monkeypatch.setenv("GRIDARENA_CORES", "all")
    with pytest.raises(OptionError, match="GRIDARENA_CORES must be a number"):
        parallel.get_core_limit()


def test_a_suite_is_the_same_on_any_number_of_cores(monkeypatch, tmp_path):
    task = Task("MiniGrid-Fetch-5x5-N2-v0")
    expected = build_suite(task, range(600))
    stolen = force_shard_workers(monkeypatch, tmp_path, 2, shard_count=2)
    assert build_suite(task, range(600)).digest == expected.digest
    assert stolen == [1, 2]


@pytest.mark.parametrize(
    ("membership", "files", "core_count", "worker_count"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 64, 8),
        ("0::/", {"cpu.max": "350000 100000"}, 3, 3),
        ("0::/", {"cpu.max": "50000 100000"}, 1, 2),
        ("0::/a/b", {"a/cpu.max": "400000 100000", "a/b/cpu.max": "600000 100000"}, 4, 4),
        ("3:cpu:/docker/a", {"cpu/cpu.cfs_quota_us": "500000", "cpu/cpu.cfs_period_us": "100000"}, 5, 5),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64, 8),
    ],
)
def test_a_cpu_quota_limits_the_default_workers(monkeypatch, tmp_path, membership, files, core_count, worker_count):
    for name, content in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    monkeypatch.setattr(parallel, "_CGROUP", tmp_path)
    monkeypatch.setattr(parallel, "_CGROUP_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(parallel, "_AFFINITY_COUNT", 64)
    assert (parallel.count_usable_cores(), Settings().workers) == (core_count, worker_count)


def test_cpu_affinity_limits_the_usable_cores(python_site):
    script = f"from {parallel.__name__} import count_usable_cores; print(count_usable_cores())"
    output = python_site.run("taskset", "--cpu-list", min(parallel.CORES), sys.executable, "-c", script).stdout
    assert int(output) == 1
