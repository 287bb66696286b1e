import json
import os
import re
from pathlib import Path
from xml.etree import ElementTree

import msgspec
import pytest

from harness.cli.conformance import command
from harness.conformance import Report, Result, Status
from harness.conformance.checks import CHECKS
from harness.conformance.report import printable
from tests.conformance.cli import filtered, invoke, script


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def broken(target, tmp_path):
    """It fails `turn.echo`, and passes `turn.stream`."""
    codex = filtered(tmp_path / "codex", target.binary, 's/"mine"/"[red]theirs"/')
    return "--codex", codex, "--only", "turn.echo", "--only", "turn.str*"


@pytest.mark.slow
def test_the_real_codex_meets_every_requirement(tmp_path):
    result = invoke(command, "--json", "-")
    report = json.loads(result.stdout)
    assert [r for r in report["results"] if r["status"] == "failed"] == []
    assert (result.exit_code, report["ok"], report["version"]) == (0, True, 1)
    assert [r["id"] for r in report["results"]] == [check.id for check in CHECKS]
    for each in report["results"]:
        assert (each["status"] == "passed") != each["id"].startswith("quirk.")
    assert list(tmp_path.iterdir()) == []
    if "MIDTURN_TEST_CODEX" not in os.environ:
        assert [line for r in report["results"] for line in r["deprecations"]] == []
        absent = [r["id"] for r in report["results"] if r["status"] == "absent"]
        assert absent == ["quirk.login-uncoded"]
        verdict, _, summary = result.stderr.splitlines()
        assert verdict == f"No differences from {report['subject']}."
        assert summary.startswith(f"{report['subject']}: ")


