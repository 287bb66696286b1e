"""Pytest fixtures for testing a gateway: `scripted_codex` and `codex_cassette`.

Pytest loads this into every run in the environment. So it imports Midturn only when a test asks for
a fixture, and changes nothing unasked. The fixtures are plain functions that return context
managers of both kinds, which makes them work in plain tests and under any async test runner.
"""

from __future__ import annotations

import re
import shlex
import shutil
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractAsyncContextManager, ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from harness import CodexRuntime
    from harness.testing import ScriptedModel
    from protocol import CodexClient
    from protocol.cassettes import Player, Recorder

_MAX_NAME_CHARS = 120


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("midturn").addoption(
        "--midturn-record",
        choices=("none", "once", "rewrite"),
        default="none",
        help="which cassettes to record: none (default), the missing ones (once), or all (rewrite)",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "codex_cassette(path=None, match='prompt', filters=(), speed=None, patience_s=5): "
        "options for the fixture of that name",
    )


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, Any, None]:
    cassette = (getattr(item, "funcargs", None) or {}).get("_midturn_cassette")
    if cassette and call.when == "call":
        cassette.passed = call.excinfo is None
    report = (yield).get_result()
    if report.failed and call.excinfo and not item.config.getoption("fulltrace", False):
        error = _cassette_error(call.excinfo.value)
        if error:  # Its traceback shows only what the test happened to be waiting for.
            found = pytest.ExceptionInfo.from_exc_info((type(error), error, call.excinfo.tb))
            report.longrepr = found.getrepr(style="value", chain=False)


def _cassette_error(error: BaseException) -> BaseException | None:
    if type(error).__module__ == "protocol.cassettes.errors":
        return error
    if isinstance(error, BaseExceptionGroup):
        return next(filter(None, map(_cassette_error, error.exceptions)), None)
    return None


class Codex:
    """The real Codex on a scripted model, or a cassette in its place."""

    def __init__(
        self,
        model: ScriptedModel,
        cwd: Path,
        recorder: Recorder | None = None,
        player: Player | None = None,
    ) -> None:
        self.model = model
        """In a replay nothing asks it, so it has no prompts and no gate is reached."""
        self.cwd = cwd
        self.replaying = player is not None
        self.cassette: dict[str, Any] = {"record": recorder, "replay": player}
        """The arguments that put a runtime on the cassette."""
        self._home = None
        if player is None:
            self._home = model.home
        self._recorder = recorder
        self._player = player

    def runtime(self, **options: Any) -> CodexRuntime:
        """Make a `CodexRuntime` on it, with `options` as further arguments.

        With `home`, that Codex's own model answers instead.
        """
        from harness import CodexRuntime

        defaults: dict[str, Any] = {"home": self._home, "cwd": self.cwd}
        return CodexRuntime(**self.cassette, **defaults | options)

    def connect(self, **options: Any) -> AbstractAsyncContextManager[CodexClient]:
        """Open a bare client on it. `options` are those of `protocol.connect`."""
        from protocol import connect, stdio

        if self._player:
            opener = self._player.connect()
        else:
            opener = stdio(home=self._home)
        if self._recorder:
            opener = self._recorder.wrap(opener)
        return connect(opener, **options)


class _Block:
    """Gives a `Codex`, to `async with` or to a plain `with`. It plays `player`, or else `model`."""

    def __init__(
        self, make: Callable[[], Codex], model: ScriptedModel, player: Player | None = None
    ) -> None:
        self._make = make
        self._model = model
        self._player = player

    async def __aenter__(self) -> Codex:
        self._async: AbstractAsyncContextManager[object] = self._model
        if self._player:
            self._async = self._player.playing()
        await self._async.__aenter__()
        return self._make()

    async def __aexit__(self, *error: Any) -> bool | None:
        return await self._async.__aexit__(*error)

    def __enter__(self) -> Codex:
        from anyio.from_thread import start_blocking_portal

        with ExitStack() as stack:
            if self._player:
                stack.enter_context(self._player.checking())
            else:
                portal = stack.enter_context(start_blocking_portal())
                serving = portal.wrap_async_context_manager(self._model)
                serving.__enter__()
                # The test's own failure has no place in the model's event loop.
                stack.callback(serving.__exit__, None, None, None)
            codex = self._make()
            self._stack = stack.pop_all()
        return codex

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)


