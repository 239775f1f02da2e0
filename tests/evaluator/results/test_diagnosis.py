import json
import pickle
from collections import Counter
from dataclasses import replace

import gymnasium
import numpy as np
import pytest
from faulty_planners import (
    DOOR,
    Planner,
    drop_key,
    evaluate_planner,
    ignore_lava,
    make_fetch_rule,
    override_action,
    plan_action,
    replace_action,
)
from minigrid.core.actions import Actions
from minigrid.envs import EmptyEnv
from minigrid.wrappers import FullyObsWrapper

import gridarena
from gridarena.evaluator.envs.minigrid import diagnosis as minigrid_diagnosis
from gridarena.evaluator.envs.task import Task
from gridarena.evaluator.results.diagnosis import diagnose
from gridarena.evaluator.rollout.collector import RolloutCollector
from gridarena.evaluator.suites import load_suite

DOORKEY, ROOMS = "MiniGrid-DoorKey-6x6-v0", "MiniGrid-MultiRoom-N2-S4-v0"
FAULTS = {
    "spins": (lambda scene: Actions.left, "MiniGrid-Empty-8x8-v0", "never reached the goal", "turning on the spot"),
    "cannot turn": (lambda scene: Actions.forward, "MiniGrid-Empty-8x8-v0", "never reached the goal", "into a wall"),
    "cannot pick up": (
        *(replace_action(Actions.pickup, Actions.forward), DOORKEY),
        *("reached the key, but never picked up the key", "kept walking into a key"),
    ),
    "cannot toggle": (
        *(replace_action(Actions.toggle, Actions.done), DOORKEY),
        *("brought the key to its door, but never unlocked the door", "kept choosing done, to no effect"),
    ),
    "always toggles": (
        *(override_action(lambda scene: scene.has_key and scene.ahead[0] == DOOR, Actions.toggle), DOORKEY),
        *("unlocked the door, but never went through a door", "kept opening and shutting a door"),
    ),
    "drops the key": (
        *(drop_key, DOORKEY),
        *("picked up the key, but never brought the key to its door", "picking something up and putting it down"),
    ),
    "cannot open doors": (
        *(replace_action(Actions.toggle, Actions.forward), ROOMS),
        *("reached a closed door, but never opened a door", "kept walking into a door"),
    ),
    "ignores lava": (ignore_lava, "MiniGrid-LavaGapS7-v0", "never reached the goal", "walked into lava"),
}


@pytest.mark.parametrize("is_memoizable", [True, False], ids=["as data", "as code"])
@pytest.mark.parametrize(("rule", "env", "stage", "ending"), FAULTS.values(), ids=FAULTS)
def test_an_injected_fault_is_named(rule, env, stage, ending, is_memoizable):
    result = evaluate_planner(rule, env, is_memoizable=is_memoizable)
    (group,) = result.diagnosis.groups
    ((actual_ending, count),) = group.endings.items()
    assert (group.stage, actual_ending[-len(ending) :]) == (stage, ending)
    assert count == group.count == result.diagnosis.failed == 30 - result.outcomes.get("success", 0)
    assert result.episodes[group.example_seed].outcome != "success"


@pytest.mark.parametrize("env", ["MiniGrid-Fetch-8x8-N3-v0", "BabyAI-PickupDistDebug-v0"])
def test_ignoring_the_mission_is_diagnosed(env):
    group = evaluate_planner(make_fetch_rule(reads_mission=False), env, range(60)).diagnosis.groups[0]
    assert "never reached the mission's object" in group.stage
    assert all(ending.startswith("lost by picking up a") for ending in group.endings)


def test_an_action_that_it_never_takes_is_named():
    assert evaluate_planner(replace_action(Actions.toggle, Actions.done)).diagnosis.unused_actions == ["toggle"]
    assert evaluate_planner(ignore_lava, "MiniGrid-LavaGapS7-v0").diagnosis.unused_actions == []


def compute_reference_stage(env, seed, actions):
    """From the environment's own objects."""
    env.reset(seed=seed)
    door = next(cell for cell in env.grid.grid if cell and cell.type == "door")
    happened = dict.fromkeys(["key", "held", "brought", "unlocked", "through", "goal"], False)
    for action in [Actions.done, *actions]:
        env.step(action)
        ahead = getattr(env.grid.get(*env.front_pos), "type", None)
        conditions = [ahead == "key", env.carrying, ahead == "door" and env.carrying, not door.is_locked]
        conditions += [env.grid.get(*env.agent_pos) is door, ahead == "goal"]
        happened = {
            name: has_happened or bool(condition)
            for (name, has_happened), condition in zip(happened.items(), conditions, strict=True)
        }
    return sum(happened.values())


def test_a_random_agents_groups_match_the_reference_environment():
    result = gridarena.evaluate("random", "MiniGrid-DoorKey-5x5-v0", range(120), env_kwargs={"max_steps": 150})
    env = gymnasium.make("MiniGrid-DoorKey-5x5-v0").unwrapped
    env.gen_obs = dict  # Drawing the view is most of a step.
    failures = [episode.seed for episode in result.episodes if episode.outcome != "success"]
    stages = {seed: compute_reference_stage(env, seed, result.episodes.actions[seed]) for seed in failures}
    milestones = ["reached the key", "picked up the key", "brought the key to its door", "unlocked the door"]
    milestones += ["went through a door", "reached the goal", "did not win"]
    assert len(result.diagnosis.groups) >= 5
    for group in result.diagnosis.groups:
        assert group.stage.endswith(milestones[stages[group.example_seed]])
        assert group.count == Counter(stages.values())[stages[group.example_seed]]
    assert sum(group.count for group in result.diagnosis.groups) == len(failures)


