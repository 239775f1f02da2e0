"""Loading or exporting a module changes nothing for torch code in another thread of the caller's process."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributions import Categorical

import gridarena

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")

CARTPOLE, ENV_KWARGS = "CartPole-v1", {"max_episode_steps": 3}


class LibraryMonitor:
    """Each call records how torch and NumPy behave in another thread.

    It has slots so that export, which copies the author's code, leaves its references to the libraries alone.
    """

    __slots__ = ("executor", "snapshots")

    def __init__(self, executor):
        self.executor, self.snapshots = executor, []

    def __deepcopy__(self, memo):
        return self

    def __call__(self):
        self.snapshots.append(self.executor.submit(self.take_snapshot).result())

    def take_snapshot(self):
        with pytest.raises(ValueError, match="Simplex"):
            Categorical(probs=torch.tensor([-1.0, 2.0]))
        samples = torch.multinomial(torch.ones(64, 2), 1, generator=torch.Generator().manual_seed(0)).tolist()
        methods = Categorical.__init__, nn.Module.__getattribute__, ScaledNetwork.__getattribute__
        return samples, methods, torch.from_numpy, torch.tensor, torch.FloatTensor, np.asarray, np.array


class ScaledNetwork(nn.Module):
    def __init__(self, callback):
        super().__init__()
        self.layer, self.callback, self.scale = nn.Linear(4, 2), callback, 0.5

    def forward(self, inputs):
        self.callback()
        return self.layer(inputs * self.scale)


class CleanRlAgent(ScaledNetwork):
    def get_action_and_value(self, x, action=None):
        distribution = Categorical(logits=self(x))
        action = distribution.sample() if action is None else action
        return action, distribution.log_prob(action), distribution.entropy(), x.sum()


class NumpyAgent(ScaledNetwork):
    def act(self, observation):
        return self(torch.from_numpy(np.asarray(observation) - np.float32(0.1))).argmax().item()


@pytest.mark.parametrize("agent_class", [ScaledNetwork, CleanRlAgent, NumpyAgent])
def test_another_thread_is_unaffected_by_an_export(tmp_path, agent_class):
    with ThreadPoolExecutor(1) as executor:
        monitor = LibraryMonitor(executor)
        expected = monitor.take_snapshot()
        gridarena.export(agent_class(monitor), tmp_path / "agent.onnx", env=CARTPOLE, env_kwargs=ENV_KWARGS)
    assert monitor.snapshots
    assert all(snapshot == expected for snapshot in monitor.snapshots)
