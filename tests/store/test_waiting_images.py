"""A message waits without its images, and the model gets them all the same."""

import tracemalloc

import anyio
import pytest

from harness import QueueSettings
from harness.queue.entry import Entry
from harness.queue.message import (
    SHUTDOWN,
    Message,
    Outcome,
    image_chars,
    with_image_references,
)
from harness.queue.model import State
from harness.receipts import describe
from harness.sessions.journal import message_in_history
from harness.store.records import Batch, MessageChange
from harness.store.sqlite.store import SqliteStore
from harness.testing import Fail
from tests.watching import busy, loop_on, picture

pytestmark = pytest.mark.anyio

URL = "data:image/png;base64," + "A" * 1_000_000


def changing(*entries, is_new):
    batch = Batch()
    for entry in entries:
        receipt = describe(entry)
        batch.events.append(receipt)
        batch.messages["s", entry.id] = MessageChange(entry, receipt, is_new, receipt)
        if entry.outcome:
            batch.history.append(message_in_history(entry, receipt))
    return batch


async def test_a_start_loads_no_images(store):
    entries = [Entry(Message(f"m:{n}", "Look.", "s", images=(URL, URL[:99]))) for n in range(5)]
    await store.commit(changing(*entries, is_new=True))
    tracemalloc.start()
    found = await store.unsettled("s")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(URL) / 2
    assert [image_chars(each.entry.message.images) for each in found] == [len(URL) + 99] * 5
    assert await store.images("s", "m:3") == (URL, URL[:99])


async def test_a_message_keeps_its_images_through_an_edit_and_a_failure(store):
    await store.commit(changing(Entry(Message("m", "Old.", "s", images=(URL,))), is_new=True))
    edited = Message("m", "New.", "s", images=(URL,))
    entry = Entry(with_image_references(edited))
    await store.commit(changing(entry, is_new=True))
    assert [each.entry.message for each in await store.unsettled("s")] == [entry.message]
    entry.settle(Outcome(State.FAILED, SHUTDOWN))
    await store.commit(changing(entry, is_new=False))
    assert await store.unsettled("s") == []
    assert (await store.past_message("s", "m")).failed == edited


@pytest.mark.parametrize("mode", ["steer", "followup"])
async def test_the_model_gets_the_images_of_a_message_that_waited(mode, tmp_path):
    options = {"state_dir": tmp_path, "queue": QueueSettings(mode=mode, debounce_ms=0)}
    async with busy(loop_on, **options) as r:
        photo = await r.say("Old.", images=[picture("red"), picture("blue")])
        assert await r.agent.edit("s", photo.id, "New.")
        r.hold.release()
        assert await r.settled(photo) == ["answered"]
    prompt = r.model.prompts[-1]
    assert prompt.user_texts[-1] == "New."
    assert [url[:22] for url in set(prompt.images)] == ["data:image/png;base64,"] * 2


async def test_a_retry_has_the_images_of_the_message_that_failed(tmp_path):
    options = {"state_dir": tmp_path, "queue": QueueSettings(mode="followup", debounce_ms=0)}
    async with busy(loop_on, "Done.", Fail(404), **options) as r:
        photo = await r.say("Look.", images=[picture()])
        r.hold.release()
        assert await r.settled(photo) == ["failed"]
        [url] = r.model.prompts[-1].images
        assert await r.settled(await r.agent.retry("s", photo.id)) == ["answered"]
    assert r.model.prompts[-1].images[-1] == url


async def test_large_messages_that_arrive_at_once_share_no_commit(tmp_path, monkeypatch):
    monkeypatch.setattr("harness.sessions.journal._MAX_COMMIT_CHARS", 1000)
    commit, counts = SqliteStore.commit, []

    async def counting(store, batch):
        counts.append(sum(change.is_new for change in batch.messages.values()))
        await commit(store, batch)

    monkeypatch.setattr(SqliteStore, "commit", counting)
    async with busy(loop_on, state_dir=tmp_path) as r, anyio.create_task_group() as tasks:
        for number in range(6):
            tasks.start_soon(r.say, "x" * 1000, f"s{number}")
    assert (sum(counts), max(counts)) == (7, 1)
