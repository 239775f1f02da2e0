"""Prints the seconds that EnvPool or gymnax takes to evaluate a network on CartPole. Runs in the peers' environment.

Making the pool and compiling are not counted. Their initial states are not those of Gymnasium's seeds.
"""

import os
import statistics
import sys
import timeit
from pathlib import Path

import numpy as np

TASK, CORES = "CartPole-v1", len(os.sched_getaffinity(0))


def build_envpool_runs(path, count):
    import envpool
    import onnxruntime

    def build_run(threads):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(path, options)
        envs = envpool.make_gymnasium(TASK, num_envs=count, num_threads=CORES)

        def evaluate():
            observation, info = envs.reset()
            env_ids = info["env_id"]
            while len(env_ids):
                actions = session.run(None, {"observation": observation})[0].argmax(axis=1)
                observation, _, terminated, truncated, _ = envs.step(actions.astype(np.int32), env_ids)
                is_active = ~(terminated | truncated)
                observation, env_ids = observation[is_active], env_ids[is_active]

        return evaluate

    return map(build_run, {1, CORES})


def build_gymnax_runs(path, count):
    import gymnax
    import jax

    env, parameters = gymnax.make(TASK)
    first, first_bias, second, second_bias, last, last_bias = np.load(Path(path).with_suffix(".npz")).values()

    def run_episode(key):
        def step(carried, key):
            observation, state, is_running, total = carried
            scores = (
                last @ jax.numpy.tanh(second @ jax.numpy.tanh(first @ observation + first_bias) + second_bias)
                + last_bias
            )
            observation, state, reward, *endings, _ = env.step(key, state, scores.argmax(), parameters)
            return (observation, state, is_running & ~(endings[0] | endings[-1]), total + reward * is_running), None

        keys = jax.random.split(key, parameters.max_steps_in_episode)
        return jax.lax.scan(step, (*env.reset(key, parameters), True, 0.0), keys)[0][-1]

    compiled, keys = jax.jit(jax.vmap(run_episode)), jax.random.split(jax.random.key(0), count)
    return [lambda: compiled(keys).block_until_ready()]


if __name__ == "__main__":
    peer, path, count = sys.argv[1:]
    runs = {"envpool": build_envpool_runs, "gymnax": build_gymnax_runs}[peer](path, int(count))
    print(min(statistics.median(timeit.repeat(way, number=1, repeat=6)[1:]) for way in runs))
