"""`ChatConnector`: a bot on any `Platform`."""

import logging
import re
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Literal

import anyio

from harness import Config, ConfigError, Harness, StartupError
from harness.connectors.backlog import Backlog
from harness.connectors.inbox import Access, ChatInbox, Users
from harness.connectors.indicators import IndicatorQueue, Indicators
from harness.connectors.lifecycle import supervise
from harness.connectors.platform import Platform, Unavailable
from harness.connectors.poster import Poster
from harness.connectors.rate_limits import RateLimiter
from harness.connectors.rooms import Rooms, session_key
from harness.connectors.tables import KnownSession, Tables
from protocol.tasks import background

_CONNECT_S = 30
_LAST_POSTS_S = 5

log = logging.getLogger("midturn")


class ChatConnector:
    """Runs a bot on `platform` for the length of `async with connector.open(agent)`.

    `users` maps the platform's user ids to roles, and nobody else is let in. As a list, it lets
    them in with the harness's `default_role`, or with no role if it has none. `rooms` maps rooms'
    ids to profiles. With `groups="all"`, a message in a group needs no mention. With
    `context_from="everyone"`, a thread's earlier messages go in whoever wrote them. A run shows its
    progress every `progress_s`. `name` tells two bots on one platform apart. Of several hosts, one
    runs it at a time.
    """

    def __init__(
        self,
        platform: Platform,
        *,
        users: Users = (),
        rooms: Mapping[str, str] | None = None,
        groups: Literal["addressed", "all"] = "addressed",
        context_from: Literal["users", "everyone"] = "users",
        progress_s: float = 15,
        name: str | None = None,
    ) -> None:
        self.name = name or platform.name
        if not re.fullmatch(r"[\w-]{1,40}", self.name, re.A):
            raise ConfigError(f"name must be up to 40 letters, digits, _ or -: {self.name!r:.60}")
        if groups not in ("addressed", "all"):
            raise ConfigError(f"groups must be addressed or all, not {groups!r:.60}")
        if context_from not in ("users", "everyone"):
            raise ConfigError(f"context_from must be users or everyone, not {context_from!r:.60}")
        if not (isinstance(progress_s, int | float) and progress_s > 0):
            raise ConfigError(f"progress_s must be a number above 0, not {progress_s!r:.60}")
        self._platform = platform
        self._access = Access(users, rooms or {}, platform)
        self._roles: dict[str, str | None] = {}
        """Each user's role, with the default filled in, as it was at the last start or reload."""
        self._groups = groups
        self._context_from = context_from
        self._progress_s = progress_s

    @asynccontextmanager
    async def open(self, agent: Harness) -> AsyncIterator[None]:
        """Connect the bot to the open harness `agent`, for the length of the block.

        Raises `ConfigError` for an unknown role or profile, and `StartupError` if the platform
        refuses the bot. A platform that is down is waited for.
        """
        name = self.name
        self._access.check(name, agent)
        self._roles = self._access.roles_with(agent.default_role)
        if not self._access.roles:
            log.warning("%s: users is empty, so nobody is let in", name)
        # From here on no post is missed, though the platform may not be reached for a while.
        async with agent.outbox(name, channel=name):
            pass
        start = _Startup()
        if agent.load().host:
            await self._check_platform()
            start.tried.set()
        async with background() as tasks:
            tasks.start_soon(supervise, name, partial(self._serve, agent, start))
            await start.tried.wait()
            if start.refusal:
                raise StartupError(f"{name}: {start.refusal}") from start.refusal
            yield
            if start.connection:
                await start.connection.finish()

    def check(self, config: Config) -> None:
        """Raise `ConfigError` unless `reload` can take this connector's table of `config`."""
        self._access_in(config).check(self.name, config)

    def reload(self, agent: Harness, config: Config) -> bool:
        """Take the users and rooms of `config`, once `agent` has its roles and profiles.

        Whoever has lost a role loses the messages and the goals that wait with it. Returns
        whether the rooms have changed, in which case `update_sessions` is due.
        """
        access, new = self._access, self._access_in(config)
        rooms_changed = access.profiles != new.profiles
        before, self._roles = self._roles, new.roles_with(agent.default_role)
        access.adopt(new)
        left: dict[str, list[str | None]] = {user: [] for user in before.keys() - self._roles}
        left |= {user: [role] for user, role in self._roles.items() - before.items()}
        agent.restrict(self.name, left)
        return rooms_changed

    def _access_in(self, config: Config) -> Access:
        section = getattr(config.connectors, self._platform.name)
        return Access(section.users or (), section.rooms or {}, self._platform)

    async def update_sessions(self, agent: Harness) -> None:
        """Give each session its room's profile, which what waits in it would otherwise miss."""
        tables = Tables(agent, self.name)
        rooms = Rooms(agent, self.name, self._platform, tables, self._access.profiles)
        await rooms.load()
        # The table also has the sessions of programs, which keep their profiles.
        for home in {each.place for each in await tables.sessions.values()}:
            wanted, session = rooms.profile(home.room), session_key(self.name, home)
            known = await tables.sessions.get(session)
            if known is None or wanted == known.profile:
                continue
            try:
                await agent.configure(session, profile=wanted)
            except ConfigError as error:
                log.warning("%s: %r keeps its profile for now: %s", self.name, session, error)
            else:
                await tables.sessions.put(KnownSession(home, wanted), session)

    async def _check_platform(self) -> None:
        """A standby host may not run the connector for days, and a bad token must show now."""
        try:
            with anyio.move_on_after(_CONNECT_S):
                async with self._platform.connect():
                    pass
        except StartupError as error:
            raise StartupError(f"{self.name}: {error}") from error
        except Exception as error:
            log.warning("%s: cannot connect just now: %s", self.name, type(error).__name__)

    async def _serve(self, agent: Harness, start: "_Startup") -> None:
        name, platform = self.name, self._platform
        async with agent.duty(f"midturn.connector.{name}"), background() as tasks:
            limiter, tables = RateLimiter(), Tables(agent, name)
            rooms = Rooms(agent, name, platform, tables, self._access.profiles)
            await rooms.load()
            indicator_queue = IndicatorQueue(limiter, platform.sign_gap_s)
            indicators = Indicators(
                name, platform, tables, rooms, indicator_queue, self._progress_s
            )
            poster = Poster(
                agent,
                name,
                platform,
                rooms,
                limiter,
                indicator_queue,
                indicators,
                lambda: self._access.roles,
            )
            backlog = Backlog(agent, name, platform, rooms)
            await backlog.load()
            inbox = ChatInbox(
                agent,
                name,
                platform,
                self._access,
                self._groups,
                tables,
                rooms,
                limiter,
                indicator_queue,
                indicators,
                backlog,
                self._context_from,
            )
            subscribed = anyio.Event()
            tasks.start_soon(supervise, name, partial(indicators.follow, agent, subscribed))
            await subscribed.wait()
            start.connection = _Connection(platform, inbox, poster, indicator_queue, start)
            try:
                await supervise(name, start.connection.run)
            finally:
                start.connection = None


