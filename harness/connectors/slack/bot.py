"""`Slack`, the platform, and the mrkdwn in which it writes."""

import html
import json
import logging
import re
import warnings
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from decimal import Decimal
from email.utils import parsedate_to_datetime
from importlib.resources import files
from typing import TYPE_CHECKING, Any

import anyio
from aiohttp import ClientResponse, ClientSession, TCPConnector
from yarl import URL

from harness import ConfigError, File, StartupError
from harness.connectors.lifecycle import require_secret
from harness.connectors.markdown import Form, is_wide
from harness.connectors.platform import (
    Inbox,
    Mark,
    Message,
    Outgoing,
    Place,
    Platform,
    PlatformError,
    Refused,
    RemoteFile,
    RoomGone,
    Scope,
    Unavailable,
)
from harness.connectors.slack.client import (
    BadToken,
    Response,
    call_past_rate_limits,
    translate_errors,
    web_client,
)
from harness.connectors.slack.events import NAMELESS, remote_file
from harness.connectors.slack.rooms import find_post, metadata_of, read_thread
from harness.connectors.slack.socket_mode import SocketSession
from protocol.redaction import keep_from_agents

if TYPE_CHECKING:
    from harness.config.sections import SlackSection

MANIFEST = json.loads(files(__package__).joinpath("manifest.json").read_bytes())
_MARKS = "*_~`"
_REACTIONS = {
    Mark.WAITING: "hourglass_flowing_sand",
    Mark.SEEN: "eyes",
    Mark.DONE: "white_check_mark",
    Mark.UNANSWERED: "x",
}
_OPTIONAL_SCOPES = {
    "app_mentions:read": "the mention that invites the bot to a channel gets no answer",
    "users:read": "the model reads no names",
}
_REDIRECTS = (301, 302, 303, 307, 308)
_MAX_REDIRECTS = 5
_NAME_WAIT_S = 1
"""Slack wants an event acknowledged within three seconds."""
_NAME_RETRY_S = 60
_NAME_KEPT_S = 3600
_MAX_NAMES = 10_000

log = logging.getLogger("midturn")


class Mrkdwn(Form):
    """Slack's markup. It has no lists, headings or tables."""

    def escape(self, text: str) -> str:
        """Every ping, such as `<!channel>`, needs an angle bracket."""
        return html.escape(text, quote=False)

    def strong(self, inner: str) -> str:
        return _wrap("*", inner)

    def emphasis(self, inner: str) -> str:
        return _wrap("_", inner)

    def strike(self, inner: str) -> str:
        return _wrap("~", inner)

    def code(self, code: str) -> str:
        return _wrap("`", self.escape(code))

    def link(self, inner: str, url: str) -> str:
        if any(sign in inner for sign in "<`\n"):
            return super().link(inner, url)
        return f"<{self.escape(url)}|{inner}>"

    def mention(self, user: str, name: str) -> str:
        return f"<@{self.escape(user)}>"

    def inline(self, items: Sequence[str]) -> str:
        """Slack sees a mark only beside a space, which Chinese and Japanese do not have."""
        spaced: list[str] = []
        for item in filter(None, items):
            if spaced:
                left, right = spaced[-1][-1], item[0]
                if (left in _MARKS and is_wide(right)) or (is_wide(left) and right in _MARKS):
                    spaced.append(" ")
            spaced.append(item)
        return "".join(spaced)

    def code_block(self, code: str, language: str) -> str:
        """Nothing escapes a fence within code, so a word joiner breaks it."""
        unfenced = re.sub("`(?=``)", "`\N{WORD JOINER}", self.escape(code))
        return f"```\n{unfenced}\n```"

    def quote(self, inner: str) -> str:
        return "\n".join(f"> {line.removeprefix('> ')}" for line in inner.split("\n"))


def _wrap(mark: str, inner: str) -> str:
    """A mark can neither span lines nor hold itself."""
    if mark in inner:
        return inner
    return re.sub(r"\S(?:.*\S)?", lambda line: f"{mark}{line[0]}{mark}", inner)


def from_config(section: "SlackSection") -> "Slack":
    """Make the platform from its `section` of the config file, and the environment's secrets."""
    token = require_secret(section.token_env, "the app's bot token, xoxb-...")
    app_token = require_secret(section.app_token_env, "the app-level token, xapp-...")
    return Slack(token, app_token, api=section.api)


