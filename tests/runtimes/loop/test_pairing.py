"""Whenever steers and aborts land, each tool call gets one result, in order, before any user."""

import anyio
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from trio.testing import MockClock

from harness import Harness, LoopRuntime, QueueSettings, Tool
from harness.runtimes.loop import AssistantMessage, ModelError, ToolCall, ToolMessage, UserMessage
from tests.watching import checks_in_process

pytestmark = pytest.mark.slow

ticks = st.integers(0, 3)
calls = st.lists(
    st.tuples(st.sampled_from(["nap", "nap", "nap", "raise", "nope"]), ticks), max_size=4
)
responses = st.tuples(ticks, calls | calls | st.sampled_from(["failed", "rejected"]))
actions = st.tuples(ticks, st.sampled_from(["steer", "queue", "steer", "interrupt", "/stop"]))


class World:
    def __init__(self, script):
        self.script = list(script)
        self.requests = []
        self.ran = []
        self.finished = []
        self.made = 0

    async def respond(self, request, stream):
        self.requests.append(request.messages)
        delay, wanted = self.script.pop(0) if self.script else (0, [])
        await anyio.sleep(delay)
        if isinstance(wanted, str):
            raise ModelError("scripted", wanted)
        made = []
        for name, nap in wanted:
            self.made += 1
            made.append(ToolCall(f"c{self.made}", name, f'{{"id": "c{self.made}", "s": {nap}}}'))
        return AssistantMessage("text", tuple(made))

    async def nap(self, arguments):
        self.ran.append(arguments["id"])
        await anyio.sleep(arguments["s"])
        self.finished.append(arguments["id"])
        return arguments["id"]

    async def explode(self, arguments):
        raise ValueError(arguments["id"])

    async def hook(self, *_):
        await anyio.sleep(1)


async def play(world, steps, loop):
    tools = [Tool("nap", "", {}, world.nap), Tool("raise", "", {}, world.explode)]
    queue = QueueSettings(debounce_ms=0)
    async with Harness(LoopRuntime(world, **loop), tools=tools, queue=queue) as agent:
        receipts = {"m0": await agent.submit("s", "m0")}
        for number, (delay, action) in enumerate(steps, 1):
            await anyio.sleep(delay)
            if action == "/stop":
                await agent.stop("s")
            else:
                receipts[f"m{number}"] = await agent.submit("s", f"m{number}", mode=action)
        for receipt in receipts.values():
            await receipt.wait()
        world.script.clear()
        await (last := await agent.submit("s", "last")).wait()
        events = []
        async with agent.events("s", after=0) as stream:
            async for event in stream:
                events.append(event)
                if event.type == "receipt" and event.id == last.id and event.state.final:
                    break
    return receipts, events


@settings(max_examples=200)
@given(
    script=st.lists(responses, min_size=1, max_size=6),
    steps=st.lists(actions, max_size=6),
    execution=st.sampled_from(["sequential", "parallel"]),
    on_steer=st.sampled_from(["skip", "finish"]),
    hooked=st.booleans(),
)
def test_every_call_is_paired_under_random_steers_and_aborts(
    script, steps, execution, on_steer, hooked
):
    world = World(script)
    loop = {
        "execution": execution,
        "on_steer": on_steer,
        "before_tool": world.hook if hooked else None,
    }
    clock = {"clock": MockClock(autojump_threshold=0)}
    with checks_in_process():
        receipts, events = anyio.run(
            play, world, steps, loop, backend="trio", backend_options=clock
        )

    for messages in world.requests:
        owed = []
        for message in messages:
            if isinstance(message, ToolMessage):
                assert message.call == owed.pop(0)
            else:
                assert not owed
                owed = [call.id for call in getattr(message, "calls", ())]
        assert not owed

    final = world.requests[-1]
    results = [m for m in final if isinstance(m, ToolMessage)]
    for kind in ("tool.started", "tool.ended"):
        assert sorted(e.call for e in events if e.type == kind) == sorted(m.call for m in results)
    assert sorted(m.call for m in results if not m.failed) == sorted(world.finished)
    skipped = {e.call for e in events if e.type == "tool.ended" and e.status == "skipped"}
    assert not skipped & set(world.ran)
    assert len(set(world.ran)) == len(world.ran)

    texts = [part.text for m in final if isinstance(m, UserMessage) for part in m.parts]
    pared = any(e.type == "notice" and e.code == "history_pared" for e in events)
    for text, receipt in receipts.items():
        assert texts.count(text) == receipt.in_history or (pared and text not in texts)
