"""Profiles on the real binary, judged by the prompts and by the files that are written."""

import sys

import pytest

from harness import Profile, QueueSettings, Role, Tool
from harness.testing import Call, Gate, ScriptedModel, shell
from tests.runtimes.codex.agents import GENERATIONS, complete_goal, family, spawn
from tests.runtimes.codex.hosts import (
    answered,
    host,
    notices,
    offered,
    on_asyncio,
    one_host,
    told,
    writes,
)
from tests.runtimes.codex.test_results import MCP_SERVER
from tests.watching import codex_children, eventually, scripted_harness, texts

pytestmark = on_asyncio

SERVER = {"command": sys.executable, "args": ["-c", MCP_SERVER], "required": True}
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}


def settings(prompt):
    servers = {name for name in offered(prompt) if str(name).startswith("mcp__")}
    return prompt.body["model"], (prompt.body.get("reasoning") or {}).get("effort"), servers


async def test_sessions_with_different_profiles_share_one_server(tmp_path):
    web = Profile(
        cwd=tmp_path,
        model="big",
        effort="high",
        instructions="Use pnpm.",
        config={"mcp_servers.atlas": SERVER},
    )
    profiles = {"web": web, "docs": Profile(sandbox="read-only")}
    async with one_host({"config": {"mcp_servers": {"all": SERVER}}}, profiles=profiles) as r:
        for name in profiles:
            await r.agent.configure(name, profile=name)
        assert not await writes(r, "one", "web")
        assert not await writes(r, "two", "docs")
        assert await writes(r, "three", "plain")
        assert len(codex_children()) == 1
    assert [path.name for path in tmp_path.iterdir()] == ["one"]
    of_web, of_docs, _ = r.model.prompts[::2]
    assert settings(of_web) == ("big", "high", {"mcp__all", "mcp__atlas"})
    assert settings(of_docs) == ("scripted", None, {"mcp__all"})
    assert ("Use pnpm." in told(of_web), "Use pnpm." in told(of_docs)) == (True, False)
    assert {(usage.session, usage.model) for usage in r.all("usage")} == {
        ("web", "big"),
        ("docs", "scripted"),
        ("plain", "scripted"),
    }


async def test_a_change_keeps_the_conversation_survives_a_restart_and_can_be_undone(tmp_path):
    config = {"mcp_servers.atlas": SERVER}
    profiles = {"web": Profile(cwd=tmp_path, model="big", effort="high", config=config)}
    async with ScriptedModel() as model:
        async with host(model, profiles=profiles) as r:
            await answered(r, "one")
            await r.agent.configure("s", profile="web")
            await writes(r, "before")
            assert settings(model.prompts[-1]) == ("big", "high", {"mcp__atlas"})
        async with host(model, profiles=profiles) as r:
            await writes(r, "after")
            assert settings(model.prompts[-1]) == ("big", "high", {"mcp__atlas"})
            await r.agent.configure("s", profile=None)
            assert await writes(r, "home")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["after", "before"]
    assert settings(model.prompts[-1]) == settings(model.prompts[0])
    assert texts(model.prompts[-1]) == ["one", "write", "write", "write"]


async def test_changed_and_removed_instructions_reach_the_model_once():
    async with ScriptedModel() as model:
        for instructions in ("Use npm.", "Use npm.", "Use pnpm.", "Use pnpm.", None, None):
            async with host(model, profiles={"web": Profile(instructions=instructions)}) as r:
                await r.agent.configure("s", profile="web")
                await answered(r, "go")
    signs = ("Use npm.", "Use pnpm.", "no longer apply")
    counts = [tuple(map(told(prompt).count, signs)) for prompt in model.prompts]
    assert counts == [(1, 0, 0)] * 2 + [(1, 1, 0)] * 2 + [(1, 1, 1)] * 2


async def test_without_a_profiles_instructions_those_of_the_config_file_hold_again():
    async with one_host(profiles={"web": Profile(instructions="Use pnpm.")}) as r:
        config = r.model.home / "config.toml"
        config.write_text(f'developer_instructions = "Be brief."\n{config.read_text()}')
        await r.agent.configure("s", profile="web")
        await answered(r, "one")
        await r.agent.configure("s", profile=None)
        await answered(r, "two")
        await r.say("/compact")
        await r.event("run.ended", 3)
        await answered(r, "three")
    first, second, _, last = map(told, r.model.prompts)
    assert "Be brief." not in first
    assert second.index("Use pnpm.") < second.index("Be brief.")
    assert ("Use pnpm." in last, "Be brief." in last) == (False, True)


