"""A guessed option is used only on conclusive evidence."""

import re
import shlex

import numpy as np
import pytest
import torch
from checkpoints import DOORKEY, CourseMlp, make_course_mlp
from networks import FunctionModule
from safetensors.torch import load_file

import gridarena
from gridarena import Options
from gridarena.evaluator.arguments import AgentConfig
from gridarena.evaluator.envs.task import Task
from gridarena.evaluator.evaluate import evaluate_object
from gridarena.evaluator.evaluation import Entry, Rules, evaluate_entry
from gridarena.evaluator.rollout.calibration import DECIDING_SEEDS
from gridarena.evaluator.suites import load_suite
from gridarena.plugins.errors import OptionsNeeded
from gridarena.plugins.registry import get_registry

EMPTY = "MiniGrid-Empty-5x5-v0"
COURSE = Options(axes="cyx", scale=1, activation="relu")


def convert_weights(weights, axes, divisors, shift=0):
    """Return equivalent weights for the input `image / divisors - shift`, with its axes in the order `axes`."""
    first = weights["fc.1.weight"].reshape(-1, 3, 7, 7) * torch.tensor(divisors).reshape(-1, 1, 1)
    permuted = first.permute(0, *("cyx".index(axis) + 1 for axis in axes)).reshape(-1, 147)
    return weights | {"fc.1.weight": permuted, "fc.1.bias": weights["fc.1.bias"] + shift * permuted.sum(1)}


def evaluate_file(path, env=DOORKEY, seeds=range(40), options=None, **rules):
    entry = Entry({path.name: path}, options=Options.parse(options))
    return evaluate_entry(entry, load_suite(Task(env), seeds), None, rules=Rules(**rules), device="cpu")


@pytest.mark.parametrize(("axes", "scale"), [("cxy", 1), ("xyc", 10), ("cyx", 255), ("cxy", 255), ("yxc", 1)])
def test_a_conclusive_guess_is_reported_in_the_result(tmp_path, axes, scale):
    torch.save(convert_weights(make_course_mlp().state_dict(), axes, [scale]), path := tmp_path / "model.pt")
    result = evaluate_file(path)
    declared = evaluate_file(path, options=result.options)
    assert result.episodes == declared.episodes == gridarena.evaluate("dqn", DOORKEY, range(40)).episodes
    assert (result.calibrated, declared.calibrated) == (["axes", "scale", "activation"], [])
    assert [declared.forward_pass in note for note in declared.notes] == [True]
    assert f"axes={axes} scale={scale} activation=relu was guessed" in result.notes[0]
    assert f"--option axes={axes} --option scale={scale}" in result.notes[0]


class PartlySolvingPolicy(gridarena.Policy):
    """Under each scale it acts as the shipped DQN in a given percentage of the trial episodes, and otherwise idles."""

    def __init__(self, percentages):
        self.percentages, self.conventions = percentages, [Options(scale=scale) for scale in percentages]
        self.network, self.episode_ids = (
            make_course_mlp(),
            load_suite(Task(DOORKEY), DECIDING_SEEDS).episode_ids.tolist(),
        )

    @torch.no_grad()
    def act(self, batch):
        # The last episodes fail first, so that no failure shows on the screening seeds.
        failing = self.episode_ids[round(len(self.episode_ids) * self.percentages[self.convention.scale] / 100) :]
        actions = self.network(torch.tensor(batch.image.transpose(0, 3, 2, 1)).float()).argmax(1).numpy()
        return np.where(np.isin(batch.episode, failing), 6, actions)


def calibrate_scale(percentages, **rules):
    suite = load_suite(Task(DOORKEY, {"max_steps": 24}), range(3))
    return evaluate_object(PartlySolvingPolicy(percentages), AgentConfig(Options()), suite, Rules(**rules), "cpu")


@pytest.mark.parametrize(
    ("percentages", "expected"),
    [
        ({1: 0, 10: 99.5, 255: 100}, 10),
        ({1: 0, 10: 70, 255: 100}, 255),
        ({1: 96, 10: 97.3, 255: 0}, 10),
        ({1: 97.3, 10: 0, 255: 0}, 1),
        ({1: 97.3, 10: 100, 255: 0}, 10),
    ],
    ids=["two nearly tie", "one clearly leads", "the default just misses", "it just passes", "it is clearly beaten"],
)
def test_the_likeliest_of_the_best_candidates_is_chosen(percentages, expected):
    assert calibrate_scale(percentages).options["scale"] == expected


@pytest.mark.parametrize("percentages", [{1: 0, 10: 0}, {1: 96.8, 10: 0}, {1: 60, 10: 62}, {1: 0, 10: 25}])
def test_inconclusive_evidence_raises_options_needed(percentages):
    with pytest.raises(OptionsNeeded, match="No guess solves 97%") as error:
        calibrate_scale(percentages)
    assert {trial.options["scale"] for trial in error.value.trials} == {1, 10}


def test_an_assumption_fills_an_open_option():
    result = calibrate_scale({1: 0, 10: 60, 255: 61}, assume=Options(scale=10, axes="cyx"))
    assert (result.options["scale"], result.calibrated, result.assumed) == (10, [], ["scale"])
    assert "scale=10 was assumed" in result.notes[0]


