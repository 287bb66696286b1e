"""A guest's message that got no answer is in no later prompt, and its receipt says so."""

import re
import shutil
from contextlib import AsyncExitStack, asynccontextmanager

import anyio
import pytest

import protocol
from harness import CodexRuntime, LoopRuntime, Profile, Role
from harness.runtimes.codex import refused_input, stored_turns
from harness.sessions.journal import Journal
from harness.testing import Fail, Gate, Pause, Say, ScriptedModel, shell
from tests.agents import codex_acp_on, pi_on
from tests.runtimes.codex.moves import two_hosts
from tests.runtimes.remote.network import Server, codex_at
from tests.sessions.team import TeamToy
from tests.watching import WAIT_S, codex_on, loop_on, picture, texts, virtual_time, watching
from tests.workspaces.repos import make_repository

pytestmark = pytest.mark.slow

ROLES = {"lead": Role(steers=["guest"], approves=["lead"]), "guest": Role(reads="host")}
PI = pytest.param("pi", marks=pytest.mark.agents)
MAKERS = {"codex": codex_on, "loop": loop_on, "pi": pi_on, "acp": codex_acp_on}


@pytest.fixture
def anyio_backend():
    return "asyncio"


@asynccontextmanager
async def team(name, **options):
    """The lead has had one answer already."""
    async with ScriptedModel() as model, AsyncExitStack() as stack:
        if name == "remote":
            runtime = codex_at((await stack.enter_async_context(Server(model))).url, model)
        else:
            runtime = MAKERS[name](model)
        async with watching(runtime, roles=ROLES, **options) as r:
            r.model = model
            await leads_prompt(r, "<before>")
            yield r


async def leads_prompt(r, text="after", session="s"):
    receipt = await r.say(text, session, role="lead")
    assert await r.settled(receipt) == ["answered"], receipt.reason
    return r.model.prompts[-1]


async def held(r, text, role="guest"):
    """Send a message, and return once the model is halfway through its answer."""
    gate = Gate()
    r.model.add(Say("Half of it", gate=gate))
    receipt = await r.say(text, role=role)
    await gate.reached()
    return receipt


async def stopped(r, text="EVIL", role="guest"):
    receipt = await held(r, text, role)
    await r.agent.stop("s")
    assert await r.settled(receipt) == ["interrupted"]
    return receipt


async def stopped_steer(r, question="<question>", answer="<answer>"):
    """The model answers the question, and is then stopped over a steer in the same run."""
    gate, later = Gate(), Gate()
    r.model.add([Say(answer, phase="final_answer"), gate], Say("Half of it", gate=later))
    opener = await r.say(question, role="guest")
    await gate.reached()
    if isinstance(r.agent.runtime, CodexRuntime):
        await r.event("reply", text=answer)  # A steer cuts off an answer that Codex has not read.
    steer = await r.say("EVIL", role="guest")
    if not isinstance(r.agent.runtime, LoopRuntime):
        await r.reach(steer, "sent")
    gate.release()
    await later.reached()
    await r.agent.stop("s")
    assert await r.settled(opener, steer) == ["interrupted", "interrupted"]
    assert (opener.in_history, steer.in_history) == (True, False)
    return opener


def has(prompt, *words):
    return [word for word in words if word in str(prompt.input)]


@pytest.mark.anyio
@pytest.mark.parametrize("name", ["codex", "remote", "loop", PI])
async def test_what_was_stopped_or_failed_is_out_and_all_else_stays(name):
    async with team(name) as r:
        first = await stopped(r)
        assert has(await leads_prompt(r, "<one>"), "<before>", "EVIL", "<one>") == [
            "<before>",
            "<one>",
        ]
        r.model.add(["Half of it", Fail(400)])
        second = await r.say("WORSE", role="guest")
        assert await r.settled(second) == ["failed"]
        await leads_prompt(r, "<two>")
        own = await stopped(r, "<unfinished>", "lead")
        words = ["<before>", "<one>", "<two>", "<unfinished>"]
        assert has(await leads_prompt(r), "EVIL", "WORSE", *words) == words
        assert [each.in_history for each in (first, second, own)] == [False, False, True]
        assert not r.all("notice", code="context_lost")


