"""Fields that a provider adds to a message or a tool call, and wants back in later requests.

Gemini, for one, refuses a call that returns without its `extra_content`. The loop does not read
such fields. It keeps them in `AssistantMessage.state`, which is stored with the conversation.
"""

from collections.abc import Collection, Mapping
from typing import Any, TypeAlias

from harness.runtimes.loop.model import AssistantMessage

Fields: TypeAlias = dict[str, Any]

_STREAMED_IN_PIECES = ("text", "summary", "thinking")
"""The last word of a field that holds prose, such as `reasoning_text`."""


def other_fields(raw: Mapping[str, Any], known: Collection[str]) -> Fields:
    return {key: value for key, value in raw.items() if key not in known and value is not None}


def fields_of_calls(message: AssistantMessage, state_key: str) -> list[Fields]:
    """One for each call. They are kept by position, since the loop may replace a call's id."""
    kept: list[Fields] = message.state.get(state_key, [])
    return [*kept, *[{}] * len(message.calls)][: len(message.calls)]


def accumulate(fields: Fields, fragment: Mapping[str, Any]) -> None:
    """Add what one event of a stream brought. Prose is joined, and any other value comes whole."""
    for key, value in fragment.items():
        match fields.get(key), value:
            case dict() as earlier, dict():
                accumulate(earlier, value)
            case list() as earlier, list():
                _extend(earlier, value)
            case _, list():
                fields[key] = []
                _extend(fields[key], value)
            case str() as earlier, str() if key.rpartition("_")[2] in _STREAMED_IN_PIECES:
                fields[key] = earlier + value
            case earlier, _ if earlier is None or value not in (None, ""):
                fields[key] = value


def _extend(entries: list[Any], more: list[Any]) -> None:
    for entry in more:
        if entries and _continues(entry, entries[-1]):
            accumulate(entries[-1], entry)
        else:
            entries.append(entry)


def _continues(entry: object, last: object) -> bool:
    """OpenRouter streams one signed thought as many entries, and takes it back only whole."""
    if not (isinstance(entry, dict) and isinstance(last, dict) and "index" in entry):
        return False
    if entry["index"] != last.get("index"):
        return False
    # One index can also hold several entries, which then differ in one of these.
    shared = [key for key in ("type", "id", "data") if entry.get(key) and last.get(key)]
    return all(entry[key] == last[key] for key in shared)
