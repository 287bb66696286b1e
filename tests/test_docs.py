"""The manual's examples work, its links lead somewhere, and it names all that is public."""

import importlib.util
import json
import re
import shlex
import subprocess
import sys
import textwrap
import tomllib
from pathlib import Path

import pytest
import typer

from harness import Config, load_config
from harness.cli import COMMANDS, make_app
from protocol.client import CLIENT_INFO

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("examples/*.md"), *ROOT.glob("docs/**/*.md")])
CODE_BLOCK = re.compile(r"```(\w*)\n(.*?)```", re.S)
CHECKED = {"python", "toml", "json5", "json", "jsonc", "sh"}  # tests/scripted checks jsonc.
NOT_CODE = {"text", "mermaid"}


def blocks(language):
    found = {}
    for page in PAGES:
        codes = [code for kind, code in CODE_BLOCK.findall(page.read_text()) if kind == language]
        for number, code in enumerate(codes, 1):
            found[f"{page.relative_to(ROOT).with_suffix('')}-{number}"] = textwrap.dedent(code)
    return found


SAMPLES = blocks("python")
# These need a login or each other, so tests/examples/test_embed_guide.py runs them.
EMBED_GUIDE = [SAMPLES.pop(f"docs/embed-{number}") for number in range(1, 7)]
README_PROGRAM = SAMPLES.pop("README-1")
for example in ("examples/own_platform.py", "examples/own_runtime.py"):
    SAMPLES[example] = (ROOT / example).read_text()
TESTS = [name for name, code in SAMPLES.items() if "def test_" in code]
PROGRAMS = [name for name in SAMPLES if name not in TESTS]
PUBLIC = {
    "harness": """Command AcpRuntime PiRuntime
        ChatModel CodexRuntime Config ConfigError Drop Event EventsMissed Fallback Harness
        HarnessClosed Lane LoopRuntime MidturnError Mode Priority QueueSettings Receipt
        ResponsesModel Route StartupError State Status StopReport StoreError Tool UnknownRequest Via
        current_session load_config split_text File NotAllowed Post Profile Role UndoReport
        PublishReport SyncReport WorktreeStatus Quote BlockingHarness current_caller""",
    "harness.testing": "Call Fail Gate Pause Prompt Say ScriptedModel shell",
    "harness.runtimes": """Activity BackgroundCommand Goal GoalState OwnWork Subagent
        SKIPPED Decision Delivery End Ending Fallback InvalidDelivery Part Run
        RunKind Runtime SteerRefused Transcript Conversation Setup Unanswered""",
    "harness.runtimes.loop": """AssistantMessage ChatModel LoopRuntime Message Model ModelError
        ModelRequest ModelStream ResponsesModel ToolCall ToolMessage ToolResult ToolUse
        UserMessage""",
    "harness.conformance": """Report Result Status check_client check_codex check_runtime
        load_schema""",
    "harness.connectors": "ChatConnector make_connectors running",
    "harness.gateway": "Gateway",
    "protocol": """BinaryNotFound CodexClient CodexError ConnectionClosed FrameTooLarge ImageInput
        InputRefused InputTooLarge InvalidRequest NoActiveTurn NotSteerable Notification Overloaded
        ProtocolViolation RequestTimeout RpcError ServerRequest SteerRefused TextInput ThreadBusy
        ThreadGone ThreadNotLoaded Transport WrongTurn connect find_codex memory_pair refuse stdio
        validated""",
    "protocol.cassettes": "CassetteError Player Recorder ReplayMismatch",
}


def promised_lines(code):
    return re.findall(r"print\(.*\)  # (.*)", code)


def local_links(page):
    return re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text())


def anchors(page):
    """A comment in a code block is no heading."""
    headings = re.findall(r"^#+ (.*)", CODE_BLOCK.sub("", page.read_text()).lower(), re.M)
    return [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]


def names_in_code(text):
    """A word of prose, such as "Run" or "connect", documents nothing."""
    code = re.findall(r"```python\n(.*?)```", text, re.S)
    code += re.findall(r"`([^`]+)`", CODE_BLOCK.sub("", text))
    return set(re.findall(r"\w+", " ".join(code)))


def command_lines(text):
    """The arguments of each `midturn` command, in a shell block or in a sentence's backticks."""
    lines = re.findall(r"`([^`]+)`", CODE_BLOCK.sub("", text))
    for kind, code in CODE_BLOCK.findall(text):
        if kind == "sh":
            lines += code.splitlines()
    command = r"(?:^\s*|[&|;] |^exec |exec midturn |time |-- |=\S* |bin/)midturn ([^&|;#>]+)"
    return [shlex.split(found) for line in lines for found in re.findall(command, line)]


def complaint(arguments, app):
    """Of the real parser. It runs nothing, and lets a sentence name a command by itself."""
    name, *rest = arguments
    if name.startswith("-"):
        return None if name in ("--help", "--version") else name
    if name not in app.commands:
        return f"no command {name}"
    try:
        app.commands[name].make_context(name, rest)
    except Exception as error:
        if type(error).__name__ != "MissingParameter":
            return f"{shlex.join(arguments)}: {error}"
    return None


