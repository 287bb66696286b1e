"""Edits one function of the product in memory. The files stay as they are."""

import ast
import functools
import importlib
import inspect
from contextlib import contextmanager
from typing import NamedTuple


class Safeguard(NamedTuple):
    module: str
    old: str
    new: str
    check: str
    only: str = ""
    """The hazards and traits under which its absence shows soonest."""
    first_seed: int = 0
    scenario: tuple = ()
    """A test of `test_scenarios`, and its arguments, which stands in for a search of seeds."""


class StaleMutation(Exception):
    """The text to replace is no longer there, or is there twice."""


@contextmanager
def mutated(module_name, old, new):
    function, code = _compile(module_name, old, new)
    original, function.__code__ = function.__code__, code
    try:
        yield
    finally:
        function.__code__ = original


@functools.cache
def _compile(module_name, old, new):
    module = importlib.import_module(module_name)
    source = inspect.getsource(module)
    if source.count(old) != 1:
        raise StaleMutation(f"{module_name} has {old!r} {source.count(old)} times, not once")
    line = source[: source.index(old)].count("\n") + 1
    holder, node = module, ast.parse(source)
    code = compile(source.replace(old, new), module.__file__, "exec")
    while isinstance(node, ast.Module | ast.ClassDef):
        node = next(child for child in node.body if child.lineno <= line <= child.end_lineno)
        holder = vars(holder)[node.name]
        code = next(c for c in code.co_consts if inspect.iscode(c) and c.co_name == node.name)
    return inspect.unwrap(holder.fget if isinstance(holder, property) else holder), code
