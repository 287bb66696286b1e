"""The checks on work that Codex starts: that a stop ends it, that it is seen, and that it is fair.

Every turn has a mandate: the message, `/goal` command or other client that it goes back to. A goal
and a subagent inherit the mandate of the turn that made them. A stop revokes all earlier ones.
"""

import itertools
import math
from collections import defaultdict
from dataclasses import dataclass, field

from harness import State
from harness.queue.model import End
from tests.simulation.weather import CALM

_IN_TIME_S = 2
"""For a pause to reach Codex, where nothing holds it up."""
_LONGEST_WINDOW_S = 1.5
_TOLD_WITHIN_S = 10
_START_TURNS = ("turn", "review", "compact")


@dataclass(eq=False)
class Mandate:
    given: float
    """Another client's counts from when a run has it, since a stop cannot know of it sooner."""


@dataclass
class _Session:
    message: Mandate = field(default_factory=lambda: Mandate(0))
    goal: Mandate = field(default_factory=lambda: Mandate(0))
    revoked: float = -1
    """Mandates from before this are revoked."""
    excused: float = -1
    """The harness has admitted that work from before this may still go on."""
    owed: float | None = None
    """A `/stop` has been taken, which replies before the work has ended."""
    quiet_looks: int = 0
    moved_at: float = 0
    """When a message last arrived, or a run began or ended."""
    thread: str | None = None
    renewed_at: float = -1
    busy: int = 0
    """When it last had work that goes on without a run, or `/stop all`."""
    rested: int = 0
    """The start of the latest run that began with no such work, and completed."""


