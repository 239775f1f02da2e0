"""Assigns each output of a network exactly one role: action head, recurrent state, critic's value or features."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from gridarena.plugins.api import Setup
from gridarena.plugins.errors import CheckpointError
from gridarena.plugins.spaces import Box
from gridarena.plugins.transforms.encoders import to_action
from gridarena.plugins.transforms.layouts import (
    check_output_count,
    describe_actions,
    format_shape,
    get_valid_output_counts,
    list_output_candidates,
)

CATEGORICAL, GAUSSIAN = "Categorical", "Normal"
"""The names of outputs that stand for a distribution: its logits, or its mean."""
_ACTION_NAME = re.compile(r"(deterministic_)?(continuous_)?actions?", re.IGNORECASE)
_MEAN_NAME = re.compile(r"(action_)?mean|mu", re.IGNORECASE)
_TIE_TOLERANCE = 1e-5

Outputs = Mapping[int, np.ndarray]
"""Maps an output's index to its values, with one flat row per observation."""


@dataclass(frozen=True)
class OutputRoles:
    head: int
    """The index of the output that holds the action, or a score for each action."""
    duplicates: Sequence[int] = ()
    """Outputs that could be the head too. They must choose its action at every step."""
    overruled: Sequence[int] = ()
    """Outputs that only a name or a type distinguishes from the head. An export has neither, so it omits them."""

    def check_duplicates(self, outputs: Sequence[np.ndarray] | Outputs, row_count: int) -> None:
        if not self.duplicates:
            return
        head, *duplicates = (outputs[index].reshape(row_count, -1) for index in (self.head, *self.duplicates))
        actions = head[:, 0] if head.shape[1] == 1 else head.argmax(axis=1)
        if not all(is_consistent_with_actions(duplicate, actions) for duplicate in duplicates):
            raise CheckpointError(
                f"The model's outputs {format_shape([self.head, *self.duplicates])} could each be its choice of "
                'action, and they disagree. Return only the one that it acts on, or name that output "action".'
            )


def assign_roles(outputs: Outputs, names: Sequence[str], setup: Setup, *, is_random: bool = False) -> OutputRoles:
    """Find the head among the outputs that are not recurrent state, or raise `CheckpointError`.

    `names` has a name for each of the network's outputs, or is empty. `is_random` says that the network samples.
    """
    name_by_index = {index: names[index] if names else "" for index in outputs}
    has_array_actions = setup.spaces.has_array_actions
    sizes = (
        set(get_valid_output_counts(setup))
        if has_array_actions
        else {*get_valid_output_counts(setup), len(setup.options.action_map or ())}
    )
    expected_name = GAUSSIAN if has_array_actions else CATEGORICAL
    for index, name in name_by_index.items():
        if name in (CATEGORICAL, GAUSSIAN) and (name != expected_name or outputs[index].shape[1] not in sizes):
            raise CheckpointError(
                f"The model returns a {name} distribution of size {outputs[index].shape[1]}, but {setup.env} has "
                f"{describe_actions(setup)}. Give it an act(observation) that returns the task's action."
            )
    matches = [index for index, output in outputs.items() if output.shape[1] in sizes]
    if has_array_actions:
        head = _find_continuous_head(outputs, name_by_index, matches, setup, is_random)
        return OutputRoles(head, overruled=[index for index in outputs if index != head])
    roles = _assign_discrete_roles(outputs, name_by_index, matches, setup, is_random)
    roles.check_duplicates(outputs, len(outputs[roles.head]))
    return roles


def match_state_outputs(sizes: list[int], outputs: list[np.ndarray]) -> list[int]:
    """Return the indices of the last outputs that have the states' `sizes`. Exporters' names carry no meaning."""
    indices: list[int] = []
    for index in reversed(range(len(outputs))):
        if len(indices) < len(sizes) and outputs[index].shape[1] == sizes[-1 - len(indices)] > 1:
            indices.insert(0, index)
    if sizes and not len(sizes) == len(indices) < len(outputs):
        raise CheckpointError(
            f"Beside the image the model takes inputs of {format_shape(sizes)} values, and its outputs have "
            f"{format_shape([output.shape[1] for output in outputs])}. It can be given only the image, the direction, "
            "and recurrent states of at least 2 values each that it returns after its scores, in the same order. For "
            "other inputs, save it with gridarena.export(model, path, preprocess=function)."
        )
    return indices


