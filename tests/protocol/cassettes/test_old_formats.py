"""A cassette of format 1 lets pass what Midturn has sent only since, and nothing else."""

import json
import subprocess
import sys

import pytest

from harness.testing import ScriptedModel
from protocol import RpcError, connect, stdio
from protocol.cassettes import Player, ReplayMismatch
from tests.protocol.cassettes.small_cassettes import ask, news, ok, say, wire, write
from tests.watching import virtual_time

CLEAN = "thread/backgroundTerminals/clean"
SETTINGS = {"model": "old", "config": {"a": 1}}
START = say(1, "turn/start", "Fix it.", **SETTINGS)
FIRST, SECOND = say(2, "turn/steer", "Use tabs."), say(3, "turn/steer", "Be brief.")
RICHER_START = say(1, "turn/start", "Fix it.", effort="high", cwd="/srv", **SETTINGS)
GOAL = ask(9, "thread/goal/get")


def steered(folder, version=1):
    exchange = [("client", START), ("server", ok(1)), ("client", FIRST), ("server", ok(2))]
    exchange += [("client", SECOND), ("server", ok(3)), ("server", news("turn/completed"))]
    return write(folder / "c.jsonl", *((0, *entry) for entry in exchange), cassette=version)


def lacking(request):
    message = f"Invalid request: unknown variant `{request['method']}`"
    message += ". It is not supported. It is not in the cassette. To record again: record it"
    return {"id": request["id"], "error": {"code": -32600, "message": message}}


async def play(path, *frames):
    player, heard = Player(path, match="exact", record_with="record it"), []
    async with player.playing(), wire(player) as codex:
        for frame in frames:
            await codex.send(frame)
            heard += await codex.hear()
    return heard


@virtual_time
async def test_added_settings_are_ignored_and_added_requests_refused(tmp_path):
    config = {"id": 8, "method": "config/read", "params": {}}
    heard = await play(steered(tmp_path), config, RICHER_START, FIRST, GOAL, SECOND)
    assert heard == [lacking(config), ok(1), ok(2), lacking(GOAL), ok(3), news("turn/completed")]


@pytest.mark.parametrize("start", [[RICHER_START], [GOAL, START]], ids=["setting", "request"])
@virtual_time
async def test_format_2_lets_nothing_extra_pass(tmp_path, start):
    with pytest.raises(ReplayMismatch):
        await play(steered(tmp_path, version=2), *start, FIRST, SECOND)


WRONG = {
    "lost": [RICHER_START, GOAL, FIRST],
    "doubled": [RICHER_START, FIRST, GOAL, FIRST, SECOND],
    "doubled at the end": [RICHER_START, FIRST, SECOND, RICHER_START],
    "reordered": [RICHER_START, SECOND, FIRST],
    "reworded": [say(1, "turn/start", "Fix it!", effort="high", **SETTINGS), FIRST, SECOND],
    "changed setting": [
        say(1, "turn/start", "Fix it.", model="new", config={"a": 1}),
        FIRST,
        SECOND,
    ],
    "lost setting": [say(1, "turn/start", "Fix it.", config={"a": 1}), FIRST, SECOND],
    "grown setting": [
        say(1, "turn/start", "Fix it.", model="old", config={"a": 1, "b": 2}),
        FIRST,
        SECOND,
    ],
    "unlisted param": [say(1, "turn/start", "Fix it.", other=1, **SETTINGS), FIRST, SECOND],
    "setting on a steer": [START, say(2, "turn/steer", "Use tabs.", model="old"), SECOND],
    "unlisted request": [START, ask(9, "thread/archive"), FIRST, SECOND],
}


@pytest.mark.parametrize("name", WRONG)
@virtual_time
async def test_format_1_still_demands_all_that_was_recorded(tmp_path, name):
    with pytest.raises(ReplayMismatch):
        await play(steered(tmp_path), *WRONG[name])


@virtual_time
async def test_a_listed_request_that_was_recorded_is_played_and_must_not_change(tmp_path):
    recorded, other = ask(1, "thread/list", limit=5), ask(2, "thread/list", limit=9)
    entries = (0, "client", recorded), (0, "server", ok(1, data=["x"]))
    path = write(tmp_path / "c.jsonl", *entries, cassette=1)
    heard = await play(path, other, recorded, recorded | {"id": 3})
    assert heard == [lacking(other), ok(1, data=["x"]), ok(3, data=["x"])]
    with pytest.raises(ReplayMismatch, match="thread/list was not sent"):
        await play(path, other)


@virtual_time
async def test_an_added_request_does_not_end_a_series_of_repeats(tmp_path):
    entries = (0, "client", ask(1, CLEAN)), (0, "server", ok(1))
    path = write(tmp_path / "c.jsonl", *entries, cassette=1)
    assert await play(path, ask(1, CLEAN), GOAL, ask(2, CLEAN)) == [ok(1), lacking(GOAL), ok(2)]


@virtual_time
async def test_format_1_gives_an_ephemeral_thread_the_recorded_settings(tmp_path):
    start = {"id": 1, "method": "thread/start", "params": {"cwd": "/<work>"}}
    entries = [(0, "client", start), (0, "server", ok(1, thread={"id": "t"}, model="a"))]
    resumed = ok(2, thread={"id": "t"}, model="b", cwd="/<work>")
    entries += [(0, "client", ask(2, "thread/resume")), (0, "server", resumed)]
    start = start | {"params": {"cwd": "/srv/app"}}
    ephemeral = {
        "id": 9,
        "method": "thread/start",
        "params": {"cwd": "/srv/app", "ephemeral": True},
    }
    sent = start, ephemeral, ask(2, "thread/resume", serviceTier="default")

    heard = await play(write(tmp_path / "1.jsonl", *entries, cassette=1), *sent)
    thread = {"id": "ephemeral", "ephemeral": True}
    assert heard[1] == ok(9, thread=thread, model="b", cwd="/srv/app")
    with pytest.raises(ReplayMismatch):
        await play(write(tmp_path / "2.jsonl", *entries, cassette=2), start, ephemeral)


@pytest.mark.parametrize(("version", "status"), [(1, 0), (2, 1)])
def test_the_replay_command_does_the_same(tmp_path, version, status):
    path = steered(tmp_path, version)
    sent = "\n".join(map(json.dumps, [GOAL, RICHER_START, FIRST, SECOND]))
    command = [sys.executable, "-m", "harness.cli", "replay", path, "--stdio", "--match=exact"]
    done = subprocess.run(command, input=sent, capture_output=True, text=True)
    assert done.returncode == status
    assert ("unknown variant `thread/goal/get`" in done.stdout) == (version == 1)


@pytest.mark.anyio
async def test_the_real_codex_refuses_a_method_that_it_lacks_in_the_same_words():
    async with ScriptedModel() as model, connect(stdio(home=model.home)) as client:
        with pytest.raises(RpcError) as raised:
            await client.request("no/such", {})
    expected = lacking(ask(1, "no/such"))["error"]
    assert raised.value.code == expected["code"]
    assert raised.value.message.startswith(expected["message"].partition(".")[0])
