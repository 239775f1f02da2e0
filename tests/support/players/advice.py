"""Helpers for the tests that follow a rejection's advice. `test_export_advice.py` checks that all advice has one."""

import re
import textwrap
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from reference_loop import get_steps_and_returns, run_gymnasium_loop

import gridarena
from gridarena.plugins.errors import GridArenaError

CARTPOLE, SEEDS = "CartPole-v1", range(3)


@contextmanager
def expect_advice(*fragments):
    """Expect an error whose message has each of `fragments`, which must be string literals at the call."""
    with pytest.raises(GridArenaError) as rejection:
        yield (advice := SimpleNamespace())
    advice.message = str(rejection.value)
    assert all(fragment in advice.message for fragment in fragments), advice.message
    advice.code = textwrap.dedent("\n".join(re.findall("^    .*", advice.message, re.MULTILINE)))
    advice.find = lambda pattern: re.search(pattern, advice.message)[1]
    advice.find_options = lambda: dict(re.findall(r"option (\w+)=(\w+)", advice.message))


def evaluate_episodes(agent, env=CARTPOLE, **arguments):
    return get_steps_and_returns(gridarena.evaluate(agent, env, SEEDS, **arguments))


def choose_push(observation):
    return int(observation[2] > 0)


def run_push_episodes():
    return run_gymnasium_loop(CARTPOLE, choose_push, SEEDS)
