"""How many independent agents are flagged as copies, how many copies are found, and how long a comparison takes.

The agents are trained once, in about two CPU minutes, and kept in the temporary directory.
"""

import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from copied_agents import TABLE_ALGORITHMS, TAXI, make_copies, make_entry, train_agent
from harness import DOORKEY, Row
from server_site import Site, make_challenge_toml

from gridarena.evaluator.envs.task import Task
from gridarena.evaluator.evaluation import Entry, evaluate_entry
from gridarena.evaluator.sandbox import Limits, get_shared_sandbox
from gridarena.evaluator.similarity.behaviour import Behaviour, Kind
from gridarena.evaluator.similarity.comparison import find_matches
from gridarena.evaluator.similarity.probes import ProbeSet, get_walk_count
from gridarena.evaluator.similarity.recording import record_behaviour
from gridarena.evaluator.suites import load_suite
from gridarena.server.competition import challenges
from gridarena.server.courses import teams
from gridarena.server.reports.similarity import build_similarity_table
from gridarena.server.settings import Settings
from gridarena.server.storage.models import StoredBehaviour, Submission

FIRST_SEED = 1000
"""The thresholds were chosen on the agents of the seeds from 0."""
CACHE = Path(tempfile.gettempdir()) / "gridarena-similarity"
# Two or three agents share each recipe and differ only in their seed, as students with one notebook do.
RECIPES = {
    DOORKEY: [
        *[(name, steps) for name in TABLE_ALGORITHMS for steps in (800_000, 1_500_000, 2_500_000) for _ in range(2)],
        *[("q_learning", 2_500_000)] * 2,
        *[("dqn", 350_000), ("lstm", 250_000)] * 2,
    ],
    TAXI: [
        *[(name, steps) for name in TABLE_ALGORITHMS for steps in (250_000, 500_000, 1_000_000) for _ in range(2)],
        *[("q_learning", 500_000), ("q_learning", 2_000_000), ("dqn", 150_000)] * 2,
    ],
}


def list_agents(env: str, first_seed: int) -> Iterator[Path]:
    CACHE.mkdir(exist_ok=True)
    for seed, (algorithm, steps) in enumerate(RECIPES[env], first_seed):
        path = CACHE / f"{env}-{algorithm}-{steps}-{seed}.safetensors"
        yield path if path.exists() else train_agent(path, env, algorithm, seed, steps)


def measure_detection(env: str, first_seed: int, originals: list[Behaviour]) -> Iterator[Row]:
    """Every original and every copy is a team of its own. `originals` receives the originals' behaviours."""
    task, sandbox, rng = Task(env), get_shared_sandbox(), np.random.default_rng(first_seed)
    suite = load_suite(task, range(200))
    probes = ProbeSet.from_suite(load_suite(task, rng.integers(2**62, size=get_walk_count(suite)).tolist()))

    def record(entry: Entry) -> Behaviour:
        return record_behaviour(entry, probes, sandbox, Limits())[0]

    copies, solved_count = [], 0
    for index, path in enumerate(list_agents(env, first_seed)):
        originals.append(record(make_entry(path)))
        solved_count += evaluate_entry(make_entry(path), suite, sandbox).success_rate >= 0.95
        copies += [(index, name, record(entry)) for name, entry in make_copies(path, CACHE / path.stem, rng).items()]
    behaviours = [*originals, *(behaviour for *_, behaviour in copies)]
    sources = [*range(len(originals)), *(index for index, *_ in copies)]
    matches = find_matches(behaviours, range(len(behaviours)))
    false_count = len(
        {(sources[first], sources[second]) for first, second in matches if sources[first] != sources[second]}
    )
    totals, found = Counter(), Counter()
    for position, (index, name, _) in enumerate(copies, len(originals)):
        if originals[index].kind is not Kind.CONVERGED:
            totals[name] += 1
            found[name] += (index, position) in matches
    yield Row(f"{env}: of {len(originals)} independent agents, those that solve 95% of seeds", solved_count, unit="")
    yield Row(f"{env}: converged tables", sum(original.kind is Kind.CONVERGED for original in originals), unit="")
    yield Row(f"{env}: independent pairs flagged, with their copies", false_count, 0.5, "Limit", "", target=1)
    missed_percent = 100 * (1 - found.total() / totals.total())
    yield Row(f"{env}: of {totals.total()} disguised copies, missed", missed_percent, 5, "Limit", "%", target=1)
    for name in totals - found:
        yield Row(f"{env}: of {totals[name]} copies, {name}, missed", totals[name] - found[name], unit="")


def measure_report(originals: list[Behaviour], submission_count: int) -> Row:
    """Store recorded behaviours for 500 teams, and time the export. Each tenth team has copied the one before it.

    The other teams' behaviours are the trained agents', each with a random tenth of the probes from another agent.
    """
    rng, team_count = np.random.default_rng(0), 500
    originals = [original for original in originals if original.kind is Kind.SCORES]

    def create_behaviour() -> Behaviour:
        first, second = (originals[index] for index in rng.choice(len(originals), 2, replace=False))
        is_mixed = rng.random(len(first.actions)) < 0.1
        scores = np.where(is_mixed.repeat(len(first.scores) // len(is_mixed)), second.scores, first.scores)
        return replace(first, actions=np.where(is_mixed, second.actions, first.actions), scores=scores)

    with tempfile.TemporaryDirectory() as directory:
        site = Site(Settings(data=Path(directory), database_url=None))
        site.save_challenge(make_challenge_toml())
        with site.app_context.open_session() as db:
            with db.begin_write():
                challenge, behaviour = challenges.get_challenge(db, "course"), create_behaviour()
                for index in range(team_count):
                    team = teams.add_team(db, challenge, f"team-{index}")
                    for attempt in range(submission_count):
                        behaviour = behaviour if (index % 10, attempt) == (9, 0) else create_behaviour()
                        fields = {"options": {}, "fingerprint": "", "size": 0, "status": "scored"}
                        db.add(submission := Submission(challenge=challenge, team=team, **fields))
                        db.flush()
                        fields = {"task": 0, "probe_digest": "", "kind": behaviour.kind, "code_node_count": 0}
                        db.add(StoredBehaviour(submission_id=submission.id, packed=behaviour.to_bytes(), **fields))
            start_time = time.perf_counter()
            table = build_similarity_table(db, challenge)
            seconds = time.perf_counter() - start_time
        site.app_context.close()
    assert len(table.rows) >= team_count // 10
    case = f"Comparing {team_count} teams of {submission_count} submissions each ({len(table.rows)} flags)"
    return Row(case, seconds, 10, "Limit", target=1)


def run_benchmark() -> Iterator[Row]:
    originals: dict[str, list[Behaviour]] = {env: [] for env in RECIPES}
    for env in RECIPES:
        yield from measure_detection(env, FIRST_SEED, originals[env])
    for submission_count in (1, 6):
        yield measure_report(originals[DOORKEY], submission_count)
