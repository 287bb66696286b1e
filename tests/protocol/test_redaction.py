"""Secrets in what Codex writes. Every secret here is made up."""

import logging

import pytest

import protocol
from protocol.connection import open_connection
from protocol.redaction import MAX_CHARS, Redactor
from protocol.transports.stdio import STDERR_KEPT_BYTES
from tests.watching import script


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("GET https://ann:p@ss@proxy.test/v1", "GET https://[redacted]@proxy.test/v1"),
        ("authorization: Bearer abcdefghij, next", "authorization: Bearer [redacted], next"),
        ("Authorization: Basic YW5uOnBhc3M=", "Authorization: Basic [redacted]"),
        ('{"access_token": "abcdefghij"}', '{"access_token": "[redacted]"}'),
        (r"{\"api_key\":\"abcdefghij\"}", r"{\"api_key\":\"[redacted]\"}"),
        ("OPENAI_API_KEY=abcdefghij x", "OPENAI_API_KEY=[redacted] x"),
        ("Incorrect API key provided: abcd***hij", "Incorrect API key provided: [redacted]"),
        ("/v1?key=abcdefghij&alt=sse", "/v1?key=[redacted]&alt=sse"),
        ("with sk-proj-abcdefghij.", "with [redacted]."),
        ("got eyJhbGciOiJub25lIn0.e30.abc", "got [redacted]"),
    ],
)
def test_a_secret_is_known_by_its_shape(text, shown):
    assert Redactor().redact(text) == shown


@pytest.mark.parametrize(
    "text",
    [
        "Missing bearer authentication in header",
        "Missing environment variable: `OPENAI_API_KEY`.",
        "Codex at ws://127.0.0.1:4500 refused the token (HTTP 401)",
        "task-scheduler-failed for https://example.test/@ann; max_tokens=100000000",
    ],
)
def test_an_ordinary_error_stays_whole(text):
    assert Redactor({"env_key": "OPENAI_API_KEY", "api_key": "x"}).redact(text) == text


def test_a_secret_is_known_by_the_name_of_its_setting():
    config = {"provider": {"name": "provider", "http_headers": {"X-Key": "shapeless-1"}}}
    redactor = Redactor(config, {"MY_TOKEN": "shapeless-12\n"})
    assert redactor.redact("provider shapeless-1 shapeless-12") == "provider [redacted] [redacted]"


@pytest.mark.anyio
async def test_the_rest_of_a_secret_that_the_limit_cut_is_not_quoted(tmp_path):
    filler = f"head -c {STDERR_KEPT_BYTES - 10} /dev/zero | tr '\\0' x"
    binary = script(tmp_path, f"{{ echo sk-aaaaaaaaZZZZZZZZ; {filler}; }} >&2; exit 1")
    with pytest.raises(protocol.ConnectionClosed, match="xxx") as raised:
        async with protocol.connect(protocol.stdio(binary)):
            pass
    assert "Z" not in str(raised.value)


@pytest.mark.anyio
async def test_what_a_frame_holds_is_logged_at_debug_only(caplog):
    async def fail(request):
        raise KeyError(request.params["text"])

    caplog.set_level(logging.DEBUG, "midturn")
    ours, theirs = protocol.memory_pair()
    async with open_connection(ours, on_request=fail):
        await theirs.send(b"private words sk-abcdefghij")
        await theirs.send(b'{"id": 0, "method": "ask", "params": {"text": "private words"}}')
        await theirs.receive()
    logged = [(r.levelname, "private" in caplog.handler.format(r)) for r in caplog.records]
    assert logged == [("WARNING", False), ("DEBUG", True), ("ERROR", False), ("DEBUG", True)]
    assert "sk-" not in caplog.text


@pytest.mark.parametrize("secret", ["https://ann:ZZZZZZZZ@proxy.test", "shapeless ZZZZZZZZ"])
def test_a_long_text_is_cut_and_no_part_of_a_secret_is_left_at_the_cut(secret):
    redactor = Redactor({"token": "shapeless ZZZZZZZZ"})
    for before in range(MAX_CHARS - 30, MAX_CHARS, 3):
        shown = redactor.redact(f"{'x' * before} {secret} {'word ' * 100_000}")
        assert MAX_CHARS - 30 < len(shown) <= MAX_CHARS + 1
        assert "Z" not in shown
