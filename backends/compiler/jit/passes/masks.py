"""Spares attention's kernels a mask that a flag can replace."""

from __future__ import annotations

from collections.abc import Hashable

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from truefold.backends.compiler.graph.building import ancestors
from truefold.backends.compiler.jit.passes import editing
from truefold.backends.compiler.jit.passes.attention import unexpanded
from truefold.compat.torch_internals.calls import aten_calls
from truefold.compat.torch_internals.graphs import aot_autograd, export

aten = torch.ops.aten

_KERNELS = ("cudnn_attention", "efficient_attention", "flash_attention_for_cpu")
_FORWARD = [getattr(aten, f"_scaled_dot_product_{name}").default for name in _KERNELS]
_BACKWARD = [getattr(aten, f"_scaled_dot_product_{name}_backward").default for name in _KERNELS]
# torch turns a bool mask into zeros and -inf, or for some versions of cuDNN, into zeros and this.
_HIDDEN = -65504.0
_NEEDED, _EMPTY, _CAUSAL = range(3)
_KIND_OPTIONS = {"dtype": torch.int64, "device": torch.device("cpu")}
_REMEMBERED_SIZES = 4096


class MaskKind:
    """Looks at a mask's values, and says on the CPU whether a flag can stand in for it.

    Args:
        remembers: The mask depends only on the sizes that it is given, so it looks once at each.
    """

    __name__ = "mask_kind"

    def __init__(self, remembers: bool) -> None:
        self._seen: dict[Hashable, Tensor] | None = {} if remembers else None

    def __call__(self, bias: Tensor, queries: int, keys: int, *sizes: int) -> Tensor:
        seen, key = {} if self._seen is None else self._seen, (queries, keys, *sizes)
        if key not in seen:
            if bias.is_cuda and torch.cuda.is_current_stream_capturing():
                return torch.tensor(_NEEDED, device="cpu")  # A CUDA graph serves any values.
            if len(seen) >= _REMEMBERED_SIZES:
                seen.clear()
            with torch.inference_mode(False):
                seen[key] = torch.tensor(_kind(bias, queries, keys), device="cpu")
        return seen[key]


def _kind(bias: Tensor, queries: int, keys: int) -> int:
    bias = unexpanded(bias.detach())
    visible = bias == 0
    if queries != keys or bias.shape[-2:] != (queries, keys):
        return _EMPTY if visible.all() else _NEEDED
    past = torch.ones(queries, keys, dtype=torch.bool, device=bias.device).tril_()
    causal = torch.where(past, visible, bias <= _HIDDEN)
    is_empty, is_causal = torch.stack([visible.all(), causal.all()]).tolist()
    return _EMPTY if is_empty else _CAUSAL if is_causal else _NEEDED


def mask_if_needed(bias: Tensor, kind: Tensor) -> Tensor | None:
    return bias if kind.item() == _NEEDED else None


def is_causal(kind: Tensor) -> bool:
    return bool(kind.item() == _CAUSAL)


def drop_masks(module: GraphModule) -> list[str]:
    """Replaces each bool mask that is causal, or hides nothing, with a flag.

    The values decide: now if they are constant, else in each call. It returns what it did.
    """
    users: dict[Node, list[Node]] = {}
    for node in editing.calls(module.graph, *_FORWARD, *_BACKWARD):
        if (bias := export.named_arguments(node)[_mask_name(node)]) and _was_bool(bias):
            users.setdefault(bias, []).append(node)
    notes = (_drop_mask(module, bias, nodes) for bias, nodes in users.items())
    return list(dict.fromkeys(filter(None, notes)))


def _drop_mask(module: GraphModule, bias: Node, nodes: list[Node]) -> str | None:
    arguments = [export.named_arguments(node) for node in nodes]
    lengths = [[a[name].meta["val"].shape[-2] for name in ("query", "key")] for a in arguments]
    alike = len({tuple(map(export.size_key, pair)) for pair in lengths}) == 1
    if not alike or nodes[0].target not in _FORWARD or any(a["is_causal"] for a in arguments):
        return None
    sources = sorted(ancestors([bias]))
    inputs = [node for node in sources if node.op == "placeholder"]
    from_sizes = all(map(_is_repeatable, sources))
    if from_sizes and not inputs and all(isinstance(n, int) for n in lengths[0]):
        with aot_autograd.outside_tracing(), aten_calls.no_autocast():
            kind = _kind(_evaluate(module, sources), *lengths[0])
        for node in nodes * (kind != _NEEDED):
            _set_mask(node, None, kind == _CAUSAL)
        return (None, "an empty mask is dropped", "a causal mask is dropped")[kind]
    # Looking makes the host wait for the GPU, which one layer's attention would not repay.
    shared = sum(node.target in _FORWARD for node in nodes) > 1
    if not (from_sizes or shared) or aot_autograd.has_memory_budget():
        return None
    first = nodes[0]
    sizes = [editing.insert(first, aten.sym_size.int, arguments[0][n], 2) for n in ("query", "key")]
    example = aot_autograd.evaluate(aten.new_empty.default, (bias, ()), _KIND_OPTIONS)
    flag = editing.insert_as(
        first, example, MaskKind(from_sizes), bias, *sizes, *inputs * from_sizes
    )
    for node in (flag, *sizes):
        node.meta = {"val": node.meta["val"]}  # A checkpointed region does not look again.
    for node in nodes:
        mask = editing.insert_as(node, None, mask_if_needed, bias, flag)
        _set_mask(node, mask, editing.insert_as(node, None, is_causal, flag))
    when = "at each new size" if from_sizes else "in each call"
    return f"a mask is checked {when}, and dropped if it is causal or empty"


def _mask_name(node: Node) -> str:
    return "attn_mask" if "cpu" in str(node.target) else "attn_bias"


def _set_mask(node: Node, mask: Node | None, causal: Node | bool) -> None:
    order = list(export.named_arguments(node))
    for name, value in ((_mask_name(node), mask), ("is_causal", causal)):
        if order.index(name) < len(node.args):
            node.update_arg(order.index(name), value)
        else:
            node.update_kwarg(name, value)


def _was_bool(bias: Node) -> bool:
    """Whether it is a choice between two numbers. Any other bias is not worth a look."""
    while editing.is_view(bias) or bias.target in (
        aten.constant_pad_nd.default,
        aten.clone.default,
    ):
        bias = bias.all_input_nodes[0]
    choices = bias.all_input_nodes[1:]
    return bias.target is aten.where.self and all(
        each.target is aten.scalar_tensor.default for each in choices
    )


def _is_repeatable(node: Node) -> bool:
    if node.op == "placeholder":
        return isinstance(node.meta.get("val"), torch.SymInt)
    if node.op == "get_attr" or getattr(node.target, "__module__", "") == "_operator":
        return True
    name = export.base_name(node.target)
    return name is not None and "empty" not in name and not export.is_random(node.target)


def _evaluate(module: GraphModule, nodes: list[Node]) -> Tensor:
    interpreter = torch.fx.Interpreter(module, garbage_collect_values=False)
    for node in nodes:
        interpreter.env[node] = interpreter.run_node(node)
    return interpreter.env[nodes[-1]]  # type: ignore[no-any-return]
