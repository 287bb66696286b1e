"""What the two HTTP models share: the connection pool, the event stream, errors and retries.

Which errors are retried, and after how long, follows OpenAI's own client.
"""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Collection, Iterator, Mapping
from contextlib import aclosing
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeAlias
from urllib.parse import urlsplit

import anyio
import msgspec

from harness.errors import ConfigError
from harness.runtimes.loop.model import (
    AssistantMessage,
    FailureKind,
    ModelError,
    ModelRequest,
    ModelStream,
    ToolCall,
)
from protocol.backoff import Backoff, retry_after_s
from protocol.messages import UNDECODABLE

if TYPE_CHECKING:
    import httpx

_BACKOFF = Backoff(first_s=0.5, longest_s=8, jitter=0.25)
_CONNECT_S = 30
_TAIL_S = 2
"""How long to wait for what follows the end of an answer, and for the body of an error."""
_MAX_ERROR_CHARS = 1000
_CHUNK_SIZE = 64 * 1024
MAX_RETRY_AFTER_S = 120
_SEARCHED_CHARS = 10_000
"""An error can quote the whole request, and patterns are slow on that much."""

# OpenAI names a cause in `code` or `type`. Most other servers often have only the words.
_OVERFLOW = re.compile(
    r"context[ _](length|window|size|shift)|maximum (model|prompt) length"
    r"|(prompt|input) (is )?too (long|big|large to process)|input token count|model token limit",
    re.IGNORECASE,
)
_SPENT = re.compile(r"insufficient_quota|(usage|spend)_limit|credit_balance|usage_not_included")
_REFUSED = re.compile(r"image|invalid_prompt|policy|content_filter")
_TEMPORARY = re.compile(r"server_error|rate_limit|overloaded|slow_down")


class Reader(ABC):
    """Builds one message from the events of one response."""

    def __init__(self, stream: ModelStream) -> None:
        self.stream = stream
        self.has_streamed = False
        """Something has been streamed, so a retry would repeat it."""
        self.complete = False

    def text(self, delta: str) -> None:
        self.has_streamed = True
        self.stream.text(delta)

    def reasoning(self, delta: str) -> None:
        self.has_streamed = True
        self.stream.reasoning(delta)

    @abstractmethod
    def feed(self, data: str) -> None:
        """Take one event. Raises `ModelError`, or `msgspec.DecodeError` for a malformed one."""

    @abstractmethod
    def message(self) -> AssistantMessage: ...


class _AnyObject(msgspec.Struct):
    """Decoding checks an object's syntax, and builds none of it."""


def replayable_arguments(call: ToolCall) -> str:
    """Servers that parse old calls for their chat template refuse a history with broken JSON."""
    try:
        msgspec.json.decode(call.arguments, type=_AnyObject)
    except (msgspec.DecodeError, RecursionError):
        return "{}"
    return call.arguments


