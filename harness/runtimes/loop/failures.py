"""What a provider's error means: whose fault it is, and whether trying again can help.

Which answers are retried, and after how long, follows OpenAI's own client.
"""

import re
from collections.abc import Mapping
from typing import Any

from harness.runtimes.loop.model import FailureKind, ModelError
from protocol.backoff import retry_after_s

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


class Transient(ModelError):
    """A failure that may pass. `kind` holds if it does not."""

    def __init__(
        self, message: str, kind: FailureKind = "failed", retry_after_s: float | None = None
    ) -> None:
        super().__init__(message, kind)
        self.retry_after_s = retry_after_s


def http_failure(error: object, status: int, headers: Mapping[str, str]) -> ModelError:
    """Interpret a refused request. A server that says whether to retry knows better than we do."""
    wait_s = retry_after_s(headers)
    found = failure(error, status, wait_s)
    advice = headers.get("x-should-retry")
    if advice == "false":
        return ModelError(str(found), found.kind)
    if advice == "true" and (wait_s or 0) <= MAX_RETRY_AFTER_S:
        return Transient(str(found), found.kind, wait_s)
    return found


def failure(error: object, status: int | None = None, wait_s: float | None = None) -> ModelError:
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
        return Transient(explained("The model call failed"), retry_after_s=wait_s)
    return ModelError(explained("The model call failed"))


def _is_temporary(status: int | None, code: str) -> bool:
    if status:
        return status in (408, 409, 429) or status >= 500
    return _TEMPORARY.search(code) is not None
