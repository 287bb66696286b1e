"""What is kept of a session depends on its own age, and not on other sessions or the date."""

import logging
import time

import anyio
import pytest

from harness import EventsMissed
from tests.sessions.toy import Toy
from tests.watching import virtual_time, watching

DAY_S = 86_400


async def flood(r):
    """Enough to bring on a pruning, which leaves only events of this session."""
    for _ in range(400):
        await r.say("/status", "loud")
    with pytest.raises(EventsMissed, match="no longer kept"):
        async with r.agent.events("loud", after=1):
            pass


async def answered(r, session="quiet", **options):
    await r.settled(await r.say("Hello.", session, **options))
    await anyio.wait_all_tasks_blocked()
    return [event.seq for event in r.events if event.session == session][-1]


@virtual_time
async def test_a_flood_elsewhere_evicts_no_receipt_so_a_retry_does_not_run_again():
    async with watching(Toy(), keep_events=10) as r:
        await answered(r, message_id="m")
        await flood(r)
        assert (await r.say("Hello.", "quiet", message_id="m")).reply == "Done."
    assert r.agent.runtime.given == ["Hello."]


@virtual_time
async def test_after_a_flood_elsewhere_only_a_subscriber_that_missed_something_is_told_so():
    async with watching(Toy(), keep_events=10) as r:
        last = await answered(r)
        await flood(r)
        news = await r.say("/status", "quiet")
        async with r.agent.events("quiet", after=last) as events:
            assert (await anext(events)).id == news.id
        async with r.agent.events("silent so far", after=1):
            pass
        with pytest.raises(EventsMissed) as missed:
            async with r.agent.events("quiet", after=last - 1):
                pass
        assert missed.value.resume_after == last


@virtual_time
async def test_a_subscriber_whose_events_are_pruned_while_it_dawdles_is_told_so():
    async with watching(Toy(), keep_events=10) as r:
        await answered(r)
        async with r.agent.events("quiet", after=0) as events:
            await flood(r)
            with pytest.raises(EventsMissed, match="no longer kept"):
                await anext(events)


@pytest.mark.parametrize(("options", "kept_s"), [({}, 7 * DAY_S), ({"keep_receipts_s": 9e3}, 9e3)])
@virtual_time
async def test_an_id_is_a_duplicate_for_its_time_and_then_new(options, kept_s):
    async with watching(Toy(), **options) as r:
        await answered(r, message_id="m")
        await anyio.sleep(kept_s - 1)
        await answered(r, "other")
        assert await r.agent.receipt("quiet", "m")
        await anyio.sleep(3601)
        await answered(r, "other")
        assert await r.agent.receipt("quiet", "m") is None
        await (await r.say("Once more.", "quiet", message_id="m")).wait()
    assert r.agent.runtime.given[-1] == "Once more."


@virtual_time
async def test_a_session_is_pruned_after_half_a_year_and_the_log_says_so(caplog):
    caplog.set_level(logging.INFO, "midturn")
    async with watching(Toy()) as r:
        await r.say("/queue collect", "quiet")
        await anyio.sleep(179 * DAY_S)
        await r.say("/status", "other")
        assert await r.agent.sessions() == ["quiet"]
        await anyio.sleep(2 * DAY_S)
        await r.say("/status", "other")
        assert await r.agent.sessions() == []
    assert caplog.messages == [
        "pruned 0 events, 1 receipts, 0 idle sessions, 0 attachments, 0 old texts and 0 posts",
        "pruned 0 events, 0 receipts, 1 idle sessions, 0 attachments, 0 old texts and 0 posts",
    ]


@pytest.mark.anyio
@pytest.mark.parametrize("days", [181, -181, 20_000])
async def test_a_jump_of_the_date_deletes_nothing(tmp_path, monkeypatch, days):
    async def assert_kept(r):
        await flood(r)
        assert (await r.agent.status("quiet")).settings.mode == "collect"
        assert await r.agent.receipt("quiet", "m")

    real_time = time.time
    async with watching(Toy(), keep_events=10) as r:
        await r.say("/queue collect", "quiet", message_id="m")
        monkeypatch.setattr(time, "time", lambda: real_time() + days * DAY_S)
        await assert_kept(r)

    async with watching(Toy(), state_dir=tmp_path) as r:
        await r.say("/queue collect", "quiet", message_id="m")
    monkeypatch.setattr(time, "time", lambda: real_time() + 2 * days * DAY_S)
    async with watching(Toy(), state_dir=tmp_path) as r:
        await r.say("/status", "other")  # The first commit of a process brings on a pruning.
        await r.say("/status", "other")
        assert (await r.agent.status("quiet")).settings.mode == "collect"
        assert await r.agent.receipt("quiet", "m")


@pytest.mark.anyio
async def test_a_cursor_is_good_in_its_own_store_alone(tmp_path):
    async with watching(Toy(), state_dir=tmp_path / "own") as r:
        await answered(r)
        own = r.agent.store_id
    for state_dir in (tmp_path / "another", None):
        async with watching(Toy(), state_dir=state_dir) as r:
            await answered(r)
            with pytest.raises(EventsMissed, match="not one of this store's") as missed:
                async with r.agent.events(after=2, store_id=own):
                    pass
            async with r.agent.events(after=missed.value.resume_after, store_id=own) as events:
                assert (await anext(events)).seq == 1
    async with (
        watching(Toy(), state_dir=tmp_path / "own") as r,
        r.agent.events(after=2, store_id=own) as events,
    ):
        assert (await anext(events)).seq == 3
