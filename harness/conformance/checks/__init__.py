"""The protocol checks. An id is never renamed, and never used for anything else."""

from harness.conformance.checks import quirks, steering, threads, tools, turns

CHECKS = [*turns.checks, *steering.checks, *tools.checks, *threads.checks, *quirks.checks]
