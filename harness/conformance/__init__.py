"""Find out whether a Codex binary, or a runtime of your own, does what Midturn relies on."""

from harness.conformance.codex import check_codex
from harness.conformance.drift import load_schema
from harness.conformance.report import Report, Result, Status
from harness.conformance.runtime import check_runtime

__all__ = ["Report", "Result", "Status", "check_codex", "check_runtime", "load_schema"]
