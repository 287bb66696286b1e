"""What Codex says beside the items of a turn: warnings, retries, tokens and usage limits.

All of this outlives runs and connections, because much of it comes while no run listens: at
start-up, or while a thread is loaded. Codex's words are redacted before they are logged or passed
on, because they quote its configuration. The server's paths go to the log alone.
"""

import logging
import re
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta
from pathlib import PurePath
from typing import Any

import msgspec
from msgspec import Struct, field

from harness.events import Notice, Usage
from harness.runtimes.codex import names
from harness.runtimes.codex.bounded import remember
from harness.runtimes.codex.names import Ignored, Use
from harness.runtimes.codex.supervisor import Link
from protocol import Notification, ServerRequest, messages
from protocol.messages import Tokens, UsageUpdated

MAX_THREADS = 4096
"""Far more than a server keeps loaded. One that is loaded again repeats its total first."""
MAX_WARNINGS = 32
"""For each thread, and for the server."""

_FOR_THE_OPERATOR = (
    # Said at every turn with any model that is not OpenAI's, and the turn goes on.
    "Model metadata for ",
    # How the sandbox is installed. A command that fails for it says so itself.
    "bubblewrap",
    # It follows each `model/rerouted`, which has the true names of the models.
    "this request was routed to ",
)
_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")
_TIME = re.compile(
    r"[Tt]ry again at (?:(?P<month>\w{3}) (?P<day>\d\d?)\w\w, (?P<year>\d{4}) )?"
    r"(?P<hour>\d\d?):(?P<minute>\d\d) (?P<half>[AP]M)"
)
_WEB_ADDRESS = r"\b(?:https?|wss?)://\S+|\b(?:GET|POST|PUT|PATCH|DELETE) /\S+"
_FOLDER = r"""[^\s/\\:()`'"]+"""
_MAX_LOGGED = 256
_MAX_TEXT_CHARS = 1000

log = logging.getLogger("midturn.codex.news")


class CodexWarning(Struct, frozen=True):
    code: str | None
    """The notice's code, or `None` for what only the log is told."""
    text: str
    quotes_chat: bool = False
    """The text may hold a message or a command, which the log must not."""


