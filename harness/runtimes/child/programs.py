"""Finds an agent's program, and says what to install if it cannot be run."""

import os
import shutil
from collections.abc import Mapping
from contextlib import suppress

from harness.errors import StartupError

NODE = "Node 22.19 or newer"


def find_program(program: str, remedy: str, env: Mapping[str, str]) -> str:
    """Its absolute path. `env` is what is added to the environment that it will run in."""
    path = env.get("PATH", os.environ.get("PATH"))
    found = shutil.which(os.path.expanduser(program), path=path)
    if found is None:
        raise StartupError(f"no executable at {program!r}: {remedy}")
    if _runs_on_node(found) and shutil.which("node", path=path) is None:
        raise StartupError(f"{program} runs on Node, and `node` is not on PATH: install {NODE}")
    return os.path.abspath(found)


def _runs_on_node(program: str) -> bool:
    with suppress(OSError), open(program, "rb") as file:
        words = file.readline(200).split()
        return words[:1] == [b"#!/usr/bin/env"] and b"node" in words
    return False
