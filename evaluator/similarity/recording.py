"""Records an agent's outputs on the probes."""

from dataclasses import replace

import numpy as np

from gridarena.evaluator.evaluation import Entry, create_setup, open_runner
from gridarena.evaluator.rollout.action_selection import ActionSelector
from gridarena.evaluator.rollout.calibration import list_candidates
from gridarena.evaluator.sandbox import Limits, Sandbox
from gridarena.evaluator.sandbox.runner import PolicyProxy
from gridarena.evaluator.similarity.behaviour import Behaviour, summarise_outputs
from gridarena.evaluator.similarity.probes import ProbeSet
from gridarena.plugins.api import Batch
from gridarena.plugins.errors import AgentError
from gridarena.plugins.loaders.code_fingerprint import CodeFingerprint
from gridarena.plugins.options import Options
from gridarena.plugins.spaces import Box
from gridarena.plugins.transforms.scenes import get_required_view

_EPISODE_LENGTH = 32
"""An agent gets the probes as episodes of this length, so that its memory has an effect."""
_MIN_PARAMETER_BYTES = 1024


def record_behaviour(
    entry: Entry, probes: ProbeSet, sandbox: Sandbox | None, limits: Limits, packages: tuple[str, ...] = ()
) -> tuple[Behaviour, CodeFingerprint | None]:
    """Load an entry on the CPU, and run it on the probes. The fingerprint is None unless the entry is code.

    Raises:
        CheckpointError, OptionError, AgentError: The agent cannot be loaded.
        SandboxError: The machine failed.
    """
    with open_runner(entry, sandbox, "cpu", limits, packages) as (runner, spec):
        # Once the upload's code has run, it could forge the response.
        fingerprint = runner.compute_code_fingerprint() if spec.runs_code else None
        policy = runner.load(spec, create_setup(probes.suite, entry.declared_options))
        options = list_candidates(policy, entry.declared_options, Options())[0]
        batch, rng = probes.get_batch(get_required_view(options)), np.random.default_rng(probes.suite.episode_ids[:4])
        batch = replace(batch, reward_rows=batch.reward_rows if policy.reads_reward else None)
        batch = replace(batch, info_rows=batch.info_rows if policy.reads_info else None)
        policy.use(options)
        outputs = _record_outputs(policy, batch, options, rng)
        # An agent's generators are seeded by the episode's id, so other ids reveal which outputs are random.
        is_deterministic = policy.deterministic and not spec.runs_code
        repeated = outputs if is_deterministic else _record_outputs(policy, batch, options, rng)
    has_parameters = fingerprint is None or fingerprint.data_bytes >= _MIN_PARAMETER_BYTES
    return summarise_outputs(probes, outputs, repeated, has_parameters=has_parameters), fingerprint


def _record_outputs(policy: PolicyProxy, batch: Batch, options: Options, rng: np.random.Generator) -> np.ndarray:
    """Return a row for each probe, with NaN where the agent failed. A bare action becomes a one-hot row."""
    spaces, row_count = batch.spaces, len(batch)
    selector = ActionSelector(policy, spaces, (), replace(options, actions="greedy"), memoize=False)
    outputs = np.full((row_count, spaces.action.size if isinstance(spaces.action, Box) else spaces.max_actions), np.nan)
    columns = np.array(options.action_map) - spaces.action_start if options.action_map else np.arange(outputs.shape[1])
    starts = np.arange(0, row_count, _EPISODE_LENGTH)
    episode_ids = rng.integers(2**63, size=len(starts)).repeat(_EPISODE_LENGTH)[:row_count]
    batch = replace(batch, episode=episode_ids, first=np.arange(row_count) % _EPISODE_LENGTH == 0)
    group_size = policy.max_episodes or len(starts)
    for group in np.split(starts, range(group_size, len(starts), group_size)):
        for step in range(min(_EPISODE_LENGTH, row_count - group[0])):
            rows = (group + step)[group + step < row_count]
            try:
                actions = selector.select(batch.take(rows), step + 1)
            except AgentError as error:
                if error.limit:
                    policy.runner.close()  # The next pass gets a new process.
                    return outputs
                continue
            if isinstance(spaces.action, Box):
                outputs[rows] = actions.reshape(len(rows), -1)
            elif selector.scores:
                scores = selector.scores.blocks[0]
                outputs[np.ix_(rows, columns[: scores.shape[1]])] = scores
            else:
                outputs[rows] = actions[:, None] == np.arange(outputs.shape[1])
    return outputs
