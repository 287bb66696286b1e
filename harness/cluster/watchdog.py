"""Ends a term's programs before its lease is over, even if the host is frozen or dead.

The fence keeps a lost term out of the store, but not its agent out of the working folder. So a host
of several does not start Codex, another agent or git itself. A small process does that for it,
`watchdog_process.py`, and is told the lease's deadline at each renewal. No program can slip past
it, since the process that starts programs is the one that ends them.

A term gets its watchdog with its first program, so one on a remote Codex may never have one. A term
whose watchdog has died or hangs is given up, and the next term has a new one.
"""

import errno
import marshal
import os
import signal
import socket
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from subprocess import DEVNULL

import anyio
from anyio.abc import ByteReceiveStream, ByteSendStream, Process, TaskGroup, TaskStatus

from harness.cluster import watchdog_process
from harness.cluster.lease import Lease
from harness.cluster.watchdog_process import DEADLINE, KILLING_S, NUMBER
from harness.store.hosts import LeaseLost
from protocol.transports.stdio import Spawner, current_spawner, inherited_environment

_GRACE_SHARE = 0.02
"""Of a lease: the time between SIGTERM and SIGKILL. A tenth is left when the deadline passes."""
_LONGEST_GRACE_S = 0.2
_EXIT_WAIT_S = 2
_GONE = anyio.EndOfStream, anyio.BrokenResourceError, anyio.ClosedResourceError


@contextmanager
def watching_programs(lease: Lease, tasks: TaskGroup) -> Iterator[None]:
    """A watchdog starts the programs of this block. It ends them all when `tasks` is cancelled."""
    watchdog = _Watchdog(lease, tasks)
    lease.on_deadline_moved = watchdog.send_deadline
    token = current_spawner.set(watchdog)
    try:
        yield
    finally:
        current_spawner.reset(token)


class _Watchdog(Spawner):
    is_watched = True

    def __init__(self, lease: Lease, tasks: TaskGroup) -> None:
        self._lease = lease
        self._tasks = tasks
        self._control: socket.socket | None = None
        self._starting = anyio.Lock()
        """One start at a time, so that a burst of them cannot fill the control socket."""

    async def _launch(
        self, command: Sequence[str], cwd: str | os.PathLike[str] | None, env: Mapping[str, str]
    ) -> Process:
        order = (
            [os.fsencode(word) for word in command],
            os.fsencode(os.path.abspath(cwd or ".")),
            {os.fsencode(name): os.fsencode(value) for name, value in env.items()},
        )
        try:
            with self._lease.while_held():
                return await self._start(marshal.dumps(order))
        except LeaseLost:
            raise OSError(errno.ECANCELED, "this host has lost its lease") from None
        except _GONE:
            raise OSError(errno.ECHILD, "the watchdog could not start it") from None

    def kill_group(self, process: Process) -> None:
        process.kill()

    def send_deadline(self) -> None:
        with suppress(OSError):  # `_supervise` deals with a watchdog that does not listen.
            self._send([])

    async def _start(self, order: bytes) -> Process:
        with ExitStack() as unless_started:
            async with self._starting:
                if self._control is None:
                    with anyio.CancelScope(shield=True):  # It must not go with this caller.
                        await self._tasks.start(self._run)
                stdin, stdout, stderr, launch, channel = self._request_start(unless_started)
                unless_started.callback(_send_signal, channel, signal.SIGKILL)
                pid = await _read_number(channel)
            await launch.send(order)
            with suppress(anyio.EndOfStream):
                code = await _read_number(launch)
                raise OSError(code, os.strerror(code))
            launch.close()
            unless_started.pop_all()
        return _Program(pid, stdin, stdout, stderr, channel)

    def _request_start(self, cleanup: ExitStack) -> list["_Stream"]:
        """Gives our ends of the five descriptors."""
        ours, theirs = [], []
        with ExitStack() as sent:
            for make_pair in _pipe_to, os.pipe, os.pipe, _socket_pair, _socket_pair:
                our_end, their_end = make_pair()
                ours.append(_Stream(our_end))
                cleanup.callback(ours[-1].close)
                theirs.append(their_end)
                sent.callback(os.close, their_end)
            self._send(theirs)
        return ours

    def _send(self, descriptors: list[int]) -> None:
        if self._control:
            # The clocks are read in this order, so that a freeze in between makes it earlier.
            deadline = time.monotonic() + self._lease.stopped_by - anyio.current_time()
            socket.send_fds(self._control, [DEADLINE.pack(deadline)], descriptors)

    async def _run(self, task_status: TaskStatus[None]) -> None:
        grace_s = min(self._lease.lease_s * _GRACE_SHARE, _LONGEST_GRACE_S)
        control, theirs = socket.socketpair()
        with control, theirs:
            control.setblocking(False)
            # A session of its own keeps it running when the host's process group is stopped.
            process = await anyio.open_process(
                [sys.executable, "-I", "-S", watchdog_process.__file__, str(grace_s)],
                stdin=theirs.fileno(),
                stdout=DEVNULL,
                stderr=None,
                cwd="/",
                env=inherited_environment(),
                start_new_session=True,
            )
            theirs.close()
            self._control = control
            try:
                task_status.started()
                await self._lease.serve(self._supervise, process, control)
                await anyio.sleep_forever()
            finally:
                with suppress(OSError):
                    control.shutdown(socket.SHUT_WR)
                with anyio.move_on_after(KILLING_S + _EXIT_WAIT_S, shield=True):
                    await process.aclose()

    async def _supervise(self, process: Process, control: socket.socket) -> None:
        """It answers each renewal, so a whole lease of silence means that it hangs."""
        with anyio.CancelScope() as silence, suppress(ConnectionError):
            while True:
                silence.deadline = anyio.current_time() + self._lease.lease_s
                await anyio.wait_readable(control)
                if not control.recv(4096):
                    break
        if silence.cancelled_caught:
            with suppress(ProcessLookupError):  # If it was only stopped, it can still do its job.
                process.send_signal(signal.SIGCONT)
        self._lease.check()  # After a freeze, it has only done its job.
        # `LeaseLost` ends the term at once, with no time to stop runs or to restart an agent.
        self._lease.lose(LeaseLost("its watchdog has died or hangs"))


