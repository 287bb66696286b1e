import json
import os
import re
import subprocess
from pathlib import Path

from harness.conformance import runtime
from harness.conformance.checks import CHECKS
from harness.conformance.checks.interface import FLAGS
from harness.conformance.diagnosis import NEWEST_CHECKED, OLDEST_SUPPORTED
from harness.conformance.drift import find_drift
from protocol.strict import ProtocolSchema

PAGE = (Path(__file__).parents[2] / "docs/reference/conformance.md").read_text()


def test_the_manual_names_only_checks_that_exist():
    ids = {check.id for check in [*CHECKS, *runtime.checks]}
    areas = "|".join({id.partition(".")[0] for id in ids})
    named = set(re.findall(rf"`((?:{areas})\.[a-z0-9-]+)`", PAGE))
    assert named
    assert named <= ids


def test_the_manuals_table_spans_the_versions_that_doctor_accepts():
    assert re.search(
        rf"^\| \| {OLDEST_SUPPORTED} \|(.*\|)? {NEWEST_CHECKED} \|$", PAGE, re.MULTILINE
    )


def test_the_manual_lists_exactly_the_experimental_parts_that_midturn_relies_on(target, tmp_path):
    """They are in the binary's schemas with `--experimental`, and missing from those without."""
    command = [target.binary, "app-server", "generate-json-schema", "--out", tmp_path]
    subprocess.run(command, env=os.environ | {"CODEX_HOME": str(tmp_path)}, check=True)
    bundle = json.loads((tmp_path / "codex_app_server_protocol.schemas.json").read_bytes())
    assert find_drift(target.schema) == []
    experimental = {line.partition(":")[0] for line in find_drift(ProtocolSchema(bundle))}

    section = PAGE.partition("## Experimental parts of Codex")[2].partition("\n## ")[0]
    listed = set()
    for row in re.findall(r"^\| `.*", section, re.MULTILINE):
        methods, fields = (re.findall("`(.+?)`", cell) for cell in row.split("|")[1:3])
        listed |= {f"{method} {field}".strip() for method in methods for field in fields or [""]}
    assert listed == experimental


def test_the_flags_that_are_checked_are_those_that_the_code_and_the_manual_use():
    root = Path(__file__).parents[2]
    paths = [*root.glob("harness/runtimes/codex/**/*.py"), root / "protocol/strict.py"]
    used = {flag for path in paths for flag in re.findall(r'"(--[a-z][a-z-]*)', path.read_text())}
    for line in re.findall("codex app-server .*", (root / "docs/reference/remote.md").read_text()):
        used |= set(re.findall("--[a-z-]+", line))
    checked = {flag for flags in FLAGS.values() for flag in flags}
    assert used == checked
    assert all(f"`{flag}`" in PAGE for flag in checked)