def test_a_failure_exits_1_with_its_cause_its_cassette_and_both_reports(broken, tmp_path):
    result = invoke(command, *broken, "--json", "out/r.json", "--junit", "out/r.xml")
    assert result.exit_code == 1
    assert "failed turn.echo: the echoes: expected ['mine'], got ['[red]theirs']" in result.stdout
    failed, passed = json.loads((tmp_path / "out/r.json").read_text())["results"]
    assert (failed["status"], passed["status"], passed["cassette"]) == ("failed", "passed", None)
    assert list(tmp_path.glob("conformance-failures/*")) == [tmp_path / failed["cassette"]]
    assert '"clientId":"[red]theirs"' in (tmp_path / failed["cassette"]).read_text()
    suite = ElementTree.parse(tmp_path / "out/r.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("2", "1")
    assert suite.find("testcase[@name='turn.echo']/failure").get("message") == failed["detail"]


@pytest.mark.slow
def test_only_what_changed_is_printed_unless_all_is_asked_for(broken):
    result = invoke(command, *broken, "--json", "r.json")
    assert result.stdout.startswith("Differences from Codex 0.167.0:\n")
    assert "\n  turn.echo: failed, was passed. " in result.stdout
    assert "turn.stream" not in result.output

    again = invoke(command, *broken, "--compare", "r.json", "--json", "r.json", "--all")
    assert "\nNo differences from Codex " in again.stdout
    assert "failed turn.echo: the echoes" in again.stdout
    assert re.search(r"^turn.stream +passed", again.stdout, re.MULTILINE)

    only = "--only=turn.echo", "--only=turn.stream", "--only=cli.flags"
    mended = invoke(command, *only, "--compare", "r.json").stdout
    assert "\n  turn.echo: passed, was failed. " in mended
    assert "That report lacks 1 of these 3 checks." in mended


@pytest.mark.parametrize(
    ("old", "new", "differs"),
    [
        ("present", "absent", True),
        ("absent", "not-seen", True),
        ("not-seen", "failed", True),
        ("known", "passed", True),
        ("present", "not-seen", False),
        ("not-seen", "present", False),
        ("passed", "known", False),
        ("known", "failed", False),
    ],
)
def test_luck_in_a_race_and_a_known_failure_are_no_differences(old, new, differs):
    earlier, later = (Report("Codex", (Result("a.b", "", Status(s)),), 0) for s in (old, new))
    assert bool(later.differences(earlier)) == differs


def test_deprecations_of_all_three_kinds_are_reported_and_fail_nothing(target, tmp_path):
    notice = '{"method":"deprecationNotice","params":{"summary":"Old.","details":"Use new."}}'
    edits = [
        "s/Transport endpoint URL/Deprecated. &/",
        "s/Enable a feature/Deprecated. &/",  # Midturn does not use this flag.
        "s/Deprecated. Override/Override/",  # A newer Codex says that of --config by itself.
        f'/"method":"turn.started"/i {notice}',
    ]
    server = filtered(tmp_path / "server", target.binary, "\n".join(edits))
    mark = 's/"title": "Turn.steerRequest"/"deprecated": true, &/'
    body = f'{server} "$@"; [ -z "$5" ] || sed -i.old \'{mark}\' "$5"/*.schemas.json'
    only = [f"--only={id}" for id in ("schema", "cli", "turn.echo", "turn.stream")]
    codex = script(tmp_path / "codex", body)
    result = invoke(command, "--codex", codex, *only, "--json", "r.json", "--junit", "r.xml")
    report = msgspec.json.decode((tmp_path / "r.json").read_bytes(), type=Report)
    method, flag, notice = report.deprecations
    assert method == "turn/steer: Deprecated."
    assert flag.startswith("app-server --listen: Deprecated. Transport endpoint URL")
    assert flag.endswith("[default: stdio://]")
    assert notice == "Old. Use new."
    assert result.exit_code == 0
    assert "4 passed, 3 deprecated" in result.stdout
    for text in (str(report), (tmp_path / "r.xml").read_text()):
        assert all(f"deprecated: {line}" in text for line in report.deprecations)


def test_a_report_that_release_0_2_0_stored_still_opens():
    stored = (Path(__file__).parent / "report-0.2.0.json").read_bytes()
    report = msgspec.json.decode(stored, type=Report)
    assert (report.ok, report.deprecations) == (True, [])
    assert "1 passed, 1 quirks present, 1 not supported" in report.summary()
    assert len(ElementTree.fromstring(report.to_junit()).findall(".//skipped")) == 1


def test_what_a_client_cannot_do_is_counted_apart_and_skipped():
    report = Report(
        "It", (Result("client.crash.resume", "", Status.UNSUPPORTED, "No restart."),), 0
    )
    assert (report.ok, report.summary()) == (True, "It: 1 not supported in 0 s")
    skipped = ".//testcase[@classname='client.crash']/skipped"
    assert ElementTree.fromstring(report.to_junit()).find(skipped).get("message") == "No restart."


def test_a_baseline_excuses_its_failures_and_points_out_those_that_are_gone(broken, tmp_path):
    text = "\ufeff# known\r\n\r\n turn.echo  # reported\r\nturn.stream"
    (tmp_path / "known").write_bytes(text.encode())
    result = invoke(command, *broken, "--baseline", "known", "--junit", "-")
    assert result.exit_code == 0
    known, mended = ElementTree.fromstring(result.stdout).iter("testcase")
    assert known.find("skipped") is not None
    assert "take it out of the baseline" in mended.find("system-out").text
    assert "turn.stream no longer fails: take it out of the baseline" in result.stderr
    assert "turn.echo" not in result.stderr


@pytest.mark.parametrize(
    ("args", "says"),
    [
        (["--codex", "nothing"], "no Codex executable"),
        (["--codex", "./other"], "gave no usable schemas"),
        (["--codex", "./dies"], "exited with status 3"),
        (["--only", "stear"], "no check matches 'stear'; the areas are schema, cli, handshake"),
        (["--baseline", "nothing"], "No such file"),
        (["--baseline", "typo"], "the baseline names 'turn.eco'"),
        (["--baseline", "utf16"], "not UTF-8"),
        (["--compare", "typo"], "typo is not a report that --json wrote"),
        (["--json", "-", "--junit", "-"], "different files"),
        (["--json", "typo/report.json"], "typo"),
    ],
)
def test_a_run_that_cannot_start_exits_2_with_one_line(args, says, target, tmp_path):
    script(tmp_path / "other", "echo hello")
    script(tmp_path / "dies", f'[ -z "$2" ] && exit 3; exec \'{target.binary}\' "$@"')
    (tmp_path / "typo").write_text("turn.eco")
    (tmp_path / "utf16").write_text("turn.echo", encoding="utf-16")
    result = invoke(command, *args)
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert says in result.stderr


def test_the_binary_is_the_one_that_chat_and_serve_would_use(monkeypatch):
    monkeypatch.setenv("MIDTURN_CODEX", "/from/environment")
    assert "no Codex executable at '/from/environment'" in invoke(command).stderr


def test_an_area_selects_its_checks():
    lines = invoke(command, "--list", "--only", "limit").stdout.splitlines()
    ids = ["limit.largest-input", "limit.input-too-large", "limit.in-flight"]
    assert [line.split()[0] for line in lines] == ids


def test_the_list_keeps_each_id_apart_from_its_title():
    lines = invoke(command, "--list").stdout.splitlines()
    assert [line.split()[0] for line in lines] == [check.id for check in CHECKS]


def test_a_peers_control_characters_reach_neither_a_terminal_nor_xml():
    detail = printable("a\x1b[2J\x00\nb\ud800")
    assert detail == r"a\x1b[2J\x00 b\ud800"
    report = Report("Codex", (Result("a.b", "<title>", Status.FAILED, detail),), 0)
    assert ElementTree.fromstring(report.to_junit()).find(".//failure").get("message") == detail
