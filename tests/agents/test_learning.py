import gymnasium
import numpy as np
import pytest
import torch
from checkpoints import CourseMlp
from minigrid.core.grid import Grid
from minigrid.core.mission import MissionSpace
from minigrid.core.world_object import Ball
from minigrid.minigrid_env import MiniGridEnv

import gridarena
from gridarena.agents.dqn.trainer import DqnLearner, QNetwork, ReplayBuffer
from gridarena.agents.lstm.network import CORES, GridInputs, GridNetwork
from gridarena.agents.lstm.trainer import RecurrentPpoLearner
from gridarena.agents.tabular.trainer import TabularLearner
from gridarena.agents.training.run import TrainingRun

DOORKEY = "MiniGrid-DoorKey-5x5-v0"
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


class CueRecallEnv(MiniGridEnv):
    """A ball shows for one step. Two steps later, a red one asks for action 0 and a blue one for action 1."""

    def __init__(self):
        super().__init__(MissionSpace(lambda: "remember"), 3, max_steps=3, agent_view_size=3, see_through_walls=True)
        self.action_space = gymnasium.spaces.Discrete(2)

    def _gen_grid(self, width, height):
        self.grid, self.agent_pos, self.agent_dir = Grid(width, height), (0, 1), 0
        self.answer = self.np_random.integers(2)
        self.put_obj(Ball(["red", "blue"][self.answer]), 1, 1)

    def step(self, action):
        self.step_count += 1
        self.grid.set(1, 1, None)
        is_over = self.step_count == 3
        return self.gen_obs(), float(is_over and action == self.answer), is_over, False, {}


@pytest.fixture
def cue_recall_env(monkeypatch):
    monkeypatch.setitem(gymnasium.registry, "Flash-v0", gymnasium.envs.registration.EnvSpec("Flash-v0", CueRecallEnv))
    return "Flash-v0"


