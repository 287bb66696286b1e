"""The outgoing half of a bot: sends each post of an outbox, and acknowledges or retries it."""

import logging
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import anyio

from harness import File, Harness, Post, events, wording
from harness.connectors.command_prefixes import respell
from harness.connectors.composer import Block, Composer, address, append, mentioning
from harness.connectors.indicators import REFUSAL, IndicatorQueue, Indicators, duration, waiting_for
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
from harness.connectors.tables import OpenPost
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
_MAX_MENTIONS = 10
_LONG_WAIT_S = 60
"""Whoever has waited this long for an answer has turned to something else, and is mentioned."""
_LONGEST_STATED_EXPIRY_S = 86_400

log = logging.getLogger("midturn")


class _Choice(NamedTuple):
    """A way to settle a request, which stands for a command that a person could type instead."""

    label: str
    command: str
    emoji: str | None = None


class Poster:
    """Consumes the outbox `name`, and sends its posts to `platform`.

    `users` returns those who are let in just now, with their roles.
    """

    def __init__(
        self,
        agent: Harness,
        name: str,
        platform: Platform,
        rooms: Rooms,
        limiter: RateLimiter,
        indicator_queue: IndicatorQueue,
        indicators: Indicators,
        users: Callable[[], Mapping[str, str | None]],
    ) -> None:
        self._agent = agent
        self._name = name
        self._platform = platform
        self._rooms = rooms
        self._limiter = limiter
        self._indicator_queue = indicator_queue
        self._indicators = indicators
        self._users = users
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
        await self._indicator_queue.wait_for_edits()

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
        await self._indicators.catch_up(self._agent, post)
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
        open_post = None
        if isinstance(post.event, ApprovalRequested):
            messages, open_post = await self._compose_request(post, home, post.event)
        else:
            messages = await self._compose(post, home)
        first_unsent = post.progress + 1
        for number, message in enumerate(messages, 1):
            if number < first_unsent:
                continue
            if post.tries and number == first_unsent:
                message = replace(message, is_retry=True)
            place = self._rooms.current(home)
            send = partial(self._platform.send, place, message)
            if open_post and message.key == open_post.key:
                send = partial(self._indicators.open_posts.send, open_post, message)
            sent_as = await self._limiter.call("send", place.room, send)
            await self._rooms.note_sent(home, place, sent_as)
            await self._rooms.note_post(post.session, home, place, sent_as)
            if number < len(messages) and not await post.advance(number):
                raise Unavailable("its lease has ended")

    async def _presser(self, post: Post, home: Place) -> str | None:
        """Return who has pressed a button or reacted, if `post` is the response to that."""
        receipt = post.event
        if not (post.kind == "response" and isinstance(receipt, events.ReceiptChanged)):
            return None
        if receipt.sender not in self._users():
            return None
        if not receipt.preview.startswith(("/approve ", "/deny ")):
            return None
        place, message_id = await self._rooms.origin(home, receipt.id)
        if await self._rooms.known_message(place.room, message_id):
            return None
        return receipt.sender

    async def _compose(self, post: Post, home: Place) -> list[Outgoing]:
        platform, room = self._platform, self._rooms.current(home).room
        presser = await self._presser(post, home)
        if presser and not post.text.startswith(REFUSAL):
            return []  # The request's own post says who has decided it.
        if presser and post.text in map(wording.of_refused_command, ("/approve", "/deny")):
            block = Block(f"{REFUSAL} you may not decide this request.")  # They typed no command.
        elif post.kind != "reply":
            block = Block(respell(_with_answer_in_help(post.text), platform.command_prefix))
        elif platform.renders_markdown:
            block = Block(post.text, partial(render_markdown, folders=await self._folders(post)))
        else:
            block = Block(post.text)
        messages = await self._composer.compose(post.key, [block])
        mentioned = []
        if presser:
            mentioned = [presser]  # Nothing else shows whose press it was.
        elif post.kind in ("reply", "unanswered"):
            mentioned = await self._long_waiting(post, home)
        if mentioned:
            address(platform, post.key, messages, await mentioning(platform, room, mentioned))
        if post.kind == "unanswered" and post.messages:
            written_in, about = await self._rooms.origin(home, post.messages[-1])
            if written_in.room == room:
                return [replace(message, about=about) for message in messages]
        return messages

    async def _folders(self, post: Post) -> list[str]:
        """Return the session's working folder, also as the agent may spell it, without symlinks."""
        if "/" not in post.text:
            return []
        folder = (await self._agent.status(post.session)).cwd or os.curdir
        return [os.path.abspath(folder), os.path.realpath(folder)]

    async def _long_waiting(self, post: Post, home: Place) -> list[str]:
        """Return who wrote the messages that `post` answers, if that was long ago."""
        askers: list[str] = []
        for id_in_session in post.messages:
            place, message_id = await self._rooms.origin(home, id_in_session)
            known = await self._rooms.known_message(place.room, message_id)
            if known and time.time() - known.at >= _LONG_WAIT_S and known.sender not in askers:
                askers.append(known.sender)
        return askers[:_MAX_MENTIONS]

    async def _compose_request(
        self, post: Post, home: Place, request: ApprovalRequested
    ) -> tuple[list[Outgoing], OpenPost]:
        """Its last lines say how to settle it, and give way to its outcome later."""
        platform, place = self._platform, self._rooms.current(home)
        messages = await self._composer.compose(post.key, _describe_request(request))
        described = {message.key: message for message in messages}
        deciders, choices = self._deciders(request), _choices(request)
        waiting, how = waiting_for(request), _how_to_settle(request, choices, platform)
        if deciders:
            waiting += " from "
        elif self._agent.roles and not request.questions:
            waiting += ", which nobody in this chat may give"
        last_lines = await mentioning(platform, place.room, deciders, waiting, how)
        append(platform, post.key, messages, last_lines)
        if platform.has_buttons:
            buttons = tuple(Button(choice.label, choice.command) for choice in choices)
            messages[-1] = replace(messages[-1], buttons=buttons)
        key = messages[-1].key
        stays = described.get(key, Outgoing(key, "", ""))
        return messages, OpenPost(
            key,
            post.session,
            request.request_id,
            place,
            text=stays.text,
            plain=stays.plain,
            choices={choice.emoji: choice.command for choice in choices if choice.emoji},
        )

    def _deciders(self, request: ApprovalRequested) -> list[str]:
        """Return whom `request` waits for. If that can be the asker, nobody else is disturbed."""
        agent, users = self._agent, self._users()
        deciders = [user for user in users if user == request.sender]
        if agent.roles and request.kind != "question":
            roles = [name for name, role in agent.roles.items() if request.role in role.approves]
            approvers = [user for user in users if (users[user] or agent.default_role) in roles]
            if request.sender not in approvers:
                deciders = approvers
        return deciders[:_MAX_MENTIONS]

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