class Slack(Platform):
    """A Slack app, with its bot `token` (xoxb-) and its app-level `app_token` (xapp-).

    `api` is the address of another Web API, such as GovSlack's.
    """

    name = "slack"
    answers_strangers = True
    form = Mrkdwn()
    limit = 3000  # Of the section that a message with buttons needs.
    opens_threads = True
    has_buttons = True
    deduplicates = True
    command_prefix = "!"
    typing_s = 30
    moves_keep_messages = True

    def __init__(self, token: str, app_token: str, *, api: str | None = None) -> None:
        keep_from_agents(token, app_token)
        self._api = api or "https://slack.com/api/"
        if not re.fullmatch(r"https?://[^\s/?#@]+(/[^\s?#]*)?", self._api):
            raise ConfigError("api must be a URL, such as https://slack.com/api/")
        # With a person's token, the bot would read and write as that person.
        if not (token.startswith("xoxb-") and app_token.startswith("xapp-")):
            raise ConfigError("Slack's bot token begins with xoxb-, and its app token with xapp-")
        self._token = token
        self._app_token = app_token
        self._names: dict[str, tuple[str | None, float]] = {}

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[str]:
        # Its successor serves only apps that are declared as agents. Only typing depends on it.
        warnings.filterwarnings("ignore", "assistant.threads.setStatus is deprecated")
        # The outbox bounds the calls. A full pool would let hung rooms hold up all others.
        self._session = ClientSession(connector=TCPConnector(limit=0), response_class=Response)
        self._web = web_client(self._token, self._api, self._session)
        try:
            await self._check_bot_token()
            await self._check_app_token()
            yield self._own_id
        finally:
            with anyio.CancelScope(shield=True):
                await self._session.close()

    async def _check_bot_token(self) -> None:
        try:
            answer = await call_past_rate_limits(self._web.auth_test)
        except BadToken as error:
            raise StartupError(f"{error}: copy the bot token from OAuth & Permissions") from None
        granted = answer.headers.get("X-OAuth-Scopes", "").replace(",", " ").split()
        missing = [
            each for each in MANIFEST["oauth_config"]["scopes"]["bot"] if each not in granted
        ]
        for scope, loss in _OPTIONAL_SCOPES.items():
            if scope in missing:
                log.warning("slack: the app lacks the scope %s, so %s", scope, loss)
        self._reads_names = "users:read" in granted
        if set(missing) - set(_OPTIONAL_SCOPES):
            raise StartupError(f"add the scopes {', '.join(missing)}, and install the app again")
        self._own_id: str = answer["user_id"]
        self._connected_at = int(parsedate_to_datetime(answer.headers["Date"]).timestamp())

    async def _check_app_token(self) -> None:
        try:
            self._first_url = await self._socket_url()
        except (BadToken, Refused) as error:
            advice = "turn Socket Mode on, and make an app-level token with connections:write"
            raise StartupError(f"{error}: {advice}") from None

    async def _socket_url(self) -> str:
        answer = await call_past_rate_limits(
            self._web.apps_connections_open, app_token=self._app_token
        )
        return str(answer["url"])

    async def listen(self, inbox: Inbox) -> None:
        first_start = await inbox.cursor() or str(self._connected_at)
        await inbox.move_cursor(first_start)
        url = self._first_url
        while True:
            await SocketSession(self._web, inbox, self._own_id, Decimal(first_start)).run(url)
            url = await self._socket_url()

    async def send(self, place: Place, message: Outgoing) -> str:
        """Slack has no idempotency key. So the message carries ours, and a retry looks for it."""
        if message.is_retry and (
            ts := await find_post(self._web, place, message.key, self._own_id)
        ):
            return ts
        with translate_errors(Scope.METHOD_IN_ROOM):
            sent = await self._web.chat_postMessage(
                channel=place.room,
                thread_ts=place.thread,
                metadata=metadata_of(message.key),
                unfurl_links=False,
                unfurl_media=False,
                **_content(message),
            )
        return str(sent["ts"])

    async def edit(self, place: Place, message_id: str, message: Outgoing) -> None:
        """Blocks that are not named would stay, and the buttons with them."""
        content: dict[str, Any] = {"blocks": [], **_content(message)}
        with translate_errors():
            await self._web.chat_update(channel=place.room, ts=message_id, **content)

    async def upload(self, place: Place, key: str, file: File, media_type: str) -> None:
        with translate_errors():
            await self._web.files_upload_v2(
                channel=place.room, thread_ts=place.thread, filename=file.name, file=file.data
            )

    async def download(self, file: RemoteFile, max_bytes: int) -> bytes:
        with translate_errors():
            known = (await self._web.files_info(file=file.ref))["file"]
            url = URL(known.get("url_private_download") or known.get("url_private") or "")
            if not self._is_slacks(url):
                raise Refused("it is not stored in Slack")
            headers = {"Authorization": f"Bearer {self._token}"}
            options: dict[str, Any] = {"allow_redirects": False, "proxy": self._web.proxy}
            for _ in range(_MAX_REDIRECTS):
                async with self._session.get(url, headers=headers, **options) as response:
                    # Enterprise Grid keeps its files on another of Slack's hosts.
                    url = url.join(URL(response.headers.get("Location", "")))
                    if not (response.status in _REDIRECTS and self._is_slacks(url)):
                        return await _read_file(response, max_bytes)
        raise Refused("Slack redirects it too often")

    def _is_slacks(self, url: URL) -> bool:
        """Whoever adds an external file chooses its address, and must not be sent the token."""
        api = URL(self._api)
        hosts = (api.host, f"files.{api.host}", f"files-origin.{api.host}")
        return (url.scheme, url.port) == (api.scheme, api.port) and url.host in hosts

    async def describe(self, file: RemoteFile) -> RemoteFile:
        """An event from a channel that is shared with another company has only the file's id."""
        if file.name != NAMELESS or file.media_type:
            return file
        with translate_errors():
            return remote_file((await self._web.files_info(file=file.ref))["file"])

    def check_user(self, user: str) -> None:
        if not re.fullmatch(r"[UW][A-Z0-9]+", user):
            raise ConfigError(
                f"a Slack user's id looks like U012AB3CD, not {user!r:.60}: "
                'use "Copy member ID" in their profile'
            )

    async def user_name(self, user: str) -> str | None:
        now = anyio.current_time()
        name, good_until = self._names.get(user, (None, now))
        if good_until > now or not (self._reads_names and user.startswith(("U", "W"))):
            return name
        good_until = now + _NAME_RETRY_S
        with suppress(PlatformError), translate_errors(), anyio.move_on_after(_NAME_WAIT_S):
            profile = (await self._web.users_info(user=user))["user"].get("profile", {})
            name = profile.get("display_name") or profile.get("real_name")
            good_until = now + _NAME_KEPT_S
        self._names[user] = name, good_until
        if len(self._names) > _MAX_NAMES:
            del self._names[next(iter(self._names))]
        return name

    async def thread(self, place: Place, before: str, count: int) -> list[Message]:
        return await read_thread(self._web, place, before, count, self._own_id)

    async def react(self, place: Place, message_id: str, mark: Mark, before: Mark | None) -> None:
        message: dict[str, Any] = {"channel": place.room, "timestamp": message_id}
        with _unless_refused_as("already_reacted"), translate_errors():
            await self._web.reactions_add(name=_REACTIONS[mark], **message)
        if before:
            with _unless_refused_as("no_reaction"), translate_errors():
                await self._web.reactions_remove(name=_REACTIONS[before], **message)

    async def typing(self, place: Place, active: bool) -> None:
        """An app cannot type, but it can show a status in a thread."""
        if place.thread is None:
            return
        status = ""
        if active:
            status = "is working…"
        with translate_errors():
            await self._web.assistant_threads_setStatus(
                channel_id=place.room, thread_ts=place.thread, status=status
            )

    async def successor(self, room: str) -> str | None:
        """When a private channel is shared, the G that begins its id becomes a C."""
        if not room.startswith("G"):
            return None
        try:
            current = await self._current_id(room)
        except RoomGone:
            current = await self._current_id(f"C{room[1:]}")
        if current == room:
            return None
        return current

    async def _current_id(self, room: str) -> str:
        with translate_errors():
            return str((await self._web.conversations_info(channel=room))["channel"]["id"])

    def may_replace(self, new: str, old: str) -> bool:
        return new.startswith("C") and old == f"G{new[1:]}"


