"""What a provider's error means: whose fault it is, and whether trying again can help."""

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

from harness.runtimes.loop.model import FailureKind, ModelError

MAX_RETRY_AFTER_S = 60

# OpenAI names a cause in `code` or `type`. vLLM, llama.cpp and Ollama often have only the words.
_OVERFLOW = re.compile(
    r"context[ _](length|window|size)|maximum model length|prompt is too long", re.IGNORECASE
)
_SPENT = re.compile(r"insufficient_quota|(usage|spend)_limit|credit_balance|usage_not_included")
_REFUSED = re.compile(r"image|invalid_prompt|policy|content_filter")
_PASSING = re.compile(r"server_error|rate_limit|overloaded|slow_down")


class Transient(ModelError):
    """A failure that may pass."""

    def __init__(self, message: str, retry_after_s: float | None = None) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s


def retry_after_s(headers: Mapping[str, str]) -> float | None:
    with suppress(KeyError, ValueError):
        return max(0, float(headers["retry-after-ms"]) / 1000)
    with suppress(KeyError, ValueError):
        return max(0, float(headers["retry-after"]))
    with suppress(KeyError, ValueError):
        return max(0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return None


def failure(error: object, status: int | None = None, wait_s: float | None = None) -> ModelError:
    """Interpret an error object, or an error's text. One from within a stream has no `status`."""
    fields: dict[str, Any] = error if isinstance(error, dict) else {"message": error}
    said = str(fields.get("message") or fields.get("detail") or "no reason given")
    code = f"{fields.get('code')} {fields.get('type')}"
    if status is None and isinstance(fields.get("code"), int):
        status = fields["code"]
    detail = f" (HTTP {status}): {said}" if status else f": {said}"

    def final(what: str, kind: FailureKind) -> ModelError:
        return ModelError(what + detail, kind)

    if status == 401 or "invalid_api_key" in code:
        return final("The provider refused the API key", "blocked")
    if status == 403:
        return final("The provider refused access", "blocked")
    if status == 402 or _SPENT.search(code):
        return final("The provider's usage limit is reached", "blocked")
    if wait_s is not None and wait_s > MAX_RETRY_AFTER_S:
        kind: FailureKind = "blocked" if status == 429 else "failed"
        return final(f"The provider takes no requests for {wait_s:.0f} s", kind)
    if status != 429 and _OVERFLOW.search(f"{code} {said}"):
        return final("The conversation does not fit the model's context", "overflow")
    about_messages = str(fields.get("param") or "input").startswith(("input", "messages"))
    if (
        _REFUSED.search(code)
        or (status in (400, 413, 415, 422) and about_messages and not _PASSING.search(code))
        or (status == 500 and "image" in said)  # llama.cpp and Ollama, on a model without vision
    ):
        return final("The provider rejected the input", "rejected")
    if (status in (408, 429) or status >= 500) if status else _PASSING.search(code):
        return Transient("The model call failed" + detail, wait_s)
    return final("The model call failed", "failed")
