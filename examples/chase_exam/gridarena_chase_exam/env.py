"""Chase with an enemy that pursues the agent."""

from gridarena_chase.env import Chase


class ChasePursuit(Chase):
    def select_enemy_position(self, free_positions):
        x, y = self.agent_pos
        return min(free_positions, key=lambda position: abs(position[0] - x) + abs(position[1] - y))
