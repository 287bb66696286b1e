"""The outgoing half of a bot: sends each post of an outbox, and acknowledges or retries it."""

import logging
from dataclasses import replace
from functools import partial

import anyio

from harness import File, Harness, Post, events, wording
from harness.connectors.command_prefixes import respell
from harness.connectors.composer import Block, Composer
from harness.connectors.indicators import IndicatorQueue, Indicators
from harness.connectors.markdown import render_code, render_markdown
from harness.connectors.platform import (
    Button,
    Outgoing,
    Place,
    Platform,
    RateLimited,
    Refused,
    RoomGone,
    Unavailable,
)
from harness.connectors.rate_limits import Method, RateLimiter
from harness.connectors.rooms import Rooms, home_of_session
from harness.events import ApprovalRequested
from protocol.backoff import Backoff

_LEASE_S = 300
"""Longer than any call may take, so that no post comes again while it is being sent."""
_BACKOFF = Backoff(first_s=1, longest_s=60, jitter=0.2)
_FOLLOW_S = 60
_IDLE_S = 0.1
_MAX_UPLOADING_BYTES = 256 * 1024**2
"""Thousands of posts can be out to rooms that hang, and an upload holds its file in memory."""

_MAX_OPTION_BUTTONS = 8

log = logging.getLogger("midturn")


class Poster:
    """Consumes the outbox `name`, and sends its posts to `platform`."""

    def __init__(
        self,
        agent: Harness,
        name: str,
        platform: Platform,
        rooms: Rooms,
        limiter: RateLimiter,
        indicator_queue: IndicatorQueue,
        indicators: Indicators,
    ) -> None:
        self._agent = agent
        self._name = name
        self._platform = platform
        self._rooms = rooms
        self._limiter = limiter
        self._indicator_queue = indicator_queue
        self._indicators = indicators
        self._composer = Composer(platform)
        self._in_flight = 0
        self._uploading_bytes = 0

    async def run(self) -> None:
        """Send posts until the harness closes."""
        outbox = self._agent.outbox(self._name, channel=self._name, lease_s=_LEASE_S)
        async with outbox as posts:
            await posts.carry(self._settle, on_set_aside=self._say_not_posted)

    async def wait_idle(self) -> None:
        """Wait until no post is in flight. One that is cut off unacknowledged is sent twice."""
        await anyio.sleep(_IDLE_S)
        while self._in_flight:
            await anyio.sleep(_IDLE_S)

    async def _settle(self, post: Post) -> None:
        self._in_flight += 1
        try:
            home = self._home_of(post)
            if not home.room:
                await post.give_up("its route names no room")
                return
            with self._indicator_queue.paused_for_post(self._rooms.current(home).room):
                await self._try(post, home)
        finally:
            self._in_flight -= 1

    def _home_of(self, post: Post) -> Place:
        """Where the route names no room, the key of one of this connector's sessions does."""
        if post.route and post.route.to:
            return Place(post.route.to, post.route.thread)
        return home_of_session(self._name, post.session) or Place("")

    async def _try(self, post: Post, home: Place) -> None:
        try:
            await self._deliver(post, home)
        except RateLimited:
            method: Method = "send"
            if post.kind == "attachment":
                method = "upload"
            await post.retry(self._limiter.wait_s(method, self._rooms.current(home).room))
        except Unavailable as error:
            log.warning("%s: a post to %r will be tried again: %s", self._name, home.room, error)
            await post.retry(_BACKOFF.pause_s(post.tries))
        except RoomGone as error:
            await post.give_up(f"the bot cannot post in that room: {error}")
        except Refused as error:
            await post.give_up(f"refused: {error}")
            self._say_not_posted(post, str(error))
        else:
            await post.ack()
            await self._indicators.catch_up(self._agent, post)

    async def _deliver(self, post: Post, home: Place) -> None:
        """A room that is gone may only have moved, with no notice as yet."""
        room = await self._find_room(home, again=self._rooms.is_moving(home.room))
        while True:
            try:
                if isinstance(post.event, events.Attachment):
                    return await self._upload(post, self._rooms.current(home), post.event)
                return await self._send(post, home)
            except RoomGone:
                tried, room = room, await self._find_room(home, again=True)
                if room == tried:
                    raise

    async def _find_room(self, home: Place, *, again: bool) -> str:
        """Return the id that the room of `home` has now. Raises `Unavailable` while it moves."""
        try:
            with anyio.fail_after(_FOLLOW_S):
                await self._rooms.follow(home.room, again=again)
        except TimeoutError:
            raise Unavailable("the room could not be looked up in time") from None
        if self._rooms.is_moving(home.room):
            raise Unavailable("the room has been replaced by one that the bot is not in yet")
        return self._rooms.current(home).room

    def _say_not_posted(self, post: Post, why: str) -> None:
        text = f"Something that I had for you could not be posted: {why}"
        self._indicators.notify(self._home_of(post), f"refused {post.key}", text)

    async def _send(self, post: Post, home: Place) -> None:
        messages = await self._compose(post, home)
        for number, message in enumerate(messages, 1):
            if number <= post.progress:
                continue
            place = self._rooms.current(home)
            send = partial(self._platform.send, place, message)
            sent_as = await self._limiter.call("send", place.room, send)
            await self._rooms.note_sent(home, place, sent_as)
            if number < len(messages):
                if not await post.advance(number):
                    raise Unavailable("its lease has ended")
            elif message.buttons and isinstance(post.event, events.ApprovalRequested):
                self._indicators.note_buttons(post.event.request_id, place, sent_as, message)

    async def _compose(self, post: Post, home: Place) -> list[Outgoing]:
        platform, key, compose = self._platform, post.key, self._composer.compose
        if isinstance(post.event, events.ApprovalRequested):
            return await compose(key, *_describe_request(post.event, platform))
        if post.kind == "reply" and platform.renders_markdown:
            return await compose(key, [Block(post.text, render_markdown)])
        if post.kind == "reply":
            return await compose(key, [Block(post.text)])
        messages = await compose(key, [Block(respell(post.text, platform.command_prefix))])
        if post.kind == "unanswered" and post.messages:
            written_in, about = await self._rooms.origin(home, post.messages[-1])
            if written_in.room == self._rooms.current(home).room:
                return [replace(message, about=about) for message in messages]
        return messages

    async def _upload(self, post: Post, place: Place, attachment: events.Attachment) -> None:
        if self._uploading_bytes >= _MAX_UPLOADING_BYTES:
            raise Unavailable("too many files are being uploaded")
        self._uploading_bytes += attachment.size
        try:
            data = await self._agent.attachment(post.session, attachment.id)
            if data is None:
                raise Refused(f"{attachment.name} is no longer kept")
            file, media_type = File(attachment.name, data), attachment.media_type
            upload = partial(self._platform.upload, place, post.key, file, media_type)
            await self._limiter.call("upload", place.room, upload)
        finally:
            self._uploading_bytes -= attachment.size


