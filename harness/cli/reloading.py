"""SIGHUP makes `midturn serve` read its users, rooms, roles and profiles again.

Everything is checked before anything changes, so a file is taken whole or not at all.
"""

import os
import signal
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

import anyio
import typer
from anyio.abc import TaskStatus

from harness.cli import token_folder
from harness.cli.options import Opened, Options
from harness.cli.output import plain
from harness.config import Config
from harness.config.sections import Section
from harness.connectors import ChatConnector
from harness.connectors.lifecycle import Connector
from harness.errors import ConfigError, MidturnError
from protocol import CodexError

_RELOADED = ("profiles", "roles", "default_role", "connectors.*.users", "connectors.*.rooms")


class Reloader:
    """Make it before the harness opens, with the `config` that `options` gave."""

    def __init__(self, options: Options, config: Config) -> None:
        self._options = options
        if "MIDTURN_STORE" in os.environ:
            # Opening the harness takes that variable away, which must not count as a change.
            self._options = replace(options, store=config.store)
        self._first = config
        self._asked = anyio.Event()

    async def watch_signal(self, *, task_status: TaskStatus[None]) -> None:
        """A signal that comes during the start, or during a reload, is kept for afterwards."""
        with anyio.open_signal_receiver(signal.SIGHUP) as signals:
            task_status.started()
            async for _ in signals:
                self._asked.set()

    async def serve(
        self, opened: Opened, connectors: Sequence[Connector], token_dir: Path | None
    ) -> None:
        bots = [each for each in connectors if isinstance(each, ChatConnector)]
        while True:
            await self._asked.wait()
            self._asked = anyio.Event()
            try:
                config = await anyio.to_thread.run_sync(self._options.load)
                self._check(config, bots, token_dir)
                await opened.agent.reload(
                    profiles=opened.make_profiles(config),
                    roles=config.make_roles(),
                    default_role=config.default_role,
                )
            except (MidturnError, CodexError) as error:
                _say(f"Not reloaded, and nothing has changed: {error}")
                continue
            opened.agent.hide(*config.files)  # A link may lead to another file now.
            rooms_to_update = [bot for bot in bots if bot.reload(opened.agent, config)]
            try:
                for bot in rooms_to_update:
                    await bot.update_sessions(opened.agent)
            except MidturnError as error:
                _say(f"Some sessions get their room's profile only at their next message: {error}")
            _say("Reloaded the users, rooms, roles and profiles.")

    def _check(self, config: Config, bots: list[ChatConnector], token_dir: Path | None) -> None:
        changed = list(_keys_that_need_a_restart(self._first, config))
        if changed:
            raise ConfigError(f"a change of {', '.join(changed)} needs a restart")
        for bot in bots:
            bot.check(config)
        if token_dir:
            exposure = token_folder.exposure(token_dir, config, scripted=self._options.scripted)
            if exposure:
                raise ConfigError(exposure)


def _keys_that_need_a_restart(old: Section, new: Section, prefix: str = "") -> Iterator[str]:
    """Only keys are named, since a value can be a secret."""
    for field in old.__struct_fields__:
        key, before, after = prefix + field, getattr(old, field), getattr(new, field)
        if before == after or any(fnmatchcase(key, pattern) for pattern in _RELOADED):
            continue
        if isinstance(before, Section) and isinstance(after, Section):
            yield from _keys_that_need_a_restart(before, after, key + ".")
        else:
            yield key


def _say(text: str) -> None:
    # A closed terminal also sends SIGHUP, and can then not be written to.
    with suppress(OSError):
        typer.echo(plain(text), err=True)
