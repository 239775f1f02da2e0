"""`Task`, an environment id with its keyword arguments, and `Vocabulary`, which encodes texts in observations."""

import json
import math
import pickle
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from gridarena.plugins.errors import TaskError

DEFAULT_MAX_EPISODE_STEPS = 1000
"""The time limit of a task that has none."""
SUCCESS_THRESHOLD = "success_threshold"
INFO_KEYS, ACTION_MASK = "info_keys", "action_mask"
RESERVED_ARGUMENTS = ("wrappers", SUCCESS_THRESHOLD, INFO_KEYS)
"""The task arguments that GridArena reads itself, and does not pass to the environment's constructor. As
arguments, they are part of cache keys, results, the API and the command line without any code of their own."""


@dataclass(frozen=True)
class Task:
    env: str
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    is_stored: bool = field(default=False, compare=False, repr=False)
    """It belongs to a stored challenge, which must keep running, so its argument types are not checked again."""
    factory: Callable[..., Any] | None = field(default=None, repr=False)
    """Makes an environment that has no registered id, in which case `env` is only its name. It is never stored."""

    def __post_init__(self) -> None:
        # Arguments are stored with results as JSON, so they are normalised by a round trip.
        try:
            object.__setattr__(self, "kwargs", json.loads(json.dumps(dict(self.kwargs), sort_keys=True)))
        except TypeError as error:
            raise TaskError(f"A task's arguments must be plain numbers, text or lists: {error}.") from error
        threshold = self.success_threshold
        if threshold is not None and (type(threshold) not in (int, float) or not math.isfinite(threshold)):
            raise TaskError(f"{SUCCESS_THRESHOLD} must be a finite number, such as 195, got {threshold!r:.80}.")
        keys = self.info_keys
        if not isinstance(keys, list) or not all(isinstance(key, str) and not key.startswith("_") for key in keys):
            raise TaskError(
                f'{INFO_KEYS} must be a list of keys that do not start with "_", such as ["{ACTION_MASK}"], '
                f"got {keys!r:.80}."
            )

    def __reduce__(self) -> tuple[Any, ...]:
        if self.factory is None:
            return Task, (self.env, self.kwargs, self.is_stored)
        import cloudpickle  # A factory may be a lambda, or be defined in a notebook.

        return _restore_task, (self.env, self.kwargs, cloudpickle.dumps(self.factory))

    @property
    def info_keys(self) -> list[str]:
        """The entries of `info` that an agent may read. The others could reveal hidden state."""
        return self.kwargs.get(INFO_KEYS, [ACTION_MASK])

    @property
    def success_threshold(self) -> float | None:
        """The lowest return of a successful episode. It takes precedence over the task's own definition."""
        return self.kwargs.get(SUCCESS_THRESHOLD)


def _restore_task(env: str, kwargs: Mapping[str, Any], pickled_factory: bytes) -> Task:
    return Task(env, kwargs, factory=pickle.loads(pickled_factory))


class Vocabulary:
    """Assigns integer codes to texts, such as missions, in order of first occurrence."""

    def __init__(self, texts: Iterable[str] = ()) -> None:
        self.texts = list(texts)
        self._indices = {text: index for index, text in enumerate(self.texts)}

    def encode(self, text: str) -> int:
        if text not in self._indices:
            self._indices[text] = len(self.texts)
            self.texts.append(text)
        return self._indices[text]
