"""Virtual time: trio's clock, and the queue of everything that happens outside the host."""

import heapq
import itertools
import math

import trio

_MAX_READS_AN_INSTANT = 1_000_000


class Agenda(trio.abc.Clock):
    """When every task waits, trio asks how long to sleep. We run the outside world instead.

    That is `trio.testing.MockClock` with an autojump, less a task switch for each outside event.
    """

    def __init__(self, on_error):
        self.now = 0.0
        self._on_error = on_error
        self._due = []
        self._order = itertools.count()
        self._host_can_run = False
        self._reads = 0

    def after(self, delay_s, action, *arguments):
        self.at(self.now + delay_s, action, *arguments)

    def at(self, when, action, *arguments):
        heapq.heappush(self._due, (when, next(self._order), action, arguments))

    def clear(self):
        self._due.clear()

    def touch(self, function, *arguments):
        """The only way in which an action may touch a task."""
        self._host_can_run = True
        function(*arguments)

    def wake(self, event):
        self.touch(event.set)

    def spawn(self, nursery, function, *arguments):
        self.touch(nursery.start_soon, function, *arguments)

    async def sleep(self, delay_s):
        event = trio.Event()
        self.after(delay_s, self.wake, event)
        await event.wait()

    def start_clock(self):
        pass

    def current_time(self):
        self._reads += 1
        if self._reads > _MAX_READS_AN_INSTANT:
            self._reads = 0
            raise RuntimeError("the host spins, and time cannot pass")
        return self.now

    def deadline_to_sleep_time(self, deadline):
        due = self._due
        while due and due[0][0] <= (self.now if self._host_can_run else deadline):
            self.now, _, action, arguments = heapq.heappop(due)
            try:
                action(*arguments)
            except Exception as error:
                self._on_error(error)
        if not self._host_can_run and deadline < math.inf:
            self.now = max(self.now, deadline)
        self._host_can_run, self._reads = False, 0
        return 0
