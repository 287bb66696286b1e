"""What the store keeps, and the batch of changes that is its only kind of write."""

import hashlib
from collections.abc import Callable, Iterable
from enum import StrEnum, auto
from typing import Any, Literal, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from harness.events import ApprovalResolved, Event, ReceiptChanged
from harness.queue.entry import Entry
from harness.queue.message import Message, Quote
from harness.queue.model import Route, State, Unanswered
from harness.queue.work import WorkRecord
from harness.store.posts import NewPost

MAX_HISTORY_PAGE = 1000


class Choices(Struct, frozen=True, omit_defaults=True):
    """What has been chosen for a session. It is stored, so fields are only ever added."""

    by_host: str | None = None
    by_chat: str | None = None
    by_channel: str | None = None
    """These three are profiles."""
    channel: str | None = None
    model: str | None = None
    effort: str | None = None

    @property
    def granted(self) -> str | None:
        """The profile that the host has given the session. Chat may choose none that is wider."""
        return self.by_host or self.by_channel

    @property
    def profile(self) -> str | None:
        return self.by_chat or self.granted


class Checkpoint(Struct, frozen=True):
    """A session as it was before one run in its worktree."""

    run: str
    source: str
    """The user's folder, of which that is a worktree."""
    commit: str
    role: str | None
    mark: str | None = None
    after: str | None = None
    """The commit with the files as the run left them, if that is known."""
    request: str = ""
    """The first line of what the run was asked."""
    empty_runs_since: int = 0
    """The later runs that left no trace, and so have no checkpoint."""


class Undoing(Struct, frozen=True):
    """An undo whose files have yet to go back, from the commit `newest` to `commit`."""

    run: str
    source: str
    commit: str
    newest: str
    thread: str | None
    """The one that it has left."""
    request: str = ""
    passed_over: int = 0


class PublishState(StrEnum):
    RUNNING = auto()
    DONE = auto()
    FAILED = auto()
    """The command failed, or was cut off. It may have done its work all the same."""


class Publication(Struct, frozen=True):
    """A session's last publish, and how the profile's command has fared with it."""

    commit: str
    state: PublishState
    message_id: str | None
    route: Route | None


class Grant(Struct, frozen=True):
    """One thing that has been approved for the rest of a session."""

    digest: str
    """Of the thing, and of the role and the profile that it was approved for."""
    by_role: str | None = None


class MovedMark(Struct, frozen=True):
    """Of a run that left `thread` when `unanswered` was taken out of it."""

    place: str
    """What the runtime now calls the place where that run began."""
    thread: str | None
    unanswered: tuple[Unanswered, ...]


class SessionRecord(Struct, omit_defaults=True):
    """It is stored, so fields are only ever added. A field is replaced, never changed in place."""

    thread: str | None = None
    fresh: bool = False
    """`/new` was sent: the next run starts a new conversation."""
    override: dict[str, Any] = {}
    work: WorkRecord = WorkRecord()
    run: str | None = None
    approvals: tuple[str, ...] = ()
    """With `run`: what is open, so that the next process can announce its end."""
    grants: tuple[Grant, ...] = ()
    choices: Choices = Choices()
    held_by: str | None = None
    """The profile whose own runtime has the conversation. `None` for the harness's runtime."""
    past_threads: tuple[str, ...] = ()
    """Those that it had left before `Batch.threads` came to list them. Their runtime is unknown."""
    checkpoints: tuple[Checkpoint, ...] = ()
    """Of this conversation's last runs, oldest first."""
    undoing: Undoing | None = None
    worktrees: dict[str, str] = {}
    """By the user's folder, the id of the worktree with the session's work."""
    requesters: dict[str, str] = {}
    """Who has asked for the changes since the last publish, each with the first such run."""
    publication: Publication | None = None
    failed_recoveries: int = 0
    """How many hosts have died or stalled while they were resuming this session's work."""
    failed_loads: int = 0
    """How many have done so while they were loading its messages."""
    unanswered: dict[str, tuple[Unanswered, ...]] = {}
    """By thread, what must leave its history before the model reads that again.

    A thread that the session has left keeps its entry, since it can be attached again.
    """
    moved_marks: dict[str, MovedMark] = {}
    """By the mark that the run gave, oldest first."""
    stopped: bool = False
    """Its runtime `starts_turns`, and it has had no new work since a stop."""

    def place_of(self, mark: str | None) -> str | None:
        """What to ask the runtime for, to copy the conversation up to that mark."""
        if mark in self.moved_marks:
            return self.moved_marks[mark].place
        return mark

    def ever_unanswered_in(self, thread: str) -> list[Unanswered]:
        """Also what has been taken out, since another host may have the thread from before that."""
        moved = (each for each in self.moved_marks.values() if each.thread == thread)
        return [*self.unanswered.get(thread, ()), *(it for each in moved for it in each.unanswered)]

    def unanswered_in_copy(
        self, copy: str | None, cut_at: str | None
    ) -> dict[str, tuple[Unanswered, ...]]:
        """The entry of `unanswered` for a copy of the session's thread, if it needs one."""
        owed = self.unanswered.get(self.thread or "", ())
        if cut_at in self.moved_marks:  # It may be copied from the history as that was then.
            owed += self.moved_marks[cut_at].unanswered
        if not (owed and copy):
            return {}
        return {copy: owed}

    @property
    def busy(self) -> bool:
        """Whether the next process has something to do here, even if no message is left."""
        is_publishing = self.publication and self.publication.state is PublishState.RUNNING
        return bool(self.run or self.approvals or self.work.busy or is_publishing)


