"""Q-learning with a table of observations."""

from gridarena.agents.specs import make_trained_agent_spec
from gridarena.plugins.hooks import AgentSpec, hookimpl


@hookimpl
def register_agents() -> list[AgentSpec]:
    return [make_trained_agent_spec("tabular", "Q-learning with a table of observations")]
