import io

import pytest
import torch
from checkpoints import DOORKEY, compute_reference_lengths, export_onnx, make_course_mlp
from networks import SHORT_EPISODE_KWARGS, evaluate_actions, evaluate_in_process, run_reference_episodes, write_zip
from torchscript_files import script_module

import gridarena
from gridarena import CheckpointError
from gridarena.evaluator.envs.task import Task
from gridarena.evaluator.evaluation import Entry, evaluate_entry
from gridarena.evaluator.sandbox import get_shared_sandbox
from gridarena.evaluator.suites import load_suite
from gridarena.plugins.errors import AgentError

COUNTING_AGENT = """
class Agent:
    def reset(self):
        self.steps = 0

    def act(self, observation):
        assert set(observation) == {"image", "direction", "mission"} and observation["image"].shape == (7, 7, 3)
        self.steps += 1
        return (self.steps + observation["direction"] + len(observation["mission"]) + observation["image"].sum()) % 7
"""
RANDOM_AGENT = """
import random, numpy, torch

class Agent:
    def __init__(self):
        self.steps, self.own = 0, random.Random(0)
        self.table, self.draw, self.other = dict.fromkeys(range(5000)), random.randrange, {other}

    def act(self, observation):
        self.steps += 1
        self.table[len(self.table)] = None
        assert not callable(self.other) or self.other() == self.steps
        draws = self.draw(7) + len(self.table)
        draws += numpy.random.randint(7) + self.own.randrange(7) + torch.randint(7, (1,))
        return (draws + self.steps) % 7
"""
WITH_WEIGHTS = """
import pathlib, torch
from minigrid.core.actions import Actions
{imports}

class Agent:
    def __init__(self):
        self.network = torch.load({weights}, weights_only=False)

    def act(self, observation):
        return Actions(int(self.network(prepare(observation)).argmax()))
"""
PREPARE = "import torch\ndef prepare(seen):\n    return torch.tensor(seen['image'].T[None].copy()).float()"


def build_agent(source):
    exec(source, names := {})
    return names["Agent"]()


@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_a_simple_agent_matches_the_reference_loop(tmp_path, newline):
    agent = build_agent(COUNTING_AGENT)

    def choose(observation, has_begun):
        if not has_begun:
            agent.reset()
        return agent.act(observation), True

    (path := tmp_path / "my agent (1).txt").write_text(COUNTING_AGENT, encoding="utf-8-sig", newline=newline)
    assert evaluate_actions(path) == evaluate_actions(build_agent(COUNTING_AGENT)) == run_reference_episodes(choose)


@pytest.mark.parametrize(
    "other", ["None", "lambda: self.steps", "open(__file__)"], ids=["plain", "closure", "open file"]
)
def test_an_episode_does_not_depend_on_the_others(tmp_path, other):
    (path := tmp_path / "agent.py").write_text(source := RANDOM_AGENT.format(other=other))
    many = evaluate_actions(path)
    assert len(set(many)) == len(many)
    for agent in (path, type(build_agent(source))) if other == "None" else [path]:
        assert evaluate_actions(agent, seeds=[5]) == [many[5]]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("directory", "imports", "weights"),
    [
        ("", "from helpers import prepare", "'net.pt'"),
        ("entry/", "from .helpers import prepare", "pathlib.Path(__file__).parent / 'net.pt'"),
        ("entry/", "from entry.helpers import prepare", "'net.pt'"),
    ],
)
def test_a_zip_with_dependencies_matches_the_reference_loop(tmp_path, directory, imports, weights):
    torch.save(make_course_mlp().fc, saved := io.BytesIO())
    members = {
        "agent.py": WITH_WEIGHTS.format(imports=imports, weights=weights),
        "helpers.py": PREPARE,
        "old/train.py": "class Agent: pass",
        "net.pt": saved.getvalue(),
    }
    members = {directory + name: content for name, content in members.items()} | {"__MACOSX/._agent.py": b"\0\5"}
    result = gridarena.evaluate(write_zip(tmp_path / "entry.zip", members), DOORKEY, range(3))
    assert [episode.steps for episode in result.episodes] == compute_reference_lengths(
        make_course_mlp(), DOORKEY, range(3)
    )
    assert (result.agent, result.runs_code) == ("python", True)


def test_a_file_opened_in_the_middle_of_an_episode(tmp_path):
    source = "class Agent:\n  def act(self, _): return int(open('action').read())"
    path = write_zip(tmp_path / "entry.zip", {"entry/agent.py": source, "entry/action": "1", "README": ""})
    assert set(b"".join(evaluate_actions(path))) == set(b"".join(evaluate_in_process(path).episodes.actions)) == {1}


