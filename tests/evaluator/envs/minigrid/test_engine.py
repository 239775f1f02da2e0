"""The kernels against the reference Minigrid. GRIDARENA_TEST_STEPS sets the minimum number of steps for each task."""

import os
import random
from itertools import count

import gymnasium
import numpy as np
import pytest
from explorer import explore
from hypothesis import given, settings
from hypothesis import strategies as st
from minigrid.core.grid import Grid
from minigrid.core.world_object import Ball, Box, Door, Floor, Goal, Key, Lava, Wall
from minigrid.envs import EmptyEnv
from recordings import (
    Recording,
    assert_kernels_agree,
    assert_optimizations_preserve_results,
    build_matching_suite,
    cache_recordings,
)

from gridarena.evaluator.envs.minigrid.capture import capture_state, get_env_params
from gridarena.evaluator.envs.outcomes import FAILURE, LAVA, SUCCESS, TIMEOUT
from gridarena.evaluator.envs.task import Task

pytestmark = pytest.mark.filterwarnings("ignore:.*out of date")

TASKS = [name for name in gymnasium.registry if name.startswith("MiniGrid-") and "WFC" not in name]
STEPS = int(os.environ.get("GRIDARENA_TEST_STEPS", 500))
CAN_FAIL = ("Dynamic", "Fetch", "GoTo", "Memory", "PutNear", "RedBlue")


def get_expected_outcomes(name):
    outcomes = {TIMEOUT} if "Playground" in name else {TIMEOUT, SUCCESS}
    outcomes |= {LAVA} if "Lava" in name or "DistShift" in name else set()
    return outcomes | ({FAILURE} if any(family in name for family in CAN_FAIL) else set())


@cache_recordings
def record_episodes(task, min_steps, outcomes):
    env, recordings, steps = gymnasium.make(task.env, **task.kwargs).unwrapped, [], 0
    for seed in count():
        if steps >= min_steps and outcomes <= {recording.outcome for recording in recordings}:
            break
        assert seed < 300 + min_steps, "the explorer never reached one of the task's outcomes"
        env.reset(seed=seed)
        recordings.append(Recording(env, explore(env, seed), with_grid=steps < min_steps / 10))
        steps += len(recordings[-1].actions)
    return recordings


def test_every_task_is_covered():
    assert len(TASKS) == 83


@pytest.mark.parametrize("name", TASKS)
def test_task_matches_the_reference_under_any_optimization(name):
    recordings = record_episodes(Task(name), STEPS, get_expected_outcomes(name))
    assert_optimizations_preserve_results(build_matching_suite(Task(name), recordings), recordings)


@pytest.mark.parametrize(
    "task",
    [
        Task("MiniGrid-DoorKey-8x8-v0", {"agent_view_size": 3, "max_steps": 50}),
        Task("MiniGrid-KeyCorridorS3R3-v0", {"agent_view_size": 11}),
        Task("MiniGrid-Fetch-6x6-N2-v0", {"agent_view_size": 5, "numObjs": 4}),
        Task("MiniGrid-Empty-5x5-v0", {"size": 40, "agent_view_size": 61, "max_steps": 20}),
        Task("MiniGrid-Dynamic-Obstacles-8x8-v0", {"size": 10, "n_obstacles": 6, "max_steps": 1}),
        Task("MiniGrid-Playground-v0", {"max_steps": 20}),
    ],
    ids=str,
)
def test_task_arguments_reach_the_kernels(task):
    build_matching_suite(task, record_episodes(task, 60, set()))


@settings(max_examples=60)
@given(st.integers(0, 2**32), st.integers(4, 12), st.sampled_from([3, 5, 7, 9]), st.booleans(), st.floats(0.1, 0.8))
def test_a_random_grid_of_objects_matches_the_reference(seed, size, view_size, sees_through_walls, density):
    rng = random.Random(seed)
    env = EmptyEnv(size=size, agent_view_size=view_size, max_steps=80)
    env.reset(seed=0)
    env.see_through_walls, env.grid = sees_through_walls, Grid(size, size)
    factories = [Wall, Wall, Floor, Key, Key, Ball, Box, Door, lambda colour: Door(colour, is_open=True)]
    factories += [lambda colour: Door(colour, is_locked=True), lambda colour: Box("grey", Key(colour))]
    for x, y in np.ndindex(size, size):
        if rng.random() < density:
            factory = rng.choice(factories * 4 + [Goal, lambda _: Lava()])
            env.grid.set(x, y, factory(rng.choice(["red", "blue"])))
    env.grid.wall_rect(0, 0, size, size)
    env.agent_pos, env.agent_dir = (rng.randrange(1, size - 1), rng.randrange(1, size - 1)), rng.randrange(4)
    env.grid.set(*env.agent_pos, None)
    params = get_env_params(env)
    states = np.frombuffer(capture_state(params, env), np.uint8)[None]

    recording = Recording(env, iter(rng.choices([0, 1, 2, 2, 3, 4, 5, 5, 6], k=80)), with_grid=True)

    assert_kernels_agree(params, states, [recording])
    assert_kernels_agree(params, states, [recording], "full")
