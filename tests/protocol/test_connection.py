"""The JSON-RPC layer, against a peer that the test plays."""

import json
import tracemalloc
from contextlib import asynccontextmanager

import anyio
import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import protocol
from protocol.connection import MAX_IN_FLIGHT, open_connection
from protocol.messages import NOTIFICATIONS
from protocol.transports.base import LineSplitter
from tests.watching import virtual_time


class Peer:
    def __init__(self, end):
        self.end = end

    async def read(self):
        return [json.loads(frame) for frame in await self.end.receive()]

    async def write(self, **frame):
        await self.end.send(json.dumps(frame).encode())


@asynccontextmanager
async def talking(**options):
    ours, theirs = protocol.memory_pair()
    async with open_connection(ours, **options) as connection, anyio.create_task_group() as tasks:
        yield connection, Peer(theirs), tasks


async def failing(connection, error, match=None):
    with pytest.raises(error, match=match):
        await connection.request("ping")


@virtual_time
async def test_requests_in_flight_are_bounded_and_each_gets_its_own_reply():
    async def ask(number):
        assert json.loads(bytes(await connection.request("echo", number))) == number

    async with talking() as (connection, peer, tasks):
        for number in range(400):
            tasks.start_soon(ask, number)
        waves = []
        while sum(waves) < 400:
            await anyio.sleep(1)
            waves.append(len(frames := await peer.read()))
            for frame in reversed(frames):
                await peer.write(id=frame["id"], result=frame["params"])
    assert max(waves) == MAX_IN_FLIGHT


@virtual_time
async def test_a_request_with_no_reply_times_out_unrepeated_and_a_late_reply_is_harmless():
    async with talking(timeout_s=7) as (connection, peer, _):
        await failing(connection, protocol.RequestTimeout, "ping in 7 s")
        [frame] = await peer.read()
        await peer.write(id=frame["id"], result={})
        await anyio.sleep(1)
        assert (connection.failure, "jsonrpc" in frame) == (None, False)


@virtual_time
async def test_an_overloaded_server_is_asked_again_ever_more_slowly_until_the_deadline():
    async with talking(timeout_s=3) as (connection, peer, tasks):
        tasks.start_soon(failing, connection, protocol.Overloaded)
        times = []
        with anyio.move_on_after(10):
            while True:
                [frame] = await peer.read()
                times.append(round(anyio.current_time(), 2))
                await peer.write(id=frame["id"], error={"code": -32001, "message": "busy"})
    assert times == [0, 0.05, 0.15, 0.35, 0.75, 1.55]


@virtual_time
async def test_a_slow_handler_blocks_nothing_and_one_that_raises_still_answers():
    async def handle(request):
        if request.method == "slow":
            await anyio.sleep_forever()
        raise KeyError("oops")

    async with talking(on_request=handle) as (_, peer, _):
        await peer.write(id=0, method="slow")
        await peer.write(id=1, method="broken")
        [frame] = await peer.read()
    assert (frame["id"], frame["error"]["code"]) == (1, -32603)


@virtual_time
async def test_closing_fails_the_requests_in_flight_and_all_later_ones():
    async with talking() as (connection, peer, tasks):
        tasks.start_soon(failing, connection, protocol.ConnectionClosed)
        await peer.read()
        peer.end.close()
        await connection.wait_closed()
        await failing(connection, protocol.ConnectionClosed)
    assert anyio.current_time() == 0


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["threadId", "turnId", "turn", "item", "id"]), inner)
    ),
    max_leaves=5,
)
methods = st.sampled_from(list(NOTIFICATIONS))
keys = {"id": values, "method": methods | values, "params": values, "error": values}
frames = st.binary() | st.fixed_dictionaries({}, optional=keys).map(
    lambda f: json.dumps(f).encode()
)
NASTY = [
    b"[" * 100_000,
    b'{"id":1,"method":"m","params":' + b"[" * 900 + b"]" * 900 + b"}",
    b'{"id":1,"method":"m","params":1e999}',
    b'{"id":1,"method":"m","params":"\xff"}',
    b'{"method":"item/agentMessage/delta","params":{"threadId":"\xff"}}',
    b'{"method":"item/agentMessage/delta","params":{"threadId":"\\ud800"}}',
]


