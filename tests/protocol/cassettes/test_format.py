"""`python -m tests.protocol.cassettes.test_format` writes the schema anew from the types."""

import json
import random
import re

import jsonschema
import msgspec
import pytest

from harness.cli import timeline
from harness.conformance import load_schema
from protocol import ConnectionClosed
from protocol.cassettes import CassetteError, Player, ReplayMismatch
from protocol.cassettes.format import Entry, Header, load, parse
from tests.protocol.cassettes.small_cassettes import BURST, FIXTURES, HEADER, ROOT, lines_of, wire
from tests.watching import virtual_time

ODD_VALUES = [None, True, 0, -1, 1.5, 2**70, "", "x", "\x1b[2J", "/<x>", [], [[]], {}, {"id": []}]


def cassette_schema():
    lines, definitions = msgspec.json.schema_components([Header, Entry])
    frame = {
        "description": "A JSON-RPC frame of `codex app-server`.",
        "type": "object",
        "properties": {"method": {"type": "string"}, "id": {"type": ["integer", "string"]}},
        "anyOf": [{"required": ["method"]}, {"required": ["id"]}],
    }
    sides = {"client": {"$ref": "#/$defs/Frame"}, "server": {"$ref": "#/$defs/Frame"}}
    definitions["Entry"]["oneOf"] = [
        {"required": [key], "properties": {key: given}}
        for key, given in (sides | {"closed": {"type": "string"}}).items()
    ]
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "A line of a Midturn cassette",
        "description": "The first line is the header, and each of the others an entry.",
        "x-version": 2,
        "oneOf": list(lines),
        "$defs": definitions | {"Frame": frame},
    }


def mutated(rng, value):
    """`value` with one part of it replaced or removed."""
    if not (isinstance(value, dict | list) and value) or rng.random() < 0.1:
        return rng.choice(ODD_VALUES)
    value = value.copy()
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.15:
        del value[key]
    else:
        value[key] = mutated(rng, value[key])
    return value


def encoded(lines):
    return "".join(f"{json.dumps(line)}\n" for line in lines).encode()


def test_the_schema_is_what_the_types_generate():
    assert load_schema("cassette") == cassette_schema(), __doc__


def test_the_schema_and_the_reader_agree():
    rng, verdicts = random.Random(0), set()
    valid = jsonschema.Draft202012Validator(load_schema("cassette")).is_valid
    header, *entries = lines_of(BURST)
    entries += [{"at_ms": 1, "connection": 2, "closed": "gone"}] * 5
    for number in range(1000):
        lines = [header, rng.choice(entries)]
        place = 1 if number % 5 else 0
        lines[place] = mutated(rng, lines[place])
        try:
            read = bool(parse(encoded(lines), "c"))
        except CassetteError:
            read = False
        assert valid(lines[place]) == read, lines[place]
        verdicts.add((place, read))
    assert len(verdicts) == 4


@pytest.mark.parametrize("path", FIXTURES, ids=lambda path: path.stem)
def test_a_fixture_is_valid_small_and_names_no_machine(path):
    validator = jsonschema.Draft202012Validator(load_schema("cassette"))
    for line in lines_of(path):
        validator.validate(line)
    text = path.read_text()
    assert len(text) < 50_000
    assert (
        re.findall(r"""(?<=["' ])/(?!<|(?:usr/)?bin/\w*sh\b)\w[\w/.-]*|127\.0\.0\.1""", text) == []
    )


def test_every_fixture_has_a_test_that_records_and_replays_it():
    source = (ROOT / "tests/protocol/cassettes/test_fixtures.py").read_text()
    assert {path.stem for path in FIXTURES} == set(re.findall(r'fixture\("([\w-]+)"', source))


