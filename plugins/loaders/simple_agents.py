"""Turns a function, an object or a class into a simple agent: finds its action method, and supplies its arguments."""

import inspect
from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from math import prod
from types import SimpleNamespace
from typing import Any

from gridarena.plugins.api import Policy, Setup
from gridarena.plugins.errors import CheckpointError, EntryPointNeeded, OptionError, suggest_name
from gridarena.plugins.loaders.allow_lists import is_action_method_name, is_state_method_name
from gridarena.plugins.randomness import (
    REQUIRED,
    create_exploration_error,
    get_exploration_keywords,
    get_parameter_defaults,
    list_exploring_parameters,
    list_exploring_variables,
)
from gridarena.plugins.simple import FEEDBACK_GETTERS, ActionCall, AgentFactory, SimplePolicy
from gridarena.plugins.spaces import Box, Discrete, describe_space, to_gymnasium
from gridarena.plugins.transforms.pipeline import Transform

_STATE_SIZE_NAMES = (
    *("state_size", "state_dim", "obs_size", "obs_dim", "observation_size", "observation_dim"),
    *("n_states", "num_states", "n_observations"),
)
_ACTION_SIZE_NAMES = ("action_size", "action_dim", "act_dim", "n_actions", "num_actions")


def create_simple_policy(
    agent: Any,
    setup: Setup,
    *,
    transform: Transform | None = None,
    method: str | None = None,
    shared: Iterable[Any] = (),
    rebuild: Callable[[], Any] | None = None,
    checks_exploration: bool = True,
    first_step_context: Callable[[], AbstractContextManager[Any]] = nullcontext,
) -> SimplePolicy:
    """Return the policy that runs `agent`.

    Args:
        agent: A function, a bound method, an object or a class.
        setup: The task, whose spaces a class's constructor may take.
        transform: Applied to each observation.
        method: The name of the action method. The default is the option `entry_point`, or `select_action_method`'s.
        shared: The objects that outlive an agent and may hold its generators, such as its module's variables.
        rebuild: Returns a new agent. Without it a class is constructed, and any other agent runs as itself.
        checks_exploration: Whether a random agent is rejected if it has a default or an attribute that explores.
        first_step_context: Returns a context manager that is entered around the first step.
    """
    if not method and setup.options.entry_point and not _is_function(agent):
        method = setup.options.entry_point.rpartition(":")[2].rpartition(".")[2]
        method = None if method == _get_class_name(agent) else method
    build = rebuild or (bind_constructor(agent, setup) if isinstance(agent, type) else None)
    if build is None:
        if not _is_function(agent):
            method = select_action_method(agent, method)
            _check_has_reset(agent, method)
        instance = _wrap_function(agent)

    def inspect_agent(instance: Any) -> ActionCall:
        name = "act" if isinstance(instance, _FunctionAgent) else select_action_method(instance, method)
        return _inspect_call(instance, name, setup, checks_exploration=checks_exploration)

    agents = AgentFactory(lambda: _wrap_function(build()) if build else instance, shared)
    policy = SimplePolicy(agents, inspect_agent, transform, first_step_context)
    feedback = _predict_feedback(agent, method)
    policy.reads_reward, policy.reads_info = "reward" in feedback, "info" in feedback
    return policy


def is_simple_agent(agent: Any) -> bool:
    if isinstance(agent, Policy):
        return False
    return bool(list_action_methods(agent)) or (callable(agent) and not isinstance(agent, type))


def list_action_methods(agent: Any) -> list[str]:
    """Return the names of the methods of an object or class that could choose an action from an observation."""
    return [name for name in dir(agent) if is_action_method_name(name) and _can_take_observation(agent, name)]


def select_action_method(agent: Any, name: str | None = None) -> str:
    """Return `name`, or else `act`, the only usual name or `__call__`. Raises `EntryPointNeeded` if several fit."""
    class_name = _get_class_name(agent)
    if name:
        if not callable(getattr(agent, name, None)):
            raise OptionError(
                f"Option entry_point names the method {name}, which {class_name} does not have."
                f"{suggest_name(name, dir(agent))}"
            )
        return name
    names = list_action_methods(agent)
    if len(names) > 1 and "act" not in names:
        raise EntryPointNeeded(
            f"{class_name} has several methods that could choose its action: {', '.join(names)}.",
            [f"{class_name}.{name}" for name in names],
        )
    if not names and not callable(agent):
        raise CheckpointError(
            f"The class {class_name} has no method act(self, observation), nor get_action, select_action, "
            "choose_action or predict. Add one that returns an action."
        )
    return "act" if "act" in names else names[0] if names else "__call__"


def bind_constructor(agent_class: Callable[..., Any], setup: Setup) -> Callable[[], Any]:
    """Bind the parameters that are named after the task's spaces or sizes, unless their default is not None."""
    arguments, missing = {}, []
    for name, parameter in inspect.signature(agent_class).parameters.items():
        is_required = parameter.default is REQUIRED
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        if (is_required or parameter.default is None) and (value := _get_task_argument(name, setup)) is not None:
            arguments[name] = value
        elif is_required:
            missing.append(name)
    if missing:
        raise CheckpointError(
            f"The constructor of {agent_class.__name__} requires {', '.join(missing)}. Give "
            f"{'each' if missing[1:] else 'it'} a default: the value that you trained with. The parameters that are "
            "supplied are observation_space, action_space, action_size and, unless observations are a tuple or a "
            f"dict, state_size. The observations of {setup.env} are {describe_space(setup.observation_space)}."
        )
    return partial(agent_class, **arguments)


