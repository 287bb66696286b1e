"""The stored form of events and of messages' progress, which every store shares."""

import msgspec
from msgspec.json import encode

from harness.errors import StoreError
from harness.events import Event, ReceiptChanged
from harness.queue.entry import Entry
from harness.queue.message import Message, images_are_in_store, with_image_references
from harness.store.records import HistoryChange, HistoryItem, MessageChange, SessionRecord

MOST_TOKENS = 1 << 40
"""Of one `usage` event. A runtime may report any number, and one too large would fail a commit."""

SAME_AS_BODY = b""
"""As a failed message in the history, it tells the store to copy that message's body there."""

decode_event = msgspec.json.Decoder(Event).decode
decode_receipt = msgspec.json.Decoder(ReceiptChanged).decode
decode_record = msgspec.json.Decoder(SessionRecord).decode


class _Progress(msgspec.Struct):
    message: Message | None = None


def encode_event(event: Event) -> bytes:
    """Without the fields that are unset, which are nearly half of a receipt."""
    fields = msgspec.structs.asdict(event).items()
    kept = {name: value for name, value in fields if value is not None and value is not False}
    if getattr(event, "output", None) is False:
        kept["output"] = False  # That is an answer, unlike the default of a flag.
    kept["type"] = event.type
    return encode(kept)


def encode_progress(entry: Entry) -> bytes:
    """All but the message, which seldom changes, and is stored as its body.

    A message with images is here too, without them. Its body then need not be read at start-up,
    nor written again for an edit.
    """
    message = None
    if entry.message.images:
        message = with_image_references(entry.message)
    return encode(msgspec.structs.replace(entry, message=message))


def encode_body(change: MessageChange) -> bytes | None:
    """The whole message, or `None` if the stored body is to stay as it is."""
    message = change.entry.message
    if not change.is_new or images_are_in_store(message.images):
        return None
    return encode(message)


def needs_body(progress: bytes) -> bool:
    return msgspec.json.decode(progress, type=_Progress).message is None


def stand_in_body(session: str, receipt: bytes) -> bytes:
    """As much of a message as its receipt tells."""
    told = decode_receipt(receipt)
    message = Message(told.id, told.preview, session, told.sender, told.route, role=told.role)
    return encode(
        msgspec.structs.replace(message, edited_by=told.edited_by, editor_role=told.editor_role)
    )


def decode_entry(progress: bytes, body: bytes | None) -> Entry:
    """`body` may be left out unless `needs_body` says otherwise."""
    fields = msgspec.json.decode(progress)
    if fields.get("message") is None:
        assert body
        fields["message"] = msgspec.json.decode(body)
    entry = msgspec.convert(fields, Entry)
    entry.message = with_image_references(entry.message)
    return entry


def decode_images(body: bytes | None) -> tuple[str, ...]:
    if body is None:
        raise StoreError("the store no longer has the images of a message")
    return msgspec.json.decode(body, type=Message).images


def encode_failed(change: HistoryChange) -> bytes | None:
    if change.failed is None:
        return None
    if images_are_in_store(change.failed.images):
        return SAME_AS_BODY
    return encode(change.failed)


def decode_failed(failed: bytes | None, item: bytes) -> Message | None:
    """The text and its editor are the history item's, since a copied body lacks the edits."""
    if failed is None:
        return None
    latest = msgspec.json.decode(item, type=HistoryItem)
    return msgspec.structs.replace(
        msgspec.json.decode(failed, type=Message),
        text=latest.text,
        edited_by=latest.edited_by,
        editor_role=latest.editor_role,
    )
