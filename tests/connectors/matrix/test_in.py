"""What comes in from a real Synapse, judged by the prompts of the real Codex."""

import anyio
import pytest

from harness.connectors.matrix.sync import TIMELINE_LIMIT
from harness.testing import Gate
from tests.connectors.matrix.synapse import bodies, thread_of
from tests.sessions.toy import Toy
from tests.watching import picture, texts

pytestmark = [pytest.mark.anyio, pytest.mark.synapse]


def heard(model):
    return [texts(prompt)[-1] for prompt in model.prompts]


async def test_a_group_is_answered_on_mentions_replies_and_own_threads_of_those_let_in(w):
    room = await w.ann.room(w.bot, w.ben, w.eve)
    pill = {"formatted_body": f'<a href="https://matrix.to/#/{w.bot.id}">Bot</a>: pill'}
    await w.eve.call("PUT", f"profile/{w.eve.id}/displayname", {"displayname": w.ann.id})
    async with w.serving(users=[w.ann.id, w.ben.id, w.bot.id]):
        chatter = await w.ann.say(room, "chatter")
        await w.ben.say(room, "their thread", thread=chatter)
        await w.ben.say(room, "reply to Ann", reply_to=chatter)
        await w.eve.say(room, "stranger", mention=w.bot)
        [sign] = await w.ann.read(room, w.bot, 1)
        assert sign["content"]["body"].endswith(f"Your id is {w.eve.id}")
        await w.bot.say(w.dm, "itself", mention=w.bot)
        await w.ben.say(room, "a bot", mention=w.bot, msgtype="m.notice")
        await w.ben.put(room, "m.room.message", {"msgtype": "m.text", "body": "", "info": 7})

        root = await w.ann.say(room, f"{w.bot.id}: mention")
        _, first = await w.ann.read(room, w.bot, 2)
        # As another Midturn would post it.
        await w.ben.put(room, "m.room.message", first["content"])
        await w.ben.say(room, "in its thread", thread=root)
        await w.ann.read(room, w.bot, 3)
        reply = await w.ben.say(room, "reply", reply_to=first["event_id"])
        await w.ann.read(room, w.bot, 4)
        pilled = await w.ann.say(room, "Bot: pill", **pill)
        _, *posts = await w.ann.read(room, w.bot, 5)
    assert heard(w.model) == ["mention", "in its thread", "reply", "pill"]
    assert bodies(posts) == [f"Re: {text}" for text in heard(w.model)]
    assert [thread_of(post) for post in posts] == [root, root, reply, pilled]
    # The reply is outside the thread, but goes on in the session whose post it answers.
    assert [len(texts(prompt)) for prompt in w.model.prompts] == [1, 2, 3, 1]


async def test_it_joins_for_those_let_in_alone_and_takes_no_history(w):
    theirs, ours = await w.eve.room(), await w.ann.room()
    await w.ann.say(w.dm, "before the first start")
    await w.ann.say(ours, "before the invitation")
    async with w.serving():
        await w.eve.invite(theirs, w.bot)
        await w.ann.invite(ours, w.bot)
        await w.ann.until_joined(ours, w.bot)
        await w.ann.say(ours, "after")
        [post] = await w.ann.read(ours, w.bot, 1)
    assert (heard(w.model), thread_of(post)) == (["after"], None)
    assert w.bot.id not in await w.eve.members(theirs)


async def test_what_was_sent_while_it_was_down_is_taken_once_however_much_followed(w):
    room, later = await w.ann.room(w.bot, w.eve), await w.ann.room()
    async with w.serving():
        await w.ann.say(w.dm, "up")
        await w.ann.read(w.dm, w.bot, 1)
    await w.ann.say(room, "buried", mention=w.bot)
    await w.ann.delete(w.dm, await w.ann.say(w.dm, "taken back"))
    await w.ann.say(w.dm, "down")
    await w.ann.say(later, "history")
    await w.ann.invite(later, w.bot)
    for _ in range(TIMELINE_LIMIT + 1):
        await w.eve.say(room, "chatter")
    async with w.serving():
        await w.ann.until_joined(later, w.bot)
        await w.ann.say(later, "joined")
        assert bodies(await w.ann.read(later, w.bot, 1)) == ["Re: joined"]
        assert bodies(await w.ann.read(room, w.bot, 1)) == ["Re: buried"]
        assert bodies(await w.ann.read(w.dm, w.bot, 2)) == ["Re: up", "Re: down"]
    assert sorted(heard(w.model)) == ["buried", "down", "joined", "up"]


