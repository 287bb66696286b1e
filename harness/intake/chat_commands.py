"""Carries out chat commands, and words their replies.

A command acts at once, whatever waits, and never reaches the model. One that raises `ConfigError`
must have changed nothing. `/steer`, `/new` and `/plan` with a text are messages instead.
"""

import logging
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import asdict
from typing import TYPE_CHECKING, TypeAlias

import anyio
from msgspec import Struct
from msgspec.structs import replace

from harness import log
from harness.conversations import (
    check_may_change_goal,
    check_reach,
    clear_goal,
    configure,
    current_goal,
    set_choices,
    set_goal_state,
    start_undo,
)
from harness.errors import ConfigError, NotAllowed, UnknownRequest
from harness.events import Attachment, Notice
from harness.queue import facts, goals, prompt
from harness.queue.commands import Command, Invocation, fold, parse_queue_options, split_request_id
from harness.queue.entry import Entry
from harness.queue.message import Kind, Message, Reason, routes_of
from harness.queue.model import RunKind, State
from harness.queue.settings import HostSettings, QueueSettings, longest_wait_ms
from harness.queue.text import clip, encodable
from harness.queue.transitions import UNENTERED_STAGES
from harness.queue.work import Goal, GoalState, Origin, Subagent
from harness.receipts import Receipt
from harness.runtimes.contract import Abilities, abilities_of
from harness.runtimes.host_calls import HostCalls
from harness.runtimes.setup import SANDBOXES, ListsModels, Model
from harness.sessions.approvals import Decider, unknown_request
from harness.sessions.publishing import start_publish, start_sync
from harness.sessions.session import Session
from harness.sessions.status import status_of
from harness.sessions.stopping import Stopping
from harness.store.records import Choices, PublishState
from harness.team import MAX_SETTING_CHARS, Plan
from harness.wording import counted, section

if TYPE_CHECKING:
    from harness.workspaces.history import FileChange

_AUTHORIZE_TIMEOUT_S = 10

Authorize: TypeAlias = Callable[[Message, Command], bool | Awaitable[bool]]
MAX_OBJECTIVE_CHARS = 4000
MAX_REASON_CHARS = 4000
_CATALOGUE_S = 5
_RESET = ("default", "reset")
_FROM_NEXT_RUN = "It is in force from the next run."
PATCH_TYPE = "text/x-diff"

# The session's next message waits behind a command, and so does a connector's whole inbox.
_GIT_WAIT_S = 10
_JOB_WAIT_S = 3


class CommandCall(Struct, frozen=True):
    """One use of a command."""

    session: Session
    message: Message
    argument: str
    open_requests: list[str]
    """When the command came. One that opened while `authorize` thought cannot be what it meant."""
    host_settings: HostSettings
    refusal: Reason | None
    """Why the session can be given no new work just now."""
    enqueue: Callable[[Message], Receipt]
    """Queues a message as new work, under an id of its own."""
    steer: Callable[[Message], Receipt]
    """The same, but it steers at once if it can."""
    permissions: "Permissions"

    @property
    def word(self) -> str:
        """The argument in plain lower case, for comparing it with keywords."""
        return fold(self.argument[:MAX_SETTING_CHARS])

    @property
    def abilities(self) -> Abilities:
        return self.session.team.abilities(self.session.journal.record.choices)

    def origin_of_work(self) -> Origin:
        """For work that the command starts. Raises `ConfigError` if the session can take none."""
        if self.refusal:
            raise ConfigError(self.refusal.text)
        message = self.message
        return Origin(message.sender, message.route, message.lane, message.role)

    @property
    def settings(self) -> QueueSettings:
        return self.host_settings.resolve(self.message.route, self.session.journal.record.override)


def quote(text: str) -> str:
    return f'"{clip(" ".join(text[:500].split()), 60)}"'


# Who may use which command


