"""The host that the roles trial kills: submits each line of stdin, and acknowledges it."""

import json
import sys
from types import SimpleNamespace

import anyio

from harness import Harness, QueueSettings, Role
from tests.watching import codex_on


async def main(home, cwd, state_dir, *guest_steers):
    agent = Harness(
        codex_on(SimpleNamespace(home=home, cwd=cwd)),
        roles={
            "lead": Role(sandbox="workspace-write", steers=["guest"]),
            "guest": Role(sandbox="read-only", steers=guest_steers),
        },
        queue=QueueSettings(debounce_ms=30, cap=3),
        state_dir=state_dir,
        drain_s=120,
    )
    async with agent:
        async for line in anyio.wrap_file(sys.stdin):
            session, id, mode, role, way = json.loads(line)
            text = f"<{id}>"
            if way == "/steer":
                text = f"/steer {text}"
            await agent.submit(session, text, message_id=id, mode=mode, role=role)
            if way == "edit":
                await agent.edit(session, id, f"Edited: <{id}>")
            elif way == "promote":
                await agent.promote(session, id)
            print(id, flush=True)


if __name__ == "__main__":
    anyio.run(main, *sys.argv[1:])
