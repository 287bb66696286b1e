"""What happens in the middle of a turn on the real Codex, judged through the public API."""

import base64
import re
import uuid
from contextlib import asynccontextmanager

import anyio
import pytest

from harness import CodexRuntime, ConfigError
from harness.runtimes.codex import skills, stored_turns
from harness.testing import Gate, ScriptedModel, shell
from protocol import CodexClient, Overloaded, connect
from protocol.messages import MAX_INPUT_CHARS, ImageInput, TextInput
from protocol.transports.websocket import websocket
from tests.runtimes.remote import test_unheard_replies
from tests.runtimes.remote.network import TOKEN, remote
from tests.runtimes.remote.test_unheard_replies import ABSENCES
from tests.watching import codex_on, picture, scripted_harness, watching

pytestmark = [pytest.mark.anyio, pytest.mark.slow]
chat = test_unheard_replies.chat


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def answered(r, text):
    receipt = await r.say(text)
    assert await r.settled(receipt) == ["answered"], receipt.reason


# A skill that is named in mid-turn

RULE = "Count the spoons."


def add_skill(folder, body=RULE):
    path = folder / "audit/SKILL.md"
    path.parent.mkdir(parents=True)
    path.write_text(f"---\nname: audit\ndescription: Audits.\n---\n{body}\n")
    return path


@asynccontextmanager
async def in_mid_turn(body=RULE, **options):
    """The project has the skill `audit`, and the model answers once `.gate` is released."""
    gate = Gate()
    async with ScriptedModel([gate, "working"], default="OK") as model:
        path = add_skill(model.cwd / ".agents/skills", body)
        async with watching(codex_on(model, **options)) as r:
            r.model, r.gate, r.skill = model, gate, path
            await r.say("start")
            await gate.reached()
            yield r


@pytest.fixture
def lookups(monkeypatch):
    """Notes each request for skills in `.made`, and awaits `.before` first."""
    request = CodexClient.list_all

    class Lookups:
        made = 0
        before = staticmethod(anyio.lowlevel.checkpoint)

    async def list_all(client, method, *arguments, **options):
        if method == "skills/list":
            Lookups.made += 1
            await Lookups.before()
        return await request(client, method, *arguments, **options)

    monkeypatch.setattr(CodexClient, "list_all", list_all)
    return Lookups


def in_order(prompt, *texts):
    """Whether the model has read each of them once, and in this order."""
    whole = str(prompt.input)
    places = [whole.find(text) for text in texts]
    return all(whole.count(text) == 1 for text in texts) and places == sorted(places)


@pytest.mark.parametrize(("mode", "state"), [("followup", "queued"), ("steer", "sent")])
async def test_a_skill_that_is_named_in_mid_turn_is_loaded(mode, state):
    async with in_mid_turn() as r:
        message = await r.say("$audit this too", mode=mode)
        await r.reach(message, state)
        r.gate.release()
        assert (await r.settled(message), message.via) == (["answered"], mode)
        prompt = next(each for each in r.model.prompts if each.count("$audit this too"))
        assert in_order(prompt, "$audit this too", RULE)
        await r.settled(await r.say("/compact"))
        await answered(r, "next")
        assert r.model.prompts[-1].count("$audit this too") == 1


async def test_a_steer_loads_what_codex_would_and_asks_only_if_it_has_a_name(lookups):
    async with in_mid_turn() as r:
        twin = add_skill(r.model.home / "skills", "Weigh the forks.")
        await r.agent.runtime.request(
            "skills/list", {"cwds": [str(r.model.cwd)], "forceReload": True}
        )
        steers = {"plain, for 5 $": 0, "$HOME $audit-more": 1, "$audit": 2, f"[$audit]({twin})": 3}
        for text, made in steers.items():
            message = await r.say(text)
            await r.reach(message, "sent")
            assert lookups.made == made
        r.gate.release()
        await r.settled(message)
    assert [r.model.prompts[-1].count(text) for text in (RULE, "Weigh the forks.")] == [0, 1]


async def test_a_slow_lookup_keeps_later_steers_behind_it(lookups):
    slow = Gate()
    lookups.before = slow._hold
    async with in_mid_turn() as r:
        first = await r.say("$audit this too")
        await slow.reached()
        second = await r.say("and hurry")
        slow.release()
        await r.reach(second, "sent")
        r.gate.release()
        assert await r.settled(first, second) == ["answered"] * 2
    assert (first.via, second.via) == ("steer", "steer")
    assert in_order(r.model.prompts[-1], "$audit this too", RULE, "and hurry")


