"""Parses and runs an upload in a process that can read few files, write only its own, and open no connection.

This package's exports do not import NumPy, so that a fork server can start while the caller imports it.
"""

from gridarena.evaluator.sandbox.filesystem import is_readable
from gridarena.evaluator.sandbox.launcher import Sandbox, get_shared_sandbox, get_unconfined_reason
from gridarena.evaluator.sandbox.private_plugins import get_readable_source_reason
from gridarena.evaluator.sandbox.resources import Limits, PauseController, allow_pinning, set_parent_death_signal

__all__ = [
    "Limits",
    "PauseController",
    "Sandbox",
    "allow_pinning",
    "get_readable_source_reason",
    "get_shared_sandbox",
    "get_unconfined_reason",
    "is_readable",
    "set_parent_death_signal",
]
