"""Alembic's entry point. The caller owns the connection and its transaction."""

from alembic import context

given = context.config.attributes
context.configure(given["connection"], version_table=given["version_table"])
context.run_migrations()
