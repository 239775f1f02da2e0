"""A differential test: a generated task or `env=` object equals a plain loop, or is rejected with its cause."""

import random
import zlib
from collections.abc import Callable
from typing import NamedTuple

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from gymnasium.envs.registration import EnvSpec
from minigrid.envs import EmptyEnv
from minigrid.wrappers import PositionBonus, ReseedWrapper
from reference_loop import CONTROLLERS, get_steps_and_returns, run_gymnasium_loop
from stable_baselines3.common.vec_env import DummyVecEnv

import gridarena
from gridarena.plugins.errors import GridArenaError, TaskError

pytestmark = pytest.mark.filterwarnings("ignore")

SEEDS, ROOM = range(4), "MiniGrid-Empty-Random-5x5-v0"
ARGUMENTS = {
    "CartPole-v1": {"sutton_barto_reward": [True, False], "max_episode_steps": [15, 500]},
    "Pendulum-v1": {"g": [9.81, 2], "max_episode_steps": [15]},
    "MountainCar-v0": {"goal_velocity": [0.01], "max_episode_steps": [150]},
    "Acrobot-v1": {"max_episode_steps": [30]},
    "FrozenLake-v1": {"is_slippery": [False, True], "map_name": ["8x8"]},
    "LunarLander-v3": {"gravity": [-5.0], "enable_wind": [False], "max_episode_steps": [30]},
    ROOM: {"max_steps": [30], "max_episode_steps": [12], "agent_view_size": [5]},
}
ATTRIBUTES = {
    "CartPole-v1": [("length", 2), ("x_threshold", 0.9)],
    "Pendulum-v1": [("m", 2.0)],
    "MountainCar-v0": [("goal_position", 0.0)],
    "Acrobot-v1": [("LINK_MASS_1", 2.0), ("torque_noise_max", 0.1)],
    "FrozenLake-v1": [("initial_state_distrib", np.eye(16)[14])],
    "LunarLander-v3": [("wind_power", 1.0)],
    ROOM: [("agent_start_pos", (1, 1)), ("_reward", lambda: 5.0)],
}


def make_agent(env_id):
    """It acts on every bit of the observation."""
    action_space = gymnasium.make(env_id).action_space

    def act(observation):
        values = np.asarray(observation["image"] if isinstance(observation, dict) else observation)
        digest = zlib.crc32(values.tobytes())
        return int(digest % min(action_space.n, 3)) if action_space.shape == () else np.float32([np.sin(digest)])

    return act


class RareBonus(gymnasium.Wrapper):
    def step(self, action):
        observation, reward, terminated, truncated, info = super().step(action)
        return observation, reward + 100 * (terminated and reward > 0.99), terminated, truncated, info


class FixedSeed(gymnasium.ObservationWrapper):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=5)

    def observation(self, observation):
        return observation


class ReadsState(gymnasium.ObservationWrapper):
    def observation(self, observation):
        return np.float32([self.unwrapped.np_random.bit_generator.state["state"]["state"] % 1000])


def set_attribute(env, rng):
    name, value = rng.choice(ATTRIBUTES[env.spec.id])
    setattr(env.unwrapped, name, value)
    return env


def assign_time_limit(env, _):
    env = wrappers.TimeLimit(env, 400)
    assert env.spec.max_episode_steps == 400
    env._max_episode_steps = 7
    return env


def use_for_training(env, _):
    env.action_space.seed(0)
    env.reset(seed=9)
    for _ in range(150):
        if any(env.step(env.action_space.sample())[2:4]):
            env.reset()
    return env


def scale_observations(env, _):
    if isinstance(env.observation_space, spaces.Box):
        return wrappers.TransformObservation(env, lambda observation: observation / 2, None)
    return env


class Change(NamedTuple):
    apply: Callable
    cause: str | None = None
    """None where the object must be scored."""


CHANGES = {
    "used": Change(use_for_training),
    "recorded": Change(lambda env, _: wrappers.RecordEpisodeStatistics(env)),
    "scaled": Change(scale_observations),
    "inner_limit": Change(lambda env, _: wrappers.TimeLimit(wrappers.TimeLimit(env, 6), 300)),
    "assigned_limit": Change(assign_time_limit),
    "attribute": Change(set_attribute, r"differs from .*: its (attribute|method) \w+"),
    "reward": Change(lambda env, _: wrappers.TransformReward(env, lambda reward: 2 * reward), "TransformReward may"),
    "normalized_reward": Change(lambda env, _: wrappers.NormalizeReward(env), "NormalizeReward may change"),
    "rare_bonus": Change(lambda env, _: RareBonus(env), "RareBonus may change"),
    "fixed_seed": Change(lambda env, _: FixedSeed(env), "changes the seed"),
    "delayed": Change(lambda env, _: wrappers.DelayObservation(env, 1), "keeps a state"),
    "reads_state": Change(lambda env, _: ReadsState(env), "reads the environment's"),
}


