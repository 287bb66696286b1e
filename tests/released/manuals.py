"""Runs what the manuals of earlier releases show, unchanged, on the Midturn that is installed.

It reads them from git's history, so pytest collects it only by name:
`pytest tests/released/manuals.py`.
"""

import io
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import tarfile
import textwrap
from contextlib import suppress
from functools import cache
from pathlib import Path

import anyio
import pytest
import typer

from harness import Config, load_config
from harness.cli import COMMANDS, make_app
from harness.testing import ScriptedModel

ROOT = Path(__file__).parents[2]
RELEASES = {"0.1.0": "d8ddb89", "0.2.0": "a419f40"}
CODE_BLOCK = re.compile(r"```(\w*)\n(.*?)```", re.S)
ENVIRONMENT = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}

# 0.1.0 has fragments, which leave out their imports and the names that they use.
PRELUDE = """
import os, re, anyio, pytest, protocol
from openai_codex import Codex, CodexConfig
from harness import ChatModel, CodexRuntime, Harness, ResponsesModel
from protocol.cassettes import Player, Recorder
os.environ["OPENAI_API_KEY"] = my_secret = token = "0123456789abcdef0123456789abcdef"
"""


@cache
def files(release):
    command = ["git", "archive", RELEASES[release], "README.md", "docs", "examples", "tests"]
    archive = subprocess.check_output(command, cwd=ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        return {each.name: tar.extractfile(each).read() for each in tar if each.isfile()}


def pages():
    return {
        f"{release}/{path.removesuffix('.md')}": content.decode()
        for release in RELEASES
        for path, content in files(release).items()
        if path.endswith(".md") and not path.startswith("tests/")
    }


def blocks(language):
    found = {}
    for page, text in pages().items():
        codes = [code for kind, code in CODE_BLOCK.findall(text) if kind == language]
        for number, code in enumerate(codes, 1):
            found[f"{page}-{number}"] = textwrap.dedent(code)
    return found


PYTHON, FRAGMENTS, SHELL, TOML = map(blocks, ["python", "py", "sh", "toml"])
TESTS = {name: code for name, code in PYTHON.items() if "def test_" in code}
TESTS["0.1.0/docs/cassettes-1"] = PRELUDE + FRAGMENTS["0.1.0/docs/cassettes-1"]


def run(folder, *command, text="", **variables):
    """Whatever the command leaves running is ended with it."""
    with subprocess.Popen(
        command,
        cwd=folder,
        env=ENVIRONMENT | variables,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        process_group=0,
    ) as process:
        try:
            output, errors = process.communicate(text, timeout=150)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == 0, output + errors
    return output, errors


def run_program(folder, code):
    (folder / "sample.py").write_text(code)
    output, errors = run(folder, "python", "sample.py")
    assert errors == ""
    return output


def run_on_model(folder, script, answer, text=""):
    """Run a shell script whose Codex has a scripted model in place of the user's login."""

    async def main():
        async with ScriptedModel(default=answer) as model:
            home = {"CODEX_HOME": str(model.home), "XDG_STATE_HOME": str(folder / "xdg")}
            output, _ = await anyio.to_thread.run_sync(
                lambda: run(folder, "bash", "-ec", script, text=text, **home)
            )
            return output

    return anyio.run(main)


@pytest.mark.parametrize("name", [name for name in PYTHON if "def test_" not in PYTHON[name]])
def test_a_program_prints_what_its_comments_say(name, tmp_path):
    (tmp_path / "my-repo").mkdir()
    output = run_program(tmp_path, PYTHON[name])
    for promised in re.findall(r"print\(.*\)  # (.*)", PYTHON[name]):
        assert promised in output


@pytest.mark.parametrize("name", TESTS)
def test_a_test_passes_as_it_records_and_as_it_replays(name, tmp_path):
    (tmp_path / "test_bot.py").write_text(TESTS[name])
    for flags in (["--midturn-record=once"], []):
        assert "1 passed" in run(tmp_path, "pytest", "-k", "asyncio", *flags)[0]


@pytest.mark.parametrize("page", ["embedding", "http", "loop", "remote"])
def test_a_fragment_makes_its_objects(page, tmp_path):
    run_program(tmp_path, PRELUDE + FRAGMENTS[f"0.1.0/docs/{page}-1"])


def test_the_official_sdk_is_recorded_and_replayed(tmp_path):
    replays = PRELUDE + FRAGMENTS["0.1.0/docs/cassettes-2"]
    records = replays.replace('"replay", "chat.jsonl", "--stdio"', '"record", "chat.jsonl"')
    (tmp_path / "records.py").write_text(records)
    assert run_on_model(tmp_path, "python records.py", "Yes.") == "Yes.\n"
    assert run_program(tmp_path, replays) == "Yes.\n"
    run_program(tmp_path, PRELUDE + FRAGMENTS["0.1.0/docs/cassettes-3"])


def test_the_protocol_client_is_recorded_and_replayed(tmp_path):
    body = FRAGMENTS["0.1.0/docs/cassettes-4"].replace("...", "await client.start_thread()")
    body = textwrap.indent(body, "    ")
    (tmp_path / "sample.py").write_text(f"{PRELUDE}async def main():\n{body}anyio.run(main)")
    run_on_model(tmp_path, "python sample.py", "Hi.")
    assert "thread/start" in (tmp_path / "chat.jsonl").read_text()


@pytest.mark.parametrize("name", TOML)
def test_a_config_file_loads(name, tmp_path):
    text = TOML[name]
    if name == "0.2.0/docs/team-2":  # The page adds it to its first.
        text = TOML["0.2.0/docs/team-1"] + text
    (tmp_path / "midturn.toml").write_text(text)
    for openclaw in blocks("json5").values():
        (tmp_path / "openclaw.json").write_text(openclaw)
        assert load_config(tmp_path / "openclaw.json") != Config()
        assert load_config(tmp_path / "midturn.toml") != Config()


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("0.1.0/docs/configuration-1", ""),
        ("0.2.0/docs/reference/configuration-1", ""),
        ("0.2.0/docs/deploy-1", ""),
        ("0.2.0/docs/team-1", "--profile web --role lead"),
        ("0.2.0/docs/team-1", "--profile web --role guest"),
    ],
)
def test_a_chat_on_a_config_file_gets_its_answer(name, flags, tmp_path):
    (tmp_path / "midturn.toml").write_text(TOML[name])
    script = "mkdir my-repo api docs; git init -q web; midturn chat --config midturn.toml "
    assert "All green." in run_on_model(tmp_path, script + flags, "All green.", text="Hello\n")


