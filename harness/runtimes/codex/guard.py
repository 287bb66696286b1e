"""The tool guard: a `PreToolUse` hook that asks the harness before each of Codex's tools starts.

The hook is a line of bash on Codex's command line, and talks to a loopback port that we hold. So
there is no script, socket file or interpreter that the agent could overwrite, and nothing is
written to the user's configuration. Any answer but `go`, or none, blocks the tool.
"""

import json
import secrets
import shlex
import shutil
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import anyio
import msgspec
from anyio.abc import SocketAttribute, SocketStream
from anyio.streams.buffered import BufferedByteReceiveStream

from harness.errors import StartupError
from harness.runtimes.contract import SKIPPED
from protocol import CodexClient, ProtocolViolation
from protocol.tasks import background

UNREACHABLE = "Blocked: the tool guard could not reach Midturn."

_ANSWER_WAIT_S = 30
_MAX_QUESTION_BYTES = 16 * 1024 * 1024
# It reads all its input even when it fails: a broken pipe might be taken for a broken hook.
_SCRIPT = (
    "{{ exec 3<>/dev/tcp/127.0.0.1/{port} && echo {secret} >&3 && command -p cat >&3 && "
    "printf '\\0' >&3 && read -r -t {wait} verdict <&3; }} 2>/dev/null; "
    '[ "$verdict" = go ] && exit 0; command -p cat >/dev/null; '
    'echo "${{verdict:-{unreachable}}}" >&2; exit 2'
)


class HookCall(msgspec.Struct):
    session_id: str = ""
    """Codex's name for the thread's id."""
    agent_id: str | None = None
    tool_name: str = ""
    tool_use_id: str = ""
    tool_input: Any = None


class Guard:
    def __init__(self, command: str) -> None:
        self._command = command
        # Codex lets a tool start when its hook times out, so the hook must give up first.
        handler = f'{{type="command",command={json.dumps(command)},timeout={2 * _ANSWER_WAIT_S}}}'
        self.args = ["-c", f"hooks.PreToolUse=[{{hooks=[{handler}]}}]"]

    async def trust(self, client: CodexClient, cwd: Path) -> dict[str, Any]:
        """The thread configuration that trusts this hook, and no other.

        With `instant_interrupt`, a steer would send the model's running script to the background.
        The steer would then no longer wait, and the script's next tool would start.
        """
        for entry in (await client.request("hooks/list", {"cwds": [str(cwd)]}))["data"]:
            for hook in entry["hooks"]:
                if hook.get("command") == self._command:
                    state = {"enabled": True, "trusted_hash": hook["currentHash"]}
                    return {
                        "hooks.state": {hook["key"]: state},
                        "features.instant_interrupt": False,
                    }
        raise ProtocolViolation(
            "the tool guard cannot be installed: this Codex has hooks turned off"
        )


@asynccontextmanager
async def open_guard(must_skip: Callable[[HookCall], Awaitable[bool]]) -> AsyncIterator[Guard]:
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
        port = listener.extra(SocketAttribute.local_port)
        script = _SCRIPT.format(
            port=port, secret=secret, wait=_ANSWER_WAIT_S, unreachable=UNREACHABLE
        )
        command = [bash, "-p", "-c", f"verdict=; {script}"]
        trial = await anyio.run_process(command, input=b"{}", check=False)
        if trial.returncode:
            raise StartupError(f"the tool guard cannot be installed: {bash} cannot reach loopback")
        yield Guard(shlex.join(command))
