"""Reads the state dicts in a file from `torch.save`, `pickle.dump` or safetensors. Nothing in it is executed."""

import io
import re
import sys
from collections.abc import Callable, Iterator
from math import prod
from typing import Any, Self

import safetensors.torch
import torch

from gridarena.plugins.checkpoint import MAX_UNPACKED_BYTES, Checkpoint, create_damaged_file_error, read_metadata
from gridarena.plugins.errors import CheckpointError, UnknownCheckpoint
from gridarena.plugins.loaders.allow_lists import TRAILING_DATA, Entry, find_unused_entries, format_path
from gridarena.plugins.loaders.archives import Archive, open_archive
from gridarena.plugins.loaders.pickles import PERSISTENT_ID, PickledObject, is_pickled_module, read_pickle
from gridarena.plugins.loaders.torch.pickled_modules import convert_to_state_dict

StateDict = dict[str, torch.Tensor]

CELL_PARAMETERS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
"""In the order in which `torch.lstm_cell` and `torch.gru_cell` take them."""
_WRAPPER_PREFIX = re.compile(r"(?<![^.])(?:module|_orig_mod)\.")
_TRAINING_NETWORK = re.compile(r"(?<!actor_)(?<!actor)critic|targ|tgt|(?<![a-z])old(?![a-z])", re.IGNORECASE)
_MAX_DEPTH = 4
_LEGACY_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_TENSOR_FUNCTIONS = ("torch._utils._rebuild_tensor_v2", "torch._utils._rebuild_parameter")
_DTYPES = {
    "Float": torch.float32,
    "Double": torch.float64,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Long": torch.int64,
    "Int": torch.int32,
    "Short": torch.int16,
    "Char": torch.int8,
    "Byte": torch.uint8,
    "Bool": torch.bool,
}
_PARSE_ERRORS = (ValueError, TypeError, LookupError, AttributeError, RuntimeError, OverflowError)


class TorchFile:
    """A parsed file. Tensors are loaded on demand, so an optimiser's state costs nothing."""

    def __init__(
        self, name: str, contents: Any, storage: Callable[[Any], bytes] | None = None, has_trailing_data: bool = False
    ) -> None:
        self.name, self.contents, self._read_storage, self.has_trailing_data = (
            name,
            contents,
            storage,
            has_trailing_data,
        )
        self.saved_contents = contents
        """Differs from `contents` after `replace_modules`."""
        self._storages: dict[str, torch.Tensor] = {}
        self._remaining_elements = MAX_UNPACKED_BYTES // 4

    def read_tensor(self, saved: torch.Tensor | PickledObject) -> torch.Tensor:
        if isinstance(saved, torch.Tensor):
            return saved
        try:
            tensor = saved.arguments[0] if saved.name.endswith("parameter") else saved
            storage, offset, shape, strides = tensor.arguments[:4]
            # Many tensors may share one storage, or repeat one value.
            self._remaining_elements -= prod(torch.Size(shape[:32]))
            if self._remaining_elements < 0:
                raise CheckpointError(f"The weights in {self.name} unpack to over {MAX_UNPACKED_BYTES >> 20} MB.")
            return self._load_storage(storage).as_strided(shape, strides, offset)
        except _PARSE_ERRORS as error:
            raise create_damaged_file_error(self.name, "torch file") from error

    def replace_modules(self) -> Self:
        """Replace each whole pickled module by its state dict, unless the file has a state dict of its own."""
        items = (item for _, mapping in _iterate_mappings(self.contents) for item in mapping.items())
        if is_pickled_module(self.contents):
            self.contents = _replace_module(self.contents)
        elif type(self.contents) is dict and any(map(is_pickled_module, self.contents.values())):
            has_state_dict = any(_is_weight(key, value) and "weight" in key for key, value in items)
            if not has_state_dict:
                self.contents = {key: _replace_module(value) for key, value in self.contents.items()}
        return self

    def _load_storage(self, storage: PickledObject) -> torch.Tensor:
        key = storage.arguments[2] if storage.name == PERSISTENT_ID else str(id(storage.arguments[0]))
        if not isinstance(key, str):
            raise ValueError("a storage's key must be a string")
        if key not in self._storages:
            source = self
            if storage.name != PERSISTENT_ID:
                # Under plain pickle, each storage is a torch file of its own.
                source = _read_stream(self.name, storage.arguments[0])
                storage = source.contents
            content, dtype = bytearray(source._read_storage(storage.arguments[2])), _get_storage_dtype(storage)  # type: ignore[misc]
            self._storages[key] = torch.frombuffer(content, dtype=dtype) if content else torch.empty(0, dtype=dtype)
        return self._storages[key]


