"""The files that sandboxed code may read: Python, system libraries and the plugins that it needs."""

import os
import sys
import sysconfig
from collections.abc import Collection, Iterable, Iterator
from importlib.util import find_spec
from pathlib import Path

from gridarena.evaluator import devices
from gridarena.plugins.registry import get_registry

_SYSTEM_PATHS = (
    "/lib",
    "/lib64",
    "/usr/lib",
    "/usr/lib64",
    "/usr/local/lib",
    "/usr/local/cuda",
    "/usr/local/nvidia",
    "/etc/ld.so.cache",
    "/dev/urandom",
    "/proc/cpuinfo",
    "/sys/devices/system/cpu",
)
_CUDA_PATHS = (
    "proc/devices",
    "proc/driver/nvidia",
    "proc/driver/nvidia-uvm",
    "proc/modules",
    "proc/self",
    "proc/sys/vm",
    "sys/bus/pci",
    "sys/devices",
    "sys/module/nvidia",
    "sys/module/nvidia_uvm",
)
# Listed separately, because an editable install would otherwise expose the checkout with its data directory and .env.
_OWN_PACKAGES = ("gridarena", "gridarena.agents", "gridarena.evaluator", "gridarena.plugins")


def list_readable_paths() -> list[Path]:
    paths = [*_SYSTEM_PATHS, sysconfig.get_path("stdlib"), f"{sys.base_prefix}/lib"]
    paths += [path for path in sys.path if path.endswith(("/site-packages", "/dist-packages"))]
    plugins = {plugin.package for plugin in get_registry().plugins if not plugin.error}
    for package in {*_OWN_PACKAGES, *plugins}:
        if spec := find_spec(package):
            paths += spec.submodule_search_locations or filter(None, [spec.origin])
    return sorted({Path(path).resolve() for path in paths if Path(path).exists()})


def list_gpu_readable_paths(readable_paths: list[Path]) -> list[Path]:
    """Return a GPU run's additional paths. LD_LIBRARY_PATH may name any directory, so only its libraries count."""
    directories = [
        Path(directory).resolve() for directory in os.environ.get("LD_LIBRARY_PATH", "").split(":") if directory
    ]
    libraries = [
        library
        for directory in directories
        if not any(directory.is_relative_to(path) for path in readable_paths)
        for library in directory.glob("lib*.so*")
        if library.is_file()
    ]
    return [path for name in _CUDA_PATHS if (path := devices.ROOT / name).exists()] + libraries


def is_readable(path: Path) -> bool:
    return any(path.resolve().is_relative_to(readable) for readable in list_readable_paths())


def subtract_paths(paths: Iterable[Path], excluded: Collection[Path]) -> Iterator[Path]:
    """Yield paths that cover `paths` except `excluded`. A Landlock rule covers a whole tree, with no exceptions."""
    ancestors = {parent for path in excluded for parent in path.parents}
    pending, visited = [path for path in paths if not any(map(path.is_relative_to, excluded))], set(excluded)
    while pending:
        if (path := pending.pop()) in visited:
            continue
        visited.add(path)
        if path not in ancestors:
            yield path
        else:  # A link's target is covered, or not, under its own path.
            pending += [child for child in path.iterdir() if not child.is_symlink()]
