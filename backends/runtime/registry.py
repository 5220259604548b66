"""A table of names that this package, its caller and other packages all add to."""

from __future__ import annotations

import importlib
import threading
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Generic, TypeVar

from truefold.backends.runtime.errors import BackendUnavailableError, brief

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

T = TypeVar("T")


class Registry(Generic[T]):
    """Things of one `kind` by name. An entry point's package is imported when it is asked for.

    Args:
        kind: What it holds, for messages.
        group: The entry-point group through which other packages add to it.
        built_in: Our own, each as "module:attribute".
        check: Raises TypeError for a thing of the wrong kind.
    """

    def __init__(
        self, kind: str, group: str, built_in: Mapping[str, str], check: Callable[[object], None]
    ) -> None:
        self._kind, self._group, self._built_in, self._check = kind, group, built_in, check
        self._found: dict[str, T] = {}
        self._lock = threading.Lock()

    def add(self, name: str, thing: T) -> None:
        if not isinstance(name, str) or not name:
            raise TypeError(f"a {self._kind}'s name is a string that is not empty, got {name!r}")
        self._check(thing)
        with self._lock:
            if name in self:
                raise ValueError(f"a {self._kind} named {name!r} is already registered")
            self._found[name] = thing

    def get(self, name: str) -> T:
        if name not in self._found:
            self._found.setdefault(name, self._load(name))
        return self._found[name]

    def names(self) -> list[str]:
        return sorted({*self._found, *self._built_in, *(e.name for e in self._entry_points())})

    def __contains__(self, name: object) -> bool:
        return name in self._found or name in self._built_in or name in self.names()

    def _load(self, name: str) -> T:
        thing: T
        if name in self._built_in:
            module, _, attribute = self._built_in[name].partition(":")
            thing = getattr(importlib.import_module(module), attribute)
            return thing
        offers = {e.value: e for e in self._entry_points() if e.name == name}
        if not offers:
            raise LookupError(
                f"no {self._kind} is named {brief(name)}; "
                f"the known ones are {', '.join(self.names())}"
            )
        if len(offers) > 1:
            raise ValueError(
                f"a {self._kind} named {name!r} is registered twice: {' and '.join(sorted(offers))}"
            )
        ((target, entry_point),) = offers.items()
        try:
            thing = entry_point.load()
        except Exception as error:
            raise BackendUnavailableError(
                f"the {self._kind} {name!r} ({target}) fails to import: {error!r}"
            ) from error
        self._check(thing)
        return thing

    def _entry_points(self) -> list[EntryPoint]:
        # This reads every installed package's metadata, which our own backends need not wait for.
        from importlib import metadata

        return list(metadata.entry_points(group=self._group))
