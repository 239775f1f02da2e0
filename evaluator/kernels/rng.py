"""Random number generators for kernels.

PCG64 reproduces NumPy's `Generator`, which Gymnasium's environments use. Its state is five words: the generator's state
and increment, high word first, then the buffered 32 bits with a flag above them. SplitMix64 hashes a counter, so that
an episode's random numbers do not depend on its batch.
"""

from typing import Any

import numpy as np

from gridarena.evaluator.kernels.jit import compile_inline, compile_kernel

RNG_WORDS = 5
GAMMA = np.uint64(0x9E3779B97F4A7C15)

_MULTIPLIER_HIGH, _MULTIPLIER_LOW = np.uint64(0x2360ED051FC65DA4), np.uint64(0x4385DF649FCCF645)
_HALF, _LOW_HALF, _HAS_BUFFERED = np.uint64(32), np.uint64(0xFFFFFFFF), np.uint64(1 << 32)


def get_rng_state(generator: Any) -> list[int]:
    fields = generator.bit_generator.state
    buffered = fields["has_uint32"] << 32 | fields["uinteger"]
    return [*divmod(fields["state"]["state"], 1 << 64), *divmod(fields["state"]["inc"], 1 << 64), buffered]


@compile_inline
def sample_uniform(state: np.ndarray) -> float:
    """As `Generator.random`."""
    return float(_sample_uint64(state) >> np.uint64(11)) * 2.0**-53


@compile_inline
def sample_uint32(state: np.ndarray) -> np.uint64:
    if state[4] & _HAS_BUFFERED:
        state[4] &= _LOW_HALF
        return state[4]
    word = _sample_uint64(state)
    state[4] = word >> _HALF | _HAS_BUFFERED
    return word & _LOW_HALF


@compile_inline
def _sample_uint64(state: np.ndarray) -> np.uint64:
    high, low = state[0], state[1]
    new_low = low * _MULTIPLIER_LOW + state[3]
    carry = np.uint64(new_low < state[3])
    new_high = _multiply_high(low, _MULTIPLIER_LOW) + low * _MULTIPLIER_HIGH + high * _MULTIPLIER_LOW + state[2] + carry
    state[0], state[1] = new_high, new_low
    mixed, rotation = new_high ^ new_low, new_high >> np.uint64(58)
    return mixed >> rotation | mixed << (np.uint64(64) - rotation & np.uint64(63))


@compile_inline
def _multiply_high(first: np.uint64, second: np.uint64) -> np.uint64:
    """The upper 64 bits of a product."""
    first_low, first_high = first & _LOW_HALF, first >> _HALF
    second_low, second_high = second & _LOW_HALF, second >> _HALF
    middle = first_high * second_low + (first_low * second_low >> _HALF)
    return first_high * second_high + (middle >> _HALF) + (first_low * second_high + (middle & _LOW_HALF) >> _HALF)


@compile_inline
def hash_counter(counter: np.uint64) -> np.uint64:
    mixed = (counter ^ counter >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ mixed >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return mixed ^ mixed >> np.uint64(31)


@compile_kernel
def sample_actions(weights: np.ndarray, episodes: np.ndarray, step: int, actions: np.ndarray) -> None:
    """Sample one action for each row, in proportion to its weights."""
    for row in range(len(weights)):
        bits = hash_counter(np.uint64(episodes[row]) + np.uint64(step) * GAMMA) >> np.uint64(11)
        remaining = bits * 2.0**-53 * weights[row].sum()
        for action in range(weights.shape[1]):
            if weights[row, action] > 0 and remaining >= 0:
                actions[row] = action
                remaining -= weights[row, action]
