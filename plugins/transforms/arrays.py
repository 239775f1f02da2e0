"""Operations that accept NumPy arrays and torch tensors alike, without importing torch.

A tree is an array, or a tuple or dict of trees.
"""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gridarena.plugins.errors import OptionError


class Constant:
    """A NumPy array that is copied to each torch device once."""

    def __init__(self, array: np.ndarray) -> None:
        self.array, self._tensors = array, dict[Any, Any]()

    def get_like(self, reference: Any) -> Any:
        """Return the values in the library of `reference`, on its device."""
        if isinstance(reference, np.ndarray):
            return self.array
        if reference.device not in self._tensors:
            self._tensors[reference.device] = convert_like(self.array, reference)
        return self._tensors[reference.device]


def get_namespace(array: Any) -> Any:
    return np if isinstance(array, np.ndarray) else sys.modules["torch"]


def convert_like(array: np.ndarray, reference: Any) -> Any:
    """Return `array` in the library of `reference`, on its device."""
    if isinstance(reference, np.ndarray):
        return array
    return upload(np.array(array, order="C"), reference.device)


def upload(array: Any, device: Any) -> Any:
    """Return an array or tensor as a tensor on `device`, without waiting for the work that is queued there.

    On the CPU it may share memory with `array`. For a GPU, CUDA has copied `array` by the time that the call returns.
    """
    if isinstance(array, np.ndarray | np.generic):
        array = sys.modules["torch"].from_numpy(np.require(array, requirements=["C", "W"]))
    return array.to(device, non_blocking=True)


def cast(array: Any, dtype: Any, *, copy: bool = False) -> Any:
    """Convert `array` to the NumPy type `dtype`, or to its torch equivalent."""
    if isinstance(array, np.ndarray):
        return array.astype(dtype, copy=copy)
    return array.to(getattr(sys.modules["torch"], np.dtype(dtype).name), copy=copy)


def permute(array: Any, axes: Sequence[int]) -> Any:
    return array.transpose(axes) if isinstance(array, np.ndarray) else array.permute(axes)


def to_arrays(value: Any) -> Any:
    """Copy `value` into a tree of NumPy arrays. Strings in a dict are dropped, since no network accepts one."""
    if isinstance(value, Mapping):
        return {name: to_arrays(item) for name, item in value.items() if not isinstance(item, str)}
    if isinstance(value, tuple):
        return tuple(map(to_arrays, value))
    array = value.numpy(force=True).copy() if hasattr(value, "detach") else np.array(value)
    if array.dtype.kind not in "biuf":
        raise OptionError(f"preprocess must return numbers, and it returned {value!r:.80}.")
    return array


def map_arrays(function: Callable[..., Any], *trees: Any) -> Any:
    """Apply `function` to the corresponding leaves of `trees`."""
    if isinstance(trees[0], dict):
        return {name: map_arrays(function, *(tree[name] for tree in trees)) for name in trees[0]}
    if isinstance(trees[0], tuple):
        return tuple(map_arrays(function, *subtrees) for subtrees in zip(*trees, strict=True))
    return function(*trees)


def iter_arrays(tree: Any) -> Iterator[Any]:
    if isinstance(tree, dict | tuple):
        for subtree in tree.values() if isinstance(tree, dict) else tree:
            yield from iter_arrays(subtree)
    else:
        yield tree
