"""Resolves the options that neither the user nor the file declares: by evidence, by assumption, or with an error.

A guess needs conclusive evidence, because the best of many candidates is partly the luckiest, and a low score under a
wrong guess looks like a weak agent. Nothing is guessed outside Minigrid, where a wrong activation can score higher
than the right one.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from gridarena.evaluator.envs.outcomes import SUCCESS
from gridarena.evaluator.envs.task import SUCCESS_THRESHOLD, Task
from gridarena.evaluator.results.statistics import compute_paired_z
from gridarena.evaluator.rollout.collector import ProgressCallback, RolloutCollector
from gridarena.evaluator.suites import load_suite
from gridarena.plugins.api import ACTIVATION, Policy
from gridarena.plugins.errors import AgentError, OptionsNeeded, Trial
from gridarena.plugins.options import Options, format_option_value, format_options
from gridarena.plugins.spaces import Box, MultiDiscrete, Spaces
from gridarena.plugins.transforms.layouts import COMMON_ACTIVATIONS

# No score uses these seeds.
SCREENING_SEEDS = range(2**32, 2**32 + 16)
DECIDING_SEEDS = range(2**32, 2**32 + 256)
_COUNTING_SEEDS = range(2**32, 2**32 + 2048)

_DEFAULT_OPTIONS = Options(view="partial", actions="greedy")
_MIN_SUCCESS_RATE = 0.97
"""What a guess must reach on the deciding seeds."""
_UNBEATABLE_SUCCESS_RATE = 0.99
"""If the default candidate reaches this, no other can be significantly better."""
_MIN_SCREENING_SUCCESS_RATE = 0.8
"""One conclusive candidate in a thousand falls short of this on the screening seeds."""
_MIN_INITIAL_STATES = 100
"""With fewer, one of many candidates solves them all by luck."""
_MIN_Z_SCORE = 2.5
_FINALIST_COUNT = 4

FORWARD_PASS_WARNING = (
    "A network that computes anything else, such as a skip connection or a normalised input, can have the same "
    "weights. For such a network, pass the model itself to gridarena.submit(model) or gridarena.evaluate(model)."
)
_INPUT_OPTIONS = ("encoding", "axes", "scale", "direction")
_OUTPUT_STEPS = {"raw": [], "tanh": ["tanh"], "tanh_rescaled": ["tanh", "rescale to the action bounds"]}
_OPTION_HINTS = {
    "scale": "scale may be any number, or one for each channel, such as 10,5,2. A model that was trained behind "
    "VecNormalize needs its vecnormalize.pkl instead.",
    "extractor": "extractor=guide means plain convolutions with a ReLU after each, as in Minigrid's training guide. "
    "Save any other network with gridarena.export.",
    "output": "output=tanh means that the action is the tanh of the last layer, and tanh_rescaled that this is then "
    "stretched to the bounds of the task's actions.",
    "action_map": "action_map lists the action that each output stands for.",
}

_OptionsFormatter = Callable[[Mapping[str, Any]], str]


@dataclass(frozen=True)
class Calibration:
    options: Options
    guessed: Sequence[str] = field(default_factory=list)
    assumed: Sequence[str] = field(default_factory=list)

    def get_notes(self) -> list[str]:
        """Return the result's notes on the options that were not declared."""
        sources = [
            (
                "guessed",
                self.guessed,
                f"with it the agent solves the task in a trial of {len(DECIDING_SEEDS)} episodes",
            ),
            ("assumed", self.assumed, "the challenge assumes it"),
        ]
        return [
            f"The file does not say how it is run, so {format_options(values)} was {verb}: {reason}. If it was trained "
            f"in another way, declare that, as in {format_options(values, '--option')} or an upload's options."
            for verb, names, reason in sources
            if (values := {name: self.options.to_dict()[name] for name in names})
        ]


