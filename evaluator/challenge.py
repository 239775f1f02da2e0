"""Reproduces a server's challenge locally, from its description in the API. The caller fetches the description."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from gridarena.evaluator.envs.suite import Suite
from gridarena.evaluator.envs.task import Task
from gridarena.evaluator.evaluation import LOCAL_RULES, Rules
from gridarena.evaluator.results.metrics import BUILT_IN_METRICS, RankingMetric, compute_score
from gridarena.evaluator.results.result import Result
from gridarena.evaluator.suites import load_suite
from gridarena.plugins.errors import GridArenaError
from gridarena.plugins.options import Options
from gridarena.plugins.registry import get_registry


def load_challenge(challenge: dict[str, Any]) -> tuple[list[Suite], Rules]:
    return _load_public_suites(challenge), build_rules(challenge)


def build_rules(challenge: dict[str, Any]) -> Rules:
    """Time limits are omitted, because this machine's speed is unrelated to the server's."""
    limits = {name: value for name, value in challenge["limits"].items() if value is not None}
    return replace(
        LOCAL_RULES,
        **{name: challenge[name] for name in ("allow_code", "allow_full_view", "agents")},
        limits=replace(LOCAL_RULES.limits, **{name: value for name, value in limits.items() if "_seconds" not in name}),
        assume=Options.parse(challenge.get("assume")),
        tasks=[Task(task["env"], task["env_kwargs"], is_stored=True) for task in challenge["tasks"]],
        ranking_metrics=[_build_metric(challenge, task) for task in challenge["tasks"]],
        notes=_describe_hidden_tasks(challenge.get("hidden_tasks", [])),
    )


def _describe_hidden_tasks(tasks: Sequence[dict[str, Any]]) -> list[str]:
    notes = []
    for visibility, score in (("hidden", "leaderboard's score"), ("final", "final score")):
        if labels := ", ".join(task["label"] for task in tasks if task["visibility"] == visibility):
            notes.append(f"This ran the open tasks only. The {score} also includes: {labels}.")
    return notes


def compute_leaderboard_score(results: Sequence[Result], suites: Sequence[Suite], rules: Rules) -> dict[str, Any]:
    """Return `score` and `score_ci95`, or {} outside a challenge or if its ranking metric is not installed."""
    metrics = rules.ranking_metrics
    if not metrics or metrics[0].rank_by not in (*BUILT_IN_METRICS, *get_registry().metrics):
        return {}
    if metrics[0].rank_by == "success_rate" and any("finished" in result.outcomes for result in results):
        return {}  # A challenge that an earlier release stored has a definition of success that the API does not give.
    episodes = [result.episodes for result in results]
    summaries = [
        metric.compute_summary_fields(task_episodes) for metric, task_episodes in zip(metrics, episodes, strict=True)
    ]
    score, interval = compute_score(metrics, episodes, summaries, [suite.return_bounds for suite in suites])
    return {"score": score, "score_ci95": interval}


def _build_metric(challenge: dict[str, Any], task: dict[str, Any]) -> RankingMetric:
    bounds = {key: task[key] for key in ("low", "high") if task.get(key) is not None}
    return RankingMetric(challenge.get("rank_by", "mean"), **bounds)


def _load_public_suites(challenge: dict[str, Any]) -> list[Suite]:
    """Build each task's public suite, or raise `GridArenaError` if it differs from the server's."""
    suites = []
    for task in challenge["tasks"]:
        seeds = range(task["public_seeds"]["start"], task["public_seeds"]["stop"])
        suites.append(load_suite(Task(task["env"], task["env_kwargs"], is_stored=True), seeds))
        # A server that stored the suite before the task had a kernel has no initial states to compare.
        if task["suite_digest"] not in (suites[-1].digest, replace(suites[-1], initial_states=None).digest):
            family = suites[-1].family.name
            version = task.get("versions", {}).get(family.lower(), task["minigrid_version"])
            raise GridArenaError(
                f"Your {family} or NumPy draws other layouts of {task['env']} than the server's did, so the score "
                f"would differ. The server used {family} {version}: install that version."
            )
    return suites
