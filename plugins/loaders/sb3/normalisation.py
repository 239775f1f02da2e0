"""VecNormalize's running statistics, which are saved separately, and their consistency with a model's training."""

import io
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from gridarena.plugins.checkpoint import Checkpoint, create_damaged_file_error
from gridarena.plugins.loaders.pickles import PickledObject, read_pickle, to_array


@dataclass(frozen=True)
class TrainingRecord:
    """The training state that a model stores, in its zip or in memory."""

    last: np.ndarray | None
    """The last observation of each environment, as the model received it. Loading with `env=` clears it."""
    original: np.ndarray | None
    """Before VecNormalize. PPO and A2C keep one only behind VecNormalize, and it is that of the first reset."""
    is_off_policy: bool
    step_count: int
    env_count: int
    is_between_rollouts: bool
    """False for a model that a callback saved, whose environments were then one step past `last`."""

    @classmethod
    def from_attributes(cls, attributes: Mapping[str, Any], last: Any, original: Any, *, is_off_policy: bool) -> Self:
        step_count, total = (int(attributes.get(key) or 0) for key in ("num_timesteps", "_total_timesteps"))
        # The library updates the progress after the callbacks of a rollout.
        progress = float(attributes.get("_current_progress_remaining", 1))
        is_between_rollouts = total > 0 and math.isclose(progress, 1 - step_count / total, abs_tol=1e-12)
        last, original = (rows if isinstance(rows, np.ndarray) and rows.size else None for rows in (last, original))
        return cls(last, original, is_off_policy, step_count, int(attributes.get("n_envs") or 1), is_between_rollouts)

    def get_first_rows(self) -> tuple[np.ndarray | None, np.ndarray | None]:
        """Return `last` and `original` of the first environment."""
        return None if self.last is None else self.last[0], None if self.original is None else self.original[0]


class Normalisation(nn.Module):
    """VecNormalize's `normalize_obs`, in float64 as in the library."""

    mean: torch.Tensor
    std: torch.Tensor

    def __init__(self, mean: np.ndarray, variance: np.ndarray, epsilon: float, clip: float) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float64))
        self.register_buffer("std", torch.tensor(np.sqrt(variance + epsilon), dtype=torch.float64))
        self.clip = float(clip)

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        return ((values.double() - self.mean) / self.std).clamp(-self.clip, self.clip).float()


@dataclass(frozen=True)
class Statistics:
    """A VecNormalize, from its file or from memory."""

    normalisation: Normalisation | None
    """None where it leaves observations unchanged."""
    sample_count: int = 0
    is_training: bool = False
    last_raw: np.ndarray | None = None
    """The last observations that it received."""

    @classmethod
    def from_wrapper(cls, wrapper: Any) -> Self:
        if not wrapper.norm_obs or isinstance(wrapper.obs_rms, dict):
            return cls(None)
        return cls._from_state(vars(wrapper), vars(wrapper.obs_rms), vars(wrapper).get("old_obs"))

    @classmethod
    def from_pickle(cls, state: dict[str, Any]) -> Self:
        if not state["norm_obs"] or not isinstance(state["obs_rms"], PickledObject):
            return cls(None)
        moments = state["obs_rms"].state
        moments = moments | {key: to_array(moments[key]) for key in ("mean", "var")}
        return cls._from_state(state, moments, to_array(state.get("old_obs")))

    @classmethod
    def _from_state(cls, state: dict[str, Any], moments: dict[str, Any], last_raw: np.ndarray | None) -> Self:
        mean, variance = (np.asarray(moments[key], float) for key in ("mean", "var"))
        normalisation = Normalisation(mean, variance.reshape(mean.shape), state["epsilon"], state["clip_obs"])
        return cls(normalisation, round(moments["count"]), bool(state["training"]), last_raw)

    def find_contradiction(self, record: TrainingRecord, shape: tuple[int, ...]) -> str | None:
        """Return a clause that says why the model cannot have been trained behind these statistics, or None."""
        if not (normalisation := self.normalisation):
            return None
        if normalisation.mean.shape != shape:
            return f"they have the shape {list(normalisation.mean.shape)}, and its observations {list(shape)}"
        last, raw = record.last, record.original if record.is_off_policy else self.last_raw
        if last is not None and record.original is None:
            return "it was trained without VecNormalize"
        expected = None
        if last is not None and raw is not None and raw.shape == last.shape:
            expected = normalisation(torch.tensor(raw)).numpy()
            if np.allclose(expected, last, atol=1e-5) and (self.sample_count or not self.is_training):
                return None
        # A checkpoint may be paired with statistics from later in its run, which cannot reproduce its observation.
        if self.sample_count < (record.step_count / 2 if self.is_training else min(record.step_count, 1)):
            return f"they were updated with {self.sample_count:,} observations, and it trained on {record.step_count:,}"
        if last is None:
            return None
        if np.abs(last).max() > normalisation.clip + 1e-5:
            return f"its last observation exceeds their clip_obs of {normalisation.clip:g}"
        is_simultaneous = self.sample_count == record.step_count + record.env_count and record.is_between_rollouts
        if expected is not None and (
            (is_simultaneous and self.is_training)
            or (record.is_off_policy and np.abs(expected - last).sum() > np.abs(raw - last).sum())
        ):
            return "they do not reproduce its last observation"
        return None


def read_statistics(checkpoint: Checkpoint) -> Statistics | None:
    """Return the statistics from an additional file that `VecNormalize.save` wrote, if there is one."""
    for name, path in list(checkpoint.files.items())[1:]:
        content = path.read_bytes()
        if not content.startswith(b"\x80") or b"VecNormalize" not in content[:200]:
            continue
        checkpoint.use(checkpoint.name), checkpoint.use(name)
        try:
            return Statistics.from_pickle(read_pickle(io.BytesIO(content)).state)
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise create_damaged_file_error(name, "VecNormalize file") from error
    return None
