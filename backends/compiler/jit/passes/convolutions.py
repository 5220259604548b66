"""Cheaper forms of a convolutional network's calls."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph

from truefold.backends.compiler.jit.passes import editing
from truefold.compat.torch_internals.graphs import export

aten = torch.ops.aten

_PARAMETERS = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
# cuDNN's tensor core kernels take channels in multiples of this.
_CHANNELS = 8


def prepare_operands(graph: Graph) -> None:
    """It works on Dynamo's graph, so that autograd derives the backward pass of each new form."""
    for node in graph.find_nodes(op="call_function", target=F.conv2d):
        if node.meta["example_value"].dim() == 4:
            given: dict[str, Any] = dict(zip(_PARAMETERS, node.args, strict=False)) | node.kwargs
            last = export.size_key(node.meta["example_value"].stride(1)) == 1
            node.target, node.args, node.kwargs = convolution, (last,), given


def convolution(
    channels_last: bool, input: Tensor, weight: Tensor, bias: Tensor | None = None, **options: Any
) -> Tensor:
    """`conv2d`. cuDNN adds a bias in a pass of its own, so that is left to the next kernel."""
    layout = torch.channels_last if channels_last else torch.contiguous_format
    if _takes_patches(weight, **options):
        input = _patches_as_channels(input, *weight.shape[2:]).contiguous(memory_format=layout)
        weight, options = weight.reshape(len(weight), -1, 1, 1), {}
    result = F.conv2d(input, weight, **options)
    return result if bias is None else result + bias.to(result.dtype)[:, None, None]


def _takes_patches(
    weight: Tensor, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> bool:
    """Whether it embeds disjoint patches of an image, whose few channels starve tensor cores."""
    channels, *patch = map(export.size_key, weight.shape[1:])
    given = [_pair(each) for each in (stride, padding, dilation, groups)]
    return given == [patch, [0, 0], [1, 1], [1, 1]] and channels in range(1, _CHANNELS)


def _patches_as_channels(x: Tensor, tall: int, wide: int) -> Tensor:
    rows, columns = x.shape[2] // tall, x.shape[3] // wide
    patches = (
        x[..., : rows * tall, : columns * wide].unflatten(3, (-1, wide)).unflatten(2, (-1, tall))
    )
    return patches.permute(0, 1, 3, 5, 2, 4).flatten(1, 3)


def _pair(value: Any) -> list[Any]:
    pair = (value[0], value[-1]) if isinstance(value, list | tuple) else (value, value)
    return [export.size_key(each) if isinstance(each, torch.SymInt) else each for each in pair]


def save_narrow_indices(graph: Graph) -> None:
    """Offers max pooling's indices for saving in 16 or 32 bits. In 64 they outweigh its result."""
    for node in editing.calls(graph, aten.max_pool2d_with_indices_backward.default):
        given = export.named_arguments(node)
        indices, (height, width) = given["indices"], given["self"].meta["val"].shape[-2:]
        if isinstance(places := height * width, int) and places < 1 << 31:
            dtype = torch.int16 if places < 1 << 15 else torch.int32
            narrow = editing.insert(indices.next, aten._to_copy.default, indices, dtype=dtype)
            wide = editing.insert(node, aten._to_copy.default, narrow, dtype=torch.int64)
            node.replace_input_with(indices, wide)
