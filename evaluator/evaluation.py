"""The evaluation function behind the CLI, the Python API and the server's workers."""

import json
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from gridarena.evaluator.envs.substitution import substitute_task
from gridarena.evaluator.envs.suite import Suite
from gridarena.evaluator.envs.task import Task
from gridarena.evaluator.placement import LoadCallback, run_on_best_device
from gridarena.evaluator.results.episodes import Episodes
from gridarena.evaluator.results.metrics import RankingMetric
from gridarena.evaluator.results.result import Result
from gridarena.evaluator.rollout.calibration import (
    SCREENING_SEEDS,
    Calibration,
    calibrate,
    format_forward_pass,
    list_candidates,
)
from gridarena.evaluator.rollout.collector import ProgressCallback, RolloutCollector
from gridarena.evaluator.rollout.exact import run_suite
from gridarena.evaluator.rollout.notes import (
    check_unused_entries,
    get_policy_notes,
    get_randomness_notes,
    get_sampling_notes,
    get_time_limit_notes,
)
from gridarena.evaluator.sandbox import Limits, Sandbox
from gridarena.evaluator.sandbox.runner import PolicyProxy, Runner
from gridarena.evaluator.sandbox.session import RunConfig, Session
from gridarena.evaluator.suites import load_suite
from gridarena.plugins.api import Setup
from gridarena.plugins.checkpoint import rank_runtimes
from gridarena.plugins.errors import TASK_ARGUMENTS, AgentError, CheckpointError, OptionError, UnknownCheckpoint
from gridarena.plugins.hooks import AgentSpec, Runtime
from gridarena.plugins.options import Options
from gridarena.plugins.registry import get_registry, log


@dataclass(frozen=True)
class Entry:
    """What is evaluated: files by name, and the agent that reads them if the user named one."""

    files: Mapping[str, Path]
    agent: str | None = None
    options: Options = field(default_factory=Options)
    stored_calibration: Calibration | None = None
    """The calibration of an earlier scoring, which replaces `options` and skips calibration."""

    @property
    def declared_options(self) -> Options:
        return self.stored_calibration.options if self.stored_calibration else self.options


@dataclass(frozen=True)
class Origin:
    """The fields of a `Result` that describe where its policy came from."""

    agent: str
    neural: bool
    runs_code: bool
    sandboxed: bool


@dataclass(frozen=True)
class Rules:
    """The restrictions and settings of a challenge."""

    allow_code: bool = True
    allow_full_view: bool = True
    agents: Collection[str] | None = None
    """The agents and readers that are accepted. None accepts all."""
    limits: Limits = field(default_factory=Limits)
    code_rejection_reason: str = "This challenge accepts data-only files. Convert it with gridarena.export."
    assume: Options = field(default_factory=Options)
    """The values for options that a file leaves open."""
    tasks: Sequence[Task] = ()
    """All the tasks that the agent is scored on, if there are several. They share one calibration."""
    open_tasks: Sequence[Task] | None = None
    """The tasks whose plugins uploaded code may import. None means the task that it is scored on."""
    ranking_metrics: Sequence[RankingMetric] = ()
    """The metric that a challenge ranks by, for each of its tasks."""
    recorded_seeds: int = 0
    """How many of the first seeds are recorded for a diagnosis and replays, where `record_actions` is not set."""
    substitute: Suite | None = None
    """For a run on a hidden task: the open task's suite that the policy's `Setup` describes in its place."""
    notes: Sequence[str] = ()
    """Added to the notes of each result."""


_SECONDS_PER_WEEK = 7 * 24 * 3600
LOCAL_RULES = Rules(limits=Limits(wall_seconds=_SECONDS_PER_WEEK, cpu_seconds=_SECONDS_PER_WEEK), recorded_seeds=10_000)
"""On the user's own machine, time is practically unlimited."""


def evaluate_entry(
    entry: Entry,
    suite: Suite,
    sandbox: Sandbox | None,
    *,
    rules: Rules | None = None,
    device: str = "auto",
    record_actions: bool = False,
    progress: ProgressCallback | None = None,
) -> Result:
    """Load an entry's files, and score the policy on a suite.

    Args:
        sandbox: Where the files are parsed and run. None uses this process.
        device: "auto", "cpu" or "cuda".
        record_actions: Record every seed's actions, and not only those of `rules.recorded_seeds`.
        progress: Called with the number of finished episodes. It may raise to stop the run.

    Raises:
        CheckpointError: The files cannot be read, are not allowed by `rules`, or leave options open.
        OptionError: An option or `device` is invalid.
        AgentError: The agent failed, or exceeded a limit.
        SandboxError: The machine failed, and the agent is not at fault.
    """
    rules = rules or Rules()
    attempt = partial(_evaluate_on_device, entry, suite, sandbox, rules, record_actions, progress)
    file_bytes = sum(path.stat().st_size for path in entry.files.values())
    return run_on_best_device(device, attempt, suite, weight_bytes=file_bytes, gpu_memory_mb=rules.limits.gpu_memory_mb)


