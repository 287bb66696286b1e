"""Where the journal meets the outboxes: it has posts added to a batch, and wakes their takers."""

import secrets
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator

from msgspec.json import encode
from msgspec.structs import replace

from harness import events, wording
from harness.errors import MidturnError
from harness.events import Answered, ApprovalResolved, Event, ReceiptChanged
from harness.quarantine import Quarantine
from harness.queue.message import CANCELLED, STOPPED, SUPERSEDED, Kind, Message
from harness.queue.model import Route, State
from harness.store.posts import Content, NewPost, PostKind
from harness.store.records import Batch
from protocol.tasks import Signal


class Dispatch:
    def __init__(self) -> None:
        self.in_use = False
        """Whether an outbox may be registered. Until then, no post is even drafted."""
        self.quarantine = Quarantine()
        self.closed = False
        self.failure: MidturnError | None = None
        self._stopped_in_chat: set[tuple[str, str]] = set()
        self.changes = 0
        """Counts the changes to the outboxes, so that a consumer can tell that it missed none."""
        self.store_was_used = False
        """Whether this host has added or taken posts, so that the store may have given some up."""
        self.changed = Signal()
        self.store_used = Signal()

    def note_stop(self, stopper: Message, stopped: Iterable[Message]) -> None:
        """A chat that sees `stopper` need not be told that it has stopped the chat's messages."""
        if not self.in_use:
            return
        line = line_of(stopper.session, stopper.route)
        for message in stopped:
            if message.kind is not Kind.SUMMARY and line_of(message.session, message.route) == line:
                self._stopped_in_chat.add((message.session, message.id))

    def add_posts(self, batch: Batch) -> None:
        if not self.in_use:
            return
        batch.posts = draft(batch.events, self._stopped_in_chat)
        for event in batch.events:
            if isinstance(event, ApprovalResolved):
                batch.resolved.append(event)
            elif isinstance(event, ReceiptChanged) and event.state.final:
                self._stopped_in_chat.discard((event.session, event.id))

    def committed(self, batch: Batch) -> None:
        if batch.posts:
            self.note_store_use()
        if batch.posts or batch.resolved or batch.forgotten:
            self.wake()

    def note_store_use(self) -> None:
        self.store_was_used = True
        self.store_used.notify()

    def wake(self) -> None:
        self.changes += 1
        self.changed.notify()

    async def wait_for_change(self, since: int) -> None:
        """Read `changes` before looking into the store, so that none falls between the two."""
        await self.changed.until(lambda: self.changes != since)

    def close(self, failure: MidturnError | None) -> None:
        self.closed, self.failure = True, failure
        self.wake()


def line_of(session: str, route: Route | None) -> str:
    """Names a place in a chat product: the route, whichever message it replies to.

    A route with no `to` names no chat, so there the session stands for one.
    """
    place = replace(route or Route(), reply_to=None)
    if place.to is None:
        return encode((place, session)).decode()
    return encode(place).decode()


def draft(committed: Iterable[Event], stopped_in_chat: Container[tuple[str, str]]) -> list[NewPost]:
    """`stopped_in_chat` has the session and id of each message that its own chat has stopped."""
    posts: list[NewPost] = []
    reasons: dict[tuple[str, str, str], int] = {}
    """Where in `posts` a session's line is told of each reason."""
    explained: defaultdict[int, list[str]] = defaultdict(list)
    """The messages that each of those posts is about."""
    for event in committed:
        for post in _posts_for(event, stopped_in_chat):
            if post.content.kind != "unanswered":
                posts.append(post)
                continue
            # The messages of one run get their outcomes in one commit.
            index = reasons.setdefault((event.session, post.line, post.content.text), len(posts))
            if index == len(posts):
                posts.append(post)
            posts[index] = post  # It replies to the latest of them.
            explained[index] += post.content.messages
    for index, messages in explained.items():
        last = posts[index]
        posts[index] = NewPost(replace(last.content, messages=tuple(messages)), last.line)
    return posts


def _posts_for(event: Event, stopped_in_chat: Container[tuple[str, str]]) -> Iterable[NewPost]:
    match event:
        case events.Reply():
            routes = [*event.routes, *(message.route for message in event.messages)]
            return _to_each_line(event, "reply", event.text, routes, event.messages)
        case events.Notice() if event.code not in ("forgotten", "undone"):
            return _to_each_line(event, "notice", event.text, event.routes)
        case events.Attachment():
            return _to_each_line(event, "attachment", wording.of_attachment(event), event.routes)
        case events.ApprovalRequested():
            return _to_each_line(event, "request", wording.of_request(event), [event.route])
        case ReceiptChanged(state=State.HANDLED) if event.reply:
            return _to_its_sender(event, "response", event.reply)
        case ReceiptChanged() if _is_owed_a_reason(event, stopped_in_chat):
            return _to_its_sender(event, "unanswered", wording.of_unanswered(event))
    return ()


def _is_owed_a_reason(receipt: ReceiptChanged, stopped_in_chat: Container[tuple[str, str]]) -> bool:
    if receipt.state not in wording.UNANSWERED:
        return False
    if receipt.code in (STOPPED.code, SUPERSEDED.code):
        return (receipt.session, receipt.id) not in stopped_in_chat
    return receipt.code != CANCELLED.code


def _to_its_sender(receipt: ReceiptChanged, kind: PostKind, text: str) -> Iterator[NewPost]:
    message = Answered(receipt.id, route=receipt.route)
    return _to_each_line(receipt, kind, text, [receipt.route], [message])


def _to_each_line(
    event: Event,
    kind: PostKind,
    text: str,
    routes: Iterable[Route | None],
    messages: Iterable[Answered] = (),
) -> Iterator[NewPost]:
    """Of a line's routes the last is used, so that a post replies to the latest message."""
    session = event.session
    lines: dict[str, Route | None] = {line_of(session, route): route for route in routes if route}
    if not lines:
        lines = {line_of(session, None): None}
    ids: dict[str, list[str]] = {line: [] for line in lines}
    for message in messages:
        if message.route:
            ids[line_of(session, message.route)].append(message.id)
        else:
            # One with no route, such as a subagent's result, is answered where the others are.
            for each in ids.values():
                each.append(message.id)
    for line, route in lines.items():
        content = Content(
            key=secrets.token_hex(16),
            session=session,
            route=route,
            kind=kind,
            text=text,
            event=event,
            messages=tuple(ids[line]),
            at=event.at or 0,
        )
        yield NewPost(content, line)
