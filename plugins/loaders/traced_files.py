"""Stores a reference trace in an exported data file, and replays it when the file is loaded.

ONNX and safetensors keep it in their metadata. In a `.npy` file it follows the array, where `numpy.load` ignores it.
"""

import base64
import binascii
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import safetensors.numpy

from gridarena.plugins.api import Policy, Setup
from gridarena.plugins.checkpoint import NPY_MAGIC, Checkpoint, read_metadata
from gridarena.plugins.loaders.allow_lists import TRAILING_DATA
from gridarena.plugins.loaders.onnx.graph import is_onnx_file
from gridarena.plugins.loaders.traces import ReferenceTrace, verify_trace
from gridarena.plugins.options import Options

_TRACE_KEY = "gridarena.reference_trace"
_REMEDY = "It was changed after its export, or computes differently on this machine. Export the agent again."


def attach_trace(checkpoint: Checkpoint, trace: ReferenceTrace) -> None:
    """Add `trace` to the file, which `export` has just written."""
    path, text = checkpoint.path, base64.b64encode(trace.to_bytes()).decode()
    content = path.read_bytes()
    if content.startswith(NPY_MAGIC):
        content += (_TRACE_KEY + text).encode()
    elif metadata := read_metadata(checkpoint):
        content = safetensors.numpy.save(safetensors.numpy.load(content), metadata | {_TRACE_KEY: text})
    else:
        model = onnx.ModelProto.FromString(content)
        model.metadata_props.add(key=_TRACE_KEY, value=text)
        content = model.SerializeToString()
    path.write_bytes(content)


def load_verified(load: Callable[[Checkpoint, Setup], Policy], checkpoint: Checkpoint, setup: Setup) -> Policy:
    """Return `load(checkpoint, setup)`, once the file has reproduced its trace, if it has one."""
    policy = load(checkpoint, setup)
    if (text := _read_trace_text(checkpoint)) is None:
        return policy
    content = b""
    with suppress(binascii.Error, ValueError):
        content = base64.b64decode(text, validate=True)
    trace = ReferenceTrace.from_bytes(content)
    policy.unused_entries = [entry for entry in policy.unused_entries if entry != TRAILING_DATA.path]
    is_same_setup = _is_same_setup(setup, trace.setup)
    traced_policy = policy if is_same_setup else load(checkpoint, replace(trace.setup, options=Options()))
    verify_trace(traced_policy, trace, _REMEDY, is_batched=True)
    return policy


def _is_same_setup(setup: Setup, traced: Setup) -> bool:
    """Whether a policy that was loaded for `setup` computes the same scores as one that was loaded for `traced`."""
    options = replace(setup.options.with_defaults(traced.options), actions=traced.options.actions)
    spaces = [replace(each.spaces.select_view(options.view), full_observation=None) for each in (setup, traced)]
    return options == traced.options and spaces[0] == spaces[1]


def _read_trace_text(checkpoint: Checkpoint) -> str | bytes | None:
    if checkpoint.head.startswith(NPY_MAGIC):
        return _read_npy_trailer(checkpoint.path)
    if metadata := checkpoint.parse_once(read_metadata):
        return metadata.get(_TRACE_KEY)
    if not is_onnx_file(checkpoint.path) or _TRACE_KEY.encode() not in (content := checkpoint.path.read_bytes()):
        return None
    entries = onnx.ModelProto.FromString(content).metadata_props
    return next((entry.value for entry in entries if entry.key == _TRACE_KEY), None)


def _read_npy_trailer(path: Path) -> bytes | None:
    if _TRACE_KEY.encode() not in (content := path.read_bytes()):
        return None
    mapped = np.load(path, mmap_mode="r", allow_pickle=False)
    trailer = content[mapped.offset + mapped.nbytes :]
    return trailer.removeprefix(_TRACE_KEY.encode()) if trailer.startswith(_TRACE_KEY.encode()) else None
