"""Further tokens, each with a name and its rights, in a folder of one file for each.

A token begins with its name, so a request reads just that file. Nothing is cached, and so no
process needs to be told of a change, and two that make changes need no lock.
"""

import os
import re
import secrets
from abc import ABC, abstractmethod
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from harness.errors import ConfigError, StoreError
from harness.gateway.rights import Rights
from harness.gateway.tokens import Sha256, TokenHash, Versioned, write_durably
from harness.intake.limits import MAX_NAME_CHARS
from harness.team import check_word

FOLDER_NAME = "tokens"
FORMAT_VERSION = 1

_NAME = "[a-z0-9][a-z0-9_-]{0,39}"
_NAME_IN_HEADER = re.compile(rf"\S+ +mt_({_NAME})\.")


class StoredToken(Versioned, forbid_unknown_fields=True):
    """No limit has a default, and none is unknown: a damaged file must not grant more."""

    sha256: Sha256
    created: datetime
    roles: tuple[str, ...]
    prefix: str
    read_only: bool


class TokenSource(ABC):
    @abstractmethod
    def names(self) -> list[str]: ...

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
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def names(self) -> list[str]:
        stems = (path.stem for path in self.folder.glob("*.json"))
        return sorted(stem for stem in stems if re.fullmatch(_NAME, stem))

    def read(self, name: str) -> StoredToken | None:
        path = self._path(name)
        try:
            return decode(path.read_bytes(), path)
        except FileNotFoundError:
            return None
        except OSError as error:
            raise StoreError(f"cannot read {path}: {error}; revoke that token") from error

    def create(self, rights: Rights) -> str:
        """Returns the token, of which only the hash is kept."""
        token, stored = mint(rights)
        path = self._path(rights.name or "")
        draft = self.folder / f"{secrets.token_hex(8)}.new"
        try:
            for folder in (self.folder.parent, self.folder):
                folder.mkdir(0o700, parents=True, exist_ok=True)
            write_durably(draft, stored)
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
        path = self._path(name)
        try:
            path.unlink()
            self._sync()
        except FileNotFoundError:
            raise ConfigError(f"there is no token {name} in {self.folder}") from None
        except OSError as error:
            raise StoreError(f"cannot remove {path}: {error}") from error

    def _path(self, name: str) -> Path:
        check_name(name)
        return self.folder / f"{name}.json"

    def _sync(self) -> None:
        """A power cut must not bring a revoked token back."""
        descriptor = os.open(self.folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def name_in(authorization: str) -> str | None:
    found = _NAME_IN_HEADER.match(authorization)
    if found is None:
        return None
    return found[1]


def mint(rights: Rights) -> tuple[str, bytes]:
    """A new token, and what is stored of it."""
    check_name(rights.name or "")
    _check_limits(rights)
    token = f"mt_{rights.name}.{secrets.token_urlsafe(32)}"
    now = datetime.now(UTC).replace(microsecond=0)
    limits = rights.roles, rights.prefix, rights.read_only
    stored = StoredToken(FORMAT_VERSION, TokenHash.of(token).sha256, now, *limits)
    return token, msgspec.json.encode(stored)


def decode(data: bytes, where: object) -> StoredToken:
    try:
        found = msgspec.json.decode(data, type=Versioned).version
        if found > FORMAT_VERSION:
            raise StoreError(f"{where} has the newer format version {found}; upgrade Midturn")
        return msgspec.json.decode(data, type=StoredToken)
    except ValueError as error:
        raise StoreError(f"cannot read {where}: {error}; revoke that token") from error


def check_name(name: str) -> None:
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
