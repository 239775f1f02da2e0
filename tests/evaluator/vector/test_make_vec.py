from dataclasses import replace

import gymnasium
import numpy as np
import pytest
from checkpoints import DOORKEY
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers.vector import RecordEpisodeStatistics
from minigrid.wrappers import FullyObsWrapper

import gridarena
from gridarena.evaluator.vector.adapter import KernelVectorEnv


def assert_same(actual, expected):
    assert np.array_equal(actual["image"], expected["image"])
    assert np.array_equal(actual["direction"], expected["direction"])
    assert actual["mission"] == expected["mission"]


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize(
    ("name", "view"),
    [
        (DOORKEY, "partial"),
        ("MiniGrid-Fetch-5x5-N2-v0", "full"),
        ("MiniGrid-Dynamic-Obstacles-Random-6x6-v0", "partial"),
        ("BabyAI-PutNextS5N2Carrying-v1", "partial"),
    ],
)
def test_without_a_pool_it_is_a_sync_vector_env(name, view, mode):
    wrap = FullyObsWrapper if view == "full" else lambda env: env
    reference = SyncVectorEnv([lambda: wrap(gymnasium.make(name, max_steps=15))] * 5, autoreset_mode=mode)
    envs = gridarena.make_vec(name, 5, view=view, autoreset_mode=mode, start_pool=None, threads=2, max_steps=15)
    assert isinstance(envs, KernelVectorEnv)
    assert (envs.observation_space, envs.action_space) == (reference.observation_space, reference.action_space)
    assert_same(envs.reset(seed=7)[0], reference.reset(seed=7)[0])

    for actions in np.random.default_rng(0).integers(envs.single_action_space.n, size=(100, 5)):
        (observations, *signals, info), (expected, *expected_signals, expected_info) = (
            envs.step(actions),
            reference.step(actions),
        )
        assert_same(observations, expected)
        assert np.array_equal(signals, expected_signals)
        assert info.keys() == expected_info.keys()
        ended = signals[1] | signals[2]
        for slot in np.flatnonzero(ended) if info else ():
            assert_same(info["final_obs"][slot], expected_info["final_obs"][slot])
        if mode == AutoresetMode.DISABLED and ended.any():
            assert_same(*(env.reset(options={"reset_mask": ended})[0] for env in (envs, reference)))
    assert_same(envs.reset()[0], reference.reset()[0])
    seeds = [3, None, 2**62, None, 3]
    assert_same(envs.reset(seed=seeds)[0], reference.reset(seed=seeds)[0])


def collect_first_images(seed):
    envs = gridarena.make_vec(DOORKEY, 8, view="full", start_pool=500, max_steps=1)
    images = [envs.reset(seed=seed)[0]["image"]]
    for _ in range(10):
        envs.step(np.zeros(8, int))
        images.append(envs.step(np.zeros(8, int))[0]["image"])
    return np.array(images)


def test_with_a_pool_a_seed_gives_minigrids_layout():
    assert np.array_equal(
        collect_first_images(5)[0, 2], FullyObsWrapper(gymnasium.make(DOORKEY)).reset(seed=7)[0]["image"]
    )


def test_pool_samples_are_reproducible():
    assert np.array_equal(collect_first_images(5), collect_first_images(5))


def test_pool_samples_vary():
    assert len(np.unique(collect_first_images(5).reshape(88, -1), axis=0)) > 70


def test_reset_ignores_options_as_minigrid_does():
    envs = gridarena.make_vec(DOORKEY, 2, start_pool=10)
    assert_same(envs.reset(seed=0, options={"unused": 1})[0], envs.reset(seed=0)[0])


def test_it_works_with_gymnasiums_vector_wrappers():
    envs = RecordEpisodeStatistics(gridarena.make_vec("MiniGrid-GoToDoor-5x5-v0", 4, start_pool=50))
    assert envs.reset(seed=0)[0] in envs.observation_space
    assert envs.step([6] * 4)[-1]["episode"]["l"].tolist() == [1] * 4


def test_invalid_calls_are_rejected():
    envs = gridarena.make_vec(DOORKEY, 2, start_pool=10)
    with pytest.raises(ResetNeeded):
        envs.step([0, 0])
    envs.reset()
    for actions, message in [([0], r"shape \(2,\)"), ([0, 7], "from 0 to 6, got 7"), ([-1, 0], "got -1")]:
        with pytest.raises(ValueError, match=message):
            envs.step(actions)


def test_each_babyai_episode_is_truncated_at_its_own_limit():
    name = "BabyAI-MiniBossLevel-v0"
    envs, reference = gridarena.make_vec(name, 6, start_pool=None), SyncVectorEnv([lambda: gymnasium.make(name)] * 6)
    assert_same(envs.reset(seed=0)[0], reference.reset(seed=0)[0])
    assert len(set(reference.get_attr("max_steps"))) > 1
    for _ in range(sorted(set(reference.get_attr("max_steps")))[1] + 1):
        assert np.array_equal(envs.step([6] * 6)[1:4], reference.step([6] * 6)[1:4])


def test_a_task_without_a_kernel_runs_on_the_reference(monkeypatch):
    monkeypatch.setitem(gymnasium.registry, "Own-v0", replace(gymnasium.spec("BabyAI-GoToLocal-v0"), id="Own-v0"))
    envs = gridarena.make_vec("Own-v0", 2)
    assert isinstance(envs, SyncVectorEnv)
    assert envs.reset(seed=0)[0]["mission"][0] == gymnasium.make("Own-v0").reset(seed=0)[0]["mission"]
