"""Independent agents do not match, and disguised copies do. `make bench ARGS=similarity` measures many more."""

from dataclasses import replace
from functools import cache
from itertools import combinations

import numpy as np
import pytest
from checkpoints import DOORKEY
from copied_agents import ARRAY_WRAPPER, TABLE_ALGORITHMS, TAXI, make_copies, make_entry, solve_taxi, train_agent

from gridarena.evaluator.envs.outcomes import RUNNING
from gridarena.evaluator.envs.task import Task
from gridarena.evaluator.evaluation import create_setup, open_runner
from gridarena.evaluator.kernels.row_table import RowTable
from gridarena.evaluator.sandbox import Limits, get_shared_sandbox
from gridarena.evaluator.similarity.behaviour import Behaviour, Kind, summarise_outputs
from gridarena.evaluator.similarity.comparison import MAX_MATCHED_TEAMS, find_matches
from gridarena.evaluator.similarity.probes import ProbeSet, get_walk_count
from gridarena.evaluator.similarity.recording import record_behaviour
from gridarena.evaluator.suites import load_suite
from gridarena.plugins.options import Options
from gridarena.plugins.registry import get_registry

NETWORK_AGENT = """
import numpy as np

class Agent:
    weights = dict(np.load("weights.npz"))

    def act(self, observation):
        hidden = np.tanh(np.resize(INPUT, 160) @ self.weights["first"])
        output = hidden @ self.weights["second"]
        return OUTPUT
"""


@cache
def get_probes(env, view=None):
    task = Task(env)
    return ProbeSet.from_suite(load_suite(task, range(get_walk_count(load_suite(task, [0])))), view)


def record(env, entry, sandbox=None, limits=None):
    return Behaviour.from_bytes(record_behaviour(entry, get_probes(env), sandbox, limits or Limits())[0].to_bytes())


def record_source(env, directory, source, *data_paths, **arguments):
    (path := directory / "agent.py").write_text(source)
    return record(env, make_entry(path, *data_paths), **arguments)


def summarise(env, outputs):
    return summarise_outputs(get_probes(env), outputs, outputs)


def summarise_taxi_table(values):
    return summarise(TAXI, values[get_probes(TAXI).default_batch.parts[0]].astype(float))


def list_matches(*behaviours):
    return sorted(find_matches(behaviours, range(len(behaviours))))


@pytest.mark.parametrize(("env", "steps"), [(TAXI, 250_000), (DOORKEY, 400_000)])
def test_each_copy_matches_its_source_and_no_other_agent(tmp_path, env, steps):
    behaviours, names, rng = [], [], np.random.default_rng(0)
    for seed, algorithm in enumerate([TABLE_ALGORITHMS[0], *TABLE_ALGORITHMS[:2]], 2000):
        path = train_agent(tmp_path / f"{seed}.safetensors", env, algorithm, seed, steps)
        for name, entry in {"source": make_entry(path), **make_copies(path, tmp_path / str(seed), rng)}.items():
            behaviours.append(record(env, entry))
            names.append((seed, name))
    pairs = {(names[first], names[second]) for first, second in list_matches(*behaviours)}
    assert {(first, second) for first, second in pairs if first[0] != second[0]} == set()
    assert {second for first, second in pairs if first[1] == "source"} == {key for key in names if key[1] != "source"}
    assert find_matches(behaviours, [seed for seed, _ in names]) == {}


@pytest.mark.parametrize(
    ("agent", "env"), [("dqn", "CartPole-v1"), ("lstm", "Pendulum-v1"), ("lstm", "BabyAI-GoToLocal-v0")]
)
def test_copies_of_networks_match(tmp_path, agent, env):
    path = get_registry().get_agent(agent).weights[env]
    entries = [make_entry(path), *make_copies(path, tmp_path, np.random.default_rng(0)).values()]
    matches = list_matches(*(record(env, entry) for entry in entries))
    assert [second for first, second in matches if first == 0] == list(range(1, len(entries)))


@pytest.mark.parametrize(
    ("env", "features", "output"),
    [
        ("LunarLander-v3", "observation", "int(output[:4].argmax())"),
        ("MountainCarContinuous-v0", "(observation + [0.5, 0]) * [3, 30]", "np.tanh(output[:1] / 8)"),
        ("MiniGrid-Dynamic-Obstacles-6x6-v0", "observation['image'] - 1.5", "int(output[:3].argmax())"),
    ],
)
def test_programs_match_only_if_their_weights_do(tmp_path, env, features, output):
    source, behaviours = NETWORK_AGENT.replace("INPUT", features).replace("OUTPUT", output), []
    for seed, order in [(0, np.arange(32)), (0, np.arange(32)[::-1]), (1, np.arange(32))]:
        rng = np.random.default_rng(seed)
        first, second = rng.normal(size=(160, 32)) / 5, rng.normal(size=(32, 4))
        np.savez(tmp_path / "weights.npz", first=first[:, order], second=second[order])
        behaviours.append(record_source(env, tmp_path, source, tmp_path / "weights.npz"))
    assert list_matches(*behaviours) == [(0, 1)]


def test_converged_tables_and_their_actions_are_no_evidence(tmp_path):
    tables = [solve_taxi(0.9), solve_taxi(0.9), 3 * solve_taxi(0.987) + 1, *[solve_taxi(0.95, epsilon=0.2)] * 2]
    converged = list(map(summarise_taxi_table, tables))
    assert {behaviour.kind for behaviour in converged} == {Kind.CONVERGED}
    np.save(tmp_path / "table.npy", tables[0])
    optimal = [
        summarise_taxi_table(np.eye(6)[tables[0].argmax(axis=1)]),
        record_source(TAXI, tmp_path, ARRAY_WRAPPER, tmp_path / "table.npy"),
    ]
    assert {behaviour.kind for behaviour in optimal} == {Kind.FLAWLESS_ACTIONS}
    # Only the values of suboptimal actions are still wrong in these, so each takes the same actions as the others.
    is_suboptimal, rng = tables[0] < tables[0].max(axis=1, keepdims=True) - 1e-9, np.random.default_rng(0)
    unfinished = [summarise_taxi_table(tables[0] - is_suboptimal * rng.exponential(1, (500, 6))) for _ in range(2)]
    assert {behaviour.kind for behaviour in unfinished} == {Kind.SCORES}
    assert list_matches(*converged, *optimal, *unfinished) == []


