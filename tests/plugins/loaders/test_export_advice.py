"""No advice leads to a dead end: the code and options of each rejection are run as printed, and give a score.

This file has the check that no message lacks a case, and the cases for tables and other libraries' files.
"""

import ast
import pickle
import re
import zipfile
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from advice import evaluate_episodes, expect_advice, run_push_episodes
from reference_loop import get_steps_and_returns, run_gymnasium_loop

import gridarena
from gridarena.plugins.errors import GridArenaError

TASK, SEEDS = "FrozenLake-v1", range(20)
POLICY = np.array([0, 3, 3, 3, 0, 0, 0, 0, 3, 1, 0, 0, 0, 2, 1, 0])
NEGATIVE_VALUES = np.eye(4)[POLICY] - 2


def get_index(observation):
    return observation


def get_position(observation):
    return divmod(observation, 4)


TABLES = {
    "policy.npy": (POLICY, get_index),
    "floats.npy": (POLICY.astype(float), get_index),
    "policy.npz": (POLICY, get_index),
    "grid.npz": (POLICY.reshape(4, 4), get_position),
    "values.npz": (NEGATIVE_VALUES, get_index),
    "array.pkl": (POLICY, get_index),
    "list.pkl": (POLICY.tolist(), get_index),
    "dict.pkl": (dict(enumerate(POLICY.tolist())), get_index),
    "positions.pkl": ({get_position(state): action for state, action in enumerate(POLICY)}, get_position),
    "rows.npy": ({get_position(state): row for state, row in enumerate(NEGATIVE_VALUES)}, get_position),
    "actions.npy": (dict(enumerate(POLICY.tolist())), get_index),
    "agent.pkl": (SimpleNamespace(memory={}, estimates=dict(enumerate(NEGATIVE_VALUES))), get_index),
    "pairs.pkl": (
        {(get_position(state), action): value for (state, action), value in np.ndenumerate(NEGATIVE_VALUES)},
        get_position,
    ),
}


def read_remedy(name, table, task=TASK):
    with Path(name).open("wb") as file:
        if name.endswith(".pkl"):
            pickle.dump(table, file)
        else:
            (np.save if name.endswith(".npy") else np.savez)(file, table)
    with expect_advice("these lines save it as a table", "gridarena.export(Agent(), ") as advice:
        gridarena.evaluate(name, task, SEEDS)
    return advice.code


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", TABLES)
def test_the_exported_table_equals_a_plain_loop(name):
    table, get_key = TABLES[name]
    exec(read_remedy(name, table), {"state_of": get_key})
    expected = run_gymnasium_loop(TASK, lambda observation: int(POLICY[observation]), SEEDS)
    assert any(total for _, total in expected)
    assert get_steps_and_returns(gridarena.evaluate("agent.safetensors", TASK, SEEDS)) == expected


def test_the_tables_cover_every_lookup():
    remedies = "".join(read_remedy(name, TABLES[name][0]) for name in ("list.pkl", "pairs.pkl", "rows.npy"))
    assert all(lookup in remedies for lookup in TABLE_LOOKUPS)


def test_state_values_are_not_rounded_to_actions():
    with pytest.raises(GridArenaError, match="same_value"):
        exec(read_remedy("values.npy", np.linspace(0.1, 0.9, 16)), {"state_of": get_index})
    assert not Path("agent.safetensors").exists()


def test_the_lines_without_the_last_are_a_python_agent():
    lines = read_remedy("policy.npy", np.array([0, 1]), "CartPole-v1").splitlines()
    with zipfile.ZipFile("agent.zip", "w") as archive:
        archive.write("policy.npy")
        archive.writestr("agent.py", "\n".join(["state_of = lambda observation: int(observation[3] > 0)", *lines[:-1]]))
    expected = run_gymnasium_loop(
        lambda: gymnasium.make("CartPole-v1"), lambda observation: int(observation[3] > 0), SEEDS
    )
    assert get_steps_and_returns(gridarena.evaluate("agent.zip", "CartPole-v1", SEEDS)) == expected


def test_a_binned_table_runs_as_a_python_agent():
    np.save("q.npy", np.eye(2))
    with expect_advice("Give it as a .py file with class Agent"):
        evaluate_episodes("q.npy")
    with zipfile.ZipFile("agent.zip", "w") as archive:
        archive.write("q.npy")
        source = "import numpy\nclass Agent:\n  def act(self, s): return numpy.load('q.npy')[int(s[2] > 0)].argmax()"
        archive.writestr("agent.py", source)
    assert evaluate_episodes("agent.zip") == run_push_episodes()


