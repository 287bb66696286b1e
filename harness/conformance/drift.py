"""Compare the part of the protocol that Midturn relies on with a binary's own schemas.

Additions are never drift. What we send must still be accepted, and what we read must still come,
with a type that we can decode.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from protocol.strict import ProtocolSchema


def load_schema(name: str) -> dict[str, Any]:
    """One of Midturn's JSON Schemas: `protocol`, `events`, `cassette` or `config`."""
    here = Path(__file__).parent
    # The wheel holds the folder in this package; a checkout has it at the top.
    folder = here / "schemas"
    if not folder.is_dir():
        folder = here.parents[1] / "schemas"
    schema: dict[str, Any] = json.loads((folder / f"{name}.schema.json").read_bytes())
    return schema


@cache
def relied_on() -> ProtocolSchema:
    return ProtocolSchema(load_schema("protocol"))


@dataclass(frozen=True)
class Shape:
    """One alternative of a schema, with references followed and intersections merged."""

    types: frozenset[str] = frozenset()
    """Empty for any."""
    values: tuple[Any, ...] = ()
    fields: dict[str, Any] = field(default_factory=dict)
    required: frozenset[str] = frozenset()
    items: Any = None

    def __and__(self, other: "Shape") -> "Shape":
        return Shape(
            other.types or self.types,
            other.values or self.values,
            self.fields | other.fields,
            self.required | other.required,
            other.items or self.items,
        )

    @property
    def tag(self) -> Any:
        """Which variant of a union this is: the only value that its `type` field can have."""
        schema = self.fields.get("type")
        if isinstance(schema, dict) and len(schema.get("enum", [])) == 1:
            return schema["enum"][0]
        return None


def shapes(bundle: ProtocolSchema, schema: Any) -> list[Shape]:
    if not isinstance(schema, dict):
        return [Shape()]
    if "$ref" in schema:
        return shapes(bundle, bundle.resolve(schema["$ref"]))
    types = schema.get("type", ())
    if isinstance(types, str):
        types = [types]
    found = [
        Shape(
            frozenset(types),
            # In our schema, `x-values` lists the values that we act on and lets others pass.
            tuple(schema.get("enum") or schema.get("x-values", ())),
            schema.get("properties", {}),
            frozenset(schema.get("required", ())),
            schema.get("items") or schema.get("additionalProperties"),
        )
    ]
    unions = [[part] for part in schema.get("allOf", ())]
    for union in filter(None, [*unions, schema.get("anyOf"), schema.get("oneOf")]):
        found = [a & b for a in found for part in union for b in shapes(bundle, part)]
    return found


def find_drift(theirs: ProtocolSchema) -> list[str]:
    """One line for each method, field or value that we rely on and that is lost or changed."""
    ours, lines = relied_on(), list[str]()
    for (kind, method), frame in ours.frames.items():
        their_frame = theirs.frames.get((kind, method))
        if their_frame is None:
            lines.append(f"{method}: the method is gone")
            continue
        we_ask = kind.startswith("Client")
        params = frame["properties"].get("params"), their_frame["properties"].get("params")
        results = ours.result(kind, method), theirs.result(kind, method)
        for name, (mine, other), sent in (
            ("params", params, we_ask),
            ("result", results, not we_ask),
        ):
            if mine and other:
                lines += _Comparison(theirs, sent).walk(f"{method} {name}", [mine], [other])
            elif mine:
                lines.append(f"{method} {name}: its schema is gone")
    return list(dict.fromkeys(lines))


@dataclass(frozen=True)
class _Comparison:
    theirs: ProtocolSchema
    sent: bool
    """Whether we write this value, rather than read it."""

    def walk(self, path: str, ours: list[Any], theirs: list[Any]) -> Iterator[str]:
        mine = [shape for schema in ours for shape in shapes(relied_on(), schema)]
        other = [shape for schema in theirs for shape in shapes(self.theirs, schema)]
        change = self._type_change(mine, other)
        if change:
            yield f"{path}: {change}"
            return
        known = [value for shape in other for value in shape.values]
        for shape in mine:
            lost = [value for value in shape.values if known and value not in known]
            yield from (f"{path}: the value {value!r} is gone" for value in lost)
            items = [each.items for each in other if each.items]
            if shape.items and items:
                yield from self.walk(f"{path}[]", [shape.items], items)
            if "object" in shape.types:
                yield from self._fields(path, shape, [o for o in other if "object" in o.types])

    def _type_change(self, mine: list[Shape], other: list[Shape]) -> str | None:
        if not all(shape.types for shape in mine + other):
            return None
        ours, theirs = ({name for s in side for name in s.types} for side in (mine, other))
        if self.sent:
            written, accepted = ours, theirs
        else:
            written, accepted = theirs, ours
        if "number" in accepted:
            accepted = accepted | {"integer"}
        if written <= accepted:
            return None
        return f"is now {' or '.join(sorted(theirs))}, not {' or '.join(sorted(ours))}"

    def _fields(self, path: str, shape: Shape, other: list[Shape]) -> Iterator[str]:
        if "not" in shape.fields.get("type", ()):
            return  # The variant that stands for every other kind.
        if shape.tag and other:
            other = [each for each in other if each.tag in (shape.tag, None)]
            if not other:
                yield f"{path}: the type {shape.tag!r} is gone"
                return
            path = f"{path}<{shape.tag}>"
        for name, schema in shape.fields.items():
            found = [each.fields[name] for each in other if name in each.fields]
            if not found:
                yield f"{path}.{name}: the field is gone"
                continue
            needed = name in shape.required and not self.sent
            if needed and not all(name in each.required for each in other):
                yield f"{path}.{name}: may now be left out"
            yield from self.walk(f"{path}.{name}", [schema], found)
        if self.sent and other:
            missing = min((each.required - shape.required for each in other), key=len)
            yield from (f"{path}.{name}: is now required" for name in sorted(missing))
