"""The store on SQLite. Without a state directory the same tables live in memory."""

from harness.store.sqlite.directory import FILE_NAME, check_directory
from harness.store.sqlite.store import SqliteStore, open_store

__all__ = ["FILE_NAME", "SqliteStore", "check_directory", "open_store"]