def is_tensor(saved: object) -> bool:
    return isinstance(saved, torch.Tensor) or (isinstance(saved, PickledObject) and saved.name in _TENSOR_FUNCTIONS)


def open_torch_file(checkpoint: Checkpoint) -> TorchFile | None:
    """Return None if the file is not a torch file, a pickle or a safetensors file."""
    return checkpoint.parse_once(_parse_file)


def read_bytes(name: str, content: bytes) -> TorchFile:
    """Parse a torch file that is a member of an archive."""
    try:
        return _read_zip(Archive(name, content)) if content.startswith(b"PK") else _read_stream(name, content)
    except _PARSE_ERRORS as error:
        raise create_damaged_file_error(name, "torch file") from error


def find_state_dicts(file: TorchFile) -> dict[str, StateDict]:
    """Return each state dict by its path in the file, without the prefixes of DataParallel and torch.compile."""
    state_dicts = {}
    for path, mapping in _iterate_mappings(file.contents):
        saved = {key: value for key, value in mapping.items() if _is_weight(key, value)}
        if any("weight" in key for key in saved):
            state_dicts[path] = {_WRAPPER_PREFIX.sub("", key): file.read_tensor(value) for key, value in saved.items()}
    return state_dicts


def read_state_dicts(checkpoint: Checkpoint) -> dict[str, StateDict]:
    return checkpoint.parse_once(_parse_state_dicts)


def find_policy_state_dict(checkpoint: Checkpoint, is_known: Callable[[StateDict], object]) -> StateDict | None:
    """Return the one state dict that `is_known` accepts, ignoring target networks and critics."""
    state_dicts = read_state_dicts(checkpoint)
    actor_paths = [path for path in state_dicts if not _TRAINING_NETWORK.search(path)] or list(state_dicts)
    known = {path: state_dicts[path] for path in actor_paths if is_known(state_dicts[path])}
    first = next(iter(known.values()), None)
    if first and not all(_are_equal(first, other) for other in known.values()):
        raise CheckpointError(
            f"{checkpoint.name} holds several different networks, under {', '.join(list(known)[:8])}. "
            "Save only the one that acts: torch.save(model.state_dict(), path)."
        )
    return first


def find_unused_beside(checkpoint: Checkpoint, weights: StateDict, *used_values: object) -> list[Entry]:
    """Return the file's entries that are not on the allow-list, apart from `weights` and `used_values`."""
    file = open_torch_file(checkpoint)
    assert file
    copies = {path for path, other in read_state_dicts(checkpoint).items() if _are_equal(weights, other)}
    mappings = [mapping for path, mapping in _iterate_mappings(file.contents) if path in copies]
    tensors = [value for mapping in mappings for key, value in mapping.items() if _is_weight(key, value)]
    unused = find_unused_entries(file.contents, set(map(id, [*tensors, *used_values])))
    unused += find_unused_entries(checkpoint.parse_once(read_metadata), root="metadata")
    return [*unused, TRAILING_DATA] if file.has_trailing_data else unused


def move_to_device(weights: StateDict, device: str) -> StateDict:
    """Return the tensors on `device` in float32, whatever their saved dtype."""
    return {key: tensor.to(device, torch.float32) for key, tensor in weights.items()}


def get_layer_parameters(weights: StateDict, name: str) -> tuple[torch.Tensor, torch.Tensor]:
    return weights[f"{name}.weight"], weights[f"{name}.bias"]


