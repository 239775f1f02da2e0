import gymnasium
import numpy as np
import pytest
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import gridarena
from gridarena.evaluator.vector.adapter import KernelVectorEnv


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "FrozenLake-v1"])
def test_autoreset_matches_a_sync_vector_env(name, mode):
    envs = gridarena.make_vec(name, 6, autoreset_mode=mode, start_pool=50, max_episode_steps=15)
    reference = SyncVectorEnv([lambda: gymnasium.make(name, max_episode_steps=15)] * 6, autoreset_mode=mode)
    assert isinstance(envs, KernelVectorEnv)
    assert (envs.observation_space, envs.action_space) == (reference.observation_space, reference.action_space)
    assert np.array_equal(envs.reset(seed=3)[0], reference.reset(seed=3)[0])
    reference.action_space.seed(0)
    # Later episodes start from the pool, so each environment is compared up to its first restart.
    compared, ended, lengths = np.ones(6, bool), np.zeros(6, bool), np.zeros(6, int)
    for _ in range(40):
        actions = reference.action_space.sample()
        (observations, *signals, info), (expected, *expected_signals, expected_info) = (
            envs.step(actions),
            reference.step(actions),
        )
        assert np.array_equal(np.array(signals)[:, compared], np.array(expected_signals)[:, compared])
        lengths += 1
        if mode == AutoresetMode.NEXT_STEP:
            assert not np.array(signals)[:, ended].any()
            lengths[ended] = 0
        ended, expected_ended = signals[1] | signals[2], expected_signals[1] | expected_signals[2]
        assert np.array_equal(signals[2], lengths == 15)
        if mode == AutoresetMode.SAME_STEP:
            assert all(
                np.array_equal(info["final_obs"][index], expected_info["final_obs"][index])
                for index in np.flatnonzero(ended & compared)
            )
            compared &= ~ended
        assert np.array_equal(observations[compared], expected[compared])
        compared &= ~ended
        if mode != AutoresetMode.NEXT_STEP:
            lengths[ended] = 0
        for vector_env, mask in ((envs, ended), (reference, expected_ended)):
            if mode == AutoresetMode.DISABLED and mask.any():
                vector_env.reset(options={"reset_mask": mask})


def collect_states():
    envs = gridarena.make_vec("FrozenLake-v1", 40, start_pool=1, max_episode_steps=8)
    envs.reset(seed=1)
    return np.array([envs.step(np.full(40, 3))[0] for _ in range(17)])


def test_later_episodes_are_reproducible():
    assert np.array_equal(collect_states(), collect_states())


def test_later_episodes_from_one_pool_entry_differ():
    assert len(np.unique(collect_states()[9:], axis=1).T) > 20


def test_invalid_calls_are_rejected():
    envs = gridarena.make_vec("Taxi-v4", 2, start_pool=5)
    with pytest.raises(ResetNeeded):
        envs.step([0, 0])
    envs.reset()
    for actions, message in [([0, 6], "from 0 to 5, got 6"), ([-1, 0], "got -1"), ([0], r"shape \(2,\), got \(1,\)")]:
        with pytest.raises(ValueError, match=message):
            envs.step(actions)
    for arguments, message in [
        ({"options": {"low": 0}}, "got 'low'"),
        ({"options": {"reset_mask": [True]}}, r"must have shape \(2,\), got \(1,\)"),
        ({"seed": [1, 2, 3]}, "length 2, got length 3"),
    ]:
        with pytest.raises(ValueError, match=message):
            envs.reset(**arguments)


@pytest.mark.parametrize(("name", "start_pool"), [("LunarLander-v3", 10), ("CartPole-v1", None)])
def test_without_a_kernel_or_a_pool_it_is_a_sync_vector_env(name, start_pool):
    envs = gridarena.make_vec(name, 2, start_pool=start_pool)
    assert isinstance(envs, SyncVectorEnv)
    assert np.array_equal(envs.reset(seed=5)[0][1], gymnasium.make(name).reset(seed=6)[0])
