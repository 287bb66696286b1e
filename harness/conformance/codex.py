"""Run the protocol checks on a Codex binary."""

import os
from collections.abc import Collection

from msgspec.structs import replace

from harness.conformance.checks import CHECKS
from harness.conformance.report import Report, Result, printable
from harness.conformance.suite import (
    MAX_DETAIL_CHARS,
    Check,
    Progress,
    judge,
    keeping_cassette,
    run_suite,
    select,
    validate_baseline,
)
from harness.conformance.under_test import CodexUnderTest, Layer, Target, open_codex
from harness.testing import ScriptedModel
from protocol import connect, find_codex, stdio
from protocol.cassettes import Recorder
from protocol.strict import generate_schema


async def check_codex(
    binary: str | os.PathLike[str] | None = None,
    *,
    only: Collection[str] = (),
    baseline: Collection[str] = (),
    cassettes: str | os.PathLike[str] | None = None,
    on_result: Progress = lambda _: None,
) -> Report:
    """Check a binary against a scripted model, with no account.

    `only` holds ids, areas or globs. `baseline` holds the ids of known failures. The folder
    `cassettes` gets a recording of each failed check. Raises `CodexError` if the binary does not
    start, and `ConfigError` for an id that does not exist.
    """
    checks = select(CHECKS, only)
    validate_baseline(baseline, CHECKS)
    path = find_codex(binary)
    target = Target(path, await generate_schema(path))
    async with ScriptedModel() as model, connect(stdio(path, home=model.home)) as client:
        subject = f"Codex {client.server.version}"
    return await run_suite(
        subject,
        checks,
        lambda check: run_check(check, target, cassettes),
        baseline=baseline,
        on_result=on_result,
    )


async def run_check(
    check: Check[CodexUnderTest],
    target: Target,
    cassettes: str | os.PathLike[str] | None,
    layer: Layer = lambda opener: opener,
) -> Result:
    """`layer` stands in front of the binary, and counts as part of it."""

    async def run(recorder: Recorder | None) -> Result:
        if recorder is None:
            return await _judge(check, target, layer)
        return await _judge(check, target, lambda opener: recorder.wrap(layer(opener)))

    return await keeping_cassette(check, cassettes, run)


async def _judge(check: Check[CodexUnderTest], target: Target, layer: Layer) -> Result:
    deprecations: list[str] = []
    result = await judge(check, open_codex(target, layer, deprecations))
    lines = (printable(text)[:MAX_DETAIL_CHARS] for text in deprecations)
    return replace(result, deprecations=tuple(dict.fromkeys(lines)))
