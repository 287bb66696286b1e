from functools import partial

import pytest

from tests.console.browser import SIZES, chromium, open_console


@pytest.fixture(scope="module")
def anyio_backend():
    """uvicorn and playwright run on asyncio alone."""
    return "asyncio"


@pytest.fixture(scope="module")
async def browser(anyio_backend):
    async with chromium() as launched:
        yield launched


@pytest.fixture(params=SIZES)
def console(browser, request):
    """Opens the console. Its test runs at each size."""
    return partial(open_console, browser, size=request.param)


@pytest.fixture
def desktop(browser):
    """For a test that is slow to set up. It goes through the sizes with `audit_each_size`."""
    return partial(open_console, browser, size="desktop")
