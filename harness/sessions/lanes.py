"""Slots for runs, shared out by lane, priority and age.

Waiting for `ageing_s` is worth one step of priority, so nothing starves. All who wait age alike, so
their order is known when they ask, and never changes. A freed slot goes straight to the first of
them, so no newcomer can slip in between.
"""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from operator import attrgetter

from msgspec import Struct, field

from harness.errors import ConfigError, check_type
from harness.queue.effects import Slot
from harness.queue.model import Priority

MAIN = "main"
NESTED = "-nested"
_DEFAULT_LIMITS = {"subagent": 8}
_DEFAULT_PRIORITIES = {
    "cron": Priority.BACKGROUND,
    "heartbeat": Priority.BACKGROUND,
    "subagent": Priority.NORMAL,
}
_RANKS = {priority: rank for rank, priority in enumerate(Priority)}


@dataclass(frozen=True)
class Lane:
    """A limit on runs at once.

    The lane holds `limit` runs. Each may take `timeout_s`, by default the harness's
    `run_timeout_s`. Raises `ConfigError` unless both are above zero.
    """

    limit: int = 1
    timeout_s: float | None = None

    def __post_init__(self) -> None:
        if self.limit < 1:
            raise ConfigError(f"a lane's limit must be 1 or more, not {self.limit}")
        if self.timeout_s is not None and not self.timeout_s > 0:
            raise ConfigError(f"a lane's timeout_s must be above 0, not {self.timeout_s}")


def read_lanes(max_concurrent: int, given: Mapping[str, Lane | int]) -> dict[str, Lane]:
    check_type("max_concurrent", max_concurrent, int, "a whole number")
    lanes = {MAIN: Lane(max_concurrent)}
    for name, lane in given.items():
        check_type(f"lane {name}", lane, Lane | int, "a Lane or a number of slots")
        if isinstance(lane, int):
            lanes[name] = Lane(lane)
        else:
            lanes[name] = lane
    return lanes


def default_priority(lane: str) -> Priority:
    return _DEFAULT_PRIORITIES.get(lane.partition(NESTED)[0], Priority.FOREGROUND)


def lane_within(parent: str, wanted: str | None) -> str:
    """Work nested in a run must not wait for a slot that the run or its ancestors hold."""
    if wanted is None or wanted == parent or parent.startswith(wanted + NESTED):
        return parent + NESTED
    return wanted


class Ticket(Struct, eq=False):
    """A session's claim on a slot, from the request until the release."""

    slot: Slot
    since: float
    on_grant: Callable[[], None]
    rank: tuple[float, int]
    """The lowest goes first."""
    granted: bool = False
    on_wanted: Callable[[], None] | None = None
    """Called while it holds a slot, when someone begins to wait for one."""


class _Traffic(Struct):
    """Who holds the slots of one lane, and who waits for them."""

    running: dict[Ticket, None] = field(default_factory=dict)
    waiting: list[Ticket] = field(default_factory=list)
    """Sorted by rank."""

    def index_of(self, ticket: Ticket) -> int:
        return bisect.bisect_left(self.waiting, ticket.rank, key=attrgetter("rank"))


def _tell_holders(traffic: _Traffic) -> None:
    for holder in traffic.running:
        if holder.on_wanted:
            holder.on_wanted()


class Lanes:
    def __init__(self, lanes: Mapping[str, Lane], timeout_s: float, ageing_s: float) -> None:
        self._lanes = lanes
        self._timeout_s = timeout_s
        self._ageing_s = ageing_s
        self._traffic: defaultdict[str, _Traffic] = defaultdict(_Traffic)
        self._serials = itertools.count()
        self._is_closed = False

    def timeout_s(self, name: str) -> float:
        return self._lane(name).timeout_s or self._timeout_s

    def limit(self, name: str) -> int:
        if self._is_closed:
            return 0
        return self._lane(name).limit

    def free(self) -> dict[str, int]:
        """The slots that nobody holds or waits for, in each lane that is in use."""
        return {
            name: max(0, self.limit(name) - len(traffic.running) - len(traffic.waiting))
            for name, traffic in self._traffic.items()
            if traffic.running or traffic.waiting
        }

    def close(self) -> None:
        """Grant no more slots, except to work that is going already."""
        self._is_closed = True
        for traffic in self._traffic.values():
            _tell_holders(traffic)

    def request(self, slot: Slot, since: float, on_grant: Callable[[], None]) -> Ticket:
        """A free slot is granted at once, and then `on_grant` is not called."""
        rank = since + _RANKS[slot.priority] * self._ageing_s, next(self._serials)
        ticket = Ticket(slot, since, on_grant, rank)
        traffic = self._traffic[slot.lane]
        was_wanted = self.is_wanted(slot.lane)
        if slot.at_once or len(traffic.running) < self.limit(slot.lane):
            traffic.running[ticket] = None
            ticket.granted = True
        else:
            traffic.waiting.insert(traffic.index_of(ticket), ticket)
        if not was_wanted and self.is_wanted(slot.lane):
            _tell_holders(traffic)
        return ticket

    def is_wanted(self, lane: str) -> bool:
        """Whether someone waits for a slot of this lane, or it is over its limit."""
        traffic = self._traffic[lane]
        return bool(traffic.waiting) or len(traffic.running) > self.limit(lane)

    def is_crowded_out(self, ticket: Ticket) -> bool:
        """Whether work that could not wait has filled the lane since this slot was granted."""
        if not ticket.granted or ticket.slot.at_once:
            return False
        return len(self._traffic[ticket.slot.lane].running) > self.limit(ticket.slot.lane)

    def release(self, ticket: Ticket) -> None:
        """Free a slot, or stop waiting for one."""
        traffic = self._traffic[ticket.slot.lane]
        if not ticket.granted:
            del traffic.waiting[traffic.index_of(ticket)]
            return
        del traffic.running[ticket]
        if traffic.waiting and len(traffic.running) < self.limit(ticket.slot.lane):
            successor = traffic.waiting.pop(0)
            traffic.running[successor] = None
            successor.granted = True
            successor.on_grant()
        elif not (traffic.running or traffic.waiting):
            del self._traffic[ticket.slot.lane]

    def ahead_of(self, ticket: Ticket) -> int:
        return self._traffic[ticket.slot.lane].index_of(ticket)

    def _lane(self, name: str) -> Lane:
        root = name.partition(NESTED)[0]
        return self._lanes.get(name) or self._lanes.get(root) or Lane(_DEFAULT_LIMITS.get(root, 1))
