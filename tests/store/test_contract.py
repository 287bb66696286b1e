"""What harness/store/contract.py promises, on every store. A new one joins conftest.py."""

import anyio
import msgspec
import pytest

from harness import Route, State, StoreError
from harness.events import Notice, ReceiptChanged
from harness.queue.entry import Entry, Overflow, settled
from harness.queue.message import (
    Kind,
    Message,
    Outcome,
    Quote,
    Reason,
    Result,
    SavedFile,
    with_image_references,
)
from harness.queue.model import Fallback, Priority, Unanswered, Via
from harness.queue.settings import Mode
from harness.queue.transitions import Presence, Stage
from harness.queue.work import Goal, Origin, WorkRecord
from harness.store.records import (
    EVENT_PAGE_BYTES,
    PAGE_BYTES,
    SWEPT_BYTES,
    TRANSCRIPT_PAGE_BYTES,
    TRANSCRIPT_PAGE_ITEMS,
    Activity,
    Batch,
    Checkpoint,
    Choices,
    Edit,
    Forgotten,
    Grant,
    HeldThread,
    HistoryChange,
    HistoryItem,
    Listing,
    MessageChange,
    Pruned,
    Publication,
    PublishState,
    Retention,
    SessionRecord,
    TranscriptChange,
    Undoing,
    Unsettled,
)
from tests.store.clocks import in_store_time, pass_time
from tests.store.transcripts import pages_of, transcript_of

DAY_S = 86_400
FOREVER = Retention(events=10**9, receipts_s=float("inf"), sessions_s=float("inf"))
ODD_KEYS = ["a", "a\0", "a\0b", "A", "a ", "%", "1", "01", "'; --", '"', "é", "\uffff", "🙂" * 512]


def waiting(session, id):
    receipt = ReceiptChanged(session=session, id=id, state=State.QUEUED)
    return {(session, id): MessageChange(Entry(Message(id, "text", session)), receipt, True)}


def answered(session, id):
    entry = settled(Message(id, "text", session), Outcome(State.ANSWERED))
    receipt = ReceiptChanged(session=session, id=id, state=State.ANSWERED, reply=session + id)
    return {(session, id): MessageChange(entry, receipt, False)}


def notices(sessions):
    return [Notice(session=session, code="code", text="text") for session in sessions]


def whole_batch(session):
    transcript = TranscriptChange(session, Edit.APPEND, (session.encode(),))
    records = {session: SessionRecord(thread=session)}
    files = {(session, session): b"\xff\0" + session.encode()}
    return Batch(waiting(session, session), records, notices([session]), [transcript], files)


async def seqs(store, session=None, after=0, until=10**9, limit=1000):
    return [event.seq for event in (await store.events(session, after, until, limit)).events]


async def pruned_seq(store, session):
    return (await store.events(session, 0, 0, 0)).pruned_seq


async def assert_empty(store):
    assert (await store.last_seq(), await seqs(store), await pruned_seq(store, None)) == (0, [], 0)
    assert (await store.session("s"), await store.receipt("s", "s")) == (None, None)
    assert await store.sessions("", 10) == await store.sessions_with_work() == []
    assert await store.unsettled("s") == await transcript_of(store, "s") == []
    assert await store.attachment("s", "s") is None


async def assert_holds_whole_batch(store, key):
    [unsettled] = await store.unsettled(key)
    assert (unsettled.entry.id, (await store.receipt(key, key)).id) == (key, key)
    assert (await store.session(key)).thread == key
    assert await transcript_of(store, key) == [key.encode()]
    assert await store.attachment(key, key) == b"\xff\0" + key.encode()
    assert [event.session for event in (await store.events(key, 0, 10**9, 9)).events] == [key]


@pytest.mark.anyio
async def test_a_new_store_is_empty(store):
    await store.commit(Batch())
    assert await store.prune(Retention(1, 1, 1)) == Pruned()
    await assert_empty(store)


@pytest.mark.anyio
@pytest.mark.parametrize("spoiled", ["events", "messages", "sessions", "transcripts"])
async def test_a_batch_is_stored_whole_or_not_at_all(store, spoiled):
    batch, key = whole_batch("s"), "\ud800"
    match spoiled:
        case "events":
            batch.events += notices([key])
        case "messages":
            batch.messages |= waiting(key, "m")
        case "sessions":
            batch.sessions[key] = SessionRecord()
        case "transcripts":
            batch.transcripts.append(TranscriptChange(key, Edit.APPEND, (b"",)))
    with pytest.raises(StoreError, match="surrogates"):
        await store.commit(batch)
    await assert_empty(store)
    await store.commit(whole_batch("s"))
    await assert_holds_whole_batch(store, "s")


