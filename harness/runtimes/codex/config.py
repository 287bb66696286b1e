"""Notices changes to Codex's own configuration and login, cheaply enough for every run."""

import hashlib
import logging
import os
import re
import tomllib
from collections import OrderedDict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import anyio
import msgspec
from msgspec.structs import replace

from harness.queue.model import End, Ending
from harness.runtimes.codex.bounded import remember
from harness.runtimes.codex.launch import READ_CONFIG
from harness.runtimes.codex.supervisor import Link
from protocol import CodexClient, Overloaded, RpcError
from protocol.config import as_tables, merged
from protocol.connection import off_record

Stamp: TypeAlias = tuple[bytes, ...]
"""Equal for equal configurations. It may hold their text, so it is never logged."""

REMOTE_FRESH_S = 15
_SYSTEM_FILES = ("config.toml", "managed_config.toml", "requirements.toml")
_MAX_REMOTE_FOLDERS = 1024
_TRUST_NOTES = re.compile(rb'(\s*\[projects\."[^\n]*"\]\ntrust_level = "trusted"\n)+')
_REFUSED = re.compile(r"\b401\b|unauthorized|(sign|log)(ged)? ?in\b|(access|refresh) token", re.I)

log = logging.getLogger("midturn.codex")


class Unwatched:
    """A cassette has no configuration that could change."""

    async def stamp(self, client: CodexClient, cwd: str | None) -> Stamp:
        """For a thread in `cwd`, or else in the runtime's own folder."""
        return ()


class _Look(NamedTuple):
    stamp: Stamp
    client: CodexClient
    at: float


class RemoteConfig(Unwatched):
    """The files are on another machine, so a look costs a request, and serves for a while."""

    def __init__(self, cwd: Path | None) -> None:
        self._cwd = str(cwd or "")
        self._looks: OrderedDict[str, _Look] = OrderedDict()

    async def stamp(self, client: CodexClient, cwd: str | None) -> Stamp:
        folder, now = cwd or self._cwd, anyio.current_time()
        look = self._looks.get(folder)
        if look is None or look.client is not client or now >= look.at + REMOTE_FRESH_S:
            look = _Look(await self._ask(client, folder), client, now)
            remember(self._looks, folder, look, _MAX_REMOTE_FOLDERS)
        return look.stamp

    async def _ask(self, client: CodexClient, folder: str) -> Stamp:
        params = {}
        if folder:
            params["cwd"] = folder
        try:
            reply = await client.request(READ_CONFIG, params)
        except Overloaded:
            raise
        except RpcError as error:
            return (error.message.encode(),)
        config = reply.get("config") or {}
        if folder:
            config["projects"] = _around(Path(folder), config.get("projects") or {})
        return (hashlib.sha256(msgspec.json.encode(config, order="sorted")).digest(),)


async def read_config(client: CodexClient, cwd: str | None = None) -> dict[str, Any]:
    """What Codex's files say for this folder. Empty if it cannot read them, which a load tells."""
    params = {}
    if cwd:
        params["cwd"] = cwd
    with suppress(RpcError):
        return (await client.request(READ_CONFIG, params)).get("config") or {}
    return {}


async def config_of_thread(client: CodexClient, params: Mapping[str, Any]) -> dict[str, Any]:
    """The configuration that a thread gets from a start, resume or fork with these `params`."""
    files = await read_config(client, params.get("cwd"))
    return merged(files, as_tables(params.get("config") or {}))


def _around(folder: Path, projects: dict[str, Any]) -> dict[str, Any]:
    """Codex adds a project for each other session's folder, which changes nothing for this one."""
    return {path: entry for path, entry in projects.items() if folder.is_relative_to(path)}


