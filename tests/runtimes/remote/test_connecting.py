"""The real Codex's listeners: each kind of URL, the token, and large frames."""

import base64
import io
import logging
import random
import socket
import ssl
import subprocess
import tempfile
import traceback

import pytest
from PIL import Image

from harness import CodexRuntime, ConfigError, Harness, StartupError
from harness.testing import Gate, Say, ScriptedModel
from protocol import ConnectionClosed, FrameTooLarge, connect
from protocol.transports.websocket import websocket
from tests.runtimes.remote.network import TOKEN, Network, Server, codex_at, remote, served
from tests.watching import watching

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    """A throwaway certificate for 127.0.0.1, and a server's context that presents it."""
    folder = tmp_path_factory.mktemp("tls")
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2 "
        "-subj /CN=test -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem"
    )
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "cert.pem", folder / "key.pem")
    return folder / "cert.pem", context


async def steers(runtime, model):
    model.add(Say("To A.", gate=(gate := Gate())), "To both.")
    async with watching(runtime) as r:
        a = await r.say("A")
        await gate.reached()
        b = await r.say("B")
        await r.reach(b, "sent")
        gate.release()
        assert await r.settled(a, b) == ["answered", "answered"]
    assert (b.via, b.reply, model.prompts[-1].user_texts) == ("steer", "To both.", ["A", "B"])


async def refusal(runtime):
    with pytest.raises(StartupError) as caught:
        async with Harness(runtime):
            pass
    return caught.value


async def test_a_unix_socket():
    # Under pytest's own folder the path could be too long for a socket.
    with tempfile.TemporaryDirectory() as folder:
        async with ScriptedModel() as model, Server(model, f"unix://{folder}/codex.sock") as server:
            await steers(codex_at(server.url, model, token=None), model)


async def test_tls_needs_a_certificate_that_is_trusted(certificate, monkeypatch):
    path, context = certificate
    async with served() as (model, server, _), Network(server, context) as proxy:
        assert "CERTIFICATE_VERIFY_FAILED" in str(await refusal(codex_at(proxy.url, model)))
        monkeypatch.setenv("SSL_CERT_FILE", str(path))
        await steers(codex_at(proxy.url, model), model)


async def test_only_the_right_token_gets_in_and_no_token_is_ever_shown(caplog, tmp_path):
    caplog.set_level(logging.DEBUG)
    other, cassette = "wrong-token-0123456789", tmp_path / "remote.jsonl"
    async with served() as (model, server, _):
        wrong = await refusal(codex_at(server.url, model, token=other))
        missing = await refusal(codex_at(server.url, model, token=None))
        as_saved = f"\ufeff{TOKEN}\r\n"
        await steers(codex_at(server.url, model, token=as_saved, record=cassette), model)
    assert str(wrong) == f"Codex at {server.url} refused the token (HTTP 401)"
    assert str(missing) == f"Codex at {server.url} needs a token (HTTP 401)"
    shown = "".join([caplog.text, cassette.read_text(), *traceback.format_exception(wrong)])
    assert "turn/steer" in shown and "Switching Protocols" in shown
    assert TOKEN not in shown and other not in shown


@pytest.mark.parametrize(
    ("url", "token", "complaint"),
    [
        ("http://127.0.0.1:{port}", None, "must be ws://HOST:PORT"),
        ("127.0.0.1:{port}", None, "must be ws://HOST:PORT"),
        ("ws://127.0.0.1:port", None, "must be ws://HOST:PORT"),
        ("unix://", None, "must be ws://HOST:PORT"),
        ("ws://me:secret@127.0.0.1:{port}", None, "no user name or password"),
        ("ws://127.0.0.1:{port}", "secret\nsecond line", "one line of ASCII"),
        ("ws://127.0.0.1:{port}", " ", "not empty"),
        ("ws://127.0.0.1:{port}/?key=secret", None, "cannot reach Codex at ws://127.0.0.1:"),
        ("unix://{folder}/none", None, "cannot reach Codex at unix://"),
    ],
)
async def test_a_bad_address_is_named_at_start_up(url, token, complaint, tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = url.format(port=deaf.getsockname()[1], folder=tmp_path)
        error = str(await refusal(CodexRuntime(url=url, token=token)))
    assert complaint in error and "secret" not in error


async def test_a_token_never_leaves_the_machine_in_clear(monkeypatch):
    monkeypatch.setattr("httpx.AsyncHTTPTransport", lambda **_: pytest.fail("it connected"))
    error = await refusal(CodexRuntime(url="ws://codex.invalid:4500", token=TOKEN))
    assert "use wss://" in str(error) and TOKEN not in str(error)


async def test_a_server_that_is_no_websocket():
    async with ScriptedModel() as model:
        error = await refusal(CodexRuntime(url=model.base_url.replace("http", "ws")))
    assert "did not open a websocket (HTTP 404)" in str(error)


async def test_the_guard_is_refused_at_start_up(tmp_path):
    error = await refusal(CodexRuntime(url=f"unix://{tmp_path}/none", guard=True))
    assert "guard cannot be installed on a remote" in str(error)


def test_a_token_without_a_url_is_not_ignored():
    with pytest.raises(ConfigError, match="needs a url"):
        CodexRuntime(token=TOKEN)


async def test_frames_of_several_megabytes_pass_both_ways():
    text, image = "é€" * 400_000, io.BytesIO()
    Image.frombytes("L", (1200, 1200), random.Random(1).randbytes(1200**2)).save(image, "PNG")
    async with remote(Say("x" * 2_000_000)) as r:
        receipt = await r.say(text, images=[image.getvalue()])
        assert await r.settled(receipt) == ["answered"]
        assert r.agent.runtime.restarts == 0
    [prompt] = r.model.prompts
    assert (prompt.user_texts == [text], len(receipt.reply)) == (True, 2_000_000)
    sent = Image.open(io.BytesIO(base64.b64decode(prompt.images[0].partition(",")[2])))
    assert sent.size == (1200, 1200)


async def test_our_frames_may_pass_codexs_limit_for_a_fragment_and_one_past_ours_fails_alone():
    async with (
        served() as (model, server, _),
        connect(websocket(server.url, token=TOKEN, max_frame_bytes=50_000)) as client,
    ):
        assert "data" in await client.request("thread/loaded/list", {"pad": "x" * 17_000_000})
        thread = await client.start_thread(cwd=str(model.cwd))
        await client.start_turn(thread.id, "x" * 50_000)
        await model.prompt(0)
        with pytest.raises(FrameTooLarge, match="thread/turns/list is too large"):
            await client.list_turns(thread.id)
        assert await client.last_turn(thread.id)


async def test_bytes_that_are_no_frame_end_the_connection_and_nothing_else():
    async with served() as (_, _, network), connect(websocket(network.url, token=TOKEN)) as client:
        network.mangle = lambda _: b"\xff" * 64
        with pytest.raises(ConnectionClosed, match="was lost"):
            await client.request("thread/loaded/list")
