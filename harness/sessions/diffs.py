"""Chooses which of a run's diffs become events, so that their sum grows as the edits do.

A runtime reports the run's whole diff after each edit, and all of those together grow with the
square of their number. So a large one is held back until it is worth its size, or is the last.
"""

from harness.events import DiffUpdated

_CHARS_AN_EDIT = 8 * 1024
"""What each change adds to the allowance. A diff within it is never held back."""
_TIMES_ITS_SIZE = 2
"""A diff is worth its size if those before it have gone over the allowance by no more than this."""


class Diffs:
    def __init__(self) -> None:
        self._latest: str | None = None
        self._held: DiffUpdated | None = None
        self._allowance = 0

    def offer(self, event: DiffUpdated) -> DiffUpdated | None:
        """Gives it back if it is to be published now."""
        if event.diff == self._latest:
            return None
        self._latest, self._held = event.diff, event
        self._allowance += _CHARS_AN_EDIT
        size = len(event.diff)
        if size <= _CHARS_AN_EDIT or -self._allowance <= _TIMES_ITS_SIZE * size:
            return self.release()
        return None

    def release(self) -> DiffUpdated | None:
        """The latest, unless that has been published."""
        held, self._held = self._held, None
        if held:
            self._allowance -= len(held.diff)
        return held
