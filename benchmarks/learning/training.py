"""Time to a good DoorKey-6x6 agent, with default settings, beside Stable-Baselines3 on the reference environment.

Each side is timed from building its environments until it has a policy that passes the threshold on 10,000 held-out
seeds. That check is not timed for either side. GridArena's own validation is.
A peer is stopped at the target multiple of GridArena's fourth-best time, so a ratio at the target means "at least".
"""

import math
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import gymnasium
from harness import DOORKEY, Row
from minigrid.wrappers import ImgObsWrapper
from sb3_contrib import RecurrentPPO
from stable_baselines3 import DQN
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.env_util import make_vec_env

import gridarena
from gridarena.agents.dqn.trainer import PRESETS, DqnLearner
from gridarena.agents.lstm.trainer import RecurrentPpoLearner
from gridarena.agents.tabular.trainer import TabularLearner
from gridarena.agents.training.learner import Learner
from gridarena.agents.training.run import TrainingRun

TEST_SEEDS = range(1_000_000, 1_010_000)
TRAINING_SEEDS = range(5)
CHECK_EVERY_SECONDS = 5
UNLIMITED_STEPS = 10**9


def evaluate_mean_return(agent: object, seeds: range = TEST_SEEDS) -> float:
    return gridarena.evaluate(agent, DOORKEY, seeds, options={"actions": "greedy"}, device="cpu").mean_return


def measure_training_time(learner_class: Callable[[gridarena.Training], Learner], seed: int, threshold: float) -> float:
    with tempfile.TemporaryDirectory() as directory:
        training = gridarena.Training(DOORKEY, seed, Path(directory) / "agent.safetensors", "cpu")
        started = time.perf_counter()
        run = TrainingRun(training, learner_class(training))
        for point in run.run_iterations():
            if point and point is run.best and point.validation_return > threshold:
                paused = time.perf_counter()
                if evaluate_mean_return(training.out) > threshold:
                    return paused - started
                started += time.perf_counter() - paused
    return math.inf


def make_reference_env() -> gymnasium.Env:
    return gymnasium.wrappers.FlattenObservation(ImgObsWrapper(gymnasium.make(DOORKEY)))


def make_course_dqn() -> BaseAlgorithm:
    course = PRESETS["course"]
    return DQN(
        "MlpPolicy",
        make_reference_env(),
        learning_rate=course.learning_rate,
        buffer_size=course.buffer,
        learning_starts=course.warm_up,
        batch_size=course.batch,
        tau=course.tau,
        gamma=course.gamma,
        train_freq=1,
        target_update_interval=1,
        exploration_fraction=course.epsilon_steps / UNLIMITED_STEPS,
        exploration_final_eps=course.epsilon_end,
        policy_kwargs={"net_arch": [256, 256, 64]},
        seed=0,
        device="cpu",
    )


def make_recurrent_ppo() -> BaseAlgorithm:
    return RecurrentPPO("MlpLstmPolicy", make_vec_env(make_reference_env, 8, seed=0), seed=0, device="cpu")


def measure_peer_time(make: Callable[[], BaseAlgorithm], threshold: float, limit: float) -> tuple[float, str]:
    """The training time in seconds, and a description of why training stopped."""
    started, next_check, best = time.perf_counter(), 0.0, 0.0
    model = make()

    def should_continue(*_: object) -> bool:
        nonlocal started, next_check, best
        paused = time.perf_counter()
        if paused - started < min(next_check, limit):
            return True
        # A low mean on 20 seeds makes the full evaluation unnecessary.
        mean = evaluate_mean_return(model, TEST_SEEDS[:20])
        best = max(best, evaluate_mean_return(model) if mean > 0.8 else mean)
        next_check, is_late = paused - started + CHECK_EVERY_SECONDS, paused - started >= limit
        started += time.perf_counter() - paused
        return best <= threshold and not is_late

    model.learn(UNLIMITED_STEPS, callback=should_continue)
    ending = "passed" if best > threshold else f"stopped with a best of {best:.3f}"
    return time.perf_counter() - started, f"{ending} after {model.num_timesteps:,} steps"


def run_benchmark() -> Iterator[Row]:
    for learner_class, threshold, peer_name, make_peer, multiple in (
        (TabularLearner, 0.965, "", None, 0),
        (DqnLearner, 0.965, "SB3 DQN, course recipe", make_course_dqn, 10),
        (RecurrentPpoLearner, 0.95, "SB3 RecurrentPPO", make_recurrent_ppo, 5),
    ):
        times = [measure_training_time(learner_class, seed, threshold) for seed in TRAINING_SEEDS]
        print(f"{learner_class.agent}, by seed:", *(f"{seconds:.1f} s" for seconds in times), file=sys.stderr)
        case, measured = f"Train {learner_class.agent} past {threshold}, on 4 of 5 seeds", sorted(times)[3]
        if not make_peer:
            yield Row(case, measured)
        elif measured == math.inf:
            yield Row(case, measured, 0, f"{peer_name}: not run", target=multiple)
        else:
            peer, ending = measure_peer_time(make_peer, threshold, multiple * measured)
            yield Row(case, measured, peer, f"{peer_name}: {ending}", target=multiple)
