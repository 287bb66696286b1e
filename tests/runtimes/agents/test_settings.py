"""What is refused at the start, the config file, and the commands."""

import json
import os
import re
import subprocess
import sys

import anyio
import httpx
import pytest

from harness import (
    AcpRuntime,
    ConfigError,
    Harness,
    PiRuntime,
    Profile,
    Role,
    Route,
    StartupError,
    Tool,
    load_config,
)
from harness.cli import doctor
from harness.cli.options import Options, served_state_dir
from harness.cli.token_folder import exposure
from harness.testing import ScriptedModel
from tests.agents import Agents, codex_acp_on, pi_on
from tests.conformance.cli import invoke, script

pytestmark = pytest.mark.anyio


async def start_up_error(runtime, **options):
    with pytest.raises(StartupError) as raised:
        async with Harness(runtime, **options):
            pass
    return str(raised.value)


async def test_a_missing_program_or_node_says_what_to_install(tmp_path):
    env = {"PATH": str(tmp_path)}
    assert "npm install --global @earendil-works/pi" in await start_up_error(PiRuntime(env=env))
    opencode = AcpRuntime(["opencode", "acp"], env=env)
    assert "npm install --global opencode-ai" in await start_up_error(opencode)
    (tmp_path / "pi").write_text("#!/usr/bin/env node\n")
    (tmp_path / "pi").chmod(0o755)
    assert "install Node 22.19 or newer" in await start_up_error(PiRuntime(env=env))


async def test_a_program_that_fails_is_quoted_without_its_secrets(tmp_path):
    broken = script(tmp_path / "agent", 'echo "bad key $MY_API_KEY" >&2; exit 3')
    error = await start_up_error(AcpRuntime([broken], env={"MY_API_KEY": "hunter2hunter2"}))
    assert error.endswith("agent exited with status 3; its stderr ends with:\nbad key [redacted]")


async def test_host_tools_need_the_mcp_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp", None)
    tools = [Tool("look", "Looks.", {"type": "object"}, anyio.sleep)]
    assert "pip install 'midturn[mcp]'" in await start_up_error(PiRuntime(), tools=tools)


@pytest.mark.parametrize("runtime", [AcpRuntime(["agent"]), PiRuntime()], ids=["acp", "pi"])
def test_permissions_that_the_agent_cannot_enforce_are_refused(runtime):
    with pytest.raises(ConfigError, match=r"role guest sets sandbox, which \w+ cannot enforce"):
        Harness(runtime, roles={"guest": Role(sandbox="read-only")})
    with pytest.raises(ConfigError, match="profile web sets approval_policy"):
        Harness(runtime, profiles={"web": Profile(approval_policy="untrusted")})


@pytest.mark.parametrize("command", ["opencode acp", [], [1], ["a\0"], None])
def test_a_command_is_a_list_of_words(command):
    with pytest.raises(ConfigError, match="command must be a list of words"):
        AcpRuntime(command)


def test_the_tables_paths_flags_and_folders(tmp_path):
    file = tmp_path / "midturn.toml"
    file.write_text('runtime = "acp"\n[acp]\ncommand = ["bin/agent", "a/b"]\ncwd = "work"')
    config = load_config(file)
    assert config.acp.command == [str(tmp_path / "bin/agent"), "a/b"]
    assert config.make_runtime().own_setup.cwd == str(tmp_path / "work")
    assert "where the agent may write" in exposure(tmp_path / "work/state", config, scripted=False)
    assert served_state_dir(config) != served_state_dir(load_config(file, cwd="/srv"))
    assert Options(runtime="pi", model="m", cwd="/srv").load().pi.given() == {
        "model": "m",
        "cwd": "/srv",
    }
    for flag in ({"sandbox": "read-only"}, {"model": "m"}, {"scripted": True}):
        with pytest.raises(ConfigError, match=r"is for --runtime codex.*, not acp"):
            Options(config=file, **flag).load()
    with pytest.raises(ConfigError, match="an ACP agent needs a command"):
        load_config(runtime="acp").make_runtime()


def test_doctor_names_a_missing_agent(tmp_path):
    file = tmp_path / "midturn.toml"
    file.write_text('runtime = "pi"\nstate_dir = "state"\n[pi]\nbinary = "./pi"')
    result = invoke(doctor.command, "--config", file)
    assert (result.exit_code, "npm install --global" in result.output) == (1, True)


def three_agents(model, folder, runtime):
    """A config file with Codex, Pi and `codex-acp`, each the profile of a channel."""

    def table(env):
        return "{" + ", ".join(f"{name} = {json.dumps(env[name])}" for name in env) + "}"

    file = folder / "midturn.toml"
    file.write_text(f"""
        runtime = "{runtime}"
        state_dir = "state"
        [codex]
        home = "{model.home}"
        cwd = "{model.cwd}"
        [pi]
        binary = "{Agents().program("pi")}"
        cwd = "{model.cwd}"
        model = "local/scripted"
        env = {table(pi_on(model)._env)}
        [acp]
        command = ["{Agents().program("codex-acp")}"]
        cwd = "{model.cwd}"
        env = {table(codex_acp_on(model)._env)}
        [profiles]
        pi.runtime = "pi"
        acp.runtime = "acp"
        [channels]
        a.profile = "pi"
        b.profile = "acp"
    """)
    return file


@pytest.mark.agents
async def test_one_harness_runs_another_agent_in_each_channel(tmp_path):
    async with ScriptedModel() as model:
        config = load_config(three_agents(model, tmp_path, "codex"))
        async with config.make_harness() as agent:
            for channel in "abc":
                receipt = await agent.submit(channel, "Hello", route=Route(channel=channel))
                assert (await receipt.wait()).reply == "OK"
    on_pi = ["client_metadata" not in prompt.body for prompt in model.prompts]
    labelled = [prompt.count("[midturn delivery") for prompt in model.prompts]
    assert (on_pi, labelled) == ([True, False, False], [1, 1, 0])


def midturn(command, file, *flags):
    return [sys.executable, "-m", "harness.cli", command, "--config", str(file), *flags]


@pytest.mark.agents
async def test_chat_and_doctor(tmp_path):
    async with ScriptedModel("Hello yourself.") as model:
        file = three_agents(model, tmp_path, "acp")
        chat = await anyio.run_process(midturn("chat", file), input=b"Hello\n")
        report = (await anyio.run_process(midturn("doctor", file))).stdout.decode()
    assert b"Hello yourself." in chat.stdout
    assert "Pi, on local/scripted" in report
    assert "codex-acp 2.13.0" in report
    assert [line.split()[0] for line in report.splitlines()] == ["ok"] * 3


@pytest.mark.agents
async def test_serve(tmp_path):
    async with ScriptedModel("Hello yourself.") as model:
        words = midturn("serve", three_agents(model, tmp_path, "pi"), "--port", "0")
        env = os.environ | {"MIDTURN_TOKEN": "t" * 32}
        async with await anyio.open_process(words, stderr=subprocess.STDOUT, env=env) as server:
            try:
                printed = ""
                while not (url := re.search(r"(http://127.0.0.1:\d+)\D", printed)):
                    printed += (await server.stdout.receive()).decode()
                headers = {"Authorization": f"Bearer {'t' * 32}"}
                async with httpx.AsyncClient(headers=headers, trust_env=False) as client:
                    message = {"text": "Hello"}
                    await client.post(f"{url[1]}/v1/sessions/s/messages", json=message)
                prompt = await model.prompt(0)
            finally:
                server.terminate()
    assert (prompt.count("Hello"), prompt.count("[midturn delivery")) == (1, 1)
