"""Prints the results of `gridarena evaluate`."""

import sys
from collections.abc import Mapping, Sequence
from statistics import fmean
from textwrap import indent
from typing import Any

from gridarena.evaluator.envs.suite import Suite
from gridarena.evaluator.results.diagnosis import QUICK_SEARCH_STATES
from gridarena.evaluator.results.rendering import align_columns
from gridarena.evaluator.results.result import Result, Results
from gridarena.evaluator.results.statistics import compute_mean
from gridarena.plugins.options import format_options

_FAILURE_LABELS = {
    "loop": "stuck in a loop",
    "timeout": "out of time",
    "lava": "in lava",
    "failure": "by the task's rule",
}


def serialize_results(results: Sequence[Result], suites: Sequence[Suite]) -> dict[str, Any]:
    return (results[0] if len(results) == 1 else _combine_results(results, suites)).to_dict()


def print_results(name: str, results: Sequence[Result], suites: Sequence[Suite]) -> None:
    for result, suite in zip(results, suites, strict=True):
        print_agent_output(result.output)
        print(f"{name} on {_format_task(suite)}")
        for label, text in _build_summary_rows(result, suite):
            print(f"  {label:<14}{text}")
        for note in result.notes:
            print(f"Note: {note}")
        sys.stdout.flush()  # Show the score before the diagnosis, which takes longer, is computed.
        _print_diagnosis(result, is_only_task=len(results) == 1)
    if len(results) > 1:
        print(f"Mean over {len(results)} tasks: {_format_score(_combine_results(results, suites))}")


def print_comparison(results_by_name: Mapping[str, Sequence[Result]], suites: Sequence[Suite]) -> None:
    overall = {name: _combine_results(results, suites) for name, results in results_by_name.items()}
    ranked = sorted(results_by_name, key=lambda name: -overall[name].mean_return)
    best = overall[ranked[0]]
    rows = [["Checkpoint", "Mean return", "95% interval", "Success", "Against the best"]]
    for name in ranked:
        combined = overall[name]
        verdict = (
            "worse"
            if best.is_significantly_better(combined)
            else "equal"
            if best.exact and combined.exact
            else "not separable"
        )
        difference = "" if name == ranked[0] else f"{combined.mean_return - best.mean_return:+.4f}, {verdict}"
        rates = [result.success_rate for result in results_by_name[name] if _has_success_criterion(result)]
        success = f"{fmean(rates):.1%}" if rates else "-"
        rows.append(
            [
                name,
                f"{combined.mean_return:.7f}",
                "exact" if combined.exact else _format_interval(combined),
                success,
                difference,
            ]
        )
    print("; ".join(map(_format_task, suites)))
    print("\n".join(align_columns(rows)))
    for name in ranked:
        for note in (note for result in results_by_name[name] for note in result.notes):
            print(f"Note on {name}: {note}")


def print_agent_output(output: str) -> None:
    if output:
        print(f"The agent printed:\n{output.rstrip()}\n", file=sys.stderr)


def _print_diagnosis(result: Result, *, is_only_task: bool) -> None:
    diagnosis = result.diagnosis
    if not diagnosis.groups and not diagnosis.remarks:
        return
    print(f"Diagnosis\n{indent(str(diagnosis), '  ')}")
    if diagnosis.groups:
        task = "" if is_only_task else f"evaluate it on {result.env} alone and "
        print(f"  To watch one, {task}add --gif FILE --gif-seed {diagnosis.groups[0].example_seed}.")


def _build_summary_rows(result: Result, suite: Suite) -> list[tuple[str, str]]:
    best = suite.family.compute_optimal_returns(suite, QUICK_SEARCH_STATES)
    percentages = {outcome: f"{100 * rate:.3g}%" for outcome, rate in result.outcome_rates.items()}
    amounts = result.outcomes if suite.probabilities is None else percentages
    failures = [f"{amounts[outcome]} {text}" for outcome, text in _FAILURE_LABELS.items() if outcome in amounts]
    execution = f"{result.agent} on {result.device}, {'sandboxed' if result.sandboxed else 'not sandboxed'}"
    rows = [
        ("Mean return", _format_score(result)),
        (
            "Best possible",
            f"unknown: {suite.family.get_unsolved_reason(suite)}"
            if best is None
            else _format_gap(compute_mean(best, suite.probabilities), result.mean_return),
        ),
        ("Success rate", f"{result.success_rate:.1%}"),
        ("Mean steps", f"{result.mean_steps:.1f}"),
        ("Failures", ", ".join(failures) or "none"),
        *((f"{name} ", f"{value:.6g}") for name, value in result.metrics.items()),
        ("Options", format_options(result.options)),
        ("Run as", execution + ("" if suite.has_kernel else f", on stock {suite.family.name}")),
    ]
    return [row for row in rows if _has_success_criterion(result) or row[0] not in ("Success rate", "Failures")]


def _has_success_criterion(result: Result) -> bool:
    return "finished" not in result.outcomes


def _format_task(suite: Suite) -> str:
    arguments = "".join(f" {name}={value}" for name, value in suite.task.kwargs.items())
    return f"{suite.task.env}{arguments}, {suite.size_label}"


def _format_score(result: Result | Results) -> str:
    return f"{result.mean_return:.7f} ({'exact' if result.exact else f'95% interval {_format_interval(result)}'})"


def _format_interval(result: Result | Results) -> str:
    return f"{result.ci95[0]:.4f} to {result.ci95[1]:.4f}"


def _format_gap(best: float, mean: float) -> str:
    return f"{best:.7f} (gap {max(best - mean, 0):.4f})"


def _combine_results(results: Sequence[Result], suites: Sequence[Suite]) -> Results:
    return Results.from_results(results, [suite.return_bounds for suite in suites])
