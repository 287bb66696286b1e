"""The gateway's bearer tokens. The agent can read its user's files, so only hashes are stored.

The server's own token has full rights. Each further token has a name and its own rights. With one
host they are files in the state directory (`NamedTokens`). With several they are notes in the
shared store, in the same format (`SharedTokens`).
"""

import hashlib
import hmac
import os
import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Self

import anyio
import msgspec

from harness.errors import ConfigError, StoreError
from harness.gateway.rights import Rights
from harness.intake.limits import MAX_NAME_CHARS
from harness.store.notes import Notes
from harness.team import check_word
from protocol.redaction import take_secret

VARIABLE = "MIDTURN_TOKEN"
FILE_NAME = "token.json"
FOLDER_NAME = "tokens"
FORMAT_VERSION = 1
IDLE_CHECK_S = 0.5
"""How often the token of an idle, open request is checked for a revocation."""

Sha256 = Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{64}$")]

_NAME = "[a-z0-9][a-z0-9_-]{0,39}"
_NAME_IN_HEADER = re.compile(rf"\S+ +mt_({_NAME})\.")

_NAMED_NOTES = "midturn.tokens"
_OWN_NOTES = "midturn.token"


class Versioned(msgspec.Struct):
    """What every stored token begins with, whatever its format."""

    version: int


class _OwnToken(Versioned):
    sha256: Sha256


@dataclass(frozen=True, repr=False)
class TokenHash:
    """A plain hash is enough: every token that is stored has 256 random bits."""

    sha256: str

    @classmethod
    def of(cls, token: str, name: str = "the token") -> Self:
        """Hash `token`. `name` is what the `ConfigError` for a malformed one calls it."""
        if not re.fullmatch("[!-~]+", token):
            raise ConfigError(f"{name} must be printable ASCII with no spaces, and not empty")
        return cls(_hash(token))

    def admits(self, authorization: str) -> bool:
        """Whether the `Authorization` header `authorization` holds this token."""
        scheme, _, token = authorization.partition(" ")
        return scheme.lower() == "bearer" and hmac.compare_digest(_hash(token.strip()), self.sha256)


