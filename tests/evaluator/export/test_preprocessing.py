"""Agents with their own preprocessing, in this process and as the file that `export` writes."""

import gymnasium
import numpy as np
import pytest
import student_networks as students
import torch
from checkpoints import DOORKEY, make_course_mlp
from minigrid import wrappers
from networks import SEEDS, SHORT_EPISODE_KWARGS, Dueling, evaluate_actions, randomize_weights
from student_networks import STUDENTS, TASKS, make_memoryless_agent, make_mlp, make_wrapped_env_agent, run_author_loop

import gridarena
from gridarena import GridArenaError
from gridarena.evaluator.arguments import read_arguments
from gridarena.evaluator.envs.task import Task
from gridarena.evaluator.evaluate import evaluate_object
from gridarena.evaluator.evaluation import Entry, Rules, evaluate_entry
from gridarena.evaluator.sandbox import get_shared_sandbox
from gridarena.evaluator.suites import load_suite

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def assert_export_matches_author(student, path, tasks=(DOORKEY,), loader="onnx"):
    arguments = dict(student.arguments)
    env = arguments.pop("env", tasks[0])
    gridarena.export(student.model, path, env=[env, *tasks[1:]], env_kwargs=SHORT_EPISODE_KWARGS, **arguments)
    _, config = read_arguments(env, None, {"view": arguments.pop("view", None)}, **arguments)
    for task in tasks:
        suite = load_suite(Task(task, SHORT_EPISODE_KWARGS), SEEDS)
        expected = run_author_loop(student, task, SEEDS, **SHORT_EPISODE_KWARGS)
        rules = Rules(allow_code=False)
        result = evaluate_entry(Entry({"agent": path}), suite, get_shared_sandbox(), rules=rules, record_actions=True)
        assert (list(result.episodes.actions), result.agent, result.calibrated) == (expected, loader, [])
        assert len(set(expected)) > 1
    result = evaluate_object(student.model, config, suite, rules, "cpu", record_actions=True)
    assert list(result.episodes.actions) == expected


@pytest.mark.parametrize("make", STUDENTS, ids=lambda make: make.__name__)
def test_the_exported_file_acts_as_the_authors_loop_on_two_tasks(tmp_path, make):
    assert_export_matches_author(make(), tmp_path / "agent.onnx", TASKS)


def test_a_plain_function_becomes_one_table_for_several_tasks(tmp_path):
    assert_export_matches_author(
        students.make_function_agent(), tmp_path / "agent", [DOORKEY, "MiniGrid-DoorKey-5x5-v0"], "table"
    )


def test_numpy_preprocessing_of_several_cells_at_once_becomes_a_table(tmp_path):
    student = make_memoryless_agent(
        make_mlp(147), lambda observation: np.float32(observation["image"] - np.median(observation["image"].sum(2))) / 3
    )
    assert_export_matches_author(student, tmp_path / "agent.onnx", ["MiniGrid-DoorKey-5x5-v0"], "table")


def test_a_feature_that_is_rarely_nonzero_is_not_mistaken_for_a_constant(tmp_path):
    def preprocess(observation):
        kinds = observation["image"][..., 0]
        return np.append(kinds.ravel() / 3, 50.0 * (kinds[3, 6] == 5 and kinds[3, 5] == 4))

    assert_export_matches_author(
        make_memoryless_agent(make_mlp(50), preprocess), tmp_path / "agent.onnx", ["MiniGrid-DoorKey-5x5-v0"], "table"
    )


@pytest.mark.parametrize(
    ("wrapper", "model"),
    [(wrappers.FullyObsWrapper, make_mlp(108)), (wrappers.RGBImgObsWrapper, students.PixelNetwork(36))],
    ids=["cells", "pixels"],
)
def test_the_full_view_exports(tmp_path, wrapper, model):
    assert_export_matches_author(
        make_wrapped_env_agent(lambda env: wrappers.ImgObsWrapper(wrapper(env)), model), tmp_path / "agent.onnx"
    )


def test_a_mission_that_the_file_lacks_fails_the_run(tmp_path):
    student = students.make_mission_input_agent()
    path = gridarena.export(student.model, tmp_path / "agent.onnx", **student.arguments)
    with pytest.raises(GridArenaError, match="exported without the mission"):
        evaluate_actions(path, TASKS[1])


def test_the_environment_is_not_modified(tmp_path):
    student = students.make_cleanrl_normalised_agent()
    env = student.arguments["env"]
    before = env.obs_rms.count, env.unwrapped.agent_pos, env.update_running_mean
    gridarena.export(student.model, tmp_path / "agent.onnx", env=env)
    assert (env.obs_rms.count, env.unwrapped.agent_pos, env.update_running_mean) == before


@pytest.fixture(scope="module")
def two_task_results():
    envs = [DOORKEY, "MiniGrid-Empty-5x5-v0"]
    return gridarena.evaluate(make_course_mlp(), envs, iter(range(9)), env_kwargs={"max_steps": 99})