def _with_answer_in_help(text: str) -> str:
    """`/answer` is the connector's own command, so the harness does not list it."""
    return text.replace("\n- /help:", "\n- /answer ID TEXT: answer the agent's question\n- /help:")


def _describe_request(request: ApprovalRequested) -> list[Block]:
    blocks = [Block(request.detail, render_code)]
    if not wording.repeats_question(request):
        blocks.insert(0, Block(request.summary))
    for question in request.questions:
        lines = [question.text]
        lines += [f"#{number} {option}" for number, option in enumerate(question.options, 1)]
        blocks.append(Block("\n".join(lines)))
    return blocks


def _choices(request: ApprovalRequested) -> list[_Choice]:
    choices, request_id = [], request.request_id
    if not request.questions:
        choices.append(_Choice("Approve", f"/approve {request_id}", "👍"))
        if request.offers_session:
            choices.append(
                _Choice("Approve for this session", f"/approve {request_id} session", "🔁")
            )
    elif len(request.questions) == 1 and not request.questions[0].secret:
        for number, option in enumerate(request.questions[0].options[:_MAX_OPTION_BUTTONS], 1):
            choices.append(_Choice(option[:60].strip() or "…", f"/answer {request_id} #{number}"))
    return [*choices, _Choice("Deny", f"/deny {request_id}", "👎")]


def _how_to_settle(request: ApprovalRequested, choices: list[_Choice], platform: Platform) -> str:
    """Return the rest of the sentence that says whom it waits for, and the lines after that."""
    prefix, request_id, lines = platform.command_prefix, request.request_id, ["."]
    if 0 < request.timeout_s <= _LONGEST_STATED_EXPIRY_S:
        lines = [f". It expires in {duration(request.timeout_s)}."]
    if any(question.secret for question in request.questions):
        lines.append(
            "This asks for a secret, which I do not take from a chat. Do not write it here."
        )
        lines.append(f"Answer in Midturn's console, or reply {prefix}deny {request_id}")
    elif request.questions:
        lines.append(wording.how_to_answer(request, prefix))
    elif platform.takes_reactions or platform.has_buttons:
        if platform.takes_reactions:
            reactions = ", ".join(f"{choice.emoji} to {choice.label.lower()}" for choice in choices)
            lines.append(f"React with {reactions}.")
        lines.append(
            f"Or reply {prefix}approve {request_id}, or {prefix}deny {request_id} and why."
        )
    else:
        lines.append(wording.how_to_decide(request, prefix))
    return "\n".join(lines)
