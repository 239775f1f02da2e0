"""Summarises the code of an upload, for the detection of copies. It parses the upload, so only the sandbox calls it."""

import ast
import hashlib
import pickletools
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from gridarena.plugins.checkpoint import Checkpoint, is_python_source
from gridarena.plugins.loaders.archives import open_archive

_IGNORED_FILE = re.compile(
    r"(^|/)\.|\.(md|rst|pdf|ipynb|pyc|png|gif|toml)$|(^|/)(readme|requirements|licen[cs]e)[^/]*$"
)
_BUNDLE_METADATA = ("gridarena_bundle.json", "reference_trace.bin")
_IGNORED_FIELDS = ("annotation", "returns", "ctx")
_NUMBER_BYTES = 8
_MIN_DATA_STRING_LENGTH = 200


class CodeFingerprint(NamedTuple):
    digest: str
    """A hash of the syntax trees and the data files. It ignores names, comments, docstrings, imports and layout."""
    node_count: int
    """The number of statements and expressions."""
    data_bytes: int
    """The size of the data files and literals, in which learned parameters would be."""


def compute_code_fingerprint(checkpoint: Checkpoint) -> CodeFingerprint:
    digests, node_count, data_bytes = [], 0, 0
    for content, is_source in _iter_files(checkpoint):
        if is_source and (tree := _parse_source(content)):
            nodes = list(_iter_nodes(tree))
            node_count += sum(isinstance(node, ast.stmt | ast.expr) for node, _ in nodes)
            data_bytes += sum(_count_literal_bytes(node.value) for node, _ in nodes if isinstance(node, ast.Constant))
            content = repr([(depth, _describe_node(node)) for node, depth in nodes]).encode() if nodes[1:] else b""
        else:
            data_bytes += _count_data_bytes(content)
        digests += [hashlib.sha256(content).digest()] if content else []
    return CodeFingerprint(hashlib.sha256(b"".join(sorted(digests))).hexdigest(), node_count, data_bytes)


def _iter_files(checkpoint: Checkpoint) -> Iterator[tuple[bytes, bool]]:
    """Yield each file's content, and whether it is Python source. A zip beside a source file holds its weights."""
    if any(map(is_python_source, checkpoint.files.values())) or not (archive := open_archive(checkpoint)):
        yield from ((path.read_bytes(), is_python_source(path)) for path in checkpoint.files.values())
        return
    for name in archive.members:
        if not _IGNORED_FILE.search(name.lower()) and name not in _BUNDLE_METADATA:
            yield archive.read(name), name.endswith(".py")


def _parse_source(source: bytes) -> ast.Module | None:
    try:
        return ast.parse(source)
    except SyntaxError, ValueError, RecursionError:
        return None


def _iter_nodes(root: ast.AST) -> Iterator[tuple[ast.AST, int]]:
    """Yield the nodes that can affect an action, in depth-first order, with their depths."""
    stack = [(root, 0)]
    while stack:
        node, depth = stack.pop()
        if isinstance(node, ast.AnnAssign) and node.value:
            node = ast.Assign([node.target], node.value)
        is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        if is_docstring or isinstance(node, ast.Import | ast.ImportFrom | ast.Pass):
            continue
        yield node, depth
        for field, value in ast.iter_fields(node):
            children = [] if field in _IGNORED_FIELDS else value if isinstance(value, list) else [value]
            stack += [(child, depth + 1) for child in children if isinstance(child, ast.AST)]


def _describe_node(node: ast.AST) -> object:
    """A short string is omitted like an identifier, since it may be the name of a file or an attribute."""
    if isinstance(node, ast.Constant) and _count_literal_bytes(node.value):
        return hex(node.value) if isinstance(node.value, int) else node.value
    return type(node).__name__


def _count_literal_bytes(value: object) -> int:
    if isinstance(value, str | bytes):
        return len(value) if len(value) >= _MIN_DATA_STRING_LENGTH else 0
    return _NUMBER_BYTES if isinstance(value, int | float) else 0


def _count_data_bytes(content: bytes) -> int:
    """Of a pickle that contains functions by value, count only the floats and the buffers that are not bytecode."""
    if not content.startswith(b"\x80") or b"CodeType" not in content:
        return len(content)
    byte_count, previous = 0, None
    with suppress(ValueError):
        for opcode, value, _ in pickletools.genops(content):
            # A code object's instructions and its line table each follow an integer.
            if isinstance(value, float) or (isinstance(value, bytes | bytearray) and type(previous) is not int):
                byte_count += _NUMBER_BYTES if isinstance(value, float) else len(value)
            previous = previous if opcode.name in ("MEMOIZE", "FRAME") else value
    return byte_count
