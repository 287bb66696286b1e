"""Both runtimes keep the contract, and each check catches a runtime that breaks it."""

from contextlib import asynccontextmanager

import anyio
import pytest
from msgspec.structs import replace

from harness import CodexRuntime, LoopRuntime, ResponsesModel
from harness.conformance import Status, check_runtime
from harness.conformance.runtime import Conversation, checks
from harness.runtimes import Delivery, End, Ending, Part
from protocol.tasks import background

pytestmark = pytest.mark.anyio


def loop(model):
    return LoopRuntime(ResponsesModel("scripted", base_url=model.base_url))


def codex(model):
    return CodexRuntime(home=model.home, cwd=model.cwd)


async def test_the_loop_keeps_the_contract():
    report = await check_runtime(loop)
    assert report.ok, str(report)
    assert len(report.results) == len(checks)


@pytest.mark.slow
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_codex_keeps_the_contract():
    report = await check_runtime(codex)
    assert report.ok, str(report)


class Altered:
    """A run as a faulty runtime sees it: each change is a function of the real run."""

    def __init__(self, run, changes):
        self._run, self._changes = run, changes

    def __getattr__(self, name):
        return self._changes.get(name, lambda run: getattr(run, name))(self._run)


class Faulty:
    """The loop with a fault: it may act `before` or `after` a run, or alter its `ending`."""

    def __init__(self, model, before=None, ending=None, after=None, **changes):
        self.inner, self.changes = loop(model), changes
        self.before, self.ending, self.after = before, ending, after

    @asynccontextmanager
    async def open(self, tools):
        async with self.inner.open(tools), background() as self.tasks:
            yield

    async def run(self, run):
        if self.before:
            self.before(run)
        ending = await self.inner.run(Altered(run, self.changes))
        if self.after:
            self.tasks.start_soon(self.after, run)
        return self.ending or ending


def mute(run):
    return lambda *_: None


def first_part(run):
    return replace(run.input, parts=run.input.parts[:1])


def swallow_steers(run):
    async def take():
        if delivery := await run.take():
            run.entered(delivery.id)

    return take


def claim_steers(run):
    async def wait_stopping():
        await run.wait_stopping()
        await swallow_steers(run)()

    return wait_stopping


def hide_steers(run):
    return lambda id: None if id == "<note>" else run.entered(id)


SHARED = Conversation()

# id: (what the failure must say, the fault)
BROKEN = {
    "answer": ("the facts", {"reply": mute}),
    "seen": ("before the model had produced", {"before": lambda run: run.seen()}),
    "stream": ("the text", {"text": lambda run: lambda delta: run.text(delta.strip())}),
    "parts": ("the parts", {"input": first_part}),
    "history": ("copies of each earlier", {"before": lambda run: run.transcript.replace([])}),
    "sessions": ("in another's prompt", {"transcript": lambda run: SHARED}),
    "continuation": (
        "got [1, 2]",
        {"input": lambda run: run.input or Delivery("<first>", (Part("<first>"),))},
    ),
    "tool": ("the tool's events", {"emit": mute}),
    "commentary": ("commentary", {"emit": mute}),
    "steer": ("`seen` came before the model was given '<note>'", {"take": swallow_steers}),
    "late-steer": ("counts as not entered", {"entered": hide_steers}),
    "stop": ("expected 'interrupted'", {"ending": Ending(End.COMPLETED)}),
    "stop-tool": ("counts as entered", {"wait_stopping": claim_steers}),
    "failure": ("no reason", {"ending": Ending(End.FAILED)}),
    "blocked": ("expected 'blocked'", {"ending": Ending(End.FAILED)}),
    "review": ("the facts", {"entered": mute}),
    "compact": ("the first facts", {"seen": mute}),
    "recover": ("the facts", {"missing": lambda run: run.entered}),
}


def test_every_check_has_a_broken_runtime():
    assert [f"runtime.{id}" for id in BROKEN] == [check.id for check in checks]


async def failure(id, **fault):
    report = await check_runtime(lambda model: Faulty(model, **fault), only=[f"runtime.{id}"])
    assert [result.status for result in report.results] == [Status.FAILED]
    assert not report.ok
    return str(report)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("id", BROKEN)
async def test_a_check_fails_on_a_runtime_that_breaks_it(id):
    says, fault = BROKEN[id]
    assert says in await failure(id, **fault)


async def test_a_runtime_that_is_heard_after_its_run_fails():
    async def speak(run):
        await anyio.lowlevel.checkpoint()
        run.text("late")

    assert "`text` was reported after the run had returned" in await failure("history", after=speak)


async def test_a_runtime_that_raises_fails_with_its_error():
    assert "ZeroDivisionError" in await failure("answer", before=lambda run: 1 / 0)
