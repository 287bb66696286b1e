"""Lets a cassette of an earlier format answer requests that Midturn did not send back then.

Only the player knows about formats. A replay lets these requests and parameters pass where they
were not recorded. What was recorded must still be sent, unchanged, so nothing that carries a
message may ever be listed here.

Format 2 is also from before Midturn did some things with Pi and ACP agents. `translated` makes a
recording of theirs give today's code no occasion for those, so that it replays as it was recorded.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from protocol.cassettes.compare import ABSENT, Difference
from protocol.cassettes.format import Cassette
from protocol.cassettes.frames import (
    PROCESS_EXITED,
    PROCESS_START,
    Frame,
    dig,
    drives_turn,
    text_at,
    thread_of,
)
from protocol.cassettes.limits import profile_in
from protocol.cassettes.steps import Step, steps_of


@dataclass(frozen=True)
class Additions:
    params: Mapping[str, frozenset[str]] = field(default_factory=dict)
    """By method. A dotted name, such as `config.some_key`, is a member of a recorded param."""
    methods: frozenset[str] = frozenset()
    """A replay refuses these as a Codex that lacks them does, so Midturn must do without each."""
    repeats: frozenset[str] = frozenset()
    """Midturn sent these again although they had taken effect, so only the first must be sent."""
    unanswered_stays: bool = False
    """Midturn took no unanswered message out of the history, so a replay has none to take out."""
    ephemeral_threads: bool = False
    """Whether `ephemeral_thread` answers a `thread/start` that only asks for today's settings."""

    def excuses(self, method: str, difference: Difference) -> bool:
        added = {f"params.{name}" for name in self.params.get(method, ())}
        return difference.expected is ABSENT and difference.field in added


_SETTINGS = frozenset(
    {
        "approvalPolicy",
        "approvalsReviewer",
        "config",
        "cwd",
        "effort",
        "model",
        "modelProvider",
        "permissions",
        "runtimeWorkspaceRoots",
        "sandbox",
        "sandboxPolicy",
        "serviceTier",
    }
)

ADDED_SINCE = {
    1: Additions(
        params={"thread/start": _SETTINGS, "thread/resume": _SETTINGS, "turn/start": _SETTINGS},
        methods=frozenset(
            {
                "account/read",
                "config/read",
                "skills/list",
                "thread/backgroundTerminals/list",
                "thread/goal/get",
                "thread/goal/set",
                "thread/items/list",
                "thread/list",
                "thread/read",
                "thread/revert",
                "thread/turns/list",
                "thread/unsubscribe",
            }
        ),
        ephemeral_threads=True,
        unanswered_stays=True,
    ),
    2: Additions(
        methods=frozenset(
            {
                "authenticate",
                "skills/list",
                "thread/backgroundTerminals/clean",
                "thread/backgroundTerminals/list",
                # If this is refused, Midturn asks for whole turns, as was recorded.
                "thread/items/list",
                "thread/list",
                "thread/read",
            }
        ),
        repeats=frozenset({"thread/goal/set", "thread/list"}),
        unanswered_stays=True,
    ),
    3: Additions(),
}
"""By the format's version."""


def repeated_lines(cassette: Cassette) -> frozenset[int]:
    """The lines of the requests that only repeat the last of their method, with their replies."""
    methods = ADDED_SINCE[cassette.header.cassette].repeats
    last_params: dict[tuple[int, str], object] = {}
    lines = set()
    for step in steps_of(cassette):
        key = step.entry.connection, step.method
        if step.request and step.request.line in lines:
            lines.add(step.line)
        elif step.from_client and step.method in methods:
            if last_params.get(key) == step.frame.get("params") and not drives_turn(step.frame):
                lines.add(step.line)
            last_params[key] = step.frame.get("params")
    return frozenset(lines)


def with_todays_error_code(frame: Frame) -> Frame:
    """Codex 0.154 and older gave a refused login no code of its own."""
    error = dig(frame, "params", "turn", "error")
    is_refused = (text_at(error, "message") or "").startswith("unexpected status 401 ")
    if is_refused and error.get("codexErrorInfo") in (None, "other"):
        error["codexErrorInfo"] = "unauthorized"
    return frame


def ephemeral_thread(cassette: Cassette, connection: int, request: Frame) -> Frame | None:
    """The result for an unrecorded `thread/start` of an ephemeral thread, if the format allows one.

    Midturn starts such a thread to learn which settings Codex gives today, and then expects them
    of each thread that it resumes. So the result repeats the settings of a recorded reply: of this
    connection's first resume, or of whatever else loaded a thread.
    """
    is_ephemeral = request.get("method") == "thread/start" and dig(request, "params", "ephemeral")
    if not (is_ephemeral and ADDED_SINCE[cassette.header.cassette].ephemeral_threads):
        return None
    replies = [
        step
        for step in steps_of(cassette)
        if step.method in ("thread/start", "thread/resume") and dig(step.frame, "result", "thread")
    ]
    if not replies:
        return None
    nearest = min(
        replies,
        key=lambda step: (step.entry.connection != connection, step.method != "thread/resume"),
    )
    return {**nearest.frame["result"], "thread": {"id": "ephemeral", "ephemeral": True}}


# Loading a thread, before there were limits on what a run can read

_PERMISSIONS = ("sandbox", "permissions")
_OWN_TOOL = "send_file"
_TEMPORARY_FOLDERS = ("exclude_slash_tmp", "exclude_tmpdir_env_var")


