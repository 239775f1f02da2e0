"""Arguments that a task accepts, but that would hang the process that generates its suite or exhaust its memory."""

import pytest

from gridarena.evaluator import suite_limits
from gridarena.evaluator.envs.task import Task
from gridarena.evaluator.suite_limits import build_suite_with_limits
from gridarena.evaluator.suites import build_suite, load_suite
from gridarena.plugins.errors import TaskError

EMPTY = "MiniGrid-Empty-5x5-v0"


@pytest.mark.parametrize("task", [Task("MiniGrid-Fetch-5x5-N2-v0", {"numObjs": 3}), Task("Pendulum-v1", {"g": 9.0})])
def test_the_subprocess_generates_the_same_suite(task):
    seeds = [5, 2**62, 7]
    assert build_suite_with_limits(task, seeds).digest == build_suite(task, seeds).digest


@pytest.mark.parametrize(
    ("env", "kwargs", "seeds", "cause"),
    [
        (EMPTY, {"size": 100_000}, 5, "needs over 2048 MB of memory"),
        (EMPTY, {"size": 253}, 5_000_000, "5,000,000 episodes would take about"),
        (EMPTY, {"size": 1001}, 5, "at most 1,000 cells a side"),
        (EMPTY, {"colour": "red"}, 5, "unexpected keyword argument 'colour'"),
    ],
)
def test_the_error_names_the_exceeded_limit(env, kwargs, seeds, cause):
    with pytest.raises(TaskError, match=cause):
        build_suite_with_limits(Task(env, kwargs), range(20), seeds)


def test_a_reset_that_never_ends_is_rejected(monkeypatch):
    monkeypatch.setattr(suite_limits, "RESET_TIMEOUT", 0.2)
    with pytest.raises(TaskError, match=r"starting an episode takes over 0\.2 s"):
        build_suite_with_limits(Task("MiniGrid-Fetch-5x5-N2-v0", {"numObjs": 20}), range(20), 5)


@pytest.mark.parametrize(
    ("env", "kwargs", "cause"),
    [
        (EMPTY, {"max_steps": 10**10}, "at most 2,000,000,000"),
        ("CartPole-v1", {"max_episode_steps": 10**10}, "at most 2,000,000,000"),
        (EMPTY, {"agent_view_size": 257}, "at most 255"),
    ],
)
def test_size_limits_apply_without_a_subprocess(env, kwargs, cause):
    with pytest.raises(TaskError, match=cause):
        build_suite(Task(env, kwargs), [0])


@pytest.mark.parametrize(
    "task", [Task("MiniGrid-Fetch-5x5-N2-v0", {"numObjs": 20}), Task("BabyAI-GoToLocal-v0", {"num_dists": 100})]
)
def test_a_local_task_whose_objects_do_not_fit_is_rejected(task):
    with pytest.raises(TaskError, match="no layout is found in 200,000 random draws"):
        load_suite(task, [0])
