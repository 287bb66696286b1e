"""Follows one run's turn, through one connection after another. Frames go in, and facts come out.

- A frame is reported only once its turn is known to be ours, because a thread also carries other
  clients' turns and the late commands of earlier ones. Until then the frame waits, in order.
- Our turn is named by the reply to its start, or by the echo of its opening message, never by
  `turn/started`, which may be a stranger's. A compaction has neither, and must trust it. An
  `agent` run is there for whichever turn begins.
- The first outcome on a connection stands, so that a run's last message is closed once.
- A step of ours that `TRANSITIONS` does not list is a bug, and raises. What Codex sends is never
  illegal: it may repeat itself or come late, so a sign that is not listed changes nothing.

This module is pure: it has no I/O and no clock.
"""

import json
from collections import deque
from collections.abc import Collection, Iterable, Sequence
from enum import Enum, auto
from typing import Any

from harness.queue.facts import Entered, Marked, Missing, Seen, Steerable
from harness.queue.model import Delivery, End, Ending, RunKind
from harness.runtimes.codex.family.items import Deliveries, ItemReader, is_output
from harness.runtimes.codex.names import ERRORS, ONE_PROVIDER
from harness.runtimes.codex.records import after_turn
from harness.runtimes.codex.stored_turns import History, StoredItem
from protocol import errors, messages

PROMPTED_BY_CODEX = (RunKind.REVIEW, RunKind.COMPACT)
"""Codex writes the prompt of these runs itself, so their turns carry no delivery's id."""

_UNNAMED_BY_ECHO = (*PROMPTED_BY_CODEX, RunKind.RECOVER)
"""A recovery cannot tell whether its deliveries are messages, a review or a compaction."""
_MAX_EARLY_EVENTS = 100_000
_MIN_UNQUOTED_CHARS = 8
"""A shorter message may be a word of the error's own, unless it stands in quotes."""


class TurnState(Enum):
    DETACHED = auto()
    """No connection is heard."""
    LISTENING = auto()
    """The thread is heard, but none of its turns is known to be ours."""
    DUE = auto()
    """The run wants a turn, and Codex has not been asked for it, or was too busy to take it."""
    STARTING = auto()
    """We have asked for a turn, and do not know its id yet."""
    NAMED = auto()
    """Codex has accepted the turn. It has not begun, so a steer would be refused."""
    BEGUN = auto()
    """It takes steers. Its opening message may not be stored yet."""
    RUNNING = auto()
    PICKED_UP = auto()
    """It was found running after a lost connection or a restart of the host."""
    PICKED_UP_SILENT = auto()
    """The same, without any output of the model yet: it may be someone else's compaction."""
    ENDED = auto()
    """Its ending is known. Its commands may still be running."""
    IN_DOUBT = auto()
    """This connection will not tell how it ends. The stored history will."""


class Step(Enum):
    """What we do, or conclude."""

    ATTACH = auto()
    DETACH = auto()
    WANT = auto()
    START = auto()
    NAME = auto()
    FIND_RUNNING = auto()
    FIND_SILENT = auto()
    END = auto()
    DOUBT = auto()


class Sign(Enum):
    """What a frame shows about the turn."""

    BEGAN = auto()
    STORED_ITEM = auto()
    STORED_OUTPUT = auto()


class IllegalStep(Exception):
    """The tracker was driven in an order that cannot happen."""


_WAYS_OUT = {
    Step.END: TurnState.ENDED,
    Step.DOUBT: TurnState.IN_DOUBT,
    Step.DETACH: TurnState.DETACHED,
}

