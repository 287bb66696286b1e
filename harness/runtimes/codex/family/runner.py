"""Takes one run's turn from wanting a server to its end, through crashes and lost connections.

This is the part of a run that is a plain sequence: get the thread ready, begin the turn, and after
a gap read the stored history. It changes the family only through its owner.

- Only what comes before the run's input is sent may be tried again, because Codex would take a
  repeated message twice. After that, the stored history decides what became of it.
- A run ends as `LOST` only once that history has been read. If it cannot be, it is `ABANDONED`.
- Nothing that a run with another setup has left behind is within this run's reach.
- No turn begins until `Run.unanswered` has left the history.
- A session loses its thread only if Codex has lost it or will not stop it, and is then told.
"""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import anyio
from msgspec.structs import replace

from harness.events import Notice, Reply, Usage
from harness.queue.facts import Doubtful, Missing, Replied
from harness.queue.model import End, Ending, RunKind
from harness.queue.work import Activity, Goal, GoalState
from harness.runtimes.codex import refused_input, rollouts, stored_turns
from harness.runtimes.codex.config import Login, is_refused_login, with_remedy
from harness.runtimes.codex.family import state
from harness.runtimes.codex.family.items import Deliveries, ItemReader
from harness.runtimes.codex.family.owner import Owner, Shared, goal_in, unless_refused
from harness.runtimes.codex.family.state import Scope, StopIgnored
from harness.runtimes.codex.family.step import turn_is_over
from harness.runtimes.codex.family.turn import PROMPTED_BY_CODEX, TurnTracker
from harness.runtimes.codex.loading import LoadStopped, unless_stopped
from harness.runtimes.codex.notices import Notices
from harness.runtimes.codex.records import Bookmark, Records
from harness.runtimes.codex.settings import ProviderChanged
from harness.runtimes.codex.stored_turns import History, Resumed
from harness.runtimes.codex.supervisor import Link, Unavailable
from harness.runtimes.setup import Setup
from protocol import CodexClient, CodexError, FrameTooLarge, RpcError, ThreadBusy, ThreadGone
from protocol.messages import Thread, Turn
from protocol.transports.stdio import STDERR_FOLLOWS

TRIES = 8
_POLL_S = 0.2
_BUSY_WAIT_S = 15

log = logging.getLogger("midturn.codex")


