"""Carries out chat commands, and words their replies.

A command acts at once, whatever waits, and never reaches the model. One that raises `ConfigError`
must have changed nothing. `/steer TEXT` and `/new TEXT` are messages, and never come here.
"""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import asdict

import msgspec

from harness.conversations import clear_goal
from harness.errors import ConfigError, NotAllowed, UnknownRequest
from harness.intake import choosing, goal_command, worktree_commands
from harness.intake.command_call import Call, quote, section
from harness.queue import facts
from harness.queue.commands import Command, parse_queue_options
from harness.queue.entry import Entry
from harness.queue.message import Kind
from harness.queue.model import RunKind, State
from harness.queue.settings import longest_wait_ms
from harness.queue.transitions import UNENTERED_STAGES
from harness.queue.work import Subagent
from harness.sessions.approvals import Decider, unknown_request
from harness.sessions.session import Session
from harness.sessions.status import status_of
from harness.sessions.stopping import Stopping


async def carry_out(command: Command, call: Call) -> str:
    try:
        if call.argument and command in _WITHOUT_OPTIONS:
            raise ConfigError(f"/{command} takes no options, but got {call.argument!r:.60}")
        return await _HANDLERS[command](call)
    except (ConfigError, NotAllowed, UnknownRequest) as error:
        return f"Nothing changed: {error}."


async def _queue(call: Call) -> str:
    journal = call.session.journal
    if call.argument.lower() in ("reset", "default"):
        journal.update(override={})
    elif call.argument:
        journal.update(override=journal.record.override | parse_queue_options(call.argument))
    values = asdict(call.settings)
    values["debounce_ms"] = f"{call.settings.debounce_ms:.10g}ms"
    values["max_wait_ms"] = f"{longest_wait_ms(call.settings):.10g}ms"
    layers = call.host_settings.sources(call.message.route, journal.record.override)
    return "\n".join(f"{k.removesuffix('_ms')}: {v} ({layers[k]})" for k, v in values.items())


async def _status(call: Call) -> str:
    status = status_of(call.session, call.settings)
    doing = status.state.capitalize()
    if status.run_kind is RunKind.AGENT:
        doing += " a turn that the agent started"
    elif status.run_kind:
        doing += f" a {status.run_kind}"
    lines = [f"{doing}. Mode: {status.settings.mode}."]
    if status.profile:
        lines.append(f"Profile: {status.profile}.")
    if status.role:
        lines.append(f"The run's role: {status.role}.")
    if status.paused:
        lines.append(status.paused)
    if status.retrying:
        lines.append(f"Retrying: {status.retrying}")
    if status.ahead_in_lane is not None:
        lines.append(f"Waiting for lane {status.lane}, with {status.ahead_in_lane} ahead.")
    if status.goal:
        lines.append(goal_command.describe(status.goal))
    lines += section("Subagents", map(_name_subagent, status.subagents))
    lines += section("Left running", (quote(each.command) for each in status.background))
    waiting = (f"{m.id} {quote(m.preview)} ({m.why.replace('_', ' ')})" for m in status.waiting)
    lines += section("Waiting", waiting)
    lines += section("Open requests", (f"{r.request_id} {r.summary}" for r in status.approvals))
    return "\n".join(lines)


async def _stop(call: Call) -> str:
    """Whatever else it says, someone who types this wants the agent stopped."""
    wants_all = call.argument.lower().rstrip("!.").split()[:1] == ["all"]
    background = wants_all and call.abilities.has_background
    stopping = Stopping(call.session, background=background, role=call.message.role)
    reply = await _describe_stop(call.session, stopping)
    if wants_all and not background:
        reply += "\nIf an earlier run left a command running, this runtime cannot see or end it."
    if len(call.argument.split()) > 1:
        reply += "\nThe rest of your message was not passed to the agent."
    return reply


async def _describe_stop(session: Session, stopping: Stopping) -> str:
    report = await stopping.report()

    def quoted(wanted: Callable[[Entry], bool]) -> list[str]:
        return [f"{e.id} {quote(e.message.text)}" for e in stopping.entries if wanted(e)]

    lines = ["Nothing was running."]
    if stopping.found_run:
        lines = ["Stopping the run."]
    elif report.stopped_subagents or report.stopped_background or report.paused_goal:
        lines = ["Stopping."]
    elif report.spared:
        lines = ["Nothing of yours was running."]
    if report.paused_goal:
        lines.append("The goal is paused.")
    if report.spared:
        lines.append("The work of a role that yours does not steer goes on.")
    lines += section("Cancelled", quoted(lambda entry: entry.state is State.CANCELLED))
    in_transit = quoted(lambda entry: entry.stage in UNENTERED_STAGES)
    lines += section("Cancelled, unless the agent has just read it", in_transit)
    lines += section("Being ended", report.stopped_tools)
    lines += section("Subagents being ended", map(_name_subagent, report.stopped_subagents))
    ended = report.stopped_background
    lines += section("Commands being ended", (quote(each.command) for each in ended))
    spared = (each for each in session.queue.work.activity.background if each not in ended)
    lines += section("Left running, until /stop all", (quote(each.command) for each in spared))
    lines += section("Already finished", report.finished_tools)
    lines += section("Files changed", report.changed_files)
    if report.finished_tools or report.stopped_tools or report.changed_files:
        lines.append("Nothing was rolled back.")
    return "\n".join(lines)


