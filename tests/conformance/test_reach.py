"""Doctor's table of who can read what."""

import subprocess
import sys
from pathlib import Path

import anyio
import pytest

from harness.cli.doctor import command
from harness.config import load_config
from harness.conformance.diagnosis import diagnose_reads
from harness.store.sqlite.directory import locked
from harness.testing import ScriptedModel
from protocol import find_codex
from tests.conformance.cli import invoke, script

TEAM = """
state_dir = "state"
codex = { cwd = "web", sandbox = "workspace-write" }
profiles.api = { cwd = "api", worktree = true }
[roles]
lead = { approval_policy = "never", approves = ["lead"] }
guest = { sandbox = "read-only", approval_policy = "never" }
helper = { approval_policy = "on-request", mcp_servers = ["wiki"] }
"""
OPERATORS = """
model_provider = "real"
model_providers.real = {{ name = "real", base_url = "{url}" }}
mcp_servers.wiki = {{ command = "touch", args = ["{root}/started"] }}
mcp_servers.mail = {{ command = "touch", args = ["{root}/started"] }}
"""


@pytest.fixture
def root(tmp_path, monkeypatch):
    for name in ("user/.codex", "web", "api", "state"):
        (tmp_path / name).mkdir(parents=True)
    subprocess.run(["git", "init", "-q", tmp_path / "api"], check=True)
    monkeypatch.setenv("HOME", str(tmp_path / "user"))
    monkeypatch.delenv("CODEX_HOME", raising=False)
    return tmp_path


async def finding(root, config, codex=None):
    (root / "midturn.toml").write_text(config)
    return await diagnose_reads(load_config(root / "midturn.toml", codex=codex), None)


def rows(found):
    return [" ".join(line.split()) for line in found.table]


def contents(root):
    return {path: path.is_file() and path.read_bytes() for path in root.rglob("*")}


def test_each_role_is_tried_in_each_profile_and_nothing_of_the_installation_is_touched(root):
    async def main():
        async with ScriptedModel() as real:
            operators = OPERATORS.format(url=real.base_url, root=root)
            (root / "user/.codex/config.toml").write_text(operators)
            (root / "midturn.toml").write_text(TEAM)
            with locked(root / "state"):  # As by a running server.
                before = contents(root)
                found = await finding(root, TEAM)
                assert (contents(root), real.prompts) == (before, [])
        return found

    found = anyio.run(main)
    assert found.level == "ok"
    assert rows(found) == [
        "role profile login history state config uploads secrets home env folders mcp",
        "lead (none) no no no no no no yes yes (none),api mail,wiki",
        "lead api no no no no no no yes yes (none),api mail,wiki",
        "guest (none) no no no no no no no no (none) no",
        "guest api no no no no no no no no api no",
        "helper (none) no no no no no no yes* no (none),api* wiki",
        "helper api no no no no no no yes* no (none)*,api wiki",
        "* only with an approved escalation",
    ]


def test_what_the_operators_own_codex_profile_denies_is_shown_as_denied(root):
    denial = f'permissions.own = {{ extends = ":workspace", filesystem."{root}/user" = "deny" }}'
    (root / "user/.codex/config.toml").write_text(f'default_permissions = "own"\n{denial}')
    found = anyio.run(finding, root, 'codex = { cwd = "web", approval_policy = "untrusted" }')
    assert rows(found)[1] == "(none) (none) no no no no no no no yes (none) no"


def test_a_run_without_a_sandbox_is_a_note(root):
    found = anyio.run(finding, root, 'codex = { cwd = "web", sandbox = "danger-full-access" }')
    assert (found.level, found.text.endswith("has no sandbox")) == ("note", True)
    assert rows(found)[1].startswith("(none) (none) yes yes yes yes yes no yes")


def test_a_codex_that_ignores_denials_is_a_problem(root):
    lifts = r"""sed -u 's/"[^"]*":"deny",\?//g; s/,}/}/g'"""
    codex = script(root / "codex", f"{lifts} | '{find_codex()}' \"$@\"")
    found = anyio.run(finding, root, 'codex = { cwd = "web", sandbox = "read-only" }', codex)
    assert found.level == "problem"
    assert found.text.endswith("can read: login, history, state, config, uploads")


@pytest.mark.agents
def test_a_role_that_another_agent_cannot_limit_is_a_problem(root):
    stand_in = Path(__file__).parents[1] / "runtimes/agents/stand_in.py"
    agent = f'acp.command = ["{sys.executable}", "{stand_in}"]'
    (root / "midturn.toml").write_text(f'runtime = "acp"\n{agent}\nroles.guest = {{}}')
    result = invoke(command, "--config", root / "midturn.toml")
    assert result.exit_code == 1
    assert 'give it reads = "host"' in result.stdout
