"""Explores the reference Minigrid by sampling subgoals, so that episodes reach rules that random actions do not."""

import random
from collections import deque

from minigrid.core.actions import Actions

DIRECTIONS = [(1, 0), (0, 1), (-1, 0), (0, -1)]


def explore(env, seed):
    """Yield actions indefinitely. The probability of random actions differs between episodes."""
    rng = random.Random(seed)
    noise = rng.choice([0, 0, 0.05, 0.3, 1])
    if rng.random() < 0.1:
        # Turning terminates no task, so these episodes time out.
        while True:
            yield rng.choice([Actions.left, Actions.right])
    while True:
        if rng.random() < noise:
            yield from rng.choices(range(7), k=8)
        else:
            yield from _plan_subgoal(env, rng)


def _plan_subgoal(env, rng):
    routes = _find_routes(env)
    subgoals = [(position, *_rate_subgoal(env, env.grid.get(*position), rng)) for position in routes]
    position, _, action = rng.choices(subgoals, [weight for _, weight, _ in subgoals])[0]
    return [*routes[position], action]


def _rate_subgoal(env, cell, rng):
    carried = env.carrying
    if cell is None or cell.type == "floor":
        return (0.05, Actions.drop) if carried else (0.02, Actions.forward)
    if cell.type in ("goal", "lava"):
        return 20 if cell.type == "goal" else 2, Actions.forward
    if cell.type == "wall":
        return 0.002, rng.choice([Actions.forward, Actions.done])
    if env.mission.startswith("go to"):
        return 2, rng.choice([Actions.done] * 4 + [Actions.toggle, Actions.pickup])
    if cell.type == "door":
        has_key = carried and carried.type == "key" and carried.color == cell.color
        return 0.05 if cell.is_open else 0.1 if cell.is_locked and not has_key else 50, Actions.toggle
    action = Actions.toggle if cell.type == "box" and rng.random() < 0.6 else Actions.pickup
    return 0.1 if carried else 10 if cell is getattr(env, "obj", None) else 2, action


def _find_routes(env):
    """For each cell that the agent can face, return the actions that lead there."""
    start = (*map(int, env.agent_pos), int(env.agent_dir))
    paths, queue, routes = {start: ()}, deque([start]), {}
    while queue:
        x, y, direction = pose = queue.popleft()
        front = (x + DIRECTIONS[direction][0], y + DIRECTIONS[direction][1])
        routes.setdefault(front, paths[pose])
        cell = env.grid.get(*front)
        moves = {Actions.left: (x, y, (direction - 1) % 4), Actions.right: (x, y, (direction + 1) % 4)}
        if cell is None or (cell.can_overlap() and cell.type not in ("goal", "lava")):
            moves[Actions.forward] = (*front, direction)
        for action, next_pose in moves.items():
            if next_pose not in paths:
                paths[next_pose] = (*paths[pose], action)
                queue.append(next_pose)
    return routes
