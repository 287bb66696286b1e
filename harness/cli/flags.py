"""Lets a wrapper add flags to a command. Typer finds a command's flags in its signature."""

import inspect
from collections.abc import Callable, Sequence


def declare_flags(
    wrapper: Callable[..., None], parameters: Sequence[inspect.Parameter]
) -> Callable[..., None]:
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {each.name: each.annotation for each in parameters}
    return wrapper
