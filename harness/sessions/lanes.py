"""Slots for runs, shared out by lane, priority and age."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import anyio

from harness.errors import ConfigError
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
    """How many runs a lane holds at once, and how long each may take if not `run_timeout_s`."""

    limit: int = 1
    timeout_s: float | None = None

    def __post_init__(self) -> None:
        if self.limit < 1:
            raise ConfigError(f"a lane's limit must be 1 or more, not {self.limit}")
        if self.timeout_s is not None and not self.timeout_s > 0:
            raise ConfigError(f"a lane's timeout_s must be above 0, not {self.timeout_s}")


def default_priority(lane: str) -> Priority:
    return _DEFAULT_PRIORITIES.get(lane.partition(NESTED)[0], Priority.FOREGROUND)


def lane_within(parent: str, wanted: str | None) -> str:
    """Work nested in a run must not wait for a slot that the run or its ancestors hold."""
    if wanted is None or wanted == parent or parent.startswith(wanted + NESTED):
        return parent + NESTED
    return wanted


@dataclass(eq=False)
class Ticket:
    slot: Slot
    since: float
    on_grant: Callable[[], None]
    granted: bool = False


@dataclass
class _Traffic:
    running: int = 0
    queues: dict[Priority, OrderedDict[Ticket, None]] = field(
        default_factory=lambda: {priority: OrderedDict() for priority in Priority}
    )


class Lanes:
    """Waiting for `ageing_s` is worth one step of priority, so nothing starves."""

    def __init__(self, lanes: Mapping[str, Lane], timeout_s: float, ageing_s: float) -> None:
        self._lanes = lanes
        self._timeout_s = timeout_s
        self._ageing_s = ageing_s
        self._traffic: dict[str, _Traffic] = {}

    def timeout_s(self, name: str) -> float:
        return self._lane(name).timeout_s or self._timeout_s

    def request(self, slot: Slot, on_grant: Callable[[], None]) -> Ticket:
        """A free slot is granted at once, and then `on_grant` is not called."""
        ticket = Ticket(slot, anyio.current_time(), on_grant)
        traffic = self._traffic.get(slot.lane) or self._traffic.setdefault(slot.lane, _Traffic())
        if traffic.running < self._lane(slot.lane).limit:
            traffic.running += 1
            ticket.granted = True
        else:
            traffic.queues[slot.priority][ticket] = None
        return ticket

    def release(self, ticket: Ticket) -> None:
        """Free a slot, or stop waiting for one."""
        traffic = self._traffic[ticket.slot.lane]
        if not ticket.granted:
            del traffic.queues[ticket.slot.priority][ticket]
        elif heads := [next(iter(queue)) for queue in traffic.queues.values() if queue]:
            heir = min(heads, key=self._standing)
            del traffic.queues[heir.slot.priority][heir]
            heir.granted = True
            heir.on_grant()
        else:
            traffic.running -= 1
            if not traffic.running:
                del self._traffic[ticket.slot.lane]

    def ahead_of(self, ticket: Ticket) -> int:
        standing, ahead = self._standing(ticket), 0
        for queue in self._traffic[ticket.slot.lane].queues.values():
            for other in queue:
                if other is ticket or self._standing(other) > standing:
                    break
                ahead += 1
        return ahead

    def _standing(self, ticket: Ticket) -> float:
        return ticket.since + _RANKS[ticket.slot.priority] * self._ageing_s

    def _lane(self, name: str) -> Lane:
        root = name.partition(NESTED)[0]
        return self._lanes.get(name) or self._lanes.get(root) or Lane(_DEFAULT_LIMITS.get(root, 1))
