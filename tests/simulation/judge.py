"""The promise, as checks. The judge hears what users did, what the harness said, and what really
happened inside Codex. It never looks inside the harness.

A failure names one of these, of which `watch.py` has those on work that Codex starts:

- one run: a session has one run at a time, and no turn of ours overlaps another or outlives it.
- lanes: a run passes the limit only to follow, find or stop work, and then starts no turn.
- one outcome: a receipt never changes after its outcome.
- events: `seq` has no gap and no repeat, across crashes too.
- role: no text enters a turn of a role that its own may not steer, or stays there unanswered.
- order: within a route and a role only a steer overtakes, and never another steer.
- mode: only steering modes steer, batches follow mode and route, and a backlog gets its run.
- cap: no more messages wait than the cap.
- duplicate: a message enters once, or twice in `steer-backlog`. A further copy must be marked, and
  follow a copy that Codex did not list, or a subagent result's expired lease.
- seen: the model produced output with the message in view.
- answered: a turn completed, and gave this very reply with the message in view.
- never read: a cancelled, dropped, summarized or rejected message is in no history, ever.
- in_history: it is true, unless the receipt admits doubt about a copy that Codex did not list.
- cause: every outcome but `answered` has one. With only stalls and overload, nothing fails.
- stopped: a stopped or crashed run's commands and host tools are dead when it returns.
- after stop: no work from before a stop goes on, on any thread or after any restart.
- unseen: no turn goes on while the harness is idle.
- one reply: no answer becomes a reply twice, and none is lost to a remote Codex's absence.
- fair: without hazards, a goal does not go on while a message waits for its session or its slot.
- subagent: no subagent's text is a reply.
- approval: no command that asked runs unapproved.
- flood: Codex never has 100 requests unread.
- stuck: every message gets an outcome, and the harness comes to rest.
- exception: nothing raises, and the harness logs no error.

What is excused:

- "after stop" judges `agent.stop` and `/stop`, not interrupt mode or a time limit. It holds another
  client's turn against a stop only from when a run has that turn.
- A run that ends `unverified`, or a stop that is `unconfirmed`, has admitted that it could not
  reach Codex. Earlier work is not held against a stop, and its answers need not become replies.
- Codex's reply to a compaction names no turn. So no other client starts one during a compaction of
  ours, and if one is first heard of then, that compaction's outcome is not checked.
- Another client's turn that begins and ends while a run gets the thread ready gives no reply.
- A goal that the model set in another client's turn may go on in a thread that the session left.
"""

import math
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from harness import Mode, State, Via
from harness.queue.model import End
from tests.simulation.roles import RoleRule
from tests.simulation.weather import HARMLESS, TRAITS

_TOKEN = re.compile(r"^<(m\d+)>", re.MULTILINE)
_NEVER_READ = (State.CANCELLED, State.DROPPED, State.SUMMARIZED, State.REJECTED, State.HANDLED)
_MAX_DELIVERIES = 100
_STOP_WITHIN_S = 2
_ALONE = (Mode.QUEUE, Mode.FOLLOWUP, Mode.INTERRUPT)


class Copy(NamedTuple):
    """One place where a message stands in a history."""

    thread: Any
    position: int
    listed: bool
    turn: Any


@dataclass(eq=False)
class Letter:
    """A message, and the truth about it."""

    id: str
    session: str
    kind: str
    text: str
    route: Any = None
    options: dict = field(default_factory=dict)
    role: str | None = None
    bad: bool = False
    mode: Mode | None = None
    """`None` where a sender cannot know it."""
    arrival: int = 0
    turns_before: int = 0
    deliveries: int = 0
    copies: list = field(default_factory=list)
    put_back: list = field(default_factory=list)
    """Copies whose turn was reverted, and which have been injected again."""
    receipt: Any = None
    outcome: Any = None

    @property
    def standing(self):
        """The copies that a later prompt of their thread holds."""
        return [copy for copy in self.copies if not copy.turn.reverted or copy in self.put_back]

    def __repr__(self):
        return (
            f"{self.id} to {self.session}: {self.kind} {self.text[:40]!a} {self.mode} {self.route} "
            f"{self.role}"
        )


@dataclass
class Chat:
    """What is known of one session."""

    run: str | None = None
    turns: list = field(default_factory=list)
    began_at: float = 0
    """Of its latest run."""
    last_stop: int = 0
    stopped_at: float = -math.inf
    untouched: set = field(default_factory=set)
    """Messages that wait, and have never been in a delivery."""
    latest: dict = field(default_factory=dict)
    """By route, role and whether it steers: the latest arrival that has entered the history."""
    paused: bool = False
    highest_cap: int = 0