class HttpModel(ABC):
    """The base of `ResponsesModel` and `ChatModel`, which add a request body and a reader."""

    _path: ClassVar[str]
    _reader: ClassVar[type[Reader]]
    takes = frozenset({"model", "effort"})
    provider_name = "openai"

    def __init__(
        self,
        name: str,
        *,
        base_url: str,
        api_key: str | None = None,
        options: Mapping[str, Any] | None = None,
        max_retries: int = 3,
    ) -> None:
        """`name` is the model's name at the API that `base_url` points to.

        `api_key` is sent as a bearer token. `options` are further fields for the body of each
        request, such as `temperature`, and a value of `None` leaves a field out. A call that fails
        before it has streamed anything, for a reason that may pass, is tried up to `max_retries`
        more times.
        """
        self._key = (api_key or "").strip()
        if not re.fullmatch(r"[!-~]*", self._key):
            raise ConfigError("api_key holds a space, or a character that is not printable ASCII")
        try:
            url = urlsplit(base_url)
            valid = url.scheme in ("http", "https") and url.hostname and url.port != 0
        except ValueError:
            valid = False
        if not valid:
            raise ConfigError("base_url must be an http or https URL: https://api.openai.com/v1")
        if max_retries < 0:
            raise ConfigError(f"max_retries must be 0 or more, not {max_retries}")
        self.name = name
        self._url = url._replace(path=url.path.rstrip("/") + self._path).geturl()
        self._host = url.netloc.rpartition("@")[2]
        self._options = dict(options or {})
        self._max_retries = max_retries
        self._users = 0

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name} at {self._host}>"

    async def __aenter__(self) -> Self:
        """Keep connections open between calls, until the last user leaves."""
        if not self._users:
            self._client = _new_client(self._key)
        self._users += 1
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self._users -= 1
        if not self._users:
            with anyio.move_on_after(_TAIL_S, shield=True):
                await self._client.aclose()

    async def respond(self, request: ModelRequest, stream: ModelStream) -> AssistantMessage:
        """Send `request`, pass the answer to `stream` as it arrives, and return it whole."""
        body = {"model": self.name, **self._body(request), **self._options, "stream": True}
        if request.model:
            body["model"] = request.model
        self._add_settings(body, request)
        chunks = await _encode({k: v for k, v in body.items() if v is not None})
        async with self:
            attempt = 0
            while True:
                reader = self._reader(stream)
                error = await self._post(chunks, reader)
                if error is None:
                    return reader.message()
                if not isinstance(error, TransientError):
                    break
                if reader.has_streamed or attempt == self._max_retries:
                    break
                pause_s = error.retry_after_s
                if pause_s is None:
                    pause_s = _BACKOFF.pause_s(attempt)
                await anyio.sleep(pause_s)
                attempt += 1
        # A new error, with no cause: the provider's words and httpx's objects may hold the key.
        raise ModelError(self._without_key(str(error))[:_MAX_ERROR_CHARS], error.kind)

    @abstractmethod
    def _body(self, request: ModelRequest) -> dict[str, Any]:
        """The request's fields. One that is `None` is left out."""

    @abstractmethod
    def _add_settings(self, body: dict[str, Any], request: ModelRequest) -> None:
        """Put in the request's effort and output schema, which win over `options`."""

    async def _post(self, chunks: list[bytes], reader: Reader) -> ModelError | None:
        import httpx

        # Without a length it would go in chunked encoding, which some servers do not read.
        headers = {"content-length": str(sum(map(len, chunks)))}
        sending = self._client.stream("POST", self._url, content=_Upload(chunks), headers=headers)
        try:
            async with sending as response:
                if not response.is_success:
                    return await _read_error(response)
                error = await _read(response, reader)
                if error:
                    return error
            cause = "the server closed it"
        except httpx.HTTPError as broken:
            cause = str(broken) or type(broken).__name__
            if isinstance(broken, httpx.ConnectError | httpx.ConnectTimeout):
                return TransientError(f"Cannot reach the model at {self._host}: {cause}")
        if reader.complete:
            return None
        return TransientError(f"The model's stream was cut before its end: {cause}")

    def _without_key(self, text: str) -> str:
        if not self._key:
            return text
        pattern = re.escape(self._key)
        if len(self._key) < 8 and self._key.isalnum():
            # A stand-in key such as "x" would otherwise be found inside ordinary words.
            pattern = rf"\b{pattern}\b"
        return re.sub(pattern, "[key]", text)


class _Upload(AsyncIterator[bytes]):
    """A request's body in chunks. Unlike a generator, it needs no closing if a stop cancels it."""

    def __init__(self, chunks: list[bytes]) -> None:
        self._chunks = iter(chunks)

    async def __anext__(self) -> bytes:
        chunk = next(self._chunks, None)
        if chunk is None:
            raise StopAsyncIteration
        return chunk


async def _encode(body: dict[str, Any]) -> list[bytes]:
    """Other tasks run between two chunks, since a request holds all of a conversation's images."""
    chunks, chunk = [], bytearray()
    for piece in _json_pieces(body):
        chunk += piece
        if len(chunk) >= _CHUNK_SIZE:
            chunks.append(bytes(chunk))
            chunk.clear()
            await anyio.lowlevel.checkpoint()
    return [*chunks, bytes(chunk)]


