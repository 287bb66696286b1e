"""Find out whether a Codex binary, a client of Codex or a runtime does what it should."""

from harness.conformance.client.run import check_client
from harness.conformance.codex import check_codex
from harness.conformance.drift import load_schema
from harness.conformance.report import Report, Result, Status
from harness.conformance.runtime import check_runtime

__all__ = [
    "Report",
    "Result",
    "Status",
    "check_client",
    "check_codex",
    "check_runtime",
    "load_schema",
]
