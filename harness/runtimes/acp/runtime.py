"""An ACP agent as a `Runtime`."""

import os
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from subprocess import DEVNULL
from typing import TYPE_CHECKING

import anyio

from harness.errors import ConfigError, check_type
from harness.runtimes.acp.link import WithJsonRpcVersion, delete_sessions, open_link
from harness.runtimes.child.link import REQUEST_TIMEOUT_S, AgentLink, Launch
from harness.runtimes.child.runtime import ChildRuntime
from protocol.errors import AgentError
from protocol.transports.base import Transport
from protocol.transports.stdio import child_process

if TYPE_CHECKING:
    from protocol.cassettes import Player, Recorder

_PACKAGES = {
    "claude-agent-acp": "@agentclientprotocol/claude-agent-acp",
    "codex-acp": "@agentclientprotocol/codex-acp",
    "gemini": "@google/gemini-cli",
    "opencode": "opencode-ai",
}


class AcpRuntime(ChildRuntime):
    """Runs `command`, such as `["opencode", "acp"]`, once for each session.

    `cwd` is the folder that it works in, and `env` adds to its environment. The model, the login
    and the permissions are the agent's own. `auth_method` is the id of the method to authenticate
    with, for an agent that asks for that and offers several with no default. `record` and `replay`
    take a cassette, as on Codex.
    """

    takes = frozenset({"cwd", "output_schema"})
    provider_name = "acp"

    def __init__(
        self,
        command: Sequence[str | os.PathLike[str]],
        *,
        cwd: str | os.PathLike[str] | None = None,
        env: Mapping[str, str] | None = None,
        record: "str | os.PathLike[str] | Recorder | None" = None,
        replay: "str | os.PathLike[str] | Player | None" = None,
        auth_method: str | None = None,
    ) -> None:
        is_list = isinstance(command, list | tuple) and len(command) > 0
        if not (is_list and all(map(_is_word, command))):
            raise ConfigError('command must be a list of words, such as ["opencode", "acp"]')
        check_type("auth_method", auth_method, str | None, "a str")
        self._auth_method = auth_method
        program, *self._args = [os.fspath(word) for word in command]
        self._name = os.path.basename(program)
        remedy = "install the agent, or give its whole path"
        if self._name in _PACKAGES:
            remedy = f"npm install --global {_PACKAGES[self._name]}"
        super().__init__(program, remedy, cwd, env, record, replay)

    @asynccontextmanager
    async def _spawn(self, launch: Launch) -> AsyncIterator[Transport]:
        command = [launch.program, *self._args]
        process = child_process(self._name, command, self._remedy, cwd=launch.cwd, env=launch.env)
        async with process as child:
            yield WithJsonRpcVersion(child)

    def _handshake(
        self, child: Transport, launch: Launch
    ) -> AbstractAsyncContextManager[AgentLink]:
        return open_link(self._name, child, launch, self._auth_method)

    async def _delete(self, program: str, threads: Sequence[str]) -> None:
        command, place = [program, *self._args], self._cwd
        process = child_process(self._name, command, self._remedy, cwd=place, env=self._env)
        async with process as child:
            left = await delete_sessions(self._name, child, threads, place, self._auth_method)
        if left and "acp" not in self._args:
            raise AgentError("OpenCode's own command line cannot be told from this command")
        for thread in left:
            await self._run_opencode(
                [*command[: command.index("acp")], "session", "delete", thread]
            )

    async def _run_opencode(self, command: list[str]) -> None:
        with anyio.fail_after(REQUEST_TIMEOUT_S):
            done = await anyio.run_process(
                command, stdin=DEVNULL, cwd=self._cwd, env=os.environ | self._env, check=False
            )
        said = done.stderr.decode(errors="replace").strip()
        if done.returncode and "not found" not in said.lower():
            raise AgentError(f"`opencode session delete` has failed: {said[-500:]}")


def _is_word(word: object) -> bool:
    return isinstance(word, str | os.PathLike) and "\0" not in os.fspath(word)
