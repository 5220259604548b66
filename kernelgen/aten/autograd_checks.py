"""What a traced function tells autograd, that its ATen calls do not show.

Grad mode and detaching reach the trace, and are honoured. Anything else makes the call torch's.
"""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from truefold.compat.torch_internals import tracing
from truefold.kernelgen.errors import NoKernel

_UNSEEN = {
    "registers a hook": "register_hook register_post_accumulate_grad_hook retain_grad",
    "differentiates": "backward grad grad.__get__ grad.__set__",
    "looks into autograd's graph": "grad_fn.__get__ is_leaf.__get__",
    "sets requires_grad": "requires_grad_ requires_grad.__set__",
    "assigns to .data": "data.__set__",
    "looks at a tensor's storage": "data_ptr storage storage_offset untyped_storage",
}
_REASONS = {name: reason for reason, names in _UNSEEN.items() for name in names.split()}


def observe(name: str) -> None:
    """Raises `NoKernel` if the tensor method of this name does what a kernel would leave out."""
    if name in _REASONS:
        raise NoKernel(f"the function {_REASONS[name]} ({name.partition('.')[0]})")


def inputs_reached(result: Tensor, inputs: Sequence[Tensor]) -> frozenset[int]:
    """The numbers of the `inputs` that autograd would give a gradient, if only of zeros.

    Raises:
        NoKernel: On the way lies a custom Function, or a leaf that the function has made.
    """
    numbers = {id(each): number for number, each in enumerate(inputs)}
    leaves = [result] if result.requires_grad and id(result) in numbers else []
    pending, seen = [result.grad_fn], set()
    while pending:
        if (node := pending.pop()) is None or node in seen:
            continue
        seen.add(node)
        if name := tracing.custom_function_of(node):
            raise NoKernel(f"the function calls the autograd.Function {name}")
        leaves += [node.variable] if hasattr(node, "variable") else []
        pending += [earlier for earlier, _ in node.next_functions]
    if any(id(leaf) not in numbers for leaf in leaves):
        raise NoKernel("the function makes a tensor that requires a gradient")
    return frozenset(numbers[id(leaf)] for leaf in leaves)
