"""The longest time for which a hostile input, at its largest legal size, holds the event loop.

Each goes in by its real entry point. The chat products and the model are served from bytes that
are encoded beforehand. A stall counts only as far as this process used the CPU meanwhile, in any
thread, so a busy machine adds little.
"""

import asyncio
import base64
import gc
import io
import json
import logging
import os
import time
from contextlib import asynccontextmanager, suppress

from benchmarks.common import MIB, Row, ask, harness_on_standin, hold_turns, in_parallel, isolated
from benchmarks.serving import MARKDOWN, gateway_on_standin, status_of

TARGET_MS = 100
TEXT_CHARS = MIB - 100
"""The limit of a message, less its label."""
WORDS = {"type": "string", "pattern": r"^(\w+\s?)+$"}
SENTENCE = "Fix the failing authentication test in the deployment pipeline."
DEEP = b"[" * 30_000 + b"]" * 30_000


class Stalls(dict):
    """The longest stall of each input, in milliseconds."""

    @asynccontextmanager
    async def of(self, name):
        def tick(wall, cpu):
            nonlocal timer
            now = time.perf_counter(), time.process_time()
            self[name] = max(self.get(name, 0), 1000 * min(now[0] - wall, now[1] - cpu))
            timer = asyncio.get_running_loop().call_later(0.001, tick, *now)

        gc.collect()
        gc.freeze()  # As `midturn serve` does once it has started.
        timer = None
        tick(time.perf_counter(), time.process_time())
        try:
            yield
            await asyncio.sleep(0.01)
        finally:
            timer.cancel()