class Runner:
    def __init__(
        self, records: Records, owner: Owner, shared: Shared, login: Login, notices: Notices
    ) -> None:
        self._run = records.run
        self._records = records
        self._owner = owner
        self._family = owner.family
        self._shared = shared
        self._settings = shared.settings
        self._login = login
        self._notices = notices
        self._known_goal = records.run.goal
        """The session's goal when the run began."""

    async def run(self) -> Ending:
        run, folder = self._run, self._shared.folder
        if folder:
            run.watch_files(Path(run.setup.cwd or folder))
        began = rollouts.new_thread_id()
        ending = await self._owner.run(run, self._records, self._drive)
        if run.kind is RunKind.REVIEW:
            await self._count_review(began)
        if ending.reason:
            # The harness stores reasons and shows them in chats, and they can quote Codex's stderr.
            whole = self._shared.redact(ending.reason)
            reason = self._notices.for_chat(ending.reason, run.setup.cwd)
            if run.setup.role:  # That stderr can quote other sessions' work.
                reason = reason.partition(STDERR_FOLLOWS)[0]
            if reason != whole:
                ids = {"session": run.session, "run": run.id}
                log.warning("run %s of session %r ended: %s", run.id, run.session, whole, extra=ids)
            return with_remedy(replace(ending, reason=reason))
        return ending

    async def _count_review(self, began: str) -> None:
        """Codex reports no tokens for a review. Only the review's own rollout has them."""
        run, link = self._run, self._shared.supervisor.current
        if self._shared.is_remote or not (self._shared.folder and link and run.thread):
            return
        home = link.client.server.codex_home
        if not home:
            return
        try:
            totals = await anyio.to_thread.run_sync(
                rollouts.tokens_of_children, Path(home), run.thread, began
            )
        except (OSError, rollouts.BadRollout) as error:
            log.warning("the tokens of a review are not counted: %s", error)
            return
        for total in totals:
            kinds = ("input_tokens", "cached_input_tokens", "output_tokens")
            run.emit(Usage(**{kind: total.get(kind, 0) for kind in kinds}))

    @property
    def _turn(self) -> TurnTracker:
        assert self._family.turn
        return self._family.turn

    @property
    def _thread(self) -> str:
        assert self._run.thread
        return self._run.thread

    async def _drive(self) -> Ending:
        if self._run.kind is RunKind.STOP:
            return Ending(End.INTERRUPTED)
        if self._run.kind is RunKind.RECOVER:
            await self._keep_bookmark()
            ending = await self._recover("the host ended during the run", had_context=True)
        elif self._run.kind is RunKind.AGENT and self._family.lost_turn:
            # Its slot is for that turn, so it must not start one for the goal instead.
            await self._keep_bookmark()
            ending = await self._recover("the connection was lost", had_context=True)
        else:
            ending = await self._begin()
        if ending.status is End.INTERRUPTED:
            await self._doubt_unechoed()
        if ending.status is End.ABANDONED:
            self._note_unconfirmed_start()
        if ending.status is End.BLOCKED and self._turn.error:
            return replace(ending, resume_at=self._notices.reset_time(self._turn.error))
        return ending

    # Beginning the turn

    async def _begin(self) -> Ending:
        run, had_context = self._run, self._run.thread is not None
        link: Link | Ending | None = self._shared.supervisor.current
        if link and self._follows_turn_as_it_is():
            self._owner.observe(state.UseThread(self._thread))
        elif self._shared.folder and run.setup.cwd and not os.path.isdir(run.setup.cwd):
            return Ending(End.FAILED, f"the working folder {run.setup.cwd} does not exist")
        else:
            link = await self._prepare()
        if isinstance(link, Ending):
            return link
        login = self._login.in_use
        try:
            await self._keep_bookmark()
            if self._shared.is_remote and self._family.root:
                left_running = state.background_commands(self._family.root)
                self._records.background = tuple(command.id for command in left_running)
            if self._shared.is_remote and run.kind is RunKind.AGENT and not self._family.unclaimed:
                await self._read_up_to_goal(link)
            with self._attached(link):
                self._owner.observe(state.BeginTurn(run.goal))
                ending = await self._follow(link)
                if self._may_blame_login(ending) and self._login.is_renewed(link.client, login):
                    return await self._leave_to_new_login(link, ending)
                return await refused_input.take_out(link, self._records, self._settings, ending)
        except (CodexError, StopIgnored) as error:
            return await self._recover(
                await self._owner.give_up_connection(link, error), had_context
            )

    def _follows_turn_as_it_is(self) -> bool:
        """Whether the run is for a turn that has begun, even if that run has been stopped."""
        run, root, unclaimed = self._run, self._family.root, self._family.unclaimed
        if not (run.kind is RunKind.AGENT and unclaimed and root and root.id == run.thread):
            return False
        if root.setup is None or root.setup == run.setup or not unclaimed.running:
            return True
        # The turn has the last run's settings, which a goal would pass on from turn to turn.
        return root.setup.role == run.setup.role and not root.active_goal

    @contextmanager
    def _attached(self, link: Link) -> Iterator[None]:
        """After an error, the turn is detached again. Otherwise it hears on until the run ends."""
        if link.connection.failure:
            raise link.connection.failure
        self._owner.attach(link)
        try:
            with link.in_use(), self._notices.listening(self._thread, self._owner.report):
                yield
        except Exception:
            self._owner.detach()
            raise
        if self._turn.ending:
            self._owner.observe(state.ThreadIdle())
        else:
            self._owner.detach()

    async def _follow(self, link: Link) -> Ending:
        """Raises a `CodexError` if the turn's fate is unknown, and `StopIgnored`."""
        turn = self._turn
        await self._owner.until(link, lambda: turn.outcome)
        if isinstance(turn.outcome, Exception):
            raise turn.outcome
        assert turn.outcome
        await self._owner.until_at_rest(link, lambda: turn_is_over(self._family))
        link.proven = True
        return turn.outcome

    def _may_blame_login(self, ending: Ending) -> bool:
        """When an account's token is replaced under a call, Codex gives its error no code."""
        error = self._turn.error
        is_uncoded = error is not None and error.codex_error_info in (None, "other")
        return is_refused_login(ending) or (ending.status is End.FAILED and is_uncoded)

    async def _leave_to_new_login(self, link: Link, ending: Ending) -> Ending:
        """The next run takes up the new login, so the queue has no reason to pause.

        After a lost run, the harness tries again whatever the model has not answered.
        """
        await self._records.flush()
        await self._holds_earlier_deliveries(link)
        return Ending(End.LOST, f"the login was renewed during a call that failed: {ending.reason}")

    async def _doubt_unechoed(self) -> None:
        """Codex adds a message to the history, and then echoes it. On a busy machine an interrupt
        can fall between the two, and then only the thread's rollout shows the message."""
        run, turn, link = self._run, self._turn, self._shared.supervisor.current
        if not (link and run.thread and turn.last_id):
            return
        doubtful, sent, home = [], turn.items.unechoed, link.client.server.codex_home
        if self._shared.is_remote:  # Its rollouts are out of reach.
            doubtful = [id for id in run.pending() if id != turn.unsent_steer]
        elif self._shared.folder and home and sent:
            try:
                stored = await anyio.to_thread.run_sync(
                    rollouts.input_of, Path(home), run.thread, turn.last_id
                )
                # A rollout has no delivery's id, so an earlier twin can raise a doubt too.
                doubtful = [id for id, texts in sent.items() if stored and texts <= stored]
            except OSError:
                doubtful = list(sent)
        for delivery_id in doubtful:
            self._owner.report(Doubtful(delivery_id))

    # Getting the thread ready: loaded, idle, on today's settings, and with its goal held

    async def _prepare(self) -> Link | Ending:
        run, supervisor = self._run, self._shared.supervisor
        failure: Exception | None = None
        for _ in range(TRIES):
            try:
                link = supervisor.current
                if not (link and link.usable):
                    link = await unless_stopped(run, supervisor.link)
                if link is None:
                    return Ending(End.INTERRUPTED)
                with link.in_use():
                    await self._login.take_up(link)
                    if link.outdated.is_set():
                        continue
                    ending = await self._make_ready(link)
                if ending is None and run.stopping:
                    ending = Ending(End.INTERRUPTED)
                if ending:
                    self._owner.observe(state.ThreadIdle())
                return ending or link
            except LoadStopped:
                if run.thread and self._family.activity(run.thread) == Activity():
                    # It is not loaded yet, so the stop has nothing to ask about it.
                    self._owner.observe(state.ForgetThread(run.thread))
                return Ending(End.INTERRUPTED)
            except StopIgnored:
                failure = Unavailable("it would not stop the work of an earlier run")
                break
            except CodexError as error:
                failure = error
                if isinstance(error, RpcError | FrameTooLarge | Unavailable):
                    break
        return Ending(End.FAILED, f"Codex could not open the thread: {failure}")

    async def _make_ready(self, link: Link) -> Ending | None:
        """Return an ending if a message that waits for a continuation has left the history."""
        run = self._run
        is_whole = True
        if run.thread:
            await self._settings.loader.finish_abandoned(run)
            is_whole = await self._bring_up_to_date(link)
        if is_whole and run.thread and run.unanswered:
            is_whole = await self._take_out_unanswered(link)
        if run.thread is None:
            is_whole = is_whole and await self._holds_earlier_deliveries(link)
        if not is_whole:
            return Ending(End.LOST, "Codex lost part of the thread")
        if run.thread is None:
            await self._start_thread(link)
        await self._settings.tell_limits(link, self._thread)
        await self._settings.update_agents_md(link, self._records)
        await self._clear_replaced_goal(link)
        return None

    async def _take_out_unanswered(self, link: Link) -> bool:
        """Until it is reported, every run does this again, on whichever host."""
        thread, records = self._thread, self._records

        async def end_commands() -> None:
            # Cutting the thread loads it afresh, which would end them without a word.
            if self._family.activity(thread).background:
                why = "since an unanswered message is taken out of the conversation"
                await self._owner.make_quiet(link, Scope(background=(thread,)), why)

        was_cut = await refused_input.take_out_unanswered(
            link, records, self._settings, end_commands
        )
        if await records.follow_file():
            self._run.taken_out()
        if not was_cut:
            return True
        await self._settings.unsubscribe(link, thread)
        self._owner.observe(state.Unsubscribed())
        return await self._bring_up_to_date(link)

    async def _start_thread(self, link: Link) -> None:
        thread = await self._settings.start(link, self._run)
        self._owner.observe(state.UseThread(thread))
        self._owner.observe(state.Subscribed(missed_work=False))
        self._owner.observe(state.ThreadReady(self._run.setup))
        await self._records.bind(thread)
        await self._settings.note_briefing(self._records)
        if self._run.setup.plan:
            await self._settings.update_mode(link, self._records)

    async def _bring_up_to_date(self, link: Link) -> bool:
        run, thread = self._run, self._thread
        known = self._family.members.get(thread) or state.Member(thread, thread)
        was_idle = known.idle_since is not None
        before = known.setup or Setup(limits=run.setup.limits)
        self._owner.observe(state.UseThread(thread))
        handover = None
        if before != run.setup:
            handover = Scope(subagents=before.role != run.setup.role, background=(thread,))
            await self._end_known_work(link, handover)
        # A start would steer a turn that is going, which has neither this setup nor this schema.
        afresh = handover or (self._family.unclaimed.running and run.output_schema is not None)
        holds = was_idle and await self._settings.hold_for(link, thread, run.setup)
        if holds and not (self._family.may_answer or self._family.activity(thread) != Activity()):
            # Nothing runs that a reload would end.
            holds = not await self._settings.agents_md.is_edited(link.client, thread)
        if afresh or not holds:
            if afresh or was_idle:
                await self._settings.unsubscribe(link, thread)
                self._owner.observe(state.Unsubscribed())
            if not await self._load(link):
                return False
        if run.thread is None or (holds and known.setup == run.setup):
            return True
        if handover:
            await self._finish_handover(link, replace(handover, background=(run.thread,)))
        await self._settings.update_briefing(link, self._records)
        await self._settings.update_mode(link, self._records)
        self._owner.observe(state.ThreadReady(run.setup))
        return True

    async def _load(self, link: Link) -> bool:
        """Say whether the history still has all that it should."""
        run = self._run
        resumed = await self._resume(link, had_context=True)
        if run.thread and resumed is None:  # It has moved to a copy, on today's provider.
            resumed = await self._resume(link, had_context=True)
        if run.thread is None:
            return True
        if resumed is None:
            raise Unavailable("it refuses the thread's model provider, also in a copy")
        if resumed.busy:
            # A remote server may still run a turn that we gave up on. New input would steer it.
            await self._owner.make_quiet(link, Scope(other_turn=True))
        if self._shared.is_remote:
            await self._publish_missed_replies(link)
        if await self._settings.enforce(link, self._records):
            await self._use_copy(link)
        await self._owner.take_snapshot(
            link,
            after_gap=self._shared.is_remote,
            is_between_runs=not (resumed.busy or run.stopping),
        )
        return await self._holds_earlier_deliveries(link)

    async def _holds_earlier_deliveries(self, link: Link) -> bool:
        run = self._run
        lost = [id for id in run.pending() if not (run.input and id == run.input.id)]
        if run.thread:
            found = await stored_turns.read_back(link.client, run.thread, lost)
            stored = {item.client_id for _, item in found.items}
            lost = [id for id in lost if id not in stored]
        for delivery_id in lost:
            self._owner.report(Missing(delivery_id))
        return not lost

    async def _resume(
        self, link: Link, *, had_context: bool, with_turn: bool = False
    ) -> Resumed | None:
        """`None` if the session now has another thread, or none. An error leaves it its own."""
        await self._hold_stored_goal(link)
        deadline = anyio.current_time() + _BUSY_WAIT_S
        while True:
            try:
                resumed = await self._settings.resume(link, self._run, with_turn=with_turn)
            except ProviderChanged:
                await self._settings.change_provider(link, self._records)
                return None
            except ThreadGone:
                if had_context:
                    self._tell_of_lost_thread("Codex no longer has its thread")
                await self._records.bind(None)
                return None
            except ThreadBusy:
                # The server of a host that was killed takes a moment to exit.
                if anyio.current_time() > deadline:
                    raise
                await anyio.sleep(_POLL_S)
            else:
                missed_work = self._shared.is_remote and (with_turn or resumed.busy)
                self._owner.observe(state.Subscribed(missed_work))
                return resumed

    async def _use_copy(self, link: Link) -> None:
        await self._hold_stored_goal(link)
        self._owner.observe(state.Subscribed(missed_work=False))

    def _tell_of_lost_thread(self, why: str) -> None:
        run = self._run
        ids = {"session": run.session, "run": run.id}
        text = "session %r lost thread %s in run %s: %s"
        log.warning(text, run.session, run.thread, run.id, why, extra=ids)
        text = f"{why}. The session goes on in a new thread, and its earlier context is lost."
        self._owner.report(Notice(code="context_lost", text=text))

    async def _hold_stored_goal(self, link: Link) -> None:
        """Loading a thread with an active goal would start a turn at once."""
        wanted, family = self._run.goal, self._family
        self._owner.observe(state.UseThread(self._thread))
        asking = link.client.request("thread/goal/get", {"threadId": self._thread})
        stored = goal_in(await unless_refused(asking))
        if wanted and stored and await self._was_replaced_unheard(wanted, stored):
            self._owner.report(replace(wanted, state=GoalState.CLEARED))
            wanted = None
        has_begun = False
        if wanted and stored and stored.state is GoalState.COMPLETE:
            has_begun = bool(wanted.tokens_used or await self._records.bookmark())
        self._owner.observe(state.GoalFound(stored, wanted, has_begun))
        await self._owner.until_at_rest(link, lambda: family.root and not family.root.active_goal)

    async def _was_replaced_unheard(self, wanted: Goal, stored: Goal) -> bool:
        """Whether Codex has had the session's goal, and has been given another since."""
        if wanted.state is GoalState.CLEARED or stored.objective == wanted.objective:
            return False
        return wanted.objective == await self._records.last_goal()

    async def _clear_replaced_goal(self, link: Link) -> None:
        """The model would otherwise find the old goal, and could make no new one."""
        wanted, root = self._run.goal, self._family.root
        if wanted is None or root is None:
            return
        if root.goal and _is_replaced(root.goal, wanted):
            self._owner.observe(state.GoalFound(None))
            with suppress(RpcError):
                await link.client.request("thread/goal/clear", {"threadId": root.id})
        if wanted.state is GoalState.CLEARED:
            self._owner.report(wanted)

    # Handing the thread over to another setup. A command keeps the sandbox that it was started in,
    # and the model can type into it. A finished subagent keeps its sandbox for as long as it is
    # loaded, and the model can wake it.

    async def _end_known_work(self, link: Link, scope: Scope) -> None:
        """Loading the thread afresh would end some of it too, but without a word."""
        has_subagents = scope.subagents and self._family.activity().subagents
        if has_subagents or self._family.activity(self._thread).background:
            await self._owner.make_quiet(link, scope, _why_ended(scope))

    async def _finish_handover(self, link: Link, scope: Scope) -> None:
        if scope.subagents:
            await self._owner.make_quiet(link, scope, _why_ended(scope))
        else:
            await self._end_known_work(link, scope)  # Loading may have brought more to light.
        unloaded, are_gone = await _unload_subagents(
            link.client, self._thread, even_if_active=scope.subagents
        )
        for subagent in unloaded:
            self._owner.observe(state.ForgetThread(subagent))
        if not are_gone:
            await self._settings.move_to_copy(link, self._records)  # A copy has no subagents.
            await self._use_copy(link)

    # After a gap

    async def _keep_bookmark(self) -> None:
        """Only a remote Codex can answer while no client is connected."""
        if not self._shared.is_remote:
            return
        stored = await self._records.bookmark()
        if stored is None and self._family.lost_turn:
            stored = Bookmark(self._family.lost_turn)
        if self._run.kind in PROMPTED_BY_CODEX:
            self._records.save_bookmark(None)  # Such a turn's stored messages are not its answer.
        else:
            self._owner.observe(state.KeepBookmark(stored))

    def _note_unconfirmed_start(self) -> None:
        """The turn may have begun, and only its deliveries can lead the next run to its replies."""
        if self._has_followed_nothing() and self._run.pending():
            self._records.save_unconfirmed(self._run.pending())

    def _has_followed_nothing(self) -> bool:
        """Without a bookmark or a reply, no turn has been followed, so all that is read is due."""
        items, run = self._turn.items, self._run
        has_replied = any(map(run.answered, run.pending()))
        return items.keeps_bookmark and not (items.bookmark or has_replied)

    async def _publish_missed_replies(self, link: Link) -> None:
        """A run that gave up on the server has left its bookmark, and its turn may have gone on."""
        records, reader = self._records, ItemReader(RunKind.AGENT, None, ())
        reader.bookmark, unconfirmed = await records.bookmark(), await records.unconfirmed()
        if not (reader.bookmark or unconfirmed):
            return
        found = await stored_turns.read_back(
            link.client, self._thread, unconfirmed, bookmark=reader.bookmark
        )
        if unconfirmed:
            found = found._replace(unread={turn.id for turn, _ in found.items})
        reader.replay(self._without_unclaimed(found), Deliveries(()), None, failed=False)
        for fact in reader.take_facts():
            if isinstance(fact, Replied):
                fact = Reply(text=fact.text, routes=records.bookmark_routes)
            self._owner.report(fact)
        records.forget_bookmark()

    def _without_unclaimed(self, history: History) -> History:
        """An unclaimed turn has been heard whole, and gets a run of its own."""
        unheard = [each for each in history.items if not self._family.unclaimed.has(each.turn.id)]
        return History(unheard, history.unread)

    async def _read_up_to_goal(self, link: Link) -> None:
        """A goal's turns carry no id of ours, so only the turn before them says where they begin.

        A bookmark is still there if the last run ended while its goal was active.
        """
        newest = await stored_turns.newest_turn(link.client, self._thread)
        bookmark = self._turn.items.bookmark
        found = await stored_turns.read_back(link.client, self._thread, (), bookmark=bookmark)
        self._owner.observe(state.EarlierTurnsFound(self._without_unclaimed(found), newest))
        await self._records.flush()

    async def _recover(self, reason: str, had_context: bool) -> Ending:
        """Find the turn again, and follow it if it is still running."""
        run, tries, has_ignored_stop = self._run, 0, False
        left_threads = []
        if self._shared.is_remote and run.kind is RunKind.RECOVER:
            left_threads = await run.left_threads()
        while tries < TRIES:
            tries += 1
            if run.thread is None and not left_threads:
                for delivery_id in run.pending():
                    self._owner.report(Missing(delivery_id))
                return self._give_up(Ending(End.LOST, reason))
            try:
                link = await self._shared.supervisor.link()
            except Unavailable as error:
                return self._give_up(Ending(End.ABANDONED, str(error)))
            try:
                if left_threads:
                    await self._find_subagents_of(link, left_threads)
                    left_threads = []
                if run.thread is None:
                    continue
                with self._attached(link):
                    resumed = await self._resume(link, had_context=had_context, with_turn=True)
                    if resumed and resumed.busy and self._must_not_follow(resumed):
                        await self._owner.make_quiet(link, Scope(other_turn=True))
                    elif resumed and (resumed.running or not resumed.busy):
                        if resumed.running and not run.stopping:
                            tries = 0  # A turn may outlive any number of connections.
                        return await self._pick_up(link, resumed, reason)
                if resumed:
                    await anyio.sleep(_POLL_S * tries)  # A turn is just starting, or just ending.
            except (RpcError, FrameTooLarge) as error:
                return Ending(End.ABANDONED, f"{reason}; the thread could not be read: {error}")
            except (CodexError, StopIgnored) as error:
                if isinstance(error, StopIgnored) and has_ignored_stop:
                    self._tell_of_lost_thread("Codex would not stop the run, which may still go on")
                    await self._records.bind(None)
                    return Ending(End.ABANDONED, "Codex would not stop the run")
                has_ignored_stop |= isinstance(error, StopIgnored)
                reason = await self._owner.give_up_connection(link, error)
        return Ending(End.ABANDONED, f"the thread could not be read in {TRIES} tries: {reason}")

    async def _find_subagents_of(self, link: Link, left_threads: list[str]) -> None:
        """A subagent stays the session's when the session moves to another thread."""
        has_found = False
        for thread in left_threads:
            options = {"ancestorThreadId": thread, "useStateDbOnly": True}
            listed = await unless_refused(link.client.list_all("thread/list", Thread, **options))
            if any(subagent.status.type != "notLoaded" for subagent in listed or ()):
                has_found = True
                if thread not in self._shared.directory.by_thread:
                    self._owner.observe(state.LeftThreadFound(thread))
        if has_found:
            await self._owner.take_snapshot(link, after_gap=True)

    def _give_up(self, ending: Ending) -> Ending:
        self._owner.observe(state.GiveUp(ending))
        return ending

    def _must_not_follow(self, resumed: Resumed) -> bool:
        """A turn that is followed takes the run's steers, so it needs that role's permissions."""
        return self._run.setup.role is not None and resumed.has_other_permissions

    async def _pick_up(self, link: Link, resumed: Resumed, reason: str) -> Ending:
        running, root = resumed.running, self._family.root
        if running:
            link.proven = True
        if running and root and root.setup is None:
            self._owner.observe(state.ThreadReady(self._run.setup))  # An earlier host did that.
        await self._owner.take_snapshot(link, after_gap=self._shared.is_remote)
        await self._records.flush()  # What the run says is pending must reflect earlier reports.
        history = await self._read_back(link, running)
        last_id = self._turn.last_id
        if self._run.kind in PROMPTED_BY_CODEX and last_id:
            own = await stored_turns.recent_turn(link.client, self._thread, last_id)
            others = [each for each in history.items if each.turn.id != last_id]
            history = history._replace(items=[*own, *others])
        if running:
            ended = (turn.id for turn, _ in reversed(history.items) if turn.id != running.id)
            unnamed = next(ended, None)
        else:
            unnamed = await self._unnamed_turn(link, resumed.newest)
            history = self._without_later_turns(history, resumed.newest)
        background = self._records.background
        self._owner.observe(
            state.HistoryRead(history, self._deliveries(), running, unnamed, reason, background)
        )
        return await self._follow(link)

    async def _read_back(self, link: Link, running: Turn | None) -> History:
        bookmark, pending = self._turn.items.bookmark, self._run.pending()
        is_all_due = self._has_followed_nothing()
        if is_all_due and running:
            bookmark = Bookmark(running.id)
        if is_all_due and not pending and self._has_found_new_goal():
            # The last host died before it stored a bookmark, and the goal has been set since.
            bookmark = await stored_turns.before_goal(link.client, self._thread) or bookmark
        history = await stored_turns.read_back(
            link.client, self._thread, pending, running, self._turn.steers, bookmark
        )
        if is_all_due:
            return history._replace(unread={turn.id for turn, _ in history.items})
        return history

    def _has_found_new_goal(self) -> bool:
        """A finished goal does not count: the session forgets it, and Codex keeps it."""
        root = self._family.root
        if self._known_goal or root is None or root.goal is None:
            return False
        return root.goal.state is GoalState.PAUSED

    async def _unnamed_turn(self, link: Link, newest: Turn | None) -> str | None:
        """The newest turn, unless it cannot be that of a run which never learnt its turn's id."""
        if newest is None:
            return None
        is_continuation = self._run.kind is RunKind.TURN and self._run.input is None
        if self._turn.last_id or not is_continuation:
            return newest.id
        if await stored_turns.may_be_continuation(link.client, self._thread, newest):
            return newest.id
        return None

    def _without_later_turns(self, history: History, newest: Turn | None) -> History:
        """A turn that has begun since the resume is heard whole, and gets a run of its own."""
        items, pending = list(history.items), self._run.pending()
        kept = {turn.id for turn, item in items if item.client_id in pending}
        if newest:
            kept.add(newest.id)
        while items and items[-1].turn.id not in kept:
            if not self._family.unclaimed.has(items[-1].turn.id):
                break
            items.pop()
        return history._replace(items=items)

    def _deliveries(self) -> Deliveries:
        pending = self._run.pending()
        return Deliveries(pending, set(filter(self._run.answered, pending)))


