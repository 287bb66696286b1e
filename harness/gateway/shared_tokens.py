"""The tokens of several hosts, as notes in their store. Each has the form of its file."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import anyio
import msgspec

from harness.errors import ConfigError, StoreError
from harness.gateway import named_tokens, tokens
from harness.gateway.named_tokens import NamedTokens, StoredToken, TokenSource
from harness.gateway.revocation import IDLE_CHECK_S
from harness.gateway.rights import Rights
from harness.gateway.tokens import TokenHash
from harness.store.notes import Notes

_NAMED = "midturn.tokens"
_OWN = "midturn.token"


class SharedTokens(TokenSource):
    """`names` and `read` answer as of the last `refresh`."""

    def __init__(self, open_notes: Callable[[str], Notes]) -> None:
        self._named = open_notes(_NAMED)
        self._own = open_notes(_OWN)
        self._known: dict[str, bytes] = {}
        self._asked = 0
        self._answered = 0
        self._reading = anyio.Lock()

    async def own(self, *, anew: bool) -> TokenHash | str:
        """The servers' own. Of hosts that start at once, only one gets it as text, to show."""
        token = tokens.mint()
        offered = tokens.encode(TokenHash.of(token))
        if anew:
            await self._own.put("", offered)
            return token
        stored = await self._own.add("", offered)
        if stored == offered:
            return token
        try:
            return tokens.decode(stored, "the stored token")
        except ValueError as error:
            raise StoreError("the stored token is damaged; replace it with --new-token") from error

    async def refresh(self) -> None:
        """One read serves all who asked before it began."""
        self._asked += 1
        mine = self._asked
        async with self._reading:
            if self._answered < mine:
                asked = self._asked
                self._known = await self._named.items()
                self._answered = asked

    async def keep_current(self) -> None:
        """So that a revocation ends open requests. While the store is away, they get no news."""
        while True:
            await anyio.sleep(IDLE_CHECK_S)
            with suppress(StoreError):
                await self.refresh()

    def names(self) -> list[str]:
        return list(self._known)

    def read(self, name: str) -> StoredToken | None:
        if name not in self._known:
            return None
        return named_tokens.decode(self._known[name], f"the token {name}")

    async def create(self, rights: Rights) -> str:
        token, stored = named_tokens.mint(rights)
        if await self._named.add(rights.name or "", stored) != stored:
            raise ConfigError(f"there is a token {rights.name} already; revoke it")
        return token

    async def revoke(self, name: str) -> None:
        named_tokens.check_name(name)
        if not await self._named.remove(name):
            raise ConfigError(f"there is no token {name} in the store")


def as_notes(state_dir: Path) -> list[tuple[str, str, bytes]]:
    """A state directory's tokens, each with its book and its key."""
    notes = []
    own, named = tokens.load(state_dir), NamedTokens(state_dir / named_tokens.FOLDER_NAME)
    if own:
        notes.append((_OWN, "", tokens.encode(own)))
    for name in named.names():
        notes.append((_NAMED, name, msgspec.json.encode(named.read(name))))
    return notes