def list_candidates(policy: Policy, declared: Options, assume: Options) -> list[Options]:
    """Return the options that the policy might run under, likeliest first."""
    defaults = Options(actions=assume.actions).with_defaults(_DEFAULT_OPTIONS)
    candidates = (declared.with_defaults(convention).with_defaults(defaults) for convention in policy.conventions)
    return list(dict.fromkeys(candidates))


def calibrate(
    collector: RolloutCollector,
    tasks: Iterable[Task],
    declared: Options,
    assume: Options,
    heartbeat: ProgressCallback | None = None,
) -> Calibration:
    """Choose one of the policy's candidate options. Evidence from any of `tasks` holds for all of them.

    Args:
        declared: The user's options.
        assume: The challenge's values for options that are left open.

    Raises:
        OptionsNeeded: An option is open, and there is neither conclusive evidence nor a usable assumption.
    """
    policy = collector.policy
    candidates = list_candidates(policy, declared, assume)
    open_names = [
        name
        for name, value in vars(declared).items()
        if len({getattr(candidate, name) for candidate in candidates}) > 1 or (name in policy.guesses and not value)
    ]
    assumed = ["actions"] if assume.actions and not declared.with_defaults(policy.conventions[0]).actions else []
    if not open_names:
        return Calibration(candidates[0], assumed=assumed)
    runners = [TrialRunner(collector, task, heartbeat) for task in tasks]
    for runner in runners:
        if runner.spaces.has_grid_image and (guess := _find_conclusive_guess(runner, candidates)):
            return Calibration(guess, open_names, assumed)
    assumption = _apply_assumption(candidates, open_names, assume)
    refuting = next((runner for runner in runners if assumption and _is_refuted(runner, assumption, candidates)), None)
    if assumption and not refuting:
        return Calibration(assumption, assumed=open_names + assumed)

    runner = refuting or max(runners, key=lambda runner: runner.get_best_screening_return(candidates))
    if runner.spaces.has_grid_image:
        offered = dict.fromkeys(
            [*runner.rank(candidates)[:_FINALIST_COUNT], *runner.rank([assumption or candidates[0]])]
        )
        trials = [runner.get_trial(candidate, open_names) for candidate in offered]
        trials.sort(key=lambda trial: -trial.mean_return)
    else:
        runnable = runner.rank(candidates)
        trials = [runner.get_trial(candidate, open_names) for candidate in candidates if candidate in runnable]
    if refuting:
        reason = "The challenge's assumption is not used, because another candidate clearly does better"
    elif not runner.spaces.has_grid_image:
        reason = f"Nothing is guessed on {runner.task.env}, where a wrong option can score higher than the right one"
    elif trials[0].episode_count == len(DECIDING_SEEDS) and trials[0].success_rate >= _MIN_SUCCESS_RATE:
        reason = f"The task has under {_MIN_INITIAL_STATES} distinct starts, so a wrong guess could solve it by luck"
    else:
        reason = f"No guess solves {_MIN_SUCCESS_RATE:.0%} of the trial episodes, so none can be trusted"
    forward_pass = format_forward_pass(policy, candidates[0], runner.spaces, open_names)
    raise _create_options_error(open_names, reason, trials, runner.task.env, forward_pass)


def _find_conclusive_guess(runner: TrialRunner, candidates: Sequence[Options]) -> Options | None:
    def is_conclusive(candidate: Options) -> bool:
        return (
            runner.get_success_rate(candidate, SCREENING_SEEDS) >= _MIN_SCREENING_SUCCESS_RATE
            and runner.get_success_rate(candidate) >= _MIN_SUCCESS_RATE
        )

    default = candidates[0]
    if is_conclusive(default) and runner.get_success_rate(default) >= _UNBEATABLE_SUCCESS_RATE:
        return default
    finalists = {default, *runner.rank(candidates)[:_FINALIST_COUNT]}
    conclusive = [candidate for candidate in candidates if candidate in finalists and is_conclusive(candidate)]
    if not conclusive:
        return None
    best = max(conclusive, key=runner.get_mean_return)
    likeliest = next(candidate for candidate in conclusive if not runner.is_significantly_better(best, candidate))
    return likeliest if likeliest == default or runner.has_enough_initial_states() else None


