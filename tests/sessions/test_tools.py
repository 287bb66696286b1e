"""What a host's tool may be and return, and what it knows of its caller."""

import json
import sqlite3
import threading
from contextlib import closing
from dataclasses import dataclass
from datetime import date
from functools import partial
from pathlib import Path
from types import MappingProxyType

import pydantic
import pytest

from harness import Route, Tool, current_caller
from harness.runtimes import host_calls
from harness.runtimes.tools import execute
from harness.testing import Call
from tests.watching import WAIT_S, eventually, scripted_harness

pytestmark = pytest.mark.anyio


def whoami(arguments):
    caller = current_caller()
    on_loop = threading.current_thread() is threading.main_thread()
    return {"who": [caller.session, caller.sender, caller.route.to], "on_loop": on_loop}


WHOAMI = Tool("whoami", "Names the caller.", {"type": "object"}, whoami)


async def result_of(run):
    async with host_calls.open_host_calls() as calls:
        return await execute(Tool("t", "", {}, run), {}, calls)


async def test_a_plain_tool_knows_its_caller_and_its_result_is_json(runtime):
    async with scripted_harness(runtime, Call("whoami"), tools=[WHOAMI]) as r:
        await r.settled(await r.say("who?", sender="ana", route=Route(to="#dev")))
    (result,) = r.model.prompts[-1].tool_results
    assert json.loads(result) == {"who": ["s", "ana", "#dev"], "on_loop": False}
    assert current_caller() is None


@dataclass
class Row:
    day: date


class Order(pydantic.BaseModel):
    paid: bool


@pytest.mark.parametrize(
    ("result", "text"),
    [
        ("it's plain", "it's plain"),
        (None, "null"),
        ([True, "é", ("a",)], '[true, "é", ["a"]]'),
        ({1: Row(date(2026, 1, 2))}, '{"1": {"day": "2026-01-02"}}'),
        (MappingProxyType({"at": Path("/a")}), '{"at": "/a"}'),
        (Order(paid=False), '{"paid": false}'),
        ({"a": {"id": 7}}.values(), '[{"id": 7}]'),
        ({(1, 2): "no JSON"}, "{(1, 2): 'no JSON'}"),
    ],
)
async def test_a_result_is_text_or_json(result, text):
    assert await result_of(lambda _: result) == (text, False)


async def test_the_rows_of_a_query_keep_their_columns():
    def query(_):
        with closing(sqlite3.connect(":memory:")) as database:
            database.row_factory = sqlite3.Row
            return database.execute("SELECT 7 AS id").fetchall()

    assert await result_of(query) == ('[{"id": 7}]', False)


async def test_a_result_that_holds_itself_is_no_failure():
    cycle = {}
    cycle["parent"] = cycle
    assert await result_of(lambda _: cycle) == ("{'parent': {...}}", False)


async def test_a_result_with_a_lone_surrogate_is_not_lost():
    result = await result_of(lambda _: {"name": "a\udc80"})
    assert not result.failed and json.loads(result.text.encode())["name"].startswith("a")


async def test_what_is_async_in_any_form_runs_on_the_loop():
    async def thread(*_):
        return threading.get_ident()

    class Callable:
        __call__ = thread

    for run in (thread, partial(thread, 1), Callable(), lambda _: thread()):
        assert (await result_of(run)).text == str(threading.get_ident())


@pytest.mark.parametrize("error", [KeyError, SystemExit, StopIteration])
async def test_what_a_plain_tool_raises_fails_only_its_call(error):
    def run(_):
        raise error

    assert (await result_of(run)).failed


async def test_a_plain_tool_that_blocks_holds_up_no_other_session_and_no_stop(runtime, monkeypatch):
    monkeypatch.setattr(host_calls, "GRACE_S", 0.05)
    began, release = threading.Event(), threading.Event()
    tool = Tool("block", "Blocks.", {}, lambda _: began.set() or release.wait(WAIT_S))
    async with scripted_harness(runtime, Call("block"), tools=[tool]) as r:
        try:
            await r.say("block")
            await eventually(began.is_set)
            assert await r.settled(await r.say("hello", "other")) == ["answered"]
            assert (await r.agent.stop("s")).unconfirmed
        finally:
            release.set()
