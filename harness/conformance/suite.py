"""What the suites share: checks with ids, ways to judge and to wait, and the runner."""

import inspect
import os
import reprlib
import shutil
import tempfile
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Generic, NamedTuple, TypeAlias, TypeVar

import anyio
from msgspec.structs import replace

from harness.conformance.report import Report, Result, Status, printable
from harness.errors import ConfigError
from protocol.cassettes import Recorder

Peer = TypeVar("Peer")
T = TypeVar("T")

WAIT_S = 20.0
"""The deadline of each wait. On a healthy peer none comes near it, even on a busy machine."""

JOBS = 4
MAX_DETAIL_CHARS = 2000
_POLL_S = 0.005
_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 120
_brief.maxlist = 12


class Failed(Exception):
    """The peer did not do what the check requires."""


class Unsupported(Exception):
    """The peer has turned off what the check is about."""


class Race(NamedTuple):
    """How often a quirk that depends on timing showed."""

    hits: int
    tries: int


Body: TypeAlias = Callable[[Peer], Awaitable[bool | Race | None]]
Progress: TypeAlias = Callable[[Result], object]


@dataclass(frozen=True)
class Check(Generic[Peer]):
    """A requirement returns nothing. A quirk returns whether it is present, or a `Race`."""

    id: str
    title: str
    body: Body[Peer]


def title_of(body: object) -> str:
    """A check's title is the first line of its docstring, which `python -OO` takes away."""
    return (inspect.getdoc(body) or "").partition("\n")[0]


class Checks(list[Check[Peer]]):
    def add(self, id: str) -> Callable[[Body[Peer]], Body[Peer]]:
        """Register a function as a check."""

        def register(body: Body[Peer]) -> Body[Peer]:
            self.append(Check(id, title_of(body), body))
            return body

        return register


def expect(holds: object, otherwise: str) -> None:
    if not holds:
        raise Failed(otherwise)


def same(what: str, actual: object, expected: object) -> None:
    if actual != expected:
        raise Failed(f"{what}: expected {_brief.repr(expected)}, got {_brief.repr(actual)}")


@contextmanager
def within(wait_s: float, what: str) -> Iterator[None]:
    with anyio.move_on_after(wait_s) as scope:
        yield
    if scope.cancelled_caught:
        raise Failed(f"waited {wait_s:g} s for {what}")


async def poll(find: Callable[[], T | None]) -> T:
    """Wait until `find` returns something. Frames, prompts and files are all watched this way."""
    while True:
        found = find()
        if found:
            return found
        await anyio.sleep(_POLL_S)


def select(checks: Sequence[Check[Peer]], only: Collection[str]) -> list[Check[Peer]]:
    """The checks that match any pattern: an id, an area such as `steer`, or a glob."""

    def matches(check: Check[Peer], pattern: str) -> bool:
        return fnmatchcase(check.id, pattern) or check.id.startswith(f"{pattern}.")

    for pattern in only:
        if not any(matches(check, pattern) for check in checks):
            areas = ", ".join(dict.fromkeys(check.id.rpartition(".")[0] for check in checks))
            raise ConfigError(f"no check matches {pattern!r}; the areas are {areas}")
    return [check for check in checks if not only or any(matches(check, p) for p in only)]


def validate_baseline(baseline: Collection[str], checks: Sequence[Check[Peer]]) -> None:
    unknown = sorted(set(baseline) - {check.id for check in checks})
    if unknown:
        raise ConfigError(f"the baseline names {unknown[0]!r}, which is no check's id")


async def judge(check: Check[Peer], peer: AbstractAsyncContextManager[Peer]) -> Result:
    """Whatever keeps a check from reaching its verdict fails it, a quirk too. Nothing skips."""
    began, detail = anyio.current_time(), ""
    try:
        async with peer as opened:
            verdict = await check.body(opened)
    except Unsupported as reason:
        status, detail = Status.UNSUPPORTED, str(reason)
    except Exception as error:
        status, detail = Status.FAILED, printable(_describe(error))[:MAX_DETAIL_CHARS]
    else:
        status = _status(verdict)
        if isinstance(verdict, Race):
            detail = f"a race: {verdict.hits} of {verdict.tries}"
    return Result(check.id, check.title, status, detail, round(anyio.current_time() - began, 3))


async def keeping_cassette(
    check: Check[Peer],
    cassettes: str | os.PathLike[str] | None,
    run: Callable[[Recorder | None], Awaitable[Result]],
) -> Result:
    """Have `run` record the check, and keep that in the folder `cassettes` if the check fails."""
    if cassettes is None:
        return await run(None)
    with tempfile.TemporaryDirectory(prefix="midturn-") as folder:
        recorder = Recorder(Path(folder, f"{check.id}.jsonl"))
        result = await run(recorder)
        if result.status is not Status.FAILED or not recorder.path.exists():
            return result
        try:
            Path(cassettes).mkdir(parents=True, exist_ok=True)
            return replace(result, cassette=str(shutil.copy(recorder.path, cassettes)))
        except OSError as error:
            return replace(result, detail=f"{result.detail} (no cassette was kept: {error})")


def _status(verdict: bool | Race | None) -> Status:
    match verdict:
        case None:
            return Status.PASSED
        case False:
            return Status.ABSENT
        case Race(hits=0):
            return Status.NOT_SEEN
        case _:
            return Status.PRESENT


def _describe(error: BaseException) -> str:
    if isinstance(error, BaseExceptionGroup):
        return "; ".join(map(_describe, error.exceptions))
    if isinstance(error, Failed):
        return str(error)
    return f"{type(error).__name__}: {error}"


async def run_suite(
    subject: str,
    checks: Sequence[Check[Peer]],
    run: Callable[[Check[Peer]], Awaitable[Result]],
    *,
    baseline: Collection[str],
    on_result: Progress,
) -> Report:
    began = anyio.current_time()
    results: dict[str, Result] = {}
    waiting = iter(checks)

    async def work() -> None:
        for check in waiting:
            result = await run(check)
            if check.id in baseline and result.status is Status.FAILED:
                result = replace(result, status=Status.KNOWN)
            elif check.id in baseline and result.status is not Status.UNSUPPORTED:
                result = replace(result, detail="no longer fails: take it out of the baseline")
            results[check.id] = result
            on_result(result)

    async with anyio.create_task_group() as tasks:
        for _ in range(JOBS):
            tasks.start_soon(work)
    ordered = tuple(results[check.id] for check in checks)
    return Report(printable(subject), ordered, round(anyio.current_time() - began, 3))
