"""Follows one run's turn: frames go in, facts and requests come out.

Invariants:

- An event is reported only once its turn is known to be ours, because a thread also carries other
  clients' turns and the late commands of earlier ones. Until then it waits, in order.
- Our turn is named by the reply to its start, or by the echo of its opening message, never by
  `turn/started`, which may be a stranger's. A compaction has neither, and must trust it. An
  `agent` run is there for whichever turn begins.
- The first outcome on a connection stands, so that a run's last message is closed once.
- Each item is reported once, on however many connections it is heard or read back.
- Only this run's own deliveries are ever named in a fact.
- Nothing here waits, sends or reads a clock, so every order of frames can be tested from a list.
"""

from collections import deque
from collections.abc import Iterable, Sequence

from harness.queue.facts import Entered, Missing, Seen, Steerable
from harness.queue.model import Delivery, End, Ending, RunKind
from harness.runtimes.codex.tracking import endings, outputs, states
from harness.runtimes.codex.tracking.bookmark import after_turn
from harness.runtimes.codex.tracking.catch_up import catch_up
from harness.runtimes.codex.tracking.endings import OWN_RUNS
from harness.runtimes.codex.tracking.items import is_command, is_output
from harness.runtimes.codex.tracking.reporter import ItemReporter
from harness.runtimes.codex.tracking.states import Sign, Step, TurnState
from harness.runtimes.codex.tracking.stored import Deliveries, History, Resumed, Stored
from harness.runtimes.codex.tracking.unclaimed import begins_turn
from harness.runtimes.facts import Fact
from protocol import messages
from protocol.errors import CodexError

_MAX_EARLY_EVENTS = 100_000


