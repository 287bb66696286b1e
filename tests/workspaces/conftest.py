import pytest

from harness.intake import chat_commands
from harness.workspaces.worktrees import Worktrees
from tests.workspaces.repos import make_repository


@pytest.fixture
def repo(tmp_path):
    return make_repository(tmp_path / "repo")


@pytest.fixture
def worktrees(tmp_path):
    return Worktrees(tmp_path / "worktrees")


@pytest.fixture(autouse=True)
def patient_commands(monkeypatch):
    """A chat command's reply has its result, however busy the machine is."""
    monkeypatch.setattr(chat_commands, "_JOB_WAIT_S", 60)
    monkeypatch.setattr(chat_commands, "_GIT_WAIT_S", 60)
