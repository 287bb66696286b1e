"""Goals: Codex starts one turn after another by itself while a thread's goal is active."""

import json
from typing import Any

from harness.conformance.suite import Checks, expect, same
from harness.conformance.under_test import CodexUnderTest, refused
from harness.testing import Fail, Gate, Pause
from protocol import RpcError, SteerRefused, WrongTurn

checks = Checks[CodexUnderTest]()

_OBJECTIVE = "count the stars"


async def _set_goal(codex: CodexUnderTest, **fields: Any) -> None:
    await codex.call("thread/goal/set", **fields)


async def _stored_status(codex: CodexUnderTest) -> str | None:
    goal = (await codex.call("thread/goal/get")).get("goal") or {}
    return goal.get("status")


def _announced_statuses(codex: CodexUnderTest) -> list[str]:
    """Without repeats: the notification also comes whenever the goal's tokens change."""
    return list(dict.fromkeys(each["goal"]["status"] for each in codex.all("thread/goal/updated")))


async def _hold_goal_turn(codex: CodexUnderTest, **fields: Any) -> Gate:
    """Give a new thread a goal, and hold the turn that follows in its first model call."""
    gate = Gate()
    codex.model.add([gate, "held answer"])
    codex.model.default = Pause()
    await codex.new_thread()
    await _set_goal(codex, objective=_OBJECTIVE, status="active", **fields)
    same("the stored status", await _stored_status(codex), "active")
    await codex.follow_turn(0)
    await codex.reach(gate)
    return gate


async def _expect_last_turn(codex: CodexUnderTest) -> None:
    await codex.settle()
    expect(codex.all("turn/started")[-1]["turn"]["id"] == codex.turn, "a further turn started")


async def _expect_note_in_this_turn(codex: CodexUnderTest, gate: Gate) -> None:
    gate.release()
    await codex.ended()
    items = [each for each in codex.all("item/completed") if each["item"].get("clientId") == "note"]
    same("the turn of each echo", [each["turnId"] for each in items], [codex.turn])
    await codex.until(lambda: codex.model.prompts[1:], "a second call to the model")
    same("the second prompt", codex.model.prompts[1].user_texts, ["note"])


@checks.add("goal.own-turn")
async def own_turn(codex: CodexUnderTest) -> None:
    """A goal that the model sets is announced, and a turn with no user message follows."""
    codex.model.default = Pause()
    await codex.run(
        "first", lambda prompt: prompt.call("create_goal", {"objective": _OBJECTIVE}), "goal set"
    )
    same("the announced statuses", _announced_statuses(codex), ["active"])
    await codex.follow_turn(1)
    await codex.until(lambda: codex.model.prompts[2:], "the goal's call to the model")
    same("user messages", len(codex.items("userMessage")), 1)


@checks.add("goal.activate")
async def activate(codex: CodexUnderTest) -> None:
    """Setting an active goal on an idle thread starts a turn, in which the model sees it."""
    await _hold_goal_turn(codex)
    prompt = json.dumps(codex.model.prompts[0].input)
    expect(_OBJECTIVE in prompt, "the objective is not in the prompt")


@checks.add("goal.complete")
async def complete(codex: CodexUnderTest) -> None:
    """A goal that the model completes is announced before the turn ends, and starts no other."""
    gate = await _hold_goal_turn(codex)
    codex.model.add(lambda prompt: prompt.call("update_goal", {"status": "complete"}), "done")
    gate.release()
    await codex.follow_turn(1)
    await codex.ended()
    same("the announced statuses", _announced_statuses(codex), ["active", "complete"])
    await _expect_last_turn(codex)


@checks.add("goal.budget")
async def budget(codex: CodexUnderTest) -> None:
    """A goal that has used up its tokens ends as budgetLimited."""
    (await _hold_goal_turn(codex, tokenBudget=1)).release()
    await codex.ended()
    same("the announced statuses", _announced_statuses(codex), ["active", "budgetLimited"])
    await _expect_last_turn(codex)


@checks.add("goal.failure")
async def failure(codex: CodexUnderTest) -> None:
    """A failed turn blocks its goal, which then starts no other."""
    gate = await _hold_goal_turn(codex)
    codex.model.add(Fail(400))
    gate.release()
    await codex.follow_turn(1)
    await codex.ended("failed")
    await _expect_last_turn(codex)
    same("the announced statuses", _announced_statuses(codex), ["active", "blocked"])


