"""Preprocessing: how observations become the input of a network, and its output an action."""
