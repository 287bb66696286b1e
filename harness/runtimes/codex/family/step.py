"""The one function that changes a family. `state.py` explains the design.

A step has two halves. `_observe` notes what has happened, and asks for nothing. `_reconcile` then
compares what is wanted with what is known, and asks for what is missing, whatever the observation
was. This module is pure: it has no I/O and no clock.
"""

import math
from collections.abc import Mapping

import msgspec
from msgspec.structs import replace

from harness.queue.model import End, Ending, RunKind
from harness.queue.text import clip
from harness.queue.work import Activity, BackgroundCommand, Goal, GoalState
from harness.runtimes.codex.family import state
from harness.runtimes.codex.family.items import is_command
from harness.runtimes.codex.family.state import (
    Command,
    CommandState,
    Family,
    GoalChange,
    Life,
    Member,
    Observation,
    Report,
    Request,
    Scope,
    Stop,
    StopIgnored,
)
from harness.runtimes.codex.family.turn import TurnState, TurnTracker
from harness.runtimes.codex.stored_turns import History
from harness.runtimes.commands import MAX_COMMAND_CHARS
from protocol import CodexError, NoActiveTurn, Overloaded, RpcError, WrongTurn, messages

ECHO_WAIT_S = 2
"""How long an interrupt waits for the echo of the turn's opening message."""
TURN_WAIT_S = 5
"""For a turn that Codex has decided on. A busy machine can take a second to announce one."""
LISTED_WITHIN_S = 2
"""Codex neither lists nor ends a command while its sandbox starts."""

_LOOK_AGAIN_S = 0.25
_RETRY_S = 0.5
_RETRY_INTERRUPT_S = 0.05
_MAX_TASK_CHARS = 200
_MAX_OPEN_TOOLS = 256
_NO_GOAL_TURN = "Codex started no turn for the goal. Are goals turned off in its configuration?"
_GOAL_STATES = {
    "active": GoalState.ACTIVE,
    "paused": GoalState.PAUSED,
    "blocked": GoalState.BLOCKED,
    "usageLimited": GoalState.USAGE_LIMITED,
    "budgetLimited": GoalState.BUDGET_LIMITED,
    "complete": GoalState.COMPLETE,
}


def step(
    family: Family, observation: Observation, now: float
) -> tuple[list[Report], list[Request]]:
    """Return what to tell the harness, and what to ask of Codex, each in order."""
    family.tick += 1
    _observe(family, observation, now)
    # A delta changes nothing that is wanted or going on, and comes by the thousand.
    if not isinstance(observation, messages.TextDelta | messages.ReasoningDelta):
        _reconcile(family, now)
        _publish_activity(family)
    if family.turn:
        family.reports += family.turn.items.take_facts()
    effects = family.reports, family.requests
    family.reports, family.requests = [], []
    return effects


def turn_is_over(family: Family) -> bool:
    """The run's turn has ended, and it is certain whether the goal has begun another.

    No run returns before that, so a stop between two turns of a goal always has a run to wait for.
    """
    if family.turn is None or family.turn.ending is None:
        return False
    return family.root is None or _goal_is_settled(family, family.root)


def read_goal(goal: messages.ThreadGoal) -> Goal:
    """A status that we do not know starts no turn, as far as we can tell."""
    status = _GOAL_STATES.get(goal.status, GoalState.BLOCKED)
    return Goal(goal.objective, status, goal.token_budget, goal.tokens_used)


# The second half: what is wanted, against what is known


def _reconcile(family: Family, now: float) -> None:
    for member in family.members.values():
        if member.life is Life.EXPECTED and _is_due_else_wait(family, member.deadline, now):
            _give_up_on_expected_turn(family, member)
    turn, root = family.turn, family.root
    if turn and turn.state is TurnState.DUE:
        _start_turn(family, turn, now)
    if turn and turn.items.stopping and turn.is_under_way and family.stop is None:
        _want_quiet(family, state.STOP, now)
    if root:
        _hold_goal(family, root, now)
    if family.stop:
        _make_quiet(family, family.stop, now)
    if family.needs_recovery and not family.has_run:
        family.needs_recovery = False
        family.reports.append(state.LostSight())
    if _needs_snapshot(family, now):
        _ask(family, state.TakeSnapshot(), now)


def _publish_activity(family: Family) -> None:
    activity = family.activity()
    if activity != family.published:
        family.published = activity
        family.reports.append(activity)


def _ask(family: Family, request: Request, now: float) -> bool:
    """Make the request, unless it is open, or has failed only a moment ago."""
    if not _is_due_else_wait(family, family.asked.get(request), now):
        return False
    family.asked[request] = math.inf
    family.requests.append(request)
    return True


def _is_due_else_wait(family: Family, time: float | None, now: float) -> bool:
    """Whether that time has come. If it has not, the family takes another step when it has."""
    if time is None or now >= time:
        return True
    if time < math.inf:
        _ask(family, state.Wait(time), now)
    return False


