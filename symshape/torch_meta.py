"""The way into torch: our symbols as `torch.SymInt`s, and real modules run on them."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from truefold.compat import versions
from truefold.compat.torch_internals.graphs import symbolic_node
from truefold.symshape import functions, shapes
from truefold.symshape.errors import GuardError
from truefold.symshape.wrappers import IntLike, Symbolic


class _Numbers:
    """symshape, as `symbolic_node.Numbers` asks for it."""

    known_true = staticmethod(functions.known_true)
    sym_min = staticmethod(functions.sym_min)
    sym_max = staticmethod(functions.sym_max)
    sym_not = staticmethod(functions.sym_not)
    sym_int = staticmethod(functions.sym_int)
    sym_float = staticmethod(functions.sym_float)
    sym_sqrt = staticmethod(functions.sym_sqrt)
    is_contiguous = staticmethod(shapes.is_contiguous)

    def kind(self, value: Any) -> type:
        return value.node.expr.kind if isinstance(value, Symbolic) else type(value)

    def hint(self, value: Any) -> Any:
        return value.node.hint if isinstance(value, Symbolic) else value

    def constant(self, value: Any) -> Any:
        return None if isinstance(value, Symbolic) else value

    def expect(self, condition: Any) -> bool:
        if self.hint(condition) is not None:
            return bool(condition)
        try:
            condition.node.env.require(condition)
        except GuardError:
            return False
        return True


_NUMBERS = _Numbers()


def _map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _map_leaves(function, item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        items = [_map_leaves(function, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return function(value)


def to_torch(value: Any) -> Any:
    """Our symbolic number as torch's. Tuples, lists and dicts are converted item by item.

    What torch computes with it stays in its `ShapeEnv`, and so do the guards that torch needs.
    Needs torch 2.1: before that, torch accepts no nodes but its own.

    >>> from truefold.symshape import ShapeEnv
    >>> n = ShapeEnv().symbol("n", hint=7)
    >>> from_torch(torch.empty(to_torch((n, 4)), device="meta").numel())
    4*n
    """
    versions.require_torch("2.1", "torch_bridge.to_torch")
    return _map_leaves(
        lambda leaf: symbolic_node.wrap(leaf, _NUMBERS) if isinstance(leaf, Symbolic) else leaf,
        value,
    )


def from_torch(value: Any) -> Any:
    """The inverse of `to_torch`, for anything that torch computed from its results."""
    return _map_leaves(_from_torch, value)


def _from_torch(value: Any) -> Any:
    if not isinstance(value, (torch.SymInt, torch.SymFloat, torch.SymBool)):
        return value
    ours = symbolic_node.unwrap(value)
    if ours is None:
        raise ValueError(f"{value} did not come from to_torch; from_exported reads torch's own")
    return ours.node.env.simplify(ours) if isinstance(ours, Symbolic) else ours


def meta_tensor(
    shape: Sequence[IntLike],
    strides: Sequence[IntLike] | None = None,
    dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """A tensor with symbolic sizes and no data. It is contiguous unless `strides` are given.

    >>> from truefold.symshape import ShapeEnv
    >>> from_torch(meta_tensor((4, ShapeEnv().symbol("n", hint=7, min=1))).stride())
    (n, 1)
    """
    versions.require_torch("2.4", "torch_bridge.meta_tensor")
    steps = shapes.contiguous_strides(shape) if strides is None else strides
    return torch.empty_strided(to_torch(shape), to_torch(steps), dtype=dtype, device="meta")


def tracing() -> AbstractContextManager[Any]:
    """The context in which to run torch's operations on tensors with our sizes."""
    return symbolic_node.python_shape_rules()


def output_sizes(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Runs a module or a function on meta tensors, and returns the sizes of what it returns.

    A module's weights stay where they are, and its buffers are not changed. The guards that the
    run needs are added to the symbols' `ShapeEnv`.

    Returns:
        The output, with each tensor replaced by the tuple of its sizes, in our numbers.

    >>> from truefold.symshape import ShapeEnv
    >>> n = ShapeEnv().symbol("n", hint=7, min=2)
    >>> output_sizes(torch.nn.Linear(16, 4), meta_tensor((n, 16)))
    (n, 4)
    """
    versions.require_torch("2.4", "torch_bridge.output_sizes")
    args, kwargs = _map_leaves(_to_meta, to_torch((args, kwargs)))
    with torch.no_grad(), tracing(), _naming_reads_of_data():
        if isinstance(function, torch.nn.Module):
            state = itertools.chain(function.named_parameters(), function.named_buffers())
            on_meta = {name: _to_meta(tensor) for name, tensor in state}
            output = torch.func.functional_call(function, on_meta, args, kwargs)
        else:
            output = function(*args, **kwargs)
    return from_torch(_map_leaves(lambda x: x.shape if torch.is_tensor(x) else x, output))


@contextmanager
def _naming_reads_of_data() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        # Under its Python rules, torch reports `.item()` as a failed cast of a made-up value.
        if not re.match(r"Cannot cast .* to number", str(error)):
            raise
        raise RuntimeError(
            "the code reads a tensor's data, as `if tensor:` and `.item()` do, but a meta tensor "
            "has only sizes; the traceback above shows the line"
        ) from error


def _to_meta(value: Any) -> Any:
    return value.to("meta") if isinstance(value, torch.Tensor) and not value.is_meta else value
