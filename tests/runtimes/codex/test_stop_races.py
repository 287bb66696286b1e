"""Work that could slip past a stop, at moments that the real Codex does not hit on demand."""

from types import SimpleNamespace

import anyio

from harness.queue.work import Goal
from harness.runtimes import Decision
from harness.runtimes.codex import orphans, requests
from harness.runtimes.codex.own_work.goals import GoalKeeper
from harness.runtimes.codex.own_work.session_work import Child, SessionWork
from harness.runtimes.codex.tracking.subagent import SubagentTracker
from protocol import ServerRequest, messages
from protocol.tasks import background
from tests.puppet import puppeted
from tests.watching import virtual_time


@virtual_time
async def test_orphans_are_looked_for_from_the_start_of_a_turn_that_is_older_than_its_run(
    monkeypatch, tmp_path
):
    async def in_place(function, *arguments, **_):
        return function(*arguments)  # Virtual time would race ahead of a thread.

    searches, ticks = [], iter(range(1, 100))
    monkeypatch.setattr(anyio.to_thread, "run_sync", in_place)
    monkeypatch.setattr(orphans, "now_ticks", lambda: next(ticks))
    monkeypatch.setattr(orphans, "end_orphans", lambda _, since: searches.append(since))
    async with puppeted() as r, anyio.create_task_group() as tasks:
        # Only a local Codex has its orphans looked for.
        r.agent.runtime._servers._openings[0].runner._folder = tmp_path
        receipt = await r.say("start")
        turn = await r.codex.turn()
        await turn.answer()
        await r.settled(receipt)
        before = next(ticks)
        turn.id = "codex-own"
        await turn.notify("turn/started", turn={"id": turn.id})
        await r.event("run.started", kind="agent")
        tasks.start_soon(r.agent.stop, "s")
        await (await r.codex.expect("turn/interrupt")).reply()
        await turn.end("interrupted")
    # The clock is read once for the turn, and then for its run.
    assert (searches, next(ticks)) == ([before + 1], before + 3)


@virtual_time
async def test_a_pause_that_was_cancelled_on_its_way_is_sent_again_in_the_next_turn():
    sent, may_send = [], anyio.Event()

    async def request(method, params):
        await may_send.wait()
        sent.append((method, params["status"]))

    async def at_once(*_):
        pass

    client = SimpleNamespace(request=request)
    run = SimpleNamespace(wait_goal_held=at_once)
    work = SessionWork("s", line=None)
    work.thread, work.goal.goal = "thread", Goal("Reach it.")
    async with background() as tasks:
        with GoalKeeper(client, work, run, tasks):
            await anyio.sleep(1)
    may_send.set()
    for _ in range(2):
        async with background() as tasks:
            with GoalKeeper(client, work, run, tasks):
                await anyio.sleep(1)
    assert sent == [("thread/goal/set", "paused")]


@virtual_time
async def test_a_goal_that_replaces_another_within_one_read_is_paused_when_it_is_held():
    sent, held = [], {"First.": anyio.Event(), "Second.": anyio.Event()}

    async def request(method, params):
        await anyio.lowlevel.checkpoint()
        sent.append(params["status"])

    client = SimpleNamespace(request=request)
    run = SimpleNamespace(wait_goal_held=lambda objective: held[objective].wait())
    work = SessionWork("s", line=None)
    work.thread, work.goal.goal = "thread", Goal("First.")
    async with background() as tasks:
        with GoalKeeper(client, work, run, tasks):
            await anyio.sleep(1)
            held["First."].set()
            work.goal.goal = Goal("Second.")
            work.on_goal_active()
            await anyio.sleep(1)
            assert (sent, work.goal.active) == ([], Goal("Second."))
            held["Second."].set()
            await anyio.sleep(1)
    assert sent == ["paused"]


@virtual_time
async def test_a_subagents_command_whose_start_went_unheard_is_known_from_its_approval():
    async def commands_after(outcome):
        async def ask(_):
            return Decision(outcome)

        tracker = SubagentTracker("child", "root", "help")
        tracker.running("")
        params = {"itemId": "call", "command": "make"}
        request = ServerRequest(1, "item/commandExecution/requestApproval", params)
        await requests.answer_subagent(request, Child(tracker, SimpleNamespace(ask=ask), None))
        tracker.hear(messages.TurnCompleted("child", messages.Turn("turn", "completed")))
        return [item.command for item in tracker.commands]

    assert await commands_after("approved") == ["make"]
    assert await commands_after("denied") == []