class _FunctionAgent(SimpleNamespace):
    """A function as `act`. For a bound method, `owner` is its object and `reset` that object's, if it has one."""


def _wrap_function(agent: Any) -> Any:
    if not _is_function(agent):
        return agent
    wrapper = _FunctionAgent(act=agent, owner=agent.__self__ if inspect.ismethod(agent) else None)
    if inspect.ismethod(reset := getattr(wrapper.owner, "reset", None)) and can_bind_arguments(reset, 0):
        wrapper.reset = reset
    return wrapper


def _is_function(agent: Any) -> bool:
    return inspect.isroutine(agent) or isinstance(agent, partial)


def _get_class_name(agent: Any) -> str:
    return (agent if isinstance(agent, type) else type(agent)).__name__


def _can_take_observation(agent: Any, name: str) -> bool:
    # `act` and `policy` are also common names for an activation layer and a network.
    if not callable(method := getattr(agent, name, None)) or hasattr(method, "forward") or isinstance(method, type):
        return False
    is_unbound = isinstance(agent, type) and inspect.isfunction(inspect.getattr_static(agent, name, None))
    return can_bind_arguments(method, 1 + is_unbound, is_partial=True)


def can_bind_arguments(function: Any, count: int, *, is_partial: bool = False) -> bool:
    try:
        signature = inspect.signature(function)
        (signature.bind_partial if is_partial else signature.bind)(*range(count))
    except TypeError:
        return False
    except ValueError:  # A builtin may have no signature.
        return True
    return True


def _check_has_reset(agent: Any, method: str) -> None:
    """An object is not built again for each episode, so only its `reset()` clears its state."""
    if method == "__call__" or hasattr(agent, "reset"):
        return
    if methods := [name for name in dir(agent) if is_state_method_name(name) and callable(getattr(agent, name))]:
        raise CheckpointError(
            f"The agent has {methods[0]}() and no reset(), so its state would carry over from one episode to the "
            "next. Give it a reset() that does what you do before each episode, or an empty one if that is nothing."
        )


def _predict_feedback(agent: Any, method: str | None) -> Collection[str]:
    """Return the parameters of the action method, before any agent is built. If it is unknown, all may be needed."""
    if _is_function(agent) and not method:
        return _list_parameters(agent)
    methods = [getattr(agent, name, None) for name in ([method] if method else list_action_methods(agent))]
    if not methods and not isinstance(agent, type) and callable(agent):
        return _list_parameters(agent)
    if not methods or None in methods:
        return FEEDBACK_GETTERS
    return [name for candidate in methods for name in _list_parameters(candidate)]


def _list_parameters(function: Any) -> list[str]:
    try:
        return list(inspect.signature(function).parameters)
    except ValueError, TypeError:  # A builtin may have no signature.
        return []


def _inspect_call(agent: Any, name: str, setup: Setup, *, checks_exploration: bool) -> ActionCall:
    """Defaults are kept, so that the agent acts as in its author's loop. A required `epsilon` gets its greedy value."""
    method = getattr(agent, name)
    label = getattr(method, "__name__", name)
    names, fixed = _list_parameters(method), method.keywords if isinstance(method, partial) else ()
    feedback = [parameter for parameter in FEEDBACK_GETTERS if parameter in names and parameter not in fixed]
    observation = next((parameter for parameter in names if parameter not in FEEDBACK_GETTERS), None)
    if observation is None:  # Its only parameter takes the observation, whatever its name.
        feedback = []
    supplied = [observation, *feedback]
    defaults = get_parameter_defaults(method)
    required = [parameter for parameter in defaults if defaults[parameter] is REQUIRED and parameter not in supplied]
    exploration = get_exploration_keywords(method, is_greedy=setup.options.actions != "sample")
    if missing := [parameter for parameter in required if parameter not in exploration]:
        raise CheckpointError(
            f"The agent's {label} requires {', '.join(missing)} beside the observation. Give "
            f"{'each' if missing[1:] else 'it'} a default: the value that you evaluate with."
        )
    error = None
    if checks_exploration:
        owner = agent.owner if isinstance(agent, _FunctionAgent) else agent
        known = [*required, *feedback]
        parameters = [text for text in list_exploring_parameters(method) if text.partition("=")[0] not in known]
        variables = list_exploring_variables(owner, method)
        error = create_exploration_error(label, parameters, variables=variables) if parameters or variables else None
    keywords = {parameter: exploration[parameter] for parameter in required}
    return ActionCall(name, keywords, feedback, observation if feedback and names[0] in feedback else None, error)


def _get_task_argument(name: str, setup: Setup) -> Any:
    """Return the value of the constructor's parameter `name`, or None if the task does not determine one."""
    space = setup.observation_space
    if name in ("observation_space", "action_space"):
        gymnasium_space = to_gymnasium(space if name == "observation_space" else setup.action_space)
        gymnasium_space.seed(0)  # It creates the generator, which is then found and seeded for each episode.
        return gymnasium_space
    if name in _ACTION_SIZE_NAMES:
        return setup.action_count
    if name not in _STATE_SIZE_NAMES:
        return None
    if setup.spaces.has_grid_image:
        return prod(setup.image_shape)
    return space.n if isinstance(space, Discrete) else space.size if isinstance(space, Box) else None
