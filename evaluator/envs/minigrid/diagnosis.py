"""Reports how far failed episodes got and how they ended, for any Minigrid task.

Events are read from the agent's view, in which the cell in front and the carried object show all of them, with or
without a kernel. Their order is learned from successful episodes. No task therefore needs rules of its own.
"""

import re
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from gridarena.evaluator.envs.base import FailureAnalysis, FailureSummary, RecordedEpisode, replay_actions
from gridarena.evaluator.envs.descriptions import list_action_names
from gridarena.evaluator.envs.minigrid import cells
from gridarena.evaluator.envs.minigrid.layout import FORWARD, TOGGLE
from gridarena.evaluator.envs.minigrid.solver import solve_first_seeds
from gridarena.evaluator.envs.outcomes import FAILURE, IGNORE_CYCLES, LAVA, LOOP, TRUNCATE_CYCLES
from gridarena.evaluator.envs.suite import Suite
from gridarena.evaluator.envs.task import Vocabulary
from gridarena.evaluator.envs.tracing import KERNEL_STEPS, REFERENCE_STEPS, limit_steps

_MAX_SUCCESSES, _MIN_SUCCESSES_WITHOUT_SOLVER = 64, 5
_MAX_DOORS = 8
_NO_ACTION = -1

_WALKABLE = (cells.EMPTY_KIND, cells.FLOOR, cells.GOAL, cells.LAVA)
_PORTABLE = {"key": cells.KEY, "ball": cells.BALL, "box": cells.BOX}
_NOUNS = {cells.WALL: "a wall", cells.DOOR: "a door", cells.KEY: "a key", cells.BALL: "a ball", cells.BOX: "a box"}
_KINDS: dict[str, int | slice] = {**_PORTABLE, "door": cells.DOOR, "object": slice(cells.DOOR, cells.BOX + 1)}
_COLOURS = ["red", "green", "blue", "purple", "yellow", "grey"]
# An object without a colour counts only as a verb's target, and not in "use the key to open the door".
_MENTION = re.compile(rf"(?:({'|'.join(_COLOURS)})|(?:go to|pick up) (?:a|the)) ({'|'.join(_KINDS)})\b")
_MOVED = "left its starting cell"
_REACHED = {f"reached the {name}": kind for name, kind in _PORTABLE.items()}
"""These events indicate progress only if successful episodes need them: the ball may be an obstacle."""

type _EventTimes = dict[str, np.ndarray]
"""For each event, the step at which it first occurs in each episode, or infinity."""


