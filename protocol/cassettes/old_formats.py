"""Lets a cassette of an earlier format answer requests that Midturn did not send back then.

Only the player knows about formats. A replay lets these requests and parameters pass where they
were not recorded. What was recorded must still be sent, unchanged, so nothing that carries a
message may ever be listed here.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from protocol.cassettes.compare import ABSENT, Difference
from protocol.cassettes.format import Cassette
from protocol.cassettes.frames import Frame, dig, drives_turn, text_at
from protocol.cassettes.steps import steps_of


@dataclass(frozen=True)
class Additions:
    params: Mapping[str, frozenset[str]] = field(default_factory=dict)
    """By method. A dotted name, such as `config.some_key`, is a member of a recorded param."""
    methods: frozenset[str] = frozenset()
    """A replay refuses these as a Codex that lacks them does, so Midturn must do without each."""
    repeats: frozenset[str] = frozenset()
    """Midturn sent these again although they had taken effect, so only the first must be sent."""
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
