"""Takes a secret out of the process's environment."""

import ctypes
import os


def take_secret(variable: str) -> str | None:
    """Read the variable, and leave no trace of it for the agent's commands to find.

    Call it before the harness opens, since that starts Codex. `None` if it is not set.
    """
    if variable not in os.environ:
        return None
    # Unsetting leaves the bytes where `ps e` and /proc/PID/environ show them, so overwrite them.
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_void_p
    address = getenv(os.fsencode(variable))
    if address:
        ctypes.memset(address, 0, len(ctypes.string_at(address)))
    return os.environ.pop(variable).strip()
