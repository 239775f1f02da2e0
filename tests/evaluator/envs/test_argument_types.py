"""Task arguments are checked against the signature of the constructor that receives them."""

import subprocess
import sys
from typing import Literal

import gymnasium
import pytest
from gymnasium.envs.classic_control import PendulumEnv
from gymnasium.wrappers import TimeLimit

import gridarena
from gridarena.evaluator.envs.task import Task
from gridarena.evaluator.envs.validation import check_argument_types
from gridarena.evaluator.suites import load_suite
from gridarena.plugins.errors import TaskError
from gridarena.plugins.registry import get_registry

WRONG_ARGUMENTS = [
    ("FrozenLake-v1", {"is_slippery": "false"}, 'is_slippery of FrozenLake-v1 must be true or false, got "false"'),
    ("FrozenLake-v1", {"is_slippery": None}, "is_slippery .* true or false"),
    ("FrozenLake-v1", {"map_name": 8}, "map_name .* a string"),
    ("FrozenLake-v1", {"reward_schedule": [1, "-1", 0]}, "reward_schedule .* elements are each a number"),
    ("Pendulum-v1", {"g": "9,81"}, 'g of Pendulum-v1 must be a number, such as 9.81, got "9,81"'),
    ("Pendulum-v1", {"g": [9, 81]}, "g of .* a number"),
    ("Pendulum-v1", {"g": True}, "g of .* a number"),
    ("CartPole-v1", {"max_episode_steps": "200"}, "max_episode_steps .* an integer"),
    ("CartPole-v1", {"success_threshold": "195"}, "success_threshold must be a finite number"),
    ("Blackjack-v1", {"sab": "no", "max_episode_steps": 9}, "sab .* true or false"),
    ("LunarLander-v3", {"enable_wind": "False"}, "enable_wind .* true or false"),
    ("MiniGrid-DoorKey-6x6-v0", {"see_through_walls": "no"}, "see_through_walls .* true or false"),
    ("MiniGrid-DoorKey-6x6-v0", {"max_steps": 9.5}, "max_steps .* an integer"),
    ("BabyAI-OpenDoor-v0", {"debug": "false"}, "debug .* true or false"),
    (
        "CartPole-v1",
        {"wrappers": [{"name": "TimeAwareObservation", "normalize_time": "no"}]},
        "normalize_time of the wrapper TimeAwareObservation must be true or false",
    ),
]


@pytest.mark.parametrize(("env", "kwargs", "message"), WRONG_ARGUMENTS, ids=str)
def test_an_argument_of_the_wrong_type_is_rejected(env, kwargs, message):
    with pytest.raises(TaskError, match=message):
        gridarena.evaluate(lambda _: 0, env, [0], env_kwargs=kwargs)
    with pytest.raises(TaskError, match=message):
        gridarena.make_vec(env, 1, **kwargs)


@pytest.mark.parametrize(
    ("env", "kwargs"),
    [
        ("FrozenLake-v1", {"is_slippery": 0, "desc": ["SF", "FG"], "map_name": None}),
        ("FrozenLake-v1", {"desc": [["S", "F"], ["F", "G"]], "reward_schedule": [1, -1, -0.01]}),
        ("MountainCar-v0", {"goal_velocity": 0.01}),
        ("Pendulum-v1", {"g": 9}),
        ("MiniGrid-Empty-5x5-v0", {"agent_start_pos": None, "max_steps": None}),
    ],
    ids=str,
)
def test_a_value_that_the_constructor_reads_correctly_is_accepted(env, kwargs):
    assert load_suite(Task(env, kwargs), [0]).task.kwargs == kwargs


def test_every_registered_task_accepts_its_own_arguments():
    specs = [spec for spec in gymnasium.registry.values() if isinstance(spec.entry_point, str) and spec.kwargs]
    specs = [spec for spec in specs if spec.entry_point.startswith(("minigrid.", "gymnasium.envs.toy_text"))]
    assert len(specs) > 100
    for spec in specs:
        check_argument_types(Task(spec.id, {name: value for name, value in spec.kwargs.items() if not callable(value)}))


class Windy(PendulumEnv):
    def __init__(self, has_wind: UndefinedName = False, side: Literal["left", "right"] = "left", **kwargs):  # noqa: F821
        super().__init__(**kwargs)


@pytest.mark.parametrize("kwargs", [{"has_wind": "no"}, {"side": 1}, {"g": "9,81"}], ids=str)
def test_forwarded_arguments_of_a_plugins_factory_are_checked(monkeypatch, kwargs):
    plugin = gridarena.EnvironmentSpec("Windy-v0", lambda **arguments: TimeLimit(Windy(**arguments), 5))
    monkeypatch.setitem(get_registry().environments, plugin.id, plugin)
    with pytest.raises(TaskError, match=f"The argument {min(kwargs)} of Windy-v0 must be"):
        load_suite(Task(plugin.id, kwargs), [0])


def test_an_unchecked_stored_task_is_cached_separately(tmp_path, monkeypatch):
    monkeypatch.setenv("GRIDARENA_CACHE", str(tmp_path))
    assert load_suite(Task("FrozenLake-v1", {"is_slippery": "false"}, is_stored=True), [0]).has_kernel
    with pytest.raises(TaskError, match="true or false"):
        load_suite(Task("FrozenLake-v1", {"is_slippery": "false"}), [0])


@pytest.mark.parametrize(("env", "argument"), [("FrozenLake-v1", "is_slippery=no"), ("Pendulum-v1", "g=9,81")])
def test_the_command_line_names_the_argument(env, argument):
    command = [sys.executable, "-c", "from gridarena.cli import main; main()", "evaluate", "random", "--env", env]
    finished = subprocess.run([*command, "--env-arg", argument], capture_output=True, text=True)
    assert finished.returncode == 1
    assert finished.stderr.startswith(f"Error: The argument {argument.partition('=')[0]} of {env} must be")
