"""What happens when a message arrives at a full queue.

Only chat messages that have never left the queue can be removed. One that came back from the
runtime was accepted as sent, and a review or a subagent's result would make no sense in a summary.
A newcomer removes only what its role may end, so that a flood costs nobody else their message.
"""

from harness.queue import prompt
from harness.queue.entries import Entries
from harness.queue.entry import Entry, Overflow
from harness.queue.message import Kind, Outcome, Reason
from harness.queue.model import State
from harness.queue.roles import Reach
from harness.queue.settings import Drop
from harness.queue.transitions import Stage

MAX_WAITING_RESULTS = 1000


def make_room(entries: Entries, newcomer: Entry, drop: Drop, reach: Reach) -> None:
    """Settles the newcomer if it may not stay."""
    results = entries.waiting.count(Kind.RESULT)
    if newcomer.kind is Kind.RESULT:
        count, limit, drop = results, MAX_WAITING_RESULTS, Drop.NEW
    else:
        count, limit = len(entries.waiting) - results, entries.cap
    if count < limit:
        return

    full = Reason("queue_full", f"the queue is full: {limit} are waiting")
    in_reach = (entry for entry in entries.waiting if reach.may_end(newcomer.role, entry.role))
    victim = next(filter(_removable, in_reach), newcomer)
    if drop is Drop.NEW or not _removable(victim):
        entries.settle(newcomer, Outcome(State.REJECTED, full))
        return
    if victim is not newcomer:
        entries.waiting.remove(victim)
    if drop is Drop.OLD:
        entries.settle(victim, Outcome(State.DROPPED, full))
    else:
        entries.settle(victim, Outcome(State.SUMMARIZED, full))
        entries.summarize(victim, Overflow(1, (prompt.preview(victim.message),)))


def _removable(entry: Entry) -> bool:
    return entry.kind is Kind.CHAT and entry.stage is Stage.WAITING
