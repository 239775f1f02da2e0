"""Whole evaluations of files, through the public function."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from checkpoints import DOORKEY, compute_reference_lengths, export_onnx, make_course_mlp
from installing import GRIDARENA

import gridarena
from gridarena.evaluator import evaluate
from gridarena.evaluator.devices import has_gpu
from gridarena.evaluator.envs.task import Task
from gridarena.evaluator.evaluation import Entry, Rules, create_setup, evaluate_entry, open_runner
from gridarena.evaluator.sandbox import get_shared_sandbox, get_unconfined_reason
from gridarena.evaluator.suites import load_suite
from gridarena.plugins.errors import CheckpointError, OptionError

needs_sandbox = pytest.mark.skipif(bool(get_unconfined_reason()), reason="needs the sandbox")

SEEDS = range(60)
COURSE = {"axes": "cyx", "scale": 1, "activation": "relu"}
CODE = "class Agent:\n    def act(self, observation):\n        return 2\n"
WITHOUT_LANDLOCK = """
import errno, os, sys, pyseccomp
rules = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
rules.add_rule(pyseccomp.ERRNO(errno.ENOSYS), "landlock_create_ruleset")
rules.load()
os.execv(sys.argv[1], sys.argv[1:])
"""


@pytest.fixture(scope="module")
def lengths():
    return compute_reference_lengths(make_course_mlp(), DOORKEY, SEEDS)


@pytest.fixture(scope="module")
def state_dict_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("checkpoints") / "model.pt"
    torch.save(make_course_mlp().state_dict(), path)
    return path


def get_lengths(result):
    return [episode.steps for episode in result.episodes]


def test_every_form_of_a_network_matches_the_reference_loop(tmp_path, state_dict_file, lengths):
    for agent in (state_dict_file, export_onnx(make_course_mlp(), tmp_path / "model.onnx"), "dqn"):
        result = gridarena.evaluate(agent, env=DOORKEY, seeds=SEEDS, device="cpu")
        assert get_lengths(result) == lengths
        assert (result.sandboxed, result.device, result.engine) == (True, "cpu", "kernel")
        assert result.ci95[0] < result.mean_return < result.ci95[1]


def test_declared_options_apply_even_if_they_are_wrong(state_dict_file):
    result = gridarena.evaluate(
        state_dict_file, DOORKEY, SEEDS, options={"Axes": "(x,y,C)", "scale": 1, "activation": "relu"}
    )
    assert result.options["axes"] == "xyc"
    assert result.mean_return < 0.5


def test_the_result_reflects_env_kwargs(state_dict_file):
    result = gridarena.evaluate(state_dict_file, DOORKEY, SEEDS, env_kwargs={"max_steps": 10}, options=COURSE)
    assert max(get_lengths(result)) == 10
    assert result.to_dict()["env_kwargs"] == {"max_steps": 10}


def test_threads_can_share_the_sandbox(state_dict_file, lengths):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: gridarena.evaluate(state_dict_file, DOORKEY, SEEDS), range(8)))
    assert all(get_lengths(result) == lengths for result in results)


@pytest.mark.parametrize(
    ("rules", "options", "message"),
    [
        (Rules(allow_code=False), {}, "is code.*data-only"),
        (Rules(agents=["onnx"]), {}, "The challenge accepts onnx"),
        (Rules(allow_full_view=False), {"view": "full"}, "does not allow view=full"),
    ],
)
def test_rules_reject_a_file_before_its_code_runs(tmp_path, rules, options, message):
    path = tmp_path / "agent.py"
    path.write_text("raise RuntimeError('it ran')\n" + CODE)
    entry = Entry({path.name: path}, options=gridarena.Options(**options))
    with pytest.raises(gridarena.GridArenaError, match=message):
        evaluate_entry(entry, load_suite(Task(DOORKEY), [0]), get_shared_sandbox(), rules=rules)


@pytest.fixture
def no_sandbox(monkeypatch):
    monkeypatch.setattr(evaluate, "get_unconfined_reason", lambda: "the sandbox needs Linux")


def test_data_runs_without_a_sandbox(no_sandbox, state_dict_file, lengths):
    result = gridarena.evaluate(state_dict_file, DOORKEY, SEEDS)
    assert (get_lengths(result), result.sandboxed) == (lengths, False)


def test_code_needs_trust_without_a_sandbox(no_sandbox, tmp_path):
    (path := tmp_path / "agent.py").write_text(CODE)
    with pytest.raises(CheckpointError, match=r"needs Linux.*--trust-code"):
        gridarena.evaluate(path, DOORKEY, [0])
    assert get_lengths(gridarena.evaluate(path, DOORKEY, [0], trust_code=True)) == [360]


@needs_sandbox
def test_without_landlock_a_data_file_is_scored_without_warnings(python_site, tmp_path):
    model = export_onnx(make_course_mlp(), tmp_path / "model.onnx")
    command = [GRIDARENA, "evaluate", model, "--env", DOORKEY, "--seeds", "0:5", "--json"]
    process = python_site.run(sys.executable, "-c", WITHOUT_LANDLOCK, *command)
    result = json.loads(process.stdout)
    assert (result["success_rate"], result["sandboxed"], process.stderr) == (1, False, "")


@needs_sandbox
def test_policy_info_crosses_the_sandbox_unchanged(state_dict_file):
    entry, setup = (
        Entry({"model.pt": state_dict_file}),
        create_setup(load_suite(Task(DOORKEY), [0]), gridarena.Options()),
    )
    infos = []
    for sandbox in (None, get_shared_sandbox()):
        with open_runner(entry, sandbox, "cpu", Rules().limits) as (runner, spec):
            infos.append(json.dumps(vars(runner.load(spec, setup).info), default=repr))
    assert infos[0] == infos[1]


def test_a_batched_network_records_its_execution_path(state_dict_file):
    assert gridarena.evaluate(state_dict_file, DOORKEY, [0]).to_dict()["execution_path"] == "batched"


def test_a_simple_agent_records_why_it_is_not_batched(tmp_path):
    (path := tmp_path / "agent.py").write_text(CODE)
    execution_path = gridarena.evaluate(path, DOORKEY, [0]).execution_path
    assert execution_path == "one observation at a time: the agent runs one episode at a time"


@pytest.mark.skipif(has_gpu(), reason="needs a machine without a GPU")
@pytest.mark.parametrize("agent", ["dqn", "random"])
def test_cuda_without_a_gpu_is_a_clear_error(agent):
    with pytest.raises(OptionError, match="this machine has no CUDA GPU"):
        gridarena.evaluate(agent, DOORKEY, [0], device="cuda")


@pytest.mark.gpu
def test_a_torch_agent_runs_on_the_gpu_inside_the_sandbox(state_dict_file, lengths):
    result = gridarena.evaluate(state_dict_file, DOORKEY, SEEDS, device="cuda")
    assert (result.device, result.sandboxed, get_lengths(result)) == ("cuda", True, lengths)
