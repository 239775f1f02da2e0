"""What counts as success, and which returns are possible, once a task has been changed."""

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.wrappers import TransformAction, TransformReward
from minigrid.core.grid import Grid
from minigrid.core.world_object import Goal, Lava
from minigrid.envs import EmptyEnv
from reference_loop import CONTROLLERS

import gridarena
from gridarena.evaluator import suites
from gridarena.evaluator.envs import suite as suite_module
from gridarena.evaluator.envs.minigrid.search import BreadthFirstSearch
from gridarena.evaluator.envs.outcomes import SUCCESS
from gridarena.evaluator.envs.reference import has_success_criterion
from gridarena.evaluator.envs.task import Task
from gridarena.evaluator.suites import load_suite, unpack_suite
from gridarena.plugins.errors import TaskError
from gridarena.plugins.registry import get_registry

FORWARD = 2


@pytest.fixture
def register_plugin_task(monkeypatch):
    def register_task(make):
        monkeypatch.setitem(get_registry().environments, "Own-v0", gridarena.EnvironmentSpec("Own-v0", make))
        return "Own-v0"

    return register_task


class Corridor(EmptyEnv):
    """Two steps forward reach `end`."""

    def __init__(self, end, step_reward=0.0, info=None):
        super().__init__(size=5, max_steps=6)
        self.end, self.step_reward, self.info = end, step_reward, info or {}

    def _gen_grid(self, width, height):
        self.grid = Grid(width, height)
        self.grid.wall_rect(0, 0, width, height)
        if self.end:
            self.put_obj(Goal(), 3, 3)
            self.put_obj(self.end(), 3, 1)
        self.agent_pos, self.agent_dir = (1, 1), 0

    def step(self, action):
        observation, reward, terminated, truncated, _ = super().step(action)
        return observation, reward + self.step_reward, terminated, truncated, self.info


@pytest.mark.parametrize(
    ("kwargs", "outcome"),
    [
        ({"max_episode_steps": 200}, "finished"),
        ({"sutton_barto_reward": True}, "finished"),
        ({"wrappers": [{"name": "ClipReward", "min_reward": 0, "max_reward": 0.5}]}, "finished"),
        ({"wrappers": [{"name": "TimeLimit", "max_episode_steps": 50}]}, "finished"),
        ({"max_episode_steps": 200, "success_threshold": 195}, "success"),
        ({"sutton_barto_reward": True, "success_threshold": 0}, "success"),
        ({"max_episode_steps": 50, "wrappers": ["FlattenObservation"], "success_threshold": 51}, "timeout"),
        ({"max_episode_steps": 500, "sutton_barto_reward": False}, "success"),
        ({"wrappers": ["FlattenObservation"]}, "success"),
    ],
    ids=str,
)
def test_the_registered_threshold_holds_only_for_the_registered_task(kwargs, outcome):
    result = gridarena.evaluate(CONTROLLERS["CartPole-v1"], "CartPole-v1", range(3), env_kwargs=kwargs)
    assert result.outcomes == {outcome: 3}
    assert has_success_criterion(load_suite(Task("CartPole-v1", kwargs), [0])) == (outcome != "finished")


@pytest.mark.parametrize(
    ("env", "kwargs", "outcome"),
    [
        ("MountainCar-v0", {"max_episode_steps": 300}, "success"),
        ("MountainCar-v0", {"success_threshold": -50}, "failure"),
        ("FrozenLake-v1", {"desc": ["SG"], "is_slippery": False}, "success"),
        ("FrozenLake-v1", {"desc": ["SH", "FG"], "is_slippery": False, "reward_schedule": [1, 1, 0]}, "finished"),
    ],
)
def test_reaching_a_goal_stays_a_success_when_the_task_is_changed(env, kwargs, outcome):
    act = CONTROLLERS.get(env, lambda _: 2)
    assert gridarena.evaluate(act, env, range(3), env_kwargs=kwargs).outcomes == {outcome: 3}


def test_a_plugin_task_does_not_inherit_the_threshold_of_the_task_that_it_wraps(register_plugin_task):
    name = register_plugin_task(lambda: TransformReward(gymnasium.make("CartPole-v1"), lambda reward: reward / 10))
    assert gridarena.evaluate(CONTROLLERS["CartPole-v1"], name, [0]).outcomes == {"finished": 1}


def test_an_exact_score_rejects_a_threshold_that_a_timeout_reaches():
    with pytest.raises(TaskError, match="success_threshold=0"):
        load_suite(Task("FrozenLake-v1", {"success_threshold": 0}), "all")


def test_a_suite_that_was_cached_in_format_1_is_not_used(tmp_path, monkeypatch):
    monkeypatch.setenv("GRIDARENA_CACHE", str(tmp_path))
    task = Task("CartPole-v1", {"max_episode_steps": 200})
    with monkeypatch.context() as patch:
        patch.setattr("gridarena.evaluator.envs.gymnasium.generation.get_reward_threshold", lambda *_: 475.0)
        for module in (suites, suite_module):
            patch.setattr(module, "FORMAT", 1)
        assert load_suite(task, [0]).reward_threshold == 475
    assert len(list(tmp_path.glob("suites/*"))) == 1
    assert load_suite(task, [0]).reward_threshold is None


