"""The program behind `StandIn.path`. It becomes the real Codex, and imports nothing of Midturn.

Its arguments are the stand-in's socket, the scripted home, the real binary, and that binary's own.
"""

import os
import signal
import socket
import sys

MARK = "MIDTURN_STAND_IN"
"""Codex and its commands have this variable, by which the stand-in finds what is left of them."""
PID_BYTES = 8

_ACCOUNT_PREFIXES = ("CODEX_", "OPENAI_")
_NO_SERVER = {"generate-ts", "generate-json-schema", "help", "--help", "-h"}


def _listens_elsewhere(args: list[str]) -> bool:
    words = [word for arg in args for word in arg.split("=", 1)]
    return "--listen" in words[:-1] and words[words.index("--listen") + 1] != "stdio://"


def _hand_over_streams(address: str) -> None:
    """Give the client's two pipes to the stand-in, and put its socket in their place."""
    with socket.socket(socket.AF_UNIX) as stand_in:
        stand_in.connect(address)
        socket.send_fds(stand_in, [os.getpid().to_bytes(PID_BYTES)], [0, 1])
        os.dup2(stand_in.fileno(), 0)
        os.dup2(stand_in.fileno(), 1)


def main() -> None:
    address, home, binary, *args = sys.argv[1:]
    if "app-server" in args and _NO_SERVER.isdisjoint(args):
        if _listens_elsewhere(args):
            sys.exit("midturn scripted: it serves standard input and output only; drop --listen")
        try:
            _hand_over_streams(address)
        except OSError as error:
            sys.exit(f"midturn scripted: this stand-in for Codex has ended: {error.strerror}")
    env = {key: value for key, value in os.environ.items() if not key.startswith(_ACCOUNT_PREFIXES)}
    # Python ignores SIGPIPE, and Codex would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execve(binary, [binary, *args], env | {"CODEX_HOME": home, MARK: address})


if __name__ == "__main__":
    main()