class Notices:
    def __init__(self, redact: Callable[[str], str], folder: PurePath | None = None) -> None:
        """`folder` is where Codex works."""
        self.usage = UsageCounter()
        self._redact = redact
        self._folder = folder
        self._home: str | None = None
        self._listeners: dict[str, Callable[[Notice], None]] = {}
        self._pending = PendingWarnings()
        self._logged: OrderedDict[str, None] = OrderedDict()
        self._limits: Notification | None = None
        """It comes with every model call, so it is decoded only when a limit is hit."""
        self._link: Link | None = None

    def connected(self, link: Link) -> None:
        self._forget_lost_server()
        self._link, self._home = link, link.client.server.codex_home

    def for_chat(self, text: str, cwd: str | None = None) -> str:
        """Take secrets and the server's paths out of Codex's words about a thread in `cwd`."""
        folders = [PurePath(each) for each in (self._home, self._folder, cwd) if each]
        return without_paths(self._redact(text), folders)

    def hear_untyped(self, notification: Notification) -> None:
        use = names.NOTIFICATIONS.get(notification.method)
        if use is Use.LIMITS:
            self._limits = notification
        elif use is Use.NOTICE:
            self._hear_warning(notification)
        elif use is None:
            self._log_once(logging.INFO, f"ignored Codex's unknown {notification.method!r:.100}")

    @contextmanager
    def listening(self, thread: str, tell: Callable[[Notice], None]) -> Iterator[None]:
        """In this block, `tell` gets the warnings that concern the thread."""
        self._listeners[thread] = tell
        try:
            yield
        finally:
            del self._listeners[thread]

    def hear(self, event: messages.ThreadEvent) -> None:
        """Take an event of any thread, before its owner does."""
        if type(event) is messages.ItemCompleted:
            kind = str(event.raw.get("type"))
            if kind not in names.ITEMS:
                self._log_once(logging.INFO, f"ignored Codex's unknown item {kind!r:.100}")
        elif type(event) is messages.TurnStarted:
            self.usage.turn_started(event.thread_id)
            self._tell(event.thread_id)
        elif type(event) is messages.ErrorReported and event.will_retry:
            # The tracker tells it. The message only counts the tries, and the details say why.
            cause = event.error.additional_details or event.error.message
            event.error = messages.TurnError(self.for_chat(cause)[:_MAX_TEXT_CHARS])

    def is_handled(self, request: ServerRequest) -> bool:
        """If not, the log says why, and the request is to be refused."""
        use = names.REQUESTS.get(request.method, Ignored("Midturn does not know it"))
        if isinstance(use, Ignored):
            self._log_once(logging.WARNING, f"refused {request.method!r:.100}: {use.reason}")
        return use is Use.HANDLED

    def _hear_warning(self, notification: Notification) -> None:
        try:
            params = notification.params
            warning = read_warning(notification.method, params)
            if warning is None:
                return
            self._post(params.get("threadId"), warning)
        except (LookupError, TypeError, AttributeError, *messages.UNDECODABLE):
            self._log_once(logging.WARNING, f"Codex sent a malformed {notification.method}")

    def _post(self, thread: str | None, warning: CodexWarning) -> None:
        if warning.code is None:
            self._log_once(logging.INFO, f"Codex says: {warning.text}")
            return
        listening = [each for each in self._listeners if thread in (None, each)]
        has_paths = self.for_chat(warning.text) != self._redact(warning.text)
        if (has_paths or not listening) and not warning.quotes_chat:
            # The harness logs a notice, but without its paths, and only if a run comes to give it.
            self._log_once(logging.WARNING, f"Codex warns: {warning.text}")
        self._forget_lost_server()
        self._pending.add(thread, msgspec.structs.replace(warning, text=self._clean(warning.text)))
        for each in listening:
            self._tell(each)

    def _tell(self, thread: str) -> None:
        tell = self._listeners.get(thread)
        if tell is None:
            return
        for warning in self._pending.take(thread):
            assert warning.code
            tell(Notice(code=warning.code, text=self.for_chat(warning.text)))

    def reset_time(self, error: messages.TurnError) -> float | None:
        """When the usage limit that ended a turn is over, if Codex has said so."""
        if error.codex_error_info != "usageLimitExceeded":
            return None
        now, reset = time.time(), None
        if self._limits:
            try:
                reported = msgspec.json.decode(self._limits.raw, type=RateLimits)
                reset = reset_of_windows(reported, now)
            except messages.UNDECODABLE:
                self._log_once(logging.WARNING, f"Codex sent a malformed {self._limits.method}")
        # The text is in Codex's time zone, which is known only for a child of ours.
        if reset is None and self._link and self._link.client.connection.pid is not None:
            reset = reset_in_text(error.message, now)
        return reset

    def _forget_lost_server(self) -> None:
        """A new server may warn before it counts as connected."""
        if self._link and self._link.client.connection.failure:
            self._link = None
            self._pending.forget_server()

    def _clean(self, text: str) -> str:
        return self._redact(text)[:_MAX_TEXT_CHARS]

    def _log_once(self, level: int, line: str) -> None:
        key = line[:_MAX_TEXT_CHARS]
        if key not in self._logged:
            log.log(level, "%s", self._clean(line))
        remember(self._logged, key, None, _MAX_LOGGED)


# Warnings