class Permissions:
    def __init__(self, authorize: Authorize | None, host_calls: HostCalls) -> None:
        self._authorize = authorize
        self._host_calls = host_calls

    async def allow(self, session: Session, message: Message, invocation: Invocation) -> bool:
        authorize, command = self._authorize, invocation.command
        if command is Command.HELP:
            return True
        roles = session.team.roles
        listed = roles.get(message.role).commands
        if listed is not None and command not in listed:
            return False
        if authorize is None and roles:
            return True  # Whose requests a role may approve is checked as it does so.
        if authorize is None:
            return _allowed_by_default(session, message, invocation)
        try:
            with anyio.fail_after(_AUTHORIZE_TIMEOUT_S):
                verdict = await self._host_calls.call(
                    "authorize", lambda: authorize(message, command)
                )
            if callable(verdict) or isinstance(verdict, Future | Iterator | AsyncIterator):
                # Each of these is true, whatever it would have come to.
                raise TypeError(f"authorize returned a {type(verdict).__name__}, not a verdict")
            return bool(verdict)
        except Exception as error:
            what = f"authorize gave no verdict on /{command}, so it is refused"
            log.write(logging.ERROR, what, message.session, message_id=message.id, error=error)
            return False


def _allowed_by_default(session: Session, message: Message, invocation: Invocation) -> bool:
    if invocation.command is not Command.APPROVE:
        return True
    named = split_request_id(invocation.argument)[0]
    owners = [each.sender for each in session.approvals.requests if named in ("", each.request_id)]
    if not owners:
        return True  # It will be told that there is no such request.
    # Two messages without a sender need not come from the same person.
    return bool(message.sender) and message.sender in owners


# The commands


async def run_command(command: Command, call: CommandCall) -> str:
    try:
        if call.argument and command in _WITHOUT_OPTIONS:
            raise ConfigError(f"/{command} takes no options, but got {call.argument!r:.60}")
        reply = await _HANDLERS[command](call)
    except (ConfigError, NotAllowed, UnknownRequest) as error:
        return f"Nothing changed: {error}."
    if call.message.context and call.argument and command in (Command.GOAL, Command.REVIEW):
        reply += "\nOnly your own words were passed to the agent, not what they point at."
    return reply


async def _queue(call: CommandCall) -> str:
    journal = call.session.journal
    if call.word in ("reset", "default"):
        journal.update(override={})
    elif call.argument:
        journal.update(override=journal.record.override | parse_queue_options(call.argument))
    values = asdict(call.settings)
    values["debounce_ms"] = f"{call.settings.debounce_ms:.10g}ms"
    values["max_wait_ms"] = f"{longest_wait_ms(call.settings):.10g}ms"
    layers = call.host_settings.sources(call.message.route, journal.record.override)
    return "\n".join(f"{k.removesuffix('_ms')}: {v} ({layers[k]})" for k, v in values.items())


async def _status(call: CommandCall) -> str:
    about_worktree = await _describe_worktree(call.session)
    status = status_of(call.session, call.settings)
    doing = status.state.capitalize()
    if status.run_kind is RunKind.AGENT:
        doing += " a turn that the agent started"
    elif status.run_kind:
        doing += f" a {status.run_kind}"
    elif call.session.workspace.job:
        doing += f" /{call.session.workspace.job.command}"
    lines = [f"{doing}. Mode: {status.settings.mode}."]
    if status.profile:
        lines.append(f"Profile: {status.profile}.")
    lines += about_worktree
    if status.role:
        lines.append(f"The run's role: {status.role}.")
    if status.paused:
        lines.append(status.paused)
    if status.retrying:
        lines.append(f"Retrying: {status.retrying}")
    if status.ahead_in_lane is not None:
        lines.append(f"Waiting for lane {status.lane}, with {status.ahead_in_lane} ahead.")
    if status.goal:
        lines.append(_describe_goal(status.goal))
    lines += section("Subagents", map(_name_subagent, status.subagents))
    lines += section("Left running", (quote(each.command) for each in status.background))
    waiting = (f"{m.id} {quote(m.preview)} ({m.why.replace('_', ' ')})" for m in status.waiting)
    lines += section("Waiting", waiting)
    lines += section("Open requests", (f"{r.request_id} {r.summary}" for r in status.approvals))
    return "\n".join(lines)


async def _usage(call: CommandCall) -> str:
    budgets = call.session.budgets
    tokens = f"{await budgets.spent_today(call.message.sender):,}"
    limit = budgets.limit(call.message.role)
    if limit is not None:
        tokens += f" of your {limit:,}"
    return f"You have used {tokens} tokens today, in all sessions. The day ends at 00:00 UTC."


