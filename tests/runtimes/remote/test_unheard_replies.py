"""What the real Codex answers while no host listens is published afterwards, and once."""

import shutil
from contextlib import asynccontextmanager

import anyio
import pytest

from harness import Profile, Route, Tool
from harness.testing import Gate, Pause, Say, shell
from protocol import connect
from protocol.transports.websocket import websocket
from tests.runtimes.codex.agents import Command, complete_goal, create_goal, status_when
from tests.runtimes.remote.network import TOKEN, codex_at, remote, served
from tests.watching import HOLD, eventually, watching

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

DEV = Route(channel="slack", to="#dev")
PHASES = pytest.mark.parametrize("phase", [None, "final_answer"])
ABSENCES = pytest.mark.parametrize("absence", ["connection", "host"])


@pytest.fixture
def anyio_backend():
    return "asyncio"


class Chat:
    """One session, across its hosts. `r` watches the latest, from the first event on."""

    def __init__(self, model, server, network, folder, options):
        self.model, self.server, self.network = model, server, network
        self._folder, self._options = folder, options
        self._lives = 0

    async def start(self):
        self._lives += 1
        self._life, self._gone = await self.tasks.start(self._live)

    async def _live(self, task_status):
        gone, runtime = anyio.Event(), codex_at(self.network.url, self.model)
        with anyio.CancelScope() as life:
            async with watching(runtime, state_dir=self._state(0), **self._options) as self.r:
                task_status.started((life, gone))
                await anyio.sleep_forever()
        gone.set()

    def _state(self, ahead):
        return self._folder / str(self._lives + ahead)

    @asynccontextmanager
    async def without(self, absence):
        await self.r.say("/status")  # Its receipt shows that all before it has been stored.
        self.network.cut()
        if absence == "host":
            shutil.copytree(self._state(0), self._state(1))  # What a kill would leave.
            self._life.cancel()
            await self._gone.wait()
        yield
        self.network.answers = b""
        self.network.mend()
        if absence == "host":
            await self.start()
        await eventually(lambda: b'"initialTurnsPage":{' in self.network.answers)

    async def on_server(self, prompts):
        """Wait until the turn that makes this many model calls in all has ended there."""
        await self.server.wait_for((await self.model.prompt(prompts - 1)).thread, "idle")

    async def replies(self):
        """All of them, once the session has come to rest."""
        await status_when(self.r, lambda status: status.state == "idle")
        await self.r.settled(await self.r.say("/status"))
        return [event.text for event in self.r.all("reply")]


@pytest.fixture
def chat(tmp_path):
    @asynccontextmanager
    async def open_chat(*script, **options):
        async with served(*script) as parts, anyio.create_task_group() as tasks:
            opened = Chat(*parts, tmp_path, options)
            opened.model.default, opened.tasks = Pause(), tasks
            await opened.start()
            yield opened
            tasks.cancel_scope.cancel()

    return open_chat


@ABSENCES
@PHASES
async def test_a_goal_that_was_reached_meanwhile_gives_each_turns_reply(chat, absence, phase):
    gate = Gate()
    one, two, three = (Say(text, phase) for text in ("One.", "Two.", "Three."))
    async with chat(one, [gate, two], three, complete_goal, Say("Done.", phase)) as c:
        await c.r.say("/goal Paint the shed", route=DEV)
        await c.r.event("reply")
        await gate.reached()
        async with c.without(absence):
            gate.release()
            await c.on_server(prompts=5)
        assert await c.replies() == ["One.", "Two.", "Three.", "Done."]
        assert (await c.r.agent.status("s")).goal.state == "complete"
    assert {(reply.messages, reply.routes) for reply in c.r.all("reply")} == {((), (DEV,))}


@ABSENCES
async def test_a_goal_that_nothing_was_heard_of_is_not_begun_again(chat, absence):
    gate = Gate()
    async with chat([gate, "One."], complete_goal, "Done.") as c:
        await c.r.say("/goal Paint the shed")
        await gate.reached()
        async with c.without(absence):
            gate.release()
            await c.on_server(prompts=3)
        await c.r.event("notice", code="goal_ended")
        assert (await c.replies(), len(c.model.prompts)) == (["One.", "Done."], 3)


@ABSENCES
async def test_a_goal_that_goes_on_gives_equal_replies_once_each_over_two_absences(chat, absence):
    gates = [Gate(), Gate(), Gate()]
    same = Say("Same.", "final_answer")
    script = [gates[0], same], same, [same, gates[1], same, gates[2]], complete_goal, "Done."
    async with chat(*script) as c:
        await c.r.say("/goal Paint the shed")
        await gates[0].reached()
        async with c.without(absence):
            gates[0].release()
            await gates[1].reached()
        await c.r.event("reply", 3)
        async with c.without(absence):
            gates[1].release()
            await gates[2].reached()
        await c.r.event("reply", 4)
        gates[2].release()
        assert await c.replies() == ["Same."] * 4 + ["Done."]


