"""The owner of one family: it takes every step, and does all the I/O that the steps ask for.

`state.py` explains the design. A stop goes like this:

1. The step sees that the run is stopping, and asks for pauses, interrupts and the end of commands.
   If the session has no run, the harness makes one of the kind `stop`.
2. `Owner._stop` waits until the step says that all is quiet. If the connection drops meanwhile, it
   takes the next one and wants the same again.
3. `take_snapshot` is how the step learns what no frame has told it, such as a subagent that began
   while we were away, or a command of that subagent. The runner takes the first one after it has
   resumed the thread on a new connection, and the step asks for all later ones.
4. On a local Codex, `/proc` is then searched for what Codex itself has lost track of.
"""

import logging
from collections.abc import Awaitable, Callable, Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol, TypeVar

import anyio
import msgspec
from anyio.abc import TaskGroup
from msgspec import Struct

import protocol
from harness.queue.model import Delivery, End, Ending, Fallback, RunKind
from harness.queue.work import Activity, BackgroundCommand, Goal
from harness.runtimes.codex import skills
from harness.runtimes.codex.family import state
from harness.runtimes.codex.family.state import Family, Life, Scope, StopIgnored
from harness.runtimes.codex.family.step import read_goal, step
from harness.runtimes.codex.family.turn import TurnTracker, begins_turn
from harness.runtimes.codex.records import Records
from harness.runtimes.codex.requests import Answers, tell_of_expiry
from harness.runtimes.codex.settings import Settings
from harness.runtimes.codex.supervisor import Link, Supervisor, Unavailable
from harness.runtimes.commands import describe, end_commands, ended_notice, now_ticks
from harness.runtimes.contract import InvalidDelivery, OwnWork, Run, SteerRefused
from harness.runtimes.facts import tell
from protocol import CodexClient, CodexError, Overloaded, RpcError, messages
from protocol.processes import Process, marked
from protocol.tasks import background

_STOP_TRIES = 3
_AT_REST_WITHIN_S = 60
"""Beyond the time for an interrupt. It leaves room to repeat a request that got no reply."""
_NO_SUCH_TURN = "none"
_CALL_ID = b"CODEX_TOOL_CALL_ID="

T = TypeVar("T")

log = logging.getLogger("midturn.codex")


class Directory(Protocol):
    """Knows which owner has each thread of a server. The router implements it."""

    by_thread: dict[str, "Owner"]

    def update(self, owner: "Owner", gained: Iterable[str], lost: Iterable[str]) -> None: ...

    async def look_up_loaded(self, client: CodexClient) -> None:
        """Give each loaded thread that nobody owns yet to the owner of its root."""

    async def finish_lookups(self) -> None: ...


class Shared(Struct, frozen=True):
    """What all families on one server have in common."""

    supervisor: Supervisor
    directory: Directory
    settings: Settings
    folder: Path | None
    """Where a local Codex works. Only there can we see its processes and files."""
    is_remote: bool
    interrupt_timeout_s: float
    redact: Callable[[str], str]


class ActiveRun(Struct):
    run: Run
    records: Records
    tasks: TaskGroup
    answers: Answers
    link: Link | None = None
    """The connection on which its turn is followed."""


