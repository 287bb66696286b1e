import re

import pytest

from harness.cli import timeline
from protocol.cassettes.format import load
from tests.protocol.cassettes.small_cassettes import FIXTURES, news, ok, say, write

REMARKS = {
    "answer-cut-off": ["cut off"],
    "steer-discarded": ["accepted, then discarded"],
    "steer-unseen": ["unseen: no output follows in this turn"],
}


def drawn(path, everything=False):
    return [row.plain for _, row in timeline.rows(load(path), everything=everything)]


@pytest.mark.parametrize("path", FIXTURES, ids=lambda path: path.stem)
def test_each_fixture_shows_what_its_name_says_and_no_other_oddity(path):
    text = "\n".join(drawn(path))
    assert re.findall(r"  \((.*)\)$", text, re.MULTILINE) == REMARKS.get(path.stem, [])
    assert ("turn/steer refused" in text) == path.stem.startswith("refused-")
    assert len(drawn(path, everything=True)) == len(load(path).entries)


def test_threads_get_lanes_and_text_stays_text(tmp_path):
    path = write(
        tmp_path / "c",
        (0, "server", news("turn/started", "a")),
        (5, "client", say(1, "turn/start", "[red]\x1b[2J\n", "b")),
        (1250, "server", news("turn/started", "b")),
        (1300, "server", news("turn/completed", "a", turn={"status": "completed"})),
        (1400, "closed", "Codex\x07 died"),
        (1500, "client", {"id": 1, "method": "initialize"}, 2),
    )
    assert drawn(path) == [
        "    2    0.000  ┌   #1 ← turn/started",
        '    3    0.005  │ · #2 → turn/start "[red]\\u001b[2J\\n"',
        "    4    1.250  │ ┌ #2 ← turn/started",
        "    5    1.300  └ │ #1 ← turn/completed completed",
        "    6    1.400    │    ✕ Codex\\x07 died",
        "                connection 2",
        "    7    1.500         → initialize",
    ]


@pytest.mark.parametrize("reply_ms", [2, 4], ids=["before the turn's end", "after it"])
@pytest.mark.parametrize(
    ("reply", "remark"),
    [
        (ok(1), "  (accepted, then discarded)"),
        ({"id": 1, "error": {"code": -32600, "message": "no active turn to steer"}}, ""),
        (news("warning"), "  (no reply, and no echo)"),
    ],
)
def test_only_its_reply_says_that_a_steer_was_accepted(tmp_path, reply, remark, reply_ms):
    entries = [
        (0, "server", news("turn/started")),
        (1, "client", say(1, "turn/steer", "wait")),
        (3, "server", news("turn/completed", turn={"status": "completed"})),
        (reply_ms, "server", reply),
    ]
    path = write(tmp_path / "c", *sorted(entries))
    assert drawn(path)[1].endswith(f'turn/steer "wait"{remark}')


@pytest.mark.parametrize("name", ["steer-discarded", "steer-unseen", "burst", "refused-review"])
def test_steers_without_a_client_id_get_the_same_remarks(name, tmp_path):
    [original] = [path for path in FIXTURES if path.stem == name]
    bare = tmp_path / "bare.jsonl"
    ids = r'"(clientUserMessageId|clientId)":"[^"]*"'
    text = re.sub(ids, r'"\1":null', original.read_text())
    bare.write_text(text)
    assert drawn(bare) == drawn(original)
