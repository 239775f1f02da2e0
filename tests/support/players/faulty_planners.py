"""An agent that plans its way through Minigrid's tasks on the full view, and faults to inject into it."""

from collections import deque
from functools import cache

import numpy as np
from minigrid.core.actions import Actions
from minigrid.core.constants import COLOR_TO_IDX, DIR_TO_VEC, OBJECT_TO_IDX

import gridarena

EMPTY, DOOR, KEY, BALL, BOX, GOAL, LAVA, AGENT = map(
    OBJECT_TO_IDX.get, ("empty", "door", "key", "ball", "box", "goal", "lava", "agent")
)
STEPS = [tuple(step.tolist()) for step in DIR_TO_VEC]


class GridState:
    def __init__(self, image, mission):
        self.image, self.mission = image, mission
        self.kinds, self.colours, self.states = image.transpose(2, 0, 1)
        x, y = np.argwhere(self.kinds == AGENT)[0].tolist()
        self.pose = (x, y, int(self.states[x, y]))
        self.ahead = tuple(image[x + STEPS[self.pose[2]][0], y + STEPS[self.pose[2]][1]].tolist())
        self.is_locked = bool(((self.kinds == DOOR) & (self.states == 2)).any())
        self.has_key = not (self.kinds == KEY).any()

    def find_path(self, targets, last, avoids_lava=True):
        """The fewest actions that face one of these cells, and then `last`."""
        is_free = np.isin(self.kinds, [EMPTY, AGENT] + [LAVA] * (not avoids_lava))
        is_free |= (self.kinds == DOOR) & (self.states == 0)
        paths, queue = {self.pose: []}, deque([self.pose])
        while queue:
            x, y, direction = pose = queue.popleft()
            next_cell = (x + STEPS[direction][0], y + STEPS[direction][1])
            if targets[next_cell]:
                return [*paths[pose], last]
            moves = {Actions.forward: (*next_cell, direction)} if is_free[next_cell] else {}
            moves |= {Actions.left: (x, y, (direction - 1) % 4), Actions.right: (x, y, (direction + 1) % 4)}
            for action, reached in moves.items():
                if reached not in paths:
                    paths[reached] = [*paths[pose], action]
                    queue.append(reached)
        return None


def plan_action(scene):
    """Wins DoorKey, MultiRoom and the lava tasks."""
    if scene.is_locked and not scene.has_key:
        return scene.find_path(scene.kinds == KEY, Actions.pickup)[0]
    doors = (scene.kinds == DOOR) & (scene.states > 0)
    return (scene.find_path(scene.kinds == GOAL, Actions.forward) or scene.find_path(doors, Actions.toggle))[0]


def replace_action(meant, taken):
    return lambda scene: taken if plan_action(scene) == meant else plan_action(scene)


def override_action(condition, action):
    return lambda scene: action if condition(scene) else plan_action(scene)


def drop_key(scene):
    return Actions.drop if scene.has_key else plan_action(scene)


def ignore_lava(scene):
    return scene.find_path(scene.kinds == GOAL, Actions.forward, avoids_lava=False)[0]


def make_fetch_rule(reads_mission):
    def act(scene):
        is_target = np.isin(scene.kinds, [KEY, BALL, BOX])
        if reads_mission:
            colour, object_type = scene.mission.split()[-2:]
            is_target = (scene.kinds == OBJECT_TO_IDX[object_type]) & (scene.colours == COLOR_TO_IDX[colour])
        return (scene.find_path(is_target, Actions.pickup) or [Actions.left])[0]

    return act


class Planner(gridarena.Policy):
    """Scores the action that `rule` gives with 1. With `is_memoizable`, cycle detection ends its loops."""

    conventions = (gridarena.Options(view="full"),)

    def __init__(self, rule, is_memoizable=True):
        self.deterministic = self.memoryless = is_memoizable

        @cache
        def get_action(image, shape, mission):
            return rule(GridState(np.frombuffer(image, np.uint8).reshape(shape), mission))

        self.get_action = get_action

    def act(self, batch):
        rows = zip(batch.image, batch.mission, strict=True)
        return np.eye(7)[[self.get_action(image.tobytes(), image.shape, mission) for image, mission in rows]]


def evaluate_planner(rule, env="MiniGrid-DoorKey-6x6-v0", seeds=range(30), is_memoizable=True, **settings):
    return gridarena.evaluate(Planner(rule, is_memoizable), env, seeds, **settings)