@checks.add("goal.steer")
async def steer(codex: CodexUnderTest) -> None:
    """A goal's turn can be steered."""
    gate = await _hold_goal_turn(codex)
    codex.model.add("with the note")
    await codex.steer("note", "note")
    await _expect_note_in_this_turn(codex, gate)


@checks.add("goal.start-joins")
async def start_joins(codex: CodexUnderTest) -> None:
    """A turn/start that meets a goal's turn returns that turn's id, and its input enters it."""
    gate = await _hold_goal_turn(codex)
    codex.model.add("with the note")
    joined = await codex.client.start_turn(codex.thread, "note", client_id="note")
    await _expect_note_in_this_turn(codex, gate)
    same("the turn in the reply", joined.id, codex.turn)


@checks.add("goal.pause")
async def pause(codex: CodexUnderTest) -> None:
    """A pause lets the running turn finish and prevents the next, until the goal is activated."""
    gate = await _hold_goal_turn(codex)
    await _set_goal(codex, status="paused")
    gate.release()
    await codex.ended()
    await _expect_last_turn(codex)
    await _set_goal(codex, status="active")
    await codex.follow_turn(1)


@checks.add("goal.clear")
async def clear(codex: CodexUnderTest) -> None:
    """Clearing a goal is announced, lets the running turn finish, and prevents the next."""
    gate = await _hold_goal_turn(codex)
    await codex.call("thread/goal/clear")
    gate.release()
    await codex.ended()
    await _expect_last_turn(codex)
    same("announcements", len(codex.all("thread/goal/cleared")), 1)
    same("the stored status", await _stored_status(codex), None)


@checks.add("goal.stop-between-turns")
async def stop_between_turns(codex: CodexUnderTest) -> None:
    """Between a goal's turns, a pause and then an interrupt with no id leave no turn running.

    The next turn may be announced only after the pause's reply, so its id cannot be waited for.
    """
    (await _hold_goal_turn(codex)).release()
    await codex.ended()
    await _set_goal(codex, status="paused")
    await codex.call("turn/interrupt", turnId="")
    await codex.settle()

    async def all_ended() -> None:
        await codex.follow_turn(len(codex.all("turn/started")) - 1)
        await codex.ended(None)

    expect(await codex.happens_soon(all_ended()), "a turn runs on")


@checks.add("goal.probe")
async def probe(codex: CodexUnderTest) -> None:
    """After a pause between a goal's turns, a refused steer names the next turn if there is one."""
    (await _hold_goal_turn(codex)).release()
    await codex.ended()
    await _set_goal(codex, status="paused")
    error = await refused(SteerRefused, codex.client.steer_turn(codex.thread, "none", "?"))
    if isinstance(error, WrongTurn) and error.active_turn_id != codex.turn:
        await codex.follow_turn(1)
        same("the turn in the refusal", error.active_turn_id, codex.turn)
    await _expect_last_turn(codex)


@checks.add("goal.unloaded")
async def unloaded(codex: CodexUnderTest) -> None:
    """A goal can be read and paused before its thread is resumed, and then starts no turn."""
    await _hold_goal_turn(codex)
    await codex.restart()
    same("the stored status", await _stored_status(codex), "active")
    await _set_goal(codex, status="paused")
    await codex.client.resume_thread(codex.thread)
    await _expect_last_turn(codex)


@checks.add("goal.resume")
async def resume(codex: CodexUnderTest) -> None:
    """Resuming a thread announces its active goal, which then starts a turn."""
    await _hold_goal_turn(codex)
    await codex.restart()
    codex.notifications.clear()
    await codex.client.resume_thread(codex.thread)
    await codex.follow_turn(0)
    same("the announced statuses", _announced_statuses(codex), ["active"])


@checks.add("goal.refusals")
async def refusals(codex: CodexUnderTest) -> None:
    """A pause with no goal, and a request with goals turned off, get refusals that say so."""
    await codex.run("first")
    error = await refused(RpcError, _set_goal(codex, status="paused"))
    expect("no goal exists" in error.message, f"the refusal is not recognised: {error}")
    codex.configure("[features]", "[features]\ngoals = false")
    await codex.restart()
    error = await refused(RpcError, codex.call("thread/goal/get"))
    expect("feature is disabled" in error.message, f"the refusal is not recognised: {error}")


@checks.add("quirk.goal-outlives")
async def goal_outlives(codex: CodexUnderTest) -> bool:
    """An interrupt of a goal's turn leaves the goal active."""
    await _hold_goal_turn(codex)
    await codex.interrupt()
    return await _stored_status(codex) == "active"
