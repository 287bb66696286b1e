"""Nothing on a scripted model reads the user's home, shell files or proxy settings."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from harness.testing import ScriptedModel, shell
from protocol import connect, stdio
from tests.cli.terminals import midturn
from tests.watching import codex_on, watching

pytestmark = pytest.mark.slow

MARK = "from-the-users-home"
START_UP_FILES = [".bashrc", ".bash_profile", ".profile", ".zshenv", ".zprofile", "named-by-env"]
GIT_FILES = [".gitconfig", ".config/git/config"]


@pytest.fixture
def users_home(tmp_path, monkeypatch):
    """Its start-up files print, and leave the file `was-read`. Its proxy refuses connections."""
    home = tmp_path / "user"
    files = dict.fromkeys(START_UP_FILES, f"echo {MARK}; touch '{home}/was-read'\n")
    files |= dict.fromkeys(GIT_FILES, f"[user]\nname = {MARK}\n")
    for skill in ".agents/skills/mine", ".codex/skills/team/ours", "dotfiles/linked":
        header = f"name: {Path(skill).name}\ndescription: {MARK}"
        files[f"{skill}/SKILL.md"] = f"---\n{header}\n---\n{MARK}\n"
    files[".codex/config.toml"] = f'developer_instructions = "{MARK}-settings"\n'
    for name, text in files.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(text)
    (home / ".codex/skills/linked").symlink_to(home / "dotfiles/linked")
    places = {"HOME": "", "ZDOTDIR": "", "XDG_CONFIG_HOME": ".config", "CODEX_SQLITE_HOME": "db"}
    places |= {"ENV": "named-by-env", "BASH_ENV": "named-by-env", "GIT_CONFIG_GLOBAL": ".gitconfig"}
    for variable, place in places.items():
        monkeypatch.setenv(variable, str(home / place))
    monkeypatch.delenv("SHLVL", raising=False)
    before = set(home.rglob("*"))
    with socket.socket() as proxy:
        proxy.bind(("127.0.0.1", 0))
        for variable in ("HTTP_PROXY", "http_proxy", "ALL_PROXY"):
            monkeypatch.setenv(variable, f"http://127.0.0.1:{proxy.getsockname()[1]}")
        yield home
    assert set(home.rglob("*")) == before


@pytest.mark.anyio
@pytest.mark.parametrize("sandbox", ["workspace-write", "danger-full-access"])
async def test_no_command_prompt_or_recording_holds_anything_of_it(users_home, tmp_path, sandbox):
    commands = [
        shell("echo plain"),
        shell("echo login", login=True),
        shell('cat ~/.gitconfig "$GIT_CONFIG_GLOBAL" "$XDG_CONFIG_HOME/git/config" 2>&1; echo git'),
    ]
    cassette = tmp_path / "c.jsonl"
    async with (
        ScriptedModel(*commands) as model,
        watching(codex_on(model, sandbox=sandbox, record=cassette)) as chat,
    ):
        assert await chat.settled(await chat.say("Go")) == ["answered"]
    outputs = [tool.output for tool in chat.all("tool.ended")]
    assert [output.split()[-1] for output in outputs] == ["plain", "login", "git"]
    assert outputs[0] == "plain\n"
    assert MARK not in json.dumps(model.prompts[-1].body) + cassette.read_text()


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_thread_that_works_in_it_takes_neither_its_settings_nor_its_skills(users_home):
    async with ScriptedModel() as model, connect(stdio(home=model.home)) as client:
        thread = await client.start_thread(cwd=str(users_home), sandbox="workspace-write")
        await client.start_turn(thread.id, "Use $mine, $ours and $linked")
        assert MARK not in json.dumps((await model.prompt(0)).body)


@pytest.mark.parametrize("runtime", ["codex", "loop"])
def test_a_scripted_chat_that_keeps_its_own_codex_home_reads_none_of_it(
    users_home, tmp_path, runtime
):
    flags = "--scripted", "--runtime", runtime, "--state-dir", tmp_path / "state"
    status, output, _ = midturn("chat", *flags, input=b"Run the tests\n")
    assert (status, MARK in output) == (0, False)
    assert "My tool said: 3 tests passed" in output


def test_this_suite_runs_in_a_home_of_its_own(users_home):
    """The suite is run again from inside that home, on the one test below."""
    test = f"{__file__}::test_the_home_is_empty_and_no_variable_leads_elsewhere"
    command = [sys.executable, "-m", "pytest", "-q", "-n0", "-p", "no:cacheprovider", test]
    environment = os.environ | {"MIDTURN_MODE": "collect"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_the_home_is_empty_and_no_variable_leads_elsewhere():
    assert not any((Path.home() / name).exists() for name in START_UP_FILES)
    leading_elsewhere = {"BASH_ENV", "ENV", "ZDOTDIR", "XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL"}
    leading_elsewhere |= {"CODEX_SQLITE_HOME", "MIDTURN_MODE", "http_proxy", "ALL_PROXY"}
    assert leading_elsewhere.isdisjoint(os.environ)
