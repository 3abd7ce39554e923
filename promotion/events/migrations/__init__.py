"""Alembic migrations of the event store. They run when a store is opened."""
