"""The manual's table of runtimes says what the conformance suite finds."""

import re
from pathlib import Path

import pytest

from harness.conformance import Status, check_runtime, runtime, suite
from tests.agents import MAKERS
from tests.watching import WAIT_S, codex_on, loop_on

PAGE = (Path(__file__).parents[3] / "docs/reference/runtimes.md").read_text()
COLUMNS = {"codex": codex_on, "loop": loop_on, **MAKERS}


def table():
    """For each check, what each runtime's column says."""
    lines = PAGE.partition("## What each can do")[2].partition("\n## ")[0].splitlines()
    rows = [line.strip("| ").split(" | ") for line in lines if line.startswith("|")]
    assert [name.strip("`").lower() for name in rows[0][2:]] == list(COLUMNS)
    return {
        f"runtime.{name}": dict(zip(COLUMNS, row[2:], strict=True))
        for row in rows[2:]
        for name in re.findall("`(.+?)`", row[1])
    }


def test_the_table_has_every_check():
    assert set(table()) == {check.id for check in runtime.checks}
    assert {word for row in table().values() for word in row.values()} == {"yes", "no"}


@pytest.mark.agents
@pytest.mark.anyio
@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", COLUMNS)
async def test_a_column_is_what_the_suite_finds(name, monkeypatch):
    monkeypatch.setattr(suite, "JOBS", 2)
    for word, status in {"no": Status.FAILED, "yes": Status.PASSED}.items():
        checks = [id for id, row in table().items() if row[name] == word]
        if word == "yes":
            monkeypatch.setattr(runtime, "WAIT_S", WAIT_S)  # For a busy machine.
        if checks:
            report = await check_runtime(COLUMNS[name], only=checks)
            assert {result.status for result in report.results} == {status}, str(report)