async def _unload_subagents(
    client: CodexClient, thread: str, *, even_if_active: bool
) -> tuple[list[str], bool]:
    """Return those that were within the thread's reach, and whether all of them have gone."""

    async def listed(*, archived: bool) -> list[Thread]:
        return await client.list_all(
            "thread/list",
            Thread,
            ancestorThreadId=thread,
            archived=archived,
            modelProviders=[],  # Of any provider, and not only the server's own.
            useStateDbOnly=True,
        )

    async def within_reach() -> list[str]:
        spared = ["notLoaded"]
        if not even_if_active:
            spared.append("active")
        subagents = await listed(archived=False) + await listed(archived=True)
        return [each.id for each in subagents if each.status.type not in spared]

    reachable = await within_reach()
    if not reachable:
        return [], True
    # Only archiving unloads a thread at once, and only one that is not archived already.
    for subagent in reachable:
        with suppress(RpcError):  # It has gone with its parent, or is found again below.
            await client.request("thread/archive", {"threadId": subagent})
    for archived in await listed(archived=True):
        with suppress(RpcError):
            await client.request("thread/unarchive", {"threadId": archived.id})
    return reachable, not await within_reach()


def _is_replaced(known: Goal, wanted: Goal) -> bool:
    if wanted.state is GoalState.CLEARED or known.objective != wanted.objective:
        return True
    return (known.state is GoalState.COMPLETE) != (wanted.state is GoalState.COMPLETE)


def _why_ended(handover: Scope) -> str:
    if handover.subagents:
        return "since a run of another role begins"
    return "since the session's settings have changed"
