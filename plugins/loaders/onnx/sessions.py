"""ONNX Runtime's sessions, configured to give the same outputs on every machine."""

import os
import re

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as native

RUNTIME = f"ONNX Runtime {onnxruntime.__version__}"
RUNTIME_ERRORS = tuple(item for item in vars(native).values() if getattr(item, "__base__", None) is Exception)
# ONNX Runtime states its version limits only in these messages.
_OPSET_ERROR = re.compile(r"Opset (\d+) is under development.* domain (\S+) is till opset (\d+)")
_IR_VERSION_ERROR = re.compile(r"Unsupported model IR version: (\d+), max supported IR version: (\d+)")
_ERROR_PREFIX = re.compile(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ")


class Session:
    def __init__(self, model: onnx.ModelProto, inputs: list[str], *, is_optimized: bool = False) -> None:
        """The session is on the CPU. Without `is_optimized` it is fast to create."""
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.log_severity_level = 4
        if not is_optimized:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
            options.add_session_config_entry("session.disable_prepacking", "1")
        self._inputs, providers = inputs, ["CPUExecutionProvider"]
        self._session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers, enable_fallback=0)

    def run(self, outputs: list[str], values: list[np.ndarray]) -> list[np.ndarray]:
        return self._session.run(outputs, dict(zip(self._inputs, values, strict=True)))


def describe_runtime_error(error: Exception) -> str:
    """Return a message for the graph's author, with the remedy if the graph is newer than the runtime."""
    if match := _OPSET_ERROR.search(str(error)):
        opset, domain, max_opset = match.groups()
        remedy = f"opset_version={max_opset} or lower" if domain == "ai.onnx" else "an opset that is supported"
        return (
            f"The graph uses opset {opset} of {domain}, and {RUNTIME} supports up to opset {max_opset}. "
            f"Export it again with {remedy}."
        )
    if match := _IR_VERSION_ERROR.search(str(error)):
        ir_version, max_ir_version = match.groups()
        return (
            f"The file has ONNX IR version {ir_version}, and {RUNTIME} supports up to version {max_ir_version}. "
            f"Set model.ir_version = {max_ir_version} before onnx.save."
        )
    return f"{RUNTIME} cannot run this graph: {_ERROR_PREFIX.sub('', str(error))}"
