"""Tiny ONNX agents for an empty room, with known scores."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

ROOM_ENV = "MiniGrid-Empty-Random-6x6-v0"
_LEFT, _RIGHT, _FORWARD = range(3)
_COLOUR_AHEAD = np.ravel_multi_index((1, 5, 3), (3, 7, 7))


def make_wall_follower(salt="", turn=_RIGHT):
    """Return a model that follows the walls to the goal. `salt` changes the bytes but not the actions."""
    weights, bias = np.zeros((147, 7), np.float32), np.zeros(7, np.float32)
    weights[_COLOUR_AHEAD, _FORWARD], bias[_FORWARD], bias[turn] = -1, 3, 0.5  # A wall's colour is 5.
    return _make_linear_model(weights, bias, salt)


def make_left_wall_follower(salt=""):
    return make_wall_follower(salt, _LEFT)


def make_spinning_agent(salt=""):
    """Return a model that only turns left, and scores 0."""
    return _make_linear_model(np.zeros((147, 7), np.float32), np.eye(7, dtype=np.float32)[_LEFT], salt)


def _make_linear_model(weights, bias, salt):
    graph = helper.make_graph(
        [helper.make_node("Flatten", ["image"], ["flat"]), helper.make_node("Gemm", ["flat", "w", "b"], ["q"])],
        "agent",
        [helper.make_tensor_value_info("image", TensorProto.FLOAT, ["n", 3, 7, 7])],
        [helper.make_tensor_value_info("q", TensorProto.FLOAT, ["n", 7])],
        [numpy_helper.from_array(weights, "w"), numpy_helper.from_array(bias, "b")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8, doc_string=str(salt))
    helper.set_model_props(model, {"gridarena.options": '{"axes": "cyx", "scale": 1}'})
    return model.SerializeToString()


def make_slow_agent(seconds):
    """Return the source of an agent that follows the walls to the goal, and sleeps at each step."""
    return f"""
import time

class Agent:
    def act(self, observation):
        time.sleep({seconds})
        return {_RIGHT} if observation["image"][3, 5, 0] == 2 else {_FORWARD}
""".encode()


def make_hanging_agent(megabytes=0):
    """Return the source of an agent that never responds."""
    return f"""
import time

class Agent:
    def act(self, observation):
        buffer = b"x" * ({megabytes} << 20)
        time.sleep(3600)
""".encode()
