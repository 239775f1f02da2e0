"""Whole sandboxed evaluations on a Gymnasium task with a kernel, and on one without."""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import gymnasium
import numpy as np
import torch
from gymnasium.envs.box2d.lunar_lander import heuristic
from harness import Row, export_onnx, run_peer
from measure import measure_evaluation
from reference_loop import CONTROLLERS, run_gymnasium_loop
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

CART_POLE, LANDER = "CartPole-v1", "LunarLander-v3"


def train_by_imitation(task: str, controller) -> tuple[PPO, torch.nn.Module]:
    """A PPO model of the usual size that has learned to copy a controller, and its acting layers."""
    observations, rng = [], np.random.default_rng(0)
    actions = gymnasium.make(task).action_space.n

    def act_with_noise(observation: np.ndarray) -> int:
        observations.append(observation)
        return controller(observation) if rng.random() > 0.2 else int(rng.integers(actions))

    run_gymnasium_loop(task, act_with_noise, range(20))
    inputs, labels = (
        torch.tensor(np.array(observations)),
        torch.tensor([controller(observation) for observation in observations]),
    )
    model = PPO("MlpPolicy", task, seed=0, device="cpu")
    actor = torch.nn.Sequential(*model.policy.mlp_extractor.policy_net, model.policy.action_net)
    optimiser = torch.optim.Adam(actor.parameters(), 0.01)
    for rows in torch.randint(len(observations), (1000, 256)):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(actor(inputs[rows]), labels[rows]).backward()
        optimiser.step()
    return model, actor


def save_actor(actor: torch.nn.Module, directory: str) -> Path:
    np.savez(Path(directory, "model.npz"), *(parameter.detach().numpy() for parameter in actor.parameters()))
    batched = {"input_names": ["observation"], "dynamic_axes": {"observation": [0]}}
    return export_onnx(actor, Path(directory, "model.onnx"), (1, actor[0].in_features), **batched)


@torch.inference_mode()
def measure_step_seconds(task: str, actor: torch.nn.Module, seeds: int) -> tuple[float, float]:
    """Of the plain loop, and of its `env.step` calls alone, which are timed on the same actions afterwards."""
    taken = []

    def act(observation: np.ndarray) -> int:
        taken.append(actor(torch.from_numpy(observation)).argmax().item())
        return taken[-1]

    started = time.perf_counter()
    episodes = run_gymnasium_loop(task, act, range(seeds))
    whole, bare, actions = time.perf_counter() - started, 0.0, iter(taken)
    for seed, (steps, _) in enumerate(episodes):
        (env := gymnasium.make(task, disable_env_checker=True)).reset(seed=seed)
        started = time.perf_counter()
        for _ in range(steps):
            env.step(next(actions))
        bare += time.perf_counter() - started
    return whole / len(taken), bare / len(taken)


def run_benchmark(seeds: int = 1000) -> Iterator[Row]:
    """The peers that run fewer episodes are scaled to as many steps as the whole evaluation has."""
    peer_seed_count = max(seeds // 10, 16)
    with tempfile.TemporaryDirectory() as directory:
        _, actor = train_by_imitation(CART_POLE, CONTROLLERS[CART_POLE])
        measured = measure_evaluation(path := save_actor(actor, directory), CART_POLE, seeds)
        peers = {
            "EnvPool + ONNX Runtime": (run_peer("gymnasium_peers.py", "envpool", path, seeds), 3),
            f"plain loop, from {peer_seed_count} seeds": (
                measure_step_seconds(CART_POLE, actor, peer_seed_count)[0] * sum(measured.steps),
                20,
            ),
            "gymnax, compiled and warm": (run_peer("gymnasium_peers.py", "gymnax", path, seeds), 1),
        }
        for name, (seconds, target) in peers.items():
            yield Row(f"CartPole, {seeds:,} seeds", measured.seconds, seconds, name, "s", target, measured.peak_mb)

        lander = gymnasium.make(LANDER)
        model, actor = train_by_imitation(LANDER, lambda observation: heuristic(lander, observation))
        measured = measure_evaluation(save_actor(actor, directory), LANDER, seeds)
        envs, started = make_vec_env(LANDER, 16, seed=0), time.perf_counter()
        lengths = evaluate_policy(model, envs, 2 * peer_seed_count, return_episode_rewards=True)[1]
        peers = {
            f"evaluate_policy, 16 environments, from {2 * peer_seed_count} episodes": (
                (time.perf_counter() - started) / sum(lengths),
                2,
            ),
            f"its env.step calls alone, from {peer_seed_count} seeds": (
                measure_step_seconds(LANDER, actor, peer_seed_count)[1],
                0.8,
            ),
        }
        for name, (seconds, target) in peers.items():
            case = f"LunarLander, {seeds:,} seeds"
            yield Row(case, measured.seconds, seconds * sum(measured.steps), name, "s", target, measured.peak_mb)
