"""At six descriptors a thread, 30 sessions do not fit under a limit of 192."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("hard", [0, 192], ids=["raised", "unloaded"])
def test_more_sessions_than_fit_under_the_limit_are_all_answered(hard):
    command = [sys.executable, "-m", "tests.trials.descriptors", "--sessions=30", "--soft=192"]
    done = subprocess.run(
        [*command, f"--hard={hard}"], cwd=Path(__file__).parents[3], capture_output=True, text=True
    )
    expected = "{'answered': 30} in 30 prompts; then ['Hi from 0.', 'Again.']\n"
    assert done.stdout == expected, done.stderr