def analyze_failures(
    suite: Suite, failures: Iterable[RecordedEpisode], successes: Iterable[RecordedEpisode]
) -> FailureAnalysis | None:
    """None for a plugin's task whose image is not the agent's view."""
    budget, optimal = KERNEL_STEPS if suite.has_kernel else REFERENCE_STEPS, solve_first_seeds(suite)
    failures = limit_steps(budget, failures)
    complete_successes = (episode for episode in successes if len(episode.actions) == episode.steps)
    successes = limit_steps(budget // 4, islice(complete_successes, _MAX_SUCCESSES))
    examples = optimal + successes if optimal or len(successes) >= _MIN_SUCCESSES_WITHOUT_SOLVER else []
    steps = _replay_steps(suite, failures + examples)
    if not steps.is_agent_view:
        return None
    times, action_names = _compute_event_times(steps), list_action_names(suite)
    ordering = slice(len(failures), len(failures) + len(optimal or successes))
    milestones = _find_milestones(times, slice(len(failures), None), ordering) if examples else []
    behaviours, summaries = _classify_behaviours(steps, action_names), []
    for index, failure in enumerate(failures):
        stage, last_row = _describe_stage(times, milestones, index), steps.last_rows[index]
        if len(failure.actions) < failure.steps and steps.cycle_starts[index] < 0:
            stage = f"in its first {len(failure.actions):,} steps, {stage}"
        if failure.outcome == LAVA:
            ending: str | None = "walked into lava"
        elif failure.outcome == FAILURE:
            is_complete = steps.step[last_row] == failure.steps
            ending = f"lost by {_describe_step(steps, last_row, action_names)}" if is_complete else None
        else:
            ending = next(name for name, matches in behaviours.items() if matches[index])
        summaries.append(FailureSummary(stage, ending))
    action_sets = [frozenset(episode.actions.tolist()) for episode in optimal]
    return FailureAnalysis(summaries, frozenset.intersection(*action_sets) if optimal else frozenset())


class _Cells(NamedTuple):
    """The three channels of Minigrid's cell encoding, with one row for each step."""

    kind: np.ndarray
    colour: np.ndarray
    state: np.ndarray

    def is_door(self, state: int) -> np.ndarray:
        return (self.kind == cells.DOOR) & (self.state == state)


class _StepTable:
    """Columns with one row for each step, ordered by episode. An episode's first row is its initial state."""

    def __init__(self, columns: np.ndarray, missions: list[str], cycle_starts: np.ndarray) -> None:
        self.missions, self.cycle_starts = missions, cycle_starts
        """For each episode, a step from which it is known to be in a cycle, or -1."""
        self.episode, self.step, self.action, direction = columns[:4]
        self.first_rows = np.flatnonzero(self.step == 0)
        self.last_rows = np.append(self.first_rows[1:], len(self.step)) - 1
        previous = np.arange(len(self.step)) - (self.step > 0)
        self.front, self.carried = _Cells(*columns[4:7]), _Cells(*columns[7:])
        self.previous_front, self.previous_carried = _Cells(*columns[4:7, previous]), _Cells(*columns[7:, previous])

        self.turned = direction != direction[previous]
        was_walkable = np.isin(self.previous_front.kind, _WALKABLE) | self.previous_front.is_door(cells.OPEN)
        self.walked = (self.action == FORWARD) & was_walkable
        self.blocked = (self.action == FORWARD) & ~was_walkable
        is_carrying = self.carried.kind != cells.EMPTY_KIND
        self.picked_up, self.dropped = is_carrying & ~is_carrying[previous], is_carrying[previous] & ~is_carrying
        stayed = ~self.turned & ~self.walked
        self.unlocked = stayed & self.previous_front.is_door(cells.LOCKED) & self.front.is_door(cells.OPEN)
        self.opened = stayed & self.previous_front.is_door(cells.CLOSED) & self.front.is_door(cells.OPEN)
        self.closed = stayed & self.previous_front.is_door(cells.OPEN) & self.front.is_door(cells.CLOSED)
        self.opened_box = stayed & (self.action == TOGGLE) & (self.previous_front.kind == cells.BOX)

    @property
    def is_agent_view(self) -> bool:
        """Pixels, or an image of the whole grid, have other values at the position of the carried object."""
        return bool(np.isin(self.carried.kind[self.first_rows], (cells.EMPTY_KIND, *_PORTABLE.values())).all())


def _replay_steps(suite: Suite, episodes: Sequence[RecordedEpisode]) -> _StepTable:
    vocabulary, blocks, batch_size = Vocabulary(), [], suite.family.get_max_batch_size(suite)
    missions, cycle_starts = np.empty(len(episodes), int), np.full(len(episodes), -1)
    is_cyclic = np.array([episode.outcome == LOOP for episode in episodes])
    # One period of a cycle contains all its events.
    for cycle_mode, mask in ((TRUNCATE_CYCLES, is_cyclic), (IGNORE_CYCLES, ~is_cyclic)):
        for offset in range(0, mask.sum(), batch_size):
            batch = np.flatnonzero(mask)[offset : offset + batch_size]
            env = suite.make_env(np.array([episodes[i].seed_index for i in batch]), vocabulary, None, cycle_mode)
            images, directions, missions[batch] = env.reset()
            blocks.append(_extract_columns(batch, 0, _NO_ACTION, images, directions))
            for actions, slots, (images, directions, _) in replay_actions(env, [episodes[i].actions for i in batch]):
                blocks.append(_extract_columns(batch[slots], env.step_count, actions, images, directions))
            cycle_starts[batch] = np.where(env.cycles[:, 1], env.cycles[:, 0], -1)
    columns = np.concatenate(blocks, axis=1)
    columns = columns.take(columns[0].argsort(kind="stable"), 1)
    return _StepTable(columns, [vocabulary.texts[code] for code in missions], cycle_starts)


def _extract_columns(
    episodes: np.ndarray, step: int, actions: np.ndarray | int, images: np.ndarray, directions: np.ndarray
) -> np.ndarray:
    """The agent is at the centre of its view's last row, where the image shows the carried object."""
    block, centre = np.empty((10, len(episodes)), np.int16), images.shape[1] // 2
    block[0], block[1], block[2], block[3] = episodes, step, actions, directions
    block[4:] = images[:, centre, -2:].reshape(len(episodes), 6).T
    return block


def _compute_event_times(steps: _StepTable) -> _EventTimes:
    """The events are ordered by the progress that they indicate."""
    front, carried = steps.front, steps.carried
    events = {_MOVED: steps.walked}
    events |= {name: front.kind == kind for name, kind in _REACHED.items()}
    events["reached a closed door"] = front.is_door(cells.CLOSED)
    events["opened a box"] = steps.opened_box
    events |= {f"picked up the {name}": steps.picked_up & (carried.kind == kind) for name, kind in _PORTABLE.items()}
    for name, kind in _PORTABLE.items():
        events[f"put down the {name}"] = steps.dropped & (steps.previous_carried.kind == kind)
    has_key = (carried.kind == cells.KEY) & (carried.colour == front.colour)
    events["brought the key to its door"] = front.is_door(cells.LOCKED) & has_key
    events |= {"unlocked the door": steps.unlocked, "opened a door": steps.opened}
    events["went through a door"] = steps.walked & (steps.previous_front.kind == cells.DOOR)
    open_counts = (steps.opened.astype(np.int32) - steps.closed).cumsum()
    open_counts -= open_counts[steps.first_rows][steps.episode]
    events |= {f"opened {count} doors": open_counts >= count for count in range(2, _MAX_DOORS + 1)}
    events["reached the mission's object"] = _is_mentioned(steps, front)
    events["picked up the mission's object"] = steps.picked_up & _is_mentioned(steps, carried)
    events["reached the goal"] = front.kind == cells.GOAL
    return {
        name: np.minimum.reduceat(np.where(mask, steps.step, np.float32("inf")), steps.first_rows)
        for name, mask in events.items()
    }


def _is_mentioned(steps: _StepTable, objects: _Cells) -> np.ndarray:
    table = np.zeros((len(steps.missions), 256, len(_COLOURS) + 1), bool)
    for episode, mission in enumerate(steps.missions):
        for colour, name in _MENTION.findall(mission):
            table[episode, _KINDS[name], _COLOURS.index(colour) if colour else slice(None)] = True
    return table[steps.episode, objects.kind, np.minimum(objects.colour, len(_COLOURS))]


def _find_milestones(times: _EventTimes, successes: slice, ordering: slice) -> list[str]:
    """Return the events that occur in all `successes`, sorted by their mean time in the episodes of `ordering`."""
    common: dict[bytes, str] = {}
    for name, steps in times.items():
        # Events that always coincide are merged, such as reaching the ball and reaching the mission's object.
        if name != _MOVED and np.isfinite(steps[successes]).all():
            common.setdefault(steps[successes].tobytes(), name)
    return sorted(common.values(), key=lambda name: times[name][ordering].mean())


def _describe_stage(times: _EventTimes, milestones: list[str], episode: int) -> str:
    """Name the first milestone that the episode missed or, without milestones, its most advanced event."""
    candidates = milestones or (name for name in times if name not in _REACHED)
    reached = [name for name in candidates if times[name].item(episode) < np.inf]
    for previous, milestone in zip([None, *milestones], milestones, strict=False):
        if milestone not in reached:
            return f"{previous}, but never {milestone}" if previous else f"never {milestone}"
    return f"{reached[-1]}, but did not win" if reached else f"never {_MOVED}"


def _describe_step(steps: _StepTable, row: int, action_names: list[str]) -> str:
    noun = _NOUNS.get(int(steps.previous_front.kind[row]), "an object")
    effects = {
        f"picking up {noun}": steps.picked_up[row],
        "putting down what it carried": steps.dropped[row],
        f"walking into {noun}": steps.blocked[row],
        "a step forward": steps.walked[row],
        f"opening {noun}": steps.opened[row] or steps.unlocked[row] or steps.opened_box[row],
    }
    return next((name for name, occurred in effects.items() if occurred), f"choosing {action_names[steps.action[row]]}")


def _classify_behaviours(steps: _StepTable, action_names: list[str]) -> dict[str, np.ndarray]:
    """For each behaviour, in order of precedence, the episodes that show it in their cycle or their second half."""
    is_cyclic = steps.cycle_starts >= 0
    is_late = steps.step > np.where(is_cyclic, steps.cycle_starts, steps.step[steps.last_rows] // 2)[steps.episode]

    def has_any(mask: np.ndarray) -> np.ndarray:
        return np.logical_or.reduceat(is_late & mask, steps.first_rows)

    def has_only(mask: np.ndarray) -> np.ndarray:
        return ~has_any(~mask)

    behaviours = {
        "kept walking in a circle": is_cyclic & has_any(steps.walked),
        "kept walking about": has_any(steps.walked),
        "kept picking something up and putting it down": has_any(steps.picked_up) & has_any(steps.dropped),
        "kept opening and shutting a door": has_any(steps.opened) & has_any(steps.closed),
        "kept turning on the spot": has_only(steps.turned),
    }
    for kind, noun in _NOUNS.items():
        behaviours[f"kept walking into {noun}"] = has_only(steps.blocked & (steps.front.kind == kind))
    for action, name in enumerate(action_names):
        behaviours[f"kept choosing {name}, to no effect"] = has_only(steps.action == action)
    return behaviours | {"stayed on one cell": np.ones(len(is_cyclic), bool)}
