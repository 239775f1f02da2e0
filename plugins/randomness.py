"""Seeds and observes the random number generators of an agent's own code, and finds its exploration parameters."""

import gc
import inspect
import pickle
import random
import re
import sys
from collections.abc import Container, Iterable, Sequence
from functools import partial
from numbers import Real
from types import FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np

from gridarena.plugins.errors import CheckpointError

_LEAF_TYPES = frozenset({bool, int, float, str, bytes, type(None), np.ndarray})
_PYTHON_SEED = random.Random.seed
_entropy = random.Random(0)

_EPSILONS = ("epsilon", "eps")
_NOISE_SCALES = ("noise", "noise_scale", "noise_std", "exploration_noise")
_GREEDY_SWITCHES = ("deterministic", "greedy", "evaluate", "evaluation", "eval_mode", "test")
_SAMPLING_SWITCHES = ("sample", "stochastic", "explore", "exploration", "training", "train", "add_noise")
_EXPLORATION_RATE = re.compile(r"_*(eps|epsilon|explor(e|ation)(_rate|_prob)?)", re.IGNORECASE)
_EXPLORATION_SETTING = re.compile(r"(.*_)?(eps|epsilon|explor(e|ation)|noise)(_.*)?", re.IGNORECASE)
REQUIRED = inspect.Parameter.empty


def seed_everything(seed: int) -> None:
    """Seed the global generators of `random`, NumPy and torch, and the source of `install_seeded_entropy`."""
    seed %= 2**64
    random.seed(seed)
    _entropy.seed(seed + 2**64)
    np.random.seed(divmod(seed, 2**32))
    if torch := sys.modules.get("torch"):
        # torch.manual_seed would queue a call for every kind of device that has not started.
        torch.default_generator.manual_seed(seed)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed_all(seed)


def install_seeded_entropy() -> None:
    """Make generators that are created without a seed take one from `seed_everything`, not from the system.

    Neither library has a setting for this, so both are patched permanently. Call it only in a sandbox's
    process, because the patches affect every thread.
    """

    def seed(self: random.Random, a: Any = None, version: int = 2) -> None:
        _PYTHON_SEED(self, _entropy.getrandbits(128) if a is None else a, version)

    # Every unseeded NumPy generator, including Gymnasium's, calls this `randbits`.
    bit_generator_module: Any = np.random.bit_generator
    bit_generator_module.randbits, random.Random.seed = _entropy.getrandbits, seed  # type: ignore[method-assign]


def seed_generators(generators: Sequence[Any], seed: int) -> None:
    """Seed each generator that `find_generators` returned with an independent stream."""
    for index, generator in enumerate(generators, 2):
        stream_seed = index << 64 | seed % 2**64
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(stream_seed).state
        elif isinstance(generator, np.random.RandomState):
            generator.seed([index, *divmod(seed % 2**64, 2**32)])
        elif isinstance(generator, random.Random):
            generator.seed(stream_seed)
        else:
            generator.manual_seed(random.Random(stream_seed).getrandbits(63))


def get_random_states() -> list[Any]:
    """Return a value that changes whenever a global generator draws a number."""
    return [random.getstate(), _get_random_state(np.random), *_get_generator_states(())]


def _get_generator_states(generators: Sequence[Any]) -> list[Any]:
    """Return the states of `generators`, followed by those of torch's global generators."""
    if torch := sys.modules.get("torch"):
        gpu_generators = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
        generators = [*generators, torch.default_generator, *gpu_generators]
    return list(map(_get_random_state, generators))


