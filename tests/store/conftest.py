"""The stores that test_contract.py and test_posts.py hold to the contract."""

import functools

import pytest

from harness.store import postgres
from harness.store.sqlite import open_store


@pytest.fixture(params=["memory", "file", pytest.param("postgres", marks=pytest.mark.postgres)])
def open_it(request, tmp_path):
    """Opens the store. If that is durable, it is the same one each time."""
    if request.param == "postgres":
        return functools.partial(postgres.open_store, request.getfixturevalue("database"))
    return functools.partial(open_store, {"memory": None, "file": tmp_path}[request.param])


@pytest.fixture
async def store(open_it):
    async with open_it() as opened:
        yield opened