TRANSITIONS: dict[TurnState, dict[Step, TurnState]] = {
    TurnState.DETACHED: {Step.ATTACH: TurnState.LISTENING, Step.END: TurnState.ENDED},
    TurnState.LISTENING: {
        Step.WANT: TurnState.DUE,
        Step.FIND_RUNNING: TurnState.PICKED_UP,
        Step.FIND_SILENT: TurnState.PICKED_UP_SILENT,
        Step.END: TurnState.ENDED,
        Step.DETACH: TurnState.DETACHED,
    },
    TurnState.DUE: {Step.START: TurnState.STARTING, **_WAYS_OUT},
    TurnState.STARTING: {Step.NAME: TurnState.NAMED, Step.WANT: TurnState.DUE, **_WAYS_OUT},
    TurnState.NAMED: _WAYS_OUT,
    TurnState.BEGUN: _WAYS_OUT,
    TurnState.RUNNING: _WAYS_OUT,
    TurnState.PICKED_UP: _WAYS_OUT,
    TurnState.PICKED_UP_SILENT: _WAYS_OUT,
    # An ending and a closed connection race each other. Whichever came first stands.
    TurnState.ENDED: {
        Step.END: TurnState.ENDED,
        Step.DOUBT: TurnState.ENDED,
        Step.DETACH: TurnState.DETACHED,
    },
    TurnState.IN_DOUBT: {
        Step.END: TurnState.IN_DOUBT,
        Step.DOUBT: TurnState.IN_DOUBT,
        Step.DETACH: TurnState.DETACHED,
    },
}

SIGN_TRANSITIONS: dict[tuple[TurnState, Sign], TurnState] = {
    (TurnState.NAMED, Sign.BEGAN): TurnState.BEGUN,
    (TurnState.NAMED, Sign.STORED_ITEM): TurnState.RUNNING,
    (TurnState.NAMED, Sign.STORED_OUTPUT): TurnState.RUNNING,
    (TurnState.BEGUN, Sign.STORED_ITEM): TurnState.RUNNING,
    (TurnState.BEGUN, Sign.STORED_OUTPUT): TurnState.RUNNING,
    (TurnState.PICKED_UP_SILENT, Sign.STORED_OUTPUT): TurnState.PICKED_UP,
}

_PICKED_UP = (TurnState.PICKED_UP, TurnState.PICKED_UP_SILENT)
_PAST_ITS_OPENING = (TurnState.RUNNING, *_PICKED_UP)
_STEERABLE = (TurnState.BEGUN, *_PAST_ITS_OPENING)
_UNDER_WAY = (TurnState.STARTING, TurnState.NAMED, *_STEERABLE)


