"""The real harness on the loop, with a scripted model and tools that the test controls."""

from collections import defaultdict
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import anyio

from harness import Harness, LoopRuntime, QueueSettings, ResponsesModel, Tool
from harness.testing import Call, ScriptedModel

PNG = (
    "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGA"
    "WjR9awAAAABJRU5ErkJggg=="
)
NAMED = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}


def work(name):
    """A call that ends at once."""
    return Call("work", {"name": name})


def hold(name):
    """A call that runs until `release[name]` is set."""
    return Call("hold", {"name": name})


def shape(prompt):
    """The prompt as a list of user texts, `said:` texts, `call`s and `result:` texts."""

    def describe(item):
        if item["type"] == "function_call":
            return "call"
        if item["type"] == "function_call_output":
            return f"result:{item['output']}"
        if item["role"] == "assistant":
            return f"said:{item['content']}"
        return "+".join(part.get("text", "IMAGE") for part in item["content"])

    calls, results = (
        [item["call_id"] for item in prompt.input if item["type"] == kind]
        for kind in ("function_call", "function_call_output")
    )
    assert calls == results
    return [describe(item) for item in prompt.input]


@dataclass
class ScriptedLoop:
    model: ScriptedModel
    agent: Harness = None
    ran: list = field(default_factory=list)
    started: dict = field(default_factory=lambda: defaultdict(anyio.Event))
    release: dict = field(default_factory=lambda: defaultdict(anyio.Event))

    async def work(self, arguments):
        self.ran.append(arguments["name"])
        self.started[arguments["name"]].set()
        return arguments["name"]

    async def hold(self, arguments):
        name = await self.work(arguments)
        await self.release[name].wait()
        return name

    async def send(self, text, **options):
        return await self.agent.submit("s", text, **options)

    async def ask(self, text, **options):
        receipt = await self.send(text, **options)
        await receipt.wait()
        return receipt

    async def events(self, *types, until="run.ended", count=1):
        """The session's events of those types, up to the `count`th of type `until`."""
        found = []
        async with self.agent.events("s", after=0) as events:
            async for event in events:
                found.append(event)
                if (count := count - (event.type == until)) == 0:
                    break
        return [event for event in found if event.type in types]

    async def statuses(self):
        return [event.status for event in await self.events("tool.ended")]

    @property
    def last(self):
        return shape(self.model.prompts[-1])


@asynccontextmanager
async def scripted_harness(*script, default="OK", mode="steer", tools=(), state_dir=None, **loop):
    async with ScriptedModel(*script, default=default) as model:
        it = ScriptedLoop(model)
        runtime = LoopRuntime(ResponsesModel("m", base_url=model.base_url, max_retries=0), **loop)
        own = [Tool("work", "", NAMED, it.work), Tool("hold", "", NAMED, it.hold)]
        queue = QueueSettings(mode=mode, debounce_ms=0)
        harness = Harness(
            runtime, tools=[*own, *tools], queue=queue, state_dir=state_dir, drain_s=0
        )
        async with harness as it.agent:
            with anyio.fail_after(30):
                yield it
