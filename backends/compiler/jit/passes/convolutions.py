"""Gives convolutions the operands that cuDNN is quickest on."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph

from truefold.backends.compiler.graph.space_to_depth import space_to_depth
from truefold.backends.compiler.jit.passes import editing
from truefold.compat.torch_internals.graphs import export

_PARAMETERS = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")


def prepare_operands(graph: Graph) -> None:
    """It works on Dynamo's graph, so that autograd derives the backward pass of each new form."""
    for node in graph.find_nodes(op="call_function", target=F.conv2d):
        if node.meta["example_value"].dim() == 4 and editing.gives_plain_tensor(node):
            given: dict[str, Any] = dict(zip(_PARAMETERS, node.args, strict=False)) | node.kwargs
            last = export.size_key(node.meta["example_value"].stride(1)) == 1
            node.target, node.args, node.kwargs = convolution, (last,), given


def convolution(
    channels_last: bool, input: Tensor, weight: Tensor, bias: Tensor | None = None, **options: Any
) -> Tensor:
    """`conv2d`. cuDNN adds a bias in a pass of its own, so that is left to the next kernel."""
    layout = torch.channels_last if channels_last else torch.contiguous_format
    if folded := space_to_depth(input, weight, **options):
        input, weight, options = folded[0].contiguous(memory_format=layout), folded[1], {}
    result = F.conv2d(input, weight, **options)
    return result if bias is None else result + bias.to(result.dtype)[:, None, None]