@pytest.mark.parametrize("name", ["0.1.0/docs/cli-1", "0.2.0/docs/reference/cli-1"])
def test_a_piped_chat_gets_both_answers(name, tmp_path):
    assert run_on_model(tmp_path, SHELL[name], "All green.").count("All green.") == 2


def test_tokens_are_made(tmp_path):
    (tmp_path / "midturn.toml").write_text(TOML["0.2.0/docs/team-1"])
    script = SHELL["0.2.0/docs/team-4"] + "midturn token list --config midturn.toml"
    output = run_on_model(tmp_path, script, "Hi.")
    assert "contractor" in output
    assert "dashboard" in output


@pytest.mark.parametrize(("page", "first"), [("0.1.0/docs/http", 2), ("0.2.0/docs/deploy", 1)])
def test_the_walk_through_http_ends_with_the_answer_after_a_kill(page, first, tmp_path):
    socket.create_server(("127.0.0.1", 8080)).close()  # The page's port must be free.
    script = "".join(SHELL[f"{page}-{first + step}"] for step in range(4))
    output, _ = run(tmp_path, "bash", "-c", script, XDG_STATE_HOME=str(tmp_path))
    for message in ("m2", "m4"):
        assert re.search(rf'^(?=.*"id":"{message}").*"state":"answered"', output, re.M), output


def test_every_command_line_parses():
    """Many need an account, a database or a chat service, so they cannot all be run."""
    app = typer.main.get_command(make_app(COMMANDS))
    lines = [line for code in SHELL.values() for line in code.splitlines()]
    for text in pages().values():
        lines += re.findall(r"`([^`]+)`", CODE_BLOCK.sub("", text))
    command = r"(?:^\s*|[&|;] |^exec |-- |=\S* |bin/)midturn (\w[^&|;#]+)"
    found = {each for line in lines for each in re.findall(command, line)}
    assert len(found) > 30
    for name, *arguments in map(shlex.split, found):
        try:
            app.commands[name].make_context(name, arguments)
        except Exception as error:
            # A sentence may name a command without its arguments.
            assert type(error).__name__ == "MissingParameter", (name, arguments, error)


@pytest.mark.parametrize("release", RELEASES)
def test_the_examples_pass_the_tests_that_they_had(release, tmp_path):
    for path, content in files(release).items():
        if path == "tests/examples/test_telegram_bot.py":
            # The bot passes on Midturn's refusal of an approval, which has been reworded.
            content = content.replace(b'said("not allowed")', b'said("may not decide")')
        elif path == "tests/connectors/bot_api.py":
            # The old stand-in for Telegram lacks methods that the connector now calls.
            content = (ROOT / path).read_bytes()
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_bytes(content)
    flags = "--noconftest", "--import-mode=importlib", "-k", "not trio"
    run(tmp_path, "python", "-m", "pytest", *flags, "examples", "tests/examples")
