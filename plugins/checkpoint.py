"""The files of one submission. Nothing here deserializes a model, so all of it is safe outside the sandbox."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from gridarena.plugins.errors import CheckpointError

Runtime = Literal["numpy", "torch"]

MAX_UNPACKED_BYTES = 512 << 20
MAX_UNPACKED_FILES = 1000
NPY_MAGIC = b"\x93NUMPY"
LINE_START = rb"(?:\A|\A\xef\xbb\xbf|[\r\n])"
_MAX_HEADER_BYTES = 16 << 20
_VECNORMALIZE_PATTERN = r"vec_?normali[sz]e"


class Checkpoint:
    """A model's file, and optionally a second file with its weights or statistics.

    Args:
        files: Paths by file name. The names are only for messages.
        write_file: Stores content under a relative name in this run's directory, and returns its path. It does not
            count towards the run's limit on scratch files.
        is_confined: Whether the files are loaded in a sandbox, whose process serves only this run.
    """

    def __init__(
        self, files: Mapping[str, Path], write_file: Callable[[str, bytes], Path], is_confined: bool = False
    ) -> None:
        # A zip goes first, so that the order of an upload's files does not matter.
        self.files = dict(sorted(files.items(), key=lambda file: not read_head(file[1]).startswith(b"PK")))
        self.write_file, self.is_confined = write_file, is_confined
        self._used: dict[str, Callable[[], bool]] = {}
        self._parsed: dict[Callable[[Checkpoint], Any], Any] = {}

    @property
    def name(self) -> str:
        return next(iter(self.files))

    @property
    def path(self) -> Path:
        return self.files[self.name]

    @cached_property
    def head(self) -> bytes:
        """The file's first bytes, which identify most formats."""
        return read_head(self.path)

    def use(self, name: str, is_opened: Callable[[], bool] = lambda: True) -> Path:
        """Mark one of `files` as used, and return its path. An upload with an unused file is rejected.

        Args:
            name: A key of `files`.
            is_opened: For a file that the agent opens itself. It is called after the last episode.
        """
        self._used[name] = is_opened
        return self.files[name]

    def list_unused_files(self) -> list[str]:
        if not self._used:
            return list(self.files)[1:]
        return [name for name in self.files if name not in self._used or not self._used[name]()]

    def parse_once[Parsed](self, parse: Callable[[Checkpoint], Parsed]) -> Parsed:
        """Return `parse(self)`, cached across loaders."""
        if parse not in self._parsed:
            self._parsed[parse] = parse(self)
        return self._parsed[parse]


def read_head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(256)


def read_metadata(checkpoint: Checkpoint) -> dict[str, str]:
    """Return a safetensors file's metadata, or {} for any other file. Call it through `Checkpoint.parse_once`."""
    size = int.from_bytes(checkpoint.head[:8], "little")
    if checkpoint.head[8:9] != b"{" or size > _MAX_HEADER_BYTES:
        return {}
    with checkpoint.path.open("rb") as file:
        try:
            return dict(json.loads(file.read(8 + size)[8:])["__metadata__"])
        except ValueError, TypeError, KeyError, RecursionError:
            return {}


def is_python_source(path: Path) -> bool:
    """Whether the file is text, not HTML or a notebook, with a line that starts a Python definition or import."""
    if re.search(rb"[\x00-\x08]|^\s*[<{]", read_head(path)):
        return False
    statement = LINE_START + rb"(?:class +\w+ *[(:]|def +\w+ *\(|import +\w|from +[\w.]+ +import |Agent *=)"
    return bool(re.search(statement, path.read_bytes()))


def rank_runtimes(paths: Iterable[Path]) -> list[Runtime]:
    """Return the likeliest first: torch, for pickles and zips other than .npz. The order only affects speed."""
    is_torch = all(head.startswith((b"PK", b"\x80")) and b".npy" not in head for head in map(read_head, paths))
    return ["torch", "numpy"] if is_torch else ["numpy", "torch"]


def is_unsafe_path(path: str) -> bool:
    """Whether a path from an upload is absolute or traverses to a parent directory."""
    return bool(re.match(r"[/\\]|[A-Za-z]:[/\\]", path)) or ".." in re.split(r"[/\\]", path)


def create_damaged_file_error(name: str, kind: str) -> CheckpointError:
    return CheckpointError(f"{name} is truncated or damaged: it is not a whole {kind}. Save or copy it again.")


def get_primary_suffix(name: str) -> str | None:
    """Return the suffix of the checkpoint that a companion file belongs to, or None if `name` is no companion."""
    if re.search(r"[._]data$", name, re.IGNORECASE):
        return ".onnx"
    return ".zip" if re.search(rf"{_VECNORMALIZE_PATTERN}.*\.pkl$", name, re.IGNORECASE) else None


def is_report(name: str) -> bool:
    """Whether `name` is that of a document, which no agent opens. A .txt or .csv file may be an agent's data."""
    return bool(re.search(r"\.(docx?|html?|ipynb|md|odt|pdf|pptx?|rtf|tex)$", name, re.IGNORECASE))


def find_checkpoint_files(path: Path) -> dict[str, Path]:
    """Return a local file by name, with its ONNX external data or VecNormalize statistics if they are beside it."""
    if path.is_dir():
        raise CheckpointError(f"{path} is a directory. Give the checkpoint file in it.")
    if not path.is_file():
        raise CheckpointError(f"There is no file {path}.")
    head, companion = read_head(path), None
    if head.startswith(b"\x08"):
        companion = _find_onnx_external_data(path)
    elif head.startswith(b"PK"):
        companion = _find_vecnormalize_file(path)
    return {file.name: file for file in (path, companion) if file}


def _find_onnx_external_data(path: Path) -> Path | None:
    files = [file for pattern in ("*.data", "*_data") for file in sorted(path.parent.glob(pattern)) if file.is_file()]
    if not files or b"\x0a\x08location\x12" not in (content := path.read_bytes()):
        return None
    # The default name has precedence: a renamed model still refers to its old file, which may now be another model's.
    if (default_file := path.with_name(path.name + ".data")) in files:
        return default_file
    for file in files:
        name = file.name.encode()
        if len(name) < 128 and b"location\x12" + bytes([len(name)]) + name in content:
            return file
    return next((file for file in files if file.name.partition(".")[0] == path.stem), None)


def _find_vecnormalize_file(path: Path) -> Path | None:
    """Prefer the file that is named after the model, as CheckpointCallback's is, to the directory's unnamed one."""
    files_by_model = {
        "_".join(filter(None, re.split(rf"[_.-]?{_VECNORMALIZE_PATTERN}[_.-]?", file.stem.lower()))): file
        for file in sorted(path.parent.glob("*.pkl"))
        if get_primary_suffix(file.name)
    }
    file = files_by_model.get(path.stem.lower()) or files_by_model.get("")
    return file if file and b"policy.pth" in path.read_bytes() else None
