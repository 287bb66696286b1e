"""Offers the host's tools to one process, as an MCP server on a socket in a private folder."""

import logging
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, cast

import anyio
from anyio.abc import SocketStream
from anyio.streams.buffered import BufferedByteReceiveStream
from mcp import types
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server

from harness.runtimes.child.agent_requests import HostTools, ToolCommand
from harness.runtimes.commands import MARK
from harness.runtimes.tools import Tool
from protocol.tasks import background
from protocol.transports.base import MAX_FRAME_BYTES

NAME = "midturn"

log = logging.getLogger("midturn.agent")


class _Lines:
    """A socket, as the two files that `stdio_server` takes."""

    def __init__(self, stream: SocketStream) -> None:
        self._stream = stream

    async def __aiter__(self) -> AsyncIterator[str]:
        lines = BufferedByteReceiveStream(self._stream)
        while True:
            try:
                line = await lines.receive_until(b"\n", MAX_FRAME_BYTES)
            except (anyio.IncompleteRead, anyio.BrokenResourceError):
                return
            yield line.decode(errors="replace")

    async def write(self, text: str) -> None:
        await self._stream.send(text.encode())

    async def flush(self) -> None:
        pass


@asynccontextmanager
async def serve_tools(tools: HostTools, folder: Path) -> AsyncIterator[ToolCommand]:
    server = _make_server(tools)

    async def serve(stream: SocketStream) -> None:
        lines = cast(Any, _Lines(stream))
        try:
            async with stream, stdio_server(lines, lines) as (incoming, outgoing):
                await server.run(incoming, outgoing, server.create_initialization_options())
        except Exception:  # As when the agent is killed. It must not take the harness with it.
            log.debug("a connection for the host's tools broke", exc_info=True)

    address = folder / "tools"
    async with await anyio.create_unix_listener(address) as dispatcher, background() as tasks:
        tasks.start_soon(dispatcher.serve, serve)
        args = ["-I", "-S", str(Path(__file__).with_name("relay.py")), str(address)]
        # Without the mark, a stop does not take the relay for one of the run's commands.
        longest_s = max(tool.timeout_s for tool in tools.by_name.values())
        yield ToolCommand(NAME, sys.executable, args, {MARK: "none"}, longest_s)


def _make_server(tools: HostTools) -> Server[Any]:
    async def list_tools(context: object, params: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=[_describe(tool) for tool in tools.by_name.values()])

    async def call_tool(
        context: object, params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        result = await tools.call(params.name, params.arguments or {})
        content = types.TextContent(type="text", text=result.text)
        return types.CallToolResult(content=[content], is_error=result.failed)

    return Server(NAME, on_list_tools=list_tools, on_call_tool=call_tool)


def _describe(tool: Tool) -> types.Tool:
    schema = {"type": "object", "properties": {}, **tool.parameters}
    return types.Tool(name=tool.name, description=tool.description, input_schema=schema)
