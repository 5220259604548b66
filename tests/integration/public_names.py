"""Lists every public name with its signature. Run as a script, it rewrites public_names.txt."""

import dataclasses
import importlib
import inspect
import re
import typing
from pathlib import Path

PINNED = Path(__file__).with_suffix(".txt")
REFRESH = "tools/python newest tests/integration/public_names.py"

FACADES = [
    "backends",
    "backends.compiler",
    "backends.runtime",
    "compat",
    "frameguard",
    "hf",
    "optim",
    "reductions",
    "symshape",
    "symshape.torch_bridge",
]


def listing():
    lines, seen = [], {}
    for facade in FACADES:
        module = importlib.import_module(f"truefold.{facade}")
        for name in sorted(module.__all__):
            path, value = f"{facade}.{name}", getattr(module, name)
            first = seen.setdefault(id(value), path)
            lines += describe(path, value) if first == path else [f"{path} is {first}"]
        lines.append("")
    return "\n".join(lines)


def describe(path, value):
    if inspect.ismodule(value):
        return [line for name in _names_of(value) for line in _member(path, value, name)]
    if typing.get_origin(value):
        return [f"{path} = {value}"]
    if inspect.isclass(value):
        return _describe_class(path, value)
    if isinstance(value, property) or inspect.ismemberdescriptor(value) or not callable(value):
        return [path]
    return [path + _signature(value)]


def _member(path, owner, name):
    value = getattr(owner, name, None)
    # A class inside a class is an attribute's value, and may lead back to this one.
    nested = inspect.isclass(owner) and inspect.isclass(value)
    return describe(f"{path}.{name}", None if nested else value)


def _names_of(module):
    defined = (
        n for n, v in vars(module).items() if getattr(v, "__module__", "") == module.__name__
    )
    return sorted(getattr(module, "__all__", (n for n in defined if not n.startswith("_"))))


def _describe_class(path, kind):
    """Its bases, and the members that truefold gives it. torch's own vary with its version."""
    ours = [each for each in kind.__mro__ if each.__module__.startswith("truefold.")]
    bases = [each.__name__ for each in kind.__mro__[1:] if each not in ours and each is not object]
    names = {name for each in ours for name in (*vars(each), *inspect.get_annotations(each))}
    lines = [f"class {path}({', '.join(bases)})" if bases else f"class {path}"]
    if hasattr(kind, "_fields"):
        lines.append(f"{path}._fields = {kind._fields}")
    for name in sorted(names):
        if not name.startswith("_") or _is_operator(kind, name):
            lines += _member(path, kind, name)
    return lines


def _is_operator(kind, name):
    """Whether `name` is a special method that truefold wrote, or a dataclass's constructor."""
    if name == "__init__" and dataclasses.is_dataclass(kind):
        return True
    code = getattr(getattr(kind, name, None), "__code__", None)
    ours = [each for each in kind.__mro__ if each.__module__.startswith("truefold.")]
    written = code and code.co_filename in map(inspect.getfile, ours)
    return name.endswith("__") and name != "__post_init__" and written


def _signature(function):
    text = str(inspect.signature(function))
    # An annotation is text, and a default's address changes from run to run.
    return re.sub(r" at 0x\w+", "", re.sub(r"(: |-> )(['\"])(.*?)\2", r"\1\3", text))


if __name__ == "__main__":
    PINNED.write_text(listing())
