"""A recurrent policy, trained by PPO."""

from gridarena.agents.specs import make_trained_agent_spec
from gridarena.plugins.hooks import AgentSpec, hookimpl


@hookimpl
def register_agents() -> list[AgentSpec]:
    return [make_trained_agent_spec("lstm", "A recurrent policy trained by PPO", neural=True, runtime="torch")]