def _json_pieces(value: object) -> Iterator[bytes]:
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        yield b"{"
        for index, (key, member) in enumerate(value.items()):
            if index:
                yield b","
            yield msgspec.json.encode(key) + b":"
            yield from _json_pieces(member)
        yield b"}"
    elif isinstance(value, list):
        yield b"["
        for index, item in enumerate(value):
            if index:
                yield b","
            yield from _json_pieces(item)
        yield b"]"
    elif isinstance(value, str) and len(value) > _CHUNK_SIZE:
        yield b'"'
        for start in range(0, len(value), _CHUNK_SIZE):
            yield msgspec.json.encode(value[start : start + _CHUNK_SIZE])[1:-1]
        yield b'"'
    else:
        yield msgspec.json.encode(value)


def answer_format(schema: dict[str, Any]) -> dict[str, Any]:
    """Ask for an answer in `schema`. Strict mode is off, as it takes only some schemas."""
    return {"name": "answer", "schema": schema, "strict": False}


def _new_client(key: str) -> "httpx.AsyncClient":
    import httpx

    headers = {"content-type": "application/json", "accept": "text/event-stream"}
    if key:
        headers["authorization"] = f"Bearer {key}"
    try:
        # A model may think in silence, and the lanes already bound the calls in flight.
        return httpx.AsyncClient(
            headers=headers,
            timeout=httpx.Timeout(None, connect=_CONNECT_S),
            limits=httpx.Limits(max_connections=None),
        )
    except (ValueError, httpx.InvalidURL):
        # Without httpx's words, which may quote a part of the proxy's password.
        raise ConfigError(
            "the proxy settings cannot be read: HTTP_PROXY, HTTPS_PROXY and ALL_PROXY each take an "
            "http, https, socks5 or socks5h URL, and NO_PROXY takes hosts between commas"
        ) from None


async def _read_error(response: "httpx.Response") -> ModelError:
    error: object = response.reason_phrase
    with anyio.move_on_after(_TAIL_S):
        await response.aread()
        try:
            body = msgspec.json.decode(response.content, type=dict)
            error = body.get("error") or body
        except UNDECODABLE:
            error = response.text or error
    return _http_error(error, response.status_code, response.headers)


async def _read(response: "httpx.Response", reader: Reader) -> ModelError | None:
    from httpx_sse import EventSource

    content_type = response.headers.get("content-type", "no content type")
    if "text/event-stream" not in content_type:
        return ModelError(f"The server sent {content_type}, not an event stream. Check base_url.")
    error = None
    # Reading ends by cancellation or with the body, never by `break`: that would leave httpx's
    # inner generators to the garbage collector, and the connection unfit for the next call.
    with anyio.CancelScope() as scope:
        async with aclosing(EventSource(response).aiter_sse()) as events:
            async for event in events:
                if error or not event.data:
                    continue
                try:
                    reader.feed(event.data)
                except ModelError as reported:
                    error = reported
                except UNDECODABLE as malformed:
                    error = ModelError(f"The model's stream holds a malformed event: {malformed}")
                if error:
                    scope.cancel()
                elif reader.complete and scope.deadline == math.inf:
                    scope.deadline = anyio.current_time() + _TAIL_S
    return error


class TransientError(ModelError):
    """A failure that may pass. `kind` holds if it does not."""

    def __init__(
        self, message: str, kind: FailureKind = "failed", retry_after_s: float | None = None
    ) -> None:
        super().__init__(message, kind)
        self.retry_after_s = retry_after_s


def _http_error(error: object, status: int, headers: Mapping[str, str]) -> ModelError:
    """Interpret a refused request. A server that says whether to retry knows better than we do."""
    wait_s = retry_after_s(headers)
    found = provider_error(error, status, wait_s)
    advice = headers.get("x-should-retry")
    if advice == "false":
        return ModelError(str(found), found.kind)
    if advice == "true" and (wait_s or 0) <= MAX_RETRY_AFTER_S:
        return TransientError(str(found), found.kind, wait_s)
    return found