class LocalConfig(Unwatched):
    """Goes by content: loading a thread again ends its commands, which a `touch` is not worth."""

    def __init__(self, cwd: Path) -> None:
        self._system_files = [f"/etc/codex/{name}" for name in _SYSTEM_FILES]
        self._own_files = _project_files(cwd)
        self._contents: tuple[bytes, ...] = ()
        self._changes = 0

    async def stamp(self, client: CodexClient, cwd: str | None) -> Stamp:
        shared_files = [f"{client.server.codex_home}/config.toml", *self._system_files]
        contents = tuple(map(content, shared_files))
        if contents != self._contents:
            if not _only_gained_trust(self._contents, contents):
                self._changes += 1
            self._contents = contents
        project_files = self._own_files
        if cwd:
            project_files = _project_files(Path(cwd))
        # The user's own file is among them, when the folder lies in the user's home.
        others = [path for path in project_files if path != shared_files[0]]
        return (b"%d" % self._changes, *map(content, others))


def _project_files(cwd: Path) -> list[str]:
    return [os.path.join(folder, ".codex", "config.toml") for folder in (cwd, *cwd.parents)]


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
    if after[0].startswith(before[0]) and _TRUST_NOTES.fullmatch(after[0], len(before[0])):
        return True  # With a folder for each session the file is long, and slow to parse.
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


class _Tokens(msgspec.Struct):
    account_id: str | None = None
    access_token: str | None = None


class StoredLogin(msgspec.Struct):
    """What tells one login from another. It holds a secret, so it is never logged."""

    auth_mode: str | None = None
    key: str | None = msgspec.field(default=None, name="OPENAI_API_KEY")
    tokens: _Tokens | None = None


class Login:
    """Has a running Codex take up a new login. By itself it reads `auth.json` only when it starts.

    An API key can be handed to it, but that fails every model call in flight. So under other runs,
    as for any other change, it takes a restart, which waits for them. The file does not say who
    wrote it, so Codex is asked whether it has renewed the tokens itself.
    """

    def __init__(self, *, local: bool, recorded: bool, strict: bool) -> None:
        self._local = local
        self._recorded = recorded
        self._strict = strict
        self.in_use: StoredLogin | None = None
        self._handing_over = anyio.Lock(fast_acquire=True)

    def connected(self, client: CodexClient) -> None:
        self.in_use = self._read(client)

    async def take_up(self, link: Link) -> None:
        """Afterwards the link has today's login, or is no longer usable."""
        if self._read(link.client) in (None, self.in_use):
            return
        async with self._handing_over:
            stored = self._read(link.client)
            if stored is None or stored == self.in_use or not link.usable:
                return
            if await self._has_token(link.client, stored):
                self.in_use = stored
                return
            alone = link.runs == 1
            # A cassette must never hold the key.
            if alone and stored.key and stored.tokens is None and not self._recorded:
                with suppress(RpcError):
                    params = {"type": "apiKey", "apiKey": stored.key}
                    await link.client.request("account/login/start", params)
                    self.in_use = stored
                    log.info("Codex has taken up a new API key")
                    return
            link.outdated.set()

    async def _has_token(self, client: CodexClient, stored: StoredLogin) -> bool:
        """Only a request that is in no schema tells. A Codex that lacks it is restarted."""
        if self._strict or not (stored.tokens and stored.tokens.access_token):
            return False
        with off_record(), suppress(RpcError):
            status = await client.request("getAuthStatus", {"includeToken": True})
            return bool(status.get("authToken") == stored.tokens.access_token)
        return False

    def is_renewed(self, client: CodexClient, earlier: StoredLogin | None) -> bool:
        """Whether somebody has logged in since `earlier` was in use."""
        return self._read(client) not in (None, StoredLogin(), earlier)

    def _read(self, client: CodexClient) -> StoredLogin | None:
        """`None` if there is no telling, as while the file is being written."""
        if not (self._local and client.server.codex_home):
            return None
        path = f"{client.server.codex_home}/auth.json"
        if not os.path.exists(path):
            return StoredLogin()
        try:
            return msgspec.json.decode(content(path), type=StoredLogin)
        except (msgspec.DecodeError, UnicodeDecodeError):
            return None


def is_refused_login(ending: Ending) -> bool:
    return ending.status is End.BLOCKED and _REFUSED.search(ending.reason) is not None


def with_remedy(ending: Ending) -> Ending:
    if not is_refused_login(ending):
        return ending
    remedy = "Run `midturn login` where Codex runs, or check your provider's API key"
    return replace(ending, reason=f"the login was refused: {ending.reason.rstrip('. ')}. {remedy}")
