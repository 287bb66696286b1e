"""`--log-level` and `--log-format`."""

import json
import logging
import re
import subprocess
import sys
from datetime import UTC, datetime

import pytest

from harness.cli import COMMANDS
from harness.cli.output import JsonFormatter, TextFormatter
from harness.testing import Fail, Gate, ScriptedModel
from tests.cli.terminals import config_for, environment, in_terminal, midturn

pytestmark = pytest.mark.slow

FORGERY = "a\n2030-01-01T00:00:00.000+00:00 ERROR b\r\x1b[2J\x9b\x7f\x85\u2028\u202e\ud800"
# The real `main`, with the body of one command replaced by records of every level.
LOGGING_COMMAND = """
import importlib, logging, sys
from harness.cli import main

def command():
    for name in ("midturn", "other"):
        for level in ("debug", "info", "warning", "error"):
            getattr(logging.getLogger(name), level)("%s %s", name, level)

importlib.import_module(f"harness.cli.{sys.argv[1]}").command = command
main()
"""


def failure_record(text, **ids):
    error = ValueError(text)
    fields = {"name": "midturn", "levelname": "WARNING", "msg": "run: %s", "args": (text,)}
    return logging.makeLogRecord(fields | {"exc_info": (ValueError, error, None)} | ids)


def logged(*args, **variables):
    command = [sys.executable, "-c", LOGGING_COMMAND, *args]
    done = subprocess.run(command, env=environment() | variables, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")
    return done.stderr.splitlines()


def test_a_json_line_carries_the_ids_and_the_exception():
    record = failure_record(FORGERY, session="s", run="r")
    line = JsonFormatter().format(record)
    assert line.isascii() and line.isprintable()
    fields = json.loads(line)
    time = datetime.fromisoformat(fields.pop("time"))
    assert time.tzinfo == UTC and time.timestamp() == pytest.approx(record.created, abs=0.002)
    assert fields == {
        "level": "warning",
        "logger": "midturn",
        "message": f"run: {FORGERY}",
        "exception": f"ValueError: {FORGERY}",
        "session": "s",
        "run": "r",
        "message_id": None,
    }


def test_no_text_can_forge_a_line_or_drive_the_terminal():
    first, *traceback = TextFormatter().format(failure_record(FORGERY)).split("\n")
    assert re.match(r"\S+ WARNING run: a\\n2030.* ERROR b\\r\\x1b\[2J", first)
    assert traceback[0] == "    ValueError: a"
    assert all(line.startswith("    ") for line in traceback)
    assert "".join([first, *traceback]).isprintable()


@pytest.mark.parametrize(
    ("args", "variables", "least"),
    [
        (["chat"], {"MIDTURN_LOG_LEVEL": ""}, "warning"),
        (["serve"], {}, "info"),
        (["record"], {"MIDTURN_LOG_LEVEL": "DEBUG"}, "debug"),
        (["record", "--log-level", "error"], {"MIDTURN_LOG_LEVEL": "debug"}, "error"),
        (["demo"], {"MIDTURN_LOG_LEVEL": "debug", "MIDTURN_LOG_FORMAT": "json"}, "warning"),
    ],
)
def test_the_level_comes_from_the_flag_the_variable_or_the_command(args, variables, least):
    levels = ["debug", "info", "warning", "error"]
    shown = levels[levels.index(least) :]
    expected = [f"midturn {level}" for level in shown]
    expected += [f"other {level}" for level in shown if level in ("warning", "error")]
    assert [line.split(" ", 2)[2] for line in logged(*args, **variables)] == expected


def test_every_line_is_json_when_that_is_asked_for():
    lines = map(json.loads, logged("record", "--log-format", "json", "--log-level", "error"))
    assert [(line["logger"], line["level"]) for line in lines] == [
        ("midturn", "error"),
        ("other", "error"),
    ]


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_names_the_choices_for_a_wrong_level(command):
    status, _, complaint = midturn(command, "--log-level", "loud", COLUMNS="200")
    assert status == 2
    assert re.search("--log-level.*loud.*debug.*error", complaint)


@pytest.mark.anyio
async def test_in_a_chat_a_log_line_stands_apart_from_what_is_being_typed():
    gate = Gate()
    async with (
        ScriptedModel([gate, Fail(400, "unwell")]) as model,
        in_terminal("chat", "--config", config_for(model), "--runtime", "loop") as screen,
    ):
        await screen.shows("Enter sends")
        screen.type("one\r")
        await gate.reached()
        screen.type("half")
        await screen.shows("half")
        gate.release()
        await screen.shows(" WARNING ")
        screen.type(" typed\r")
        await screen.shows("> #2 half typed")
    # Only the chat's own drawing, which first erases the input line, dims a line.
    assert re.search(rb"\x1b\[2m[\d:.T+-]+ WARNING ", screen.raw)
