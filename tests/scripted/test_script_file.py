"""`python -m tests.scripted.test_script_file` writes the script schema anew from the types."""

import json
import re
from pathlib import Path

import msgspec
import pytest
from jsonschema import Draft202012Validator

from harness import ConfigError
from harness.testing import Call, Fail, Pause, Prompt, Say, faults, shell
from harness.testing.script_file import FAULTS, STEPS, VERSION, Document, read_script
from protocol.tasks import Signal

ROOT = Path(__file__).parents[2]
SCHEMA = ROOT / "schemas/script.schema.json"
MANUAL = ROOT / "docs/reference/scripted.md"

EVERYTHING = """\
{
  "$schema": "script.schema.json",
  "version": 1,
  "responses": [
    "Grüße, // \\"world\\" ]",
    [{"gate": "thinking"}, {"shell": "ls", "arguments": {"yield_time_ms": 5}}, {"pause": 0.5}],
    {"say": "Hm.", "phase": "commentary", "gate": "speaking", "word_delay_s": 1},
    [{"call": "create_goal", "arguments": {"objective": "x"}}, {"call": "a", "namespace": "b"}],
    {"call": "apply_patch", "arguments": "*** Begin Patch", "freeform": true}
  ],
  "default": {"fail": 429, "message": "no", "code": "usage_limit_reached", "resets_at": 7},
  "asides": ["short title"],
  "faults": [
    {"fault": "late_steer", "release": "thinking"},
    {"fault": "crash", "after": "turn/steer", "nth": 2}
  ]
}
"""


def script_schema():
    def gate(kind):
        return {"description": "The name of a gate.", "type": "string", "minLength": 1}

    kinds = [Document, *STEPS.values(), *FAULTS.values()]
    references, defined = msgspec.json.schema_components(kinds, schema_hook=gate)
    step, response = {"$ref": "#/$defs/Step"}, {"$ref": "#/$defs/Response"}
    defined["Step"] = {"anyOf": [{"type": "string"}, *references[1 : 1 + len(STEPS)]]}
    defined["Response"] = {"anyOf": [step, {"type": "array", "items": step}]}
    document = defined.pop("Document")
    document["properties"]["responses"]["items"] = response
    document["properties"]["default"] |= response
    document["properties"]["faults"]["items"] = {"anyOf": references[1 + len(STEPS) :]}
    whole = {"$schema": "https://json-schema.org/draft/2020-12/schema", "x-version": VERSION}
    whole |= document | {"title": "A script for midturn scripted", "$defs": defined}
    return json.loads(json.dumps(whole))


def fits_schema(text):
    return Draft202012Validator(json.loads(SCHEMA.read_text())).is_valid(json.loads(text))


@pytest.fixture
def read(tmp_path):
    def read(content):
        if isinstance(content, str):
            content = content.encode()
        (tmp_path / "s.json").write_bytes(content)
        return read_script(tmp_path / "s.json")

    return read


def test_the_schema_is_what_the_types_generate():
    assert json.loads(SCHEMA.read_text()) == script_schema(), __doc__
    assert fits_schema(EVERYTHING)


def with_comments(text):
    text = text.replace('"version": 1,', "version: 1, /* a { comment */ // another's [")
    return text.replace('"nth": 2}', "'nth': 2,},")


SAVED_AS = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "points": lambda text: re.sub(r"(: \d+)([,}])", r"\1.0\2", text).encode(),
    "comments": lambda text: with_comments(text).encode(),
}


@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
def test_every_step_is_read_however_the_file_was_saved(read, save):
    script = read(save(EVERYTHING))
    script.model._prompted = Signal()
    prompt = Prompt({"tools": [{"name": "goals", "tools": [{"name": "create_goal"}]}]})
    assert [script.model._next(prompt) for _ in range(6)] == [
        [Say('Grüße, // "world" ]')],
        [script.gates["thinking"], shell("ls", yield_time_ms=5), Pause(0.5)],
        [Say("Hm.", "commentary", script.gates["speaking"], 1)],
        [Call("create_goal", {"objective": "x"}, namespace="goals"), Call("a", namespace="b")],
        [Call("apply_patch", "*** Begin Patch", freeform=True)],
        [Fail(429, "no", "usage_limit_reached", 7)],
    ]
    assert script.model.is_aside(Prompt({"input": [{"role": "user", "content": "A short title?"}]}))
    assert not script.model.is_aside(prompt)
    (late, first_line), (crash, second_line) = script.faults.items()
    assert (type(late), late.release) == (faults.LateSteer, script.gates["thinking"])
    assert (crash.after, crash.nth, first_line, second_line) == ("turn/steer", 2, 14, 15)