class TurnTracker:
    """Call `take_facts` after each input."""

    def __init__(
        self, kind: RunKind, opening: Delivery | None, pending: Iterable[str] = ()
    ) -> None:
        self.state = TurnState.DETACHED
        self.outcome: Ending | Exception | None = None
        """The ending when `ENDED`, and the cause when `IN_DOUBT`."""
        self.id: str | None = None
        """The id that our turn's events carry, once this connection knows it."""
        self.last_id: str | None = None
        """The same, from whichever connection knew it last."""
        self.steers: set[str] = set()
        self._kind = kind
        self._opening = opening
        self._opening_id: str | None = None
        if opening:
            self._opening_id = opening.id
        self.items = ItemReporter(kind, self._opening_id, pending)
        self._early: deque[messages.ThreadEvent] = deque(maxlen=_MAX_EARLY_EVENTS)
        self._started_id: str | None = None
        self.unsent_steer: str | None = None
        self._steering_offered = False
        self._found_interrupted = False
        """On a server that lives on, and with it the commands of that turn."""

    def take_facts(self) -> list[Fact]:
        return self.items.take_facts()

    # Connections and frames

    def attach(self) -> None:
        self._step(Step.ATTACH)

    def detach(self) -> None:
        """Whatever the connection left undecided is dropped."""
        self._step(Step.DETACH)
        self.id = self.outcome = None
        self._early.clear()
        self.items.half_echoed.clear()

    def takes_text(self, event: messages.TextDelta) -> bool:
        """The short way for the commonest frame, which makes no fact: pass the delta on if this
        is true, and give the event to `hear` if it is not."""
        if event.turn_id != self.id:
            return False
        self.items.streamed.append(event.delta)
        return True

    def hear(self, event: messages.ThreadEvent) -> None:
        if isinstance(event, messages.TurnStarted):
            self._hear_start(event.turn)
        elif self.id is None:
            self._hear_early(event)
        elif self._kind is RunKind.AGENT and begins_turn(event) and self.outcome is None:
            # Another client's review. Its items and its end do not have the id of its start.
            self._take_id(begins_turn(event) or self.id)
        elif isinstance(event, messages.TurnCompleted):
            self._hear_end(event.turn)
        elif getattr(event, "turn_id", None) != self.id:
            pass  # An earlier turn's commands complete under its own id, at any time.
        elif isinstance(event, messages.ItemStarted):
            self.items.started(event.item)
        elif isinstance(event, messages.ItemCompleted):
            self._hear_item(event.item)
        else:
            self.items.hear(event)

    @property
    def following(self) -> bool:
        """Its turn is known, and is going."""
        return self.id is not None and self.outcome is None

    # Starting

    def start(self) -> outputs.Start:
        self._step(Step.START)
        if self._kind is RunKind.COMPACT:
            return outputs.StartCompaction()
        if self._kind is RunKind.AGENT:
            return outputs.AwaitTurn()
        if self._opening is None:
            return outputs.StartTurn([], None)
        if self._kind is RunKind.REVIEW:
            return outputs.StartReview(self._opening.parts[0].text)
        self.items.unechoed[self._opening.id] = _texts(self._opening)
        return outputs.StartTurn(_input(self._opening), self._opening.id)

    def start_accepted(self, turn_id: str) -> None:
        if self.id is None:
            self._name(turn_id)

    def start_failed(self, error: CodexError) -> None:
        refusal = endings.refused_start(error, self._opening)
        if refusal:
            self.end(refusal)
        elif self.id is None:
            self.doubt(error)

    # Steering

    def queue_steer(self, delivery: Delivery) -> None:
        self.unsent_steer = delivery.id
        self.steers.add(delivery.id)
        self.items.deliveries.add(delivery.id)

    def send_steer(self, delivery: Delivery) -> outputs.Steer | None:
        """For a turn whose `id` is known. `None` if it is too late."""
        assert self.id
        self.unsent_steer = None
        if self.outcome is not None:
            return None
        self.items.unechoed[delivery.id] = _texts(delivery)
        return outputs.Steer(self.id, _input(delivery), delivery.id)

    # Stopping and ending

    def stop(self) -> None:
        self.items.stopping = True

    @property
    def safe_to_interrupt(self) -> bool:
        """Interrupted before its echo, the opening message may or may not be in the history."""
        if self._started_id is None:
            return False
        has_no_echo = self._opening is None or self._kind is RunKind.COMPACT
        return has_no_echo or self.state in states.UNDER_WAY

    @property
    def stored_id(self) -> str | None:
        """The id under which the turn's start is stored, and so the one at which to fork."""
        if self._kind is RunKind.REVIEW:
            return self._started_id
        return self._started_id or self.id

    @property
    def interrupt_id(self) -> str | None:
        return self._started_id or self.id

    def end(self, ending: Ending) -> None:
        self._step(Step.END)
        if self.outcome is not None:
            return
        self.outcome = ending
        completed = ending.status is End.COMPLETED
        if completed and self._kind in OWN_RUNS:
            self.items.facts.append(Seen())
        self.items.finish(completed=completed)

    def doubt(self, cause: Exception) -> None:
        self._step(Step.DOUBT)
        if self.outcome is None:
            self.outcome = cause

    def clean_up(self) -> outputs.EndWork | outputs.SpareCommands | None:
        """What to do about the work that an ended turn has left running."""
        assert isinstance(self.outcome, Ending)
        if self.items.stopping or self._found_interrupted or self.outcome.status is End.INTERRUPTED:
            return outputs.EndWork()
        commands = tuple(filter(is_command, self.items.open_tools.values()))
        if commands and self.outcome.status is not End.LOST:
            return outputs.SpareCommands(commands)
        return None

    @property
    def commands_may_run(self) -> bool:
        if self._kind is RunKind.RECOVER:
            return True  # It cannot know which commands the last host heard of.
        if self._kind is RunKind.REVIEW:
            return False  # A review's commands end with it.
        return any(item.process_id for item in self.items.open_tools.values())

    # Catching up, on a new connection

    def find_earlier(self, history: History, newest: str | None) -> None:
        """Before a goal is started: all turns up to the `newest` are over, and none is ours."""
        catch_up(self.items, history, Deliveries(()), None, failed=False)
        self.items.bookmark = after_turn(newest)

    def find_running(
        self, running: messages.Turn, history: History, deliveries: Deliveries
    ) -> None:
        turn_id, items = running.id, history.items
        if self._kind is RunKind.REVIEW and self.last_id:
            # The id that a review's events carry is not the one that Codex lists as running.
            turn_id = self.last_id
        spoke = any(turn.id == turn_id and is_output(item) for turn, item in items)
        if spoke or self._kind in OWN_RUNS:
            self._step(Step.FIND_RUNNING)
        else:
            self._step(Step.FIND_SILENT)
        catch_up(self.items, history, deliveries, turn_id, failed=False)
        self._drop_repeats(items)
        self._started_id = running.id
        self._follow(turn_id)

    def find_ended(
        self, resumed: Resumed, history: History, deliveries: Deliveries, reason: str
    ) -> None:
        """`reason` says why the turn went unheard, and stands if it was cut short."""
        items = history.items
        # The newest of `items` may belong to the turn before this one, whose ending is not ours.
        ours = self.last_id or endings.own_turn(self._opening_id, resumed, items)
        if self._kind is RunKind.RECOVER and not self.last_id:
            ours = endings.last_own_turn(ours, items, deliveries.pending)
        own_items = [stored for stored in items if stored.turn.id == ours]
        ending = endings.stored_ending(self._kind, resumed.thread, own_items)
        if ending is None:
            ending = Ending(End.LOST, reason)
        if own_items and self.items.keeps_bookmark:
            self._found_interrupted = own_items[0].turn.status == "interrupted"
        completed = ending.status is End.COMPLETED
        catch_up(self.items, history, deliveries, ours, failed=not completed)
        if not (completed and self._kind in OWN_RUNS):
            # A steer that never left us is not missing, or its next try would count as a second.
            found = {self.unsent_steer, *(item.client_id for _, item in items)}
            self.items.facts += [Missing(id) for id in deliveries.pending if id not in found]
        self.end(ending)
        if items and self.items.keeps_bookmark:
            self.items.bookmark = after_turn(items[-1].turn.id)

    def _drop_repeats(self, items: Sequence[Stored]) -> None:
        """A connection that was subscribed already has heard the end of `items` as well."""
        known = {item.id for _, item in items if item.status != "inProgress"}
        repeats = 0
        for place, event in enumerate(self._early, 1):
            if isinstance(event, messages.ItemCompleted) and event.item.id in known:
                repeats = place
        for _ in range(repeats):
            self._early.popleft()

    def _hear_start(self, turn: messages.Turn) -> None:
        # A review has two ids. This one is good for an interrupt, and for nothing else.
        if self.outcome is not None:
            return  # The thread's next turn.
        self._started_id = turn.id
        if self.state is TurnState.STARTING and self._kind in (RunKind.COMPACT, RunKind.AGENT):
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

    def _hear_item(self, item: messages.Item) -> None:
        self.items.completed(item)
        if is_output(item):
            self._note(Sign.STORED_OUTPUT)
        else:
            self._note(Sign.STORED_ITEM)

    def _hear_end(self, turn: messages.Turn) -> None:
        if turn.id == self.id or self._kind is RunKind.AGENT:
            ending = endings.ending_of(turn)
            if self.state is TurnState.PICKED_UP_SILENT and ending.status is End.COMPLETED:
                ending = Ending(End.LOST, "its turn was cut short")
            # An interrupt can cut an echo in two.
            self.items.facts += map(Entered, sorted(self.items.half_echoed))
            self.end(ending)
        elif self.state in states.PICKED_UP:
            self.end(Ending(End.LOST, "the review could not be followed to its end"))

    def _name(self, turn_id: str) -> None:
        self._step(Step.NAME)
        if self._started_id:
            self.state = states.after_sign(self.state, Sign.BEGAN)
        self._follow(turn_id)

    def _take_id(self, turn_id: str) -> None:
        self.id = self.last_id = turn_id
        self.items.enter_turn(turn_id)

    def _follow(self, turn_id: str) -> None:
        self._take_id(turn_id)
        if self._opening_id and self._kind is not RunKind.TURN:
            # Codex echoes no client id for a review or a compaction.
            self.items.facts.append(Entered(self._opening_id))
        while self._early:
            self.hear(self._early.popleft())
        self._offer_steering()

    def _step(self, step: Step) -> None:
        self.state = states.after_step(self.state, step)

    def _note(self, sign: Sign) -> None:
        self.state = states.after_sign(self.state, sign)
        self._offer_steering()

    def _offer_steering(self) -> None:
        if not self._steering_offered and self.state in states.STEERABLE:
            self._steering_offered = True
            self.items.facts.append(Steerable())


def _texts(delivery: Delivery) -> set[str]:
    return {part.text for part in delivery.parts if part.text}


def _input(delivery: Delivery) -> list[messages.TextInput | messages.ImageInput]:
    inputs: list[messages.TextInput | messages.ImageInput] = []
    for part in delivery.parts:
        if part.text:
            inputs.append(messages.TextInput(part.text))
        inputs += map(messages.ImageInput, part.images)
    return inputs
