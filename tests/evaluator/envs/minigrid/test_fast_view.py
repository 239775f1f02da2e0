"""The fast view of tasks without a kernel, against Minigrid's own."""

import random

import gymnasium
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from minigrid.core.grid import Grid
from minigrid.core.world_object import Ball, Box, Door, Floor, Key, Wall
from minigrid.envs import EmptyEnv
from minigrid.minigrid_env import MiniGridEnv

from gridarena.evaluator.envs.minigrid.reference import compare_on_actions, has_exact_fast_view, make_batched_reference
from gridarena.evaluator.envs.task import Task, Vocabulary
from gridarena.evaluator.suites import build_suite


class Fog(Floor):
    def see_behind(self):
        return False


class Glass(Wall):
    def see_behind(self):
        return True

    def encode(self):
        return (42, 7, len(self.color))


class Listed(Ball):
    def encode(self):
        return list(super().encode())


class Cluttered(EmptyEnv):
    """Its objects change colour at every step, and it has no outer wall."""

    def __init__(self, width=6, height=6, view=7, density=0.4, sees_through_walls=False, has_list=False):
        super().__init__(agent_view_size=view, max_steps=60)
        self.width, self.height, self.density, self.see_through_walls = width, height, density, sees_through_walls
        self.factories = [Wall, Wall, Fog, Glass, Floor, Key, Box, Door, *([Listed] if has_list else [])]

    def _gen_grid(self, width, height):
        self.rng, self.grid = random.Random(self._rand_float(0, 1)), Grid(width, height)
        for x, y in np.ndindex(width, height):
            if self.rng.random() < self.density:
                self.grid.set(x, y, self.rng.choice(self.factories)("red"))
        self.agent_pos, self.agent_dir = (self.rng.randrange(width), self.rng.randrange(height)), 0
        self.grid.set(*self.agent_pos, None)

    def step(self, action):
        if cell := self.rng.choice(self.grid.grid):
            cell.color = self.rng.choice(["blue", "yellow"])
        x, y = self.front_pos
        if 0 <= x < self.width and 0 <= y < self.height:
            return super().step(action)
        self.agent_dir = (self.agent_dir + 1) % 4
        return self.gen_obs(), 0, False, False, {}


class Blind(Cluttered):
    def gen_obs(self):
        observation = super().gen_obs()
        observation["image"][0] = 0
        return observation


class Mirrored(Cluttered):
    def gen_obs_grid(self, agent_view_size=None):
        grid, is_visible = super().gen_obs_grid(agent_view_size)
        return grid, is_visible[::-1]


HAS_FAST_VIEW = {Cluttered: True, Blind: True, Mirrored: False}


@pytest.fixture(autouse=True, scope="module")
def registered():
    for env_class in HAS_FAST_VIEW:
        gymnasium.register(f"{env_class.__name__}-v0", env_class)
    yield
    for env_class in HAS_FAST_VIEW:
        del gymnasium.registry[f"{env_class.__name__}-v0"]


def assert_equals_reference(env, task, seeds, view=None):
    actions = np.random.default_rng(0).choice([0, 1, 2, 2, 2, 3, 4, 5], (len(seeds), 1000))
    reference = make_batched_reference(task, seeds, Vocabulary(), view)
    assert compare_on_actions(env, reference, actions) is None
    assert not len(env.active)
    assert env.lengths.tolist() == reference.lengths.tolist()


def uses_fast_view(env):
    return "_FastView" in [base.__name__ for base in type(env.episodes[0].env.unwrapped).__mro__]


@settings(max_examples=60)
@given(
    st.integers(0, 2**32),
    st.fixed_dictionaries(
        {
            "width": st.integers(3, 12),
            "height": st.integers(3, 12),
            "view": st.sampled_from([3, 5, 7, 9]),
            "density": st.floats(0.1, 0.8),
            "sees_through_walls": st.booleans(),
            "has_list": st.booleans(),
        }
    ),
)
def test_a_random_grid_of_plugin_objects_gives_the_same_observations(seed, arguments):
    task, seeds = Task("Cluttered-v0", arguments), [seed, seed + 1]
    env = make_batched_reference(task, seeds, Vocabulary(), fast_view=True)
    assert_equals_reference(env, task, seeds)
    assert uses_fast_view(env)


@pytest.mark.parametrize("view", [None, "full"])
@pytest.mark.parametrize("env_class", HAS_FAST_VIEW)
def test_a_task_that_overrides_the_view_keeps_it(env_class, view):
    task = Task(f"{env_class.__name__}-v0")
    env = build_suite(task, range(3)).make_env(np.arange(3), view=view)
    assert_equals_reference(env, task, range(3), view)
    assert uses_fast_view(env) is HAS_FAST_VIEW[env_class]


def test_a_minigrid_with_another_view_disables_the_fast_view(monkeypatch):
    original = MiniGridEnv.get_view_exts
    monkeypatch.setattr(MiniGridEnv, "get_view_exts", lambda env, size: [edge + 1 for edge in original(env, size)])
    assert not has_exact_fast_view(Task("Cluttered-v0", {"width": 7}))
