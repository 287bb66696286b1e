"""Hands posts to consumers in other processes, and shows what became of them."""

from typing import Annotated

import anyio
from msgspec import Meta, Struct
from starlette.requests import Request
from starlette.responses import Response

from harness.agent import Harness
from harness.errors import NotAllowed
from harness.gateway.responses import Refusal, as_json
from harness.gateway.rights import Need, Rights
from harness.gateway.routing import MESSAGE, Operation
from harness.gateway.shapes import MAX_WAIT_S, Input, Key, Name, Seq
from harness.gateway.streams import Slots, while_connected
from harness.outbox.outboxes import LEASE_S, LIMIT, LONGEST_HOLD_S, MAX_AGE_S, MAX_LIMIT, Wanted
from harness.store.posts import Backlog, Hold, PostStatus

_OUTBOX = "/v1/outboxes/{name}"
_POST = _OUTBOX + "/posts/{key}"

_Limit = Annotated[int, Meta(ge=1, le=MAX_LIMIT)]


class Fetch(Input):
    """`channel` and `prefix` must be those of the first fetch. `prefix` defaults to the token's."""

    channel: Key | None = None
    prefix: Name | None = None
    lease_s: Annotated[float, Meta(ge=0.001, le=LONGEST_HOLD_S)] = LEASE_S
    max_age_s: Annotated[float, Meta(ge=1)] = MAX_AGE_S
    limit: _Limit = LIMIT


class WaitForPosts(Input):
    wait_s: Annotated[float, Meta(ge=0, le=MAX_WAIT_S)] = 0


class RetryPost(Input):
    lease: Key
    after_s: Annotated[float, Meta(ge=0)]


class GiveUp(Input):
    lease: Key
    reason: str


class Advance(Input):
    lease: Key
    progress: Seq


class PostPage(Input):
    after: Seq = 0
    limit: _Limit = LIMIT


class Fetched(Struct):
    lease: str
    posts: list[PostStatus]


class Posts(Struct):
    posts: list[PostStatus]


class Backlogs(Struct):
    outboxes: list[Backlog]