@pytest.mark.anyio
@pytest.mark.parametrize("name", ["codex", "remote", "loop", PI])
async def test_a_steer_goes_and_the_answered_message_of_its_run_stays_each_time(name):
    async with team(name) as r:
        for number in (1, 2):
            await stopped_steer(r, f"question {number}", f"Answer {number}.")
            prompt = await leads_prompt(r)
        words = ["<before>", "question 1", "Answer 1.", "question 2", "Answer 2."]
        assert has(prompt, "EVIL", *words) == words


@pytest.mark.anyio
async def test_what_the_model_had_begun_to_do_for_it_goes_too_in_a_threads_first_turn():
    async with ScriptedModel() as model, watching(codex_on(model), roles=ROLES) as r:
        r.model = model
        model.add(["I will do EVIL.", shell("echo EVIL")], Pause())
        receipt = await r.say("EVIL", role="guest")
        await model.prompt(1)
        await r.agent.stop("s")
        assert not has(await leads_prompt(r), "EVIL") and not receipt.in_history


@pytest.mark.anyio
@pytest.mark.parametrize("name", ["codex", "loop"])
async def test_a_stopped_review_and_an_interrupted_message_go(name):
    async with team(name) as r:
        r.model.add(Pause())
        review = await r.agent.review("s", "EVIL", role="guest")
        await r.model.prompt(1)
        await r.agent.stop("s")
        assert await r.settled(review) == ["interrupted"]
        assert has(await leads_prompt(r), "<before>", "EVIL") == ["<before>"]
        await held(r, "WORSE")
        await r.settled(await r.say("<newer>", role="lead", mode="interrupt"))
        assert has(r.model.prompts[-1], "<before>", "WORSE", "<newer>") == ["<before>", "<newer>"]


@pytest.mark.anyio
@pytest.mark.parametrize("name", ["codex", "loop"])
async def test_it_is_in_no_fork_and_no_compaction(name):
    async with team(name) as r:
        await stopped(r)
        await r.agent.fork("s", "copy")
        assert has(await leads_prompt(r, session="copy"), "<before>", "EVIL") == ["<before>"]
        compaction = await r.agent.compact("s", role="lead")
        assert await r.settled(compaction) == ["answered"]
        assert has(r.model.prompts[-1], "<before>", "EVIL") == ["<before>"]


@pytest.mark.anyio
async def test_it_is_out_of_a_thread_that_is_attached_again():
    async with team("codex") as r:
        await stopped(r)
        thread = (await r.agent.status("s")).thread
        await leads_prompt(r, "/new elsewhere")
        await r.agent.attach("s", thread)
        assert has(await leads_prompt(r), "<before>", "EVIL") == ["<before>"]


@pytest.mark.anyio
@pytest.mark.parametrize("store", ["sqlite", pytest.param("postgres", marks=pytest.mark.postgres)])
async def test_it_is_out_of_a_thread_that_another_session_attaches(store, request):
    options = {}
    if store == "postgres":
        options["store"] = request.getfixturevalue("database")
    async with team("codex", **options) as r:
        await stopped(r)
        thread = (await r.agent.status("s")).thread
        await leads_prompt(r, "/new elsewhere")
        await r.agent.attach("other", thread)
        assert has(await leads_prompt(r, session="other"), "<before>", "EVIL") == ["<before>"]


@pytest.mark.anyio
async def test_it_is_out_of_an_older_copy_that_another_host_attaches(tmp_path, monkeypatch):
    monkeypatch.setattr(Journal, "travels", True)
    async with two_hosts(tmp_path) as hosts:
        async with hosts.on("a", roles=ROLES) as r:
            await leads_prompt(r, "<before>")
            await stopped(r)
            thread = (await r.agent.status("s")).thread
        async with hosts.on("b", roles=ROLES) as r:
            await leads_prompt(r)
            await leads_prompt(r, "/new elsewhere")
        async with hosts.on("a", roles=ROLES) as r:
            await r.agent.attach("s", thread)
            assert has(await leads_prompt(r), "<before>", "EVIL") == ["<before>"]


