"""Alembic runs this on the connection that the server hands it, already locked and in a transaction."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], render_as_batch=True)
context.run_migrations()
