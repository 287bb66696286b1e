"""`midturn record` and `midturn replay` as processes, with the official SDK and with pipes."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys

import anyio
import pytest
from openai_codex import Codex, CodexConfig, CodexError, TransportClosedError

from harness.testing import Gate, Say, ScriptedModel
from protocol import find_codex
from tests.conformance.cli import script
from tests.protocol.cassettes.small_cassettes import (
    BURST,
    ROOT,
    ask,
    frames_of,
    lines_of,
    ok,
    write,
)

MIDTURN = (sys.executable, "-m", "harness.cli")
HELLO = {"id": 1, "method": "initialize", "params": {"clientInfo": {"name": "t", "version": "1"}}}

# The SDK leaves the pipes of its child to the garbage collector.
pytestmark = [pytest.mark.filterwarnings("ignore::ResourceWarning"), pytest.mark.slow]


def midturn(*args, frames=(), **options):
    text = "\n".join(map(json.dumps, frames))
    command = [*MIDTURN, *map(str, args)]
    return subprocess.run(command, input=text, capture_output=True, text=True, **options)


def start(*args):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([*MIDTURN, *map(str, args)], text=True, bufsize=1, **pipes)


def converse(config, cwd, steer="In German, please."):
    """Steer a streaming answer, then run a second turn."""
    with Codex(config) as codex:
        thread = codex.thread_start(cwd=str(cwd))
        turn, deltas = thread.turn("How do I build it?"), []
        for event in turn.stream():
            if event.method == "item/agentMessage/delta":
                deltas.append(event.payload.delta)
                if len(deltas) == 1:
                    turn.steer(steer)
        return deltas, thread.run("Thanks, ACME-17.").final_response


def as_binary(folder, *args):
    """A script that takes Codex's own command line, for a client that wants just a path."""
    path = folder / "codex"
    path.write_text(f'#!/bin/sh\nexec {shlex.join([*MIDTURN, *map(str, args)])} -- "$@"\n')
    path.chmod(0o755)
    return CodexConfig(codex_bin=str(path), config_overrides=('model="chosen"',))


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """The SDK talks to the real Codex through `midturn record`."""
    folder = tmp_path_factory.mktemp("sdk")
    path = folder / "sdk.jsonl"

    async def record():
        async with ScriptedModel(Say("First, make.", gate=Gate()), "Mit make.", "Bitte.") as model:
            config = as_binary(folder, "record", path, "--home", model.home, "--scrub", r"ACME-\d+")
            heard = await anyio.to_thread.run_sync(converse, config, model.cwd)
        return path, heard, model

    return anyio.run(record)


def test_record_sits_between_the_sdk_and_codex(recorded):
    path, heard, model = recorded
    assert heard == (["First, ", "Mit ", "make."], "Bitte.")
    prompt = model.prompts[-1]
    assert prompt.user_texts == ["How do I build it?", "In German, please.", "Thanks, ACME-17."]
    assert prompt.body["model"] == "chosen"
    assert [frame["method"] for frame in frames_of(path, "client")] == [
        *("initialize", "initialized", "thread/start", "turn/start", "turn/steer", "turn/start")
    ]
    assert not re.search(f"ACME|{model.cwd.parent.name}", path.read_text())


def test_replay_stands_in_for_codex_before_the_sdk(recorded, tmp_path):
    path, heard, _ = recorded
    config = as_binary(tmp_path, "replay", path, "--stdio", "--patience", 60)
    assert converse(config, tmp_path) == heard


def test_the_sdk_is_told_of_a_mismatch(recorded, tmp_path):
    config = CodexConfig(launch_args_override=(*MIDTURN, "replay", str(recorded[0]), "--stdio"))
    with pytest.raises(CodexError, match=r'"In German, please\."\n.*"In Welsh\."'):
        converse(config, tmp_path, steer="In Welsh.")


def test_a_client_may_be_a_file(tmp_path):
    sent = tmp_path / "sent"
    sent.write_text("".join(f"{json.dumps(one)}\r\n\n" for one in frames_of(BURST, "client")))
    with sent.open() as file:
        command = [*MIDTURN, "replay", BURST, "--stdio"]
        heard = subprocess.check_output(command, stdin=file).splitlines()
    assert [json.loads(line).get("method") for line in heard] == [
        frame.get("method") for frame in frames_of(BURST, "server")
    ]


@pytest.mark.parametrize(
    ("last", "complaint"),
    [([], "thread/start was not sent"), ([HELLO | {"id": 9}], "method differs")],
)
def test_a_replay_that_went_wrong_exits_1(last, complaint):
    done = midturn("replay", BURST, "--stdio", frames=frames_of(BURST, "client")[:2] + last)
    assert done.returncode == 1
    assert done.stderr.startswith(f"midturn replay: {complaint}\n")
    assert re.search(r"To record again: .*`midturn record .*burst.jsonl`\n$", done.stderr)


def test_a_replay_that_is_terminated_still_minds_unplayed_frames():
    with start("replay", BURST, "--stdio") as process:
        print(json.dumps(frames_of(BURST, "client")[0]), file=process.stdin)
        assert "userAgent" in process.stdout.readline()
        process.send_signal(signal.SIGTERM)
        assert process.wait() == 1
        assert "initialized was not sent" in process.stderr.read()


def test_the_stand_in_takes_a_speed(tmp_path):
    """The reply is due a day later, so a client that leaves at once never gets it."""
    path = write(tmp_path / "c", (0, "client", ask(1, "x")), (86_400_000, "server", ok(1)))
    for options, heard in ((), '{"id":1,"result":{}}\n'), (("--speed", 1), ""):
        assert midturn("replay", path, "--stdio", *options, frames=[ask(1, "x")]).stdout == heard


