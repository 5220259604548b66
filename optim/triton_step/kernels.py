"""The Triton source of the update and of the gradient norm.

Both kernels take their tensors from a table (see `tables.py`), so sizes, strides, addresses and
hyperparameters are data, and only the dtypes and the rounding select a kernel. A program owns one
chunk of one tensor. It takes what it can in 16-byte accesses, and the rest by strides.

The source keeps to what Triton 2.0.0 compiles.
"""

from __future__ import annotations

import functools
import textwrap
from typing import NamedTuple

import torch

from truefold.compat.kernel import KernelSource, Param
from truefold.optim.engine import rounding
from truefold.optim.options import NARROW_DTYPES, SCALARS, Rounding
from truefold.optim.triton_step.tables import GROUP_WORDS, NO_GRADIENT, OPERANDS, Row

TYPES = {
    torch.float16: "tl.float16",
    torch.bfloat16: "tl.bfloat16",
    torch.float32: "tl.float32",
    torch.float64: "tl.float64",
}


class Geometry(NamedTuple):
    """How a kernel divides its work, in elements.

    Attributes:
        chunk: What one program owns.
        block: What it loads at once from dense, aligned tensors.
        strided_block: What it loads at once from others, whose offsets take more registers.
    """

    chunk: int
    block: int
    strided_block: int
    warps: int


UPDATE_GEOMETRY = Geometry(chunk=2048, block=512, strided_block=256, warps=2)
# Its two blocks are equal, so that the order of the sum does not depend on an address.
NORM_GEOMETRY = Geometry(chunk=32768, block=1024, strided_block=1024, warps=4)


class Variant(NamedTuple):
    """What selects an update kernel.

    Attributes:
        rounding: Of the parameter; "nearest" unless it has 16 bits.
        dither_moments: The moments have 16 bits, and are rounded stochastically.
        amsgrad: Some of the tensors have a `max_exp_avg_sq`.
    """

    param: torch.dtype
    grad: torch.dtype
    state: torch.dtype
    rounding: Rounding = "nearest"
    dither_moments: bool = False
    amsgrad: bool = False

    @property
    def random(self) -> bool:
        """Whether the kernel draws random bits."""
        return self.dither_moments or self.rounding != "nearest"


_SCALAR = """
@triton.jit
def scalar(address, otherwise):
    # The fp32 at an even address, the fp64 just before an odd one, or `otherwise` at 0.
    wide = (address & 1) == 1
    narrow = ((address & 1) == 0) & (address != 0)
    single = tl.load(address.to(tl.pointer_type(tl.float32)), mask=narrow).to(tl.float64)
    double = tl.load((address - 1).to(tl.pointer_type(tl.float64)), mask=wide)
    return tl.where(wide, double, tl.where(narrow, single, otherwise))
"""

_COEFFICIENTS = """
@triton.jit
def hyperparameter(words):
    return scalar(tl.load(words + 1), tl.load(words).to(tl.float64, bitcast=True))


@triton.jit
def bias_corrections(rate1, rate2, step):
    # 1 - (1 - rate) ** step, by squaring. Kept as a distance from 1, it never cancels.
    total1 = rate1 * 0
    total2 = rate2 * 0
    bits = step.to(tl.int32)
    while bits > 0:
        total1 = tl.where((bits & 1) == 1, total1 + rate1 * (1 - total1), total1)
        total2 = tl.where((bits & 1) == 1, total2 + rate2 * (1 - total2), total2)
        rate1 = rate1 * (2 - rate1)
        rate2 = rate2 * (2 - rate2)
        bits = bits >> 1
    return total1, total2
"""

_TABLE_PARAMS = (
    Param("rows", "*i64"),
    Param("owners", "*i32"),
    Param("tickets", "*i32"),
    Param("live", "*i64"),
)


