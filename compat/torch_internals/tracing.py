"""Runs a function on stand-ins for tensors, and hands over each ATen operation that it makes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from truefold.compat.torch_internals.pytree import flatten, tree_map
from truefold.compat.versions import torch_at_least

unobserved: Callable[[], Any] = torch._C.DisableTorchFunctionSubclass

# At a bound, `clamp` has half its gradient if that is a tensor, and else none. It once had all.
CLAMP_SHARES_TIES = torch_at_least("2.14")

_CPP_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def operator_name(operator: Any) -> str:
    """ "sum" for `aten.sum.dim_IntList`. An operator outside ATen keeps its namespace."""
    return str(operator._schema.name.removeprefix("aten::"))


def is_view(operator: Any) -> bool:
    returned = [result.alias_info for result in operator._schema.returns]
    return any(alias is not None and not alias.is_write for alias in returned)


def is_mutating(operator: Any) -> bool:
    return bool(operator._schema.is_mutable)


def named_arguments(
    operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """Every argument of the call, defaults included, in the order of the operator's schema."""
    return {
        each.name: args[number] if number < len(args) else kwargs.get(each.name, each.default_value)
        for number, each in enumerate(operator._schema.arguments)
    }


def call_by_name(operator: Any, named: Mapping[str, Any]) -> Any:
    """The inverse of `named_arguments`. An older torch takes no keyword called `self`."""
    arguments = operator._schema.arguments
    keywords = {each.name: named[each.name] for each in arguments if each.kwarg_only}
    return operator(*(named[each.name] for each in arguments if not each.kwarg_only), **keywords)


def decomposition_of(operator: Any) -> Callable[..., Any]:
    """torch's definition of `operator`, in simpler ones."""
    from torch._decomp import decomposition_table

    return decomposition_table[operator]


class StandIn(torch.Tensor):
    """Has no memory, but claims a device, so that autocast treats it as a tensor there."""

    meta: torch.Tensor
    # Told the name of each function that takes it, such as "register_hook" or "data.__set__".
    observe: Callable[[str], None]

    @staticmethod
    def __new__(
        cls, meta: torch.Tensor, device: torch.device, observe: Callable[[str], None]
    ) -> StandIn:
        self = torch.Tensor._make_wrapper_subclass(
            cls, meta.shape, meta.stride(), meta.storage_offset(), dtype=meta.dtype, device=device
        )
        self.meta, self.observe = meta, observe
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"StandIn({self.meta})"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__"):
            name = f"{getattr(func.__self__, '__name__', '')}.{name}"
        first = next((each for each in flatten(args)[0] if isinstance(each, StandIn)), None)
        if first is not None:
            first.observe(name)
        with unobserved():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise RuntimeError("a tensor from inside a traced function was used after the trace")


class Recorder(TorchDispatchMode):
    """While it is on, operations compute only their results' sizes and types.

    `accepts(operator)` says whether to take an operator whole; if not, and it is made of
    others, those are recorded. `record(operator, args, kwargs, run)` returns the operator's
    results, of which `run()` gives the meta tensors.
    """

    def __init__(self, accepts: Callable[[Any], bool], record: Callable[..., Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._accepts, self._record = accepts, record

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first operation imports Dynamo.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        composite = torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), _CPP_COMPOSITE)
        if composite and not self._accepts(func):
            with self:
                return func.decompose(*args, **kwargs)

        with unobserved():
            return self._record(func, args, kwargs, lambda: on_meta(func, args, kwargs))


def on_meta(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The results of a call, as meta tensors."""
    meta_args, meta_kwargs = tree_map(_as_meta, (tuple(args), dict(kwargs)))
    if "device" in named_arguments(operator, args, kwargs):
        meta_kwargs["device"] = "meta"
    return operator(*meta_args, **meta_kwargs)


def _as_meta(value: Any) -> Any:
    if isinstance(value, StandIn):
        return value.meta
    return value.to("meta") if isinstance(value, torch.Tensor) else value


def custom_function_of(node: Any) -> str | None:
    """The name of the `autograd.Function` that made a node of autograd's graph, if one did."""
    made_by = getattr(node, "_forward_cls", None)
    return None if made_by is None else str(made_by.__name__)