class TurnTracker:
    """The facts pile up in `items`, from which the caller takes them after each input."""

    def __init__(
        self, kind: RunKind, opening: Delivery | None, pending: Iterable[str] = ()
    ) -> None:
        self.kind = kind
        self.state = TurnState.DETACHED
        self.outcome: Ending | Exception | None = None
        """The ending when `ENDED`, and the cause when `IN_DOUBT`."""
        self.error: messages.TurnError | None = None
        """Codex's own account of why the turn failed."""
        self.id: str | None = None
        """The id that our turn's events carry, once this connection knows it."""
        self.last_id: str | None = None
        """The same, from whichever connection knew it last."""
        self.started_id: str | None = None
        """The id in `turn/started`. For a review it is another, which only an interrupt takes."""
        self.steers: set[str] = set()
        self.unsent_steer: str | None = None
        self._opening = opening
        self._opening_id: str | None = None
        if opening:
            self._opening_id = opening.id
        self.items = ItemReader(kind, self._opening_id, pending)
        if opening and kind is RunKind.TURN:
            self.items.unechoed[opening.id] = _texts(opening)
        self._early: deque[messages.ThreadEvent] = deque(maxlen=_MAX_EARLY_EVENTS)
        self._has_offered_steering = False
        self._has_marked = False
        self._found_interrupted = False
        """A turn of ours was interrupted on a server that lives on, and so do its commands."""

    @property
    def is_under_way(self) -> bool:
        """Codex has been asked for the turn, and it has not ended."""
        return self.state in _UNDER_WAY

    @property
    def is_following(self) -> bool:
        """The turn is known, and is going."""
        return self.id is not None and self.outcome is None

    @property
    def is_picked_up(self) -> bool:
        return self.state in _PICKED_UP

    @property
    def ending(self) -> Ending | None:
        if isinstance(self.outcome, Ending):
            return self.outcome
        return None

    @property
    def was_stopped(self) -> bool:
        """The turn is over, and the commands that it started must not go on."""
        if self.ending is None:
            return False
        is_interrupted = self._found_interrupted or self.ending.status is End.INTERRUPTED
        return is_interrupted or self.items.stopping

    @property
    def is_safe_to_interrupt(self) -> bool:
        """Interrupted before its echo, the opening message may or may not be in the history."""
        if self.started_id is None:
            return False
        has_no_echo = self._opening is None or self.kind is RunKind.COMPACT
        return has_no_echo or self.state in _PAST_ITS_OPENING

    # Connections and frames

    def attach(self) -> None:
        self._step(Step.ATTACH)

    def detach(self) -> None:
        """Drop whatever the connection left undecided."""
        self._step(Step.DETACH)
        self.id = self.outcome = None
        self._early.clear()
        self.items.half_echoed.clear()

    def takes_text(self, event: messages.TextDelta) -> bool:
        """A short cut for the commonest frame. If true, the caller publishes the delta itself."""
        if event.turn_id != self.id:
            return False
        self.items.streamed.append(event.delta)
        return True

    def hear(self, event: messages.ThreadEvent) -> None:
        if isinstance(event, messages.TurnStarted):
            self._hear_start(event.turn)
        elif self.id is None:
            self._hear_early(event)
        elif self.kind is RunKind.AGENT and begins_turn(event) and self.outcome is None:
            # Another client's review. Its items and its end do not have the id of its start.
            self._take_id(begins_turn(event) or self.id)
        elif isinstance(event, messages.TurnCompleted):
            self._hear_end(event.turn)
        # An earlier turn's commands complete under that turn's id, at any time.
        elif getattr(event, "turn_id", None) == self.id:
            self.items.hear(event)
            if isinstance(event, messages.ItemCompleted):
                self._note(Sign.STORED_ITEM)
                if is_output(event.item):
                    self._note(Sign.STORED_OUTPUT)

    def _hear_start(self, turn: messages.Turn) -> None:
        if self.outcome is not None:
            return  # This is the thread's next turn.
        self.started_id = turn.id
        if self.state is TurnState.STARTING and self.kind in (RunKind.COMPACT, RunKind.AGENT):
            self._name(turn.id)
        else:
            self._note(Sign.BEGAN)

    def _hear_early(self, event: messages.ThreadEvent) -> None:
        self._early.append(event)
        if self.state is not TurnState.STARTING or not isinstance(event, messages.ItemCompleted):
            return
        # The echo names the turn even if the reply to `turn/start` is lost.
        if self._opening_id and event.item.client_id == self._opening_id:
            self._name(event.turn_id)

    def _hear_end(self, turn: messages.Turn) -> None:
        if turn.id == self.id or self.kind is RunKind.AGENT:
            ending = ending_of(turn)
            if self.state is TurnState.PICKED_UP_SILENT and ending.status is End.COMPLETED:
                ending = Ending(End.LOST, "its turn was cut short")
            if self.items.is_unproven and ending.status is End.COMPLETED:
                self.items.finish(completed=True)  # Its last message is a reply, to no message.
                ending = Ending(End.LOST, "its turn was not found again")
            # An interrupt can cut an echo in two.
            self.items.facts += map(Entered, sorted(self.items.half_echoed))
            self.error = self.error or turn.error
            self.end(ending)
        elif self.is_picked_up:
            self.end(Ending(End.LOST, "the review could not be followed to its end"))

    # Starting and steering

    def want(self) -> None:
        self._step(Step.WANT)

    def start(self) -> None:
        self._step(Step.START)

    def start_accepted(self, turn_id: str) -> None:
        if self.state is TurnState.STARTING:
            self._name(turn_id)

    def start_failed(self, error: errors.CodexError) -> None:
        if self.state is not TurnState.STARTING:
            return
        if isinstance(error, errors.NotSteerable | errors.Overloaded):
            self.want()  # The request was not taken, so it may be made again.
        elif refusal := _refused_start(error, self._opening):
            self.end(refusal)
        else:
            self.doubt(error)

    def queue_steer(self, delivery: Delivery) -> None:
        self.unsent_steer = delivery.id
        self.steers.add(delivery.id)
        self.items.deliveries.add(delivery.id)

    def send_steer(self, delivery: Delivery) -> None:
        """If the turn has an outcome by now, the caller refuses the steer instead."""
        self.unsent_steer = None
        if self.outcome is None:
            self.items.unechoed[delivery.id] = _texts(delivery)

    # Ending

    def end(self, ending: Ending) -> None:
        self._step(Step.END)
        if self.outcome is not None:
            return
        self.outcome = ending
        completed = ending.status is End.COMPLETED
        if completed and self.kind in PROMPTED_BY_CODEX:
            self.items.facts.append(Seen())
        self.items.finish(completed=completed)

    def doubt(self, cause: Exception) -> None:
        self._step(Step.DOUBT)
        if self.outcome is None:
            self.outcome = cause

    # Catching up, on a new connection

    def find_earlier(self, history: History, newest: str | None) -> None:
        """Before a goal is started: all turns up to the `newest` are over, and none is ours."""
        self.items.replay(history, Deliveries(()), None, failed=False)
        self.items.bookmark = after_turn(newest)

    def may_own(self, running: messages.Turn, history: History, pending: Collection[str]) -> bool:
        """False if the running turn is surely a later one: the goal's next, or another client's."""
        items = history.items
        if self.items.stopping:
            return True  # It has to be ended, whoever began it.
        if self.last_id and self.kind is RunKind.REVIEW:
            return not any(item.type == "exitedReviewMode" for _, item in items)
        if self.last_id:
            return running.id == self.last_id
        if self.kind in PROMPTED_BY_CODEX:
            return running.id not in _strangers(items, pending)
        found = {item.client_id: index for index, (_, item) in enumerate(items)}
        positions = [found[id] for id in pending if id in found]
        if not positions or items[max(positions)].turn.id == running.id:
            return True
        if self._opening_id:
            return self._opening_id not in found
        # It may be the continuation for a message that has entered, and has had no answer.
        since = (item for turn, item in items[max(positions) :] if turn.id != running.id)
        if any(item.type == "agentMessage" for item in since):
            return False
        return len(positions) < len(pending) or running.id not in _strangers(items, pending)

    def frames_since_attach(self, history: History) -> list[messages.ThreadEvent]:
        """Those that `history` does not have."""
        self._drop_repeats(history.items)
        return list(self._early)

    def find_running(
        self, running: messages.Turn, history: History, deliveries: Deliveries
    ) -> None:
        turn_id, items = running.id, history.items
        if self.kind is RunKind.REVIEW and self.last_id:
            # The id that a review's events carry is not the one that Codex lists as running.
            turn_id = self.last_id
        has_spoken = any(turn.id == turn_id and is_output(item) for turn, item in items)
        if has_spoken or self.kind in PROMPTED_BY_CODEX:
            self._step(Step.FIND_RUNNING)
        else:
            self._step(Step.FIND_SILENT)
        self._doubt_ownership(deliveries.pending)
        self._look_for_interrupt(items, deliveries.pending)
        self.items.replay(history, deliveries, turn_id, failed=False)
        self._drop_repeats(items)
        self.started_id = running.id
        self._follow(turn_id)

    def find_ended(
        self, history: History, deliveries: Deliveries, unnamed: str | None, reason: str
    ) -> None:
        """`unnamed` is the newest turn, if that may be one of ours that carries no delivery's id.

        `reason` says why the turn went unheard, and stands if it was cut short.
        """
        items = history.items
        ours = self._own_turn(items, deliveries.pending, unnamed)
        ending = _stored_ending(self.kind, [each for each in items if each.turn.id == ours])
        if ending is None:
            ending = Ending(End.LOST, reason)
        self._doubt_ownership(deliveries.pending)
        self._look_for_interrupt(items, deliveries.pending)
        completed = ending.status is End.COMPLETED
        self.items.replay(history, deliveries, ours, failed=not completed)
        if not (completed and self.kind in PROMPTED_BY_CODEX):
            # A steer that never left us is not missing, or its next try would count as a second.
            found = {self.unsent_steer, *(item.client_id for _, item in items)}
            self.items.facts += [Missing(id) for id in deliveries.pending if id not in found]
        self.end(ending)
        # An interrupted turn stays open, so that the next host ends its commands if this one dies.
        if items and self.items.keeps_bookmark and not self._found_interrupted:
            self.items.bookmark = after_turn(items[-1].turn.id)

    def _own_turn(
        self, items: Sequence[StoredItem], pending: Collection[str], unnamed: str | None
    ) -> str | None:
        """The turn whose ending is the run's. The newest of `items` may belong to another."""
        if self.items.is_unproven:
            return None
        if self.last_id:
            return self.last_id
        if self._opening_id:
            opened = (turn.id for turn, item in items if item.client_id == self._opening_id)
            return next(opened, None)
        if self.kind is not RunKind.RECOVER:
            return unnamed
        if pending:
            return _turn_that_read(items, pending)
        strangers = _strangers(items, pending)
        if unnamed not in strangers:
            return unnamed
        return next((turn.id for turn, _ in reversed(items) if turn.id not in strangers), None)

    def _doubt_ownership(self, pending: Collection[str]) -> None:
        """Until one of its deliveries shows up, no reply may be taken for the answer to them."""
        if pending and not self.last_id and self.kind in _UNNAMED_BY_ECHO:
            self.items.is_unproven = True

    def _look_for_interrupt(self, items: Sequence[StoredItem], pending: Collection[str]) -> None:
        """Any turn that we followed counts, since a later turn can hide the interrupted one."""
        if self.items.keeps_bookmark:
            others = _strangers(items, pending) - {self.last_id}
            ours = (turn for turn, _ in items if turn.id not in others)
            self._found_interrupted |= any(turn.status == "interrupted" for turn in ours)

    def _drop_repeats(self, items: Sequence[StoredItem]) -> None:
        """A connection that was subscribed already has heard the end of `items` as well."""
        known = {item.id for _, item in items if item.status != "inProgress"}
        repeats = 0
        for position, event in enumerate(self._early, 1):
            if isinstance(event, messages.ItemCompleted) and event.item.id in known:
                repeats = position
        for _ in range(repeats):
            self._early.popleft()

    # Moving through the table

    def _name(self, turn_id: str) -> None:
        self._step(Step.NAME)
        if self.started_id:
            self.state = SIGN_TRANSITIONS[self.state, Sign.BEGAN]
        self._follow(turn_id)

    def _take_id(self, turn_id: str) -> None:
        self.id = self.last_id = turn_id
        self.items.enter_turn(turn_id)

    def _follow(self, turn_id: str) -> None:
        self._take_id(turn_id)
        self._mark()
        if self._opening_id and self.kind is not RunKind.TURN and not self.items.is_unproven:
            # Codex echoes no client id for a review or a compaction.
            self.items.facts.append(Entered(self._opening_id))
        while self._early:
            self.hear(self._early.popleft())
        self._offer_steering()

    def _step(self, step: Step) -> None:
        if step not in TRANSITIONS[self.state]:
            raise IllegalStep(f"a turn that is {self.state.name} cannot {step.name}")
        self.state = TRANSITIONS[self.state][step]

    def _note(self, sign: Sign) -> None:
        self.state = SIGN_TRANSITIONS.get((self.state, sign), self.state)
        self._mark()
        self._offer_steering()

    def _mark(self) -> None:
        """A fork is cut at the id under which Codex stores the turn's start."""
        stored_id = self.started_id
        if self.kind is not RunKind.REVIEW:
            stored_id = stored_id or self.id
        if self.id and stored_id and not self._has_marked:
            self._has_marked = True
            self.items.facts.append(Marked(stored_id))

    def _offer_steering(self) -> None:
        if self.is_picked_up and self._opening_id in self.items.unechoed:
            return  # The opening message may have been lost, and no steer may overtake it.
        if self.state in _STEERABLE and not self._has_offered_steering:
            self._has_offered_steering = True
            self.items.facts.append(Steerable())


