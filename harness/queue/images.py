"""Lets a message wait without its images, which can be 20 MB and are in the store anyway.

Once the message is committed, each of its data URLs is replaced in memory by a reference. The run
loads the images of one delivery at a time, just before the runtime gets it.
"""

from collections.abc import Awaitable, Callable, Sequence

from msgspec.structs import replace

from harness.queue.message import Message
from harness.queue.model import Delivery

_REFERENCE = "stored:"
"""The length of the data URL follows, then a colon and the id of the message."""


def are_in_store(images: Sequence[str]) -> bool:
    return bool(images) and images[0].startswith(_REFERENCE)


def are_in_memory(images: Sequence[str]) -> bool:
    return bool(images) and not are_in_store(images)


def chars(images: Sequence[str]) -> int:
    """The length of the data URLs, wherever they are."""
    if are_in_store(images):
        return sum(int(reference.split(":")[1]) for reference in images)
    return sum(map(len, images))


def left_in_store(message: Message) -> Message:
    if not are_in_memory(message.images):
        return message
    references = tuple(f"{_REFERENCE}{len(url)}:{message.id}" for url in message.images)
    return replace(message, images=references)


async def loaded(delivery: Delivery, load: Callable[[str], Awaitable[tuple[str, ...]]]) -> Delivery:
    """The delivery with its data URLs. `load` gives them for the id of a message."""
    parts = []
    for part in delivery.parts:
        if are_in_store(part.images):
            message_id = part.images[0].split(":", 2)[2]
            parts.append(replace(part, images=await load(message_id)))
        else:
            parts.append(part)
    return Delivery(delivery.id, tuple(parts))
