"""One call to the Bot API, and what its errors mean.

aiogram builds and sends the requests, but reads no result. Its models take exponential time over
nested styles, and the answer to one of our own calls can quote a stranger's message too.
"""

from collections.abc import Iterator
from contextlib import aclosing, contextmanager
from typing import Any, Generic

import anyio
from aiogram import Bot, exceptions
from aiogram.client.session.aiohttp import AiohttpSession
from aiogram.client.telegram import TelegramAPIServer
from aiogram.methods import Response, TelegramMethod
from aiohttp import ClientError, ClientResponseError, ClientSession, TCPConnector
from msgspec import Struct

from harness.connectors.lifecycle import proxy_for
from harness.connectors.platform import RateLimited, Refused, RoomGone, Scope, Unavailable
from harness.connectors.untrusted_json import Shape, decode_batch

_ROOM_GONE = ("chat not found", "chat_write_forbidden", "no rights to send a message")


class BadToken(Unavailable):
    """The product refuses the bot's token."""


class Migrated(RoomGone):
    """The group has become the supergroup `new_id`."""

    def __init__(self, new_id: int) -> None:
        super().__init__(f"the group has become the supergroup {new_id}")
        self.new_id = str(new_id)


class _Answer(Struct, Generic[Shape]):
    result: Shape


class _Session(AiohttpSession):
    async def create_session(self) -> ClientSession:
        """aiogram's own way to a proxy needs another package, and reads no variable."""
        if self._session is None or self._session.closed:
            connector = TCPConnector(**self._connector_init)
            self._session = ClientSession(connector=connector, proxy=proxy_for(self.api.base))
        return self._session

    def check_response(
        self, bot: Bot, method: TelegramMethod[Any], status_code: int, content: str
    ) -> Response[Any]:
        """A success gives its whole text as the result. An error has no result to validate."""
        if status_code == 200:
            return Response.model_construct(ok=True, result=content)
        return super().check_response(bot, method, status_code, content)


class Client:
    """Calls the Bot API at `api` with `token`, and raises only `PlatformError`."""

    def __init__(self, token: str, api: str) -> None:
        # The outbox bounds the calls. A full pool would let hung rooms hold up all others.
        self._bot = Bot(token, _Session(api=TelegramAPIServer.from_base(api), limit=0))
        self.own_id = self._bot.id

    async def close(self) -> None:
        await self._bot.session.close()

    async def call(
        self,
        method: TelegramMethod[Any],
        shape: type[Shape],
        limited: Scope,
        timeout_s: int | None = None,
    ) -> Shape:
        """`shape` names what is used of the result. `limited` is what a flood wait applies to."""
        with _translate_errors(limited):
            content = await self._bot(method, timeout_s)
        answer = await decode_batch(content.encode(), _Answer[shape])  # type: ignore[valid-type]
        if answer is None:
            raise Unavailable("the answer is not Telegram's")
        return answer.result

    async def download(self, path: str, max_bytes: int) -> bytes:
        """Return the file at `path`. Raises `Refused` past `max_bytes`."""
        if path.startswith("/"):
            return await self._read_from_disk(anyio.Path(path), max_bytes)
        data, session = bytearray(), self._bot.session
        url = session.api.file_url(self._bot.token, path)
        with _translate_errors(Scope.METHOD):
            async with aclosing(session.stream_content(url, timeout=60)) as chunks:
                async for chunk in chunks:
                    data += chunk
                    if len(data) > max_bytes:
                        raise Refused(f"it has more than {max_bytes:,} bytes")
        return bytes(data)

    async def _read_from_disk(self, path: anyio.Path, max_bytes: int) -> bytes:
        """A server in `--local` mode serves no files, but keeps them in the token's folder."""
        if self._bot.token not in path.parts or ".." in path.parts:
            raise Refused("the Bot API server names a file outside the bot's folder")
        try:
            async with await path.open("rb") as file:
                data = await file.read(max_bytes + 1)
        except OSError as error:
            raise Refused(f"the Bot API server's folder cannot be read: {error.strerror}") from None
        if len(data) > max_bytes:
            raise Refused(f"it has more than {max_bytes:,} bytes")
        return data


@contextmanager
def _translate_errors(limited: Scope) -> Iterator[None]:
    """No cause is kept: each URL holds the token."""
    try:
        yield
    except exceptions.TelegramRetryAfter as error:
        raise RateLimited(error.retry_after, limited) from None
    except (exceptions.TelegramUnauthorizedError, exceptions.TelegramNotFound):
        raise BadToken("Telegram refuses the token") from None
    except exceptions.TelegramMigrateToChat as error:
        raise Migrated(error.migrate_to_chat_id) from None
    except exceptions.TelegramForbiddenError as error:
        raise RoomGone(error.message[:200]) from None
    except exceptions.TelegramEntityTooLarge:
        raise Refused("it is too large for Telegram") from None
    except exceptions.TelegramBadRequest as error:
        if any(words in error.message.lower() for words in _ROOM_GONE):
            raise RoomGone(error.message[:200]) from None
        raise Refused(error.message[:200]) from None
    except exceptions.TelegramConflictError:
        raise Unavailable("another program, or a webhook, takes this bot's updates") from None
    except ClientResponseError as error:
        if error.status < 500 and error.status != 429:
            raise Refused(f"Telegram answered {error.status}") from None
        raise Unavailable(f"Telegram answered {error.status}") from None
    except (exceptions.AiogramError, ClientError, TimeoutError) as error:
        raise Unavailable(f"Telegram is out of reach: {type(error).__name__}") from None