def test_a_recorded_crash_ends_the_stand_in(tmp_path):
    entries = (0, "client", ask(1, "x")), (0, "server", ok(1)), (0, "closed", "Codex died")
    with start("replay", write(tmp_path / "c", *entries), "--stdio") as process:
        print(json.dumps(ask(5, "x")), file=process.stdin)
        assert process.wait() == 3
        assert json.loads(process.stdout.read()) == ok(5)
        assert process.stderr.read() == "midturn replay: Codex died\n"


def test_a_crash_in_mid_turn_is_recorded_and_replayed_over_two_processes(tmp_path):
    def survive(config, cwd, crash=lambda: None):
        with Codex(config) as codex:
            thread = codex.thread_start(cwd=str(cwd))
            events = thread.turn("One.").stream()
            next(event for event in events if event.method == "item/agentMessage/delta")
            crash()
            with pytest.raises(TransportClosedError):
                list(events)
        with Codex(config) as codex:
            return codex.thread_resume(thread.id).run("Two.").final_response

    def kill_codex():
        os.kill(int(pid.read_text()), signal.SIGKILL)

    async def record():
        async with ScriptedModel(Say("Half of it.", gate=Gate()), "Done.") as model:
            config = as_binary(tmp_path, "record", path, "--codex", real, "--home", model.home)
            return await anyio.to_thread.run_sync(survive, config, model.cwd, kill_codex)

    path, pid = tmp_path / "c.jsonl", tmp_path / "pid"
    real = script(tmp_path / "real", f"echo $$ > '{pid}'; exec '{find_codex()}' \"$@\"")
    assert anyio.run(record) == "Done."
    assert {line.get("connection", 1) for line in lines_of(path)} == {1, 2}
    config = as_binary(tmp_path, "replay", path, "--stdio", "--patience", 60)
    assert survive(config, tmp_path) == "Done."


def test_each_start_plays_the_next_connection_with_the_clients_own_ids(tmp_path):
    def turn(message):
        return ask(1, "turn/start", clientUserMessageId=message)

    listing = ask(1, "thread/resume")
    entries = [(0, "client", turn("old")), (0, "server", ok(1)), (0, "closed", "Codex died")]
    entries += [(0, "client", listing, 2), (0, "server", ok(1, clientId="old"), 2)]
    args = "replay", write(tmp_path / "c", *entries), "--stdio", "--state", tmp_path / "state"
    assert midturn(*args, frames=[turn("new")]).stderr == ""
    assert (tmp_path / "state").stat().st_mode & 0o777 == 0o600
    second = midturn(*args, frames=[listing])
    assert (second.returncode, json.loads(second.stdout)) == (0, ok(1, clientId="new"))

    # The cassette has ended, so the next start begins it again. So does one that comes too late.
    assert midturn(*args, frames=[turn("new")]).stderr == ""
    os.utime(tmp_path / "state", (0, 0))
    assert midturn(*args, frames=[listing]).returncode == 1
    assert not (tmp_path / "state").exists()


def test_record_passes_on_the_replies_that_are_due_when_its_input_ends(tmp_path):
    async def record():
        async with ScriptedModel() as model:
            return midturn("record", tmp_path / "c", "--home", model.home, frames=[HELLO])

    done = anyio.run(record)
    assert (done.returncode, done.stderr) == (0, "")
    assert json.loads(done.stdout.splitlines()[0])["id"] == 1
    assert lines_of(tmp_path / "c")[0]["codex"] != "unknown"


def test_record_says_why_codex_went_away(tmp_path):
    with start("record", tmp_path / "c", "--home", tmp_path, "--", "--no-such-flag") as process:
        assert process.wait() == 3
        assert re.search(r"(?s)exited with status 2.*--no-such-flag", process.stderr.read())


@pytest.mark.parametrize(
    ("args", "complaint"),
    [
        ("record kept --codex ./nothing", "no Codex executable at './nothing'"),
        ("record kept --scrub (", "no regular expression"),
        ("replay kept", "kept, line 1: this is not the header"),
        ("replay two --stdio --state kept", "kept holds something else"),
        ("replay two --speed 0", "must be at least"),
    ],
)
def test_what_cannot_run_exits_2_and_spoils_no_file(tmp_path, args, complaint):
    (tmp_path / "kept").write_text("notes")
    write(tmp_path / "two", (0, "client", HELLO, 2))
    done = midturn(*args.split(), cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    assert complaint in done.stderr
    assert (tmp_path / "kept").read_text() == "notes"


def test_replay_without_stdio_draws_a_timeline():
    title, _, *rows = midturn("replay", ROOT / "fixtures/answer-cut-off.jsonl").stdout.splitlines()
    assert re.fullmatch(r"answer-cut-off.jsonl: Codex [\d.]+, \d+ frames in [\d.]+ s", title)
    drawn = [re.fullmatch(r" +\d+ +\d+\.\d{3}  (.*)", row)[1] for row in rows]
    drawn.remove("├ ← turn/steer ok")  # Its place differs from one recording to the next.
    assert drawn[drawn.index("┌ ← turn/started") :] == [
        "┌ ← turn/started",
        '├ ← item/completed userMessage "How do I build it?"',
        '├ ← answer "First, "  (cut off)',
        '├ → turn/steer "In German, please."',
        '├ ← item/completed userMessage "In German, please."',
        '├ ← answer "Zuerst den Compiler installieren."',
        "└ ← turn/completed completed",
    ]