class Owner:
    def __init__(self, session: str, own_work: OwnWork, shared: Shared) -> None:
        self.session = session
        self.family = Family(
            is_remote=shared.is_remote, interrupt_timeout_s=shared.interrupt_timeout_s
        )
        """Others may read it. Only `observe` changes it."""
        self.active: ActiveRun | None = None
        self.own_work = own_work
        """How the harness is told of work outside a run. It is the latest run's."""
        self._waits: dict[anyio.Event, Callable[[], object]] = {}
        """Each event is set by the step that makes its condition true."""
        self._shared = shared
        self._started_by: dict[str, OwnWork] = {}
        """By member, that of the run which led to it, whose sender decides its requests."""
        self._unloaded: set[str] = set()
        """Subagents that Codex lists as no longer loaded. They may have left processes behind."""
        self._turn_ticks = 0
        """When the newest turn began, by the clock of `/proc`. It can be older than its run."""
        self._snapshotting = anyio.Lock(fast_acquire=True)

    # Steps

    def observe(self, observation: state.Observation) -> None:
        """Take a step, tell the harness what it found, and start the requests that it made."""
        family, active = self.family, self.active
        if active and active.run.stopping and family.turn and not family.turn.items.stopping:
            # The task that waits for the stop would wake too late for a frame that is here already.
            self._step(state.RunStopping())
        self._step(observation)

    def hear(self, event: messages.ThreadEvent) -> None:
        if self._shared.folder and begins_turn(event) and self._is_root(event.thread_id):
            self._turn_ticks = now_ticks()
        self.observe(event)

    def hear_text(self, event: messages.TextDelta) -> None:
        turn, root, active = self.family.turn, self.family.root, self.active
        if turn and active and root and root.id == event.thread_id and turn.takes_text(event):
            active.records.text(event.delta)
        else:
            self.observe(event)

    def _is_root(self, thread: str) -> bool:
        return self.family.root is not None and self.family.root.id == thread

    def _step(self, observation: state.Observation) -> None:
        family, active = self.family, self.active
        reports, requests = step(family, observation, anyio.current_time())
        if family.members.keys() != self._started_by.keys():
            self._update_directory()
        for report in reports:
            self.report(report)
        if active and family.turn and family.turn.items.keeps_bookmark:
            active.records.save_bookmark(family.turn.items.bookmark)
            if family.shown_goal:
                active.records.save_goal(family.shown_goal.objective)
        link = self._shared.supervisor.current
        # Without a connection they are dropped. The step asks again when there is a new one.
        if link and link.tasks and not link.connection.failure:
            tasks = link.tasks
            if active:
                tasks = active.tasks
            for request in requests:
                tasks.start_soon(self._carry_out, link, request)
        self._wake_waiters()

    def _wake_waiters(self) -> None:
        for woken, condition in self._waits.items():
            if condition():
                woken.set()

    def _update_directory(self) -> None:
        members, started_by = self.family.members, self._started_by
        gained = [thread for thread in members if thread not in started_by]
        lost = [thread for thread in started_by if thread not in members]
        for thread in gained:
            parent = members.get(members[thread].parent or "")
            started_by[thread] = self.own_work
            if parent and parent.is_subagent:
                started_by[thread] = started_by[parent.id]
        for thread in lost:
            del started_by[thread]
        self._shared.directory.update(self, gained, lost)

    def own_work_of(self, subagent: str) -> OwnWork:
        return self._started_by[subagent]

    def report(self, report: state.Report) -> None:
        if self.active:
            run = self.active.run
            self.active.records.when_stored(lambda: self._tell(run, report))
        else:
            self._tell(None, report)

    def _tell(self, run: Run | None, report: state.Report) -> None:
        match report:
            case Activity():
                self.own_work.report(report)
            case Goal():
                self.own_work.goal_changed(report)
            case state.LostSight():
                self.own_work.lost_sight()
            case state.WorkEnded():
                if report.commands or report.subagents:
                    self.own_work.emit(ended_notice(report.why, report.commands, report.subagents))
            case _ if run:
                tell(run, report, self._steer)

    async def wait_for(self, condition: Callable[[], object]) -> None:
        """Wait for a condition on the family, without waking at each step on the way."""
        while not condition():
            woken = anyio.Event()
            self._waits[woken] = condition
            try:
                await woken.wait()
            finally:
                del self._waits[woken]

    async def until(self, link: Link, condition: Callable[[], object]) -> None:
        """As `wait_for`, but raise the connection's failure or `StopIgnored` if it comes first."""

        def failure() -> Exception | None:
            stop = self.family.stop
            return link.connection.failure or (stop.failure if stop else None)

        while not condition():
            if error := failure():
                raise error
            with link.client.connection.on_close(lambda _: self._wake_waiters()):
                await self.wait_for(lambda: condition() or failure())

    async def until_at_rest(self, link: Link, condition: Callable[[], object]) -> None:
        """As `until`, for something that Codex has been asked to end, and so must not take long."""
        with anyio.move_on_after(self._shared.interrupt_timeout_s + _AT_REST_WITHIN_S):
            await self.until(link, condition)
            return
        raise StopIgnored("its work did not come to rest")

    async def tell_of_expiry(self, request: protocol.ServerRequest) -> None:
        link = self._shared.supervisor.current
        if link and self._shared.settings.machine.is_in_sight(link):
            await tell_of_expiry(link.client, request)

    # A run

    async def run(
        self, run: Run, records: Records, drive: Callable[[], Awaitable[Ending]]
    ) -> Ending:
        """`drive` takes the run's turn to its end. This then ends what must not outlive it."""
        began, ending = self._turn_ticks, None
        if self._shared.folder and not self.family.unclaimed:
            began = now_ticks()
        self.own_work = run.own_work
        try:
            async with background() as tasks:
                self.active = active = ActiveRun(run, records, tasks, Answers(tasks))
                try:
                    self.observe(state.RunBegan(run.kind, run.input, run.pending()))
                    tasks.start_soon(self._watch_for_stop, active)
                    ending = await self._finish(run, await drive(), began)
                    await records.drain()
                finally:
                    active.answers.withdraw()
                    self._end_run(active, ending)
        finally:
            self._shared.directory.update(self, (), ())
        assert ending
        return ending

    def attach(self, link: Link) -> None:
        """Follow the run's turn on this connection."""
        assert self.active and self.active.run.thread
        self.active.link = link
        self.observe(state.UseThread(self.active.run.thread))
        self.observe(state.Attach())

    def detach(self) -> None:
        assert self.active
        self.active.answers.withdraw()
        self.active.link = None
        self.observe(state.Detach())

    def _end_run(self, active: ActiveRun, ending: Ending | None) -> None:
        turn, self.active = self.family.turn, None
        is_told = ending and ending.status is not End.ABANDONED and not self.family.may_answer
        if turn and turn.items.keeps_bookmark and is_told:
            active.records.save_bookmark(None)
        self._step(state.RunEnded(ending))

    async def _watch_for_stop(self, active: ActiveRun) -> None:
        await active.run.wait_stopping()
        active.answers.cancel()
        self.observe(state.RunStopping())

    async def _finish(self, run: Run, ending: Ending, began: int) -> Ending:
        turn = self.family.turn
        is_stopped = run.stopping or ending.status is End.INTERRUPTED
        if ending.status is End.ABANDONED:
            pass  # Codex is out of reach, or would not stop the turn.
        elif is_stopped:
            ending = await self._stop(run, ending, subagents=True)
        elif turn and turn.was_stopped:
            ending = await self._stop(run, ending, subagents=False)
        if self._shared.folder and (is_stopped or ending.status in (End.LOST, End.ABANDONED)):
            await self._end_orphans_of_run(run, began)
        return ending

    async def _stop(self, run: Run, ending: Ending, *, subagents: bool) -> Ending:
        """Return `ending`, or `ABANDONED` if some work may go on: the stop is then unconfirmed."""
        reason = ""
        for _ in range(_STOP_TRIES):
            if not (self.family.members or (run.ends_background and run.thread)):
                return ending
            try:
                link = await self._shared.supervisor.link(even_if_leaving=True)
            except Unavailable as error:
                return Ending(End.ABANDONED, str(error))
            try:
                scope = Scope(subagents=subagents)
                if run.ends_background:
                    await self._find_all_roots(link, run)
                    scope = Scope(subagents=True, background=self.family.roots)
                await self.make_quiet(link, scope)
                return ending
            except (CodexError, StopIgnored) as error:
                reason = await self.give_up_connection(link, error)
        return Ending(End.ABANDONED, f"Codex would not stop all of the work: {reason}")

    async def _find_all_roots(self, link: Link, run: Run) -> None:
        """A remote Codex keeps a session's threads, and their commands, over a host's restart."""
        if run.thread and run.thread not in self.family.members:
            self.observe(state.UseThread(run.thread))
        if not (self._shared.is_remote and run.kind is RunKind.STOP):
            return
        for thread in await run.left_threads():
            if thread in self._shared.directory.by_thread:
                continue
            # An active one is running another client's turn, whose commands are not ours to end.
            if await _status(link.client.read_thread(thread)) not in ("notLoaded", "active"):
                self.observe(state.LeftThreadFound(thread))

    async def make_quiet(self, link: Link, scope: Scope, why: str | None = None) -> None:
        """The one way to end work. With `why`, the session is told what has ended.

        Raises `StopIgnored`, and the connection's failure.
        """
        self.observe(state.WantQuiet(scope))
        stop = self.family.stop
        assert stop
        try:
            with link.in_use():
                await self.until_at_rest(link, lambda: stop.is_done)
        finally:
            self.observe(state.WantQuiet(None))
        if why:
            self.report(state.WorkEnded(why, list(stop.commands.values()), len(stop.subagents)))

    async def give_up_connection(self, link: Link, error: Exception) -> str:
        """Give up on a connection that has failed us, and return the reason."""
        if isinstance(error, StopIgnored):
            # Only a restart ends work that ignores its stop. Other runs may finish first.
            link.retiring.set()
            return str(await link.connection.wait_closed())
        link.suspect.set()
        return str(error)

    async def _steer(self, delivery: Delivery) -> None:
        active, turn = self.active, self.family.turn
        if active is None or turn is None:
            raise SteerRefused(Fallback.TURN_ENDED)
        self.observe(state.SteerQueued(delivery))
        inputs = _input(delivery)
        if skills.may_name_one(delivery):
            link, _ = await self._until_followed(active, turn)
            options = self._shared.settings.options.given(active.run.setup)
            inputs += await skills.load(link.client, delivery, options)
            if active.run.stopping:
                raise SteerRefused(Fallback.TURN_ENDED)
        link, turn_id = await self._until_followed(active, turn)
        root = self.family.root
        self.observe(state.SteerSent(delivery))
        if turn.outcome is not None or root is None:
            raise SteerRefused(Fallback.TURN_ENDED)
        try:
            await link.client.steer_turn(root.id, turn_id, inputs, client_id=delivery.id)
        except (protocol.InputTooLarge, protocol.InvalidRequest) as error:
            raise InvalidDelivery(str(error)) from error
        except RpcError as error:
            raise SteerRefused(_fallback(error)) from error
        except CodexError:
            # Codex may have it, and would double it. Its echo or the turn's end will tell.
            link.suspect.set()
            await anyio.sleep_forever()

    async def _until_followed(self, active: ActiveRun, turn: TurnTracker) -> tuple[Link, str]:
        """Wait for a live connection on which the turn's id is known."""
        await self.wait_for(lambda: turn.id and active.link and not active.link.connection.failure)
        assert active.link and turn.id
        return active.link, turn.id

    # Outside a run

    async def release(self, link: Link, root: str, why: str) -> None:
        """Let Codex unload an idle thread. That would end its commands without a word."""
        with suppress(CodexError, StopIgnored):
            if self.family.activity(root).background:
                await self.make_quiet(link, Scope(background=(root,)), why)
            threads = [member.id for member in self.family.under(root)]
            self.observe(state.ForgetThread(root))
            for thread in threads:
                await self._shared.settings.unsubscribe(link, thread)
            log.info("released idle thread %s", root)

    async def let_go(self) -> None:
        """Leave the session to another host. It takes at most twice the time for an interrupt."""
        family, link = self.family, self._shared.supervisor.current
        threads = list(family.members)
        try:
            if link and not link.connection.failure:
                await self._end_all_for_move(link)
                threads = list(family.members)
                self.forget_all()
                with anyio.move_on_after(self._shared.interrupt_timeout_s), suppress(CodexError):
                    for thread in threads:
                        await self._shared.settings.unsubscribe(link, thread)
        finally:
            self.forget_all()
        if self._shared.folder:
            await anyio.to_thread.run_sync(end_orphans, threads, 0)

    async def _end_all_for_move(self, link: Link) -> None:
        """The harness keeps the goal, and the next host starts it again. Another client's turn on a
        shared server is not ours to end, and is the next host's to find."""
        family = self.family
        if not (family.may_answer or family.activity() != Activity()):
            return
        has_goal = family.root is not None and family.root.active_goal is not None
        ends_turn = has_goal or (family.unclaimed.running and not family.is_remote)
        scope = Scope(subagents=True, other_turn=ends_turn, background=family.roots)
        try:
            with anyio.fail_after(self._shared.interrupt_timeout_s):
                await self.make_quiet(link, scope, "since the session may move to another host")
        except (CodexError, StopIgnored, TimeoutError) as error:
            text = "session %r leaves this host, and what it left running may go on: %s"
            log.warning(text, self.session, type(error).__name__, extra={"session": self.session})

    def forget_all(self) -> None:
        """Say nothing to Codex. On a shared server, its requests are now left to other clients."""
        for root in self.family.roots:
            self._shared.settings.forget(root)
            self.observe(state.ForgetThread(root))

    async def connection_lost(self, cause: CodexError) -> None:
        if self._shared.folder:
            # All has gone with the process, but for the commands that it has left behind.
            members = self.family.members.values()
            await anyio.to_thread.run_sync(
                end_orphans,
                [
                    each.id
                    for each in members
                    if each.is_subagent or state.background_commands(each)
                ],
                0,
            )
        self.observe(state.ConnectionLost(cause))

    # Requests

    async def _carry_out(self, link: Link, request: state.Request) -> None:
        try:
            result = await self._send(link, request)
        except CodexError as error:
            if isinstance(error, protocol.RequestTimeout):
                link.suspect.set()
            self.observe(state.Failed(request, error))
        else:
            self.observe(state.Answered(request, result))

    async def _send(self, link: Link, request: state.Request) -> str | Goal | None:
        client, active = link.client, self.active
        match request:
            case state.StartTurn() if active:
                return await _start(client, active.run)
            case state.WatchGoal(objective) if active:
                await active.records.catch_up()
                await active.run.wait_goal_held(objective)
            case state.ActivateGoal(thread, objective, budget):
                wanted = {"objective": objective, "status": "active", "tokenBudget": budget}
                await client.request("thread/goal/set", {"threadId": thread, **wanted})
            case state.PauseGoal(thread):
                paused = {"threadId": thread, "status": "paused"}
                return goal_in(await client.request("thread/goal/set", paused))
            case state.ProbeForTurn(thread):
                return await _probe_for_turn(client, thread)
            case state.Interrupt(thread, turn_id):
                await client.interrupt_turn(thread, turn_id)
            case state.EndCommands(thread, spared):
                await _end_commands(client, thread, spared)
            case state.TakeSnapshot():
                await self.take_snapshot(link)
            case state.Wait(until):
                await anyio.sleep_until(until)
        return None

    async def take_snapshot(
        self, link: Link, *, after_gap: bool = False, is_between_runs: bool = False
    ) -> None:
        """Ask Codex for all of the family's threads, and for what each is running."""
        family, client, directory = self.family, link.client, self._shared.directory
        async with self._snapshotting:
            began_at, began_at_tick = anyio.current_time(), family.tick
            listed: dict[str, str] = {}
            for root in family.roots:
                listed |= await self._list_subagents(client, root)
            if after_gap:
                # While its parent's turn goes on, a new subagent is missing from that list.
                await directory.look_up_loaded(client)
            await directory.finish_lookups()
            threads = {}
            for member in list(family.members.values()):
                threads[member.id] = await self._look_at(client, member, listed.get(member.id))
            self.observe(state.Snapshot(threads, began_at, began_at_tick, is_between_runs))

    async def _list_subagents(self, client: CodexClient, root: str) -> dict[str, str]:
        """Adopt those that are loaded, and return the status of all."""
        options = {"ancestorThreadId": root, "useStateDbOnly": True}
        listing = client.list_all("thread/list", messages.Thread, **options)
        subagents = await unless_refused(listing) or []
        for thread in reversed(subagents):
            if thread.status.type != "notLoaded":
                self.adopt(thread, root, is_subscribed=not self.family.is_remote)
            elif self._shared.folder:
                self._unloaded.add(thread.id)
        return {thread.id: thread.status.type for thread in subagents}

    def adopt(self, subagent: messages.Thread, root: str, *, is_subscribed: bool) -> None:
        parent = root
        if subagent.parent_thread_id in self.family.members:
            parent = subagent.parent_thread_id
        task = subagent.preview or subagent.agent_nickname or ""
        self.observe(state.SubagentFound(subagent.id, parent, task, subagent.model, is_subscribed))

    async def _look_at(
        self, client: CodexClient, member: state.Member, status: str | None
    ) -> state.ThreadSnapshot:
        stop, turn_id = self.family.stop, ""
        if member.is_subagent and not member.is_subscribed:
            status = await _status(client.read_thread(member.id))
            # Only an active one is resumed, to be heard again: that would wake an idle one's goal.
            if status == "active":
                status = await _status(client.resume_thread(member.id))
        elif member is self.family.root and stop and stop.scope.other_turn:
            status = await _status(client.read_thread(member.id))
            if status == "active" and (newest := await unless_refused(client.last_turn(member.id))):
                turn_id = newest.id
        running = await unless_refused(_list_commands(client, member.id))
        if running is None:
            return state.ThreadSnapshot(status, None, turn_id)
        return state.ThreadSnapshot(status, {it.item_id: it.command for it in running}, turn_id)

    # Processes that Codex has lost track of

    async def _end_orphans_of_run(self, run: Run, began: int) -> None:
        members = self.family.members.values()
        everything = [each.id for each in members if each.is_subagent and each.life is Life.IDLE]
        everything += self._unloaded
        self._unloaded = set()
        try:
            # A run of this kind follows every `/stop all`, and its report names what it has listed.
            if run.kind is RunKind.STOP and run.ends_background:
                roots = list(filter(None, {run.thread, *self.family.roots}))
                found = await anyio.to_thread.run_sync(find_orphans, roots, self._shared.redact)
                self.observe(state.DetachedFound(found))
                everything += roots
            if run.thread:
                await anyio.to_thread.run_sync(end_orphans, [run.thread], began)
            if everything:
                await anyio.to_thread.run_sync(end_orphans, everything, 0)
        finally:
            self.observe(state.DetachedFound(()))


