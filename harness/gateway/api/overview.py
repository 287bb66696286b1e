"""The operations across all sessions: search, open requests, load, lanes and draining."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated, Literal

from msgspec import Meta, Struct
from starlette.requests import Request
from starlette.responses import Response

from harness.agent import Harness
from harness.events import ApprovalRequested
from harness.gateway import shapes
from harness.gateway.api.sessions import last_key_before, summary
from harness.gateway.responses import as_json
from harness.gateway.rights import Need, Rights
from harness.gateway.routing import Operation
from harness.gateway.shapes import Input, Name, SessionSummary, TokenCounts
from harness.intake.limits import check_key
from harness.sessions.status import Load
from harness.store.contract import Store
from harness.store.records import USAGE_DAYS, SessionRecord

_KEYS_AT_ONCE = 2000


class Limit(Input):
    limit: Annotated[int, Meta(ge=1, le=1000)] = 100


class Search(Limit):
    text: Annotated[Name, Meta(description="Words that the key must hold, in any case.")] = ""
    state: Annotated[
        Literal["any", "asking", "active", "idle"],
        Meta(description="`asking` has an open request. `active` has any work."),
    ] = "any"


class Days(Input):
    days: Annotated[
        int, Meta(ge=1, le=USAGE_DAYS, description="How many UTC days, with today as the first.")
    ] = 1


class Found(Struct):
    """Those that ask come first, then those that run, those that wait, and the idle."""

    sessions: list[SessionSummary]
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
        """Find sessions by key and state, the active ones first."""
        store = await self._agent._flushed_store()
        words = query.text.casefold().split()
        active = await _active(store, caller, words)
        keys = []
        if query.state == "asking":
            keys = [key for key, record in active.items() if record.approvals]
        elif query.state != "idle":
            keys = list(active)
        found = [summary(await self._agent.status(key)) for key in keys[: query.limit + 1]]
        if query.state in ("any", "idle"):
            async with aclosing(_all_keys(store, caller)) as known:
                async for key in known:
                    if len(found) > query.limit:
                        break
                    if key not in active and _matches(key, words):
                        found.append(SessionSummary(key, "idle", 0, 0))
        return as_json(Found(found[: query.limit], len(found) > query.limit))

    async def list_requests(self, request: Request, caller: Rights, query: Limit) -> Response:
        """List the open approvals and questions of all sessions."""
        active = await _active(await self._agent._flushed_store(), caller, [])
        asking = [key for key, record in active.items() if record.approvals]
        found: list[ApprovalRequested] = []
        for key in asking[: query.limit + 1]:
            found += (await self._agent.status(key)).approvals
        found.sort(key=lambda each: each.at or 0)
        return as_json(OpenRequests(found[: query.limit], len(found) > query.limit))


def _matches(key: str, words: list[str]) -> bool:
    return all(word in key.casefold() for word in words)


async def _active(store: Store, caller: Rights, words: list[str]) -> dict[str, SessionRecord]:
    """The sessions that have work, the most pressing first."""
    records = {}
    for key in await store.sessions_with_work():
        if caller.sees(key) and _matches(key, words):
            records[key] = await store.session(key) or SessionRecord()
    order = sorted(records, key=lambda key: (not records[key].approvals, not records[key].run, key))
    return {key: records[key] for key in order}


async def _all_keys(store: Store, caller: Rights) -> AsyncGenerator[str, None]:
    keys = await store.sessions(last_key_before(caller.prefix), _KEYS_AT_ONCE)
    while keys:
        for key in keys:
            if not caller.sees(key):
                return
            yield key
        keys = await store.sessions(keys[-1], _KEYS_AT_ONCE)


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
