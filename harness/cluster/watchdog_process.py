"""The watchdog's own program. `watchdog.py` is the host's side, and says what it is for.

It starts each of a term's programs as its own child. On Linux it is also a subreaper, so whatever
those start remains its descendant, even after detaching itself. When the deadline passes or the
host goes, it ends all of its descendants and exits.

- It signals only its own children and their groups. A child's id cannot be reused until it has
  been reaped here, so no stranger is ever hit.
- It never blocks on the host, which may freeze at any point, or on a working folder's storage.
- It is run by its path and imports only the standard library, so it is small and starts quickly.

Its standard input is the control socket. Each message there is a `DEADLINE`, and is answered with
one byte. A message that carries five descriptors also starts a program:

    stdin, stdout, stderr
    launch     The host sends the command. It gets back an `errno`, or nothing if the program runs.
    channel    The host gets the process id and later the exit status, each as a `NUMBER`. It sends
               signals, one byte each.
"""

import ctypes
import errno
import marshal
import os
import selectors
import signal
import socket
import struct
import sys
import time
from contextlib import suppress

DEADLINE = struct.Struct("d")
"""By `time.monotonic`, which all processes of a machine share."""
NUMBER = struct.Struct("i")
KILLING_S = 5
"""How long it keeps trying on a process that does not die, such as one that `sudo` started."""

_DESCRIPTORS = 5
_POLL_S = 0.002
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
# A service manager may signal all of a host's processes, and the host still has to drain.
_IGNORED = signal.SIGHUP, signal.SIGINT, signal.SIGTERM
# Python ignores the last two by itself. A program keeps only what the host was started with.
_RESTORED = [number for number in _IGNORED if signal.getsignal(number) is not signal.SIG_IGN]
_RESTORED += [signal.SIGPIPE, signal.SIGXFSZ]


class _Watchdog:
    def __init__(self) -> None:
        self._control = socket.socket(fileno=0)
        self._deadline: float | None = None
        self._channels: dict[int, int] = {}
        """By process id, for each program that has not been reaped."""
        self._selector = selectors.DefaultSelector()

    def serve(self) -> None:
        """Returns when the deadline has passed or the host has gone."""
        exits, wakeup = os.pipe()
        os.set_blocking(wakeup, False)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        self._control.setblocking(False)
        self._selector.register(self._control, selectors.EVENT_READ)
        self._selector.register(exits, selectors.EVENT_READ)
        while True:
            ready = {key.fd: key.data for key, _ in self._selector.select(self._time_left())}
            # A message comes first, since one that is read late may have moved the deadline.
            if self._control.fileno() in ready:
                try:
                    self._read_message()
                except (EOFError, ConnectionError):
                    return
            elif self._time_left() == 0:
                return
            for pid in filter(None, ready.values()):
                self._pass_signal(pid)
            if exits in ready:
                os.read(exits, 4096)
                self._reap()

    def end_all(self, grace_s: float) -> None:
        """SIGTERM lets git remove its lock files. Then each round kills one generation."""
        began = time.monotonic()
        for pid in self._channels:
            _signal_child(pid, signal.SIGTERM)
        while self._reap() and self._channels and time.monotonic() < began + grace_s:
            time.sleep(_POLL_S)
        while self._reap() and time.monotonic() < began + KILLING_S:
            for pid in {*self._channels, *_children()}:
                _signal_child(pid, signal.SIGKILL)
            time.sleep(_POLL_S)

    def _time_left(self) -> float | None:
        if self._deadline is None:
            return None
        return max(self._deadline - time.monotonic(), 0)

    def _read_message(self) -> None:
        data, descriptors, _, _ = socket.recv_fds(self._control, DEADLINE.size, _DESCRIPTORS)
        if not data:
            raise EOFError
        [self._deadline] = DEADLINE.unpack(data)
        with suppress(BlockingIOError):
            self._control.send(b".")
        # If nothing is started, the host learns that from the end of the channel.
        if len(descriptors) == _DESCRIPTORS and self._time_left():
            with suppress(OSError):
                self._start(descriptors)
                descriptors.pop()  # The channel stays open.
        for descriptor in descriptors:
            os.close(descriptor)

    def _start(self, descriptors: list[int]) -> None:
        *streams, launch, channel = descriptors
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        pid = os.fork()
        if pid == 0:
            try:
                _become_program(streams, launch)
            except OSError as error:
                _report(launch, error.errno or errno.EINVAL)
            except ValueError:
                _report(launch, errno.EINVAL)
            finally:
                os._exit(127)
        self._channels[pid] = channel
        self._selector.register(channel, selectors.EVENT_READ, pid)
        _report(channel, pid)

    def _pass_signal(self, pid: int) -> None:
        channel, wanted = self._channels[pid], b""
        with suppress(ConnectionError):
            wanted = os.read(channel, 1)
        if wanted:
            _signal_child(pid, wanted[0])
        else:
            self._selector.unregister(channel)

    def _reap(self) -> bool:
        """Returns whether any child is left."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            if pid in self._channels:
                # A wrapper may have left the real program behind. While the group has a member,
                # its id stays taken.
                with suppress(OSError):
                    os.killpg(pid, signal.SIGKILL)
                channel = self._channels.pop(pid)
                _report(channel, os.waitstatus_to_exitcode(status))
                with suppress(KeyError):
                    self._selector.unregister(channel)
                os.close(channel)


def _become_program(streams: list[int], launch: int) -> None:
    """In the forked child, which may wait for the host and for storage as long as they take."""
    os.setsid()
    for number in _RESTORED:
        signal.signal(number, signal.SIG_DFL)
    _prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)  # A wrapper can pass this one on.
    for target, stream in enumerate(streams):
        os.dup2(stream, target)
    with open(launch, "rb", closefd=False) as file:
        command, cwd, environment = marshal.load(file)
    os.chdir(cwd)
    os.execvpe(command[0], command, environment)


def _children() -> list[int]:
    """With the orphans that it has adopted. The kernel itself says which processes those are."""
    found = []
    if sys.platform == "linux":
        for name in filter(str.isdigit, os.listdir("/proc")):
            with suppress(ChildProcessError):
                os.waitid(os.P_PID, int(name), os.WEXITED | os.WNOHANG | os.WNOWAIT)
                found.append(int(name))
    return found


def _signal_child(pid: int, number: int) -> None:
    """With its group, if it leads one."""
    with suppress(OSError):
        if os.getpgid(pid) == pid:
            os.killpg(pid, number)
        else:
            os.kill(pid, number)


def _report(descriptor: int, number: int) -> None:
    with suppress(ConnectionError):
        os.write(descriptor, NUMBER.pack(number))


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        libc = ctypes.CDLL(None, use_errno=True)
        if libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def main(grace_s: float) -> None:
    for number in _IGNORED:
        signal.signal(number, signal.SIG_IGN)
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    watchdog = _Watchdog()
    try:
        watchdog.serve()
    finally:
        watchdog.end_all(grace_s)


if __name__ == "__main__":
    main(float(sys.argv[1]))