async def _new(call: Call) -> str:
    stopping = start_afresh(call.session, call.message.role)
    reply = "The next message starts a fresh thread."
    if stopping is None:
        return reply
    return f"{await _describe_stop(call.session, stopping)}\n{reply}"


def start_afresh(session: Session, role: str | None) -> Stopping | None:
    """The goal belongs to the conversation, and goes with it. `None` if nothing was to stop."""
    work = session.queue.work
    has_goal = work.goal is not None and not session.queue.reach.may_end(
        role, work.goal_origin.role
    )
    if has_goal or not session.queue.all_in_reach(role):
        raise NotAllowed("the session has work of a role that yours does not steer")
    session.journal.update(fresh=True)
    clear_goal(session)
    if session.queue.idle and not session.queue.work.commands_to_end(False):
        return None
    return Stopping(session)


def _name_subagent(subagent: Subagent) -> str:
    return f"{subagent.id} {quote(subagent.task)}"


async def _resume(call: Call) -> str:
    if not call.session.queue.paused:
        return "The queue is not paused."
    call.session.apply(facts.Resume())
    return "Trying again."


async def _review(call: Call) -> str:
    return _queue_work(call, Kind.REVIEW, "Review")


async def _compact(call: Call) -> str:
    return _queue_work(call, Kind.COMPACT, "Compaction")


def _queue_work(call: Call, kind: Kind, name: str) -> str:
    receipt = call.enqueue(msgspec.structs.replace(call.message, text=call.argument, kind=kind))
    if receipt.reason:
        return f"Not queued: {receipt.reason}."
    return f"{name} queued as {receipt.id}."


async def _cancel(call: Call) -> str:
    if not call.argument:
        raise ConfigError("/cancel needs the id of a waiting message, which /status lists")
    entry = call.session.queue.entries.waiting.get(call.argument)
    if entry is None:
        raise ConfigError(f"no message {call.argument!r:.60} is waiting")
    call.require_reach(entry.role, "that message")
    call.session.apply(facts.Cancel(call.argument))
    return f"Cancelled {call.argument}."


async def _approve(call: Call) -> str:
    request_id = _request_id(call)
    call.session.approvals.approve(request_id, Decider(call.message.sender, call.message.role))
    return f"Approved {request_id}."


async def _deny(call: Call) -> str:
    request_id = _request_id(call)
    call.session.approvals.deny(request_id, Decider(call.message.sender, call.message.role))
    return f"Denied {request_id}."


def _request_id(call: Call) -> str:
    open_ids = call.open_requests
    if call.argument and not open_ids:
        raise unknown_request(call.argument)
    if call.argument:
        return call.argument.lower()
    if not open_ids:
        raise UnknownRequest("no request is open")
    if len(open_ids) > 1:
        raise ConfigError(f"several requests are open; name one of {', '.join(open_ids)}")
    return open_ids[0]


async def _steer(call: Call) -> str:
    raise ConfigError("/steer needs the text to steer with")


_HANDLERS: Mapping[Command, Callable[[Call], Awaitable[str]]] = {
    Command.QUEUE: _queue,
    Command.STEER: _steer,
    Command.STOP: _stop,
    Command.REVIEW: _review,
    Command.COMPACT: _compact,
    Command.NEW: _new,
    Command.STATUS: _status,
    Command.RESUME: _resume,
    Command.CANCEL: _cancel,
    Command.APPROVE: _approve,
    Command.DENY: _deny,
    Command.GOAL: goal_command.carry_out,
    Command.PROFILE: choosing.profile_command,
    Command.MODEL: choosing.model_command,
    Command.DIFF: worktree_commands.diff_command,
    Command.UNDO: worktree_commands.undo_command,
}
_WITHOUT_OPTIONS = (Command.STATUS, Command.RESUME, Command.COMPACT, Command.DIFF, Command.UNDO)
