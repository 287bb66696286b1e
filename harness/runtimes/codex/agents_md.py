"""Makes an edit of a project's AGENTS.md hold from a session's next run.

Codex reads those files when it loads a thread, and keeps their text until it loads it afresh. That
would end the thread's commands. So a thread with nothing running is loaded afresh, and any other is
given the new text as a message, in the form that Codex itself uses. A compaction puts Codex's own
copy back, and the new text is then given again.

Until the thread is loaded afresh, three things still get the old text: a new subagent, a review,
and the rest of a turn after a compaction.
"""

import base64
import os
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import PurePath
from typing import Any, TypeAlias

import anyio
import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from harness.events import Notice
from harness.runtimes.codex.bounded import remember
from harness.runtimes.codex.config import config_of_thread
from harness.runtimes.codex.launch import FILE_METADATA, UNWATCH_FILE, WATCH_FILE
from harness.runtimes.codex.machine import run_script
from harness.runtimes.codex.permissions import Permissions
from harness.runtimes.codex.records import Briefing, Records
from harness.runtimes.codex.supervisor import Unavailable
from harness.runtimes.sent_files import read_without_links
from protocol import CodexClient, FrameTooLarge, Notification, Overloaded, RpcError, messages
from protocol.connection import off_record

Stamps: TypeAlias = dict[str, object]
"""By path, a value that changes when that file does. It is `None` for a file that is missing."""

_NAMES = ("AGENTS.override.md", "AGENTS.md")
_OTHER_NAMES, _ROOT_MARKERS = "project_doc_fallback_filenames", "project_root_markers"
SEARCH_SETTINGS = (_OTHER_NAMES, _ROOT_MARKERS)
"""The keys of Codex's configuration that `AgentsMd.search_under_profile` goes by."""
_REPLACED = "These AGENTS.md instructions replace all previously provided AGENTS.md instructions."
_WITHDRAWN = "The previously provided AGENTS.md instructions no longer apply."
_PENDING = "AGENTS.md has changed. That holds from the first run that finds nothing running."
# It names the file that it has open, so that a link cannot be changed between the two.
_OPEN_AND_NAME = """
[ -f "$1" ] && [ -r "$1" ] || exit 0
exec 3<"$1" && real=$(readlink /proc/self/fd/3) && [ "$(echo "$real" | wc -l)" = 1 ] &&
echo "$real" && head -c "$2" <&3 | base64
"""
_MAX_OWN_BYTES = 1024 * 1024
_MAX_PROJECT_BYTES = 32 * 1024
"""Codex's default for `project_doc_max_bytes`."""
_MAX_THREADS = 4096
_MAX_WATCHES = 4096


class Files:
    """A cassette has no files that could change."""

    async def stamps(self, client: CodexClient, paths: Iterable[str]) -> Stamps:
        return {}

    def changed(self, path: str) -> None:
        pass

    async def is_file(self, client: CodexClient, path: str) -> bool:
        return False

    async def read(
        self, client: CodexClient, path: str, max_bytes: int, permissions: Permissions
    ) -> bytes | None:
        """The agent may have made it a link to a hidden file. It then counts as empty.

        `None` if there is no telling where it leads.
        """
        return None


class LocalFiles(Files):
    async def stamps(self, client: CodexClient, paths: Iterable[str]) -> Stamps:
        return {path: _stat(path) for path in paths}

    async def is_file(self, client: CodexClient, path: str) -> bool:
        return os.path.isfile(path)

    async def read(
        self, client: CodexClient, path: str, max_bytes: int, permissions: Permissions
    ) -> bytes | None:
        def read() -> bytes:
            real = os.path.realpath(path)
            with suppress(OSError):
                if permissions.may_read(real, os.path.realpath):
                    return read_without_links(real, max_bytes)
            return b""

        return await anyio.to_thread.run_sync(read)


def _stat(path: str) -> object:
    try:
        if not os.access(path, os.F_OK):  # Most are missing, and an exception is slow.
            return None
        found = os.stat(path)
    except (OSError, ValueError):
        return None
    return found.st_ino, found.st_size, found.st_mtime_ns


class _Watch(Struct):
    stamp: object = None
    is_current: bool = False


