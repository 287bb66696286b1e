import os

import pytest


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for name in [*os.environ]:
        if name.startswith(("MIDTURN_", "OPENAI_")):
            monkeypatch.delenv(name)


@pytest.fixture
def write(tmp_path):
    def write(content, name="midturn.toml"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write