async def test_a_goal_whose_start_went_unheard_repeats_nothing_from_before(chat):
    async with chat("Hello.", "One.", complete_goal, "Done.") as c:
        await c.r.settled(await c.r.say("Hi."))

        def lose_the_turn(data):
            c.network.drops_answers |= b"thread/goal/updated" in data or b'"goal":{' in data
            return b"" if c.network.drops_answers else data

        c.network.mangle = lose_the_turn
        await c.r.say("/goal Paint the shed")
        await c.on_server(prompts=4)
        async with c.without("host"):
            c.network.mangle = lambda data: data
        assert await c.replies() == ["Hello.", "One.", "Done."]


@ABSENCES
@PHASES
async def test_a_second_answer_to_a_message_is_given(chat, absence, phase):
    gate = Gate()
    async with chat([Say("First.", phase), Say("Second.", phase, gate)]) as c:
        await c.r.say("A", message_id="a")
        await c.r.event("reply")
        async with c.without(absence):
            gate.release()
            await c.on_server(prompts=1)
        assert await c.replies() == ["First.", "Second."]
        a = await c.r.agent.receipt("s", "a")
    assert (a.state, a.reply) == ("answered", "Second.")
    assert [reply.messages[0].id for reply in c.r.all("reply")] == ["a", "a"]


@ABSENCES
@PHASES
async def test_two_answers_that_both_went_unheard_are_both_given(chat, absence, phase):
    gate = Gate()
    script = ["Looking.", shell("true")], [gate, Say("First.", phase), Say("Second.", phase)]
    async with chat(*script) as c:
        await c.r.say("A")
        await c.r.event("commentary")
        await gate.reached()
        async with c.without(absence):
            gate.release()
            await c.on_server(prompts=2)
        assert await c.replies() == ["First.", "Second."]


@ABSENCES
@pytest.mark.parametrize("ends", ["meanwhile", "afterwards"])
async def test_a_goal_that_a_message_led_to_does_not_take_its_answer(chat, absence, ends):
    first, last = Gate(), Gate()
    async with chat(create_goal(), [first, "To A."], "One.", complete_goal, [last, "Done."]) as c:
        await c.r.say("A", message_id="a", route=DEV)
        await first.reached()
        await c.r.event("notice", code="goal_started")
        async with c.without(absence):
            first.release()
            await last.reached()
            if ends == "meanwhile":
                last.release()
                await c.on_server(prompts=5)
        last.release()
        assert await c.replies() == ["To A.", "One.", "Done."]
        a = await c.r.agent.receipt("s", "a")
    assert (a.state, a.reply) == ("answered", "To A.")
    told = [(len(reply.messages), reply.routes) for reply in c.r.all("reply")]
    assert told == [(1, (DEV,)), (0, (DEV,)), (0, (DEV,))]


async def test_a_goal_that_was_given_up_on_gives_its_replies_when_it_is_resumed():
    gate, held = Gate(), Gate()
    script = [gate, "One."], "Two.", held, complete_goal, "Done."
    async with remote(*script, reconnect_s=0) as r:
        await r.say("/goal Paint the shed")
        await gate.reached()
        r.network.refuses = True
        await r.drop()
        r.network.mend()
        await r.event("notice", code="goal_paused")
        gate.release()
        await held.reached()
        r.network.refuses = False
        await r.say("/goal resume")
        await r.event("reply", text="Done.")
    assert [reply.text for reply in r.all("reply")] == ["One.", "Two.", "Done."]


@PHASES
@pytest.mark.slow
async def test_a_turn_that_was_given_up_on_gives_its_reply_once_and_where_it_was_asked(phase):
    gate, elsewhere = Gate(), Route(channel="slack", to="#other")
    script = [Say("First.", phase), Say("Second.", phase, gate)], "To C.", "To D."
    async with remote(*script, reconnect_s=0) as r:
        a = await r.say("A", route=DEV)
        await r.event("reply")
        r.network.refuses = True
        await r.drop()
        r.network.mend()
        assert await r.settled(a) == ["failed"]
        gate.release()
        await r.on_server("idle")
        assert await r.settled(await r.say("B", route=elsewhere)) == ["failed"]
        r.network.refuses = False
        await r.settled(await r.say("C", route=elsewhere))
        await r.event("run.ended", 3)
        await r.drop()
        r.network.mend()
        await r.settled(await r.say("D", route=elsewhere))
    assert [(reply.text, len(reply.messages), *reply.routes) for reply in r.all("reply")] == [
        ("First.", 1, DEV),
        ("Second.", 0, DEV),
        ("To C.", 1, elsewhere),
        ("To D.", 1, elsewhere),
    ]


