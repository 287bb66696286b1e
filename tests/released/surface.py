"""Describes the public surface as text, and says what a later description has lost.

Run as a program, it prints the description. An entry is a heading with indented members. Under a
heading that ends in `()` they are parameters: `*name` is keyword-only, and `...` takes the rest.
"""

import enum
import importlib
import inspect
import typing

import anyio
import httpx
import msgspec
import typer

from harness import Harness, LoopRuntime, ResponsesModel, Status
from harness.cli import COMMANDS
from harness.connectors.webhook import Webhook
from harness.gateway import Gateway

MODULES = [
    "harness",
    "harness.conformance",
    "harness.connectors",
    "harness.connectors.matrix",
    "harness.connectors.platform",
    "harness.connectors.slack",
    "harness.connectors.telegram",
    "harness.events",
    "harness.gateway",
    "harness.runtimes",
    "harness.runtimes.loop",
    "harness.testing",
    "protocol",
    "protocol.cassettes",
    "protocol.transports.websocket",
]
# Programs are handed these, and never make one.
HANDED_OUT = {"Receipt", "CodexClient", "Codex", "ServerRequest"}
PROTOCOL_METHODS = {"__aenter__", "__aiter__", "__call__"}


def is_ours(value):
    package = getattr(value, "__module__", "").partition(".")[0]
    return package in ("harness", "protocol")


def public_names(module):
    if hasattr(module, "__all__"):
        return sorted(module.__all__)
    defined_here = [
        name
        for name, value in vars(module).items()
        if getattr(value, "__module__", None) == module.__name__
    ]
    if module.__name__ == "harness.events":
        defined_here.append("Event")  # A union knows no module.
    return sorted(name for name in defined_here if not name.startswith("_"))


def show_default(value):
    """An object with all its own defaults is shown as a call, so that it may gain fields."""
    if isinstance(value, enum.Enum):
        return repr(value.value)
    if is_ours(type(value)) and value == type(value)():
        return f"{type(value).__name__}()"
    if inspect.isfunction(value):
        return "a function"
    return repr(value)


def parameters(function):
    shapes = {"KEYWORD_ONLY": "*{}", "VAR_POSITIONAL": "...", "VAR_KEYWORD": "*..."}
    members = []
    for parameter in inspect.signature(function).parameters.values():
        member = shapes.get(parameter.kind.name, "{}").format(parameter.name)
        if parameter.default is not parameter.empty:
            member += f" = {show_default(parameter.default)}"
        if member != "self":
            members.append(member)
    return members


def describe_function(name, function):
    if inspect.iscoroutinefunction(function):
        return {f"async {name}()": parameters(function)}
    return {f"{name}()": parameters(function)}


def describe_class(name, cls):
    if issubclass(cls, enum.Enum):
        return {f"enum {name}": [f"{member.name} = {member.value!r}" for member in cls]}
    bases = [base for base in cls.__mro__[1:] if issubclass(base, BaseException)]
    members = []
    for base in bases:
        # A renamed error is still caught under every name that its module gives it.
        names = vars(inspect.getmodule(base))
        members += [f"is a {alias}" for alias, value in names.items() if value is base]
    if issubclass(cls, msgspec.Struct) and cls.__struct_config__.tag:
        members.append(f"is tagged {cls.__struct_config__.tag!r}")
    entries = {f"class {name}": members}
    has_constructor = issubclass(cls, msgspec.Struct | tuple) or is_ours(cls.__init__)
    is_protocol = typing.Protocol in cls.__bases__
    if has_constructor and not is_protocol and cls.__name__ not in HANDED_OUT:
        entries[f"{name}()"] = parameters(cls)
    own_classes = [base for base in cls.__mro__ if is_ours(base)]
    attributes = {key for base in own_classes for key in vars(base)}
    attributes |= {key for base in own_classes for key in inspect.get_annotations(base)}
    attributes |= PROTOCOL_METHODS & set(dir(cls))
    for attribute in sorted(attributes):
        value = getattr(cls, attribute, None)
        if attribute in PROTOCOL_METHODS:
            members.append(attribute)
        elif attribute.startswith("_"):
            continue
        elif inspect.isroutine(value):
            entries |= describe_function(f"{name}.{attribute}", value)
        else:
            members.append(attribute)
    return entries


