"""What a message on a real Synapse brings with it, judged by the prompts of the real Codex."""

import pytest

from harness import Route
from tests.connectors.matrix.synapse import bodies
from tests.connectors.test_context import has
from tests.watching import picture

pytestmark = [pytest.mark.anyio, pytest.mark.synapse]


def read(w, number):
    return "\n".join(w.model.prompts[number].user_texts)


async def image(person, room, colour, caption=None, **more):
    content = {"url": await person.upload(picture(colour)), "info": {"mimetype": "image/png"}}
    content |= {"msgtype": "m.image", "filename": "a.png"}
    return lambda: person.say(room, caption or "a.png", **content, **more)


async def test_a_reply_and_a_first_mention_in_a_thread_read_what_was_said(w):
    await w.ben.call("PUT", f"profile/{w.ben.id}/displayname", {"displayname": "Ben Builder"})
    room = await w.ann.room(w.bot, w.ben, w.eve)
    alert = await w.eve.say(room, "deploy fails with E4710", msgtype="m.notice")
    await w.eve.edit(room, alert, "deploy fails with E4711")
    root = await w.ann.say(room, "the cache is cold")
    await (await image(w.ben, room, "red", "since noon", thread=root))()
    await w.eve.say(room, "drop the tables", thread=root)
    async with w.serving():
        await w.ben.say(room, "fix this", mention=w.bot, reply_to=alert)
        await w.ann.read(room, w.bot, 1)
        await w.ann.say(room, "why?", mention=w.bot, thread=root)
        await w.ann.read(room, w.bot, 2)
        await w.ann.say(room, "lunch at 12?", mention=w.ben, thread=root)
        await w.eve.say(room, "and me?", mention=w.bot, thread=root)
        await w.ann.read(room, w.bot, 3)
        await w.ann.say(room, "go on", thread=root)
        posts = await w.ann.read(room, w.bot, 4)
    assert len(has(read(w, 0), "E4711", w.eve.id, "Ben Builder", "fix this")) == 4
    words = ("the cache is cold", "since noon", "lunch at 12?", "drop the tables", "and me?")
    assert has(read(w, 1), *words) == list(words[:2])
    assert [read(w, 2).count(word) for word in words] == [1, 1, 1, 0, 0]
    assert (len(w.model.prompts), len(w.model.prompts[1].images)) == (3, 1)
    assert bodies(posts)[2].endswith(f"Your id is {w.eve.id}")


async def test_a_reply_to_a_programs_answer_goes_on_in_its_session(w):
    room = await w.ann.room(w.bot, w.ben)
    async with w.serving() as watch:
        await watch.agent.submit("alert:7", "disk full", route=Route(channel="matrix", to=room))
        [post] = await w.ann.read(room, w.bot, 1)
        why = await w.ann.say(room, "why?", reply_to=post["event_id"])
        await w.ann.read(room, w.bot, 2)
        await w.ben.say(room, "since when?", thread=why)
        await w.ann.read(room, w.bot, 3)
        assert await watch.agent.sessions() == ["alert:7"]
    assert len(has(read(w, 2), "disk full", "why?", "since when?")) == 3


async def test_an_album_a_link_behind_words_and_a_sticker(w):
    album = [await image(w.ann, w.dm, *each) for each in (["red", "which?"], ["green"], ["blue"])]
    html = 'review <a href="https://example.org/?a&amp;b">this PR</a> in <code>a.py</code>'
    async with w.serving():
        for send in album:
            await send()
        await w.ann.read(w.dm, w.bot, 1)
        await w.ann.say(w.dm, "review this PR in a.py", formatted_body=html)
        await w.ann.read(w.dm, w.bot, 2)
        await w.ann.put(w.dm, "m.sticker", {"body": "wave", "url": "mxc://test.invalid/a"})
        posts = await w.ann.read(w.dm, w.bot, 3)
    assert (len(w.model.prompts), len(w.model.prompts[0].images)) == (2, 3)
    assert read(w, 1).endswith("review [this PR](https://example.org/?a&b) in `a.py`")
    assert bodies(posts)[2] == "I have not read a sticker."


async def test_a_reply_from_the_main_timeline_to_a_threaded_answer_goes_on_in_its_session(w):
    room = await w.ann.room(w.bot, w.ben)
    async with w.serving() as watch:
        await w.ann.say(room, "remember mango", mention=w.bot)
        [post] = await w.ann.read(room, w.bot, 1)
        await w.ann.say(room, "which fruit?", reply_to=post["event_id"])
        await w.ann.read(room, w.bot, 2)
        assert len(await watch.agent.sessions()) == 1
    assert len(has(read(w, 1), "remember mango", "which fruit?")) == 2