@pytest.mark.parametrize("lost", ["requests", "answers"])
async def test_a_turn_whose_start_was_never_confirmed_gives_its_reply_once(lost):
    async with remote(reconnect_s=0) as r:
        r.model.default = lambda prompt: f"To {prompt.user_texts[-1][-1]}."
        await r.settled(await r.say("A"))
        await r.event("run.ended")
        setattr(r.network, f"drops_{lost}", True)
        b = await r.say("B", route=DEV)
        if lost == "answers":
            await eventually(lambda: b"turn/completed" in r.network.dropped)
        else:
            await eventually(lambda: r.network.dropped)
        r.network.refuses = True
        await r.drop()
        r.network.mend()
        assert await r.settled(b) == ["failed"]
        r.network.refuses = False
        await r.settled(await r.say("C"))
        await r.event("run.ended", 3)
        await r.drop()
        r.network.mend()
        await r.settled(await r.say("D"))
    told = [reply.text for reply in r.all("reply")]
    if lost == "answers":
        assert told == ["To A.", "To B.", "To C.", "To D."]
        assert r.all("reply")[1].routes == (DEV,)
    else:
        assert told == ["To A.", "To C.", "To D."]


@ABSENCES
async def test_a_goal_that_the_model_replaced_meanwhile_is_not_put_back(chat, absence):
    gate, held = Gate(), Gate()
    script = "One.", [gate, "Two."], complete_goal, create_goal("Mow the lawn"), [held, "Three."]
    async with chat(*script) as c:
        await c.r.say("/goal Paint the shed")
        await gate.reached()
        async with c.without(absence):
            gate.release()
            await held.reached()
        paused = await c.r.event("notice", code="goal_paused")
        held.release()
        assert await c.replies() == ["One.", "Two.", "Three."]
        goal = (await c.r.agent.status("s")).goal
    assert (goal.objective, goal.state) == ("Mow the lawn", "paused")
    assert "Mow the lawn" in paused.text


async def test_a_goal_that_a_person_set_meanwhile_replaces_the_models(chat):
    gate, held = Gate(), Gate()
    script = "One.", [gate, "Two."], complete_goal, create_goal("Mow the lawn"), [held, "Three."]
    async with chat(*script, complete_goal, "Done.") as c:
        await c.r.say("/goal Paint the shed")
        await gate.reached()
        async with c.without("connection"):
            gate.release()
            await held.reached()
            await c.r.settled(await c.r.say("/goal Fix the gate"))
        await eventually(lambda: b'"status":"paused"' in c.network.answers)
        held.release()
        ended = await c.r.event("notice", code="goal_ended")
    assert "Fix the gate" in ended.text


async def test_a_host_tool_that_a_killed_host_had_begun_is_not_called_again(chat):
    calls = []

    async def deploy(arguments):
        calls.append(arguments)
        if len(calls) == 1:
            await anyio.sleep_forever()
        return "deployed"

    tools = [Tool("hold", "Deploys.", {"type": "object"}, deploy)]
    async with chat(HOLD, HOLD, "Done.", tools=tools) as c:
        await c.r.say("A")
        await eventually(lambda: calls)
        async with c.without("host"):
            pass
        assert await c.replies() == ["Done."]
    first, second = c.model.prompts[-1].tool_results
    assert ("may have had some effect" in first, "deployed" in second) == (True, True)
    assert len(calls) == 2  # The second is the model's own choice.


@pytest.mark.slow
async def test_an_interrupt_while_the_host_is_dead_spares_an_earlier_runs_command(chat):
    earlier, stopped = Command(yield_time_ms=250), Command()
    async with (
        chat(earlier.call, "It is up.", stopped.call) as c,
        connect(websocket(c.server.url, token=TOKEN)) as other,
    ):
        await c.r.settled(await c.r.say("Start a server."))
        await c.r.say("Work.")
        await c.r.event("tool.started", 2)
        await stopped.started(c)
        thread = (await c.r.agent.status("s")).thread
        await other.resume_thread(thread)  # Otherwise the next host's resume would reload it.
        async with c.without("host"):
            await other.interrupt_turn(thread, (await other.last_turn(thread)).id)
            await c.server.wait_for(thread, "idle")
        await stopped.ended()
        status = await status_when(c.r, lambda status: status.state == "idle")
        assert [earlier.marker in each.command for each in status.background] == [True]
        assert earlier.alive()


@pytest.mark.parametrize("instructions", [None, "Be brief."])
async def test_keeping_the_place_changes_no_instructions(chat, instructions):
    gate, profiles = Gate(), {"p": Profile(instructions=instructions)}
    async with chat("To A.", [gate, "To B."], "To C.", "To D.", profiles=profiles) as c:
        await c.r.agent.configure("s", profile="p")
        await c.r.settled(await c.r.say("A"))
        await c.r.reach(await c.r.say("B"), "sent")
        await gate.reached()
        await c.r.agent.fork("s", "copy")
        async with c.without("host"):
            gate.release()
        assert await c.replies() == ["To A.", "To B."]
        await c.r.settled(await c.r.say("C"))
        await c.r.settled(await c.r.say("D", "copy"))
    own, copy = (str(prompt.input) for prompt in c.model.prompts[2:])
    assert "given earlier" not in own
    assert ("given earlier" in copy) == bool(instructions)