def _needs_snapshot(family: Family, now: float) -> bool:
    for member in family.members.values():
        if member.is_subagent and member.life is Life.RUNNING and not member.is_subscribed:
            return True
    return family.recheck_at is not None and _is_due_else_wait(family, family.recheck_at, now)


def _start_turn(family: Family, turn: TurnTracker, now: float) -> None:
    if turn.items.stopping:
        turn.end(Ending(End.INTERRUPTED))
    elif _ask(family, state.StartTurn(), now):
        turn.start()


def _give_up_on_expected_turn(family: Family, member: Member) -> None:
    _set_life(family, member, Life.IDLE)
    turn = family.turn
    awaits_it = turn and turn.kind is RunKind.AGENT and turn.state is TurnState.STARTING
    if turn and awaits_it and member is family.root:
        turn.end(Ending(End.FAILED, _NO_GOAL_TURN))


# Stopping


def _make_quiet(family: Family, stop: Stop, now: float) -> None:
    """End all that is known to be going. Once nothing is, a snapshot must confirm that."""
    turn = family.turn
    if turn and turn.is_under_way and family.root:
        _end_own_turn(family, stop, turn, family.root, now)
    being_cleaned = _being_cleaned(family)
    is_busy = bool(being_cleaned)
    for member in family.members.values():
        # A turn can start commands until it has ended, so those come second.
        if _end_turn_of(family, stop, member, now):
            is_busy = True
        elif member.id not in being_cleaned:
            is_busy |= _end_commands_of(family, stop, member, now)
    own_turn_goes_on = turn and (turn.is_under_way or turn.ending) and not turn_is_over(family)
    if is_busy or own_turn_goes_on:
        stop.busy_at_tick = family.tick
    is_confirmed = family.snapshot_tick > stop.busy_at_tick
    stop.is_done = is_confirmed and family.recheck_at is None
    if is_confirmed or own_turn_goes_on or _being_cleaned(family):
        return
    # What goes on may be something that no frame will tell us about, such as an unlisted command.
    if not is_busy or _is_due_else_wait(family, stop.checked_at + _LOOK_AGAIN_S, now):
        _ask(family, state.TakeSnapshot(), now)


def _end_own_turn(family: Family, stop: Stop, turn: TurnTracker, root: Member, now: float) -> None:
    if turn.is_safe_to_interrupt or _is_due_else_wait(family, stop.began_at + ECHO_WAIT_S, now):
        _interrupt(family, stop, root, turn.started_id or turn.id, now)


def _end_turn_of(family: Family, stop: Stop, member: Member, now: float) -> bool:
    """Pause the thread's goal and interrupt its turn, if the scope says so. True until both end."""
    if member.is_subagent and stop.scope.subagents:
        if member.life is not Life.IDLE:
            stop.subagents.add(member.id)
        if member.active_goal:
            _ask(family, state.PauseGoal(member.id), now)
        if member.life is Life.RUNNING:
            _interrupt(family, stop, member, member.turn_id, now)
        return member.life is not Life.IDLE or member.active_goal is not None
    if member is family.root and stop.scope.other_turn:
        if member.life is Life.RUNNING:
            _interrupt(family, stop, member, member.turn_id, now)
        return member.life is Life.RUNNING or not _goal_is_settled(family, member)
    return False


def _end_commands_of(family: Family, stop: Stop, member: Member, now: float) -> bool:
    """Ask for the end of the thread's commands in the scope. True until they have ended."""
    if not _covers_commands(family, stop.scope, member):
        return False
    spared = _spared_commands(family, stop.scope, member)
    for command in state.background_commands(member):
        if command.id not in spared:
            stop.commands[command.id] = command
    if member.needs_cleaning:
        if _ask(family, state.EndCommands(member.id, spared), now):
            member.needs_cleaning = False
        return True
    return not spared.issuperset(member.commands)


def _interrupt(family: Family, stop: Stop, member: Member, turn_id: str | None, now: float) -> None:
    if member.deadline is None:
        member.deadline = now + family.interrupt_timeout_s
    if _is_due_else_wait(family, member.deadline, now):
        stop.failure = StopIgnored(f"thread {member.id} ignored its interrupt")
    elif turn_id is not None:
        _ask(family, state.Interrupt(member.id, turn_id), now)


def _covers_commands(family: Family, scope: Scope, member: Member) -> bool:
    if member.is_subagent:
        return member.life is Life.IDLE and (scope.subagents or member.root in scope.background)
    ends_turn = scope.other_turn or (family.turn is not None and family.turn.was_stopped)
    return member.id in scope.background or (ends_turn and member is family.root)


