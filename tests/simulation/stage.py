"""What every simulated world has: virtual time, a trace, and the first check that broke."""

import itertools
import logging
import traceback
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from random import Random
from unittest.mock import patch

import msgspec
import trio

from tests.simulation.agenda import Agenda


@dataclass
class Result:
    seed: int
    only: list | None
    check: str | None
    failure: str | None
    counts: Counter
    trace: list

    def describe(self):
        only = "" if self.only is None else f" --only={','.join(self.only)}"
        command = f"python -m tests.simulation --seed {self.seed}{only}"
        return f"{self.check}: {self.failure}\n  to reproduce: {command}"

    def lines(self):
        for now, source, what in self.trace:
            if source == "event":
                what = msgspec.json.encode(msgspec.structs.replace(what, at=None))
            if isinstance(what, bytes):
                what = what.decode()
            yield f"{now:9.3f} {source:5} {what}"[:400]


class _Errors(logging.Handler):
    """The harness logs an error only for a fault of its own, or for a lease that it has lost."""

    def __init__(self, world):
        super().__init__()
        self._world = world

    def emit(self, record):
        text = self.format(record)
        if "has lost its lease" in text:
            self._world.note("log", text)
        else:
            self._world.broken("exception", text)


class Stage:
    """A world adds `play(tasks)`, which starts its tasks, and `end()`, which kills its hosts."""

    def __init__(self):
        self.check = self.failure = None
        self.trace = []
        self.agenda = Agenda(self.raised)
        self._ids = itertools.count(1)
        self._over = trio.Event()

    def new_id(self, kind):
        return f"{kind}-{next(self._ids)}"

    def note(self, source, what):
        if not self.check:
            self.trace.append((self.agenda.now, source, what))

    def broken(self, check, text):
        if not self.check:
            self.check, self.failure = check, text
            self.finish()

    def raised(self, error):
        self.broken("exception", "".join(traceback.format_exception(error)))

    def finish(self):
        self.agenda.wake(self._over)

    def run(self, seed, patches):
        with ExitStack() as stack:
            log = logging.getLogger("midturn")
            stack.callback(log.setLevel, log.level)
            log.setLevel(logging.ERROR)
            for replacement in (
                *patches,
                patch.multiple(log, handlers=[_Errors(self)], propagate=False),
                # The switch that trio keeps for Hypothesis: tasks run in an order drawn from `_r`.
                patch.multiple(
                    "trio._core._run", _ALLOW_DETERMINISTIC_SCHEDULING=True, _r=Random(seed)
                ),
            ):
                stack.enter_context(replacement)
            try:
                trio.run(self._run, clock=self.agenda)
            except Exception as error:
                self._over = trio.Event()  # Nobody waits any more, and trio is gone.
                self.raised(error)

    async def _run(self):
        try:
            async with trio.open_nursery() as tasks:
                self.play(tasks)
                await self._over.wait()
                self.end()
                tasks.cancel_scope.cancel()
        finally:
            self.agenda.clear()
