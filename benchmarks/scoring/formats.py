"""A warm, sandboxed evaluation of each format on 1,000 seeds, beside the way that its users would run it."""

import tempfile
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import gymnasium
import safetensors.torch
import torch
from harness import DOORKEY, Row, compute_reference_lengths, export_onnx, make_course_mlp, measure_median_time
from measure import measure_evaluation
from minigrid.wrappers import FlatObsWrapper, ImgObsWrapper
from networks import IMAGE, ActorCritic, save_onnx, write_zip
from sb3_contrib import RecurrentPPO
from sb3_models import GUIDE_POLICY_KWARGS, train_sb3_model
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from torch.nn import functional
from torchscript_files import trace_module

import gridarena

SEEDS = range(1000)
AGENT = """
import torch

class Agent:
    network = torch.load("network.pt", weights_only=False)

    @torch.inference_mode()
    def act(self, observation):
        return self.network(torch.from_numpy(observation["image"].T).float()[None]).argmax()
"""


def run_benchmark() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as name, warnings.catch_warnings(action="ignore"):
        directory, model = Path(name), make_course_mlp()
        plain = measure_median_time(partial(compute_reference_lengths, model, DOORKEY, SEEDS), 1)
        for case, path in _save_course_files(model, directory).items():
            yield _measure_file(f"{case}, trained MLP", path, plain, "plain loop", 0.5 if ".py" in case else 1)
        demonstrations = _collect_demonstrations(model)
        network = ActorCritic(has_memory=False, vocabulary=None)
        _train_by_imitation(
            network,
            lambda images: network.actor(network.image_conv(images.permute(0, 3, 1, 2)).flatten(1)),
            demonstrations,
        )
        torch.save({"model_state": network.state_dict()}, path := directory / "status.pt")
        actor = torch.nn.Sequential(_Transpose(), network.image_conv, torch.nn.Flatten(), network.actor)
        plain = measure_median_time(partial(compute_reference_lengths, actor, DOORKEY, SEEDS), 1)
        yield _measure_file("torch-ac status file, trained CNN", path, plain, "plain loop", 1, actions="greedy")
        yield from _measure_sb3(directory / "model.zip", demonstrations)


class _Transpose(torch.nn.Module):
    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return images.transpose(2, 3)


def _save_course_files(model: torch.nn.Module, directory: Path) -> dict[str, Path]:
    class Table:
        def act(self, observation):
            return model(torch.from_numpy(observation["image"].T).float()).argmax()

    torch.save(model.state_dict(), directory / "weights.pt")
    safetensors.torch.save_file(model.state_dict(), directory / "weights.safetensors")
    torch.save(model.fc, pickled := directory / "module.pt")
    trace_module(model, IMAGE).save(traced := directory / "traced.pt")
    torch.export.save(torch.export.export(model, (IMAGE,)), directory / "program.pt2")
    return {
        "ONNX with no batch axis": export_onnx(model, directory / "course.onnx"),
        "ONNX with its .data file": save_onnx(model, directory / "default.onnx", dynamo=True),
        "State dict": directory / "weights.pt",
        "safetensors": directory / "weights.safetensors",
        "Table": gridarena.export(Table(), directory / "table.safetensors"),
        "TorchScript": traced,
        "torch.export": directory / "program.pt2",
        "Zipped .py agent": write_zip(directory / "agent.zip", {"agent.py": AGENT, "network.pt": pickled.read_bytes()}),
    }


def _measure_sb3(path: Path, demonstrations: tuple[torch.Tensor, torch.Tensor]) -> Iterator[Row]:
    mission = torch.tensor(FlatObsWrapper(gymnasium.make(DOORKEY)).reset(seed=0)[0][147:]).float()
    cases = {
        "PPO, the guide's CNN": (
            PPO,
            "CnnPolicy",
            ImgObsWrapper,
            {**GUIDE_POLICY_KWARGS, "features_extractor_kwargs": {"features_dim": 128}},
        ),
        "DQN, MLP on the image": (DQN, "MlpPolicy", ImgObsWrapper, {}),
        "PPO, MLP on FlatObsWrapper": (PPO, "MlpPolicy", FlatObsWrapper, {}),
        "RecurrentPPO, MLP on the image": (RecurrentPPO, "MlpLstmPolicy", ImgObsWrapper, {}),
    }
    for case, (algorithm, kind, wrapper, settings) in cases.items():
        model = train_sb3_model(algorithm, kind, wrapper, normalize_images=False, **settings)
        _train_by_imitation(
            model.policy,
            partial(_compute_sb3_scores, model.policy, mission if wrapper is FlatObsWrapper else None),
            demonstrations,
        )
        model.save(path)
        peer = measure_median_time(
            partial(evaluate_policy, model, Monitor(wrapper(gymnasium.make(DOORKEY))), len(SEEDS)), 1
        )
        options = {"extractor": "guide"} if settings else {}
        score = gridarena.evaluate(path, DOORKEY, SEEDS, options=options).mean_return
        yield _measure_file(f"SB3 {case} (scores {score:.2f})", path, peer, "evaluate_policy", 30, **options)


def _compute_sb3_scores(policy, mission: torch.Tensor | None, images: torch.Tensor) -> torch.Tensor:
    inputs = images.permute(0, 3, 1, 2)
    if mission is not None:
        inputs = torch.cat([images.flatten(1), mission.expand(len(images), -1)], dim=1)
    if hasattr(policy, "q_net"):
        return policy.q_net(inputs)
    features = policy.pi_features_extractor(inputs)
    if hasattr(policy, "lstm_actor"):
        # The demonstrations are whole episodes in order, so it learns to act with a state that it has carried.
        features = policy.lstm_actor(features.view(-1, 16, features.shape[1]).transpose(0, 1))[0].transpose(0, 1)
    return policy.action_net(policy.mlp_extractor.forward_actor(features.flatten(0, -2)))


def _collect_demonstrations(teacher: torch.nn.Module) -> tuple[torch.Tensor, torch.Tensor]:
    """The trained MLP's images and actions, 16 steps to an episode. Imitating them gives realistic episodes."""
    env, images, actions = gymnasium.make(DOORKEY), [], []
    for seed in range(2000):
        observation, is_over = env.reset(seed=seed)[0], False
        for _ in range(16):
            images.append(torch.tensor(observation["image"]).float())
            actions.append(teacher(images[-1].permute(2, 1, 0)).argmax().item())
            if not is_over:
                observation, _, is_over, _, _ = env.step(actions[-1])
    return torch.stack(images).unflatten(0, (-1, 16)), torch.tensor(actions).view(-1, 16)


def _train_by_imitation(
    network: torch.nn.Module, scores, demonstrations: tuple[torch.Tensor, torch.Tensor], steps: int = 1500
) -> None:
    torch.manual_seed(0)
    optimiser = torch.optim.Adam(network.parameters(), 2e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for _ in range(steps):
        indices = torch.randint(len(demonstrations[0]), (8,))
        images, actions = (part[indices].flatten(0, 1) for part in demonstrations)
        optimiser.zero_grad()
        functional.cross_entropy(scores(images), actions).backward()
        optimiser.step()
        schedule.step()


def _measure_file(case: str, path: Path, peer: float, peer_name: str, target: float, **options: str) -> Row:
    measured = measure_evaluation(path, DOORKEY, len(SEEDS), options=options)
    return Row(case, measured.seconds, peer, peer_name, target=target, peak_mb=measured.peak_mb)