@functools.cache
def update_source(variant: Variant, geometry: Geometry, oldest: bool) -> KernelSource:
    """The kernel that takes a whole step for every tensor of a table.

    With `oldest` it suits Triton 2.0.0, whose atomics are all relaxed and take no argument for it.
    """
    relaxed = "" if oldest else ', sem="relaxed"'
    math = _math_type(variant.param)
    # The strided loop sets the kernel's register count, and so how many programs run at once.
    strided_block = geometry.strided_block // (2 if variant.random else 1)
    dtypes = _operand_dtypes(variant)
    pointers = ", ".join(f"{name}_at" for name in dtypes)
    shared = "unscale, scaled, gain, l2, keep, rate1, beta2, rate2, root2, eps, step_size"
    shared += ", has_maximum" * variant.amsgrad + ", key" * variant.random
    element = ", element" * variant.random
    addresses = [f"{name} = tl.load(row + {_field(name)})" for name in dtypes if name != "grad"]
    addresses += ["has_maximum = (max_exp_avg_sq != 0).to(tl.int32)"] * variant.amsgrad
    hyperparameters = [f"{n} = hyperparameter(group + {2 * i})" for i, n in enumerate(SCALARS)]
    keys = [
        f"key = key_of_step(tl.load(row + {_field('key')}).to(tl.int32), step)",
        f"origin = tl.load(row + {_field('origin')})",
    ]
    dense = [f"{name}_at = {_aligned(name, dtype)} + index" for name, dtype in dtypes.items()]
    dense += ["element = (origin + index).to(tl.int32)"] * variant.random
    strided = _offsets([*dtypes, *["element"] * variant.random], oldest)
    strided += [f"{n}_at = {_pointer(n, dtype)} + {n}_offset" for n, dtype in dtypes.items()]
    strided += ["element = (origin + element_offset).to(tl.int32)"] * variant.random

    text = f"""\
# Adam on a table of tensors: {_describe(variant)}.
{_SCALAR}
{_fma(oldest)}
{_COEFFICIENTS}
{rounding.SOURCE if variant.random else ""}

@triton.jit
def update({pointers}{element}, lane, end, {shared}):
{_indent(_update_lines(variant), 1)}


@triton.jit
def adam_update(rows, owners, tickets, live, grad_norm, grad_scale, found_inf):
{_indent(_chunk_lines(geometry), 1)}
    zero = (numel * 0).to(tl.float64)
    if (grad != {NO_GRADIENT}) & (scalar(found_inf, zero) == 0):
{_indent(addresses, 2)}
        step_at = tl.load(row + {_field("step")}).to(tl.pointer_type(tl.float32))
        step = tl.load(step_at) + 1
{_indent(keys if variant.random else [], 2)}

        group = live + tl.load(row + {_field("group")}) * {GROUP_WORDS}
{_indent(hyperparameters, 2)}
        maximize = tl.load(group + {2 * len(SCALARS)}) != 0
        decoupled = tl.load(group + {2 * len(SCALARS) + 1}) != 0
        clips = tl.load(row + {_field("clips")}) != 0

        # Differences from 1 are taken in fp64, as torch takes them in Python.
        rate1 = (1 - beta1).to({math})
        rate2 = (1 - beta2).to({math})
        keep = tl.where(decoupled, 1 - lr * weight_decay, zero + 1).to({math})
        l2 = tl.where(decoupled, zero, weight_decay).to({math})
        correction1, correction2 = bias_corrections(rate1, rate2, step)
        root2 = 1 / tl.sqrt(correction2)
        step_size = lr.to({math}) / correction1
        one = (zero + 1).to({math})
        clip = max_grad_norm.to({math}) / (scalar(grad_norm, zero).to({math}) + one / 1000000)
        clip = tl.where(clips, tl.where(clip > 1, one, clip), one)
        gain = tl.where(maximize, 0 - clip, clip)
        scaled = (grad_scale != 0).to(tl.int32)
        unscale = one / scalar(grad_scale, zero + 1).to({math})
        beta2 = beta2.to({math})
        eps = eps.to({math})

        aligned = (({" | ".join(dtypes)}) & 15) == 0
        vectors = tl.where(dense & aligned, count, 0) // 8 * 8
        for start in range(0, vectors, {geometry.block}):
            lane = start + tl.arange(0, {geometry.block})
            index = first + lane
{_indent(dense, 3)}
            update({pointers}{element}, lane, vectors, {shared})
        for start in range(vectors, count, {strided_block}):
            lane = start + tl.arange(0, {strided_block})
{_indent(strided, 3)}
            update({pointers}{element}, lane, count, {shared})

        # Every program of a tensor reads its step count, so the last to finish advances it.
{_indent(_ticket_lines("tickets + owner", geometry, relaxed), 2)}
        last = (thread == 0) & (ticket == tl.load(row + {_field("programs")}) - 1)
        tl.store(step_at + thread, step, mask=last)
        tl.store(tickets + owner + thread, 0, mask=last)
"""
    scalars = [Param(name, "i64") for name in ("grad_norm", "grad_scale", "found_inf")]
    return KernelSource("adam_update", text, (*_TABLE_PARAMS, *scalars), geometry.warps)


