import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from protocol.messages import TextDelta, join_deltas


def delta(text, thread="t", item="i", turn="u", **frame):
    params = {"threadId": thread, "turnId": turn, "itemId": item, "delta": text}
    return msgspec.json.encode({"method": "item/agentMessage/delta", "params": params, **frame})


def test_each_threads_deltas_are_joined_up_to_a_frame_of_another_kind():
    lines = [delta("a"), delta("x", "other"), delta("b", emittedAtMs=1), b"{}", delta("c")]
    assert list(join_deltas(lines)) == [
        TextDelta("t", "u", "i", "ab"),
        TextDelta("other", "u", "i", "x"),
        b"{}",
        TextDelta("t", "u", "i", "c"),
    ]


@pytest.mark.parametrize(
    "line",
    [
        delta("a request", id=7),
        delta(5),
        delta("cut off")[:-3],
        delta("é").replace("é".encode(), b"\xff"),
        json.dumps(json.loads(delta("with spaces"))).encode(),
    ],
)
def test_what_is_no_plain_delta_is_passed_on_as_it_came(line):
    assert list(join_deltas([delta("a"), line])) == [TextDelta("t", "u", "i", "a"), line]


names = st.sampled_from("ab")


@given(st.lists(st.none() | st.tuples(st.text(min_size=1, max_size=2), names, names, names)))
def test_a_thread_hears_the_same_characters_of_the_same_items_in_the_same_order(frames):
    lines, sent, heard = [], {"a": [], "b": []}, {"a": [], "b": []}

    def note(threads, frame):
        if frame is None:
            for characters in threads.values():
                characters.append("another frame")
            return
        text, thread, item, turn = frame
        threads[thread] += [(character, item, turn) for character in text]

    for frame in frames:
        note(sent, frame)
        lines.append(b"{}" if frame is None else delta(*frame))
    for each in join_deltas(lines):
        if isinstance(each, TextDelta):
            note(heard, (each.delta, each.thread_id, each.item_id, each.turn_id))
        else:
            note(heard, None)
    assert heard == sent