class OutboxApi:
    """A token reaches the outboxes whose prefix begins with its own. To it, there are no others."""

    def __init__(self, agent: Harness, slots: Slots) -> None:
        self._agent = agent
        self._slots = slots

    def operations(self) -> list[Operation]:
        read, manage, done, posts = Need.READ, Need.MANAGE, {204: None}, {200: Posts}
        return [
            Operation("GET", f"{MESSAGE}/posts", self.get_posts, posts, needs=read),
            Operation("GET", "/v1/outboxes", self.list_outboxes, {200: Backlogs}, needs=read),
            Operation("DELETE", _OUTBOX, self.remove_outbox, done, [404], manage),
            Operation("GET", f"{_OUTBOX}/given-up", self.list_given_up, posts, [404], read),
            Operation("POST", f"{_OUTBOX}/fetch", self.fetch, {200: Fetched}, [404, 429], manage),
            Operation("POST", f"{_POST}/ack", self.ack_post, done, [404], manage),
            Operation("POST", f"{_POST}/retry", self.retry_post, done, [404, 409], manage),
            Operation("POST", f"{_POST}/give-up", self.give_up_post, done, [404, 409], manage),
            Operation("POST", f"{_POST}/advance", self.advance_post, done, [404, 409], manage),
            Operation("POST", f"{_POST}/resend", self.resend, {200: PostStatus}, [404], manage),
        ]

    async def get_posts(self, request: Request, session: str, message_id: str) -> Response:
        """See what became of a message's posts, in each outbox."""
        return as_json(Posts(await self._agent.posts(session, message_id)))

    async def list_outboxes(self, request: Request, caller: Rights) -> Response:
        """List the outboxes, with their backlogs."""
        backlogs = await self._agent.outboxes.backlogs()
        return as_json(Backlogs([each for each in backlogs if caller.sees(each.prefix)]))

    async def remove_outbox(self, request: Request, caller: Rights, name: str) -> Response:
        """Delete an outbox with all its posts."""
        await self._require(caller, name)
        await self._agent.outboxes.remove(name)
        return Response(status_code=204)

    async def list_given_up(
        self, request: Request, caller: Rights, name: str, query: PostPage
    ) -> Response:
        """List what did not go out. The next page is `after` the last `number`."""
        await self._require(caller, name)
        posts = await self._agent.outboxes.given_up(name, after=query.after, limit=query.limit)
        return as_json(Posts(posts))

    async def fetch(
        self, request: Request, caller: Rights, name: str, query: WaitForPosts, body: Fetch
    ) -> Response:
        """Lease the next post of each route. The first fetch makes the outbox."""
        prefix = body.prefix
        if prefix is None:
            prefix = caller.prefix
        caller.require_session(prefix)
        # Or it could take a name that a connector needs, and learn which names are in use.
        may_make_it = not caller.prefix or name.startswith(f"{caller.name}.")
        if not (may_make_it or await self._reaches(caller, name)):
            raise NotAllowed(f"this token's outboxes have names that begin with {caller.name}.")
        wanted = Wanted(name, body.channel, body.lease_s, body.max_age_s, body.limit, prefix)
        await self._agent.outboxes.register(wanted)
        taken = None
        with self._slots.hold():
            async with while_connected(request.receive):
                taken = await self._agent.outboxes.take(wanted, anyio.current_time() + query.wait_s)
        # During the wait, the name may have gone to an outbox with another prefix.
        if taken is None or not all(caller.sees(post.session) for post in taken[1]):
            raise Refusal("not_found", "the outbox has been removed")
        return as_json(Fetched(*taken))

    async def ack_post(self, request: Request, caller: Rights, name: str, key: str) -> Response:
        """Say that a post has gone out. It needs no lease, and can be repeated."""
        await self._require(caller, name)
        if not await self._agent.outboxes.ack(name, key):
            raise _no_post(key)
        return Response(status_code=204)

    async def retry_post(
        self, request: Request, caller: Rights, name: str, key: str, body: RetryPost
    ) -> Response:
        """Have a post come again later. Its route waits until then."""
        await self._require(caller, name)
        return _held(await self._agent.outboxes.retry(Hold(name, key, body.lease), body.after_s))

    async def give_up_post(
        self, request: Request, caller: Rights, name: str, key: str, body: GiveUp
    ) -> Response:
        """Say why a post cannot go out. Its route goes on."""
        await self._require(caller, name)
        return _held(await self._agent.outboxes.give_up(Hold(name, key, body.lease), body.reason))

    async def advance_post(
        self, request: Request, caller: Rights, name: str, key: str, body: Advance
    ) -> Response:
        """Note how many parts of a post have gone out, and renew its lease."""
        await self._require(caller, name)
        return _held(await self._agent.outboxes.advance(Hold(name, key, body.lease), body.progress))

    async def resend(self, request: Request, caller: Rights, name: str, key: str) -> Response:
        """Let a given-up post wait again. The answer's `state` says whether it does."""
        await self._require(caller, name)
        status = await self._agent.outboxes.resend(name, key)
        if status is None:
            raise _no_post(key)
        return as_json(status)

    async def _reaches(self, caller: Rights, name: str) -> bool:
        scope = (await self._agent.outboxes.scopes()).get(name)
        return scope is not None and caller.sees(scope.prefix)

    async def _require(self, caller: Rights, name: str) -> None:
        if not await self._reaches(caller, name):
            raise Refusal("not_found", f"there is no outbox {name!r:.60}")


def _no_post(key: str) -> Refusal:
    return Refusal("not_found", f"this outbox has no post {key!r:.60}")


def _held(done: bool) -> Response:
    if not done:
        raise Refusal("lease_lost", "that lease does not hold that post any more; leave it alone")
    return Response(status_code=204)
