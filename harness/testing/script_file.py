"""Reads a script file: the responses of a scripted model and the faults of Codex, as JSON."""

import difflib
import io
import json
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias, TypeVar, get_args

import msgspec
from msgspec import Meta, Struct

from harness.errors import ConfigError
from harness.testing.faults import AnyFault, Fault
from harness.testing.model import ScriptedModel
from harness.testing.script import Call, Fail, Gate, Pause, Prompt, Responder, Say, Step, shell

VERSION = 1
MAX_FILE_BYTES = 16 * 1024 * 1024

Place: TypeAlias = tuple[str | int, ...]
"""The keys and indexes that lead to a value in the file."""
Name: TypeAlias = Annotated[str, Meta(min_length=1)]
Seconds: TypeAlias = Annotated[float, Meta(ge=0)]
S = TypeVar("S", bound=Struct)

_TOKEN = re.compile(
    r"""//[^\n]*|/\*.*?(?:\*/|\Z)|"(?:[^"\\]|\\.)*+"?|'(?:[^'\\]|\\.)*+'?|[][{},:]|[^][{},:\s/]+""",
    re.S,
)


class FileStep(Struct, forbid_unknown_fields=True):
    """A step as a file has it. Its first key says which kind it is."""

    def to_step(self, prompt: Prompt) -> Step:
        raise NotImplementedError


class SayStep(FileStep):
    """Stream a message. A `gate` holds it after its first word."""

    say: str
    phase: Literal["commentary", "final_answer"] | None = None
    gate: Gate | None = None
    word_delay_s: Seconds = 0

    def to_step(self, prompt: Prompt) -> Step:
        return Say(self.say, self.phase, self.gate, self.word_delay_s)


class ShellStep(FileStep):
    """Run a command with Codex's shell tool, which also gets `arguments`."""

    shell: Name
    arguments: dict[str, Any] = {}

    def to_step(self, prompt: Prompt) -> Step:
        call = shell(self.shell)
        assert not isinstance(call.arguments, str)
        return Call(call.name, {**call.arguments, **self.arguments})


class CallStep(FileStep):
    """Call a tool. With no `namespace`, it is called in the one in which Codex offers it."""

    call: Name
    arguments: dict[str, Any] | str = {}
    freeform: bool = False
    namespace: Name | None = None

    def to_step(self, prompt: Prompt) -> Step:
        offered = prompt.call(self.call)
        return Call(
            offered.name, self.arguments, self.freeform, self.namespace or offered.namespace
        )


class FailStep(FileStep):
    """Answer with this HTTP error or, once output has begun, with `response.failed`."""

    fail: Annotated[int, Meta(ge=400, le=599)]
    message: str = Fail.message
    code: str = Fail.code
    resets_at: int | None = None

    def to_step(self, prompt: Prompt) -> Step:
        return Fail(self.fail, self.message, self.code, self.resets_at)


class PauseStep(FileStep):
    """Stay silent for this many seconds."""

    pause: Seconds

    def to_step(self, prompt: Prompt) -> Step:
        return Pause(self.pause)


class GateStep(FileStep):
    """Hold the response here until the gate of this name is released."""

    gate: Gate

    def to_step(self, prompt: Prompt) -> Step:
        return self.gate


# `GateStep` comes last, since `SayStep` has the key `gate` too.
STEPS: dict[str, type[FileStep]] = {
    kind.__struct_fields__[0]: kind
    for kind in (SayStep, ShellStep, CallStep, FailStep, PauseStep, GateStep)
}
FAULTS: dict[str, type[Fault]] = {
    str(kind.__struct_config__.tag): kind for kind in get_args(AnyFault)
}


class Document(Struct, forbid_unknown_fields=True):
    """What the model answers under `midturn scripted`, and which faults Codex makes."""

    version: Literal[1]
    responses: Annotated[list[Any], Meta(description="One for each call to the model.")] = []
    default: Annotated[Any, Meta(description="The response once the others have run out.")] = "OK"
    faults: Annotated[list[Any], Meta(description="Each strikes once.")] = []
    asides: Annotated[
        list[Name], Meta(description="A call with such a text is refused, and is not recorded.")
    ] = []
    schema: str = msgspec.field(default="", name="$schema")


@dataclass
class Script:
    """A script file that has been read. It serves one run."""

    model: ScriptedModel
    gates: dict[str, Gate]
    faults: dict[Fault, int] = field(default_factory=dict)
    """Each with its line, in the order of the file."""


class _Mistake(Exception):
    def __init__(self, place: Place, problem: str, line: int | None = None) -> None:
        name = "".join(f"[{key}]" if isinstance(key, int) else f".{key[:60]}" for key in place)
        super().__init__(": ".join(filter(None, [name.removeprefix("."), problem])))
        self.place = place
        self.line = line


def read_script(path: Path) -> Script:
    """Raises `ConfigError`, with the line of the first mistake."""
    lines: dict[Place, int] = {(): 1}
    try:
        text = _read_text(path)
        document = _parse(text)
        lines = _find_lines(text)
        return _Reader(lines).read(document)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    except RecursionError:
        raise ConfigError(f"{path}: it is nested too deeply") from None
    except _Mistake as mistake:
        place = mistake.place
        while place not in lines:
            place = place[:-1]
        raise ConfigError(f"{path}, line {mistake.line or lines[place]}: {mistake}") from None


def _read_text(path: Path) -> str:
    with path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise ConfigError(f"{path}: it is larger than 16 MiB, so it is no script")
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise _Mistake((), "this is not UTF-8 text; save the file as UTF-8", line) from None