def as_loaded_then(sent: Frame, recorded: Frame, version: int) -> Frame:
    """Return a start, resume or fork in the terms of a recorded one that has no profile of ours.

    A sandbox that was asked for by name must still be the recorded one. Format 3 has such loads
    too, from a machine on which Codex gave the thread no sandbox.
    """
    if profile_in(recorded):
        return sent
    params, then, profile = dict(sent["params"]), recorded["params"], profile_in(sent)
    if profile:
        del params["permissions"]
        if profile.sandbox:
            params["sandbox"] = profile.sandbox
    names_none = not any(key in params for key in _PERMISSIONS)
    if names_none and sent.get("method") != "thread/start" and (profile or version < 3):
        # A resume or a fork used to repeat whatever was in force.
        params |= {key: then[key] for key in _PERMISSIONS if key in then}
    if version < 3:
        params = _with_closed_temporary_folders(_without_own_tool(params, then), then)
    return sent | {"params": params}


def _without_own_tool(params: Frame, then: Frame) -> Frame:
    """Midturn had no tool of its own, but a host may have had one of that name."""
    tools, recorded = params.get("dynamicTools"), then.get("dynamicTools", [])
    if not (isinstance(tools, list) and isinstance(recorded, list)):
        return params
    if any(text_at(tool, "name") == _OWN_TOOL for tool in recorded):
        return params
    params = params | {"dynamicTools": [t for t in tools if text_at(t, "name") != _OWN_TOOL]}
    if not params["dynamicTools"] and "dynamicTools" not in then:
        del params["dynamicTools"]
    return params


def _with_closed_temporary_folders(params: Frame, then: Frame) -> Frame:
    """That was how Midturn protected worktrees which lay in one."""
    table = "sandbox_workspace_write"
    closed = {key: True for key in _TEMPORARY_FOLDERS if dig(then, "config", table, key) is True}
    if not closed:
        return params
    config = params.get("config") or {}
    return params | {"config": config | {table: config.get(table, {}) | closed}}


_SEARCH_PAGE_TURNS = 3
"""Only Midturn's search for unanswered messages asks for pages of this size."""


def nothing_unanswered(cassette: Cassette, request: Frame) -> Frame | None:
    """The result for a search of Codex's history, if the format is from before there was one.

    Midturn then finds nothing to take out of the history, and goes on as it was recorded.
    """
    is_listing = request.get("method") == "thread/turns/list"
    is_search = is_listing and dig(request, "params", "limit") == _SEARCH_PAGE_TURNS
    if is_search and ADDED_SINCE[cassette.header.cassette].unanswered_stays:
        return {"data": [], "nextCursor": None}
    return None


# Pi and ACP agents in format 2

SAME_PROCESS = "sameProcess"
"""Marks a refusal after which the recording goes on in the process that refused. If the refusal is
for a login, Midturn now starts another process, which has to stand for that one."""

_OPENS_CONVERSATION = ("session/new", "session/load", "new_session", "switch_session", "set_model")
_HEARD_UNTIL_REPLY = ("session/prompt", "session/load", "compact")
_PI_PROMPT = "prompt"


def translated(cassette: Cassette) -> Cassette:
    """Return what the player is to play. This changes frames of `cassette` in place."""
    if cassette.header.cassette != 2:
        return cassette
    sessions: dict[tuple[int, str | None], list[Step]] = defaultdict(list)
    for step in steps_of(cassette):
        sessions[step.entry.connection, thread_of((step.request or step).frame)].append(step)
    ignored: set[int] = set()
    for steps in sessions.values():
        if steps[0].method == PROCESS_START:  # Codex's threads have no processes.
            _hide_session_resume(steps)
            _mark_refusals(steps)
            ignored.update(_lines_between_turns(steps))
    entries = {line: entry for line, entry in cassette.entries.items() if line not in ignored}
    return Cassette(cassette.header, entries)


def _hide_session_resume(steps: Sequence[Step]) -> None:
    """Midturn never used it, and so began a new conversation unless the agent could load one."""
    for step in steps:
        offered = dig(step.frame, "result", "agentCapabilities", "sessionCapabilities")
        if step.method == "initialize" and isinstance(offered, dict):
            offered.pop("resume", None)


def _mark_refusals(steps: Sequence[Step]) -> None:
    refusal = None
    for step in steps:
        if step.method == PROCESS_START:
            refusal = None
        elif step.method in _OPENS_CONVERSATION and "error" in step.frame:
            refusal = step.frame
        elif step.method in _OPENS_CONVERSATION and refusal:
            refusal[SAME_PROCESS] = True


def _lines_between_turns(steps: Sequence[Step]) -> Iterator[int]:
    """What the agent sent while Midturn did not listen, with our refusals of its requests."""
    is_heard = False
    ignored: set[Step] = set()
    for step in steps:
        is_unasked = not step.from_client and "method" in step.frame
        if step.request in ignored or (is_unasked and not is_heard and not _is_always_heard(step)):
            ignored.add(step)
            yield step.line
        elif step.from_client and step.method in (*_HEARD_UNTIL_REPLY, _PI_PROMPT):
            is_heard = True
        elif _ends_hearing(step):
            is_heard = False


def _is_always_heard(step: Step) -> bool:
    commands = dig(step.frame, "params", "update", "availableCommands")
    return step.method == PROCESS_EXITED or commands is not None


def _ends_hearing(step: Step) -> bool:
    if step.method == _PI_PROMPT:
        # Pi answers a prompt before the turn, unless there will be none.
        return "error" in step.frame or dig(step.frame, "result", "disposition") == "handled"
    return step.method in (*_HEARD_UNTIL_REPLY, "agent_settled", PROCESS_START)
