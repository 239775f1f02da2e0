"""Challenges, their submissions, and the access rules for both."""