async def test_after_a_kick_and_a_new_invitation_what_lay_between_is_history(w):
    async with w.serving():
        await w.ann.call("POST", f"rooms/{w.dm}/kick", {"user_id": w.bot.id})
        await w.ann.say(w.dm, "behind its back")
        await w.ann.invite(w.dm, w.bot)
        await w.ann.until_joined(w.dm, w.bot)
        await w.ann.say(w.dm, "welcome back")
        await w.ann.read(w.dm, w.bot, 1)
    await w.ann.say(w.dm, "before its new name")
    await w.bot.call("PUT", f"profile/{w.bot.id}/displayname", {"displayname": "Renamed"})
    async with w.serving():
        await w.ann.read(w.dm, w.bot, 2)
    assert heard(w.model) == ["welcome back", "before its new name"]


async def test_the_cursor_does_not_pass_a_message_that_was_not_stored(w, monkeypatch):
    tried = anyio.Event()

    async def submit(*arguments, **options):
        tried.set()
        await anyio.sleep_forever()

    async with w.serving() as watch:
        monkeypatch.setattr(watch.agent, "submit", submit)
        await w.ann.say(w.dm, "cut off")
        await tried.wait()
    async with w.serving():
        assert bodies(await w.ann.read(w.dm, w.bot, 1)) == ["Re: cut off"]


async def test_an_edit_and_a_deletion_change_what_waits(w):
    w.model.add([gate := Gate(), "Re: first"])
    async with w.serving() as watch:
        _, typo, oops = [await w.ann.say(w.dm, text) for text in ("first", "tpyo", "oops")]
        await watch.event("receipt", id=oops, state="queued")
        await w.ann.edit(w.dm, typo, "typo")
        await w.ann.delete(w.dm, oops)
        await watch.event("receipt", id=oops, state="cancelled")
        await w.ann.say(w.dm, "last")
        gate.release()
        await w.ann.read(w.dm, w.bot, 3)
    assert heard(w.model) == ["first", "typo", "last"]


async def test_a_photo_and_a_file_reach_the_model_and_a_lost_file_is_told(w):
    photo = {"url": await w.ann.upload(picture()), "info": {"mimetype": "image/png"}}
    table = {"url": await w.ann.upload(b"a,b"), "filename": "sums.csv"}
    async with w.serving():
        await w.ann.say(w.dm, "red.png", msgtype="m.image", **photo)
        await w.ann.read(w.dm, w.bot, 1)
        await w.ann.say(w.dm, "add these", msgtype="m.file", **table)
        await w.ann.read(w.dm, w.bot, 2)
        await w.ann.say(w.dm, "a.txt", msgtype="m.file", url="mxc://test.invalid/none")
        posts = await w.ann.read(w.dm, w.bot, 3)
        asked = w.model.prompts[1].user_texts[-1]
        assert "add these" in asked and "sums.csv" in asked
    assert len(w.model.prompts[0].images) == 1
    assert bodies(posts)[2].endswith("not read that message: 404 M_NOT_FOUND")


async def test_an_encrypted_room_is_told_once(w):
    algorithm = {"algorithm": "m.megolm.v1.aes-sha2"}
    room = await w.ann.room(
        w.bot, initial_state=[{"type": "m.room.encryption", "content": algorithm}]
    )
    for count in (1, 2):
        async with w.serving(Toy()):
            for _ in range(2):
                await w.ann.put(room, "m.room.encrypted", algorithm | {"ciphertext": "AAAA"})
                await w.ann.read(room, w.bot, 1)
            await w.ann.say(w.dm, "hello")
            await w.ann.read(w.dm, w.bot, count)
    [told] = bodies(await w.ann.read(room, w.bot))
    assert told.startswith("This room is encrypted")


async def test_events_that_are_slow_to_match_or_oddly_shaped_hold_nobody_up(w):
    room = await w.ann.room(w.bot, w.eve)
    blank_pill = f'<a href="https://matrix.to/#/{w.bot.id}"> </a>'
    async with w.serving(Toy()):
        for _ in range(20):
            await w.eve.say(room, " " * 60_000, formatted_body=blank_pill)
        await w.eve.say(room, "odd", mention=w.bot, info=[[[]]], filename={})
        await w.ann.say(room, "hello", mention=w.bot)
        assert bodies(await w.ann.read(room, w.bot, 1)) == ["Done."]
