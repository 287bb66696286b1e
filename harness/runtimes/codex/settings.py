"""Gives every thread today's settings: those that a new thread would get, under its run's setup.

Invariants:

- Codex restores a thread's stored settings unless a resume names others. What is unset depends on
  its files, its version and the project's trust, so we never work that out: a throwaway thread
  shows it, and a resume names all that it showed.
- Settings are put on the thread, never on a turn, because Codex starts turns of its own.
- Codex may ignore a resume's settings without a word, so its reply is checked. A thread whose
  permissions are not today's gets no input.
"""

import hashlib
import logging
from collections import OrderedDict
from contextlib import suppress
from typing import Any

import anyio
import msgspec

from harness.events import Notice
from harness.runtimes.codex import history
from harness.runtimes.codex.config_files import Unwatched
from harness.runtimes.codex.in_force import InForce, read_in_force
from harness.runtimes.codex.options import NO_SETUP, ThreadOptions
from harness.runtimes.codex.server import Basis, Link, Unavailable
from harness.runtimes.codex.tracking.endings import ONE_PROVIDER
from harness.runtimes.codex.tracking.recent import remember
from harness.runtimes.codex.tracking.stored import Resumed
from harness.runtimes.codex.tracking.usage import UsageCounter
from harness.runtimes.contract import Run
from harness.runtimes.setup import Setup
from protocol import InvalidRequest, RpcError

_MAX_KNOWN = 4096
"""Sets of options whose settings are remembered, at about a kilobyte each."""

log = logging.getLogger("midturn.codex")


class ProviderChanged(Exception):
    """The thread belongs to another model provider than today's, and no resume can change that."""


