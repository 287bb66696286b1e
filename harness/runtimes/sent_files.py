"""The tool with which the agent hands a file to the chat.

The host reads the file outside the sandbox, and the agent can change its folder meanwhile. So the
path is checked as it is written, and is then opened one step at a time, following no link.
"""

import errno
import mimetypes
import os
import stat
from collections.abc import Callable
from pathlib import PurePath
from typing import Any

import anyio

from harness.runtimes.contract import MAX_ATTACHMENT_BYTES, Run
from harness.runtimes.tools import ToolResult

NAME = "send_file"
SPEC = {
    "name": NAME,
    "description": (
        "Attach a file to the chat, such as a report that you wrote. The people there cannot open "
        "paths on this machine. Use it only for a file that they have asked for, or need."
    ),
    "inputSchema": {
        "type": "object",
        "properties": {
            "path": {"type": "string", "description": "Absolute, or from the working folder."}
        },
        "required": ["path"],
        "additionalProperties": False,
    },
}
SENT = ToolResult("The file is attached to the chat.")


async def send(run: Run, arguments: Any, cwd: str, may_read: Callable[[str], bool]) -> ToolResult:
    """`may_read` gets an absolute path, and may block."""
    given = isinstance(arguments, dict) and arguments.get("path")
    if not (isinstance(given, str) and given):
        return ToolResult(f"Invalid arguments for {NAME}: give a path.", failed=True)
    path = "/" + os.path.normpath(os.path.join(cwd, given)).lstrip("/")

    def read() -> bytes:
        if not may_read(path):
            raise PermissionError(errno.EACCES, "this run may not read it")
        return read_without_links(path, MAX_ATTACHMENT_BYTES + 1, hard_links=False)

    try:
        data = await anyio.to_thread.run_sync(read)
    except OSError as error:
        return ToolResult(f"The file was not sent: {error.strerror}.", failed=True)
    except ValueError:
        return ToolResult("The file was not sent: that is not a path.", failed=True)
    if len(data) > MAX_ATTACHMENT_BYTES:
        text = f"The file was not sent: it has over {MAX_ATTACHMENT_BYTES:,} bytes."
        return ToolResult(text, failed=True)
    name = os.path.basename(path)
    media_type, encoding = mimetypes.guess_type(name)
    if encoding or not media_type:
        media_type = "application/octet-stream"
    run.attach(name, media_type, data)
    return SENT


def read_without_links(path: str, max_bytes: int, *, hard_links: bool = True) -> bytes:
    """Read the start of a regular file, given by its absolute path. It blocks."""
    descriptor = os.open("/", os.O_RDONLY)
    try:
        for name in PurePath(path).parts[1:]:
            found = os.stat(name, dir_fd=descriptor, follow_symlinks=False)
            if stat.S_ISLNK(found.st_mode):
                raise OSError(errno.ELOOP, f"{name} is a link")
            # A folder needs no more than to be passed through, and a pipe must not block.
            flags = os.O_RDONLY | os.O_NONBLOCK
            if stat.S_ISDIR(found.st_mode):
                flags = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY
            inner = os.open(name, flags | os.O_NOFOLLOW, dir_fd=descriptor)
            os.close(descriptor)
            descriptor = inner
        found = os.fstat(descriptor)
        if not stat.S_ISREG(found.st_mode):
            raise OSError(errno.EINVAL, "it is not a regular file")
        if found.st_nlink > 1 and not hard_links:
            raise OSError(errno.EMLINK, "it is a hard link, so send a copy")
        with open(descriptor, "rb", closefd=False) as file:
            return file.read(max_bytes)
    finally:
        os.close(descriptor)
