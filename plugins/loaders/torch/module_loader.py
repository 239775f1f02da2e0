"""Builds the policy of an author's module, from its action method if it has one, and otherwise from `forward`."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from gridarena.plugins.api import Batch, Policy, Setup, format_unbatched_path
from gridarena.plugins.errors import CheckpointError, OptionError
from gridarena.plugins.loaders.output_roles import assign_roles, classify_scores
from gridarena.plugins.loaders.torch.action_method import (
    ActionMethod,
    MethodCall,
    adapt_cleanrl_agent,
    declare_raw_image,
    get_device,
    is_cleanrl_agent,
)
from gridarena.plugins.loaders.torch.call_inference import infer_step, infer_step_from_example
from gridarena.plugins.loaders.torch.introspection import (
    InputMismatchError,
    copy_for_evaluation,
    copy_module,
    find_action_method,
    has_forward,
    list_action_methods,
    translate_call_errors,
    unwrap_module,
)
from gridarena.plugins.loaders.torch.policy import RANDOMNESS_TRIAL_LENGTH, TorchPolicy
from gridarena.plugins.loaders.torch.step import flatten_outputs, name_outputs, to_numpy
from gridarena.plugins.loaders.torch.unused_members import check_zero_initial_state, reset_state
from gridarena.plugins.options import NETWORK_OPTIONS, Options
from gridarena.plugins.randomness import create_exploration_error, list_unknown_parameters
from gridarena.plugins.simple import AgentFactory
from gridarena.plugins.spaces import Discrete
from gridarena.plugins.transforms.hidden_state import reject_hidden_state
from gridarena.plugins.transforms.pipeline import Transform


@dataclass(frozen=True)
class SelectedMethod:
    """A module, and the name of the method to run. Without a name the method is searched for."""

    module: nn.Module
    name: str | None = None

    def find_name(self) -> str:
        return self.name or find_action_method(self.module) or "forward"


@dataclass(frozen=True)
class ModuleInputs:
    """The known inputs of a module in the caller's process."""

    observation: Any = None
    """An example, as the environment gives it. TorchScript cannot take one, so a file has None."""
    transform: Transform | None = None
    transformed: Any = None
    """The example after `transform`, as arrays."""
    state: Any = None


def select_method(agent: Any) -> SelectedMethod | None:
    """Return the selection for a module or for a bound method of one, and None for any other agent."""
    if isinstance(agent, SelectedMethod):
        return agent
    if isinstance(agent, nn.Module):
        return SelectedMethod(unwrap_module(agent))
    owner, name = getattr(agent, "__self__", None), getattr(agent, "__name__", "")
    if isinstance(owner, nn.Module) and getattr(owner, name, None) == agent:
        return SelectedMethod(unwrap_module(owner), name)
    return None


def create_module_policy(selected: SelectedMethod, setup: Setup, inputs: ModuleInputs, *, is_greedy: bool) -> Policy:
    """Return the policy of a copy of the module. With `is_greedy`, an action method's samples become their mode."""
    module, name = selected.module, selected.find_name()
    module = reset_state(module, name)
    if name == "forward":
        if not has_forward(module):
            raise CheckpointError(
                f"{type(module).__name__} has no forward and no action method. Pass the bound method that gives its "
                "scores or its action in place of the model, such as model.pi."
            )
        is_greedy = is_greedy and setup.options.actions != "sample"
        return _create_forward_policy(module, setup, inputs, is_greedy=is_greedy, checks_members=not selected.name)
    if not setup.spaces.has_array_actions and is_cleanrl_agent(module, name):
        return _create_network_policy(adapt_cleanrl_agent(module), setup, inputs)
    # The method puts its input on the device that the author's code names, so the module is not moved.
    setup = replace(setup, device=get_device(module))
    call = MethodCall.inspect_method(module, name, setup, is_greedy=is_greedy)
    module = copy_for_evaluation(module, None)
    policy = _create_method_policy(module, call, setup, inputs, is_selected=bool(selected.name))
    policy.action_method = str(call)
    if is_greedy:
        _check_greedy(policy, module, call)
    return policy