class RemoteFiles(Files):
    """Codex watches each file for us, so a look costs requests only at first and after a change."""

    def __init__(self) -> None:
        self._client: CodexClient | None = None
        self._watches: OrderedDict[str, _Watch] = OrderedDict()
        self._asking = anyio.Lock(fast_acquire=True)

    async def stamps(self, client: CodexClient, paths: Iterable[str]) -> Stamps:
        async with self._asking:
            if client is not self._client:  # Watches end with their connection.
                self._client, self._watches = client, OrderedDict()
            return {path: await self._stamp(client, path) for path in paths}

    def changed(self, path: str) -> None:
        if path in self._watches:
            self._watches[path] = _Watch()

    async def is_file(self, client: CodexClient, path: str) -> bool:
        try:
            with off_record():
                return bool((await client.request(FILE_METADATA, {"path": path}))["isFile"])
        except Overloaded:
            raise
        except RpcError:
            return False

    async def read(
        self, client: CodexClient, path: str, max_bytes: int, permissions: Permissions
    ) -> bytes | None:
        try:
            real, *encoded = await run_script(client, _OPEN_AND_NAME, "/", path, str(max_bytes))
        except Unavailable:
            return None
        if not (real.startswith("/") and permissions.may_read(real)):
            return b""
        return base64.b64decode("".join(encoded))

    async def _stamp(self, client: CodexClient, path: str) -> object:
        if path not in self._watches:
            with suppress(RpcError):
                await client.request(WATCH_FILE, {"watchId": path, "path": path})
            self._watches[path] = _Watch()
        self._watches.move_to_end(path)
        # A change that is heard meanwhile replaces this watch, so the next look asks again.
        watch = self._watches[path]
        if not watch.is_current:
            with suppress(RpcError):  # The file is missing.
                watch.stamp = (await client.request(FILE_METADATA, {"path": path}))["modifiedAtMs"]
            watch.is_current = True
        if len(self._watches) > _MAX_WATCHES:
            with suppress(RpcError):
                await client.request(UNWATCH_FILE, {"watchId": self._watches.popitem(False)[0]})
        return watch.stamp


class _Item(Struct):
    type: str = ""


class _Heard(Struct, rename="camel"):
    thread_id: str = ""
    item: _Item = field(default_factory=_Item)
    watch_id: str = ""


