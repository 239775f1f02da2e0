"""The built-in checkpoint loaders. Every command imports this module, so each loader is imported on first use."""

from functools import partial
from typing import Any

from gridarena.plugins.hooks import AgentSpec, hookimpl, import_lazily

_DISPATCH_MODULES = ["torch._dynamo"]
"""Imported by the first operator under a `TorchDispatchMode`, which checks a recurrent module's native batch."""
_EXPORT_MODULES = [*_DISPATCH_MODULES, "torch.export.pt2_archive._package", "torch.export._unlift"]
_TRACED_FILES = f"{__name__}.traced_files"


def _make_spec(
    name: str, module: str, description: str, suffix: str = "", *, is_exported: bool = False, **fields: Any
) -> AgentSpec:
    """With `is_exported`, the file is data that may have a reference trace."""
    path = f"{__name__}.{module}"
    load, recognise = import_lazily(path, f"load{suffix}"), import_lazily(path, f"recognise{suffix}")
    if not is_exported:
        return AgentSpec(name, load, recognise, description, preload=[path], **fields)
    load = partial(import_lazily(_TRACED_FILES, "load_verified"), load)
    return AgentSpec(name, load, recognise, description, preload=[path, _TRACED_FILES], **fields)


@hookimpl
def register_agents() -> list[AgentSpec]:
    code: dict[str, Any] = {"runs_code": True, "runtime": "torch"}
    weights: dict[str, Any] = {"neural": True, "runtime": "torch"}
    program = code | weights
    graph: dict[str, Any] = {"neural": True, "is_exported": True, "preload_on_gpu": [f"{__name__}.onnx.conversion"]}
    # In the order in which they are offered a file: a Python agent's zip may contain any of the later formats.
    return [
        _make_spec("onnx", "onnx.reader", "An ONNX graph, with its .onnx.data file if it has one", **graph),
        _make_spec(
            "table",
            "tables",
            "A table from observations to action values, as gridarena.export writes it",
            is_exported=True,
        ),
        _make_spec(
            "q-table",
            "tables",
            "An array or a dict with action values for each state, as .npy or pickled",
            "_q_table",
            is_exported=True,
        ),
        _make_spec("bundle", "bundle", "Any Python agent, as gridarena.export and submit pickle it", **code),
        _make_spec("python", "python", "A .py file with an agent class, alone or zipped with its weights", **code),
        _make_spec(
            "torchscript",
            "torch.torchscript",
            "A TorchScript archive, scripted or traced",
            **program,
            preload_on_use=_DISPATCH_MODULES,
        ),
        _make_spec(
            "torch-export", "torch.torch_export", "A torch.export archive", **program, preload_on_use=_EXPORT_MODULES
        ),
        _make_spec(
            "sb3", "sb3.reader", "A Stable-Baselines3 zip: PPO, A2C, DQN, SAC, TD3, DDPG or RecurrentPPO", **weights
        ),
        _make_spec("torch-ac", "torch.torch_ac", "The status.pt of torch-ac and rl-starter-files", **weights),
        _make_spec("mlp", "torch.mlp", "A plain chain of layers as a torch state dict or safetensors", **weights),
    ]