def _spared_commands(family: Family, scope: Scope, member: Member) -> frozenset[str]:
    """The commands of this thread that may go on."""
    if not _covers_commands(family, scope, member):
        return frozenset(member.commands)
    spared = set()
    for id, command in member.commands.items():
        if command.state is CommandState.BACKGROUND:
            if member.id not in scope.background:
                spared.add(id)
        elif family.unclaimed.has(command.turn_id) and not scope.other_turn:
            spared.add(id)  # That turn gets a run of its own, which decides.
    return frozenset(spared)


def _being_cleaned(family: Family) -> set[str]:
    """The threads for which an `EndCommands` is open."""
    return {
        request.thread
        for request, not_before in family.asked.items()
        if isinstance(request, state.EndCommands) and not_before == math.inf
    }


def _want_quiet(family: Family, scope: Scope | None, now: float) -> None:
    if family.stop and family.stop.scope == scope:
        return
    family.stop = None
    for member in family.members.values():
        if member.life is Life.RUNNING:
            member.deadline = None
    if scope:
        family.stop = Stop(scope, began_at=now, checked_at=now, busy_at_tick=family.tick - 1)
        for member in family.members.values():
            _note_commands_to_end(family, scope, member, set(member.commands))


def _note_commands_to_end(family: Family, scope: Scope, member: Member, running: set[str]) -> None:
    if running - _spared_commands(family, scope, member):
        member.needs_cleaning = True


# The goal. Codex starts a goal's next turn the moment one ends, before any client can answer. So a
# goal is active in Codex only while a run holds its thread, or is about to.


def _hold_goal(family: Family, root: Member, now: float) -> None:
    goal, turn = root.active_goal, family.turn
    if goal is None:
        family.held_goal = None
        has_ended = turn is not None and turn.ending is not None
        if family.stop and family.stop.scope.other_turn:
            has_ended = root.life is not Life.RUNNING
        if has_ended and family.goal_change is GoalChange.PAUSED_IN_MID_TURN:
            _ask(family, state.ProbeForTurn(root.id), now)
    elif _must_pause(family, root, goal):
        _ask(family, state.PauseGoal(root.id), now)
        is_loading = turn is not None and turn.id is None and turn.outcome is None
        if not is_loading:
            family.goal_change = GoalChange.PAUSED_IN_MID_TURN
    elif turn and turn.is_following:
        _ask(family, state.WatchGoal(goal.objective), now)


def _must_pause(family: Family, root: Member, goal: Goal) -> bool:
    turn = family.turn
    if turn and turn.state is TurnState.STARTING:
        return False  # A goal that has just been activated would get no turn at all.
    if goal.objective == family.held_goal or (family.stop and family.stop.scope.other_turn):
        return True
    if turn is None or turn.ending is None:
        return False
    has_next_turn = root.life is Life.EXPECTED or bool(family.unclaimed)
    return not (turn.ending.status is End.COMPLETED and has_next_turn)


def _goal_is_settled(family: Family, root: Member) -> bool:
    if root.life is Life.EXPECTED:
        return False
    if root.active_goal:
        return not _must_pause(family, root, root.active_goal)
    return family.goal_change is not GoalChange.PAUSED_IN_MID_TURN


# The first half: noting what has happened


def _observe(family: Family, observation: Observation, now: float) -> None:
    match observation:
        case messages.ThreadEvent():
            _hear(family, observation, now)
        case state.Answered():
            _note_answer(family, observation.request, observation.result, now)
        case state.Failed():
            _note_failure(family, observation.request, observation.error, now)
        case state.Snapshot():
            _note_snapshot(family, observation, now)
        case state.WantQuiet():
            _want_quiet(family, observation.scope, now)
        case state.Connected():
            family.asked.clear()
        case state.ConnectionLost():
            _lose_connection(family, observation.cause)
        case state.RunBegan():
            family.has_run = True
            if observation.kind is not RunKind.STOP:
                family.turn = TurnTracker(
                    observation.kind, observation.opening, observation.pending
                )
        case state.RunEnded():
            _end_run(family, observation.ending, now)
        case state.UseThread():
            _use_thread(family, observation.thread)
        case state.ForgetThread():
            _forget(family, observation.thread)
        case state.SubagentFound():
            _adopt(family, observation)
        case state.LeftThreadFound(thread):
            family.members.setdefault(thread, Member(thread, thread))
        case state.CommandApproved():
            _note_approval(family, observation, now)
        case state.DetachedFound():
            family.detached = observation.commands
        case (
            state.Subscribed()
            | state.Unsubscribed()
            | state.ThreadReady()
            | state.ThreadIdle()
            | state.GoalFound()
        ):
            if family.root:  # It is gone if a local Codex has exited since.
                _observe_root(family, family.root, observation, now)
        case _ if family.turn:
            _observe_turn(family, family.turn, observation, now)


