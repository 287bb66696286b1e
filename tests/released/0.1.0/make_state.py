"""Writes the state directories in `state/`. It must run on the release: see ../README.md.

Beside each directory it writes the events that the release had announced by then.
"""

import io
import os
import shutil
import signal
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path
from unittest import mock

import anyio
import msgspec
import PIL.Image

from harness import CodexRuntime, Harness, LoopRuntime, QueueSettings, ResponsesModel, Route, Tool
from harness.gateway import tokens
from harness.testing import Call, Gate, ScriptedModel, shell

STATE = Path(__file__).parent / "state"
# So long that no steer is sent while a directory is being made.
SLOW_WINDOW = QueueSettings(debounce_ms=60_000)


def picture():
    data = io.BytesIO()
    PIL.Image.new("RGB", (8, 8), "red").save(data, "PNG")
    return data.getvalue()


@asynccontextmanager
async def loop_harness(name):
    async def look_up(_):
        return "It is 21 degrees."

    tools = [Tool("look_up", "Looks up the weather.", {"type": "object"}, look_up)]
    async with ScriptedModel() as model:
        runtime = LoopRuntime(ResponsesModel("scripted", base_url=model.base_url, api_key="x"))
        options = {"queue": SLOW_WINDOW, "tools": tools, "drain_s": 0}
        async with Harness(runtime, state_dir=STATE / name, **options) as agent:
            yield agent, model


async def occupy(agent, model, session, *first_responses):
    """Start a run whose last model call never answers."""
    gate = Gate()
    model.add(*first_responses, gate)
    await agent.submit(session, "Start working", message_id="start")
    await gate.reached()


async def converse(agent, model, session):
    model.add(Call("look_up"), "Warm enough.")
    route = Route(channel="slack", thread="17")
    asked = await agent.submit(session, "Is it warm?", message_id="warm", sender="ana", route=route)
    await asked.wait()


async def announced_until(agent, last_id):
    """Every stored event, up to the receipt of a command that is sent to mark the end."""
    await agent.submit("marker", "/queue", message_id=last_id)
    found = []
    async with agent.events(after=0) as events:
        async for event in events:
            found.append(event)
            if event.type == "receipt" and event.id == last_id:
                break
    return found


async def write_events(agent, name):
    events = await announced_until(agent, "end")
    lines = [msgspec.json.encode(event) + b"\n" for event in events]
    (STATE / f"{name}.events.jsonl").write_bytes(b"".join(lines))


async def closed():
    """Shut down in good order, with messages of every kind waiting."""
    async with loop_harness("closed") as (agent, model):
        await converse(agent, model, "talked")
        await converse(agent, model, "renewed")
        await agent.submit("renewed", "/new")

        await occupy(agent, model, "modes")
        for number, mode in enumerate(
            ["steer", "steer", "queue", "steer-backlog", "followup", "collect", "collect"], 1
        ):
            await agent.submit("modes", f"{mode} {number}", message_id=str(number), mode=mode)
        await agent.submit("modes", "Never mind", message_id="withdrawn", mode="followup")
        await agent.cancel("modes", "withdrawn")

        await occupy(agent, model, "images")
        await agent.submit(
            "images",
            "Größer? 🙂",
            message_id="image",
            sender="ben",
            route=Route(channel="telegram", thread="5"),
            images=[picture()],
            mode="followup",
        )

        await occupy(agent, model, "parent")
        await agent.report("parent", "3 flaky tests", run_id="child", metadata={"task": "audit"})

        await occupy(agent, model, "full")
        await agent.submit("full", "/queue followup cap:2 debounce:0", message_id="override")
        for number in range(1, 5):
            await agent.submit("full", f"note {number}", message_id=str(number))

        await occupy(agent, model, "compacting")
        await agent.compact("compacting", message_id="compact")
        await write_events(agent, "closed")
    with mock.patch("secrets.token_urlsafe", return_value="example"):
        tokens.generate(STATE / "closed")


async def killed():
    """`kill -9`, with one message that the model had seen, and one that it had not."""
    async with loop_harness("killed") as (agent, model):
        await occupy(agent, model, "seen", Call("look_up"))
        await agent.submit("seen", "Then this", message_id="next", mode="followup")
        await occupy(agent, model, "unseen")
        await write_events(agent, "killed")
        os.kill(os.getpid(), signal.SIGKILL)


async def killed_on_codex():
    """`kill -9`, with an approval open. The agent works in `/`, so that no event names a folder."""
    ask = shell("true", sandbox_permissions="require_escalated", justification="To test")
    async with ScriptedModel(ask) as model:
        runtime = CodexRuntime(
            home=model.home, cwd="/", sandbox="read-only", approval_policy="on-request"
        )
        async with Harness(runtime, state_dir=STATE / "killed_on_codex") as agent:
            async with agent.events() as events:
                await agent.submit("asking", "Start working", message_id="start")
                async for event in events:
                    if event.type == "approval.requested":
                        break
            await agent.submit("asking", "Then this", message_id="next", mode="followup")
            await write_events(agent, "killed_on_codex")
            os.kill(os.getpid(), signal.SIGKILL)


MAKERS = {maker.__name__: maker for maker in (closed, killed, killed_on_codex)}

if __name__ == "__main__":
    if len(sys.argv) > 1:
        anyio.run(MAKERS[sys.argv[1]])
    else:
        shutil.rmtree(STATE, ignore_errors=True)
        for name in MAKERS:
            status = subprocess.run([sys.executable, __file__, name]).returncode
            assert status in (0, -signal.SIGKILL), name
