"""Decides which messages must leave the history, so that no other role's run acts on them.

A message that was stopped, or failed, before any answer would read as a request that still stands.
The next run may have wider permissions, so the message is taken out, unless its role could have
entered any role's run anyway.

The order to do so is stored with the message's outcome, and the runtime carries it out before it
next calls the model. So a stop waits for nothing, and no crash can fall between the two.
"""

from collections.abc import Collection, Sequence

from harness.queue.effects import TakeOut
from harness.queue.entry import Entry
from harness.queue.message import Kind
from harness.queue.model import Unanswered
from harness.queue.state import QueueState
from harness.queue.transitions import Presence, Stage


def take_out(
    state: QueueState,
    entries: Sequence[Entry],
    kept: Collection[Entry] = (),
    *,
    run_mark: str | None = None,
    is_unverified: bool = False,
) -> None:
    """Call this for what was delivered, before it is settled. `kept` ones get another run.

    A runtime cuts its history back, so if one message goes, so do all that are unanswered.
    """
    unanswered = [
        entry
        for entry in entries
        if entry.reply is None
        and entry.kind is not Kind.COMPACT
        and (is_unverified or _may_have_entered(entry))
    ]
    # A continuation comes before any other run, and has the role of the one that it continues.
    staying = set(kept)
    left = (entry for entry in unanswered if not (entry in staying and entry.can_be_continued))
    if all(state.reach.may_enter_all(entry.role) for entry in left):
        return
    deliveries = {}
    for entry in unanswered:
        assert entry.delivery
        entry.taken_out = True
        # The mark of a message that `steer-backlog` has sent again is that of its first run.
        mark = entry.mark
        if entry.presence is Presence.READ:
            mark = run_mark or mark
        deliveries[entry.delivery] = Unanswered(entry.delivery, mark)
    state.effects.append(TakeOut(tuple(deliveries.values())))


def _may_have_entered(entry: Entry) -> bool:
    if entry.stage is Stage.SEEN:
        return True
    if entry.presence is Presence.PRESENT:
        return not entry.taken_out  # Or else it was sent again, and has not entered again.
    return entry.presence is not Presence.ABSENT
