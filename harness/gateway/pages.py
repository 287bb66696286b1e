"""The console's files. They are the same for everyone and hold no data, so they need no token."""

import json
from functools import cache
from importlib.resources import files

from starlette.responses import Response

from harness import wording

_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "content-security-policy": _POLICY,
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}


@cache
def _files() -> dict[str, tuple[bytes, str]]:
    """By path. Requests only look up this table, so none can name another file."""
    pages = {}
    for file in (files("harness.gateway") / "console").iterdir():
        media_type = _TYPES.get(file.name.rpartition(".")[2])
        if media_type:
            pages[f"/console/{file.name}"] = (file.read_bytes(), media_type)
    pages["/"] = pages.pop("/console/index.html")
    pages["/console/wording.js"] = (_wording_module(), _TYPES["js"])
    return pages


def _wording_module() -> bytes:
    """Give the console the tables that the chats and the terminal use. See `wording.d.ts`."""
    tables = {
        "DURING_RUN": wording.DURING_RUN,
        "FALLBACKS": wording.FALLBACKS,
        "MODES": wording.MODES,
        "REQUEST_OUTCOMES": wording.REQUEST_OUTCOMES,
        "REQUEST_TITLES": wording.REQUEST_TITLES,
        "TOOL_STATUSES": wording.TOOL_STATUSES,
        "VIA_LABELS": wording.VIA_LABELS,
        "WHY_WAITING": wording.WHY_WAITING,
    }
    lines = [f"export const {name} = {json.dumps(table)};\n" for name, table in tables.items()]
    return "".join(lines).encode()


def console_page(path: str) -> Response | None:
    """Return the console's file at `path`, or `None` if there is none."""
    if path not in _files():
        return None
    content, media_type = _files()[path]
    return Response(content, 200, _HEADERS, media_type)
