"""Has a running Codex take up a new login. By itself it reads `auth.json` only when it starts.

An API key can be handed to it, but that fails every model call in flight. So under other runs, as
for any other change, it takes a restart, which waits for them. Tokens that Codex has renewed
itself count as a change too, because the file does not say who wrote it.
"""

import logging
import os
import re
from contextlib import suppress

import anyio
import msgspec
from msgspec.structs import replace

from harness.queue.model import End, Ending
from harness.runtimes.codex.config_files import content
from harness.runtimes.codex.server import Link
from protocol import CodexClient, RpcError

_REFUSED = re.compile(r"\b401\b|unauthorized|(sign|log)(ged)? ?in\b|(access|refresh) token", re.I)

log = logging.getLogger("midturn.codex")


class _Tokens(msgspec.Struct):
    account_id: str | None = None
    access_token: str | None = None


class _Stored(msgspec.Struct):
    """What tells one login from another. It holds a secret, so it is never logged."""

    auth_mode: str | None = None
    key: str | None = msgspec.field(default=None, name="OPENAI_API_KEY")
    tokens: _Tokens | None = None


class Login:
    def __init__(self, *, local: bool, recorded: bool) -> None:
        self._local = local
        self._recorded = recorded
        self._in_use: _Stored | None = None
        self._handing_over = anyio.Lock(fast_acquire=True)

    def connected(self, client: CodexClient) -> None:
        self._in_use = self._read(client)

    async def take_up(self, link: Link) -> None:
        """Afterwards the link has today's login, or is no longer usable."""
        if self._read(link.client) in (None, self._in_use):
            return
        async with self._handing_over:
            stored = self._read(link.client)
            if stored is None or stored == self._in_use or not link.usable:
                return
            alone = link.runs == 1
            # A cassette must never hold the key.
            if alone and stored.key and stored.tokens is None and not self._recorded:
                with suppress(RpcError):
                    params = {"type": "apiKey", "apiKey": stored.key}
                    await link.client.request("account/login/start", params)
                    self._in_use = stored
                    log.info("Codex has taken up a new API key")
                    return
            link.outdated.set()

    def _read(self, client: CodexClient) -> _Stored | None:
        """`None` if there is no telling, as while the file is being written."""
        if not (self._local and client.server.codex_home):
            return None
        path = f"{client.server.codex_home}/auth.json"
        if not os.path.exists(path):
            return _Stored()
        try:
            return msgspec.json.decode(content(path), type=_Stored)
        except (msgspec.DecodeError, UnicodeDecodeError):
            return None


def with_remedy(ending: Ending) -> Ending:
    if ending.status is not End.BLOCKED or not _REFUSED.search(ending.reason):
        return ending
    remedy = "Run `midturn login` where Codex runs, or mend the key of your own provider"
    return replace(ending, reason=f"the login was refused: {ending.reason.rstrip('. ')}. {remedy}")
