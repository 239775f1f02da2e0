"""Prints the seconds that EnvPool and batched ONNX Runtime take for an evaluation. Runs in the peers' environment.

Making the pool is not counted. Its layouts are not those of Minigrid's seeds.
"""

import statistics
import sys
import time

import envpool
import numpy as np
import onnxruntime
from engine_peers import CORES
from mission_words import tokenize_mission


def evaluate(path, envs, count, samples, threads):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options)
    inputs = {graph_input.name: graph_input.shape[1] for graph_input in session.get_inputs()[1:]}
    states = {name: np.zeros((count, size), np.float32) for name, size in inputs.items() if name != "words"}
    rng, (observation, info) = np.random.default_rng(0), envs.reset()
    images, env_ids = observation["image"], info["env_id"]
    fixed = {}
    if "words" in inputs:
        fixed["words"] = np.array(
            [tokenize_mission(text.tobytes().rstrip(b"\0").decode()) for text in observation["mission"]]
        )
    while len(env_ids):
        prepared = np.ascontiguousarray(images.transpose(0, 3, 2, 1)).astype(np.float32)
        scores, *next_states = session.run(None, {"image": prepared, **fixed, **states})
        actions = (scores + rng.gumbel(size=scores.shape) if samples else scores).argmax(axis=1)
        observation, _, terminated, truncated, _ = envs.step(actions.astype(np.int32), env_ids)
        is_active = ~(terminated | truncated)
        images, env_ids = observation["image"][is_active], env_ids[is_active]
        fixed = {name: values[is_active] for name, values in fixed.items()}
        states = {name: state[is_active] for name, state in zip(states, next_states, strict=True)}


def measure_seconds(path, task, count, samples, threads):
    envs, times = envpool.make_gymnasium(task, num_envs=count, num_threads=CORES), []
    while sum(times) < 1 and len(times) < 5:
        started = time.perf_counter()
        evaluate(path, envs, count, samples, threads)
        times.append(time.perf_counter() - started)
    return statistics.median(times)


if __name__ == "__main__":
    path, task, count, actions = sys.argv[1:]
    print(min(measure_seconds(path, task, int(count), actions == "sample", threads) for threads in {1, CORES}))
