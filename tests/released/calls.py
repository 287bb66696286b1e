"""Writes an example of every request and answer that hosts send each other, one on each line.

The examples are derived from the calls' annotations. Between them they fill every field and use
every choice, so that any change to a call's form changes a line.

Run as a program, it prints the lines that are in none of the files that it is given.
"""

import dataclasses
import enum
import inspect
import json
import sys
import types
import typing
from collections.abc import Sequence
from pathlib import Path

import msgspec

from harness import QueueSettings, errors
from harness.cluster import wire

CALLER, SESSION = "term", "session"
VALUES = {
    type(None): [None],
    bool: [True, False],
    int: [7],
    float: [1.5],
    str: ["Größe"],
    bytes: [b"\x00\xff"],
    typing.Any: [{"any": [1]}],
    # It checks and converts its arguments, so it cannot be filled from its annotations.
    QueueSettings: [QueueSettings(), QueueSettings(mode="collect", cap=3, drop="old")],
}
FAILURES = [
    wire.Moved(),
    errors.ConfigError("why"),
    errors.NotAllowed("why"),
    errors.StartupError("why"),
    errors.StoreError("why"),
    errors.UnknownRequest("why"),
    errors.HarnessClosed("why"),
    KeyError("why"),
]


def examples(kind):
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if kind in VALUES:
        return VALUES[kind]
    if origin is typing.Literal:
        return list(parts)
    if origin in (typing.Union, types.UnionType):
        return [value for part in parts for value in examples(part)]
    if origin is tuple and parts[-1] is ...:
        return [(value,) for value in examples(parts[0])]
    if origin is tuple:
        return rows(parts)
    if origin in (list, Sequence):
        return [[value] for value in examples(parts[0])]
    if origin is dict:
        return [dict([pair]) for pair in rows(parts)]
    if issubclass(kind, enum.Enum):
        return list(kind)
    hints = typing.get_type_hints(kind)
    names = fields_of(kind)
    filled = rows(hints[name] for name in names)
    return [kind(**dict(zip(names, row, strict=True))) for row in filled]


def fields_of(kind):
    if issubclass(kind, msgspec.Struct):
        return kind.__struct_fields__
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    return kind._fields


def rows(kinds):
    """The fewest tuples in which each example of each kind appears."""
    columns = [examples(kind) for kind in kinds]
    count = max(map(len, columns), default=1)
    return [tuple(column[row % len(column)] for column in columns) for row in range(count)]


def describe():
    entries = []
    for function in wire.CALL_KINDS:
        name, hints = function.__name__, typing.get_type_hints(function)
        # The first two parameters are the host's calls and the session.
        parameters = list(inspect.signature(function).parameters)[2:]
        for arguments in rows(hints[parameter] for parameter in parameters):
            request = wire.write_request(CALLER, function, SESSION, arguments)
            entries.append({"call": name, "request": request.decode()})
        for result in examples(hints["return"]):
            entries.append({"call": name, "answer": wire.write_result(result).decode()})
    for error in FAILURES:
        entries.append({"raised": type(error).__name__, "answer": wire.write_error(error).decode()})
    return [json.dumps(entry) for entry in entries]


def not_in(files):
    pinned = {line for file in files for line in Path(file).read_text().splitlines()}
    return [line for line in describe() if line not in pinned]


if __name__ == "__main__":
    for line in not_in(sys.argv[1:]):
        print(line)
