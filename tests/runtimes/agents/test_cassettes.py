"""Each is recorded on the real programs, and replayed where there are none."""

import os
import signal
import sys
import tempfile
from dataclasses import dataclass, replace
from functools import cache, partial

import anyio
import pytest

from harness import AcpRuntime, ConfigError, PiRuntime, Profile, QueueSettings, Role, Tool
from harness.testing import Gate, Say, ScriptedModel
from protocol.cassettes import Player, ReplayMismatch
from protocol.cassettes.matching import LEVELS
from tests.agents import MAKERS, codex_acp_on, hold, pi_on, run_command
from tests.watching import WAIT_S, agent_children, picture, texts, watching

pytestmark = [pytest.mark.agents, pytest.mark.anyio]

NOTES = "Staging only!", "And skip the docs."


def replaying(name, path, match="prompt", **options):
    options["replay"] = Player(path, match=match, patience_s=WAIT_S)
    if name == "pi":
        return PiRuntime(binary="/no/pi", model="scripted", **options)
    return AcpRuntime(["/no/agent"], **options)


async def record(make, path, talk, *script, **options):
    async with ScriptedModel(*script, **options) as model:
        result = await talk(make(model, record=path))
    for private in (f"{tempfile.gettempdir()}/", sys.prefix, str(model.cwd).replace("/", "-")):
        assert private not in path.read_text()
    return result


@dataclass(frozen=True)
class Gateway:
    """Two rooms. In one, two notes arrive during a deployment; in the other, a command is run."""

    rooms: tuple = ("ops", "dev")
    at_once: bool = False
    session: str = "{room}"
    pause_s: float = 0
    debounce_ms: int = 0
    about: str = "Deploys."
    text: str = "{text}"
    result: str = "Done."
    notes: tuple = NOTES

    async def run(self, runtime):
        called, steered, seen = anyio.Event(), anyio.Event(), {}

        async def deploy(arguments):
            seen["arguments"] = arguments
            called.set()
            await steered.wait()
            return self.result

        async def say(room, text, **more):
            await anyio.sleep(self.pause_s)
            session = self.session.format(room=room)
            return await chat.say(self.text.format(text=text), session, **more)

        async def ops():
            receipts = [await say("ops", "Deploy the site.")]
            await called.wait()
            for text in self.notes:
                receipts.append(await say("ops", text))
                if "takes no steers" in runtime.description:
                    await chat.event("receipt", id=receipts[-1].id, fallback="refused")
                else:
                    await chat.reach(receipts[-1], "sent")
            steered.set()
            await chat.settled(*receipts)
            seen["ops"] = [(one.state, one.via, one.reply) for one in receipts]

        async def dev():
            asked = await say("dev", "Why is CI red?", images=[picture()])
            await chat.settled(asked)
            seen["dev"] = asked.reply, chat.all("tool.ended", session=asked.session)[0].output

        talks = {"ops": ops, "dev": dev}
        async with (
            watching(
                runtime,
                tools=[Tool("deploy", self.about, {"type": "object"}, deploy)],
                queue=QueueSettings(debounce_ms=self.debounce_ms),
            ) as chat,
            anyio.create_task_group() as tasks,
        ):
            for room in self.rooms:
                if self.at_once:
                    tasks.start_soon(talks[room])
                else:
                    await talks[room]()
        return seen


def respond(prompt):
    if prompt.count("Why is CI red?"):
        return "A long line." if prompt.tool_results else run_command("echo E$((500 + 1))")(prompt)
    if prompt.tool_results:
        return f"Deployed, with {sum(prompt.count(note) for note in NOTES)} notes."
    return prompt.call("deploy", {"to": "prod"})


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    @cache
    def recording(name):
        path = tmp_path_factory.mktemp("gateway") / "gateway.jsonl"
        return path, anyio.run(partial(record, MAKERS[name], path, Gateway().run, default=respond))

    return recording


@pytest.fixture
def recorded(recordings, agent_name):
    """A maker of runtimes that replay the gateway's test, and what that test saw on the agent."""
    path, seen = recordings(agent_name)
    assert (seen["arguments"], seen["dev"][0]) == ({"to": "prod"}, "A long line.")
    assert seen["dev"][1].strip() == "E501"
    assert seen["ops"][-1][2] == "Deployed, with 2 notes."
    return partial(replaying, agent_name, path), seen


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_a_replay_gives_what_the_agent_gave(recorded, anyio_backend):
    replay, seen = recorded
    assert await Gateway().run(replay("exact")) == seen


INNOCENT = {
    "sessions renamed": {"session": "slack:{room}"},
    "a slower chat": {"pause_s": 0.2, "debounce_ms": 100},
    "rooms in another order": {"rooms": ("dev", "ops")},
    "rooms at once": {"rooms": ("dev", "ops"), "at_once": True},
}


@pytest.mark.parametrize("change", INNOCENT)
async def test_what_the_model_never_sees_breaks_no_replay(recorded, change):
    replay, seen = recorded
    assert await Gateway(**INNOCENT[change]).run(replay(cwd="/srv/elsewhere")) == seen


ON_REQUEST = {
    "a tool described anew": ({"about": "Ships it."}, "messages"),
    "a prefix": ({"text": "A user writes: {text}"}, "shape"),
    "a tool's result reworded": ({"result": "It is live."}, "shape"),
}