def test_an_environment_object_determines_the_task(two_task_results):
    env = gymnasium.make(DOORKEY, max_steps=99, render_mode="rgb_array")
    result = gridarena.evaluate(make_course_mlp(), env, range(9))
    assert (result.env, result.env_kwargs) == (DOORKEY, {"max_steps": 99})
    assert result.episodes == two_task_results[0].episodes


def test_a_list_of_tasks_gives_the_mean_of_their_results(two_task_results):
    expected = (two_task_results[0].mean_return + two_task_results[1].mean_return) / 2
    assert two_task_results.mean_return == pytest.approx(expected)


class PositionWrapper(gymnasium.ObservationWrapper):
    def observation(self, observation):
        return np.array(self.unwrapped.agent_pos)


class StepObservationWrapper(gymnasium.Wrapper):
    def step(self, action):
        observation, *rest = super().step(action)
        return observation // 2, *rest


class RepeatActionWrapper(gymnasium.Wrapper):
    def step(self, action):
        super().step(action)
        return super().step(action)


def list_rejections():
    (env := gymnasium.make(DOORKEY)).reset(seed=0)
    network, image = randomize_weights(Dueling()), wrappers.ImgObsWrapper(env)
    return [
        (network, {"preprocess": lambda observation: observation["agent_pos"]}, "agent_pos, which no observation has"),
        (lambda observation: observation["carrying"], {}, "carrying, which no observation has"),
        (network, {"env": PositionWrapper(env)}, "agent_pos, which no observation has"),
        (network, {"env": StepObservationWrapper(image)}, "cannot follow it.*preprocess="),
        (network, {"env": RepeatActionWrapper(image)}, "repeat, drop or vary actions"),
        (network, {"env": wrappers.ViewSizeWrapper(env, 5)}, "agent_view_size=5"),
        (network, {"env": [image, image]}, "Only one of the tasks"),
        (network, {"env": 6}, "env is a task's id"),
        (network, {"env": [DOORKEY, DOORKEY]}, "given twice"),
        (network, {"env": []}, "Name the task"),
        (network, {"preprocess": lambda observation: observation["image"] + np.random.rand()}, "two different results"),
        (network, {"preprocess": lambda observation: observation.T}, "preprocess raised AttributeError"),
        (network, {"preprocess": lambda observation: observation["mission"]}, "must return numbers"),
        (network, {"preprocess": lambda observation: observation["image"][0]}, r"cannot be called with .* \[7,3\]"),
        (network, {"preprocess": "onehot"}, "must be a function"),
        (network, {"stack": 4}, "stack needs a function"),
        (network, {"preprocess": dict, "stack": 0}, "number of frames"),
        (
            network,
            {"preprocess": lambda observation: observation["image"], "action_map": [0, 1, 2]},
            "7 outputs.*0,1,2 is not",
        ),
        (
            make_mlp(147, 2),
            {"preprocess": lambda observation: observation["image"], "action_map": [0, 9]},
            "action 9, which the task lacks",
        ),
    ]


def assert_both_calls_reject(tmp_path, model, arguments, cause):
    with pytest.raises(GridArenaError, match=cause):
        gridarena.evaluate(model, seeds=range(2), **{"env": DOORKEY} | arguments)
    with pytest.raises(GridArenaError, match=cause):
        gridarena.export(model, tmp_path / "agent.onnx", **arguments)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("model", "arguments", "cause"), list_rejections())
def test_both_calls_name_what_is_wrong(tmp_path, model, arguments, cause):
    assert_both_calls_reject(tmp_path, model, arguments, cause)


@pytest.fixture
def reset_env():
    env = gymnasium.make(DOORKEY)
    env.reset(seed=0)
    return env.unwrapped


def test_preprocess_may_not_read_the_environment(tmp_path, reset_env):
    arguments = {"preprocess": lambda observation: reset_env.agent_pos}
    assert_both_calls_reject(tmp_path, Dueling(), arguments, "agent_pos, which no observation has")


def test_a_function_may_not_read_the_environment(tmp_path, reset_env):
    assert_both_calls_reject(
        tmp_path, lambda observation: reset_env.agent_dir, {}, r'agent_dir.*observation\["direction"\]'
    )


def test_preprocess_is_rejected_for_a_file(tmp_path):
    torch.save(make_course_mlp().state_dict(), path := tmp_path / "model.pt")
    with pytest.raises(GridArenaError, match="for a model in memory"):
        gridarena.evaluate(path, DOORKEY, preprocess=lambda observation: observation["image"] / 10)


def test_preprocess_conflicts_with_input_options(tmp_path):
    with pytest.raises(GridArenaError, match="leave out scale"):
        gridarena.export(
            make_course_mlp(), tmp_path / "agent.onnx", preprocess=lambda observation: observation["image"], scale=10
        )
