"""Decides which sessions a host gives up, and to whom."""

from collections.abc import Mapping

import anyio

from harness.cluster import ownership
from harness.cluster.ownership import Ownership
from harness.sessions.lanes import Lanes
from harness.sessions.registry import Sessions
from harness.store.hosts import Room


def idle_ones(owner: Ownership, sessions: Sessions) -> dict[str, str | None]:
    """One that has left a command running stays, since that command is on this host."""
    now, found = anyio.current_time(), []
    for key, busy_at in owner.owned.items():
        session = sessions.find(key)
        if session is None or key in sessions.busy or session.queue.work.activity.background:
            owner.owned[key] = now
        elif now - busy_at >= ownership.LINGER_S and owner.can_release(key):
            found.append(key)
    return dict.fromkeys(found)


def all_that_can_go(owner: Ownership) -> dict[str, str | None]:
    return dict.fromkeys(filter(owner.can_release, owner.owned))


def for_free_slots(
    owner: Ownership, sessions: Sessions, lanes: Lanes, others: Mapping[str, Room]
) -> dict[str, str | None]:
    """Those that have waited longest for a slot, and as many as other hosts can start at once."""
    waiting = []
    for key, session in sessions.busy.items():
        ticket, queue = session.ticket, session.queue
        is_tied_here = queue.entries.delivered or queue.work.activity.background
        if ticket and not ticket.granted and not is_tied_here and owner.can_release(key):
            waiting.append((ticket.standing, key, ticket.slot.lane))
    free = {term: dict(room.free) for term, room in others.items() if room.accepting}
    heirs: dict[str, str | None] = {}
    for _, key, lane in sorted(waiting):
        for term, slots in free.items():
            if slots.setdefault(lane, lanes.limit(lane)) > 0:
                slots[lane] -= 1
                heirs[key] = term
                break
    return heirs
