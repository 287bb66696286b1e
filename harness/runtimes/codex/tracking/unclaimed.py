"""Keeps the frames of a thread's turns until a run follows them.

A turn can begin at any moment: for a goal, or for another client. Its run is made a moment later,
and must not miss what was said meanwhile. Our own turn is here too, until Codex has named it.
"""

from protocol import messages

_MAX_TURNS = 16
_MAX_FRAMES = 100_000


class _Turn:
    def __init__(self, turn_id: str) -> None:
        self.ids = {turn_id}
        """A review has two."""
        self.frames: list[messages.ThreadEvent] = []
        self.ended = False


class UnclaimedTurns:
    __slots__ = ("_turns",)

    def __init__(self) -> None:
        self._turns: list[_Turn] = []

    def __bool__(self) -> bool:
        return bool(self._turns)

    @property
    def running(self) -> bool:
        return bool(self._turns) and not self._turns[-1].ended

    def has(self, turn_id: object) -> bool:
        return any(turn_id in turn.ids for turn in self._turns)

    def is_running(self, turn_id: str) -> bool:
        return self.running and turn_id in self._turns[-1].ids

    def oldest(self) -> list[messages.ThreadEvent]:
        return list(self._turns[0].frames)

    def newest(self) -> list[messages.ThreadEvent]:
        return list(self._turns[-1].frames)

    def hear(self, event: messages.ThreadEvent) -> None:
        begun = begins_turn(event)
        if begun and not self.running:
            self._turns = [*self._turns, _Turn(begun)][-_MAX_TURNS:]
        if not self.running:
            return
        turn = self._turns[-1]
        if begun:
            turn.ids.add(begun)
        turn.ended = isinstance(event, messages.TurnCompleted)
        if turn.ended or len(turn.frames) < _MAX_FRAMES:
            turn.frames.append(event)

    def claim(self, turn_id: str) -> None:
        """A run follows this turn. Any before it are over, and too old to be told now."""
        while self._turns:
            if turn_id in self._turns.pop(0).ids:
                return

    def drop_ended(self) -> None:
        while self._turns and self._turns[0].ended:
            self._turns.pop(0)

    def clear(self) -> None:
        self._turns.clear()


def begins_turn(event: messages.ThreadEvent) -> str | None:
    """The id of the turn that this frame begins, if it begins one."""
    if isinstance(event, messages.TurnStarted):
        return event.turn.id
    if isinstance(event, messages.ItemStarted) and event.raw.get("type") == "enteredReviewMode":
        return event.turn_id
    return None