class MessageChange(Struct):
    entry: Entry
    receipt: ReceiptChanged | None
    """Its latest. A summary has none."""
    is_new: bool
    """It has just come, or been edited. Only then is the message written, as it can be large."""
    arrival: ReceiptChanged | None = None
    """Its first receipt, whose `seq` and `at` are kept with the message."""


class HistoryItem(Struct, frozen=True, kw_only=True):
    """A message or a reply, whole, or the mark that an undo has taken back the run `run`."""

    seq: int = 0
    """Of the event that first announced it."""
    at: float = 0
    kind: Literal["message", "reply", "undo"]
    text: str
    run: str | None = None
    id: str | None = None
    sender: str | None = None
    role: str | None = None
    state: State | None = None
    files: tuple[str, ...] = ()
    images: int = 0
    edited_by: str | None = None
    editor_role: str | None = None
    work: Literal["review", "compact"] | None = None
    context: tuple[Quote, ...] = ()
    """From `id` to here: a message's."""
    answers: tuple[str, ...] = ()
    """The ids of the messages that a reply answers."""


class HistoryChange(Struct):
    item: HistoryItem
    event: Event
    """The one that first announced it. It may be in the same batch, and have no `seq` yet."""
    mark: str | None = None
    failed: Message | None = None
    """Kept whole, so that it can be tried again."""

    def dated(self) -> HistoryItem:
        return replace(self.item, seq=self.event.seq or 0, at=self.event.at or 0)


class HistoryCopy(Struct):
    source: str
    to: str
    before_run: str | None


class PastMessage(Struct, frozen=True):
    run: str | None
    mark: str | None
    failed: Message | None


class TokenCount(Struct, frozen=True):
    """What the runs that one sender started have used of one model."""

    sender: str | None
    model: str | None
    input_tokens: int
    cached_input_tokens: int
    output_tokens: int


USAGE_DAYS = 400
"""For how many days each sender's daily totals are kept."""