@pytest.mark.parametrize(
    ("corridor", "kwargs", "outcome", "mean_return"),
    [
        (lambda: Corridor(Lava, 0.01), {}, "lava", 0.02),
        (lambda: Corridor(Goal, -1), {}, "success", -1.3),
        (lambda: Corridor(Goal, -1), {"success_threshold": 0}, "failure", -1.3),
        (lambda: Corridor(Goal, info={"is_success": False}), {}, "failure", 0.7),
        (lambda: Corridor(None, 1), {}, "finished", 6),
        (lambda: Corridor(None, 1), {"success_threshold": 6}, "success", 6),
        (lambda: Corridor(None, info={"is_success": True}), {}, "success", 0),
    ],
)
def test_a_minigrid_outcome_comes_from_the_state(register_plugin_task, corridor, kwargs, outcome, mean_return):
    name = register_plugin_task(corridor)
    result = gridarena.evaluate(lambda _: FORWARD, name, range(10), env_kwargs=kwargs)
    assert (result.outcomes, result.mean_return) == ({outcome: 10}, pytest.approx(mean_return))
    suite = unpack_suite(load_suite(Task(name, kwargs), [0]).to_bytes())
    assert (suite.return_bounds, has_success_criterion(suite)) == ((None, None), outcome != "finished")


def run_episodes(suite, actions):
    env = suite.make_env(np.arange(len(suite.seeds)))
    env.reset()
    while len(env.active):
        env.step(actions[env.active, env.step_count])
    return env


@pytest.mark.parametrize(
    "env",
    [
        *("MiniGrid-Fetch-5x5-N2-v0", "MiniGrid-GoToDoor-5x5-v0", "MiniGrid-GoToObject-6x6-N2-v1"),
        *("MiniGrid-MemoryS7-v0", "MiniGrid-PutNear-6x6-N2-v1", "MiniGrid-RedBlueDoors-6x6-v0", "MiniGrid-Unlock-v0"),
        *("MiniGrid-KeyCorridorS3R1-v0", "MiniGrid-UnlockPickup-v0", "MiniGrid-ObstructedMaze-1Dl-v0"),
        *("MiniGrid-LavaGapS5-v0", "MiniGrid-Dynamic-Obstacles-5x5-v0", "BabyAI-GoToRedBall-v0"),
    ],
)
def test_outcomes_do_not_depend_on_reward_or_action_wrappers(register_plugin_task, env):
    """Half of the episodes follow a shortest solution, and the others are random."""
    spec, seeds = gymnasium.spec(env), range(16)
    original = load_suite(Task(env, {"max_steps": 60}), seeds)
    actions = np.random.default_rng(0).integers(original.spaces.action_count, size=(len(seeds), 60))
    if "Obstacles" in env:
        actions[:8, :5] = FORWARD, FORWARD, 1, FORWARD, FORWARD
    else:
        states = original.initial_states.take(original.initial_states.state_indices[:8])
        for row, state in enumerate(states):
            solution = (
                BreadthFirstSearch(original.initial_states.params, len(state), 1 << 18).find_shortest_solution(state)
                or []
            )
            actions[row, : len(solution)] = solution

    class Negated(load_env_creator(spec.entry_point)):
        def step(self, action):
            observation, reward, *rest = super().step(action)
            return observation, 0.01 - reward, *rest

    def make():
        env = Negated(**spec.kwargs, max_steps=60)
        return TransformAction(env, lambda action: env.action_space.n - 1 - action, None)

    changed = load_suite(Task(register_plugin_task(make)), seeds)
    expected, actual = (
        run_episodes(original, actions),
        run_episodes(changed, original.spaces.action_count - 1 - actions),
    )
    assert actual.outcomes.tolist() == expected.outcomes.tolist()
    assert 0 < (expected.outcomes == SUCCESS).sum() < len(seeds)


def test_minigrid_bounds_are_known_only_with_minigrids_own_rewards(register_plugin_task, monkeypatch):
    class OtherLayout(EmptyEnv):
        _gen_grid = EmptyEnv._gen_grid

    class OtherReward(EmptyEnv):
        def _reward(self):
            return 10

    for make, bounds in [
        (OtherLayout, (0, 1)),
        (OtherReward, (None, None)),
        (lambda: TransformReward(EmptyEnv(), lambda reward: 10 * reward), (None, None)),
        (lambda: gymnasium.make("MiniGrid-Dynamic-Obstacles-5x5-v0"), (-1, 1)),
    ]:
        assert load_suite(Task(register_plugin_task(make)), [0]).return_bounds == bounds
    monkeypatch.setitem(gymnasium.registry, "Other-v0", EnvSpec("Other-v0", OtherReward))
    assert load_suite(Task("Other-v0"), [0]).return_bounds == (None, None)


@pytest.mark.parametrize(
    ("env", "kwargs", "highest"),
    [
        ("CliffWalking-v1", {"max_episode_steps": 200}, -13),
        ("CliffWalking-v1", {"max_episode_steps": 5}, -5),
        ("FrozenLake-v1", {}, 1),
        ("Taxi-v4", {}, 15),
        ("FrozenLake-v1", {"reward_schedule": [1, 0, 0.5]}, None),
    ],
)
def test_the_upper_bound_of_a_tabular_task_is_its_best_episode(env, kwargs, highest):
    assert load_suite(Task(env, kwargs), [0]).return_bounds[1] == highest


def test_the_interval_of_the_optimal_cliff_walker_ends_at_the_best_return():
    def act(state):
        return 0 if state == 36 else 2 if state == 35 else 1

    result = gridarena.evaluate(act, "CliffWalking-v1", range(100), env_kwargs={"max_episode_steps": 200})
    assert result.mean_return == result.ci95[1] == -13
