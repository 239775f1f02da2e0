"""The interface between an algorithm and the training loop, with settings parsing and reward shaping."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError

from gridarena.agents.training.envs import TrainingEnv
from gridarena.plugins.errors import OptionError, suggest_name

_HASH_BITS = 20
State = dict[str, np.ndarray]

# Parsing as a float first lets a count be written as 1e6.
Count = Annotated[int, Field(ge=1, le=10**12), BeforeValidator(float)]
CountOrZero = Annotated[int, Field(ge=0, le=10**12), BeforeValidator(float)]
Size = Annotated[int, Field(ge=1, le=16_384), BeforeValidator(float)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Weight = Annotated[float, Field(ge=0, allow_inf_nan=False)]


def parse_settings[Settings](
    defaults: Settings, arguments: Mapping[str, str], presets: Mapping[str, Settings]
) -> Settings:
    """Return `defaults`, or the preset that `arguments` names, with the other `arguments` overriding its fields."""
    overrides = {name.lower().replace("-", "_"): value.lower() for name, value in arguments.items()}
    preset = overrides.pop("preset", None)
    if preset is not None and preset not in presets:
        hint = f"Presets: {', '.join(presets)}." if presets else "This agent has none."
        raise OptionError(f"There is no preset {preset!r}.{suggest_name(preset, presets)} {hint}")
    values = vars(presets[preset] if preset else defaults)
    names = list(values)
    for name in overrides:
        if name not in names:
            raise OptionError(f"Unknown setting {name!r}.{suggest_name(name, names)} Settings: {', '.join(names)}.")
    try:
        return TypeAdapter(type(defaults)).validate_python(values | overrides)
    except ValidationError as error:
        detail = error.errors()[0]
        name = str(detail["loc"][0])
        expected = "Input should be a number" if detail["type"] == "value_error" else detail["msg"]
        raise OptionError(
            f"The setting {name} cannot be {overrides[name]!r}. {expected.replace('Input', 'It')}."
        ) from None


class Learner(ABC):
    agent: str
    """The plugin's name."""
    settings: Any
    """A dataclass of hyperparameters, with `steps` among them."""
    envs: TrainingEnv

    @property
    def progress(self) -> float:
        """The completed fraction of the training, which drives the schedules. The training ends at 1."""
        return min(1, self.envs.steps / self.settings.steps)

    @abstractmethod
    def learn(self) -> None:
        """Run one iteration: collect experience, and update from it."""

    @abstractmethod
    def save(self, path: Path, metadata: dict[str, str]) -> None:
        """Write the checkpoint that the agent's reader loads."""

    @abstractmethod
    def get_state(self) -> State:
        """Return the arrays that are needed to resume. Their keys are stored in .resume files."""

    @abstractmethod
    def set_state(self, state: State) -> None: ...


class CountBasedBonus:
    """An exploration bonus for rare images. It counts them by hash, so its memory is fixed."""

    def __init__(self, image_size: int) -> None:
        self.counts = np.zeros(1 << _HASH_BITS, np.int32)
        self._factors = np.random.default_rng(0).integers(1 << 32, size=image_size, dtype=np.uint32)

    def visit(self, images: np.ndarray) -> np.ndarray:
        """Count each image, and return 1 / sqrt(count) for each."""
        buckets = images.reshape(len(images), -1) @ self._factors >> 32 - _HASH_BITS
        np.add.at(self.counts, buckets, np.int32(1))
        return self.counts[buckets] ** -0.5
