"""A differential test: a model behind a generated stack of wrappers equals its author's loop, or is rejected."""

import json
import random
import re
from typing import NamedTuple

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from minigrid.wrappers import ImgObsWrapper
from networks import randomize_weights
from reference_loop import get_steps_and_returns, run_gymnasium_loop
from stable_baselines3 import A2C, DQN, PPO, SAC
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import gridarena
from gridarena.evaluator.envs.task import Task
from gridarena.evaluator.evaluation import Entry, evaluate_entry
from gridarena.evaluator.suites import load_suite
from gridarena.plugins.checkpoint import find_checkpoint_files
from gridarena.plugins.errors import CheckpointError, GridArenaError

pytestmark = pytest.mark.filterwarnings("ignore")

SEEDS, ENV_KWARGS = range(3), {"max_episode_steps": 25}
SETTINGS = {A2C: {}, PPO: {"n_steps": 8, "batch_size": 8, "n_epochs": 1}, DQN: {"buffer_size": 64}}
SETTINGS[SAC] = SETTINGS[DQN]
ALGORITHMS = {
    "CartPole-v1": (A2C, DQN),
    "MountainCar-v0": (PPO, DQN),
    "Acrobot-v1": (A2C, DQN),
    "LunarLander-v3": (A2C, DQN),
    "Pendulum-v1": (PPO, SAC),
}


def make_unbounded_space(env):
    return spaces.Box(-np.inf, np.inf, env.observation_space.shape, np.float32)


def rescale_observation(env):
    is_bounded = np.isfinite(env.observation_space.high)
    low, high = (np.where(is_bounded, end, sign * np.inf).astype(np.float32) for end, sign in ((0, -1), (1, 1)))
    return wrappers.RescaleObservation(env, low, high)


def mirror_actions(env):
    space = env.action_space
    return wrappers.TransformAction(env, lambda action: space.n - 1 - action if space.shape == () else -action, space)


class Wrapper(NamedTuple):
    apply: object
    changes_policy: bool = True
    """Whether the model acts differently without it."""
    shows_in_zip: bool = True


WRAPPERS = {
    "flatten": Wrapper(wrappers.FlattenObservation, changes_policy=False),
    "statistics": Wrapper(wrappers.RecordEpisodeStatistics, changes_policy=False),
    "reward": Wrapper(lambda env: wrappers.TransformReward(env, lambda reward: reward / 2), changes_policy=False),
    "normalize": Wrapper(wrappers.NormalizeObservation),
    "rescale": Wrapper(rescale_observation),
    "new_space": Wrapper(
        lambda env: wrappers.TransformObservation(env, lambda observation: observation / 3, make_unbounded_space(env))
    ),
    "same_space": Wrapper(
        lambda env: wrappers.TransformObservation(env, lambda observation: 2 * observation + 7, None)
    ),
    "integers": Wrapper(lambda env: wrappers.DtypeObservation(env, np.int32)),
    "mirror": Wrapper(mirror_actions, shows_in_zip=False),
}


class Case(NamedTuple):
    env: str
    algorithm: type
    wrapper_names: tuple[str, ...]
    clip: float | None
    """VecNormalize's `clip_obs`, or None for no VecNormalize."""

    def __str__(self):
        return "-".join([self.env, self.algorithm.__name__, *self.wrapper_names, str(self.clip)])

    def make_env(self, *, has_rewards=True):
        env = gymnasium.make(self.env, **ENV_KWARGS)
        for name in self.wrapper_names:
            env = WRAPPERS[name].apply(env) if has_rewards or name != "reward" else env
        return env


def generate_cases():
    """Each wrapper is the innermost of four stacks."""
    rng = random.Random(0)
    for name in [*WRAPPERS] * 4:
        env = rng.choice([env for env in ALGORITHMS if name != "integers" or env != "CartPole-v1"])
        outer_names = rng.sample(["flatten", "reward"], rng.randrange(2))
        clip = rng.choice([None, None, 10.0, 0.3]) if name != "integers" else None
        yield Case(env, rng.choice(ALGORITHMS[env]), tuple(dict.fromkeys([name, *outer_names])), clip)


def train(case, seed=0, step_count=24, **learn_arguments):
    envs = DummyVecEnv([case.make_env])
    envs = VecNormalize(envs, clip_obs=case.clip) if case.clip else envs
    settings = {"seed": seed, "policy_kwargs": {"net_arch": [16]}, **SETTINGS[case.algorithm]}
    model = case.algorithm("MlpPolicy", envs, **settings).learn(step_count, **learn_arguments)
    randomize_weights(model.policy)
    return model


def save(model, directory, statistics=None):
    model.save(directory / "model.zip")
    if statistics := statistics or model.get_vec_normalize_env():
        statistics.save(directory / "vecnormalize.pkl")
    return directory / "model.zip"


def score_zip(path, env):
    return evaluate_entry(Entry(find_checkpoint_files(path)), load_suite(Task(env, ENV_KWARGS), SEEDS), None)


