"""Checks settings against their types, in words that name the key and the choices."""

import difflib
import json
from collections.abc import Collection, Iterator
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import msgspec

from harness.config.sections import API_KEY_VARIABLE, TOKEN_VARIABLE, QueueSection, Section
from harness.errors import ConfigError
from harness.queue.settings import read_override

_SECRETS = {"api_key": API_KEY_VARIABLE, "token": TOKEN_VARIABLE}
_TYPE_DESCRIPTIONS = {bool: "true or false", str: "text"}


def check_section(kind: type[Section], table: object, key: str = "") -> dict[str, Any]:
    """The table with its values normalised. Raises `ConfigError` for the first that is wrong."""
    fields = {field.name: field for field in msgspec.structs.fields(kind)}
    values = check_keys(table, fields, key)
    for name, field in fields.items():
        if field.required and name not in values:
            raise ConfigError(f"{subkey(key, name)}: this key is required")
    return {name: check_value(kind, name, v, subkey(key, name)) for name, v in values.items()}


def check_value(kind: type[Section], name: str, value: object, key: str) -> Any:
    """One key of a section. `key` is what the user called it."""
    if not (issubclass(kind, QueueSection) and name in QueueSection.__struct_fields__):
        [field] = [field for field in msgspec.structs.fields(kind) if field.name == name]
        return _check(field.type, value, key)
    try:
        return read_override({name: value})[name]
    except ConfigError as error:
        raise ConfigError(f"{key}: {error}") from None


def check_keys(table: object, known: Collection[str], key: str) -> dict[str, Any]:
    values = check_table(table, key)
    for name in values:
        if name in known:
            continue
        if f"{name}_env" in known:
            advice = f"set the variable that {name}_env names"
            raise ConfigError(f"{subkey(key, name)}: keep secrets out of files; {advice}")
        if name in _SECRETS:
            raise ConfigError(
                f"{subkey(key, name)}: keep secrets out of files; set {_SECRETS[name]}"
            )
        near = difflib.get_close_matches(name[:60].lower(), known, n=1)
        guess = ""
        if near:
            guess = f" (did you mean {near[0]}?)"
        raise ConfigError(f"{subkey(key, name)}: unknown key{guess}; choose {', '.join(known)}")
    return values


def check_table(table: object, key: str) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise ConfigError(f"{key}: bad value {table!r:.60}; give a table")
    return table


def _check(kind: Any, value: object, key: str) -> Any:
    kinds = list(_alternatives(kind))
    if isinstance(value, dict):
        for each in kinds:
            if _is_section(each):
                return check_section(each, value, key)
            if get_origin(each) is dict and get_args(each)[1] is not Any:
                return {k: _check(get_args(each)[1], v, subkey(key, k)) for k, v in value.items()}
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError:
        wanted = ", or ".join(map(_describe, kinds))
        raise ConfigError(f"{key}: bad value {value!r:.60}; give {wanted}") from None


def _alternatives(kind: Any) -> Iterator[Any]:
    if get_origin(kind) in (Union, UnionType):
        yield from (each for each in get_args(kind) if each is not NoneType)
    else:
        yield kind


def _describe(kind: Any) -> str:
    if get_origin(kind) is Literal:
        choices = [str(choice) for choice in get_args(kind)]
        if len(choices) == 1:
            return choices[0]
        return f"one of {', '.join(choices)}"
    if get_origin(kind) is Annotated:
        return str(get_args(kind)[1].description)
    return _TYPE_DESCRIPTIONS.get(kind, "a table")


def _is_section(kind: Any) -> bool:
    return get_origin(kind) is None and isinstance(kind, type) and issubclass(kind, Section)


def subkey(key: str, name: str) -> str:
    shown = name[:60]
    if not shown.replace("-", "_").isidentifier():
        shown = json.dumps(shown)
    if not key:
        return shown
    return f"{key}.{shown}"
