"""Puts what 0.2.0 stored back in place, for any test that needs it."""

import fcntl
import json
import os
import shutil
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from tests.postgres import run

RELEASE = Path(__file__).parent / "0.2.0"
PLACE = Path("/tmp/midturn-0.2.0")
"""A store names files and worktrees by their absolute paths, so they go back where they were."""


def read_by_release(name):
    """What 0.2.0 itself read from that store, just before it ended."""
    return json.loads((RELEASE / "state" / f"{name}.json").read_bytes())


def restore_dump(url):
    """Fill an empty database with schema 1. Its two hosts are dead, and their leases are over."""
    run(url, (RELEASE / "state" / "postgres.sql").read_bytes())
    run(url, "UPDATE midturn.clock SET set_at = now() - interval '1 minute'")


@contextmanager
def unpacked(name):
    """Gives `PLACE`, a minute after it was packed: what is kept by age must not age in here."""
    real_time = time.time
    age_s = real_time() - read_by_release(name)["events"][-1]["at"]
    lock = os.open(f"{PLACE}.lock", os.O_RDONLY | os.O_CREAT, 0o644)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Tests in other processes need the same place.
        shutil.rmtree(PLACE, ignore_errors=True)
        PLACE.mkdir(mode=0o700)
        # Newer Pythons warn unless `tarfile` is given a filter, and Debian 12's takes none.
        archive = RELEASE / "state" / f"{name}.tar.gz"
        subprocess.run(["tar", "--no-same-owner", "-xzf", archive, "-C", PLACE], check=True)
        with mock.patch("time.time", lambda: real_time() - age_s + 60):
            yield PLACE
    finally:
        shutil.rmtree(PLACE, ignore_errors=True)
        os.close(lock)


def kept(new, old):
    """The JSON value `new`, without the fields that were added since `old`."""
    if isinstance(new, dict) and isinstance(old, dict):
        return {key: kept(new[key], old[key]) for key in old if key in new}
    if isinstance(new, list) and isinstance(old, list) and len(new) == len(old):
        return [kept(*pair) for pair in zip(new, old, strict=True)]
    return new
