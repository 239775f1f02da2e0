"""Two courses over two terms. After every action and every undo, the gradebooks equal those of `grade_model`.

The model does not predict team names, which files are pruned, or a team's choice right after its members change. Those
are read from the server. Undoing an action must still restore every mark.
"""

import os
from functools import partial
from inspect import isgeneratorfunction

from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import rule, run_state_machine_as_test
from term_organiser_actions import OrganiserActions
from term_participant_actions import ParticipantActions
from term_roster_actions import RosterActions

EXAMPLE_COUNT = int(os.environ.get("GRIDARENA_TEST_TERMS", 2))
ACTION_GROUPS = (ParticipantActions, RosterActions, OrganiserActions)
ACTIONS = [
    method
    for group in ACTION_GROUPS
    for name, method in vars(group).items()
    if isgeneratorfunction(method) and not name.startswith("_")
]


def make_rule(action):
    def run_rule(self, seed, undo):
        self.run_action(action, seed, undo)

    run_rule.__name__ = action.__name__
    return rule(seed=st.integers(0, 2**32), undo=st.booleans())(run_rule)


TwoTerms = type("TwoTerms", ACTION_GROUPS, {action.__name__: make_rule(action) for action in ACTIONS})


def test_gradebooks_equal_the_model_after_every_previewed_change():
    options = settings(
        max_examples=EXAMPLE_COUNT,
        stateful_step_count=2 * len(ACTIONS),
        phases=[Phase.generate],  # Shrinking would replay the two terms hundreds of times.
        suppress_health_check=list(HealthCheck),
    )
    applied_actions = set()
    run_state_machine_as_test(partial(TwoTerms, ACTIONS, applied_actions), settings=options)
    assert len(ACTIONS) == 16
    assert applied_actions == set(ACTIONS)