def _describe_request(
    request: ApprovalRequested, platform: Platform
) -> tuple[list[Block], list[Button]]:
    blocks = [Block(request.summary), Block(request.detail, render_code)]
    for question in request.questions:
        lines = [question.text]
        lines += [f"#{number} {option}" for number, option in enumerate(question.options, 1)]
        if question.secret:
            lines.append("This asks for a secret. All who can read this chat will see the answer.")
        blocks.append(Block("\n".join(lines)))

    if request.questions:
        blocks.append(Block(wording.how_to_answer(request, platform.command_prefix)))
    else:
        blocks.append(Block(wording.how_to_decide(request, platform.command_prefix)))
    if not platform.has_buttons:
        return blocks, []
    return blocks, _buttons(request)


def _buttons(request: ApprovalRequested) -> list[Button]:
    """Each button stands for the command that a person could type instead."""
    buttons, request_id = [], request.request_id
    if not request.questions:
        buttons.append(Button("Approve", f"/approve {request_id}"))
    elif len(request.questions) == 1:
        for number, option in enumerate(request.questions[0].options[:_MAX_OPTION_BUTTONS], 1):
            buttons.append(Button(option[:60].strip() or "…", f"/answer {request_id} #{number}"))
    return [*buttons, Button("Deny", f"/deny {request_id}")]