def _evaluate_on_device(
    entry: Entry,
    suite: Suite,
    sandbox: Sandbox | None,
    rules: Rules,
    record_actions: bool,
    progress: ProgressCallback | None,
    device: str,
    on_load: LoadCallback,
) -> Result:
    packages = list_task_packages([suite.task] if rules.open_tasks is None else rules.open_tasks)
    with (
        _insert_task_arguments(rules.tasks or [suite.task]),
        open_runner(entry, sandbox, device, rules.limits, packages) as (runner, spec),
    ):
        if rules.agents is not None and spec.name not in rules.agents:
            raise CheckpointError(f"This is a {spec.name} file. The challenge accepts {', '.join(rules.agents)}.")
        if spec.runs_code and not rules.allow_code:
            raise CheckpointError(f"This {spec.name} file is code. {rules.code_rejection_reason}")
        check_view(entry.declared_options, rules)
        try:
            setup = create_setup(suite, entry.declared_options, device if spec.may_use_gpu else "cpu")
            if rules.substitute:
                setup = substitute_task(setup, rules.substitute, runs_code=spec.runs_code)
            policy = runner.load(spec, replace(setup, gpu_memory_mb=rules.limits.gpu_memory_mb))
            if spec.runs_code:  # Nothing verifies what code claims, so it gets no optimization.
                policy = PolicyProxy(runner, replace(policy.info, deterministic=False, memoryless=False))
            else:
                _check_unused_files(entry, runner)
            if spec.may_use_gpu:
                on_load(policy)
            origin = Origin(spec.name, spec.neural, spec.runs_code, sandboxed=sandbox is not None)
            result = score_policy(policy, origin, entry, suite, rules, record_actions=record_actions, progress=progress)
            _check_unused_files(entry, runner)
        except AgentError as error:
            error.output = runner.get_output()
            raise
        return replace(result, output=runner.get_output())


def list_task_packages(tasks: Sequence[Task]) -> tuple[str, ...]:
    registry = get_registry()
    packages = {registry.find_environment_package(task.env) for task in tasks if registry.private_packages}
    return tuple(sorted(package for package in registry.private_packages if package in packages))


def create_setup(suite: Suite, options: Options, device: str = "cpu") -> Setup:
    return Setup(suite.task.env, suite.spaces, options, device, env_kwargs=suite.task.kwargs)


def score_policy(
    policy: PolicyProxy,
    origin: Origin,
    entry: Entry,
    suite: Suite,
    rules: Rules,
    *,
    record_actions: bool = False,
    progress: ProgressCallback | None = None,
) -> Result:
    """Calibrate a loaded policy, and run it on the suite."""
    collector, candidates = RolloutCollector(policy), list_candidates(policy, entry.declared_options, rules.assume)
    for candidate in candidates:
        check_view(candidate, rules)
    if entry.stored_calibration:
        calibration = replace(entry.stored_calibration, options=candidates[0])
    else:
        check_unused_entries(policy)
        tasks = (task for task in rules.tasks or [suite.task] if _has_same_spaces(suite, task, candidates[0].view))
        calibration = calibrate(collector, tasks, entry.options, rules.assume, progress and (lambda _: progress(0)))
    options = calibration.options
    policy.use(options)
    recorded = record_actions or rules.recorded_seeds
    episodes, exact, exact_notes = run_suite(collector, suite, options, record_actions=recorded, progress=progress)
    forward_pass = format_forward_pass(policy, options, suite.spaces)
    notes = calibration.get_notes() + get_policy_notes(policy, entry.options, forward_pass) + exact_notes
    notes += get_randomness_notes(collector, options) + get_time_limit_notes(suite.task, episodes)
    if not entry.options.actions:
        notes += get_sampling_notes(collector, suite.task, options, episodes)
    return Result.from_episodes(
        episodes,
        suite.return_bounds,
        exact,
        **vars(origin),
        env=suite.task.env,
        env_kwargs=suite.task.kwargs,
        device="cuda" if policy.runner.has_used_gpu() else policy.device,
        options=options.to_dict(),
        calibrated=list(calibration.guessed),
        assumed=list(calibration.assumed),
        engine="kernel" if suite.has_kernel else "stock",
        metrics=_compute_metrics(episodes) if episodes.weights is None else {},  # Metrics are unweighted.
        notes=[*notes, *rules.notes],
        execution_path=policy.execution_path,
        forward_pass=forward_pass,
        output="",
        versions=suite.versions,
    )