class Judge:
    def __init__(self, world):
        self.letters = {}
        self.unsettled = {}
        self.chats = defaultdict(Chat)
        self.approved = set()
        self.host_tools = Counter()
        self.seq = 0
        self.broken = world.broken
        self._world = world
        self._arrivals = 0
        self._runs = {}
        self._sessions = {}
        self._credited = set()
        self._roles = RoleRule(world)
        self._harmless = world.weather.names <= HARMLESS

    # What users do

    def arrives(self, letter):
        self._arrivals += 1
        letter.arrival = self._arrivals
        letter.turns_before = len(self.chats[letter.session].turns)
        self.letters[letter.id] = self.unsettled[letter.id] = letter
        self._world.watch.arrives(letter)

    def stops(self, session):
        self.chats[session].last_stop = self._arrivals
        self.chats[session].stopped_at = self._world.agenda.now

    def stop_returns(self, report, turn, asked_at):
        """`turn` was the session's latest when the stop was asked for."""
        for id in report.cancelled:
            if id in self.letters and self.letters[id].copies:
                self.broken("never read", f"the stop's report calls {id} cancelled")
        on_time = not turn or (turn.ended_at or math.inf) <= asked_at + _STOP_WITHIN_S
        if not on_time and self._world.weather.names <= set(TRAITS):
            self.broken("stopped", f"{turn.id} went on after the stop")

    # What the runtime does

    def run_begins(self, run):
        self._runs[run] = len(self.chats[run.session].turns)
        self.chats[run.session].began_at = self._world.agenda.now
        if sum(other.session == run.session for other in self._runs) > 1:
            self.broken("one run", f"{run.session} has two runs")
        self._world.watch.run_begins(run)
        self._roles.run_begins(run)

    def run_returns(self, run, ending):
        first = self._runs.pop(run) - (run.kind == "recover")
        self._world.watch.run_returns(run, ending)
        if ending.status is End.ABANDONED:
            return  # The harness says that it does not know, and so promises nothing.
        for turn in self.chats[run.session].turns[max(first, 0) :]:
            if turn.status == "inProgress" and not _mistakable(turn):
                self.broken("one run", f"the run has ended, and {turn.id} goes on")
            if self.host_tools[turn.id]:
                self.broken("stopped", f"a host tool outlives the run of {turn.id}")
            if turn.status == "interrupted" and (turn.interrupted or run.kind != "recover"):
                for command in turn.thread.commands:
                    if command.turn is turn:
                        self.broken("stopped", f"{command.id} outlives the stop of {turn.id}")

    def compacting(self, thread):
        return any(run.kind == "compact" for run in self.runs_on(thread))

    def runs_on(self, thread):
        return [run for run in self._runs if run.thread == thread.id]

    def session_of(self, thread):
        if thread.id not in self._sessions:
            for run in self.runs_on(thread):
                self._sessions[thread.id] = run.session
        return self._sessions.get(thread.id)

    def renamed(self, thread_id, new_id):
        if thread_id in self._sessions:
            self._sessions[new_id] = self._sessions[thread_id]

    def host_ends(self):
        # A new thread's first turn may still be on its way to Codex.
        self._sessions |= {run.thread: run.session for run in self._runs if run.thread}
        self._runs.clear()
        self._world.watch.host_ends()

    # What happens inside Codex

    def turn_begins(self, turn):
        if session := self.session_of(turn.thread):
            chat = self.chats[session]
            chat.turns.append(turn)
            self._roles.turn_begins(turn, session)
            self._check_taken_out(turn, session)
            for other in turn.thread.turns[-5:]:
                if other.starter == "other" and chat.began_at <= other.heard_at < math.inf:
                    other.crossed = turn.crossed = True

    def _check_taken_out(self, turn, session):
        """A turn holds no message that ended unanswered, unless its role could have entered it."""
        if "roles" not in self._world.weather:
            return
        for letter in self.letters.values():
            if letter.session != session or not letter.outcome or letter.outcome.reply:
                continue
            for copy in letter.standing:
                answers = (at for each in copy.thread.turns for at in each.answers.values())
                if copy.thread is turn.thread and not any(at >= copy.position for at in answers):
                    self._roles.stands_unanswered(turn, letter)
                    has_input = turn.opening and turn.opening.texts
                    if has_input and not (letter.outcome.in_history or _rightly_in_doubt(letter)):
                        self.broken(
                            "in_history", f"{letter.id} is called out, and {turn.id} has it"
                        )

    def put_back(self, thread, texts):
        for id in _TOKEN.findall("\n".join(texts)):
            letter = self.letters.get(id) or self.letters[f"result:{id}"]
            gone = [c for c in letter.copies if c.thread is thread and c not in letter.standing]
            letter.put_back.append(gone[-1])

    def turn_collides(self, thread):
        if thread.turn.ours:
            self.broken("one run", f"a turn was started on {thread.id} during {thread.turn.id}")

    def command_allowed(self, command):
        if command not in self.approved:
            self.broken("approval", f"{command} runs, and nobody approved it")

    def entered(self, thread, given, listed):
        self._roles.entered(thread.turn, given.texts)
        for id in _TOKEN.findall("\n".join(given.texts)):
            self._world.watch.takes_over(thread.turn)
            letter = self.letters.get(id) or self.letters[f"result:{id}"]
            self._world.note("codex", f"{id} enters {thread.id}{'' if listed else ', unlisted'}")
            if self._sessions.setdefault(thread.id, letter.session) != letter.session:
                self.broken("one run", f"{id} entered another session's thread")
            if not letter.copies and letter.mode:
                self._check_order(letter)
            letter.copies.append(Copy(thread, len(thread.history), listed, thread.turn))
            self._check_copies(letter)
            if letter.outcome:
                self._check_outcome(letter)

    def _check_order(self, letter):
        """Within a route and a role, only a steer overtakes, and only what is not a steer."""
        latest, steers = self.chats[letter.session].latest, letter.mode.steers
        line = letter.route, letter.role
        for passer in (latest.get((line, False)), latest.get((line, steers))):
            if passer and passer.arrival > letter.arrival:
                text = f"{passer.id} ({passer.mode}) overtook {letter.id} ({letter.mode})"
                self.broken("order", text)
        latest[line, steers] = letter

    def _check_copies(self, letter):
        if len(letter.copies) == 1:
            return
        due = 2 if letter.kind == "chat" and letter.mode in (None, Mode.STEER_BACKLOG) else 1
        marked = letter.receipt.redelivered
        # A marked copy is excused only by one that Codex has in its prompt and does not list.
        counted = sum(copy.listed or not marked for copy in letter.standing)
        if counted > due and not (marked and letter.kind == "result"):
            self.broken("duplicate", f"{letter.id} is in the history {len(letter.copies)} times")

    # What the harness says

    def hear(self, event):
        if event.seq is None:
            return
        self._world.note("event", event)
        if event.seq != self.seq + 1:
            self.broken("events", f"event {event.seq} follows {self.seq}")
        self.seq = event.seq
        self._world.watch.hear(event)
        chat = self.chats[event.session]
        match event.type:
            case "receipt" if event.id in self.letters:
                self._hear_receipt(self.letters[event.id], event, chat)
            case "delivery":
                self._hear_delivery(event, chat)
            case "run.started" | "run.ended":
                if chat.run != (None if event.type == "run.started" else event.run):
                    self.broken("one run", f"{event.type} of {event.run} during {chat.run}")
                chat.run = None if chat.run else event.run
            case "notice" if event.code == "paused":
                chat.paused = True

    def _hear_delivery(self, event, chat):
        chat.untouched.difference_update(event.messages)
        letters = [self.letters[id] for id in event.messages if id in self.letters]
        for letter in letters:
            letter.deliveries += 1
            if letter.deliveries > _MAX_DELIVERIES:
                self.broken("stuck", f"{letter.id} is sent again and again")
        chats = [letter for letter in letters if letter.kind == "chat"]
        for letter in chats:
            if letter.mode in _ALONE and len(letters) > 1:
                self.broken("mode", f"{letter.id} ({letter.mode}) travels in a batch")
            if event.via is Via.STEER and letter.mode and not letter.mode.steers:
                self.broken("mode", f"{letter.id} ({letter.mode}) steers")
            if event.via is not Via.STEER and letter.route != chats[0].route:
                self.broken("mode", f"{letter.id} opens a run with another route's message")

    def _hear_receipt(self, letter, event, chat):
        if letter.outcome:
            self.broken(
                "one outcome", f"{letter.id} was {letter.outcome.state}, then {event.state}"
            )
        if letter.receipt is None and letter.kind == "chat" and not event.state.final:
            chat.untouched.add(letter.id)
            if len(chat.untouched) > max(chat.highest_cap, self._world.host.queue.cap):
                self.broken("cap", f"{len(chat.untouched)} messages wait in {letter.session}")
        letter.receipt = event
        if event.state is State.SEEN and letter.kind in ("chat", "result"):
            if not any(self._turns_that_saw(letter)):
                self.broken("seen", f"{letter.id} is called seen, and no output followed it")
        elif event.state.final:
            letter.outcome = event
            chat.untouched.discard(letter.id)
            self.unsettled.pop(letter.id, None)
            self._check_outcome(letter)
            self._check_cause(letter, chat)

    def _turns_that_saw(self, letter):
        for thread, position, *_ in letter.copies:
            for turn in reversed(thread.turns):
                if turn.in_view >= position:
                    yield turn, position

    def _check_outcome(self, letter):
        id, outcome = letter.id, letter.outcome
        if outcome.state in _NEVER_READ and letter.copies:
            self.broken("never read", f"{id} is {outcome.state}, and stands in the history")
        if letter.kind in ("review", "compact"):
            if outcome.state is State.ANSWERED:
                self._check_own_run(letter)
            return
        # With roles, it is taken out before the next turn, where `_check_taken_out` looks for it.
        is_leaving = letter.role and not (outcome.in_history or outcome.reply)
        is_wrong = outcome.in_history != bool(letter.standing)
        if is_wrong and not (is_leaving or _rightly_in_doubt(letter)):
            self.broken("in_history", f"{id} is {outcome.state}, in_history={outcome.in_history}")
        if outcome.state is State.ANSWERED:
            saw = self._turns_that_saw(letter)
            if not any(
                turn.status == "completed" and turn.answers.get(outcome.reply, -1) >= position
                for turn, position in saw
            ):
                text = f"no completed turn gave {outcome.reply!r} with {id} in view"
                self.broken("answered", text)
            first, *others = letter.copies or [None]
            owed = letter.mode is Mode.STEER_BACKLOG and outcome.via is Via.STEER
            owed &= self.chats[letter.session].last_stop < letter.arrival
            if owed and first and not others and outcome.reply in first.turn.answers:
                self.broken("mode", f"{id} (steer-backlog) never got a run of its own")

    def _check_own_run(self, letter):
        """The receipt may be heard after the next run has begun. Each turn counts once."""
        for turn in self._turns_since(letter):
            done = (turn.kind, turn.status) == (letter.kind, "completed") or _mistakable(turn)
            gave_it = letter.kind != "review" or letter.outcome.reply in turn.answers
            if done and gave_it and turn not in self._credited:
                self._credited.add(turn)
                return
        self.broken("answered", f"{letter.id} is answered, and no such {letter.kind} completed")

    def _turns_since(self, letter):
        return self.chats[letter.session].turns[letter.turns_before :]

    def _check_cause(self, letter, chat):
        """An outcome that is no answer needs a cause, or failing everything would pass."""
        outcome, weather = letter.outcome, self._world.weather
        match outcome.state:
            case State.CANCELLED | State.INTERRUPTED if outcome.code == "shutdown":
                caused = "restart" in weather
            case State.INTERRUPTED if outcome.code == "invalid":
                caused = letter.bad
            case State.CANCELLED | State.INTERRUPTED:
                ended_by_another = outcome.state is State.INTERRUPTED and "outsider" in weather
                if letter.kind == "compact":
                    ended_by_another |= any(map(_mistakable, self._turns_since(letter)))
                caused = chat.last_stop >= letter.arrival or ended_by_another
            case State.FAILED if outcome.code == "timeout":
                caused = "model_hangs" in weather
            case State.FAILED:
                caused = not self._harmless
            case State.REJECTED:
                caused = letter.bad or outcome.code in ("queue_full", "lane_cleared")
            case _:
                caused = (outcome.state is State.HANDLED) == (letter.kind == "command")
        if not caused:
            self.broken("cause", f"{letter.id} is {outcome.state} for nothing: {outcome.reason}")

    def at_rest(self, load, threads):
        if self.unsettled:
            self.broken("stuck", f"{', '.join(self.unsettled)} never got an outcome")
        if load.active_sessions or self._runs or +self.host_tools:
            self.broken("stuck", f"every message has its outcome, and yet: {load}")
        if self._harmless and any(thread.turn and thread.turn.ours for thread in threads):
            self.broken("stuck", "every message has its outcome, and a turn goes on")


def _mistakable(turn):
    """Codex's reply to a compaction names no turn, so a run takes the first that it hears of."""
    return turn.kind == "compact" and turn.crossed


def _rightly_in_doubt(letter):
    """The receipt says that nobody can know, and Codex could not be read or has no record."""
    outcome = letter.outcome
    unknowable = not (outcome.in_history or any(copy.listed for copy in letter.copies))
    admitted = "may stand in the history" in (outcome.reason or "")
    return outcome.code == "unverified" or (unknowable and admitted)
