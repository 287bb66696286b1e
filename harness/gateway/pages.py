"""The console's files. They are the same for everyone and hold no data, so they need no token."""

from functools import cache
from importlib.resources import files

from starlette.responses import Response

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
    return pages


def console_page(path: str) -> Response | None:
    if path not in _files():
        return None
    content, media_type = _files()[path]
    return Response(content, 200, _HEADERS, media_type)
