"""Persistence: the database, uploaded files and stored suites, and the notifications that follow a commit."""
