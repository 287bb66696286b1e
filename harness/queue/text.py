"""Makes text fit to be stored and shown."""

MAX_OUTPUT_CHARS = 4 * 1024 * 1024
"""Of one diff, event text or tool result. Each is copied several times on the event loop."""


def clip(text: str, limit: int, note: str = "…") -> str:
    if len(text) <= limit:
        return text
    return text[: limit - len(note)] + note


def clip_output(text: str) -> str:
    note = f"\n[The rest is left out: {len(text):,} characters are too many.]"
    return clip(text, MAX_OUTPUT_CHARS, note)


def encodable(text: str) -> str:
    """Replace lone surrogates, which neither JSON nor a database can hold."""
    if type(text) is str and text.isascii():
        return text
    return text.encode(errors="replace").decode()
