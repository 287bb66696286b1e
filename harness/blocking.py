"""`BlockingHarness`: the same harness for synchronous code, through a portal to its event loop."""

import inspect
import os
import sys
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import AbstractAsyncContextManager, ExitStack, contextmanager
from functools import partial, wraps
from typing import Any, Concatenate, Generic, Literal, ParamSpec, Self, TypeVar, cast

import anyio
from anyio.from_thread import BlockingPortal, start_blocking_portal

from harness.agent import Harness
from harness.errors import ConfigError, HarnessClosed, check_type
from harness.events import Event, ReceiptChanged
from harness.own_loop import FORKED
from harness.receipts import Receipt, ReceiptFields
from protocol.tasks import Signal

_P = ParamSpec("_P")
_T = TypeVar("_T")
_Ending = Literal["returned", "raised"]
_Method = Callable[Concatenate[Harness, _P], _T]
_BlockingMethod = Callable[Concatenate["BlockingHarness", _P], _T]


class _BlockFailed(Exception):
    """Stands in the event loop for whatever a synchronous block has raised."""


class _Portal:
    """Carries calls from any thread into the event loop, and outlives it."""

    def __init__(self) -> None:
        self._portal: BlockingPortal | None = None
        self._lock = threading.RLock()
        """Keeps a call from being handed to a loop that is stopping, where it would never run."""
        self._pid = os.getpid()
        self._loop_thread: threading.Thread | None = None
        self._closing = False
        """Tells the tasks that still hold a block for some thread to leave it."""
        self._changed = Signal()

    @contextmanager
    def running(self) -> Iterator[None]:
        if self._portal:
            raise ConfigError("this BlockingHarness is open already")
        loop = ExitStack()
        portal = loop.enter_context(start_blocking_portal(name="midturn"))
        self._pid, self._loop_thread = os.getpid(), portal.call(threading.current_thread)
        self._portal, self._closing = portal, False
        try:
            yield
        finally:
            with self._lock:
                self._portal, self._closing = None, True
            portal.call(self._changed.notify)
            loop.close()  # Given an error, it would cancel other threads' calls.

    @property
    def has_lost_its_thread(self) -> bool:
        """The loop's thread does not run in the child of a fork, nor while Python shuts down."""
        return self._portal is not None and (os.getpid() != self._pid or sys.is_finalizing())

    def call(self, function: Callable[[], Any]) -> Any:
        """Call `function` in the loop, await its result if need be, and block until that ends."""

        async def call() -> Any:
            result = function()
            return await result if inspect.isawaitable(result) else result

        future = self._start(call)
        if future is None:
            # A harness that is not open answers at once, just as it would answer async code.
            with self._lock:
                return anyio.run(call)
        try:
            return future.result()
        finally:
            future.cancel()  # The wait may have been cut short, as by Ctrl-C.

    @contextmanager
    def entered(self, open: Callable[[], AbstractAsyncContextManager[_T]]) -> Iterator[_T]:
        """Make an `async with` block into a plain one.

        A task holds the async block until the plain one ends. Unlike with anyio's own wrapper, it
        also leaves when the portal closes, so that an abandoned stream cannot hold up the close.
        """
        value: Future[_T] = Future()
        ending: _Ending | None = None

        def release(how: _Ending) -> None:
            nonlocal ending
            ending = how
            self._changed.notify()

        async def hold() -> None:
            try:
                async with open() as opened:
                    if not self._closing:
                        value.set_result(opened)
                    await self._changed.until(lambda: ending or self._closing)
                    if ending == "raised":
                        raise _BlockFailed
            except* _BlockFailed:
                pass

        task = self._start(hold)
        if task is None:
            raise HarnessClosed("the harness is not open: use `with BlockingHarness(...) as agent`")
        try:
            wait([value, task], return_when=FIRST_COMPLETED)
        except BaseException:
            task.cancel()
            raise
        if not value.done():
            task.result()
            raise HarnessClosed("the harness has closed")
        how: _Ending = "raised"
        try:
            yield value.result()
            how = "returned"
        finally:
            if threading.current_thread() is self._loop_thread:
                release(how)  # The garbage collector is closing an abandoned generator.
            elif not self.has_lost_its_thread and self._start(partial(release, how)):
                task.result()

    def _start(self, function: Callable[[], Any]) -> Future[Any] | None:
        """Returns `None` if no loop is running."""
        if self.has_lost_its_thread:
            raise HarnessClosed(FORKED)
        if threading.current_thread() is self._loop_thread:
            raise ConfigError(
                "a blocking call would freeze the harness's own event loop: in an async tool or in "
                "`authorize`, use the Harness itself"
            )
        with self._lock:
            if self._portal is None:
                return None
            return self._portal.start_task_soon(function)