class Settings:
    def __init__(
        self,
        options: ThreadOptions,
        config: Unwatched,
        usage: UsageCounter,
        *,
        can_ask: bool,
        on_cassette: bool,
    ) -> None:
        """Without `can_ask`, today's settings are unknown, and only the host's are given."""
        self.options = options
        self._config = config
        self._usage = usage
        self._can_ask = can_ask
        self._on_cassette = on_cassette
        self._asking = anyio.Lock()
        self._asked: Link | None = None
        self._known: OrderedDict[bytes, InForce] = OrderedDict()

    async def start(self, link: Link, setup: Setup) -> str:
        """Start a thread, and return its id."""
        basis = await self._basis(link, setup)
        params, tools = self.options.given(setup), self.options.tools_for(setup)
        if tools:
            params["dynamicTools"] = tools
        reply = await link.client.request("thread/start", params)
        thread, found = read_in_force("thread/start", reply)
        await _refuse_if_wider(link, thread, found, setup)
        if setup != NO_SETUP and not self._on_cassette:
            # This saves a throwaway thread, or not, by the order in which the sessions come.
            remember(self._known_on(link), self._key(basis), found, _MAX_KNOWN)
        self._accept(link, thread, basis, found)
        return thread

    async def hold_for(self, link: Link, thread: str, setup: Setup) -> bool:
        """Whether the thread was loaded under this setup, and under today's configuration."""
        return link.loaded_under.get(thread) == await self._basis(link, setup)

    async def resume(self, link: Link, thread: str, setup: Setup, *, with_turn: bool) -> Resumed:
        """Codex takes the settings only if the thread is idle, and nobody is subscribed to it."""
        basis, today = await self._today(link, setup)
        options = self.options.given(setup)
        # Naming more would make a remote Codex load the thread afresh, which ends its commands.
        if link.loaded_under.pop(thread, None) != basis:
            options = self._in_full(today, setup)
        try:
            resumed, found = await history.resume(link.client, thread, options, with_turn=with_turn)
        except RpcError as error:
            if _refuses_provider(error, today.model_provider):
                raise Unavailable(f"{error} {ONE_PROVIDER}") from error  # A copy would not help.
            if blames_provider(error):
                raise ProviderChanged from error
            raise
        self._usage.uses_model(thread, found.model)
        resumed.has_other_permissions = found.permissions() != today.permissions()
        still_loaded = resumed.thread.status.type in ("active", "systemError")
        if not found.differences(today) and not (still_loaded and "modelProvider" in options):
            self._accept(link, thread, basis, found)
        return resumed

    async def enforce(self, link: Link, run: Run) -> None:
        """Bring an idle thread that a resume has left as it was up to date, or raise."""
        thread = run.thread
        assert thread
        if thread in link.loaded_under:
            return
        basis, today = await self._today(link, run.setup)
        await unsubscribe(link, thread)
        resumed, found = await history.resume(
            link.client, thread, self._in_full(today, run.setup), with_turn=False
        )
        if resumed.thread.status.type == "systemError":
            # Codex does not load a thread afresh while its last turn is a failed one.
            await self.move_to_copy(link, run)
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
        self._accept(link, thread, basis, found)

    async def change_provider(self, link: Link, run: Run) -> None:
        """Move the session to a copy of its thread, on today's provider."""
        today = await self._fork(link, run)
        text = f"The model provider is now {today.model_provider}. The conversation goes on there."
        ids = {"session": run.session, "run": run.id}
        log.warning("session %r moved to a new provider in run %s", run.session, run.id, extra=ids)
        run.emit(Notice(code="provider_changed", text=text))

    async def move_to_copy(self, link: Link, run: Run) -> None:
        """For a thread that is loaded, and cannot be put right."""
        thread = run.thread
        assert thread
        await self._fork(link, run)
        await unsubscribe(link, thread)

    async def copy(self, link: Link, thread: str, before: str | None, setup: Setup) -> str:
        """A copy for another session, without the goal. Its first run checks its settings."""
        _, today = await self._today(link, setup)
        params = {"threadId": thread, "excludeTurns": True} | self._in_full(today, setup)
        if before:
            params["beforeTurnId"] = before
        return read_in_force("thread/fork", await link.client.request("thread/fork", params))[0]

    async def _fork(self, link: Link, run: Run) -> InForce:
        basis, today = await self._today(link, run.setup)
        params = {"threadId": run.thread, "excludeTurns": True, "deferGoalContinuation": True}
        reply = await link.client.request("thread/fork", params | self._in_full(today, run.setup))
        copy, found = read_in_force("thread/fork", reply)
        if found.permissions() != today.permissions():
            await unsubscribe(link, copy)
            raise Unavailable(f"it keeps its old {', '.join(found.differences(today))}")
        self._accept(link, copy, basis, found)
        await run.bind(copy)
        return today

    def _accept(self, link: Link, thread: str, basis: Basis, found: InForce) -> None:
        link.loaded_under[thread] = basis
        self._usage.uses_model(thread, found.model)

    async def _basis(self, link: Link, setup: Setup) -> Basis:
        return Basis(await self._config.stamp(link.client, setup.cwd), setup)

    async def _today(self, link: Link, setup: Setup) -> tuple[Basis, InForce]:
        async with self._asking:
            basis = await self._basis(link, setup)
            if not self._can_ask:
                return basis, InForce()
            known, key = self._known_on(link), self._key(basis)
            today = known.get(key)
            if today is None:
                params = self.options.given(setup) | {"ephemeral": True}
                reply = await link.client.request("thread/start", params)
                throwaway, today = read_in_force("thread/start", reply)
                await _refuse_if_wider(link, throwaway, today, setup)
                await unsubscribe(link, throwaway)
            remember(known, key, today, _MAX_KNOWN)
            return basis, today

    def _known_on(self, link: Link) -> OrderedDict[bytes, InForce]:
        if link is not self._asked:
            self._asked, self._known = link, OrderedDict()
        return self._known

    def _key(self, basis: Basis) -> bytes:
        try:
            text = msgspec.json.encode([basis.stamp, self.options.given(basis.setup)])
        except (TypeError, UnicodeError) as error:
            raise InvalidRequest(f"the thread's settings cannot be sent: {error}") from error
        return hashlib.sha256(text).digest()

    def _in_full(self, today: InForce, setup: Setup) -> dict[str, Any]:
        options = today.as_overrides() | self.options.given(setup)
        if "sandbox" in options:
            options.pop("permissions", None)  # Codex takes only one of the two.
        return options


async def _refuse_if_wider(link: Link, new_thread: str, found: InForce, setup: Setup) -> None:
    """An administrator's requirements can replace what was asked for."""
    unmet = found.unmet(setup)
    if unmet:
        await unsubscribe(link, new_thread)
        raise Unavailable(f"its configuration does not allow {unmet}")


async def unsubscribe(link: Link, thread: str) -> None:
    link.loaded_under.pop(thread, None)
    with suppress(RpcError):  # If it mattered, the next resume's reply shows it.
        await link.client.request("thread/unsubscribe", {"threadId": thread})


def _refuses_provider(error: RpcError, wanted: str | None) -> bool:
    if not isinstance(error.data, dict) or error.data.get("type") != "modelProviderMismatch":
        return False
    return bool(error.data.get("modelProvider") == wanted)


def blames_provider(error: RpcError) -> bool:
    """Only some of these refusals have a code."""
    signs = ("modelProviderNotConfigured", "modelProviderMismatch", "thread's model provider")
    return any(sign in f"{error.message} {error.data}" for sign in signs)
