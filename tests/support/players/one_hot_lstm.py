"""The class and the preprocessing that the state dict prepared/onehot_lstm.pt needs."""

import numpy as np
from networks import open_checkpoint
from student_networks import encode_one_hot
from torch import nn

import gridarena
from gridarena.plugins.loaders.torch.state_dicts import read_state_dicts


class OneHotLstm(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(984, 128), nn.Tanh(), nn.Linear(128, 128), nn.Tanh())
        self.lstm, self.actor_head, self.critic_head = nn.LSTMCell(128, 128), nn.Linear(128, 4), nn.Linear(128, 1)

    def forward(self, inputs, state):
        state = self.lstm(self.encoder(inputs), state)
        return self.actor_head(state[0]), state


def export_one_hot_lstm(path, env, target):
    (model := OneHotLstm()).load_state_dict(read_state_dicts(open_checkpoint(path))["['model_state_dict']"])

    def preprocess(observation):
        return np.concatenate([encode_one_hot(observation).ravel(), np.eye(4)[observation["direction"]]])

    return gridarena.export(model, target, env=env, preprocess=preprocess, action_map=[0, 1, 2, 5])
