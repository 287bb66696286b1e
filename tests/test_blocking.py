"""`BlockingHarness`, and what a `Harness` says when it is called from the wrong place."""

import gc
import inspect
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

from harness import (
    BlockingHarness,
    ConfigError,
    Harness,
    HarnessClosed,
    Receipt,
    Role,
    Route,
    StartupError,
    Tool,
)
from harness.blocking import BlockingReceipt
from harness.testing import Gate, shell
from tests.outbox.test_message_stream import WHOLE, saying, story
from tests.sessions.toy import Toy, answer, until_stopped
from tests.watching import WAIT_S


def toy(**plays):
    return Toy(hi=saying("Één", " two", pause_s=0), long=until_stopped, **plays)


def blocking(runtime=None, **options):
    return BlockingHarness(Harness(runtime or toy(), **{"drain_s": 0} | options))


def public(kind):
    return {name for name in dir(kind) if not name.startswith("_")}


def parameters(method):
    return inspect.signature(method).parameters


def test_it_has_every_call_of_the_harness_with_the_same_arguments():
    assert public(BlockingHarness) == public(Harness) - {"store_id"}
    for name in public(BlockingHarness) - {"outboxes"}:
        method = getattr(BlockingHarness, name)
        assert parameters(method) == parameters(getattr(Harness, name)), name
        assert not inspect.iscoroutinefunction(method)
    assert public(BlockingReceipt) == public(Receipt)
    with blocking(roles={"dev": Role(reads="host")}) as agent:
        assert agent.store_id and list(agent.roles) == ["dev"]


def test_each_call_that_gives_a_receipt_gives_a_blocking_one():
    giving = {
        name
        for name, method in inspect.getmembers(Harness, inspect.iscoroutinefunction)
        if "Receipt" in str(method.__annotations__.get("return")) and not name.startswith("_")
    }
    assert giving == {"submit", "review", "compact", "report", "retry", "receipt"}

    async def broken(run):
        await answer(run)
        raise OSError

    with blocking(toy(bad=broken)) as agent:
        failed = agent.submit("s", "bad").wait()
        receipts = [failed, agent.review("s"), agent.compact("s"), agent.report("s", "x")]
        receipts += [agent.retry("s", failed.id), agent.receipt("s", failed.id)]
        assert {type(receipt) for receipt in receipts} == {BlockingReceipt}
        assert agent.receipt("s", "none") is None
        with pytest.raises(ConfigError, match="session"):
            agent.status("")


def test_receipts_streams_and_subscriptions_pass_between_threads():
    with blocking() as agent, ThreadPoolExecutor(8) as pool, agent.events("7") as events:
        receipts = list(pool.map(lambda n: agent.submit(str(n), "hi"), range(32)))
        assert list(pool.map(lambda each: story(each.stream()), receipts)) == [WHOLE] * 32
        assert {receipt.wait().reply for receipt in receipts} == {"Één two"}
        assert pool.submit(next, events).result().id == receipts[7].id
        assert next(events).type == "run.started"


def test_posts_notes_and_duties_block_too():
    with blocking() as agent, agent.outbox("chat") as posts:
        agent.submit("s", "hi", route=Route(to="#dev"))
        post = next(posts)
        assert (post.text, post.route.to, post.ack()) == ("Één two", "#dev", True)
        assert [each.name for each in agent.outboxes.backlogs()] == ["chat"]
        agent.notes("book").put("key", b"value")
        assert agent.notes("book").get("key") == b"value"
        order = []

        def take_turn(number):
            with agent.duty("one"):
                order.extend([number, agent.status("s").session, number])

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(take_turn, range(8)))
        assert order[0::3] == order[2::3] and len(order) == 24


def test_a_stream_can_be_read_again():
    with blocking() as agent:
        stream = agent.submit("s", "hi").stream()
        with stream as events:
            assert story(events) == story(stream) == story(stream) == WHOLE


def test_leaving_an_outbox_ends_another_threads_read_which_takes_no_later_post():
    with ThreadPoolExecutor(1) as pool, blocking() as agent:
        with agent.outbox("chat") as posts:
            agent.submit("s", "/status", route=Route(to="#dev"))
            assert next(posts).ack()
            reading = pool.submit(list, posts)
            with pytest.raises(TimeoutError):
                reading.result(0.1)
        assert reading.result(WAIT_S) == []
        agent.submit("s", "hi", route=Route(to="#dev")).wait()
        assert list(posts) == []
        assert next(iter(agent.outbox("chat"))).text == "Één two"


def test_a_wait_can_time_out_and_an_abandoned_stream_is_let_go():
    with blocking() as agent:
        receipt = agent.submit("s", "long")
        with pytest.raises(TimeoutError):
            receipt.wait(0.01)
        assert next(iter(receipt.stream())).state == "queued"
        gc.collect()
        assert agent._harness._host.subscribers._by_session == {}
        assert agent.stop("s").was_running and receipt.wait().state == "interrupted"


