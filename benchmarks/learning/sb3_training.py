"""Stable-Baselines3's PPO on `make_sb3_vec` and on the reference environment, until it scores 0.95 on DoorKey-5x5.

Times are CPU times on one thread. They exclude scoring, and the one-time generation of the pool of initial states.
"""

import math
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import gymnasium
import numpy as np
from gymnasium.wrappers import DtypeObservation
from harness import Row
from minigrid.wrappers import ImgObsWrapper
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecEnv

import gridarena

TASK, THRESHOLD, NUM_ENVS = "MiniGrid-DoorKey-5x5-v0", 0.95, 32
SETTINGS = {"n_steps": 64, "batch_size": 256, "n_epochs": 4, "learning_rate": 1e-3, "device": "cpu"}
TRAINING_SEEDS, TEST_SEEDS, MAX_STEPS = range(5), range(1_000_000, 1_001_000), 500_000


class TrainingRun(NamedTuple):
    seconds: float
    env_seconds: float
    steps: int


def make_kernel_envs() -> VecEnv:
    return gridarena.make_sb3_vec(TASK, NUM_ENVS, scale=1)


def make_reference_envs() -> VecEnv:
    return make_vec_env(lambda: DtypeObservation(ImgObsWrapper(gymnasium.make(TASK)), np.float32), NUM_ENVS)


def train(make: Callable[[], VecEnv], seed: int) -> TrainingRun:
    started, envs, stepping = time.process_time(), make(), []
    step = envs.step

    def time_step(actions):
        step_started, transition = time.process_time(), step(actions)
        stepping.append(time.process_time() - step_started)
        return transition

    envs.step = time_step
    model = PPO("MlpPolicy", envs, seed=seed, **SETTINGS)
    while model.num_timesteps < MAX_STEPS:
        model.learn(NUM_ENVS * SETTINGS["n_steps"], reset_num_timesteps=False)
        paused = time.process_time()
        if gridarena.evaluate(model, TASK, TEST_SEEDS, options={"axes": "xyc", "scale": 1}).mean_return >= THRESHOLD:
            return TrainingRun(paused - started, sum(stepping), model.num_timesteps)
        started += time.process_time() - paused
    return TrainingRun(math.inf, sum(stepping), model.num_timesteps)


def run_benchmark() -> Iterator[Row]:
    warm = make_kernel_envs()
    PPO("MlpPolicy", warm, **SETTINGS).learn(1)
    measured, reference_runs = (
        [train(make, seed) for seed in TRAINING_SEEDS] for make in (make_kernel_envs, make_reference_envs)
    )
    for name, runs in (("make_sb3_vec", measured), ("stock Minigrid", reference_runs)):
        print(f"{name}:", *(f"{run.seconds:.1f} s ({run.steps:,} steps)" for run in runs), file=sys.stderr)
    mean, reference_mean = (statistics.mean(run.seconds for run in runs) for runs in (measured, reference_runs))
    yield Row("PPO to 0.95 on DoorKey-5x5, mean of 5 training seeds", mean, reference_mean, "stock Minigrid", "s", 2)
    stepping = statistics.mean(run.env_seconds for run in measured)
    yield Row("Of that, in the environment", stepping, mean, "the whole training", "s", 10)