@contextmanager
def _unless_refused_as(code: str) -> Iterator[None]:
    try:
        yield
    except Refused as error:
        if str(error) != code:
            raise


async def _read_file(response: ClientResponse, max_bytes: int) -> bytes:
    if response.status == 429 or response.status >= 500:
        raise Unavailable(f"Slack answered {response.status}")
    if response.status != 200:
        raise Refused(f"Slack answered {response.status}")
    data = bytearray()
    async for chunk in response.content.iter_any():
        data += chunk
        if len(data) > max_bytes:
            raise Refused(f"it has more than {max_bytes:,} bytes")
    return bytes(data)


def _content(message: Outgoing) -> dict[str, Any]:
    """`parse` and `verbatim` keep Slack from making pings of plain names, such as `@here`."""
    content: dict[str, Any] = {"text": message.text, "parse": "none"}
    buttons = [
        {
            "type": "button",
            "action_id": f"choice-{number}",
            "text": {"type": "plain_text", "text": button.label},
            "value": button.value,
        }
        for number, button in enumerate(message.buttons)
    ]
    if buttons:
        content["blocks"] = [
            {"type": "section", "text": {"type": "mrkdwn", "text": message.text, "verbatim": True}},
            {"type": "actions", "elements": buttons},
        ]
    return content