async def _stop(call: CommandCall) -> str:
    """Whatever else it says, someone who types this wants the agent stopped."""
    wants_all = call.word.rstrip("!.\u3002").split()[:1] == ["all"]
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
        return [_name_message(entry.message) for entry in stopping.entries if wanted(entry)]

    lines = ["Nothing was running."]
    if stopping.found_run:
        lines = ["Stopping the run."]
    elif stopping.job:
        lines = [f"Stopping the {stopping.job.command}."]
    elif report.stopped_subagents or report.stopped_background or report.paused_goal:
        lines = ["Stopping."]
    elif report.spared:
        lines = ["Nothing of yours was running."]
    if report.paused_goal:
        lines.append("The goal is paused.")
    if report.spared:
        lines.append("Other work goes on, since your role may not stop it.")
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


async def _new(call: CommandCall) -> str:
    stopping = start_new_conversation(call.session, call.message.role)
    lines = []
    if stopping:
        lines.append(await _describe_stop(call.session, stopping))
    lines.append("The next message starts a fresh thread.")
    return "\n".join([*lines, *await _describe_kept_files(call.session)])


async def tell_of_kept_files(session: Session, message: Message) -> None:
    """`/new TEXT` has no reply of its own, so a notice says what that of `/new` would."""
    lines = await _describe_kept_files(session)
    if lines:
        text, routes = "\n".join(lines), routes_of([message])
        session.journal.emit(Notice(code="files_kept", text=text, routes=routes))


async def _describe_kept_files(session: Session) -> list[str]:
    lines = await _describe_worktree(session)
    if not lines:
        return []
    return ["The files stay as they are.", *lines]


def start_new_conversation(session: Session, role: str | None) -> Stopping | None:
    """Stop the session and clear its goal, so that its next run begins a new thread.

    Returns `None` if there was nothing to stop. Raises `NotAllowed` if the role may not end it all.
    """
    work = session.queue.work
    has_goal = work.goal is not None and not session.queue.reach.may_end(
        role, work.goal_origin.role
    )
    if has_goal or not session.queue.all_in_reach(role):
        raise NotAllowed("the session has work of a role that yours does not steer")
    session.journal.update(fresh=True, grants=())
    clear_goal(session)
    if session.queue.idle and not session.queue.work.commands_to_end(False):
        return None
    return Stopping(session)


def _name_message(message: Message) -> str:
    if message.text.strip():
        return quote(message.text)
    return f"a {message.kind} message with no text"


def _name_subagent(subagent: Subagent) -> str:
    return f"{subagent.id} {quote(subagent.task)}"


async def _resume(call: CommandCall) -> str:
    if not call.session.queue.paused:
        return "The queue is not paused."
    call.session.apply(facts.Resume())
    return "Trying again."


async def _review(call: CommandCall) -> str:
    return _queue_work(call, Kind.REVIEW, "Review")


async def _compact(call: CommandCall) -> str:
    return _queue_work(call, Kind.COMPACT, "Compaction")


def _queue_work(call: CommandCall, kind: Kind, name: str) -> str:
    receipt = call.enqueue(replace(call.message, text=call.argument, kind=kind, context=()))
    if receipt.reason:
        return f"Not queued: {receipt.reason}."
    return f"{name} queued as {receipt.id}."


async def _cancel(call: CommandCall) -> str:
    if not call.argument:
        raise ConfigError("/cancel needs the id of a waiting message, which /status lists")
    entry = call.session.queue.entries.waiting.get(call.argument)
    if entry is None:
        raise ConfigError(f"no message {call.argument!r:.60} is waiting")
    check_reach(call.session.queue.reach, call.message.role, entry.role, "that message")
    call.session.apply(facts.Cancel(call.argument, call.message.sender))
    return f"Cancelled {call.argument}."


async def _approve(call: CommandCall) -> str:
    named, rest = split_request_id(call.argument)
    for_session = fold(rest[:MAX_SETTING_CHARS]) == "session"
    if rest and not named and not for_session:
        raise unknown_request(rest)
    if rest and not for_session:
        raise ConfigError(f"only the word session may follow the id, not {rest!r:.60}")
    request_id, by = _request_id(call, named), Decider(call.message.sender, call.message.role)
    call.session.approvals.approve(request_id, by, for_session=for_session)
    if for_session:
        return f"Approved {request_id} for the rest of this session."
    return f"Approved {request_id}."