MISTAKES = [
    ('  "version": 1,\n', "", "line 1: the key version is missing"),
    ('"version": 1', '"version": 2', "line 3: version: 2 is newer than this Midturn reads (1)"),
    ('"version": 1', '"version": "1"', "line 3: version: bad value '1'"),
    ('"responses"', '"respones"', "line 4: respones: unknown key 'respones' (did you mean resp"),
    ('{"shell"', '{"shel"', "line 6: responses[1][1]: unknown step 'shel' (did you mean shell?)"),
    ('"pause": 0.5', '"pause": -1', "line 6: responses[1][2].pause: bad value -1"),
    ('{"pause": 0.5}', "[]", "line 6: responses[1][2]: a step is a text, or an object with"),
    ('"phase"', '\n"shell"', "line 8: responses[2].shell: unknown key 'shell'"),
    ('"gate": "speaking"', '"gate": 3', "line 7: responses[2].gate: bad value 3"),
    ('"fail": 429', '"fail": 200', "line 11: default.fail: bad value 200"),
    ("late_steer", "late-steer", "line 14: faults[0].fault: unknown fault 'late-steer' (did you"),
    ('"fault": "late_steer", ', "", "line 14: faults[0]: the key fault is missing"),
    ('"after": "turn/steer", ', "", "line 15: faults[1]: the key after is missing"),
    ('"nth": 2', '"nth": 0', "line 15: faults[1].nth: bad value 0"),
]
BEYOND_A_SCHEMA = [
    ('"release": "thinking"', '"release": "thinkin"', "line 14: faults[0].release: unknown gate"),
    ('"asides"', '"version": 1, "asides"', "line 12: version: line 3 has this key too"),
    ('title"],', 'title"]', "line 13: this is not JSON"),
    ('"Hm."', "“Hm.”", "line 7: this is not JSON"),
    (EVERYTHING, " \n", "line 1: the file is empty"),
    (EVERYTHING, '\n["Hello."]', "line 2: bad value ['Hello.']"),
    (EVERYTHING, "[" * 100_000, "it is nested too deeply"),
]


@pytest.mark.parametrize("save", ["clean", "utf-16", "comments"])
@pytest.mark.parametrize("mistake", MISTAKES + BEYOND_A_SCHEMA, ids=lambda mistake: mistake[2])
def test_a_mistake_is_named_with_its_line(read, mistake, save):
    right, wrong, message = mistake
    text = EVERYTHING.replace(right, wrong)
    with pytest.raises(ConfigError, match=r"s\.json[,:] " + re.escape(message)):
        read(SAVED_AS[save](text))
    if mistake in MISTAKES:
        assert not fits_schema(text)


def test_another_encoding_is_refused_and_not_guessed(read):
    with pytest.raises(ConfigError, match="line 5: this is not UTF-8 text"):
        read(EVERYTHING.encode("cp1252"))


def test_the_manual_names_every_key_and_its_examples_are_scripts(read):
    manual = MANUAL.read_text()
    kinds = [Document, *STEPS.values(), *FAULTS.values()]
    names = {name for kind in kinds for name in kind.__struct_encode_fields__} | set(FAULTS)
    assert {name for name in names if not re.search(f'[`"]{re.escape(name)}[`"]', manual)} == set()
    [example] = re.findall(r"```jsonc\n(.*?)```", manual, re.S)
    assert fits_schema(example)
    assert read(example).faults


if __name__ == "__main__":
    SCHEMA.write_text(json.dumps(script_schema(), indent=2) + "\n")