@pytest.fixture(scope="module")
def app():
    return typer.main.get_command(make_app(COMMANDS))


def run_python(folder, *arguments):
    done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    return done.stdout


def test_the_checks_below_have_something_to_check(app):
    readme = ROOT / "README.md"
    assert promised_lines(SAMPLES["docs/embed-7"]) == ["answered Here is the plan."]
    assert TESTS
    assert ("docs/reference/guarantees.md", "trials") in local_links(readme)
    assert ROOT / "docs/reference/cli.md" in PAGES
    assert names_in_code("Run `a.b` or\n```python\nc()\n```\n```text\nd\n```") == {"a", "b", "c"}
    assert command_lines(readme.read_text()) == [["chat"], ["demo"]]
    for wrong in ("dmo", "chat --prot 1", "serve --port x", "token make", "demo now"):
        assert complaint(wrong.split(), app)


def test_no_example_is_in_a_language_that_nothing_checks():
    found = {kind for page in PAGES for kind, _ in CODE_BLOCK.findall(page.read_text())}
    assert found <= CHECKED | NOT_CODE


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_runs_and_prints_what_its_comments_say(name, tmp_path):
    (tmp_path / "my-repo").mkdir()
    (tmp_path / "sample.py").write_text(SAMPLES[name])
    output, promised = run_python(tmp_path, "sample.py"), promised_lines(SAMPLES[name])
    assert promised or "anyio.run" not in SAMPLES[name], "say, after a print, what it prints"
    printed = iter(output.splitlines())
    for line in promised:
        assert line in printed, output  # Whole lines, and in their order.


@pytest.mark.slow
@pytest.mark.parametrize("name", TESTS)
def test_a_test_passes_and_fails_as_the_manual_shows(name, tmp_path):
    test, code = tmp_path / "test_bot.py", SAMPLES[name]
    test.write_text(code)
    pytest_ = "-m", "pytest", "-k", "asyncio"
    assert "1 passed" in run_python(tmp_path, *pytest_, "--midturn-record=once")
    if "codex_cassette" in code:
        assert "1 passed" in run_python(tmp_path, *pytest_)
        test.write_text(code.replace("green?", "red today?"))
        missed = subprocess.run([sys.executable, *pytest_], cwd=tmp_path, capture_output=True)
        for line in blocks("text")["docs/test-1"].splitlines():
            if "cassette:" not in line:  # Which has a path, and a line that moves with Codex.
                assert line.strip() in missed.stdout.decode()


@pytest.mark.parametrize("name", blocks("toml"))
def test_a_config_file_loads(name, tmp_path):
    text = blocks("toml")[name]
    if name == "docs/team-2":  # The page adds it to its first.
        text = blocks("toml")["docs/team-1"] + text
    (tmp_path / "midturn.toml").write_text(text)
    assert load_config(tmp_path / "midturn.toml") != Config()


def test_an_openclaw_file_loads(tmp_path):
    for text in blocks("json5").values():
        (tmp_path / "openclaw.json").write_text(text)
        assert load_config(tmp_path / "openclaw.json") != Config()


def test_json_is_json():
    for code in blocks("json").values():
        assert all(map(json.loads, code.splitlines()))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_command_lines_parse(page, app):
    text = page.read_text()
    assert [found for line in command_lines(text) if (found := complaint(line, app))] == []
    script = "".join(code for kind, code in CODE_BLOCK.findall(text) if kind == "sh")
    subprocess.run(["bash", "-n"], input=script, text=True, check=True)


def test_the_version_is_the_same_wherever_it_stands():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    newest = re.search(r"^## (\d.*)", (ROOT / "CHANGELOG.md").read_text(), re.M)[1]
    assert CLIENT_INFO["version"] == newest == version


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in local_links(page):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            assert anchor in anchors(target)


@pytest.mark.parametrize("module", PUBLIC)
def test_the_public_names_are_pinned_and_documented(module):
    names = PUBLIC[module].split()
    assert sorted(importlib.import_module(module).__all__) == sorted(names)
    manual = set().union(*(names_in_code(page.read_text()) for page in PAGES))
    assert set(names) - manual == set()


def test_importing_the_library_loads_nothing_that_only_some_programs_need():
    program = "import sys, harness; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    heavy = "typer rich prompt_toolkit starlette uvicorn httpx jsonschema PIL json5 pytest"
    heavy += " harness.config harness.runtimes.loop harness.connectors markdown_it nio"
    heavy += " opentelemetry harness.runtimes.child harness.cluster harness.store.postgres psycopg"
    heavy += " harness.runtimes.codex.server harness.store.sqlite sqlite3"
    assert "harness" in loaded
    assert all(map(importlib.util.find_spec, heavy.split())), "a misspelt name is never loaded"
    assert set(loaded).isdisjoint(heavy.split())


def test_the_readmes_program_is_the_one_that_the_embedding_guide_runs():
    assert EMBED_GUIDE[0] == README_PROGRAM