@pytest.mark.anyio
async def test_a_durable_store_keeps_its_id_and_contents_and_any_other_starts_anew(open_it):
    async with open_it() as first:
        await first.commit(whole_batch("s"))
        last = await first.last_seq()
    async with open_it() as second:
        assert second.id and (second.id == first.id) is second.durable
        if second.durable:
            await assert_holds_whole_batch(second, "s")
            await second.commit(Batch(events=notices("s")))
            assert await second.last_seq() > last
        else:
            await assert_empty(second)


@pytest.mark.anyio
async def test_a_call_after_closing_says_so(open_it):
    async with open_it() as store:
        pass
    with pytest.raises(StoreError, match="closed") as raised:
        await store.session("s")
    assert "corrupt" not in str(raised.value)


@pytest.mark.anyio
async def test_a_page_of_events_is_bounded_by_bytes_and_holds_at_least_one(store):
    sizes = 1, 1, EVENT_PAGE_BYTES, 1
    events = [Notice(session="s", code="code", text="x" * size) for size in sizes]
    await store.commit(Batch(events=events))
    first, second, large, last = (event.seq for event in events)
    pages = [await seqs(store, after=after) for after in (0, second, large)]
    assert pages == [[first, second], [large], [last]]


@pytest.mark.anyio
async def test_events_get_rising_numbers_and_come_back_as_they_were(store):
    events = notices("abaab")
    await store.commit(Batch(events=events[:3]))
    await store.commit(Batch(events=events[3:]))
    numbers = [event.seq for event in events]
    assert numbers == sorted(set(numbers)) and numbers[0] > 0
    assert await store.last_seq() == numbers[-1]
    assert (await store.events(None, 0, numbers[-1], 10)).events == events


@pytest.mark.anyio
async def test_events_are_paged_by_session_and_between_two_numbers(store):
    await store.commit(Batch(events=notices("abaaba")))
    a1, b1, a2, a3, b2, a4 = await seqs(store)
    assert await seqs(store, "a") == [a1, a2, a3, a4]
    assert await seqs(store, "a", after=a1, limit=2) == [a2, a3]
    assert await seqs(store, "b", after=a1, until=b2) == [b1, b2]
    assert await seqs(store, after=b1, until=a3) == [a2, a3]
    assert await seqs(store, "c") == await seqs(store, after=a4) == await seqs(store, limit=0) == []


@pytest.mark.anyio
async def test_a_receipt_is_the_latest_of_that_id_in_that_session(store):
    await store.commit(Batch(waiting("a", "1") | waiting("b", "1")))
    await store.commit(Batch(answered("a", "1") | answered("a", "2")))
    assert await store.receipt("a", "1") == answered("a", "1")["a", "1"].receipt
    assert (await store.receipt("a", "2")).reply == "a2"
    assert (await store.receipt("b", "1")).state == "queued"
    assert await store.receipt("b", "2") is None
    assert (await store.unsettled("a"), len(await store.unsettled("b"))) == ([], 1)


def fields_at_their_default(struct):
    fields = msgspec.structs.fields(struct)
    return [field.name for field in fields if getattr(struct, field.name) == field.default]


