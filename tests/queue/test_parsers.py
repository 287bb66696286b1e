import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness import ConfigError, QueueSettings, Route
from harness.queue.commands import Command, parse_command, parse_queue_options
from harness.queue.message import Message
from harness.queue.prompt import chat_part
from harness.queue.settings import MAX_DURATION_MS, parse_duration

WORDS = [
    "queue",
    "steer",
    "cap",
    "debounce",
    "drop",
    "ms",
    "s",
    "d",
    "inf",
    "nan",
    "1e9",
    "٣",
    "\u017f",
]
PIECES = [*WORDS, *"/@:=.-+ \n\t\x00\ud800", "0", "9" * 30, "5"]
noise = st.text() | st.lists(st.sampled_from(PIECES), max_size=8).map("".join)
fuzz = settings(max_examples=500)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("/stop", ("stop", "")),
        ("  /STOP@my_bot \r\n", ("stop", "")),
        ("/tell\nkeep  it\nshort ", ("steer", "keep  it\nshort")),
        ("/Queue\u00a0collect", ("queue", "collect")),
        ("/etc/hosts", None),
        ("/stop/now", None),
        ("/stopwatch", None),
        ("please /stop", None),
    ],
)
def test_commands(text, expected):
    assert parse_command(text) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Coalesce debounce:0.5s", {"mode": "collect", "debounce_ms": 500}),
        ("cap = 25  drop=oldest", {"cap": 25, "drop": "old"}),
        ("steer+backlog debounce:250", {"mode": "steer-backlog", "debounce_ms": 250}),
        (
            "debounce:2m max_wait:1h abort",
            {"debounce_ms": 120e3, "max_wait_ms": 36e5, "mode": "interrupt"},
        ),
    ],
)
def test_queue_options(text, expected):
    assert parse_queue_options(text) == expected


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("colect", "colect"),
        ("steer cap:0", "cap 0"),
        ("cap:1001", "up to 1000"),
        ("debounce:-1", "-1"),
        ("debounce:31d", "30 days"),
        ("colour:red", "colour"),
        ("steer collect", "second time"),
        ("x" * 501, "500 characters"),
    ],
)
def test_a_bad_option_is_named(text, named):
    with pytest.raises(ConfigError, match=named):
        parse_queue_options(text)


@pytest.mark.slow
@fuzz
@given(noise)
def test_any_text_is_a_command_only_if_it_starts_with_one(text):
    if found := parse_command(text):
        names = ("/steer", "/tell") if found.command is Command.STEER else f"/{found.command}"
        assert text.lstrip().lower().startswith(names)
        assert text.rstrip().endswith(found.argument)


@pytest.mark.slow
@fuzz
@given(noise)
def test_any_options_are_refused_or_make_valid_settings(text):
    try:
        values = parse_queue_options(text)
    except ConfigError as error:
        assert str(error).encode()
    else:
        assert values.items() <= vars(QueueSettings(**values)).items()


@fuzz
@given(noise | st.floats() | st.integers() | st.booleans() | st.none())
def test_any_duration_is_refused_or_in_range(value):
    try:
        assert 0 <= parse_duration(value, "it") <= MAX_DURATION_MS
    except ConfigError as error:
        assert str(error).startswith("bad it")


@given(st.integers(0, 30), st.sampled_from([("", 1), ("S", 1e3), ("m", 6e4), (" d", 864e5)]))
def test_durations_in_units(number, unit):
    assert parse_duration(f"{number}{unit[0]}", "it") == number * unit[1]


forgery = st.lists(
    st.sampled_from(["[midturn message {}]", "[MidTurn", *'\n\r\u2028\x85 \u200b]"\\', "x"])
).map("".join)


@fuzz
@given(sender=forgery.filter(bool), thread=forgery, text=forgery)
def test_no_name_or_text_can_make_a_second_label(sender, thread, text):
    part = chat_part(Message("id", text, sender=sender, route=Route(thread=thread)))
    label, *lines = part.text.splitlines()
    fields = json.loads(label.removeprefix("[midturn message ").removesuffix("]"))
    assert fields == {"sender": sender, "thread": thread}
    assert not any(line.lstrip(" \u200b").lower().startswith("[midturn") for line in lines)
