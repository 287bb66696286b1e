"""What the outbox needs of a store. tests/store/test_posts.py holds every store to it.

A post is written by `Store.commit`, with its event, once for each outbox that takes it. It then
waits in a line, of which only the head is ever handed out. Leases and pauses are kept in the store
and timed by its clock, so consumers on several hosts can share an outbox. No call reads the posts
that have gone out, except to look one up by its key or its message.
"""

from enum import StrEnum
from typing import Literal, Protocol, TypeAlias

from msgspec import Struct

from harness.events import Event
from harness.queue.model import Route

MAX_OUTBOXES = 100
"""For each owner: see `owner_of`."""
MAX_WAITING = 10_000
MAX_WAITING_IN_LINE = 1_000
"""Lower, so that one blocked chat cannot fill its outbox."""
HEAD_START_S = 60.0
"""A post's first try goes before other lines' retries, unless they are overdue by this much."""

SUSPECT = 2
"""A post that two holders in a row have abandoned may be what brought their hosts down."""
ON_TRIAL = 3
"""Stored in advance, in place of `SUSPECT`, while such a post is tried alone."""

OUTBOX_FULL = "the outbox was full"
LINE_FULL = "too many posts were waiting for its route"
TOO_OLD = "it had waited too long"


def no_longer_open(outcome: str) -> str:
    return f"the request was no longer open: {outcome}"


PostKind: TypeAlias = Literal["reply", "response", "notice", "request", "attachment", "unanswered"]


class PostState(StrEnum):
    WAITING = "waiting"
    POSTED = "posted"
    GIVEN_UP = "given_up"


class Content(Struct, frozen=True, kw_only=True):
    """What a post says, and to whom. It is stored, so fields are only ever added."""

    key: str
    session: str
    route: Route | None
    kind: PostKind
    text: str
    event: Event
    messages: tuple[str, ...]
    at: float


class NewPost(Struct, frozen=True):
    content: Content
    line: str
    """Posts with the same one go out in order."""


class PostStatus(Content, frozen=True, kw_only=True):
    """A post, and what has become of it in one outbox."""

    outbox: str
    number: int
    """Pages of posts are in its order."""
    state: PostState
    reason: str | None
    """Why it was given up."""
    tries: int
    """How often it has been handed out."""
    progress: int


class Scope(Struct, frozen=True):
    """Which posts an outbox takes. It never changes, so it is true of all that the outbox holds."""

    channel: str | None = None
    """Only those whose route has this one."""
    prefix: str = ""
    """Only those whose session begins with this."""

    def takes(self, post: Content) -> bool:
        channel = (post.route or Route()).channel
        return self.channel in (None, channel) and post.session.startswith(self.prefix)


def owner_of(outbox: str, scope: Scope) -> str:
    """Whose quota of names an outbox counts toward. The host's is the empty string.

    A token with a prefix can only make outboxes that have a prefix and are named `TOKEN.NAME`.
    """
    owner, dot, _ = outbox.partition(".")
    if dot and scope.prefix:
        return owner
    return ""


class GivenUpCount(Struct, frozen=True):
    """Posts that the store gave up by itself, because of a bound or their age."""

    outbox: str
    reason: str
    count: int


class Backlog(Struct, frozen=True):
    """How one outbox stands."""

    name: str
    channel: str | None
    prefix: str
    waiting: int
    given_up: int
    oldest_at: float | None
    """The Unix time since which its oldest post has waited."""


class Terms(Struct, frozen=True):
    """On which posts are handed out."""

    lease: str
    """Random. With a post's key, it proves that the post is still this taker's."""
    lease_s: float
    limit: int
    max_age_s: float
    unix_time: float
    retries: bool = True
    """If False, lines whose head has been handed out before are left alone."""


class Taken(Struct, frozen=True):
    posts: list[PostStatus]
    """As they stood before this try."""
    next_in_s: float
    """When to look again: at the end of the next lease or pause, or never if nothing waits."""


class Hold(Struct, frozen=True):
    outbox: str
    key: str
    lease: str


class PostStore(Protocol):
    """A call with a `Hold` returns False, and does nothing, if the post has been settled, put back
    or handed out again since. A lease that has merely run out still holds."""

    async def register(self, outbox: str, scope: Scope) -> Scope | None:
        """Every later commit writes the posts in its scope for it.

        One that finds its line full is written as given up. In a full outbox, the last post of the
        longest line is given up, which may be the new one: blocked lines cannot crowd out the rest.
        An `approval.resolved` event gives up its request's waiting posts; one that is out, only if
        it comes back.
        Returns the scope that the name was first given, or `None` if its owner has `MAX_OUTBOXES`.
        """

    async def remove(self, outbox: str) -> bool:
        """With its posts. False if there is none of that name."""

    async def scopes(self) -> dict[str, Scope]: ...

    async def any_registered(self) -> bool:
        """Asked once, at the start. So a store in which other hosts can register says True."""

    async def take(self, outbox: str, terms: Terms) -> Taken | None:
        """Lease the heads of the lines that are ready, those that have been so longest first.

        A head that has never been handed out counts as ready `HEAD_START_S` earlier.
        A head that is older than `max_age_s`, by `unix_time` or by the store's clock, is given up
        instead. It takes one page: see `PAGE_BYTES`. `None` if there is no such outbox.
        """

    async def ack(self, outbox: str, key: str) -> bool:
        """It has gone out, which is true whoever holds it. False if there is no such post."""

    async def put_back(self, hold: Hold, after_s: float) -> bool: ...

    async def give_up(self, hold: Hold, reason: str) -> bool: ...

    async def advance(self, hold: Hold, progress: int) -> bool:
        """It also renews the lease."""

    async def abandoned(self, hold: Hold) -> int:
        """How many holders in a row have neither settled it nor put it back. 0 if it is not held.

        `take` counts no further than `SUSPECT`, since only a trial can tell who is to blame.
        """

    async def set_abandoned(self, hold: Hold, count: int) -> bool:
        """It also renews the lease."""

    async def resend(self, outbox: str, key: str, unix_time: float) -> PostStatus | None:
        """A given-up post joins the end of its line, with no age and no tries, but its progress.

        It stays given up if there is no room, or if it is for a request that is no longer open.
        """

    async def of_message(self, session: str, message_id: str) -> list[PostStatus]: ...

    async def given_up(self, outbox: str, after: int, limit: int) -> list[PostStatus]:
        """Those with `number > after`."""

    async def backlogs(self) -> list[Backlog]: ...

    async def take_given_up_counts(self) -> list[GivenUpCount]:
        """The counts since the last call on any host. Each post is counted in one answer only."""
