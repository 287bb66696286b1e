"""The program that an agent starts as its MCP server. It joins its streams to the host's socket."""

import os
import socket
import sys
import threading


def _pass_input(host: socket.socket) -> None:
    try:
        while data := os.read(0, 1 << 16):
            host.sendall(data)
    finally:
        os._exit(0)


def main() -> None:
    with socket.socket(socket.AF_UNIX) as host:
        host.connect(sys.argv[1])
        threading.Thread(target=_pass_input, args=[host], daemon=True).start()
        while data := host.recv(1 << 16):
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
