"""The child process, with a shell script in Codex's place."""

import pytest

import protocol
from protocol.transports.stdio import STDERR_KEPT_BYTES
from tests.watching import eventually, processes, script

pytestmark = pytest.mark.anyio


async def test_a_frame_of_64_mib_passes_and_one_past_the_limit_is_cut_down(tmp_path):
    binary = script(tmp_path, f"head -c {64 << 20} /dev/zero; echo; cat")
    async with protocol.stdio(binary) as child:
        assert [len(frame) for frame in await child.receive()] == [64 << 20]
    async with protocol.stdio(binary, max_frame_bytes=1000) as child:
        assert [len(frame) for frame in await child.receive()] == [500]
        await child.send(b"next")
        assert await child.receive() == [b"next"]


async def test_a_flood_on_stderr_stalls_nothing_and_its_end_is_quoted(tmp_path):
    body = "head -c 1048576 /dev/zero | tr '\\0' x >&2; printf 'last words' >&2; exit 3"
    with pytest.raises(protocol.ConnectionClosed, match="status 3") as raised:
        async with protocol.connect(protocol.stdio(script(tmp_path, body))):
            pass
    assert str(raised.value).endswith("xlast words")
    assert len(str(raised.value)) < STDERR_KEPT_BYTES + 100


async def test_the_child_gets_none_of_our_secrets(tmp_path, monkeypatch):
    monkeypatch.setenv("MIDTURN_TOKEN", "secret")
    binary = script(tmp_path, 'echo "$MIDTURN_TOKEN|$CODEX_HOME|$1"')
    async with protocol.stdio(binary, home=tmp_path) as child:
        assert await child.receive() == [f"|{tmp_path}|app-server".encode()]


async def test_a_child_that_ignores_the_end_of_its_input_is_killed_with_its_children(tmp_path):
    binary = script(tmp_path, f"sh -c 'echo; sleep 100; : {tmp_path}' & wait")
    async with protocol.stdio(binary) as child:
        await child.receive()
        assert processes(lambda _, line: str(tmp_path) in line)
    await eventually(lambda: not processes(lambda _, line: str(tmp_path) in line))


async def test_a_missing_binary_says_what_to_do(tmp_path):
    with pytest.raises(protocol.BinaryNotFound, match="`codex` extra"):
        async with protocol.connect(protocol.stdio(tmp_path / "codex")):
            pass
