"""Set-up, optimiser steps and resumable state for the torch trainers."""

import torch
from torch import nn

from gridarena.agents.training.learner import State
from gridarena.evaluator.devices import resolve_device
from gridarena.plugins.hooks import Training


def init_torch(training: Training, threads: int) -> torch.device:
    torch.manual_seed(training.seed)
    torch.set_num_threads(threads)
    return torch.device(resolve_device(training.device))


def step_optimiser(optimiser: torch.optim.Optimizer, learning_rate: float) -> None:
    """Take one gradient step, and clear the gradients."""
    for group in optimiser.param_groups:
        group["lr"] = learning_rate
    # Adam's moments decay into denormal numbers, which some CPUs multiply many times slower.
    torch.set_flush_denormal(True)
    optimiser.step()
    torch.set_flush_denormal(False)
    optimiser.zero_grad()


def get_torch_state(networks: nn.Module, optimiser: torch.optim.Optimizer) -> State:
    tensors = {f"network/{name}": value for name, value in networks.state_dict().items()}
    for index, moments in optimiser.state_dict()["state"].items():
        tensors |= {f"optimiser/{index}/{name}": value for name, value in moments.items()}
    return {name: value.cpu().numpy() for name, value in tensors.items()}


def set_torch_state(networks: nn.Module, optimiser: torch.optim.Optimizer, state: State) -> None:
    networks.load_state_dict({name: torch.tensor(state[f"network/{name}"]) for name in networks.state_dict()})
    moments: dict[int, dict[str, torch.Tensor]] = {}
    for key, value in state.items():
        if key.startswith("optimiser/"):
            _, index, name = key.split("/")
            moments.setdefault(int(index), {})[name] = torch.tensor(value)
    optimiser.load_state_dict({**optimiser.state_dict(), "state": moments})
