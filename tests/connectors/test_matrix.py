"""The Matrix connector on a real Synapse, and the real Codex."""

from contextlib import asynccontextmanager
from types import SimpleNamespace

import anyio
import pytest

from harness import QueueSettings, Role, StartupError
from harness.connectors import ChatConnector
from harness.connectors.matrix import Matrix
from harness.connectors.matrix.syncing import TIMELINE_LIMIT
from harness.connectors.platform import Outgoing, Place
from harness.testing import Fail, Gate, Say, ScriptedModel, shell
from tests.connectors.synapse import Synapse, bodies, quoted_by, register, relation, thread_of
from tests.runtimes.codex.provider import draw
from tests.sessions.toy import Toy
from tests.trials import matrix as trial
from tests.watching import WAIT_S, codex_on, picture, texts, watching

pytestmark = [pytest.mark.anyio, pytest.mark.synapse]

FOLLOWUP = QueueSettings(mode="followup", debounce_ms=0)


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
def synapse(tmp_path_factory):
    with Synapse(tmp_path_factory.mktemp("synapse")).running() as running:
        yield running


def echo(prompt):
    return f"Re: {texts(prompt)[-1]}"


@pytest.fixture
async def w(synapse, tmp_path):
    """Ann and Ben are let in, and Eve is not. `dm` is Ann's direct chat with the bot."""

    @asynccontextmanager
    async def serving(runtime=None, users=None, progress_s=3600, **options):
        platform = Matrix(synapse.url, bot.token)
        connector = ChatConnector(platform, users=users or [ann.id, ben.id], progress_s=progress_s)
        runtime = runtime or codex_on(model)
        async with (
            watching(runtime, queue=FOLLOWUP, state_dir=tmp_path, **options) as watch,
            connector.open(watch.agent),
        ):
            yield watch

    async with synapse.client() as http, ScriptedModel(default=echo) as model:
        bot, ann, ben, eve = [await register(http, name) for name in ("bot", "ann", "ben", "eve")]
        people = {"bot": bot, "ann": ann, "ben": ben, "eve": eve}
        yield SimpleNamespace(**people, dm=await ann.room(bot), model=model, serving=serving)


def heard(model):
    return [texts(prompt)[-1] for prompt in model.prompts]


async def until(check):
    with anyio.fail_after(WAIT_S):
        while not (found := await check()):
            await anyio.sleep(0.1)
    return found


async def test_a_group_is_answered_on_mentions_replies_and_own_threads_of_those_let_in(w):
    room = await w.ann.room(w.bot, w.ben, w.eve)
    pill = {"formatted_body": f'<a href="https://matrix.to/#/{w.bot.id}">Bot</a>: pill'}
    await w.eve.call("PUT", f"profile/{w.eve.id}/displayname", {"displayname": w.ann.id})
    async with w.serving(users=[w.ann.id, w.ben.id, w.bot.id]):
        chatter = await w.ann.say(room, "chatter")
        await w.ben.say(room, "their thread", thread=chatter)
        await w.ben.say(room, "reply to Ann", reply_to=chatter)
        await w.eve.say(room, "stranger", mention=w.bot)
        await w.bot.say(w.dm, "itself", mention=w.bot)
        await w.ben.say(room, "a bot", mention=w.bot, msgtype="m.notice")
        await w.ben.put(room, "m.room.message", {"msgtype": "m.text", "body": "", "info": 7})

        root = await w.ann.say(room, f"{w.bot.id}: mention")
        [first] = await w.ann.read(room, w.bot, 1)
        # As another Midturn would post it.
        await w.ben.put(room, "m.room.message", first["content"])
        await w.ben.say(room, "in its thread", thread=root)
        await w.ann.read(room, w.bot, 2)
        reply = await w.ben.say(room, "reply", reply_to=first["event_id"])
        await w.ann.read(room, w.bot, 3)
        pilled = await w.ann.say(room, "Bot: pill", **pill)
        posts = await w.ann.read(room, w.bot, 4)
    assert heard(w.model) == ["mention", "in its thread", "reply", "pill"]
    assert bodies(posts) == [f"Re: {text}" for text in heard(w.model)]
    assert [thread_of(post) for post in posts] == [root, root, reply, pilled]
    assert [len(texts(prompt)) for prompt in w.model.prompts] == [1, 2, 1, 1]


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
        await w.ann.say(w.dm, "add these", msgtype="m.file", **table)
        await w.ann.read(w.dm, w.bot, 2)
        await w.ann.say(w.dm, "a.txt", msgtype="m.file", url="mxc://test.invalid/none")
        posts = await w.ann.read(w.dm, w.bot, 3)
        asked = w.model.prompts[1].user_texts[-1]
        assert "add these" in asked and "sums.csv" in asked
    assert len(w.model.prompts[0].images) == 1
    assert bodies(posts)[2].endswith("not read that message: 404 M_NOT_FOUND")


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
        return "".join(each["key"] for each in reactions if each["event_id"] == id)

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
        await until(lambda: ends_with(marks(first), "✅"))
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
        return (cut_off, "❌") in [(relation(e)["event_id"], relation(e)["key"]) for e in reactions]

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


async def test_a_bad_token_is_an_error_at_the_start(synapse):
    connector = ChatConnector(Matrix(synapse.url, "wrong"))
    async with watching(Toy()) as watch:
        with pytest.raises(StartupError, match=r"matrix: .* refuses the token \(401 M_UNKNOWN_T"):
            async with connector.open(watch.agent):
                pass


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
    assert told.startswith("I cannot read encrypted rooms")


async def test_midturn_serve_answers_all_through_kills_and_a_restart_of_synapse(synapse):
    faults, tally = await trial.trial(synapse, seed=1, messages=20, rooms=2, kills=2)
    assert faults == []
    assert tally["Answer"] >= 10


def test_the_trials_judge_finds_each_kind_of_fault():
    def faults(*numbers, room="r"):
        posts = [{"room_id": room, "content": {"body": f"Answer to m{n}"}} for n in numbers]
        return trial.judge(written, posts)[0]

    written = [trial.Written(f"${n}", f"m{n}", "r", None) for n in (1, 2)]
    assert faults(1, 2) == []
    assert faults(1, 1) == ["m1 has 2 posts", "m2 has 0 posts"]
    assert faults(2, 1) == ["out of order: ['m2', 'm1']"]
    assert "m1 is answered in the wrong place" in faults(1, 2, room="other")