def _parse(text: str) -> object:
    """JSON5 allows comments and trailing commas, but its parser is too slow for every file."""
    try:
        return json.loads(text)
    except ValueError:
        import json5
    if not text.strip():
        raise _Mistake((), f'the file is empty; begin with {{"version": {VERSION}}}')
    try:
        return json5.loads(text)
    except ValueError as error:
        found = re.match(r"<string>:(\d+) (.*)", str(error), re.S)
        line, problem = found.groups() if found else (1, str(error))
        raise _Mistake((), f"this is not JSON: {problem}", int(line)) from None


def _find_lines(text: str) -> dict[Place, int]:
    """The line of each value in a text that has been parsed. A member's is that of its key."""
    lines: dict[Place, int] = {}
    place: list[str | int] = []
    line, counted, expects_key = 1, 0, False
    for found in _TOKEN.finditer(text):
        token = found[0]
        line += text.count("\n", counted, found.start())
        counted = found.start()
        if token.startswith("/") or token == ":":
            continue
        if token in ("}", "]"):
            place.pop()
            expects_key = False
        elif token == ",":
            if isinstance(place[-1], int):
                place[-1] += 1
            else:
                expects_key = True
        elif expects_key:
            place[-1], expects_key = token.strip("\"'"), False
            if tuple(place) in lines:  # A parser would keep the last one without a word.
                raise _Mistake(tuple(place), f"line {lines[tuple(place)]} has this key too", line)
            lines[tuple(place)] = line
        else:
            lines.setdefault(tuple(place), line)
            if token == "{":
                place.append("")
                expects_key = True
            elif token == "[":
                place.append(0)
    return lines


class _Reader:
    def __init__(self, lines: dict[Place, int]) -> None:
        self._lines = lines
        self._gates: dict[str, Gate] = {}

    def read(self, value: object) -> Script:
        version = _object(value, ()).get("version")
        if isinstance(version, int) and version > VERSION:
            problem = f"{version} is newer than this Midturn reads ({VERSION}); upgrade Midturn"
            raise _Mistake(("version",), problem)
        document = self._build(Document, value, ())
        responses = [
            self._response(each, ("responses", index))
            for index, each in enumerate(document.responses)
        ]
        model = ScriptedModel(*responses, default=self._response(document.default, ("default",)))
        model.is_aside = lambda prompt: any(map(prompt.count, document.asides))
        script = Script(model, self._gates)
        for index, each in enumerate(document.faults):
            place = ("faults", index)
            script.faults[self._fault(each, place)] = self._lines.get(place, 1)
        return script

    def _response(self, value: object, place: Place) -> Responder:
        if isinstance(value, list):
            steps = [self._step(each, (*place, index)) for index, each in enumerate(value)]
        else:
            steps = [self._step(value, place)]
        return lambda prompt: [step.to_step(prompt) for step in steps]

    def _step(self, value: object, place: Place) -> FileStep:
        if isinstance(value, str):
            return SayStep(value)
        if not isinstance(value, dict) or not value:
            raise _Mistake(place, f"a step is a text, or an object with one of {', '.join(STEPS)}")
        for key, kind in STEPS.items():
            if key in value:
                return self._build(kind, value, place)
        raise _unknown("step", next(iter(value)), STEPS, place)

    def _fault(self, value: object, place: Place) -> Fault:
        members = dict(_object(value, place))
        if "fault" not in members:
            raise _Mistake(place, f"the key fault is missing; choose {', '.join(FAULTS)}")
        name, release = str(members.pop("fault")), members.get("release")
        if name not in FAULTS:
            raise _unknown("fault", name, FAULTS, (*place, "fault"))
        if isinstance(release, str) and release not in self._gates:
            raise _unknown("gate", release, self._gates, (*place, "release"))
        return self._build(FAULTS[name], members, place)

    def _build(self, kind: type[S], value: object, place: Place) -> S:
        """Each member is converted by itself, so that a mistake has an exact place."""
        members = _object(value, place)
        fields = {each.encode_name: each for each in msgspec.structs.fields(kind)}
        values = {}
        for key, member in members.items():
            if key not in fields:
                raise _unknown("key", key, fields, (*place, key))
            if isinstance(member, float) and member.is_integer():
                member = int(member)  # JSON has one kind of number.
            try:
                values[fields[key].name] = msgspec.convert(
                    member, fields[key].type, dec_hook=self._gate
                )
            except (msgspec.ValidationError, UnicodeError) as error:
                raise _Mistake((*place, key), f"bad value {member!r:.60}: {error}") from None
        for key, each in fields.items():
            if each.required and key not in members:
                raise _Mistake(place, f"the key {key} is missing")
        return kind(**values)

    def _gate(self, kind: type, name: object) -> Gate:
        if not isinstance(name, str) or not name:
            raise TypeError("Expected the name of a gate")
        return self._gates.setdefault(name, Gate())


def _object(value: object, place: Place) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise _Mistake(place, f"bad value {value!r:.60}: Expected `object`")
    return value


def _unknown(what: str, name: str, known: Collection[str], place: Place) -> _Mistake:
    problem = f"unknown {what} {name!r:.60}"
    near = difflib.get_close_matches(name[:60].lower(), known, n=1)
    if near:
        problem += f" (did you mean {near[0]}?)"
    if known:
        problem += f"; choose {', '.join(known)}"
    return _Mistake(place, problem)
