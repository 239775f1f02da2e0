"""User accounts and authentication. This layer imports nothing from `courses`."""
