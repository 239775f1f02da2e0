"""Explains a file that no built-in loader runs, with code that converts it."""

import re
from collections.abc import Iterable
from itertools import islice
from typing import Any

from gridarena.plugins.checkpoint import NPY_MAGIC, Checkpoint
from gridarena.plugins.errors import UnknownCheckpoint
from gridarena.plugins.loaders.advice import (
    format_flax_advice,
    format_keras_advice,
    format_network_advice,
    format_q_table_advice,
)
from gridarena.plugins.loaders.archives import open_archive
from gridarena.plugins.loaders.pickles import OpaqueKey, PickledObject, is_pickled_module
from gridarena.plugins.loaders.torch.state_dicts import StateDict, is_tensor, open_torch_file, read_state_dicts
from gridarena.plugins.transforms.layouts import format_shape

_MAX_LISTED_NAMES, _MAX_FLAX_DEPTH = 12, 5
_MSGPACK_MAP = re.compile(rb"[\x81-\x8f][\xa1-\xbf]")
_TORCH_LOAD = 'torch.load({!r}, "cpu", weights_only=False)'
_MESSAGES_BY_MAGIC = {
    b"version https://git-lfs": "is a Git LFS pointer, not the checkpoint itself. Fetch that with `git lfs pull`.",
    b"<!doctype html": "is a web page. Download the raw file, not the page that shows it.",
    b"<html": "is a web page. Download the raw file, not the page that shows it.",
    b"\x1f\x8b": "is compressed with gzip. Give the checkpoint that is in it.",
}


def explain_unknown_file(checkpoint: Checkpoint) -> None:
    """Raise `UnknownCheckpoint` if the file's format can be identified."""
    if description := _describe_file(checkpoint):
        raise UnknownCheckpoint(f"{checkpoint.name} {description}")


def _describe_file(checkpoint: Checkpoint) -> str | None:
    if file := open_torch_file(checkpoint):
        if file.contents is file.saved_contents and (networks := read_state_dicts(checkpoint)):
            subscript = next(iter(networks))
            is_safetensors = checkpoint.head[8:10] == b'{"'
            loader = "safetensors.torch.load_file({!r})" if is_safetensors else _TORCH_LOAD
            return _describe_network(networks[subscript], loader.format(checkpoint.name) + subscript)
        is_torch_file = open_archive(checkpoint) or b"protocol_version" in checkpoint.head
        return _describe_pickle(
            file.saved_contents,
            (_TORCH_LOAD if is_torch_file else 'pickle.load(open({!r}, "rb"))').format(checkpoint.name),
        )
    if archive := open_archive(checkpoint):
        if "model.weights.h5" in archive.members:
            return f"is a Keras model. {format_keras_advice(checkpoint.name, has_model=True)}"
        if archive.members and all(path.endswith(".npy") for path in archive.members):
            largest = max(archive.members, key=lambda path: archive.members[path].file_size).removesuffix(".npy")
            advice = format_q_table_advice(f"numpy.load({checkpoint.name!r})[{largest!r:.100}]")
            return f"holds NumPy arrays: {_format_names(archive.members)}. {advice}"
        return (
            f"is a zip of {_format_names(archive.members) or 'nothing'}. A zip must be a Stable-Baselines3 model, "
            "or hold a .py file with class Agent. Give any other checkpoint unzipped."
        )
    if checkpoint.head.startswith(NPY_MAGIC):
        arguments = ", allow_pickle=True)[()]" if b"'|O'" in checkpoint.head else ")"
        return f"is a NumPy array. {format_q_table_advice(f'numpy.load({checkpoint.name!r}{arguments}')}"
    if checkpoint.head.startswith(b"\x89HDF"):
        has_model = b"model_config" in checkpoint.path.read_bytes()
        return f"is an HDF5 file, as Keras saves. {format_keras_advice(checkpoint.name, has_model=has_model)}"
    if _MSGPACK_MAP.match(checkpoint.head) and b"\xa6kernel" in checkpoint.path.read_bytes():
        load_code = f'flax.serialization.msgpack_restore(open({checkpoint.name!r}, "rb").read())'
        return f"holds the parameters of a Flax network. {format_flax_advice(load_code)}"
    head = checkpoint.head.lstrip().lower()
    return next((message for magic, message in _MESSAGES_BY_MAGIC.items() if head.startswith(magic)), None)


