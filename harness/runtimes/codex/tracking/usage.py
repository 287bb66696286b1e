"""Counts each token once.

Codex reports a thread's running `total`, and the `last` call's share. It repeats both on a resume,
a compaction, a 429 and a call that a steer cut off, so what was spent is the growth of the total.
"""

from collections import OrderedDict

from harness.events import Usage
from harness.runtimes.codex.tracking.recent import remember
from protocol.messages import Tokens, UsageUpdated

MAX_THREADS = 4096
"""Far more than a server keeps loaded. One that is loaded again repeats its total first."""


class UsageCounter:
    """Give it every turn's start and every report, of all threads and on all connections."""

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
