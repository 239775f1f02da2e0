import numpy as np
import pytest
from scipy import stats

from gridarena.evaluator.envs.outcomes import FAILURE, SUCCESS
from gridarena.evaluator.results.episodes import Episodes
from gridarena.evaluator.results.metrics import RankingMetric, compute_score
from gridarena.plugins.errors import AgentError
from gridarena.plugins.hooks import MetricSpec
from gridarena.plugins.registry import get_registry

REFERENCE_METRICS = {
    "mean": np.mean,
    "mean_minus_std": lambda returns: returns.mean() - returns.std(),
    "iqm": lambda returns: stats.trim_mean(returns, 0.25),
    "success_rate": lambda returns: np.mean(returns > 200),
    "mean_size": lambda returns: np.abs(returns).mean(),
}


@pytest.fixture(autouse=True)
def metric(monkeypatch):
    spec = MetricSpec("mean_size", lambda episodes: np.abs(episodes.returns).mean())
    monkeypatch.setitem(get_registry().metrics, spec.name, spec)


def sample_landings(rng, count, crash_rate=0.1):
    return np.where(rng.random(count) < crash_rate, rng.normal(-80, 60, count), rng.normal(260, 30, count))


def score_returns(ranking_metrics, *returns, bounds=(None, None)):
    episodes = [
        Episodes(np.arange(len(sample)), np.ones(len(sample), int), np.where(sample > 200, SUCCESS, FAILURE), sample)
        for sample in returns
    ]
    summaries = [
        ranking_metric.compute_summary_fields(sample)
        for ranking_metric, sample in zip(ranking_metrics, episodes, strict=True)
    ]
    return compute_score(ranking_metrics, episodes, summaries, [bounds] * len(episodes))


@pytest.mark.parametrize("count", [2, 7, 200])
@pytest.mark.parametrize("rank_by", REFERENCE_METRICS)
def test_a_score_is_the_mean_of_the_tasks_normalised_metrics(rank_by, count):
    first, second = (sample_landings(np.random.default_rng(seed), count) for seed in range(2))
    low, high = (0, 1) if rank_by == "success_rate" else (-200, 300)
    score, interval = score_returns([RankingMetric(rank_by, low, high), RankingMetric(rank_by)], first, second)
    assert score == pytest.approx(
        ((REFERENCE_METRICS[rank_by](first) - low) / (high - low) + REFERENCE_METRICS[rank_by](second)) / 2
    )
    assert interval[0] <= score <= interval[1]


@pytest.mark.parametrize("crash_rate", [0.003, 0.1])
@pytest.mark.parametrize("rank_by", REFERENCE_METRICS)
def test_intervals_cover_the_true_metric(rank_by, crash_rate):
    rng = np.random.default_rng(0)
    expected = REFERENCE_METRICS[rank_by](sample_landings(rng, 1_000_000, crash_rate))
    low, high = np.transpose(
        [score_returns([RankingMetric(rank_by)], sample_landings(rng, 200, crash_rate))[1] for _ in range(400)]
    )
    print(rank_by, crash_rate, coverage := np.mean((low <= expected) & (expected <= high)), np.mean(high - low))
    assert coverage >= 0.917  # Three standard errors of this simulation below 0.95.


@pytest.mark.parametrize(("compute", "message"), [(lambda _: np.nan, "is nan"), (lambda _: 1 / 0, "ZeroDivisionError")])
def test_a_metric_that_fails_gives_no_score(monkeypatch, compute, message):
    monkeypatch.setitem(get_registry().metrics, "odd", MetricSpec("odd", compute))
    with pytest.raises(AgentError, match=message):
        score_returns([RankingMetric("odd")], np.ones(5))


@pytest.mark.parametrize("count", [2, 7, 20, 200])
@pytest.mark.parametrize("rank_by", ["iqm", "mean_minus_std"])
def test_an_interval_stays_below_the_highest_possible_score(rank_by, count):
    for success_count in range(0, count + 1, 1 + count // 20):
        returns = 1.0 * (np.arange(count) < success_count)
        score, (low, high) = score_returns([RankingMetric(rank_by)], returns, bounds=(0, 1))
        assert low <= score <= high <= 1


def test_an_iqm_near_a_gap_has_an_interval_with_width():
    score, (low, high) = score_returns([RankingMetric("iqm")], 1.0 * (np.arange(200) < 152), bounds=(0, 1))
    assert (score, high) == (1, 1)
    assert low == pytest.approx(2 * stats.binomtest(152, 200).proportion_ci().low - 0.5, abs=0.002)