def _describe_network(weights: StateDict, source: str) -> str:
    # Entries that belong to no layer, such as observation statistics, come first so that the list names them.
    keys = sorted((key for key in weights if "bias" not in key), key=lambda key: "weight" in key)
    layer_list = _format_names(f"{key[:80]} {format_shape(weights[key].shape)}" for key in keys)
    top_level_names = {key.partition(".")[0] for key in weights}
    if "mlp_extractor" in top_level_names or any(key.startswith("q_net.q_net.") for key in weights):
        return f"is one part of a Stable-Baselines3 model: {layer_list}. Give the whole zip that model.save wrote."
    load_code = f"model = MyNetwork()  # built as for training\nmodel.load_state_dict({source})"
    if source.startswith("safetensors"):
        load_code = f"import safetensors.torch\n{load_code}"
    return (
        f"holds the weights of a network that GridArena does not know: {layer_list}. Weights do not say how "
        f"their layers are joined, and a guess could give a wrong score. {format_network_advice(load_code)}"
    )


def _describe_pickle(contents: Any, load_code: str) -> str:
    entries = {"": contents} | {f"[{key!r:.60}]": value for key, value in islice(_get_items(contents), 100)}
    for subscript, value in entries.items():
        if is_pickled_module(value):
            parts = _format_names(
                f"{key!s:.60}: {_get_type_name(part)}" for key, part in _get_items(value.state["_modules"])
            )
            return (
                f"is a whole pickled module, {value.name} ({parts}), which is not a plain chain of layers. "
                f"Only its class can rebuild it. {format_network_advice(f'model = {load_code}{subscript}')}"
            )
    if _has_flax_kernel(contents):
        return f"holds the parameters of a Flax network. {format_flax_advice(load_code)}"
    description = _get_type_name(contents)
    if isinstance(contents, dict) and contents:
        keys = (key.kind if isinstance(key, OpaqueKey) else f"{key!r:.40}" for key in islice(contents, 5))
        first = _get_type_name(next(iter(contents.values())))
        description += f" of {len(contents):,} entries (keys: {', '.join(dict.fromkeys(keys))}; first value: {first})"
    # A training checkpoint or an agent has a few named entries, of which the table is the largest.
    attributes = islice(_get_items(getattr(contents, "state", None)), 100)
    entries |= {f".{name!s:.60}": value for name, value in attributes}
    named_entries = {
        subscript: value
        for subscript, value in entries.items()
        if subscript.startswith(("['", ".")) and isinstance(value, dict)
    }
    subscript = (
        max(named_entries, key=lambda subscript: len(named_entries[subscript]))
        if named_entries and len(contents) < 19
        else ""
    )
    advice = format_q_table_advice(load_code + subscript, entries[subscript])
    return f"holds no network's weights, but a pickled {description}. {advice}"


def _has_flax_kernel(contents: Any) -> bool:
    level = [contents]
    for _ in range(_MAX_FLAX_DEPTH):
        items = list(islice((item for value in level for item in _get_items(value)), 100))
        if any(key == "kernel" for key, _ in items):
            return True
        level = [value for _, value in items]
    return False


def _get_items(value: Any) -> Iterable[tuple[Any, Any]]:
    return value.items() if isinstance(value, dict) else ()


def _get_type_name(value: Any) -> str:
    if is_tensor(value):
        return "tensor"
    if isinstance(value, PickledObject):
        name = value.name.rpartition(".")[2]
        return "NumPy array" if name in ("_reconstruct", "_frombuffer") else name
    return type(value).__name__


def _format_names(names: Iterable[str]) -> str:
    first = [name[:120] for name in islice(names, _MAX_LISTED_NAMES + 1)]
    return ", ".join(first[:_MAX_LISTED_NAMES]) + " and more" * (len(first) > _MAX_LISTED_NAMES)
