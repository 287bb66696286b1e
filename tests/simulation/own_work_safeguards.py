"""The safeguards for work that Codex starts: goals, subagents and other clients' turns."""

from tests.simulation.mutation import Safeguard

_CODEX = "harness.runtimes.codex"
_ABSENCES = "remote,disconnect,host_crash,goals,subagents,neighbour"

OWN_WORK_SAFEGUARDS = {
    "end-the-subagents": Safeguard(
        f"{_CODEX}.own_work.ending",
        "await owners.settled()\n        while work.live_subagents():",
        "while False:",
        "after stop",
        "subagents",
        first_seed=1,
    ),
    "end-their-commands": Safeguard(
        f"{_CODEX}.own_work.ending",
        "await end_commands(client, work, worked)",
        "pass",
        "after stop",
        "subagents",
        first_seed=5,
    ),
    "stop-without-a-run": Safeguard(
        "harness.queue.own_work",
        "if must_stop:",
        "if False:",
        "after stop",
        "subagents",
        first_seed=23,
    ),
    "look-up-an-unnamed-subagent": Safeguard(
        f"{_CODEX}.own_work.owners",
        "if self._start_lookup and not known:",
        "if False:",
        "after stop",
        "subagents",
        first_seed=5,
    ),
    "find-the-subagents-again": Safeguard(
        f"{_CODEX}.own_work.finding",
        'if thread.status.type != "notLoaded":',
        "if False:",
        "after stop",
        "subagents,remote,host_crash",
        first_seed=2,
    ),
    "store-an-owed-stop": Safeguard(
        "harness.queue.from_people",
        "work.stored.unfinished, work.stored.owed_stop",
        "work.stored.unfinished, None",
        "after stop",
        "subagents,remote,host_crash",
        first_seed=177,
    ),
    "stop-all-ends-all": Safeguard(
        "harness.queue.from_people",
        "state.work.ends_background |= fact.background",
        "pass",
        "after stop",
        "subagents",
        first_seed=17,
    ),
    "a-stop-pauses-the-goal": Safeguard(
        "harness.queue.from_people",
        "if reach.may_end(role, state.work.goal_origin.role):",
        "if False:",
        "after stop",
        "goals",
    ),
    "pause-a-last-moment-goal": Safeguard(
        "harness.queue.goals",
        "if work.owed_stop and work.owed_stop != SHUTDOWN:",
        "if False:",
        "after stop",
        "goals,stall",
        first_seed=31,
    ),
    "wait-for-the-next-turn": Safeguard(
        f"{_CODEX}.driver",
        "await keeper.settle(self.tracker.outcome, self.tracker.id)",
        "pass",
        "after stop",
        "goals",
        first_seed=5,
    ),
    "follow-a-foreign-turn": Safeguard(
        "harness.queue.own_work", "if work.activity.turn:", "if False:", "unseen", "neighbour"
    ),
    "hold-the-goal-back": Safeguard(
        f"{_CODEX}.own_work.goals",
        "await self._run.wait_goal_held(objective)",
        "await self._run.wait_stopping()",
        "fair",
        "goals",
        first_seed=2,
    ),
    "a-goal-gives-up-its-slot": Safeguard(
        "harness.sessions.lanes",
        "return bool(traffic.waiting) or len(",
        "return len(",
        "fair",
        "goals",
        first_seed=175,
    ),
    "a-goal-waits-for-a-slot": Safeguard(
        "harness.queue.scheduling",
        "Slot(work.goal_origin.lane, Priority.NORMAL)",
        "Slot(work.goal_origin.lane, Priority.NORMAL, at_once=True)",
        "lanes",
        "goals",
        first_seed=41,
    ),
    "a-recovery-waits-for-a-slot": Safeguard(
        "harness.queue.own_work",
        "if state.needs_recovery and (work.unfinished or work.owed_stop) and not",
        "if state.needs_recovery and not",
        "lanes",
        "neighbour,host_crash",
        first_seed=13,
    ),
    "search-for-subagents-again": Safeguard(
        f"{_CODEX}.runner",
        "if turn.found_running or work.live_subagents():",
        "if False:",
        "after stop",
        _ABSENCES,
        first_seed=40,
    ),
    "end-an-unheard-interrupts-commands": Safeguard(
        f"{_CODEX}.tracking.tracker",
        " or self._found_interrupted or ",
        " or ",
        "stopped",
        _ABSENCES,
        first_seed=16,
    ),
    "get-back-under-the-limit": Safeguard(
        "harness.sessions.lanes",
        "if traffic.waiting and len(traffic.running) < self.limit(ticket.slot.lane):",
        "if traffic.waiting:",
        "lanes",
        "neighbour",
        first_seed=7,
    ),
    "a-subagent-is-not-its-parent": Safeguard(
        f"{_CODEX}.router",
        "        if turn:\n            turn.hear(event)",
        "        if turn:\n            turn.hear(event)\n"
        "        elif work and work.thread in self.turns and hasattr(event, 'item'):\n"
        "            self.turns[work.thread].tracker.items.completed(event.item)",
        "subagent",
        "subagents",
    ),
}