def _apply_assumption(candidates: Sequence[Options], open_names: Sequence[str], assume: Options) -> Options | None:
    """Return None if the challenge also leaves one of the options open."""
    values = {name: getattr(assume, name) for name in open_names}
    if None in values.values():
        return None
    # An input's shape may rule out the assumed layout, as channels last rule out cyx. Its likeliest one then holds.
    for name in {"axes", "encoding", "direction"} & set(values):
        if values[name] not in {getattr(candidate, name) for candidate in candidates}:
            del values[name]
    return replace(candidates[0], **values)


def _is_refuted(runner: TrialRunner, assumption: Options, candidates: Sequence[Options]) -> bool:
    """Return whether another candidate is significantly better than `assumption`."""
    if not runner.spaces.has_grid_image:
        # A rare activation often beats the true one there, which is no evidence against the assumption.
        activations = (None, assumption.activation, *COMMON_ACTIVATIONS)
        candidates = [candidate for candidate in candidates if candidate.activation in activations]
    baseline = runner.get_mean_return(assumption, SCREENING_SEEDS)
    finalists = runner.rank(candidates)[:_FINALIST_COUNT]
    rivals = [candidate for candidate in finalists if runner.get_mean_return(candidate, SCREENING_SEEDS) > baseline]
    return any(runner.is_significantly_better(rival, assumption) for rival in rivals)


class TrialRunner:
    """Runs a policy on one task under candidate options, and caches the results."""

    def __init__(self, collector: RolloutCollector, task: Task, heartbeat: ProgressCallback | None) -> None:
        # A challenge's own definition of success is no evidence for an option.
        kwargs = {name: value for name, value in task.kwargs.items() if name != SUCCESS_THRESHOLD}
        self.task, self._collector, self._heartbeat = replace(task, kwargs=kwargs), collector, heartbeat
        self._results: dict[tuple[Options, range], tuple[np.ndarray, float]] = {}
        self._errors: dict[Options, AgentError] = {}

    @cached_property
    def spaces(self) -> Spaces:
        return load_suite(self.task, SCREENING_SEEDS).spaces

    def get_success_rate(self, candidate: Options, seeds: range = DECIDING_SEEDS) -> float:
        return self._run_trial(candidate, seeds)[1]

    def get_mean_return(self, candidate: Options, seeds: range = DECIDING_SEEDS) -> float:
        return float(self._run_trial(candidate, seeds)[0].mean())

    def get_best_screening_return(self, candidates: Sequence[Options]) -> float:
        return self.get_mean_return(self.rank(candidates)[0], SCREENING_SEEDS)

    def is_significantly_better(self, candidate: Options, other: Options) -> bool:
        returns = [self._run_trial(options, DECIDING_SEEDS)[0] for options in (candidate, other)]
        return candidate not in self._errors and (other in self._errors or compute_paired_z(*returns) > _MIN_Z_SCORE)

    def rank(self, candidates: Sequence[Options]) -> list[Options]:
        """Return the candidates that run without an error, best first on the screening seeds. Ties keep their order."""
        ranked = sorted(candidates, key=lambda candidate: -self.get_mean_return(candidate, SCREENING_SEEDS))
        if not (runnable := [candidate for candidate in ranked if candidate not in self._errors]):
            raise self._errors[candidates[0]]
        return runnable

    def has_enough_initial_states(self) -> bool:
        suites = (load_suite(self.task, seeds) for seeds in (DECIDING_SEEDS, _COUNTING_SEEDS))
        return any(suite.initial_state_count >= _MIN_INITIAL_STATES for suite in suites)

    def get_trial(self, candidate: Options, names: Sequence[str]) -> Trial:
        """Return the candidate's result on the most seeds that it has been run on."""
        seeds = DECIDING_SEEDS if (candidate, DECIDING_SEEDS) in self._results else SCREENING_SEEDS
        options = {name: value for name, value in candidate.to_dict().items() if name in names}
        return Trial(
            options, self.get_mean_return(candidate, seeds), self.get_success_rate(candidate, seeds), len(seeds)
        )

    def _run_trial(self, candidate: Options, seeds: range) -> tuple[np.ndarray, float]:
        """Return the returns and the success rate."""
        if (candidate, seeds) not in self._results:
            self._collector.policy.use(candidate)
            try:
                episodes = self._collector.collect(load_suite(self.task, seeds), candidate, progress=self._heartbeat)
                self._results[candidate, seeds] = episodes.returns, float((episodes.outcomes == SUCCESS).mean())
            except AgentError as error:
                # Input on the wrong scale may overflow a network, which only shows that the candidate is wrong.
                if error.limit:
                    raise
                self._errors[candidate], self._results[candidate, seeds] = error, (np.full(len(seeds), -np.inf), 0.0)
        return self._results[candidate, seeds]


