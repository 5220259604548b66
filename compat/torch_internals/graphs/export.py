"""What lowering reads of an exported program and of the operators in its graph."""

from __future__ import annotations

import contextlib
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.utils import _pytree as pytree

from truefold.compat import versions

ExportedProgram = Any
TreeSpec = Any

# Their schemas show no alias, yet the result shares the argument's memory.
_UNMARKED_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "lift")
# Composites are free to return an argument itself. These never do.
_FRESH_COMPOSITES = frozenset(
    """
    _native_batch_norm_legit_no_training adaptive_avg_pool2d batch_norm conv1d conv2d conv3d
    group_norm layer_norm linear log_softmax matmul max_pool2d rms_norm
    scaled_dot_product_attention softmax
    """.split()  # noqa: SIM905
)
# They update running statistics, which their schemas do not show, when this flag is set.
_UNMARKED_WRITERS = {
    "_batch_norm_impl_index": "training",
    "batch_norm": "training",
    "cudnn_batch_norm": "training",
    "instance_norm": "use_input_stats",
    "native_batch_norm": "training",
    "rrelu": "training",
}


def require_export() -> None:
    """Raises unless this torch's exported programs can be lowered."""
    versions.require_torch("2.9", "lowering a model")


def is_operator(target: object) -> bool:
    """Whether a node's target is one overload of a dispatcher operator."""
    return isinstance(target, torch._ops.OpOverload)


def higher_order_name(target: object) -> str | None:
    """The name of an operator that takes subgraphs, such as "cond"; None for anything else."""
    return target.name() if isinstance(target, torch._ops.HigherOrderOperator) else None


def base_name(target: object) -> str | None:
    """ "add" for `aten.add.Tensor`; None for anything but an ATen operator."""
    if isinstance(target, torch._ops.OpOverload) and target.namespace == "aten":
        return target._opname
    return None


def named_arguments(node: torch.fx.Node) -> dict[str, Any]:
    """Each argument of an operator's call, by its name in the schema, defaults included."""
    schema = node.target._schema  # type: ignore[union-attr]
    values = {a.name: a.default_value for a in schema.arguments if a.has_default_value()}
    values |= dict(zip((a.name for a in schema.arguments), node.args, strict=False)) | node.kwargs
    return {a.name: values.get(a.name) for a in schema.arguments}


def by_position(node: torch.fx.Node) -> tuple[list[Any], dict[str, Any]]:
    """A call's arguments, with only those that must be keywords left as keywords."""
    schema = node.target._schema  # type: ignore[union-attr]
    names = [a.name for a in schema.arguments if not a.kwarg_only]
    given = max([len(node.args), *(names.index(k) + 1 for k in node.kwargs if k in names)])
    values = named_arguments(node)
    keywords = {key: value for key, value in node.kwargs.items() if key not in names}
    return [values[name] for name in names[:given]], keywords


def writes_arguments(node: torch.fx.Node) -> bool:
    """Whether the call changes a tensor that it is given."""
    if not isinstance(node.target, torch._ops.OpOverload):
        return False
    if flag := _UNMARKED_WRITERS.get(base_name(node.target) or ""):
        values = named_arguments(node)
        return bool(values[flag]) and values.get("running_mean", True) is not None
    return bool(node.target._schema.is_mutable)


def returns_fresh_memory(target: object) -> bool:
    """Whether the results of `target` are sure to share no memory with its arguments."""
    if not isinstance(target, torch._ops.OpOverload) or base_name(target) in _UNMARKED_VIEWS:
        return False
    if any(result.alias_info for result in target._schema.returns):
        return False
    composite = target.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
    return not composite or base_name(target) in _FRESH_COMPOSITES


def returns_view(target: object) -> bool:
    """Whether the schema of `target` says that its result may share an argument's memory."""
    returns = target._schema.returns if isinstance(target, torch._ops.OpOverload) else ()
    return any(result.alias_info for result in returns)


def returns_several(target: Any) -> bool:
    """Whether an operator gives a tuple or a list, from which `getitem` picks."""
    returns = target._schema.returns
    return len(returns) != 1 or isinstance(returns[0].type, torch.ListType)


def is_random(target: object) -> bool:
    """Whether `target` may draw random numbers."""
    return torch.Tag.nondeterministic_seeded in getattr(target, "tags", ())


def functionalize(program: ExportedProgram, decompositions: Mapping[Any, Any]) -> ExportedProgram:
    """`program` with no in-place operation. Beyond `decompositions`, all stays that can."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # About torch's own use of its pytrees.
        return program.run_decompositions(dict(decompositions))


def user_inputs(program: ExportedProgram) -> list[Any]:
    """The example value of each flattened input: a fake tensor, a SymInt or a constant."""
    specs = program.graph_signature.input_specs
    placeholders = program.graph.find_nodes(op="placeholder")
    return [
        getattr(spec.arg, "value", node.meta.get("val"))
        for spec, node in zip(specs, placeholders, strict=True)
        if spec.kind.name == "USER_INPUT"
    ]


def argument_names(program: ExportedProgram) -> list[str] | None:
    """The names of the arguments that it was exported with, the positional ones first."""
    signature = program.module_call_graph[0].signature
    return getattr(signature, "forward_arg_names", None)


def children(spec: TreeSpec) -> list[TreeSpec] | None:
    """The parts of a container's spec; None for a leaf."""
    if spec.is_leaf():
        return None
    return list(spec.children() if hasattr(spec, "children") else spec.children_specs)


