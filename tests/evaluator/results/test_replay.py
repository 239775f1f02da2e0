import gymnasium
import numpy as np
import pytest
from faulty_planners import GOAL, GridState, drop_key, evaluate_planner, make_fetch_rule, plan_action, replace_action
from hypothesis import given, settings
from hypothesis import strategies as st
from minigrid.core.actions import Actions
from minigrid.wrappers import FullyObsWrapper
from PIL import Image

import gridarena
from gridarena.evaluator import evaluation
from gridarena.evaluator.envs.task import Task
from gridarena.evaluator.evaluate import evaluate_locally
from gridarena.evaluator.suites import load_suite

LAVA_GAP = "MiniGrid-LavaGapS5-v0"


class ScriptedAgent:
    def __init__(self, opening, loop):
        self.opening, self.loop = opening, loop

    def reset(self):
        self.left = self.opening + self.loop * 100

    def act(self, observation):
        return self.left.pop(0)


def count_steps_to_goal(observation):
    scene = GridState(observation["image"], "")
    return len(scene.find_path(scene.kinds == GOAL, Actions.forward))


@settings(max_examples=40)
@given(st.integers(0, 3), st.integers(0, 8), st.lists(st.integers(0, 3), max_size=3))
def test_the_first_wrong_step_is_the_first_that_brings_the_goal_no_closer(seed, optimal_steps, mistakes):
    env = FullyObsWrapper(gymnasium.make(LAVA_GAP))
    scene = GridState((observation := env.reset(seed=seed)[0])["image"], "")
    best = scene.find_path(scene.kinds == GOAL, Actions.forward)
    replay = gridarena.evaluate(ScriptedAgent(best[:optimal_steps] + mistakes, [0]), LAVA_GAP, range(4)).replay(seed)
    wrong = None
    for step, action in enumerate(replay.actions, 1):
        observation, reward, ended, *_ = env.step(action)
        if not reward and (ended or count_steps_to_goal(observation) != len(best) - step):
            wrong = step
            break
    assert replay.first_wrong_step == wrong
    solved, shared = replay.solver_actions, (wrong or len(best) + 1) - 1
    assert (len(solved), solved[:shared].tolist()) == (len(best), replay.actions[:shared].tolist())
    env.reset(seed=seed)
    assert [env.step(action)[1] for action in solved][-1] > 0


@pytest.mark.parametrize("env", ["MiniGrid-DoorKey-8x8-v0", "BabyAI-GoToLocalS6N3-v0"])
def test_the_solvers_episode_wins_on_the_reference_environment(env):
    result = gridarena.evaluate("random", env, range(3))
    for seed in range(3):
        reference_env = gymnasium.make(env)
        reference_env.reset(seed=seed)
        rewards = [reference_env.step(action)[1] for action in result.replay(seed).solver_actions]
        assert rewards[-1] == result.episodes.suite.family.compute_optimal_returns(result.episodes.suite)[seed]


@pytest.mark.parametrize(
    ("opening", "loop", "expected"),
    [
        ([], [0], (1, 4)),
        ([2, 2], [0, 1], (3, 2)),
        ([2], [2], (6, 1)),
        ([6, 6, 6], [2, 1], (4, 8)),
    ],
)
def test_a_loop_begins_where_a_state_first_comes_again(opening, loop, expected):
    assert gridarena.evaluate(ScriptedAgent(opening, loop * 3), "MiniGrid-Empty-8x8-v0", [0]).replay().loop == expected


def test_a_random_agent_has_no_loop():
    result = gridarena.evaluate("random", "MiniGrid-DoorKey-6x6-v0", range(40))
    assert {result.replay(seed).loop for seed in range(40)} == {None}


def test_cycle_detection_does_not_change_a_replay():
    truncated, complete = (evaluate_planner(drop_key, is_memoizable=is_memoizable) for is_memoizable in (True, False))
    assert (truncated.outcomes, complete.outcomes) == ({"loop": 30}, {"timeout": 30})
    for seed in range(30):
        first, second = truncated.replay(seed), complete.replay(seed)
        assert first.loop == second.loop == (first.actions.tolist().index(Actions.pickup) + 1, 2)
        np.testing.assert_array_equal(first.scores, second.scores)
        np.testing.assert_array_equal(first.scores.argmax(axis=1), first.actions)


@pytest.fixture(scope="module")
def stuck():
    return evaluate_planner(replace_action(Actions.toggle, Actions.done)).replay(3)


def test_a_gif_shows_one_period_of_a_loop(stuck, tmp_path):
    stuck.save_gif(tmp_path / "stuck.gif")
    with Image.open(tmp_path / "stuck.gif") as gif:
        assert gif.n_frames == 1 + max(stuck.loop.last_step, len(stuck.solver_actions)) < 30


def test_a_gif_shows_the_solver_only_beside_a_suboptimal_episode(stuck, tmp_path):
    perfect = evaluate_planner(plan_action, LAVA_GAP).replay()
    stuck.save_gif(tmp_path / "stuck.gif")
    perfect.save_gif(str(tmp_path / "perfect.gif"))
    with Image.open(tmp_path / "stuck.gif") as pair, Image.open(tmp_path / "perfect.gif") as alone:
        assert (alone.n_frames, 2 * alone.width) == (1 + perfect.episode.steps, pair.width)


def test_an_unwritable_gif_path_is_reported(stuck, tmp_path):
    with pytest.raises(gridarena.GridArenaError, match="cannot be written"):
        stuck.save_gif(tmp_path / "missing" / "stuck.gif")


def test_a_task_with_random_steps_has_no_solver():
    replay = gridarena.evaluate("random", "MiniGrid-Dynamic-Obstacles-5x5-v0", range(5)).replay()
    assert (replay.solver_actions, replay.first_wrong_step, replay.remarks) == (None, None, [])


def test_a_seed_without_a_recording_is_rejected():
    result = evaluate_planner(make_fetch_rule(reads_mission=True), "MiniGrid-Fetch-5x5-N2-v0", [5, 9])
    assert result.replay(9).episode == result.episodes[1]
    with pytest.raises(gridarena.GridArenaError, match="not among those that were evaluated"):
        result.replay(1)
    entry, suite = evaluation.Entry({}, "random"), load_suite(Task(LAVA_GAP), range(9))
    with pytest.raises(gridarena.GridArenaError, match="Evaluate it alone"):
        evaluate_locally(entry, suite, rules=evaluation.Rules(recorded_seeds=3)).replay(8)
