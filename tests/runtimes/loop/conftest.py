import pytest
import respx

from tests.runtimes.loop.wire import URL


@pytest.fixture
def route():
    with respx.mock(assert_all_called=False) as router:
        yield router.post(url__regex=rf"{URL}/(responses|chat/completions)$")
