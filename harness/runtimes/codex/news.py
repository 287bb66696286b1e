"""What Codex says beside the items of a turn: warnings, retries, tokens and limits.

Invariants:

- It outlives runs and connections, because much of this comes while no run listens: at start-up,
  or while a thread is loaded.
- All that it remembers has a bound.
- Codex's words are redacted before they are logged or passed on, because they quote its config.
"""

import logging
import time
from collections import OrderedDict
from collections.abc import Callable, Mapping

import msgspec

from harness.events import Notice, Usage
from harness.runtimes.codex.driver import TurnDriver
from harness.runtimes.codex.server import Link
from harness.runtimes.codex.tracking import decisions, limits, notices
from harness.runtimes.codex.tracking.decisions import Ignored, Use
from harness.runtimes.codex.tracking.recent import remember
from harness.runtimes.codex.tracking.usage import UsageCounter
from protocol import Notification, ServerRequest, messages

_MAX_LOGGED = 256
_MAX_TEXT_CHARS = 1000

log = logging.getLogger("midturn.codex.news")


class News:
    def __init__(self, turns: Mapping[str, TurnDriver], redact: Callable[[str], str]) -> None:
        """`turns` is a live view, by thread."""
        self._turns = turns
        self._redact = redact
        self.usage = UsageCounter()
        self._board = notices.Noticeboard()
        self._logged: OrderedDict[str, None] = OrderedDict()
        self._limits: Notification | None = None
        """It comes with every model call, so it is decoded only when a limit is hit."""
        self._link: Link | None = None

    def connected(self, link: Link) -> None:
        self._forget_lost_server()
        self._link = link

    def hear_untyped(self, notification: Notification) -> None:
        use = decisions.NOTIFICATIONS.get(notification.method)
        if use is Use.LIMITS:
            self._limits = notification
        elif use is Use.NOTICE:
            self._hear_warning(notification)
        elif use is None:
            self._log_once(logging.INFO, f"ignored Codex's unknown {notification.method!r:.100}")

    def spent(self, report: messages.UsageUpdated) -> Usage | None:
        return self.usage.count(report)

    def hear(self, event: messages.ThreadEvent, turn: TurnDriver | None) -> None:
        """Take an event of any thread, before the `turn` that it belongs to does."""
        if type(event) is messages.ItemCompleted:
            kind = str(event.raw.get("type"))
            if kind not in decisions.ITEMS:
                self._log_once(logging.INFO, f"ignored Codex's unknown item {kind!r:.100}")
        elif type(event) is messages.TurnStarted:
            self.usage.turn_started(event.thread_id)
            self._tell(event.thread_id)
        elif type(event) is messages.TurnCompleted:
            if turn and event.turn.error:
                turn.resume_at = self._reset_time(event.turn.error)
        elif type(event) is messages.ErrorReported and event.will_retry:
            # The tracker tells it. The message only counts the tries, and the details say why.
            cause = event.error.additional_details or event.error.message
            event.error = messages.TurnError(self._clean(cause))

    def is_handled(self, request: ServerRequest) -> bool:
        """If not, the log says why, and the request is to be refused."""
        use = decisions.REQUESTS.get(request.method, Ignored("Midturn does not know it"))
        if isinstance(use, Ignored):
            self._log_once(logging.WARNING, f"refused {request.method!r:.100}: {use.reason}")
        return use is Use.HANDLED

    def _hear_warning(self, notification: Notification) -> None:
        try:
            params = notification.params
            caution = notices.word(notification.method, params)
            if caution is None:
                return
            self._post(params.get("threadId"), caution)
        except (LookupError, TypeError, AttributeError, *messages.UNDECODABLE):
            self._log_once(logging.WARNING, f"Codex sent a malformed {notification.method}")

    def _post(self, thread: str | None, caution: notices.Caution) -> None:
        if caution.code is None:
            self._log_once(logging.INFO, f"Codex says: {caution.text}")
            return
        listening = [each for each in self._turns if thread in (None, each)]
        if not listening and not caution.quotes_chat:
            # The harness logs a notice, but no run may ever come to give this one.
            self._log_once(logging.WARNING, f"Codex warns: {caution.text}")
        self._forget_lost_server()
        self._board.post(thread, msgspec.structs.replace(caution, text=self._clean(caution.text)))
        for each in listening:
            self._tell(each)

    def _tell(self, thread: str) -> None:
        turn = self._turns.get(thread)
        if turn is None:
            return
        for caution in self._board.take(thread):
            assert caution.code
            turn.run.emit(Notice(code=caution.code, text=caution.text))

    def _reset_time(self, error: messages.TurnError) -> float | None:
        if error.codex_error_info != "usageLimitExceeded":
            return None
        now, reset = time.time(), None
        if self._limits:
            try:
                reported = msgspec.json.decode(self._limits.raw, type=limits.RateLimits)
                reset = limits.reset_of_windows(reported, now)
            except messages.UNDECODABLE:
                self._log_once(logging.WARNING, f"Codex sent a malformed {self._limits.method}")
        # The text is in Codex's time zone, which is known only for a child of ours.
        if reset is None and self._link and self._link.client.connection.pid is not None:
            reset = limits.reset_in_text(error.message, now)
        return reset

    def _forget_lost_server(self) -> None:
        """A new server may warn before it counts as connected."""
        if self._link and self._link.client.connection.failure:
            self._link = None
            self._board.forget_server()

    def _clean(self, text: str) -> str:
        return self._redact(text)[:_MAX_TEXT_CHARS]

    def _log_once(self, level: int, line: str) -> None:
        key = line[:_MAX_TEXT_CHARS]
        if key not in self._logged:
            log.log(level, "%s", self._clean(line))
        remember(self._logged, key, None, _MAX_LOGGED)
