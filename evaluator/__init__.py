"""Runs agents on fixed seeds, and scores them."""
