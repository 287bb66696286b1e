import pytest


@pytest.fixture
def anyio_backend():
    """The command line runs on asyncio alone."""
    return "asyncio"
