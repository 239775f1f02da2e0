import copy
import sys
from operator import attrgetter

import numpy as np
import pytest
from minigrid.envs import EmptyEnv
from minigrid.minigrid_env import MiniGridEnv

from gridarena import CheckpointError
from gridarena.plugins.transforms.hidden_state import reject_hidden_state


@pytest.fixture
def env():
    env = EmptyEnv(size=5)
    env.reset(seed=0)
    return env


STATE_NAMES = ["agent_pos"]


@pytest.mark.parametrize(
    "read_state",
    [
        lambda env: env.agent_pos,
        lambda env: [getattr(env, name) for name in STATE_NAMES],
        lambda env: env.get_wrapper_attr(STATE_NAMES[0]),
        lambda env: attrgetter(*STATE_NAMES)(env),
        lambda env: env.gen_obs(),
        lambda env: copy.deepcopy(env).agent_pos,
    ],
)
def test_reading_the_state_is_rejected(env, read_state):
    with pytest.raises(CheckpointError, match="needs the environment's"), reject_hidden_state():
        read_state(env)
    assert (type(env), sys.getprofile()) == (EmptyEnv, None)


def test_a_copy_that_the_agent_steps_is_allowed(env):
    def plan():
        model = copy.deepcopy(env)
        model.step(2)
        return model, tuple(model.agent_pos)

    with reject_hidden_state(lambda: [env]):
        model, position = plan()
    assert (position, type(model)) == ((2, 1), EmptyEnv)


def test_minigrids_classes_are_not_modified(env):
    with reject_hidden_state(lambda: [env]):
        env.step(2)
        assert type(env) is not EmptyEnv
        assert EmptyEnv.__getattribute__ is MiniGridEnv.__getattribute__ is object.__getattribute__


def test_an_ordinary_agent_causes_no_heap_scan():
    with reject_hidden_state(lambda: pytest.fail("The heap was scanned.")):
        assert np.argmax(copy.deepcopy([0, 1])) == 1
