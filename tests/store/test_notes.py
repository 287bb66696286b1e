"""Notes, on every store."""

import anyio
import pytest

from harness import ConfigError
from harness.store.notes import MAX_KEY_BYTES, MAX_VALUE_BYTES, Notes

pytestmark = pytest.mark.anyio


async def test_books_are_apart_and_take_any_key_and_value(store):
    one, two = Notes(store.notes, "one"), Notes(store.notes, "two")
    written = {"": b"", "\0'%s": b"\0\xff", "\ud800": b"x", "k" * MAX_KEY_BYTES: b"y"}
    for key, value in written.items():
        await one.put(key, b"old")
        await one.put(key, value)
    assert (await one.items(), await one.get("")) == (written, b"")
    assert (await two.items(), await two.get(""), await two.remove("")) == ({}, None, False)
    assert (await one.remove(""), await one.get("")) == (True, None)


async def test_of_several_who_add_one_wins_and_all_learn_its_value(store):
    notes, got = Notes(store.notes, "book"), []

    async def add(value):
        got.append(await notes.add("key", value))

    async with anyio.create_task_group() as tasks:
        for number in range(8):
            tasks.start_soon(add, bytes([number]))
    assert got == [await notes.get("key")] * 8


async def test_only_the_last_writes_of_a_bounded_book_stay(store):
    bounded, other = Notes(store.notes, "bounded", keep=3), Notes(store.notes, "other")
    for key in "abcda":
        await bounded.put(key, b"")
        await other.put(key, b"")
    assert (list(await bounded.items()), list(await other.items())) == (list("acd"), list("abcd"))


async def test_notes_outlive_the_process_if_the_store_does(open_it):
    async with open_it() as store:
        await Notes(store.notes, "book").put("key", b"value")
    async with open_it() as store:
        assert (await Notes(store.notes, "book").get("key") == b"value") == store.durable


async def test_what_is_past_a_limit_is_refused(store):
    notes = Notes(store.notes, "book")
    for key, value in (("é" * MAX_KEY_BYTES, b""), ("", bytes(MAX_VALUE_BYTES + 1)), ("", "text")):
        with pytest.raises(ConfigError):
            await notes.put(key, value)
    for name, keep in (("a book", None), ("book", 0)):
        with pytest.raises(ConfigError):
            Notes(store.notes, name, keep)
    assert await notes.items() == {}
