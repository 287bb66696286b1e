"""Says what SQLite's and the system's failures mean for the user. The remedy follows a `; `."""

import json
import sqlite3

import msgspec

from harness.errors import StoreError

_BAD_CALLS = (sqlite3.ProgrammingError, UnicodeEncodeError, OverflowError)
"""The store was closed, or given what it cannot hold. Nothing is wrong with the file."""

FAILURES = (sqlite3.Error, OSError, msgspec.MsgspecError, json.JSONDecodeError, *_BAD_CALLS)


def explain(error: Exception, place: object) -> StoreError:
    if is_locked(error):
        return StoreError(f"another program holds the write lock of {place}; end that program")
    if isinstance(error, sqlite3.OperationalError | OSError):
        return StoreError(f"cannot use {place}: {error}; check its disk and permissions")
    if isinstance(error, _BAD_CALLS):
        return StoreError(f"{place} cannot take the call: {error}")
    return corrupt(place, error)


def corrupt(place: object, why: object) -> StoreError:
    return StoreError(
        f"{place} is corrupt ({why}); restore a backup, or move it away to start anew"
    )


def is_locked(error: Exception) -> bool:
    return getattr(error, "sqlite_errorname", "").startswith("SQLITE_BUSY")