def _observe_root(family: Family, root: Member, observation: Observation, now: float) -> None:
    match observation:
        case state.Subscribed():
            root.is_subscribed = root.needs_cleaning = True
            family.needs_recovery, family.lost_turn = False, None
            if observation.missed_work:
                family.recheck_at = now + LISTED_WITHIN_S
        case state.Unsubscribed():
            root.is_subscribed = False
            family.unclaimed.clear()
            _set_life(family, root, Life.IDLE)
        case state.ThreadReady():
            root.setup = observation.setup
        case state.ThreadIdle() if root.is_subscribed:
            root.idle_since = now
        case state.GoalFound():
            _note_stored_goal(family, root, observation)


def _observe_turn(family: Family, turn: TurnTracker, observation: Observation, now: float) -> None:
    match observation:
        case state.RunStopping():
            turn.items.stopping = True
        case state.KeepBookmark():
            turn.items.keeps_bookmark, turn.items.bookmark = True, observation.stored
        case state.Attach():
            turn.attach()
        case state.Detach():
            turn.detach()
            _want_quiet(family, None, now)
        case state.BeginTurn():
            _begin_turn(family, turn, observation.goal, now)
        case state.SteerQueued():
            turn.queue_steer(observation.delivery)
        case state.SteerSent():
            turn.send_steer(observation.delivery)
        case state.ToolRequested():
            turn.items.calling_tool()
            if observation.is_question:
                turn.items.asked(observation.call_id)
        case state.ToolSkipped():
            turn.items.skipped.add(observation.call_id)
        case state.EarlierTurnsFound():
            turn.find_earlier(observation.history, observation.newest)
        case state.HistoryRead():
            _catch_up(family, turn, observation, now)
        case state.GiveUp():
            turn.end(observation.ending)


def _catch_up(family: Family, turn: TurnTracker, read: state.HistoryRead, now: float) -> None:
    history, running = read.history, read.running
    if family.root and not history.has_interrupted:
        _spare_earlier_commands(family.root, running)
    if family.root:
        for id, command in family.root.commands.items():
            if id in read.background and command.turn_id is None:
                command.state = CommandState.BACKGROUND
    if running and turn.may_own(running, history, read.deliveries.pending):
        turn.find_running(running, history, read.deliveries)
        if family.unclaimed.has(running.id):
            family.unclaimed.claim(running.id)
        return
    if running and family.root and not family.unclaimed.has(running.id):
        _leave_to_next_run(family, family.root, running, history, turn, now)
    if running:
        ended = [stored for stored in history.items if stored.turn.id != running.id]
        history = history._replace(items=ended)
    turn.find_ended(history, read.deliveries, read.unnamed, read.reason)
    family.unclaimed.drop_ended({stored.turn.id for stored in history.items})


def _spare_earlier_commands(root: Member, running: messages.Turn | None) -> None:
    """A listed command whose start we never heard is the running turn's, or a finished turn's."""
    if running and running.items_view != "full":
        return  # Only a whole turn shows the commands that it has started.
    in_turn = set()
    if running:
        in_turn = {item.get("id") for item in running.items}
    for id, command in root.commands.items():
        if command.state is CommandState.LISTED and command.turn_id is None and id not in in_turn:
            command.state = CommandState.BACKGROUND


def _leave_to_next_run(
    family: Family,
    root: Member,
    running: messages.Turn,
    history: History,
    turn: TurnTracker,
    now: float,
) -> None:
    """The turn began unheard. It waits for a run of its own, with frames made from its items."""
    frames: list[messages.ThreadEvent] = [messages.TurnStarted(root.id, running)]
    for item in (item for stored_in, item in history.items if stored_in.id == running.id):
        started = messages.ItemStarted(root.id, running.id, msgspec.to_builtins(item))
        frames.append(started)
        if item.status != "inProgress":
            frames.append(messages.ItemCompleted(root.id, running.id, started.raw))
        elif item.id not in root.ended_commands:
            _hear_item_start(root, started, now)
    family.unclaimed.put_first([*frames, *turn.frames_since_attach(history)])


def _begin_turn(family: Family, turn: TurnTracker, goal: Goal | None, now: float) -> None:
    turn.want()
    if turn.kind is RunKind.TURN and family.unclaimed.running:
        # Our start will steer that turn, and so make it ours.
        for event in family.unclaimed.newest():
            turn.hear(event)
    if turn.kind is not RunKind.AGENT:
        return
    turn.start()
    root = family.root
    if family.unclaimed:
        for event in family.unclaimed.oldest():
            _tell_turn(family, turn, event)
    elif root and goal and goal.state is GoalState.ACTIVE:
        _activate_goal(family, root, goal, now)
    else:
        turn.end(Ending(End.COMPLETED))