def _update_lines(variant: Variant) -> list[str]:
    """The arithmetic of one block, in the order of torch's plain loop."""
    math = _math_type(variant.param)
    dtypes = _operand_dtypes(variant)

    def load(name: str, mask: str = "lane < end") -> str:
        # Without `other`, Triton 2.0.0 lets a masked 16-bit lane spill into its neighbour.
        return _convert(f"tl.load({name}_at, mask={mask}, other=0.0)", dtypes[name], math)

    def store(name: str, value: str, noise: str | None, mask: str = "lane < end") -> str:
        if noise is None:
            rounded = _convert(value, dtypes[name], TYPES[dtypes[name]])
        else:
            kind = "bf16" if dtypes[name] == torch.bfloat16 else "fp16"
            rounded = f"stochastic_{kind}({value}.to(tl.float32), {noise})"
        return f"tl.store({name}_at, {rounded}, mask={mask})"

    m_noise, v_noise = ("m_noise", "v_noise") if variant.dither_moments else (None, None)
    lines = [f"{short} = {load(name)}" for short, name in zip("pgmv", dtypes, strict=False)]
    if variant.amsgrad:
        lines += ["peaks = lane < end * has_maximum", f"peak = {load('max_exp_avg_sq', 'peaks')}"]
    if variant.rounding == "kahan":
        lines += [f"p = p + {load('compensation')}"]
    lines += [
        "g = g * unscale",
        store("grad", "g", None, "lane < end * scaled"),
        "g = tl.where(l2 == 0, g * gain, fma(l2, p, g * gain))",
        "m = fma(tl.where(rate1 < 0.5, rate1, rate1 - 1), g - m, tl.where(rate1 < 0.5, m, g))",
        "v = fma(rate2 * g, g, beta2 * v)",
    ]
    if variant.amsgrad:
        lines += ["peak = tl.where(peaks & ((peak > v) | (peak != peak)), peak, v)"]
    second = "peak" if variant.amsgrad else "v"
    lines += [f"p = fma(0 - step_size, m / fma(tl.sqrt({second}), root2, eps), p * keep)"]
    if variant.random:
        lines += ["p_noise, m_noise, v_noise = draw(key, element)"]
    lines += [store("exp_avg", "m", m_noise), store("exp_avg_sq", "v", v_noise)]
    if variant.amsgrad:
        lines += [store("max_exp_avg_sq", "peak", v_noise, "peaks")]
    lines += [store("param", "p", "p_noise" if variant.rounding == "stochastic" else None)]
    if variant.rounding == "kahan":
        lines += [
            f"lost = p - p.to({TYPES[variant.param]}).to(tl.float32)",
            "lost = tl.where(lost - lost == 0, lost, 0.0)",
            store("compensation", "lost", "p_noise"),
        ]
    return lines


@functools.cache
def norm_source(dtype: torch.dtype, geometry: Geometry, oldest: bool) -> KernelSource:
    """The kernel that sums the squares of a table's gradients, always in the same order.

    It leaves the sum at `total`, added to what was there if `carry`, and its root at `grad_norm`.
    """
    math = _math_type(dtype)
    block, partials = geometry.block, geometry.block // 2
    # The only fence in Triton 2.0.0 is the one before a scalar atomic.
    fence = ["tl.atomic_add(tickets, 0)"] * oldest
    text = f"""\
# The norm of a table of {_short(dtype)} gradients.
{_SCALAR}
{_fma(oldest)}

@triton.jit
def gradient_norm(
    rows, owners, tickets, live, partials, total, grad_norm, grad_scale, programs, carry
):
{_indent(_chunk_lines(geometry), 1)}
    zero = (numel * 0).to(tl.float64)
    unscale = 1 / scalar(grad_scale, zero + 1).to({math})
    present = tl.where(grad != {NO_GRADIENT}, count, 0)
    vectors = tl.where(dense & ((grad & 15) == 0), present, 0) // {block} * {block}
    squares = tl.zeros([{block}], {math})
    for start in range(0, vectors, {block}):
        index = first + (start + tl.arange(0, {block}))
        g = {_convert(f"tl.load({_aligned('grad', dtype)} + index)", dtype, math)} * unscale
        squares = fma(g, g, squares)
    for start in range(vectors, present, {block}):
        lane = start + tl.arange(0, {block})
{_indent(_offsets(["grad"], oldest), 2)}
        loaded = tl.load({_pointer("grad", dtype)} + grad_offset, mask=lane < present, other=0.0)
        g = {_convert("loaded", dtype, math)} * unscale
        squares = fma(g, g, squares)
    tl.store(partials + program, tl.sum(squares, 0).to(tl.float64))

    # Whichever program finishes last adds up the partial sums.
{_indent([*fence, *_ticket_lines("tickets", geometry, "")], 1)}
    if tl.sum(tl.where(thread == 0, ticket, 0), 0) == programs - 1:
{_indent(fence, 2)}
        sums = tl.zeros([{partials}], tl.float64)
        for start in range(0, programs, {partials}):
            which = start + tl.arange(0, {partials})
            partial = tl.load(partials + which, mask=which < programs, volatile=True)
            sums += tl.where(which < programs, partial, zero)
        before = tl.where(carry != 0, tl.load(total, mask=carry != 0), zero)
        result = tl.sum(sums, 0) + before
        tl.debug_barrier()
        tl.store(total, result)
        if (grad_norm & 1) == 1:
            tl.store((grad_norm - 1).to(tl.pointer_type(tl.float64)), tl.sqrt(result))
        else:
            tl.store(grad_norm.to(tl.pointer_type(tl.float32)), tl.sqrt(result).to(tl.float32))
        tl.store(tickets, 0)
"""
    params = (
        *_TABLE_PARAMS,
        Param("partials", "*fp64"),
        Param("total", "*fp64"),
        Param("grad_norm", "i64"),
        Param("grad_scale", "i64"),
        Param("programs", "i32"),
        Param("carry", "i32"),
    )
    return KernelSource("gradient_norm", text, params, geometry.warps)


