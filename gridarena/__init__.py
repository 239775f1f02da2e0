"""An evaluation server and leaderboard for Minigrid agents."""

import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

import lazy_loader

# The exports are listed in __init__.pyi and imported on first use, so that `gridarena --help` starts quickly.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

# `make install` reaches this directory through a symlink, and Numba would cache each kernel once for each path.
_DIRECTORY = Path(__file__).resolve().parent
__path__ = [str(_DIRECTORY)]
_SUBPACKAGES = {f"{__name__}.{name}" for name in ("agents", "evaluator", "migrations", "plugins", "server")}


class _CheckoutFinder:
    """Finds the top-level packages in a clone without symlinks, where git has left a text file for each link.

    Adding the checkout to `__path__` would work too, but the sandbox may read all of `__path__`, and the checkout
    contains the data directory.
    """

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [str(_DIRECTORY.parent)]) if name in _SUBPACKAGES else None


if (_DIRECTORY / "evaluator").is_file():
    sys.meta_path.insert(0, _CheckoutFinder())
