"""Decides what a chat is told: the posts for the events of one commit."""

import secrets
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator

from msgspec.json import encode
from msgspec.structs import replace

from harness import events
from harness.events import Answered, Event, ReceiptChanged
from harness.outbox import wording
from harness.queue.message import CANCELLED, STOPPED, SUPERSEDED
from harness.queue.model import Route, State
from harness.store.posts import Content, NewPost, PostKind


def line_of(session: str, route: Route | None) -> str:
    """Names a place in a chat product: the route, whichever message it replies to.

    A route with no `to` names no chat, so there the session stands for one.
    """
    place = replace(route or Route(), reply_to=None)
    if place.to is None:
        return encode((place, session)).decode()
    return encode(place).decode()


def draft(committed: Iterable[Event], forewarned: Container[tuple[str, str]]) -> list[NewPost]:
    """`forewarned` has the sessions and ids of messages that were stopped from their own chat."""
    posts: list[NewPost] = []
    reasons: dict[tuple[str, str, str], int] = {}
    """Where in `posts` a session's line is told of each reason."""
    explained: defaultdict[int, list[str]] = defaultdict(list)
    """The messages that each of those posts is about."""
    for event in committed:
        for post in _posts_for(event, forewarned):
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


def _posts_for(event: Event, forewarned: Container[tuple[str, str]]) -> Iterable[NewPost]:
    match event:
        case events.Reply():
            routes = [*event.routes, *(message.route for message in event.messages)]
            return _to_each_line(event, "reply", event.text, routes, event.messages)
        case events.Notice() if event.code != "forgotten":
            return _to_each_line(event, "notice", event.text, event.routes)
        case events.Attachment():
            return _to_each_line(event, "attachment", wording.of_attachment(event), event.routes)
        case events.ApprovalRequested():
            return _to_each_line(event, "request", wording.of_request(event), [event.route])
        case ReceiptChanged(state=State.HANDLED) if event.reply:
            return _to_its_sender(event, "response", event.reply)
        case ReceiptChanged() if _is_owed_a_reason(event, forewarned):
            return _to_its_sender(event, "unanswered", wording.of_unanswered(event))
    return ()


def _is_owed_a_reason(receipt: ReceiptChanged, forewarned: Container[tuple[str, str]]) -> bool:
    if not receipt.state.final or receipt.state in (State.ANSWERED, State.HANDLED):
        return False
    if receipt.code in (STOPPED.code, SUPERSEDED.code):
        return (receipt.session, receipt.id) not in forewarned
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
