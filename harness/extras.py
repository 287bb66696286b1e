"""Whoever imports a part without its extra is told which to install."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needing_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        advice = f"{error.name} is missing: install Midturn's `{extra}` extra"
        raise ModuleNotFoundError(advice, name=error.name) from error
