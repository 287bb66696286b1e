import pytest

from tests.rig import codex_on, loop_on


@pytest.fixture(params=[codex_on, loop_on], ids=["codex", "loop"])
def runtime(request):
    return request.param
