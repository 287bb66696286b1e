"""Many sessions at once through the whole gateway, on the real Codex.

The model, the gateway and the clients each have a process. Each session has an event stream of its
own. The model answers nobody until it has every session's prompt, so all the turns do overlap.
"""

import asyncio
import json
import resource
import tempfile
import time
from contextlib import asynccontextmanager

from benchmarks.common import MIB, Row, ask, isolated, watch_peak

SIZES = 100, 1000
ANSWER = "word " * 19 + "end"
DEADLINE_S = 600


def allow_many_sockets():
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


@asynccontextmanager
async def request(address, line, body=None):
    """In HTTP/1.0, an answer is bare bytes up to the connection's end."""
    reader, writer = await asyncio.open_connection(*address)
    data = json.dumps(body or {})
    head = f"{line} HTTP/1.0\r\nAuthorization: Bearer t\r\nContent-Length: {len(data)}"
    writer.write(f"{head}\r\n\r\n{data}".encode())
    try:
        status = await reader.readuntil(b"\r\n\r\n")
        assert status.startswith(b"HTTP/1.1 2"), status + await reader.read()
        yield reader
    finally:
        writer.close()


async def call(address, line, body=None):
    async with request(address, line, body) as answer:
        return json.loads(await answer.read() or "null")


async def converse(address, session):
    """Whether its stream brought the whole text, and the outcome `answered`."""
    async with request(address, f"GET /v1/sessions/{session}/events") as stream:
        await call(address, f"POST /v1/sessions/{session}/messages", {"text": "Hello."})
        text = ""
        async for line in stream:
            if not line.startswith(b"data:"):
                continue
            event = json.loads(line.removeprefix(b"data:"))
            if event["type"] == "text.delta":
                text += event["text"]
            elif event["type"] == "receipt" and event["state"] not in ("queued", "sent", "seen"):
                return event["state"] == "answered" and text == ANSWER
    return False


async def take_posts(address, posted, count):
    while len(posted) < count:
        posts = (await call(address, "POST /v1/outboxes/o/fetch?wait_s=1"))["posts"]
        acks = (call(address, f"POST /v1/outboxes/o/posts/{post['key']}/ack") for post in posts)
        await asyncio.gather(*acks)
        posted.update({post["session"]: post["text"] for post in posts if post["kind"] != "notice"})


async def clients(address, count):
    """How many sessions had their answer both streamed and posted, and how long all took."""
    await call(address, "POST /v1/outboxes/o/fetch")
    sessions, posted, began = [f"s{number}" for number in range(count)], {}, time.perf_counter()
    async with asyncio.timeout(DEADLINE_S):
        *streamed, _ = await asyncio.gather(
            *(converse(address, session) for session in sessions),
            take_posts(address, posted, count),
        )
    both = (ok and posted[each] == ANSWER for each, ok in zip(sessions, streamed, strict=True))
    return sum(both), time.perf_counter() - began


async def host(home, cwd, count):
    from harness import CodexRuntime, Harness
    from harness.gateway import Gateway, server

    runtime = CodexRuntime(home=home, cwd=cwd)
    with (
        tempfile.TemporaryDirectory(prefix=".bench-", dir=".") as state,
        server.listen("127.0.0.1", 0) as listener,
    ):
        async with (
            Harness(runtime, state_dir=state, max_concurrent=count) as agent,
            Gateway(agent, token="t", max_streams=count + 1) as gateway,
            server.serving(gateway, listener),
        ):
            await ask(agent, "warm-up")
            rise = watch_peak()
            address = listener.getsockname()
            answered, seconds = await asyncio.to_thread(isolated, clients, address, count)
            ours = rise()
    # The peak of the largest child, which is Codex.
    return answered, seconds, ours, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024


async def with_model(count):
    from harness.testing import Gate, ScriptedModel

    def answer(_):
        if len(model.prompts) > count:
            gate.release()
        return [gate, ANSWER]

    allow_many_sockets()
    gate = Gate()
    async with ScriptedModel("Warm.", default=answer) as model:
        return await asyncio.to_thread(isolated, host, model.home, model.cwd, count)


def crowd():
    few, many = (isolated(with_model, count) for count in SIZES)
    answered, seconds, ours, codex = zip(few, many, strict=True)
    slower, ours_larger, codex_larger = (b / a for a, b in (seconds, ours, codex))
    yield Row(
        f"From {SIZES[0]:,} to {SIZES[1]:,} sessions at once through HTTP, SSE and the outbox, "
        "on the real Codex",
        f"{answered[0]:,} and {answered[1]:,} answered; {seconds[0]:.1f} to {seconds[1]:.1f} s; "
        f"Midturn {ours[0] / MIB:.0f} to {ours[1] / MIB:.0f} MiB more; "
        f"Codex {codex[0] / MIB:,.0f} to {codex[1] / MIB:,.0f} MiB",
        f"time {slower:.1f} times, memory {ours_larger:.1f} and {codex_larger:.1f}",
        "all answered; 12",
        answered == SIZES and max(slower, ours_larger, codex_larger) <= 12,
    )