def end_orphans(threads: Collection[str], since_ticks: int) -> None:
    """Kill what these threads' tool calls have started since then, and spare earlier calls' work.

    An interrupt that lands while the sandbox is starting kills the launcher and orphans the
    command, which Codex then neither lists nor ends. A command can also detach itself. Either way
    it still carries the variables in which Codex names its thread and its tool call.
    """
    if threads:
        end_commands(_marks(threads), since_ticks, _tool_call_of)


def find_orphans(threads: Iterable[str], redact: Callable[[str], str]) -> list[BackgroundCommand]:
    """One for each tool call that has a process, under the id by which Codex would list it."""
    calls: dict[str, list[Process]] = {}
    for process in marked(_marks(threads)):
        calls.setdefault(_tool_call_of(process), []).append(process)
    return [describe(id, members, redact) for id, members in calls.items()]


def _marks(threads: Iterable[str]) -> list[str]:
    names = ("CODEX_THREAD_ID", "CODEX_SESSION_ID")
    return [f"{name}={thread}" for thread in threads for name in names]


def _tool_call_of(process: Process) -> str:
    for variable in process.variables:
        if variable.startswith(_CALL_ID):
            return variable.removeprefix(_CALL_ID).decode(errors="replace")
    return str(process.pid)


# Calls to Codex


