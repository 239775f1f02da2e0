"""Minigrid's and BabyAI's tasks."""