def read_warning(method: str, params: dict[str, Any]) -> CodexWarning | None:
    """`None` if nothing is amiss. It trusts `params` to have the shape that the schema gives."""
    match method:
        case "warning":
            return _warning("codex_warning", params["message"])
        case "configWarning":
            return _warning("config_warning", _summary(params))
        case "deprecationNotice":
            return CodexWarning(None, _summary(params))
        case "windows/worldWritableWarning":
            paths = ", ".join(params["samplePaths"])
            return CodexWarning(
                None, f"The sandbox cannot protect folders that all may write: {paths}"
            )
        case "guardianWarning":
            return CodexWarning("approval_review", str(params["message"]), quotes_chat=True)
        case "hook/completed":
            return _hook(params["run"])
        case "mcpServer/startupStatus/updated" if params["status"] == "failed":
            text = f"The MCP server {params['name']} did not start, so its tools are missing."
            return CodexWarning("mcp_failed", f"{text} {params.get('error') or ''}".strip())
        case "model/rerouted":
            text = f"The provider sent a request for {params['fromModel']} to {params['toModel']}"
            return CodexWarning("model_rerouted", f"{text} ({params['reason']}).")
    return None


def without_paths(text: str, folders: Iterable[PurePath]) -> str:
    """Leave only the last name of each absolute path, as in `…/config.toml`.

    A space ends a path, except within one of `folders`.
    """
    known = {str(each) for folder in folders for each in (folder, *folder.parents)} - {"/", "."}
    starts = [*map(re.escape, sorted(known, key=len, reverse=True)), f"/{_FOLDER}", r"[A-Za-z]:"]
    path = rf"(?:(?<=://)|(?<![\w/.~…\]]))(?:{'|'.join(starts)})(?:[/\\]{_FOLDER})*[/\\](?!/)"
    return re.sub(f"({_WEB_ADDRESS})|{path}", lambda found: found[1] or "…/", text)


def _warning(code: str, text: str) -> CodexWarning:
    if any(sign in text for sign in _FOR_THE_OPERATOR):
        return CodexWarning(None, text)
    return CodexWarning(code, text)


def _summary(params: dict[str, Any]) -> str:
    return " ".join(filter(None, (params["summary"], params.get("details"))))


def _hook(run: dict[str, Any]) -> CodexWarning | None:
    """Feedback is for the model, as the guard's is. On a prompt, it says why that was refused."""
    kinds = {"warning", "stop", "error"}
    if run["eventName"] == "userPromptSubmit":
        kinds.add("feedback")
    said = " ".join(entry["text"] for entry in run["entries"] if entry["kind"] in kinds)
    if not said:
        return None
    return CodexWarning("hook", f"Codex's {run['eventName']} hook: {said}", quotes_chat=True)


class _ThreadWarnings(Struct):
    """By text, since Codex gives one warning both to the server's clients and to each thread."""

    waiting: OrderedDict[str, CodexWarning] = field(default_factory=OrderedDict)
    told: OrderedDict[str, None] = field(default_factory=OrderedDict)


class PendingWarnings:
    """Each thread is told each warning once: its own, and the server's."""

    def __init__(self) -> None:
        self._for_all: OrderedDict[str, CodexWarning] = OrderedDict()
        self._threads: OrderedDict[str, _ThreadWarnings] = OrderedDict()

    def add(self, thread: str | None, warning: CodexWarning) -> None:
        if thread is None:
            remember(self._for_all, warning.text, warning, MAX_WARNINGS)
        else:
            remember(self._of_thread(thread).waiting, warning.text, warning, MAX_WARNINGS)

    def forget_server(self) -> None:
        """The next server says again what still holds."""
        self._for_all.clear()

    def take(self, thread: str) -> list[CodexWarning]:
        if not self._for_all and thread not in self._threads:
            return []
        own = self._of_thread(thread)
        due = own.waiting | self._for_all
        own.waiting.clear()
        untold = [warning for text, warning in due.items() if text not in own.told]
        for text in due:
            remember(own.told, text, None, 2 * MAX_WARNINGS)
        return untold

    def _of_thread(self, thread: str) -> _ThreadWarnings:
        own = self._threads.get(thread) or _ThreadWarnings()
        remember(self._threads, thread, own, MAX_THREADS)
        return own