def _activate_goal(family: Family, root: Member, goal: Goal, now: float) -> None:
    budget = goal.token_budget
    if budget is not None:
        # Codex has counted nothing while the goal was held, so it is told what is left.
        budget = max(budget - goal.tokens_used, 1)
        if root.goal:
            budget += root.goal.tokens_used
    # Even without a reply it may be active from now on, and must then be paused again.
    root.goal, family.goal_change, family.held_goal = goal, GoalChange.ACTIVATING, None
    _ask(family, state.ActivateGoal(root.id, goal.objective, budget), now)


def _end_run(family: Family, ending: Ending | None, now: float) -> None:
    turn, root = family.turn, family.root
    is_known = ending is not None and ending.status not in (End.LOST, End.ABANDONED)
    if turn and root and is_known:
        for item in filter(is_command, turn.items.open_tools.values()):
            # One that is left after a stop shows that the stop came when the run was already over.
            if item.id in root.commands or not (turn.was_stopped or item.id in root.ended_commands):
                root.commands[item.id] = _command(item.command, CommandState.BACKGROUND, now)
    has_given_up = ending is None or ending.status is End.ABANDONED
    if has_given_up or not (family.may_answer or family.activity() != Activity()):
        family.needs_recovery, family.lost_turn = False, None
    family.has_run, family.turn = False, None
    _want_quiet(family, None, now)
    family.asked.clear()  # The open requests were the run's tasks, and have ended with it.
    for thread in family.roots:
        # Only an idle thread is ever released, so nothing else would forget the others.
        is_idle = family.members[thread].idle_since is not None
        if not is_idle and family.activity(thread) == Activity():
            _forget(family, thread)


def _use_thread(family: Family, thread: str) -> None:
    root = family.members.setdefault(thread, Member(thread, thread, needs_cleaning=True))
    root.idle_since = None
    if root is not family.root:
        family.root, family.goal_change = root, GoalChange.NONE
        family.unclaimed.clear()


def _forget(family: Family, thread: str) -> None:
    family.members.pop(thread, None)
    for subagent in family.under(thread):
        del family.members[subagent.id]
    if family.root and family.root.id == thread:
        family.root = None
        family.unclaimed.clear()


def _adopt(family: Family, found: state.SubagentFound) -> None:
    parent = family.members.get(found.parent)
    if parent and found.thread not in family.members:
        task = clip(found.task, _MAX_TASK_CHARS)
        family.members[found.thread] = Member(
            found.thread, parent.root, parent.id, task, found.model, found.is_subscribed
        )


def _lose_connection(family: Family, cause: CodexError) -> None:
    if family.turn and family.turn.is_under_way:
        family.turn.doubt(cause)
    lost_turn, left = family.unclaimed.oldest_id(), family.activity()
    was_in_sight = any(member.is_subscribed for member in family.members.values())
    family.unclaimed.clear()
    if not family.is_remote:
        why = "since Codex has exited"
        family.reports.append(state.WorkEnded(why, left.background, len(left.subagents)))
    elif family.has_run or left != Activity() or not was_in_sight:
        family.lost_turn = family.lost_turn or lost_turn
        family.needs_recovery |= was_in_sight
        for member in family.members.values():
            member.is_subscribed, member.idle_since, member.turn_id = False, None, ""
            if not member.is_subagent:
                _set_life(family, member, Life.IDLE)
            elif member.life is Life.EXPECTED:
                _set_life(family, member, Life.RUNNING)
        return
    family.recheck_at = None
    for thread in family.roots:
        _forget(family, thread)


# Answers to requests


def _note_answer(family: Family, request: Request, result: str | Goal | None, now: float) -> None:
    if isinstance(request, state.Interrupt):
        return  # It stays open, since Codex never answers a second one for the same turn.
    family.asked.pop(request, None)
    turn, root = family.turn, family.root
    match request:
        case state.StartTurn() if turn and isinstance(result, str) and turn.id is None:
            turn.start_accepted(result)
            family.unclaimed.claim(result)
        case state.ActivateGoal() if root and turn and turn.state is TurnState.STARTING:
            family.goal_change = GoalChange.NONE
            _expect_turn(family, root, now)
        case state.WatchGoal():
            family.held_goal = request.objective
        case state.PauseGoal():
            _note_pause(family.members.get(request.thread), result)
        case state.ProbeForTurn() if root:
            family.goal_change = GoalChange.NONE
            is_own = turn is not None and result == turn.id
            is_new = isinstance(result, str) and not (is_own or family.unclaimed.has(result))
            if is_new and root.life is not Life.RUNNING:
                _expect_turn(family, root, now)
            elif root.life is Life.EXPECTED:
                _set_life(family, root, Life.IDLE)
        case state.EndCommands() | state.TakeSnapshot() if family.stop:
            family.stop.checked_at = now


