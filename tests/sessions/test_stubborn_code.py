"""Tools, hooks and models that exit, or that wait where no cancellation reaches them."""

import sys
import threading

import anyio
import pytest

from harness import LoopRuntime, Tool
from harness.runtimes import host_calls
from harness.runtimes.loop import AssistantMessage, ToolCall, ToolMessage
from harness.testing import Call
from protocol.tasks import background
from tests.sessions.toy import Toy
from tests.watching import WAIT_S, eventually, scripted_harness, watching

pytestmark = pytest.mark.anyio

PLACES = ["tool", "before_tool", "after_tool", "follow_up", "model"]


class CallsOnce:
    """A model that calls its first tool, and replies with the result."""

    async def respond(self, request, stream):
        last = request.messages[-1]
        if isinstance(last, ToolMessage):
            return AssistantMessage(last.text)
        return AssistantMessage(calls=(ToolCall("", request.tools[0].name, "{}"),))


def tool_saying(text):
    async def say(_):
        return text

    return Tool(text, "", {}, say)


def loop_with(place, code, **options):
    model, tool, hooks = CallsOnce(), tool_saying("worked"), {}
    if place == "tool":
        tool = Tool("work", "", {}, code)
    elif place == "model":
        model.respond = code
    else:
        hooks[place] = code
    return watching(LoopRuntime(model, **hooks), tools=[tool], **options)


async def exits(*_):
    sys.exit(3)


async def exits_on_a_thread(*_):
    await anyio.to_thread.run_sync(sys.exit, 3)


class Problems(Exception):
    """It is false, as an error that lists nothing is."""

    def __len__(self):
        return 0


async def raises_a_false_error(*_):
    raise Problems


@pytest.mark.parametrize("code", [exits, exits_on_a_thread, raises_a_false_error])
@pytest.mark.parametrize(
    ("place", "state", "told"),
    [
        ("tool", "answered", ("RuntimeError: it raised SystemExit(3)", "Problems")),
        ("before_tool", "answered", "Blocked"),
        ("after_tool", "answered", "The call finished, but its result was withheld"),
        ("follow_up", "failed", ("RuntimeError: it raised SystemExit(3)", "Problems")),
        ("model", "failed", ("RuntimeError: it raised SystemExit(3)", "Problems")),
    ],
)
async def test_an_exit_fails_that_call_alone(place, state, told, code):
    async with loop_with(place, code) as r:
        receipts = [await r.say("Go.", session) for session in "ab"]
        assert await r.settled(*receipts) == [state] * 2
    assert (receipts[0].reason or receipts[0].reply).startswith(told)


@pytest.mark.parametrize(
    "message",
    [None, "text", AssistantMessage(5), AssistantMessage(calls=(ToolCall("", "worked", None),))],
)
async def test_a_model_that_returns_garbage_fails_that_run_and_the_session_goes_on(message):
    messages = [AssistantMessage("Fine."), message]

    async def respond(*_):
        return messages.pop()

    async with loop_with("model", respond) as r:
        assert await r.settled(await r.say("Go.")) == ["failed"]
        assert await r.settled(await r.say("Again.")) == ["answered"]


class OnAThread:
    def __init__(self):
        self.begun, self.proceed, self.ended = (threading.Event() for _ in range(3))

    async def __call__(self, *_):
        await anyio.to_thread.run_sync(self._wait)

    def _wait(self):
        self.begun.set()
        self.proceed.wait(WAIT_S)
        self.ended.set()

    def was_left_running(self):
        """Also lets it go, since a harness does not close before that."""
        running = self.begun.is_set() and not self.ended.is_set()
        self.proceed.set()
        return running


@pytest.fixture
def stubborn(monkeypatch):
    monkeypatch.setattr(host_calls, "GRACE_S", 0.02)
    return OnAThread()


@pytest.mark.parametrize("place", PLACES)
async def test_a_thread_does_not_hold_a_stop(place, stubborn, caplog):
    async with loop_with(place, stubborn) as r:
        receipt = await r.say("Go.")
        await eventually(stubborn.begun.is_set)
        report = await r.agent.stop("s")
        assert stubborn.was_left_running()
    assert (receipt.state, report.was_running) == ("interrupted", True)
    assert "ignored its cancellation" in caplog.text
    assert report.unconfirmed


@pytest.mark.parametrize("place", PLACES)
async def test_a_thread_does_not_hold_the_time_limit_of_a_run(place, stubborn):
    async with loop_with(place, stubborn, run_timeout_s=3600) as r:
        receipt = await r.say("Go.")
        await eventually(stubborn.begun.is_set)
        with pytest.MonkeyPatch.context() as patch:
            now = anyio.current_time
            patch.setattr(anyio, "current_time", lambda: now() + 3600)
            await r.say("This makes the session look at its clock.", mode="followup")
        await r.settled(receipt)
        assert stubborn.was_left_running()
    assert (receipt.state, receipt.code) == ("failed", "timeout")


async def test_on_either_runtime_an_exit_and_a_time_limit_go_back_to_the_model(runtime, stubborn):
    tools = [Tool("exit", "", {}, exits), Tool("slow", "", {}, stubborn, timeout_s=0.3)]
    async with scripted_harness(runtime, Call("exit"), Call("slow"), tools=tools) as r:
        assert await r.settled(await r.say("Go.")) == ["answered"]
        assert stubborn.was_left_running()
    exited, timed_out = r.model.prompts[-1].tool_results
    assert "SystemExit(3)" in exited and "slow timed out" in timed_out


async def test_on_either_runtime_a_stop_says_that_a_tool_may_go_on(runtime, stubborn):
    async with scripted_harness(runtime, Call("slow"), tools=[Tool("slow", "", {}, stubborn)]) as r:
        await r.say("Go.")
        await eventually(stubborn.begun.is_set)
        report = await r.agent.stop("s")
        assert stubborn.was_left_running()
        assert report.unconfirmed
        assert "the tool slow" in (await r.event("notice", code="stop_unconfirmed")).text
        assert await r.settled(await r.say("Again.")) == ["answered"]


async def test_authorize_on_a_thread_holds_no_stop_and_its_silence_refuses(stubborn, monkeypatch):
    monkeypatch.setattr("harness.intake.chat_commands._AUTHORIZE_TIMEOUT_S", 0.3)
    async with watching(Toy(), authorize=stubborn) as r, background() as tasks:
        tasks.start_soon(r.say, "/new")
        await eventually(stubborn.begun.is_set)
        await r.agent.stop("s")
        refusal = await r.event("receipt", state="handled")
        assert stubborn.was_left_running()
    assert "not allowed" in refusal.reply


async def test_two_harnesses_on_one_loop_keep_their_own_tools():
    loop = LoopRuntime(CallsOnce())

    async def reply(watch):
        return (await (await watch.say("Go.")).wait()).reply

    async with watching(loop, tools=[tool_saying("first")]) as first:
        async with watching(loop, tools=[tool_saying("second")]) as second:
            assert [await reply(first), await reply(second)] == ["first", "second"]
        assert await reply(first) == "first"


async def test_a_wrapper_may_open_the_loop_in_a_task_of_its_own():
    loop, wrapper = LoopRuntime(CallsOnce()), Toy()
    wrapper.run = loop.run

    async def keep_open(task_status):
        async with loop.open([tool_saying("worked")]):
            task_status.started()
            await anyio.sleep_forever()

    async with background() as tasks:
        await tasks.start(keep_open)
        async with watching(wrapper) as r:
            assert (await (await r.say("Go.")).wait()).reply == "worked"
