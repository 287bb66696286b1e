"""`midturn conformance --client`: its reports, and drivers that misbehave."""

import json
import signal
import subprocess
import sys
import time
import uuid
from xml.etree import ElementTree

import msgspec
import pytest

from harness.cli import conformance, replay
from harness.conformance import Report, Status
from harness.conformance.client.run import introduce, run_check
from harness.conformance.client.under_test import Target
from harness.errors import ConfigError
from protocol import find_codex
from protocol.processes import marked
from tests.conformance.cli import invoke, script
from tests.conformance.test_clients import BY_ID, advice_of, reference

pytestmark = pytest.mark.slow

READY = """echo '{"type": "ready", "version": 1, "name": "sh"}'"""


@pytest.fixture(autouse=True)
def no_process_is_left(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mark = uuid.uuid4().hex
    monkeypatch.setenv("STARTED_BY_TEST", mark)
    yield
    assert [each.arguments for each in marked([f"STARTED_BY_TEST={mark}"])] == []


def test_a_failure_has_advice_and_a_cassette_and_the_unsupported_stand_apart(tmp_path):
    client = "--client", reference("steers-twice", "modest")
    only = "--only", "client.steer.once", "--only", "client.crash", "--only", "*.unknown"
    run = invoke(conformance.command, *client, *only, "--json", "r.json", "--junit", "r.xml")
    assert run.exit_code == 1
    assert advice_of(BY_ID["client.steer.once"]) in run.stdout
    assert "unsupported client.crash.resume: It does not restart Codex." in run.stdout
    assert "reference 1: 1 passed, 1 failed, 2 not supported in" in run.stdout
    assert "ifferences from" not in run.stdout

    report = msgspec.json.decode((tmp_path / "r.json").read_text(), type=Report)
    assert [each.status for each in report.results] == ["passed", "failed", *["unsupported"] * 2]
    suite = ElementTree.parse(tmp_path / "r.xml").find("testsuite")
    assert [suite.get(name) for name in ("tests", "failures", "skipped")] == ["4", "1", "2"]
    drawn = invoke(replay.command, report.failures[0].cassette)
    assert (drawn.exit_code, drawn.stdout.count("turn/steer") >= 2) == (0, True)

    (tmp_path / "known").write_text("client.steer.once\nclient.crash.resume\n")
    run = invoke(conformance.command, *client, *only, "--baseline", "known", "--json", "-")
    assert (run.exit_code, json.loads(run.stdout)["ok"]) == (0, True)
    assert "1 known to fail" in run.stderr
    assert "no longer fails" not in run.stderr + run.stdout


def test_the_list_needs_no_driver():
    run = invoke(conformance.command, "--client", "nothing", "--list")
    assert [line.split()[0] for line in run.stdout.splitlines()] == list(BY_ID)


@pytest.mark.parametrize(
    ("client", "driver", "cause"),
    [
        ("", "", "name a client: give "),
        ("node 'a", "", "No closing quotation"),
        ("midtrun", "", "cannot run midtrun: No such file or directory; give "),
        ("./d", "echo 'no module x' >&2; exit 3", "status 3; its stderr ends with: no module x"),
        ("./d", "echo Starting", "printed 'Starting', which is not in version 1"),
        ("./d", READY.replace("1", "2"), "`$.version`"),
        ("./d", """echo '{"type": "stopped", "session": "a"}'""", "`ready` comes first"),
        ("./d", READY.replace("}", ', "unsupported": {"crash": ""}}'), "no check matches 'crash'"),
    ],
)
def test_a_driver_that_cannot_start_ends_the_run_with_the_cause(tmp_path, client, driver, cause):
    script(tmp_path / "d", f"{driver}\ncat >/dev/null")
    run = invoke(conformance.command, "--client", client)
    assert (run.exit_code, run.stdout) == (2, "")
    assert cause in run.stderr


def test_neither_a_long_line_nor_codexs_warning_hides_a_drivers_error(tmp_path):
    log = "echo SyntaxError; printf '%03000d\\n' 0; codex --version >/dev/null"
    warning = "echo 'WARNING: proceeding, even though we could not create PATH aliases'"
    script(tmp_path / "d", f"({log}; {warning}) >&2; exit 1")
    run = invoke(conformance.command, "--client", "./d")
    assert "its stderr ends with: SyntaxError 000" in run.stderr
    assert "WARNING" not in run.stderr


@pytest.mark.anyio
async def test_a_driver_that_never_gets_ready_is_ended(tmp_path):
    driver = script(tmp_path / "d", "exec sleep 600")
    with pytest.raises(ConfigError, match="for the driver to print `ready`"):
        await introduce(Target([str(driver)], find_codex(), wait_s=0.1))


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize(
    ("driver", "cause"),
    [
        ("trap '' TERM; setsid sleep 600 & sleep 600 | codex app-server", "for a model call"),
        ("kill -SEGV $$", "the driver exited with status -11"),
        ("exec >&-; sleep 600", "the driver closed its pipes"),
        (r"printf '\377\033[2J\n'; cat", r"\x1b[2J"),
        ("""echo '{"type": "outcome", "id": "m1", "status": "ok"}'; cat""", "`$.status`"),
        ("""echo '{"type": "outcome", "id": "1", "status": "failed"}'; cat""", "was never sent"),
        ("yes ''", "printed over 1000 lines"),
        ("head -c 40000000 /dev/zero; echo; cat", "not in version 1"),
        (
            """echo '{"type": "outcome", "id": "m1", "status": "answered"}'; cat >/dev/null""",
            "as answered, and the model was never called",
        ),
    ],
    ids=["hangs", "crashes", "closes", "binary", "status", "id", "floods", "long-line", "lies"],
)
async def test_a_driver_that_misbehaves_gets_a_verdict(tmp_path, driver, cause):
    path = script(tmp_path / "d", f"read start; {READY}; read send\n{driver}")
    target = Target([str(path)], find_codex())
    if "model call" in cause:
        target = Target(target.command, target.binary, wait_s=2)
    check = BY_ID["client.reply.once"]
    result = await run_check(check, target, tmp_path)
    assert (result.status, cause in result.detail) == (Status.FAILED, True), result.detail
    assert result.detail.isprintable()
    assert advice_of(check) not in result.detail


def test_a_client_that_dies_of_the_fault_gets_the_checks_advice_after_its_log():
    only = "--only", "client.crash.outcome"
    run = invoke(conformance.command, "--client", reference("dies-with-codex"), *only)
    assert "the driver exited with status 1; its stderr ends with:" in run.stdout
    assert f"Codex has gone. {advice_of(BY_ID['client.crash.outcome'])}" in run.stdout


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_a_run_that_is_interrupted_leaves_no_process(tmp_path, signal_number):
    """The fixture looks for them."""
    hang = "setsid sleep 600 & touch hanging; sleep 600"
    script(tmp_path / "d", f"read start; {READY}; read send || exit\n{hang}")
    command = [sys.executable, "-m", "harness.cli", "conformance", "--client", "./d"]
    with subprocess.Popen(command) as run:
        while not (tmp_path / "hanging").exists():
            assert run.poll() is None
            time.sleep(0.05)
        run.send_signal(signal_number)
    assert run.returncode == 128 + signal_number
