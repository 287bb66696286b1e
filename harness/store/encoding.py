"""The stored form of events and of messages' progress, which every store shares."""

import msgspec
from msgspec.json import encode

from harness.events import Event, ReceiptChanged
from harness.queue.entry import Entry
from harness.store.records import SessionRecord

MOST_TOKENS = 1 << 40
"""Of one `usage` event. A runtime may report any number, and one too large would fail a commit."""

decode_event = msgspec.json.Decoder(Event).decode
decode_receipt = msgspec.json.Decoder(ReceiptChanged).decode
decode_record = msgspec.json.Decoder(SessionRecord).decode


def encode_event(event: Event) -> bytes:
    """Without the fields that are unset, which are nearly half of a receipt."""
    fields = msgspec.structs.asdict(event).items()
    kept = {name: value for name, value in fields if value is not None and value is not False}
    if getattr(event, "output", None) is False:
        kept["output"] = False  # That is an answer, unlike the default of a flag.
    kept["type"] = event.type
    return encode(kept)


def encode_progress(entry: Entry) -> bytes:
    """All but the message, which is large and seldom changes."""
    return encode(msgspec.structs.replace(entry, message=None))


def decode_entry(progress: bytes, body: bytes) -> Entry:
    fields = msgspec.json.decode(progress) | {"message": msgspec.json.decode(body)}
    return msgspec.convert(fields, Entry)
