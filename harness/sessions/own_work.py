"""A runtime's line to a session, for the work that it starts by itself.

It names the session and does not hold it, so an idle session can leave memory while its runtime
keeps the line. It remembers whose run it came with: a subagent's request is that sender's to
approve, whoever has started a run since.
"""

import logging

from harness import events, log
from harness.queue import facts
from harness.queue.work import Activity, Goal, Origin
from harness.runtimes import Decision
from harness.sessions.registry import Sessions
from harness.sessions.run_output import spending, storable_copy, storable_event
from harness.sessions.session import Session


class OwnWorkLine:
    """Implements `harness.runtimes.OwnWork`."""

    __slots__ = ("_key", "_origin", "_sessions")

    def __init__(self, sessions: Sessions, key: str, origin: Origin) -> None:
        self._sessions = sessions
        self._key = key
        self._origin = origin

    def report(self, activity: Activity) -> None:
        checked = storable_copy(activity, Activity, self._warn)
        if checked is None:
            return

        def note(session: Session) -> None:
            run = session.run
            if run and run.ends_background:
                run.found_background |= {each.id: each for each in checked.background}
            session.apply(facts.ActivityChanged(checked))

        self._sessions.visit(self._key, note)

    def lost_sight(self) -> None:
        self._tell(facts.LostSight())

    def goal_changed(self, goal: Goal) -> None:
        checked = storable_copy(goal, Goal, self._warn)
        if checked:
            self._tell(facts.GoalChanged(checked))

    def emit(self, event: events.Notice | events.Usage) -> None:
        checked = storable_event(event, self._warn)
        if checked is None:
            return
        if isinstance(checked, events.Notice):
            checked.routes = self._origin.routes
        if isinstance(checked, events.Usage):
            checked.sender = self._origin.sender

        def publish(session: Session) -> None:
            session.journal.emit(checked)
            if isinstance(checked, events.Usage):
                session.apply(spending(checked))

        self._sessions.visit(self._key, publish)

    async def ask(self, request: events.ApprovalRequested) -> Decision:
        checked = storable_copy(request, events.ApprovalRequested, self._warn)
        session = self._sessions.busy.get(self._key)
        if checked is None or session is None:
            return Decision("denied")
        if session.run and session.run.stopping:
            return Decision("withdrawn")
        return await session.approvals.ask(checked, self._origin)

    def _tell(self, fact: facts.Fact) -> None:
        self._sessions.visit(self._key, lambda session: session.apply(fact))

    def _warn(self, fault: str) -> None:
        log.write(logging.WARNING, fault, self._key)
