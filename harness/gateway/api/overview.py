"""The operations across all sessions: search, open requests, load, lanes and draining."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated, Literal

import anyio
from msgspec import Meta, Struct
from msgspec.structs import asdict
from starlette.requests import Request
from starlette.responses import Response

from harness.agent import Harness
from harness.events import ApprovalRequested
from harness.gateway import shapes
from harness.gateway.api.sessions import summary
from harness.gateway.responses import as_json
from harness.gateway.rights import Need, Rights
from harness.gateway.routing import Operation
from harness.gateway.shapes import Input, Name, SessionSummary, TokenCounts
from harness.intake.limits import check_key
from harness.sessions.status import Load
from harness.store.contract import Store
from harness.store.records import USAGE_DAYS, Listing, SessionRecord

_LISTINGS_AT_ONCE = 2000


class Limit(Input):
    limit: Annotated[int, Meta(ge=1, le=1000)] = 100


class Search(Limit):
    text: Annotated[Name, Meta(description="Words for the title or key to hold, in any case.")] = ""
    state: Annotated[
        Literal["any", "asking", "active", "idle"],
        Meta(description="`asking` has an open request. `active` has any work."),
    ] = "any"


class Days(Input):
    days: Annotated[
        int, Meta(ge=1, le=USAGE_DAYS, description="How many UTC days, with today as the first.")
    ] = 1


class FoundSession(SessionSummary):
    """`title` is the start of its conversation's first message. `active_at` is a Unix time."""

    title: str | None
    active_at: float | None


class Found(Struct):
    """Those that ask, run, wait and are idle, in that order, and the most recent of each first."""

    sessions: list[FoundSession]
    more: bool


class OpenRequests(Struct):
    """Oldest first. Each expires `timeout_s` after its `at`."""

    requests: list[ApprovalRequested]
    more: bool


class SearchApi:
    """Finds sessions, open requests and totals. It asks the store, so all hosts agree."""

    def __init__(self, agent: Harness) -> None:
        self._agent = agent

    def operations(self) -> list[Operation]:
        return [
            Operation("GET", "/v1/search", self.search_sessions, {200: Found}, needs=Need.READ),
            Operation(
                "GET", "/v1/requests", self.list_requests, {200: OpenRequests}, needs=Need.READ
            ),
            Operation(
                "GET", "/v1/usage", self.get_total_usage, {200: TokenCounts}, needs=Need.READ_ALL
            ),
        ]

    async def get_total_usage(self, request: Request, caller: Rights, query: Days) -> Response:
        """Count the tokens of all sessions, by sender and model."""
        return as_json(TokenCounts(await self._agent.total_usage(days=query.days)))

    async def search_sessions(self, request: Request, caller: Rights, query: Search) -> Response:
        """Find sessions by title, key and state: the active ones, and then the most recent."""
        store = await self._agent._flushed_store()
        words = query.text.casefold().split()
        active = await _active(store, caller)
        listings = await store.listings(list(active))
        listings.sort(key=lambda each: (_rank(active[each.session]), -each.active_at))
        found: list[FoundSession] = []
        for listing in listings:
            if query.state == "idle" or len(found) > query.limit:
                break
            is_wanted = query.state != "asking" or active[listing.session].approvals
            if is_wanted and _matches(listing, words):
                found.append(_row(summary(await self._agent.status(listing.session)), listing))
        if query.state in ("any", "idle"):
            first_page = query.limit + 1 + len(active)
            async with aclosing(_recent(store, caller, first_page)) as recent:
                async for listing in recent:
                    if listing.session not in active and _matches(listing, words):
                        found.append(_row(SessionSummary(listing.session, "idle", 0, 0), listing))
                    if len(found) > query.limit:
                        break
        return as_json(Found(found[: query.limit], len(found) > query.limit))

    async def list_requests(self, request: Request, caller: Rights, query: Limit) -> Response:
        """List the open approvals and questions of all sessions."""
        active = await _active(await self._agent._flushed_store(), caller)
        asking = sorted(key for key, record in active.items() if record.approvals)
        found: list[ApprovalRequested] = []
        for key in asking[: query.limit + 1]:
            found += (await self._agent.status(key)).approvals
        found.sort(key=lambda each: each.at or 0)
        return as_json(OpenRequests(found[: query.limit], len(found) > query.limit))


def _matches(listing: Listing, words: list[str]) -> bool:
    text = f"{listing.session} {listing.title or ''}".casefold()
    return all(word in text for word in words)


def _row(state: SessionSummary, listing: Listing) -> FoundSession:
    return FoundSession(**asdict(state), title=listing.title, active_at=listing.active_at or None)


async def _active(store: Store, caller: Rights) -> dict[str, SessionRecord]:
    """The caller's sessions that have work."""
    keys = filter(caller.sees, await store.sessions_with_work())
    return {key: await store.session(key) or SessionRecord() for key in keys}


def _rank(record: SessionRecord) -> tuple[bool, bool]:
    """Those that ask sort first, and then those that run."""
    return not record.approvals, not record.run


async def _recent(store: Store, caller: Rights, first_page: int) -> AsyncGenerator[Listing, None]:
    """The caller's sessions, the most recent first. Without words to find, one page is enough."""
    after, size = None, first_page
    while True:
        page = await store.recent_sessions(caller.prefix, after, size)
        for listing in page:
            yield listing
        if len(page) < size:
            return
        after, size = page[-1], _LISTINGS_AT_ONCE
        await anyio.lowlevel.checkpoint()  # A store in memory would never yield.


class LoadApi:
    """Reads and limits the work of the whole harness."""

    def __init__(self, agent: Harness) -> None:
        self._agent = agent

    def operations(self) -> list[Operation]:
        return [
            Operation("GET", "/v1/load", self.get_load, {200: Load}, needs=Need.READ_ALL),
            Operation("POST", "/v1/lanes/{lane}/clear", self.clear_lane, {200: shapes.Cleared}),
            Operation("POST", "/v1/drain", self.drain, {200: Load}),
        ]

    async def get_load(self, request: Request) -> Response:
        """Count the runs and the waiting messages of all sessions."""
        return as_json(self._agent.load())

    async def clear_lane(self, request: Request, lane: str) -> Response:
        """Reject the lane's waiting messages. Runs go on."""
        check_key("lane", lane)
        return as_json(shapes.Cleared(await self._agent.clear_lane(lane)))

    async def drain(self, request: Request, body: shapes.Drain) -> Response:
        """Refuse new work until a restart, and wait for the rest. Answers with what is left."""
        await self._agent.drain(body.timeout_s)
        return as_json(self._agent.load())
