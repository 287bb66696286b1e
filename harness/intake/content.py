"""Checks what a message holds against the limits, and against what its session can take."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from harness.errors import ConfigError
from harness.intake.files import GivenFile, load_files
from harness.intake.images import Image, load_images
from harness.intake.limits import Rejected, check_text
from harness.queue.message import Kind, Message, Reason, SavedFile
from harness.queue.settings import Mode
from harness.sessions.registry import Sessions
from harness.sessions.session import Session
from harness.team import Team
from harness.workspaces.files import FileShelf


class Submission(Struct):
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
    """Returns the message with its images. Raises `Rejected`."""
    message = submission.message
    if submission.fault:
        raise Rejected(submission.fault.code, submission.fault.text)
    _check_role(message, team)
    may_be_empty = submission.has_more_than_text or message.kind is not Kind.CHAT
    check_text(message, team.max_input_chars, may_be_empty=may_be_empty)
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
    """Raises `Rejected`."""
    choices = session.journal.record.choices
    try:
        session.team.profile(choices.profile)
    except ConfigError as error:
        raise Rejected("unknown_profile", str(error)) from None
    if not (with_files or message.output_schema):
        return
    abilities = session.team.abilities(choices)
    if with_files and not abilities.has_local_files:
        text = "the agent does not work on this machine, so it cannot be given files"
        raise Rejected("unsupported", text)
    if message.output_schema and "output_schema" not in abilities.takes:
        raise Rejected("unsupported", "this session's runtime takes no output schema")


async def with_files(
    message: Message, files: Sequence[GivenFile], shelf: FileShelf, sessions: Sessions
) -> Message:
    """Raises `Rejected`."""

    def needed() -> list[SavedFile]:
        queues = [session.queue.entries for session in sessions.busy.values()]
        entries = [entry for each in queues for entry in (*each.waiting, *each.delivered)]
        return [file for entry in entries for file in entry.message.files]

    if sessions.travel and not shelf.is_lasting:
        text = "with several hosts, files need a state_dir on storage that all of them share"
        raise Rejected("unsupported", text)
    loaded = await load_files(files)
    try:
        return replace(message, files=await shelf.save(message.session, loaded, needed))
    except OSError as error:
        raise Rejected("overloaded", f"the files cannot be kept: {error}") from error
