"""What goes out to a real Synapse, judged by reading its rooms back."""

import anyio
import pytest

from harness import Role
from harness.connectors import ChatConnector
from harness.connectors.matrix import Matrix
from harness.connectors.matrix.client import ENCRYPTED
from harness.connectors.platform import Outgoing, Place
from harness.testing import Fail, Gate, Say, shell
from tests.connectors.matrix.synapse import bodies, quoted_by, relation, thread_of
from tests.runtimes.codex.provider import draw
from tests.sessions.toy import Toy
from tests.watching import WAIT_S, codex_on, picture, watching

pytestmark = [pytest.mark.anyio, pytest.mark.synapse]


async def until(check):
    with anyio.fail_after(WAIT_S):
        while not (found := await check()):
            await anyio.sleep(0.1)
    return found


async def test_an_attachment_comes_out_in_its_thread(w, monkeypatch):
    w.model.add(lambda prompt: prompt.call("imagegen", {"prompt": "a cat"}))
    draw(monkeypatch, w.model, picture())
    room = await w.ann.room(w.bot, w.ben)
    async with w.serving():
        root = await w.ann.say(room, "draw", mention=w.bot)
        image, _ = await w.ann.read(room, w.bot, 2)
    assert (image["content"]["msgtype"], thread_of(image)) == ("m.image", root)
    assert await w.ann.download(image["content"]["url"]) == picture()


async def test_long_work_shows_reactions_typing_and_one_edited_message(w):
    async def typists():
        news = await w.ann.call("GET", "sync", timeout=next(polls))
        events = news["rooms"]["join"][w.dm]["ephemeral"]["events"]
        return [user for event in events for user in event["content"].get("user_ids", ())]

    async def marks(id):
        reactions = map(relation, await w.ann.read(w.dm, w.bot, kind="m.reaction"))
        return "".join(each["key"] for each in reactions if each.get("event_id") == id)

    polls = iter(range(10_000))  # Synapse answers a sync that it has had before from its cache.
    w.model.add(Say("All done", gate=(gate := Gate())))
    async with w.serving(progress_s=0.5) as watch:
        first, second = await w.ann.say(w.dm, "work"), await w.ann.say(w.dm, "next")
        assert await until(typists) == [w.bot.id]
        assert await until(lambda: marks(second)) == "⏳"
        await until(lambda: ends_with(marks(first), "👀"))
        [progress] = await w.ann.read(w.dm, w.bot, 1)
        await w.ann.delete(w.dm, second)
        await watch.event("receipt", id=second, state="cancelled")
        gate.release()
        await until(lambda: equals(marks(first), "✅"))
        await until(lambda: equals(marks(second), "❌"))
        posts = await w.ann.read(w.dm, w.bot, 3)
        await until(lambda: is_empty(typists()))
    [edit] = [post for post in posts if relation(post).get("rel_type") == "m.replace"]
    assert (progress["content"]["body"], relation(edit)["event_id"]) == (
        "Working…",
        progress["event_id"],
    )
    assert edit["content"]["m.new_content"]["body"].startswith("Finished after")


async def ends_with(text, end):
    return (await text).endswith(end)


async def equals(text, wanted):
    return await text == wanted


async def is_empty(items):
    return not await items


async def test_a_reason_quotes_its_message_which_is_marked_also_after_a_restart(
    w, synapse, tmp_path
):
    w.model.add(Fail(400), Say("Never finished", gate=Gate()))
    async with w.serving():
        failed = await w.ann.say(w.dm, "fail")
        await w.ann.read(w.dm, w.bot, 1)
    cut_off = await w.ann.say(w.dm, "cut off")
    platform = Matrix(synapse.url, w.bot.token)
    async with (
        watching(codex_on(w.model), state_dir=tmp_path) as watch,
        ChatConnector(platform, users=[w.ann.id]).open(watch.agent),
    ):
        await watch.event("receipt", id=cut_off, state="seen")

    async def is_marked():
        reactions = await w.ann.read(w.dm, w.bot, kind="m.reaction")
        shown = [
            each["key"] for each in map(relation, reactions) if each.get("event_id") == cut_off
        ]
        return shown == ["❌"]

    async with w.serving():
        posts = await w.ann.read(w.dm, w.bot, 2)
        await until(is_marked)
    assert [quoted_by(post) for post in posts] == [failed, cut_off]
    assert bodies(posts)[0].startswith("Failed")


async def test_a_request_is_decided_by_command_as_roles_allow_and_records_who(w):
    roles = {"lead": Role(approves=["guest"]), "guest": Role()}
    w.model.add(shell("touch made", sandbox_permissions="require_escalated", justification="Why"))
    codex = codex_on(w.model, approval_policy="on-request")
    room = await w.ann.room(w.bot, w.ben)
    async with w.serving(codex, {w.ann.id: "lead", w.ben.id: "guest"}, roles=roles) as watch:
        root = await w.ben.say(room, "make it", mention=w.bot)
        command = f"!approve {(await watch.event('approval.requested')).request_id}"
        [asked] = bodies(await w.ann.read(room, w.bot, 1))
        assert "touch made" in asked and command in asked
        await w.ben.say(room, command, thread=root)
        assert "may not approve" in bodies(await w.ann.read(room, w.bot, 2))[1]
        assert not (w.model.cwd / "made").exists()
        await w.ann.say(room, command, thread=root)
        assert (await watch.event("approval.resolved")).by == w.ann.id
        await watch.event("receipt", id=root, state="answered")
    assert (w.model.cwd / "made").exists()


