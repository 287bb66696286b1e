"""Gives every thread today's settings, which are those that a new thread would get.

Invariants:

- Codex restores a thread's stored settings unless a resume names others. What is unset depends on
  its files, its version and the project's trust, so we never work that out: a throwaway thread
  shows it, and a resume names all that it showed.
- Settings are put on the thread, never on a turn, because Codex starts turns of its own.
- Codex may ignore a resume's settings without a word, so its reply is checked. A thread whose
  permissions are not today's gets no input.
"""

import logging
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import anyio

from harness.events import Notice
from harness.runtimes.codex import history
from harness.runtimes.codex.config_files import Stamp, Unwatched
from harness.runtimes.codex.in_force import InForce, read_in_force
from harness.runtimes.codex.server import Link, Unavailable
from harness.runtimes.codex.tracking.stored import Resumed
from harness.runtimes.contract import Run
from protocol import RpcError

log = logging.getLogger("midturn.codex")


class ProviderChanged(Exception):
    """The thread belongs to another model provider than today's, and no resume can change that."""


@dataclass
class ThreadOptions:
    """What the host asked for. A setting that is `None` is left to Codex."""

    settings: dict[str, Any]
    config: dict[str, Any]
    tools: list[dict[str, Any]]

    def given(self) -> dict[str, Any]:
        options = {**self.settings, "config": self.config or None}
        return {name: value for name, value in options.items() if value is not None}


class Settings:
    def __init__(self, options: ThreadOptions, config: Unwatched, *, can_ask: bool) -> None:
        """Without `can_ask`, today's settings are unknown, and only the host's are given."""
        self._options = options
        self._config = config
        self._can_ask = can_ask
        self._asking = anyio.Lock()
        self._known: tuple[Link, Stamp, InForce] | None = None

    async def start(self, link: Link) -> str:
        """Start a thread, and return its id."""
        stamp = await self._config.stamp(link.client)
        tools = self._options.tools or None
        thread = await link.client.start_thread(**self._options.given(), dynamicTools=tools)
        link.loaded_under[thread.id] = stamp
        return thread.id

    async def hold_for(self, link: Link, thread: str) -> bool:
        """Whether the configuration is still the one that the thread was loaded under."""
        return link.loaded_under.get(thread) == await self._config.stamp(link.client)

    async def resume(self, link: Link, thread: str, *, with_turn: bool) -> Resumed:
        """Codex takes the settings only if the thread is idle, and nobody is subscribed to it."""
        stamp, today = await self._today(link)
        options = self._options.given()
        # Naming more would make a remote Codex load the thread afresh, which ends its commands.
        if link.loaded_under.pop(thread, None) != stamp:
            options = self._in_full(today)
        try:
            resumed, found = await history.resume(link.client, thread, options, with_turn=with_turn)
        except RpcError as error:
            if _blames_provider(error):
                raise ProviderChanged from error
            raise
        still_loaded = resumed.thread.status.type in ("active", "systemError")
        if not found.differences(today) and not (still_loaded and "modelProvider" in options):
            link.loaded_under[thread] = stamp
        return resumed

    async def enforce(self, link: Link, run: Run) -> None:
        """Bring an idle thread that a resume has left as it was up to date, or raise."""
        thread = run.thread
        assert thread
        if thread in link.loaded_under:
            return
        stamp, today = await self._today(link)
        await unsubscribe(link, thread)
        resumed, found = await history.resume(
            link.client, thread, self._in_full(today), with_turn=False
        )
        if resumed.thread.status.type == "systemError":
            # Codex does not load a thread afresh while its last turn is a failed one.
            await self._fork(link, run)
            await unsubscribe(link, thread)
            return
        if found.permissions() != today.permissions():
            await unsubscribe(link, thread)
            raise Unavailable(
                f"it keeps its old {', '.join(found.differences(today))}, as it does while another "
                "client has the thread open. Close it there, or start afresh with /new"
            )
        if found.differences(today):
            kept = ", ".join(found.differences(today))
            ids = {"session": run.session, "run": run.id}
            log.warning(
                "session %r keeps its old %s in run %s", run.session, kept, run.id, extra=ids
            )
        link.loaded_under[thread] = stamp

    async def change_provider(self, link: Link, run: Run) -> None:
        """Move the session to a copy of its thread, on today's provider."""
        today = await self._fork(link, run)
        text = f"The model provider is now {today.model_provider}. The conversation goes on there."
        ids = {"session": run.session, "run": run.id}
        log.warning("session %r moved to a new provider in run %s", run.session, run.id, extra=ids)
        run.emit(Notice(code="provider_changed", text=text))

    async def _fork(self, link: Link, run: Run) -> InForce:
        stamp, today = await self._today(link)
        params = {"threadId": run.thread, "excludeTurns": True, "deferGoalContinuation": True}
        reply = await link.client.request("thread/fork", params | self._in_full(today))
        copy, found = read_in_force("thread/fork", reply)
        if found.permissions() != today.permissions():
            await unsubscribe(link, copy)
            raise Unavailable(f"it keeps its old {', '.join(found.differences(today))}")
        link.loaded_under[copy] = stamp
        await run.bind(copy)
        return today

    async def _today(self, link: Link) -> tuple[Stamp, InForce]:
        async with self._asking:
            stamp = await self._config.stamp(link.client)
            if not self._can_ask:
                return stamp, InForce()
            if self._known is None or self._known[:2] != (link, stamp):
                params = self._options.given() | {"ephemeral": True}
                reply = await link.client.request("thread/start", params)
                throwaway, today = read_in_force("thread/start", reply)
                self._known = link, stamp, today
                await unsubscribe(link, throwaway)
            return self._known[1:]

    def _in_full(self, today: InForce) -> dict[str, Any]:
        options = today.as_overrides() | self._options.given()
        if "sandbox" in options:
            options.pop("permissions", None)  # Codex takes only one of the two.
        return options


async def unsubscribe(link: Link, thread: str) -> None:
    link.loaded_under.pop(thread, None)
    with suppress(RpcError):  # If it mattered, the next resume's reply shows it.
        await link.client.request("thread/unsubscribe", {"threadId": thread})


def _blames_provider(error: RpcError) -> bool:
    """Only some of these refusals have a code."""
    signs = ("modelProviderNotConfigured", "modelProviderMismatch", "thread's model provider")
    return any(sign in f"{error.message} {error.data}" for sign in signs)
