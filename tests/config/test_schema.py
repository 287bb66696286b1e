"""`python -m tests.config.test_schema` writes the config schema anew from the types."""

import json
import re
import tomllib
from pathlib import Path

import msgspec
import pytest
from jsonschema import Draft202012Validator

from harness import Config, ConfigError, load_config
from harness.config.layers import SETTINGS
from harness.config.sections import FORMAT_VERSION, Section

ROOT = Path(__file__).parents[2]
SCHEMA = ROOT / "schemas/config.schema.json"
MANUAL = ROOT / "docs/reference/configuration.md"


def without_nulls(schema):
    """TOML has no null: a key that is not set is left out."""
    if not isinstance(schema, dict):
        return schema
    schema = {k: without_nulls(v) for k, v in schema.items() if v is not None}
    if isinstance(schema.get("default"), dict):
        del schema["default"]
    choices = [without_nulls(each) for each in schema.pop("anyOf", ()) if each != {"type": "null"}]
    return schema | ({"anyOf": choices} if len(choices) > 1 else choices[0] if choices else {})


def config_schema():
    generated = without_nulls(json.loads(msgspec.json.encode(msgspec.json.schema(Config))))
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "Midturn's config file",
        "x-version": FORMAT_VERSION,
        **generated,
    }


def valid(text):
    return Draft202012Validator(json.loads(SCHEMA.read_text())).is_valid(tomllib.loads(text))


def test_the_schema_is_what_the_types_generate():
    assert json.loads(SCHEMA.read_text()) == config_schema(), __doc__


@pytest.mark.parametrize(
    "text",
    [
        "queue.mod = 'steer'",
        "queue.mode = 'ster'",
        "queue.cap = 0",
        "channels.slack.drop = 'all'",
        "lanes.cron = 0",
        "lanes.cron.timeout_s = 1",
        "codex.sandbox = 'none'",
        "loop.max_steps = '3'",
        "version = 2",
    ],
)
def test_the_schema_and_the_loader_refuse_the_same_mistakes(write, text):
    assert not valid(text)
    with pytest.raises(ConfigError):
        load_config(write(text))


def test_the_manuals_examples_load_and_fit_the_schema(write):
    manual = MANUAL.read_text()
    [openclaw] = re.findall(r"```json5\n(.*?)```", manual, re.DOTALL)
    write(openclaw, "openclaw.json")
    examples = re.findall(r"```toml\n(.*?)```", manual, re.DOTALL)
    assert examples
    for text in examples:
        assert valid(text)
        assert load_config(write(text)) != Config()


def test_the_manual_names_every_key_and_variable():
    keys = {key for section in Section.__subclasses__() for key in section.__struct_fields__}
    variables = {f"MIDTURN_{name.upper()}" for name in SETTINGS}
    assert (keys | variables) - set(re.findall(r"`\[?(\w+)", MANUAL.read_text())) == set()


if __name__ == "__main__":
    SCHEMA.write_text(json.dumps(config_schema(), indent=2) + "\n")
