"""`Matrix`, the platform, and the HTML in which it writes."""

import html
import io
import re
import secrets
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import anyio
from msgspec import Raw, Struct, field
from nio import Api

from harness import ConfigError, File, StartupError
from harness.connectors.lifecycle import require_secret
from harness.connectors.markdown import Form
from harness.connectors.matrix import upgrades
from harness.connectors.matrix.client import ENCRYPTED, NO_TOKEN, BadToken, Client
from harness.connectors.matrix.events import AUTOMATED
from harness.connectors.matrix.sync import SyncLoop, initial_sync, read_thread
from harness.connectors.platform import (
    Inbox,
    Mark,
    Message,
    Outgoing,
    Place,
    Platform,
    Refused,
    RemoteFile,
    RoomGone,
)
from harness.connectors.untrusted_json import decode
from protocol.redaction import keep_from_agents

if TYPE_CHECKING:
    from harness.config.sections import MatrixSection

_REACTIONS = {Mark.WAITING: "⏳", Mark.SEEN: "👀", Mark.DONE: "✅", Mark.UNANSWERED: "❌"}
_MEDIA_URL = re.compile(r"mxc://([\w\[][\w.:\[\]-]*)/([\w-]+)", re.A)
_TYPING_MS = 30_000


class _Annotation(Struct):
    key: str


class _ReactionContent(Struct):
    annotation: _Annotation = field(name="m.relates_to")


class _Reaction(Struct):
    event_id: str
    sender: str
    content: _ReactionContent


class _Related(Struct):
    chunk: list[Raw]


class MatrixHtml(Form):
    """The HTML of a `formatted_body`."""

    line_break = "<br>"
    rule = "<hr>"

    def escape(self, text: str) -> str:
        return html.escape(text, quote=False)

    def strong(self, inner: str) -> str:
        return f"<strong>{inner}</strong>"

    def emphasis(self, inner: str) -> str:
        return f"<em>{inner}</em>"

    def strike(self, inner: str) -> str:
        return f"<del>{inner}</del>"

    def code(self, code: str) -> str:
        return f"<code>{self.escape(code)}</code>"

    def link(self, inner: str, url: str) -> str:
        return f'<a href="{html.escape(url)}">{inner}</a>'

    def mention(self, user: str, name: str) -> str:
        """Clients show this link as a pill, with the user's display name."""
        return self.link(self.escape(name), f"https://matrix.to/#/{quote(user, safe='@:')}")

    def code_block(self, code: str, language: str) -> str:
        if language:
            return f'<pre><code class="language-{language}">{self.escape(code)}</code></pre>'
        return f"<pre>{self.code(code)}</pre>"

    def paragraph(self, inner: str) -> str:
        return f"<p>{inner}</p>"

    def heading(self, inner: str, level: int) -> str:
        return f"<h{level}>{inner}</h{level}>"

    def quote(self, inner: str) -> str:
        return f"<blockquote>{inner}</blockquote>"

    def listing(self, items: Sequence[str], start: int | None) -> str:
        if start is None:
            return f"<ul>{self.join(items)}</ul>"
        return f'<ol start="{start}">{self.join(items)}</ol>'

    def item(self, blocks: Sequence[str]) -> str:
        return f"<li>{self.join(blocks)}</li>"

    def join(self, blocks: Sequence[str]) -> str:
        return "".join(blocks)


def from_config(section: "MatrixSection") -> "Matrix":
    """Make the platform from its `section` of the config file, and the environment's secrets."""
    return Matrix(section.homeserver, require_secret(section.token_env, "the bot's access token"))


