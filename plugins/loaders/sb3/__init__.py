"""Loaders for Stable-Baselines3 models, from a zip or in memory."""
