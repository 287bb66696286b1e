"""A chat product in memory, for the part that all connectors share."""

from contextlib import asynccontextmanager
from itertools import count
from typing import NamedTuple

import anyio

from harness import Harness, QueueSettings
from harness.connectors import ChatConnector
from harness.connectors.platform import Message, Outgoing, Place, Platform
from tests.sessions.toy import Toy


class Sent(NamedTuple):
    id: str
    place: Place
    message: Outgoing


class Paper(Platform):
    """`faults(method, room, text)` may raise. Like a real product, it keeps what it was told."""

    name = "paper"
    opens_threads = True
    has_buttons = True
    answers_strangers = True
    command_prefix = "!"
    sign_gap_s = 0.001
    typing_s = 60

    def __init__(self, faults=lambda method, room, text: None):
        self.faults = faults
        self.sent, self.edits, self.uploads, self.typed = [], [], [], []
        self.marks = {}
        self.files = {}
        self.inbox = None
        self._ids = count(1)
        self._changed = anyio.Event()

    @asynccontextmanager
    async def connect(self):
        self._call("connect", None)
        yield "bot"

    async def listen(self, inbox):
        self.inbox = inbox
        self._changed.set()
        try:
            await anyio.sleep_forever()
        finally:
            self.inbox = None

    async def send(self, place, message):
        self._call("send", place.room, message.text)
        self.sent.append(Sent(f"b{len(self.sent)}", place, message))
        return self.sent[-1].id

    async def edit(self, place, message_id, message):
        self._call("edit", place.room, message.text)
        self.edits.append(Sent(message_id, place, message))

    async def upload(self, place, key, file, media_type):
        self._call("upload", place.room)
        self.uploads.append((place, file, media_type))

    async def download(self, file, max_bytes):
        self._call("download", None, file.ref)
        return self.files[file.ref]

    async def react(self, place, message_id, mark, before):
        self._call("react", place.room)
        self.marks.setdefault(message_id, []).append(mark)

    async def typing(self, place, active):
        self._call("typing", place.room)
        self.typed.append(active)

    def _call(self, method, room, text=""):
        self._changed.set()
        self.faults(method, room, text)

    def texts(self, room=None):
        return [each.message.text for each in self.sent if room in (None, each.place.room)]

    async def until(self, condition):
        with anyio.fail_after(20):
            while not condition():
                if self._changed.is_set():
                    self._changed = anyio.Event()
                await self._changed.wait()

    async def give(self, incoming):
        await self.until(lambda: self.inbox)
        await self.inbox.take(incoming)

    async def write(self, text, sender="ann", room="dm", thread=None, **more):
        """Rooms whose names begin with `dm` are direct chats."""
        place, direct = Place(room, thread), room.startswith("dm")
        message = Message(f"m{next(self._ids)}", place, sender, text, direct=direct, **more)
        await self.give(message)
        return message

    async def ask(self, text, **more):
        """Write, and return the next thing that the bot says."""
        before = len(self.sent)
        await self.write(text, **more)
        await self.until(lambda: len(self.sent) > before)
        return self.sent[before].message.text


def harness(runtime=None, drain_s=0, **options):
    queue = QueueSettings(mode="followup", debounce_ms=0)
    return Harness(runtime or Toy(), queue=queue, drain_s=drain_s, **options)


@asynccontextmanager
async def bot(paper, runtime=None, users=("ann", "ben"), connector=None, **options):
    async with (
        harness(runtime, **options) as agent,
        ChatConnector(paper, users=users, **connector or {}).open(agent),
    ):
        yield agent