def _note_failure(family: Family, request: Request, error: CodexError, now: float) -> None:
    """A refusal is an answer. A request that was lost, or turned away unread, is made again."""
    is_refusal = isinstance(error, RpcError) and not isinstance(error, Overloaded)
    turn, root = family.turn, family.root
    match request:
        case state.Interrupt():
            _note_failed_interrupt(family, request, error, now)
        case state.StartTurn() if turn:
            family.asked[request] = now + _RETRY_S
            turn.start_failed(error)
        case state.ActivateGoal() if turn and turn.state is TurnState.STARTING:
            if isinstance(error, RpcError):
                family.goal_change = GoalChange.NONE
                _note_pause(root, None)
                turn.end(Ending(End.FAILED, f"Codex refused the goal: {error}"))
            else:
                turn.doubt(error)
        case _ if is_refusal and not isinstance(request, state.TakeSnapshot):
            _note_answer(family, request, None, now)
        case _:
            family.asked[request] = now + _RETRY_S
            if isinstance(request, state.EndCommands) and request.thread in family.members:
                family.members[request.thread].needs_cleaning = True


def _note_failed_interrupt(
    family: Family, request: state.Interrupt, error: CodexError, now: float
) -> None:
    """It is made again only if Codex did not take it, as when the turn has not started yet."""
    if request in family.asked and isinstance(error, NoActiveTurn | WrongTurn | Overloaded):
        family.asked[request] = now + _RETRY_INTERRUPT_S
    member, turn = family.members.get(request.thread), family.turn
    if member and isinstance(error, WrongTurn) and error.active_turn_id:
        if member is family.root and turn and turn.is_under_way:
            turn.started_id = error.active_turn_id
        elif member.turn_id == request.turn_id:
            member.turn_id = error.active_turn_id


def _note_pause(member: Member | None, shown: str | Goal | None) -> None:
    """Codex refuses to pause a goal that is gone, or that of a subagent of the second generation,
    which an interrupt ends as well. A reply counts only for its own goal, since frames that came
    after it may have been heard first."""
    if member is None or member.active_goal is None:
        return
    if not isinstance(shown, Goal) or shown.objective == member.active_goal.objective:
        member.goal = replace(member.active_goal, state=GoalState.PAUSED)
    elif not member.is_subscribed:
        member.goal = shown  # No frame will tell us that somebody has replaced it.


# Snapshots


def _note_snapshot(family: Family, snapshot: state.Snapshot, now: float) -> None:
    family.snapshot_tick = max(family.snapshot_tick, snapshot.began_at_tick)
    if family.recheck_at is not None and snapshot.began_at >= family.recheck_at:
        family.recheck_at = None
    for thread, found in snapshot.threads.items():
        member = family.members.get(thread)
        if member is None:
            continue
        if member.is_subagent and not member.is_subscribed:
            # It has worked unheard, so it may have begun a command that Codex does not list yet.
            if member.life is not Life.IDLE or found.status == "active":
                family.recheck_at = now + LISTED_WITHIN_S
            member.is_subscribed = found.status == "active"
        has_newer_frames = member.life_changed_at_tick > snapshot.began_at_tick
        if found.status and not has_newer_frames:
            _note_status(family, member, found)
        _note_listed_commands(family, member, found.commands, snapshot)


def _note_status(family: Family, member: Member, found: state.ThreadSnapshot) -> None:
    if found.status == "notLoaded" and member.is_subagent:
        _forget(family, member.id)
    elif found.status == "active" and member.life is not Life.RUNNING:
        _note_turn(family, member, found.turn_id)
    elif found.status != "active" and member.life is Life.RUNNING:
        _set_life(family, member, Life.IDLE)


def _note_listed_commands(
    family: Family, member: Member, listed: Mapping[str, str] | None, snapshot: state.Snapshot
) -> None:
    stop, gone = family.stop, []
    if listed is None:
        # Nothing more can be learnt, so a stop gives up on the commands that it has tried to end.
        spared = frozenset(member.commands)
        if stop:
            spared = _spared_commands(family, stop.scope, member)
        listed = {id: member.commands[id].text for id in spared}
    for id, command in list(member.commands.items()):
        if id not in listed and _would_be_listed(family, member, command, snapshot.began_at):
            del member.commands[id]
            if command.state is CommandState.BACKGROUND and not (stop and id in stop.commands):
                gone.append(BackgroundCommand(id, command.text))
    if gone:
        why = "while Codex was out of sight, or loaded the thread afresh"
        family.reports.append(state.WorkEnded(why, gone))
    # During a run, an unknown command may belong to a stopped turn, so it is not `BACKGROUND`.
    unknown = CommandState.LISTED
    ends_all_between_turns = stop and family.turn is None and member.id in stop.scope.background
    if (snapshot.is_between_runs or ends_all_between_turns) and not member.is_subagent:
        unknown = CommandState.BACKGROUND
    running = listed.keys() - member.ended_commands
    for id in sorted(running):
        command = member.commands.setdefault(id, _command(listed[id], unknown, snapshot.began_at))
        if command.state is not CommandState.BACKGROUND:
            command.state = unknown
    if stop:
        _note_commands_to_end(family, stop.scope, member, running)


