"""Agents as students write them. Each has the arguments of its one call, and the loop that its author would write."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import gymnasium
import numpy as np
import torch
from checkpoints import DOORKEY, CourseMlp
from gymnasium.wrappers import FlattenObservation, FrameStackObservation, NormalizeObservation
from minigrid import wrappers
from networks import randomize_weights
from sb3_models import train_sb3_model
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize
from torch import nn
from torch.nn import functional

TASKS = [DOORKEY, "MiniGrid-Fetch-6x6-N2-v0"]
WORDS = ["", "a", "ball", "blue", "green", "grey", "key", "purple", "red", "yellow"]


@dataclass
class StudentAgent:
    model: object
    arguments: dict
    start_episode: Callable
    """Returns the function from an observation to an action for one episode."""
    wrap: Callable = field(default=lambda env: env)


def run_author_loop(student, env_id, seeds, **env_kwargs):
    """The actions that reach Minigrid."""
    env, episodes = student.wrap(gymnasium.make(env_id, **env_kwargs)), []
    step = env.unwrapped.step
    env.unwrapped.step = lambda action: episodes[-1].append(int(action)) or step(action)
    with torch.no_grad():
        for seed in seeds:
            episodes.append(bytearray())
            observation, act, is_done = env.reset(seed=seed)[0], student.start_episode(), False
            while not is_done:
                observation, _, terminated, truncated, _ = env.step(int(act(observation)))
                is_done = terminated or truncated
    return list(map(bytes, episodes))


def to_batch(value, dtype=torch.float32):
    return torch.as_tensor(np.array(value), dtype=dtype)[None]


def make_memoryless_agent(model, preprocess, seed=0, **arguments):
    model, actions = randomize_weights(model, seed), arguments.get("action_map", range(7))

    def act(observation):
        inputs = preprocess(observation)
        inputs = [torch.as_tensor(np.array(value))[None] for value in (inputs if type(inputs) is tuple else [inputs])]
        return actions[model(*(value.float() if value.is_floating_point() else value for value in inputs)).argmax()]

    return StudentAgent(model, {"preprocess": preprocess, **arguments}, lambda: act)


def make_wrapped_env_agent(wrap, model, trained_on=None):
    """A module that was trained on what a wrapped environment gives."""
    model = randomize_weights(model)
    env = trained_on or wrap(gymnasium.make(DOORKEY))
    return StudentAgent(model, {"env": env}, lambda: lambda observation: model(to_batch(observation)).argmax(), wrap)


def make_mlp(inputs, outputs=7):
    return CourseMlp((inputs, 64, outputs), nn.Tanh).fc


def encode_one_hot(observation):
    image = observation["image"]
    return np.concatenate(
        [np.eye(count, dtype=np.float32)[image[..., channel]] for channel, count in enumerate((11, 6, 3))], -1
    )


def make_numpy_one_hot_agent():
    return make_memoryless_agent(make_mlp(980), lambda observation: encode_one_hot(observation).ravel(), seed=1)


def make_torch_one_hot_cnn_agent():
    def preprocess(observation):
        return functional.one_hot(torch.tensor(observation["image"][..., 0]).long(), 11).permute(2, 0, 1).float()

    return make_memoryless_agent(
        nn.Sequential(nn.Conv2d(11, 8, 3, padding=1), nn.Tanh(), nn.MaxPool2d(2), make_mlp(72)), preprocess
    )


def make_fixed_statistics_agent():
    return make_memoryless_agent(
        make_mlp(147),
        lambda observation: (observation["image"] - np.array([2.1, 1.5, 0.1])) / np.array([1.9, 2.0, 0.4]),
    )


def make_concatenated_direction_agent():
    def preprocess(observation):
        return np.append(observation["image"].ravel() / 5 - 1, observation["direction"] / 3)

    return make_memoryless_agent(make_mlp(148, 5), preprocess, action_map=[0, 1, 2, 3, 5])


class MissionNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.direction, self.head = nn.Embedding(len(WORDS), 4), nn.Embedding(4, 4), make_mlp(147 + 4 + 12)

    def forward(self, image, direction, words):
        return self.head(
            torch.cat([image.flatten(1), 9 * self.direction(direction), 9 * self.words(words).flatten(1)], 1)
        )


def make_mission_input_agent():
    def preprocess(observation):
        known = [WORDS.index(word) for word in observation["mission"].split() if word in WORDS]
        return observation["image"] / 4, observation["direction"], [*known, 0, 0, 0][:3]

    return make_memoryless_agent(MissionNetwork(), preprocess)


def make_torch_standardised_agent():
    def preprocess(observation):
        image = torch.as_tensor(observation["image"]).float()
        return (image - image.mean()) / image.std()

    return make_memoryless_agent(make_mlp(147), preprocess)


def make_frame_stack_agent():
    model = randomize_weights(nn.Sequential(nn.Conv2d(4, 4, 2), nn.Tanh(), make_mlp(144)))

    def preprocess(observation):
        return observation["image"][..., 0] / 3

    def start_episode():
        frames = deque(maxlen=4)

        def act(observation):
            frames.extend([preprocess(observation)] * (1 if frames else 4))
            return model(to_batch(frames)).argmax()

        return act

    return StudentAgent(model, {"preprocess": preprocess, "stack": 4}, start_episode)


class LstmCellNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.cell, self.actor, self.critic = (
            make_mlp(984, 32),
            nn.LSTMCell(32, 16),
            make_mlp(16, 4),
            make_mlp(16, 1),
        )

    def forward(self, inputs, state):
        hidden, memory = self.cell(self.encoder(inputs) * 4, state)
        return self.actor(hidden), self.critic(hidden), (hidden, memory)


def make_recurrent_one_hot_agent():
    model, actions = randomize_weights(LstmCellNetwork()), [0, 1, 2, 5]

    def preprocess(observation):
        return np.concatenate([encode_one_hot(observation).ravel(), np.eye(4)[observation["direction"]]])

    def start_episode():
        state = [None]

        def act(observation):
            scores, _, state[0] = model(to_batch(preprocess(observation)), state[0])
            return actions[scores.argmax()]

        return act

    return StudentAgent(model, {"preprocess": preprocess, "action_map": actions}, start_episode)


class CleanRlLstm(nn.Module):
    def __init__(self):
        super().__init__()
        self.network, self.lstm = make_mlp(147, 32), nn.LSTM(32, 16)
        self.actor, self.critic = nn.Linear(16, 7), nn.Linear(16, 1)

    def get_states(self, x, lstm_state, done):
        hidden, steps = self.network(x / 3.0).reshape(-1, 1, 32), []
        for step, is_done in zip(hidden, done.reshape(-1, 1), strict=True):
            masked_state = tuple((1.0 - is_done).view(1, -1, 1) * part for part in lstm_state)
            step, lstm_state = self.lstm(step[None], masked_state)
            steps.append(step)
        return torch.cat(steps).flatten(0, 1), lstm_state

    def get_action_and_value(self, x, lstm_state, done, action=None):
        hidden, lstm_state = self.get_states(x, lstm_state, done)
        distribution = torch.distributions.Categorical(logits=self.actor(hidden))
        action = distribution.sample() if action is None else action
        return action, distribution.log_prob(action), distribution.entropy(), self.critic(hidden), lstm_state


def make_cleanrl_lstm_agent():
    model = randomize_weights(CleanRlLstm())

    def start_episode():
        state = [(torch.zeros(1, 1, 16), torch.zeros(1, 1, 16))]

        def act(image):
            hidden, state[0] = model.get_states(to_batch(image), state[0], torch.zeros(1))
            return model.actor(hidden).argmax()

        return act

    envs = gymnasium.vector.SyncVectorEnv([lambda: wrappers.ImgObsWrapper(gymnasium.make(DOORKEY))])
    return StudentAgent(model, {"env": envs}, start_episode, wrappers.ImgObsWrapper)


class CleanRlAgent(nn.Module):
    def __init__(self):
        super().__init__()
        self.critic, self.actor = make_mlp(147, 1), make_mlp(147)

    def get_action_and_value(self, x, action=None):
        distribution = torch.distributions.Categorical(logits=self.actor(x))
        action = distribution.sample() if action is None else action
        return action, distribution.log_prob(action), distribution.entropy(), self.critic(x)


def make_cleanrl_normalised_agent():
    def normalise(env):
        return NormalizeObservation(FlattenObservation(wrappers.ImgObsWrapper(env)), epsilon=0.1)

    def freeze_statistics(env):
        env = normalise(env)
        env.obs_rms, env.update_running_mean = trained_on.obs_rms, False
        return env

    model, trained_on = randomize_weights(CleanRlAgent()), normalise(gymnasium.make(DOORKEY))
    for seed in range(50):
        trained_on.reset(seed=seed)
    return StudentAgent(
        model,
        {"env": trained_on},
        lambda: lambda observation: model.actor(to_batch(observation)).argmax(),
        freeze_statistics,
    )


class PixelNetwork(nn.Module):
    def __init__(self, cells):
        super().__init__()
        self.encoder, self.head = nn.Conv2d(3, 4, 8, stride=8), make_mlp(4 * cells)

    def forward(self, pixels):
        return self.head(self.encoder(pixels.permute(0, 3, 1, 2) / 64).tanh())


def make_pixel_agent():
    return make_wrapped_env_agent(
        lambda env: wrappers.ImgObsWrapper(wrappers.RGBImgPartialObsWrapper(env)), PixelNetwork(49)
    )


def make_flat_obs_agent():
    return make_wrapped_env_agent(wrappers.FlatObsWrapper, make_mlp(2835))


class DirectionWrapper(gymnasium.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.observation_space = gymnasium.spaces.Box(0, 9, (148,))

    def observation(self, observation):
        return np.append(observation["image"].ravel(), 3 * self.unwrapped.agent_dir).astype(np.float32) / 3


class ActionSubsetWrapper(gymnasium.ActionWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.action_space = gymnasium.spaces.Discrete(4)

    def action(self, action):
        return (0, 1, 2, 5)[action]


def make_custom_wrapper_agent():
    def wrap(env):
        return FlattenObservation(
            FrameStackObservation(ActionSubsetWrapper(DirectionWrapper(env)), 3, padding_type="zero")
        )

    return make_wrapped_env_agent(wrap, make_mlp(3 * 148, 4))


def make_sb3_normalised_stack_agent():
    def wrap(env):
        return FlattenObservation(wrappers.ImgObsWrapper(env))

    model = train_sb3_model(PPO, "MlpPolicy", wrap, lambda envs: VecNormalize(VecFrameStack(envs, 2), epsilon=0.5))

    def start_episode():
        frames = deque([np.zeros(147, np.uint8)], maxlen=2)

        def act(image):
            frames.append(image)
            return model.predict(model.get_env().normalize_obs(np.concatenate(frames)), deterministic=True)[0]

        return act

    return StudentAgent(model, {"env": model.get_env()}, start_episode, wrap)


class FrameStackGru(nn.Module):
    def __init__(self):
        super().__init__()
        self.core, self.head = nn.GRU(2 * 49 + 8, 16, batch_first=True), make_mlp(16)

    def forward(self, objects, directions, hidden=None):
        features, hidden = self.core(torch.cat([objects.flatten(1), directions.flatten(1)], 1)[:, None], hidden)
        return self.head(features[:, -1]), hidden


def make_recurrent_frame_stack_agent():
    model = randomize_weights(FrameStackGru())

    def preprocess(observation):
        return torch.from_numpy(observation["image"][..., 0]) / 3, torch.eye(4)[observation["direction"]]

    def start_episode():
        frames, state = deque(maxlen=2), [None]

        def act(observation):
            frames.extend([preprocess(observation)] * (1 if frames else 2))
            scores, state[0] = model(*(torch.stack(part)[None] for part in zip(*frames, strict=True)), state[0])
            return scores.argmax()

        return act

    return StudentAgent(model, {"preprocess": preprocess, "stack": 2}, start_episode)


def make_function_agent():
    def act(observation):
        ahead = observation["image"][3, 5]
        return 2 if ahead[0] == 1 else (3, 5, 1)[(ahead[1] + observation["direction"]) % 3]

    return StudentAgent(act, {}, lambda: act)


STUDENTS = [
    *(
        make_numpy_one_hot_agent,
        make_torch_one_hot_cnn_agent,
        make_fixed_statistics_agent,
        make_concatenated_direction_agent,
    ),
    *(
        make_mission_input_agent,
        make_torch_standardised_agent,
        make_frame_stack_agent,
        make_recurrent_one_hot_agent,
        make_cleanrl_lstm_agent,
    ),
    *(
        make_cleanrl_normalised_agent,
        make_pixel_agent,
        make_flat_obs_agent,
        make_custom_wrapper_agent,
        make_sb3_normalised_stack_agent,
    ),
    make_recurrent_frame_stack_agent,
]
