"""Finds the plugins that register no agent. Their source may define a hidden task, so a run does not get it by default.

A fork server must not even import them, because its forked processes inherit its memory.
"""

import json
import os
from importlib.util import find_spec
from pathlib import Path

from gridarena.plugins.registry import TASK_LIBRARY_PACKAGES, get_package_name, get_registry, list_entry_points

_PUBLIC_TASK_PACKAGES = ("gridarena", *TASK_LIBRARY_PACKAGES)


def find_private_paths() -> dict[str, list[Path]]:
    """Return the files and directories of each private plugin by package name. Only a child process imports them."""
    if all(get_package_name(entry_point.module) == "gridarena" for entry_point in list_entry_points()):
        return {}
    incoming, outgoing = os.pipe()
    if not (pid := os.fork()):
        try:
            paths = {package: list(map(str, _list_paths(package))) for package in get_registry().private_packages}
            with os.fdopen(outgoing, "w") as pipe:
                json.dump(paths, pipe)
        finally:
            os._exit(0)
    os.close(outgoing)
    with os.fdopen(incoming) as pipe:
        paths = json.load(pipe)
    os.waitpid(pid, 0)
    return {package: list(map(Path, names)) for package, names in paths.items()}


def get_readable_source_reason(env_id: str) -> str | None:
    """Return why uploaded code could read the source of an unpublished task, or None if it could not."""
    registry = get_registry()
    package = registry.find_environment_package(env_id)
    if package is None or package in (*_PUBLIC_TASK_PACKAGES, *registry.private_packages):
        return None
    return (
        f"Uploaded code could read the source of {env_id} in the package {package}. Move the task to a plugin of its "
        "own that registers no agents."
    )


def _list_paths(package: str) -> set[Path]:
    """Include all that its distribution installed in site-packages: other modules, data, and the metadata's README."""
    paths = set[str]()
    if spec := find_spec(package):
        paths.update(spec.submodule_search_locations or filter(None, [spec.origin, spec.cached]))
    agent_packages = {get_package_name(point.module) for point in list_entry_points()} - get_registry().private_packages
    for entry_point in list_entry_points():
        if get_package_name(entry_point.module) == package and (distribution := entry_point.dist):
            names = {file.parts[0] for file in distribution.files or ()} - {".."}
            names = {name for name in names if name.removesuffix(".py") not in agent_packages}
            paths.update(str(distribution.locate_file(name)) for name in names)
    return {Path(path).resolve() for path in paths}
