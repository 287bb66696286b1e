"""Dealings with the provider: the tokens that were used, retries, and the login."""

import json
import re
from contextlib import suppress

import anyio
from anyio.abc import SocketAttribute, SocketStream
from anyio.streams.buffered import BufferedByteReceiveStream

from harness.conformance.suite import Checks, expect, same
from harness.conformance.under_test import CodexUnderTest
from harness.testing import Fail
from protocol.tasks import background

checks = Checks[CodexUnderTest]()

_MAX_HEAD_BYTES = 1 << 16
_REFUSAL = b"HTTP/1.1 400 Bad Request\r\ncontent-length: 0\r\nconnection: close\r\n\r\n"


async def _resume_and_run(codex: CodexUnderTest) -> None:
    await codex.run("first")
    await codex.restart()
    await codex.client.resume_thread(codex.thread)
    await codex.run("second")


@checks.add("usage.total")
async def total(codex: CodexUnderTest) -> None:
    """A thread's total grows by what each model call used, also over a restart."""
    await _resume_and_run(codex)
    same("the distinct totals", list(dict.fromkeys(codex.token_totals())), [15, 30])


@checks.add("quirk.usage-repeated")
async def usage_repeated(codex: CodexUnderTest) -> bool:
    """A model call's usage is reported again later, with an unchanged total."""
    await _resume_and_run(codex)
    await codex.start("third", Fail(429, code="usage_limit_reached"))
    await codex.ended("failed")
    return len(codex.token_totals()) > len(set(codex.token_totals()))


@checks.add("turn.retry")
async def retry(codex: CodexUnderTest) -> None:
    """A model call that will be tried again is announced by an error with willRetry."""
    codex.configure("stream_max_retries = 0", "stream_max_retries = 1")
    await codex.restart()
    await codex.run("first", ["cut short", Fail(500)], "whole answer")
    errors = [(each["turnId"], each["willRetry"]) for each in codex.all("error")]
    same("each error's turn and willRetry", errors, [(codex.turn, True)])


def _store_key(codex: CodexUnderTest, key: str) -> None:
    (codex.model.home / "auth.json").write_text(json.dumps({"OPENAI_API_KEY": key}))


def _require_login(codex: CodexUnderTest, url: str) -> None:
    codex.configure(f'"{codex.model.base_url}"', f'"{url}/v1"\nrequires_openai_auth = true')
    # Neither the user's keyring nor OpenAI's servers are to see the made-up keys.
    private = f'cli_auth_credentials_store = "file"\nchatgpt_base_url = "{url}"\n'
    codex.configure("[analytics]", f"{private}[analytics]")
    _store_key(codex, "old-key")


async def _log_in(codex: CodexUnderTest) -> list[str]:
    """Restart with the key `old-key`, on a provider that refuses each call and notes its key."""
    keys: list[str] = []

    async def note_key(stream: SocketStream) -> None:
        with suppress(anyio.IncompleteRead, anyio.BrokenResourceError, anyio.EndOfStream):
            async with stream:
                reader = BufferedByteReceiveStream(stream)
                head = (await reader.receive_until(b"\r\n\r\n", _MAX_HEAD_BYTES)).decode()
                if head.startswith("POST"):
                    keys.extend(re.findall(r"(?i)authorization: bearer (\S+)", head))
                await stream.send(_REFUSAL)
                # Closing with the body unread would reset the connection, and Codex would retry.
                while True:
                    await stream.receive()

    await codex.servers.aclose()
    listener = await anyio.create_tcp_listener(local_host="127.0.0.1")
    await codex.servers.enter_async_context(listener)
    tasks = await codex.servers.enter_async_context(background())
    tasks.start_soon(listener.serve, note_key)
    url = f"http://127.0.0.1:{listener.extra(SocketAttribute.local_port)}"
    _require_login(codex, url)
    await codex.launch()
    await _call_provider(codex)
    same("the first call's key", keys, ["old-key"])
    return keys


async def _call_provider(codex: CodexUnderTest) -> None:
    await codex.start("hello")
    await codex.ended("failed")


@checks.add("login.api-key")
async def api_key(codex: CodexUnderTest) -> None:
    """A key given to account/login/start is stored, and a loaded thread's next turn uses it."""
    keys = await _log_in(codex)
    await codex.client.request("account/login/start", {"type": "apiKey", "apiKey": "new-key"})
    await _call_provider(codex)
    same("the keys", keys, ["old-key", "new-key"])
    expect("new-key" in (codex.model.home / "auth.json").read_text(), "the key was not stored")


@checks.add("quirk.login-file-ignored")
async def login_file_ignored(codex: CodexUnderTest) -> bool:
    """A running server goes on using its old key after auth.json has changed."""
    keys = await _log_in(codex)
    _store_key(codex, "new-key")
    await codex.client.request("account/read", {})
    await _call_provider(codex)
    return keys == ["old-key", "old-key"]


@checks.add("quirk.login-fails-calls")
async def login_fails_calls(codex: CodexUnderTest) -> bool:
    """A key given to account/login/start fails the model calls that are in flight."""
    _require_login(codex, codex.model.base_url.removesuffix("/v1"))
    await codex.restart()
    gate = await codex.hold()
    await codex.client.request("account/login/start", {"type": "apiKey", "apiKey": "new-key"})
    gate.release()
    return bool((await codex.ended(None))["status"] == "failed")