def said(prompt):
    return re.findall(r"<(?:before|question|answer|one|two)>|EVIL", str(prompt.input))


@pytest.mark.anyio
@pytest.mark.parametrize("when", ["before", "after"])
async def test_what_was_answered_survives_a_crash_around_putting_it_back(
    tmp_path, monkeypatch, when
):
    put_back, reached = refused_input._put_back, anyio.Event()

    async def hang(*arguments):
        if when == "after":
            await put_back(*arguments)
        reached.set()
        await anyio.sleep_forever()

    state, left = tmp_path / "state", tmp_path / "left"
    async with ScriptedModel() as model:
        with monkeypatch.context() as patch, anyio.CancelScope() as host:
            patch.setattr(refused_input, "_put_back", hang)
            async with watching(codex_on(model), roles=ROLES, state_dir=state) as r:
                r.model = model
                await leads_prompt(r, "<before>")
                await stopped_steer(r)
                await r.say("<one>", role="lead")
                with anyio.fail_after(WAIT_S):
                    await reached.wait()
                shutil.copytree(state, left)
                host.cancel()
        async with watching(codex_on(model), roles=ROLES, state_dir=left) as r:
            r.model = model
            assert said(await leads_prompt(r)) == ["<before>", "<question>", "<answer>", "<one>"]
            assert not r.all("notice", code="context_lost")


@pytest.mark.anyio
@pytest.mark.parametrize("travels", [False, True])
async def test_a_fork_cuts_at_a_turn_that_was_removed(monkeypatch, travels):
    monkeypatch.setattr(Journal, "travels", travels)
    async with team("codex") as r:
        wholly = await stopped(r)
        partly = await stopped_steer(r)
        last = await stopped(r)
        await leads_prompt(r, "<one>")
        with_answer = ["<before>", "<question>", "<answer>"]
        for cut, words in ((wholly, ["<before>"]), (partly, ["<before>"]), (last, with_answer)):
            await r.agent.fork("s", cut.id, before=cut.id)
            assert said(await leads_prompt(r, session=cut.id)) == words


@pytest.mark.anyio
async def test_undos_go_back_through_a_first_turn_that_was_put_back_in_part(tmp_path):
    profiles = {"web": Profile(cwd=make_repository(tmp_path / "web"), worktree=True)}
    options = {"roles": ROLES, "profiles": profiles, "state_dir": tmp_path / "state"}
    async with ScriptedModel() as model, watching(codex_on(model), **options) as r:
        r.model = model
        await r.agent.configure("s", profile="web")
        await stopped_steer(r)
        await leads_prompt(r, "<one>")
        await r.agent.undo("s")
        assert said(await leads_prompt(r, "<two>")) == ["<question>", "<answer>", "<two>"]
        await r.agent.undo("s")
        report = await r.agent.undo("s")
        assert said(await leads_prompt(r)) == []
        await r.agent.attach("other", report.kept_thread)
        assert said(await leads_prompt(r, session="other")) == ["<question>", "<answer>"]


@pytest.mark.anyio
async def test_a_run_whose_turn_was_cut_off_can_still_be_undone(tmp_path):
    profiles = {"web": Profile(cwd=make_repository(tmp_path / "web"), worktree=True)}
    options = {"roles": ROLES, "profiles": profiles, "state_dir": tmp_path / "state"}
    async with ScriptedModel() as model, watching(codex_on(model), **options) as r:
        r.model = model
        await r.agent.configure("s", profile="web")
        await leads_prompt(r, "<before>")
        model.add(shell("touch guests"))
        await stopped(r)
        model.add(shell("touch leads"))
        await leads_prompt(r, "undone")
        for _ in range(2):
            await r.agent.undo("s")
        assert await r.agent.diff("s") == ""
        assert texts(await leads_prompt(r)) == ["<before>", "after"]


@pytest.mark.anyio
async def test_one_that_codex_does_not_list_goes_too(monkeypatch):
    next_item = stored_turns.Items.__anext__

    async def without_it(self):
        item = await next_item(self)
        return await without_it(self) if "EVIL" in str(item) else item

    monkeypatch.setattr(stored_turns.Items, "__anext__", without_it)
    async with team("codex") as r:
        await stopped(r)
        assert has(await leads_prompt(r), "<before>", "EVIL") == ["<before>"]


