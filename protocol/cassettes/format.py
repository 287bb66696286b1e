"""The cassette file: JSON Lines, with a header and then one entry a line."""

import codecs
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Final, Literal

import msgspec
from msgspec import Meta, Struct

from protocol.cassettes.errors import CassetteError
from protocol.cassettes.frames import UNREADABLE, Frame, frame_problem

VERSION: Final = 3
"""All formats are laid out alike. A replay of an earlier one lets more pass: see `old_formats`."""


class Header(Struct, omit_defaults=True, forbid_unknown_fields=True):
    cassette: Literal[1, 2, 3]
    """The version of the format."""
    codex: str
    """The version of the Codex that was recorded."""
    ignore: list[str] = []
    """Client methods that were left out, with their replies."""


class Entry(Struct, omit_defaults=True, forbid_unknown_fields=True):
    """Has exactly one of `client`, `server` and `closed`."""

    at_ms: Annotated[int, Meta(ge=0, le=2**53)]
    connection: Annotated[int, Meta(ge=1, le=2**53)] = 1
    client: Frame | None = None
    server: Frame | None = None
    closed: str | None = None
    """The server went away, and this is what the client was told."""

    def __post_init__(self) -> None:
        if [self.client, self.server, self.closed].count(None) != 2:
            raise ValueError("an entry needs exactly one of `client`, `server` and `closed`")

    @property
    def frame(self) -> Frame:
        return self.client or self.server or {}


class _Versioned(Struct):
    cassette: int


@dataclass(frozen=True)
class Cassette:
    header: Header
    entries: dict[int, Entry]
    """By line number."""


def load(path: str | os.PathLike[str]) -> Cassette:
    """Raises `CassetteError`."""
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise CassetteError(f"cannot read the cassette {path}: {error.strerror}") from error
    return parse(data, os.fspath(path))


def parse(data: bytes, name: str) -> Cassette:
    header, entries = None, {}
    for number, line in enumerate(data.removeprefix(codecs.BOM_UTF8).splitlines(), 1):
        if not line.strip():
            continue
        try:
            if header is None:
                header = _header(line)
            else:
                entries[number] = _entry(line)
        except (*UNREADABLE, ValueError) as error:
            raise CassetteError(f"{name}, line {number}: {error}") from error
    if header is None:
        raise CassetteError(f"{name}, line 1: the cassette is empty; record it again")
    return Cassette(header, entries)


def _header(line: bytes) -> Header:
    try:
        version = msgspec.json.decode(line, type=_Versioned).cassette
    except UNREADABLE as error:
        raise ValueError(f"this is not the header of a cassette in UTF-8 ({error})") from error
    if not 1 <= version <= VERSION:
        raise ValueError(
            f"the cassette has format {version}, and this Midturn reads formats 1 to {VERSION}; "
            "upgrade Midturn, or record it again"
        )
    return msgspec.json.decode(line, type=Header)


def _entry(line: bytes) -> Entry:
    entry = msgspec.json.decode(line, type=Entry)
    problem = frame_problem(entry.frame)
    if problem and entry.closed is None:
        raise ValueError(problem)
    return entry
