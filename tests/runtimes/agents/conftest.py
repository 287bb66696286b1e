import pytest

from tests.agents import MAKERS


@pytest.fixture
def anyio_backend():
    """Each test starts several programs, so only one test runs on trio as well."""
    return "asyncio"


@pytest.fixture(params=MAKERS)
def agent_name(request):
    return request.param