class DelayedPlanner(Planner):
    """Wastes its first two steps."""

    def __init__(self):
        super().__init__(ignore_lava, is_memoizable=False)

    def act(self, batch):
        self.step = 1 if batch.first[0] else self.step + 1
        return super().act(batch) if self.step > 2 else np.full(len(batch), Actions.done)


def test_extra_steps_are_counted_as_a_loss():
    delayed = gridarena.evaluate(DelayedPlanner(), "MiniGrid-Empty-Random-6x6-v0", range(30)).diagnosis
    assert (delayed.lost_to_failures, delayed.lost_to_extra_steps) == (0, pytest.approx(0.9 * 2 / 144))
    assert "0.0125 to steps beyond the shortest win" in str(delayed)


def test_the_losses_add_up_to_the_gap_from_the_best_return():
    result = gridarena.evaluate(DelayedPlanner(), "MiniGrid-LavaGapS7-v0", range(30))
    mixed = result.diagnosis
    assert mixed.best_return == pytest.approx(evaluate_planner(plan_action, "MiniGrid-LavaGapS7-v0").mean_return)
    assert mixed.lost_to_extra_steps == pytest.approx(result.success_rate * 0.9 * 2 / 196)
    assert result.mean_return + mixed.lost_to_failures + mixed.lost_to_extra_steps == pytest.approx(mixed.best_return)
    assert result.episodes[mixed.slowest_win_seed].outcome == "success"


def test_an_optimal_agent_has_no_losses():
    perfect = evaluate_planner(plan_action, "MiniGrid-LavaGapS7-v0").diagnosis
    assert (perfect.groups, perfect.remarks, perfect.slowest_win_seed) == ([], [], None)


def test_without_a_kernel_the_milestones_come_from_the_agents_own_wins():
    def fail_at_some_doors(scene):
        is_jammed = plan_action(scene) == Actions.toggle and np.argwhere(scene.kinds == DOOR)[0, 1] == 1
        return Actions.done if is_jammed else plan_action(scene)

    suite = load_suite(Task(DOORKEY, {"max_steps": 60}), range(24))
    with_kernel, without_kernel = (
        diagnose(
            RolloutCollector(Planner(fail_at_some_doors)).collect(
                variant, gridarena.Options(view="full"), record_actions=True
            )
        )
        for variant in (suite, replace(suite, initial_states=None))
    )
    assert [group.stage for group in without_kernel.groups] == [
        "brought the key to its door, but never unlocked the door"
    ]
    assert without_kernel.groups[0].endings == with_kernel.groups[0].endings
    assert (without_kernel.best_return, without_kernel.best_is_reachable) == (1, False)


def test_many_failures_are_extrapolated_from_a_sample(monkeypatch):
    monkeypatch.setattr(minigrid_diagnosis, "KERNEL_STEPS", 20_000)
    result = gridarena.evaluate("random", DOORKEY, range(300))
    diagnosis = result.diagnosis
    assert 30 < diagnosis.examined == sum(group.count for group in diagnosis.groups) < 50
    assert sum(group.share for group in diagnosis.groups) == pytest.approx(1 - result.success_rate)
    assert sum(group.lost_return for group in diagnosis.groups) == pytest.approx(diagnosis.lost_to_failures)
    assert f"These are {diagnosis.examined} of them" in str(diagnosis)


def test_initial_states_are_weighted_by_their_probability():
    result = evaluate_planner(
        override_action(lambda scene: scene.has_key and scene.kinds[2, 1] == DOOR, Actions.left), seeds="all"
    )
    diagnosis = result.diagnosis
    assert sum(group.share for group in diagnosis.groups) == pytest.approx(1 - result.success_rate)
    assert diagnosis.best_return == pytest.approx(0.96931, abs=1e-5)
    assert result.mean_return + diagnosis.lost_to_failures + diagnosis.lost_to_extra_steps == pytest.approx(
        diagnosis.best_return
    )
    assert f"(start {diagnosis.groups[0].example_seed}," in str(diagnosis)


class ConstantAgent:
    def __init__(self, action):
        self.act = lambda observation: action


def test_a_task_with_a_custom_view_gets_the_generic_diagnosis(monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Overview-v0", lambda: FullyObsWrapper(EmptyEnv(5, max_steps=10)))
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    (group,) = gridarena.evaluate(ConstantAgent(0), spec.id, range(3)).diagnosis.groups
    assert (group.stage, group.endings) == ("ran out of time", {"kept choosing left": 3})


def test_a_diagnosis_is_computed_on_first_use():
    result = gridarena.evaluate("random", DOORKEY, range(100, 110))
    assert "diagnosis" not in vars(result)


def test_a_diagnosis_is_serializable():
    result = gridarena.evaluate("random", DOORKEY, range(100, 110))
    assert pickle.loads(pickle.dumps(result)).diagnosis == result.diagnosis
    assert json.loads(json.dumps(result.diagnosis.to_dict()))["groups"][0]["example_seed"] in range(100, 110)
