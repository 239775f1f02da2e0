"""Episodes recorded on the reference Minigrid, and assertions that the kernels reproduce them."""

import hashlib
import pickle
import zlib
from dataclasses import replace
from functools import wraps
from importlib.metadata import version
from pathlib import Path
from unittest.mock import patch

import numpy as np
from minigrid.wrappers import FullyObsWrapper

from gridarena.evaluator.cache import read_cached, write_cached
from gridarena.evaluator.envs.minigrid.env import MinigridKernelEnv
from gridarena.evaluator.envs.outcomes import FAILURE, LAVA, SUCCESS, TIMEOUT
from gridarena.evaluator.rollout.collector import RolloutCollector
from gridarena.evaluator.suites import build_suite
from gridarena.plugins.api import Policy
from gridarena.plugins.options import Options


class Recording:
    """One reference episode: the observation before each action and after the last one, and the final step's result."""

    def __init__(self, env, actions, *, with_grid):
        self.mission, self.actions, self.views, self.grids = env.mission, [], [], []
        full_view = FullyObsWrapper(env) if with_grid else None
        observation, reward, terminated, truncated = env.gen_obs(), 0, False, False
        while True:
            self.views.append((observation["image"].tobytes(), observation["direction"]))
            if full_view:
                self.grids.append((full_view.observation(observation)["image"].tobytes(), observation["direction"]))
            if terminated or truncated:
                break
            assert reward == 0
            self.actions.append(int(next(actions)))
            observation, reward, terminated, truncated, _ = env.step(self.actions[-1])
        cell = env.grid.get(*env.agent_pos)
        failure = LAVA if cell and cell.type == "lava" else FAILURE
        self.reward, self.terminated, self.truncated = reward, terminated, truncated
        self.outcome = TIMEOUT if not terminated else SUCCESS if reward > 0 else failure


def cache_recordings(record):
    """Cache a function that runs only the reference Minigrid, by its arguments, its sources and library versions."""
    support_files = [Path(__file__).with_name(name) for name in ("recordings.py", "explorer.py", "babyai_agents.py")]
    sources = [path.read_bytes() for path in (Path(record.__code__.co_filename), *support_files)]
    versions = [version(package) for package in ("minigrid", "gymnasium", "numpy")]
    prefix = hashlib.sha256(repr((sources, versions, record.__name__)).encode()).hexdigest()[:16]

    @wraps(record)
    def load_recordings(*args):
        name = f"recordings/{prefix}/{hashlib.sha256(pickle.dumps(args)).hexdigest()}"
        if content := read_cached(name):
            return pickle.loads(zlib.decompress(content))
        write_cached(name, zlib.compress(pickle.dumps(recordings := record(*args)), 1))
        return recordings

    return load_recordings


def assert_kernels_agree(params, states, recordings, view=None):
    env = MinigridKernelEnv(params, states.copy(), view=view)

    def assert_observations_equal(slots, observations):
        for slot, image, direction in zip(slots.tolist(), *observations[:2], strict=True):
            expected = recordings[slot].grids if view else recordings[slot].views
            assert (image.tobytes(), direction) == expected[env.step_count], f"slot {slot}, step {env.step_count}"

    observations = env.reset()
    assert_observations_equal(env.active, observations)
    while len(slots := env.active):
        actions = np.array([recordings[slot].actions[env.step_count] for slot in slots.tolist()], np.int64)
        observations, *results = env.step(actions)
        assert_observations_equal(env.active, observations)
        if env.active is not slots:
            assert_observations_equal(slots, env.observe(slots))
    assert list(zip(*results, env.returns, env.lengths, env.outcomes, strict=True)) == [
        (episode.reward, episode.terminated, episode.truncated, episode.reward, len(episode.actions), episode.outcome)
        for episode in recordings
    ]


def build_matching_suite(task, recordings):
    """Return the suite of the seeds from 0, after asserting that it reproduces their recordings."""
    suite = build_suite(task, range(len(recordings)))
    source = suite.initial_states
    states = source.take(source.state_indices)
    missions = [source.missions[index] for index in source.mission_indices[source.state_indices]]
    assert missions == [recording.mission for recording in recordings]
    assert_kernels_agree(source.params, states, recordings)
    with_grids = [recording for recording in recordings if recording.grids]
    assert_kernels_agree(source.params, states[: len(with_grids)], with_grids, "full")
    return suite


class ImitationPolicy(Policy):
    """Takes the best recording's action for a recorded observation, and otherwise a hash of the observation."""

    deterministic = memoryless = True

    def __init__(self, recordings):
        self.table = {}
        for recording in sorted(recordings, key=lambda recording: recording.reward):
            self.table.update(zip(recording.views, recording.actions, strict=False))

    def act(self, batch):
        rows = zip(batch.image, batch.direction.tolist(), batch.mission, strict=True)
        return np.array([self._choose(image.tobytes(), direction, mission) for image, direction, mission in rows])

    def _choose(self, image, direction, mission):
        return self.table.get((image, direction), zlib.crc32(image + mission.encode(), direction) % 7)


def assert_optimizations_preserve_results(suite, recordings):
    def collect(suite, **settings):
        return RolloutCollector(ImitationPolicy(recordings), **settings).collect(suite, Options(), record_actions=True)

    optimized, expected = collect(suite), collect(suite, optimize=False)
    assert optimized == expected
    assert optimized.actions == expected.actions
    shortest = np.argsort(optimized.steps)[:2]
    seeds, episode_ids = suite.seeds[shortest], suite.episode_ids[shortest]
    # The fast view is compared with the kernel here, so it needs no verification, and must not fall back.
    with patch("gridarena.evaluator.envs.minigrid.reference.has_exact_fast_view", return_value=True):
        on_reference = collect(replace(suite, seeds=seeds, episode_ids=episode_ids, initial_states=None))
    assert on_reference.actions == [optimized.actions[index] for index in shortest]
    assert on_reference.returns.tolist() == optimized.returns[shortest].tolist()