class _Stream(ByteReceiveStream, ByteSendStream):
    """Our end of a pipe or of a socket pair. anyio has no stream for a bare descriptor."""

    def __init__(self, descriptor: int) -> None:
        os.set_blocking(descriptor, False)
        self._descriptor: int | None = descriptor

    def fileno(self) -> int:
        if self._descriptor is None:
            raise anyio.ClosedResourceError
        return self._descriptor

    async def receive(self, max_bytes: int = 65536) -> bytes:
        await anyio.wait_readable(self.fileno())
        try:
            data = os.read(self.fileno(), max_bytes)
        except ConnectionError as error:
            raise anyio.BrokenResourceError from error
        if not data:
            raise anyio.EndOfStream
        return data

    async def send(self, item: bytes) -> None:
        await anyio.lowlevel.checkpoint()
        unsent = memoryview(item)
        while unsent:
            try:
                unsent = unsent[os.write(self.fileno(), unsent) :]
            except BlockingIOError:
                await anyio.wait_writable(self.fileno())
            except ConnectionError as error:
                raise anyio.BrokenResourceError from error

    async def aclose(self) -> None:
        self.close()

    def close(self) -> None:
        if self._descriptor is not None:
            anyio.notify_closing(self._descriptor)
            os.close(self._descriptor)
            self._descriptor = None


class _Program(Process):
    """A child of the watchdog. Signals go through that, since only it knows whose the id is."""

    def __init__(
        self, pid: int, stdin: _Stream, stdout: _Stream, stderr: _Stream, channel: _Stream
    ) -> None:
        self._pid = pid
        self._stdin = stdin
        self._stdout = stdout
        self._stderr = stderr
        self._channel = channel
        self._returncode: int | None = None
        self._waiting = anyio.Lock()

    @property
    def pid(self) -> int:
        return self._pid

    @property
    def returncode(self) -> int | None:
        return self._returncode

    @property
    def stdin(self) -> _Stream:
        return self._stdin

    @property
    def stdout(self) -> _Stream:
        return self._stdout

    @property
    def stderr(self) -> _Stream:
        return self._stderr

    async def wait(self) -> int:
        async with self._waiting:
            if self._returncode is None:
                try:
                    self._returncode = await _read_number(self._channel)
                except _GONE:
                    self._returncode = -signal.SIGTERM  # Which it gets when the watchdog dies.
        return self._returncode

    def send_signal(self, signal: int) -> None:
        _send_signal(self._channel, signal)

    def terminate(self) -> None:
        self.send_signal(signal.SIGTERM)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)

    async def aclose(self) -> None:
        """Waits for it to exit, and kills it if that wait is cancelled."""
        for stream in self._stdin, self._stdout, self._stderr:
            stream.close()
        try:
            await self.wait()
        finally:
            self.kill()
            with anyio.move_on_after(_EXIT_WAIT_S, shield=True):
                await self.wait()
            self._channel.close()


def _send_signal(channel: _Stream, number: int) -> None:
    """To the program's whole group."""
    with suppress(OSError, anyio.ClosedResourceError):
        os.write(channel.fileno(), bytes([number]))


async def _read_number(stream: _Stream) -> int:
    """It is written at once, and so arrives whole."""
    number: int = NUMBER.unpack(await stream.receive(NUMBER.size))[0]
    return number


def _pipe_to() -> tuple[int, int]:
    reading, writing = os.pipe()
    return writing, reading


def _socket_pair() -> tuple[int, int]:
    one, other = socket.socketpair()
    return one.detach(), other.detach()
