"""Run the protocol checks on a Codex binary."""

import os
import shutil
import tempfile
from collections.abc import Collection
from pathlib import Path

from msgspec.structs import replace

from harness.conformance.checks import CHECKS
from harness.conformance.report import Report, Result, Status, printable
from harness.conformance.suite import MAX_DETAIL_CHARS, Check, Progress, judge, run_suite, select
from harness.conformance.under_test import CodexUnderTest, Layer, Target, open_codex
from harness.errors import ConfigError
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
    unknown = sorted(set(baseline) - {check.id for check in CHECKS})
    if unknown:
        raise ConfigError(f"the baseline names {unknown[0]!r}, which is no check's id")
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
    if cassettes is None:
        return await _judge(check, target, layer)
    with tempfile.TemporaryDirectory(prefix="midturn-") as folder:
        recorder = Recorder(Path(folder, f"{check.id}.jsonl"))
        result = await _judge(check, target, lambda opener: recorder.wrap(layer(opener)))
        if result.status is not Status.FAILED or not recorder.path.exists():
            return result
        try:
            Path(cassettes).mkdir(parents=True, exist_ok=True)
            return replace(result, cassette=str(shutil.copy(recorder.path, cassettes)))
        except OSError as error:
            return replace(result, detail=f"{result.detail} (no cassette was kept: {error})")


async def _judge(check: Check[CodexUnderTest], target: Target, layer: Layer) -> Result:
    deprecations: list[str] = []
    result = await judge(check, open_codex(target, layer, deprecations))
    lines = (printable(text)[:MAX_DETAIL_CHARS] for text in deprecations)
    return replace(result, deprecations=tuple(dict.fromkeys(lines)))