def provider_error(
    error: object, status: int | None = None, wait_s: float | None = None
) -> ModelError:
    """Interpret an error object, or an error's text. One from within a stream has no `status`."""
    fields: dict[str, Any] = {"message": error}
    if isinstance(error, dict):
        fields = error
    said = str(fields.get("message") or fields.get("detail") or "no reason given")
    searched = said[:_SEARCHED_CHARS]
    code = f"{fields.get('code')} {fields.get('type')}"[:_SEARCHED_CHARS]
    if status is None and isinstance(fields.get("code"), int):
        status = fields["code"]

    def explained(what: str) -> str:
        if status:
            return f"{what} (HTTP {status}): {said}"
        return f"{what}: {said}"

    if status == 401 or "invalid_api_key" in code:
        return ModelError(explained("The provider refused the API key"), "blocked")
    if status == 403:
        return ModelError(explained("The provider refused access"), "blocked")
    if status == 402 or _SPENT.search(code):
        return ModelError(explained("The provider's usage limit is reached"), "blocked")
    if wait_s is not None and wait_s > MAX_RETRY_AFTER_S:
        text = explained(f"The provider takes no requests for {wait_s:.0f} s")
        if status == 429:
            return ModelError(text, "blocked")
        return ModelError(text)
    if status != 429 and _OVERFLOW.search(f"{code} {searched}"):
        text = explained("The conversation does not fit the model's context")
        return ModelError(text, "overflow")
    about_messages = str(fields.get("param") or "input").startswith(("input", "messages"))
    if (
        _REFUSED.search(code)
        or (status in (400, 413, 415, 422) and about_messages and not _TEMPORARY.search(code))
        or (status == 500 and "image" in said)  # llama.cpp and Ollama, on a model without vision
    ):
        return ModelError(explained("The provider rejected the input"), "rejected")
    if _is_temporary(status, code):
        return TransientError(explained("The model call failed"), retry_after_s=wait_s)
    return ModelError(explained("The model call failed"))


def _is_temporary(status: int | None, code: str) -> bool:
    if status:
        return status in (408, 409, 429) or status >= 500
    return _TEMPORARY.search(code) is not None


Fields: TypeAlias = dict[str, Any]

_STREAMED_IN_PIECES = ("text", "summary", "thinking")
"""The last word of a field that holds prose, such as `reasoning_text`."""


def other_fields(raw: Mapping[str, Any], known: Collection[str]) -> Fields:
    """Pick out the fields that a provider adds to a message or a call, and wants back later.

    Gemini, for one, refuses a call that returns without its `extra_content`. The loop does not read
    such fields. It keeps them in `AssistantMessage.state`, which is stored with the conversation.
    """
    return {key: value for key, value in raw.items() if key not in known and value is not None}


def fields_of_calls(message: AssistantMessage, state_key: str) -> list[Fields]:
    """The provider's fields for each call, by position, since the loop may replace its id."""
    kept: list[Fields] = message.state.get(state_key, [])
    return [*kept, *[{}] * len(message.calls)][: len(message.calls)]


def accumulate(fields: Fields, fragment: Mapping[str, Any]) -> None:
    """Add what one event of a stream brought. Prose is joined, and any other value comes whole."""
    for key, value in fragment.items():
        match fields.get(key), value:
            case dict() as earlier, dict():
                accumulate(earlier, value)
            case list() as earlier, list():
                _extend(earlier, value)
            case _, list():
                fields[key] = []
                _extend(fields[key], value)
            case str() as earlier, str() if key.rpartition("_")[2] in _STREAMED_IN_PIECES:
                fields[key] = earlier + value
            case earlier, _ if earlier is None or value not in (None, ""):
                fields[key] = value


def _extend(entries: list[Any], more: list[Any]) -> None:
    for entry in more:
        if entries and _continues(entry, entries[-1]):
            accumulate(entries[-1], entry)
        else:
            entries.append(entry)


def _continues(entry: object, last: object) -> bool:
    """OpenRouter streams one signed thought as many entries, and takes it back only whole."""
    if not (isinstance(entry, dict) and isinstance(last, dict) and "index" in entry):
        return False
    if entry["index"] != last.get("index"):
        return False
    # One index can also hold several entries, which then differ in one of these.
    shared = [key for key in ("type", "id", "data") if entry.get(key) and last.get(key)]
    return all(entry[key] == last[key] for key in shared)
