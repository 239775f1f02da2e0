import gymnasium
import numpy as np
import pytest
from checkpoints import DOORKEY

from gridarena.evaluator.envs.minigrid.replay import replay_episode
from gridarena.evaluator.envs.minigrid.search import BreadthFirstSearch
from gridarena.evaluator.envs.minigrid.solver import compute_optimal_returns
from gridarena.evaluator.envs.task import Task
from gridarena.evaluator.suites import build_suite, load_suite


def test_the_optimal_return_of_doorkey_6x6():
    suite = load_suite(Task(DOORKEY), range(12_000))
    _, seed_indices = np.unique(suite.initial_states.state_indices, return_index=True)
    assert len(seed_indices) == 816
    # The wall is at x = 2 or 3 with equal probability, and initial states with the same wall are equally likely.
    walls = np.array(
        [np.argwhere(replay_episode(suite, index, b"").frames[0].grid[..., 0] == 4)[0, 0] for index in seed_indices]
    )
    optimal = compute_optimal_returns(suite)[seed_indices]
    assert round((optimal[walls == 2].mean() + optimal[walls == 3].mean()) / 2, 5) == 0.96931


@pytest.mark.parametrize(
    "name",
    [
        *(
            f"MiniGrid-{name}"
            for name in ("UnlockPickup-v0", "PutNear-6x6-N2-v1", "RedBlueDoors-6x6-v0", "MemoryS7-v0")
        ),
        *(f"BabyAI-{name}" for name in ("GoToLocal-v0", "PutNextS5N2Carrying-v1", "OpenDoorsOrderN2-v0")),
    ],
)
def test_the_reference_gives_the_solvers_return_for_its_actions(name):
    suite, env = build_suite(Task(name), range(5)), gymnasium.make(name)
    search = BreadthFirstSearch(suite.initial_states.params, suite.initial_states.state_bytes, 1 << 18)
    for seed, optimal in enumerate(compute_optimal_returns(suite)):
        env.reset(seed=seed)
        solution = search.find_shortest_solution(
            suite.initial_states.take(suite.initial_states.state_indices[[seed]])[0]
        )
        assert sum(env.step(action)[1] for action in solution) == optimal > 0


@pytest.mark.parametrize(("max_steps", "optimal"), [(4, 0), (5, 1 - 0.9)])
def test_the_step_limit_counts(max_steps, optimal):
    assert compute_optimal_returns(build_suite(Task("MiniGrid-Empty-5x5-v0", {"max_steps": max_steps}), [0])) == [
        optimal
    ]


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("BabyAI-BossLevel-v0", "large"),
        ("MiniGrid-Dynamic-Obstacles-5x5-v0", "random"),
        ("MiniGrid-Playground-v0", "large"),
    ],
)
def test_an_unsolved_suite_has_a_reason(name, reason):
    suite = build_suite(Task(name), range(3))
    assert compute_optimal_returns(suite) is None
    assert reason in suite.family.get_unsolved_reason(suite)
