"""Pi as a `Runtime`: its settings, and its command line."""

import json
import math
import os
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import TYPE_CHECKING

from anyio.to_thread import run_sync
from msgspec.structs import replace

from harness.errors import ConfigError, check_type
from harness.runtimes.child.agent_requests import ToolCommand
from harness.runtimes.child.link import AgentLink, Launch
from harness.runtimes.child.runtime import ChildRuntime
from harness.runtimes.pi.link import open_link
from harness.runtimes.pi.messages import AsJsonRpc
from protocol.errors import AgentError
from protocol.transports.base import Transport
from protocol.transports.stdio import child_process

if TYPE_CHECKING:
    from protocol.cassettes import Player, Recorder

_REMEDY = "npm install --global @earendil-works/pi-coding-agent"
_SESSION_START = b'{"type":"session"'
_EFFORTS = ("off", "minimal", "low", "medium", "high", "xhigh", "max")


class PiRuntime(ChildRuntime):
    """Runs `pi --mode rpc` once for each session.

    `binary` is the program, by default `pi` on PATH, and `cwd` the folder that it works in.
    `provider` and `model` choose the model, and a provider needs a model. `home` is Pi's folder of
    settings, logins and sessions, and `env` adds to its environment. What is left out comes from
    Pi's own settings. `record` and `replay` take a cassette, as on Codex.
    """

    takes = frozenset({"cwd", "model", "effort", "instructions", "output_schema"})
    can_take_out = True

    def __init__(
        self,
        *,
        binary: str | os.PathLike[str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        provider: str | None = None,
        model: str | None = None,
        home: str | os.PathLike[str] | None = None,
        env: Mapping[str, str] | None = None,
        record: "str | os.PathLike[str] | Recorder | None" = None,
        replay: "str | os.PathLike[str] | Player | None" = None,
    ) -> None:
        for name, path in (("binary", binary), ("home", home)):
            check_type(name, path, str | os.PathLike | None, "a path")
        for name, word in (("provider", provider), ("model", model)):
            check_type(name, word, str | None, "a str")
        if provider and not model:
            raise ConfigError("Pi takes a provider only together with a model")
        super().__init__(os.fspath(binary or "pi"), _REMEDY, cwd, env, record, replay)
        if home:
            self._env["PI_CODING_AGENT_DIR"] = os.path.abspath(os.path.expanduser(home))
        folder = (os.environ | self._env).get("PI_CODING_AGENT_DIR") or "~/.pi/agent"
        self.private_paths = (os.path.realpath(os.path.expanduser(folder)),)
        self._provider = provider
        self.provider_name = provider or "pi"
        self.own_setup = replace(self.own_setup, model=model)

    @asynccontextmanager
    async def _spawn(self, launch: Launch) -> AsyncIterator[Transport]:
        command = [launch.program, "--mode", "rpc", *self._flags(launch)]
        process = child_process("Pi", command, _REMEDY, cwd=launch.cwd, env=launch.env)
        async with process as child:
            yield AsJsonRpc(child)

    def _handshake(
        self, child: Transport, launch: Launch
    ) -> AbstractAsyncContextManager[AgentLink]:
        return open_link(child, launch)

    async def _delete(self, program: str, threads: Sequence[str]) -> None:
        await run_sync(_delete_session_files, threads)

    def _flags(self, launch: Launch) -> list[str]:
        setup = launch.setup
        if setup.effort not in (None, *_EFFORTS):
            raise AgentError(f"Pi has no effort {setup.effort!r}; choose {', '.join(_EFFORTS)}")
        flags = {
            "--provider": self._provider,
            "--model": setup.model,
            "--thinking": setup.effort,
        }
        if setup.instructions:
            # As a file, since Pi reads any text that happens to name one.
            instructions = launch.scratch / "instructions.md"
            instructions.write_text(setup.instructions, encoding="utf-8")
            flags["--append-system-prompt"] = str(instructions)
        if launch.tools:
            extension = launch.scratch / "tools.mjs"
            extension.write_text(_extension_for(launch.tools))
            flags["--extension"] = str(extension)
        return [word for flag, value in flags.items() if value for word in (flag, value)]


def _delete_session_files(paths: Sequence[str]) -> None:
    """The paths come from the store, so only a file that begins as Pi's sessions do is deleted."""
    for path in paths:
        if os.path.isabs(path) and os.path.isfile(path):
            with open(path, "rb") as file:
                is_session = file.read(len(_SESSION_START)) == _SESSION_START
            if is_session:
                os.unlink(path)


def _extension_for(tools: ToolCommand) -> str:
    """Pi takes an MCP server for one process only from an extension."""
    server = {
        "command": tools.command,
        "args": tools.args,
        "env": tools.env,
        "exposure": "direct",
        "timeout": math.ceil(min(tools.timeout_s, 86_400)) + 10,
    }
    arguments = f"{json.dumps(tools.name)}, {json.dumps(server)}"
    return f"export default (pi) => {{ pi.registerMcpServer({arguments}); }};\n"
