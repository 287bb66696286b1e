"""A host whose runtime kills or freezes it for some messages, each time that it is given them.

Usage: crashing_host.py STATE_DIR_OR_URL [SESSION=TEXT ...]. It ends when all its work is done.
"""

import os
import signal
import sys

import anyio

from harness import Harness, QueueSettings, quarantine
from harness.runtimes import End, Ending
from harness.store import encoding
from tests.sessions.toy import Toy, answer, begin

LEASE_S = 2


class Fragile(Toy):
    """A session's name says when it brings the host down. Its pauses make runs overlap."""

    has_goals = True
    has_local_files = not os.environ.get("IS_REMOTE")

    def __init__(self):
        super().__init__()
        self.go = anyio.Event()

    async def run(self, run):
        await self.go.wait()
        await anyio.sleep(0.2)
        if run.session.startswith("freezes"):
            os.kill(os.getpid(), signal.SIGSTOP)
        if run.session.startswith("kills-always"):
            os.kill(os.getpid(), signal.SIGKILL)
        if run.kind == "recover" and any(map(run.answered, run.pending())):
            return await answer(run)
        if run.kind == "recover" and run.session == "kills-when-seen":
            return Ending(End.LOST, "the host ended")
        if run.kind == "recover":
            for delivery_id in run.pending():
                run.missing(delivery_id)
            return Ending(End.LOST, "the host ended")
        if run.session == "kills-when-seen":
            begin(run)
            await anyio.sleep(0.5)
        if run.session == "silent":
            await anyio.sleep(1)
        if run.kind == "agent" or "poison" in run.input.parts[0].text:
            os.kill(os.getpid(), signal.SIGKILL)
        await anyio.sleep(0.1)
        return await answer(run)


def load_fragile(message, load=encoding.with_image_references):
    """Each message that is read from the store passes through here."""
    if os.environ.get("FRAGILE_LOADS") and message.session == "heavy" and len(message.text) > 1000:
        os.kill(os.getpid(), signal.SIGKILL)
    return load(message)


async def main(place, *messages):
    store = {"state_dir": place}
    if place.startswith("postgresql://"):
        store = {"store": place, "lease_s": LEASE_S}
    runtime = Fragile()
    queue = QueueSettings(mode="followup", debounce_ms=0)
    async with Harness(runtime, queue=queue, **store) as agent:
        for message in messages:
            session, text = message.split("=")
            await agent.submit(session, text, message_id=text[:20])
        runtime.go.set()
        while await agent._host.store.sessions_with_work():
            await anyio.sleep(0.05)


if __name__ == "__main__":
    quarantine.HOST_START_UP_S = 0
    encoding.with_image_references = load_fragile
    anyio.run(main, *sys.argv[1:])
