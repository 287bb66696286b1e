"""The I/O of one run's turn: sends what its tracker asks for, and tells the harness its facts.

Every input reaches the tracker through `_feed`, so no fact is left untold and no waiter asleep.
What a frame means is decided in `tracking/`. Only how long to wait is decided here.
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar, TypeVarTuple

import anyio
import msgspec
from anyio.abc import TaskGroup

import protocol
from harness.queue.model import Delivery, End, Ending, Fallback, RunKind
from harness.queue.work import GoalState
from harness.runtimes.codex import history, stopping
from harness.runtimes.codex.answers import Answers
from harness.runtimes.codex.bookmarks import StoredBookmark
from harness.runtimes.codex.own_work import goals
from harness.runtimes.codex.own_work.session_work import SessionWork
from harness.runtimes.codex.server import Link
from harness.runtimes.codex.tracking import outputs
from harness.runtimes.codex.tracking.bookmark import Bookmark
from harness.runtimes.codex.tracking.endings import OWN_RUNS
from harness.runtimes.codex.tracking.stored import Deliveries, History, Resumed
from harness.runtimes.codex.tracking.tracker import TurnTracker
from harness.runtimes.contract import InvalidDelivery, Run, SteerRefused
from harness.runtimes.facts import tell
from protocol import ServerRequest, messages
from protocol.tasks import background

_ECHO_WAIT_S = 2
_COMMANDS_WAIT_S = 2
_COMMANDS_RETRY_S = 0.25
_BUSY_RETRY_S = 0.5

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


class TurnDriver:
    def __init__(
        self, run: Run, work: SessionWork, tasks: TaskGroup, interrupt_timeout_s: float
    ) -> None:
        """`tasks` must end with the run."""
        self.run = run
        self.work = work
        self.tracker = TurnTracker(run.kind, run.input, run.pending())
        self.link: Link | None = None
        self.found_running = False
        """The latest connection took the turn over from an earlier one."""
        self.resume_at: float | None = None
        """When the usage limit that ended the turn is over, if Codex said."""
        self._thread = ""
        self._has_marked = False
        self._stored: StoredBookmark | None = None
        self._requests: set[int | str] = set()
        """The server's requests that are being answered."""
        self.answers = Answers(tasks, run.wait_stopping)
        self._interrupt_timeout_s = interrupt_timeout_s
        self._moved: anyio.Event | None = None
        self._interrupting: anyio.CancelScope | None = None

    async def keep_bookmark(self) -> None:
        """For a Codex whose turns outlive the connection. Call it once the thread is ready."""
        self._stored = StoredBookmark(self.run, await self.run.transcript.load())
        if self.run.kind in OWN_RUNS:
            self.drop_bookmark()  # Such a turn's stored messages are not what it answers.
        else:
            self.tracker.items.keeps_bookmark = True
            self.tracker.items.bookmark = self._stored.bookmark

    def drop_bookmark(self) -> None:
        if self._stored:
            self._stored.save(None)
            self._stored = None

    async def read_up_to_goal(self, link: Link) -> None:
        """A goal's turns carry no id of ours, so only the turn before them says where they begin.

        A bookmark is still there if a run gave up on the server, or lost it just as it ended.
        """
        thread, unclaimed = self.run.thread, self.work.unclaimed
        assert thread
        newest = await history.newest_turn(link.client, thread)
        bookmark = self.tracker.items.bookmark
        items, unread = await history.read_back(link.client, thread, (), bookmark=bookmark)
        unheard = [stored for stored in items if not unclaimed.has(stored.turn.id)]
        self._feed(self.tracker.find_earlier, History(unheard, unread), newest)
        await self.run.transcript.flush()

    def attach(self, link: Link, thread: str) -> None:
        self.link, self._thread, self.found_running = link, thread, False
        self._feed(self.tracker.attach)

    def detach(self) -> None:
        self._withdraw_requests()
        self.link = None
        self._feed(self.tracker.detach)

    def hear(self, event: messages.ThreadEvent) -> None:
        self._feed(self.tracker.hear, event)
        self._wake()  # A frame may end a command, or name an interrupt's target, in any state.

    def calling_tool(self) -> None:
        """A request shows that the model calls a tool, which Codex may give no item for."""
        self._feed(self.tracker.items.calling_tool)

    def asked(self, call_id: str) -> None:
        self._feed(self.tracker.items.asked, call_id)

    def skipped_tool(self, call_id: str) -> None:
        self._feed(self.tracker.items.skipped.add, call_id)

    def give_up(self, ending: Ending) -> Ending:
        """End a turn that no connection can tell any more about."""
        self._feed(self.tracker.end, ending)
        return ending

    async def answer(self, request: ServerRequest, respond: Callable[[], Awaitable[Any]]) -> Any:
        """Call `respond` once for a request, on however many connections it comes."""
        assert self.link
        connection = self.link.client.connection
        self._requests.add(request.id)
        try:
            # An approval shows the diff of an item that a pick-up may not have told yet.
            while self.tracker.id is None:
                await self._next_move()
            return await self.answers.get(request, connection, respond)
        finally:
            self._requests.discard(request.id)

    async def begin(self) -> Ending:
        """Raises a `CodexError` if the turn's fate is unknown, and `StopIgnored`."""
        assert self.link
        request, unclaimed = self._feed(self.tracker.start), self.work.unclaimed
        heard = []
        if unclaimed and self.run.kind is RunKind.AGENT:
            heard = unclaimed.oldest()
        elif unclaimed.running and self.run.kind is RunKind.TURN:
            heard = unclaimed.newest()  # Our start will steer that turn, and so make it ours.
        for event in heard:
            self.hear(event)
        return await self._follow(self.link, request)

    async def pick_up(self, resumed: Resumed, reason: str) -> Ending:
        """Tell what happened while we were away, and follow the turn if it is still running."""
        assert self.link
        link, tracker, running = self.link, self.tracker, resumed.running
        found = await self._read_back(link, running)
        if running:
            self._feed(tracker.find_running, running, found, self._deliveries())
            return await self._follow(link)
        if self.run.kind in OWN_RUNS and tracker.last_id:
            found = History(await history.recent_turn(link.client, self._thread, tracker.last_id))
        is_continuation = self.run.kind is RunKind.TURN and self.run.input is None
        if is_continuation and resumed.newest and not tracker.last_id:
            newest = resumed.newest
            resumed.newest_has_delivery = await history.has_delivery(
                link.client, self._thread, newest
            )
        self._feed(tracker.find_ended, resumed, found, self._deliveries(), reason)
        self.work.unclaimed.drop_ended()
        return await self._clean_up(link)

    async def _read_back(self, link: Link, running: messages.Turn | None) -> History:
        reporter, pending = self.tracker.items, self.run.pending()
        bookmark = reporter.bookmark
        # Without a bookmark no turn was followed, except by a release that kept none.
        nothing_given = not (bookmark or any(map(self.run.answered, pending)))
        if reporter.keeps_bookmark and nothing_given and running:
            bookmark = Bookmark(running.id)
        items, unread = await history.read_back(
            link.client, self._thread, pending, running, self.tracker.steers, bookmark
        )
        if reporter.keeps_bookmark and nothing_given:
            unread = {turn.id for turn, _ in items}
        if running is None:
            # A turn that has begun since the resume is heard whole, and gets a run of its own.
            ours = {turn.id for turn, item in items if item.client_id in pending}
            later = set(filter(self.work.unclaimed.is_running, unread)) - ours
            items = [stored for stored in items if stored.turn.id not in later]
        return History(items, unread)

    def _deliveries(self) -> Deliveries:
        pending = self.run.pending()
        return Deliveries(pending, set(filter(self.run.answered, pending)))

    async def _start(self, client: protocol.CodexClient, request: outputs.Start) -> None:
        while True:
            try:
                await self._send_start(client, request)
                return
            except (protocol.NotSteerable, protocol.Overloaded):
                pass  # The request was not taken, so it may be made again.
            except protocol.CodexError as error:
                self._feed(self.tracker.start_failed, error)
                return
            await anyio.sleep(_BUSY_RETRY_S)
            if self.run.stopping:
                self._feed(self.tracker.end, Ending(End.INTERRUPTED))
                return

    async def _send_start(self, client: protocol.CodexClient, request: outputs.Start) -> None:
        if isinstance(request, outputs.AwaitTurn):
            await self._await_own_turn(client)
            return
        if isinstance(request, outputs.StartCompaction):
            await client.compact_thread(self._thread)
            return
        if isinstance(request, outputs.StartReview):
            turn = await client.start_review(self._thread, request.instructions)
        else:
            turn = await client.start_turn(
                self._thread,
                request.input,
                client_id=request.client_id,
                outputSchema=self.run.output_schema,
            )
        self._feed(self.tracker.start_accepted, turn.id)

    async def _await_own_turn(self, client: protocol.CodexClient) -> None:
        goal = self.run.goal
        if self.tracker.last_id:
            return
        if goal is None or goal.state is not GoalState.ACTIVE:
            self._feed(self.tracker.end, Ending(End.COMPLETED))
            return
        try:
            await goals.activate(client, self.work, goal)
        except goals.NoGoals as error:
            self._feed(self.tracker.end, Ending(End.FAILED, str(error)))
            return
        await anyio.sleep(goals.TURN_WAIT_S)
        if self.tracker.last_id is None:
            why = "Codex started no turn for the goal. Are goals turned off in its configuration?"
            self._feed(self.tracker.end, Ending(End.FAILED, why))

    async def _steer(self, delivery: Delivery) -> None:
        self._feed(self.tracker.queue_steer, delivery)
        while not (self.link and self.tracker.id) or self.link.client.connection.failure:
            await self._next_move()
        link = self.link
        steer = self._feed(self.tracker.send_steer, delivery)
        if steer is None:
            raise SteerRefused(Fallback.TURN_ENDED)
        try:
            await link.client.steer_turn(
                self._thread, steer.turn_id, steer.input, client_id=steer.client_id
            )
        except (protocol.InputTooLarge, protocol.InvalidRequest) as error:
            raise InvalidDelivery(str(error)) from error
        except protocol.RpcError as error:
            raise SteerRefused(_fallback(error)) from error
        except protocol.CodexError:
            # Codex may have it, and would double it. Its echo or the turn's end will tell.
            link.suspect.set()
            await anyio.sleep_forever()

    async def _follow(self, link: Link, start: outputs.Start | None = None) -> Ending:
        async with background() as tasks:
            if start is not None:
                tasks.start_soon(self._start, link.client, start)
            tasks.start_soon(self._stop_on_request, link)
            with link.client.connection.on_close(self._doubt):
                await self._await_end(link, tasks)
        link.proven = True
        return await self._clean_up(link)

    async def _await_end(self, link: Link, tasks: TaskGroup) -> None:
        # Paused any earlier, a goal that has just been started would get no turn at all.
        while self.tracker.id is None and self.tracker.outcome is None:
            await self._next_move()
        with goals.GoalKeeper(link.client, self.work, self.run, tasks) as keeper:
            while self.tracker.outcome is None:
                await self._next_move()
            if self._interrupting:
                self._interrupting.cancel()  # It must not hit the thread's next turn.
            if isinstance(self.tracker.outcome, Exception):
                raise self.tracker.outcome
            await keeper.settle(self.tracker.outcome, self.tracker.id)

    def _doubt(self, cause: Exception) -> None:
        self._feed(self.tracker.doubt, cause)

    async def _stop_on_request(self, link: Link) -> None:
        await self.run.wait_stopping()
        if self.tracker.outcome is None:
            with anyio.CancelScope() as self._interrupting:
                await self._interrupt(link)

    async def _interrupt(self, link: Link) -> None:
        self._withdraw_requests()
        with anyio.move_on_after(_ECHO_WAIT_S):
            while not self.tracker.safe_to_interrupt:
                await self._next_move()
        with anyio.move_on_after(self._interrupt_timeout_s):
            await stopping.interrupt(link.client, self._thread, lambda: self.tracker.interrupt_id)
            await anyio.sleep_forever()
        self._doubt(stopping.StopIgnored())

    async def _clean_up(self, link: Link) -> Ending:
        ending = self.tracker.outcome
        assert isinstance(ending, Ending)
        request = self._feed(self.tracker.clean_up)
        if isinstance(request, outputs.SpareCommands):
            self.work.leave_running(self._thread, request.commands)
        elif isinstance(request, outputs.EndWork):
            with suppress(protocol.RpcError):
                await self._end_commands(link)
        if ending.status is End.BLOCKED:
            return msgspec.structs.replace(ending, resume_at=self.resume_at)
        return ending

    async def _end_commands(self, link: Link) -> None:
        """A command that was just being started is not listed yet, so ask until all have ended."""
        spared = self.work.left_running.get(self._thread, ())
        await stopping.end_commands(link.client, self._thread, spared)
        deadline, last_try = anyio.current_time() + _COMMANDS_WAIT_S, False
        while self.tracker.commands_may_run and not last_try:
            last_try = anyio.current_time() >= deadline
            with anyio.move_on_after(_COMMANDS_RETRY_S) as wait:
                while self.tracker.commands_may_run:
                    await self._next_move()
            if wait.cancelled_caught:
                await stopping.end_commands(link.client, self._thread, spared)

    def _withdraw_requests(self) -> None:
        for request_id in self._requests:
            assert self.link
            self.link.client.connection.withdraw(request_id)
        self._requests.clear()

    def _feed(self, give: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        # A task that waited for the stop would wake too late for a frame that is already here.
        if self.run.stopping:
            self.tracker.stop()
        state, turn_id = self.tracker.state, self.tracker.id
        result = give(*arguments)
        if self.tracker.id and turn_id is None:
            self.work.unclaimed.claim(self.tracker.id)
            self.work.publish()
        if not self._has_marked and self.tracker.id and self.tracker.stored_id:
            self._has_marked = True
            self.run.mark(self.tracker.stored_id)
        for fact in self.tracker.take_facts():
            tell(self.run, fact, self._steer)
        if self._stored:
            self._stored.save(self.tracker.items.bookmark)
        # Nobody waits for a state in which the turn has neither an id nor an outcome.
        if self.tracker.state is not state and (self.tracker.id or self.tracker.outcome):
            self._wake()
        return result

    def _wake(self) -> None:
        if self._moved:
            self._moved.set()
            self._moved = None

    async def _next_move(self) -> None:
        if self._moved is None:
            self._moved = anyio.Event()
        await self._moved.wait()


def _fallback(refusal: protocol.RpcError) -> Fallback:
    if isinstance(refusal, protocol.NoActiveTurn | protocol.WrongTurn):
        return Fallback.TURN_ENDED
    if isinstance(refusal, protocol.NotSteerable) and refusal.kind in ("review", "compact"):
        return Fallback(refusal.kind)
    return Fallback.REFUSED
