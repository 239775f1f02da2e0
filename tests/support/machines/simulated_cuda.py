"""Two substitutes for the device "cuda" in this process: one computes real values, and one checks devices."""

from contextlib import contextmanager
from unittest import mock

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.jit import _serialization as jit_serialization
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from gridarena.evaluator.sandbox import runner

_INDEXING = ("index", "index_put", "index_put_")


def _is_cuda(value):
    return isinstance(value, str | torch.device) and str(value).startswith("cuda")


class _CpuAliasMode(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.device:
            return function(*args, **kwargs or {})
        translate = lambda value: "cpu" if _is_cuda(value) else value  # noqa: E731
        return function(*map(translate, args), **{name: translate(value) for name, value in (kwargs or {}).items()})


def _patch_torchscript_load():
    """Only a real GPU can be the `map_location`, so the weights are moved afterwards."""
    load = jit_serialization.load

    def load_and_move(file, map_location):
        module = load(file, "cpu")
        for part in module.modules():
            for name, weight in list(part.named_parameters(recurse=False)):
                setattr(part, name, weight.detach().to(map_location))
        return module

    return mock.patch.object(jit_serialization, "load", load_and_move)


@contextmanager
def alias_cuda_to_cpu():
    """Every policy is loaded for "cuda" and takes the code path of a GPU, with its tensors on the CPU."""
    with (
        _CpuAliasMode(),
        _patch_torchscript_load(),
        mock.patch.object(runner, "cap_torch_memory", lambda megabytes: None),
        mock.patch.object(runner, "resolve_device", lambda requested: "cuda"),
    ):
        yield


class FakeCuda(TorchDispatchMode):
    """Tensors on "cuda" are torch's fake tensors, which raise an error where an operator mixes devices.

    Tensors on the CPU are real. Whatever is read from the device is zeros.
    """

    def __init__(self):
        super().__init__()
        self.synchronizations = []
        """Each operation that makes the host wait for the device, as (name, shape, dtype)."""
        self.uploads = []
        """The (shape, dtype) of each tensor that was copied to the device."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, function.overloadpacket.__name__
        leaves = pytree.tree_leaves((args, kwargs))
        if not any(isinstance(leaf, FakeTensor) or _is_cuda(leaf) for leaf in leaves):
            with unset_fake_temporarily():
                return function(*args, **kwargs)
        if torch.Tag.data_dependent_output in function.tags:
            self.record_synchronization(name, args[0])
            return args[0].dtype.is_floating_point * 0.0 if name in ("item", "_local_scalar_dense") else True
        if name == "to":
            with self:
                return function.decompose(*args, **kwargs)
        if name == "_to_copy" and not isinstance(args[0], FakeTensor):
            self.uploads.append((tuple(args[0].shape), args[0].dtype))
            if not kwargs.get("non_blocking"):
                self.record_synchronization("blocking upload", args[0])
        elif name == "_to_copy" and str(kwargs.get("device")) == "cpu":
            self.record_synchronization("read", args[0])
            with unset_fake_temporarily():
                return torch.zeros(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
        elif name in _INDEXING:
            for index in args[1]:
                if index is not None and (not isinstance(index, FakeTensor) or index.dtype == torch.bool):
                    self.record_synchronization("index on the host, or mask", index)
        return function(*args, **kwargs)

    def record_synchronization(self, name, tensor):
        self.synchronizations.append((name, tuple(tensor.shape), tensor.dtype))


@contextmanager
def simulate_cuda():
    def read_array(tensor, force=False):
        assert force, "numpy() of a tensor on the device"
        mode.record_synchronization("read", tensor)
        return np.zeros(tensor.shape, str(tensor.dtype).removeprefix("torch."))

    def keep_parameter(parameter, converted):
        """Fake tensors cannot be swapped, which `Module.to` does even where it changes nothing."""
        assert (parameter.device, parameter.dtype) == (converted.device, converted.dtype)

    with (
        FakeTensorMode(allow_non_fake_inputs=True),
        FakeCuda() as mode,
        torch.backends.cudnn.flags(enabled=False),
        mock.patch.object(FakeTensor, "numpy", read_array, create=True),
        mock.patch.object(torch.utils, "swap_tensors", keep_parameter),
        _patch_torchscript_load(),
    ):
        yield mode
