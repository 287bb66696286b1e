import json
import re
import shutil
from pathlib import Path

import anyio
import pytest

from harness.cli.doctor import command
from harness.conformance.diagnosis import OLDEST_SUPPORTED, judge_version
from harness.store.sqlite import FILE_NAME, open_store
from harness.store.sqlite.directory import locked
from harness.testing import ScriptedModel
from tests.conformance.cli import filtered, invoke, script
from tests.workspaces.repos import make_repository, sh

pytestmark = pytest.mark.slow


@pytest.fixture
def home(tmp_path):
    async def copy():
        async with ScriptedModel() as model:
            return shutil.copytree(model.home, tmp_path / "home")

    return anyio.run(copy)


@pytest.fixture
def doctor(home, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*args):
        result = invoke(command, "--home", home, "--state-dir", tmp_path / "state", *args)
        rows = re.findall(r"^(\w+) +(\w+) +(.*)\n(?: +-> (.*))?", result.stdout, re.MULTILINE)
        found = {topic: (level, text, remedy) for level, topic, text, remedy in rows}
        assert list(found) == ["binary", "version", "login", "sandbox", "drift", "state", "reads"]
        assert all(bool(remedy) == (level != "ok") for level, _, remedy in found.values())
        assert result.exit_code == any(level == "problem" for level, _, _ in found.values())
        return found

    return run


def test_a_sound_installation_has_no_problem_and_nothing_is_made(doctor, tmp_path):
    assert [row for row in doctor().values() if row[0] == "problem"] == []
    assert not (tmp_path / "state").exists()


def test_a_missing_binary_leaves_the_state_directory_checked(doctor, tmp_path):
    found = doctor("--codex", tmp_path / "nothing")
    assert [level for level, _, _ in found.values()] == ["problem", *["note"] * 4, "ok", "note"]
    assert "openai-codex-cli-bin" in found["binary"][2]


def test_it_checks_what_the_config_file_and_the_environment_name(tmp_path, monkeypatch):
    config = tmp_path / "midturn.toml"
    config.write_text(f'state_dir = "{tmp_path}/from-file"\n[codex]\nbinary = "/from/file"')
    printed = invoke(command, "--config", config).stdout
    assert "'/from/file'" in printed and f"{tmp_path}/from-file holds nothing" in printed
    monkeypatch.setenv("MIDTURN_CODEX", "/from/environment")
    assert "'/from/environment'" in invoke(command, "--config", config).stdout
    config.write_text("[codex]\nbinry = 1")
    result = invoke(command, "--config", config)
    assert result.exit_code == 2 and "binry" in result.stderr


def test_it_finds_a_password_in_a_remote_and_a_missing_readable_path(tmp_path):
    repo = make_repository(tmp_path / "web")
    sh(
        repo,
        """git remote add backup https://bot:SECRET@example.invalid/web.git
        git remote add plain ssh://git@example.invalid:22/web.git
        git config url.https://bot:SECRET@example.invalid/.insteadOf short:""",
    )
    config = tmp_path / "midturn.toml"
    config.write_text(f'[profiles.web]\ncwd = "{repo}"\nreadable = ["a.txt", "{tmp_path}/gone"]')
    arguments = "--config", config, "--codex", tmp_path / "none", "--state-dir", tmp_path / "state"
    printed = invoke(command, *arguments).stdout
    remotes = re.findall(rf"problem +remotes +(.*) in {repo}", printed)
    assert remotes == ["remote.backup.url", "a [url] section"] and "SECRET" not in printed
    assert re.findall(r"problem +readable +(.*?),", printed) == [f"{tmp_path}/gone"]


def test_a_program_that_is_not_codex_is_quoted_without_its_escape_codes(doctor, tmp_path):
    other = script(tmp_path / "other", r"printf 'bad \033]0;title\007' >&2; exit 3")
    found = doctor("--codex", other)
    assert "status 3" in found["version"][1]
    assert r"bad \x1b]0;title\x07" in found["version"][1]
    assert found["drift"][0] == "problem"


