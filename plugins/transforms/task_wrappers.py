"""The wrappers that a task may list, and how to score an agent that was trained behind one that changes actions."""

from collections.abc import Sequence
from typing import Any

# The others take functions, keep statistics over many episodes, or write files.
TASK_WRAPPERS = (
    "AtariPreprocessing",
    "ClipReward",
    "DelayObservation",
    "DiscretizeAction",
    "DiscretizeObservation",
    "FilterObservation",
    "FlattenObservation",
    "FrameStackObservation",
    "GrayscaleObservation",
    "MaxAndSkipObservation",
    "RepeatAction",
    "RescaleAction",
    "RescaleObservation",
    "ReshapeObservation",
    "ResizeObservation",
    "StickyAction",
    "TimeAwareObservation",
    "TimeLimit",
)
ACTION_WRAPPER_ADVICE = (
    "For an ActionWrapper, give env= without it, and as the agent a function of the observation that returns "
    "wrapper.action(model.predict(observation, deterministic=True)[0]), or the same for your kind of model. "
    "gridarena.submit takes that function too."
)


def format_action_wrapper_advice(wrappers: Sequence[Any]) -> str:
    """`wrappers` are all of an environment's that are not passive, innermost first."""
    advice = [ACTION_WRAPPER_ADVICE] if any(hasattr(wrapper, "action") for wrapper in wrappers) else []
    if [type(wrapper).__name__ for wrapper in wrappers if hasattr(wrapper, "action")] == ["RescaleAction"]:
        advice.insert(0, "For RescaleAction alone, give the model in memory, and the wrapped environment as env=.")
    if all(entries := [_to_task_entry(wrapper) for wrapper in wrappers]):
        arguments = f"env_kwargs={ {'wrappers': entries} }"
        advice.append(f"To score the model on the wrapped task, give the task's id as env=, with {arguments}.")
    return " ".join(advice) or "To score an agent behind that wrapper, give env= a function that makes the environment."


def _to_task_entry(wrapper: Any) -> dict[str, Any] | None:
    """Return `wrapper` as an entry of a task's argument `wrappers`, or None if that cannot express it."""
    name, spec = type(wrapper).__name__, wrapper.spec
    if name not in TASK_WRAPPERS or not type(wrapper).__module__.startswith("gymnasium.") or not spec:
        return None
    arguments = spec.additional_wrappers[-1].kwargs
    if arguments is None or any(type(value) not in (bool, int, float, str, type(None)) for value in arguments.values()):
        return None
    return {"name": name, **arguments}
