"""Several hosts on one remote Codex, and one host on several."""

import shutil
from contextlib import asynccontextmanager
from types import SimpleNamespace

import anyio
import pytest

from harness import CodexRuntime, ConfigError, StartupError
from harness.config import load_config
from harness.sessions.journal import Journal
from harness.testing import Gate, Pause, ScriptedModel, shell
from protocol import connect
from protocol.transports.websocket import websocket
from tests.runtimes.codex.agents import Command, codex_goal, family, spawn, status_when
from tests.runtimes.codex.moves import another_home, two_hosts
from tests.runtimes.remote.network import TOKEN, Network, Server, codex_at
from tests.watching import eventually, texts, watching

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

ESCALATE = shell("touch made", sandbox_permissions="require_escalated", justification="Why")


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def travels(monkeypatch):
    monkeypatch.setattr(Journal, "travels", True)


@asynccontextmanager
async def on_one_server(folder, *script, **options):
    async with two_hosts(folder, *script, names="") as hosts, Server(hosts.model) as hosts.server:
        for name in "ab":
            await hosts.add(name, url=hosts.server.url, token=TOKEN, **options)
        yield hosts


async def test_a_host_that_has_let_go_hears_nothing_and_counts_nothing(tmp_path, travels):
    heard = []
    options = {"approval_policy": "on-request", "on_notification": heard.append}
    async with on_one_server(tmp_path, "Hello.", ESCALATE, **options) as hosts:
        await hosts.say("a", "one")
        async with hosts.on("b") as r:
            heard.clear()
            receipt = await r.say("two")
            await r.agent.approve("s", (await r.event("approval.requested")).request_id)
            assert await r.settled(receipt) == ["answered"]
        assert (hosts.model.cwd / "made").exists()
        assert [each.method for each in heard].count("turn/started") == 1
        async with hosts.on("a") as r:
            await r.settled(await r.say("three"))
            await r.event("run.ended", 3)
            assert [each.input_tokens for each in r.all("usage")] == [10] * 4
            assert len(r.all("run.started")) == 3
        assert texts(hosts.model.prompts[-1]) == ["one", "two", "three"]


async def test_letting_go_ends_commands_subagents_and_a_goal(tmp_path, travels):
    own, theirs, heard = Command(yield_time_ms=50), Command(), []
    async with on_one_server(tmp_path, on_notification=heard.append) as hosts:
        runtime = hosts.runtimes["a"]
        async with watching(runtime) as r:
            r.model = hosts.model
            r.model.default = family([own.call, spawn("second"), "Delegated."], [theirs.call])
            await r.settled(await r.say("Go."))
            await theirs.started(r)
            thread = (await status_when(r, lambda status: status.run is None)).thread
            assert own.alive()
            await runtime.let_go("s")
            await own.ended()
            await theirs.ended()
            r.model.default = "OK"
            await r.settled(await r.say("Again."))
        # No harness is there to give the goal's turn a run.
        r.model.add(Pause())
        asked = len(r.model.prompts)
        heard.clear()
        await runtime.request("thread/goal/set", {"threadId": thread, "objective": "Paint"})
        await r.model.prompt(asked)
        # The model can be called before this host, the thread's one subscriber, hears of the goal.
        await eventually(lambda: "turn/started" in [each.method for each in heard])
        await runtime.let_go("s")
        await hosts.server.wait_for(thread, "idle")
        goal = await runtime.request("thread/goal/get", {"threadId": thread})
        assert goal["goal"]["status"] == "paused"


async def test_a_cancelled_host_says_nothing_and_another_ends_its_turn(tmp_path, travels):
    async with ScriptedModel(ESCALATE, "Made.", Pause()) as model, Server(model) as server:
        async with Network(server) as network:
            first = codex_at(network.url, model, approval_policy="on-request")
            with anyio.CancelScope() as lease:
                async with watching(first, state_dir=tmp_path / "live") as r:
                    await r.say("/goal Paint the shed")
                    await r.event("approval.requested")
                    await r.say("/status")
                    shutil.copytree(tmp_path / "live", tmp_path / "left")
                    thread = (await r.agent.status("s")).thread
                    lease.cancel()
        await server.wait_for(thread, "active", "waitingOnApproval")
        second = codex_at(server.url, model, approval_policy="on-request")
        async with connect(websocket(server.url, token=TOKEN)) as client:
            goal = await client.request("thread/goal/get", {"threadId": thread})
            assert goal["goal"]["status"] == "active"
        async with watching(second, state_dir=tmp_path / "left") as r:
            await r.agent.approve("s", (await r.event("approval.requested", 2)).request_id)
            await model.prompt(2)
            await r.event("reply", text="Made.")
            assert (len(r.all("reply")), (await codex_goal(r))["status"]) == (1, "active")
        assert (model.cwd / "made").exists()