def generate_arguments(env_id, rng):
    return {name: rng.choice(values) for name, values in ARGUMENTS[env_id].items() if rng.random() < 0.6}


@pytest.mark.parametrize("change_name", CHANGES)
@pytest.mark.parametrize("env_id", ARGUMENTS)
def test_an_environment_object_equals_its_plain_loop_or_is_rejected(env_id, change_name):
    def make_env():
        rng = random.Random(f"{env_id} {change_name}")
        kwargs = generate_arguments(env_id, rng)
        return change.apply(gymnasium.make(env_id, **kwargs), rng)

    change, act = CHANGES[change_name], make_agent(env_id)
    if (env_id, change_name) == (ROOM, "delayed"):
        change = Change(lambda env, _: PositionBonus(ReseedWrapper(env)), "changes the seed")
    if change.cause:
        with pytest.raises(GridArenaError, match=change.cause):
            gridarena.evaluate(act, make_env(), SEEDS)
    else:
        assert get_steps_and_returns(gridarena.evaluate(act, make_env(), SEEDS)) == run_gymnasium_loop(
            make_env, act, SEEDS
        )


def generate_tasks():
    """Each value of each argument alone, and three random combinations for each id."""
    rng = random.Random(0)
    for env_id, arguments in ARGUMENTS.items():
        yield from ((env_id, {name: value}) for name, values in arguments.items() for value in values)
        yield from ((env_id, generate_arguments(env_id, rng)) for _ in range(3))


TYPED_TASKS = [task for task in generate_tasks() if any(not isinstance(value, str) for value in task[1].values())]


@pytest.mark.parametrize(("env_id", "kwargs"), list(generate_tasks()), ids=str)
def test_a_task_with_arguments_matches_the_reference_loop(env_id, kwargs):
    act = CONTROLLERS.get(env_id) or make_agent(env_id)
    result = gridarena.evaluate(act, env_id, SEEDS, env_kwargs=kwargs)
    assert get_steps_and_returns(result) == run_gymnasium_loop(lambda: gymnasium.make(env_id, **kwargs), act, SEEDS)
    if env_id == "CartPole-v1":
        is_registered = kwargs.items() <= {"sutton_barto_reward": False, "max_episode_steps": 500}.items()
        assert result.outcomes == {"success" if is_registered else "finished": len(SEEDS)}


@pytest.mark.parametrize(("env_id", "kwargs"), TYPED_TASKS, ids=str)
def test_an_argument_given_as_text_is_rejected(env_id, kwargs):
    for name, value in kwargs.items():
        if not isinstance(value, str):
            with pytest.raises(TaskError, match=f"The argument {name} of {env_id} must be"):
                gridarena.evaluate(lambda _: 0, env_id, SEEDS, env_kwargs=kwargs | {name: str(value).lower()})


class Echo(gymnasium.Env):
    """Its observations are zeros until `from_step`, and then `value`."""

    action_space = spaces.Discrete(2)

    def __init__(self, space, value, from_step):
        self.observation_space, self.value, self.from_step = space, value, from_step

    def reset(self, *, seed=None, options=None):
        self.step_count = 0
        return self.observe(), {}

    def step(self, action):
        self.step_count += 1
        return self.observe(), float(action), False, False, {}

    def observe(self):
        space = self.observation_space
        return self.value if self.step_count >= self.from_step else np.zeros(space.shape, space.dtype)[()]


BYTES, FLOATS = spaces.Box(0, 9, (2,), np.uint8), spaces.Box(-1, 1, (2, 3), np.float32)


