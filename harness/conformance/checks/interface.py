"""What the binary declares about itself: its schemas, its flags and its handshake."""

import os
import re
import subprocess

import anyio

from harness.conformance.drift import find_deprecations, find_drift, says_deprecated
from harness.conformance.suite import Checks, expect, within
from harness.conformance.under_test import CodexUnderTest, refused
from protocol import RpcError

checks = Checks[CodexUnderTest]()

FLAGS = {
    "": ("--version",),
    # Midturn passes the first itself. The manual tells users to start a remote Codex with the rest.
    "app-server": ("--config", "--listen", "--ws-auth", "--ws-token-file"),
    "app-server generate-json-schema": ("--experimental", "--out"),
}
"""The command-line flags that Midturn relies on, by subcommand."""

# An option's line is indented by at most six spaces, and the lines that describe it by more.
_OPTION = re.compile(r"^ {2,6}(?:-\w, )?(--[\w-]+)(?: <\S+>)?(.*(?:\n(?: {7}.*)?$)*)", re.MULTILINE)


async def _read_help(codex: CodexUnderTest, subcommand: str) -> dict[str, str]:
    """The description of each flag that `--help` lists."""
    with within(codex.target.wait_s, f"{subcommand} --help"):
        process = await anyio.run_process(
            [codex.target.binary, *subcommand.split(), "--help"],
            env=os.environ | {"CODEX_HOME": str(codex.model.home), "NO_COLOR": "1"},
            stdin=subprocess.DEVNULL,
        )
    return dict(_OPTION.findall(process.stdout.decode(errors="replace")))


@checks.add("schema.drift")
async def drift(codex: CodexUnderTest) -> None:
    """Every method, field and value that Midturn relies on is in the binary's schemas."""
    codex.deprecations += find_deprecations(codex.target.schema)
    lines = find_drift(codex.target.schema)
    expect(not lines, "; ".join(lines))


@checks.add("cli.flags")
async def flags(codex: CodexUnderTest) -> None:
    """Every command-line flag that Midturn relies on is in the binary's help."""
    missing = []
    for subcommand, used in FLAGS.items():
        described = await _read_help(codex, subcommand)
        for flag in used:
            if flag not in described:
                missing.append(f"{subcommand} {flag}")
            elif says_deprecated(described[flag]):
                codex.deprecations.append(f"{subcommand} {flag}: {described[flag]}")
    expect(not missing, f"the help does not list {', '.join(missing)}")


@checks.add("handshake.version")
async def version(codex: CodexUnderTest) -> None:
    """The reply to initialize names the version."""
    server = codex.client.server
    expect(re.match(r"\d+\.\d+", server.version), f"no version in {server.user_agent!r}")


@checks.add("handshake.experimental")
async def experimental(codex: CodexUnderTest) -> None:
    """A client that opts in may call experimental methods."""
    await codex.new_thread()
    await codex.client.request("thread/backgroundTerminals/clean", {"threadId": codex.thread})


@checks.add("handshake.unknown-method")
async def unknown_method(codex: CodexUnderTest) -> None:
    """An unknown method gets an error, and the connection lives on."""
    codex.sends_bad_frames = True
    await refused(RpcError, codex.client.request("midturn/noSuchMethod"))
    await codex.new_thread()
