"""A mode that records operations on symbolic numbers as a torch.fx graph."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import torch.fx

from truefold.symshape.dispatch import SymDispatchMode
from truefold.symshape.node import SymNode
from truefold.symshape.wrappers import Number, Symbolic


class FxRecorder(SymDispatchMode):
    """Records what is computed from `inputs` while it is active.

    The graph follows the branches that were taken, so it is right wherever their guards hold.

    >>> from truefold.symshape import ShapeEnv
    >>> n = ShapeEnv().symbol("n", hint=7)
    >>> with FxRecorder(n) as recorder:
    ...     blocks = (n + 127) // 128
    >>> recorder.graph_module(blocks)(1000)
    8

    Attributes:
        graph: A placeholder for each input and a call for each operation, with no output.
    """

    def __init__(self, *inputs: Symbolic) -> None:
        self.graph = torch.fx.Graph()
        self._recorded: dict[SymNode, torch.fx.Node] = {}
        for index, value in enumerate(inputs):
            if not isinstance(value, Symbolic):
                raise TypeError(f"input {index} must be symbolic, not {type(value).__name__}")
            # fx writes this name into Python source, so only a harmless one may be kept.
            label = str(value) if re.fullmatch(r"[a-z][a-z0-9_]*", str(value)) else "input"
            self._recorded.setdefault(value.node, self.graph.placeholder(f"{label}_{index}"))

    def __sym_dispatch__(
        self,
        func: Callable[..., Any],
        types: tuple[type, ...],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        operands = self._operand(args)
        result = func(*args, **kwargs)
        if isinstance(result, Symbolic):
            call = self.graph.call_function(func, operands, kwargs)
            call.meta["val"] = result
            self._recorded[result.node] = call
        return result

    def _operand(self, value: Any) -> Any:
        if isinstance(value, (tuple, list)):
            return tuple(map(self._operand, value))
        if not isinstance(value, Symbolic):
            return value
        if value.node not in self._recorded:
            raise ValueError(f"{value} is neither an input of this recorder nor computed under it")
        return self._recorded[value.node]

    def graph_module(self, output: Number | tuple[Any, ...] | list[Any]) -> torch.fx.GraphModule:
        """A module that takes the inputs, plain or symbolic, and returns `output`."""
        graph = torch.fx.Graph()
        copies: dict[torch.fx.Node, torch.fx.Node] = {}
        graph.graph_copy(self.graph, copies)
        graph.output(torch.fx.map_arg(self._operand(output), copies.__getitem__))
        return torch.fx.GraphModule(torch.nn.Module(), graph)
