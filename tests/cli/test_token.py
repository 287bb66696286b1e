"""`midturn token` beside a running `midturn serve`."""

import hashlib
import tempfile
from pathlib import Path

import anyio
import pytest

from harness import load_config
from harness.cli.token_folder import exposure
from harness.gateway.rights import Rights
from harness.gateway.tokens import NamedTokens
from harness.testing import ScriptedModel
from tests.gateway.clients import SERVE, Client, at, environment, flags_for, refusal, served

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


async def token(folder, *args):
    command = [*SERVE[:-1], "token", *args]
    done = await anyio.run_process(command, cwd=folder, env=environment(folder), check=False)
    return done.returncode, done.stdout.decode().strip(), done.stderr.decode()


async def test_a_token_is_made_listed_and_revoked_while_the_server_runs(tmp_path):
    (tmp_path / "team.toml").write_text("runtime = 'loop'\n[roles.lead]\n[roles.guest]")
    flags = "--scripted", "--config", "team.toml"
    async with served(tmp_path, *flags) as server:
        _, made, _ = await token(tmp_path, "create", "ben", "--role=guest", "--prefix=b:", *flags)
        async with Client(server.url, made) as ben:
            assert (await ben.say("/status", "b:1"))["role"] == "guest"
            assert refusal(await ben.get(at("a", "status"))) == (403, "not_allowed")
            _, listed, _ = await token(tmp_path, "list", *flags)
            assert listed.startswith("ben ") and listed.endswith("roles guest; prefix 'b:'")
            await token(tmp_path, "revoke", "ben", *flags)
            assert refusal(await ben.get(at("b:1", "status"))) == (401, "unauthorized")
        assert (await server.http.get("/v1/load")).status_code == 200


async def test_a_token_with_a_prefix_gets_every_role_only_if_that_is_asked_for(tmp_path):
    (tmp_path / "team.toml").write_text("runtime = 'loop'\n[roles.lead]\n[roles.guest]")
    create = "create", "shop", "--prefix=shop:", "--scripted", "--config", "team.toml"
    status, made, said = await token(tmp_path, *create)
    assert (status, made) == (2, "") and "--any-role" in said
    status, made, _ = await token(tmp_path, *create, "--any-role")
    assert status == 0 and made.startswith("mt_shop.")


async def test_a_token_file_of_release_0_1_keeps_full_rights_and_is_not_rewritten(tmp_path):
    released = "mt_" + "x" * 43
    sha256 = hashlib.sha256(released.encode()).hexdigest()
    path, text = tmp_path / "kept/token.json", f'{{"version":1,"sha256":"{sha256}"}}'
    path.parent.mkdir(0o700)
    path.write_text(text)
    flags = "--scripted", "--runtime", "loop", "--state-dir", "kept"
    async with served(tmp_path, *flags, token=None) as server, Client(server.url, released) as http:
        assert (await http.post("/v1/lanes/main/clear")).status_code == 200
    assert path.read_text() == text


async def test_a_token_in_a_temporary_folder_is_made_like_any_other(tmp_path):
    with tempfile.TemporaryDirectory(dir="/tmp") as kept:
        flags = "--scripted", "--state-dir", kept
        status, made, said = await token(tmp_path, "create", "ben", *flags)
    assert (status, made.startswith("mt_ben.")) == (0, True)
    assert "Its hash is in" in said and "temporary" not in said


async def test_tokens_in_the_agents_own_folder_are_neither_made_nor_accepted(tmp_path):
    status, made, said = await token(tmp_path, "create", "ben", "--state-dir", "kept")
    assert (status, made) == (2, "")
    assert "where the agent may write" in said
    planted = NamedTokens(tmp_path / "kept/tokens").create(Rights(name="agent"))
    async with ScriptedModel() as model:
        flags = *flags_for(model, tmp_path), "--cwd", tmp_path, "--state-dir", "kept"
        async with served(tmp_path, *flags) as server, Client(server.url, planted) as agent:
            assert refusal(await agent.get("/v1/sessions")) == (401, "unauthorized")
    assert "are not accepted" in server.output


@pytest.mark.parametrize(
    ("text", "folder", "is_exposed"),
    [
        ("codex.cwd = 'repo'", "state", False),
        ("codex.cwd = 'repo'", "repo/../state", False),
        ("codex.cwd = 'repo'", "repo/link", True),
        ("codex.cwd = 'repo'\nprofiles.all.cwd = '.'", "state", True),
        ("codex = { cwd = '.', sandbox = 'read-only' }", "state", False),
        ("codex.sandbox = 'read-only'\nprofiles.a.sandbox = 'workspace-write'", "state", True),
    ],
)
def test_every_folder_that_the_agent_may_write_counts(
    tmp_path, monkeypatch, text, folder, is_exposed
):
    monkeypatch.chdir(tmp_path)
    Path("repo").mkdir()
    Path("repo/link").symlink_to(tmp_path / "state")
    Path("team.toml").write_text(text)
    found = exposure(Path(folder, "tokens"), load_config("team.toml"), scripted=False)
    assert bool(found) == is_exposed