def train_and_evaluate(learner_class, env, directory, device="cpu", stop_at=np.inf, **settings):
    """Train until the end, or until the validation return reaches `stop_at`, and evaluate on other seeds."""
    arguments = {name: str(value) for name, value in settings.items()}
    training = gridarena.Training(env, 0, directory / "agent.safetensors", device, settings=arguments)
    for point in TrainingRun(training, learner_class(training)).run_iterations():
        if point and point.validation_return >= stop_at:
            break
    return gridarena.evaluate(training.out, env, range(100), device=device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("core", CORES)
def test_each_core_learns_to_remember(core, device, cue_recall_env, tmp_path):
    result = train_and_evaluate(
        RecurrentPpoLearner,
        cue_recall_env,
        tmp_path,
        device,
        core=core,
        steps=6000,
        envs=32,
        horizon=6,
        validations=4,
        stop_at=1,
    )
    assert (result.agent, result.device, result.mean_return) == ("lstm", device, 1)


@pytest.mark.parametrize("device", DEVICES)
def test_dqn_learns(device, tmp_path):
    result = train_and_evaluate(
        DqnLearner, DOORKEY, tmp_path, device, steps=3e5, warm_up=1e5, epsilon_steps=3e4, validations=15, stop_at=0.95
    )
    assert (result.agent, result.device, result.calibrated) == ("dqn", device, [])
    assert result.mean_return > 0.9


def test_tabular_learns(tmp_path):
    result = train_and_evaluate(TabularLearner, DOORKEY, tmp_path, steps=1e6, validations=8)
    assert result.agent == "tabular"
    assert result.mean_return > 0.95


def test_saved_dqn_weights_take_raw_images():
    torch.manual_seed(0)
    network, course = QNetwork(147, 7), CourseMlp()
    network.mean.uniform_(0, 5)
    network.spread.uniform_(0.3, 2)
    course.load_state_dict(network.export_weights())
    images = torch.randint(10, (20, 3, 7, 7), dtype=torch.uint8)
    torch.testing.assert_close(course(images.float()), network(images.flatten(1)))


@pytest.mark.parametrize("capacity", [12, 13, 100])
def test_n_step_targets_follow_one_episodes_greedy_steps(capacity):
    rng, steps, envs = np.random.default_rng(capacity), 20, 3
    numbers = np.arange(steps * envs).reshape(steps, envs, 1)
    rewards, terminated = rng.random((steps, envs)), rng.random((steps, envs)) < 0.2
    follows = (rng.random((steps, envs)) < 0.8) & ~np.roll(terminated, 1, axis=0)
    replay = ReplayBuffer(capacity, envs, np.zeros(1, np.uint8))
    for time, image in enumerate(numbers):
        ending = {"terminated": terminated[time], "follows": follows[time]}
        replay.add(image=image, action=np.zeros(envs), reward=rewards[time], next_image=image + 100, **ending)

    for image, _, reward, next_image, discount in zip(*replay.get_batch(np.arange(len(replay)), 3, 0.5), strict=True):
        time, env = divmod(int(image[0]), envs)
        times = [time]
        while len(times) < 3 and times[-1] + 1 < steps and follows[times[-1] + 1, env]:
            times.append(times[-1] + 1)
        assert reward == pytest.approx(rewards[times, env] @ 0.5 ** np.arange(len(times)))
        assert next_image == numbers[times[-1], env] + 100
        assert discount == (0 if terminated[times[-1], env] else 0.5 ** len(times))


@pytest.mark.parametrize("core", CORES)
def test_the_recurrent_state_is_reset_between_episodes(core):
    torch.manual_seed(0)
    network = GridNetwork(core, 16, 9, 7)
    bags = network.extend_missions(torch.empty(0), ["get a key", "get a ball"])
    first = torch.zeros(6, 4, dtype=torch.bool)
    first[3] = True
    inputs = GridInputs(torch.randint(198, (6, 4, 9)), torch.randint(4, (6, 4)), torch.randint(2, (6, 4)), first)
    from_start = network(inputs, bags, torch.randn(4, network.core.state_size))[1]
    from_reset = network(GridInputs(*(field[3:] for field in inputs)), bags, torch.zeros(4, network.core.state_size))[1]
    torch.testing.assert_close(from_start[3:], from_reset)


class EchoEnv(gymnasium.Env):
    """One step, whose reward is minus the distance from the action to the observed number."""

    def __init__(self, is_continuous):
        self.observation_space = gymnasium.spaces.Discrete(3)
        self.action_space = gymnasium.spaces.Box(-1, 3, (1,)) if is_continuous else gymnasium.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.target = int(self.np_random.integers(3))
        return self.target, {}

    def step(self, action):
        return self.target, -abs(np.sum(action) - self.target), True, False, {}


@pytest.mark.parametrize(
    ("learner_class", "is_continuous", "settings"),
    [
        (TabularLearner, False, {"steps": 3000, "envs": 16}),
        (DqnLearner, False, {"steps": 1200, "warm_up": 200, "epsilon_steps": 500}),
        (RecurrentPpoLearner, False, {"steps": 3000, "envs": 32, "horizon": 4, "reward_scale": 1}),
        (
            RecurrentPpoLearner,
            True,
            {"steps": 8000, "envs": 32, "horizon": 4, "reward_scale": 1, "learning_rate": 0.01},
        ),
    ],
)
def test_each_agent_learns_a_task_that_is_not_minigrids(monkeypatch, tmp_path, learner_class, is_continuous, settings):
    spec = gymnasium.envs.registration.EnvSpec("Echo-v0", lambda: EchoEnv(is_continuous), max_episode_steps=1)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    assert (
        train_and_evaluate(learner_class, spec.id, tmp_path, validations=6, stop_at=-0.15, **settings).mean_return
        > -0.2
    )


class PixelEnv(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(0, 255, (96, 96, 3), np.uint8), gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros((96, 96, 3), np.uint8), {}

    def step(self, action):
        return np.zeros((96, 96, 3), np.uint8), 0.0, True, False, {}


@pytest.mark.parametrize(
    ("learner_class", "env", "message"),
    [
        (TabularLearner, "CartPole-v1", "needs discrete states"),
        (DqnLearner, "Pendulum-v1", "continuous"),
        (DqnLearner, "Pixels-v0", "pixels"),
    ],
)
def test_an_unsupported_task_is_rejected(monkeypatch, tmp_path, learner_class, env, message):
    spec = gymnasium.envs.registration.EnvSpec("Pixels-v0", PixelEnv, max_episode_steps=1)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    with pytest.raises(gridarena.GridArenaError, match=message):
        train_and_evaluate(learner_class, env, tmp_path)