async def test_a_room_that_turns_encryption_on_is_told_once_and_gets_nothing_more(w):
    w.model.add([gate := Gate(), "A secret"])
    async with w.serving() as watch:
        await w.ann.say(w.dm, "work")
        await gate.reached()
        encryption = {"algorithm": "m.megolm.v1.aes-sha2"}
        await w.ann.call("PUT", f"rooms/{w.dm}/state/m.room.encryption", encryption)
        gate.release()
        await w.ann.say(w.dm, "in the clear")

        async def reasons():
            return [post.reason for post in await watch.agent.outboxes.given_up("matrix")]

        await until(
            lambda: equals(reasons(), ["the bot cannot post in that room: it is encrypted"] * 2)
        )
        await w.ann.read(w.dm, w.bot, 1)
    assert bodies(await w.ann.read(w.dm, w.bot)) == [ENCRYPTED]


async def test_a_long_reply_is_rendered_and_split_and_pings_nobody(w):
    lines = [f'{number} "<é😀>"' + '\\"' * 400 for number in range(100)]
    code = "```\n" + "\n".join(lines) + "\n```"
    w.model.add(Say(f"**Look**, @room and {w.ann.id}: `@room`\n\n{code}"))
    await w.ann.call(
        "PUT",
        f"rooms/{w.dm}/state/m.room.power_levels",
        await w.ann.call("GET", f"rooms/{w.dm}/state/m.room.power_levels")
        | {"notifications": {"room": 0}},
    )
    async with w.serving():
        await w.ann.say(w.dm, "long")
        await w.ann.say(w.dm, "end")
        await until(lambda: ends_with(last_body(w), "Re: end"))
    posts = await w.ann.read(w.dm, w.bot)
    assert posts[0]["content"]["formatted_body"].startswith("<p><strong>Look</strong>")
    assert all("<pre><code>" in post["content"]["formatted_body"] for post in posts[1:-1])
    assert [line for line in "\n".join(bodies(posts)).split("\n") if "😀" in line] == lines

    async def pings():
        found = await w.ann.call("GET", "notifications", only="highlight")
        return [each["event"]["event_id"] for each in found["notifications"]]

    # The same account can ping, if it means to.
    meant = await w.bot.say(w.dm, "@room", **{"m.mentions": {"room": True}})
    assert await until(pings) == [meant]


async def last_body(w):
    return "".join(bodies(await w.ann.read(w.dm, w.bot))[-1:])


async def test_under_a_rate_limit_every_post_still_comes_once(w):
    limit = {"messages_per_second": 1, "burst_count": 1}
    path = f"/_synapse/admin/v1/users/{w.bot.id}/override_ratelimit"
    await w.ann.request("POST", path, json=limit)
    async with w.serving(Toy()) as watch:
        for _ in range(4):
            last = await w.ann.say(w.dm, "hello")
        await w.ann.say(w.dm, "!status")
        await watch.event("receipt", id=last, state="answered")
        posts = await w.ann.read(w.dm, w.bot, 5)
    assert bodies(posts).count("Done.") == 4 and len(posts) == 5
    assert posts[-1]["origin_server_ts"] - posts[0]["origin_server_ts"] > 3000


async def test_a_kicked_bot_gives_up_that_rooms_posts_and_goes_on_elsewhere(w):
    w.model.add([gate := Gate(), "Too late"])
    other = await w.ben.room(w.bot)
    async with w.serving() as watch:
        await w.ann.say(w.dm, "work")
        await gate.reached()
        await w.ann.call("POST", f"rooms/{w.dm}/kick", {"user_id": w.bot.id})
        gate.release()
        [post] = await until(lambda: watch.agent.outboxes.given_up("matrix"))
        assert post.reason == "the bot cannot post in that room: 403 M_FORBIDDEN"
        await w.ben.say(other, "here")
        assert bodies(await w.ben.read(other, w.bot, 1)) == ["Re: here"]


async def test_a_post_that_is_sent_again_stands_once_also_after_synapse_restarts(w, synapse):
    async def send():
        platform = Matrix(synapse.url, w.bot.token)
        async with platform.connect():
            return await platform.send(Place(w.dm), Outgoing("abc", "once", "once"))

    first = await send()
    await anyio.to_thread.run_sync(synapse.stop)
    await anyio.to_thread.run_sync(synapse.start)
    assert await send() == first
    assert bodies(await w.ann.read(w.dm, w.bot)) == ["once"]
