"""Runs a policy on a suite of episodes."""