@pytest.mark.anyio
async def test_an_unsettled_message_comes_back_with_every_field(store):
    message = Message(
        id="m",
        text="Größer?\0 🙂",
        session="s",
        sender="ana",
        route=Route(channel="c", account="a", to="t", thread="h", reply_to="r"),
        images=("data:image/png;base64,AAAA",),
        lane="cron",
        priority=Priority.BACKGROUND,
        kind=Kind.RESULT,
        result=Result(2.5, 1.5, "child", "{}"),
        role="guest",
        files=(SavedFile("a.log", "/files/a.log", 3),),
        output_schema="{}",
        trace=(("traceparent", "00-1-2-01"),),
        edited_by="ben",
        editor_role="lead",
        sender_name="Ana",
        context=(Quote("Traceback", sender="ben", source="replied to"),),
        quotes_left_out=2,
        plan=True,
    )
    entry = Entry(
        message,
        order=7,
        mode=Mode.COLLECT,
        opens_via=Via.COLLECT,
        arrived=1.25,
        max_wait_s=2.5,
        stage=Stage.ENTERED,
        presence=Presence.PERHAPS_TWICE,
        delivery="d",
        tries=2,
        continued=True,
        pauses=1,
        withdrawn=Reason("stopped", "why"),
        overflow=Overflow(3, ("one", "two")),
        mark="turn",
        taken_out=True,
        was_answered=True,
        run="r",
        via=Via.STEER,
        fallback=Fallback.REVIEW,
        redelivered=True,
        reply="so far",
    )
    assert fields_at_their_default(message) + fields_at_their_default(entry) == ["outcome"]
    receipt = ReceiptChanged(session="s", id="m", state=State.SENT, route=message.route)
    await store.commit(Batch({("s", "m"): MessageChange(Entry(message), None, is_new=True)}))
    [first] = await store.unsettled("s")
    assert (first.receipt, await store.receipt("s", "m")) == (None, None)
    await store.commit(Batch({("s", "m"): MessageChange(entry, receipt, is_new=False)}))
    [found] = await store.unsettled("s")
    assert await store.images("s", "m") == message.images
    entry.message = with_image_references(message)
    assert msgspec.to_builtins(found) == msgspec.to_builtins(Unsettled(entry, receipt, receipt))
    assert (found.entry.message, found.entry.stage) == (entry.message, Stage.ENTERED)


@pytest.mark.anyio
async def test_a_sessions_record_is_replaced_whole(store):
    work = WorkRecord(Origin("ana", Route(to="t"), "cron", "lead"), Goal("Pass."), unfinished=True)
    full = SessionRecord("thread", True, {"mode": "collect", "cap": 3}, work, "run", ("r1", "r2"))
    full.choices, full.held_by = Choices("a", "b", "c", "slack", "model", "high"), "a"
    full.past_threads = ("earlier",)
    full.checkpoints = (Checkpoint("run", "folder", "commit", "lead", "mark"),)
    full.undoing = Undoing("run", "folder", "commit", "newest", "thread")
    full.worktrees, full.failed_recoveries, full.failed_loads = {"folder": "id"}, 1, 1
    full.grants, full.unanswered = (Grant("digest", "lead"),), {"thread": (Unanswered("d", "t"),)}
    full.publication = Publication("commit", PublishState.RUNNING, "m", Route(to="t"))
    full.stopped = True
    assert fields_at_their_default(full) == []
    for record in (full, SessionRecord()):
        await store.commit(Batch(sessions={"s": record}))
        assert await store.session("s") == record


@pytest.mark.anyio
async def test_a_session_has_work_while_a_message_is_unsettled_or_its_record_is_busy(store):
    records = {
        "idle": SessionRecord(thread="t"),
        "running": SessionRecord(run="r"),
        "asking": SessionRecord(approvals=("a",)),
        "goal": SessionRecord(work=WorkRecord(goal=Goal("Pass."))),
    }
    messages = waiting("waits", "1") | waiting("waits", "2") | waiting("running", "1")
    await store.commit(Batch(messages | answered("idle", "1"), records))
    assert sorted(await store.sessions_with_work()) == ["asking", "goal", "running", "waits"]
    messages = answered("waits", "1") | answered("running", "1")
    await store.commit(Batch(messages, {"asking": SessionRecord()}))
    assert sorted(await store.sessions_with_work()) == ["goal", "running", "waits"]


async def edit(store, *changes):
    await store.commit(Batch(transcripts=[TranscriptChange("s", *each) for each in changes]))
    return await transcript_of(store, "s")


async def sweeps(store):
    count = 0
    while await store.sweep():
        count += 1
    return count


@pytest.mark.anyio
async def test_a_transcript_takes_any_bytes_and_its_changes_in_order(store):
    await store.commit(whole_batch("other"))
    items = b"\xff\0", b"", b"same", b"same"
    assert await edit(store, (Edit.APPEND, items)) == [*items]
    assert await edit(store, (Edit.APPEND, (b"more",))) == [*items, b"more"]
    mixed = (Edit.APPEND, (b"lost",)), (Edit.REPLACE, (b"new",)), (Edit.APPEND, (b"last",))
    assert await edit(store, *mixed) == [b"new", b"last"]
    assert await edit(store, (Edit.REPLACE,)) == []
    assert (await transcript_of(store, "other"), await sweeps(store)) == ([b"other"], 0)