def day_of(unix_time: float) -> int:
    """The number of the UTC day."""
    return int(unix_time // 86_400)


def payer_of(sender: str | None) -> str:
    """Whose daily total a sender's tokens join. For `NAME (via TOKEN)`, that is the token's."""
    _, via, token = (sender or "").rpartition(" (via ")
    if via and token.endswith(")"):
        return token.removesuffix(")")
    return sender or ""


def alias_of(name: str) -> str:
    """Daily totals outlast `forget`, so they hold this in place of a payer's or a model's name."""
    return hashlib.sha256(name.encode(errors="replace")).hexdigest()[:32]


def named_totals(
    totals: Iterable[tuple[str, str, int, int, int]], spenders: Iterable[tuple[str, str]]
) -> list[TokenCount]:
    """Give aliases the names of the `spenders`, which are the senders and models of sessions."""
    names = {alias_of(""): ""}
    for sender, model in spenders:
        names |= {alias_of(name): name for name in (payer_of(sender), model)}

    def name_of(alias: str) -> str | None:
        return names.get(alias, f"forgotten-{alias[:8]}") or None

    counts = [TokenCount(name_of(row[0]), name_of(row[1]), *row[2:]) for row in totals]
    return sorted(counts, key=lambda count: (count.sender or "", count.model or ""))


class Edit(StrEnum):
    """A transcript that is too large for one commit is written as a draft, which nobody reads."""

    APPEND = auto()
    REPLACE = auto()
    ADD_TO_DRAFT = auto()
    ADOPT_DRAFT = auto()
    """The draft replaces the transcript."""
    DROP_DRAFT = auto()


class TranscriptChange(Struct):
    session: str
    edit: Edit
    items: tuple[bytes, ...] = ()


TRANSCRIPT_PAGE_BYTES = 1024 * 1024
TRANSCRIPT_PAGE_ITEMS = 1000
"""One read of a transcript, or one commit of a draft, ends with the item that fills either."""
SWEPT_BYTES = 4 * 1024 * 1024
"""How much of the discarded items one step deletes."""


class TranscriptPage(Struct):
    items: dict[int, bytes]
    """By their positions, which rise."""
    end: int
    """The position of the transcript's last item, or where the page began if it is empty."""


class HeldThread(Struct, frozen=True):
    thread: str
    held_by: str | None
    """As in `SessionRecord`."""


class Forgotten(Struct, frozen=True):
    """What the hosts need to delete their copies. One may be down, so it is kept for good."""

    session: str
    threads: tuple[HeldThread, ...] = ()
    folder: str = ""
    """The name of the folder with its files. The store keeps this, and not the session's key."""
    at: float = 0
    """Unix time."""


class Activity(Struct):
    """What a batch changes of a session's `Listing`. A session with no record keeps none of it."""

    at: float | None = None
    """The Unix time of its newest message, reply, request, notice or end of a run."""
    drops_title: bool = False
    """Its conversation has been left, so the title that is stored goes."""
    title: str | None = None
    """It is stored only if the session then has none."""


class Listing(Struct, frozen=True):
    """A session as a list shows it."""

    session: str
    title: str | None = None
    """The start of its conversation's first message. It is pruned at the history's age."""
    active_at: float = 0
    """Unix time, or 0 if nothing has been said in it."""


class Batch(Struct):
    """Changes that are committed together, or not at all."""

    messages: dict[tuple[str, str], MessageChange] = {}
    sessions: dict[str, SessionRecord] = {}
    events: list[Event] = []
    transcripts: list[TranscriptChange] = []
    attachments: dict[tuple[str, str], bytes] = {}
    """By session and id. Each comes with the event that announces it."""
    history: list[HistoryChange] = []
    history_copies: list[HistoryCopy] = []
    """Each comes with the record of its new session."""
    forgotten: list[Forgotten] = []
    """Sessions of which all is deleted that earlier batches stored. Each comes with an event."""
    posts: list[NewPost] = []
    resolved: list[ApprovalResolved] = []
    """Both are made from `events`, for the outboxes."""
    threads: list[tuple[str, HeldThread]] = []
    """With their sessions: threads that `forget` will have to delete. Each comes with a record."""
    activity: dict[str, Activity] = {}
    """By session. Each comes with an event or a record."""

    def __bool__(self) -> bool:
        return bool(self.messages or self.sessions or self.events or self.transcripts)

    def touched(self) -> set[str]:
        """The sessions that it changes. Its other parts come with an event or a record."""
        sessions = {session for session, _ in self.messages} | set(self.sessions)
        sessions.update(event.session for event in self.events)
        sessions.update(change.session for change in self.transcripts)
        return sessions


class Unsettled(Struct):
    """A message that has no outcome yet."""

    entry: Entry
    receipt: ReceiptChanged | None
    arrival: ReceiptChanged | None = None
    """The receipt, with the `seq` and `at` of the first one."""


EVENT_PAGE_BYTES = 64 * 1024
"""A stalled subscriber keeps its page, so this is what each one can cost."""
PAGE_BYTES = 256 * 1024
"""A page of history or of posts ends with the item that fills this, whatever its `limit`."""

_Item = TypeVar("_Item")


def one_page(items: Iterable[_Item], size_of: Callable[[_Item], int]) -> list[_Item]:
    page, size = [], 0
    for item in items:
        page.append(item)
        size += size_of(item)
        if size >= PAGE_BYTES:
            break
    return page


class EventPage(Struct):
    events: list[Event]
    pruned_seq: int
    """Whoever stands before this `seq` has missed an event. It is read with the page, at once."""


class Retention(Struct, frozen=True):
    events: int
    receipts_s: float
    sessions_s: float = 180 * 86_400
    attachment_bytes: int = 512 * 1024 * 1024
    """Of all attachments together. Within that, they are kept as long as receipts."""
    history_s: float = 30 * 86_400


class Pruned(Struct, frozen=True):
    events: int = 0
    receipts: int = 0
    sessions: int = 0
    attachments: int = 0
    history: int = 0
    posts: int = 0