@pytest.mark.parametrize("trouble", ["fails", "takes too long", "outlasts the turn"])
async def test_after_a_failed_lookup_the_followup_loads_the_skill(lookups, trouble, monkeypatch):
    slow = Gate()

    async def fail():
        await slow._hold()
        if trouble == "fails":
            raise Overloaded(-32001, "busy")
        await anyio.sleep_forever()

    lookups.before = fail
    monkeypatch.setattr(skills, "LOOKUP_S", 0.2 if trouble == "takes too long" else 60)
    async with in_mid_turn() as r:
        first = await r.say("$audit this too")
        await slow.reached()
        second = await r.say("and hurry")
        slow.release()
        if trouble != "outlasts the turn":
            await r.event("receipt", id=first.id, fallback="refused")
        r.gate.release()
        assert await r.settled(first, second) == ["answered"] * 2
    assert (first.via, first.redelivered) == ("followup", False)
    assert in_order(r.model.prompts[-1], "$audit this too", "and hurry")
    assert r.model.prompts[-1].count(RULE) == 1


async def test_a_stop_during_the_lookup_leaves_nothing_of_the_steer(lookups):
    slow = Gate()
    lookups.before = slow._hold
    async with in_mid_turn() as r:
        message = await r.say("$audit this too")
        await slow.reached()
        await r.say("/stop")
        slow.release()
        assert await r.settled(message) == ["cancelled"]
        await answered(r, "next")
    assert [r.model.prompts[-1].count(text) for text in ("$audit this", RULE)] == [0, 0]


@pytest.mark.parametrize(
    ("options", "loaded"),
    [
        ({"config": {"skills.config": [{"name": "audit", "enabled": False}]}}, 0),
        ({"body": RULE + "x" * MAX_INPUT_CHARS}, 1),
    ],
    ids=["turned off", "too large"],
)
async def test_a_skill_that_a_steer_cannot_take_is_left_to_codex(options, loaded):
    async with in_mid_turn(**options) as r:
        message = await r.say("$audit this too")
        await r.event("receipt", id=message.id, fallback="refused")
        r.gate.release()
        assert await r.settled(message) == ["answered"]
    assert r.model.prompts[-1].count(RULE) == loaded


async def test_a_recording_of_it_replays_and_has_none_of_the_skills_secrets(tmp_path):
    path = tmp_path / "skill.jsonl"
    async with in_mid_turn(f"{RULE} PASSWORD=made-up-word", record=path) as r:
        message = await r.say("$audit this too")
        await r.reach(message, "sent")
        r.gate.release()
        await r.settled(message)
    [file] = re.findall(r'"dataBase64":"([^"]*)"', path.read_text())
    assert f"{RULE} PASSWORD=<secret>" in base64.b64decode(file).decode()
    assert "made-up-word" not in path.read_text()

    settings = {"sandbox": "workspace-write", "approval_policy": "never", "cwd": tmp_path}
    async with watching(CodexRuntime(replay=path, **settings)) as r:
        await r.reach(await r.say("start"), "sent")
        message = await r.say("$audit this too")
        assert (await r.settled(message), message.via) == (["answered"], "steer")


# A command that outlives its run

# It ends with its folder at the latest.
SERVE = shell("touch serving; while [ -e serving ]; do sleep 0.1; done", yield_time_ms=250)


async def test_a_command_that_is_left_running_is_not_called_cancelled():
    async with scripted_harness(codex_on, SERVE, "serving") as r:
        await answered(r, "start the server")
        ended = await r.event("run.ended")
        [command] = (await r.agent.status("s")).background
    [tool] = r.all("tool.ended")
    assert (tool.status, tool.call, tool.run) == ("left_running", command.id, ended.run)


async def test_a_stop_cancels_its_own_runs_command_beside_one_that_was_left_running():
    gate = Gate()
    async with scripted_harness(codex_on, SERVE, "serving", SERVE, gate) as r:
        await answered(r, "start the server")
        await r.say("start another")
        await gate.reached()
        await r.agent.stop("s")
        await r.event("run.ended", 2)
        assert len((await r.agent.status("s")).background) == 1
    assert [event.status for event in r.all("tool.ended")] == ["left_running", "cancelled"]


# A person's message from another client


def terminals_id():
    """Codex's terminal client gives each message an id of its own. Other clients need not."""
    return str(uuid.uuid4())


@asynccontextmanager
async def terminal_on(server, r):
    thread = (await r.agent.status("s")).thread
    async with connect(websocket(server.url, token=TOKEN)) as terminal:
        await terminal.resume_thread(thread)
        yield terminal, thread


async def conversation(r):
    return [(item.kind, item.text) for item in await r.agent.history("s")]