class Terminal(Struct, rename="camel"):
    item_id: str
    process_id: str
    command: str = ""


class _GoalReply(Struct):
    goal: messages.ThreadGoal | None = None


def goal_in(reply: Any) -> Goal | None:
    with suppress(msgspec.ValidationError):
        if goal := msgspec.convert(reply, _GoalReply).goal:
            return read_goal(goal)
    return None


async def _start(client: CodexClient, run: Run) -> str | None:
    assert run.thread
    if run.kind is RunKind.COMPACT:
        await client.compact_thread(run.thread)
        return None
    if run.input is None:
        turn = await client.start_turn(run.thread, [], outputSchema=run.output_schema)
    elif run.kind is RunKind.REVIEW:
        turn = await client.start_review(run.thread, run.input.parts[0].text)
    else:
        turn = await client.start_turn(
            run.thread, _input(run.input), client_id=run.input.id, outputSchema=run.output_schema
        )
    return turn.id


def _input(delivery: Delivery) -> list[messages.TextInput | messages.ImageInput]:
    inputs: list[messages.TextInput | messages.ImageInput] = []
    for part in delivery.parts:
        if part.text:
            inputs.append(messages.TextInput(part.text))
        inputs += map(messages.ImageInput, part.images)
    return inputs


def _fallback(refusal: RpcError) -> Fallback:
    if isinstance(refusal, protocol.NoActiveTurn | protocol.WrongTurn):
        return Fallback.TURN_ENDED
    if isinstance(refusal, protocol.NotSteerable) and refusal.kind in ("review", "compact"):
        return Fallback(refusal.kind)
    return Fallback.REFUSED


