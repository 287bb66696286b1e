"""Holds an answer to the JSON Schema that its message asked for. No runtime checks that."""

from typing import Any

import msgspec

from harness.errors import ConfigError
from harness.queue.text import clip

MAX_SCHEMA_CHARS = 100_000


def validator_for(schema: dict[str, Any]) -> Any:
    """Raises `ConfigError` with what is wrong in the schema."""
    import jsonschema
    import referencing

    try:
        validator = jsonschema.validators.validator_for(schema)
        validator.check_schema(schema)
    except jsonschema.SchemaError as error:
        raise ConfigError(clip(error.message, 300)) from error
    except (TypeError, AttributeError, RecursionError) as error:
        raise ConfigError("it is no JSON Schema") from error
    # An empty registry keeps a remote `$ref` from being fetched.
    return validator(schema, registry=referencing.Registry())


def fault_in(answer: str | None, schema: str) -> str | None:
    from jsonschema.exceptions import best_match

    try:
        value = msgspec.json.decode(answer or "")
    except (msgspec.DecodeError, RecursionError) as error:
        return f"the answer is not JSON: {error}"
    try:
        fault = best_match(validator_for(msgspec.json.decode(schema)).iter_errors(value))
    except Exception as error:  # The schema is a caller's, and must fail its own message alone.
        return f"the schema cannot be applied: {clip(str(error), 300)}"
    if fault is None:
        return None
    return f"the answer breaks the schema at {fault.json_path}: {clip(fault.message, 300)}"
