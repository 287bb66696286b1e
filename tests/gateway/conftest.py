import pytest


@pytest.fixture
def anyio_backend():
    """uvicorn and playwright run on asyncio alone."""
    return "asyncio"
