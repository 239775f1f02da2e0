import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from server_process import wait_until

from gridarena.evaluator.sandbox import PauseController, resources


def read_process_state(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]


def test_a_pause_stops_the_agent_without_using_its_time_limits(run, list_run_pids, monkeypatch):
    pauses = []
    monkeypatch.setattr(resources, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + 3600 * len(pauses)))

    def pause_after_allocation():
        with controller.pause() as memory_mb:
            if memory_mb > 25 and not pauses:
                pauses.append(wait_until(lambda: list(map(read_process_state, list_run_pids())) == ["T"], 30))

    with PauseController(pause_after_allocation) as controller:
        result = run("self.kept = b'x' * (30 << 20); time.sleep(0.15)", steps=3)
    assert (pauses, result.episodes.steps.tolist()) == ([True], [3])


def test_a_hung_agent_can_be_stopped(run, list_run_pids):
    def stop_once_it_hangs():
        if any(Path(f"/proc/{pid}/comm").read_text() == "hung\n" for pid in list_run_pids()):
            raise KeyboardInterrupt

    with PauseController(stop_once_it_hangs), pytest.raises(KeyboardInterrupt):
        run("ctypes.CDLL(None).prctl(15, b'hung'); time.sleep(600)")
