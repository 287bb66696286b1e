"""The host that the reads trial kills: submits each line of stdin, and approves every request."""

import json
import os
import sys
from contextlib import suppress
from pathlib import Path

import anyio

from harness import ConfigError, File, UnknownRequest
from harness.config import load_config
from harness.connectors import make_connectors
from harness.runtimes.codex import permissions, settings
from protocol.tasks import background
from tests.trials.reads import OPENING, Message, picture_of_session
from tests.watching import WAIT_S

STALL_S = WAIT_S - 5


async def attend(agent, events, failures):
    async for event in events:
        if event.type == "run.ended" and event.status == "failed":
            with failures.open("a") as file:
                print(repr(event.reason), file=file)
        if event.type == "approval.requested":
            with suppress(UnknownRequest):
                await agent.approve(event.session, event.request_id)


async def wait_for_room(agent, session, most):
    """Wait until the session has at most so many messages without an outcome."""
    with anyio.move_on_after(STALL_S):
        while True:
            status = await agent.status(session)
            if len(status.waiting) + len(status.in_flight) <= most:
                return
            await anyio.sleep(0.02)
    raise TimeoutError(f"a session makes no progress: {await agent.status(session)}")


async def submit(agent, message):
    session, text = message.session, f"#{message.id}#"
    given = {"message_id": message.id, "role": message.role}
    await agent.configure(session, profile=message.profile, model=message.model)
    files = [
        File("note", f"marker:files-{session};".encode()),
        File("picture.png", picture_of_session(session)),
    ]
    if message.way == "review":
        return await agent.review(session, text, **given)
    if message.way == "goal":
        return await agent.submit(session, f"/goal {text}", **given)
    return await agent.submit(session, text, files=files, **given)


async def main(home, *arguments):
    root = Path(home).parent
    if "no-limits" in arguments:
        settings.for_thread = lambda *_, **__: permissions.Permissions()
    config = load_config(root / "midturn.toml", codex=os.environ.get("MIDTURN_TEST_CODEX"))
    make_connectors(config)  # As `midturn serve` does. The webhook is never run.
    async with config.make_harness() as agent, agent.events() as events, background() as tasks:
        tasks.start_soon(attend, agent, events, root / "home/failures")
        async for line in anyio.wrap_file(sys.stdin):
            message = Message(*json.loads(line))
            await wait_for_room(agent, message.session, 1)
            if message.forked_from:
                await wait_for_room(agent, message.forked_from, 0)
                with suppress(ConfigError):  # It was made before a kill.
                    await agent.fork(message.forked_from, message.session)
            receipt = await submit(agent, message)
            if message in OPENING:
                await receipt.wait()
            print(message.id, flush=True)
        await agent.drain()


if __name__ == "__main__":
    anyio.run(main, *sys.argv[1:])
