import pytest

from harness.workspaces.worktrees import Worktrees
from tests.workspaces.repos import make_repository


@pytest.fixture
def repo(tmp_path):
    return make_repository(tmp_path / "repo")


@pytest.fixture
def worktrees(tmp_path):
    return Worktrees(tmp_path / "worktrees")