def get_layer_keys(*names: str) -> set[str]:
    return {f"{name}.{part}" for name in names for part in ("weight", "bias")}


def get_cell_parameters(weights: StateDict, name: str, suffix: str = "") -> list[torch.Tensor]:
    return [weights[f"{name}.{part}{suffix}"] for part in CELL_PARAMETERS]


def _read_stream(name: str, content: bytes) -> TorchFile:
    """Parse a plain pickle, or torch's format before 1.6: three header pickles, the contents, and the storages."""
    file = io.BytesIO(content)
    first = read_pickle(file)
    if first != _LEGACY_MAGIC_NUMBER:
        return TorchFile(name, first, has_trailing_data=bool(file.read(1)))
    read_pickle(file), read_pickle(file)
    objects: list[PickledObject] = []
    contents = read_pickle(file, objects)
    references = [item for item in objects if item.name == PERSISTENT_ID and isinstance(item.arguments[2], str)]
    sizes = {reference.arguments[2]: _get_storage_dtype(reference).itemsize for reference in references}
    storages = {}
    for key in read_pickle(file):
        size = int.from_bytes(file.read(8), "little") * sizes[str.__str__(key)]
        storages[key] = file.read(min(size, sys.maxsize))
        if len(storages[key]) < size:
            raise ValueError("a storage is truncated")
    return TorchFile(name, contents, storages.__getitem__, has_trailing_data=bool(file.read(1)))


def _parse_file(checkpoint: Checkpoint) -> TorchFile | None:
    name, head, archive = checkpoint.name, checkpoint.head, open_archive(checkpoint)
    try:
        if archive:
            return None if archive.find_directory("data.pkl") is None else _read_zip(archive).replace_modules()
        if head[8:10] == b'{"':
            return TorchFile(name, dict(sorted(safetensors.torch.load(checkpoint.path.read_bytes()).items())))
        if head[:2] in (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"):
            return _read_stream(name, checkpoint.path.read_bytes()).replace_modules()
    except (*_PARSE_ERRORS, safetensors.SafetensorError) as error:
        # A file that only has a pickle's header may be in a plugin's own format.
        kind = "safetensors file" if head[8:10] == b'{"' else "torch file or pickle"
        raise UnknownCheckpoint(*create_damaged_file_error(name, kind).args) from error
    return None


def _replace_module(value: Any) -> Any:
    return (is_pickled_module(value) and convert_to_state_dict(value)) or value


def _read_zip(archive: Archive) -> TorchFile:
    directory = archive.find_directory("data.pkl")
    contents = read_pickle(io.BytesIO(archive.read(f"{directory}data.pkl")))
    return TorchFile(archive.name, contents, lambda key: archive.read(f"{directory}data/{key}"))


def _get_storage_dtype(storage: PickledObject) -> torch.dtype:
    return _DTYPES[storage.arguments[1].name.rpartition(".")[2].removesuffix("Storage")]


def _parse_state_dicts(checkpoint: Checkpoint) -> dict[str, StateDict]:
    file = open_torch_file(checkpoint)
    return find_state_dicts(file) if file else {}


def _iterate_mappings(contents: Any) -> Iterator[tuple[str, dict[Any, Any]]]:
    level, visited = [("", contents)], set()
    for _ in range(_MAX_DEPTH):
        next_level = []
        for path, value in level:
            if not _is_container(value) or id(value) in visited:
                continue
            visited.add(id(value))
            if isinstance(value, dict):
                yield path, value
            items = value.items() if isinstance(value, dict) else enumerate(value)
            next_level += [(format_path(path, key), item) for key, item in items if _is_container(item)]
        level = next_level


def _is_weight(key: object, value: object) -> bool:
    return isinstance(key, str) and is_tensor(value)


def _is_container(value: object) -> bool:
    return isinstance(value, dict | list | tuple) and len(value) > 0


def _are_equal(left: StateDict, right: StateDict) -> bool:
    return left is right or (left.keys() == right.keys() and all(torch.equal(left[key], right[key]) for key in left))