@pytest.mark.parametrize("new_id", [terminals_id, lambda: None], ids=["with-id", "without"])
async def test_the_history_has_what_a_person_wrote_in_another_client(new_id):
    image = ImageInput(f"data:image/png;base64,{base64.b64encode(picture()).decode()}")
    async with remote("ours", "theirs") as r:
        await answered(r, "from the chat")
        async with terminal_on(r.server, r) as (terminal, thread):
            said = [TextInput("from the terminal"), image]
            await terminal.start_turn(thread, said, client_id=new_id())
            ended = await r.event("run.ended", 2)
        assert await conversation(r) == [
            ("message", "from the chat"),
            ("reply", "ours"),
            ("message", "from the terminal\n[image]"),
            ("reply", "theirs"),
        ]
        theirs = (await r.agent.history("s"))[2]
        assert (theirs.state, theirs.sender, theirs.run) == ("handled", None, ended.run)
        with pytest.raises(ConfigError):
            await r.agent.retry("s", theirs.id)


@ABSENCES
@pytest.mark.parametrize("begun_by", ["chat", "terminal"])
async def test_each_message_of_another_client_is_there_once_after_a_gap(chat, absence, begun_by):
    """The same words come before the gap and within it, and then in a turn that we never hear."""
    first, second = Gate(), Gate()
    script = "Hello.", [first, shell("true")], [second, shell("true")], "Done.", "Bye."
    async with chat(*script) as c:
        await answered(c.r, "hello")
        async with terminal_on(c.server, c.r) as (terminal, thread):
            if begun_by == "chat":
                await c.r.say("work")
            else:
                await terminal.start_turn(thread, "work", client_id=terminals_id())
            await first.reached()
            turn = (await terminal.last_turn(thread)).id
            await terminal.steer_turn(thread, turn, "faster", client_id=terminals_id())
            first.release()
            await second.reached()
            await c.r.event("message.outside", text="faster")
            async with c.without(absence):
                await terminal.steer_turn(thread, turn, "faster", client_id=terminals_id())
                second.release()
                await c.on_server(prompts=4)
                await terminal.start_turn(thread, "thanks", client_id=terminals_id())
                await c.on_server(prompts=5)
        await c.replies()
        said = [text for _, text in await conversation(c.r)]
    assert said == ["hello", "Hello.", "work", "faster", "faster", "Done.", "thanks", "Bye."]


@ABSENCES
async def test_a_turn_of_another_client_that_is_found_running_has_its_message(chat, absence):
    ours, theirs = Gate(), Gate()
    async with chat([ours, "Ours."], [theirs, "Theirs."]) as c:
        await c.r.say("from the chat")
        await ours.reached()
        async with terminal_on(c.server, c.r) as (terminal, thread), c.without(absence):
            ours.release()
            await c.on_server(prompts=1)
            await terminal.start_turn(thread, "from the terminal", client_id=terminals_id())
            await theirs.reached()
        await c.r.event("message.outside")
        theirs.release()
        await c.r.event("reply", text="Theirs.")
        said = [text for _, text in await conversation(c.r)]
    assert said == ["from the chat", "Ours.", "from the terminal", "Theirs."]


@ABSENCES
async def test_the_prompt_that_codex_writes_for_a_review_is_nobodys_message(chat, absence):
    gate = Gate()
    async with chat("Hello.", "Fine.", [gate, "Done."], "Fine.") as c:
        await answered(c.r, "hello")
        async with terminal_on(c.server, c.r) as (terminal, thread):
            await terminal.start_review(thread, "heard")
            await c.r.event("run.ended", 2)
            await c.r.say("work")
            await gate.reached()
            async with c.without(absence):
                gate.release()
                await c.on_server(prompts=3)
                await terminal.start_review(thread, "unheard")
                await c.model.prompt(3)
                await c.server.wait_for(thread, "idle")
        await c.replies()
        said = [text for kind, text in await conversation(c.r) if kind == "message"]
    assert said == ["hello", "work"]


async def test_another_clients_id_is_not_taken_for_a_delivery_of_ours():
    """After a gap, this is how a run with no input finds its turn."""
    gate = Gate()
    async with remote("Ours.", "Theirs.", "Theirs.", shell("true"), [gate, "Done."]) as r:
        await answered(r, "from the chat")
        async with terminal_on(r.server, r) as (terminal, thread):
            await terminal.start_turn(thread, "opens", client_id=terminals_id())
            await r.event("run.ended", 2)
            await terminal.start_turn(thread, "opens")
            await r.event("run.ended", 3)
            turn = await terminal.start_turn(thread, [])
            await gate.reached()
            await terminal.steer_turn(thread, turn.id, "steers", client_id=terminals_id())
            gate.release()
            await r.event("run.ended", 4)
            found = [
                await stored_turns.may_be_continuation(terminal, thread, turn)
                async for turn in stored_turns.Turns(terminal, thread)
            ]
    assert found == [True, False, False, False]
