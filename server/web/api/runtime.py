"""The API's description of the interpreter that runs uploaded code, which a client checks before it sends a bundle."""

import sys
from functools import cache
from importlib.metadata import packages_distributions

from pydantic import BaseModel, Field

from gridarena.plugins.registry import get_registry


class RuntimeView(BaseModel):
    python: str = Field(description="The major and minor version, such as 3.14.")
    packages: list[str] = Field(description="The installed top-level packages, except those of task plugins.")


@cache
def build_runtime_view() -> RuntimeView:
    """Omits every package of a private plugin's distribution, whose names could reveal a hidden task."""
    registry, distributions = get_registry(), packages_distributions()
    private_names = {name for package in registry.private_packages for name in distributions.get(package, ())}
    agent_packages = {plugin.package for plugin in registry.plugins} - registry.private_packages
    packages = [
        package
        for package, names in distributions.items()
        if package.isidentifier()
        and not package.startswith("__editable__")
        and (package in agent_packages or private_names.isdisjoint(names))
    ]
    return RuntimeView(python="{}.{}".format(*sys.version_info), packages=sorted(packages))
