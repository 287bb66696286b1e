"""A runtime whose runs the test writes, and a way to hold up or fail the store under it."""

from contextlib import nullcontext
from pkgutil import resolve_name

import anyio

from harness import StoreError
from harness.runtimes import End, Ending

COMPLETED = Ending(End.COMPLETED)


def begin(run):
    for delivery_id in run.pending():
        run.entered(delivery_id)
    run.seen()


async def answer(run):
    begin(run)
    # A host can die between a reply and the end of its run.
    if not (run.kind == "recover" and all(map(run.answered, run.pending()))):
        run.reply("Done.")
    return COMPLETED


async def until_stopped(run):
    begin(run)
    await run.wait_stopping()
    return Ending(End.INTERRUPTED)


def taking(seconds):
    async def play(run):
        await anyio.sleep(seconds)
        return await answer(run)

    return play


class Toy:
    """`Toy(name=play)` calls `play(run)` for a message that ends in `name`, and answers others."""

    max_input_chars = 1 << 20

    def __init__(self, **plays):
        self.plays = plays
        self.given = []

    def open(self, tools):
        return nullcontext()

    async def run(self, run):
        texts = []
        if run.input:
            texts = [part.text.rpartition("\n")[2] for part in run.input.parts]
        self.given += texts
        return await self.plays.get("".join(texts), answer)(run)


class Valve:
    """Stands before the async function of that dotted name. While it is shut, calls wait."""

    def __init__(self, monkeypatch, name):
        self._opened = None
        self._error = None
        original = resolve_name(name)

        async def call(*arguments):
            if self._opened:
                await self._opened.wait()
            if self._error:
                raise self._error
            return await original(*arguments)

        monkeypatch.setattr(name, call)

    def shut(self):
        self._opened = anyio.Event()

    def open(self):
        self._opened.set()
        self._opened = None

    def fail(self):
        self._error = StoreError("the disk is gone")
        self.open()
