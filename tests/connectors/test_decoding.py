import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import Raw

from harness.connectors.matrix import events
from harness.connectors.untrusted_json import _repair, decode, decode_batch

OWN_ID = "@bot:example.org"
VALUES = st.recursive(
    st.none() | st.integers() | st.text('[]{}"\\ud8😀'),
    lambda inner: st.lists(inner) | st.dictionaries(st.text('[}"\\'), inner),
    max_leaves=10,
)


@settings(max_examples=60, derandomize=True)
@given(VALUES)
def test_a_repair_leaves_sound_json_as_it_is(value):
    data = json.dumps(value).encode()
    assert _repair(data) == data


@pytest.mark.anyio
async def test_only_what_is_too_deep_or_half_a_pair_is_taken_out():
    deep = b'{"a":[1,' * 50_000 + b'"]"' + b"]}" * 50_000
    batch = await decode_batch(rb'["\ud83d \\ud83d \ud83d\ude00", %b, 7]' % deep, list[Raw])
    text, cut, number = (json.loads(bytes(raw)) for raw in batch)
    assert (text, number) == ("\ufffd \\ud83d 😀", 7)
    assert json.dumps(cut) == '{"a": [1, ' * 31 + '{"a": null}' + "]}" * 31
    assert await decode_batch(b"<html>", list[Raw]) is None


def matrix_message(body, name):
    pill = f'<a href="https://matrix.to/#/{OWN_ID}">{name}</a>'
    content = {"msgtype": "m.text", "body": body, "formatted_body": pill}
    raw = {"type": "m.room.message", "event_id": "$1", "sender": "@a:b", "content": content}
    return events.translate("!r", decode(json.dumps(raw).encode(), events.RoomEvent), OWN_ID)


@pytest.mark.parametrize(
    ("body", "text"),
    [
        (f" {OWN_ID}: hello", "hello"),
        ("Bot,\nhello Bot: there", "hello Bot: there"),
        ("Bots are fun", "Bots are fun"),
        ("ask Bot: now", "ask Bot: now"),
        (f"{OWN_ID}.evil hello", f"{OWN_ID}.evil hello"),
        ("Bot: ", "Bot: "),
    ],
)
def test_a_leading_mention_on_matrix_is_left_out(body, text):
    assert matrix_message(body, "Bot").text == text


def test_a_matrix_mention_whose_name_is_a_space_takes_linear_time():
    body = " " * 1_000_000
    assert matrix_message(body, " ").text == body