@pytest.mark.parametrize(
    "save",
    [
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: b"\n \n" + data.replace(b"\n", b" \n\t\r\n\n"),
        lambda data: b"\xef\xbb\xbf" + data,
        bytes.rstrip,
    ],
    ids=["crlf", "blank lines", "byte order mark", "no last line end"],
)
def test_the_way_that_a_file_was_saved_is_harmless(save):
    clean, saved = load(BURST), parse(save(BURST.read_bytes()), "c")
    assert (saved.header, [*saved.entries.values()]) == (clean.header, [*clean.entries.values()])


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"at_ms": 5, "server": {"id": 1, "res', "truncated"),
        (b"<<<<<<< HEAD", "malformed"),
        (b'{"server": {"id": 1}}', "`at_ms`"),
        (b'{"at_ms": 5}', "exactly one of"),
        (b'{"at_ms": 5, "sever": {"id": 1}}', "unknown field `sever`"),
        (b'{"at_ms": 5, "client": {}}', "needs a `method` or an `id`"),
        (b'{"at_ms": 5, "client": {"method": "\xff"}}', "(?i:utf-8)"),
        (b'{"at_ms": 5, "client": {"id": 1, "x": %s}}' % (b"[" * 200 + b"]" * 200), "nested"),
        (b'{"at_ms": 5, "client": {"id": 1, "x": %s' % (b"[" * 100_000), "recursion"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_is_reported_by_line(line, cause):
    with pytest.raises(CassetteError, match=f"^c, line 3: .*{cause}"):
        parse(encoded([HEADER]) + b"\r\n" + line + b"\n", "c")


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b'{"cassette": 4, "new": 1}', "has format 4, and this Midturn reads formats 1 to 3"),
        (b'{"at_ms": 0, "closed": ""}', "not the header"),
        (json.dumps(HEADER).encode("utf-16"), "UTF-8"),
    ],
)
def test_a_file_that_is_no_cassette_of_ours_says_so(data, cause):
    with pytest.raises(CassetteError, match=f"^c, line 1: .*{cause}"):
        parse(data, "c")


def test_fuzzed_bytes_are_read_or_reported_at_the_damaged_line():
    rng, lines, refused = random.Random(1), BURST.read_bytes().splitlines(), 0
    for _ in range(2000):
        place = rng.randrange(len(lines))
        line, at = lines[place], rng.randrange(1, len(lines[place]))
        junk = rng.choice([rng.randbytes(3), b"", b'"', b"\\ud800", b"1e999", b"9" * 5000, b"{"])
        line = line[:at] + re.sub(b"[\r\n]", b"", junk) + line[at + rng.choice([0, 1, 9, 9999]) :]
        try:
            cassette = parse(b"\n".join([*lines[:place], line, *lines[place + 1 :]]), "c")
        except CassetteError as error:
            assert str(error).startswith(f"c, line {place + 1}: ")
            refused += 1
        else:
            assert len(cassette.entries) == len(lines) - 1
    assert 0 < refused < 2000


@virtual_time
async def test_whatever_the_reader_accepts_can_be_drawn_and_plays_or_mismatches(tmp_path):
    rng, path, outcomes = random.Random(2), tmp_path / "c.jsonl", set()
    originals = [lines_of(path) for path in FIXTURES]
    for _ in range(300):
        header, *entries = rng.choice(originals)
        for _ in range(4):
            entries = mutated(rng, entries) if isinstance(entries, list) else []
        path.write_bytes(encoded([header, *(entries if isinstance(entries, list) else [])]))
        try:
            cassette = load(path)
        except CassetteError:
            continue
        for everything in False, True:
            rows = timeline.rows(cassette, everything=everything)
            assert all(row.plain.isprintable() for _, row in rows)
        player = Player(path)
        sent = [entry.client for entry in cassette.entries.values() if entry.client]
        try:
            async with player.playing(), wire(player) as codex:
                for frame in sent:
                    await codex.send(mutated(rng, frame) if rng.random() < 0.1 else frame)
                    await codex.hear()
            outcomes.add("played")
        except (ReplayMismatch, ConnectionClosed):
            outcomes.add("mismatch")
    assert outcomes == {"played", "mismatch"}


if __name__ == "__main__":
    text = json.dumps(cassette_schema(), indent=2) + "\n"
    (ROOT / "schemas/cassette.schema.json").write_text(text)
