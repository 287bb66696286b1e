"""Plans, images and what tools take and give all reach the chat."""

import functools
import sys

import pytest

from harness import Tool
from harness.queue.facts import Replied
from harness.runtimes.codex.family.items import Deliveries, image_of, tool_ended
from harness.testing import Call, ScriptedModel
from protocol.messages import parse_item
from tests.runtimes.codex.provider import draw, host_tools
from tests.runtimes.codex.test_tracker import (
    command,
    hear,
    reconnect,
    running,
    said,
    stored,
    turn_completed,
    user,
    whole,
)
from tests.watching import codex_on, picture, scripted_harness, watching

PLAN = {"type": "plan", "id": "plan", "text": "1. Dig"}
MCP_SERVER = """
import json, sys
RESULTS = {
    "initialize": {
        "protocolVersion": "2025-06-18",
        "capabilities": {"tools": {}},
        "serverInfo": {"name": "atlas", "version": "1"},
    },
    "tools/list": {"tools": [{"name": "find", "inputSchema": {"type": "object"}}]},
    "tools/call": {"content": [{"type": "text", "text": "In Norway."}]},
}
for request in map(json.loads, sys.stdin):
    if "id" in request:
        result = RESULTS.get(request["method"], {})
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
"""


@pytest.mark.parametrize("heard", [True, False], ids=["heard", "read back"])
@pytest.mark.parametrize(
    ("items", "reply"),
    [
        ([PLAN], "1. Dig"),
        ([PLAN, said("Here:")], "Here:\n\n1. Dig"),
        ([PLAN, command("completed")], "1. Dig"),
        ([PLAN, said("Hm") | {"phase": "commentary"}], "1. Dig"),
    ],
)
def test_a_plan_is_the_reply(heard, items, reply):
    tracker = running()
    if heard:
        facts = hear(tracker, *(frame for item in items for frame in whole(item)), turn_completed())
    else:
        reconnect(tracker)
        _, history = stored(user("a"), *items, status="completed")
        tracker.find_ended(history, Deliveries(["a"]), None, "lost")
        facts = tracker.items.take_facts()
    assert [fact for fact in facts if isinstance(fact, Replied)] == [Replied(reply)]


@pytest.mark.anyio
async def test_a_turn_in_plan_mode_replies_with_its_plan():
    async with scripted_harness(codex_on, "OK", "<proposed_plan>\n1. Dig\n</proposed_plan>") as r:
        await r.settled(await r.say("hello"))
        mode = {"mode": "plan", "settings": {"model": "scripted"}}
        settings = {"threadId": r.model.prompts[0].thread, "collaborationMode": mode}
        await r.agent.runtime.request("thread/settings/update", settings)
        message = await r.say("plan it")
        await r.settled(message)
    assert message.reply.strip() == "1. Dig"


@pytest.mark.anyio
async def test_a_generated_image_is_attached(monkeypatch):
    async with ScriptedModel(lambda prompt: prompt.call("imagegen", {"prompt": "a cat"})) as model:
        draw(monkeypatch, model, picture())
        async with watching(codex_on(model)) as r:
            await r.settled(await r.say("draw"))
    (image,) = r.all("attachment")
    assert (image.name, image.media_type, image.size) == ("image.png", "image/png", len(picture()))
    assert [(tool.detail, tool.output) for tool in r.all("tool.ended")] == [("a cat", "")]


@pytest.mark.parametrize("result", [None, "", "not base64", "PHN2Zy8+", "é"])
def test_an_image_without_data_is_a_notice_and_its_path_is_not_read(tmp_path, result):
    path = tmp_path / "private.png"
    path.write_bytes(picture())
    item = parse_item({"type": "imageGeneration", "result": result, "savedPath": str(path)})
    assert image_of(item).code == "image_missing"


@pytest.mark.anyio
async def test_an_mcp_tool_shows_its_arguments_when_it_asks_and_its_output_when_it_ends():
    server = {"command": sys.executable, "args": ["-c", MCP_SERVER], "required": True}
    options = {"config": {"mcp_servers.atlas": server}, "approval_policy": "on-request"}
    runtime = functools.partial(codex_on, **options)
    async with scripted_harness(runtime, lambda p: p.call("find", {"town": "Tromsø"})) as r:
        await r.say("where?")
        request = await r.event("approval.requested")
        await r.agent.approve("s", request.request_id)
        ended = await r.event("tool.ended")
    assert (request.detail, ended.output) == ('{"town": "Tromsø"}', "In Norway.")


@pytest.mark.anyio
async def test_a_host_tool_shows_its_output():
    async def add(arguments):
        return "3"

    tools = [Tool("add", "Adds.", {"type": "object"}, add)]
    async with scripted_harness(codex_on, Call("add", {"to": 2}), tools=tools) as r:
        await r.say("add")
        ended = await r.event("tool.ended")
    assert (ended.detail, ended.output) == ('{"to":2}', "3")


@pytest.mark.anyio
async def test_a_web_search_shows_its_query(monkeypatch):
    host_tools(monkeypatch)
    search = Call("web_search_call", {"action": {"type": "search", "query": "tides"}})
    async with scripted_harness(codex_on, [search, "High."]) as r:
        await r.say("look it up")
        ended = await r.event("tool.ended")
    assert (ended.name, ended.detail) == ("web_search", "tides")


@pytest.mark.parametrize(
    ("kind", "fields", "shown"),
    [
        ("mcpToolCall", {"error": {"message": "down"}}, ("", "down")),
        ("mcpToolCall", {"result": {"content": [], "structuredContent": [1]}}, ("", "[1]")),
        ("mcpToolCall", {"result": {"content": [{"type": "image", "data": "x"}]}}, ("", "[image]")),
        ("mcpToolCall", {"result": {"content": [{"resource": {"text": "hi"}}, 7]}}, ("", "hi")),
        ("webSearch", {"action": {"url": "page"}, "results": ["hit"]}, ("page", '["hit"]')),
        ("imageView", {"path": "/a.png"}, ("/a.png", "")),
        ("imageGeneration", {"failure": {"type": "limit"}}, ("", '{"type":"limit"}')),
        ("collabAgentToolCall", {"prompt": "count"}, ("count", "")),
        ("sleep", {"durationMs": 50}, ("50 ms", "")),
    ],
)
def test_each_kind_of_tool_shows_what_it_took_and_gave(kind, fields, shown):
    ended = tool_ended(parse_item({"type": kind, "id": "call", **fields}))
    assert (ended.detail, ended.output) == shown
