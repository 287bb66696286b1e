"""`midturn token`: further tokens for `midturn serve`, which need not be stopped for it."""

from enum import StrEnum
from functools import partial
from typing import TYPE_CHECKING, Annotated

import anyio
import typer

from harness.cli import token_folder
from harness.cli.options import Options, reporting, served_state_dir, with_options
from harness.cli.output import plain
from harness.cli.serve import needing_the_extra
from harness.config import Config
from harness.errors import ConfigError, StoreError
from harness.team import check_known

if TYPE_CHECKING:
    from harness.gateway.rights import Rights
    from harness.gateway.tokens import NamedTokens, StoredToken, TokenSource


class Action(StrEnum):
    CREATE = "create"
    LIST = "list"
    REVOKE = "revoke"


@with_options
def command(
    options: Options,
    action: Action,
    name: Annotated[str, typer.Argument(help="The token to create or revoke.")] = "",
    role: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A role that it may use. Repeatable.")
    ] = None,
    prefix: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Only the sessions that begin with this.")
    ] = None,
    read_only: Annotated[bool, typer.Option("--read-only", help="It may only read.")] = False,
    any_role: Annotated[
        bool, typer.Option("--any-role", help="With --prefix: it may choose any role and profile.")
    ] = False,
) -> None:
    """Create, list or revoke tokens for the HTTP API. Give the flags that `serve` gets."""
    with reporting("token"):
        with needing_the_extra():
            from harness.gateway.rights import Rights
            from harness.gateway.tokens import FOLDER_NAME, NamedTokens
        if prefix == "":
            # An unset shell variable must not make a token for every session.
            raise ConfigError("--prefix is empty; give one, or leave it out")
        rights = Rights(
            name=name, roles=tuple(role or ()), prefix=prefix or "", read_only=read_only
        )
        if rights.is_limited and action is not Action.CREATE:
            raise ConfigError("--role, --prefix and --read-only are for create")
        if bool(name) == (action is Action.LIST):
            raise ConfigError("give create NAME, list, or revoke NAME")
        has_only_prefix = bool(prefix) and not (role or read_only)
        if any_role and not has_only_prefix:
            raise ConfigError("--any-role goes with --prefix, and not with --role or --read-only")
        config = options.load()
        if config.roles and has_only_prefix and not any_role:
            raise ConfigError(
                "a prefix alone would let the token choose any role, and read what that can; "
                "add --role NAME, --read-only or --any-role"
            )
        if config.roles:
            check_known("--role", "role", rights.roles, config.roles)
        if config.store:
            anyio.run(_in_store, config.store, action, rights)
            return
        tokens = NamedTokens(served_state_dir(config, scripted=options.scripted) / FOLDER_NAME)
        if action is Action.CREATE:
            _create(tokens, rights, config, options.scripted)
        elif action is Action.LIST:
            _list(tokens, tokens.folder)
        else:
            tokens.revoke(name)
            _tell(f"The token {name} is revoked.")


async def _in_store(url: str, action: Action, rights: "Rights") -> None:
    from harness.cluster.opening import open_shared_store
    from harness.gateway.tokens import SharedTokens
    from harness.store.notes import Notes

    async with open_shared_store(url) as store:
        tokens = SharedTokens(partial(Notes, store.notes))
        if action is Action.CREATE:
            typer.echo(await tokens.create(rights))
            _tell("It is shown only this once. Its hash is in the store.")
        elif action is Action.LIST:
            await tokens.refresh()
            _list(tokens, "the store")
        else:
            await tokens.revoke(rights.name or "")
            _tell(f"The token {rights.name} is revoked.")


def _create(tokens: "NamedTokens", rights: "Rights", config: Config, scripted: bool) -> None:
    exposure = token_folder.exposure(tokens.folder, config, scripted=scripted)
    if exposure:
        raise ConfigError(exposure)
    typer.echo(tokens.create(rights))
    _tell(f"It is shown only this once. Its hash is in {tokens.folder}.")


def _list(tokens: "TokenSource", where: object) -> None:
    names = tokens.names()
    if not names:
        _tell(f"There are no tokens in {where}.")
    width = max(map(len, names), default=0)
    for name in names:
        try:
            token = tokens.read(name)
        except StoreError as error:
            typer.echo(plain(f"{name:{width}}  refused: {error}"))
            continue
        if token:
            typer.echo(plain(f"{name:{width}}  {token.created:%Y-%m-%d}  {_limits(token)}"))


def _limits(token: "StoredToken") -> str:
    limits = []
    if token.roles:
        limits.append(f"roles {', '.join(token.roles)}")
    if token.prefix:
        limits.append(f"prefix {token.prefix!r}")
    if token.read_only:
        limits.append("read-only")
    return "; ".join(limits) or "full rights"


def _tell(text: str) -> None:
    """Standard output has only what a script wants."""
    typer.echo(plain(text), err=True)
