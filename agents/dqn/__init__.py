"""Deep Q-learning with the course's network."""

from gridarena.agents.specs import make_trained_agent_spec
from gridarena.plugins.hooks import AgentSpec, hookimpl


@hookimpl
def register_agents() -> list[AgentSpec]:
    return [make_trained_agent_spec("dqn", "Deep Q-learning with the course's MLP", neural=True, runtime="torch")]