@pytest.mark.parametrize("from_step", [0, 150])
@pytest.mark.parametrize(
    ("space", "value", "cause"),
    [
        (BYTES, np.array([0.5, 0.0]), "uint8 cannot hold its value 0.5"),
        (BYTES, np.array([256, 0]), "uint8 cannot hold its value 256"),
        (BYTES, np.array([-1, 0]), "uint8 cannot hold its value -1"),
        (BYTES, np.array([np.nan, 0]), "uint8 cannot hold its value nan"),
        (BYTES, np.array(["1", "0"]), "it has the dtype"),
        (BYTES, np.array([1.0, 0.0]), None),
        (BYTES, [1, 0], None),
        (FLOATS, np.eye(3, 2), r"it has the shape \[3, 2\]"),
        (FLOATS, np.full((2, 3), 1e300), "float32 cannot hold"),
        (FLOATS, np.full((2, 3), 0.1), None),
        (FLOATS, np.full((2, 3), 5.0), None),
        (spaces.Discrete(3), 0.5, "int64 cannot hold its value 0.5"),
        (spaces.Discrete(3), 3, "3 is not from 0 to 2"),
        (spaces.Discrete(3), -1, "-1 is not from 0 to 2"),
        (spaces.Discrete(3), np.array([2]), None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_observation_reaches_the_agent_unchanged_or_is_rejected(monkeypatch, space, value, cause, from_step):
    def act(observation):
        return int(np.ravel(observation)[0] > 0)

    spec = EnvSpec("Echo-v0", lambda: Echo(space, value, from_step), max_episode_steps=160, disable_env_checker=True)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    if cause:
        with pytest.raises(TaskError, match=f"At step {from_step}, Echo-v0 gave .*{cause}"):
            gridarena.evaluate(act, spec.id, [0, 1])
    else:
        assert get_steps_and_returns(gridarena.evaluate(act, spec.id, [0, 1])) == run_gymnasium_loop(
            spec.id, act, [0, 1]
        )


@pytest.mark.parametrize(("step_reward", "outcome"), [(0.01, "timeout"), (-1, "success")])
def test_a_minigrid_subclass_with_other_rewards_keeps_its_outcomes(monkeypatch, step_reward, outcome):
    class Shaped(EmptyEnv):
        def step(self, action):
            observation, reward, *rest = super().step(action)
            return observation, reward + step_reward, *rest

    def act(observation):
        return 0 if outcome == "timeout" else 1 if observation["image"][3, 5, 0] == 2 else 2

    monkeypatch.setitem(gymnasium.registry, "Shaped-v0", EnvSpec("Shaped-v0", Shaped, kwargs={"size": 5}))
    result = gridarena.evaluate(act, "Shaped-v0", SEEDS)
    assert (get_steps_and_returns(result), result.outcomes) == (
        run_gymnasium_loop("Shaped-v0", act, SEEDS),
        {outcome: len(SEEDS)},
    )


def test_fractions_in_a_minigrid_image_are_rejected(monkeypatch):
    class Divided(EmptyEnv):
        def gen_obs(self):
            observation = super().gen_obs()
            return observation | {"image": observation["image"] / 10}

    monkeypatch.setitem(gymnasium.registry, "Divided-v0", EnvSpec("Divided-v0", Divided))
    with pytest.raises(TaskError, match="uint8 cannot hold"):
        gridarena.evaluate(lambda _: 0, "Divided-v0", [0])


def make_long_pole():
    (env := gymnasium.make("CartPole-v1")).unwrapped.length = 2
    return env


def make_changed_vectors():
    sync_envs = gridarena.make_vec("CartPole-v1", 2, start_pool=None)
    sync_envs.set_attr("length", [0.5, 2])
    sb3 = gridarena.make_sb3_vec("CartPole-v1", 2, start_pool=None)
    sb3.env.set_attr("length", 2)
    return [DummyVecEnv([lambda: gymnasium.make("CartPole-v1"), make_long_pole]), sync_envs, sb3]


def test_every_member_of_a_vector_environment_is_verified():
    for envs in make_changed_vectors():
        with pytest.raises(TaskError, match=r"its attribute length is 2, not 0\.5"):
            gridarena.evaluate(lambda _: 0, envs, SEEDS)
    mixed = DummyVecEnv([lambda: gymnasium.make("Pendulum-v1"), lambda: gymnasium.make("Pendulum-v1", g=2.0)])
    with pytest.raises(TaskError, match="members of this vector environment differ"):
        gridarena.evaluate(lambda _: 0, mixed, SEEDS)


def test_a_change_inside_a_simulators_model_shows_in_its_episodes():
    (env := gymnasium.make("Hopper-v5")).unwrapped.model.body_mass[1] *= 2
    with pytest.raises(TaskError, match="its observation differs at step 1"):
        gridarena.evaluate(lambda _: np.zeros(3), env, SEEDS)


def test_an_environment_without_its_time_limit_is_rejected():
    with pytest.raises(TaskError, match="has no TimeLimit, and CartPole-v1 has one of 500"):
        gridarena.evaluate(lambda _: 0, gymnasium.make("CartPole-v1").unwrapped, SEEDS)


def test_every_call_that_takes_an_environment_verifies_it(tmp_path):
    for call in (
        lambda: gridarena.export(lambda _: 0, tmp_path / "agent.npy", env=make_long_pole()),
        lambda: gridarena.submit(lambda _: 0, "course", env=make_long_pole()),
        lambda: gridarena.study(tmp_path, make_long_pole()),
    ):
        with pytest.raises(TaskError, match="attribute length"):
            call()


def test_every_call_that_scores_an_environment_rejects_a_reward_wrapper(tmp_path):
    env = wrappers.ClipReward(gymnasium.make(ROOM), 0, 0.5)
    for call in (lambda: gridarena.evaluate(lambda _: 0, env, SEEDS), lambda: gridarena.study(tmp_path, env)):
        with pytest.raises(TaskError, match="ClipReward"):
            call()