def describe_python():
    entries = {}
    for module in map(importlib.import_module, MODULES):
        names = public_names(module)
        entries[f"module {module.__name__}"] = names
        for name in names:
            value, full_name = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isclass(value):
                entries |= describe_class(full_name, value)
            elif inspect.isfunction(value):
                entries |= describe_function(full_name, value)
    # No public module exports these, and programs meet them all the same.
    [waiting_message, _] = typing.get_args(typing.get_type_hints(Status)["waiting"])
    load = typing.get_type_hints(Harness.load)["return"]
    fixture = importlib.import_module("harness.testing.plugin").Codex
    for cls in (waiting_message, load, fixture, Webhook):
        entries |= describe_class(cls.__name__, cls)
    return entries


def describe_commands():
    entries = {}
    for name in COMMANDS:
        app = typer.Typer(add_completion=False)
        app.command(name)(importlib.import_module(f"harness.cli.{name}").command)
        arguments, flags = [], []
        for parameter in typer.main.get_command(app).params:
            spellings = "/".join(parameter.opts + parameter.secondary_opts)
            if not parameter.required:
                spellings += f" = {parameter.default}".rstrip()
            if parameter.param_type_name == "argument":
                arguments.append(spellings)
            else:
                flags.append(f"*{spellings}")
        entries[f"midturn {name} ()"] = arguments + sorted(flags)
    return entries


def describe_routes():
    async def fetch():
        agent = Harness(LoopRuntime(ResponsesModel("none", base_url="http://127.0.0.1/v1")))
        async with agent, Gateway(agent, token="t") as gateway:
            transport, headers = httpx.ASGITransport(gateway), {"authorization": "Bearer t"}
            async with httpx.AsyncClient(transport=transport, headers=headers) as http:
                return (await http.get("http://gateway/openapi.json")).json()

    document = anyio.run(fetch)
    entries = {}
    for path, operations in sorted(document["paths"].items()):
        for method, operation in sorted(operations.items()):
            members = [f"answers {status}" for status in operation["responses"]]
            members += [f"{one['in']} {one['name']}" for one in operation.get("parameters", ())]
            entries[f"{method.upper()} {path}"] = sorted(members)
    for name, schema in sorted(document["components"]["schemas"].items()):
        entries[f"JSON {name}"] = sorted([*schema.get("properties", ()), *schema.get("enum", ())])
    return entries


def describe():
    return describe_python() | describe_commands() | describe_routes()


def to_text(entries):
    lines = []
    for heading, members in entries.items():
        lines += [heading, *(f"    {member}" for member in members)]
    return "\n".join(lines) + "\n"


def from_text(text):
    entries = {}
    for line in text.splitlines():
        if line.startswith(" "):
            entries[next(reversed(entries))].append(line.strip())
        else:
            entries[line] = []
    return entries


def breaks(released, today):
    """Each way in which a program that was written for `released` could fail on `today`."""
    for heading, old in released.items():
        if heading not in today:
            yield f"{heading} is gone"
        elif heading.endswith("()"):
            yield from (f"{heading}: {how}" for how in broken_calls(old, today[heading]))
        else:
            yield from (f"{heading}: {one} is gone" for one in old if one not in today[heading])


def broken_calls(old, new):
    # A parameter that was required may gain a default.
    new = [name_of(one) if name_of(one) in old else one for one in new]
    lost = [one for one in old if one not in new]
    if lost:
        yield f"{', '.join(lost)} is gone or changed"
        return
    positional = [one for one in old if not one.startswith("*")]
    if [one for one in new if one in old] != old or new[: len(positional)] != positional:
        yield "the order has changed"
    for one in new:
        if one not in old and " =" not in one and not one.endswith("..."):
            yield f"{one} is new and required"


def name_of(parameter):
    return parameter.partition(" = ")[0]


if __name__ == "__main__":
    print(to_text(describe()), end="")