async def test_another_host_follows_the_turn_while_the_first_still_listens(tmp_path, travels):
    gate = Gate()
    async with on_one_server(tmp_path, [gate, "Once."]) as hosts, hosts.on("a") as frozen:
        receipt = await frozen.say("one")
        await gate.reached()
        async with hosts.on("b", state=await hosts.as_if_killed(frozen)) as r:
            await status_when(r, lambda status: status.run_kind == "recover")
            gate.release()
            receipt = await r.agent.receipt("s", receipt.id)
            assert (await r.settled(receipt), receipt.reply) == (["answered"], "Once.")
            assert (len(r.all("reply")), len(hosts.model.prompts)) == (1, 1)


@asynccontextmanager
async def two_servers(folder):
    async with ScriptedModel() as model:
        elsewhere = SimpleNamespace(home=another_home(model, folder / "other"))
        async with Server(model) as one, Server(elsewhere) as other:
            yield model, one, other


async def test_sessions_stay_on_their_servers_as_the_list_changes(tmp_path):
    async with two_servers(tmp_path) as (model, one, other):
        sessions, said = [], {}
        for turn, urls in enumerate([one.url, [other.url, one.url], [one.url, other.url]]):
            async with watching(codex_at(urls, model), state_dir=tmp_path / "state") as r:
                for session in sessions:
                    said[session].append(f"turn {turn}")
                    await r.settled(await r.say(said[session][-1], session))
                    assert texts(model.prompts[-1]) == said[session]
                while len(sessions) < 3 or (turn and not list(tmp_path.glob("other/sessions/*"))):
                    sessions.append(f"s{len(sessions)}")
                    said[sessions[-1]] = ["hello"]
                    await r.settled(await r.say("hello", sessions[-1]))
                if turn == 2:
                    await r.agent.fork(sessions[-1], "copy")
                    await r.settled(await r.say("copied", "copy"))
                    assert texts(model.prompts[-1]) == ["hello", "turn 2", "copied"]
                    await r.agent.forget("copy")
                    await r.agent.forget(sessions[-1])
                    assert not list((tmp_path / "other").rglob("rollout-*"))


async def test_a_server_that_is_away_costs_no_conversation(tmp_path):
    async with two_servers(tmp_path) as (model, one, other), Network(one) as network:
        state, urls = tmp_path / "state", [network.url, other.url]
        async with watching(codex_at(network.url, model), state_dir=state) as r:
            await r.settled(await r.say("one"))
        network.refuses = True
        async with watching(codex_at(urls, model, reconnect_s=0), state_dir=state) as r:
            fresh = [await r.say("new", f"s{number}") for number in range(4)]
            assert await r.settled(*fresh) == ["answered"] * 4
            stranded = await r.say("two")
            assert await r.settled(stranded) == ["failed"]
            assert "a server that does not answer" in stranded.reason
            network.refuses = False
            assert await r.settled(await r.say("three")) == ["answered"]
        assert texts(model.prompts[-1]) == ["one", "three"]
        network.refuses = True
        await other.kill()
        with pytest.raises(StartupError, match=f"{network.port}.*{other.port}"):
            async with watching(codex_at(urls, model)):
                pass


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"url": []}, "at least one"),
        ({"url": ["ws://127.0.0.1:1", ""]}, "at least one"),
        ({"url": ["ws://127.0.0.1:1"] * 2}, "twice"),
        ({"url": ["ws://127.0.0.1:1", "ws://127.0.0.1:2"], "record": "x"}, "only one url"),
    ],
)
def test_a_wrong_list_is_refused(options, cause):
    with pytest.raises(ConfigError, match=cause):
        CodexRuntime(**options)


def test_the_config_file_takes_a_list(tmp_path):
    path = tmp_path / "midturn.toml"
    path.write_text('[codex]\nurl = ["ws://127.0.0.1:1", "ws://127.0.0.1:2"]\n')
    assert load_config(path).codex.url == ["ws://127.0.0.1:1", "ws://127.0.0.1:2"]
    assert not load_config(path).make_runtime().has_local_files
    path.write_text("[codex]\nurl = []\n")
    with pytest.raises(ConfigError, match="a list of URLs"):
        load_config(path)
