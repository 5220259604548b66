"""Nested arguments and results, flattened and rebuilt without the classes that they had.

A tree is JSON: null for a leaf, or `[kind, children]` with a kind of "tuple" or "list", or
`[kind, children, keys]` with "dict", "namedtuple" or "record". A record is any other class
with named fields: a dataclass, or the output of a transformers model.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from truefold.backends.runtime.errors import InputError, brief

Tree = Any
MAX_DEPTH = 32

_KEYED = ("dict", "namedtuple", "record")


class Record(dict[str, Any]):
    """Stands in for a class with named fields, which may not exist where the model runs.

    >>> result = Record(logits=1, hidden=2)
    >>> result.logits, result["hidden"], result[0]
    (1, 2, 1)
    """

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"no field {name!r}; the fields are {', '.join(self)}") from None

    def __getitem__(self, key: str | int | slice) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else tuple(self.values())[key]


class NamedValues(tuple[Any, ...]):
    """Stands in for a named tuple."""

    _fields: tuple[str, ...] = ()

    def __getattr__(self, name: str) -> Any:
        if name not in self._fields:
            raise AttributeError(f"no field {name!r}; the fields are {', '.join(self._fields)}")
        return self[self._fields.index(name)]


def paths(tree: Tree, root: str, depth: int = 0) -> Iterator[str]:
    """Each leaf as a user would reach it from `root`. A malformed tree raises ValueError."""
    if tree is None:
        yield root
        return
    if depth >= MAX_DEPTH:
        raise ValueError(f"{root} is nested deeper than the limit of {MAX_DEPTH}")
    kind, children, *rest = tree
    if kind not in ("tuple", "list", *_KEYED) or len(rest) != (kind in _KEYED):
        raise ValueError(f"{brief(kind)} is not a kind of container")
    keys = rest[0] if rest else range(len(children))
    allowed = str if kind in ("namedtuple", "record") else (str, int)
    if not all(isinstance(key, allowed) for key in keys) or len(set(keys)) != len(keys):
        raise ValueError(f"{root} has the keys {brief(keys)}")
    for key, child in zip(keys, children, strict=True):
        yield from paths(child, _path(root, kind, key), depth + 1)


def flatten(tree: Tree, value: Any, path: str, leaves: list[Any]) -> None:
    """Appends the leaves of `value`, the argument called `path`, which must have that tree."""
    if tree is None:
        leaves.append(value)
        return
    kind, children = tree[:2]
    keys: Any = tree[2] if kind in _KEYED else range(len(children))
    if kind in ("dict", "record") and isinstance(value, Mapping):
        if value.keys() != set(keys):
            raise InputError(f"input {path!r}: has the keys {brief(list(value))}, expected {keys}")
        items = [value[key] for key in keys]
    elif kind == "record" and all(hasattr(value, key) for key in keys):
        items = [getattr(value, key) for key in keys]
        _check_unset(value, keys, path)
    elif kind not in ("dict", "record") and isinstance(value, tuple | list):
        if len(value) != len(children):
            raise InputError(f"input {path!r}: has {len(value)} items, expected {len(children)}")
        items = list(value)
    else:
        wanted = f"a {kind} of {keys}" if kind in _KEYED else f"a {kind} of {len(children)} items"
        raise InputError(f"input {path!r}: got {type(value).__name__}, expected {wanted}")
    for key, child, item in zip(keys, children, items, strict=True):
        flatten(child, item, path if child is None else _path(path, kind, key), leaves)


def builder(tree: Tree) -> Callable[[Sequence[Any]], Any]:
    """The function that nests leaves as `tree` says."""
    return _builder(tree, iter(range(1 << 62)))


def _builder(tree: Tree, positions: Iterator[int]) -> Callable[[Sequence[Any]], Any]:
    if tree is None:
        return operator.itemgetter(next(positions))
    kind, keys = tree[0], tuple(tree[2]) if tree[0] in _KEYED else ()
    parts = [_builder(child, positions) for child in tree[1]]

    def named(values: list[Any]) -> NamedValues:
        result = NamedValues(values)
        result._fields = keys
        return result

    makers: dict[str, Callable[[list[Any]], Any]] = {
        "tuple": tuple,
        "list": list,
        "dict": lambda values: dict(zip(keys, values, strict=True)),
        "record": lambda values: Record(zip(keys, values, strict=True)),
        "namedtuple": named,
    }
    make = makers[kind]
    return lambda leaves: make([part(leaves) for part in parts])


def _check_unset(value: Any, keys: Sequence[str], path: str) -> None:
    # Export leaves a dataclass's None fields out, and the program then never reads them.
    for name in getattr(value, "__dataclass_fields__", ()):
        if name not in keys and getattr(value, name, None) is not None:
            raise InputError(f"input {path!r}: {name} is set, but was None when it was exported")


def _path(root: str, kind: str, key: object) -> str:
    return f"{root}.{key}" if kind in ("namedtuple", "record") else f"{root}[{key!r}]"
