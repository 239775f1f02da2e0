"""Exports any agent as a bundle. This module only pickles: a bundle is unpickled in the sandbox alone."""

import hashlib
import json
import random
import sys
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from gridarena.evaluator.envs.suite import Suite
from gridarena.evaluator.evaluation import Entry, Rules, create_setup, open_runner
from gridarena.evaluator.export.options import settle_options
from gridarena.evaluator.export.recording import TraceRecorder
from gridarena.evaluator.in_process import get_example_observation, open_policy
from gridarena.evaluator.rollout.calibration import Calibration
from gridarena.evaluator.rollout.notes import check_unused_entries
from gridarena.evaluator.sandbox import get_shared_sandbox, get_unconfined_reason
from gridarena.plugins.api import Policy
from gridarena.plugins.errors import AgentError, CheckpointError
from gridarena.plugins.loaders import bundle
from gridarena.plugins.loaders.objects import is_torch_agent
from gridarena.plugins.loaders.pickling import BundleError, Pickled, get_user_modules, hash_state, pickle_by_value
from gridarena.plugins.loaders.traces import ReferenceTrace
from gridarena.plugins.options import Options
from gridarena.plugins.randomness import find_generators, install_seeded_entropy
from gridarena.plugins.transforms.pipeline import AgentConfig

_STEPS_PER_ALLOWED_MISMATCH = 100
_MIN_LISTED_BYTES = 100_000
_FILE_ADVICE = (
    ". A bundle includes no files, and an open file is saved as None. Load what the agent needs into a variable before "
    "this call, and use no file while it acts."
)


@dataclass(frozen=True)
class Bundle:
    """An agent as it was before it ran, with what running it has shown."""

    content: bytes
    manifest: bundle.Manifest
    trace: ReferenceTrace
    calibration: Calibration
    is_stateless: bool
    """Whether it drew no random number, and its pickle was the same after every step that was compared."""

    def write(self, path: Path) -> None:
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            archive.writestr(bundle.MANIFEST_NAME, json.dumps(self.manifest._asdict(), indent=2))
            archive.writestr(bundle.AGENT_NAME, self.content)
            archive.writestr(bundle.TRACE_NAME, self.trace.to_bytes())


def create_bundle(agent: Any, config: AgentConfig, suites: Sequence[Suite], rules: Rules) -> Bundle:
    """Pickle `agent`, and then record its trace on the first of `suites`."""
    is_greedy = config.options.with_defaults(rules.assume).actions != "sample"
    known_modules = get_user_modules().keys()
    with open_policy(agent, config, suites[0], "cpu", is_greedy=is_greedy) as (policy, _):
        check_unused_entries(policy)
        calibration = settle_options(policy, suites, config.options, rules)
        # `actions` stays undeclared unless the caller declared it, so that a result can still recommend sampling.
        options = replace(calibration.options, actions=config.options.actions)
        imports = pickle_by_value([agent, config]).deferred_imports
        saved = {
            "agent": agent,
            "config": {name: value for name, value in vars(config).items() if name != "options"},
            "declared_options": config.options.to_dict(),
            "options": options.to_dict(),
            "observation": get_example_observation(suites[0], config.options),
            # A copy may list its attributes in another order, and the order decides each generator's seed.
            "generators": find_generators([agent])[0],
            "modules": _select_user_modules(imports),
        }
        pickled = pickle_by_value(saved)
        trace, carries_state, is_stateless = _observe_agent(policy, saved, pickled, suites[0], calibration.options)
    if _select_user_modules(imports).keys() - known_modules:  # The agent has only now imported one of them.
        return create_bundle(agent, config, suites, rules)
    packages = _list_packages(pickled)
    if "torch" in packages:
        trace = replace(trace, allowed_mismatch_count=len(trace.steps) // _STEPS_PER_ALLOWED_MISMATCH)
    manifest = bundle.Manifest(bundle.PYTHON_VERSION, packages, is_greedy, carries_state)
    return Bundle(pickled.content, manifest, trace, calibration, is_stateless)


def verify_bundle(path: Path, suite: Suite, rules: Rules) -> None:
    """Load the bundle in this machine's sandbox, which replays its trace. Without one, only a server does."""
    if get_unconfined_reason():
        return
    with open_runner(Entry({path.name: path}, "bundle"), get_shared_sandbox(), "cpu", rules.limits) as (runner, spec):
        try:
            runner.load(spec, create_setup(suite, Options()))
        except (AgentError, CheckpointError) as error:
            raise BundleError(
                f"The agent's bundle does not run as the agent does, so nothing was written. {error}"
                + _FILE_ADVICE * ("FileNotFoundError" in str(error) or "'NoneType' object" in str(error))
            ) from error


def describe_largest_attributes(agent: Any) -> str:
    """Return a sentence on what makes the bundle of `agent` large, such as a replay buffer."""
    attributes = getattr(getattr(agent, "__self__", agent), "__dict__", {})
    sizes = sorted(((len(pickle_by_value(value).content), name) for name, value in attributes.items()), reverse=True)
    largest = [f"{name} ({size / 1e6:.1f} MB)" for size, name in sizes[:3] if size >= _MIN_LISTED_BYTES]
    advice = "Delete what only training needs, such as a replay buffer, from the agent."
    return f"Its largest attributes are {', '.join(largest)}. {advice}" if largest else advice


def _observe_agent(
    policy: Policy, saved: dict[str, Any], pickled: Pickled, suite: Suite, options: Options
) -> tuple[ReferenceTrace, bool, bool]:
    """Return the trace, whether state carries over between episodes, and whether the agent is stateless.

    The first episode is run again after the others. No state carries over if its first step then leaves the agent
    with the same pickle as before.
    """
    if is_torch_agent(saved["agent"]):  # A network's state is created for each episode.
        return TraceRecorder(policy, suite, options).record(), False, False
    digests = []

    def add_digest() -> None:
        digests.append(hash_state(saved))

    recorder = TraceRecorder(policy, suite, options, on_first_step=add_digest)
    with _use_seeded_entropy():
        trace = recorder.record()
        is_random = recorder.has_drawn_random_numbers()
        add_digest()
        recorder.record(episode_count=1)
    is_stateless = not is_random and set(digests) == {hashlib.sha256(pickled.content).digest()}
    return trace, digests[0] != digests[-1], is_stateless


@contextmanager
def _use_seeded_entropy() -> Iterator[None]:
    """As in the sandbox, a generator that the agent creates without a seed gets one from its episode."""
    with ExitStack() as restore:
        for owner, name in ((np.random.bit_generator, "randbits"), (random.Random, "seed")):
            restore.callback(setattr, owner, name, getattr(owner, name))
        install_seeded_entropy()
        yield


def _select_user_modules(imports: set[str]) -> dict[str, Any]:
    """Return the user's modules in the packages that the agent's functions import when they run."""
    packages = {name.partition(".")[0] for name in imports}
    return {name: module for name, module in get_user_modules().items() if name.partition(".")[0] in packages}


def _list_packages(pickled: Pickled) -> dict[str, str | None]:
    """An import inside a function counts only if its package is loaded, since the function may never run."""
    names = pickled.packages | {name.partition(".")[0] for name in pickled.deferred_imports}
    names -= {"__main__", "cloudpickle", "gridarena", *sys.stdlib_module_names, *get_user_modules()}
    modules = {name: sys.modules.get(name) for name in sorted(names)}
    return {
        name: str(vars(module).get("__version__", "")) or None
        for name, module in modules.items()
        if module and getattr(module, "__spec__", None)
    }
