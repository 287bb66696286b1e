import os

import pytest
from hypothesis import settings

from tests.watching import codex_on, loop_on

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@pytest.fixture(params=[codex_on, loop_on], ids=["codex", "loop"])
def runtime(request):
    return request.param


@pytest.fixture(scope="session", autouse=True)
def codex_under_test():
    """`MIDTURN_TEST_CODEX=PATH pytest` runs the suite on another build of Codex."""
    with pytest.MonkeyPatch.context() as patch:
        if binary := os.environ.get("MIDTURN_TEST_CODEX"):
            patch.setattr("codex_cli_bin.bundled_codex_path", lambda: binary)
        yield