class _Proxy:
    """Stands for a post, a book of notes or the outboxes: each of its async methods blocks."""

    def __init__(self, portal: _Portal, target: object) -> None:
        self._portal = portal
        self._target = target

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._target, name)
        if not inspect.iscoroutinefunction(found):
            return found
        return lambda *args, **kwargs: self._portal.call(partial(found, *args, **kwargs))

    def __repr__(self) -> str:
        return repr(self._target)


class BlockingStream(Generic[_T]):
    """`with` subscribes, and gives an iterator. Each `for` over the stream itself does both."""

    def __init__(
        self,
        portal: _Portal,
        open: Callable[[], AbstractAsyncContextManager[AsyncIterator[Any]]],
        wrap: Callable[[Any], _T] = lambda item: item,
    ) -> None:
        self._portal = portal
        self._open = open
        self._wrap = wrap
        self._stack = ExitStack()

    def __enter__(self) -> Iterator[_T]:
        return self._stack.enter_context(self._subscribed())

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)

    def __iter__(self) -> Iterator[_T]:
        with self._subscribed() as items:
            yield from items

    @contextmanager
    def _subscribed(self) -> Iterator[Iterator[_T]]:
        with self._portal.entered(self._open) as items:

            def next_item() -> Any:
                return self._portal.call(lambda: anext(items, None))

            # Unlike a generator, this iterator can be shared between threads.
            yield map(self._wrap, iter(next_item, None))


class BlockingReceipt(ReceiptFields):
    """A `Receipt` whose `wait` and `stream` block."""

    def __init__(self, portal: _Portal, receipt: Receipt) -> None:
        self._portal = portal
        self._receipt = receipt

    def snapshot(self) -> ReceiptChanged:
        """Return the receipt as it stands, in the form of its latest event."""
        return self._receipt.snapshot()

    def wait(self, timeout_s: float | None = None) -> Self:
        """As `Receipt.wait`. After `timeout_s` it raises `TimeoutError`; the message goes on."""

        async def wait() -> None:
            with anyio.fail_after(timeout_s):
                await self._receipt.wait()

        self._portal.call(wait)
        return self

    def stream(self) -> BlockingStream[Event]:
        """As `Receipt.stream`, for `with` or `for`."""
        return BlockingStream(self._portal, self._receipt.stream)


def _in_loop(method: _Method[_P, _T]) -> _BlockingMethod[_P, _T]:
    @wraps(method)
    def call(self: "BlockingHarness", /, *args: _P.args, **kwargs: _P.kwargs) -> Any:
        return self._portal.call(partial(getattr(self._harness, method.__name__), *args, **kwargs))

    return call


def _awaited(method: _Method[_P, Awaitable[_T]]) -> _BlockingMethod[_P, _T]:
    return cast(_BlockingMethod[_P, _T], _in_loop(method))


def _giving_receipt(
    method: _Method[_P, Awaitable[Receipt]],
) -> _BlockingMethod[_P, BlockingReceipt]:
    blocking = _awaited(method)

    @wraps(method)
    def call(self: "BlockingHarness", /, *args: _P.args, **kwargs: _P.kwargs) -> BlockingReceipt:
        return BlockingReceipt(self._portal, blocking(self, *args, **kwargs))

    return call


