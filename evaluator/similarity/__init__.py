"""Finds copies among agents by their outputs on secret probe observations."""