@pytest.mark.parametrize("change", ON_REQUEST)
async def test_what_it_sees_passes_at_the_level_that_the_miss_names(recorded, change):
    (replay, seen), (changes, match) = recorded, ON_REQUEST[change]
    with pytest.raises(ReplayMismatch, match=f'match="{match}" lets this pass') as miss:
        await Gateway(**changes).run(replay())
    assert len(str(miss.value).splitlines()) <= 7
    assert await Gateway(**changes).run(replay(match)) == seen


@pytest.mark.parametrize("notes", [NOTES[1:], (NOTES[0], *NOTES), NOTES[::-1]])
async def test_a_lost_doubled_or_reordered_message_fails(recorded, notes):
    replay, _ = recorded
    gateway = Gateway(notes=notes)
    for match in LEVELS:
        if match == "shape":
            gateway = replace(gateway, text="A user writes: {text}")
        what = r"params\.(message|prompt\[\d\](\.text)?)|the number of messages"
        with pytest.raises(ReplayMismatch, match=rf"^({what}) differs"):
            await gateway.run(replay(match))


async def test_two_stops_and_a_crash(agent_name, tmp_path):
    async def talk(runtime, kill):
        calls, called = anyio.create_memory_object_stream(1)

        async def wait(_):
            calls.send_nowait(None)
            await anyio.sleep_forever()

        async with calls, called, watching(runtime, tools=[Tool("hold", "Waits.", {}, wait)]) as r:
            receipts = [await r.say("Write an essay.")]
            await r.event("text.delta")
            await r.agent.stop("s")
            receipts.append(await r.say("Wait for me."))
            await called.receive()
            await r.agent.stop("s")
            receipts.append(await r.say("Wait again."))
            await r.reach(receipts[-1], "seen")
            await kill(called)
            await r.settled(*receipts)
            receipts.append(await r.say("Still there?"))
            await r.settled(*receipts)
        return [(one.state, one.code, one.reply) for one in receipts]

    async def kill(called):
        await called.receive()
        [pid] = agent_children()
        os.kill(pid, signal.SIGKILL)

    def respond(prompt):
        """By the message, since OpenCode may call the model once more while it is stopped."""
        if prompt.count("Still there?"):
            return "Yes."
        if prompt.count("Wait for me."):
            return hold(prompt)
        return Say("Once upon a time.", gate=Gate())

    path = tmp_path / "c.jsonl"
    seen = await record(MAKERS[agent_name], path, partial(talk, kill=kill), default=respond)
    assert [state for state, *_ in seen] == ["interrupted", "interrupted", "failed", "answered"]
    assert await talk(replaying(agent_name, path), lambda _: anyio.sleep(0)) == seen


async def test_a_decision_is_replayed_and_another_fails(tmp_path):
    async def talk(runtime, decide="approve"):
        async with watching(runtime) as r:
            receipt = await r.say("Make it.")
            request = await r.event("approval.requested")
            await getattr(r.agent, decide)("s", request.request_id)
            return request.detail, await r.settled(receipt), r.all("tool.ended")[0].status

    escalated = {"sandbox_permissions": "require_escalated", "justification": "To write."}
    path, make = tmp_path / "c.jsonl", partial(codex_acp_on, mode="read-only")
    seen = await record(make, path, talk, run_command("touch made", **escalated))
    assert seen[1:] == (["answered"], "completed")
    assert await talk(replaying("acp", path)) == seen
    with pytest.raises(ReplayMismatch, match=r"^result.outcome.optionId differs"):
        await talk(replaying("acp", path, "shape"), "deny")


async def test_a_sessions_order_holds_from_one_process_to_the_next(tmp_path):
    said = [("One.", "lead"), ("Two.", "guest"), ("Three.", "lead"), ("Four.", "guest")]

    async def talk(runtime, order=(0, 1, 2, 3), instructions="Use pnpm."):
        options = {
            "profiles": {"web": Profile(model="other", instructions=instructions)},
            "roles": {"lead": Role(reads="host"), "guest": Role(tools=[], reads="host")},
        }
        async with watching(runtime, **options) as r:
            await r.agent.configure("s", profile="web")
            asked = (said[index] for index in order)
            return [(await (await r.say(text, role=role)).wait()).reply for text, role in asked]

    path = tmp_path / "c.jsonl"
    seen = await record(pi_on, path, talk, default=lambda prompt: " ".join(texts(prompt)))
    assert (seen[-1], path.read_text().count("switch_session")) == ("One. Two. Three. Four.", 3)
    assert await talk(replaying("pi", path, "exact")) == seen
    assert await talk(replaying("pi", path, "messages"), instructions="Use yarn.") == seen
    with pytest.raises(ReplayMismatch, match=r"^params.developerInstructions differs"):
        await talk(replaying("pi", path), instructions="Use yarn.")
    with pytest.raises(ReplayMismatch, match=r"^params.message differs in prompt"):
        await talk(replaying("pi", path, "shape"), (0, 3, 2, 1))


async def test_a_secret_that_is_streamed_in_pieces_is_scrubbed(agent_name, tmp_path):
    async def talk(runtime):
        async with watching(runtime) as r:
            await r.settled(await r.say("Show the key."))
        return "".join(one.text for one in r.all("text.delta")), r.all("reply")[0].text

    path, text = tmp_path / "c.jsonl", "Send Bearer abcdefgh12345678ijkl with it."
    assert await record(MAKERS[agent_name], path, talk, text) == (text, text)
    assert "abcdefgh" not in path.read_text()
    assert await talk(replaying(agent_name, path)) == ("Send Bearer <secret> with it.",) * 2


def test_a_runtime_cannot_do_both():
    with pytest.raises(ConfigError, match="either record or replay"):
        PiRuntime(record="a.jsonl", replay="b.jsonl")