def run_authors_loop(model, make_env, statistics=None):
    statistics = statistics or model.get_vec_normalize_env()

    def act(observation):
        action = model.predict(statistics.normalize_obs(observation) if statistics else observation, deterministic=True)
        return action[0] if action[0].ndim else int(action[0])

    return pytest.approx(np.array(run_gymnasium_loop(make_env, act, SEEDS)), rel=1e-4)


@pytest.mark.parametrize("case", generate_cases(), ids=str)
def test_a_model_equals_its_authors_loop_or_is_rejected_with_the_cause(tmp_path, case):
    model = train(case)
    path, stack = save(model, tmp_path), [WRAPPERS[name] for name in case.wrapper_names]
    statistics = model.get_vec_normalize_env()
    loaded = case.algorithm.load(path)
    loaded._vec_normalize_env = statistics  # As after loading with env=, but with no wrappers to run.
    routes = {"in_process": lambda: gridarena.evaluate(model, case.env, SEEDS, env_kwargs=ENV_KWARGS)}
    if all(wrapper.shows_in_zip for wrapper in stack):
        routes["zip"] = lambda: score_zip(path, case.env)
        routes["loaded"] = lambda: gridarena.evaluate(loaded, case.env, SEEDS, env_kwargs=ENV_KWARGS)
    for route, score in routes.items():
        try:
            result = score()
        except CheckpointError as error:
            assert any(wrapper.changes_policy for wrapper in stack), (route, error)
            assert re.search("trained behind a wrapper|another wrapper changed", str(error)), (route, error)
        else:
            # Mirrored discrete actions are read as an action_map.
            assert case.wrapper_names[0] == "mirror" or not any(wrapper.changes_policy for wrapper in stack), route
            expected = run_authors_loop(model, lambda: case.make_env(has_rewards=False))
            assert np.array(get_steps_and_returns(result)) == expected, route


@pytest.mark.parametrize("name", ["rescale", "new_space", "same_space"])
def test_the_remedy_scores_the_model_behind_its_wrappers(name):
    model = train(case := Case("MountainCar-v0", PPO, (name,), None))
    assert np.array(get_steps_and_returns(gridarena.evaluate(model, case.make_env(), SEEDS))) == run_authors_loop(
        model, case.make_env
    )


def test_a_declared_scale_must_explain_the_stored_evidence(tmp_path):
    model = train(case := Case("Pendulum-v1", PPO, ("new_space",), None))
    path, settings = save(model, tmp_path), {"seeds": SEEDS, "env_kwargs": ENV_KWARGS}
    result = gridarena.evaluate(path, case.env, options={"scale": 3}, **settings)
    assert np.array(get_steps_and_returns(result)) == run_authors_loop(model, case.make_env)
    with pytest.raises(CheckpointError, match="cannot give its last observation"):
        gridarena.evaluate(path, case.env, options={"scale": 1}, **settings)


def test_an_unbounded_lander_without_a_last_observation_is_rejected(tmp_path):
    model = train(case := Case("LunarLander-v3", A2C, ("normalize",), None))
    model.save(tmp_path / "model.zip", exclude=["_last_obs"])
    with pytest.raises(CheckpointError, match="bounds -inf to inf at index 0"):
        score_zip(tmp_path / "model.zip", case.env)


@pytest.mark.parametrize("env", ["CartPole-v1", "MountainCar-v0"])
def test_two_observations_of_an_off_policy_model_show_a_scaling_within_the_bounds(tmp_path, monkeypatch, env):
    halve = Wrapper(lambda env: wrappers.TransformObservation(env, lambda observation: observation / 2, None))
    monkeypatch.setitem(WRAPPERS, "halve", halve)
    with pytest.raises(CheckpointError, match="another wrapper changed"):
        score_zip(save(train(Case(env, DQN, ("halve",), None), step_count=8), tmp_path), env)


def test_an_action_wrapper_on_minigrid_is_read_from_the_models_environment():
    def make_env():
        return mirror_actions(ImgObsWrapper(gymnasium.make("MiniGrid-Empty-Random-5x5-v0", max_steps=20)))

    model = A2C("MlpPolicy", make_env(), seed=0).learn(5)
    result = gridarena.evaluate(model, "MiniGrid-Empty-Random-5x5-v0", SEEDS, env_kwargs={"max_steps": 20})
    assert result.options["action_map"] in ((6, 5, 4, 3, 2, 1, 0), [6, 5, 4, 3, 2, 1, 0])


def test_rescaled_actions_are_rejected_with_preprocess_too(tmp_path):
    model = A2C("MlpPolicy", wrappers.RescaleAction(gymnasium.make("Pendulum-v1"), -1, 1))
    loaded = A2C.load(save(model, tmp_path))
    for agent, cause in ((model, "RescaleAction changed the actions"), (loaded, "between other bounds")):
        with pytest.raises(CheckpointError, match=cause):
            gridarena.evaluate(agent, "Pendulum-v1", SEEDS, preprocess=lambda observation: observation)


