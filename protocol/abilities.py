"""How a runtime, a model or a transport declares what it can do: with optional attributes.

Each of the three has a struct that lists its attributes, with their types and defaults. Nothing
else reads those attributes. A missing attribute means the default, so a misspelt one would silently
switch an ability off: `find_typo` looks for that once, when the object is handed to us.
"""

import difflib
from collections.abc import Callable, Iterable
from types import UnionType
from typing import Any, TypeVar, get_origin, get_type_hints

from msgspec import Struct

A = TypeVar("A", bound=Struct)

_MIN_SIMILARITY = 0.87
"""`has_gaols` and `take` are this close to an ability. `tasks` and `id` are not."""


def read_abilities(owner: object, kind: type[A]) -> A:
    """Fill the struct `kind` from the attributes of `owner` that are named like its fields."""
    names = kind.__struct_fields__
    return kind(**{name: getattr(owner, name) for name in names if hasattr(owner, name)})


def find_typo(owner: object, kind: type[Struct], methods: Iterable[str] = ()) -> str | None:
    """Describe an attribute of `owner` that seems meant as a field of `kind`, or one of `methods`.

    The object may have any other attributes of its own. So one counts as a typo only if it begins
    like an ability that the object lacks, has almost its name, and has a value of its type.
    """
    types: dict[str, Any] = get_type_hints(kind) | dict.fromkeys(methods, Callable)
    missing = {_folded(name): name for name in types if not hasattr(owner, name)}
    for name in dir(owner):
        if name.startswith("_") or name in types:
            continue
        folded = _folded(name)
        alike = [each for each in missing if each[0] == folded[0]]
        for match in difflib.get_close_matches(folded, alike, cutoff=_MIN_SIMILARITY):
            meant, value = missing[match], getattr(owner, name, None)
            if value is not None and _has_type(value, types[meant]):
                return (
                    f"{type(owner).__name__} has `{name}`, which Midturn does not read: did you "
                    f"mean `{meant}`? If not, rename it, or define `{meant}` as well"
                )
    return None


def _folded(name: str) -> str:
    return name.replace("_", "").lower()


def _has_type(value: object, annotation: Any) -> bool:
    if isinstance(value, bool):
        return annotation is bool  # Python would also take it for an `int`.
    if isinstance(annotation, UnionType):
        return isinstance(value, annotation)
    return isinstance(value, get_origin(annotation) or annotation)
