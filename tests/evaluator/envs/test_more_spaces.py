"""MultiDiscrete, MultiBinary and offset Discrete spaces, against a plain loop."""

import gymnasium
import numpy as np
import pytest
import torch
from custom_envs import MultiBinaryWalk, MultiDiscreteWalk, OffsetWalk, list_returns, run_plain_loop
from stable_baselines3 import PPO

import gridarena
from gridarena.agents.training.envs import TrainingEnv
from gridarena.evaluator.envs.gymnasium.generation import _convert_space
from gridarena.evaluator.envs.sources import create_task
from gridarena.evaluator.envs.task import Task
from gridarena.evaluator.suites import build_suite, unpack_suite
from gridarena.plugins.errors import AgentError, GridArenaError
from gridarena.plugins.spaces import to_gymnasium

SEEDS = range(8)
AGENTS = {
    OffsetWalk: "int(np.sign(-observation))",
    MultiDiscreteWalk: "np.array([observation[0] % 2, observation.sum() % 3])",
    MultiBinaryWalk: "1 - observation[1:]",
}


def create_network(input_size, output_size):
    torch.manual_seed(1)
    return torch.nn.Linear(input_size, output_size)


def compute_scores(network, env_class, observation):
    flat = gymnasium.spaces.flatten(env_class.observation_space, observation)
    return network(torch.tensor(flat, dtype=torch.float32)).detach().numpy()


@pytest.mark.parametrize("env_class", AGENTS)
def test_python_file_and_its_recording(env_class, tmp_path):
    source = f"import numpy as np\nclass Agent:\n def act(self, observation): return {AGENTS[env_class]}"
    (path := tmp_path / "agent.py").write_text(source)
    exec(source, namespace := {})
    expected = run_plain_loop(env_class(), namespace["Agent"]().act, SEEDS)

    result = gridarena.evaluate(path, env_class, SEEDS)

    assert list_returns(result) == expected
    spaces = result.episodes.suite.spaces
    recorded = map(spaces.to_env_action, result.episodes.get_recording(3).actions)
    assert run_plain_loop(env_class(), lambda observation: next(recorded), [3]) == expected[3:4]


@pytest.mark.parametrize("env_class", AGENTS)
def test_random_agent_make_vec_and_stored_suite(env_class):
    suite, envs = build_suite(create_task(env_class, {}), SEEDS), gridarena.make_vec(env_class, 2, start_pool=None)

    assert len(set(list_returns(gridarena.evaluate("random", env_class, SEEDS)))) == len(SEEDS)
    assert unpack_suite(suite.to_bytes()).spaces == suite.spaces
    assert np.array_equal(envs.reset(seed=4)[0][1], env_class().reset(seed=5)[0])
    assert gridarena.evaluate("random", envs, SEEDS).env == suite.task.env


@pytest.mark.parametrize(
    ("env_class", "sizes", "to_action"),
    [
        (OffsetWalk, (5, 3), lambda scores: scores.argmax() - 1),
        (MultiDiscreteWalk, (12, 5), lambda scores: np.array([scores[:2].argmax(), scores[2:].argmax()])),
    ],
)
def test_network_and_its_export(env_class, sizes, to_action, tmp_path):
    network = create_network(*sizes)
    expected = run_plain_loop(env_class(), lambda value: to_action(compute_scores(network, env_class, value)), SEEDS)

    gridarena.export(network, tmp_path / "agent.onnx", env=env_class)

    assert list_returns(gridarena.evaluate(network, env_class, SEEDS)) == expected
    assert list_returns(gridarena.evaluate(tmp_path / "agent.onnx", env_class, SEEDS)) == expected


@pytest.mark.parametrize("env_class", [MultiDiscreteWalk, MultiBinaryWalk])
def test_stable_baselines3_model_and_zip(env_class, tmp_path):
    model = PPO("MlpPolicy", env_class(), n_steps=64, n_epochs=1, seed=0, device="cpu").learn(64)
    model.save(tmp_path / "model.zip")
    dtype = env_class.action_space.dtype
    expected = run_plain_loop(
        env_class(), lambda value: model.predict(value, deterministic=True)[0].astype(dtype), SEEDS
    )

    assert list_returns(gridarena.evaluate(tmp_path / "model.zip", env_class, SEEDS)) == expected
    assert list_returns(gridarena.evaluate(model, env_class, SEEDS)) == expected


def test_q_table_with_offset_states_and_actions(tmp_path):
    np.save(path := tmp_path / "table.npy", table := np.random.default_rng(0).random((5, 3)))
    expected = run_plain_loop(OffsetWalk(), lambda state: table[state + 2].argmax() - 1, SEEDS)

    assert list_returns(gridarena.evaluate(path, OffsetWalk, SEEDS)) == expected


def test_q_table_with_an_axis_for_each_component(tmp_path):
    class DiscreteActionWalk(MultiDiscreteWalk):
        action_space = gymnasium.spaces.Discrete(3)

    np.save(path := tmp_path / "table.npy", table := np.random.default_rng(0).random((5, 7, 3)))
    expected = run_plain_loop(DiscreteActionWalk(), lambda state: table[tuple(state)].argmax(), SEEDS)

    assert list_returns(gridarena.evaluate(path, DiscreteActionWalk, SEEDS)) == expected


def test_trainers_step_offset_actions_and_reject_integer_arrays(tmp_path):
    envs = TrainingEnv(gridarena.Training("custom_envs:OffsetWalk", seed=0, out=tmp_path), 3)

    assert envs.step(np.arange(3)).reward.shape == (3,)  # The task asserts that each action is from -1 to 1.
    with pytest.raises(GridArenaError, match="train only on Discrete or continuous"):
        TrainingEnv(gridarena.Training("custom_envs:MultiBinaryWalk", seed=0, out=tmp_path), 1)


def test_logits_of_multibinary_actions_are_rejected():
    with pytest.raises(GridArenaError, match="after any threshold"):
        gridarena.evaluate(create_network(3, 2), MultiBinaryWalk, SEEDS)


@pytest.mark.parametrize(
    ("env_class", "action", "message"),
    [
        (OffsetWalk, 2, "action 2, and actions are -1 to 1"),
        (OffsetWalk, -2, "action -2, and actions are -1 to 1"),
        (MultiDiscreteWalk, [0, 3], r"not in MultiDiscrete\(\[2, 3\]\)"),
        (MultiDiscreteWalk, [0, 0.5], "not in MultiDiscrete"),
        (MultiBinaryWalk, [0, 1, 1], "3 values"),
    ],
)
def test_invalid_action_is_rejected(env_class, action, message):
    with pytest.raises(AgentError, match=message):
        gridarena.evaluate(lambda observation: action, env_class, SEEDS)


@pytest.mark.parametrize(
    "space",
    [
        gymnasium.spaces.MultiDiscrete([[2, 3], [4, 5]], np.uint8, start=[[1, 0], [0, 2]]),
        gymnasium.spaces.MultiBinary(3),
        gymnasium.spaces.MultiBinary([2, 3]),
    ],
)
def test_space_converts_both_ways(space):
    assert to_gymnasium(_convert_space(Task("A-v0"), space)) == space