def test_conclusive_evidence_overrides_an_assumption():
    assert calibrate_scale({1: 0, 10: 0, 255: 100}, assume=Options(scale=10)).calibrated == ["scale"]


def test_an_assumption_is_not_used_if_another_candidate_is_significantly_better():
    with pytest.raises(OptionsNeeded, match="another candidate clearly does better"):
        calibrate_scale({1: 0, 10: 1, 255: 60}, assume=Options(scale=10))


def test_an_assumption_about_another_option_resolves_nothing():
    with pytest.raises(OptionsNeeded):
        calibrate_scale({1: 0, 10: 0}, assume=Options(axes="cyx"))


def test_with_few_initial_states_only_the_default_may_be_guessed(tmp_path):
    weights = load_file(get_registry().get_agent("dqn").weights[EMPTY])
    torch.save(weights, path := tmp_path / "model.pt")
    assert evaluate_file(path, EMPTY).mean_return == 0.955
    torch.save(convert_weights(weights, "xyc", [255]), path)
    for assume in (Options(), COURSE):
        with pytest.raises(OptionsNeeded) as error:
            evaluate_file(path, EMPTY, assume=assume)
        assert error.value.trials[0].success_rate == 1


def test_evidence_on_one_task_holds_for_the_others(tmp_path):
    torch.save(convert_weights(make_course_mlp().state_dict(), "cxy", [255]), path := tmp_path / "model.pt")
    first, second = gridarena.evaluate(path, ["MiniGrid-FourRooms-v0", DOORKEY], range(4))
    assert first.options == second.options
    assert (first.options["axes"], first.options["scale"]) == ("cxy", 255)


@pytest.fixture
def per_channel_file(tmp_path):
    torch.save(convert_weights(make_course_mlp().state_dict(), "xyc", [10, 5, 90]), path := tmp_path / "model.pt")
    return path


def test_the_suggested_options_can_be_pasted_into_the_command(per_channel_file, run_evaluate):
    with pytest.raises(OptionsNeeded) as error:
        run_evaluate(per_channel_file, "--env", DOORKEY)
    line = re.search(r"^ +--option.*# return.*", str(error.value), re.MULTILINE)[0]
    assert "Mean return" in run_evaluate(per_channel_file, "--env", DOORKEY, *shlex.split(line, comments=True))


def test_a_scale_for_each_channel_can_be_declared(per_channel_file):
    result = evaluate_file(per_channel_file, options={"axes": "xyc", "scale": "10,5,90", "activation": "relu"})
    assert result.episodes == gridarena.evaluate("dqn", DOORKEY, range(40)).episodes


def test_a_module_needs_the_same_evidence_as_a_file(tmp_path):
    module = FunctionModule(make_course_mlp(), lambda network, image: network((image + 1) * 5))
    with pytest.raises(OptionsNeeded, match="--option axes="):
        gridarena.evaluate(module, DOORKEY)
    with pytest.raises(OptionsNeeded, match='axes="cyx", scale=1'):
        gridarena.export(module, tmp_path / "agent.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("env", [DOORKEY, "MiniGrid-DoorKey-8x8-v0", EMPTY, "MiniGrid-MemoryS7-v0"])
def test_a_guess_is_either_correct_or_solves_the_task(tmp_path, env):
    rng, path, outcomes = np.random.default_rng(len(env)), tmp_path / "model.pt", set()
    trained = load_file(
        get_registry().get_agent("dqn").weights.get(env) or get_registry().get_agent("dqn").weights[DOORKEY]
    )
    for sample_index in range(18):
        torch.manual_seed(sample_index)
        noise = (None, rng.uniform(0.03, 0.3), 0)[sample_index % 3]
        if noise is None:
            weights = CourseMlp((147, 32, 7)).state_dict()
        else:
            weights = {key: tensor + noise * tensor.std() * torch.randn_like(tensor) for key, tensor in trained.items()}
        axes = ("cyx", "cyx", "cxy", "xyc", "yxc")[rng.integers(5)]
        divisors, shift = [([1], 0), ([1], 0), ([10], 0), ([255], 0), ([10, 5, 2], 0), ([5], 1), ([7], 0)][
            rng.integers(7)
        ]
        torch.save(convert_weights(weights, axes, divisors, shift), path)
        try:
            result = evaluate_file(path, env, range(5))
        except OptionsNeeded:
            outcomes.add("rejected")
            continue
        outcomes.add("scored")
        is_correct = not shift and Options.parse(result.options) == Options.parse(
            {"axes": axes, "scale": divisors, "activation": "relu", "view": "partial", "actions": "greedy"}
        )
        assert is_correct or evaluate_file(path, env, DECIDING_SEEDS, result.options).success_rate >= 0.97
        # Where luck could solve the task, only the default is accepted.
        assert "DoorKey" in env or Options.parse(result.options).with_defaults(COURSE) == COURSE.with_defaults(
            Options.parse(result.options)
        )
    assert "rejected" in outcomes
    assert "scored" in outcomes or "DoorKey" not in env
