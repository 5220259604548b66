"""Output shapes of common operations, on symbolic and plain sizes, as torch computes them.

What an operation needs of its inputs becomes a guard, with or without hints. Sizes that do not
fit raise `ShapeError`.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence

from truefold.symshape.errors import GuardError, ShapeError
from truefold.symshape.functions import known_true, sym_int, sym_max, sym_min
from truefold.symshape.wrappers import BoolLike, IntLike, SymBool, SymInt

__all__ = [
    "broadcast",
    "cat",
    "contiguous_strides",
    "conv",
    "conv_transpose",
    "is_contiguous",
    "matmul",
    "numel",
    "pool",
    "reshape",
    "slice",
]

Sizes = Sequence[IntLike]
Shape = tuple[IntLike, ...]


def _need(condition: BoolLike, message: str, *parts: object) -> None:
    if condition is True:
        return
    text = message.format(*parts)
    if not isinstance(condition, SymBool):
        raise ShapeError(text)
    try:
        condition.node.env.require(condition, text)
    except GuardError as error:
        raise ShapeError(str(error)) from None


def _ints(values: Sizes) -> Shape:
    return tuple([x if isinstance(x, SymInt) else operator.index(x) for x in values])


def _shape(sizes: Sizes) -> Shape:
    shape = _ints(sizes)
    for size in shape:
        _need(size >= 0, "the shape {} has a negative size", shape)
    return shape


def _dim(dim: int, rank: int) -> int:
    if not -rank <= dim < rank:
        raise ShapeError(f"dim is {dim}, but the shape has {rank} dimensions")
    return dim % rank


def numel(shape: Sizes) -> IntLike:
    """The number of elements.

    >>> numel((2, 3, 4))
    24
    """
    count: IntLike = math.prod(_shape(shape))
    return count


def broadcast(*shapes: Sizes) -> Shape:
    """The shape to which all of `shapes` broadcast.

    Where neither of two sizes has a hint, and either could be 1, that is `UndecidableError`.

    >>> broadcast((5, 1, 3), (4, 1), ())
    (5, 4, 3)
    """
    shapes = tuple(map(_shape, shapes))
    result: list[IntLike] = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for dim, size in enumerate(shape, len(result) - len(shape)):
            result[dim] = _broadcast_sizes(result[dim], size, shapes)
    return tuple(result)


def _broadcast_sizes(a: IntLike, b: IntLike, shapes: Sequence[Sizes]) -> IntLike:
    if known_true(b == 1) or known_true(a == b):
        return a
    if known_true(a == 1):
        return b
    message = "cannot broadcast {}: sizes {} and {} differ, and neither is 1"
    for fixed, other in ((a, b), (b, a)):
        # The result is the same whether `other` is 1 or equal, so there is no need to ask.
        if known_true(fixed != 1) and not known_true(other != 1):
            _need((other == 1) | (other == fixed), message, shapes, a, b)
            return fixed
    same = a == b
    # Equal sizes come first: an example in which both are 1 should not fix either at 1.
    if not (isinstance(same, SymBool) and same.node.hint):
        if b == 1:
            return a
        if a == 1:
            return b
    _need(same, message, shapes, a, b)
    return b if isinstance(b, int) else a


def reshape(shape: Sizes, new_shape: Sizes) -> Shape:
    """`new_shape`, with its -1, if it has one, worked out from `shape`.

    >>> reshape((4, 6), (-1, 3))
    (8, 3)
    """
    count, sizes = numel(shape), _ints(new_shape)
    message = "cannot reshape {} to {}"
    inferred = [dim for dim, size in enumerate(sizes) if _is_minus_one(size)]
    _need(len(inferred) < 2, message + ": only one size may be -1", shape, sizes)
    given = numel([size for dim, size in enumerate(sizes) if dim not in inferred])
    if not inferred:
        _need(count == given, message + ": the numbers of elements differ", shape, sizes)
        return sizes
    _need(given != 0, message + ": beside a size of 0, -1 could be anything", shape, sizes)
    _need(count % given == 0, message + ": {} does not divide {}", shape, sizes, given, count)
    return (*sizes[: inferred[0]], count // given, *sizes[inferred[0] + 1 :])


def _is_minus_one(size: IntLike) -> bool:
    test = size == -1
    # With no hint, it is taken for a size, and then required not to be negative.
    return bool(test) if isinstance(test, bool) or test.node.hint else False


def slice(
    shape: Sizes,
    dim: int = 0,
    start: IntLike | None = None,
    stop: IntLike | None = None,
    step: IntLike = 1,
) -> Shape:
    """The shape of `start:stop:step` along `dim`. Ends are clamped with no guard.

    >>> slice((10, 4), 0, -5, None, 2)
    (3, 4)
    """
    sizes = _shape(shape)
    dim = _dim(dim, len(sizes))
    size = sizes[dim]
    _need(_ints([step])[0] > 0, "a slice's step must be positive, not {}", step)
    first = 0 if start is None else sym_max(_from_start(start, size), 0)
    last = size if stop is None else sym_min(_from_start(stop, size), size)
    return (*sizes[:dim], (sym_max(last - first, 0) + step - 1) // step, *sizes[dim + 1 :])


def _from_start(index: IntLike, size: IntLike) -> IntLike:
    (index,) = _ints([index])
    position: IntLike = index + size * sym_int(index < 0)
    return position


def cat(shapes: Sequence[Sizes], dim: int = 0) -> Shape:
    """The shape of a concatenation along `dim`. As in torch, a shape of `(0,)` is passed over.

    >>> cat([(2, 3), (4, 3)])
    (6, 3)
    """
    _need(len(shapes) > 0, "cat needs at least one shape")
    given = list(map(_shape, shapes))
    _need(all(given), "cannot concatenate a shape with no dimensions")
    rank = max(map(len, given))
    if rank > 1:
        for shape in given:
            fits = shape[0] == 0 if len(shape) == 1 else len(shape) == rank
            _need(fits, "cannot concatenate {} with a shape of {} dimensions", shape, rank)
    first, *others = (shape for shape in given if len(shape) == rank)
    dim = _dim(dim, rank)
    total = first[dim]
    for shape in others:
        for axis in range(rank):
            if axis != dim:
                message = "cannot concatenate {} and {} along dim {}: dim {} differs"
                _need(first[axis] == shape[axis], message, first, shape, dim, axis)
        total += shape[dim]
    return (*first[:dim], total, *first[dim + 1 :])


def matmul(a: Sizes, b: Sizes) -> Shape:
    """The shape of `a @ b`, with vectors and broadcast batches.

    >>> matmul((8, 1, 5, 3), (2, 3, 7)), matmul((3,), (3,))
    ((8, 2, 5, 7), ())
    """
    a, b = _shape(a), _shape(b)
    _need(bool(a and b), "cannot multiply {} by {}: each needs a dimension", a, b)
    inner, columns = (b[-2], b[-1:]) if len(b) > 1 else (b[0], ())
    _need(a[-1] == inner, "cannot multiply {} by {}: the inner sizes differ", a, b)
    return (*broadcast(a[:-2], b[:-2]), *a[-2:-1], *columns)


def _per_axis(name: str, value: IntLike | Sizes, count: int, least: int) -> Shape:
    values = _ints(value if isinstance(value, Sequence) else [value])
    _need(len(values) in (1, count), "{} is {}, but there are {} spatial sizes", name, value, count)
    for each in values:
        _need(each >= least, "{} must be at least {}, but is {}", name, least, value)
    return values * (count // len(values))


def _spatial(shape: Shape, count: int) -> Shape:
    """The last `count` sizes, after a batch that may be absent and the channels."""
    fits = count > 0 and len(shape) - count in (1, 2)
    _need(fits, "the input {} is not ([batch,] channels) and {} spatial sizes", shape, count)
    for size in shape[-count - 1 :]:
        _need(size > 0, "the input {} is empty in a dimension other than its batch", shape)
    return shape[-count:]


def conv(
    input: Sizes,
    weight: Sizes,
    stride: IntLike | Sizes = 1,
    padding: IntLike | Sizes | str = 0,
    dilation: IntLike | Sizes = 1,
    groups: int = 1,
) -> Shape:
    """The output shape of a convolution over any number of axes, with `conv2d`'s arguments.

    >>> conv((8, 3, 224, 224), (64, 3, 7, 7), stride=2, padding=3)
    (8, 64, 112, 112)
    """
    input, weight, sizes = _conv_operands(input, weight, groups)
    count = len(sizes)
    message = "the input {} does not have the channels that {} groups of the weight {} take"
    _need(input[-count - 1] == weight[1] * groups, message, input, groups, weight)
    strides = _per_axis("stride", stride, count, 1)
    spans = _spans(weight[2:], dilation, count)
    if isinstance(padding, str):
        _need(padding in ("same", "valid"), "padding is {!r}, not 'same' or 'valid'", padding)
        if padding == "same":
            for step in strides:
                _need(step == 1, "padding='same' needs a stride of 1, not {}", stride)
            return (*input[: -count - 1], weight[0], *sizes)
        padding = 0
    output = []
    for size, span, step, pad in zip(
        sizes, spans, strides, _per_axis("padding", padding, count, 0), strict=True
    ):
        room = size + 2 * pad - span
        _need(room >= 0, "the kernel of {} is larger than the padded input {}", weight, input)
        output.append(room // step + 1)
    return (*input[: -count - 1], weight[0], *output)


def conv_transpose(
    input: Sizes,
    weight: Sizes,
    stride: IntLike | Sizes = 1,
    padding: IntLike | Sizes = 0,
    output_padding: IntLike | Sizes = 0,
    groups: int = 1,
    dilation: IntLike | Sizes = 1,
) -> Shape:
    """The output shape of a transposed convolution, with `conv_transpose2d`'s arguments.

    >>> conv_transpose((8, 64, 16, 16), (64, 3, 4, 4), stride=2, padding=1)
    (8, 3, 32, 32)
    """
    input, weight, sizes = _conv_operands(input, weight, groups)
    count = len(sizes)
    message = "the input {} does not have the channels that the weight {} takes"
    _need(input[-count - 1] == weight[0], message, input, weight)
    output = []
    for size, span, step, pad, extra, gap in zip(
        sizes,
        _spans(weight[2:], dilation, count),
        _per_axis("stride", stride, count, 1),
        _per_axis("padding", padding, count, 0),
        _per_axis("output_padding", output_padding, count, 0),
        _per_axis("dilation", dilation, count, 1),
        strict=True,
    ):
        _need(extra < sym_max(step, gap), "output_padding must be under the stride or the dilation")
        output.append((size - 1) * step - 2 * pad + span + extra)
        _need(output[-1] > 0, "padding of {} leaves nothing of the input {}", padding, input)
    return (*input[: -count - 1], weight[1] * groups, *output)


def _conv_operands(input: Sizes, weight: Sizes, groups: int) -> tuple[Shape, Shape, Shape]:
    """The checked shapes of the input and the weight, and the input's spatial sizes."""
    input, weight = _shape(input), _shape(weight)
    sizes = _spatial(input, len(weight) - 2)
    _need(groups > 0, "groups must be positive, not {}", groups)
    fits = (weight[0] > 0) & (weight[0] % groups == 0)
    _need(fits, "the weight {} does not divide into {} groups", weight, groups)
    return input, weight, sizes


