"""The manual's samples run, its links lead somewhere, and it names all that is public."""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "examples/README.md", *sorted(ROOT.glob("docs/**/*.md"))]
CODE_BLOCK = re.compile(r"```.*?```", re.S)
SAMPLES = {
    f"{page.stem}-{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S), 1)
}
PUBLIC = {
    "harness": """Command AcpRuntime PiRuntime
        ChatModel CodexRuntime Config ConfigError Drop Event EventsMissed Fallback Harness
        HarnessClosed Lane LoopRuntime MidturnError Mode Priority QueueSettings Receipt
        ResponsesModel Route StartupError State Status StopReport StoreError Tool UnknownRequest Via
        current_session load_config split_text File NotAllowed Post Profile Role UndoReport""",
    "harness.testing": "Call Fail Gate Pause Prompt Say ScriptedModel shell",
    "harness.runtimes": """Activity BackgroundCommand Goal GoalState OwnWork Subagent
        SKIPPED Decision Delivery End Ending Fallback InvalidDelivery Part Run
        RunKind Runtime SteerRefused Transcript Conversation Setup""",
    "harness.runtimes.loop": """AssistantMessage ChatModel LoopRuntime Message Model ModelError
        ModelRequest ModelStream ResponsesModel ToolCall ToolMessage ToolResult ToolUse
        UserMessage""",
    "harness.conformance": "Report Result Status check_codex check_runtime load_schema",
    "harness.connectors": "ChatConnector Connector make_connectors running take_secret",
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
    code = re.findall(r"```py(?:thon)?\n(.*?)```", text, re.S)
    code += re.findall(r"`([^`]+)`", CODE_BLOCK.sub("", text))
    return set(re.findall(r"\w+", " ".join(code)))


def test_the_checks_below_have_something_to_check():
    assert promised_lines(SAMPLES["README-1"]) == ["answered Here is the plan."]
    assert ("docs/reference/guarantees.md", "trials") in local_links(ROOT / "README.md")
    assert ROOT / "docs/reference/cli.md" in PAGES
    assert names_in_code("Run `a.b` or\n```py\nc()\n```\nStop\n```text\nd\n```") == {"a", "b", "c"}


@pytest.mark.parametrize("name", SAMPLES)
def test_a_sample_runs_and_prints_what_its_comments_say(name, tmp_path):
    (tmp_path / "sample.py").write_text(SAMPLES[name])
    done = subprocess.run(
        [sys.executable, "sample.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    promised = promised_lines(SAMPLES[name])
    assert done.stdout
    assert promised, "say, in a comment after a print, what it prints"
    printed = iter(done.stdout.splitlines())
    for line in promised:
        assert line in printed, done.stdout  # Whole lines, and in their order.


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in local_links(page):
        target = page.parent / path if path else page
        assert target.exists()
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
    assert "harness" in loaded
    assert all(map(importlib.util.find_spec, heavy.split())), "a misspelt name is never loaded"
    assert set(loaded).isdisjoint(heavy.split())
