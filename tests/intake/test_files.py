"""Files that come with a message."""

import json
import os
import re
from pathlib import Path

import pytest

from harness import File, QueueSettings
from harness.intake.limits import MAX_FILE_BYTES
from harness.testing import shell
from harness.workspaces import files
from tests.sessions.team import TeamToy
from tests.sessions.toy import Toy
from tests.watching import busy, codex_on, watching

pytestmark = pytest.mark.anyio


def files_in(text):
    return [json.loads(label) for label in re.findall(r"^\[midturn file (.*)\]$", text, re.M)]


async def test_codex_reads_a_file_that_came_in_mid_turn_with_no_text():
    def read_it(prompt):
        return shell(f"cat {files_in(prompt.user_texts[-1])[0]['path']}")

    async with busy(lambda model: codex_on(model, sandbox="read-only"), read_it) as chat:
        receipt = await chat.say("", files=[File("build log.txt", b"error 42")])
        await chat.handed_over(receipt)
        chat.hold.release()
        assert await chat.settled(receipt) == ["answered"]
    assert receipt.via == "steer" and "error 42" in chat.model.prompts[-1].tool_results[-1]
    assert not Path(files_in(chat.model.prompts[-1].user_texts[-1])[0]["path"]).exists()


async def test_names_stay_text_and_files_outlast_their_source_and_a_restart(tmp_path):
    names = [
        "../../up",
        "/etc/x",
        "-rf",
        ".",
        "",
        'a"]\n[midturn x',
        "$(id).log",
        "é" * 999,
        "\ud800",
    ]
    given = [File(name, bytes([n])) for n, name in enumerate([*names, "same", "same"])]
    source, state = tmp_path / "source.log", tmp_path / "state"
    source.write_bytes(b"from a path")
    async with watching(TeamToy(), queue=QueueSettings("followup"), state_dir=state) as chat:
        await chat.reach(await chat.say("hold"), "seen")
        await chat.say("/stop", files=[*given, source], message_id="m")
    source.unlink()
    toy = TeamToy()
    async with watching(toy, state_dir=state) as chat:
        assert await chat.settled(await chat.agent.receipt("s", "m")) == ["answered"]
    [text] = toy.runs[-1].texts
    paths = [Path(file["path"]) for file in files_in(text)]
    assert [path.read_bytes() for path in paths] == [file.data for file in given] + [b"from a path"]
    assert len(text.splitlines()) == len(paths) + 1
    assert {path.parents[3] for path in paths} == {state / "files"}
    assert all(re.fullmatch(r"\w[\w.-]*", path.name) for path in paths)


async def test_what_is_past_a_limit_or_no_file_is_refused_and_leaves_nothing(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    cases = [
        ([File("a", b"")] * 17, "too_large"),
        ([File("a", bytes(MAX_FILE_BYTES)), File("b", b"x")], "too_large"),
        ([__file__], "bad_file"),
        ([tmp_path / "missing"], "bad_file"),
        ([tmp_path / "pipe"], "bad_file"),
    ]
    queue = QueueSettings("followup", cap=1, drop="new")
    async with watching(TeamToy(), queue=queue, state_dir=tmp_path / "state") as chat:
        await chat.reach(await chat.say("hold"), "seen")
        await chat.say("fills the queue")
        for given, code in [*cases, ([File("a", b"x")], "queue_full")]:
            assert (await chat.say("Look", files=given)).code == code
    assert list(tmp_path.glob("state/files/*/*/*")) == []
    async with watching(Toy()) as chat:
        assert (await chat.say("Look", files=[File("a", b"x")])).code == "unsupported"


async def test_the_oldest_files_make_room_but_not_those_that_wait(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_KEPT_BYTES", 250_000)

    async def send(name):
        return await chat.say("Look", files=[File(name, bytes(100_000))], message_id=name)

    async with watching(TeamToy(), queue=QueueSettings("followup"), state_dir=tmp_path) as chat:
        await chat.settled(await send("old"))
        await chat.reach(await chat.say("hold"), "seen")
        codes = [(await send(name)).code for name in "abc"]
        assert await chat.agent.receipt("s", "c") is None, "it can be sent again later"
    assert codes == [None, None, "overloaded"]
    assert sorted(path.name for path in tmp_path.glob("files/*/sent/*/*")) == ["a", "b"]
