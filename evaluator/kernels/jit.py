"""Compiles Numba kernels, and caches them under a hash of all their source files.

Numba's own cache misses changes in the files that a kernel imports, has no checksums, and starts the whole compiler
before it loads a kernel, which takes longer than most evaluations. It has no public setting for any of these.
"""

import hashlib
import logging
import pickle
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, cast

import numba
import numpy as np
from numba.core import event
from numba.core.caching import FunctionCache
from numba.core.serialize import dumps

from gridarena.evaluator.cache import get_cache_directory, read_cached, write_cached

log = logging.getLogger(__name__)

_ROOT = Path(__file__).parents[1]
_COMPILER = _ROOT / "kernels" / "jit.py"
# Parsing the files would take ten times as long, at the start of every command.
_IMPORT = re.compile(r"^from gridarena\.evaluator\.?([\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)

to_signed = cast(Callable[[Any], int], np.int64)
"""Widens a byte of a state, whose arithmetic would otherwise be unsigned."""

# Kernels allocate nothing, so they are compiled without reference counting, which would cost more than a step.
_OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy", "nogil": True, "no_cfunc_wrapper": True}


@cache
def hash_sources(path: Path) -> str:
    """Hash a kernel's file and the files that it imports, recursively."""
    return hashlib.sha256(b"\0".join(source.read_bytes() for source in list_source_files(path))).hexdigest()[:16]


def list_source_files(path: Path) -> list[Path]:
    paths = [path]
    for source in paths:
        # This module's options affect a kernel, but the modules that it imports do not.
        if source != _COMPILER:
            paths += [module_path for module_path in _list_imports(source) if module_path not in paths]
    return sorted(paths)


@cache
def _list_imports(path: Path) -> list[Path]:
    files = []
    for module, names in _IMPORT.findall(path.read_text("utf-8")):
        base_path = _ROOT.joinpath(*module.split("."))
        # Names that come from a package are its modules.
        modules = (
            [base_path / name.split()[0] for name in re.findall(r"\w[\w ]*", names)]
            if base_path.is_dir()
            else [base_path]
        )
        files += [module_path.with_suffix(".py") for module_path in modules]
    return list(dict.fromkeys(files))


class _KernelFiles:
    """Stores each compiled signature of a kernel in one checksummed file, with no index that could be damaged."""

    def __init__(self, directory: Path, function_name: str) -> None:
        self._directory, self._function_name = directory, function_name

    def load(self, key: Any) -> Any:
        return pickle.loads(content) if (content := read_cached(self._get_path(key))) else None

    def save(self, key: Any, compiled: Any) -> None:
        write_cached(self._get_path(key), dumps(compiled))

    def _get_path(self, key: Any) -> Path:
        """`key` has the signature, the processor's features and a hash of the bytecode."""
        digest = hashlib.sha256(repr((key, numba.__version__, sys.version_info[:2])).encode()).hexdigest()
        return self._directory / f"{self._function_name}-{digest[:16]}"


class _LazyCompilerCache(FunctionCache):
    """Loads a kernel without initialising Numba's compiler."""

    def __init__(self, function: Callable[..., Any], directory: Path) -> None:
        super().__init__(function)
        self._cache_file: Any = _KernelFiles(directory, function.__name__)

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        with self._guard_against_spurious_io_errors():
            return self._load_overload(sig, target_context)


class _CompilingNotice(event.Listener):
    """Logs once why the run is delayed, at the first cache miss of a GridArena kernel."""

    has_logged = False

    def on_start(self, start_event: Any) -> None:
        if not self.has_logged and str(start_event.data["dispatcher"].py_func.__module__).startswith("gridarena."):
            self.has_logged = True
            log.warning("Compiling GridArena's kernels. This takes a little while, and later runs start at once.")

    def on_end(self, end_event: Any) -> None:
        pass


event.register("numba:compile", _CompilingNotice())


def compile_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that Python calls, and store it in the user's cache."""
    compiled = numba.njit(**_OPTIONS)(function)
    config: Any = numba.config
    directory = get_cache_directory().absolute() / "kernels" / hash_sources(Path(function.__code__.co_filename))
    previous_directory, config.CACHE_DIR = config.CACHE_DIR, str(directory)
    try:
        # Numba raises if no cache directory is writable. The kernel is then compiled in each process.
        with suppress(RuntimeError):
            compiled._cache = _LazyCompilerCache(function, directory)
    finally:
        config.CACHE_DIR = previous_directory
    return cast(Function, compiled)


def compile_inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function into the kernels that call it."""
    options: dict[str, Any] = _OPTIONS | {"forceinline": True, "no_cpython_wrapper": True}
    return cast(Function, numba.njit(**options)(function))