async def _deny(call: CommandCall) -> str:
    named, reason = split_request_id(call.argument)
    if reason and not call.open_requests:
        raise unknown_request(named or reason)
    request_id, by = _request_id(call, named), Decider(call.message.sender, call.message.role)
    if not reason:
        call.session.approvals.deny(request_id, by)
        return f"Denied {request_id}."
    receipt = deny_with_reason(call.session, request_id, by, reason, call.steer, call.message)
    if receipt.reason:
        return f"Denied {request_id}. Your reason was not passed on: {receipt.reason}."
    return f"Denied {request_id}."


def deny_with_reason(
    session: Session,
    request_id: str,
    by: Decider,
    reason: str,
    steer: Callable[[Message], Receipt],
    typed: Message | None = None,
) -> Receipt:
    """Deny a request, and return the receipt of the steer that tells the model why.

    As a message, the reason is stored, has an outcome, and enters only a run that its role may
    steer. `typed` is the chat command, if there was one.
    """
    if len(reason) > MAX_REASON_CHARS:
        limit = f"{MAX_REASON_CHARS:,}"
        raise ConfigError(f"the reason has {len(reason):,} characters, and the limit is {limit}")
    reason = encodable(reason)
    request = session.approvals.deny(request_id, by, reason)
    role, lane = by.role or request.role, session.queue.work.origin.lane
    message = typed or Message("", "", session.key, by.name, request.route, lane=lane, role=role)
    return steer(replace(message, text=f"I denied your request: {reason}", context=()))


def _request_id(call: CommandCall, named: str) -> str:
    open_ids = call.open_requests
    if named and not open_ids:
        raise unknown_request(named)
    if named:
        return named
    if not open_ids:
        raise UnknownRequest("no request is open")
    if len(open_ids) > 1:
        raise ConfigError(f"several requests are open; name one of {', '.join(open_ids)}")
    return open_ids[0]


async def _plan(call: CommandCall) -> str:
    raise ConfigError("/plan needs to be told what to plan")


async def _steer(call: CommandCall) -> str:
    raise ConfigError("/steer needs the text to steer with")


# /goal


async def _goal(call: CommandCall) -> str:
    if not call.abilities.has_goals:
        raise ConfigError("this runtime has no goals")
    word, goal = call.word, current_goal(call.session)
    if word:
        check_may_change_goal(call.session.queue.reach, call.message.role, call.session.queue.work)
    if word not in ("", "pause", "resume", "clear"):
        _activate(call, _new_goal(call.argument))
        return "The goal is set. The agent works toward it until it is done; /stop pauses it."
    if goal is None:
        return "There is no goal. /goal TEXT sets one."
    if word == "clear":
        clear_goal(call.session)
        return "The goal is cleared." + _what_goes_on(call.session)
    if word == "pause" and goal.state is GoalState.ACTIVE:
        set_goal_state(call.session, goal, GoalState.PAUSED)
        return "The goal is paused." + _what_goes_on(call.session)
    if word == "resume" and goal.state is GoalState.COMPLETE:
        raise ConfigError("the goal is complete; /goal TEXT sets a new one")
    if word == "resume" and goal.state is not GoalState.ACTIVE:
        goal = goals.resumed(goal)
        _activate(call, goal)
    return _describe_goal(goal)


def _describe_goal(goal: Goal) -> str:
    tokens = f"{goal.tokens_used:,}"
    if goal.token_budget is not None:
        tokens += f" of {goal.token_budget:,}"
    return f"Goal ({goal.state.replace('_', ' ')}, {tokens} tokens used): {goal.objective}"


def _new_goal(text: str) -> Goal:
    objective = prompt.defuse(text)
    if len(objective) > MAX_OBJECTIVE_CHARS:
        limit = f"{MAX_OBJECTIVE_CHARS:,}"
        raise ConfigError(f"the goal has {len(objective):,} characters, and the limit is {limit}")
    return Goal(objective)


