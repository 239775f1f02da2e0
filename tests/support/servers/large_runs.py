"""Replaces stored episodes with synthetic ones of 100,000 seeds, which would take too long to evaluate."""

import numpy as np
from sqlalchemy import select

from gridarena.evaluator.envs.outcomes import SUCCESS
from gridarena.evaluator.results.episodes import Episodes
from gridarena.server.storage.models import Run, StoredSuite

SEED_COUNT, STEP_COUNT = 100_000, 640


def enlarge_public_runs(app_context):
    """Give each public run 64 MB of actions. A third of them are random, so the archive has about 20 MB."""
    rng = np.random.default_rng(0)
    actions = [rng.bytes(STEP_COUNT) if seed % 3 == 2 else bytes(STEP_COUNT) for seed in range(SEED_COUNT)]
    steps, outcomes = np.full(SEED_COUNT, STEP_COUNT, np.int32), np.full(SEED_COUNT, SUCCESS, np.uint8)
    archive = Episodes(np.arange(SEED_COUNT), steps, outcomes, rng.random(SEED_COUNT).round(2), actions).to_bytes()
    with app_context.open_session() as db, db.begin_write():
        for run in db.scalars(select(Run).join(StoredSuite).where(~StoredSuite.private)).all():
            run.episodes, run.action_scores = archive, None
            run.suite.facts = run.suite.facts | {"seed_count": SEED_COUNT}
    return actions
