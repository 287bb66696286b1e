"""Carries out chat commands, and words their replies."""

from collections.abc import Callable, Iterable
from dataclasses import asdict

import msgspec

from harness.errors import ConfigError, UnknownRequest
from harness.queue.commands import Command, Invocation, parse_queue_options
from harness.queue.entry import Entry, Kind, Message, Reason, Stage
from harness.queue.model import State
from harness.queue.settings import ceiling_ms, sources
from harness.queue.text import clip
from harness.sessions.approvals import unknown_request
from harness.sessions.session import Session
from harness.sessions.status import Stopping, status_of

CANCELLED = Reason("cancelled", "it was withdrawn while it waited")

_BARE = (Command.STOP, Command.NEW, Command.STATUS, Command.RESUME, Command.COMPACT)
_LISTED = 20


def allowed_by_default(session: Session, message: Message, command: Command) -> bool:
    run = session.run
    return command is not Command.APPROVE or run is None or run.sender == message.sender


async def carry_out(
    session: Session,
    message: Message,
    invocation: Invocation,
    enqueue: Callable[[Message], Reason | None],
) -> str:
    """Act at once, and return the reply. `/steer TEXT` is a message, and never comes here."""
    command, argument = invocation
    try:
        if argument and command in _BARE:
            raise ConfigError(f"/{command} takes no options, but got {argument!r:.60}")
        match command:
            case Command.STOP:
                return await _stop(session)
            case Command.NEW:
                session.record.fresh = True
                session.save()
                stopped = "" if session.machine.idle else await _stop(session) + "\n"
                return f"{stopped}The next message starts a fresh thread."
            case Command.QUEUE:
                return _queue(session, message, argument)
            case Command.STATUS:
                return _status(session, message)
            case Command.RESUME:
                paused = session.machine.paused
                session.machine.resume()
                session.step()
                return "Trying again." if paused else "The queue is not paused."
            case Command.REVIEW | Command.COMPACT:
                fields = {"id": session.hub.new_id(), "text": argument, "kind": Kind(command)}
                work = msgspec.structs.replace(message, **fields)
                name = "Review" if command is Command.REVIEW else "Compaction"
                refusal = enqueue(work)
                return f"Not queued: {refusal.text}." if refusal else f"{name} queued as {work.id}."
            case Command.CANCEL:
                return _cancel(session, argument)
            case Command.APPROVE | Command.DENY:
                return _decide(session, command, argument)
            case Command.STEER:
                raise ConfigError("/steer needs the text to steer with")
    except (ConfigError, UnknownRequest) as error:
        return f"Nothing changed: {error}."


def _queue(session: Session, message: Message, argument: str) -> str:
    record, hub = session.record, session.hub
    if argument:
        reset = argument.lower() in ("reset", "default")
        record.override = {} if reset else record.override | parse_queue_options(argument)
        session.save()
    settings = session.settings(message.route)
    values = asdict(settings)
    values["debounce_ms"] = f"{settings.debounce_ms:.10g}ms"
    values["max_wait_ms"] = f"{ceiling_ms(settings):.10g}ms"
    layers = sources(hub.queue, hub.channel(message.route), record.override)
    return "\n".join(f"{k.removesuffix('_ms')}: {v} ({layers[k]})" for k, v in values.items())


def _status(session: Session, message: Message) -> str:
    status = status_of(session, message.route)
    doing = f" a {status.run_kind}" if status.run_kind else ""
    lines = [f"{status.state.capitalize()}{doing}. Mode: {status.settings.mode}."]
    if status.paused:
        lines.append(status.paused)
    if status.ahead_in_lane is not None:
        lines.append(f"Waiting for lane {status.lane}, with {status.ahead_in_lane} ahead.")
    waiting = (f"{m.id} {_quote(m.preview)} ({m.why.replace('_', ' ')})" for m in status.waiting)
    lines += _section("Waiting", waiting)
    lines += _section("Open requests", (f"{r.request_id} {r.summary}" for r in status.approvals))
    return "\n".join(lines)


async def _stop(session: Session) -> str:
    stopping = Stopping(session)
    report = await stopping.report()

    def quoted(wanted: Callable[[Entry], bool]) -> list[str]:
        return [f"{e.id} {_quote(e.message.text)}" for e in stopping.entries if wanted(e)]

    lines = ["Stopping the run." if report.was_running else "Nothing was running."]
    lines += _section("Cancelled", quoted(lambda e: e.outcome is State.CANCELLED))
    in_transit = quoted(lambda e: not e.outcome and e.stage < Stage.ENTERED)
    lines += _section("Cancelled, unless the agent has just read it", in_transit)
    lines += _section("Being ended", report.stopped_tools)
    lines += _section("Already finished", report.finished_tools)
    lines += _section("Files changed", report.changed_files)
    if report.finished_tools or report.stopped_tools or report.changed_files:
        lines.append("Nothing was rolled back.")
    return "\n".join(lines)


def _cancel(session: Session, message_id: str) -> str:
    if not message_id:
        raise ConfigError("/cancel needs the id of a waiting message, which /status lists")
    if not session.machine.cancel(message_id, CANCELLED):
        raise ConfigError(f"no message {message_id!r:.60} is waiting")
    session.step()
    return f"Cancelled {message_id}."


def _decide(session: Session, command: Command, request_id: str) -> str:
    run = session.run
    open_ids = [request.request_id for request in run.approvals.requests] if run else []
    if run is None or not open_ids:
        raise unknown_request(request_id) if request_id else UnknownRequest("no request is open")
    if not request_id and len(open_ids) > 1:
        raise ConfigError(f"several requests are open; name one of {', '.join(open_ids)}")
    request_id = request_id.lower() or open_ids[0]
    if command is Command.APPROVE:
        run.approvals.approve(request_id)
        return f"Approved {request_id}."
    run.approvals.deny(request_id)
    return f"Denied {request_id}."


def _quote(text: str) -> str:
    return f'"{clip(" ".join(text[:500].split()), 60)}"'


def _section(title: str, items: Iterable[str]) -> list[str]:
    lines = [f"- {item}" for item in items]
    more = [f"- and {len(lines) - _LISTED} more"] if len(lines) > _LISTED else []
    return [f"{title} ({len(lines)}):", *lines[:_LISTED], *more] if lines else []