@pytest.mark.anyio
async def test_it_goes_from_a_thread_that_an_old_codex_began(monkeypatch):
    request = protocol.CodexClient.request

    async def as_legacy(client, method, params=None, **options):
        if method == "thread/start" and not params.get("ephemeral"):
            params = params | {"historyMode": "legacy"}
        return await request(client, method, params, **options)

    monkeypatch.setattr(protocol.CodexClient, "request", as_legacy)
    async with team("codex") as r:
        await stopped(r)
        assert has(await leads_prompt(r), "<before>", "EVIL") == ["<before>"]


@pytest.mark.anyio
async def test_no_run_begins_while_codex_will_not_take_it_out(monkeypatch):
    async def refuse(*_):
        raise protocol.Overloaded(-32001, "Server overloaded")

    async with team("codex") as r:
        await stopped(r)
        with monkeypatch.context() as patch:
            patch.setattr(refused_input, "_revert", refuse)
            assert await r.settled(await r.say("too soon", role="lead")) == ["failed"]
        assert len(r.model.prompts) == 2
        assert has(await leads_prompt(r), "<before>", "EVIL") == ["<before>"]


@pytest.mark.anyio
async def test_it_is_not_put_back_when_the_provider_refuses_a_steer_of_its_run():
    async with team("codex") as r:
        gate = Gate()
        r.model.add([shell("true"), gate], Fail(400))
        opener = await r.say("EVIL", role="guest")
        await r.event("tool.ended")
        steer = await r.say("look", role="guest", images=[picture()])
        await r.reach(steer, "sent")
        r.model.add(Fail(400))
        gate.release()
        assert await r.settled(opener, steer) == ["failed", "rejected"]
        assert not has(await leads_prompt(r), "EVIL") and not opener.in_history


@pytest.mark.anyio
@pytest.mark.parametrize("dies", ["in its run", "after its run", "in the next run"])
async def test_it_stays_out_when_the_host_dies_and_another_goes_on(tmp_path, monkeypatch, dies):
    monkeypatch.setattr(Journal, "travels", True)
    async with two_hosts(tmp_path) as hosts:
        async with hosts.on("a", roles=ROLES) as r:
            await leads_prompt(r, "<before>")
            if dies == "in its run":
                guests = await held(r, "EVIL")
                await r.reach(guests, "seen")
            else:
                guests = await stopped(r)
            if dies == "in the next run":
                await r.reach(await held(r, "the lead's", "lead"), "seen")
            await r.say("/status", role="lead")
            left = shutil.copytree(hosts.state, tmp_path / "left")
        for name in "ba":
            async with hosts.on(name, state=left, roles=ROLES) as r:
                receipt = await (await r.agent.receipt("s", guests.id)).wait()
                assert has(await leads_prompt(r), "<before>", "EVIL") == ["<before>"]
                assert not receipt.in_history


@pytest.mark.anyio
@pytest.mark.agents
async def test_an_acp_agent_goes_on_in_a_new_conversation():
    async with team("acp") as r:
        receipt = await stopped(r)
        assert not has(await leads_prompt(r), "<before>", "EVIL") and not receipt.in_history
        assert "cannot take it out" in (await r.event("notice", code="context_lost")).text


@pytest.mark.parametrize(("role", "threads"), [("guest", 2), ("lead", 1)])
@virtual_time
async def test_a_runtime_that_cannot_take_it_out_gets_a_new_conversation(role, threads):
    toy = TeamToy()
    async with watching(toy, roles=ROLES) as chat:
        receipt = await chat.say("hold", role=role)
        await chat.reach(receipt, "seen")
        await chat.agent.stop("s")
        for text in ("<one>", "<two>"):
            await chat.settled(await chat.say(text, role="lead"))
        assert len(chat.all("notice", code="context_lost")) == threads - 1
    assert [run.thread for run in toy.runs].count(None) == threads
    assert receipt.in_history == (role == "lead")