def test_a_missing_login_names_the_command_and_a_stored_key_is_never_shown(doctor, home):
    with (home / "config.toml").open("a") as config:
        config.write("requires_openai_auth = true\n")
    level, _, remedy = doctor()["login"]
    assert level == "problem"
    assert remedy.startswith(f"Run `midturn login --home {home}`")
    assert remedy.endswith("codex login`.")
    (home / "auth.json").write_text("cut sho")
    assert doctor()["login"][1].endswith(f"no login that it can use in {home}/auth.json")
    (home / "auth.json").write_text(json.dumps({"OPENAI_API_KEY": "made-up-key"}))
    found = doctor()
    assert found["login"][0] == "ok"
    assert "made-up-key" not in str(found)


def test_a_providers_key_that_is_not_set_is_a_problem(doctor, home, monkeypatch):
    with (home / "config.toml").open("a") as config:
        config.write('env_key = "KEY_OF_THE_TEST"\n')
    level, _, remedy = doctor()["login"]
    assert (level, remedy) == ("problem", "Set KEY_OF_THE_TEST where Midturn runs.")
    monkeypatch.setenv("KEY_OF_THE_TEST", "made-up")
    assert doctor()["login"][0] == "ok"


@pytest.mark.parametrize(
    ("change", "says"),
    [
        ("s/touch inside/echo no namespaces >\\&2/", "cannot run a command: no namespaces"),
        ("s/workspaceWrite/dangerFullAccess/", "wrote outside"),
    ],
)
def test_a_broken_sandbox_is_a_problem(change, says, doctor, target, tmp_path):
    codex = script(tmp_path / "codex", f"sed -u '{change}' | '{target.binary}' \"$@\"")
    level, text, _ = doctor("--codex", codex)["sandbox"]
    assert level == "problem"
    assert says in text


def test_an_old_binary_that_has_drifted_is_told_what_it_lacks(doctor, target, tmp_path):
    old = filtered(tmp_path / "old", target.binary, "s,midturn/[0-9.]*,midturn/0.9.0,")
    rename = 'sed -i.old s/expectedTurnId/turnId/ "$5"/*.schemas.json'
    codex = script(tmp_path / "codex", f'{old} "$@"; [ -z "$5" ] || {rename}')
    found = doctor("--codex", codex)
    assert found["version"][0] == found["drift"][0] == "problem"
    assert found["version"][1] == "0.9.0 is not supported: Midturn needs 0.167.0 or later"
    assert "turn/steer params.expectedTurnId: the field is gone" in found["drift"][1]


@pytest.mark.parametrize(
    ("version", "level"),
    [
        ("0.99.0", "problem"),
        ("0.166.9", "problem"),
        ("unknown", "problem"),
        ("0.167.0", "ok"),
        ("1.0.0-alpha.2", "note"),
    ],
)
def test_versions_compare_as_numbers(version, level):
    assert judge_version(version).level == level


def test_the_oldest_supported_version_is_the_one_that_the_extra_asks_for():
    project = (Path(__file__).parents[2] / "pyproject.toml").read_text()
    assert f'"openai-codex-cli-bin>={OLDEST_SUPPORTED}"' in project


def test_the_state_directory_is_sound_in_use_corrupt_or_no_directory(doctor, tmp_path):
    def state():
        return doctor("--codex", tmp_path / "nothing")["state"]

    folder = tmp_path / "state"

    async def create():
        async with open_store(folder):
            pass

    anyio.run(create)
    with locked(folder):
        assert state()[:2] == ("note", f"{folder} is in use by another Midturn")
    assert state()[0] == "ok"
    (folder / FILE_NAME).write_bytes(b"no database" * 100)
    assert state()[0] == "problem"
    assert "backup" in state()[2]
    shutil.rmtree(folder)
    folder.touch()
    assert state()[0] == "problem"