def begins_turn(event: messages.ThreadEvent) -> str | None:
    """The id of the turn that this frame begins, if it begins one."""
    if isinstance(event, messages.TurnStarted):
        return event.turn.id
    if isinstance(event, messages.ItemStarted) and event.raw.get("type") == "enteredReviewMode":
        return event.turn_id
    return None


def _texts(delivery: Delivery) -> set[str]:
    return {part.text for part in delivery.parts if part.text}


def _strangers(items: Sequence[StoredItem], pending: Collection[str]) -> set[str]:
    """A turn that has input, and none of ours, is another client's."""
    with_input = {turn.id for turn, item in items if item.type == "userMessage"}
    return with_input - {turn.id for turn, item in items if item.client_id in pending}


def _turn_that_read(items: Sequence[StoredItem], pending: Collection[str]) -> str | None:
    """The first of our turns in which the model answered with the last of these in view."""
    positions = [index for index, (_, item) in enumerate(items) if item.client_id in pending]
    if not positions:
        return None
    since, strangers = items[positions[-1] :], _strangers(items, pending)
    ours = [each for each in since if each.turn.id not in strangers]
    return next((turn.id for turn, item in ours if item.type == "agentMessage"), since[0].turn.id)


# How a turn ended


def ending_of(turn: messages.Turn) -> Ending:
    if turn.status in ("interrupted", "inProgress"):
        return Ending(End.INTERRUPTED)
    if turn.error is None and turn.status != "failed":
        return Ending(End.COMPLETED)
    error = turn.error or messages.TurnError("the turn failed")
    return Ending(_end_for(error.codex_error_info), error.message)