def _spans(kernel: IntLike | Sizes, dilation: IntLike | Sizes, count: int) -> Shape:
    """How far the window reaches along each axis."""
    sizes, gaps = _per_axis("kernel", kernel, count, 1), _per_axis("dilation", dilation, count, 1)
    return tuple(gap * (size - 1) + 1 for size, gap in zip(sizes, gaps, strict=True))


def pool(
    input: Sizes,
    kernel: Sizes,
    stride: IntLike | Sizes | None = None,
    padding: IntLike | Sizes = 0,
    dilation: IntLike | Sizes = 1,
    ceil_mode: bool = False,
) -> Shape:
    """The output shape of max or average pooling. `kernel` has a size for each pooled axis.

    >>> pool((8, 64, 112, 112), (3, 3), stride=2, padding=1)
    (8, 64, 56, 56)
    """
    if not isinstance(kernel, Sequence):
        raise TypeError(f"kernel needs a size for each pooled axis, such as ({kernel}, {kernel})")
    input, count = _shape(input), len(kernel)
    output = []
    for size, width, span, step, pad in zip(
        _spatial(input, count),
        kernel,
        _spans(kernel, dilation, count),
        _per_axis("stride", kernel if stride is None else stride, count, 1),
        _per_axis("padding", padding, count, 0),
        strict=True,
    ):
        _need(2 * pad <= width, "padding of {} is over half the kernel {}", padding, kernel)
        room = size + 2 * pad - span
        if ceil_mode:
            # The last window may overhang, but may not start in the right padding.
            room = sym_min(room + step - 1, size + pad - 1)
        _need(room >= 0, "the kernel {} is larger than the padded input {}", kernel, input)
        output.append(room // step + 1)
    return (*input[:-count], *output)


def contiguous_strides(shape: Sizes) -> Shape:
    """The strides of a new tensor of this shape.

    >>> contiguous_strides((2, 0, 4))
    (4, 4, 1)
    """
    strides: list[IntLike] = [1]
    for size in reversed(_shape(shape)[1:]):
        strides.append(strides[-1] * sym_max(size, 1))
    return tuple(reversed(strides)) if shape else ()


def is_contiguous(shape: Sizes, strides: Sizes, order: Sequence[int] | None = None) -> BoolLike:
    """Whether the elements lie one after another, as a condition that adds no guard by itself.

    Args:
        shape: The sizes. As in torch, a size of 1 may have any stride, and so may an empty tensor.
        strides: The strides.
        order: The dimensions from outermost to innermost; `(0, 2, 3, 1)` is channels-last.

    >>> is_contiguous((2, 1, 3), (3, 99, 1)), is_contiguous((2, 3), (1, 2))
    (True, False)
    """
    shape, strides = _shape(shape), _ints(strides)
    dims = range(len(shape))
    _need(len(strides) == len(shape), "the shape {} does not go with strides {}", shape, strides)
    order = dims if order is None else order
    _need(sorted(order) == list(dims), "{} is not an order of {} dimensions", order, len(shape))
    dense: BoolLike = True
    empty: BoolLike = False
    expected: IntLike = 1
    fresh: IntLike = 1
    for dim in reversed(order):
        # Unless the tensor is empty, max(size, 1) is the size: either form of the stride will do.
        if not known_true(strides[dim] == fresh):
            dense &= (shape[dim] == 1) | (strides[dim] == expected)
        empty |= shape[dim] == 0
        expected *= shape[dim]
        fresh *= sym_max(shape[dim], 1)
    result: BoolLike = dense | empty
    return result
