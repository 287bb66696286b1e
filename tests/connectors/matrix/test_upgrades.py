"""Room upgrades on a real Synapse."""

import pytest

from harness.connectors import poster
from protocol.backoff import Backoff
from tests.connectors.matrix.synapse import bodies, thread_of
from tests.connectors.test_moves import PROFILES, Witness
from tests.watching import eventually, texts

pytestmark = [pytest.mark.anyio, pytest.mark.synapse]

PUBLIC = {"preset": "public_chat"}
UNREAD = "I have not read that message."


@pytest.fixture
def toy(monkeypatch):
    monkeypatch.setattr(poster, "_BACKOFF", Backoff(0.05, 0.05))
    return Witness()


def serving(w, toy, *read_only_rooms):
    return w.serving(toy, rooms=dict.fromkeys(read_only_rooms, "docs"), profiles=PROFILES)


def claiming(room):
    return {"creation_content": {"predecessor": {"room_id": room}}}


async def tombstone(person, room, new):
    content = {"body": "Replaced", "replacement_room": new}
    await person.call("PUT", f"rooms/{room}/state/m.room.tombstone", content)


async def first_answer(w, room, text="hello"):
    await w.ann.until_joined(room, w.bot)
    await w.ann.say(room, text, mention=w.bot)
    return bodies(await w.ann.read(room, w.bot, 1))[0]


@pytest.mark.parametrize("version", ["11", "12"])
async def test_codex_goes_on_with_the_conversation_and_the_profile(w, version):
    async with w.serving(rooms={w.dm: "docs"}, profiles=PROFILES) as watch:
        await first_answer(w, w.dm, "before")
        new = await w.ann.upgrade(w.dm, w.bot, version=version)
        assert await first_answer(w, new, "after") == "Re: after"
        [session] = await watch.agent.sessions()
        assert (await watch.agent.status(session)).profile == "docs"
    assert texts(w.model.prompts[-1]) == ["before", "after"]


async def test_a_threads_answer_waits_for_a_strangers_invitation_and_begins_the_thread_anew(
    w, toy, caplog
):
    old = await w.eve.room(w.bot, w.ann)
    async with serving(w, toy, old):
        root = await w.ann.say(old, "slow", mention=w.bot)
        await eventually(lambda: toy.runs)
        new = await w.eve.upgrade(old, w.ann)
        await w.ann.call("POST", f"join/{new}", {})
        toy.go.set()
        await eventually(lambda: "the bot is not in yet" in caplog.text)
    async with serving(w, toy, old):
        await w.eve.invite(new, w.bot)
        [answer] = await w.ann.read(new, w.bot, 1)
    async with serving(w, toy, old):
        await w.ann.say(new, "no mention", thread=answer["event_id"])
        posts = await w.ann.read(new, w.bot, 2)
    assert bodies(posts) == ["Re: slow", "Re: no mention"]
    assert [thread_of(post) for post in posts] == [None, answer["event_id"]]
    assert toy.runs == [(t, f"matrix:{old}:{root}", "read-only") for t in ("slow", "no mention")]


@pytest.mark.parametrize("named", [0, -1], ids=["first id", "last id"])
async def test_a_chain_of_upgrades_while_the_bot_is_down(w, toy, named):
    ids = [await w.ann.room(w.bot, **PUBLIC)]
    async with serving(w, toy, ids[0]):
        await first_answer(w, ids[0], "first")
    await w.ann.say(ids[0], "backlog")
    for _ in range(3):
        ids.append(await w.ann.upgrade(ids[-1]))
    async with serving(w, toy, ids[named]):
        await w.ann.read(ids[-1], w.bot, 1)
        await w.ann.say(ids[-1], "after")
        assert bodies(await w.ann.read(ids[-1], w.bot, 2)) == ["Re: backlog", "Re: after"]
    session = f"matrix:{ids[0]}:"
    assert toy.runs == [(text, session, "read-only") for text in ("first", "backlog", "after")]


async def test_a_room_that_claims_to_succeed_another_is_not_served_until_that_one_agrees(w, toy):
    async with serving(w, toy, w.dm):
        await first_answer(w, w.dm, "first")
        new = await w.ann.room(w.bot, **claiming(w.dm))
        assert (await first_answer(w, new, "too early")).startswith(UNREAD)
        await w.ann.say(w.dm, "still here")
        await w.ann.read(w.dm, w.bot, 2)
        await tombstone(w.ann, w.dm, new)
        await w.ann.say(new, "agreed")
        await w.ann.read(new, w.bot, 2)

        # The old room cannot give itself away a second time.
        rival = await w.ann.room(w.bot, **claiming(w.dm))
        await tombstone(w.ann, w.dm, rival)
        assert (await first_answer(w, rival, "rival")).startswith(UNREAD)
    texts = ("first", "still here", "agreed")
    assert toy.runs == [(text, f"matrix:{w.dm}:", "read-only") for text in texts]


async def test_one_rooms_word_alone_joins_no_conversations(w, toy):
    pusher = await w.ann.room(w.bot)
    async with serving(w, toy):
        await first_answer(w, w.dm, "ours")
        claimer = await w.ann.room(w.bot, **claiming(w.dm))
        await tombstone(w.ann, pusher, w.dm)
        assert await first_answer(w, claimer, "claimer") == "Re: claimer"
        assert await first_answer(w, pusher, "pusher") == "Re: pusher"
    assert [run[1] for run in toy.runs] == [f"matrix:{r}:" for r in (w.dm, claimer, pusher)]


async def test_a_chain_whose_middle_is_closed_to_the_bot_does_not_get_the_default_profile(w, toy):
    ids = [w.dm]
    for _ in range(3):
        ids.append(await w.ann.upgrade(ids[-1]))
    async with serving(w, toy, w.dm):
        await w.ann.invite(ids[3], w.bot)
        assert (await first_answer(w, ids[3], "too early")).startswith(UNREAD)
        for room in ids[1:3]:
            await w.ann.invite(room, w.bot)
            await w.ann.until_joined(room, w.bot)
        await w.ann.say(ids[3], "after")
        await w.ann.read(ids[3], w.bot, 2)
    assert toy.runs == [("after", f"matrix:{w.dm}:", "read-only")]


async def test_the_config_names_a_new_room_that_the_bot_enters_after_leaving_the_old(w, toy):
    async with serving(w, toy, w.dm):
        await first_answer(w, w.dm, "first")
    new = await w.ann.upgrade(w.dm)
    await w.ann.call("POST", f"rooms/{w.dm}/kick", {"user_id": w.bot.id})
    await w.ann.invite(new, w.bot)
    async with serving(w, toy, new):
        await first_answer(w, new, "after")
    assert toy.runs == [(text, f"matrix:{w.dm}:", "read-only") for text in ("first", "after")]


async def test_a_bot_that_is_kicked_from_the_new_room_stays_out(w, toy):
    old = await w.ann.room(w.bot, **PUBLIC)
    async with serving(w, toy):
        new = await w.ann.upgrade(old)
        await first_answer(w, new)
        await w.ann.call("POST", f"rooms/{new}/kick", {"user_id": w.bot.id})
    async with serving(w, toy):
        await first_answer(w, w.dm)
    assert w.bot.id not in await w.ann.members(new)
