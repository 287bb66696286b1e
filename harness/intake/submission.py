"""Makes a `Message` of what a caller submits, and checks that it can be taken."""

import hashlib
import os
import stat
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import anyio
import msgspec
from msgspec import Struct
from msgspec.structs import replace

from harness.errors import ConfigError, check_type
from harness.intake.images import Image, load_images
from harness.intake.limits import (
    MAX_FILE_BYTES,
    MAX_FILES,
    Rejected,
    check_key,
    check_text,
    fit_message,
)
from harness.queue import prompt
from harness.queue.message import Kind, Message, Quote, Reason, Result, SavedFile
from harness.queue.model import Priority, Route, State
from harness.queue.settings import Mode, choose
from harness.queue.text import clip, encodable
from harness.receipts import Receipt
from harness.sessions.lanes import MAIN, default_priority, lane_within
from harness.sessions.registry import Sessions
from harness.sessions.run import current_run
from harness.sessions.session import Session
from harness.store.records import PastMessage
from harness.team import Team
from harness.validation.validator import MAX_SCHEMA_CHARS
from harness.workspaces.files import File, Uploads

_MAX_TIME = 1e300
GivenFile: TypeAlias = os.PathLike[str] | File
_MAX_NAME_CHARS = 255


# From the arguments of a call. A wrong one raises `ConfigError`.


def make_message(
    kind: Kind,
    session: str,
    text: str,
    *,
    sender: str | None = None,
    route: Route | None = None,
    message_id: str | None = None,
    lane: str | None = None,
    priority: Priority | str | None = None,
    result: Result | None = None,
    role: str | None = None,
    output_schema: Mapping[str, Any] | None = None,
) -> Message:
    check_key("session", session)
    if message_id is not None:
        check_key("message_id", message_id)
    check_type("text", text, str, "a str")
    if route is not None:
        check_type("route", route, Route, "a Route")
    if lane is not None:
        check_key("lane", lane)
    check_type("role", role, str | None, "a role's name")
    parent = current_run.get()
    if parent and role is None and not parent.over.is_set():
        role = parent.origin.role  # What a run's tool asks for is that run's doing.
    if parent and not parent.over.is_set() and parent.session != session:
        lane = lane_within(parent.origin.lane, lane)
    lane = lane or MAIN
    if priority is None:
        rank = default_priority(lane)
    else:
        rank = choose(Priority, priority)
    message = Message(
        message_id or "", text, session, sender, route, (), lane, rank, kind, result, role
    )
    if output_schema is None:
        return message
    return msgspec.structs.replace(message, output_schema=_as_json(output_schema))


def with_context(message: Message, context: Sequence[Quote], sender_name: str | None) -> Message:
    check_type("sender_name", sender_name, str | None, "a str")
    check_type("context", context, list | tuple, "a list of quotes")
    for quote in context:
        check_type("each of context", quote, Quote, "a Quote")
    if not (context or sender_name):
        return message
    return replace(message, context=tuple(context), sender_name=prompt.shown_name(sender_name))


def _as_json(schema: Mapping[str, Any]) -> str:
    """Encode a schema. Whether it is valid is checked later, since that can take long."""
    check_type("output_schema", schema, Mapping, "a JSON Schema, as a mapping")
    try:
        encoded = msgspec.json.encode(dict(schema)).decode()
        if len(encoded) > MAX_SCHEMA_CHARS:
            raise ConfigError(f"it is longer than {MAX_SCHEMA_CHARS:,} characters")
    except (ValueError, TypeError, RecursionError) as error:
        raise ConfigError(f"bad output_schema: {error}") from error
    return encoded


def make_result(
    session: str,
    text: str,
    run_id: str,
    ended_at: float | None,
    created_at: float | None,
    metadata: Mapping[str, object] | None,
    route: Route | None,
    role: str | None,
    sender: str | None,
) -> Message:
    check_type("text", text, str, "a str")
    check_type("metadata", metadata, Mapping | None, "a mapping")
    check_key("run_id", run_id)
    ended_at = _unix_time("ended_at", ended_at, time.time())
    created_at = _unix_time("created_at", created_at, ended_at)
    fields = {encodable(str(key)): encodable(str(value)) for key, value in (metadata or {}).items()}
    result = Result(ended_at, created_at, run_id, prompt.metadata_line(fields))
    text = encodable(prompt.clip_result(text))
    return make_message(
        Kind.RESULT,
        session,
        text,
        sender=sender,
        route=route,
        message_id=f"result:{run_id}",
        result=result,
        role=role,
    )


def _unix_time(name: str, value: float | None, default: float) -> float:
    if value is None:
        return default
    check_type(name, value, int | float, "a Unix time")
    if not abs(value) < _MAX_TIME:
        raise ConfigError("ended_at and created_at must be finite numbers")
    return float(value)


# From the content. What cannot be used raises `Rejected`, which becomes a receipt.


class Submission(Struct):
    """A message on its way in, with the images and files that have yet to be read."""

    message: Message
    """If its id is empty it gets a new one, and so cannot be a duplicate."""
    images: Sequence[Image] = ()
    files: Sequence[GivenFile] = ()
    mode: Mode | None = None
    may_be_command: bool = False
    fault: Reason | None = None
    """What another host has found wrong with it."""

    @property
    def has_more_than_text(self) -> bool:
        return bool(self.images or self.files or self.message.images or self.message.files)