class Matrix(Platform):
    """A bot on the `homeserver` at that URL, logged in with the access token `token`."""

    name = "matrix"
    answers_strangers = True
    form = MatrixHtml()
    # An event may have 65,536 bytes. It holds the text twice, and JSON's escapes can double that.
    limit = 14_000
    units = "bytes"
    opens_threads = True
    takes_reactions = True
    deduplicates = True
    command_prefix = "!"
    typing_s = 20
    splits_uploads = True
    names_predecessor = True

    def __init__(self, homeserver: str, token: str) -> None:
        if not re.fullmatch(r"https?://[^\s/?#@]+(/[^\s?#]*)?", homeserver):
            raise ConfigError("homeserver must be a URL, such as https://matrix.example.org")
        keep_from_agents(token)
        self._homeserver = homeserver.rstrip("/")
        self._client = Client(self._homeserver, token)
        self._inbox: Inbox | None = None

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[str]:
        try:
            try:
                self._own_id: str = (await self._client.call(Api.whoami(NO_TOKEN)))["user_id"]
            except (BadToken, Refused) as error:
                raise StartupError(f"{error}: log the bot in at {self._homeserver} again") from None
            self._initial_batch = await initial_sync(self._client)
            yield self._own_id
        finally:
            with anyio.CancelScope(shield=True):
                await self._client.close()

    async def listen(self, inbox: Inbox) -> None:
        self._inbox = inbox
        await SyncLoop(self._client, self._own_id, inbox).run(self._initial_batch)

    async def send(self, place: Place, message: Outgoing) -> str:
        if message.plain != ENCRYPTED:
            await self._require_unencrypted(place.room)
        return await self._post(place, message.key, _content(message), message.about)

    async def edit(self, place: Place, message_id: str, message: Outgoing) -> None:
        await self._require_unencrypted(place.room)
        content = {
            "msgtype": "m.notice",
            "body": f"* {message.plain[:500]}",
            "m.mentions": {},
            "m.new_content": _content(message),
            "m.relates_to": {"rel_type": "m.replace", "event_id": message_id},
        }
        await self._put(place.room, "m.room.message", content, message.key)

    async def upload(self, place: Place, key: str, file: File, media_type: str) -> None:
        await self._require_unencrypted(place.room)
        method, path, *_ = Api.upload(NO_TOKEN, file.name)
        stored = await self._client.call((method, path, io.BytesIO(file.data)), media_type)
        content = {
            "msgtype": "m.file",
            "body": file.name,
            "url": stored["content_uri"],
            "info": {"mimetype": media_type, "size": len(file.data)},
            "m.mentions": {},
        }
        if media_type.startswith("image/"):
            content["msgtype"] = "m.image"
        await self._post(place, key, content)

    async def download(self, file: RemoteFile, max_bytes: int) -> bytes:
        media = _MEDIA_URL.fullmatch(file.ref)
        if media is None:
            raise Refused("it is not on a homeserver, or it is encrypted")
        data = bytearray()
        async with self._client.open(Api.download(*media.groups())) as response:
            async for chunk in response.content.iter_any():
                data += chunk
                if len(data) > max_bytes:
                    raise Refused(f"it has more than {max_bytes:,} bytes")
        return bytes(data)

    async def react(self, place: Place, message_id: str, mark: Mark, before: Mark | None) -> None:
        """The room itself says which reactions the bot has there, so a crash loses no id."""
        await self._require_unencrypted(place.room)
        shown, emoji = await self._own_reactions(place.room, message_id), _REACTIONS[mark]
        if not shown.pop(emoji, None):
            relation = {"rel_type": "m.annotation", "event_id": message_id, "key": emoji}
            await self._put(
                place.room, "m.reaction", {"m.relates_to": relation}, secrets.token_hex()
            )
        for stale in shown.values():
            await self._client.call(
                Api.room_redact(NO_TOKEN, place.room, stale, secrets.token_hex())
            )

    async def typing(self, place: Place, active: bool) -> None:
        request = Api.room_typing(NO_TOKEN, place.room, self._own_id, active, _TYPING_MS)
        await self._client.call(request)

    def check_user(self, user: str) -> None:
        if not re.fullmatch(r"@[^\s:]+:\S+", user):
            raise ConfigError(
                f"a Matrix user's id names the server too, as in @you:example.org: {user!r:.60}"
            )

    async def thread(self, place: Place, before: str, count: int) -> list[Message]:
        return await read_thread(self._client, place, before, count, self._own_id)

    async def successor(self, room: str) -> str | None:
        return await upgrades.successor(self._client, room)

    async def predecessor(self, room: str) -> str | None:
        return await upgrades.predecessor(self._client, room, self._own_id)

    async def _require_unencrypted(self, room: str) -> None:
        """The homeserver is asked each time, since posts can be ahead of the sync."""
        if await upgrades.read_state(self._client, room, "m.room.encryption", Raw) is None:
            return
        if self._inbox:
            await self._inbox.tell_once(Place(room), "encrypted", ENCRYPTED)
        raise RoomGone("it is encrypted")

    async def _own_reactions(self, room: str, message_id: str) -> dict[str, str]:
        """Return the event id of each of the bot's reactions on a message, by its emoji."""
        event = f"{quote(room, safe='')}/relations/{quote(message_id, safe='')}"
        path = f"/_matrix/client/v1/rooms/{event}/m.annotation/m.reaction?dir=f&limit=200"
        related = await self._client.fetch(("GET", path), _Related)
        reactions = filter(None, (decode(raw, _Reaction) for raw in related.chunk))
        own = (each for each in reactions if each.sender == self._own_id)
        return {each.content.annotation.key: each.event_id for each in own}

    async def _post(
        self, place: Place, key: str, content: dict[str, Any], about: str | None = None
    ) -> str:
        relation: dict[str, Any] = {}
        if place.thread:
            relation = {
                "rel_type": "m.thread",
                "event_id": place.thread,
                "is_falling_back": True,
                "m.in_reply_to": {"event_id": place.thread},
            }
        if about and about.startswith("$"):
            relation |= {"is_falling_back": False, "m.in_reply_to": {"event_id": about}}
        if relation:
            content["m.relates_to"] = relation
        # A notice would say this too, but clients do not notify people of those.
        content[AUTOMATED] = True
        return await self._put(place.room, "m.room.message", content, key)

    async def _put(self, room: str, kind: str, content: dict[str, Any], key: str) -> str:
        """The key is the transaction id, so the homeserver takes the event only once."""
        sent = await self._client.call(Api.room_send(NO_TOKEN, room, kind, content, key))
        return str(sent["event_id"])


def _content(message: Outgoing) -> dict[str, Any]:
    """With `m.mentions`, even empty, nothing in the text pings, not even `@room` in code."""
    mentions = {}
    if message.mentions:
        mentions = {"user_ids": list(message.mentions)}
    return {
        "msgtype": "m.text",
        "body": message.plain,
        "format": "org.matrix.custom.html",
        "formatted_body": message.text,
        "m.mentions": mentions,
    }