def _assign_discrete_roles(
    outputs: Outputs, name_by_index: Mapping[int, str], scores: list[int], setup: Setup, is_random: bool
) -> OutputRoles:
    """A single float is a value or a log-probability, and an output of any other size is a layer's features."""
    scalars = [index for index, output in outputs.items() if output.shape[1] == 1]
    actions = [index for index in scalars if outputs[index].dtype.kind in "biu"]
    if scores and setup.options.actions == "sample":
        return OutputRoles(scores[0], scores[1:], overruled=actions)
    named = [index for index in scalars if _ACTION_NAME.fullmatch(name_by_index[index])]
    # A sampled action need not be the one with the best score.
    if len(decisive := named or (actions if is_random else [])) == 1:
        return OutputRoles(decisive[0], overruled=[index for index in outputs if index != decisive[0]])
    if candidates := [*actions, *scores]:
        return OutputRoles(candidates[0], candidates[1:])
    if len(outputs) == len(scalars) == 1 and not (outputs[scalars[0]] % 1).any():
        return OutputRoles(scalars[0])
    if len(outputs) == len(scalars) == 1 and setup.action_count == 2:
        raise CheckpointError(
            f"The model gives one float, and {setup.env} has 2 actions. That may be the probability or the logit of "
            "either action, so its threshold is not known. Give the module an act(observation) that returns the "
            "action, such as int(self(torch.as_tensor(observation)) > 0.5), and pass the module to gridarena.submit."
        )
    sizes = " and ".join(str(output.shape[1]) for output in outputs.values()) or "no"
    raise CheckpointError(
        f"The model gives {sizes} outputs, which are neither an action nor a score for each of the "
        f"{setup.action_count} actions of {setup.env}. It is a model for another task, or only part of one."
    )


def _find_continuous_head(
    outputs: Outputs, name_by_index: Mapping[int, str], matches: list[int], setup: Setup, is_random: bool
) -> int:
    """A standard deviation has the action's size, and so has a critic's value where the action is one number."""
    if not matches:
        check_output_count(next(iter(outputs.values())).shape[1], setup)
    actions, means = (
        [index for index in matches if pattern.fullmatch(name_by_index[index])]
        for pattern in (_ACTION_NAME, _MEAN_NAME)
    )
    gaussians = [index for index in matches if name_by_index[index] == GAUSSIAN]
    if actions or (means and not gaussians):
        candidates = actions or means
    elif gaussians:
        mean, space = outputs[gaussians[0]], setup.action_space
        assert isinstance(space, Box)
        candidates = [
            index for index in matches if index in gaussians or is_random or not _is_value(outputs[index], mean, space)
        ]
    else:
        # Beside an output that has no role, one number is as likely to be a critic's value as the action.
        candidates = list(outputs) if setup.action_count == 1 else matches
    if len(candidates) != 1:
        raise CheckpointError(
            f"The model's outputs {format_shape(candidates)} could each be its action, or what it is computed from. "
            'Return only the deterministic action, after any tanh or scaling, or name that output "action".'
        )
    return candidates[0]


def _is_value(output: np.ndarray, mean: np.ndarray, space: Box) -> bool:
    """Whether an output beside a distribution is one number that is not its squashed mean."""
    squashed = (to_action(mean, name, space) for name in list_output_candidates(space) if name != "raw")
    return output.shape[1] == 1 and not any(np.allclose(output, action, atol=1e-6) for action in squashed)


def is_consistent_with_actions(output: np.ndarray, actions: np.ndarray) -> bool:
    """Whether `output`, which is an action or a row of scores, chooses each of `actions`. A tie counts."""
    if output.shape[1] == 1:
        return np.array_equal(output[:, 0], actions)
    if not 0 <= actions.min() <= actions.max() < output.shape[1]:
        return False
    scores = output.astype(np.float64)
    best, chosen = scores.max(axis=1), scores[np.arange(len(scores)), actions.astype(np.int64)]
    return not (chosen < best - _TIE_TOLERANCE * np.abs(best)).any()


def classify_scores(scores: np.ndarray, name: str, *, is_alone: bool) -> str:
    """Return `Policy.scores` for an output with these rows. `is_alone` says that there is no critic's output."""
    if scores.shape[1] == 1 or not np.isfinite(scores).all():
        return "values"
    scores = scores.astype(np.float64)
    if scores.min() >= 0 and np.abs(scores.sum(axis=1) - 1).max() < 2e-3:
        return "probabilities"
    are_log_probabilities = np.abs(np.logaddexp.reduce(scores, axis=1)).max() < 2e-3
    return "logits" if are_log_probabilities or not is_alone or "logit" in name.lower() else "values"
