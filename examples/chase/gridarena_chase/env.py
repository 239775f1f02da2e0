"""A room with an agent, a target and an enemy that moves."""

from gymnasium.spaces import Discrete
from minigrid.core.grid import Grid
from minigrid.core.mission import MissionSpace
from minigrid.core.world_object import Ball, Goal
from minigrid.minigrid_env import MiniGridEnv

MISSION = "reach the green square before the red ball reaches you"


class Enemy(Ball):
    def can_pickup(self):
        return False


class Chase(MiniGridEnv):
    """After each of the agent's actions, the enemy takes a step with the probability `speed`.

    All randomness comes from `self.np_random`, so that a seed fixes the whole episode.
    """

    def __init__(self, size=6, speed=0.5, max_steps=50, **kwargs):
        super().__init__(MissionSpace(lambda: MISSION), size, max_steps=max_steps, see_through_walls=True, **kwargs)
        self.action_space = Discrete(3)  # Left, right and forward.
        self.speed = speed

    def _gen_grid(self, width, height):
        self.grid = Grid(width, height)
        self.grid.wall_rect(0, 0, width, height)
        self.put_obj(Goal(), width - 2, height - 2)
        self.place_agent()
        self.enemy = Enemy("red")
        self.place_obj(self.enemy, reject_fn=lambda env, position: _get_distance(position, env.agent_pos) < 2)
        self.mission = MISSION

    def step(self, action):
        observation, reward, terminated, truncated, info = super().step(action)
        if not terminated and self.np_random.random() < self.speed:
            terminated = self._move_enemy()
            observation = self.gen_obs()
        return observation, reward, terminated, truncated, info

    def select_enemy_position(self, free_positions):
        return free_positions[self.np_random.integers(len(free_positions))]

    def _move_enemy(self):
        """Move it to a free neighbouring cell, and say whether the agent stood there."""
        x, y = self.enemy.cur_pos
        free = [
            position
            for position in ((x - 1, y), (x + 1, y), (x, y - 1), (x, y + 1))
            if self.grid.get(*position) is None
        ]
        position = self.select_enemy_position(free)
        self.grid.set(x, y, None)
        self.put_obj(self.enemy, *position)
        return position == tuple(self.agent_pos)


def _get_distance(position, other):
    return abs(position[0] - other[0]) + abs(position[1] - other[1])
