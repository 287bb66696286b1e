"""Calls between hosts lie in the database, and pass between two releases during an upgrade."""

import json
from pathlib import Path

import pytest

from harness import MidturnError, errors
from harness.cluster import wire
from tests.released import calls
from tests.released.stored import kept

FILES = sorted(Path(__file__).parent.glob("*/calls.jsonl"))
PINNED = [json.loads(line) for file in FILES for line in file.read_text().splitlines()]
FUNCTIONS = {function.__name__: function for function in wire.CALL_KINDS}


def test_every_call_is_pinned_in_todays_form():
    assert calls.not_in(FILES) == [], "a call is new or has changed: see README.md here"


def test_every_pinned_request_is_read_whole():
    requests = [entry for entry in PINNED if "request" in entry]
    assert {entry["call"] for entry in requests} == FUNCTIONS.keys()
    for entry in requests:
        request = wire.read_request(entry["request"].encode())
        function, arguments = wire.read_call(request)
        again = wire.write_request(request.caller, function, request.session, arguments)
        old = json.loads(entry["request"])
        assert kept(json.loads(again), old) == old


def test_every_pinned_result_is_read_whole():
    results = [entry for entry in PINNED if "call" in entry and "answer" in entry]
    assert {entry["call"] for entry in results} == FUNCTIONS.keys()
    for entry in results:
        result = wire.read_answer(FUNCTIONS[entry["call"]], entry["answer"].encode())
        old = json.loads(entry["answer"])
        assert kept(json.loads(wire.write_result(result)), old) == old


@pytest.mark.parametrize(
    ("raised", "expected"),
    [
        ("Moved", wire.Moved),
        ("ConfigError", errors.ConfigError),
        ("NotAllowed", errors.NotAllowed),
        ("StartupError", errors.StartupError),
        ("StoreError", errors.StoreError),
        ("UnknownRequest", errors.UnknownRequest),
        ("HarnessClosed", MidturnError),
        ("KeyError", MidturnError),
    ],
)
def test_a_pinned_error_is_raised_as_its_own_kind(raised, expected):
    answers = [entry["answer"] for entry in PINNED if entry.get("raised") == raised]
    assert answers
    for answer in answers:
        with pytest.raises(expected) as caught:
            wire.read_answer(FUNCTIONS["stop"], answer.encode())
        assert caught.type is expected
        assert str(caught.value) == json.loads(answer).get("text", "")


def test_a_new_call_and_a_new_argument_are_noticed(monkeypatch):
    async def rename(calls, session: str, name: str) -> None: ...

    async def give_up(calls, session: str, force: bool) -> bool: ...

    monkeypatch.setattr(wire, "CALL_KINDS", {rename: None, give_up: None})
    assert {json.loads(line)["call"] for line in calls.not_in(FILES)} == {"rename", "give_up"}
