"""Nothing that the Codex under test can send goes by without a decision on it."""

import json
import logging

import anyio
import pytest

from harness.conformance.drift import shapes
from harness.runtimes.codex import names as decisions
from harness.runtimes.codex import notices
from protocol.connection import Connection
from protocol.strict import generate_schema
from tests.puppet import puppeted
from tests.runtimes.codex.hosts import answered, one_host
from tests.watching import virtual_time

TABLES = {
    "items": decisions.ITEMS,
    "errors": decisions.ERRORS,
    "notifications": decisions.NOTIFICATIONS,
    "requests": decisions.REQUESTS,
}


@pytest.fixture(scope="module")
def schema():
    return anyio.run(generate_schema)


def names(schema):
    def variants(name):
        return shapes(schema, {"$ref": f"#/definitions/v2/{name}"})

    def methods(wanted):
        return {method for kind, method in schema.frames if kind == wanted}

    return {
        "items": {item.tag for item in variants("ThreadItem")},
        "errors": {
            code for error in variants("CodexErrorInfo") for code in (*error.values, *error.fields)
        },
        "notifications": methods("ServerNotification"),
        "requests": methods("ServerRequest"),
    }


def undecided(schema):
    return {name for table, found in names(schema).items() for name in found - set(TABLES[table])}


def test_every_name_in_the_schema_has_a_decision(schema):
    assert undecided(schema) == set(), "decide on these in names.py"


@pytest.mark.parametrize(
    ("table", "name"),
    [
        ("items", "plan"),
        ("errors", "unauthorized"),
        ("errors", "httpConnectionFailed"),
        ("notifications", "model/rerouted"),
        ("requests", "item/tool/call"),
    ],
)
def test_a_name_without_a_decision_is_found(schema, monkeypatch, table, name):
    monkeypatch.delitem(TABLES[table], name)
    assert name in undecided(schema)


def test_each_notification_that_is_to_be_a_notice_is_worded():
    for method, use in decisions.NOTIFICATIONS.items():
        if use is decisions.Use.NOTICE:
            with pytest.raises(KeyError):  # It reads the frame. An unknown method gives `None`.
                notices.read_warning(method, {})


@virtual_time
async def test_what_has_no_decision_is_logged_once_and_the_turn_goes_on(caplog):
    caplog.set_level(logging.INFO, "midturn")
    async with puppeted() as r:
        message = await r.say("start")
        turn = await r.codex.turn()
        for _ in range(2):
            await turn.notify("thread/weather")
            await turn.notify("thread/name/updated")
            await turn.item("hologram")
            answer = await r.codex.ask("item/favour", threadId=turn.thread)
            assert (await answer())["error"]["code"] == -32601
        await turn.answer()
        assert await r.settled(message) == ["answered"]
    logged = ["thread/weather", "hologram", "item/favour", "thread/name/updated"]
    assert [caplog.text.count(name) for name in logged] == [1, 1, 1, 0]
    assert r.all("notice") == []


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("listener", [None, "on_notification", "record"])
async def test_codex_sends_what_is_ignored_only_if_somebody_wants_every_frame(
    listener, anyio_backend, monkeypatch, tmp_path
):
    methods, take = set(), Connection._take

    def note(connection, line):
        methods.add(json.loads(line).get("method"))
        take(connection, line)

    monkeypatch.setattr(Connection, "_take", note)
    options = {"on_notification": lambda _: None, "record": tmp_path / "turn.jsonl"}
    async with one_host({name: options[name] for name in options if name == listener}) as r:
        await answered(r, "hello")
    assert "turn/completed" in methods
    assert ("thread/started" in methods) == bool(listener)
