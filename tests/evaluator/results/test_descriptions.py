"""The stages and endings of Gymnasium's tasks, each compared with a plain loop that derives them by other means."""

import math
from collections import Counter
from dataclasses import replace
from functools import partial

import courier_plugin
import gymnasium
import numpy as np
import pytest
from gymnasium.envs.box2d.bipedal_walker import BipedalWalkerHeuristics
from PIL import Image
from reference_loop import (
    CONTROLLERS,
    FunctionAgent,
    compute_optimal_actions,
    control_lander,
    get_steps_and_returns,
    record_transitions,
)

import gridarena
from gridarena.evaluator.results import stages
from gridarena.plugins.registry import get_registry

NEVER_PICKED_UP = "never picked up the passenger"
NEVER_DELIVERED = "picked up the passenger, but never delivered the passenger"


def evaluate(act, env_id, seed_count=5, **kwargs):
    return gridarena.evaluate(FunctionAgent(act), env_id, range(seed_count), env_kwargs=kwargs)


def list_groups(result):
    return [(group.stage, group.endings) for group in result.diagnosis.groups]


def make_noisy_table(actions, action_count, noise):
    rng = np.random.default_rng(0)
    table = np.where(rng.random(len(actions)) < noise, rng.integers(action_count, size=len(actions)), actions).tolist()
    return lambda observation: table[observation]


def classify_taxi(env, transitions):
    if transitions[-1].reward == 20:
        return None
    is_aboard = any(list(env.decode(transition.observation))[2] == 4 for transition in transitions)
    return NEVER_DELIVERED if is_aboard else NEVER_PICKED_UP


def classify_lake(env, transitions):
    letter = env.desc[divmod(env.s, env.ncol)]
    return {b"G": None, b"H": "fell into a hole"}.get(letter, "stayed on the ice until the time limit")


def classify_cart_pole(env, transitions):
    if len(transitions) >= 475:
        return None
    return "ended when the cart left the track" if abs(env.state[0]) > 2.4 else "ended when the pole fell"


def classify_mountain_car(env, transitions):
    if transitions[-1].terminated:
        return None
    if max(transition.observation[0] for transition in transitions) < 0:
        return "never climbed halfway up the right hill"
    return "climbed halfway up the right hill, but never reached the flag"


def classify_acrobot(env, transitions):
    if transitions[-1].terminated:
        return None
    angles = [(math.atan2(s1, c1), math.atan2(s2, c2)) for c1, s1, c2, s2, *_ in (t.observation for t in transitions)]
    if all(math.cos(first) + math.cos(first + second) >= 0 for first, second in angles):
        return "never swung the tip above the pivot"
    return "swung the tip above the pivot, but never swung it above the line"


def classify_lander(env, transitions):
    _, observation, reward, terminated, _ = transitions[-1]
    if sum(transition.reward for transition in transitions) >= 200:
        return None
    if not terminated:
        is_down = observation[6:].any()
        return (
            "touched down, but had not come to rest at the time limit"
            if is_down
            else "kept flying until the time limit"
        )
    if reward == 100:
        return "landed, but with a return below 200"
    return "flew out of bounds" if abs(observation[0]) >= 1 else "crashed"


def classify_walker(env, transitions):
    return "fell over" if transitions[-1].reward == -100 else "stayed up until the time limit, short of the end"


def balance_while_drifting(observation):
    return int(observation[2] + 0.3 * observation[3] > 0.04)


def hover(observation):
    return control_lander(observation - np.array([0, 0.8, 0, 0, 0, 0, 0, 0]))


def land_beside_the_pad(observation):
    return control_lander(observation - np.array([0.35, 0, 0, 0, 0, 0, 0, 0]))


TAXI = make_noisy_table(compute_optimal_actions("Taxi-v4"), 6, 0.15)
LAKE = make_noisy_table(compute_optimal_actions("FrozenLake-v1"), 4, 0.1)


