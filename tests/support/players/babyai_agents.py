"""Agents for a reference BabyAI level. Each yields actions indefinitely."""

import random
from contextlib import suppress

from explorer import explore
from minigrid.utils.baby_ai_bot import BabyAIBot


class BoundedPlan(list):
    """The bot may add subgoals indefinitely."""

    append_count = 0

    def append(self, subgoal):
        self.append_count += 1
        assert self.append_count < 50
        super().append(subgoal)


def run_bot(env, seed, noise=0.0):
    """Minigrid's own bot. Where it fails, as on four levels and after some random actions, `explore` continues."""
    rng, planner, action = random.Random(seed), BabyAIBot(env), None
    with suppress(Exception):
        while planner.stack:
            planner.stack = BoundedPlan(planner.stack)
            action = planner.replan(action)
            action = rng.randrange(7) if rng.random() < noise else action
            yield action
    yield from explore(env, seed)


def run_noisy_bot(env, seed):
    return run_bot(env, seed, noise=0.25)


def sample_random_actions(env, seed):
    rng = random.Random(seed)
    while True:
        yield from rng.choices(range(7), [2, 2, 4, 2, 2, 2, 1], k=64)
