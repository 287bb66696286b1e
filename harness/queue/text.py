"""Makes text fit to be stored and shown."""


def clip(text: str, limit: int, note: str = "…") -> str:
    if len(text) <= limit:
        return text
    return text[: limit - len(note)] + note


def encodable(text: str) -> str:
    """Replace lone surrogates, which neither JSON nor a database can hold."""
    return text.encode(errors="replace").decode()