@pytest.mark.slow
@settings(max_examples=300)
@given(st.lists(frames | st.sampled_from(NASTY), max_size=4))
@virtual_time
async def test_no_frame_can_stop_the_connection(junk):
    heard = []

    def hear(notification):
        try:
            notification.typed()
        except protocol.ProtocolViolation as error:
            assert notification.method in str(error)
        heard.append(notification.method)

    async with talking(on_notification=hear) as (connection, peer, _):
        for frame in junk:
            await peer.end.send(frame)
        await peer.write(method="still/here")
        await anyio.sleep(1)
        assert (connection.failure, heard[-1]) == (None, "still/here")


@given(st.lists(st.binary(max_size=6) | st.just(b"\n")))
def test_lines_do_not_depend_on_how_the_stream_is_cut(chunks):
    splitter = LineSplitter()
    lines = [line for chunk in chunks for line in splitter.feed(chunk)]
    assert lines == b"".join(chunks).split(b"\n")[:-1]


@virtual_time
async def test_the_end_is_told_once_to_whoever_is_watching_then_or_later():
    told, failure = [], protocol.ConnectionClosed("gone")
    async with talking() as (connection, _, _):
        with connection.on_close(lambda error: told.append(("left", error))):
            pass
        with connection.on_close(lambda error: told.append(("during", error))):
            connection.close(failure)
            connection.close(protocol.ConnectionClosed("again"))
        with connection.on_close(lambda error: told.append(("after", error))):
            pass
    assert told == [("during", failure), ("after", failure)]


def abridged(frame, limit_bytes=600, **spacing):
    """As a transport with that limit gives it, when it arrives in small pieces."""
    line, lines = json.dumps(frame, **spacing).encode() + b"\n", LineSplitter(limit_bytes)
    [found] = [each for at in range(0, len(line), 97) for each in lines.feed(line[at : at + 97])]
    return found


AWKWARD = st.text('a"\\{}[],:\né😀', max_size=30)
BULK = st.recursive(
    AWKWARD | st.integers() | st.none(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(AWKWARD, inner, max_size=4),
    max_leaves=12,
)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(BULK, AWKWARD, st.booleans(), st.sampled_from([(",", ":"), (", ", ": ")]))
def test_a_frame_past_the_limit_keeps_what_says_whose_it_is(bulk, text, escaped, separators):
    decoy = {"threadId": "other", "bulk": bulk}
    for result in ([bulk, decoy] * 40, f"{text}x" * 700, {f"{text}k" * 700: decoy}):
        item = {"type": "mcpToolCall", "id": "call", "result": result}
        params = {"item": item, "threadId": "thread", "turnId": "turn"}
        frame = {"method": "item/completed", "params": params, "id": 7}
        spacing = {"ensure_ascii": escaped, "separators": separators}
        found = msgspec.json.decode(abridged(frame, **spacing))
        assert found.pop("abridged") == len(json.dumps(frame, **spacing).encode())
        found["params"]["item"]["result"] = result
        assert found == frame


def test_a_frame_past_the_limit_is_not_kept_and_the_next_is_whole():
    lines, piece = LineSplitter(100_000), b"x" * 10_000
    tracemalloc.start()
    lines.feed(b'{"id":1,"result":"')
    for _ in range(1000):
        lines.feed(piece)
    large, small = lines.feed(b'"}\n{"id":2}\n')
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert json.loads(large)["result"].endswith("10,000,020 bytes are too many for one frame.]")
    assert (small, peak < 300_000) == (b'{"id":2}', True)


@virtual_time
async def test_a_frame_past_the_limit_fails_its_own_request_and_no_other():
    heard, asked = [], []

    async def approve(request):
        asked.append(request)

    async with talking(on_notification=heard.append, on_request=approve) as (
        connection,
        peer,
        tasks,
    ):
        tasks.start_soon(failing, connection, protocol.FrameTooLarge, "ping is too large: 1,023")
        [request] = await peer.read()
        await peer.end.send(abridged({"id": request["id"], "result": "x" * 1000}))
        await peer.end.send(abridged({"method": "news", "params": {"a": "x" * 1000, "b": 1}}))
        await peer.end.send(abridged({"method": "approve", "id": 0, "params": {"a": "x" * 1000}}))
        [refusal] = await peer.read()
        assert (refusal["id"], asked) == (0, [])
        assert "too large" in refusal["error"]["message"]
        assert [each.params["b"] for each in heard] == [1]
        assert connection.failure is None
