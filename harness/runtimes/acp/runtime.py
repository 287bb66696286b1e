"""An ACP agent as a `Runtime`."""

import os
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import TYPE_CHECKING

from harness.errors import ConfigError
from harness.runtimes.acp.link import Versioned, open_link
from harness.runtimes.child.link import AgentLink, Launch
from harness.runtimes.child.runtime import ChildRuntime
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

    `env` adds to its environment. The model, the login and the permissions are the agent's own.
    `record` and `replay` take a cassette, as on Codex.
    """

    takes = frozenset({"cwd"})

    def __init__(
        self,
        command: Sequence[str | os.PathLike[str]],
        *,
        cwd: str | os.PathLike[str] | None = None,
        env: Mapping[str, str] | None = None,
        record: "str | os.PathLike[str] | Recorder | None" = None,
        replay: "str | os.PathLike[str] | Player | None" = None,
    ) -> None:
        is_list = isinstance(command, list | tuple) and len(command) > 0
        if not (is_list and all(map(_is_word, command))):
            raise ConfigError('command must be a list of words, such as ["opencode", "acp"]')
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
            yield Versioned(child)

    def _greet(self, child: Transport, launch: Launch) -> AbstractAsyncContextManager[AgentLink]:
        return open_link(self._name, child, launch)


def _is_word(word: object) -> bool:
    return isinstance(word, str | os.PathLike) and "\0" not in os.fspath(word)