def with_default_role(message: Message, team: Team) -> Message:
    if message.role is None and team.roles.default is not None:
        return replace(message, role=team.roles.default)
    return message


async def check_message(submission: Submission, team: Team) -> Message:
    """Check the role and the text, cut the context to fit, and load the images."""
    message = submission.message
    if submission.fault:
        raise Rejected(submission.fault.code, submission.fault.text)
    _check_role(message, team)
    may_be_empty = submission.has_more_than_text or message.kind is not Kind.CHAT
    message = fit_message(message, team.max_input_chars, may_be_empty=may_be_empty)
    if not submission.images:
        return message
    return replace(message, images=await load_images(submission.images))


def _check_role(message: Message, team: Team) -> None:
    # A compaction has no text, and takes the role of the run before it.
    if message.role is None and team.roles and message.kind is not Kind.COMPACT:
        raise Rejected("unknown_role", "the message has no role, and there is no default role")
    try:
        team.roles.get(message.role)
    except ConfigError as error:
        raise Rejected("unknown_role", str(error)) from None


def check_session_takes(session: Session, message: Message, *, with_files: bool) -> None:
    """Check that the session's profile still exists, and that its runtime can take the message."""
    choices = session.journal.record.choices
    try:
        session.team.profile(choices.profile)
    except ConfigError as error:
        raise Rejected("unknown_profile", str(error)) from None
    if not (with_files or message.output_schema or message.plan):
        return
    abilities = session.team.abilities(choices)
    if with_files and not abilities.has_local_files:
        text = "the agent does not work on this machine, so it cannot be given files"
        raise Rejected("unsupported", text)
    if message.output_schema and "output_schema" not in abilities.takes:
        raise Rejected("unsupported", "this session's runtime takes no output schema")
    if message.plan and "plan" not in abilities.takes:
        raise Rejected("unsupported", "this session's runtime has no plan mode")


async def save_files(
    message: Message, files: Sequence[GivenFile], uploads: Uploads, sessions: Sessions
) -> Message:
    """Save the files where the agent can read them, and return the message that names them."""

    def needed() -> list[SavedFile]:
        queues = [session.queue.entries for session in sessions.busy.values()]
        entries = [entry for each in queues for entry in (*each.waiting, *each.delivered)]
        return [file for entry in entries for file in entry.message.files]

    if sessions.travel and not uploads.is_lasting:
        text = "with several hosts, files need a state_dir on storage that all of them share"
        raise Rejected("unsupported", text)
    loaded = await load_files(files)
    try:
        return replace(message, files=await uploads.save(message.session, loaded, needed))
    except OSError as error:
        raise Rejected("overloaded", f"the files cannot be kept: {error}") from error


async def load_files(files: Sequence[GivenFile]) -> list[File]:
    """Read and check the files, off the event loop."""
    if len(files) > MAX_FILES:
        raise Rejected("too_large", f"too many files: {len(files)}, and the limit is {MAX_FILES}")
    return await anyio.to_thread.run_sync(_load_files, files)


def _load_files(files: Sequence[GivenFile]) -> list[File]:
    loaded, room = [], MAX_FILE_BYTES
    for number, file in enumerate(files, 1):
        if isinstance(file, os.PathLike):
            file = _read(Path(file), room)
        elif not isinstance(file, File):
            # A str may be a chat user's text, which must never name a file of the host's.
            kind = type(file).__name__
            raise Rejected("bad_file", f"file {number} must be a Path or a File, not {kind}")
        room -= len(file.data)
        if room < 0:
            raise Rejected("too_large", f"the files are larger than {MAX_FILE_BYTES:,} bytes")
        loaded.append(File(encodable(clip(str(file.name), _MAX_NAME_CHARS)), file.data))
    return loaded


def _read(path: Path, room: int) -> File:
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise Rejected("bad_file", f"{path} is not a regular file")
        with path.open("rb") as handle:
            return File(path.name, handle.read(room + 1))
    except (OSError, ValueError) as error:
        raise Rejected("bad_file", f"{path} cannot be read: {error}") from error


# From a message that was accepted earlier


def check_edit(message: Message, max_chars: int) -> None:
    """Raise `ConfigError` unless the edited message could have been submitted as it is now."""
    if message.kind not in (Kind.CHAT, Kind.REVIEW):
        raise ConfigError(f"a {message.kind} has no text of a person's to edit")
    has_more = bool(message.images or message.files or message.context)
    may_be_empty = has_more or message.kind is Kind.REVIEW
    try:
        check_text(message, max_chars, may_be_empty=may_be_empty)
    except Rejected as error:
        raise ConfigError(f"the edit is refused: {error.reason.text}") from None


def no_such_message(message_id: str) -> ConfigError:
    return ConfigError(f"this session has no message {message_id!r:.60}")


def make_retry(message_id: str, receipt: Receipt | None, past: PastMessage | None) -> Message:
    """Copy a failed message. The new id follows from the old, so asking twice runs it once."""
    if receipt is None:
        raise no_such_message(message_id)
    if receipt.state is not State.FAILED:
        raise ConfigError(f"only a failed message can be retried, and this is {receipt.state}")
    if past is None or past.failed is None:
        raise ConfigError("the message's text is not in the history; send it again")
    digest = hashlib.sha256(message_id.encode()).hexdigest()[:16]
    return replace(past.failed, id=f"retry:{digest}")
