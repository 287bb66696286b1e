"""The store on PostgreSQL. Only those who name one import it, and psycopg with it."""

from harness.store.postgres.store import open_store

__all__ = ["open_store"]