class AgentsMd:
    def __init__(self, files: Files, *, is_remote: bool) -> None:
        self._files = files
        self._is_remote = is_remote
        self._read: OrderedDict[str, Stamps] = OrderedDict()
        """By thread, the files as they were when Codex read them."""
        self._told: OrderedDict[str, Stamps] = OrderedDict()
        """By thread, the files as the model knows them, if that is certain."""

    def connected(self) -> None:
        if not self._is_remote:  # A new process has no thread loaded.
            self._read.clear()
            self._told.clear()

    def hear(self, notification: Notification) -> None:
        if notification.method not in ("fs/changed", "item/completed"):
            return
        with suppress(*messages.UNDECODABLE):
            heard = msgspec.json.decode(notification.raw, type=_Heard)
            if heard.watch_id:
                self._files.changed(heard.watch_id)
            elif heard.item.type == "contextCompaction":
                self._told.pop(heard.thread_id, None)

    def unsubscribed(self, thread: str) -> None:
        """The thread's next load reads the files again, unless another client has it open."""
        self._read.pop(thread, None)
        if not self._is_remote:
            self._told.pop(thread, None)

    async def look(self, client: CodexClient, cwd: str | None) -> Stamps:
        """Call this before a load, so that an edit during the load is not missed."""
        return await self._files.stamps(client, _candidates(cwd))

    async def search_under_profile(
        self, client: CodexClient, cwd: str | None, files: Stamps, config: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Configuration that guides Codex's search for AGENTS.md under a permission profile.

        It then starts a sandbox for each path that it looks at, which is slow. And a sandbox shows
        an empty `.git` in each writable folder, which Codex would take for the project's root.
        """
        if files and not any(files.values()) and not config.get(_OTHER_NAMES):
            return {"project_doc_max_bytes": 0}
        if cwd and config.get(_ROOT_MARKERS) in (None, [".git"]):
            return {_ROOT_MARKERS: await self._root_markers(client, PurePath(cwd))}
        return {}

    async def _root_markers(self, client: CodexClient, cwd: PurePath) -> list[str]:
        """Paths that only the repository's root has. With none, Codex looks in `cwd` alone."""
        for folder in (cwd, *cwd.parents):
            if await self._files.is_file(client, str(folder / ".git/HEAD")):
                marker = ".git/HEAD"
            elif await self._files.is_file(client, str(folder / ".git")):
                marker = str(cwd.relative_to(folder))  # A worktree has no path of git's but `.git`.
            else:
                continue
            return [] if folder == cwd else [marker]
        return []

    async def loaded(
        self, client: CodexClient, thread: str, reply: Mapping[str, Any], before: Stamps
    ) -> None:
        """Take Codex's reply to a start, a resume or a fork."""
        if thread in self._read:
            self._told.pop(thread, None)  # It may have been compacted while we did not listen.
            return
        # The sources add those with a name that the configuration has chosen.
        paths = [*_candidates(reply.get("cwd")), *_sources(client, reply)[1]]
        further = [path for path in paths if path not in before]
        if stamps := await self._files.stamps(client, further) | before:
            remember(self._read, thread, stamps, _MAX_THREADS)

    def started(self, thread: str) -> None:
        if thread in self._read:
            remember(self._told, thread, self._read[thread], _MAX_THREADS)

    async def is_edited(self, client: CodexClient, thread: str) -> bool:
        """Whether the files have changed since Codex read them for this thread."""
        read = self._read.get(thread, {})
        return await self._files.stamps(client, read) != read

    async def update(
        self,
        client: CodexClient,
        records: Records,
        read_text: Callable[[], Awaitable[str | None]],
    ) -> None:
        """Tell the model today's files, unless it knows them, or Codex will tell it."""
        thread = records.run.thread or ""
        read, told = self._read.get(thread), self._told.get(thread)
        if read is None:
            return
        now = await self._files.stamps(client, read)
        if now == told:
            return
        # Codex compares with what it has said itself, and so would not take our text back.
        briefing = await records.briefing() or Briefing()
        if now != (told or read) or briefing.has_own_agents_md:
            text = await read_text()
            if text is None:
                records.run.emit(Notice(code="agents_md_pending", text=_PENDING))
            else:
                await records.save_briefing(replace(briefing, has_own_agents_md=True))
                await inject_message(client, thread, "user", text)
                await records.save_briefing(replace(briefing, has_own_agents_md=now != read))
        remember(self._told, thread, now, _MAX_THREADS)

    async def message_for(
        self,
        client: CodexClient,
        params: Mapping[str, Any],
        reply: Mapping[str, Any],
        permissions: Permissions,
    ) -> str | None:
        """The text of the files that Codex has found for a thread that it started with `params`.

        It is `None` if one of them cannot be fetched safely.
        """
        with off_record():
            config = await config_of_thread(client, params)
        room = config.get("project_doc_max_bytes") or _MAX_PROJECT_BYTES
        own, of_project = _sources(client, reply)
        try:
            texts = [await _read_file(client, path, _MAX_OWN_BYTES) for path in own]
        except FrameTooLarge:
            return None
        for path in of_project:
            with off_record():
                found = await self._files.read(client, path, room, permissions)
            if found is None:
                return None
            texts.append(found)
            room -= len(found)
        text = _WITHDRAWN
        if body := b"\n\n".join(texts).decode(errors="replace").strip():
            text = f"{_REPLACED}\n\n{body}"
        heading = f"# AGENTS.md instructions for {reply.get('cwd')}"
        return f"{heading}\n\n<INSTRUCTIONS>\n{text}\n</INSTRUCTIONS>"


async def inject_message(client: CodexClient, thread: str | None, role: str, text: str) -> None:
    """Add a message to the thread's history, without starting a turn."""
    message = {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}
    await client.request("thread/inject_items", {"threadId": thread, "items": [message]})


async def _read_file(client: CodexClient, path: str, max_bytes: int) -> bytes:
    try:
        reply = await client.request("fs/readFile", {"path": path})
    except RpcError:
        return b""  # It has gone since, which the next run notices.
    # Four characters hold three bytes. What lies past the limit is never decoded.
    return base64.b64decode(reply["dataBase64"][: (max_bytes // 3 + 1) * 4])[:max_bytes]


@lru_cache(maxsize=64)
def _candidates(cwd: str | None) -> tuple[str, ...]:
    if not cwd:
        return ()
    folder = PurePath(cwd)
    return tuple(str(each / name) for each in (folder, *folder.parents) for name in _NAMES)


def _sources(client: CodexClient, reply: Mapping[str, Any]) -> tuple[list[str], list[str]]:
    """The file in Codex's home, which Codex reads again at every turn, and the project's files."""
    sources = reply.get("instructionSources") or []
    own = [path for path in sources if os.path.dirname(path) == client.server.codex_home]
    return own, [path for path in sources if path not in own]
