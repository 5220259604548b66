"""What is known of the things that an FX graph calls: which of them change no ambient state."""

from __future__ import annotations

import builtins
import types
from collections.abc import Iterator
from typing import Any

import torch
import torch.fx

_ops: Any = torch._ops

_INERT_NAMESPACES = frozenset(
    {"aten", "prims", "profiler", "quantized", "quantized_decomposed", "_c10d_functional"}
)

_INERT_MODULES = frozenset(
    {
        "_operator",
        "math",
        "torch._C._fft",
        "torch._C._linalg",
        "torch._C._nn",
        "torch._C._special",
        "torch.functional",
        "torch.nn.functional",
    }
)

_INERT_BUILTINS = frozenset(
    getattr(builtins, name)
    for name in "abs bool divmod float getattr int len max min pow round slice tuple".split()  # noqa: SIM905
)

_INERT_TORCH_FUNCTIONS = frozenset(
    """
    _add_batch_dim _remove_batch_dim _wrap_for_grad _unwrap_for_grad _set_tensor_requires_grad
    _wrap_functional_tensor _unwrap_functional_tensor _make_dual _unpack_dual make_dual unpack_dual
    lazy_load_decompositions _maybe_load_decompositions _backend_from_string _log_api_usage_once
    _assert _check sym_float sym_int sym_ite sym_max sym_min sym_not sym_sum
    """.split()  # noqa: SIM905
)

# Higher-order operators that do no more than run their subgraphs.
_CONTROL_FLOW = frozenset(
    {"associative_scan", "cond", "invoke_subgraph", "map_impl", "scan", "while_loop", "wrap"}
)

# These run code of the caller's, which the graph does not show.
_CALLING_METHODS = frozenset({"apply_", "backward", "map_", "map2_"})


def is_higher_order(target: object) -> bool:
    """Whether `target` is an operator that takes subgraphs."""
    return isinstance(target, getattr(_ops, "HigherOrderOperator", ()))


def _module_of(target: object) -> str:
    return str(getattr(target, "__module__", None) or "")


def torch_name(target: object) -> str | None:
    """The bare name of one of torch's functions, and None for anyone else's.

    The module is left out because the functions that graphs call move between releases.
    """
    if isinstance(target, _ops.OpOverload | _ops.OpOverloadPacket):
        return None
    if _module_of(target).partition(".")[0] == "torch":
        return getattr(target, "__name__", None)
    return None


def is_inert_function(target: Any) -> bool:
    """Whether calling `target` is known to change no state, subgraphs apart."""
    if isinstance(target, _ops.OpOverload):
        target = target.overloadpacket
    if isinstance(target, _ops.OpOverloadPacket):
        return target._qualified_op_name.partition("::")[0] in _INERT_NAMESPACES
    name = torch_name(target)
    if is_higher_order(target):
        return name in _CONTROL_FLOW
    if not isinstance(target, types.FunctionType | types.BuiltinFunctionType | type):
        return False
    return (
        target in _INERT_BUILTINS
        or (_module_of(target) in _INERT_MODULES and target.__name__ != "call")
        or name in _INERT_TORCH_FUNCTIONS
        or getattr(torch._C._VariableFunctions, target.__name__, None) is target
    )


def is_inert_method(node: torch.fx.Node) -> bool:
    """Whether a `call_method` node is a tensor's method that runs no code of the caller's."""
    receiver = node.args[0]
    if not isinstance(receiver, torch.fx.Node):
        return False
    example = receiver.meta.get("example_value", receiver.meta.get("val"))
    return (
        (example is None or isinstance(example, torch.Tensor))
        and hasattr(torch.Tensor, str(node.target))
        and node.target not in _CALLING_METHODS
    )


def graph_of(module: torch.nn.Module) -> torch.fx.Graph | None:
    """The graph that is the whole of the module's `forward`, if there is one."""
    if "forward" in vars(module):
        return None
    interpreted = _module_of(type(module)) == "torch.export.unflatten"
    if isinstance(module, torch.fx.GraphModule) or interpreted:
        graph = getattr(module, "graph", None)
        return graph if isinstance(graph, torch.fx.Graph) else None
    return None


def is_stock_layer(module: torch.nn.Module) -> bool:
    """Whether the module is torch's own, and calls only its children and inert functions."""
    home = _module_of(type(module))
    if home == "torch.export._unlift":
        return type(module).__name__ == "GuardsFn"  # An exported program's input checks.
    return home.startswith("torch.nn.modules.") and all(
        is_inert_function(value) for value in vars(module).values() if callable(value)
    )


def foreign_hooks(module: torch.nn.Module) -> Iterator[object]:
    """The hooks that run when the module is called, apart from torch.export's own."""
    everywhere = torch.nn.modules.module
    for hooks in (
        module._forward_pre_hooks,
        module._forward_hooks,
        everywhere._global_forward_pre_hooks,
        everywhere._global_forward_hooks,
    ):
        yield from (hook for hook in hooks.values() if _module_of(hook) != "torch.export._unlift")


def revision(module: torch.nn.Module) -> tuple[object, ...]:
    """A cheap value that changes when the module is recompiled or gains a hook."""
    return type(module).forward, *module._forward_pre_hooks, *module._forward_hooks