def _hash(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()


def take_from_environment() -> TokenHash | None:
    """Read `MIDTURN_TOKEN`, and leave no trace of it for the agent's commands to find."""
    token = take_secret(VARIABLE)
    if token is None:
        return None
    return TokenHash.of(token, VARIABLE)


def _mint_own() -> str:
    return f"mt_{secrets.token_urlsafe(32)}"


def _encode_own(token: TokenHash) -> bytes:
    return msgspec.json.encode(_OwnToken(FORMAT_VERSION, token.sha256))


def _decode_own(data: bytes, where: object) -> TokenHash:
    """Raises `ValueError` if it is damaged."""
    found = msgspec.json.decode(data, type=Versioned).version
    if found > FORMAT_VERSION:
        raise StoreError(f"{where} has the newer format version {found}; upgrade Midturn")
    return TokenHash(msgspec.json.decode(data, type=_OwnToken).sha256)


def load_own(state_dir: Path) -> TokenHash | None:
    """Read the hash of the server's own token from `state_dir`, if it has one."""
    path = state_dir / FILE_NAME
    try:
        return _decode_own(path.read_bytes(), path)
    except FileNotFoundError:
        return None
    except (OSError, ValueError) as error:
        raise StoreError(f"cannot read {path}: {error}; replace it with --new-token") from error


def generate_own(state_dir: Path) -> str:
    """Make a token, and store its hash in place of any earlier one."""
    token = _mint_own()
    path = state_dir / FILE_NAME
    draft = path.with_suffix(".new")
    try:
        _write_durably(draft, _encode_own(TokenHash.of(token)))
        draft.replace(path)
    except OSError as error:
        raise StoreError(f"cannot write {path}: {error}; check its disk and permissions") from error
    return token


def _write_durably(path: Path, data: bytes) -> None:
    path.touch(0o600)
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


class StoredToken(Versioned, forbid_unknown_fields=True):
    """No limit has a default, and none is unknown: a damaged file must not grant more."""

    sha256: Sha256
    created: datetime
    roles: tuple[str, ...]
    prefix: str
    read_only: bool


class TokenSource(ABC):
    """Where the named tokens are read from."""

    @abstractmethod
    def names(self) -> list[str]:
        """Return the names of all tokens."""

    @abstractmethod
    def read(self, name: str) -> StoredToken | None:
        """Raises `StoreError` if it is damaged."""

    def rights_of(self, authorization: str) -> Rights | None:
        """`None` for a wrong token. Raises `StoreError` if it cannot be read."""
        name = name_in(authorization)
        if name is None:
            return None
        token = self.read(name)
        if token is None or not TokenHash(token.sha256).admits(authorization):
            return None
        return Rights(name=name, roles=token.roles, prefix=token.prefix, read_only=token.read_only)


class NamedTokens(TokenSource):
    """A folder with one file for each token.

    A token begins with its name, so a request reads just that file. Nothing is cached, so no
    process needs to be told of a change, and two that make changes need no lock.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def names(self) -> list[str]:
        stems = (path.stem for path in self.folder.glob("*.json"))
        return sorted(stem for stem in stems if re.fullmatch(_NAME, stem))

    def read(self, name: str) -> StoredToken | None:
        path = self._path(name)
        try:
            return _decode_named(path.read_bytes(), path)
        except FileNotFoundError:
            return None
        except OSError as error:
            raise StoreError(f"cannot read {path}: {error}; revoke that token") from error

    def create(self, rights: Rights) -> str:
        """Returns the token, of which only the hash is kept."""
        token, stored = _mint_named(rights)
        path = self._path(rights.name or "")
        draft = self.folder / f"{secrets.token_hex(8)}.new"
        try:
            for folder in (self.folder.parent, self.folder):
                folder.mkdir(0o700, parents=True, exist_ok=True)
            _write_durably(draft, stored)
            try:
                os.link(draft, path)  # Unlike a rename, it replaces nothing.
            except FileExistsError:
                raise ConfigError(f"there is a token {rights.name} already; revoke it") from None
            finally:
                draft.unlink()
            self._sync()
        except OSError as error:
            raise StoreError(f"cannot write {path}: {error}") from error
        return token

    def revoke(self, name: str) -> None:
        """Delete the token `name`. Raises `ConfigError` if there is none."""
        path = self._path(name)
        try:
            path.unlink()
            self._sync()
        except FileNotFoundError:
            raise ConfigError(f"there is no token {name} in {self.folder}") from None
        except OSError as error:
            raise StoreError(f"cannot remove {path}: {error}") from error

    def _path(self, name: str) -> Path:
        _check_name(name)
        return self.folder / f"{name}.json"

    def _sync(self) -> None:
        """A power cut must not bring a revoked token back."""
        descriptor = os.open(self.folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def name_in(authorization: str) -> str | None:
    """Return the name of the token in an `Authorization` header, if it is a named one."""
    found = _NAME_IN_HEADER.match(authorization)
    if found is None:
        return None
    return found[1]


def _mint_named(rights: Rights) -> tuple[str, bytes]:
    """A new token, and what is stored of it."""
    _check_name(rights.name or "")
    _check_limits(rights)
    token = f"mt_{rights.name}.{secrets.token_urlsafe(32)}"
    now = datetime.now(UTC).replace(microsecond=0)
    limits = rights.roles, rights.prefix, rights.read_only
    stored = StoredToken(FORMAT_VERSION, TokenHash.of(token).sha256, now, *limits)
    return token, msgspec.json.encode(stored)


def _decode_named(data: bytes, where: object) -> StoredToken:
    try:
        found = msgspec.json.decode(data, type=Versioned).version
        if found > FORMAT_VERSION:
            raise StoreError(f"{where} has the newer format version {found}; upgrade Midturn")
        return msgspec.json.decode(data, type=StoredToken)
    except ValueError as error:
        raise StoreError(f"cannot read {where}: {error}; revoke that token") from error


def _check_name(name: str) -> None:
    if not re.fullmatch(_NAME, name):
        wanted = "up to 40 small letters, digits, - and _"
        raise ConfigError(f"a token's name must be {wanted}, not {name!a:.60}")


def _check_limits(rights: Rights) -> None:
    for role in rights.roles:
        check_word("a role's name", role)
    if len(rights.prefix) > MAX_NAME_CHARS or not rights.prefix.isprintable():
        raise ConfigError(f"the prefix must be up to {MAX_NAME_CHARS} printable characters")
    if rights.roles and rights.read_only:
        raise ConfigError("a token that only reads acts in no role; give one of the two")


class SharedTokens(TokenSource):
    """Tokens in the store of several hosts. `names` and `read` are as of the last `refresh`."""

    def __init__(self, open_notes: Callable[[str], Notes]) -> None:
        self._named = open_notes(_NAMED_NOTES)
        self._own = open_notes(_OWN_NOTES)
        self._known: dict[str, bytes] = {}
        self._asked = 0
        self._answered = 0
        self._reading = anyio.Lock()

    async def own(self, *, replace_it: bool) -> TokenHash | str:
        """Return the servers' own token, and make one if there is none or with `replace_it`.

        Of hosts that start at once, only one gets it as text, to show. The others get its hash.
        """
        token = _mint_own()
        offered = _encode_own(TokenHash.of(token))
        if replace_it:
            await self._own.put("", offered)
            return token
        stored = await self._own.add("", offered)
        if stored == offered:
            return token
        try:
            return _decode_own(stored, "the stored token")
        except ValueError as error:
            raise StoreError("the stored token is damaged; replace it with --new-token") from error

    async def stored_own(self) -> TokenHash | None:
        """Return the servers' own token as it is stored now, unless it is missing or damaged."""
        stored = await self._own.get("")
        with suppress(ValueError):
            return _decode_own(stored or b"", "the stored token")
        return None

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
        return _decode_named(self._known[name], f"the token {name}")

    async def create(self, rights: Rights) -> str:
        """Return a new token with `rights`, of which only the hash is kept."""
        token, stored = _mint_named(rights)
        if await self._named.add(rights.name or "", stored) != stored:
            raise ConfigError(f"there is a token {rights.name} already; revoke it")
        return token

    async def revoke(self, name: str) -> None:
        """Delete the token `name`. Raises `ConfigError` if there is none."""
        _check_name(name)
        if not await self._named.remove(name):
            raise ConfigError(f"there is no token {name} in the store")


def as_notes(state_dir: Path) -> list[tuple[str, str, bytes]]:
    """A state directory's tokens, each with its book and its key."""
    notes = []
    own, named = load_own(state_dir), NamedTokens(state_dir / FOLDER_NAME)
    if own:
        notes.append((_OWN_NOTES, "", _encode_own(own)))
    for name in named.names():
        notes.append((_NAMED_NOTES, name, msgspec.json.encode(named.read(name))))
    return notes