class _Startup:
    """What `open` learns from the task that does the work."""

    def __init__(self) -> None:
        self.tried = anyio.Event()
        self.refusal: StartupError | None = None
        self.connection: _Connection | None = None
        """It is set while this host runs the connector."""


class _Connection:
    """The tasks that need the platform's connection. They restart after it is lost."""

    def __init__(
        self,
        platform: Platform,
        inbox: ChatInbox,
        poster: Poster,
        indicator_queue: IndicatorQueue,
        start: _Startup,
    ) -> None:
        self._platform = platform
        self._inbox = inbox
        self._poster = poster
        self._indicator_queue = indicator_queue
        self._start = start
        self._listening = anyio.CancelScope()

    async def run(self) -> None:
        async with AsyncExitStack() as stack:
            # The scope stays open around the platform's own, and is disarmed once connected.
            connecting = stack.enter_context(anyio.fail_after(_CONNECT_S))
            try:
                self._inbox.own_id = await stack.enter_async_context(self._platform.connect())
            except StartupError as error:
                if self._start.tried.is_set():
                    raise
                self._start.refusal = error
                return
            finally:
                self._start.tried.set()
            connecting.deadline = float("inf")
            log.info("%s: connected as %r", self._inbox.name, self._inbox.own_id)
            tasks = await stack.enter_async_context(background())
            tasks.start_soon(self._indicator_queue.run)
            tasks.start_soon(self._listen)
            await self._poster.run()

    async def finish(self) -> None:
        self._listening.cancel()
        await self._last_posts()

    async def _listen(self) -> None:
        try:
            with anyio.CancelScope() as self._listening:
                await self._inbox.rooms.check_configured()
                async with background() as tasks:
                    tasks.start_soon(self._inbox.work_off_backlog)
                    await self._platform.listen(self._inbox)
                raise Unavailable("the connection has ended")
        except Exception:
            await self._last_posts()
            raise

    async def _last_posts(self) -> None:
        with anyio.move_on_after(_LAST_POSTS_S):
            await self._poster.wait_idle()
