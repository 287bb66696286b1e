"""The form of a call between hosts, and which calls there are.

During a rolling upgrade two releases talk to each other, so a call's name and arguments never
change: a new need gets a new call. A host that does not know one answers with an error.
"""

import secrets
import typing
from collections.abc import Awaitable, Callable, Sequence
from enum import Enum, auto
from functools import cache
from typing import Any, TypeAlias

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from harness import errors
from harness.errors import ConfigError, MidturnError
from harness.events import ReceiptChanged
from harness.host.session_calls import SessionCalls
from harness.intake.limits import Rejected, storable
from harness.intake.submission import Submission, check_message, load_files
from harness.queue.message import Message, Reason
from harness.queue.settings import Mode, QueueSettings
from harness.sessions.status import Status
from harness.team import Team
from harness.workspaces.files import File

Function: TypeAlias = Callable[..., Awaitable[Any]]


class SubmitPayload(Struct):
    """A submission, as it is sent to the host that owns its session."""

    message: Message
    files: list[File] = []
    mode: Mode | None = None
    may_be_command: bool = False
    fault: Reason | None = None


async def to_payload(submission: Submission, team: Team) -> SubmitPayload:
    """Paths are read here, where they mean something. The owner records what was wrong.

    The message gets its id now, so that the next owner finds it if the call is made again.
    """
    message = submission.message
    submission.message = replace(message, id=message.id or secrets.token_hex(8))
    try:
        message = await check_message(submission, team)
        files = []
        if submission.files:
            files = await load_files(submission.files)
    except Rejected as error:
        return SubmitPayload(storable(submission.message), fault=error.reason)
    return SubmitPayload(message, files, submission.mode, bool(submission.may_be_command))


async def submit(calls: SessionCalls, session: str, payload: SubmitPayload) -> ReceiptChanged:
    submission = Submission(
        payload.message, (), payload.files, payload.mode, payload.may_be_command, payload.fault
    )
    return (await calls.intake.accept(submission)).snapshot()


class CallKind(Enum):
    """Whether a call keeps its place in the session's order, and whether it may be repeated."""

    READS = auto()
    """It waits for no earlier call, and is made again if its owner dies."""
    DECIDES = auto()
    """The same. A request does not outlive its owner, so the second answer is true."""
    REPEATABLE = auto()
    """It keeps its place among the session's messages, and twice is as good as once."""
    ONCE = auto()
    """It keeps its place, and a second answer might be untrue."""
    LONG = auto()
    """It is not repeated either, and keeps no place, since a stop must be able to pass it."""


async def give_up(calls: SessionCalls, session: str) -> bool:
    """Another host wants to fork into the session. Return False if the session has work."""
    return session not in calls.sessions.busy


async def clear_lane(calls: SessionCalls, lane: str) -> int:
    """This call is for a whole host, so its lane stands where the others have a session."""
    return await calls.clear_lane(lane)


CALL_KINDS: dict[Function, CallKind] = {
    SessionCalls.status: CallKind.READS,
    SessionCalls.history: CallKind.READS,
    SessionCalls.diff: CallKind.READS,
    SessionCalls.worktree: CallKind.READS,
    SessionCalls.approve: CallKind.DECIDES,
    SessionCalls.deny: CallKind.DECIDES,
    SessionCalls.approve_for_session: CallKind.DECIDES,
    SessionCalls.deny_with_reason: CallKind.DECIDES,
    SessionCalls.answer: CallKind.DECIDES,
    submit: CallKind.REPEATABLE,
    give_up: CallKind.REPEATABLE,
    clear_lane: CallKind.REPEATABLE,
    SessionCalls.stop: CallKind.REPEATABLE,
    SessionCalls.configure: CallKind.REPEATABLE,
    SessionCalls.attach: CallKind.REPEATABLE,
    SessionCalls.forget: CallKind.REPEATABLE,
    SessionCalls.remove_idle_worktree: CallKind.REPEATABLE,
    SessionCalls.cancel: CallKind.ONCE,
    SessionCalls.cancel_as: CallKind.ONCE,
    SessionCalls.edit: CallKind.ONCE,
    SessionCalls.edit_as: CallKind.ONCE,
    SessionCalls.promote: CallKind.ONCE,
    SessionCalls.fork: CallKind.ONCE,
    SessionCalls.undo: CallKind.ONCE,
    SessionCalls.sync: CallKind.LONG,
    SessionCalls.publish: CallKind.LONG,
}
_BY_NAME = {function.__name__: function for function in CALL_KINDS}
_ERRORS = {
    error.__name__: error
    for error in (
        errors.ConfigError,
        errors.NotAllowed,
        errors.StartupError,
        errors.StoreError,
        errors.UnknownRequest,
    )
}


class Moved(Exception):
    """The host that was asked does not own the session, and has done nothing."""


class Request(Struct):
    caller: str
    name: str
    session: str
    arguments: Raw


class _Answer(Struct, omit_defaults=True):
    value: Raw = Raw(b"null")
    moved: bool = False
    error: str | None = None
    text: str = ""


class _SentStatus(Status, frozen=True):
    """msgspec cannot read the `Mode | str` of `QueueSettings`."""

    settings: Any


@cache
def _types(function: Function) -> tuple[Any, Any]:
    """Return the types of the arguments after the session, and the type of the result."""
    hints = typing.get_type_hints(function)
    hints.pop("calls", None)
    _, *arguments, result = hints.values()
    return tuple[*arguments], result  # type: ignore[valid-type]


def write_request(
    caller: str, function: Function, session: str, arguments: Sequence[object]
) -> bytes:
    try:
        raw = Raw(msgspec.json.encode(arguments))
        return msgspec.json.encode(Request(caller, function.__name__, session, raw))
    except (UnicodeError, TypeError) as error:
        raise ConfigError(f"the call cannot be passed to the session's host: {error}") from None


def read_request(data: bytes) -> Request:
    return msgspec.json.decode(data, type=Request)


def read_call(request: Request) -> tuple[Function, Sequence[object]]:
    function = _BY_NAME.get(request.name)
    if function is None:
        raise ConfigError(f"the session's host is too old for the call {request.name}; upgrade it")
    try:
        return function, msgspec.json.decode(request.arguments, type=_types(function)[0])
    except msgspec.ValidationError as error:
        raise ConfigError(f"{request.name} has a wrong argument: {error}") from None


def write_result(value: object) -> bytes:
    return msgspec.json.encode(_Answer(Raw(msgspec.json.encode(value))))


def write_error(error: Exception) -> bytes:
    if isinstance(error, Moved):
        return msgspec.json.encode(_Answer(moved=True))
    text = str(error).encode(errors="replace").decode()
    for name, kind in _ERRORS.items():
        if isinstance(error, kind):
            return msgspec.json.encode(_Answer(error=name, text=text))
    return msgspec.json.encode(_Answer(error="", text=f"the session's host has failed: {text}"))


def read_answer(function: Function, data: bytes) -> Any:
    """Raises what the call raised, or `Moved`."""
    answer = msgspec.json.decode(data, type=_Answer)
    if answer.moved:
        raise Moved
    if answer.error is not None:
        raise _ERRORS.get(answer.error, MidturnError)(answer.text)
    if function is SessionCalls.status:
        fields = msgspec.structs.asdict(msgspec.json.decode(answer.value, type=_SentStatus))
        return Status(settings=QueueSettings(**fields.pop("settings")), **fields)
    return msgspec.json.decode(answer.value, type=_types(function)[1])
