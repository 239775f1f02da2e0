"""Loads a bundle: a zip with an agent that cloudpickle has saved, a manifest and a reference trace.

Unpickling runs the author's code, so only `load` does it. `recognise` looks at the names of the zip's members.
"""

import io
import json
import pickle
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

from gridarena.plugins.api import Policy, Setup
from gridarena.plugins.checkpoint import Checkpoint, create_damaged_file_error
from gridarena.plugins.errors import TASK_ARGUMENTS, CheckpointError, OptionError, UnknownCheckpoint
from gridarena.plugins.loaders.archives import open_archive
from gridarena.plugins.loaders.objects import create_object_policy, is_torch_agent
from gridarena.plugins.loaders.pickling import BundleError, hash_state
from gridarena.plugins.loaders.traces import ReferenceTrace, verify_trace
from gridarena.plugins.options import Options, format_options
from gridarena.plugins.randomness import install_seeded_entropy, seed_everything
from gridarena.plugins.simple import SimplePolicy
from gridarena.plugins.transforms.pipeline import AgentConfig

MANIFEST_NAME, AGENT_NAME, TRACE_NAME = "gridarena_bundle.json", "agent.pkl", "reference_trace.bin"
VERSION = 1
PYTHON_VERSION = "{}.{}".format(*sys.version_info)
_REMEDY = (
    "Either the bundle was changed after its export, or the agent depends on something that a bundle cannot hold: a "
    "file that it opens while it acts, the clock, the order of a set of strings, the version of a library, or state "
    "that pickling drops. Remove that dependence, and export the agent again."
)


class Manifest(NamedTuple):
    python: str
    packages: dict[str, str | None]
    """The author's version of each top-level package that the agent imports, beside the standard library."""
    is_greedy: bool
    carries_state: bool
    version: int = VERSION

    def get_incompatibility(self, python: str, is_installed: Callable[[str], Any], machine: str) -> str | None:
        """Return why `machine`, which has the version `python`, cannot load the bundle, or None if it can."""
        if python != self.python:
            return (
                f"The agent was saved with Python {self.python}, and {machine} has Python {python}. A bundle needs the "
                f"same version on both sides: run your code with Python {python}, or submit it as a .py agent."
            )
        if missing := [package for package in self.packages if not is_installed(package)]:
            return (
                f"The agent's code refers to {', '.join(missing)}, which {machine} does not have. Ask an organiser to "
                "install that, or give a function that only chooses the action and does not refer to it."
            )
        return None


def recognise(checkpoint: Checkpoint) -> bool:
    return (archive := open_archive(checkpoint)) is not None and MANIFEST_NAME in archive.members


def load(checkpoint: Checkpoint, setup: Setup) -> Policy:
    if not (archive := open_archive(checkpoint)) or not recognise(checkpoint):
        raise UnknownCheckpoint(
            f'{checkpoint.name} is not a bundle. gridarena.export(agent, "agent.bundle", {TASK_ARGUMENTS}) writes one.'
        )
    try:
        fields = json.loads(archive.read(MANIFEST_NAME))
        if fields["version"] > VERSION:
            raise CheckpointError(f"{checkpoint.name} was written by a newer GridArena. Upgrade to open it.")
        manifest, content = Manifest(**fields), archive.read(AGENT_NAME)
        incompatibility = manifest.get_incompatibility(PYTHON_VERSION, find_spec, "this machine")
    except (ValueError, TypeError, LookupError, RecursionError) as error:
        raise create_damaged_file_error(checkpoint.name, "bundle") from error
    if incompatibility:
        raise CheckpointError(incompatibility)
    if checkpoint.is_confined:
        install_seeded_entropy()
    if TRACE_NAME in archive.members:
        # The replay gets its own copy of the agent, so that it leaves no state in the one that is scored.
        trace = ReferenceTrace.from_bytes(archive.read(TRACE_NAME))
        traced_policy = _load_policy(content, manifest, replace(trace.setup, device=setup.device))
        verify_trace(traced_policy, trace, _REMEDY, is_batched=False)
        del traced_policy
    return _load_policy(content, manifest, setup, checks_state=True)


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, device: str) -> str:
        """The export has replaced each name of a GPU by the persistent id "cpu"."""
        return device


def _load_policy(content: bytes, manifest: Manifest, setup: Setup, *, checks_state: bool = False) -> Policy:
    seed_everything(0)
    saved = _Unpickler(io.BytesIO(content)).load()
    sys.modules.update(saved["modules"])
    options = Options.parse(saved["options"])
    conflicts = {
        name: value
        for name, value in options.to_dict().items()
        if name != "actions" and setup.options.to_dict().get(name, value) != value
    }
    if conflicts:
        raise OptionError(f"This bundle was exported with {format_options(conflicts)}. Leave out the other value.")
    config = AgentConfig(Options.parse(saved["declared_options"]), **saved["config"])
    policy, _ = create_object_policy(
        saved["agent"],
        config,
        replace(setup, options=config.options),
        lambda: saved["observation"],
        is_greedy=manifest.is_greedy,
        generators=saved["generators"],
    )
    # The export has settled every option, and has rejected a module with unused members.
    policy.conventions, policy.guesses, policy.unused_entries = [options], (), ()
    policy.carries_state = manifest.carries_state
    # The export saw only a few episodes, and the agent's state may change in a later one.
    if checks_state and not manifest.carries_state and not is_torch_agent(saved["agent"]):
        if isinstance(policy, SimplePolicy):
            policy.hash_state = partial(_hash_saved_agent, saved)
        else:
            policy.carries_state = True
    return policy


def _hash_saved_agent(saved: dict[str, Any]) -> bytes | None:
    try:
        return hash_state(saved, saved["modules"])
    except BundleError:
        return None
