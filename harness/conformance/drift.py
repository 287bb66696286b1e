"""Compare the part of the protocol that Midturn relies on with a binary's own schemas.

Additions are never drift. What we send must still be accepted, and what we read must still come,
with a type that we can decode. A deprecation is not drift either, but it is reported as a warning.
"""

import json
import re
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from protocol.strict import ProtocolSchema

_DEPRECATED = re.compile(
    r"(^|[.@(\[])\s*deprecated\b|\b(this( \w+)?|it) is (now )?deprecated\b", re.IGNORECASE
)


def load_schema(name: str) -> dict[str, Any]:
    """One of Midturn's JSON Schemas: `protocol`, `events`, `cassette`, `config` or `script`."""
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
    deprecation: str = ""
    """What Codex says about it, if it is deprecated."""

    def __and__(self, other: "Shape") -> "Shape":
        return Shape(
            other.types or self.types,
            other.values or self.values,
            self.fields | other.fields,
            self.required | other.required,
            other.items or self.items,
            self.deprecation or other.deprecation,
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
        reference = Shape(deprecation=_deprecation(schema))
        return [reference & shape for shape in shapes(bundle, bundle.resolve(schema["$ref"]))]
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
            _deprecation(schema),
        )
    ]
    unions = [[part] for part in schema.get("allOf", ())]
    for union in filter(None, [*unions, schema.get("anyOf"), schema.get("oneOf")]):
        found = [a & b for a in found for part in union for b in shapes(bundle, part)]
    return found


def _deprecation(schema: dict[str, Any]) -> str:
    """Codex marks a deprecation in the description, and could also use JSON Schema's keyword."""
    description: str = schema.get("description", "")
    if says_deprecated(description) or schema.get("deprecated"):
        return description or "Deprecated."
    return ""


def says_deprecated(text: str) -> bool:
    """Whether a description calls its own subject deprecated.

    The word alone proves nothing: `excludeTurns` has it for the behaviour that it avoids.
    """
    return _DEPRECATED.search(text) is not None


def find_drift(theirs: ProtocolSchema) -> list[str]:
    """One line for each method, field or value that we rely on and that is lost or changed."""
    return list(dict.fromkeys(_Comparison(theirs).drift))


def find_deprecations(theirs: ProtocolSchema) -> list[str]:
    """One line for each method, field or value that we rely on and that is deprecated."""
    return list(dict.fromkeys(_Comparison(theirs).deprecations))


class _Comparison:
    """Walks our schema and theirs side by side.

    In its methods, `sent` says whether Midturn writes the value, rather than reads it.
    """

    def __init__(self, theirs: ProtocolSchema) -> None:
        self.drift: list[str] = []
        self.deprecations: list[str] = []
        self._theirs = theirs
        for kind, method in relied_on().frames:
            self._compare_method(kind, method)

    def _compare_method(self, kind: str, method: str) -> None:
        ours, theirs = relied_on(), self._theirs
        frame, their_frame = ours.frames[kind, method], theirs.frames.get((kind, method))
        if their_frame is None:
            self.drift.append(f"{method}: the method is gone")
            return
        if _deprecation(their_frame):
            self.deprecations.append(f"{method}: {_deprecation(their_frame)}")
        we_ask = kind.startswith("Client")
        params = frame["properties"].get("params"), their_frame["properties"].get("params")
        results = ours.result(kind, method), theirs.result(kind, method)
        for name, (mine, other), sent in (
            ("params", params, we_ask),
            ("result", results, not we_ask),
        ):
            if mine and other:
                self._compare(f"{method} {name}", [mine], [other], sent)
            elif mine:
                self.drift.append(f"{method} {name}: its schema is gone")

    def _compare(self, path: str, ours: list[Any], theirs: list[Any], sent: bool) -> None:
        mine = [shape for schema in ours for shape in shapes(relied_on(), schema)]
        other = [shape for schema in theirs for shape in shapes(self._theirs, schema)]
        self._note_deprecations(path, mine, other)
        change = self._type_change(mine, other, sent)
        if change:
            self.drift.append(f"{path}: {change}")
            return
        known = [value for shape in other for value in shape.values]
        for shape in mine:
            lost = [value for value in shape.values if known and value not in known]
            self.drift += [f"{path}: the value {value!r} is gone" for value in lost]
            items = [each.items for each in other if each.items]
            if shape.items and items:
                self._compare(f"{path}[]", [shape.items], items, sent)
            if "object" in shape.types:
                objects = [each for each in other if "object" in each.types]
                self._compare_fields(path, shape, objects, sent)

    def _note_deprecations(self, path: str, mine: list[Shape], other: list[Shape]) -> None:
        """If only some alternatives are deprecated, those that we do not use do not count."""
        alternatives = [shape for shape in other if shape.types != {"null"}]
        deprecated = [shape for shape in alternatives if shape.deprecation]
        if deprecated and len(deprecated) == len(alternatives):
            self.deprecations.append(f"{path}: {deprecated[0].deprecation}")
            return
        used = [name for shape in mine for name in (shape.tag, *shape.values) if name]
        for shape in deprecated:
            names = [name for name in (shape.tag, *shape.values) if name in used]
            self.deprecations += [f"{path}<{name}>: {shape.deprecation}" for name in names]

    def _type_change(self, mine: list[Shape], other: list[Shape], sent: bool) -> str | None:
        if not all(shape.types for shape in mine + other):
            return None
        ours, theirs = ({name for s in side for name in s.types} for side in (mine, other))
        if sent:
            written, accepted = ours, theirs
        else:
            written, accepted = theirs, ours
        if "number" in accepted:
            accepted = accepted | {"integer"}
        if written <= accepted:
            return None
        return f"is now {' or '.join(sorted(theirs))}, not {' or '.join(sorted(ours))}"

    def _compare_fields(self, path: str, shape: Shape, other: list[Shape], sent: bool) -> None:
        if "not" in shape.fields.get("type", ()):
            return  # The variant that stands for every other kind.
        if shape.tag and other:
            other = [each for each in other if each.tag in (shape.tag, None)]
            if not other:
                self.drift.append(f"{path}: the type {shape.tag!r} is gone")
                return
            path = f"{path}<{shape.tag}>"
        for name, schema in shape.fields.items():
            found = [each.fields[name] for each in other if name in each.fields]
            if not found:
                self.drift.append(f"{path}.{name}: the field is gone")
                continue
            needed = name in shape.required and not sent
            if needed and not all(name in each.required for each in other):
                self.drift.append(f"{path}.{name}: may now be left out")
            self._compare(f"{path}.{name}", [schema], found, sent)
        if sent and other:
            missing = min((each.required - shape.required for each in other), key=len)
            self.drift += [f"{path}.{name}: is now required" for name in sorted(missing)]