def _create_forward_policy(
    module: nn.Module, setup: Setup, inputs: ModuleInputs, *, is_greedy: bool, checks_members: bool
) -> TorchPolicy:
    create_policy = partial(_create_network_policy, setup=setup, inputs=inputs, checks_members=checks_members)
    if not is_greedy or not hasattr(module, "forward"):
        return create_policy(module)
    # An `eps` of a forward that draws no random number guards a division, so it keeps its default.
    call = MethodCall.inspect_method(module, "forward", setup, is_greedy=True, switches_only=True)
    policy = create_policy(ActionMethod(module, call) if call.keywords else module)
    if policy.is_random:
        full_call = MethodCall.inspect_method(module, "forward", setup, is_greedy=True)
        if full_call.keywords != call.keywords:
            policy = create_policy(ActionMethod(module, full_call))
        _check_greedy(policy, module, full_call)
    return policy


def _check_greedy(policy: TorchPolicy | ObservationMethodPolicy, module: nn.Module, call: MethodCall) -> None:
    """Reject random actions, unless `forward` or TorchScript gives them and has no parameter that could stop them."""
    unknown_parameters = list_unknown_parameters(getattr(module, call.name), call.keywords)
    may_sample = call.name == "forward" or isinstance(module, torch.jit.ScriptModule)
    if (unknown_parameters or not may_sample) and policy.has_random_actions():
        others = [f"model.{name}" for name in [*list_action_methods(module), "forward"] if name != call.name]
        remedy = f" Or pass {' or '.join(others)} in place of the model, if that alone is the greedy policy."
        raise create_exploration_error(str(call), unknown_parameters, remedy if others else "")


def _create_network_policy(
    module: nn.Module, setup: Setup, inputs: ModuleInputs, *, checks_members: bool = False
) -> TorchPolicy:
    if inputs.transform:
        copied = copy_for_evaluation(module, setup.device)
        step, signature = infer_step_from_example(copied, inputs.transformed, setup.device, inputs.state)
        policy = TorchPolicy(step, signature, setup, inputs.transform)
    elif isinstance(setup.observation_space, Discrete) and not setup.options.encoding:
        policy = _infer_state_encoding(partial(_infer_policy, module, inputs.state, checks_members), setup)
    else:
        policy = _infer_policy(module, inputs.state, checks_members, setup)
    # Only a module in the caller's process can be given a state.
    if policy.signature.states and inputs.state is None and inputs.observation is not None:
        tensors = copy_module(policy.module).find_unread_tensors()
        check_zero_initial_state(module, tensors, {state.size for state in policy.signature.states})
    return policy


def _infer_policy(module: nn.Module, state: Any, checks_members: bool, setup: Setup) -> TorchPolicy:
    """With `checks_members`, the members that `forward` does not use become the policy's `unused_entries`."""
    original = copy_for_evaluation(module, setup.device)
    with torch.jit.optimized_execution(False):
        step, signature = infer_step(copy_module(original), setup, state)
        unused_members = step.find_unused_members() if checks_members else []
    step.wrapped_module = original
    policy = TorchPolicy(step, signature, setup)
    policy.unused_entries = unused_members
    return policy


def _infer_state_encoding(create_policy: Callable[[Setup], TorchPolicy], setup: Setup) -> TorchPolicy:
    """A module that indexes by a discrete observation also runs on a one-hot vector, so its outputs must decide."""
    policies, errors = [], []
    for encoding in ("onehot", "raw"):
        try:
            policies.append(create_policy(setup.with_default_options(Options(encoding=encoding))))
        except CheckpointError as error:
            errors.append(error)
    if len(policies) > 1:
        raise OptionError(
            "The module accepts the state both one-hot and as its number. Give the option "
            "encoding=onehot or encoding=raw."
        )
    if not policies:
        raise errors[0]
    return policies[0]


