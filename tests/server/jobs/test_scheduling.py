"""The scheduling policy, in simulated time."""

import random

import pytest
from queue_simulation import SimulatedJob, Simulation, generate_deadline_load

from gridarena.server.storage.models import PriorityClass


def get_max_latency(jobs):
    return max(job.latency for job in jobs)


@pytest.mark.parametrize(("workers", "max_latency"), [(2, 3), (64, 0.2)])
def test_deadline_load_is_scheduled_without_head_of_line_blocking(workers, max_latency):
    fast, slow = generate_deadline_load(slow_seconds=20)
    simulation = Simulation(fast + slow, workers)
    jobs = [job for upload in fast + slow for job in (upload, upload.private)]
    assert get_max_latency(fast) < max_latency
    assert {job.start_count for job in jobs} == {1}
    # A paused run cannot move, so at the end one worker may be idle while another is not.
    assert simulation.now < 60 + 1.1 * max(sum(job.seconds for job in jobs) / workers, 5 * 20)
    assert max(job.private.end for job in fast) < min(job.private.end for job in slow)


def test_a_team_that_sends_many_delays_only_itself():
    for seconds in (0.15, 1.5, 30):
        flood = [SimulatedJob(0, seconds) for _ in range(100)]
        others = [SimulatedJob(team, 0.5, arrival=team) for team in range(1, 10)]
        simulation = Simulation(flood + others)
        assert get_max_latency(others) < 2
        assert simulation.max_job_count < 12


def test_a_teams_slow_upload_does_not_block_its_next_one():
    resubmission = SimulatedJob(0, 0.3, arrival=100)
    Simulation([SimulatedJob(0, 300), *(SimulatedJob(team, 300, arrival=90) for team in range(1, 5)), resubmission])
    assert resubmission.latency < 1


def test_a_slow_private_run_blocks_no_other_run():
    slow = [SimulatedJob(team, 600, priority_class=PriorityClass.FINAL) for team in range(2)]
    finals = [SimulatedJob(team, 0.3, arrival=10, priority_class=PriorityClass.FINAL) for team in range(2, 52)]
    rescored = [
        SimulatedJob(team, 0.1, arrival=10, priority_class=PriorityClass.BACKGROUND) for team in range(100, 150)
    ]
    Simulation(slow + finals + rescored)
    assert get_max_latency(finals + rescored) < 12


def test_no_priority_class_starves_another():
    backlog = [SimulatedJob(team, 0.2, priority_class=PriorityClass.FINAL) for team in range(1000)]
    slow_upload, private_job = SimulatedJob(1000, 20), SimulatedJob(1001, 1, priority_class=PriorityClass.PRIVATE)
    Simulation([*backlog, slow_upload, private_job], workers=1)
    assert slow_upload.latency < 35
    assert private_job.latency < 20


def test_teams_share_by_time_regardless_of_run_count():
    many, single = (
        [SimulatedJob(0, 20, priority_class=PriorityClass.BACKGROUND) for _ in range(5)],
        SimulatedJob(1, 20, priority_class=PriorityClass.BACKGROUND),
    )
    Simulation([*many, single], workers=1)
    assert single.latency == pytest.approx(40, rel=0.05)


@pytest.mark.parametrize("seed", range(10))
def test_memory_pressure_starves_no_run(seed):
    rng = random.Random(seed)
    large = [
        SimulatedJob(
            team,
            rng.uniform(1, 30),
            rng.uniform(0, 60),
            rng.choice(list(PriorityClass)),
            rng.uniform(0, 4000),
        )
        for team in range(30)
    ]
    small = [SimulatedJob(team, 0.1, rng.uniform(0, 60)) for team in range(30, 60)]
    Simulation(large + small)
    assert all(job.end for job in large)
    assert get_max_latency(small) < 1
    assert max(job.start_count for job in large) > 1