def test_a_table_for_another_lake_is_scored_with_the_printed_argument():
    Path("q.pkl").write_bytes(pickle.dumps({"qtable": NEGATIVE_VALUES, "slippery": False}))
    with expect_advice("score it on its own with --env-arg") as advice:
        evaluate_episodes("q.pkl", TASK)
    env_kwargs = eval(f"dict({advice.find(r'--env-arg (.*)\.')})")
    assert evaluate_episodes("q.pkl", TASK, env_kwargs=env_kwargs) == [(100, 0)] * 3


def test_a_table_with_a_missing_state_is_scored_when_it_is_complete():
    rows = dict(enumerate(NEGATIVE_VALUES))
    Path("q.pkl").write_bytes(pickle.dumps({1: rows[1]}))
    with expect_advice("Save the table with a value for every state"):
        evaluate_episodes("q.pkl", TASK)
    Path("q.pkl").write_bytes(pickle.dumps(rows))
    assert evaluate_episodes("q.pkl", TASK) == evaluate_episodes(lambda state: POLICY[state], TASK)


HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"


@pytest.mark.parametrize(
    ("content", "call"), [(HDF5_MAGIC + b"model_config", "load_model('q.h5'"), (HDF5_MAGIC, "load_weights('q.h5'")]
)
def test_a_keras_file_gets_the_lines_that_export_onnx(content, call):
    """Keras and Flax are not dependencies, so their lines are only compiled."""
    Path("q.h5").write_bytes(content)
    with expect_advice('model.export("agent.onnx", format="onnx")', call) as advice:
        evaluate_episodes("q.h5")
    compile(advice.code, "advice", "exec")


@pytest.mark.parametrize(
    "content", [b"\x81\xa6params\x81\xa6kernel\x00", pickle.dumps({"params": {"Dense_0": {"kernel": np.eye(2)}}})]
)
def test_a_flax_file_gets_the_lines_that_export_onnx(content):
    Path("params").write_bytes(content)
    with expect_advice("jax2onnx.to_onnx(") as advice:
        evaluate_episodes("params")
    compile(advice.code, "advice", "exec")


ROOT = Path(__file__).parents[3]
CODE_OR_OPTION = re.compile(r"gridarena\.[a-z]|\bmodel\.\w|--[a-z]|\b[a-z_]+=|\w\([\w, .]*\)|[Tt]he options? [a-z]+")
DESCRIPTIONS = (
    "is not a zip that",
    "is not a GridArena table",
    "is not a bundle",
    "is not that long",
    "as gridarena.export writes it",
    "and submit pickle it",
)
"""They mention code or an option, and advise nothing."""
TABLE_LOOKUPS = ("entry = numpy.ravel(", "if (state := state_of(", "values = q_table.get(state_of(")
"""The parts of the lines for a table, which depend on its entries."""


def iter_messages(node):
    """Yield the strings that have a sentence, or lines that import, with each replacement field as `{}`."""
    if isinstance(node, ast.JoinedStr | ast.Constant):
        text = "".join(
            str(getattr(part, "value", "")) if isinstance(part, ast.Constant) else "{}"
            for part in getattr(node, "values", [node])
        )
        if re.search(r"^import |(\b[a-z]+ ){3}", text):
            yield text
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        for child in ast.iter_child_nodes(node):
            yield from iter_messages(child)


def list_followed_fragments():
    sources = [
        source for path in (ROOT / "tests").rglob("test_*.py") if "expect_advice(" in (source := path.read_text())
    ]
    calls = [node for source in sources for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call)]
    arguments = [argument for call in calls if ast.unparse(call.func) == "expect_advice" for argument in call.args]
    return {argument.value for argument in arguments if isinstance(argument, ast.Constant)}


def test_every_message_with_code_or_options_has_a_case():
    """For new advice, write a test that has a part of it in `expect_advice(...)`, follows it and checks the score."""
    paths = [*(ROOT / "plugins").rglob("*.py"), ROOT / "evaluator/in_process.py"]
    messages = {text: path for path in paths for text in iter_messages(ast.parse(path.read_text()))}
    advice = [text for text in messages if CODE_OR_OPTION.search(text)]
    assert len(advice) > 40
    # A fragment counts only if it identifies one message.
    matches = [
        [text for text in advice if fragment in text]
        for fragment in {*list_followed_fragments(), *DESCRIPTIONS, *TABLE_LOOKUPS}
    ]
    uncovered = [f"{messages[text].relative_to(ROOT)}: {text}" for text in advice if [text] not in matches]
    assert not uncovered, "\n".join(uncovered)