def test_closing_wakes_every_thread_and_later_calls_answer_as_the_harness_does(tmp_path):
    subscribed = threading.Barrier(3, timeout=WAIT_S)

    def read(stream):
        with stream as items:
            subscribed.wait()
            return list(items)

    with ThreadPoolExecutor(3) as pool:
        with blocking(state_dir=tmp_path) as agent:
            running = agent.submit("s", "long")
            kept = agent.submit("s", "later", mode="followup")
            readers = pool.submit(read, agent.events()), pool.submit(read, kept.stream())
            waiting = pool.submit(kept.wait)
            subscribed.wait()
        assert "run.ended" in story(readers[0].result(WAIT_S))
        assert isinstance(readers[1].exception(WAIT_S), HarnessClosed)
        assert isinstance(waiting.exception(WAIT_S), HarnessClosed)
    assert running.wait().state.final
    assert agent.submit("s", "late").code == "shutdown"
    with pytest.raises(HarnessClosed):
        agent.status("s")
    assert "midturn" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_an_error_in_the_block_comes_out_as_it_is_and_waits_for_no_drain(error):
    with pytest.raises(error), blocking(drain_s=3600) as agent:
        receipt = agent.submit("s", "long")
        raise error
    assert receipt.state.final


def test_a_start_that_fails_raises_and_leaves_no_thread():
    class Broken(Toy):
        def open(self, tools):
            raise StartupError("no binary")

    agent = blocking(Broken())
    with pytest.raises(StartupError, match="no binary"), agent:
        pass
    agent.__exit__(None, None, None)  # As a server's exit hook does, however the start went.
    assert "midturn" not in [thread.name for thread in threading.enumerate()]
    with pytest.raises(HarnessClosed, match="not open"):
        blocking().submit("s", "hi")


def test_a_plain_tool_may_call_it_in_its_runs_role_and_an_async_one_is_told_why_not():
    async def not_plain(arguments):
        return agent.status("s")

    tools = [
        Tool("plain", "", {}, lambda _: agent.submit("child", "hi").wait().role),
        Tool("not_plain", "", {}, not_plain),
    ]
    results = []

    async def use(run):
        results.extend([(await run.invoke(tool, {})).text for tool in tools])
        return await answer(run)

    roles = {name: Role(reads="host") for name in ("dev", "guest")}
    with blocking(toy(use=use), tools=tools, roles=roles, default_role="dev") as agent:
        agent.submit("s", "use", role="guest").wait()
    assert results[0] == "guest"
    assert "would freeze the harness's own event loop" in results[1]


def test_a_plain_test_steers_the_real_codex_at_a_gate(scripted_codex):
    gate = Gate()
    with scripted_codex([gate, shell("ls")]) as codex, blocking(codex.runtime()) as agent:
        agent.submit("chat", "Tidy up")
        gate.wait()
        note = agent.submit("chat", "Keep the logs")
        next(event for event in note.stream() if getattr(event, "state", None) == "sent")
        gate.release()
        assert note.wait(WAIT_S).via == "steer"
    assert codex.model.prompts[-1].user_texts == ["Tidy up", "Keep the logs"]


@pytest.mark.anyio
async def test_a_call_from_another_event_loop_raises_and_takes_no_message():
    async with (
        Harness(toy(), drain_s=0) as agent,
        agent.outbox("chat") as posts,
        agent.events("quiet") as events,
    ):
        receipt = await agent.submit("s", "long")
        await agent.submit("s", "/status", route=Route(to="#dev"))
        calls = [receipt.wait, receipt.stream().__aenter__, agent.events().__aenter__]
        calls += [lambda: agent.submit("t", "hi"), lambda: agent.stop("s"), agent.drain]
        calls += [(await anext(posts)).ack, posts.__anext__, events.__anext__]
        calls += [agent.notes("book").items]
        for call in calls:
            with pytest.raises(HarnessClosed, match="another event loop"):
                await anyio.to_thread.run_sync(anyio.run, call)
        assert (await anyio.to_thread.run_sync(agent.load)).active_sessions == 1


FORKING = """
import asyncio, os, sys, threading
from harness import BlockingHarness, Harness, HarnessClosed
from tests.sessions.toy import Toy

harness = Harness(Toy())
with BlockingHarness(harness) as agent:
    child = os.fork()
    if child == 0:
        for call in (lambda: agent.submit("s", "a"), lambda: asyncio.run(harness.submit("s", "a"))):
            try:
                call()
            except HarnessClosed as error:
                print(error)
        sys.exit()
    print(os.waitpid(child, 0)[1], agent.submit("s", "hi").wait().reply)
"""


def test_a_call_after_a_fork_raises_and_the_childs_exit_leaves_the_parent_whole(pytestconfig):
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", FORKING]
    done = subprocess.run(
        command, cwd=pytestconfig.rootpath, capture_output=True, text=True, timeout=WAIT_S
    )
    *refusals, parent = done.stdout.splitlines()
    assert len(refusals) == 2 and all("before this process was forked" in r for r in refusals)
    assert (parent, done.stderr) == ("0 Done.", "")