def _streaming(
    method: _Method[_P, AbstractAsyncContextManager[AsyncIterator[Any]]],
    wrap: Callable[[_Portal, Any], _T],
) -> _BlockingMethod[_P, BlockingStream[_T]]:
    @wraps(method)
    def call(self: "BlockingHarness", /, *args: _P.args, **kwargs: _P.kwargs) -> BlockingStream[_T]:
        open = partial(method, self._harness, *args, **kwargs)
        return BlockingStream(self._portal, open, partial(wrap, self._portal))

    return call


def _event(portal: _Portal, event: Event) -> Event:
    return event


class BlockingHarness:
    """Runs `harness` on an event loop in a thread of its own, for the length of a `with` block.

    It has every call of `Harness`, with no `await`, and `with` in place of `async with`. Any thread
    may make them, and use the receipts, streams and posts that they give.
    """

    def __init__(self, harness: Harness) -> None:
        check_type("harness", harness, Harness, "a Harness")
        self._harness = harness
        self._portal = _Portal()
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.enter_context(self._portal.running())
            stack.enter_context(self._portal.entered(lambda: self._harness))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        if not self._portal.has_lost_its_thread:  # The harness is the parent's to close.
            self._stack.__exit__(*error)

    def __getattr__(self, name: str) -> Any:
        """`store_id`, `profiles` and the other plain attributes are the harness's own."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._harness, name)

    submit = _giving_receipt(Harness.submit)
    review = _giving_receipt(Harness.review)
    compact = _giving_receipt(Harness.compact)
    report = _giving_receipt(Harness.report)
    retry = _giving_receipt(Harness.retry)

    events = _streaming(Harness.events, _event)
    outbox = _streaming(Harness.outbox, _Proxy)

    answer = _awaited(Harness.answer)
    approve = _awaited(Harness.approve)
    attach = _awaited(Harness.attach)
    attachment = _awaited(Harness.attachment)
    cancel = _awaited(Harness.cancel)
    clear_lane = _awaited(Harness.clear_lane)
    configure = _awaited(Harness.configure)
    deny = _awaited(Harness.deny)
    diff = _awaited(Harness.diff)
    drain = _awaited(Harness.drain)
    edit = _awaited(Harness.edit)
    forget = _awaited(Harness.forget)
    fork = _awaited(Harness.fork)
    history = _awaited(Harness.history)
    posts = _awaited(Harness.posts)
    promote = _awaited(Harness.promote)
    publish = _awaited(Harness.publish)
    reload = _awaited(Harness.reload)
    sessions = _awaited(Harness.sessions)
    status = _awaited(Harness.status)
    stop = _awaited(Harness.stop)
    sync = _awaited(Harness.sync)
    total_usage = _awaited(Harness.total_usage)
    undo = _awaited(Harness.undo)
    usage = _awaited(Harness.usage)
    worktree = _awaited(Harness.worktree)

    hide = _in_loop(Harness.hide)
    load = _in_loop(Harness.load)
    restrict = _in_loop(Harness.restrict)

    def receipt(self, session: str, message_id: str) -> BlockingReceipt | None:
        """Find the receipt of the message `message_id` of `session`, if it is still kept."""
        found = self._portal.call(partial(self._harness.receipt, session, message_id))
        return BlockingReceipt(self._portal, found) if found else None

    def notes(self, name: str, *, keep: int | None = None) -> Any:
        """As `Harness.notes`, with its `name` and `keep`."""
        return _Proxy(self._portal, self._harness.notes(name, keep=keep))

    @property
    def outboxes(self) -> Any:
        """As `Harness.outboxes`."""
        return _Proxy(self._portal, self._harness.outboxes)

    @contextmanager
    def duty(self, name: str) -> Iterator[None]:
        """As `Harness.duty`, with its `name`.

        A thread cannot be cut short, so a lost lease raises `StoreError` only when the block ends.
        """
        with self._portal.entered(partial(self._harness.duty, name)):
            yield
