import os
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
from checkpoints import DOORKEY
from minigrid.envs import DoorKeyEnv
from minigrid.minigrid_env import MiniGridEnv

from gridarena.evaluator.envs.minigrid import generation
from gridarena.evaluator.envs.task import Task
from gridarena.evaluator.suites import build_suite, load_suite, unpack_suite
from gridarena.plugins.errors import TaskError


@pytest.mark.parametrize("name", [DOORKEY, "MiniGrid-Fetch-8x8-N3-v0", "BabyAI-GoToLocal-v0"])
def test_a_suite_survives_serialization(name):
    suite = build_suite(Task(name, {"max_steps": 30}), [2**63 - 1, *range(1500)])
    stored = unpack_suite(suite.to_bytes())
    assert (stored.digest, stored.task, stored.versions) == (suite.digest, suite.task, suite.versions)
    assert np.array_equal(stored.episode_ids, suite.episode_ids)
    assert stored.count_shared_states(suite) == 1501


@pytest.mark.parametrize(
    ("name", "digest"),
    [
        ("MiniGrid-Fetch-8x8-N3-v0", "f3fcb45d56ecd79c"),
        ("MiniGrid-Dynamic-Obstacles-5x5-v0", "e805c4fd54525d5f"),
    ],
)
def test_digests_are_those_of_the_first_release(name, digest):
    assert build_suite(Task(name), range(1100)).digest.startswith(digest)


@pytest.mark.parametrize(("name", "count"), [("MiniGrid-Empty-5x5-v0", 1), ("MiniGrid-Empty-Random-5x5-v0", 32)])
def test_initial_states_are_indexed_equally_on_both_engines(name, count):
    on_kernel, on_reference = (build_suite(Task(name, kwargs), range(200)) for kwargs in ({}, {"max_episode_steps": 9}))
    assert (on_kernel.has_kernel, on_reference.has_kernel) == (True, False)
    assert on_kernel.initial_state_count == on_reference.initial_state_count == count
    assert np.array_equal(on_kernel.state_indices, on_reference.state_indices)


def test_builtin_ids_are_found_without_modifying_the_registry(monkeypatch):
    monkeypatch.setattr(gymnasium.envs.registration, "registry", None)
    specs = generation._get_builtin_specs.__wrapped__()
    assert specs == {
        name: spec for name, spec in gymnasium.registry.items() if name.startswith(("MiniGrid-", "BabyAI-"))
    }


def test_a_cached_evaluation_imports_neither_gymnasium_nor_minigrid(tmp_path):
    loaded = "sorted({'gymnasium', 'minigrid'} & set(sys.modules))"
    agent = tmp_path / "agent.py"
    agent.write_text(
        f"import sys\nclass Agent:\n    def act(self, observation):\n        assert not {loaded}\n        return 2"
    )
    script = f"import atexit, sys; atexit.register(lambda: print({loaded})); from gridarena.cli import main; main()"
    command = [sys.executable, "-c", script, "evaluate", agent, "--env", DOORKEY, "--seeds", "0:3", "--trust-code"]
    load_suite(Task(DOORKEY), range(3))
    assert subprocess.check_output(command, text=True).splitlines()[-1] == "[]"


def test_shared_initial_states_are_counted_by_episode():
    def hash_initial_state(seed):
        env = gymnasium.make(DOORKEY).unwrapped
        env.reset(seed=seed)
        return env.hash()

    public = set(map(hash_initial_state, range(100)))
    shared = sum(hash_initial_state(seed) in public for seed in range(100, 300))
    assert (
        build_suite(Task(DOORKEY), range(100, 300)).count_shared_states(build_suite(Task(DOORKEY), range(100)))
        == shared
    )


def test_only_load_suite_writes_to_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GRIDARENA_CACHE", str(tmp_path))
    built = build_suite(Task(DOORKEY), range(5))
    assert not list(tmp_path.glob("suites/*"))
    assert [load_suite(Task(DOORKEY), range(5)).digest for _ in range(2)] == [built.digest] * 2
    assert len(list(tmp_path.glob("suites/*"))) == 1


