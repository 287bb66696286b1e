"""Tells whether Codex's own configuration has changed, cheaply enough to ask before every run."""

import os
import tomllib
from pathlib import Path
from typing import TypeAlias

import anyio
import msgspec

from protocol import CodexClient, Overloaded, RpcError

Stamp: TypeAlias = tuple[bytes, ...]
"""Equal for equal configurations. It may hold their text, so it is never logged."""

READ_CONFIG = "config/read"
REMOTE_FRESH_S = 15
_SYSTEM_FILES = ("config.toml", "managed_config.toml", "requirements.toml")


class Unwatched:
    """A cassette has no configuration that could change."""

    async def stamp(self, client: CodexClient) -> Stamp:
        return ()


class RemoteConfig(Unwatched):
    """The files are on another machine, so a look costs a request, and serves for a while."""

    def __init__(self, cwd: Path | None) -> None:
        self._params = {}
        if cwd:
            self._params["cwd"] = str(cwd)
        self._stamp: Stamp = ()
        self._asked: CodexClient | None = None
        self._asked_at = 0.0

    async def stamp(self, client: CodexClient) -> Stamp:
        now = anyio.current_time()
        if client is not self._asked or now >= self._asked_at + REMOTE_FRESH_S:
            self._stamp = await self._ask(client)
            self._asked, self._asked_at = client, now
        return self._stamp

    async def _ask(self, client: CodexClient) -> Stamp:
        try:
            reply = await client.request(READ_CONFIG, self._params)
        except Overloaded:
            raise
        except RpcError as error:
            return (error.message.encode(),)
        return (msgspec.json.encode(reply.get("config"), order="sorted"),)


class LocalConfig(Unwatched):
    """Goes by content: loading a thread again ends its commands, which a `touch` is not worth."""

    def __init__(self, cwd: Path) -> None:
        self._files = [f"/etc/codex/{name}" for name in _SYSTEM_FILES]
        self._files += [str(folder / ".codex/config.toml") for folder in (cwd, *cwd.parents)]
        self._contents: tuple[bytes, ...] = ()
        self._changes = 0

    async def stamp(self, client: CodexClient) -> Stamp:
        contents = tuple(map(content, [f"{client.server.codex_home}/config.toml", *self._files]))
        if contents != self._contents:
            if not _only_gained_trust(self._contents, contents):
                self._changes += 1
            self._contents = contents
        return (b"%d" % self._changes,)


def content(path: str) -> bytes:
    """Empty if it cannot be read. Most such files never exist, and to ask first is quicker."""
    if not os.access(path, os.R_OK):
        return b""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""


def _only_gained_trust(before: tuple[bytes, ...], after: tuple[bytes, ...]) -> bool:
    """Codex notes a project as trusted when it starts a thread there, which is nobody's change."""
    if not before or before[1:] != after[1:]:
        return False
    try:
        old, new = (tomllib.loads(contents[0].decode()) for contents in (before, after))
        known = old.pop("projects", {})
        projects = {
            folder: entry
            for folder, entry in new.pop("projects", {}).items()
            if folder in known or entry != {"trust_level": "trusted"}
        }
    except (ValueError, AttributeError):
        return False
    return bool(old == new and projects == known)
