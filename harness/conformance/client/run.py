"""Run the client checks on a driver."""

import os
from collections.abc import Collection

from harness.conformance.client.checks import CHECKS
from harness.conformance.client.driver import Ready, Stalled, driver_command
from harness.conformance.client.under_test import ClientUnderTest, Target, open_client
from harness.conformance.report import Report, Result, Status, printable
from harness.conformance.suite import (
    Check,
    Progress,
    judge,
    keeping_cassette,
    run_suite,
    select,
    validate_baseline,
)
from harness.errors import ConfigError
from protocol import find_codex


async def check_client(
    client: str,
    *,
    binary: str | os.PathLike[str] | None = None,
    only: Collection[str] = (),
    baseline: Collection[str] = (),
    cassettes: str | os.PathLike[str] | None = None,
    on_result: Progress = lambda _: None,
) -> Report:
    """Check a client of Codex. `client` is a driver's name, or the command that starts one.

    The other arguments are those of `check_codex`. Raises `CodexError` if Codex or the driver
    cannot be run, and `ConfigError` for a wrong id or a driver that never gets ready.
    """
    checks = select(CHECKS, only)
    validate_baseline(baseline, CHECKS)
    target = Target(driver_command(client), find_codex(binary))
    name, unsupported = await introduce(target)

    async def run(check: Check[ClientUnderTest]) -> Result:
        if check.id in unsupported:
            return Result(check.id, check.title, Status.UNSUPPORTED, unsupported[check.id])
        return await run_check(check, target, cassettes)

    return await run_suite(name, checks, run, baseline=baseline, on_result=on_result)


async def introduce(target: Target) -> tuple[str, dict[str, str]]:
    """Start the driver once, for its client's name and the reason for each unsupported check."""
    try:
        async with open_client(target) as client:
            [ready] = client.lines(Ready)
    except Stalled as error:
        raise ConfigError(str(error)) from None
    reasons: dict[str, str] = {}
    for pattern, reason in ready.unsupported.items():
        try:
            reasons |= {check.id: printable(reason[:500]) for check in select(CHECKS, [pattern])}
        except ConfigError as error:
            raise ConfigError(f"in the driver's `unsupported`, {error}") from None
    return ready.name[:200], reasons


async def run_check(
    check: Check[ClientUnderTest], target: Target, cassettes: str | os.PathLike[str] | None
) -> Result:
    return await keeping_cassette(
        check, cassettes, lambda recorder: judge(check, open_client(target, recorder))
    )
