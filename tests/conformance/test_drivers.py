"""The drivers for other clients. `python -m tests.conformance.test_drivers` prints their table."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import anyio
import pytest

from harness.conformance import check_client
from harness.conformance.client.checks import CHECKS
from harness.conformance.client.driver import driver_command
from tests.agents import Agents

ROOT = Path(__file__).parents[2]
PAGE = ROOT / "docs/reference/client-results.md"
EXAMPLE = ROOT / "examples/driver.mjs"


def codex_acp():
    agents = Agents()
    return shlex.join(["acp", "env", f"PATH={agents.path}", agents.program("codex-acp")])


def published():
    """The manual's table: by each client's name, the result of each check."""
    first_section = PAGE.read_text().partition("\n## ")[0]
    rows = re.findall(r"^\| [^-].*", first_section, re.MULTILINE)
    cells = [[cell.strip(" `*") for cell in row.split("|")[1:-1]] for row in rows]
    ids, *columns = zip(*cells, strict=True)
    return {column[0]: dict(zip(ids[1:], column[1:], strict=True)) for column in columns}


def judged(client, *only):
    report = anyio.run(lambda: check_client(client, only=only))
    return report.subject, {result.id: result.status.value for result in report.results}, report


@pytest.mark.slow
def test_the_sdk_gets_its_published_results_on_a_check_of_each_kind():
    """`.ci/run` runs all the checks on it."""
    some = "steer.once", "steer.late", "stop.early", "approval", "crash"
    name, results, report = judged("openai-codex", *(f"client.{each}" for each in some))
    assert results.items() <= published()[name].items(), str(report)
    assert "the turn wrote a file after the stop" in report.failures[0].detail


def test_the_table_has_every_check_and_agrees_with_the_sdks_baseline():
    midturn, sdk, _ = published().values()
    assert midturn == {check.id: "passed" for check in CHECKS}
    baseline = re.findall(r"^client\S+", (ROOT / ".ci/openai-codex.baseline").read_text(), re.M)
    assert baseline == [id for id, status in sdk.items() if status == "failed"]


def test_without_the_sdk_its_driver_says_what_to_install(tmp_path):
    (tmp_path / "openai_codex.py").write_text("raise ImportError")
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run(driver_command("openai-codex"), env=env, input=b"", capture_output=True)
    assert (done.returncode, b"pip install openai-codex" in done.stderr) == (1, True)


def test_each_driver_is_under_a_hundred_lines():
    drivers = [EXAMPLE, *ROOT.glob("harness/conformance/client/drivers/*.py")]
    assert [path.name for path in drivers if len(path.read_text().splitlines()) >= 100] == []


@pytest.mark.agents
@pytest.mark.timeout(600)
def test_codex_acp_gets_its_published_results():
    name, results, report = judged(codex_acp())
    assert results == published()[name], str(report)


@pytest.mark.agents
@pytest.mark.timeout(600)
def test_the_example_in_javascript_passes_all_that_it_claims(monkeypatch):
    monkeypatch.setenv("PATH", Agents().path)
    _, results, report = judged(shlex.join(["node", str(EXAMPLE)]))
    unclaimed = "reply.subagent", "stop.goal", "stop.subagent", "crash.resume"
    others = {id: status for id, status in results.items() if status != "passed"}
    assert others == {f"client.{each}": "unsupported" for each in unclaimed}, str(report)


if __name__ == "__main__":
    names, columns, reports = zip(
        *map(judged, ["midturn", "openai-codex", codex_acp()]), strict=True
    )
    print(*reports, sep="\n", file=sys.stderr)
    print("| Check |", " | ".join(names), "|\n| --- | --- | --- | --- |")
    for check in CHECKS:
        row = " | ".join(column[check.id] for column in columns)
        print(f"| `{check.id}` | {row.replace('failed', '**failed**')} |")
