import anyio
import pytest

from harness.conformance.under_test import Target
from protocol import find_codex
from protocol.strict import generate_schema


@pytest.fixture(scope="session")
def target(codex_under_test):
    return Target(find_codex(), anyio.run(generate_schema))
