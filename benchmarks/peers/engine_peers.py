"""Prints a peer's raw steps a second at its best batch size. Runs in the peers' own environment."""

import os
import sys
import time

import numpy as np

CORES = len(os.sched_getaffinity(0))
SECONDS = 1.0


def measure_rate(advance, steps_per_call):
    advance()
    calls, started = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - started) < SECONDS:
        advance()
        calls += 1
    return calls * steps_per_call / elapsed


def measure_envpool_rates(task):
    import envpool

    for count in (256, 1024, 4096):
        envs = envpool.make_gymnasium(f"{task}-v0", num_envs=count, num_threads=CORES)
        envs.reset()
        actions = np.random.default_rng(0).integers(7, size=(64, count), dtype=np.int32)
        yield measure_rate(lambda: [envs.step(row) and None for row in actions], actions.size)  # noqa: B023


def measure_xland_rates(task):
    """One compiled scan for each core. Resets are excluded, since vmap would execute them on every step."""
    os.environ["XLA_FLAGS"] = f"--xla_force_host_platform_device_count={CORES}"
    import jax
    import xminigrid

    env, params = xminigrid.make(task)
    step = jax.vmap(env.step, in_axes=(None, 0, 0))
    rollout = jax.pmap(
        lambda start, rows: jax.lax.scan(lambda now, row: (step(params, now, row), None), start, rows)[0]
    )
    for count in (128, 1024, 8192):
        keys = jax.random.split(jax.random.key(0), (CORES, count))
        start = jax.pmap(jax.vmap(lambda key: env.reset(params, key)))(keys)
        actions = jax.random.randint(jax.random.key(1), (CORES, 64, count), 0, env.num_actions(params))
        yield measure_rate(lambda: jax.block_until_ready(rollout(start, actions)), actions.size)  # noqa: B023


if __name__ == "__main__":
    print(max({"envpool": measure_envpool_rates, "xland": measure_xland_rates}[sys.argv[1]](sys.argv[2])))