def _create_method_policy(
    module: nn.Module, call: MethodCall, setup: Setup, inputs: ModuleInputs, *, is_selected: bool
) -> TorchPolicy | ObservationMethodPolicy:
    """Try the observation as it is, then a tensor, then an array."""
    errors: list[Exception] = []

    def try_observation(transform: Transform | None) -> ObservationMethodPolicy | None:
        if inputs.observation is None or inputs.state is not None or isinstance(module, torch.jit.ScriptModule):
            return None
        try:
            return ObservationMethodPolicy(ActionMethod(module, call), inputs.observation, transform, setup)
        except InputMismatchError as error:
            errors.append(error)
            return None

    def try_tensor() -> TorchPolicy | None:
        tensor_setup = setup if inputs.transform else declare_raw_image(module, call, setup, is_selected=is_selected)
        for convert_input in (None, partial(torch.Tensor.numpy, force=True)):
            try:
                return _create_network_policy(ActionMethod(module, call, convert_input), tensor_setup, inputs)
            except CheckpointError as error:
                errors.append(error)
        return None

    transform, options = inputs.transform, setup.options
    # Outside Minigrid these options describe a tensor that a method could not tell from the observation.
    has_input_options = not setup.spaces.has_grid_image and (options.scale not in (None, 1) or options.axes)
    policy = (None if has_input_options else try_observation(transform)) or try_tensor()
    untransformed = try_observation(None) if transform and has_forward(module) else None
    if policy and untransformed and transform and transform.has_preprocess and not is_selected:
        raise OptionError(
            f"The module's {call.name} accepts the observation both before and after preprocess. Leave out preprocess "
            f"if {call.name} does that work itself. Otherwise pass model.{call.name} or model.forward, whichever "
            "takes the output of preprocess, in place of the model."
        )
    if policy := policy or untransformed:
        return policy
    causes = " ".join(dict.fromkeys(map(str, errors[:2])))
    raise CheckpointError(
        f"The module's own action method, {call}, cannot be run. {causes} If forward alone gives its scores or its "
        "action, pass model.forward in place of the model to gridarena.submit, evaluate or export."
    )


class ObservationMethodPolicy(Policy):
    """Calls an action method as its author's loop does: on each observation, one episode after another."""

    max_episodes = 1
    ignores = NETWORK_OPTIONS
    execution_path = format_unbatched_path("the action method takes a single observation")

    def __init__(self, method: ActionMethod, example: Any, transform: Transform | None, setup: Setup) -> None:
        """Raises `InputMismatchError` where the method gives no action for `example`."""
        self.device, self.transform = setup.device, transform
        self._factory, self._example = AgentFactory(partial(copy_module, method)), example
        try:
            with translate_call_errors(), reject_hidden_state():
                self._start_episode(0)
                result = self._call_method(deepcopy(example))
        except InputMismatchError as error:
            raise InputMismatchError(f"Given the observation, it raises {error}.") from error
        outputs, names = _flatten_rows(result), name_outputs(result)
        if not outputs:
            raise InputMismatchError("Given the observation, it returns no action.")
        if len(method.call.parameters) > 1 and any(output.size > 1 for output in outputs[1:]):
            raise InputMismatchError("It may return a recurrent state, which only a method of a tensor is given back.")
        try:
            self._roles = assign_roles(dict(enumerate(outputs)), names, setup)
        except CheckpointError as error:
            raise InputMismatchError(str(error)) from error
        head = self._roles.head
        self.scores = classify_scores(outputs[head], names[head], is_alone=len(outputs) == 1)

    def use(self, convention: Options) -> None:
        super().use(convention)
        self._factory.reset()

    def has_drawn_random_numbers(self) -> bool:
        return self._factory.rng_detector.was_rng_used()

    def has_random_actions(self) -> bool:
        """Whether the seed changes its outputs for the example observation."""

        def run_trial(episode: int) -> list[np.ndarray]:
            self._factory.reset()
            self._start_episode(episode)
            results = (self._call_method(deepcopy(self._example)) for _ in range(RANDOMNESS_TRIAL_LENGTH))
            return [_flatten_rows(result)[self._roles.head] for result in results]

        return self.has_drawn_random_numbers() and not np.array_equal(run_trial(0), run_trial(1), equal_nan=True)

    def act(self, batch: Batch) -> np.ndarray:
        if batch.first.item(0):
            self._start_episode(batch.episode.item(0))
        outputs = _flatten_rows(self._call_method(batch.get_first_observation()))
        self._roles.check_duplicates(outputs, 1)
        head = outputs[self._roles.head]
        return head[:, 0] if head.size == 1 and not batch.spaces.has_array_actions else head

    def _start_episode(self, episode: int) -> None:
        self._method = self._factory.start_episode(episode)
        self._preprocess = self.transform.start_episode() if self.transform else None

    @torch.no_grad()
    def _call_method(self, observation: Any) -> Any:
        return self._method.forward(self._preprocess(observation) if self._preprocess else observation)


def _flatten_rows(result: Any) -> list[np.ndarray]:
    return [output.reshape(1, -1) for output in to_numpy(flatten_outputs(result))]