class Watch:
    def __init__(self, world):
        self._world, self._judge, self._broken = world, world.judge, world.broken
        self._calm = world.weather.names <= CALM
        names = world.weather.names
        self._only_absences = "remote" in names and names <= CALM | {"disconnect", "host_crash"}
        self._due = {}
        """The turns whose answers must become replies, and when each ended."""
        self._given_up = set()
        """The turns that the harness may have been unable to read when it admitted defeat."""
        self.made_goals = {}
        self._sessions = defaultdict(_Session)
        self._ticks = itertools.count(1)
        self._arrivals = {}
        self._replies = set()
        self._open_runs = set()
        self._first_live_run = 0
        self._host_ended_at = -1
        self._over_the_limit, self._need_a_slot = set(), set()
        self._begun_at_rest = {}

    def _session(self, thread):
        return self._sessions[self._judge.session_of(thread.root)]

    def _threads(self, session):
        threads = self._world.codex.threads.values()
        return [each for each in threads if each.stored and self._session(each) is session]

    # What users do

    def arrives(self, letter):
        session, tick = self._sessions[letter.session], next(self._ticks)
        self._arrivals[letter.id] = tick
        session.moved_at = self._world.agenda.now
        if letter.text.startswith("/goal"):
            if letter.text not in ("/goal", "/goal pause", "/goal clear"):
                session.goal = Mandate(tick)
        elif letter.text == "/new":
            session.renewed_at = self._world.agenda.now
        elif letter.text == "/stop all":
            session.busy = tick
        elif letter.kind != "command" or letter.text in ("/review", "/compact"):
            session.message = Mandate(tick)

    def stop_is_asked(self, key, background):
        if background:
            self._sessions[key].busy = next(self._ticks)
        return next(self._ticks)

    def stop_returns(self, key, asked, report, background):
        if report.unconfirmed:
            self._excuse(key)
        else:
            self._revoke(key, asked, background)

    def _excuse(self, key):
        session = self._sessions[key]
        session.excused = next(self._ticks)
        for thread in self._threads(session):
            unread = (turn for turn in thread.turns if self._due.get(turn, 0) > session.rested)
            self._given_up.update(unread, [thread.turn])

    def _revoke(self, key, asked, background=False):
        session = self._sessions[key]
        session.revoked = max(session.revoked, asked)
        self._world.note("judge", f"{key} is stopped")
        for thread in self._threads(session):
            if thread.turn:
                self.acts(thread.turn, "goes on")
            for command in thread.commands:
                # A new host does not know of the threads that a session had before `/new`.
                forgotten = command.began <= min(self._host_ended_at, session.renewed_at)
                due = (background and not forgotten) or thread.parent or command.turn.interrupted
                if due and session.excused < command.turn.mandate.given < asked:
                    self._broken("after stop", f"{command.id} of {thread.id} runs on")

    def _pay(self, key):
        session = self._sessions[key]
        if session.owed:
            asked, session.owed = session.owed, None
            self._revoke(key, asked)

    # What the harness does

    def run_begins(self, run):
        session = self._sessions[run.session]
        if run.kind in _START_TURNS:
            self._pay_before(run)
            if not any(each.turn or each.commands for each in self._threads(session)):
                self._begun_at_rest[run.id] = next(self._ticks)
        elif run.kind != "recover":
            session.busy = next(self._ticks)
        elif session.busy <= session.rested and not run.stopping:
            self._needs_a_slot(run, "has only messages to look for")
        thread = self._world.codex.threads.get(run.thread)
        turn = thread and thread.turn
        if run.kind == "agent" and turn and turn.heard_at < self._world.agenda.now:
            self.takes_over(turn)

    def _pay_before(self, run):
        """No other work starts before a stop has ended."""
        session = self._sessions[run.session]
        if session.owed and run.input and not run.stopping:
            self._pay(run.session)

    def takes_over(self, turn):
        if turn.starter == "other" and turn.mandate.given == math.inf:
            turn.mandate.given = next(self._ticks)

    def run_returns(self, run, ending):
        if ending.status is End.ABANDONED:
            self._excuse(run.session)
        elif ending.status is End.COMPLETED and run.id in self._begun_at_rest:
            self._sessions[run.session].rested = self._begun_at_rest[run.id]

    def host_ends(self):
        self._first_live_run = _number(self._world.new_id("id"))
        self._host_ended_at = self._world.agenda.now
        self._open_runs.clear()
        for session in self._sessions.values():
            session.quiet_looks = 0

    def hear(self, event):
        session = self._sessions[event.session]
        match event.type:
            case "run.started":
                session.moved_at, session.quiet_looks = self._world.agenda.now, 0
                self._count_run(event)
            case "run.ended":
                session.moved_at = self._world.agenda.now
                self._open_runs.discard(event.run)
            case "reply":
                if event.text.startswith("answer") and event.text in self._replies:
                    self._broken("one reply", f"{event.text} is a reply for the second time")
                self._replies.add(event.text)
                if "aside-" in event.text:
                    self._broken("subagent", f"a subagent's text is a reply: {event.text!r}")
            case "receipt" if event.state is State.HANDLED and event.id in self._arrivals:
                if self._judge.letters[event.id].text.startswith("/stop"):
                    session.owed, session.quiet_looks = self._arrivals[event.id], 0

    def _count_run(self, event):
        """Only a run that starts no turn may pass the limit: its work was going already."""
        if _number(event.run) < self._first_live_run:
            return
        self._open_runs.add(event.run)
        if len(self._open_runs) > self._world.host.max_concurrent:
            self._over_the_limit.add(event.run)
            if event.kind in _START_TURNS or event.run in self._need_a_slot:
                self._broken("lanes", f"{len(self._open_runs)} runs are going at once")

    def look(self):
        """Called now and then, while the host is up."""
        for key, session in list(self._sessions.items()):
            session.quiet_looks += 1
            if session.quiet_looks > 1 and not self._judge.chats[key].run:
                self._pay(key)

    # What happens inside Codex

    def mandate_for(self, thread, starter):
        if starter == "other":
            self._session(thread).busy = next(self._ticks)
            return Mandate(math.inf)
        session = self._session(thread)
        session.thread = thread.id
        self._starts_work(thread)
        return session.message

    def goal_is_activated(self, thread):
        session = self._session(thread)
        session.thread = thread.id
        if not thread.turn:
            self._starts_work(thread)
        # The session may bring back a goal that the model replaced while no host listened.
        made = thread.goal.mandate or self.made_goals.get(thread.goal.objective)
        return made if made and made.given > session.goal.given else session.goal

    def _starts_work(self, thread):
        for run in self._judge.runs_on(thread):
            self._needs_a_slot(run, "starts a turn")

    def _needs_a_slot(self, run, why):
        """This may be learned before the event of the run's start is heard, or after."""
        self._need_a_slot.add(run.id)
        if run.id in self._over_the_limit:
            self._broken("lanes", f"{run.id} is over the limit, and {why}")

    def acts(self, turn, what):
        session = self._session(turn.thread)
        if not turn.ours or "remote" in self._world.weather:
            session.busy = next(self._ticks)
        if session.excused < turn.mandate.given < session.revoked:
            self._broken("after stop", f"{turn.id} of {turn.thread.id} {what} after a stop")

    def goal_turn_begins(self, thread, after):
        """`after` is the turn that it follows, where Codex goes on by itself."""
        in_time = self._world.agenda.now - _IN_TIME_S
        if not (self._calm and after and not thread.parent):
            return
        own = self._session(thread)
        if own.thread != thread.id and thread.goal.mandate.given == math.inf:
            return  # The goal is another client's, in a thread that the session has left.
        if max(thread.goal.active_since, after.heard_at, own.moved_at) > in_time:
            return
        lane_is_full = len(self._open_runs) >= self._world.host.max_concurrent
        for key, chat in self._judge.chats.items():
            session = self._sessions[key]
            due = session.moved_at < in_time - _LONGEST_WINDOW_S
            if chat.untouched and (session is own or (lane_is_full and due and not chat.run)):
                self._broken("fair", f"the goal of {thread.id} goes on, and {key} waits")

    def turn_ends(self, turn):
        for_the_chat = turn.starter in ("us", "goal") and turn.mandate.given < math.inf
        answers = turn.kind == "turn" and turn.status == "completed" and not turn.thread.parent
        if self._only_absences and for_the_chat and answers:
            self._due[turn] = next(self._ticks)
        if turn.ours or turn.thread.parent or not self._calm:
            return
        if turn.status == "completed" and turn.answers and turn.heard_at < math.inf:
            self._world.agenda.after(_TOLD_WITHIN_S, self._check_told, turn)

    def _check_told(self, turn):
        """A turn that a stop has met is told no further. Nor is another client's on a thread that
        was left, or one that came and went while a message's run was getting the thread ready."""
        session = self._session(turn.thread)
        chat = self._judge.chats[self._judge.session_of(turn.thread)]
        theirs = turn.starter == "other" or turn.mandate.given == math.inf
        left = (theirs and session.thread != turn.thread.id) or turn.left or turn.crossed
        answer = next(reversed(turn.answers))
        stopped = chat.stopped_at > turn.heard_at - _TOLD_WITHIN_S
        if not (left or stopped or answer.startswith("remark") or answer in self._replies):
            self._broken("unseen", f"no run gave {answer}, the answer of {turn.id}")

    def check_replies(self):
        """For a harness that has come to rest, after lost connections and killed hosts."""
        for turn in self._due:
            if turn in self._given_up or turn.left:
                continue
            for answer in turn.answers:
                if answer.startswith("answer") and answer not in self._replies:
                    self._broken("one reply", f"no run gave {answer}, an answer of {turn.id}")

    def unseen_turns(self):
        """For a harness that calls itself idle."""
        found = []
        for thread in self._world.codex.threads.values():
            if thread.turn and self._session(thread).excused < thread.turn.mandate.given < math.inf:
                found.append(f"{thread.turn.id} of {thread.id}")
        return found


def _number(id):
    return int(id.rpartition("-")[2])
