"""One run on one thread: starts its turn, follows it, steers it and stops it."""

from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any, TypeGuard

import anyio
from anyio.abc import TaskGroup

import protocol
from harness.queue.model import Delivery, End, Ending, Fallback, RunKind
from harness.runtimes.codex import history, stopping
from harness.runtimes.codex.answers import Answers
from harness.runtimes.codex.endings import OWN_RUNS, ending_of, own_turn, stored_ending
from harness.runtimes.codex.items import is_output
from harness.runtimes.codex.reteller import Reteller
from harness.runtimes.codex.server import Link
from harness.runtimes.contract import InvalidDelivery, Run, SteerRefused
from protocol import ImageInput, ServerRequest, TextInput, messages
from protocol.tasks import background

_ECHO_WAIT_S = 2
_COMMANDS_WAIT_S = 2
_BUSY_RETRY_S = 0.5
_MAX_EARLY_EVENTS = 100_000


class Ignored(Exception):
    """The turn did not end when it was told to."""


class Turn:
    def __init__(self, run: Run, tasks: TaskGroup, interrupt_timeout_s: float) -> None:
        """`tasks` must end with the run."""
        self.run = run
        self.narrator = Reteller(run)
        self.link: Link | None = None
        self.thread = ""
        self.id: str | None = None
        """`None` while events cannot be attributed yet. They wait in `_early`."""
        self.requests: set[int | str] = set()
        """The server's requests that are being answered."""
        self.survived = False
        """It was found running, when this connection took over from an earlier one."""
        self._answers = Answers(tasks)
        self._interrupt_timeout_s = interrupt_timeout_s
        self._early: deque[messages.ThreadEvent] = deque(maxlen=_MAX_EARLY_EVENTS)
        self._beginning = self._adopts_id = self._steerable = self._echoed = False
        self._interrupt_id: str | None = None
        self._result: Ending | Exception | None = None
        self._moved = anyio.Event()
        self._last_id: str | None = None
        self._unsent: str | None = None
        self._unproven = False
        """Picked up without any output of the model, so it may be someone else's compaction."""
        self._steers: set[str] = set()
        tasks.start_soon(self._drop_answers_on_stop)

    def attach(self, link: Link, thread: str) -> None:
        """Begin to hear a connection. Whatever an earlier one left undecided is dropped."""
        self.detach()
        self.link, self.thread, self.survived = link, thread, False

    def detach(self) -> None:
        self._withdraw_requests()
        self.link = self.id = self._result = None
        self._beginning = self._adopts_id = False
        self._early.clear()

    def hear(self, event: messages.ThreadEvent) -> None:
        if isinstance(event, messages.TurnStarted):
            # A review has two ids. This one is good for an interrupt, and for nothing else.
            self._interrupt_id = event.turn.id
            if self._adopts_id and self.id is None:
                self._identify(event.turn.id)
            self._offer_steering()
        elif self.id is None:
            self._early.append(event)
            if self._beginning and self._echoes_opening(event):
                self._identify(event.turn_id)
        elif isinstance(event, messages.TurnCompleted):
            if event.turn.id == self.id:
                ending = ending_of(event.turn)
                unanswered = self._unproven and ending.status is End.COMPLETED
                self._settle(Ending(End.LOST, "its turn was cut short") if unanswered else ending)
            elif self.survived:
                self._settle(Ending(End.LOST, "the review could not be followed to its end"))
        elif getattr(event, "turn_id", None) == self.id:
            # Not an earlier turn's: its commands complete under its own id, at any time.
            if isinstance(event, messages.TextDelta):
                return self.narrator.text(event.delta)
            self.narrator.tell(event)
            if isinstance(event, messages.ItemCompleted):
                self._echoed = True
                self._unproven = self._unproven and not is_output(event.item)
                self._offer_steering()
        return self._wake()

    async def answer(self, request: ServerRequest, respond: Callable[[], Awaitable[Any]]) -> Any:
        """Call `respond` once for a request, on however many connections it comes."""
        assert self.link
        connection = self.link.client.connection
        self.requests.add(request.id)
        try:
            # An approval shows the diff of an item that a pick-up may not have told yet.
            while self.id is None:
                await self._moved.wait()
            return await self._answers.get(request, connection, respond)
        finally:
            self.requests.discard(request.id)

    async def begin(self) -> Ending:
        """Raises a `CodexError` if the turn's fate is unknown, and `Ignored`."""
        self._beginning = True
        # Only a compaction has no reply to name its turn. Any other might adopt a stranger's.
        self._adopts_id = self.run.kind is RunKind.COMPACT
        async with background() as tasks:
            tasks.start_soon(self._start)
            return await self._follow()

    async def pick_up(self, resumed: history.Resumed, reason: str) -> Ending:
        """Tell what happened while we were away, and follow the turn if it is still running."""
        assert self.link
        client, run, running = self.link.client, self.run, resumed.running
        items = await history.read_back(client, self.thread, run.pending(), running, self._steers)
        if running:
            # The id that a review's events carry is not the one that Codex lists as running.
            turn_id = (run.kind is RunKind.REVIEW and self._last_id) or running.id
            spoke = any(turn.id == turn_id and is_output(item) for turn, item in items)
            self._unproven = not spoke and run.kind not in OWN_RUNS
            self.narrator.retell(items, turn_id, failed=False)
            self._resume_hearing(turn_id, running.id, items)
            return await self._follow()
        if run.kind in OWN_RUNS and self._last_id:
            items = await history.recent_turn(client, self.thread, self._last_id)
        # The newest of `items` may belong to the turn before this one, whose ending is not ours.
        ours = self._last_id or own_turn(run, resumed.newest, items)
        own_items = [stored for stored in items if stored.turn.id == ours]
        ending = stored_ending(run, resumed.thread, own_items) or Ending(End.LOST, reason)
        completed = ending.status is End.COMPLETED
        self.narrator.retell(items, ours, failed=not completed)
        if not (completed and run.kind in OWN_RUNS):
            history.report_missing(run, items, self._unsent)
        self._settle(ending)
        await self._tidy_up(ending)
        return ending

    def _resume_hearing(
        self, turn_id: str, interrupt_id: str, items: Sequence[history.Stored]
    ) -> None:
        """A connection that was subscribed already has heard the end of `items` as well."""
        assert self.link
        known = {item.id for _, item in items if item.status != "inProgress"}
        repeats = (
            place
            for place, event in enumerate(self._early, 1)
            if isinstance(event, messages.ItemCompleted) and event.item.id in known
        )
        for _ in range(max(repeats, default=0)):
            self._early.popleft()
        self.survived = self.link.proven = self._echoed = True
        self._interrupt_id = interrupt_id
        self._identify(turn_id)
        self._offer_steering()

    async def _start(self) -> None:
        assert self.link
        try:
            while not await self._request_start(self.link.client):
                await anyio.sleep(_BUSY_RETRY_S)
                if self.run.stopping:
                    return self._settle(Ending(End.INTERRUPTED))
        except (protocol.InputTooLarge, protocol.InvalidRequest) as error:
            self._settle(Ending(End.INVALID, str(error)))
        except protocol.CodexError as error:
            refused = isinstance(error, protocol.RpcError)
            if refused and not isinstance(error, protocol.ThreadNotLoaded):
                self._settle(Ending(End.FAILED, f"Codex did not start the run: {error}"))
            elif self.id is None:
                self._settle(error)
        return None

    async def _request_start(self, client: protocol.CodexClient) -> bool:
        """False if the request was not taken, and may be made again."""
        run, delivery = self.run, self.run.input
        try:
            if run.kind is RunKind.COMPACT:
                await client.compact_thread(self.thread)
                return True
            if delivery and run.kind is RunKind.REVIEW:
                turn = await client.start_review(self.thread, delivery.parts[0].text)
            else:
                client_id = delivery.id if delivery else None
                turn = await client.start_turn(self.thread, _input(delivery), client_id=client_id)
        except (protocol.NotSteerable, protocol.Overloaded):
            return False
        if self.id is None:
            self._identify(turn.id)
            self._offer_steering()
        return True

    def _identify(self, turn_id: str) -> None:
        self.id = self._last_id = turn_id
        if self.run.input and self.run.kind is not RunKind.TURN:
            self.run.entered(self.run.input.id)
        while self._early:
            self.hear(self._early.popleft())
        self._wake()

    def _echoes_opening(self, event: messages.ThreadEvent) -> TypeGuard[messages.ItemCompleted]:
        """That names the turn even if the reply to `turn/start` is lost."""
        opening = self.run.input.id if self.run.input else ""
        return isinstance(event, messages.ItemCompleted) and event.item.client_id == opening

    def _offer_steering(self) -> None:
        if self.id and (self._interrupt_id or self._echoed) and not self._steerable:
            self._steerable = True
            self.run.accept_steers(self._steer)

    async def _steer(self, delivery: Delivery) -> None:
        self._unsent = delivery.id
        self._steers.add(delivery.id)
        while not (self.link and self.id) or self.link.client.connection.failure:
            await self._moved.wait()
        link, self._unsent = self.link, None
        try:
            if self._result:
                raise SteerRefused(Fallback.TURN_ENDED)
            await link.client.steer_turn(
                self.thread, self.id, _input(delivery), client_id=delivery.id
            )
        except protocol.NotSteerable as error:
            known = error.kind in (Fallback.REVIEW, Fallback.COMPACT)
            raise SteerRefused(Fallback(error.kind) if known else Fallback.REFUSED) from error
        except (protocol.NoActiveTurn, protocol.WrongTurn) as error:
            raise SteerRefused(Fallback.TURN_ENDED) from error
        except (protocol.InputTooLarge, protocol.InvalidRequest) as error:
            raise InvalidDelivery(str(error)) from error
        except protocol.RpcError as error:
            raise SteerRefused(Fallback.REFUSED) from error
        except protocol.CodexError:
            # Codex may have it, and would double it. Its echo or the turn's end will tell.
            link.suspect.set()
            await anyio.sleep_forever()

    async def _follow(self) -> Ending:
        assert self.link
        async with background() as tasks:
            tasks.start_soon(self._watch_connection, self.link)
            tasks.start_soon(self._stop_on_request, self.link)
            while self._result is None:
                await self._moved.wait()
        if isinstance(self._result, Exception):
            raise self._result
        self.link.proven = True
        await self._tidy_up(self._result)
        return self._result

    async def _tidy_up(self, ending: Ending) -> None:
        assert self.link
        if self.run.stopping or ending.status is End.INTERRUPTED:
            await self._end_work()
        elif self.narrator.open_tools and ending.status is not End.LOST:
            self.link.lingering.setdefault(self.thread, set()).update(self.narrator.open_tools)

    async def _drop_answers_on_stop(self) -> None:
        await self.run.wait_stopping()
        self._answers.cancel()

    async def _watch_connection(self, link: Link) -> None:
        self._settle(await link.client.connection.wait_closed())

    async def _stop_on_request(self, link: Link) -> None:
        await self.run.wait_stopping()
        self._withdraw_requests()
        # Interrupted before its echo, the opening message may or may not be in the history.
        with anyio.move_on_after(_ECHO_WAIT_S):
            needs_echo = self.run.input and self.run.kind is not RunKind.COMPACT
            while not (self._interrupt_id and (self._echoed or not needs_echo)):
                await self._moved.wait()
        with anyio.move_on_after(self._interrupt_timeout_s):
            await stopping.interrupt(link, self.thread, lambda: self._interrupt_id or self.id)
            await anyio.sleep_forever()
        self._settle(Ignored())

    async def _end_work(self) -> None:
        """A command that was just being started is not listed yet, so ask until all have ended."""
        assert self.link
        for subagent in self.narrator.subagents:
            await stopping.end_subagent(self.link, subagent)
        with suppress(protocol.RpcError):
            await stopping.end_commands(self.link, self.thread)
            deadline, last_try = anyio.current_time() + _COMMANDS_WAIT_S, False
            while self._commands_run() and not last_try:
                last_try = anyio.current_time() >= deadline
                with anyio.move_on_after(0.25) as wait:
                    while self._commands_run():
                        await self._moved.wait()
                if wait.cancelled_caught:
                    await stopping.end_commands(self.link, self.thread)

    def _commands_run(self) -> bool:
        """A review's commands end with it. A recovery cannot know which the last host heard of."""
        running = any(item.process_id for item in self.narrator.open_tools.values())
        return self.run.kind is RunKind.RECOVER or (running and self.run.kind is not RunKind.REVIEW)

    def _withdraw_requests(self) -> None:
        for request_id in self.requests:
            assert self.link
            self.link.client.connection.withdraw(request_id)
        self.requests.clear()

    def _settle(self, result: Ending | Exception) -> None:
        if self._result is not None:
            return
        self._result = result
        if isinstance(result, Ending):
            completed = result.status is End.COMPLETED
            if completed and self.run.kind in OWN_RUNS:
                self.run.seen()
            self.narrator.finish(completed=completed)
        self._wake()

    def _wake(self) -> None:
        self._moved.set()
        self._moved = anyio.Event()


def _input(delivery: Delivery | None) -> list[TextInput | ImageInput]:
    inputs: list[TextInput | ImageInput] = []
    for part in delivery.parts if delivery else ():
        inputs += [TextInput(part.text)] if part.text else []
        inputs += map(ImageInput, part.images)
    return inputs
