"""The plugin, as a project that has installed Midturn meets it."""

import os
import shlex
import shutil
import subprocess
import sys

import pytest

from harness import Harness
from protocol.cassettes import CassetteError
from tests.protocol.cassettes.small_cassettes import ROOT

pytestmark = pytest.mark.slow

TEST = """
import pytest
from harness import Harness

class TestChat:
    @pytest.mark.anyio
    @pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
    @pytest.mark.parametrize("session", ["a/b"])
    async def test_hello(self, codex_cassette, anyio_backend, session):
        async with codex_cassette({script!r}) as codex:
            for _ in range(2):
                async with Harness(codex.runtime()) as agent:
                    receipt = await (await agent.submit(session, {text!r})).wait()
                print("RESULT", "replayed" if codex.replaying else "recorded", receipt.reply)
                assert receipt.reply != "Wrong."
"""


def run_pytest(folder, *args):
    """With just the two plugins that matter, loaded by their entry points."""
    command = [sys.executable, "-B", "-m", "pytest", "-qs", "-p", "anyio", "-p", "midturn", *args]
    env = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)


def run_chat(folder, *args, script="Hi.", text="Hello."):
    (folder / "test_chat.py").write_text(TEST.format(script=script, text=text))
    done = run_pytest(folder, *args)
    lines = [line.lstrip(".F") for line in done.stdout.splitlines()]
    return done, [line.removeprefix("RESULT ") for line in lines if line.startswith("RESULT")][::2]


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    return folder, *run_chat(folder, "--midturn-record=once")


@pytest.fixture
def project(recorded, tmp_path):
    shutil.copytree(recorded[0] / "cassettes", tmp_path / "cassettes")
    return tmp_path


def test_once_records_one_cassette_named_after_the_test_for_both_back_ends(recorded):
    folder, done, results = recorded
    assert (done.returncode, results) == (0, ["recorded Hi.", "replayed Hi."]), done.stdout
    assert [str(path.relative_to(folder)) for path in folder.rglob("*.jsonl")] == [
        "cassettes/test_chat/TestChat.test_hello-a_b-61b6cdcc.jsonl"
    ]


@pytest.mark.parametrize(
    ("mode", "results"),
    [
        ("once", ["replayed Hi.", "replayed Hi."]),
        ("rewrite", ["recorded New.", "replayed New."]),
    ],
)
def test_only_rewrite_touches_a_cassette_that_is_there(project, mode, results):
    done, got = run_chat(project, f"--midturn-record={mode}", script="New.")
    assert (done.returncode, got) == (0, results), done.stdout


def test_a_test_that_fails_while_recording_leaves_the_old_cassette(project):
    [path] = project.rglob("*.jsonl")
    before = path.read_bytes()
    _, results = run_chat(project, "--midturn-record=rewrite", "-x", script="Wrong.")
    assert (results, path.read_bytes()) == (["recorded Wrong."], before)


def test_a_mismatch_is_one_short_failure_whose_command_records_again(project):
    done, _ = run_chat(project, "-x", text="Goodbye.")
    lines = done.stdout.splitlines()
    title = next(number for number, line in enumerate(lines) if line.startswith("___"))
    assert lines[title + 1 : title + 5] == [
        "params.input[0].text differs in turn/start",
        '  recorded: "Hello."',
        '  actual:   "Goodbye."',
        '  note:     match="shape" lets this pass',
    ]
    assert (done.returncode, len(lines) < 20, "Cancelled" in done.stdout) == (1, True, False)
    program, *args = shlex.split(lines[title + 6].removeprefix("To record again: "))
    assert (program, run_pytest(project, *args).returncode) == ("pytest", 0)
    assert "Goodbye." in next(project.rglob("*.jsonl")).read_text()


def test_a_mark_chooses_how_strictly_frames_match(project):
    mark = "import pytest\ndef pytest_itemcollected(item):\n"
    mark += "    item.add_marker(pytest.mark.codex_cassette(match='shape'))\n"
    (project / "conftest.py").write_text(mark)
    done, results = run_chat(project, text="Goodbye.")
    assert (done.returncode, results) == (0, ["replayed Hi."] * 2), done.stdout


def test_by_default_nothing_is_recorded(tmp_path):
    done, _ = run_chat(tmp_path, "-x")
    assert "run pytest --midturn-record=once" in done.stdout
    assert (done.returncode, list(tmp_path.rglob("*.jsonl"))) == (1, [])


def test_an_unrelated_project_with_modules_of_our_names_is_left_alone(tmp_path):
    for name in "harness", "protocol":
        (tmp_path / f"{name}.py").write_text("THEIRS = True\n")
    (tmp_path / "test_theirs.py").write_text(
        "import sys\n"
        "def test(pytestconfig):\n"
        "    assert pytestconfig.pluginmanager.has_plugin('midturn')\n"
        "    assert not {'harness', 'protocol', 'msgspec'} & sys.modules.keys()\n"
        "    import harness, protocol\n"
        "    assert harness.THEIRS and protocol.THEIRS\n"
    )
    done = run_pytest(tmp_path, "-W", "error", "--strict-markers")
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_example_passes(tmp_path):
    shutil.copy(ROOT / "examples/test_gateway.py", tmp_path)
    shutil.copytree(ROOT / "examples/cassettes", tmp_path / "cassettes")
    done = run_pytest(tmp_path)
    assert "2 passed" in done.stdout


@pytest.mark.anyio
async def test_scripted_codex_is_the_real_one(scripted_codex):
    async with scripted_codex("Hi.") as codex, Harness(codex.runtime()) as agent:
        receipt = await (await agent.submit("chat", "Hello.")).wait()
    assert (receipt.reply, codex.model.prompts[0].user_texts) == ("Hi.", ["Hello."])
    assert str(codex.cwd) in str(codex.model.prompts[0].input)


@pytest.mark.anyio
@pytest.mark.codex_cassette(ROOT / "fixtures/burst.jsonl")
async def test_what_a_replay_cannot_do_is_an_error(codex_cassette, _midturn_cassette):
    _midturn_cassette._recording = False
    with pytest.raises(CassetteError, match="no prompts"):
        async with codex_cassette() as codex:
            assert not codex.model.prompts
    with pytest.raises(CassetteError, match="one cassette"):
        async with codex_cassette():
            pass