def _stored_ending(kind: RunKind, items: Sequence[StoredItem]) -> Ending | None:
    """`None` if the turn never began, or was cut short."""
    if not items:
        return None
    ending = ending_of(items[-1].turn)
    if ending.status is End.INTERRUPTED:
        return None
    if ending.status is not End.COMPLETED:
        return ending
    # `completed` alone does not prove that the model did its part.
    if kind is RunKind.REVIEW and not any(item.type == "exitedReviewMode" for _, item in items):
        return None
    if kind not in PROMPTED_BY_CODEX and not any(is_output(item) for _, item in items):
        return None
    return ending


def _refused_start(error: errors.CodexError, opening: Delivery | None) -> Ending | None:
    """`None` if the turn may have started after all, or the thread must be loaded again."""
    reason = str(error)
    if opening:
        reason = _without_input(reason, opening)
    if isinstance(error, errors.InputTooLarge | errors.InvalidRequest):
        return Ending(End.INVALID, reason)
    if isinstance(error, errors.RpcError) and "modelProviderMismatch" in str(error.data):
        reason += f" {ONE_PROVIDER}"
    if isinstance(error, errors.RpcError) and not isinstance(error, errors.ThreadNotLoaded):
        return Ending(End.FAILED, f"Codex did not start the run: {reason}")
    return None


def _without_input(reason: str, delivery: Delivery) -> str:
    """Codex may quote what it refuses, and a run's reason is logged."""
    for part in delivery.parts:
        for content in filter(None, (part.text, *part.images)):
            forms = [json.dumps(content, ensure_ascii=False), f"`{content}`"]
            if len(content) >= _MIN_UNQUOTED_CHARS:
                forms.append(content)
            for form in forms:
                reason = reason.replace(form, "[message]")
    return reason


def _end_for(info: Any) -> End:
    """`info` is a code, or an object with the code as its one key."""
    code = info
    if isinstance(info, dict) and info:
        code, details = next(iter(info.items()))
        # A failed login with an API key is reported as a failed connection.
        if isinstance(details, dict) and details.get("httpStatusCode") == 401:
            code = "unauthorized"
    return ERRORS.get(str(code), End.FAILED)
