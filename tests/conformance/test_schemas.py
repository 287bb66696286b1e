"""`python -m tests.conformance.test_schemas` writes the events schema anew from the types."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
from jsonschema import validators
from msgspec import inspect

from harness.conformance import load_schema
from harness.conformance.drift import relied_on, shapes
from harness.events import Event
from harness.runtimes.codex.settings import InForce
from protocol import messages

ROOT = Path(__file__).parents[2]


def events_schema():
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "A Midturn event",
        "x-version": 1,
        **msgspec.json.schema(Event),
    }


def test_the_events_schema_is_what_the_types_generate():
    assert load_schema("events") == json.loads(json.dumps(events_schema())), __doc__


@pytest.mark.parametrize("path", sorted(ROOT.glob("schemas/*")), ids=lambda path: path.name)
def test_each_file_is_a_valid_json_schema(path):
    schema = load_schema(path.name.removesuffix(".schema.json"))
    validators.validator_for(schema, default=None).check_schema(schema)


def unlisted(kind, schemas, path):
    """The fields of a wire type that the protocol schema does not have."""
    found = [shape for schema in schemas for shape in shapes(relied_on(), schema)]
    if isinstance(kind, inspect.UnionType):
        for each in kind.types:
            yield from unlisted(each, schemas, path)
    elif isinstance(kind, inspect.ListType):
        yield from unlisted(kind.item_type, [shape.items for shape in found], f"{path}[]")
    elif isinstance(kind, inspect.StructType):
        for field in kind.fields:
            name = field.encode_name
            if inner := [shape.fields[name] for shape in found if name in shape.fields]:
                yield from unlisted(field.type, inner, f"{path}.{name}")
            else:
                yield f"{path}.{name}"


def test_the_protocol_schema_has_every_field_of_the_wire_types():
    schema = relied_on()
    pairs = [
        (kind, schema.frames["ServerNotification", method]["properties"]["params"])
        for method, kind in messages.NOTIFICATIONS.items()
    ]
    pairs += [
        (messages.ServerInfo, schema.result("ClientRequest", "initialize")),
        (messages.Thread, {"$ref": "#/definitions/Thread"}),
        (InForce, {"$ref": "#/definitions/InForce"}),
        (messages.Item, {"$ref": "#/definitions/Item"}),
        (list[messages.TextInput | messages.ImageInput], {"$ref": "#/definitions/Input"}),
    ]
    gaps = [gap for kind, s in pairs for gap in unlisted(inspect.type_info(kind), [s], str(kind))]
    assert gaps == []


def test_the_protocol_schema_has_every_method_that_the_client_and_the_runtime_name(target):
    paths = [*ROOT.glob("protocol/[cm]*.py"), *ROOT.glob("harness/runtimes/codex/**/*.py")]
    paths += [ROOT / "harness/cli/options.py", ROOT / "harness/cli/login.py"]
    paths.append(ROOT / "harness/conformance/diagnosis.py")
    paths.remove(ROOT / "harness/runtimes/codex/names.py")  # It names every method.
    strings = {text for path in paths for text in re.findall(r'"([\w/]+)"', path.read_text())}
    named = strings & {method for _, method in target.schema.frames}
    assert "turn/steer" in named
    # The client refuses these two legacy requests if they come, and loses nothing if they never do.
    named -= {"applyPatchApproval", "execCommandApproval"}
    assert named - {method for _, method in relied_on().frames} == set()


def test_schemas_load_from_where_the_wheel_puts_them(tmp_path):
    project = msgspec.toml.decode((ROOT / "pyproject.toml").read_bytes())
    wheel = project["tool"]["hatch"]["build"]["targets"]["wheel"]
    for source, place in (
        {name: name for name in wheel["packages"]} | wheel["force-include"]
    ).items():
        (shutil.copytree if (ROOT / source).is_dir() else shutil.copy)(
            ROOT / source, tmp_path / place
        )
    code = "import harness.conformance as c; print(c.__file__, c.load_schema('events')['title'])"
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert printed == f"{tmp_path}/harness/conformance/__init__.py A Midturn event\n"


if __name__ == "__main__":
    (ROOT / "schemas/events.schema.json").write_text(json.dumps(events_schema(), indent=2) + "\n")
