"""The kernel of `exact`. It has its own module, since a change to any of a kernel's imports recompiles it."""

import numpy as np

from gridarena.evaluator.kernels.jit import compile_kernel


@compile_kernel
def propagate_step(
    sources: np.ndarray,
    targets: np.ndarray,
    probabilities: np.ndarray,
    rewards: np.ndarray,
    mass: np.ndarray,
    next_mass: np.ndarray,
    outcome_mass: np.ndarray,
) -> float:
    """Add the probability mass of one time step to `next_mass` and `outcome_mass`, and return its expected reward."""
    expected_reward = 0.0
    for index in range(len(sources)):
        flow = mass[sources[index]] * probabilities[index]
        expected_reward += flow * rewards[index]
        if targets[index] < 0:
            outcome_mass[-targets[index]] += flow
        else:
            next_mass[targets[index]] += flow
    return expected_reward
