"""The specs and the file metadata of the trained reference agents. Every command imports this, so keep it light."""

from pathlib import Path
from typing import Any

from gridarena.plugins.checkpoint import Checkpoint, read_metadata
from gridarena.plugins.errors import CheckpointError
from gridarena.plugins.hooks import AgentSpec, import_lazily

AGENT_VERSION = "1"


def make_trained_agent_spec(name: str, description: str, **fields: Any) -> AgentSpec:
    """The agent's package has the modules `reader` and `trainer`, and weights that are named after their tasks."""
    reader, trainer = f"{__package__}.{name}.reader", f"{__package__}.{name}.trainer"
    shipped = sorted((Path(__file__).parent / name / "weights").glob("*.safetensors"))
    return AgentSpec(
        name,
        load=import_lazily(reader, "load"),
        recognise=import_lazily(reader, "recognise"),
        description=description,
        preload=[reader],
        train=import_lazily(trainer, "train"),
        weights={path.stem: path for path in shipped},
        **fields,
    )


def is_written_by(checkpoint: Checkpoint, agent: str) -> bool:
    return checkpoint.parse_once(read_metadata).get("agent") == agent


def read_agent_metadata(checkpoint: Checkpoint, agent: str) -> dict[str, str]:
    """Return the safetensors metadata, or raise `CheckpointError` if this release of `agent` cannot load the file."""
    if not is_written_by(checkpoint, agent):
        raise CheckpointError(
            f"{checkpoint.name} was not written by gridarena train {agent}. "
            "Name no agent, and its reader is found from its content."
        )
    metadata = checkpoint.parse_once(read_metadata)
    if metadata.get("agent_version") != AGENT_VERSION:
        raise CheckpointError(f"{checkpoint.name} is from another release of the agent {agent}. Upgrade GridArena.")
    return metadata