def _activate(call: CommandCall, goal: Goal) -> None:
    """The goal's runs belong to whoever set or resumed it, and answer where they wrote."""
    origin = call.origin_of_work()
    if refusal := call.session.refusal(origin):
        raise ConfigError(refusal.text)
    call.session.apply(facts.SetGoal(goal, origin))


def _what_goes_on(session: Session) -> str:
    if session.run is None:
        return ""
    return " The run that is going will finish; /stop ends it."


# /profile and /model


async def _profile(call: CommandCall) -> str:
    if call.argument:
        chosen = _with_profile(call, call.argument)
        set_choices(call.session, chosen)
        return f"Profile: {chosen.profile or 'none'}. {_FROM_NEXT_RUN}"
    allowed = []
    for name in call.session.team.profiles:
        with suppress(ConfigError, NotAllowed):
            _with_profile(call, name)
            allowed.append(name)
    current = call.session.journal.record.choices.profile or "none"
    return f"Profile: {current}. You may choose: {', '.join(allowed) or 'none'}."


def _with_profile(call: CommandCall, name: str) -> Choices:
    """A chat may choose no profile that gives its sender more than the one that the host chose."""
    team, choices = call.session.team, call.session.journal.record.choices
    chosen = replace(choices, by_chat=name)
    if name not in team.profiles and name.lower() in _RESET:
        chosen = replace(choices, by_chat=None)
    role = call.message.role
    allowed = team.roles.get(role).profiles
    if allowed:
        allowed = (*allowed, choices.granted or "")  # Who may leave the host's choice may return.
    if allowed is not None and (chosen.profile or "") not in (choices.profile or "", *allowed):
        raise NotAllowed(f"the role {role} may not choose the profile {name!a:.60}")
    granted = team.plan(Choices(by_host=choices.granted), role)
    wider = _what_is_wider(team.plan(chosen, role), granted)
    if wider:
        raise ConfigError(
            f"the profile {chosen.profile} would widen your {wider}, which only the host can do"
        )
    return chosen


def _what_is_wider(new: Plan, old: Plan) -> str | None:
    """Name a setting in which `new` allows more than `old`, if there is one.

    What a runtime chooses by itself is unknown, and so counts as wider than anything else.
    """
    if new.runtime is not old.runtime:
        return "runtime"
    own = abilities_of(new.runtime).own_setup
    sandbox, had = new.setup.sandbox or own.sandbox, old.setup.sandbox or own.sandbox
    widest, strictest = SANDBOXES[-1], SANDBOXES[0]
    if sandbox != had and SANDBOXES.index(sandbox or widest) > SANDBOXES.index(had or strictest):
        return "sandbox"
    policy = new.setup.approval_policy or own.approval_policy
    had_policy = old.setup.approval_policy or own.approval_policy
    # Only `on-request` both runs commands unasked and lets a request out of the sandbox.
    narrows = had_policy in (None, "on-request") and policy in ("never", "untrusted")
    if policy != had_policy and not narrows:
        return "approval policy"
    tools, had_tools = new.setup.tools, old.setup.tools
    if had_tools is not None and (tools is None or not set(tools) <= set(had_tools)):
        return "tools"
    config, had_config = new.setup.config or {}, old.setup.config or {}
    for key in {*config, *had_config}:
        # Any other change could add a tool, or lift a restriction.
        drops_server = key.startswith("mcp_servers") and key not in config
        if config.get(key) != had_config.get(key) and not drops_server:
            return "access through Codex's configuration"
    return None


async def _model(call: CommandCall) -> str:
    words = call.argument.split()
    if len(words) > 2:
        raise ConfigError("/model takes a model, and then perhaps an effort")
    if call.word in _RESET:
        configure(call.session, {"model": None, "effort": None})
    elif words:
        _check_model(call, await _catalogue(call), words)
        configure(call.session, dict(zip(("model", "effort"), words, strict=False)))
    status = status_of(call.session, call.settings)
    reply = f"Model: {status.model or 'the default'}. Effort: {status.effort or 'the default'}."
    if words:
        return f"{reply} {_FROM_NEXT_RUN}"
    models = (model for model in await _catalogue(call) if not model.hidden)
    choices = section("Choices", (f"{m.name}: {', '.join(m.efforts)}" for m in models))
    return "\n".join([reply, *choices])


