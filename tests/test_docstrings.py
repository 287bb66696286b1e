"""What `help()` shows of the public API covers every argument."""

import inspect
import re
from enum import Enum

import pytest

import harness


def parameters(function):
    try:
        names = inspect.signature(function).parameters
    except ValueError:  # An exception that takes only its message has no signature.
        return []
    return [name for name in names if name not in ("self", "cls")]


def is_ours(function):
    return inspect.isroutine(function) and str(getattr(function, "__module__", "")).startswith(
        ("harness", "protocol")
    )


def documented():
    """The name, the docstring and the parameters of each public callable."""
    for name in harness.__all__:
        thing = getattr(harness, name)
        if inspect.isfunction(thing):
            yield name, inspect.getdoc(thing), parameters(thing)
        if not inspect.isclass(thing) or issubclass(thing, Enum):
            continue
        texts = [thing.__doc__]
        if is_ours(thing.__init__):
            texts.append(thing.__init__.__doc__)
        yield name, "\n".join(filter(None, texts)), parameters(thing)
        for attribute, method in inspect.getmembers(thing, is_ours):
            if not attribute.startswith("_"):
                yield f"{name}.{attribute}", inspect.getdoc(method), parameters(method)


def is_named(parameter, text):
    """In backticks, or as an entry of a section such as `Args:`."""
    return re.search(rf"`\**{parameter}[`=(]|^\s*\**{parameter}:", text, re.MULTILINE)


CALLABLES = {name: (text, names) for name, text, names in documented()}


@pytest.mark.parametrize("name", CALLABLES)
def test_the_docstring_names_every_parameter(name):
    text, names = CALLABLES[name]
    assert text
    assert [each for each in names if not is_named(each, text)] == []


def test_constructors_methods_and_context_managers_are_all_looked_at():
    assert "runtime" in CALLABLES["Harness"][1]
    assert "output_schema" in CALLABLES["Harness.submit"][1]
    assert "store_id" in CALLABLES["Harness.events"][1]
    assert "channel" in CALLABLES["Route"][1]
