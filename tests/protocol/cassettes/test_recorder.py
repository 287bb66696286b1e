"""What a recording keeps, and what it must not."""

import json
import re
from pathlib import Path

import anyio
import pytest

from protocol import memory_pair
from protocol.cassettes import CassetteError, Player, Recorder
from protocol.cassettes.format import load
from tests.protocol.cassettes.small_cassettes import (
    ask,
    frames_of,
    lines_of,
    news,
    ok,
    record,
    say,
    wire,
)
from tests.watching import virtual_time

KEY = "sk-" + "a1B2" * 6
HELLO = ("client", {"id": 0, "method": "initialize"})
WELCOME = ("server", ok(0, userAgent="app/1.2.3 (Linux 6.1; x86_64) xterm", codexHome="/srv/cx"))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "new folder" / "c.jsonl"


@virtual_time
async def test_it_holds_the_version_both_directions_and_relative_times(path):
    await anyio.sleep(100)
    near, far = memory_pair()
    async with Recorder(path).wrap(near) as tap:
        await tap.send(json.dumps(HELLO[1]).encode())
        await anyio.sleep(1.5)
        await far.send(b"not JSON")
        await far.send(json.dumps(WELCOME[1]).encode())
        await tap.receive()
        assert len(load(path).entries) == 2, "a recording that is killed now must be of use"
    welcome = ok(0, userAgent="app/1.2.3 (<platform>)", codexHome="/<codex_home>")
    assert lines_of(path) == [
        {"cassette": 3, "codex": "1.2.3"},
        {"at_ms": 0, "client": HELLO[1]},
        {"at_ms": 1500, "server": welcome},
    ]


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        (f"use {KEY}.", "use <secret>."),
        ("Authorization: Bearer abcdefgh12345678xyz", "Authorization: Bearer <secret>"),
        ("eyJhbGciOiJub25l.eyJzdWIiOiIxMjM0.c2ln", "<secret>"),
        ("https://ana:hunter2@example.com/x", "https://<secret>@example.com/x"),
        ("it is from-the-environment", "it is <secret>"),
        ("/people/ana/notes.txt", "/<home>/notes.txt"),
        ("/people/anabel", "/people/anabel"),
        ("file:///people/ana/repo/a.py:3", "file:///<work>/a.py:3"),
        ("/srv/cx/sessions", "/<codex_home>/sessions"),
        ("/tmp/tmpab12cd34/out and /var/tmp/x", "/<tmp>/out and /var/tmp/x"),
        ("DB_PASSWORD=hunter2hunter2 PORT=5432", "DB_PASSWORD=<secret> PORT=5432"),
        ('{"password": "hunter2hunter2"}', '{"password": "<secret>"}'),
        ("/bot123456789:AA" + "x" * 33 + "/getMe", "/bot<secret>/getMe"),
        ("API_TOKEN=$OTHER_VARIABLE; token = make_token()", None),
        ("a task-list, and a risk-assessment-of-everything", None),
    ],
)
@virtual_time
async def test_text_is_scrubbed_and_still_replays(path, monkeypatch, text, kept):
    monkeypatch.setenv("HOME", "/people/ana")
    monkeypatch.setenv("SOME_API_KEY", "from-the-environment")
    frame = say(1, "turn/start", text, cwd="/people/ana/repo")
    await record(path, HELLO, WELCOME, ("client", frame))
    assert frames_of(path, "client")[1] == say(1, "turn/start", kept or text, cwd="/<work>")
    player = Player(path, paths={"codex_home": "/srv/cx"})
    async with player.playing(), wire(player) as codex:
        await codex.send(HELLO[1], frame)


@virtual_time
async def test_account_details_are_scrubbed_wherever_they_turn_up_later(path):
    account = {"type": "chatgpt", "email": "someone@example.com", "planType": "pro"}
    await record(
        path,
        ("client", {"id": 1, "method": "account/login/start", "params": {"apiKey": "plain words"}}),
        ("client", {"id": 2, "method": "account/read"}),
        ("server", ok(2, account=account)),
        ("server", news("warning", message="someone@example.com gave plain words")),
    )
    assert frames_of(path, "client")[0]["params"] == {"apiKey": "<secret>"}
    assert frames_of(path, "server") == [
        ok(2, account={"type": "chatgpt", "email": "<secret>", "planType": "unknown"}),
        news("warning", message="<secret> gave <secret>"),
    ]


@virtual_time
async def test_a_secret_that_streams_in_pieces_is_scrubbed(path):
    pieces = ["It ", "is ", KEY[:5], KEY[5:12], KEY[12:], ", ", "see?"]
    deltas = (("server", news("item/agentMessage/delta", itemId="i", delta=one)) for one in pieces)
    await record(path, *deltas)
    kept = [frame["params"]["delta"] for frame in frames_of(path, "server")]
    assert kept == ["It ", "is ", "<secret>", "", "", ", ", "see?"]


@virtual_time
async def test_users_add_patterns_functions_and_folders(path):
    def undated(frame):
        return frame | {"params": frame["params"] | {"day": "any"}}

    def frame(ticket, day, folder):
        return say(1, "turn/start", f"See ACME-{ticket} in {folder}/a", day=day)

    filters = [re.compile(r"ACME-\d+"), undated]
    await record(
        path, ("client", frame(1, "Monday", "/mnt/x")), filters=filters, paths={"data": "/mnt/x"}
    )
    assert frames_of(path, "client") == [
        say(1, "turn/start", "See <secret> in /<data>/a", day="any")
    ]
    player = Player(path, filters=[undated], paths={"data": "/opt/y"})
    async with player.playing(), wire(player) as codex:
        await codex.send(frame(2, "Friday", "/opt/y"))


@virtual_time
async def test_a_replay_speaks_of_the_folder_that_it_is_asked_for(path):
    diff = ("server", news("turn/diff/updated", diff="+++ /old/repo/a.py"))
    await record(path, ("client", ask(1, "turn/start", cwd="/old/repo")), diff)
    async with wire(Player(path)) as codex:
        await codex.send(ask(1, "turn/start", cwd="/new/place"))
        assert await codex.hear() == [news("turn/diff/updated", diff="+++ /new/place/a.py")]


@virtual_time
async def test_an_ignored_method_is_left_out_with_its_reply(path):
    poll = ("client", ask(1, "model/list")), ("server", ok(1))
    await record(path, HELLO, *poll, WELCOME, ignore=["model/list"])
    header, *entries = lines_of(path)
    assert (header["ignore"], len(entries)) == (["model/list"], 2)


@virtual_time
async def test_a_path_that_cannot_be_written_is_named(tmp_path):
    with pytest.raises(CassetteError, match=f"cannot write the cassette {tmp_path}: Is a dir"):
        await record(tmp_path)


def test_a_filter_that_is_a_plain_string_is_refused():
    with pytest.raises(TypeError, match="compiled pattern or a function, not 'word'"):
        Recorder(Path("c"), filters=["word"])
