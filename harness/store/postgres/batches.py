"""Turns a batch into the arguments of `midturn.save`, in version_2/2_conversations.sql."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeAlias

from msgspec.json import encode
from msgspec.structs import replace

from harness.errors import StoreError
from harness.events import ApprovalRequested, ApprovalResolved, Attachment, Event, Usage
from harness.queue.message import images_are_in_memory
from harness.store import posts
from harness.store.encoding import (
    MOST_TOKENS,
    encode_body,
    encode_event,
    encode_failed,
    encode_progress,
)
from harness.store.postgres.columns import as_json, in_json, key, key_in_json
from harness.store.posts import NewPost
from harness.store.records import (
    Batch,
    Forgotten,
    HeldThread,
    HistoryChange,
    MessageChange,
    alias_of,
    day_of,
    payer_of,
)

_Row: TypeAlias = dict[str, object]


class _Places:
    """Names an event as `midturn.seq_of` reads it."""

    def __init__(self, events: list[Event]) -> None:
        self._places = {id(event): place for place, event in enumerate(events, 1)}

    def seq(self, event: Event) -> int | None:
        if id(event) in self._places:
            return -self._places[id(event)]
        return event.seq


def arguments(batch: Batch) -> list[str | None]:
    places, bounds = _Places(batch.events), None
    if batch.posts:
        bounds = post_bounds()
    with _storable():
        return [
            as_json([_forgotten(each) for each in batch.forgotten]),
            as_json([_event(event, place) for place, event in enumerate(batch.events, 1)]),
            as_json([_usage(event) for event in batch.events if isinstance(event, Usage)]),
            as_json([_post(post, places) for post in batch.posts]),
            bounds,
            as_json([_resolved(event) for event in batch.resolved]),
            as_json([_history(change, places) for change in batch.history]),
            as_json(_copies(batch)),
            as_json([_message(*key, change, places) for key, change in batch.messages.items()]),
            as_json(_sessions(batch) + _activity(batch)),
            as_json(_attachments(batch)),
            as_json(_transcripts(batch)),
        ]


def bodies_with_images(batch: Batch) -> tuple[list[bytes] | None, ...]:
    """For `midturn.fill_bodies`: their sessions, their ids and the bodies."""
    sessions, ids, bodies = [], [], []
    with _storable():
        for (session, message_id), change in batch.messages.items():
            if change.entry.outcome or not change.entry.message.images:
                continue
            body = encode_body(change)
            if body:
                sessions.append(session.encode())
                ids.append(key(message_id))
                bodies.append(body)
    return sessions or None, ids or None, bodies or None


def touched(batch: Batch) -> str | None:
    with _storable():
        return as_json([{"key": in_json(session)} for session in batch.touched()])


def number_events(batch: Batch, base: int) -> None:
    for seq, event in enumerate(batch.events, base + 1):
        event.seq = seq


def post_bounds() -> str | None:
    return as_json(
        {
            "in_outbox": posts.MAX_WAITING,
            "outbox_full": in_json(posts.OUTBOX_FULL),
            "in_line": posts.MAX_WAITING_IN_LINE,
            "line_full": in_json(posts.LINE_FULL),
        }
    )


@contextmanager
def _storable() -> Iterator[None]:
    try:
        yield
    except (UnicodeEncodeError, OverflowError) as error:
        raise StoreError(f"the database cannot take the call: {error}") from error


def _event(event: Event, place: int) -> _Row:
    return {"place": place, "session": in_json(event.session), "data": in_json(encode_event(event))}


def _usage(event: Usage) -> _Row:
    sender, model = event.sender or "", event.model or ""
    payer = alias_of(payer_of(sender))
    row: _Row = {
        "session": in_json(event.session),
        "spender": key_in_json(encode((sender, model)).decode()),
        "sender": in_json(sender),
        "model": in_json(model),
        "day": day_of(event.at or 0),
        "payer_and_model": key_in_json(encode((payer, alias_of(model))).decode()),
        "payer": in_json(payer),
        "model_alias": in_json(alias_of(model)),
    }
    counts = event.input_tokens, event.cached_input_tokens, event.output_tokens
    for column, count in zip(("input", "cached", "output"), counts, strict=True):
        row[column] = min(max(count, 0), MOST_TOKENS)
    return row


def _post(post: NewPost, places: _Places) -> _Row:
    content, event = post.content, post.content.event
    row: _Row = {
        "key": key_in_json(content.key),
        "session": in_json(content.session),
        "line": key_in_json(post.line),
        "messages": [key_in_json(message_id) for message_id in content.messages],
        "seq": places.seq(event) or 0,
        "at": content.at,
        "content": in_json(encode(content)),
    }
    if content.route:
        row["channel"] = in_json(content.route.channel)
    if isinstance(event, ApprovalRequested):
        row["request"] = key_in_json(event.request_id)
    if isinstance(event, Attachment):
        row["attachment"] = key_in_json(event.id)
    return row


def _resolved(event: ApprovalResolved) -> _Row:
    return {
        "session": in_json(event.session),
        "request": key_in_json(event.request_id),
        "reason": in_json(posts.no_longer_open(event.outcome)),
    }


def _history(change: HistoryChange, places: _Places) -> _Row:
    row: _Row = {
        "session": in_json(change.event.session),
        "seq": places.seq(change.event) or 0,
        "id": key_in_json(change.item.id),
        "run": in_json(change.item.run),
        "mark": in_json(change.mark),
        "item": in_json(encode(replace(change.item, at=change.event.at or 0))),
    }
    if change.failed:
        row["failed"] = in_json(encode_failed(change))
    return row


def _copies(batch: Batch) -> list[_Row]:
    return [
        {
            "source": in_json(copy.source),
            "target": in_json(copy.to),
            "run": in_json(copy.before_run),
        }
        for copy in batch.history_copies
    ]


def _message(session: str, message_id: str, change: MessageChange, places: _Places) -> _Row:
    row: _Row = {"session": in_json(session), "id": key_in_json(message_id)}
    if change.receipt:
        row["receipt"] = in_json(encode_event(change.receipt))
        row["receipt_seq"] = places.seq(change.receipt)
    if change.entry.outcome:
        return row
    row["progress"] = in_json(encode_progress(change.entry))
    if change.is_new and images_are_in_memory(change.entry.message.images):
        row["body"] = in_json(b"")  # See `bodies_with_images`.
    elif change.is_new:
        row["body"] = in_json(encode_body(change))
    if change.is_new and change.arrival:
        row["seq"], row["at"] = places.seq(change.arrival), change.arrival.at
    return row


def _sessions(batch: Batch) -> list[_Row]:
    threads: dict[str, list[_Row]] = {}
    for session, held in batch.threads:
        threads.setdefault(session, []).append(_thread(held))
    return [
        {
            "session": in_json(session),
            "record": in_json(encode(record)),
            "thread": key_in_json(record.thread),
            "busy": record.busy,
            "threads": threads.get(session),
        }
        for session, record in batch.sessions.items()
    ]


def _activity(batch: Batch) -> list[_Row]:
    """These share an argument with the sessions' records, and are the rows that have none."""
    return [
        {
            "session": in_json(session),
            "at": activity.at,
            "drops_title": activity.drops_title,
            "title": in_json(activity.title),
        }
        for session, activity in batch.activity.items()
    ]


def _thread(held: HeldThread) -> _Row:
    thread = held.thread
    return {"key": key_in_json(thread), "thread": in_json(thread), "held_by": in_json(held.held_by)}


def _forgotten(forgotten: Forgotten) -> _Row:
    return {
        "session": in_json(forgotten.session),
        "in_deltas": in_json(b",%s," % encode(forgotten.session)),
        "folder": forgotten.folder,
        "at": forgotten.at,
        "threads": [_thread(held) for held in forgotten.threads],
    }


def _attachments(batch: Batch) -> list[_Row]:
    return [
        {"session": in_json(session), "id": key_in_json(attachment_id), "data": in_json(data)}
        for (session, attachment_id), data in batch.attachments.items()
    ]


def _transcripts(batch: Batch) -> list[_Row]:
    return [
        {
            "session": in_json(change.session),
            "edit": change.edit,
            "items": [in_json(item) for item in change.items],
        }
        for change in batch.transcripts
    ]
