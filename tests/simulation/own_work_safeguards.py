"""The safeguards for work that Codex starts: goals, subagents and other clients' turns."""

from tests.simulation.mutation import Safeguard

_CODEX = "harness.runtimes.codex"

OWN_WORK_SAFEGUARDS = {
    "end-the-subagents": Safeguard(
        f"{_CODEX}.family.step",
        "if member.is_subagent and stop.scope.subagents:",
        "if False:",
        "after stop",
        "subagents",
        first_seed=1,
    ),
    "end-their-commands": Safeguard(
        f"{_CODEX}.family.step",
        "return member.life is Life.IDLE and (scope.subagents or member.root in scope.background)",
        "return False",
        "after stop",
        "subagents",
        first_seed=3,
    ),
    "stop-without-a-run": Safeguard(
        "harness.queue.own_work",
        "if must_stop:",
        "if False:",
        "after stop",
        "subagents",
        first_seed=28,
    ),
    "look-up-an-unnamed-subagent": Safeguard(
        f"{_CODEX}.router",
        "if link and link.tasks and self._may_be_ours(thread):",
        "if False:",
        "unseen",
        "subagents,outsider",
        first_seed=10,
    ),
    "find-the-subagents-again": Safeguard(
        f"{_CODEX}.family.runner",
        "await self._owner.take_snapshot(link, after_gap=self._shared.is_remote)",
        "pass",
        "after stop",
        scenario=(
            "test_a_subagents_command_is_ended_after_its_host_and_codex_were_killed",
            "goes on",
        ),
    ),
    "store-an-owed-stop": Safeguard(
        "harness.queue.from_people",
        "work.stored.unfinished, work.stored.owed_stop",
        "work.stored.unfinished, None",
        "after stop",
        scenario=(
            "test_a_stop_ends_a_subagent_although_its_host_died_before_the_interrupt_arrived",
        ),
    ),
    "stop-all-ends-all": Safeguard(
        "harness.queue.from_people",
        "state.work.ends_background |= fact.background",
        "pass",
        "after stop",
        "subagents",
        first_seed=33,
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
        scenario=("test_a_goal_that_the_model_sets_while_a_stop_is_on_its_way_is_paused",),
    ),
    "wait-for-the-next-turn": Safeguard(
        f"{_CODEX}.family.step",
        "return family.root is None or _goal_is_settled(family, family.root)",
        "return True",
        "after stop",
        "goals",
    ),
    "follow-a-foreign-turn": Safeguard(
        "harness.queue.own_work", "if work.activity.turn:", "if False:", "unseen", "neighbour"
    ),
    "hold-the-goal-back": Safeguard(
        f"{_CODEX}.family.owner",
        "await active.run.wait_goal_held(objective)",
        "await active.run.wait_stopping()",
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
        first_seed=210,
    ),
    "a-goal-waits-for-a-slot": Safeguard(
        "harness.queue.scheduling",
        "Slot(work.goal_origin.lane, Priority.NORMAL)",
        "Slot(work.goal_origin.lane, Priority.NORMAL, at_once=True)",
        "lanes",
        scenario=("test_a_new_goal_waits_for_a_slot",),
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
        f"{_CODEX}.family.step",
        "stop.is_done = is_confirmed and family.recheck_at is None",
        "stop.is_done = not (is_busy or own_turn_goes_on)",
        "after stop",
        scenario=("test_a_stop_ends_a_subagents_command_that_began_unheard_and_is_not_listed_yet",),
    ),
    "end-an-unheard-interrupts-commands": Safeguard(
        f"{_CODEX}.family.turn",
        "is_interrupted = self._found_interrupted or ",
        "is_interrupted = ",
        "stopped",
        scenario=(
            "test_the_command_of_a_turn_that_was_interrupted_unheard_is_ended",
            "kill_host",
            "never begins",
        ),
    ),
    "get-back-under-the-limit": Safeguard(
        "harness.sessions.lanes",
        "if traffic.waiting and len(traffic.running) < self.limit(ticket.slot.lane):",
        # The session would otherwise notice that the lane is too full, and give the slot back.
        "self.is_crowded_out = lambda ticket: False\n        if traffic.waiting:",
        "lanes",
        scenario=(
            "test_a_lane_that_another_clients_turn_has_overfilled_admits_nobody_until_it_has_room",
        ),
    ),
    "a-subagent-is-not-its-parent": Safeguard(
        f"{_CODEX}.family.step",
        "    if member is family.root:\n        turn = family.turn\n",
        "    if member.is_subagent and family.turn and hasattr(event, 'item'):\n"
        "        family.turn.items.hear(event)\n"
        "    if member is family.root:\n        turn = family.turn\n",
        "subagent",
        "subagents",
        first_seed=2,
    ),
    "repeat-an-unanswered-pause": Safeguard(
        f"{_CODEX}.family.step",
        "case _ if is_refusal and not isinstance(request, state.TakeSnapshot):",
        "case _ if not isinstance(request, state.TakeSnapshot):",
        "after stop",
        scenario=("test_an_unanswered_pause_is_repeated", "a stop", "lost"),
    ),
    "keep-a-slot-to-its-turn": Safeguard(
        f"{_CODEX}.family.runner",
        "elif self._run.kind is RunKind.AGENT and self._family.lost_turn:",
        "elif False:",
        "lanes",
        scenario=("test_a_goal_does_not_start_in_the_slot_that_their_turn_got",),
    ),
}