def test_a_cache_that_cannot_be_written_is_no_error(monkeypatch):
    monkeypatch.setenv("GRIDARENA_CACHE", os.devnull)
    assert load_suite(Task(DOORKEY), range(5)).has_kernel


def test_kernels_are_cached_outside_the_install_directory():
    build_suite(Task(DOORKEY), [0])
    script = (
        "from gridarena.evaluator.envs.minigrid.kernels import observe_slots\n"
        "from gridarena.evaluator.suites import Task, build_suite\n"
        f"build_suite(Task({DOORKEY!r}), [0])\n"
        "stats = observe_slots.stats\n"
        "print(len(stats.cache_hits), len(stats.cache_misses), stats.cache_path)"
    )
    hits, misses, path = subprocess.check_output([sys.executable, "-c", script], text=True).strip().split(maxsplit=2)
    assert (hits, misses) == ("1", "0")
    assert path.startswith(os.environ["GRIDARENA_CACHE"])


@pytest.mark.parametrize(
    ("owner", "method", "replacement", "name"),
    [
        (MiniGridEnv, "_reward", lambda self: 1.0, DOORKEY),
        (DoorKeyEnv, "step", lambda self, action: MiniGridEnv.step(self, action), DOORKEY),
        (MiniGridEnv, "get_view_exts", lambda self, size=None: (0, 0, 7, 7), "MiniGrid-Fetch-5x5-N2-v0"),
    ],
)
def test_a_minigrid_with_other_rules_falls_back_with_a_warning(monkeypatch, caplog, owner, method, replacement, name):
    monkeypatch.setattr(owner, method, replacement)
    assert not build_suite(Task(name), range(5)).has_kernel
    assert "runs on stock Minigrid" in caplog.text


def test_a_wrapper_from_an_argument_gets_no_kernel():
    assert not build_suite(Task(DOORKEY, {"max_episode_steps": 3}), [0]).has_kernel


def test_a_reregistered_id_gets_neither_kernel_nor_cached_suite(monkeypatch):
    assert load_suite(Task(DOORKEY), range(5)).spaces.full_observation["image"].shape == (6, 6, 3)
    monkeypatch.setitem(gymnasium.registry, DOORKEY, gymnasium.envs.registration.EnvSpec(DOORKEY, DoorKeyEnv))
    suite = load_suite(Task(DOORKEY), range(5))
    assert (suite.spaces.full_observation["image"].shape, suite.has_kernel) == ((8, 8, 3), False)


@pytest.mark.parametrize(
    ("task", "seeds", "message"),
    [
        (Task("minigrid-doorkey-6x6"), [0], f"Did you mean {DOORKEY}"),
        (Task("DoorKey-6x6"), [0], f"Did you mean {DOORKEY}"),
        (Task("os:system"), [0], "No task is named"),
        (Task("MiniGrid-WFC-MazeSimple-v0"), [0], "lacks the pattern files"),
        (Task(DOORKEY, {"max_step": 3}), [0], "unexpected keyword argument 'max_step'"),
        (Task(DOORKEY, {"max_steps": 0}), [0], "at least 1"),
        (Task(DOORKEY, {"agent_view_size": 4}), [0], "agent_view_size % 2 == 1"),
        (Task(DOORKEY), [], "between 1 and"),
        (Task(DOORKEY), range(10**30), "between 1 and"),
        (Task(DOORKEY), 200, r"such as range\(200\)"),
        (Task(DOORKEY), [-1], "whole numbers from 0"),
        (Task(DOORKEY), [0.5], "whole numbers from 0"),
        (Task(DOORKEY), [2**63], "whole numbers from 0"),
        (Task(DOORKEY), [4, 5, 4], "Seed 4 is given twice"),
    ],
)
def test_the_error_names_the_invalid_task_or_seed(task, seeds, message):
    with pytest.raises(TaskError, match=message):
        load_suite(task, seeds)