# Tokens


class UsageCounter:
    """Counts each token once. Give it every turn's start and every report, of all threads.

    Codex reports a thread's running `total`, and the `last` call's share. It repeats both on a
    resume, a compaction, a 429 and a call that a steer cut off, so what was spent is the growth of
    the total.
    """

    def __init__(self) -> None:
        self._totals: OrderedDict[str, Tokens | None] = OrderedDict()
        """`None` for a thread that has begun a turn, and has reported nothing yet."""
        self._models: OrderedDict[str, str] = OrderedDict()

    def uses_model(self, thread: str, model: str | None) -> None:
        """A report does not name its model."""
        if model:
            remember(self._models, thread, model, MAX_THREADS)

    def forget(self, thread: str) -> None:
        self._totals.pop(thread, None)

    def turn_started(self, thread: str) -> None:
        remember(self._totals, thread, self._totals.get(thread), MAX_THREADS)

    def count(self, report: UsageUpdated) -> Usage | None:
        """What the thread has spent since its last report, if anything."""
        thread, total = report.thread_id, report.token_usage.total
        known = thread in self._totals
        before = self._totals.get(thread)
        remember(self._totals, thread, total, MAX_THREADS)
        if not known:
            return None  # No turn has begun, so this is a resume's repeat of what was stored.
        # A subagent that is woken goes on from its stored total, with no repeat first.
        spent = report.token_usage.last
        if before is not None:
            spent = _growth(before, total)
        counts = (spent.input_tokens, spent.cached_input_tokens, spent.output_tokens)
        # A full context window sets the total back to nothing, and a crash to what was stored.
        if min(counts) < 0 or not any(counts):
            return None
        return Usage(
            input_tokens=spent.input_tokens,
            cached_input_tokens=spent.cached_input_tokens,
            output_tokens=spent.output_tokens,
            model=self._models.get(thread),
        )


def _growth(before: Tokens, after: Tokens) -> Tokens:
    return Tokens(
        after.input_tokens - before.input_tokens,
        after.cached_input_tokens - before.cached_input_tokens,
        after.output_tokens - before.output_tokens,
    )


# When a usage limit ends. The error has no field for it. Codex passes the provider's headers on in
# `account/rateLimits/updated`, just before the error, and words the time of the response's body
# into the error's text, to the minute and on its own clock.


class _Window(Struct, rename="camel"):
    used_percent: float = 0
    resets_at: float | None = None


class _Windows(Struct):
    primary: _Window | None = None
    secondary: _Window | None = None


class RateLimits(Struct, rename="camel"):
    rate_limits: _Windows


def reset_of_windows(limits: RateLimits, now: float) -> float | None:
    """The time by which every window that is used up has begun afresh."""
    windows = filter(None, (limits.rate_limits.primary, limits.rate_limits.secondary))
    resets = [window.resets_at for window in windows if window.used_percent >= 100]
    return max((reset for reset in resets if reset and reset > now), default=None)


def reset_in_text(message: str, now: float) -> float | None:
    """For a Codex in our time zone: the end of the minute that it names, unless that is past."""
    found = _TIME.search(message)
    if found is None:
        return None
    hour = int(found["hour"]) % 12
    if found["half"] == "PM":
        hour += 12
    try:
        day = datetime.fromtimestamp(now)
        if found["month"]:
            # Not `strptime`, whose names of months follow the host's locale.
            day = datetime(int(found["year"]), _MONTHS.index(found["month"]) + 1, int(found["day"]))
        named = day.replace(hour=hour, minute=int(found["minute"]), second=0, microsecond=0)
        reset = (named + timedelta(minutes=1)).timestamp()
    except (ValueError, OverflowError):
        return None
    if reset <= now:
        return None
    return reset
