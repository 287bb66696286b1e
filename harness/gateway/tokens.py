"""The server's own token. The agent can read its user's files, so only a hash is ever kept."""

import hashlib
import hmac
import os
import re
import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Self

import msgspec

from harness.errors import ConfigError, StoreError
from protocol.environment import take_secret

VARIABLE = "MIDTURN_TOKEN"
FILE_NAME = "token.json"
FORMAT_VERSION = 1

Sha256 = Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{64}$")]


class Versioned(msgspec.Struct):
    version: int


class _File(Versioned):
    sha256: Sha256


@dataclass(frozen=True, repr=False)
class TokenHash:
    """A plain hash is enough: every token that is stored has 256 random bits."""

    sha256: str

    @classmethod
    def of(cls, token: str, name: str = "the token") -> Self:
        if not re.fullmatch("[!-~]+", token):
            raise ConfigError(f"{name} must be printable ASCII with no spaces, and not empty")
        return cls(_hash(token))

    def admits(self, authorization: str) -> bool:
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


def mint() -> str:
    return f"mt_{secrets.token_urlsafe(32)}"


def encode(token: TokenHash) -> bytes:
    return msgspec.json.encode(_File(FORMAT_VERSION, token.sha256))


def decode(data: bytes, where: object) -> TokenHash:
    """Raises `ValueError` if it is damaged."""
    found = msgspec.json.decode(data, type=Versioned).version
    if found > FORMAT_VERSION:
        raise StoreError(f"{where} has the newer format version {found}; upgrade Midturn")
    return TokenHash(msgspec.json.decode(data, type=_File).sha256)


def load(state_dir: Path) -> TokenHash | None:
    path = state_dir / FILE_NAME
    try:
        return decode(path.read_bytes(), path)
    except FileNotFoundError:
        return None
    except (OSError, ValueError) as error:
        raise StoreError(f"cannot read {path}: {error}; replace it with --new-token") from error


def generate(state_dir: Path) -> str:
    """Make a token, and store its hash in place of any earlier one."""
    token = mint()
    path = state_dir / FILE_NAME
    draft = path.with_suffix(".new")
    try:
        write_durably(draft, encode(TokenHash.of(token)))
        draft.replace(path)
    except OSError as error:
        raise StoreError(f"cannot write {path}: {error}; check its disk and permissions") from error
    return token


def write_durably(path: Path, data: bytes) -> None:
    path.touch(0o600)
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
