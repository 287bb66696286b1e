"""Checks a message before it joins a queue, where a bad one could harm its neighbours."""

import msgspec

from harness.errors import ConfigError
from harness.queue.message import Message, Reason
from harness.queue.model import Route
from harness.queue.prompt import chat_part, fit_context
from harness.queue.text import encodable

MAX_NAME_CHARS = 512
MAX_IMAGES = 16
MAX_IMAGE_BYTES = 20 * 1024 * 1024
"""Of all the images of one message."""
MAX_IMAGE_PIXELS = 64_000_000
MAX_FILES = 16
MAX_FILE_BYTES = 20 * 1024 * 1024
"""Of all the files of one message."""


class Rejected(Exception):
    def __init__(self, code: str, text: str) -> None:
        super().__init__(text)
        self.reason = Reason(code, encodable(text))


def _can_be_stored(text: str) -> bool:
    """JSON holds neither a lone surrogate nor most subclasses of `str`."""
    if type(text) is str and text.isascii():
        return True
    try:
        msgspec.json.encode(text)
    except (UnicodeError, TypeError):
        return False
    return True


def check_key(name: str, value: object) -> None:
    """Without a usable session or id there is nowhere to put a receipt, so this raises."""
    if not (isinstance(value, str) and 0 < len(value) <= MAX_NAME_CHARS and _can_be_stored(value)):
        raise ConfigError(f"{name} must be text of 1 to {MAX_NAME_CHARS} characters: {value!a:.80}")


def fit_message(message: Message, max_chars: int, *, may_be_empty: bool) -> Message:
    """As `check_text`, but return the message with as much of its context as there is room for."""
    if message.context:
        check_text(msgspec.structs.replace(message, context=()), max_chars, may_be_empty=True)
        message = fit_context(message, max_chars)
        may_be_empty = True
    check_text(message, max_chars, may_be_empty=may_be_empty)
    return message


def check_text(message: Message, max_chars: int, *, may_be_empty: bool) -> None:
    """Raise `Rejected` unless the message's text and names fit, and can be stored."""
    _check_name("sender", message.sender)
    if message.route:
        for field, value in msgspec.structs.asdict(message.route).items():
            _check_name(f"route's {field}", value)
    size = len(message.text)
    if size <= max_chars:
        _check_encoding("text", message.text)
        size = len(chat_part(message).text)
    if size > max_chars:
        raise Rejected(
            "too_large", f"too large: {size:,} characters, and the limit is {max_chars:,}"
        )
    if not (may_be_empty or message.text.strip()):
        raise Rejected("empty", "the message is empty: it has no text and no image")


def _check_name(name: str, value: object) -> None:
    if value is None:
        return
    if not (isinstance(value, str) and len(value) <= MAX_NAME_CHARS):
        raise Rejected("invalid", f"the {name} must be text of up to {MAX_NAME_CHARS} characters")
    _check_encoding(name, value)


def _check_encoding(name: str, value: str) -> None:
    if _can_be_stored(value):
        return
    if type(value) is str:
        raise Rejected("unencodable", f"the {name} cannot be encoded: it has a lone surrogate")
    raise Rejected("invalid", f"the {name} must be a plain str, not {type(value).__name__}")


def storable(message: Message) -> Message:
    """What can be kept of a rejected message, for its receipt."""
    route = message.route
    if route:
        fields = msgspec.structs.asdict(route)
        route = Route(**{field: _storable_name(value) for field, value in fields.items()})
    text = encodable(message.text[:1000])
    sender, role = _storable_name(message.sender), _storable_name(message.role)
    return Message(message.id, text, message.session, sender, route, role=role, trace=message.trace)


def _storable_name(value: object) -> str | None:
    if value is None:
        return None
    return encodable(str(value)[:MAX_NAME_CHARS])