@pytest.mark.anyio
async def test_a_transcript_is_read_in_pages_of_bounded_size_and_length(store):
    half = bytes(TRANSCRIPT_PAGE_BYTES // 2)
    await edit(store, (Edit.APPEND, (half, half, half * 3, *[b""] * TRANSCRIPT_PAGE_ITEMS, b"end")))
    assert list(map(len, await pages_of(store, "s"))) == [2, 1, TRANSCRIPT_PAGE_ITEMS, 1]
    end = (await store.transcript("s")).end
    assert (await store.transcript("s", end - 1)).items == {end: b"end"}


@pytest.mark.anyio
async def test_a_draft_is_unseen_until_it_replaces_the_transcript(store):
    assert await edit(store, (Edit.APPEND, (b"old",)), (Edit.ADD_TO_DRAFT, (b"x",))) == [b"old"]
    assert await edit(store, (Edit.DROP_DRAFT,), (Edit.ADD_TO_DRAFT, (b"1",))) == [b"old"]
    assert await edit(store, (Edit.REPLACE, (b"y",)), (Edit.ADD_TO_DRAFT, (b"2",))) == [b"y"]
    assert await edit(store, (Edit.ADOPT_DRAFT,), (Edit.DROP_DRAFT,)) == [b"1", b"2"]
    await sweeps(store)
    assert await edit(store, (Edit.APPEND, (b"3",))) == [b"1", b"2", b"3"]


@pytest.mark.anyio
async def test_a_large_transcript_that_is_replaced_is_deleted_step_by_step(store):
    await edit(store, (Edit.APPEND, (bytes(SWEPT_BYTES),) * 3))
    assert await edit(store, (Edit.REPLACE, (b"new",))) == [b"new"]
    assert (await sweeps(store), await transcript_of(store, "s")) == (2, [b"new"])


@pytest.mark.anyio
@pytest.mark.parametrize(
    "open_it", ["file", pytest.param("postgres", marks=pytest.mark.postgres)], indirect=True
)
async def test_the_draft_of_a_host_that_has_gone_is_swept(open_it):
    async with open_it() as store:
        await edit(store, (Edit.APPEND, (b"old",)), (Edit.ADD_TO_DRAFT, (b"half",)))
    async with open_it() as store:
        assert (await sweeps(store), await transcript_of(store, "s")) == (1, [b"old"])
        assert await edit(store, (Edit.ADOPT_DRAFT,)) == []


@pytest.mark.anyio
async def test_a_sessions_threads_are_listed_once_newest_first_until_it_is_forgotten(store):
    first, second = HeldThread("a", None), HeldThread("é" * 500, "profile")
    for threads in ([first], [first, second]):
        listed = [(session, held) for session in ("s", "other") for held in threads]
        records = dict.fromkeys(("s", "other"), SessionRecord())
        await store.commit(Batch(sessions=records, threads=listed))
    assert await store.threads("s") == [second, first]
    await store.commit(Batch(events=notices(["s"]), forgotten=[Forgotten("s", (first, second))]))
    assert (await store.threads("s"), await store.threads("other")) == ([], [second, first])


@pytest.mark.anyio
async def test_odd_keys_stay_apart_and_are_paged_in_the_order_of_their_code_points(store):
    for key in ODD_KEYS:
        await store.commit(whole_batch(key))
    for key in ODD_KEYS:
        await assert_holds_whole_batch(store, key)
    assert sorted(await store.sessions_with_work()) == sorted(ODD_KEYS)
    assert await store.sessions("", 100) == sorted(ODD_KEYS)
    paged = [""]
    for _ in ODD_KEYS:
        paged += await store.sessions(paged[-1], 1)
    assert (paged[1:], await store.sessions(paged[-1], 1)) == (sorted(ODD_KEYS), [])


@pytest.mark.anyio
async def test_pruning_keeps_the_last_events_and_notes_whose_it_took(store):
    await store.commit(Batch(events=notices("abbcbc")))
    a1, _, b2, c1, b3, c2 = await seqs(store)
    assert await store.prune(msgspec.structs.replace(FOREVER, events=3)) == Pruned(events=3)
    assert await seqs(store) == [c1, b3, c2]
    assert [await pruned_seq(store, key) for key in (None, "a", "b", "c")] == [b2, a1, b2, 0]
    assert (await store.sessions("", 9), await store.session("a")) == ([], None)

    await store.commit(Batch(sessions={"a": SessionRecord()}))
    assert await store.prune(msgspec.structs.replace(FOREVER, events=1)) == Pruned(events=2)
    assert [await pruned_seq(store, key) for key in (None, "a", "b", "c")] == [b3, a1, b3, c1]
    assert await store.last_seq() == c2


@in_store_time
async def test_a_receipt_is_kept_for_its_time_from_its_outcome(open_it):
    retention = msgspec.structs.replace(FOREVER, events=1, receipts_s=100)
    async with open_it() as store:
        await pass_time(store, 0.9)
        await store.commit(Batch(answered("s", "early") | waiting("s", "late")))
        await pass_time(store, 99.9)
        assert await store.prune(retention) == Pruned()
        await store.commit(Batch(answered("s", "late") | waiting("s", "never")))
        await pass_time(store, 5)
        assert await store.prune(retention) == Pruned(receipts=1)
        assert await store.receipt("s", "early") is None and await store.receipt("s", "late")
        await pass_time(store, 1000 * DAY_S)
        assert await store.prune(retention) == Pruned(receipts=1)
        assert (await store.receipt("s", "never")).state == "queued"


@in_store_time
async def test_an_idle_session_goes_with_its_transcript_and_one_with_work_never_does(open_it):
    retention = Retention(events=1, receipts_s=DAY_S, sessions_s=10 * DAY_S)
    async with open_it() as store:
        for key in ("idle", "running", "used", "waits"):
            await store.commit(whole_batch(key))
        [idle_seq] = await seqs(store, "idle")
        done = answered("idle", "idle") | answered("running", "running") | answered("used", "used")
        await store.commit(Batch(done, {"running": SessionRecord(run="r")}))
        await pass_time(store, 9 * DAY_S)
        assert (await store.prune(retention)).sessions == 0
        await store.commit(Batch(sessions={"used": SessionRecord()}))
        await pass_time(store, 2 * DAY_S)
        assert await store.prune(retention) == Pruned(sessions=1)
        assert await store.sessions("", 9) == ["running", "used", "waits"]
        assert [await transcript_of(store, key) for key in ("idle", "used")] == [[], [b"used"]]
        assert await pruned_seq(store, "idle") >= idle_seq


@in_store_time
async def test_attachments_go_oldest_first_when_too_many_and_otherwise_with_the_receipts(open_it):
    retention = msgspec.structs.replace(FOREVER, receipts_s=100, attachment_bytes=20)
    async with open_it() as store:
        for id in "cab":
            await store.commit(Batch(events=notices("s"), attachments={("s", id): bytes(10)}))
            await pass_time(store, 30)
        assert await store.attachment("other", "a") is None
        assert await store.prune(retention) == Pruned(attachments=1)
        assert [bool(await store.attachment("s", id)) for id in "cab"] == [False, True, True]
        await pass_time(store, 50)
        assert await store.prune(retention) == Pruned(attachments=1)
        assert [bool(await store.attachment("s", id)) for id in "cab"] == [False, False, True]


@in_store_time
async def test_reopening_makes_nothing_older_or_younger(open_it):
    retention = msgspec.structs.replace(FOREVER, receipts_s=100)
    async with open_it() as store:
        await store.commit(Batch(answered("s", "early")))
        await pass_time(store, 90)
        await store.commit(Batch(answered("s", "late")))
    async with open_it() as store:
        assert await store.prune(retention) == Pruned()
        await pass_time(store, 20)
        assert await store.prune(retention) == Pruned(receipts=int(store.durable))
        assert bool(await store.receipt("s", "late")) is store.durable


@pytest.mark.anyio
async def test_concurrent_callers_get_their_own_answers_and_a_reader_skips_nothing(store):
    keys, followed = [f"session {number}" for number in range(40)], [0]

    async def write_and_read(key):
        await store.commit(whole_batch(key))
        await store.prune(FOREVER)
        await assert_holds_whole_batch(store, key)

    async with anyio.create_task_group() as tasks:
        for key in keys:
            tasks.start_soon(write_and_read, key)
        while len(followed) <= len(keys):
            followed += await seqs(store, after=followed[-1])
            await anyio.lowlevel.checkpoint()
    assert followed[1:] == await seqs(store)


@pytest.mark.anyio
async def test_a_cancelled_read_harms_no_other(store):
    await store.commit(whole_batch("s"))

    async def read_until_cancelled():
        while True:
            await seqs(store)
            await anyio.lowlevel.checkpoint()

    async with anyio.create_task_group() as steady:
        for steps in range(10):
            steady.start_soon(assert_holds_whole_batch, store, "s")
            async with anyio.create_task_group() as cancelled:
                for _ in range(3):
                    cancelled.start_soon(read_until_cancelled)
                for _ in range(steps):
                    await anyio.lowlevel.checkpoint()
                cancelled.cancel_scope.cancel()
    await assert_holds_whole_batch(store, "s")


@pytest.mark.anyio
async def test_an_attachment_can_be_read_in_parts(store):
    files = {("s", "a"): b"abcde", ("s", "empty"): b""}
    await store.commit(Batch(events=notices("s"), attachments=files))
    parts = [(0, 2), (4, 2), (5, 2), (2**62, 2), (1, None), (1, 2**62)]
    found = [await store.attachment("s", "a", *part) for part in parts]
    assert found == [b"ab", b"e", b"", b"", b"bcde", b"bcde"]
    assert await store.attachment("s", "empty", 0, 2) == b""


@pytest.mark.anyio
async def test_a_page_of_history_ends_with_the_item_that_fills_it(store):
    events = notices("sss")
    item = HistoryItem(kind="reply", text="x" * (PAGE_BYTES // 2))
    await store.commit(Batch(events=events, history=[HistoryChange(item, e) for e in events]))
    pages = [await store.history("s", after, 100) for after in (0, 2)]
    assert [[item.seq for item in page] for page in pages] == [[1, 2], [3]]


@pytest.mark.anyio
async def test_a_title_stays_until_it_is_dropped_and_needs_a_record(store):
    async def listed_after(activity):
        await store.commit(Batch(events=notices("a"), activity={"a": activity}))
        return await store.listings(["a", "unknown"])

    assert await listed_after(Activity(1.5, title="Unstored")) == []
    await store.commit(Batch(sessions={"a": SessionRecord()}, activity={"a": Activity(2.5)}))
    assert await listed_after(Activity(title="é\0")) == [Listing("a", "é\0", 2.5)]
    await store.commit(Batch(sessions={"a": SessionRecord(thread="t")}))
    assert await listed_after(Activity(3.5, title="Later")) == [Listing("a", "é\0", 3.5)]
    assert await listed_after(Activity(None, True, "New")) == [Listing("a", "New", 3.5)]
    assert await listed_after(Activity(drops_title=True)) == [Listing("a", None, 3.5)]
    assert await store.listings([]) == []


@in_store_time
async def test_a_title_is_kept_no_longer_than_the_history(open_it):
    async def titles_after_pruning(history_s):
        await store.prune(msgspec.structs.replace(FOREVER, history_s=history_s))
        return {each.session: each.title for each in await store.listings(list(records))}

    records = dict.fromkeys(["busy", "renamed"], SessionRecord())
    async with open_it() as store:
        first = dict.fromkeys(records, Activity(title="First"))
        await store.commit(Batch(sessions=records, activity=first))
        await pass_time(store, 2 * DAY_S)
        later = {"busy": Activity(title="Later"), "renamed": Activity(None, True, "New")}
        await store.commit(Batch(sessions=records, activity=later))
        assert await titles_after_pruning(3 * DAY_S) == {"busy": "First", "renamed": "New"}
        await pass_time(store, 2 * DAY_S)
        assert await titles_after_pruning(3 * DAY_S) == {"busy": None, "renamed": "New"}
        await store.commit(Batch(activity={"busy": Activity(title="Next")}))
        assert await titles_after_pruning(3 * DAY_S) == {"busy": "Next", "renamed": "New"}
        assert await titles_after_pruning(0) == {"busy": None, "renamed": None}


@pytest.mark.anyio
async def test_recent_sessions_come_in_pages_and_keep_to_a_prefix(store):
    times = {key: 1_800_000_000.123456 + n % 3 for n, key in enumerate(ODD_KEYS)}
    activity = {key: Activity(at) for key, at in times.items()}
    await store.commit(Batch(sessions=dict.fromkeys(times, SessionRecord()), activity=activity))
    for prefix in ("", "a", "a\0", "%", "🙂", "b"):
        found, after = [], None
        while page := await store.recent_sessions(prefix, after, 2):
            found, after = found + page, page[-1]
        own = sorted((at, key) for key, at in times.items() if key.startswith(prefix))
        assert found == [Listing(key, None, at) for at, key in reversed(own)]
