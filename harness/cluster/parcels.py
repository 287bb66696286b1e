"""A submission, packed for the host that owns its session."""

import secrets

from msgspec import Struct
from msgspec.structs import replace

from harness.events import ReceiptChanged
from harness.host.calls import SessionCalls
from harness.intake import content
from harness.intake.content import Submission
from harness.intake.files import load_files
from harness.intake.limits import Rejected, storable
from harness.queue.message import Message, Reason
from harness.queue.settings import Mode
from harness.team import Team
from harness.workspaces.files import File


class Parcel(Struct):
    message: Message
    files: list[File] = []
    mode: Mode | None = None
    may_be_command: bool = False
    fault: Reason | None = None


async def pack(submission: Submission, team: Team) -> Parcel:
    """Paths are read here, where they mean something. The owner records what was wrong.

    The message gets its id now, so that the next owner finds it if the call is made again.
    """
    message = submission.message
    submission.message = replace(message, id=message.id or secrets.token_hex(8))
    try:
        message = await content.check_message(submission, team)
        files = []
        if submission.files:
            files = await load_files(submission.files)
    except Rejected as error:
        return Parcel(storable(submission.message), fault=error.reason)
    return Parcel(message, files, submission.mode, bool(submission.may_be_command))


async def submit(calls: SessionCalls, session: str, parcel: Parcel) -> ReceiptChanged:
    submission = Submission(
        parcel.message, (), parcel.files, parcel.mode, parcel.may_be_command, parcel.fault
    )
    return (await calls.intake.accept(submission)).snapshot()
