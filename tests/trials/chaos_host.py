"""The host that the chaos trial kills: submits each line of stdin, and acknowledges it."""

import json
import sys
from types import SimpleNamespace

import anyio

from harness import Harness, QueueSettings, Route
from tests.watching import codex_on


async def main(home, cwd, state_dir):
    runtime = codex_on(SimpleNamespace(home=home, cwd=cwd))
    queue = QueueSettings(debounce_ms=30, cap=8)
    async with Harness(runtime, queue=queue, state_dir=state_dir, drain_s=120) as agent:
        async for line in anyio.wrap_file(sys.stdin):
            session, id, mode, topic = json.loads(line)
            route = Route(thread=topic)
            await agent.submit(session, f"<{id}>", message_id=id, mode=mode, route=route)
            print(id, flush=True)


if __name__ == "__main__":
    anyio.run(main, *sys.argv[1:])
