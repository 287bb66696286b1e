"""The tool guard: a `PreToolUse` hook that asks the harness before each of Codex's tools starts.

The hook is a line of bash in each thread's configuration, and talks to a loopback port that we
hold. So there is no script, socket file or interpreter that the agent could overwrite, and nothing
is written to the user's configuration. Any answer but `go`, or none, blocks the tool.

The hook finds the port and its secret in Codex's environment. So the secret is in no frame and on
no command line, and cannot reach a cassette or a log by way of them.

A cassette holds each of the hook's questions as a request from Codex, with its answer. A replay
runs no hook, and gets that request instead.
"""

import hashlib
import os
import secrets
import shlex
import shutil
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING, Any, TypeAlias

import anyio
import msgspec
from anyio.abc import SocketAttribute, SocketStream
from anyio.streams.buffered import BufferedByteReceiveStream

from harness.errors import StartupError
from harness.runtimes.codex.config import read_config
from harness.runtimes.contract import SKIPPED
from protocol import CodexClient, ProtocolViolation
from protocol.connection import off_record
from protocol.tasks import background

if TYPE_CHECKING:
    from protocol.cassettes import Recorder

UNREACHABLE = "Blocked: the tool guard could not reach Midturn."
QUESTION = "midturn/guard"
"""The method under which a cassette holds the hook's question."""

_ANSWER_WAIT_S = 30
_REPLAY_POLL_S = 0.005
_MAX_QUESTION_BYTES = 16 * 1024 * 1024
_PORT = "MIDTURN_HOOK_PORT"
_SECRET = "MIDTURN_HOOK_SECRET"
# It reads all its input even when it fails: a broken pipe might be taken for a broken hook.
_SCRIPT = (
    f'verdict=; {{ exec 3<>"/dev/tcp/127.0.0.1/${_PORT}" && echo "${_SECRET}" >&3 && '
    f"command -p cat >&3 && printf '\\0' >&3 && read -r -t {_ANSWER_WAIT_S} verdict <&3; }} "
    '2>/dev/null; [ "$verdict" = go ] && exit 0; command -p cat >/dev/null; '
    f'echo "${{verdict:-{UNREACHABLE}}}" >&2; exit 2'
)
_HOOK_KEY = "/<session-flags>/config.toml:pre_tool_use:0:0"
"""Codex's name for the first `PreToolUse` hook in a thread's configuration."""


class HookCall(msgspec.Struct):
    session_id: str = ""
    """Codex's name for the thread's id."""
    agent_id: str | None = None
    tool_name: str = ""
    tool_use_id: str = ""
    tool_input: Any = None


MustSkip: TypeAlias = Callable[[HookCall], Awaitable[bool]]


class Guard:
    def __init__(self, command: str, env: Mapping[str, str] | None = None) -> None:
        self.command = command
        self.env = dict(env or {})
        """What Codex must be started with."""
        # Codex lets a tool start when its hook times out, so the hook must give up first.
        handler = {"type": "command", "command": command, "timeout": 2 * _ANSWER_WAIT_S}
        self.config = {
            "hooks": {
                "PreToolUse": [{"hooks": [handler]}],
                "state": {_HOOK_KEY: {"enabled": True, "trusted_hash": _hash_of(handler)}},
            },
            # With `instant_interrupt`, a steer would send the model's running script to the
            # background. The steer would then no longer wait, and the script's next tool would run.
            "features": {"hooks": True, "instant_interrupt": False},
            # The agent's commands inherit Codex's environment, and may print it.
            "shell_environment_policy": {"set": {_SECRET: ""}},
        }
        """The thread configuration that installs this hook, and trusts no other."""

    async def is_installed(self, client: CodexClient, thread: str) -> bool:
        """Codex skips a hook that it does not trust without a word, so every load is checked."""
        with off_record():
            listed = await client.request("hooks/list", {"threadId": thread})
        return any(
            hook.get("command") == self.command
            and hook.get("enabled")
            and hook.get("trustStatus") == "trusted"
            for entry in listed["data"]
            for hook in entry["hooks"]
        )


class ReplayedGuard(Guard):
    """It configures threads as a real one does, but there is no Codex to run its hook."""

    def __init__(self) -> None:
        super().__init__(_SCRIPT)

    async def is_installed(self, client: CodexClient, thread: str) -> bool:
        return True


def recorded(must_skip: MustSkip, recorder: "Recorder") -> MustSkip:
    """Return `must_skip`, with its questions and answers written to the cassette."""

    async def ask(call: HookCall) -> bool:
        params = {"threadId": call.session_id, "call": msgspec.to_builtins(call)}
        note_answer = recorder.note_request(QUESTION, params)
        skip = await must_skip(call)
        note_answer({"skip": skip})
        return skip

    return ask


async def as_recorded(was_skipped: bool, must_skip: Callable[[], Awaitable[bool]]) -> bool:
    """Decide in a replay, where a tool comes at once and so may overtake the test's next message.

    A tool that was skipped waits for that message. If none comes, the player reports the miss.
    """
    while was_skipped and not await must_skip():
        await anyio.sleep(_REPLAY_POLL_S)
    return was_skipped


def _hash_of(handler: dict[str, Any]) -> str:
    """The hash by which Codex trusts a hook. It is undocumented, and `tool.guard` checks it."""
    identity = {"event_name": "pre_tool_use", "hooks": [handler | {"async": False}]}
    return f"sha256:{hashlib.sha256(msgspec.json.encode(identity, order='sorted')).hexdigest()}"


async def refuse_if_hooks_are_off(client: CodexClient) -> None:
    """To turn them on for the guard would also run the hooks that the user has turned off."""
    with off_record():
        features = (await read_config(client)).get("features") or {}
    if features.get("hooks") is False:
        raise ProtocolViolation(
            "the tool guard cannot be installed: this Codex has hooks turned off"
        )


@asynccontextmanager
async def open_guard(must_skip: MustSkip) -> AsyncIterator[Guard]:
    bash = shutil.which("bash", path="/bin:/usr/bin:/usr/local/bin:/run/current-system/sw/bin")
    if bash is None:
        raise StartupError("the tool guard cannot be installed: it needs bash")
    secret = secrets.token_hex(16)

    async def serve(stream: SocketStream) -> None:
        gone = (anyio.BrokenResourceError, anyio.IncompleteRead, anyio.DelimiterNotFound)
        async with stream:
            with anyio.move_on_after(_ANSWER_WAIT_S), suppress(*gone, msgspec.DecodeError):
                incoming = BufferedByteReceiveStream(stream)
                if secrets.compare_digest(await incoming.receive_until(b"\n", 64), secret.encode()):
                    question = await incoming.receive_until(b"\0", _MAX_QUESTION_BYTES)
                    verdict = "go"
                    if await must_skip(msgspec.json.decode(question, type=HookCall)):
                        verdict = SKIPPED
                    await stream.send(f"{verdict}\n".encode())

    listener = await anyio.create_tcp_listener(local_host="127.0.0.1")
    async with listener, background() as tasks:
        tasks.start_soon(listener.serve, serve)
        env = {_PORT: str(listener.extra(SocketAttribute.local_port)), _SECRET: secret}
        command = [bash, "-p", "-c", _SCRIPT]
        trial = await anyio.run_process(command, input=b"{}", env=os.environ | env, check=False)
        if trial.returncode:
            raise StartupError(f"the tool guard cannot be installed: {bash} cannot reach loopback")
        yield Guard(shlex.join(command), env)
