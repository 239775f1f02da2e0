"""Exports a memoryless agent as a table of its actions."""

import math
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from gridarena.evaluator.envs.suite import EnumerationError, Suite
from gridarena.evaluator.export.verification import load_exported, to_greedy_actions
from gridarena.evaluator.rollout.collector import RolloutCollector
from gridarena.evaluator.sandbox.runner import wrap_policy
from gridarena.evaluator.suites import Seeds, load_suite
from gridarena.plugins.api import Batch, Policy
from gridarena.plugins.errors import AgentError, CheckpointError
from gridarena.plugins.loaders import tables
from gridarena.plugins.options import Options
from gridarena.plugins.spaces import list_discrete_components

_VERIFIED_SEED_COUNT = 100
_NO_ACTION = -1


def write_table(
    policy: Policy,
    path: Path,
    suites: Sequence[Suite],
    seeds: Seeds,
    options: Options,
    timeout_seconds: float = math.inf,
) -> None:
    """Write a row for each observation that is reachable from the initial states of `seeds` in the suites' tasks."""
    if policy.reads_reward or policy.reads_info:
        raise CheckpointError("The agent reads the reward or info, and a table is keyed by the observation alone.")
    suites = [load_suite(suite.task, seeds) for suite in suites]
    if suites[0].spaces.action_start:
        raise CheckpointError(f"The actions of {suites[0].task.env} do not start at 0, as an exported table's do.")
    if options.actions == "sample" or options.encoding == "scene":
        raise CheckpointError(
            "A table holds one action for each image of cells, so it can neither sample nor read a scene."
        )
    policy, view = wrap_policy(policy), options.view or "partial"
    policy.use(options)
    deadline = time.monotonic() + timeout_seconds
    batches, suite_actions = zip(
        *(_enumerate_actions(policy, suite, options, deadline) for suite in suites), strict=True
    )
    spaces, actions = suites[0].spaces, np.concatenate(suite_actions)
    if parts := list_discrete_components(spaces.parts):
        states, load = np.hstack([tables.get_state_indices(batch, parts) for batch in batches]), tables.load_q_table
        tables.write_action_table(path, states, actions, (*(part.n for part in parts), spaces.action_count))
    else:
        load = tables.load
        tables.write_table(
            path,
            np.concatenate([batch.image for batch in batches]),
            np.where(np.arange(spaces.max_actions) == actions[:, None], 0, -np.inf).astype(np.float32),
            directions=np.concatenate([batch.direction for batch in batches]),
            missions=[text for batch in batches for text in batch.mission],
            view=view,
            complete=True,
        )
    for suite in suites:
        sample = load_suite(suite.task, suite.seeds[:_VERIFIED_SEED_COUNT])
        exported = wrap_policy(load_exported(load, path, suite))
        policy.use(options)
        if _record_actions(policy, sample, options) != _record_actions(exported, sample, Options(view=view)):
            raise CheckpointError(
                "The agent does not always map the same observation to the same action, so no table can act as "
                "it does. It has memory, explores or breaks ties at random."
            )


def _record_actions(policy: Policy, suite: Suite, options: Options) -> list[bytes]:
    return list(RolloutCollector(policy).collect(suite, options, record_actions=True).actions or ())


def _enumerate_actions(policy: Policy, suite: Suite, options: Options, deadline: float) -> tuple[Batch, np.ndarray]:
    """Return the observations for which the agent has an action, and those actions."""
    try:
        batch = suite.family.enumerate_observations(suite, options.view)
    except EnumerationError as error:
        raise CheckpointError(
            f"{error} If the agent is a torch network, give export the network itself, with preprocess= for its input."
        ) from None
    action_map = options.action_map or range(suite.spaces.max_actions)
    indices = (_get_action(policy, batch.take(slice(row, row + 1)), deadline) for row in range(len(batch)))
    actions = np.array([action_map[index] if 0 <= index < len(action_map) else _NO_ACTION for index in indices])
    if (actions == _NO_ACTION).all():
        raise AgentError(f"it gave an action from 0 to {len(action_map) - 1} for none of the task's observations.")
    return batch.take(actions != _NO_ACTION), actions[actions != _NO_ACTION]


def _get_action(policy: Policy, batch: Batch, deadline: float) -> int:
    if time.monotonic() > deadline:
        raise CheckpointError("The agent is too slow to be run on every observation.")
    try:
        return int(to_greedy_actions(policy.act(batch))[0])
    except AgentError as error:
        # A Q-table lacks the states that its training never visited. The file will fail where the agent does.
        if isinstance(error.__cause__, KeyError):
            return _NO_ACTION
        raise