def test_a_graph_beside_an_agent_is_the_agents_to_run(tmp_path):
    (tmp_path / "agent.py").write_text("class Agent:\n  def act(self, _): return open('net.onnx', 'rb').read(1)[0] - 6")
    files = {"net.onnx": export_onnx(make_course_mlp(), tmp_path / "net.onnx"), "agent.py": tmp_path / "agent.py"}
    suite = load_suite(Task(DOORKEY, SHORT_EPISODE_KWARGS), range(2))
    assert evaluate_entry(Entry(files), suite, get_shared_sandbox()).agent == "python"


def test_without_a_sandbox_one_agents_modules_do_not_serve_the_next(tmp_path):
    for action in (1, 2):
        source = "import choice\nclass Agent:\n  def act(self, _): return choice.ACTION"
        path = write_zip(tmp_path / "entry.zip", {"agent.py": source, "choice.py": f"ACTION = {action}"})
        assert set(evaluate_in_process(path).episodes.actions[0]) == {action}


@pytest.mark.parametrize(
    ("source", "error_class", "cause"),
    [
        ("class Player:\n  pass", CheckpointError, "no class Agent"),
        ("class Agent:\n  pass", CheckpointError, "no method act"),
        ("class Agent:\n  def act(self", CheckpointError, "SyntaxError.*line 2"),
        ("import not_installed\nclass Agent: pass", CheckpointError, "not_installed.*agent.py, line 1"),
        ("class Agent:\n  def __init__(self): open('q.pkl')", CheckpointError, "opens q.pkl.*Zip"),
        ("class Agent:\n  def act(self, _): return 1 / 0", AgentError, "step 1.*ZeroDivisionError.*line 2"),
        ("class Agent:\n  def act(self, _): pass", AgentError, "returned None"),
        ("class Agent:\n  def act(self, _): return 1, 2", AgentError, "several items"),
        ("class Agent:\n  def act(self, _): return 2 ** 70", AgentError, "step 1"),
        (
            "class Agent:\n  n = 4\n  def act(self, _):\n    self.n += 1\n    return self.n",
            AgentError,
            "step 3.*action 7",
        ),
    ],
)
def test_faults_are_named(tmp_path, source, error_class, cause):
    (path := tmp_path / "agent.py").write_text(source)
    with pytest.raises(error_class, match=cause):
        evaluate_actions(path)


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ({"one.py": COUNTING_AGENT, "two.py": COUNTING_AGENT}, "one.py and two.py"),
        ({"train.py": "import torch", "plot.py": ""}, "No .py file .* is an agent"),
        ({"model.onnx": "..."}, "zip of model.onnx.*unzipped"),
    ],
)
def test_a_zip_with_no_one_agent(tmp_path, members, cause):
    with pytest.raises(CheckpointError, match=cause):
        evaluate_actions(write_zip(tmp_path / "entry.zip", members))


def test_an_agent_that_learns_online_starts_each_episode_from_its_saved_weights(tmp_path):
    (tmp_path / "agent.py").write_text("""
import torch

class Agent:
    def __init__(self):
        self.network = torch.nn.Sequential(torch.nn.Linear(1, 1, bias=False))
        self.network[0].weight.data.zero_()
        self.optimiser = torch.optim.SGD(self.network.parameters(), lr=1)

    def act(self, observation):
        steps = self.network(torch.ones(1))
        self.optimiser.zero_grad()
        (-steps).backward()
        self.optimiser.step()
        return [2, 2, 1, 2, 2, 0][min(int(steps), 5)]
""")
    result = gridarena.evaluate(tmp_path / "agent.py", "MiniGrid-Empty-5x5-v0", range(3))
    assert [episode.steps for episode in result.episodes] == [5, 5, 5]


class Counter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.steps = 0

    def forward(self) -> int:
        self.steps += 1
        return [2, 2, 1, 2, 2, 0][min(self.steps - 1, 5)]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_an_agent_with_native_objects_is_built_for_each_episode(tmp_path):
    source = """
import onnxruntime
from torch.jit._serialization import load

class Agent:
    def __init__(self):
        print("built")
        self.session, self.counter = onnxruntime.InferenceSession("net.onnx"), load("counter.pt")

    def act(self, observation):
        self.session.run(None, {"image": observation["image"].T.astype("float32")})
        return self.counter()
"""
    script = script_module(Counter()).save_to_buffer()
    graph = export_onnx(make_course_mlp(), tmp_path / "net.onnx", input_names=["image"]).read_bytes()
    path = write_zip(tmp_path / "entry.zip", {"agent.py": source, "counter.pt": script, "net.onnx": graph})
    result = gridarena.evaluate(path, "MiniGrid-Empty-5x5-v0", range(3))
    assert [episode.steps for episode in result.episodes] == [5, 5, 5]
    assert result.output.count("built") == 3
