import re
from pathlib import Path

from harness.conformance import runtime
from harness.conformance.checks import CHECKS
from harness.conformance.diagnosis import NEWEST_CHECKED, OLDEST_SUPPORTED

PAGE = (Path(__file__).parents[2] / "docs/reference/conformance.md").read_text()


def test_the_manual_names_every_quirk_and_only_checks_that_exist():
    ids = {check.id for check in [*CHECKS, *runtime.checks]}
    areas = "|".join({id.partition(".")[0] for id in ids})
    named = set(re.findall(rf"`((?:{areas})\.[a-z0-9-]+)`", PAGE))
    assert {id for id in ids if id.startswith("quirk.")} <= named <= ids


def test_the_manuals_table_spans_the_versions_that_doctor_accepts():
    assert re.search(rf"^\| \| {OLDEST_SUPPORTED} \|.*\| {NEWEST_CHECKED} \|$", PAGE, re.MULTILINE)
