import pytest

from gridarena.evaluator.suites import build_suite
from gridarena.server.storage import suites

_suites = {}


@pytest.fixture(autouse=True)
def cached_suites(monkeypatch):
    """Build each suite once and in this process. Sites have seeded secrets, and task limits have their own tests."""

    def get_suite(task, seeds, planned_seeds=0):
        seeds = tuple(seeds)
        if (key := (task.env, repr(task.kwargs), seeds)) not in _suites:
            _suites[key] = build_suite(task, seeds)
        return _suites[key]

    monkeypatch.setattr(suites, "build_suite_with_limits", get_suite)