def container(spec: TreeSpec) -> tuple[type, Sequence[Any] | None]:
    """A container's class, and the keys or fields of its parts if it names them."""
    context, count = spec.context, spec.num_children
    if isinstance(context, type) and hasattr(context, "_fields"):
        return context, context._fields
    if hasattr(spec.type, "__match_args__") and issubclass(spec.type, tuple):
        return spec.type, spec.type.__match_args__
    if getattr(spec.type, "__name__", "") == "defaultdict":
        return dict, context[1]
    if isinstance(context, list) and context and isinstance(context[0], list):
        context = context[0]  # A dataclass: the fields that are set, then those that are None.
    return spec.type, context if isinstance(context, list) and len(context) == count else None


def extra_guards(program: ExportedProgram) -> list[str]:
    """Conditions on the inputs beyond their sizes' ranges, as Python expressions over `L`."""
    return list(program._guards_code)


def guard_scopes(program: ExportedProgram, leaves: Sequence[Any]) -> Mapping[str, Any]:
    """The `L` of those expressions, with `leaves` in place of the flattened inputs.

    Its containers are dicts, by key, index or field.
    """
    remaining = iter(leaves)

    def nest(spec: TreeSpec) -> Any:
        if (parts := children(spec)) is None:
            return next(remaining)
        values = [nest(part) for part in parts]
        return dict(enumerate(values)) | dict(zip(container(spec)[1] or (), values, strict=False))

    positional, keywords = nest(program.call_spec.in_spec).values()
    scope: dict[str, Any] = {"flat_args": dict(enumerate(leaves)), "args": positional}
    scope |= dict(zip(argument_names(program) or (), positional.values(), strict=False))
    scope |= {key: value for key, value in keywords.items() if isinstance(key, str)}
    for name, value in list(scope.items()):
        # Export names the items of `*rest` "rest_0", and its guards say `L['rest'][0]`.
        if (starred := re.fullmatch(r"(.+)_(\d+)", name)) and isinstance(
            items := scope.setdefault(starred[1], {}), dict
        ):
            items.setdefault(int(starred[2]), value)
    return scope | {"kwargs": scope.get("kwargs", keywords)}


def leaves(value: Any) -> list[Any]:
    """The leaves of a node's value, which may be a tuple or a list."""
    return list(pytree.tree_leaves(value))


def size_key(size: Any) -> object:
    """Something that is equal for two of torch's sizes that always are. It adds no guard."""
    return size if isinstance(size, int | float) else size.node.expr


def shape_key(node: torch.fx.Node) -> tuple[object, ...]:
    """The `size_key` of each size of the node's example."""
    return tuple(map(size_key, node.meta["val"].shape))


def example(like: Any, sizes: Sequence[Any], dtype: torch.dtype | None = None) -> torch.Tensor:
    """A contiguous fake tensor for a new node's `meta["val"]`, made with no new guard."""
    env = like.fake_mode.shape_env
    with like.fake_mode, env.suppress_guards() if env else contextlib.nullcontext():
        return torch.empty(list(sizes), dtype=dtype or like.dtype, device=like.device)


def example_result(target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """What a call gives on example values, at least one of them fake, with no new guard."""
    given = leaves((args, kwargs))
    mode = next(x.fake_mode for x in given if hasattr(x, "fake_mode"))
    args, kwargs = pytree.tree_map_only(
        torch.Tensor,
        lambda x: x if hasattr(x, "fake_mode") else mode.from_tensor(x),
        (args, kwargs),
    )
    guards = mode.shape_env.suppress_guards() if mode.shape_env else contextlib.nullcontext()
    with mode, guards, torch.no_grad(), enable_python_dispatcher():
        return target(*args, **kwargs)


def dimension_names(sizes: Sequence[Any]) -> dict[str, str]:
    """For the symbols among `sizes`, the names of the user's `Dim`s, where torch kept them."""
    names: dict[str, str] = {}
    for size in sizes:
        if not isinstance(size, torch.SymInt):
            continue
        env = size.node.shape_env
        for symbol in size.node.expr.free_symbols:
            for source in env.var_to_sources.get(symbol, ()):
                text = source.name() if callable(source.name) else source.name
                name = env.source_name_to_debug_name.get(text, getattr(source, "source_name", ""))
                if name.isidentifier():
                    names.setdefault(str(symbol), name)
    return names
