import pytest

pytest.register_assert_rewrite("term_driver", "term_machine", "term_roster_actions")
