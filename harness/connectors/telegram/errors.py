"""What the Bot API's errors mean."""

from collections.abc import Iterator
from contextlib import contextmanager

from aiogram import exceptions
from aiohttp import ClientError, ClientResponseError

from harness.connectors.platform import RateLimited, Refused, RoomGone, Scope, Unavailable

_ROOM_GONE = ("chat not found", "chat_write_forbidden", "no rights to send a message")


class BadToken(Unavailable):
    pass


@contextmanager
def translating(limited: Scope) -> Iterator[None]:
    """`limited` is what a flood wait applies to. No cause is kept: each URL holds the token."""
    try:
        yield
    except exceptions.TelegramRetryAfter as error:
        raise RateLimited(error.retry_after, limited) from None
    except (exceptions.TelegramUnauthorizedError, exceptions.TelegramNotFound):
        raise BadToken("Telegram refuses the token") from None
    except exceptions.TelegramMigrateToChat as error:
        raise RoomGone(f"the group has become the supergroup {error.migrate_to_chat_id}") from None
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