def _get_random_state(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return random.Random.getstate(generator)
    if isinstance(generator, np.random.Generator):
        return pickle.dumps(generator.bit_generator.state)
    if generator is np.random or isinstance(generator, np.random.RandomState):
        return pickle.dumps(generator.get_state(legacy=False))
    return generator.get_state().numpy().tobytes()


class RngUseDetector:
    """Seeds an agent's generators for each episode, and detects whether it draws from any of them.

    Copying the states of the global generators of `random` and NumPy twice an episode takes 0.1 ms, as long as a small
    network's step. So those two are compared by their next output instead.
    """

    def __init__(self) -> None:
        self._was_used = False
        self._generators: Sequence[Any] = ()
        self._expected: list[Any] | None = None

    def start_episode(self, generators: Sequence[Any], seed: int) -> None:
        """Seed the global generators and `generators`, and start to observe them."""
        self.end_episode()
        seed_everything(seed)
        seed_generators(generators, seed)
        if not self._was_used:
            self._generators = generators
            self._expected = self._probe()
            seed_everything(seed)

    def end_episode(self) -> None:
        """Stop observing. This advances the global generators, so seed them before their next use."""
        self._compare()
        self._expected = None

    def was_rng_used(self) -> bool:
        """Return whether any episode has drawn a number so far. It leaves every generator's state unchanged."""
        if self._expected and not self._was_used:
            python_state, numpy_state = random.getstate(), np.random.get_state(legacy=False)
            self._compare()
            random.setstate(python_state)
            np.random.set_state(numpy_state)
        return self._was_used

    def _compare(self) -> None:
        if self._expected and not self._was_used:
            # torch's generators are last, and are missing from `_expected` if the agent has imported torch since.
            self._was_used = self._probe()[: len(self._expected)] != self._expected

    def _probe(self) -> list[Any]:
        return [random.random(), np.random.random(), *_get_generator_states(self._generators)]


def find_generators(roots: Iterable[Any], skipped: Container[int] = ()) -> tuple[list[Any], dict[int, Any]]:
    """Return the generators that are reachable from `roots`, and every visited object by id. `skipped` has ids."""
    generator_types: tuple[type, ...] = (np.random.Generator, np.random.RandomState, random.Random)
    if torch := sys.modules.get("torch"):
        generator_types += (torch.Generator,)
    global_generators = [getattr(draw, "__self__", None) for draw in (random.random, np.random.random)]
    global_generators += [torch.default_generator] if torch else []
    generators, visited, queue = [], dict[int, Any](), list(roots)
    for value in queue:
        value_type = type(value)
        if (
            value_type in _LEAF_TYPES
            or id(value) in visited
            or id(value) in skipped
            or issubclass(value_type, type | ModuleType | FrameType)
        ):
            continue
        visited[id(value)] = value
        if issubclass(value_type, generator_types):
            generators += [] if any(value is generator for generator in global_generators) else [value]
        elif value_type is FunctionType:
            # Not its globals, which would lead to everything that is imported.
            queue += [value.__closure__, value.__defaults__, value.__kwdefaults__]
        else:
            queue += gc.get_referents(value)
    return generators, visited


def get_parameter_defaults(method: Any) -> dict[str, Any]:
    """Return each parameter after the observation with its default, or with `REQUIRED`.

    What the caller has fixed in a `lambda` or as a keyword of `partial` is left out.
    """
    if schema := getattr(method, "schema", None):
        return {
            parameter.name: parameter.default_value if parameter.has_default_value() else REQUIRED
            for parameter in schema.arguments[2:]
        }
    if getattr(method, "__name__", "") == "<lambda>" and not inspect.ismethod(method):
        return {}
    try:
        parameters = list(inspect.signature(method).parameters.values())[1:]
    except ValueError, TypeError:  # A builtin may have no signature.
        return {}
    fixed = method.keywords if isinstance(method, partial) else ()
    return {
        parameter.name: parameter.default
        for parameter in parameters
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY) and parameter.name not in fixed
    }


def get_exploration_keywords(method: Any, *, is_greedy: bool = True) -> dict[str, Any]:
    """Return the arguments that set the method's epsilon and noise to 0, and its switches to greedy or to sampling."""
    defaults = get_parameter_defaults(method)
    values: dict[str, Any] = dict.fromkeys(_EPSILONS, 0.0)
    values |= dict.fromkeys(_GREEDY_SWITCHES, is_greedy) | dict.fromkeys(_SAMPLING_SWITCHES, not is_greedy)
    # A default of None means no noise already, and may stand for an object that a number cannot replace.
    values |= {name: 0.0 for name in _NOISE_SCALES if defaults.get(name) is not None}
    return {name: values[name] for name in defaults if name in values}


def list_unknown_parameters(method: Any, known: Iterable[str]) -> list[str]:
    """Return `name=default` for each parameter outside `known` whose default is a number, a boolean or a string."""
    return [
        f"{name}={default!r}"
        for name, default in get_parameter_defaults(method).items()
        if name not in known and isinstance(default, int | float | str)
    ]


def list_exploring_parameters(method: Any) -> list[str]:
    """Return `name=default` for each parameter whose default is not known to be greedy."""
    defaults, keywords = get_parameter_defaults(method), get_exploration_keywords(method)
    return list_unknown_parameters(method, [name for name, value in keywords.items() if defaults[name] == value])


def list_exploring_variables(agent: Any, method: Any) -> list[str]:
    """Return `name=value` for each nonzero exploration rate among the agent's attributes and the method's globals.

    A related setting, such as `EPS_END`, counts only if the method's own code refers to it.
    """
    if getattr(method, "__name__", "") == "<lambda>" and not inspect.ismethod(method):
        return []
    function = inspect.unwrap(getattr(method, "__func__", method))
    referenced = function.__code__.co_names if isinstance(function, FunctionType) else ()
    settings = list(filter(_EXPLORATION_SETTING.fullmatch, referenced))
    values = {name: function.__globals__.get(name) for name in settings}
    for name in [*filter(_EXPLORATION_RATE.fullmatch, dir(agent)), *settings]:
        values[f"self.{name}"] = getattr(agent, name, None)
    return [f"{name}={value}" for name, value in values.items() if isinstance(value, Real) and value]


def create_exploration_error(
    call: str, unknown_parameters: Sequence[str], other_remedy: str = "", variables: Sequence[str] = ()
) -> CheckpointError:
    cause, remedy = "", "Switch off the exploration that it takes from an attribute, such as self.epsilon."
    if unknown_parameters:
        cause = f", and may explore through {', '.join(unknown_parameters)}"
        remedy = "Make the value that you evaluate with the default in its signature."
    if variables:
        cause = f", and may explore through {', '.join([*unknown_parameters, *variables])}"
        remedy = f"Set {'each' if unknown_parameters or variables[1:] else 'it'} to the value that you evaluate with."
    return CheckpointError(
        f"The agent's {call} draws random numbers{cause}. {remedy}{other_remedy} If its actions are meant to be "
        "random, give the option actions=sample. A lambda of the observation that makes the call is run as written."
    )