async def test_a_profiles_config_widens_neither_the_sandbox_nor_who_approves():
    config = {
        "sandbox_mode": "danger-full-access",
        "approval_policy": "never",
        "approvals_reviewer": "auto_review",
    }
    roles = {"guest": Role(sandbox="read-only", approval_policy="on-request")}
    async with one_host(profiles={"web": Profile(config=config)}, roles=roles) as r:
        await r.agent.configure("s", profile="web")
        assert not await writes(r, "plain", role="guest")
        r.model.add(
            shell("touch asked", sandbox_permissions="require_escalated", justification="?")
        )
        await r.say("ask", role="guest")
        assert (await r.event("approval.requested")).kind == "command"


async def test_the_guard_holds_in_another_folder_with_other_config(tmp_path):
    gate = Gate()
    profile = Profile(cwd=tmp_path, config={"features": {"hooks": False}})
    options = {"profiles": {"web": profile}, "queue": QueueSettings(debounce_ms=600_000)}
    async with one_host({"guard": True}, **options) as r:
        r.model.add([gate, shell("touch made")])
        await r.agent.configure("s", profile="web")
        await r.say("start")
        await gate.reached()
        await r.say("don't")
        gate.release()
        assert (await r.event("tool.ended")).status == "skipped"
    assert not (tmp_path / "made").exists()


async def test_a_profiles_provider_is_used_or_the_run_says_why_not():
    async with ScriptedModel() as other:
        provider = {"name": "x", "base_url": other.base_url}
        profile = Profile(config={"model_provider": "x", "model_providers.x": provider})
        async with one_host(profiles={"web": profile}) as r:
            await answered(r, "one")
            await r.agent.configure("s", profile="web")
            second = await r.say("two")
            await r.settled(second)
            await r.agent.configure("s", profile=None)
            await answered(r, "three")
    if second.state == "answered":
        assert [texts(prompt) for prompt in other.prompts] == [["one", "two"]]
    else:
        assert "serves one provider" in second.reason
    assert [texts(prompt)[::-1][0] for prompt in r.model.prompts] == ["one", "three"]
    assert texts(r.model.prompts[-1])[0] == "one"


async def test_a_thread_keeps_the_host_tools_of_its_start_and_the_session_is_told():
    async def run(_):
        return "ran"

    tools = [Tool(name, "", {"type": "object"}, run) for name in ("read", "deploy")]
    profiles = {"docs": Profile(tools=["read"]), "ops": Profile(tools=["deploy"])}
    async with one_host(profiles=profiles, tools=tools) as r:
        await r.agent.configure("s", profile="docs")
        await answered(r, "one")
        await r.agent.configure("s", profile="ops")
        r.model.add(Call("read"))
        await answered(r, "two")
        await r.settled(await r.say("/new"))
        await answered(r, "three")
    names = [offered(prompt) & {"read", "deploy"} for prompt in r.model.prompts]
    assert names == [{"read"}] * 3 + [{"deploy"}]
    assert "ran" not in r.model.prompts[2].tool_results
    assert ["deploy, send /new" in text for text in notices(r, "tools_missing")] == [True]


async def test_an_output_schema_is_for_its_own_run():
    async with one_host() as r:
        r.model.add('{"n": 7}')
        receipt = await answered(r, "count", output_schema=SCHEMA)
        await answered(r, "chat")
    asked, plain = (prompt.body.get("text") or {} for prompt in r.model.prompts)
    assert (receipt.output, asked["format"]["schema"]) == ({"n": 7}, SCHEMA)
    assert "format" not in plain


async def test_a_stop_reports_the_files_of_the_profiles_folder(tmp_path):
    gate = Gate()
    async with one_host(profiles={"web": Profile(cwd=tmp_path)}) as r:
        r.model.add(shell("touch made"), gate)
        await r.agent.configure("s", profile="web")
        await r.say("go")
        await gate.reached()
        assert list((await r.agent.stop("s")).changed_files) == [str(tmp_path / "made")]


async def test_a_goal_goes_on_under_a_new_model():
    gate = Gate()
    async with one_host() as r:
        r.model.add([gate, "Step."])
        r.model.default = lambda p: (
            "Step." if "output" in p.input[-1] or p.body["model"] != "big" else complete_goal(p)
        )
        await r.say("/goal Tidy up")
        await gate.reached()
        await r.agent.configure("s", model="big")
        gate.release()
        await r.event("notice", code="goal_ended")
    assert "scripted" not in [usage.model for usage in r.all("usage")][2:]
    assert not notices(r, "goal_paused")


@pytest.mark.parametrize("generation", GENERATIONS)
async def test_a_subagents_tokens_name_its_model(generation):
    script = family([spawn(generation), "Delegated."], ["Found."])
    async with scripted_harness(GENERATIONS[generation], default=script) as r:
        await r.say("go")
        await eventually(lambda: len(r.all("usage")) == 3)
    assert {usage.model for usage in r.all("usage")} == {r.model.prompts[0].body["model"]}