@pytest.mark.parametrize(
    ("env_id", "kwargs", "agents", "seed_count", "classify", "stage_count"),
    [
        ("Taxi-v4", {}, [TAXI], 30, classify_taxi, 2),
        ("Taxi-v4", {"fickle_passenger": True, "is_rainy": True}, [TAXI], 8, classify_taxi, 2),
        ("FrozenLake-v1", {"max_episode_steps": 30}, [LAKE], 30, classify_lake, 2),
        ("CartPole-v1", {}, [balance_while_drifting, lambda _: 0], 6, classify_cart_pole, 2),
        (
            "MountainCar-v0",
            {"max_episode_steps": 113},
            [CONTROLLERS["MountainCar-v0"], lambda _: 1],
            4,
            classify_mountain_car,
            2,
        ),
        (
            "MountainCarContinuous-v0",
            {"max_episode_steps": 70},
            [CONTROLLERS["MountainCarContinuous-v0"], lambda _: np.zeros(1, np.float32)],
            6,
            classify_mountain_car,
            2,
        ),
        ("Acrobot-v1", {"max_episode_steps": 60}, [CONTROLLERS["Acrobot-v1"]], 12, classify_acrobot, 2),
        (
            "LunarLander-v3",
            {},
            [lambda _: 0, lambda _: 2, hover, land_beside_the_pad],
            5,
            classify_lander,
            4,
        ),
        (
            "LunarLander-v3",
            {"max_episode_steps": 175, "success_threshold": 200},
            [control_lander],
            4,
            classify_lander,
            1,
        ),
        (
            "BipedalWalker-v3",
            {"max_episode_steps": 110, "success_threshold": 300},
            [lambda _: np.zeros(4, np.float32), lambda _: np.ones(4, np.float32), lambda _: -np.ones(4, np.float32)],
            2,
            classify_walker,
            2,
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_failures_are_grouped_as_in_a_plain_loop(env_id, kwargs, agents, seed_count, classify, stage_count):
    observed_stages = set()
    for act in agents:
        expected = []
        for seed in range(seed_count):
            env = gymnasium.make(env_id, **{key: value for key, value in kwargs.items() if key != "success_threshold"})
            expected.append(classify(env.unwrapped, record_transitions(env, act, seed)))
        result = evaluate(act, env_id, seed_count, **kwargs)
        assert result.diagnosis.warnings == []
        assert {group.stage: group.count for group in result.diagnosis.groups} == Counter(filter(None, expected))
        for group in result.diagnosis.groups:
            assert sum(group.endings.values()) == group.count
            assert expected[group.example_seed] == group.stage
            assert f"It {group.stage}" in repr(result.replay(group.example_seed))
        observed_stages.update(filter(None, expected))
    assert len(observed_stages) == stage_count


def test_a_walker_that_finishes_below_the_threshold_is_not_said_to_have_fallen():
    class Walker:
        def reset(self):
            self.controller = BipedalWalkerHeuristics()

        def act(self, observation):
            return self.controller.step_heuristic(observation).astype(np.float32)

    walker, env = Walker(), gymnasium.make("BipedalWalker-v3", max_episode_steps=2000)
    walker.reset()
    last = record_transitions(env, walker.act, 0)[-1]
    assert last.terminated and last.reward > -100
    kwargs = {"success_threshold": 400, "max_episode_steps": 2000}
    result = gridarena.evaluate(walker, "BipedalWalker-v3", [0], env_kwargs=kwargs)
    assert result.diagnosis.groups[0].stage == "reached the end of the course, but with a return below 400"


@pytest.mark.parametrize(
    ("env_id", "kwargs", "act", "group"),
    [
        ("Taxi-v4", {}, lambda _: 1, (NEVER_PICKED_UP, "kept choosing north")),
        ("Taxi-v4", {}, lambda _: 5, (NEVER_PICKED_UP, "kept attempting illegal drop-offs")),
        ("Taxi-v4", {}, lambda state: int(state >= 100), (NEVER_PICKED_UP, "kept alternating between south and north")),
        (
            "Taxi-v4",
            {"wrappers": [{"name": "ClipReward", "min_reward": -1, "max_reward": 1}, "FlattenObservation"]},
            lambda _: 5,
            (NEVER_PICKED_UP, "kept attempting illegal drop-offs"),
        ),
        (
            "CliffWalking-v1",
            {"max_episode_steps": 30},
            lambda _: 1,
            ("never reached the goal", "kept falling off the cliff"),
        ),
        ("CliffWalking-v1", {"max_episode_steps": 30}, lambda _: 0, ("never reached the goal", "kept choosing up")),
        (
            "FrozenLake-v1",
            {"is_slippery": False},
            lambda _: 2,
            ("stayed on the ice until the time limit", "kept choosing right"),
        ),
        ("FrozenLake-v1", {"is_slippery": False}, lambda _: 1, ("fell into a hole", "lasted 1 to 10 steps")),
        ("Hopper-v5", {}, lambda _: [0.0] * 3, ("fell over", "kept choosing the same action")),
    ],
)
def test_a_failure_has_an_ending_and_a_replay(tmp_path, env_id, kwargs, act, group):
    result = evaluate(act, env_id, 2, **kwargs)
    assert list_groups(result) == [(group[0], {group[1]: 2})]
    assert f"It {group[0]}" in repr(result.replay())
    if "wrappers" not in kwargs and env_id != "Hopper-v5":
        result.replay().save_gif(tmp_path / "replay.gif")
        assert Image.open(tmp_path / "replay.gif").n_frames > 1


def test_illegal_pick_ups_are_told_from_a_legal_one():
    optimal = compute_optimal_actions("Taxi-v4")
    result = evaluate(lambda state: 4 if state // 4 % 5 == 4 else optimal[state], "Taxi-v4")
    assert list_groups(result) == [(NEVER_DELIVERED, {"kept attempting illegal pick-ups": 5})]
    assert result.diagnosis.success_threshold is None

    result = evaluate(optimal.__getitem__, "Taxi-v4", success_threshold=20)
    assert [group.stage for group in result.diagnosis.groups] == ["delivered the passenger, but with a return below 20"]
    assert "illegal" not in str(result.diagnosis)
    assert "An episode succeeds with a return of at least 20." in result.diagnosis.remarks


def test_all_initial_states_can_be_diagnosed():
    diagnosis = gridarena.evaluate(
        FunctionAgent(lambda _: 4), "Taxi-v4", "all", env_kwargs={"max_episode_steps": 8}
    ).diagnosis
    # The taxi starts on the passenger's square with probability 1/25.
    assert {group.stage: group.share for group in diagnosis.groups} == {NEVER_PICKED_UP: 0.96, NEVER_DELIVERED: 0.04}


@pytest.mark.parametrize(
    ("env_id", "effects"),
    [
        ("Taxi-v4", {"south": 100, "north": -100, "east": 20, "west": -20}),
        ("FrozenLake-v1", {"left": -1, "down": 4, "right": 1, "up": -4}),
        ("CliffWalking-v1", {"left": -1, "down": 12, "right": 1, "up": -12}),
    ],
)
def test_the_names_of_moves_agree_with_the_transition_table(env_id, effects):
    kwargs = {"max_episode_steps": 5} | ({"is_slippery": False} if env_id == "FrozenLake-v1" else {})
    names = evaluate(lambda _: 0, env_id, 1, **kwargs).replay().action_names
    state = {"Taxi-v4": 241, "FrozenLake-v1": 10, "CliffWalking-v1": 17}[env_id]
    rows = gymnasium.make(env_id, **kwargs).unwrapped.P[state]
    assert {name: rows[names.index(name)][0][1] - state for name in effects} == effects


@pytest.mark.parametrize(
    ("env_id", "name", "opposite", "index"),
    [
        ("CartPole-v1", "push right", "push left", 1),
        ("MountainCar-v0", "push right", "push left", 1),
        ("Acrobot-v1", "torque +1", "torque -1", 5),
        ("LunarLander-v3", "main engine", "idle", 3),
        ("LunarLander-v3", "right engine", "left engine", 2),
    ],
)
def test_the_names_of_forces_agree_with_their_effects(env_id, name, opposite, index):
    names = evaluate(lambda _: 0, env_id, 1).replay().action_names
    env = gymnasium.make(env_id, max_episode_steps=2)
    speeds = [
        record_transitions(env, lambda _, n=n: names.index(n), 0)[-1].observation[index] for n in (name, opposite)
    ]
    assert speeds[0] > speeds[1]


@pytest.mark.parametrize(
    ("env_id", "kwargs", "action", "text"),
    [
        ("LunarLanderContinuous-v3", {}, [1.0, -0.5], "main engine 1.00, side engines -0.50"),
        ("LunarLanderContinuous-v3", {"wrappers": [{"name": "DiscretizeAction", "bins": 2}]}, 2, "action 2"),
        ("ALE/Pong-v5", {"obs_type": "ram"}, 1, "fire"),
    ],
)
def test_action_names_follow_the_tasks_arguments(env_id, kwargs, action, text):
    assert evaluate(lambda _: action, env_id, 1, max_episode_steps=3, **kwargs).replay().format_action(1) == text


def test_a_task_without_a_goal_has_its_endings_counted():
    def hit_below_16(observation):
        return int(observation[0] < 16)

    expected = Counter()
    for seed in range(40):
        _, (total, *_), reward, _, _ = record_transitions(gymnasium.make("Blackjack-v1"), hit_below_16, seed)[-1]
        expected["went bust" if total > 21 else {1: "beat the dealer", 0: "drew", -1: "stuck and lost"}[reward]] += 1
    result = evaluate(hit_below_16, "Blackjack-v1", 40, max_episode_steps=20)
    assert (result.diagnosis.groups, result.diagnosis.endings, len(expected)) == ([], expected, 4)
    assert result.replay().action_names == ["stick", "hit"]
    assert evaluate(CONTROLLERS["Pendulum-v1"], "Pendulum-v1").diagnosis.endings == {"ended balanced upright": 5}


def test_a_sample_is_examined_once_the_step_budget_is_spent(monkeypatch):
    monkeypatch.setattr(stages, "KERNEL_STEPS", 1000)
    diagnosis = evaluate(lambda _: 1, "Taxi-v4", 10).diagnosis
    assert (diagnosis.failed, diagnosis.examined, diagnosis.groups[0].share) == (10, 3, 1)


@pytest.fixture
def evaluate_courier(monkeypatch):
    def evaluate_courier(action, wrappers=(), **fields):
        spec = replace(courier_plugin.register_environments()[0], **fields)
        monkeypatch.setitem(get_registry().environments, spec.id, spec)
        return evaluate(lambda _: action, spec.id, 3, wrappers=wrappers)

    return evaluate_courier


def test_a_plugins_description_is_independent_of_the_tasks_wrappers(evaluate_courier):
    for wrappers in ([], [{"name": "RepeatAction", "num_repeats": 2}, "TimeAwareObservation"]):
        evaluate_action = partial(evaluate_courier, wrappers=wrappers)
        assert list_groups(evaluate_action(1)) == [("never loaded the parcel", {"kept walking into the wall": 3})]
        assert list_groups(evaluate_action(0)) == [("never loaded the parcel", {"kept choosing load": 3})]
        assert list_groups(evaluate_action(-1)) == [("never loaded the parcel", {"left through the door": 3})]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"stages": {"arrived": lambda step: step.env.missing}}, "AttributeError"),
        ({"stages": {"arrived": lambda step: step.observation > 0}}, "ValueError"),
        ({"stages": ["arrived"]}, "must be dicts"),
        ({"stages": {1: bool}}, "must be dicts"),
        ({"mistakes": {"waiting": lambda step: exit(1)}}, "SystemExit"),
        ({"describe_ending": lambda step: 3}, "must return a string or None, got 3"),
        ({"describe_ending": "crashed"}, "not callable"),
        ({"termination": 3}, "termination must be a string"),
        ({"stages": {"moved": lambda step: setattr(step.env, "position", -1)}}, "differs from its recording"),
        ({"action_names": ["west", "east"]}, "a list of 3 strings"),
        ({"action_names": "abc"}, "a list of 3 strings"),
    ],
)
def test_a_faulty_description_costs_neither_the_score_nor_the_diagnosis(evaluate_courier, fields, cause):
    expected_episodes = get_steps_and_returns(evaluate_courier(0))
    result = evaluate_courier(0, **fields)
    assert get_steps_and_returns(result) == expected_episodes
    (warning,) = result.diagnosis.warnings
    assert cause in warning and warning in str(result.diagnosis)
    is_named = "action_names" not in fields
    expected = ("ran out of time", "load") if is_named else ("never loaded the parcel", "action 0")
    assert list_groups(result) == [(expected[0], {f"kept choosing {expected[1]}": 3})]
    assert "<img" in result._repr_html_()


def test_a_plugin_can_describe_a_minigrid_task(monkeypatch):
    spec = gridarena.EnvironmentSpec(
        "Room-v0",
        partial(gymnasium.make, "MiniGrid-Empty-5x5-v0"),
        action_names=list("abcdefg"),
        stages={"reached the east wall": lambda step: step.env.agent_pos[0] == 3, "won": lambda step: step.terminated},
    )
    monkeypatch.setitem(get_registry().environments, spec.id, spec)
    assert list_groups(evaluate(lambda _: 2, spec.id, 2)) == [
        ("reached the east wall, but never won", {"kept choosing c": 2})
    ]