def filled(unit, size=TEXT_CHARS):
    return unit * (size // len(unit))


def encode(value):
    return json.dumps(value, separators=(",", ":")).encode()


def picture(kind, **options):
    import PIL.Image

    PIL.Image.new("L", (8, 8)).save(data := io.BytesIO(), kind, **options)
    return data.getvalue()


async def messages(durable=True):
    from harness import File
    from harness.queue.commands import MAX_CHOSEN_CAP

    jpeg, size = picture("JPEG"), 20 * MIB - 1000
    padded = picture("PNG") + os.urandom(size)
    inputs = {
        "labels in a text": {"text": "😀" + filled("\n[midturn", TEXT_CHARS * 9 // 10)},
        "near-labels in a text": {"text": filled("\n" + "[" * 15) + "midturn"},
        "line breaks in a text": {"text": filled("\n") + "😀midturn"},
        "a command of spaces": {"text": filled(" ") + "x"},
        "a long command": {"text": "/" + filled("a") + "-"},
        "a stop with many words": {"text": "/stop" + filled(" é")},
        "a JPEG of stray bytes": {"images": [jpeg[:2] + b"\xff" * size + jpeg[2:]]},
        "a JPEG of empty segments": {"images": [jpeg[:2] + filled(b"\xff\xfe\0\2", size)]},
        "a GIF of stray bytes": {"images": [picture("GIF")[:13] + bytes(size)]},
        "a data URL": {"images": [f"data:;base64,{base64.b64encode(padded).decode()}"]},
        "a file": {"files": [File("a", padded)]},
    }
    stalls = Stalls()
    async with harness_on_standin(durable=durable) as (agent, _):
        await ask(agent, "warm-up", images=[jpeg])
        for name, given in inputs.items():
            async with stalls.of(name):
                receipt = await (await agent.submit(name, **{"text": "Look."} | given)).wait()
            assert receipt.state in ("answered", "handled") or receipt.code == "bad_image", receipt

        await hold_turns(agent, 1)
        async with stalls.of("long texts that wait together"):
            for _ in range(3):
                receipt = await agent.submit(
                    "s0", **inputs["near-labels in a text"], mode="collect"
                )
            await agent.submit("s0", "Go.", mode="interrupt")
            await receipt.wait()
        await agent.submit("s0", f"/queue followup cap:{MAX_CHOSEN_CAP}")
        await hold_turns(agent, 1)
        await in_parallel(lambda number: agent.submit("s0", "Later."), MAX_CHOSEN_CAP, 100)
        for command in ("/status", "/stop"):
            async with stalls.of(f"{command} on a full queue"):
                await agent.submit("s0", command)
    return stalls


async def messages_in_memory():
    return {f"{name}, with no state directory": ms for name, ms in (await messages(False)).items()}


async def bodies():
    from harness.gateway.bodies import (
        MAX_BODY_BYTES,
        MAX_BODY_ESCAPES,
        MAX_FIELD_BYTES,
        MAX_SHORTENED_BYTES,
        MAX_WIDE_BYTES,
    )

    size = MAX_BODY_BYTES - 100
    data = base64.b64encode(picture("PNG") + os.urandom(20 * MIB - 1000)).decode()
    whole = {"images": [f"data:;base64,{data}"], "files": [{"name": "a", "data": data}]}
    wide = "😀".encode() + b"a" * (MAX_WIDE_BYTES - 10)
    escapes = rb"\n" * (MAX_BODY_ESCAPES - 1)
    rest = MAX_FIELD_BYTES - 100 - len(wide) - len(escapes)
    inputs = {
        "a body at all its limits": lambda: encode(whole | {"text": "😀" * (TEXT_CHARS - 500)}),
        "a body of escapes": lambda: b'{"text":"%b"}' % filled(rb"\"", size),
        "a body of one wide string": lambda: b'{"text":"\\u0100%b"}' % filled(b"a", size),
        "a body of one plain string": lambda: b'{"text":"%b"}' % filled(b"a", size),
        "a body of one key": lambda: b'{"%b":1}' % filled(b"a", size),
        "a body of one wrong choice": lambda: b'{"mode":"%b"}' % filled(b"a", size),
        "a body of one file": lambda: encode(
            {"files": [{"name": "", "data": filled("aaaa", size)}]}
        ),
        "a body of all that is slow": lambda: (
            b'{"images":["%b","%b%b"]}' % (wide, escapes, b"a" * rest)
        ),
        "a body of one field many times": lambda: (
            b'{%b"text":""}' % filled(b'"text":"%b",' % filled(b"a"), size)
        ),
        "a body of spaces": lambda: b"{%b}" % filled(b" ", MAX_SHORTENED_BYTES - 2),
        "a body of one number": lambda: b'{"output_schema":%b}' % filled(b"1", size),
        "a body of commas": lambda: b'{"output_schema":[%b0]}' % filled(b"0,", size),
        "a body of brackets": lambda: b'{"output_schema":%b}' % filled(b"[", size),
        "a schema of nested lists": lambda: (
            b'{"output_schema":[%b0]}' % filled(b"[" * 50 + b"]" * 50 + b",", 999_000)
        ),
    }
    texts = MARKDOWN | {"open links": filled("a](![", 200_000), "open images": "![" * 100_000}
    stalls = Stalls()
    async with gateway_on_standin() as (_, request):
        for name, make in inputs.items():
            body = make()
            async with stalls.of(name):
                status = await status_of(
                    await request("POST /v1/sessions/s/messages?wait_s=60", body)
                )
            assert status in (200, 413, 422), (name, status)
        async with stalls.of("a long path"):
            assert await status_of(await request(f"GET /v1/sessions{'/messages' * 7000}/a/b")) < 500
        for name, text in texts.items():
            body = encode({"texts": [text]})
            async with stalls.of(f"the console's Markdown, {name}"):
                assert await status_of(await request("POST /v1/markdown", body)) == 200
    return stalls


@asynccontextmanager
async def serving(respond):
    """`respond(request)` gives the JSON of an answer, or a whole response."""
    from aiohttp import web

    from tests.connectors.loopback import serving

    async def handle(request):
        answer = await respond(request)
        if isinstance(answer, bytes):
            return web.Response(body=answer, content_type="application/json")
        return answer

    async with serving([web.route("*", "/{path:.*}", handle)]) as url:
        yield url


async def model_output():
    from aiohttp import web

    from harness import Harness, Tool
    from harness.runtimes.loop import ChatModel, LoopRuntime

    def stream(*events):
        body = b"".join(b"data: %b\n\n" % event for event in (*events, b"[DONE]"))
        return web.Response(body=body, content_type="text/event-stream")

    def delta(**fields):
        return encode({"choices": [{"delta": fields}]})

    def calling(arguments, count=1):
        function = {"name": "ticket", "arguments": arguments}
        return stream(
            *(delta(tool_calls=[{"id": str(n), "function": function}]) for n in range(count))
        )

    async def respond(request):
        while await request.content.readany():
            pass
        return responses.pop() if responses else stream(delta(content="Done."))

    async def file_ticket(arguments):
        return long_result

    long_result = filled("a line\n", 32 * MIB)
    quoting = encode({"error": {"message": filled("context prompt ")}})
    lists = '{"more":[' + filled("[[]],") + "0]}"
    inputs = {
        "a pattern in an output schema": (stream(delta(content=json.dumps(SENTENCE))), WORDS),
        "a pattern in a tool's schema": (calling(json.dumps({"title": SENTENCE})), None),
        "a structured answer of lists": (stream(delta(content=lists)), {"type": "object"}),
        "a tool's arguments of lists": (calling(lists), None),
        "a tool's long result": (calling("{}"), None),
        "countless tool calls": (calling("{", 8000), None),
        "a stream of single letters": (stream(*[delta(content="a")] * 130_000), None),
        "a deeply nested event": (stream(b'{"error":%b}' % DEEP), None),
        "an error that quotes the message": (web.Response(body=quoting, status=400), None),
    }
    tool = Tool("ticket", "Files one.", {"properties": {"title": WORDS}}, file_ticket)
    stalls, responses = Stalls(), []
    async with (
        serving(respond) as url,
        Harness(LoopRuntime(ChatModel("m", base_url=url)), tools=[tool]) as agent,
    ):
        await ask(agent, "warm-up")
        for name, (response, schema) in inputs.items():
            responses.append(response)
            async with stalls.of(name):
                await (await agent.submit(name, "Go.", output_schema=schema)).wait()
            assert not responses
        image = picture("PNG") + os.urandom(20 * MIB - 1000)
        async with stalls.of("a conversation of eight large pictures"):
            for _ in range(8):
                await ask(agent, "pictures", images=[image])
    return stalls


async def agent_output():
    """An ACP request and redaction are called as their runtimes call them, on the loop."""
    from harness.runtimes.acp.messages import Update
    from harness.runtimes.acp.tools import ToolCall
    from protocol.redaction import Redactor

    lines = [f"{number}\n" for number in range(140_000)]
    edits = {
        "every other line": ("".join(lines[:9000]), "a\n".join(lines[:9000])),
        "a long file": ("".join(lines), "".join(reversed(lines))),
        "one line in 32 MiB": (filled("a line\n", 32 * MIB), filled("a line\n", 32 * MIB) + "a"),
        "empty lines": (filled("\n") + "a", filled("\n") + "b"),
    }
    stalls = Stalls()
    for name, (old, new) in edits.items():
        call, edit = ToolCall(), {"type": "diff", "path": "a", "oldText": old, "newText": new}
        call.patch(Update(kind="edit", content=[edit]))
        async with stalls.of(f"an ACP edit of {name}"):
            assert call.request().detail.startswith("--- a")
    async with stalls.of("an error to redact"):
        Redactor().redact(filled("token "))
    async with harness_on_standin(durable=True) as (agent, _):
        await ask(agent, "warm-up")
        async with stalls.of("a long answer of Codex"):
            await ask(agent, "s", f"large {4 * MIB}")
        async with stalls.of("a long diff of Codex"):
            await ask(agent, "s", f"edit 2 {8 * MIB}")
    return stalls


class Feed:
    """A long poll's answers. `give` returns once the bot has asked for the one after."""

    def __init__(self):
        self._answers = asyncio.Queue()
        self._is_owed = False

    async def give(self, answer):
        self._answers.put_nowait(answer)
        await asyncio.wait_for(self._answers.join(), 300)

    async def poll(self):
        if self._is_owed:
            self._answers.task_done()
        self._is_owed = False
        answer = await self._answers.get()
        self._is_owed = True
        return answer


@asynccontextmanager
async def bot(platform, user, runtime=None):
    from harness.connectors import ChatConnector
    from tests.connectors.paper import harness

    async with harness(runtime) as agent, ChatConnector(platform, users=[user]).open(agent):
        yield agent


async def telegram():
    from harness.connectors.telegram import Telegram

    def batch(sender, **fields):
        message = {"message_id": 1, "chat": {"id": -1, "type": "group"}, "from": {"id": sender}}
        update = {"update_id": 1, "message": message | fields}
        return encode({"ok": True, "result": [update] * 100})

    async def respond(request):
        if request.path.endswith("getUpdates"):
            return await feed.poll()
        return b'{"ok":true,"result":{"username":"the_bot","url":""}}'

    styled = "word"
    for _ in range(16):
        styled = {"type": "code", "text": styled}
    rich = {"blocks": [{"type": "paragraph", "text": styled}] * 500}
    mentions = [{"type": "mention", "offset": 3 * n, "length": 2} for n in range(1365)]
    inputs = {
        "nested styles": batch(2, rich_message=rich),
        "mentions": batch(1, text="@a " * 1365, entities=mentions),
        "deep JSON": batch(2, rich_message="DEEP").replace(b'"DEEP"', DEEP, 5),
    }
    stalls, feed = Stalls(), Feed()
    async with serving(respond) as url, bot(Telegram("9:a", api=url), "1"):
        for name, answer in inputs.items():
            async with stalls.of(f"100 Telegram updates of {name}"):
                await feed.give(answer)
    return stalls


async def matrix():
    from aiohttp import web

    from harness import Route
    from harness.connectors.matrix import Matrix
    from harness.queue.text import MAX_OUTPUT_CHARS
    from tests.connectors.test_posting import saying
    from tests.sessions.toy import Toy

    def batch(sender, **content):
        event = {"type": "m.room.message", "event_id": "$1", "sender": sender}
        events = [event | {"content": {"msgtype": "m.text", "body": "a"} | content}] * 50
        rooms = {f"!{number}": {"timeline": {"events": events}} for number in range(4)}
        return encode({"next_batch": "1", "rooms": {"join": rooms}})

    async def respond(request):
        if "since" in request.query:
            return await feed.poll()
        if "m.room.encryption" in request.path:
            return web.json_response({"errcode": "M_NOT_FOUND"}, status=404)
        if b"THE END" in await request.read():
            posted.set()
        return b'{"user_id":"@bot:b","next_batch":"1","joined":{},"event_id":"$2"}'

    link, size = '<a href="https://matrix.to/#/', 64_000
    blank = {"body": " " * size, "formatted_body": f'{link}@bot:b"> </a>', "msgtype": "m.notice"}
    inputs = {
        "a blank mention": batch("@ann:b", **blank),
        "open links": batch("@ann:b", formatted_body=filled(link + "a" * 1600, size)),
        "escaped links": batch("@ann:b", formatted_body=filled(f'{link}{"%ff" * 9}">a</a>', size)),
        "lists": batch("@eve:b", more=[[]] * (size // 3)),
        "deep JSON": batch("@eve:b", more="DEEP").replace(b'"DEEP"', DEEP, 5),
    }
    replies = {
        "open images": filled("!["),
        "fences": filled("```\n"),
        "a list's markers": filled("- "),
        "tables": filled("a" * 7000 + "|b\n-|-\n" + "c|d\n" * 1500 + "\n"),
        "control characters": "😀" + filled("\x1b"),
        "blank lines": filled(" \n", MAX_OUTPUT_CHARS - 100),
        "accents": "a" + filled("\u0301"),
    }
    toy = Toy(**{name: saying(f"{text}\n\nTHE END") for name, text in replies.items()})
    stalls, feed, posted = Stalls(), Feed(), asyncio.Event()
    async with serving(respond) as url, bot(Matrix(url, "token"), "@ann:b", toy) as agent:
        for name, answer in inputs.items():
            async with stalls.of(f"200 Matrix events of {name}"):
                await feed.give(answer)
        for name in replies:
            posted.clear()
            async with stalls.of(f"a reply of {name}"):
                await ask(agent, name, name, route=Route(channel="matrix", to="!0"))
                await asyncio.wait_for(posted.wait(), 600)
    return stalls


async def slack():
    from aiohttp import web

    from harness.connectors.slack import Slack
    from harness.connectors.slack.bot import MANIFEST

    async def respond(request):
        if request.path == "/socket":
            await (socket := web.WebSocketResponse()).prepare(request)
            await begun.wait()
            await socket.send_json({"type": "hello"})
            with suppress(TypeError):
                await socket.receive_bytes()
            return socket
        if request.query.get("channel") == "D1":
            return history
        if request.query.get("channel") == "D2":
            done.set()
        rooms = {"channels": [{"id": "D1"}, {"id": "D2"}], "messages": []}
        answer = {"ok": True, "user_id": "UBOT", "url": f"{url}/socket"} | rooms
        scopes = ",".join(MANIFEST["oauth_config"]["scopes"]["bot"])
        return web.json_response(answer, headers={"X-OAuth-Scopes": scopes})

    blocks = [{"type": "text", "text": "a", "style": {"bold": True}}] * 2000
    message = {"user": "UEVE", "text": filled("<a>", 40_000), "blocks": blocks}
    page = [message | {"ts": f"{time.time() + 600 + number:.6f}"} for number in range(200)]
    history = encode({"ok": True, "messages": page})
    stalls, begun, done = Stalls(), asyncio.Event(), asyncio.Event()
    async with (
        serving(respond) as url,
        bot(Slack("xoxb-a", "xapp-a", api=f"{url}/"), "UANN"),
        stalls.of("200 messages of Slack's history"),
    ):
        begun.set()
        await asyncio.wait_for(done.wait(), 300)
    return stalls


async def quietly(group):
    logging.getLogger("midturn").setLevel(logging.ERROR)
    return await group()


GROUPS = (messages, messages_in_memory, bodies, model_output, agent_output, telegram, matrix, slack)


def stalls():
    found = {name: ms for group in GROUPS for name, ms in isolated(quietly, group).items()}
    worst = sorted(found, key=found.get, reverse=True)[:3]
    yield Row(
        f"Longest stall of the event loop, over {len(found)} hostile inputs",
        "; ".join(f"{name} {found[name]:.0f}" for name in worst),
        f"{found[worst[0]]:.0f} ms",
        f"{TARGET_MS} ms",
        found[worst[0]] < TARGET_MS,
    )
