"""`gridarena.study`: scores a directory of checkpoints."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from gridarena.evaluator.arguments import read_tasks
from gridarena.evaluator.envs.suite import Suite
from gridarena.evaluator.envs.task import Task
from gridarena.evaluator.evaluate import evaluate_locally
from gridarena.evaluator.evaluation import LOCAL_RULES, Entry
from gridarena.evaluator.results.result import Result
from gridarena.evaluator.study.discovery import Job, find_checkpoints, list_roles, plan_jobs
from gridarena.evaluator.study.record import Problem, Score, Study
from gridarena.evaluator.suites import load_suite
from gridarena.plugins.checkpoint import find_checkpoint_files
from gridarena.plugins.errors import AgentError, CheckpointError, OptionError, OptionsNeeded, suggest_name
from gridarena.plugins.options import Options

_LAYOUT = "Lay it out as DIRECTORY/ALGORITHM/TASK/RUN, such as runs/dqn/MiniGrid-DoorKey-6x6-v0/seed-0.onnx."


def study(
    folder: str | os.PathLike[str],
    env: Any = None,
    seeds: Iterable[int] | str = range(1000),
    *,
    pattern: str | Iterable[str] | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    options: Mapping[str, Any] | None = None,
    marks: Mapping[str, tuple[float, float]] | None = None,
    device: str = "auto",
    trust_code: bool = False,
    progress: Callable[[str, int, int], None] | None = None,
) -> Study:
    """Score every checkpoint in a directory, and compare the algorithms over their training runs and tasks.

    Args:
        folder: Laid out as ALGORITHM/TASK/RUN. A run is a file, or a directory of checkpoints numbered by step.
        env: The tasks, as ids or environment objects. By default they are those that the paths name.
        seeds: The seeds of the episodes, or "all" for every initial state, weighted by its probability.
        pattern: One or several such as "{algorithm}/seed{run}_ep{step}", for paths that are laid out otherwise.
        env_kwargs: Arguments of every task.
        options: How the files are run. A key such as "ppo:actions" holds for one algorithm alone.
        marks: For a task whose returns do not end at 1, the returns that count as 0 and as 1.
        device: "auto", "cpu" or "cuda".
        trust_code: Lets a file that is code run on a machine that cannot confine it.
        progress: Called with a file's name, the number of scores done and their total.

    Returns:
        The `Study`, with every score, the statistics over runs, and the files that were excluded.

    Raises:
        GridArenaError: If an argument is wrong, the layout is ambiguous or no file can be scored. A bad file is
            listed in `problems`.
    """
    root = Path(folder).expanduser()
    if not root.is_dir():
        raise CheckpointError(f"There is no directory {folder}.")
    tasks = _read_distinct_tasks(env, env_kwargs)
    envs = list(tasks)
    seeds = seeds if isinstance(seeds, str | range) or not isinstance(seeds, Iterable) else list(seeds)
    files, unmatched = find_checkpoints(root, envs, [pattern] if isinstance(pattern, str) else list(pattern or []))
    envs = envs or sorted({file.env for file in files if file.env})
    if files and not envs:
        raise OptionError(f"No path in {folder} names a task. Name the tasks with --env (env=).")
    jobs = plan_jobs(files, envs)
    suites = {env_id: load_suite(tasks.get(env_id) or Task(env_id, env_kwargs or {}), seeds) for env_id in envs}
    if not jobs:
        raise CheckpointError(f"{folder} holds no checkpoint{' for ' * bool(envs)}{' or '.join(envs)}. {_LAYOUT}")
    checked_marks = _validate_marks(suites, marks or {})
    scorer = _Scorer(
        root, suites, _parse_options_by_algorithm(options or {}, jobs), device=device, trust_code=trust_code
    )
    scorer.score_all(jobs, progress or (lambda name, done_count, total: None))
    problems = scorer.problems
    if not scorer.scores:
        raise CheckpointError(f"No checkpoint in {folder} could be scored. {': '.join(problems[0])}")
    episodes = "all starts" if isinstance(seeds, str) else suites[envs[0]].size_label
    scores = [scorer.scores[job] for job in jobs if job in scorer.scores]
    problems = list(dict.fromkeys(problems + _list_missing_tasks(scores, envs)))
    return Study(envs, episodes, checked_marks, scores, problems, list_roles(files, unmatched, jobs, envs))


def _read_distinct_tasks(env: Any, env_kwargs: Mapping[str, Any] | None) -> dict[str, Task]:
    requested = [] if env is None else env if isinstance(env, Iterable) and not isinstance(env, str) else [env]
    tasks = read_tasks(list(dict.fromkeys(requested)), env_kwargs)
    by_id = {task.env: task for task in tasks}
    if repeated := next((task.env for task in tasks if by_id[task.env] != task), None):
        raise OptionError(f"env= has two variants of {repeated}, and a study tells its tasks apart by their ids.")
    return by_id


class _Scorer:
    def __init__(
        self, root: Path, suites: Mapping[str, Suite], options: Mapping[str, Options], **settings: Any
    ) -> None:
        self.scores: dict[Job, Score] = {}
        self.problems: list[Problem] = []
        self._root, self._suites, self._options, self._settings = root, suites, options, settings
        self._calibrated_options: dict[str, dict[str, Options]] = defaultdict(dict)
        """By algorithm and run, the options that calibration has determined."""

    def score_all(self, jobs: Sequence[Job], progress: Callable[[str, int, int], None]) -> None:
        """Defer a checkpoint that is too weak to calibrate, and score it with the options of the others.

        Omitting it would bias its algorithm's statistics upwards.
        """
        deferred, done_count = [], 0
        for job in sorted(jobs, key=lambda job: not job.is_final):
            progress(self._get_name(job), done_count, len(jobs))
            calibrated_options = None if job.is_final else self._get_calibrated_options(job)
            if isinstance(error := self._score(job, calibrated_options), OptionsNeeded):
                deferred.append((job, error))
            else:
                done_count += 1
        for job, error in deferred:
            progress(self._get_name(job), done_count, len(jobs))
            calibrated_options, done_count = self._get_calibrated_options(job), done_count + 1
            if not calibrated_options or self._score(job, calibrated_options):
                self.problems.append(Problem(self._get_name(job), str(error)))
        progress("", done_count, len(jobs))

    def _get_calibrated_options(self, job: Job) -> Options | None:
        """Return the options of the job's run, or else those that all of its algorithm's runs share."""
        by_run = self._calibrated_options[job.path.fields.algorithm]
        shared = set(by_run.values())
        return by_run.get(job.path.fields.run) or (shared.pop() if len(shared) == 1 else None)

    def _score(self, job: Job, calibrated_options: Options | None) -> OptionsNeeded | None:
        file, name = job.path.fields, self._get_name(job)
        try:
            result = self._evaluate(job, self._options[file.algorithm].with_defaults(calibrated_options or Options()))
        except OptionsNeeded as error:
            return error
        except (CheckpointError, OptionError, AgentError, OSError) as error:
            self.problems.append(Problem(name, str(error)))
            return None
        if result.calibrated:
            values = {option: result.options[option] for option in result.calibrated if option in result.options}
            self._calibrated_options[file.algorithm][file.run] = Options.parse(values)
        metrics = (result.mean_return, result.success_rate, result.exact)
        self.scores[job] = Score(file.algorithm, file.run, job.env, file.step, job.is_final, *metrics, name)
        return None

    def _evaluate(self, job: Job, options: Options) -> Result:
        tasks = () if job.path.env else [suite.task for suite in self._suites.values()]
        entry = Entry(find_checkpoint_files(self._root / job.path.file), options=options)
        rules = replace(LOCAL_RULES, tasks=tasks)
        return evaluate_locally(entry, self._suites[job.env], rules=rules, **self._settings)

    def _get_name(self, job: Job) -> str:
        return job.path.file.as_posix()


def _parse_options_by_algorithm(arguments: Mapping[str, Any], jobs: Sequence[Job]) -> dict[str, Options]:
    grouped: dict[str, dict[str, Any]] = {"": {}} | {job.path.fields.algorithm: {} for job in jobs}
    for key, value in arguments.items():
        algorithm, _, name = key.rpartition(":")
        if algorithm not in grouped:
            raise OptionError(f"The option {key} is for no algorithm in the study.{suggest_name(algorithm, grouped)}")
        grouped[algorithm][name] = value
    return {algorithm: Options.parse(grouped[""] | values) for algorithm, values in grouped.items()}


def _validate_marks(
    suites: Mapping[str, Suite], marks: Mapping[str, tuple[float, float]]
) -> dict[str, tuple[float, float]]:
    for env, (low, high) in marks.items():
        if env not in suites:
            raise OptionError(f"There are marks for {env}, which is not in the study.{suggest_name(env, suites)}")
        if not 0 < high - low < float("inf"):
            raise OptionError(f"The marks of {env} must be two numbers, the lower first, not {low:g} and {high:g}.")
    for env, suite in suites.items():
        if env not in marks and suite.return_bounds[1] != 1:
            raise OptionError(
                f"The returns of {env} do not end at 1, so the aggregates need the returns that count as 0 and as 1. "
                f"Give them as --marks {env}=LOW:HIGH (marks={{{env!r}: (LOW, HIGH)}})."
            )
    return {env: marks.get(env, (0.0, 1.0)) for env in suites}


def _list_missing_tasks(scores: Sequence[Score], envs: Sequence[str]) -> list[Problem]:
    covered = {(score.algorithm, score.env) for score in scores if score.is_final}
    return [
        Problem(algorithm, f"It has no run on {env}, so it is left out of the aggregates.")
        for algorithm in dict.fromkeys(score.algorithm for score in scores)
        for env in envs
        if (algorithm, env) not in covered
    ]
