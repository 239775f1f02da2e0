"""Q-tables as dicts, each against the loop that looks them up."""

import os
import pickle
from collections import defaultdict
from functools import partial
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from reference_loop import get_steps_and_returns, run_gymnasium_loop

import gridarena
from gridarena.plugins.errors import AgentError, CheckpointError

LAKE, BLACKJACK, SEEDS = "FrozenLake-v1", "Blackjack-v1", range(30)
VALUES = np.eye(4)[[0, 3, 3, 3, 0, 0, 0, 0, 3, 1, 0, 0, 0, 2, 1, 0]] - 2
ROWS = dict(enumerate(VALUES))
PARTIAL_ROWS = {state: row for state, row in ROWS.items() if row.argmax()}
"""It lacks the states whose best action is 0, including the initial one."""


def create_row():
    return np.arange(4.0)


def evaluate_table(directory, table, env=LAKE, save=pickle.dump):
    with (path := directory / "q.pkl").open("wb") as file:
        save(table, file)
    return get_steps_and_returns(gridarena.evaluate(path, env, SEEDS, env_kwargs={"max_episode_steps": 100}))


TABLES = {
    "arrays": ROWS,
    "lists": {np.int64(state): list(row) for state, row in ROWS.items()},
    "nested dicts": {state: dict(enumerate(row.tolist())) for state, row in ROWS.items()},
    "pairs": dict(np.ndenumerate(VALUES)),
    "factory of rows": defaultdict(partial(np.zeros, 4), PARTIAL_ROWS),
    "factory of values": defaultdict(float, {(state, row.argmax()): 0.5 for state, row in PARTIAL_ROWS.items()}),
    "untouched row": PARTIAL_ROWS | {15: np.ones(4)},
    "checkpoint": {"q_table": ROWS, "epsilon": 0.1, "episode_rewards": [1.0] * 99},
    "attribute": SimpleNamespace(Q=ROWS, n_states=16, actions=[0, 1, 2, 3], env=gymnasium.make(LAKE), alpha=0.1),
    "array attribute": SimpleNamespace(q_values=VALUES, training_error=[0.5]),
}


@pytest.fixture(scope="module")
def expected():
    episodes = run_gymnasium_loop(LAKE, lambda state: int(VALUES[state].argmax()), SEEDS)
    assert any(total for _, total in episodes)
    return episodes


@pytest.mark.parametrize("name", TABLES)
def test_table_equals_a_plain_loop(tmp_path, expected, name):
    assert evaluate_table(tmp_path, TABLES[name]) == expected


@pytest.mark.parametrize("save", [partial(pickle.dump, protocol=2), lambda table, file: np.save(file, table)])
def test_other_ways_to_save_a_dict(tmp_path, expected, save):
    assert evaluate_table(tmp_path, TABLES["lists"], save=save) == evaluate_table(tmp_path, ROWS, save=save) == expected


def test_tuple_keys_are_blackjacks_observations(tmp_path):
    rng = np.random.default_rng(0)
    table = {(total, np.int64(card), bool(ace)): rng.random(2) for total, card, ace in np.ndindex(32, 11, 2)}
    expected = run_gymnasium_loop(BLACKJACK, lambda state: int(table[state].argmax()), SEEDS)
    assert evaluate_table(tmp_path, table, BLACKJACK) == expected
    with pytest.raises(CheckpointError, match="does not map the observations"):
        evaluate_table(tmp_path, {(card, total, ace): row for (total, card, ace), row in table.items()}, BLACKJACK)


def test_function_of_a_tuple_of_states_is_exported_as_a_table(tmp_path):
    def choose_action(observation):
        total, card, has_ace = observation
        return int(total < 12 + card // 2 + 3 * has_ace)

    path = gridarena.export(choose_action, tmp_path / "agent.npy", env=BLACKJACK)
    expected = run_gymnasium_loop(BLACKJACK, choose_action, SEEDS)
    assert get_steps_and_returns(gridarena.evaluate(path, BLACKJACK, SEEDS)) == expected


@pytest.mark.parametrize(
    "table",
    [
        PARTIAL_ROWS,
        defaultdict(create_row, PARTIAL_ROWS),
        defaultdict(partial(np.full, 4, [0, 1, 2, 3]), PARTIAL_ROWS),
        dict(list(TABLES["pairs"].items())[1:]),
    ],
    ids=["dict", "unknown factory", "unequal factory", "pairs"],
)
def test_missing_state_without_evidence_fails_the_run(tmp_path, table):
    with pytest.raises(AgentError, match="lacks values for the state 0"):
        evaluate_table(tmp_path, table)


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ({divmod(state, 4): row for state, row in ROWS.items()}, "does not map"),
        ({divmod(state, 4): 0.5 for state in ROWS}, "does not map"),
        (ROWS | {16: VALUES[0]}, "does not map"),
        ({state: {3: 0.0, 2: 0.0, 1: 0.0, 0: 0.0} for state in ROWS}, "does not map"),
        (SimpleNamespace(q1=ROWS, q2=ROWS), "pickled SimpleNamespace"),
        (SimpleNamespace(visits=ROWS), "pickled SimpleNamespace"),
        (SimpleNamespace(q=ROWS, state_offset=1), "state_offset"),
        (SimpleNamespace(q=ROWS, actions=[3, 2, 1, 0]), "actions"),
        (SimpleNamespace(q=ROWS, n_states=48), "48 states"),
    ],
)
def test_table_with_another_meaning_is_rejected(tmp_path, table, cause):
    with pytest.raises(CheckpointError, match=cause):
        evaluate_table(tmp_path, table)


def test_nothing_in_the_pickle_is_run(tmp_path, expected):
    class Optimiser:
        def __reduce__(self):
            return os.abort, ()

    assert evaluate_table(tmp_path, SimpleNamespace(q=ROWS, optimizer=Optimiser())) == expected