async def _probe_for_turn(client: CodexClient, thread: str) -> str | None:
    """Only the refusal of a steer tells of a turn that Codex has not announced yet."""
    try:
        await client.steer_turn(thread, _NO_SUCH_TURN, "?")
    except protocol.WrongTurn as error:
        return error.active_turn_id or _NO_SUCH_TURN
    return None


async def _list_commands(client: CodexClient, thread: str) -> list[Terminal]:
    return await client.list_all("thread/backgroundTerminals/list", Terminal, threadId=thread)


async def _end_commands(client: CodexClient, thread: str, spared: Collection[str]) -> None:
    running = None
    if spared:
        running = await unless_refused(_list_commands(client, thread))
    if running is None:
        await client.request("thread/backgroundTerminals/clean", {"threadId": thread})
        return
    for terminal in running:
        if terminal.item_id not in spared:
            target = {"threadId": thread, "processId": terminal.process_id}
            await client.request("thread/backgroundTerminals/terminate", target)


async def _status(asking: Awaitable[messages.Thread]) -> str:
    thread = await unless_refused(asking)
    if thread is None:
        return "notLoaded"
    return thread.status.type


async def unless_refused(asking: Awaitable[T]) -> T | None:
    """Codex refuses to talk about a thread that it no longer has."""
    try:
        return await asking
    except Overloaded:
        raise
    except RpcError:
        return None