def _would_be_listed(family: Family, member: Member, command: Command, at: float) -> bool:
    match command.state:
        case CommandState.AWAITING_APPROVAL:
            is_in_turn = family.turn is not None and family.turn.is_under_way
            return member.life is Life.IDLE and not (is_in_turn and member is family.root)
        case CommandState.STARTING:
            return at >= command.since + LISTED_WITHIN_S
    return at >= command.since


def _note_stored_goal(family: Family, root: Member, found: state.GoalFound) -> None:
    """Loading a thread with an active goal would start a turn at once, so that goal is held."""
    goal = root.goal = found.stored
    family.goal_change = GoalChange.NONE
    if goal is None:
        return
    if goal.state is GoalState.ACTIVE:
        family.held_goal = goal.objective
    if goal.state in (GoalState.ACTIVE, GoalState.PAUSED) and found.wanted is None:
        # It came with a thread that was attached, or the model set it while nobody listened.
        family.reports.append(replace(goal, state=GoalState.PAUSED))
    elif goal.state is GoalState.COMPLETE and found.has_begun:
        family.reports.append(goal)


# Frames


def _hear(family: Family, event: messages.ThreadEvent, now: float) -> None:
    member = family.members.get(event.thread_id)
    if member is None:
        return
    match event:
        case messages.GoalUpdated() | messages.GoalCleared():
            _hear_goal(family, member, event)
            return
        case messages.StatusChanged():
            _hear_status(family, member, event.status.type)
            return
        case messages.TurnStarted():
            _note_turn(family, member, event.turn.id)
        case messages.TurnCompleted():
            _hear_turn_end(family, member, event.turn, now)
        case messages.ItemStarted():
            _hear_item_start(member, event, now)
            _hear_spawn(family, member, event, now)
            _hear_message_to_subagent(family, member, event, now)
        case messages.ItemCompleted():
            _hear_item_end(member, event.item)
            _hear_spawn(family, member, event, now)
    # Nothing that a subagent says is passed on, so its text never stands as its parent's answer.
    if member is family.root:
        turn = family.turn
        if not (turn and turn.is_following):
            family.unclaimed.hear(event)
        if turn and turn.state is not TurnState.DETACHED:
            _tell_turn(family, turn, event)


def _tell_turn(family: Family, turn: TurnTracker, event: messages.ThreadEvent) -> None:
    was_named = turn.id is not None
    turn.hear(event)
    if turn.id and not was_named:
        family.unclaimed.claim(turn.id)


def _set_life(family: Family, member: Member, life: Life) -> None:
    member.life, member.life_changed_at_tick, member.deadline = life, family.tick, None
    family.asked.pop(state.Interrupt(member.id, ""), None)


def _expect_turn(family: Family, member: Member, now: float) -> None:
    _set_life(family, member, Life.EXPECTED)
    member.deadline = now + TURN_WAIT_S


def _note_turn(family: Family, member: Member, turn_id: str) -> None:
    _set_life(family, member, Life.RUNNING)
    member.turn_id, member.needs_cleaning = turn_id, True


def _hear_status(family: Family, member: Member, status: str) -> None:
    """Every connection hears this of every thread. It matters where we hear nothing else."""
    if member.is_subscribed or not member.is_subagent:
        return
    if status == "active" and member.life is not Life.RUNNING:
        _note_turn(family, member, "")
    elif status != "active" and member.life is Life.RUNNING:
        _set_life(family, member, Life.IDLE)


def _hear_turn_end(family: Family, member: Member, turn: messages.Turn, now: float) -> None:
    if member.may_have_next_task or (member.active_goal and turn.status == "completed"):
        _expect_turn(family, member, now)
    else:
        _set_life(family, member, Life.IDLE)
    member.may_have_next_task = False
    member.open_edits.clear()
    for id, command in list(member.commands.items()):
        if command.state is CommandState.AWAITING_APPROVAL and turn.status == "interrupted":
            del member.commands[id]


def _hear_item_start(member: Member, event: messages.ItemStarted, now: float) -> None:
    item = event.item
    if item.id in member.ended_commands:
        member.ended_commands.remove(item.id)  # Some providers use a call's id again.
    if is_command(item) and len(member.commands) < _MAX_OPEN_TOOLS:
        stage = CommandState.AWAITING_APPROVAL
        if item.process_id:
            stage = CommandState.STARTING
        member.commands[item.id] = _command(item.command, stage, now, event.turn_id)
        member.needs_cleaning = True
    elif item.changes and member.is_subagent and len(member.open_edits) < _MAX_OPEN_TOOLS:
        member.open_edits[item.id] = item


