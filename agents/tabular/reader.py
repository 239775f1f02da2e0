"""Loads a `tabular` file: a table that is keyed by observation, or a Q-table over discrete states."""

import safetensors.numpy

from gridarena.agents.specs import is_written_by, read_agent_metadata
from gridarena.plugins.api import Policy, Setup
from gridarena.plugins.checkpoint import Checkpoint, create_damaged_file_error
from gridarena.plugins.loaders import tables
from gridarena.plugins.loaders.allow_lists import list_unused_paths


def recognise(checkpoint: Checkpoint) -> bool:
    return is_written_by(checkpoint, "tabular")


def load(checkpoint: Checkpoint, setup: Setup) -> Policy:
    read_agent_metadata(checkpoint, "tabular")
    if tables.recognise(checkpoint):
        return tables.load(checkpoint, setup)
    try:
        tensors = safetensors.numpy.load(checkpoint.path.read_bytes())
        values = tensors["values"]
    except (safetensors.SafetensorError, KeyError, TypeError) as error:
        raise create_damaged_file_error(checkpoint.name, "tabular checkpoint") from error
    policy = tables.build_q_table_policy(checkpoint.name, values, setup)
    policy.unused_entries = list_unused_paths(tensors, ["values"])
    return policy