def _scripted(*script: Any, **options: Any) -> _Block:
    from harness.testing import ScriptedModel

    model = ScriptedModel(*script, **options)
    return _Block(lambda: Codex(model, model.cwd), model)


class _Cassette:
    """One test's cassette. A recording is a draft until the test has passed."""

    def __init__(self, path: Path, folder: Path, recording: bool, options: dict[str, Any]) -> None:
        self.path = path
        self.draft = folder / "draft.jsonl"
        self.passed = False
        self._folder = folder
        self._recording = recording
        self._used = False
        self._options = options

    def open(self, *script: Any, **options: Any) -> _Block:
        from harness.testing import ScriptedModel
        from protocol.cassettes import CassetteError, Player, Recorder

        class Unasked(ScriptedModel):
            def __getattribute__(self, name: str) -> Any:
                if name == "prompts":
                    raise CassetteError("a replay has no prompts: check `codex.replaying` first")
                return super().__getattribute__(name)

        if self._used:
            raise CassetteError("a test has one cassette: open all its harnesses in one block")
        self._used = True
        if self._recording:
            model = ScriptedModel(*script, **options)

            def recording() -> Codex:
                filters = self._options.get("filters", ())
                recorder = Recorder(self.draft, filters=filters, paths={"work": model.cwd})
                return Codex(model, model.cwd, recorder=recorder)

            return _Block(recording, model)
        if not self.path.exists():
            raise CassetteError(f"no cassette at {self.path}: run pytest --midturn-record=once")
        cwd = self._folder / "work"
        cwd.mkdir(exist_ok=True)
        player = Player(self.path, paths={"work": cwd}, **self._options)
        unasked = Unasked(*script, **options)
        return _Block(lambda: Codex(unasked, cwd, player=player), unasked, player)


@pytest.fixture
def scripted_codex() -> Callable[..., _Block]:
    """`[async] with scripted_codex(*script) as codex`: the real Codex, on a scripted model."""
    return _scripted


@pytest.fixture
def codex_cassette(
    _midturn_cassette: _Cassette,
) -> Callable[..., _Block]:
    """`[async] with codex_cassette(*script) as codex`: the cassette named after the test.

    While recording, it is `scripted_codex`.
    """
    return _midturn_cassette.open


@pytest.fixture(scope="session")
def _midturn_recorded() -> set[Path]:
    """Each cassette is recorded once a run. Further tests that share it replay it."""
    return set()


@pytest.fixture
def _midturn_cassette(
    request: pytest.FixtureRequest,
    tmp_path_factory: pytest.TempPathFactory,
    _midturn_recorded: set[Path],
) -> Iterator[_Cassette]:
    marks = list(request.node.iter_markers("codex_cassette"))[::-1]
    options = {key: value for mark in marks for key, value in mark.kwargs.items()}
    given = options.pop("path", next((mark.args[0] for mark in marks[::-1] if mark.args), None))
    unknown = options.keys() - {"match", "filters", "speed", "patience_s"}
    if unknown:
        pytest.fail(f"the mark codex_cassette has no option {unknown.pop()}", pytrace=False)
    path = request.path.parent / (given or f"cassettes/{request.path.stem}/{_name(request)}.jsonl")
    recording = {
        "none": False,
        "once": not path.exists(),
        "rewrite": path not in _midturn_recorded,
    }[request.config.getoption("midturn_record")]
    test = shlex.quote(str(request.config.cwd_relative_nodeid(request.node.nodeid)))
    options["record_with"] = f"pytest {test} --midturn-record=rewrite"
    cassette = _Cassette(path, tmp_path_factory.mktemp("cassette"), recording, options)
    yield cassette
    if cassette.passed and cassette.draft.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(cassette.draft, path)
        _midturn_recorded.add(path)


def _name(request: pytest.FixtureRequest) -> str:
    """The test's class, name and parameters, less the anyio back end: a cassette serves both."""
    name = request.node.originalname
    if request.cls:
        name = f"{request.cls.__qualname__}.{name}"
    callspec = getattr(request.node, "callspec", None)
    if callspec:
        ids, backend = callspec.id.split("-"), callspec.params.get("anyio_backend")
        if backend in ids:
            ids.remove(backend)
        name = "-".join([name, *ids])
    safe = re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)[:_MAX_NAME_CHARS]
    if safe == name:
        return safe
    return f"{safe}-{zlib.crc32(name.encode()):08x}"