async def _catalogue(call: CommandCall) -> Sequence[Model]:
    """The models that the session can have, or none if nobody knows them."""
    try:
        plan = call.session.team.plan(call.session.journal.record.choices, call.message.role)
        if isinstance(plan.runtime, ListsModels):
            with anyio.move_on_after(_CATALOGUE_S):  # A `/stop` that comes next waits behind this.
                return await plan.runtime.list_models(plan.setup)
    except ConfigError as error:
        log.write(logging.WARNING, f"the models cannot be listed: {error}", call.session.key)
    return ()


def _check_model(call: CommandCall, catalogue: Sequence[Model], words: list[str]) -> None:
    """A model that the host itself has configured need not be in the catalogue."""
    if not catalogue:
        return
    name, choices = words[0], call.session.journal.record.choices
    model = next((each for each in catalogue if each.name == name), None)
    profile = call.session.team.profile(choices.profile)
    if model is None and name not in (choices.model, profile.model, call.abilities.own_setup.model):
        known = ", ".join(each.name for each in catalogue if not each.hidden)
        raise ConfigError(f"there is no model {name!r:.60}; choose {known}")
    effort = choices.effort or profile.effort
    if len(words) > 1:
        effort = words[1]
    if model and model.efforts and effort and effort not in model.efforts:
        known = ", ".join(model.efforts)
        raise ConfigError(f"{name} has no effort {effort!r:.60}; name one of {known} after it")


# The worktree


async def _describe_worktree(session: Session) -> list[str]:
    """It raises nothing, since the commands that it adds to must work whatever git does."""
    if session.workspace.source is None:
        return []
    try:
        with anyio.fail_after(_GIT_WAIT_S):
            found = await session.workspace.position()
    except TimeoutError:
        return [f"Branch: not known, as git gave no answer in {_GIT_WAIT_S} s."]
    except ConfigError as error:
        return [encodable(f"Branch: not known, as {error}.")]
    if found.branch is None:
        return []
    line = f"Branch: {found.branch}, up to date with {found.base}."
    if found.behind:
        behind = f"{counted(found.behind, 'commit')} behind {found.base}"
        line = f"Branch: {found.branch}, {behind}. /sync brings it up to date."
    return [line, *section("Conflicts to resolve", found.conflicts), *_unpublished(session)]


def _unpublished(session: Session) -> list[str]:
    record = session.journal.record
    last = record.publication
    if last and last.state is PublishState.FAILED:
        return [f"Not published: the command failed for {last.commit[:10]}. /publish tries again."]
    if last and record.requesters:
        return ["Not published: the changes since the last /publish."]
    return []


async def _diff(call: CommandCall) -> str:
    try:
        with anyio.fail_after(_GIT_WAIT_S):
            changes = await call.session.workspace.changes()
    except TimeoutError:
        raise ConfigError(f"git gave no diff in {_GIT_WAIT_S} s") from None
    if changes is None or not changes.files:
        return "No changes."
    patch = Attachment(
        id=secrets.token_hex(8),
        name="changes.patch",
        media_type=PATCH_TYPE,
        size=len(changes.patch),
        routes=routes_of([call.message]),
    )
    call.session.journal.attach(patch, changes.patch)
    added = sum(file.added or 0 for file in changes.files)
    removed = sum(file.removed or 0 for file in changes.files)
    lines = section("Changed files", map(_describe_change, changes.files))
    lines.append(f"In all: +{added:,} -{removed:,}. The whole patch is in {patch.name}.")
    lines += section("In conflict with the base", changes.conflicts)
    return "\n".join(lines)


def _describe_change(file: "FileChange") -> str:
    name = file.path
    if file.old_path:
        name = f"{file.old_path} → {file.path}"
    if file.added is None:
        return f"{name} (binary)"
    return f"{name} +{file.added:,} -{file.removed:,}"


async def _undo(call: CommandCall) -> str:
    # A message that comes before the conversation is cut makes the undo refuse, so wait longer.
    return await start_undo(call.session, call.origin_of_work()).reply(_GIT_WAIT_S)


