"""The code that rejection messages give, to convert a file that no loader runs. It works when pasted."""

from textwrap import indent
from typing import Any

from gridarena.plugins.errors import TASK_ARGUMENTS
from gridarena.plugins.loaders.pickles import OpaqueKey

_ARGMAX = "int(numpy.argmax(values))"
_ROW_OR_ACTION = """\
entry = numpy.ravel(q_table[state_of(observation)])  # A value for each action, or the action itself.
return int(entry.argmax()) if entry.size > 1 else entry.astype(int, casting="same_value").item()"""
_PAIRS_OR_ACTION = f"""\
if (state := state_of(observation)) in q_table:  # The entry is the action itself.
    return numpy.array(q_table[state]).astype(int, casting="same_value").item()
values = [q_table.get((state, action), 0) for action in actions]  # The keys are (state, action).
return actions[{_ARGMAX}]"""


def format_network_advice(load_code: str) -> str:
    lines = f'import gridarena, pickle, torch\n{load_code}\ngridarena.export(model, "agent.onnx", {TASK_ARGUMENTS})'
    return (
        "Where its class is defined, save it as a file that carries its own network. If it takes anything but the "
        "plain observation, on Minigrid add preprocess= with your function from one observation to its input, and on "
        "other tasks do that work in its forward.\n\n" + indent(lines, "    ")
    )


def format_q_table_advice(load_code: str, table: Any = None) -> str:
    """`load_code` is the expression that loads the table, and `table` its unpickled description if it is a dict."""
    key, row = next(iter(table.items())) if isinstance(table, dict) and table else (None, None)
    is_scalar = isinstance(row, int | float) or str(getattr(row, "name", "")).endswith(".scalar")
    if is_scalar and isinstance(key, OpaqueKey) and key.kind == "tuple":
        load_code, act_code = f"{load_code}\nactions = sorted({{key[-1] for key in q_table}})", _PAIRS_OR_ACTION
    elif is_scalar or row is None:
        act_code = _ROW_OR_ACTION
    else:
        best = "int(max(values, key=values.get))" if isinstance(row, dict) and len(row) else _ARGMAX
        act_code = f"values = q_table.get(state_of(observation))\nreturn 0 if values is None else {best}"
    lines = (
        f"import gridarena, numpy, pickle, torch\nq_table = {load_code}\n"
        "class Agent:\n    def act(self, observation):\n"
        f'{indent(act_code, " " * 8)}\ngridarena.export(Agent(), "agent.safetensors", {TASK_ARGUMENTS})'
    )
    return (
        "If it is a Q-table or a table of actions, only your code knows how it is keyed. With state_of as your "
        "function from an observation to its key, these lines save it as a table that GridArena can read. A key that "
        "needs what no observation has, such as agent_pos, cannot be used. Unless the task is Minigrid's or has "
        "Discrete observations, leave out the last line and submit the rest as a .py agent, zipped with the "
        "table.\n\n" + indent(lines, "    ")
    )


def format_keras_advice(name: str, *, has_model: bool) -> str:
    """Without `has_model`, the file has only weights."""
    load_code = f"model = keras.saving.load_model({name!r}, compile=False)"
    if not has_model:
        load_code = f"model = build_model()  # as for training\nmodel.load_weights({name!r})"
    lines = (
        f"import keras, numpy\n{load_code}\n"
        "model(numpy.zeros((1, *model.input_shape[1:])))  # Keras exports only a model that has been called.\n"
        'model.export("agent.onnx", format="onnx")'
    )
    return f"With Keras 3.8 or later, export it to ONNX and give that file.\n\n{indent(lines, '    ')}"


def format_flax_advice(load_code: str) -> str:
    lines = (
        f"import flax, jax2onnx, pickle\nsaved = {load_code}\n"
        'variables = saved["params"] if "opt_state" in saved else saved  # A TrainState nests them.\n'
        'variables = variables if "params" in variables else {"params": variables}\n'
        "jax2onnx.to_onnx(\n"
        '    lambda inputs: model.apply(variables, inputs), [("B", *observation.shape)],\n'
        '    return_mode="file", output_path="agent.onnx",\n)'
    )
    return (
        "With model as its Linen module and observation as one input of it, export it to ONNX and give that file. "
        f"It needs the package jax2onnx.\n\n{indent(lines, '    ')}"
    )