def _hear_item_end(member: Member, item: messages.Item) -> None:
    member.open_edits.pop(item.id, None)
    if member.commands.pop(item.id, None) or is_command(item):
        member.ended_commands.append(item.id)


def _hear_spawn(
    family: Family, parent: Member, event: messages.ItemStarted | messages.ItemCompleted, now: float
) -> None:
    """Codex shows a new subagent as idle until it has prepared its first turn."""
    item, model = event.item, event.raw.get("model")
    spawned: list[tuple[str, str]] = []
    if item.type == "collabAgentToolCall" and item.tool == "spawnAgent":
        spawned = [(thread, item.prompt or "") for thread in item.receiver_thread_ids]
    elif item.type == "subAgentActivity" and item.kind == "started" and item.agent_thread_id:
        spawned = [(item.agent_thread_id, str(event.raw.get("agentPath") or ""))]
    for thread, task in spawned:
        _adopt(family, state.SubagentFound(thread, parent.id, task, model, is_subscribed=True))
        # Its turn may have begun, and even ended, before the item that names it.
        if family.members[thread].life_changed_at_tick == 0:
            _expect_turn(family, family.members[thread], now)


def _hear_message_to_subagent(
    family: Family, sender: Member, event: messages.ItemStarted, now: float
) -> None:
    """The item does not say whether the message is a task, so each may bring a turn."""
    item = event.item
    receivers: list[str] = []
    if item.type == "collabAgentToolCall" and item.tool == "sendInput":
        receivers = item.receiver_thread_ids
    elif item.type == "subAgentActivity" and item.kind == "interacted" and item.agent_thread_id:
        receivers = [item.agent_thread_id]
        # This generation reaches only its own family, and loads a subagent again if need be.
        path, is_heard = str(event.raw.get("agentPath") or ""), not family.is_remote
        _adopt(family, state.SubagentFound(item.agent_thread_id, sender.id, path, None, is_heard))
    for thread in receivers:
        receiver = family.members.get(thread)
        if receiver is None or not receiver.is_subagent:
            continue
        if receiver.life is Life.IDLE:
            _expect_turn(family, receiver, now)
        else:
            receiver.may_have_next_task = True


def _note_approval(family: Family, approved: state.CommandApproved, now: float) -> None:
    """Codex does not announce the command again, and its first announcement may be in a gap."""
    member = family.members.get(approved.thread)
    if member and approved.call_id not in member.ended_commands:
        command = _command(approved.text, CommandState.STARTING, now, approved.turn_id)
        member.commands[approved.call_id], member.needs_cleaning = command, True


def _command(text: str, stage: CommandState, now: float, turn_id: str | None = None) -> Command:
    return Command(clip(text, MAX_COMMAND_CHARS), stage, now, turn_id)


def _hear_goal(
    family: Family, member: Member, event: messages.GoalUpdated | messages.GoalCleared
) -> None:
    """Codex repeats a goal after each tool call and at each resume, and announces our own changes
    as it does anyone's. The harness hears only of what the model, another client or Codex did."""
    known, shown, is_by_model = member.goal, None, False
    if isinstance(event, messages.GoalUpdated):
        shown, is_by_model = read_goal(event.goal), event.turn_id is not None
    is_root = member is family.root
    if is_root and family.goal_change is GoalChange.ACTIVATING:
        if shown and shown.state is GoalState.ACTIVE:
            member.goal, family.goal_change = shown, GoalChange.NONE
        return
    was_paused = known is not None and known.state is GoalState.PAUSED
    is_same = known is not None and shown is not None and known.objective == shown.objective
    if was_paused and is_same and is_by_model and shown and shown.state is GoalState.ACTIVE:
        return  # The model cannot resume a goal. This count was taken before our pause.
    member.goal = shown
    news = _goal_news(known, shown, is_pausing=state.PauseGoal(member.id) in family.asked)
    if news is None:
        return
    # The turn for which a run has activated the goal may still come, so it keeps its deadline.
    is_awaited = is_root and family.turn is not None and family.turn.state is TurnState.STARTING
    if member.life is Life.EXPECTED and news.state is not GoalState.ACTIVE and not is_awaited:
        _set_life(family, member, Life.IDLE)
    if is_root:
        family.reports.append(news)
        if news.state is GoalState.ACTIVE:
            family.goal_change = GoalChange.NONE


def _goal_news(known: Goal | None, shown: Goal | None, *, is_pausing: bool) -> Goal | None:
    if shown is None:
        return known and replace(known, state=GoalState.CLEARED)
    if known is None or known.objective != shown.objective:
        return shown
    if shown.state is known.state:
        return None
    if shown.state is GoalState.PAUSED and (is_pausing or known.state is not GoalState.ACTIVE):
        return None  # This is our own pause, which may have crossed the goal's end.
    return shown
