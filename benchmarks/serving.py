"""What large bodies and stalled readers cost the HTTP gateway in memory.

Gateway and clients share a process. The clients are bare sockets, and allocate nothing meanwhile.
"""

import asyncio
import json
import socket
from contextlib import ExitStack, asynccontextmanager

from benchmarks.common import MIB, Row, ask, cap_memory, harness_on_standin, isolated, watch_peak

BODY_BYTES = 30_000_000
REPLY = "large 900000"
SPARSE_TABLE = "|a" * 256 + "\n" + "|-" * 256 + "\n" + "a\n" * 256 + "\n"
MARKDOWN = {
    "sparse tables": SPARSE_TABLE * 100,
    "one long link, used often": f"[a]: https://{'a' * 30_000}\n\n" + "[a] " * 8000,
    "list items": "- a\n" * 50_000,
    "emphasis": "*a" * 100_000,
    "a row of stars": "a" + "*" * 199_999,
}


@asynccontextmanager
async def gateway_on_standin():
    """Gives the harness, and a function that sends a request and returns its socket."""
    from harness.gateway import Gateway, server

    async def request(line, body=b""):
        client, loop = stack.enter_context(socket.socket()), asyncio.get_running_loop()
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        client.setblocking(False)
        head = f"{line} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer t\r\n"
        await loop.sock_connect(client, listener.getsockname())
        await loop.sock_sendall(client, f"{head}Content-Length: {len(body)}\r\n\r\n".encode())
        await loop.sock_sendall(client, body)
        return client

    cap_memory()
    with server.listen("127.0.0.1", 0) as listener:
        # The kernel would otherwise take megabytes for each reader, and hide the stall.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        async with (
            harness_on_standin(durable=True) as (agent, _),
            Gateway(agent, token="t") as gateway,
            server.serving(gateway, listener),
        ):
            await ask(agent, "warm-up")
            with ExitStack() as stack:
                yield agent, request


async def status_of(client):
    return int((await asyncio.get_running_loop().sock_recv(client, 12))[-3:])


async def refusal_cost(field, item):
    body = b'{"%b":[%b%b]}' % (
        field.encode(),
        (item + b",") * (BODY_BYTES // (len(item) + 1)),
        item,
    )
    async with gateway_on_standin() as (_, request):
        rise = watch_peak()
        assert await status_of(await request("POST /v1/sessions/s/messages", body)) == 422
        return rise()


def bodies():
    for field, item in (("images", b'"ab"'), ("files", b'{"name":"ab","data":""}')):
        size = isolated(refusal_cost, field, item)
        yield Row(
            f"Refusing a 30 MB body of short strings in `{field}`",
            f"{size / MIB:.0f} MiB more",
            f"{size / BODY_BYTES:.1f} times its size",
            "3",
            size <= 3 * BODY_BYTES,
        )


async def replay_cost(readers):
    """Each begins at another place, so that they have little to share."""
    async with gateway_on_standin() as (agent, request):
        places = []
        async with agent.events("s") as events:
            for _ in range(readers):
                await ask(agent, "s", REPLY)
                places.append((await anext(events)).seq)
                while (await anext(events)).type != "run.ended":
                    pass
        rise = watch_peak()
        for place in places:
            assert await status_of(await request(f"GET /v1/events?after={place}")) == 200
        await asyncio.sleep(5)
        return rise()


async def live_cost(readers):
    async with gateway_on_standin() as (agent, request):
        rise = watch_peak()
        for _ in range(readers):
            assert await status_of(await request("GET /v1/events")) == 200
        for _ in range(4):
            await ask(agent, "s", REPLY)
        await asyncio.sleep(5)
        return rise()


def stalled():
    for measure, cost, readers in (
        ("30 stalled readers, replaying 30 replies of 900 KB", replay_cost, 30),
        ("300 stalled streams, and four replies of 900 KB", live_cost, 300),
    ):
        size = isolated(cost, readers)
        yield Row(
            measure,
            f"{size / MIB:.0f} MiB more",
            f"{size / MIB / readers:.2f} MiB a reader",
            "100 MiB in all",
            size <= 100 * MIB,
        )


async def stall(request, line, readers):
    for client in [await request(line) for _ in range(readers)]:
        assert await status_of(client) == 200
    await asyncio.sleep(1)


async def page_cost(readers, line):
    """Of 40 sessions with a large reply each, and one with 40. Every post is ready."""
    async with gateway_on_standin() as (agent, request):
        async with agent.outbox("o"):
            pass
        for number in range(40):
            await ask(agent, "s", REPLY)
            await ask(agent, f"s{number}", REPLY)
        rise = watch_peak()
        await stall(request, line, readers)
        return rise()


async def attachment_cost(readers):
    from harness.events import Attachment

    async with gateway_on_standin() as (agent, request):
        journal, size = agent._host._journal, 20 * MIB
        journal.save_attachment("s", "a", bytes(size))
        journal.emit(Attachment(session="s", id="a", name="a", media_type="a/b", size=size))
        await ask(agent, "s")
        rise = watch_peak()
        await stall(request, "GET /v1/sessions/s/attachments/a", readers)
        return rise()


async def markdown_cost(text):
    async with gateway_on_standin() as (_, request):
        rise = watch_peak()
        body = json.dumps({"texts": [text]}).encode()
        assert await status_of(await request("POST /v1/markdown", body)) == 200
        return rise()


def answers():
    measures = {
        "30 stalled readers of large answers": {
            "history": (page_cost, 30, "GET /v1/sessions/s/history"),
            "posts": (page_cost, 30, "POST /v1/outboxes/o/fetch"),
            "an attachment": (attachment_cost, 30),
        },
        "Parsing Markdown that unfolds": {
            name: (markdown_cost, text) for name, text in MARKDOWN.items()
        },
    }
    for measure, cases in measures.items():
        costs = {name: isolated(*case) for name, case in cases.items()}
        yield Row(
            measure,
            "; ".join(f"{name} {size / MIB:.0f}" for name, size in costs.items()),
            f"at most {max(costs.values()) / MIB:.0f} MiB more",
            "100 MiB",
            max(costs.values()) <= 100 * MIB,
        )
