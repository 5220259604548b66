"""Reads a graph, to learn which states it can change."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.fx

from truefold.compat.torch_internals.state import inert_calls
from truefold.compat.torch_internals.state.record import State
from truefold.compat.torch_internals.state.table import STATES

_KNOWN_WRITERS = frozenset(writer for state in STATES for writer in state.writers)


@dataclass(frozen=True)
class Footprint:
    """What a piece of code may change.

    Attributes:
        calls: What it is seen to call. torch's functions are also here by name.
        any_per_thread: It makes a call that we cannot see into.
        any_process_wide: The user vouches that no other thread owns the shared states.
    """

    calls: frozenset[object] = frozenset()
    any_per_thread: bool = False
    any_process_wide: bool = False

    def covers(self, state: State) -> bool:
        wholesale = self.any_process_wide if state.process_wide else self.any_per_thread
        return wholesale or not self.calls.isdisjoint(state.writers)


def footprint_of(target: object, *, process_wide: bool) -> Footprint:
    """The footprint of calling `target`, which may be any callable."""
    owner = getattr(target, "__self__", None)
    if isinstance(owner, torch.nn.Module) and target == owner.forward:
        target = owner
    if not isinstance(target, torch.nn.Module):
        return Footprint(any_per_thread=True, any_process_wide=process_wide)
    reader = _Reader()
    reader.read_module(target)
    found = Footprint(frozenset(reader.calls), reader.opaque, process_wide)
    # Only a graph is taken at its word. Any other module is code like any other.
    return found if inert_calls.graph_of(target) else replace(found, any_per_thread=True)


class _Reader:
    """Gathers the calls of a module, and of every graph under it."""

    def __init__(self) -> None:
        self.calls: set[object] = set()
        self.opaque = False
        self._seen: set[int] = set()

    def read_module(self, module: torch.nn.Module) -> None:
        if id(module) in self._seen:
            return
        self._seen.add(id(module))
        if any(True for _ in inert_calls.foreign_hooks(module)):
            self.opaque = True
        if (graph := inert_calls.graph_of(module)) is not None:
            for node in graph.nodes:
                self._read_node(module, node)
            return
        if not inert_calls.is_stock_layer(module):
            self.opaque = True
        for child in module.children():
            self.read_module(child)

    def _read_node(self, root: torch.nn.Module, node: torch.fx.Node) -> None:
        if node.op == "call_function":
            self._read_call(node.target)
        elif node.op == "call_method":
            self.opaque |= not inert_calls.is_inert_method(node)
        elif node.op in ("call_module", "get_attr"):
            value = _attribute(root, str(node.target))
            if isinstance(value, torch.nn.Module):
                self.read_module(value)
            elif node.op == "call_module" or callable(value):
                self.opaque = True
        if node.op.startswith("call_"):
            self.opaque |= any(map(callable, _constants(node)))
            self.opaque |= _runs_an_unseen_function(node)

    def _read_call(self, target: Any) -> None:
        name = inert_calls.torch_name(target)
        if name is not None:
            self.calls.add(name)
        if type(target).__hash__ is not None:
            self.calls.add(target)
        if packet := getattr(target, "overloadpacket", None):
            self.calls.add(packet)
        if name not in _KNOWN_WRITERS and not inert_calls.is_inert_function(target):
            self.opaque = True


def _attribute(root: object, path: str) -> object:
    for name in path.split("."):
        root = getattr(root, name, None)
    return root


def _constants(node: torch.fx.Node) -> Iterator[object]:
    leaves: list[object] = []
    torch.fx.node.map_aggregate((node.args, node.kwargs), leaves.append)
    return (leaf for leaf in leaves if not isinstance(leaf, torch.fx.Node))


def _runs_an_unseen_function(node: torch.fx.Node) -> bool:
    """Whether a higher-order operator gets its body from somewhere other than the module."""
    return inert_calls.is_higher_order(node.target) and not any(
        source.op == "get_attr" for source in node.all_input_nodes
    )