async def _sync(call: CommandCall) -> str:
    return await start_sync(call.session, call.origin_of_work()).reply(_JOB_WAIT_S)


async def _publish(call: CommandCall) -> str:
    job = start_publish(call.session, call.argument, call.origin_of_work(), call.message.id)
    return await job.reply(_JOB_WAIT_S)


# /help

_USAGE = {
    Command.STOP: "/stop [all]: end the run, and cancel what waits",
    Command.STATUS: "/status: show what runs and what waits",
    Command.USAGE: "/usage: show your tokens today",
    Command.NEW: "/new [TEXT]: start a fresh conversation",
    Command.PLAN: "/plan TEXT: get a plan, with no file changed",
    Command.APPROVE: "/approve [ID] [session]: allow a request once, or for this session",
    Command.DENY: "/deny [ID] [REASON]: refuse a request, and tell the agent why",
    Command.STEER: "/steer TEXT: steer the run now, whatever the mode",
    Command.CANCEL: "/cancel ID: withdraw a message that waits",
    Command.QUEUE: "/queue [MODE]: show or set what a message does to a run",
    Command.RESUME: "/resume: try a paused queue again",
    Command.GOAL: "/goal [TEXT]: show or set what the agent works toward",
    Command.REVIEW: "/review [TEXT]: review the changes",
    Command.COMPACT: "/compact: shorten the conversation's history",
    Command.MODEL: "/model [NAME [EFFORT]]: show or choose the model",
    Command.PROFILE: "/profile [NAME]: show or choose where and how the agent works",
    Command.DIFF: "/diff: show the session's changes",
    Command.UNDO: "/undo: take back the last run",
    Command.SYNC: "/sync: bring in the base branch",
    Command.PUBLISH: "/publish TITLE: hand the changes on as one commit",
    Command.HELP: "/help: show this list",
}


async def _help(call: CommandCall) -> str:
    lines = ["Write to the agent as you would to a colleague. You may also use:"]
    with anyio.move_on_after(_AUTHORIZE_TIMEOUT_S) as waiting:
        for command, usage in _USAGE.items():
            asked = Invocation(command, "")
            if _is_of_use(call, command) and await call.permissions.allow(
                call.session, call.message, asked
            ):
                lines.append(f"- {usage}")
    if waiting.cancelled_caught:
        lines.append("The other commands could not be checked in time.")
    if call.argument:
        lines.append("The rest of your message was not passed to the agent.")
    return "\n".join(lines)


def _is_of_use(call: CommandCall, command: Command) -> bool:
    """Whether the command can do anything in this session, for this role."""
    team, abilities = call.session.team, call.abilities
    role = team.roles.get(call.message.role)
    match command:
        case Command.GOAL:
            return abilities.has_goals
        case Command.PLAN | Command.MODEL:
            return command in abilities.takes
        case Command.APPROVE:
            return not team.roles or bool(role.approves)
        case Command.PROFILE:
            return bool(team.profiles) and role.profiles != ()
        case Command.DIFF | Command.UNDO | Command.SYNC | Command.PUBLISH:
            return call.session.journal.record.choices.profile in team.worktree_sources
    return True


_HANDLERS: Mapping[Command, Callable[[CommandCall], Awaitable[str]]] = {
    Command.QUEUE: _queue,
    Command.STEER: _steer,
    Command.PLAN: _plan,
    Command.HELP: _help,
    Command.STOP: _stop,
    Command.REVIEW: _review,
    Command.COMPACT: _compact,
    Command.NEW: _new,
    Command.STATUS: _status,
    Command.RESUME: _resume,
    Command.CANCEL: _cancel,
    Command.APPROVE: _approve,
    Command.DENY: _deny,
    Command.GOAL: _goal,
    Command.PROFILE: _profile,
    Command.MODEL: _model,
    Command.DIFF: _diff,
    Command.UNDO: _undo,
    Command.SYNC: _sync,
    Command.PUBLISH: _publish,
    Command.USAGE: _usage,
}
_WITHOUT_OPTIONS = (
    Command.USAGE,
    Command.STATUS,
    Command.RESUME,
    Command.COMPACT,
    Command.DIFF,
    Command.UNDO,
    Command.SYNC,
)
