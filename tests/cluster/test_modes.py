"""The tests of the modes and of the way in, each run again with PostgreSQL as the store."""

import functools

import pytest

from harness import Harness
from tests.sessions.test_modes import *  # noqa: F403

pytestmark = [pytest.mark.anyio, pytest.mark.postgres]


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def on_postgres(database, monkeypatch):
    monkeypatch.setattr("tests.watching.Harness", functools.partial(Harness, store=database))