def _fma(oldest: bool) -> str:
    return f"""
@triton.jit
def fma(a, b, c):
    # Left to choose what to fuse, the compiler may round the dense and strided loops apart.
    return {"a * b + c" if oldest else "tl.math.fma(a, b, c)"}
"""


def _chunk_lines(geometry: Geometry) -> list[str]:
    """Finds a program's tensor, and the `count` elements of it from `first` on that it owns."""
    return [
        "program = tl.program_id(0)",
        "owner = tl.load(owners + program)",
        f"row = rows + owner * {len(Row._fields)}",
        f"numel = tl.load(row + {_field('numel')})",
        f"first = (program - tl.load(row + {_field('first_program')})) * {geometry.chunk}",
        f"count = tl.where(numel - first < {geometry.chunk}, numel - first, {geometry.chunk})",
        "count = count.to(tl.int32)",
        f"dense = tl.load(row + {_field('dense')}) != 0",
        f"dims = rows + tl.load(row + {_field('dims')})",
        f"rank = tl.load(row + {_field('rank')}).to(tl.int32)",
        f"grad = tl.load(live + tl.load(row + {_field('grad')}))",
    ]


def _ticket_lines(counter: str, geometry: Geometry, ordering: str) -> list[str]:
    """Counts this program off once all its threads get here. Thread 0 gets the count before."""
    # One lane of a vector, since Triton 2.0.0 garbles the result of a scalar atomic.
    return [
        "tl.debug_barrier()",
        f"thread = tl.arange(0, {32 * geometry.warps})",
        f"ticket = tl.atomic_add({counter} + thread, 1, mask=thread == 0{ordering})",
    ]


def _offsets(names: list[str], oldest: bool) -> list[str]:
    """Turns `lane` into each operand's offset, by the sum that `tables.Table` describes."""
    width = 1 + len(OPERANDS)
    jump = {name: 1 + OPERANDS.index(name) for name in names}
    lines = ["flat = first + lane"]
    lines += [f"{name}_offset = flat * tl.load(dims + {jump[name]})" for name in names]
    # On Triton 2.0.0, a loop that carries several blocks costs the kernel its vector accesses.
    for together in [[name] for name in names] if oldest else [names]:
        lines += [
            "for dim in range(1, rank):",
            f"    record = dims + dim * {width}",
            "    wraps = flat // tl.load(record)",
            *(f"    {name}_offset += wraps * tl.load(record + {jump[name]})" for name in together),
        ]
    return lines


def _operand_dtypes(variant: Variant) -> dict[str, torch.dtype]:
    dtypes = {"param": variant.param, "grad": variant.grad}
    dtypes |= dict.fromkeys(("exp_avg", "exp_avg_sq"), variant.state)
    if variant.amsgrad:
        dtypes["max_exp_avg_sq"] = variant.state
    if variant.rounding == "kahan":
        dtypes["compensation"] = variant.param
    return dtypes


def _math_type(dtype: torch.dtype) -> str:
    return "tl.float64" if dtype == torch.float64 else "tl.float32"


def _convert(value: str, stored: torch.dtype, target: str) -> str:
    # Not every Triton converts between 16 and 64 bits.
    if stored in NARROW_DTYPES and target != "tl.float32":
        value += ".to(tl.float32)"
    return f"{value}.to({target})"


def _pointer(address: str, dtype: torch.dtype) -> str:
    return f"{address}.to(tl.pointer_type({TYPES[dtype]}))"


def _aligned(address: str, dtype: torch.dtype) -> str:
    # Both say that 16-byte accesses are safe: Triton 2.0 heeds the division, later ones the hint.
    return f"tl.multiple_of({_pointer(f'({address} // 16 * 16)', dtype)}, 16)"


def _field(name: str) -> int:
    return Row._fields.index(name)


def _indent(lines: list[str], depth: int) -> str:
    return textwrap.indent("\n".join(lines), "    " * depth)


def _short(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _describe(variant: Variant) -> str:
    moments = _short(variant.state) + ", stochastic" * variant.dither_moments
    return (
        f"parameters {_short(variant.param)}, {variant.rounding}; gradients "
        f"{_short(variant.grad)}; moments {moments}{'; amsgrad' * variant.amsgrad}"
    )