@contextmanager
def open_runner(
    entry: Entry, sandbox: Sandbox | None, device: str, limits: Limits, packages: tuple[str, ...] = ()
) -> Iterator[tuple[Runner, AgentSpec]]:
    """Yield a runner for the entry's files, and the agent that reads them.

    Only a sandbox may parse a file, so each runtime is tried in turn, in an order that is guessed from the file's
    first bytes. Most files then never wait for torch.
    """
    named_spec = get_registry().get_agent(entry.agent) if entry.agent else None
    if not entry.files and (not named_spec or named_spec.recognise):
        raise CheckpointError("No checkpoint file was given.")
    for name, path in entry.files.items():
        if not path.stat().st_size:
            raise CheckpointError(f"{name} is empty. Save the checkpoint again, and check that it was copied whole.")

    def start_session(runtime: Runtime, gpu: bool = False) -> closing[Runner]:
        return closing(Session(sandbox, RunConfig(runtime, entry.files, limits, gpu, packages)))

    unknown_error = None
    for runtime in [named_spec.runtime] if named_spec else rank_runtimes(entry.files.values()):
        with ExitStack() as runners:
            runner = runners.enter_context(start_session(runtime))
            try:
                spec = named_spec or runner.recognise()
            except UnknownCheckpoint as error:
                spec, unknown_error = None, unknown_error or error
            if spec:
                # Only an agent that can use the GPU gets a process with access to it.
                if spec.may_use_gpu and device == "cuda":
                    runners.close()
                    runner = runners.enter_context(start_session(runtime, gpu=True))
                yield runner, spec
                return
    if unknown_error:
        raise unknown_error
    readers = ", ".join(sorted(spec.name for spec in get_registry().agents.values() if spec.recognise))
    raise CheckpointError(
        f"{' with '.join(entry.files)} is not a checkpoint that GridArena can read, or it is damaged. "
        f"Readers: {readers}. gridarena.export writes any torch module as a file that it can."
    )


@contextmanager
def _insert_task_arguments(tasks: Sequence[Task]) -> Iterator[None]:
    """Replace the placeholder in an `UnknownCheckpoint` with the arguments that name `tasks`."""
    try:
        yield
    except UnknownCheckpoint as error:
        env_ids = [task.env for task in tasks if task.kwargs == tasks[0].kwargs]
        arguments = f"env={json.dumps(env_ids if len(env_ids) > 1 else env_ids[0])}"
        arguments += f", env_kwargs={tasks[0].kwargs}" if tasks[0].kwargs else ""
        raise UnknownCheckpoint(str(error).replace(TASK_ARGUMENTS, arguments)) from None


def _has_same_spaces(suite: Suite, task: Task, view: str | None) -> bool:
    """Return whether a policy that was loaded for `suite` can also run on `task`."""
    if task == suite.task:
        return True
    other = load_suite(task, SCREENING_SEEDS).spaces
    return (other.select_view(view).observation, other.action) == (
        suite.spaces.select_view(view).observation,
        suite.spaces.action,
    )


def _check_unused_files(entry: Entry, runner: Runner) -> None:
    if not entry.stored_calibration and (unused := runner.list_unused_files()):
        if len(entry.files) == 1:
            raise CheckpointError(
                f"This agent is not scored, because it never opened the weights in {unused[0]}. Load them in its "
                "__init__: the script's main block is not run. If it needs none, leave them out of the zip."
            )
        used = " and ".join(name for name in entry.files if name not in unused)
        raise CheckpointError(
            f"{used} does not use {unused[0]}, and one upload is one agent. Send {used} alone, or with the file that "
            "it needs, under the name that it opens."
        )


def check_view(options: Options, rules: Rules) -> None:
    if options.view == "full" and not rules.allow_full_view:
        raise OptionError("This challenge does not allow view=full: agents see only their own view.")


def _compute_metrics(episodes: Episodes) -> dict[str, float]:
    values = {}
    for name, metric in get_registry().metrics.items():
        try:
            if math.isfinite(value := float(metric.compute(episodes))):
                values[name] = value
        except Exception as error:
            log.warning("The metric %s failed and is left out. %s: %s", name, type(error).__name__, error)
    return values
