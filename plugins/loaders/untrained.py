"""Detects a Python agent that would run without its trained weights, as when only its main block loads them."""

import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from gridarena.plugins.errors import CheckpointError
from gridarena.plugins.loaders.allow_lists import is_table_name
from gridarena.plugins.randomness import find_generators, seed_everything

_WEIGHT_SUFFIXES = (
    *(".pt", ".pth", ".ckpt", ".safetensors", ".onnx", ".zip", ".h5", ".keras", ".msgpack"),
    *(".pkl", ".pickle", ".joblib", ".npy", ".npz"),
)
_LOAD_CALL = re.compile(rb"^[^#\n]*?\b(\w+\.load)\(", re.MULTILINE)


class DataFiles:
    """The files of an upload that are not code. They are written with an access time of 0, which a read changes."""

    def __init__(self, main: Path, paths: Iterable[Path]) -> None:
        self._main = main
        self._paths = [path for path in paths if path != main and path.suffix not in (".py", ".pyc")]
        self._weight_paths = [path for path in self._paths if path.suffix.lower() in _WEIGHT_SUFFIXES]
        self.weight_names = [path.name for path in self._weight_paths]

    def was_opened(self, path: Path) -> bool:
        keeps_access_times = self._main.stat().st_atime > 0
        return not keeps_access_times or not path.exists() or path.stat().st_atime > 0

    def was_any_opened(self) -> bool:
        """Beside weights, another file such as a configuration does not count."""
        return any(map(self.was_opened, self._weight_paths or self._paths))


def describe_missing_weights(
    files: DataFiles, source: bytes, build: Callable[[], Any], module_objects: Collection[Any]
) -> str | None:
    """Return a clause with the evidence that the agent needs a file. It counts only if the agent opens none."""
    if files.weight_names:
        return f"it never opens {', '.join(files.weight_names[:5])}"
    if call := _LOAD_CALL.search(source):
        return f"its code has {call[1].decode()}, and it opens no file"
    seed_everything(1)
    agent = build()
    for name, value in getattr(agent, "__dict__", {}).items():
        is_empty = not value.any() if isinstance(value, np.ndarray) else isinstance(value, dict) and not value
        if is_empty and is_table_name(name):
            return f"its {name} is empty or all zeros"
    shared = _list_weight_matrices(module_objects)
    if first := _list_weight_matrices([agent]):
        seed_everything(2)
        pairs = zip(first, _list_weight_matrices([build()]), strict=False)
        # A module's own network is not built again, but training would have left its gradients.
        is_random = all(left.grad is None if left is right else not left.equal(right) for left, right in pairs)
    else:
        is_random = bool(shared) and all(matrix.grad is None for matrix in shared)
    return "its network has its random initial weights" if is_random else None


def has_same_weights(left: Any, right: Any, files: DataFiles) -> bool:
    """Compare two agents' networks and Q-tables. If `files` has weights, any attribute may be loaded from them."""
    left_matrices, right_matrices = _list_weight_matrices([left]), _list_weight_matrices([right])
    if len(left_matrices) != len(right_matrices):
        return False
    if not all(first.cpu().equal(second.cpu()) for first, second in zip(left_matrices, right_matrices, strict=True)):
        return False
    return all(
        _is_same_data(value, getattr(right, name, None))
        for name, value in getattr(left, "__dict__", {}).items()
        if files.weight_names or is_table_name(name)
    )


def _is_same_data(left: Any, right: Any) -> bool:
    """Compare floats, arrays, tensors and their containers. Other values, such as counters, differ only from None."""
    if isinstance(left, dict):
        has_same_keys = isinstance(right, dict) and left.keys() == right.keys()
        return has_same_keys and all(_is_same_data(value, right[key]) for key, value in left.items())
    if isinstance(left, list | tuple):
        is_same_size = isinstance(right, list | tuple) and len(left) == len(right)
        return is_same_size and all(map(_is_same_data, left, right))
    if hasattr(left, "tolist"):
        return hasattr(right, "tolist") and bool(left.tolist() == right.tolist())
    return left == right if isinstance(left, float) else (left is None) == (right is None)


@contextmanager
def reject_missing_weights(files: DataFiles, evidence: str | None) -> Iterator[None]:
    """Raise `CheckpointError` after the block, if there is `evidence` and no file has been opened."""
    yield
    if evidence and not files.was_any_opened():
        raise CheckpointError(
            f"This agent is not scored, because it would run untrained: {evidence}. Code under "
            '`if __name__ == "__main__"` is not run. Load the weights in __init__ and zip them with the .py file, or '
            "pass the trained object to gridarena.submit(agent). If it needs no weights, add a class Agent with "
            "act(observation) and no constructor arguments, which is run as written."
        )


def _list_weight_matrices(roots: Iterable[Any]) -> list[Any]:
    if not (torch := sys.modules.get("torch")):
        return []
    _, objects = find_generators(roots)
    return [value for value in objects.values() if type(value) is torch.nn.Parameter and value.ndim > 1]