def test_a_converged_table_of_a_stochastic_task_is_recognised():
    import gymnasium

    env, values = "FrozenLake-v1", np.zeros((16, 4))
    transitions = gymnasium.make(env).unwrapped.P
    for _ in range(200):
        for state, action in np.ndindex(values.shape):
            rows = transitions[state][action]
            values[state, action] = sum(
                p * (reward + 0.95 * values[to].max() * (not end)) for p, to, reward, end in rows
            )
    assert summarise(env, values[get_probes(env).default_batch.parts[0]]).kind is Kind.CONVERGED


@pytest.mark.parametrize(
    ("action", "kind"),
    [("0", Kind.TRIVIAL), ("np.random.randint(2)", Kind.TRIVIAL), ("int(observation[3] > 0)", Kind.ACTIONS)],
)
def test_trivial_agents_and_rules_without_parameters_never_match(tmp_path, action, kind):
    source = f"import numpy as np\nclass Agent:\n    def act(self, observation):\n        return {action}\n"
    behaviour = record_source("CartPole-v1", tmp_path, source)
    assert (behaviour.kind, list_matches(behaviour, behaviour)) == (kind, [])


def test_a_crowd_of_similar_linear_policies_has_no_match():
    states, rng = get_probes("CartPole-v1").default_batch.parts[0].astype(float), np.random.default_rng(0)
    logits = [states @ rng.normal([0.1, 0.3, 3, 1], 0.3) for _ in range(100)]
    assert list_matches(*(summarise("CartPole-v1", np.stack([-row, row], axis=1)) for row in logits)) == []


def test_a_mask_does_not_make_tables_alike():
    rng, is_masked = np.random.default_rng(0), solve_taxi(0.9) < solve_taxi(0.9).max(axis=1, keepdims=True) - 8
    first, second = (np.where(is_masked, -1e9, rng.normal(size=(500, 6))) for _ in range(2))
    assert list_matches(*map(summarise_taxi_table, [first, second, 2 * first])) == [(0, 2)]


def test_the_work_is_bounded_when_every_team_has_one_agent():
    behaviour = summarise_taxi_table(np.random.default_rng(0).normal(size=(500, 6)))
    assert list_matches(*[behaviour] * 5) == list(combinations(range(5), 2))
    assert len(list_matches(*[behaviour] * 120)) <= 120 * MAX_MATCHED_TEAMS


@pytest.mark.parametrize(("failure", "min_known", "max_known"), [("1 / 0", 380, 399), ("os._exit(1)", 1, 399)])
def test_a_failure_loses_only_the_affected_probes(tmp_path, failure, min_known, max_known):
    state = get_probes(TAXI).default_batch.parts[0][200]
    action = f"{failure} if state == {state} else state % 6"
    source = f"import os\nclass Agent:\n    def act(self, state):\n        return {action}"
    behaviour = record_source(TAXI, tmp_path, source, sandbox=get_shared_sandbox())
    assert min_known <= (behaviour.actions >= 0).sum() <= max_known


def test_most_probes_are_away_from_an_optimal_agents_trajectories():
    probes, path = get_probes(DOORKEY), get_registry().get_agent("tabular").weights[DOORKEY]
    with open_runner(make_entry(path), None, "cpu", Limits()) as (runner, spec):
        policy, visited = runner.load(spec, create_setup(probes.suite, Options())), set()
        env = probes.suite.make_env(np.arange(len(probes.suite.seeds)))
        parts = env.reset()
        while len(env.active):
            visited |= set(map(bytes, parts[0]))
            batch = replace(probes.default_batch, parts=parts, episode=env.active, first=env.active < 0)
            parts = env.step(policy.act(batch).argmax(axis=1))[0]
    assert env.returns.mean() > 0.96
    assert np.mean([bytes(image) in visited for image in probes.default_batch.parts[0]]) < 0.5


def test_optimal_values_for_the_full_view_are_recognised_as_converged():
    probes = get_probes(DOORKEY, "full")
    env = probes.suite.make_env(np.arange(len(probes.suite.seeds)), view="full")
    states, actions, edges, expanded_count = RowTable(env.initial_keys.shape[1]), np.arange(7), [], 0
    states.add_rows(env.initial_keys)
    while expanded_count < states.count:
        keys, expanded_count = states.rows[expanded_count : states.count], states.count
        step = env.get_transitions(keys.repeat(7, axis=0), np.tile(actions, len(keys)))
        targets, is_running = np.full(len(step.states), -1), step.outcomes == RUNNING
        targets[is_running] = states.add_rows(step.states[is_running])[0]
        edges.append(targets.reshape(-1, 7))
    targets = np.concatenate(edges)
    values = np.zeros(targets.shape)
    for _ in range(40):
        values = np.where(targets < 0, 1, 0.95 * values.max(axis=1)[targets])
    rows = {bytes(image): row for row, image in enumerate(env.observe_states(states.rows[: states.count])[0])}
    outputs = values[[rows[bytes(image)] for image in probes.default_batch.parts[0]]]
    assert summarise_outputs(probes, outputs, outputs).kind is Kind.CONVERGED