@pytest.mark.parametrize("clip", [10.0, 0.3])
@pytest.mark.parametrize(("env", "algorithm"), [("CartPole-v1", PPO), ("CartPole-v1", DQN), ("Pendulum-v1", SAC)])
def test_only_a_models_own_statistics_are_accepted(tmp_path, env, algorithm, clip):
    model = train(case := Case(env, algorithm, (), clip))
    assert np.array(get_steps_and_returns(score_zip(save(model, tmp_path), env))) == run_authors_loop(
        model, case.make_env
    )
    never_updated = VecNormalize(DummyVecEnv([case.make_env]), clip_obs=clip)
    other_run = train(case._replace(clip=10.0), seed=1).get_vec_normalize_env()
    for statistics, cause in ((never_updated, "updated with 0 observations"), (other_run, "do not reproduce")):
        path = save(model, tmp_path, statistics)
        with pytest.raises(CheckpointError, match=rf"vecnormalize\.pkl holds .* another model.*{cause}"):
            score_zip(path, env)
    with pytest.raises(CheckpointError, match="updated with 0 observations"):
        gridarena.evaluate(algorithm.load(path, env=never_updated), env, SEEDS)


def test_statistics_that_were_never_updated_are_rejected_on_minigrid(tmp_path):
    def make_envs():
        return VecNormalize(DummyVecEnv([lambda: ImgObsWrapper(gymnasium.make("MiniGrid-DoorKey-6x6-v0"))]))

    path = save(A2C("MlpPolicy", make_envs(), seed=0).learn(20), tmp_path, make_envs())
    with pytest.raises(CheckpointError, match="updated with 0 observations"):
        gridarena.evaluate(path, "MiniGrid-DoorKey-6x6-v0", SEEDS)


@pytest.mark.parametrize("algorithm", [PPO, DQN])
def test_a_callbacks_checkpoint_is_scored_with_its_own_or_the_final_statistics(tmp_path, algorithm):
    callback = CheckpointCallback(16, tmp_path / "all", "model", save_vecnormalize=True)
    model = train(case := Case("Acrobot-v1", algorithm, (), 10.0), step_count=48, callback=callback)
    path = (tmp_path / "all" / "model_32_steps.zip").rename(tmp_path / "model.zip")
    own = VecNormalize.load(tmp_path / "all" / "model_vecnormalize_32_steps.pkl", DummyVecEnv([case.make_env]))
    for statistics in (own, model.get_vec_normalize_env()):
        statistics.save(tmp_path / "vecnormalize.pkl")
        expected = run_authors_loop(algorithm.load(path), case.make_env, statistics)
        assert np.array(get_steps_and_returns(score_zip(path, case.env))) == expected


def test_a_real_model_requires_its_own_statistics(real_checkpoints):
    directory = real_checkpoints / "students"
    entry = json.loads((directory / "expected.json").read_text())["fresh_statistics/model.zip"]
    with pytest.raises(GridArenaError, match=entry["names"]):
        gridarena.evaluate(directory / "fresh_statistics" / "model.zip", entry["env"], range(20))
    result = gridarena.evaluate(directory / "true_statistics" / "model.zip", entry["env"], range(20))
    assert result.mean_return == 155.65


RESCALED = {"wrappers": [{"name": "RescaleObservation", "min_obs": 0.0, "max_obs": 1.0}]}


@pytest.mark.parametrize(
    ("algorithm", "env", "wrap", "kwargs", "normalize_arguments"),
    [
        (A2C, "Hopper-v5", None, {}, None),
        (SAC, "Hopper-v5", None, {}, {}),
        (A2C, "Blackjack-v1", wrappers.FlattenObservation, {}, None),
        (DQN, "FrozenLake-v1", wrappers.FlattenObservation, {}, None),
        (DQN, "CartPole-v1", None, {}, {"norm_obs": False}),
        (A2C, "CartPole-v1", None, {}, {"training": False}),
        (A2C, "MountainCar-v0", lambda env: wrappers.RescaleObservation(env, 0.0, 1.0), RESCALED, None),
    ],
)
def test_a_model_that_fits_its_task_is_not_rejected(tmp_path, algorithm, env, wrap, kwargs, normalize_arguments):
    def make_env():
        return (wrap or gymnasium.Wrapper)(gymnasium.make(env, **ENV_KWARGS))

    envs = DummyVecEnv([make_env] * 3)
    envs = envs if normalize_arguments is None else VecNormalize(envs, **normalize_arguments)
    model = algorithm("MlpPolicy", envs, seed=0, policy_kwargs={"net_arch": [16]}, **SETTINGS[algorithm]).learn(30)
    for agent in (model, save(model, tmp_path)):
        result = gridarena.evaluate(agent, env, SEEDS, env_kwargs=ENV_KWARGS | kwargs)
        assert np.array(get_steps_and_returns(result)) == run_authors_loop(model, make_env)
