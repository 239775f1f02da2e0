"""Exports an agent in the caller's process as one data file."""
