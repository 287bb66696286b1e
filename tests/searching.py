"""Searches for what should have been forgotten."""

import subprocess
from pathlib import Path

from tests.postgres import run


def files_with(marker, *folders):
    """In another process, since closing a database's file here would drop SQLite's locks on it."""
    command = ["grep", "-rlaF", "-D", "skip", "--", marker, *folders]
    found = subprocess.run(command, capture_output=True, text=True, check=False)
    assert found.returncode in (0, 1), found.stderr
    return sorted(map(Path, found.stdout.splitlines()))


def tables_with(marker, url):
    found = []
    for (table,) in run(url, "SELECT tablename FROM pg_tables WHERE schemaname = 'midturn'"):
        rows = run(url, f"SELECT * FROM midturn.{table}")
        if marker in repr(rows):
            found.append(table)
    return sorted(found)
