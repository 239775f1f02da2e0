"""Scores a file, a plugin's agent or an object on this machine, for `gridarena.evaluate` and the CLI."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from gridarena.evaluator.envs.suite import Suite
from gridarena.evaluator.envs.task import Task
from gridarena.evaluator.evaluation import LOCAL_RULES, Entry, Origin, Rules, evaluate_entry, score_policy
from gridarena.evaluator.placement import LoadCallback, run_on_best_device
from gridarena.evaluator.results.result import Result
from gridarena.evaluator.sandbox import get_shared_sandbox, get_unconfined_reason
from gridarena.evaluator.sandbox.runner import wrap_policy
from gridarena.evaluator.suites import load_suite
from gridarena.plugins.checkpoint import find_checkpoint_files
from gridarena.plugins.errors import CheckpointError, OptionError, suggest_name
from gridarena.plugins.options import Options
from gridarena.plugins.registry import get_registry
from gridarena.plugins.transforms.pipeline import AgentConfig

DEFAULT_SEEDS = range(200)


def load_local_suites(tasks: Sequence[Task], seeds: Iterable[int] | str) -> tuple[list[Suite], Rules]:
    if not tasks:
        raise OptionError('Name the task, as in env="MiniGrid-DoorKey-6x6-v0", or give challenge=.')
    first = load_suite(tasks[0], seeds)
    seeds = seeds if isinstance(seeds, str) else first.seeds
    return [first, *(load_suite(task, seeds) for task in tasks[1:])], replace(LOCAL_RULES, tasks=tasks)


def evaluate_object(
    agent: Any, config: AgentConfig, suite: Suite, rules: Rules, device: str, **settings: Any
) -> Result:
    # The CLI scores only files, and starts faster without this module.
    from gridarena.evaluator.in_process import count_weight_bytes, open_policy

    is_greedy = config.options.with_defaults(rules.assume).actions != "sample"

    def run_on(selected_device: str, on_load: LoadCallback) -> Result:
        with open_policy(agent, config, suite, selected_device, is_greedy=is_greedy) as (policy, is_neural):
            origin = Origin(
                getattr(agent, "__name__", type(agent).__name__), is_neural, runs_code=True, sandboxed=False
            )
            on_load(proxy := wrap_policy(policy))
            return score_policy(proxy, origin, Entry({}, options=config.options), suite, rules, **settings)

    weight_bytes, gpu_memory_mb = count_weight_bytes(agent), rules.limits.gpu_memory_mb
    return run_on_best_device(device, run_on, suite, weight_bytes=weight_bytes, gpu_memory_mb=gpu_memory_mb)


def evaluate_named(
    name: str | os.PathLike[str], loader: str | None, options: Options, suite: Suite, rules: Rules, **settings: Any
) -> Result:
    """Evaluate a file or a plugin's agent. Like a baseline, the latter runs whichever loaders `rules` accept."""
    rules = rules if Path(name).expanduser().is_file() else replace(rules, agents=None)
    return evaluate_locally(resolve_entry(name, suite.task.env, loader, options), suite, rules=rules, **settings)


def evaluate_locally(
    entry: Entry, suite: Suite, *, rules: Rules = LOCAL_RULES, trust_code: bool = False, **settings: Any
) -> Result:
    """Evaluate in the sandbox if this machine supports one. Otherwise code runs only with `trust_code`."""
    reason = get_unconfined_reason()
    if reason and rules.allow_code and not trust_code:
        remedy = f"This machine cannot confine it: {reason}. If you trust it, pass --trust-code (trust_code=True)."
        rules = replace(rules, allow_code=False, code_rejection_reason=remedy)
    return evaluate_entry(entry, suite, None if reason else get_shared_sandbox(), rules=rules, **settings)


def resolve_entry(name_or_path: str | os.PathLike[str], env: str, agent: str | None, options: Options) -> Entry:
    path, agents = Path(name_or_path).expanduser(), get_registry().agents
    spec = agents.get(name_or_path) if isinstance(name_or_path, str) else None
    if not spec or path.is_file():
        if not path.exists():
            suggestion = suggest_name(str(name_or_path), agents)
            raise CheckpointError(f"There is no file {name_or_path}, and no agent of that name.{suggestion}")
        return Entry(find_checkpoint_files(path), agent, options)
    if not spec.recognise:
        return Entry({}, spec.name, options)
    if env not in spec.weights:
        shipped = f" It has weights for {', '.join(spec.weights)}." if spec.weights else ""
        training = f" Train some: gridarena train {spec.name} --env {env} --out FILE" if spec.train else ""
        raise CheckpointError(f"The agent {spec.name} ships no weights for {env}.{shipped}{training}")
    return Entry(find_checkpoint_files(spec.weights[env]), spec.name, options)
