"""Goals, subagents and profiles: each is recorded on the real Codex, and replayed without it."""

import sys
import tempfile

import anyio
import pytest

from harness import CodexRuntime, Profile, Role
from harness.testing import Gate, Pause, Say, ScriptedModel, shell
from protocol.cassettes import Player, ReplayMismatch
from tests.runtimes.codex.agents import GENERATIONS, complete_goal, create_goal, spawn, status_when
from tests.runtimes.codex.test_results import MCP_SERVER
from tests.watching import WAIT_S, codex_on, texts, watching

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def record(tmp_path):
    """Runs `talk` on Codex. Returns what it gave, and a maker of runtimes that replay it."""
    path = tmp_path / "c.jsonl"

    async def record(talk, *script, make=codex_on, **options):
        def replaying(match="prompt"):
            player = Player(path, match=match, patience_s=WAIT_S)
            settings = {"sandbox": "workspace-write", "approval_policy": "never"}
            settings |= getattr(make, "keywords", {})
            return CodexRuntime(replay=player, binary="/no/codex", cwd=tmp_path, **settings)

        async with ScriptedModel(*script, **options) as model:
            recorded = await talk(make(model, record=path))
        for folder in (f"{tempfile.gettempdir()}/", sys.prefix):
            assert folder not in path.read_text()
        return recorded, replaying

    return record


def story(chat):
    runs = [(one.kind) for one in chat.all("run.started")]
    return runs, [one.text for one in chat.all("reply")], [one.code for one in chat.all("notice")]


async def test_a_goal_that_the_model_sets(record):
    async def talk(runtime):
        async with watching(runtime) as chat:
            await chat.say("Go.")
            await chat.event("run.ended", 3)
            return story(chat), (await chat.agent.status("s")).goal

    script = create_goal(), "Planned.", "Step one.", complete_goal, "Finished."
    recorded, replaying = await record(talk, *script)
    assert recorded[0][:2] == (["turn", "agent", "agent"], ["Planned.", "Step one.", "Finished."])
    assert await talk(replaying("exact")) == recorded


async def test_a_goal_that_is_steered_stopped_and_resumed(record):
    async def talk(runtime, objective="Paint the shed"):
        async with watching(runtime) as chat:
            await chat.say(f"/goal {objective}")
            await chat.event("text.delta")
            steer = await chat.say("In green.")
            await chat.settled(steer)
            await chat.event("text.delta", text="Second ")
            assert (await chat.agent.stop("s")).paused_goal == objective
            await chat.say("/goal resume")
            await chat.event("notice", code="goal_ended")
            status = await status_when(chat, lambda status: status.state == "idle")
            return steer.via, story(chat)[1], status.goal.state

    script = [Say("First coat.", gate=Gate()), "Green.", Say("Second coat.", gate=Gate())]
    recorded, replaying = await record(talk, *script, complete_goal, "Finished.")
    assert (recorded[0], recorded[1][-1], recorded[2]) == ("steer", "Finished.", "complete")
    assert await talk(replaying()) == recorded
    assert await talk(replaying("shape"), "Please paint our shed") == recorded
    with pytest.raises(ReplayMismatch, match=r"^params.objective differs in thread/goal/set"):
        await talk(replaying(), "Please paint our shed")


@pytest.mark.parametrize("generation", GENERATIONS)
async def test_subagents_ask_and_are_stopped_in_sessions_of_any_order(record, generation):
    def respond(prompt):
        if not prompt.subagent:
            return f"Re: {texts(prompt)[0]}" if prompt.tool_results else spawn(generation)(prompt)
        if prompt.tool_results:
            return Pause()
        return shell("true", sandbox_permissions="require_escalated", justification="Why")

    async def talk(runtime, sessions=("a", "b"), pause_s=0):
        seen = {}
        asking = {"default": Profile(approval_policy="on-request")}
        async with watching(runtime, profiles=asking) as chat:
            for session in sessions:
                await chat.agent.configure(session, profile="default")
                reply = (await (await chat.say(f"Go, {session}.", session)).wait()).reply
                asked = await chat.event("approval.requested", session=session)
                await chat.agent.approve(session, asked.request_id)
                await chat.event("usage", 3, session=session)
                await anyio.sleep(pause_s)
                stopped = (await chat.agent.stop(session)).stopped_subagents
                status = await chat.agent.status(session)
                seen[session] = reply, asked.summary, len(stopped), status.state
        return seen

    recorded, replaying = await record(talk, default=respond, make=GENERATIONS[generation])
    assert recorded["b"] == ("Re: Go, b.", "Run a command: Why", 1, "idle")
    assert await talk(replaying()) == recorded
    assert await talk(replaying(), ("b", "a"), pause_s=0.1) == recorded


async def test_profiles_roles_and_a_fork(record, tmp_path):
    async def talk(runtime, folder="web", order=1, instructions="Use pnpm."):
        (tmp_path / folder).mkdir(exist_ok=True)
        server = {"command": sys.executable, "args": ["-c", MCP_SERVER]}
        config = {"mcp_servers.atlas": server}
        web = Profile(cwd=tmp_path / folder, model="big", instructions=instructions, config=config)
        roles = {"lead": Role(), "guest": Role(sandbox="read-only")}
        replies = {}

        async def ask(session, text, role="lead"):
            replies[text] = (await (await chat.say(text, session, role=role)).wait()).reply

        async def from_the_start():
            await chat.agent.configure("a", profile="web")
            await ask("a", "One.")
            await ask("a", "Two.", "guest")

        async def later_on():
            await ask("b", "Three.")
            await chat.agent.configure("b", profile="web")
            await ask("b", "Four.")
            await chat.agent.fork("b", "c")
            await ask("c", "Five.")

        async with watching(runtime, profiles={"web": web}, roles=roles) as chat:
            for part in (from_the_start, later_on)[::order]:
                await part()
        return replies

    recorded, replaying = await record(
        talk, default=lambda prompt: f"{prompt.body['model']}: {texts(prompt)[-1]}"
    )
    assert (recorded["Three."], recorded["Five."]) == ("scripted: Three.", "big: Five.")
    assert await talk(replaying("exact")) == recorded
    assert await talk(replaying(), "site", order=-1) == recorded
    assert await talk(replaying("messages"), instructions="Use yarn.") == recorded
    with pytest.raises(ReplayMismatch, match=r"^params.developerInstructions differs"):
        await talk(replaying(), instructions="Use yarn.")
