"""Searches for inputs on which a regular expression or a parser takes more than linear time.

    python -m tests.trials.slow_inputs [--seed N] [--seconds S]

It tries every pattern in the source, and then the parsers for S seconds. It fails on a crash, or on
an input that is repeated to four times its length and takes over ten times the CPU time.
"""

import argparse
import ast
import gc
import importlib
import random
import re
import sys
import time
from functools import partial
from pathlib import Path
from re import _parser

from tests.fuzzing import PARSERS, Pump, random_pump

ROOT = Path(__file__).parents[2]
SCANS = ("search", "sub", "split", "findall", "finditer")
MATCHES = ("match", "fullmatch")
BOUNDED = {
    "harness/queue/commands.py": "options of up to 500 characters",
    "protocol/transports/base.py": "the first 4,096 bytes of a frame that is over the limit",
}
"""Files with a pattern that is not linear, and why no message can make that matter."""


class _AnyName(dict):
    """A value that is known only at run time is taken to be a word."""

    def __missing__(self, key):
        if key in vars(sys.modules["builtins"]):
            raise KeyError(key)
        return "name"


def patterns():
    """The place of each, and a function that applies it as the source does."""
    for path in sorted([*ROOT.glob("harness/**/*.py"), *ROOT.glob("protocol/**/*.py")]):
        source, file = path.read_text(), str(path.relative_to(ROOT))
        if "\nimport re\n" not in source:
            continue
        names = vars(importlib.import_module(file.removesuffix(".py").replace("/", ".")))
        for call in ast.walk(ast.parse(source)):
            match call:
                case ast.Call(func=ast.Attribute(ast.Name("re"), use)) if use in (
                    *SCANS,
                    *MATCHES,
                    "compile",
                ):
                    yield f"{file}:{call.lineno}", *_read(call, use, names, source)


def _read(call, use, names, source):
    def value(node):
        return eval(ast.unparse(node), {}, _AnyName(names))

    try:
        flags = [each.value for each in call.keywords if each.arg == "flags"]
        if use in ("compile", "search", *MATCHES):
            flags += call.args[1 + (use != "compile") :]
        pattern = re.compile(value(call.args[0]), *map(value, flags))
    except (AttributeError, TypeError):
        return None, None
    if use == "compile":
        owners = [name for name, each in names.items() if each is pattern]
        uses = {found for name in owners for found in re.findall(rf"\b{name}\.(\w+)\(", source)}
        use = "fullmatch" if uses == {"fullmatch"} else "match" if uses == {"match"} else "search"
    if use in MATCHES:
        return pattern, getattr(pattern, use)
    return pattern, pattern.findall


def example(tree, chance):
    """A text that is near to a match."""
    text = ""
    for kind, value in tree:
        match str(kind):
            case "LITERAL":
                text += chr(value)
            case "RANGE":
                text += chr(chance.randint(*value))
            case "CATEGORY":
                text += {"DIGIT": "1", "SPACE": chance.choice(" \n")}.get(str(value)[9:], "a")
            case "IN" if str(value[0][0]) != "NEGATE":
                text += example([chance.choice(value)], chance)
            case "IN" | "ANY" | "NOT_LITERAL":
                text += chance.choice("a /")
            case "BRANCH":
                text += example(chance.choice(value[1]), chance)
            case "SUBPATTERN" | "ASSERT":
                text += example(value[-1], chance)
            case "MAX_REPEAT" | "MIN_REPEAT" | "POSSESSIVE_REPEAT":
                count = min(value[0] + chance.randrange(3), value[1])
                text += "".join(example(value[2], chance) for _ in range(count))
    return text


def pump_for(pattern, chance):
    text = example(_parser.parse(pattern.pattern, pattern.flags), chance) or "a"
    start = chance.choice([0, chance.randrange(len(text))])
    end = chance.choice([start + 1, chance.randint(start + 1, len(text))])
    return Pump(text[:start], text[start:end], "", "", chance.choice("\0\n!a"))


def seconds(function, text):
    began = time.thread_time()
    function(text)
    return time.thread_time() - began


def is_slow(function, pump, size):
    """Each try must agree, since a single one may be noise."""
    short, long = pump.text(size), pump.text(4 * size)
    for _ in range(3):
        cost = seconds(function, long)
        if cost < 0.002 or cost < 10 * seconds(function, short):
            return False
    return True


def as_bytes(function, text):
    return function(text.encode("latin-1"))


def search_patterns(chance):
    for place, pattern, apply in patterns():
        if pattern is None:
            print(f"{place}: made at run time")
            continue
        if isinstance(pattern.pattern, bytes):
            apply = partial(as_bytes, apply)
        pumps = dict.fromkeys(pump_for(pattern, chance) for _ in range(150))
        slow = next((pump for pump in pumps if is_slow(apply, pump, 2500)), None)
        if slow is None:
            print(f"{place}: linear")
        elif reason := BOUNDED.get(place.partition(":")[0]):
            print(f"{place}: not linear, but given only {reason}")
        else:
            yield f"{place}: {slow}"


def search_parsers(chance, for_s):
    count, deadline = 0, time.thread_time() + for_s
    while time.thread_time() < deadline:
        pump, name = random_pump(chance), chance.choice(list(PARSERS))
        count += 1
        try:
            if is_slow(PARSERS[name], pump, 1000) and is_slow(PARSERS[name], pump, 8000):
                yield f"{name}: {pump}"
        except Exception as error:
            yield f"{name} raised {error!r}: {pump}"
        gc.collect(1)
    print(f"{count:,} inputs to {len(PARSERS)} parsers")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=60)
    arguments = parser.parse_args()
    chance = random.Random(arguments.seed)
    gc.disable()
    faults = [*search_patterns(chance), *search_parsers(chance, arguments.seconds)]
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