def format_forward_pass(
    policy: Policy, options: Options, spaces: Spaces, open_names: Collection[str] = ()
) -> str | None:
    """Return every step from observation to action, or None for a policy without `layers`.

    An option in `open_names` is written as a placeholder, such as `<activation>`.
    """
    if not policy.layers:
        return None
    values = {name: format_option_value(value) for name, value in options.to_dict().items()}
    values |= {name: f"<{name}>" for name in open_names}
    if not spaces.has_grid_image and values.get("scale") == "1":
        del values["scale"]
    preprocessing = ", ".join(f"{name}={values[name]}" for name in _INPUT_OPTIONS if name in values)
    steps = [f"observation({preprocessing})" if preprocessing else "observation"]
    steps += [values.get("activation", layer) if layer == ACTIVATION else layer for layer in policy.layers]
    if isinstance(spaces.action, Box) and spaces.action.is_integer:
        steps += ["argmax of each component"] if type(spaces.action) is MultiDiscrete else []
    elif spaces.has_array_actions:
        output = values.get("output", "raw")
        steps += [*_OUTPUT_STEPS.get(output, [output]), "clip to the action bounds"]
    else:
        steps += ["sample" if options.actions == "sample" else "argmax"]
        steps += [f"action_map={values['action_map']}"] if "action_map" in values else []
    return " -> ".join(steps)


def _create_options_error(
    names: Sequence[str], reason: str, trials: Sequence[Trial], env: str, forward_pass: str | None
) -> OptionsNeeded:
    listed_names = " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
    cause = f"This agent is not scored, because it does not say which {listed_names} it was trained with. {reason}."
    cause = " ".join([cause, *(_OPTION_HINTS[name] for name in names if name in _OPTION_HINTS)])
    if forward_pass:
        cause += f" The file holds weights and no code, so it will be run as:\n\n    {forward_pass}\n\n"
        cause += FORWARD_PASS_WARNING
    return OptionsNeeded(cause, trials, _format_trials(trials, partial(format_options, flag="--option"), f" on {env}"))


def reformat_options_error(error: OptionsNeeded, formatter: _OptionsFormatter) -> OptionsNeeded:
    """Return the same error, with each candidate's options written by `formatter`."""
    return OptionsNeeded(error.cause, error.trials, _format_trials(error.trials, formatter))


def _format_trials(trials: Sequence[Trial], formatter: _OptionsFormatter, suffix: str = "") -> str:
    lines = [formatter(trial.options) for trial in trials]
    return f"Give the options of its training, which need not be the ones that did best in trials{suffix}:\n" + "".join(
        f"\n    {line:{max(map(len, lines))}}  # return {trial.mean_return:.3f}, "
        f"solved {round(trial.success_rate * trial.episode_count)} of {trial.episode_count}"
        for line, trial in zip(lines, trials, strict=True)
    )
