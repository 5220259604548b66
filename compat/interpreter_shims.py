"""Changes that make Triton's interpreter behave as the GPU does.

As shipped, it truncates to bf16 where the GPU rounds, lets NaN win `tl.max` on some versions,
reads zeros under a mask where the GPU reads anything, multiplies and adds bf16 as if it were an
integer, and has no libdevice or inline PTX. It also runs a custom reduction or scan one element
at a time and in order, which is slow, and hides a combine that depends on that order.
"""

from __future__ import annotations

import ctypes
import dataclasses
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter as engine

# An object, the name of one of its attributes, and the value that it has during a launch.
Patch = tuple[Any, str, Any]

TYPE_NAMES = {
    **{name: name for name in ("fp16", "bf16", "fp32", "fp64")},
    **{f"i{bits}": f"int{bits}" for bits in (1, 8, 16, 32, 64)},
    **{f"u{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}

_BUILT_IN_FOLDS: dict[str, np.ufunc] = {
    "_sum_combine": np.add,
    "_elementwise_max": np.fmax,
    "_elementwise_min": np.fmin,
    "_xor_combine": np.bitwise_xor,
}
_FLUSHING: dict[str, np.ufunc] = {
    "ex2.approx.ftz.f32 $0, $1;": np.exp2,
    "sqrt.approx.ftz.f32 $0, $1;": np.sqrt,
    "rcp.approx.ftz.f32 $0, $1;": np.reciprocal,
}
_HALF_TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
_TORCH_NAMES = {"rint": "round", "nearbyint": "round"}


def _fmod(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """torch's gives NaN on the CPU where the quotient overflows."""
    return torch.from_numpy(np.fmod(a.numpy(), b.numpy()))


def _fma(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor) -> torch.Tensor:
    wide = a.numpy().astype(np.longdouble) * b.numpy() + c.numpy()
    return torch.from_numpy(wide.astype(c.numpy().dtype))


_OWN_FUNCTIONS: dict[str, Callable[..., torch.Tensor]] = {"fmod": _fmod, "fma": _fma}


class Libdevice:
    """CUDA's math library, computed by the torch function of the same name."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        name = _TORCH_NAMES.get(name, name.removesuffix("_rn"))
        function = _OWN_FUNCTIONS.get(name) or getattr(torch, name)

        def call(*args: Any) -> Any:
            operands = [torch.tensor(arg.handle.data, device="cpu") for arg in args]
            widest = max(args, key=lambda arg: arg.handle.data.size)
            result = function(*operands).numpy()
            return tl.tensor(engine.TensorHandle(result, widest.dtype), widest.type)

        return call


def patches() -> list[Patch]:
    """Every change, for the interpreter of any Triton from 3.2 on."""
    builder = engine.interpreter_builder
    cast, masked_load, binary = builder.cast_impl, builder.create_masked_load, builder.binary_op
    dot, atomic = builder.create_dot, builder.create_atomic_rmw

    def typed_binary(*args: Any) -> Any:
        # A comparison keeps its operands' type, so a scalar one cannot be spread into a mask.
        result = binary(*args)
        return engine.TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result

    def rounding_cast(source: Any, target: Any) -> Any:
        pair = (source.dtype.scalar, target.scalar)
        if pair == (tl.float32, tl.bfloat16):
            return engine.TensorHandle(_round_to_bf16(source.data), tl.bfloat16)
        if pair == (tl.bfloat16, tl.float32):
            return _widened(source)
        return cast(source, target)

    def poisoned_load(pointers: Any, mask: Any, other: Any, *rest: Any) -> Any:
        # On some versions a scalar `other` of zero arrives as None, so that is left alone.
        if other is None and pointers.data.size > 1:
            element = pointers.get_element_ty()
            dtype = engine._get_np_dtype(element)
            # All ones but the sign: NaN as a float, and the largest signed integer.
            poison = np.array(2 ** (8 * dtype.itemsize - 1) - 1, f"u{dtype.itemsize}").view(dtype)
            other = engine.TensorHandle(np.full(pointers.data.shape, poison), element)
        return masked_load(pointers, mask, other, *rest)

    def half_atomic(operation: Any, pointers: Any, values: Any, mask: Any, *rest: Any) -> Any:
        dtype = _HALF_TYPES.get(values.dtype.scalar.name)
        if dtype is None:
            return atomic(operation, pointers, values, mask, *rest)
        # Addition is a 16-bit float's only atomic. One at a time, since addresses may repeat.
        addends = torch.tensor(values.data.view(np.int16), device="cpu").view(dtype)
        before = np.zeros(values.data.shape, np.int16)
        for index in zip(*np.nonzero(mask.data), strict=True):
            cell = ctypes.c_int16.from_address(int(pointers.data[index]))
            before[index] = cell.value
            torch.frombuffer(cell, dtype=dtype).add_(addends[index])
        return engine.TensorHandle(before.view(values.data.dtype), values.dtype.scalar)

    return [
        (builder, "create_atomic_rmw", half_atomic),
        (builder, "create_dot", lambda a, b, *rest: dot(_widened(a), _widened(b), *rest)),
        (builder, "binary_op", typed_binary),
        (builder, "cast_impl", rounding_cast),
        (builder, "create_masked_load", poisoned_load),
        (builder, "create_maxnumf", lambda a, b: builder.binary_op(a, b, np.fmax)),
        (builder, "create_minnumf", lambda a, b: builder.binary_op(a, b, np.fmin)),
        # Overflow checks do nothing outside debug mode, and triple the cost of integer work.
        (builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False)),
        # numpy 2.4 refuses `int` of a one-element array, which a loop's bound is.
        (tl.tensor, "__index__", lambda self: int(self.handle.data.item())),
        *((home, "reduce", _reduce) for home in (tl, tl.core)),
        *((home, "associative_scan", _scan) for home in (tl, tl.core)),
        *((home, "inline_asm_elementwise", _inline_asm) for home in (tl, tl.core)),
    ]


def _widened(handle: Any) -> Any:
    """bf16, which numpy holds as its bits, as fp32. Any other type as it is."""
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    bits = handle.data.astype(np.uint32) << np.uint32(16)
    return engine.TensorHandle(bits.view(np.float32), tl.float32)


def _round_to_bf16(data: Any) -> Any:
    bits = np.ascontiguousarray(data).view(np.uint32)
    nearest_even = (bits + np.uint32(0x7FFF) + ((bits >> 16) & 1)) >> 16
    return np.where(np.isnan(data), 0x7FFF, nearest_even).astype(np.uint16)


def _reduce(blocks: Any, axis: int | None, combine_fn: Any, keep_dims: bool = False) -> Any:
    if not isinstance(blocks, tuple):
        return _reduce((blocks,), axis, combine_fn, keep_dims)[0]
    dtypes = [block.dtype for block in blocks]
    arrays = [block.handle.data for block in blocks]
    shape = [size if axis not in (None, i) else 1 for i, size in enumerate(arrays[0].shape)]
    if not keep_dims:
        shape = [] if axis is None else np.delete(shape, axis).tolist()
    arrays = [a.ravel() if axis is None else np.moveaxis(a, axis, 0) for a in arrays]
    if fold := _BUILT_IN_FOLDS.get(combine_fn.fn.__name__):
        arrays = [fold.reduce(arrays[0], 0, arrays[0].dtype, keepdims=True)]
    while half := len(arrays[0]) // 2:
        # The upper half goes first: on a GPU, either lane of a pair may.
        operands = [
            _tensor(array[part], dtype, array[part].shape)
            for part in (slice(half, None), slice(half))
            for array, dtype in zip(arrays, dtypes, strict=True)
        ]
        merged = combine_fn(*operands)
        arrays = [each.handle.data for each in (merged if len(blocks) > 1 else [merged])]
    return tuple(_tensor(a, dtype, shape) for a, dtype in zip(arrays, dtypes, strict=True))


def _scan(blocks: Any, axis: int, combine_fn: Any, reverse: bool = False) -> Any:
    if not isinstance(blocks, tuple):
        return _scan((blocks,), axis, combine_fn, reverse)[0]
    dtypes, shape = [block.dtype for block in blocks], blocks[0].handle.data.shape
    order = slice(None, None, -1 if reverse else 1)
    arrays = [np.moveaxis(block.handle.data, int(axis), 0)[order] for block in blocks]
    # Hillis and Steele's scan. A block's size is a power of two, so the first elements are
    # combined with the last as well, and that part of the result is dropped.
    for distance in (1 << step for step in range(len(arrays[0]).bit_length() - 1)):
        operands = [
            _tensor(np.roll(array, shift, 0), dtype, array.shape)
            for shift in (distance, 0)
            for array, dtype in zip(arrays, dtypes, strict=True)
        ]
        merged = combine_fn(*operands)
        arrays = [
            np.concatenate([array[:distance], each.handle.data[distance:]])
            for array, each in zip(arrays, merged if len(blocks) > 1 else [merged], strict=True)
        ]
    arrays = [np.moveaxis(array[order], 0, int(axis)) for array in arrays]
    return tuple(_tensor(a, dtype, shape) for a, dtype in zip(arrays, dtypes, strict=True))


def _inline_asm(asm: str, constraints: str, args: Any, dtype: Any, is_pure: bool, pack: int) -> Any:
    """The instructions that our kernels write by hand."""
    is_block = any(arg.type.is_block() for arg in args)
    if asm in _FLUSHING and pack == 1:
        found = _flushed(_FLUSHING[asm](_flushed(args[0].handle.data)))
        return _tensor(found, dtype, found.shape if is_block else ())
    if re.fullmatch(r"fma\.rn\.b?f16x2 \$0, \$1, \$2, \$3;", asm) and pack == 2:
        a, b, c = (_widened(arg.handle).data.astype(np.float64) for arg in args)
        found = (a * b + c).astype(np.float32)
        found = _round_to_bf16(found) if dtype == tl.bfloat16 else found.astype(np.float16)
        return _tensor(found, dtype, found.shape if is_block else ())
    if asm == "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;" and pack == 2:
        found = _widened(args[0].handle).data
        return _tensor(found, dtype, found.shape if is_block else ())
    if asm == "add.s32 $0, $1, -1; not.b32 $0, $0;" and pack == 1:
        found = ~(args[0].handle.data - np.int32(1))
        return _tensor(found, dtype, found.shape if is_block else ())
    operand = r"(\$[12]|0f[0-9A-F]{8})"
    parsed = re.fullmatch(rf"cvt\.rn\.bf16x2\.f32 \$0, {operand}, {operand};", asm)
    if parsed is None or pack != 1:
        raise NotImplementedError(f"the interpreter cannot run {asm!r} with pack={pack}")
    upper, lower = (
        _round_to_bf16(
            args[int(text[1]) - 1].handle.data.view(np.float32)
            if text.startswith("$")
            else np.uint32(int(text[2:], 16)).view(np.float32)
        ).astype(np.uint32)
        for text in parsed.groups()
    )
    bits = (upper << np.uint32(16) | lower).view(engine._get_np_dtype(dtype))
    return _tensor(bits, dtype, bits.shape if is_block else ())


def _flushed(data: Any) -> Any:
    return np.where(np.abs(data) < np.finfo(np.float32).tiny, data * 0, data)


def _tensor(data: Any, dtype: Any, shape: Any) -> Any:
    handle = engine.TensorHandle(np.ascontiguousarray(data).reshape(shape or 1), dtype)
    return tl.tensor(handle, tl.block_type(dtype, list(shape)) if shape else dtype)
