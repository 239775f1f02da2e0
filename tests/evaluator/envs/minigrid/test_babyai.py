"""The BabyAI kernels against the reference. GRIDARENA_TEST_STEPS sets the minimum number of steps for each level."""

import os
from dataclasses import replace

import gymnasium
import numpy as np
import pytest
from babyai_agents import run_bot, run_noisy_bot, sample_random_actions
from explorer import explore
from minigrid.envs.babyai.core import verifier
from minigrid.envs.babyai.core.levelgen import LevelGen
from recordings import (
    Recording,
    assert_kernels_agree,
    assert_optimizations_preserve_results,
    build_matching_suite,
    cache_recordings,
)

from gridarena.evaluator.envs.minigrid.capture import capture_state, get_env_params
from gridarena.evaluator.envs.outcomes import FAILURE, OUTCOMES, SUCCESS, TIMEOUT
from gridarena.evaluator.envs.task import Task
from gridarena.evaluator.rollout.collector import RolloutCollector
from gridarena.evaluator.suites import build_suite, load_suite, unpack_suite
from gridarena.plugins.api import Policy
from gridarena.plugins.options import Options

pytestmark = pytest.mark.filterwarnings("ignore:.*out of date")

LEVELS = [name for name in gymnasium.registry if name.startswith("BabyAI-")]
STEPS = int(os.environ.get("GRIDARENA_TEST_STEPS", 0))
GO_TO_LOCAL = Task("BabyAI-GoToLocal-v0")


@cache_recordings
def record_episodes(task, weights, min_steps, outcomes):
    """Assign each seed to the agent with the fewest steps relative to its weight."""
    env = gymnasium.make(task.env, **task.kwargs).unwrapped
    recordings, steps, reached = [], dict.fromkeys(weights, 0), set()
    while sum(steps.values()) < min_steps or not all(steps.values()) or not outcomes <= reached:
        seed, agent = len(recordings), min(weights, key=lambda candidate: steps[candidate] / weights[candidate])
        assert seed < 300 + min_steps, "one of the level's outcomes was never reached"
        env.reset(seed=seed)
        recordings.append(Recording(env, agent(env, seed), with_grid=seed < 1 + min_steps // 30_000))
        steps[agent] += len(recordings[-1].actions)
        reached.add(recordings[-1].outcome)
    return recordings


def test_every_level_is_covered():
    assert len(LEVELS) == 99


@pytest.mark.parametrize("name", LEVELS)
def test_level_matches_the_reference(name):
    failures = {FAILURE} if "Debug" in name else set()
    if STEPS:
        task, weights = Task(name), {run_bot: 1, run_noisy_bot: 2, sample_random_actions: 47}
        build_matching_suite(task, record_episodes(task, weights, STEPS, {SUCCESS, TIMEOUT} | failures))
    else:
        # A success's reward depends on the episode's time limit. Running up to that limit would take minutes.
        build_matching_suite(Task(name), record_episodes(Task(name), {run_bot: 1}, 1, {SUCCESS}))
        task = Task(name, {"max_steps": 30})
        build_matching_suite(
            task, record_episodes(task, {sample_random_actions: 2, run_noisy_bot: 1}, 60, {TIMEOUT} | failures)
        )


@pytest.mark.parametrize("name", ["BabyAI-MiniBossLevel-v0", "BabyAI-PickupDistDebug-v0", "BabyAI-KeyInBox-v0"])
def test_optimizations_preserve_results(name):
    recordings = record_episodes(Task(name), {run_bot: 1, sample_random_actions: 1}, 300, {SUCCESS, TIMEOUT})
    assert_optimizations_preserve_results(build_matching_suite(Task(name), recordings), recordings)


class AnyInstruction(LevelGen):
    """A cramped level with every shape of instruction, also the strict ones that no registered level has."""

    def __init__(self):
        super().__init__(5, 1, 3, num_dists=6, locked_room_prob=0, max_steps=40)

    def rand_instr(self, *args, **kwargs):
        instruction = super().rand_instr(*args, **kwargs)
        instruction.strict = self._rand_bool()
        return instruction


@cache_recordings
def record_instructions(episode_count):
    env, recordings, outcomes = AnyInstruction(), [], set()
    for seed in range(episode_count):
        env.reset(seed=seed)
        recordings.append(
            Recording(env, (run_noisy_bot, explore, sample_random_actions)[seed % 3](env, seed), with_grid=False)
        )
        outcomes.add((type(env.instrs).__name__.removesuffix("Instr"), OUTCOMES[recordings[-1].outcome]))
    return recordings, outcomes


def test_every_shape_of_instruction_matches():
    recordings, outcomes = record_instructions(max(300, STEPS // 20))
    env, states = AnyInstruction(), []
    for seed in range(len(recordings)):
        env.reset(seed=seed)
        states.append(np.frombuffer(capture_state(get_env_params(env), env), np.uint8))
    assert_kernels_agree(get_env_params(env), np.array(states), recordings)
    can_fail = ("Open", "Pickup", "PutNext", "Before", "After")
    expected = {(kind, outcome) for kind in (*can_fail, "GoTo", "And") for outcome in ("success", "timeout")}
    assert outcomes == expected | {(kind, "failure") for kind in can_fail}


def test_a_suite_without_initial_states_keeps_its_digest():
    suite = build_suite(GO_TO_LOCAL, range(1100))
    assert replace(suite, initial_states=None).digest.startswith("2d8b1c055e884d82")


def test_a_suite_stored_without_initial_states_gives_the_same_episodes():
    class HashPolicy(Policy):
        def act(self, batch):
            return (batch.image.sum(axis=(1, 2, 3), dtype=np.int64) + batch.episode % 5) % 4

    suite = build_suite(GO_TO_LOCAL, range(20))
    stored = unpack_suite(replace(suite, initial_states=None).to_bytes())
    assert RolloutCollector(HashPolicy()).collect(stored, Options()) == RolloutCollector(HashPolicy()).collect(
        suite, Options()
    )


def test_babyai_done_actions_disables_the_kernel(monkeypatch):
    assert load_suite(GO_TO_LOCAL, range(3)).has_kernel
    monkeypatch.setenv("BABYAI_DONE_ACTIONS", "1")
    monkeypatch.setattr(verifier, "use_done_actions", True)
    assert not load_suite(GO_TO_LOCAL, range(3)).has_kernel
