"""The Triton source of one pass of a step: loads, a rule's arithmetic, rounding and stores."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch

from truefold.compat.kernel import KernelSource, Param
from truefold.optim.engine import quantization, rounding
from truefold.optim.engine.param_info import Variant
from truefold.optim.engine.quantization import BLOCK, scale_key
from truefold.optim.options import NARROW_DTYPES
from truefold.optim.rules.program import trace
from truefold.optim.triton_step.arithmetic import Arithmetic
from truefold.optim.triton_step.skeleton import (
    SCALAR,
    TABLE_PARAMS,
    Geometry,
    aligned,
    chunk_lines,
    convert,
    field,
    fma_source,
    indent,
    offset_lines,
    pointer,
    short,
    ticket_lines,
    type_of,
)
from truefold.optim.triton_step.tables import NO_GRADIENT, Columns

# By whether the parameter has 16 bits, and whether its moments have 8. The fewer bytes an element
# has, the longer a thread computes between loads: so it prefetches, and more share a prologue.
GEOMETRIES = {
    (False, False): Geometry(chunk=2048, block=512, strided_block=256, warps=2),
    (False, True): Geometry(chunk=4096, block=512, strided_block=128, warps=2),
    (True, False): Geometry(chunk=4096, block=512, strided_block=256, warps=2, prefetch=True),
    (True, True): Geometry(chunk=4096, block=256, strided_block=64, warps=1, prefetch=True),
}

_HYPERPARAMETER = """
@triton.jit
def hyperparameter(words):
    return scalar(tl.load(words + 1), tl.load(words).to(tl.float64, bitcast=True))
"""


class _DenseLoop(NamedTuple):
    """A function that the loop calls, the lines before it, and those before each update."""

    helper: str
    before: list[str]
    turn: list[str]


def geometry_of(variant: Variant) -> Geometry:
    """How the kernel of `variant` divides its work."""
    return GEOMETRIES[variant.param in NARROW_DTYPES, variant.quantized]


def columns_of(variant: Variant) -> Columns:
    """What the kernel of `variant` expects in its table."""
    tensors = list(variant.tensors())
    addressed = [name for name in tensors if name not in ("grad", "direction")]
    addressed += ["step"] * variant.counts + [scale_key(name) for name in _coded(variant)]
    return Columns(tuple(addressed), (*tensors, *["element"] * variant.random))


@functools.cache
def update_source(
    variant: Variant, geometry: Geometry, oldest: bool, inline_asm: bool
) -> KernelSource:
    """The kernel that takes one pass over every tensor of a table.

    With 8-bit moments it takes a subnormal second moment for 0, which only an `eps` of 0 can show.
    """
    name = (
        f"{variant.rule.name.lower()}_{'direction' if variant.phase == 'direction' else 'update'}"
    )
    columns, dtypes = columns_of(variant), variant.tensors()
    program = trace(variant.rule, variant.moments, variant.phase)
    arithmetic = Arithmetic(program, variant.math, fast_approx=variant.quantized and inline_asm)

    scales = [scale_key(moment) for moment in _coded(variant)]
    arguments = [f"{each}_at" for each in (*dtypes, *scales)] + ["heads"] * bool(scales)
    arguments += [f"{each}_raw" for each in _read(variant)]
    arguments += ["element", "key"] * variant.random + ["unscale", "scaled"] * ("grad" in dtypes)
    arguments += [f"has_{moment}" for moment in _optional(variant)]
    block_arguments = ", ".join([*arguments, *arithmetic.shared, "lane"])

    # A chunk's own addresses, so that the dense loop counts in 32 bits.
    starts = [f"{n}_first = {aligned(f'{n}_base', kind)} + first" for n, kind in dtypes.items()]
    for each in scales:
        base = pointer(f"{each}_base", quantization.SCALE_DTYPE)
        starts += [f"{each}_first = {base} + first // {BLOCK}"]
    # Only the Tritons that have inline assembly are fit for a loop that carries several blocks:
    # 2.0.0 gives up its vector accesses, and 2.1 crashes.
    dense = _dense_loop(variant, geometry.block, geometry.prefetch and inline_asm)
    # The strided loop sets the kernel's register count, and so how many programs run at once.
    strided_block = geometry.strided_block // (2 if variant.random else 1)
    strided = [*_lane_lines(variant, strided_block), *offset_lines(columns, oldest)]
    strided += [f"{n}_at = {pointer(f'{n}_base', kind)} + {n}_offset" for n, kind in dtypes.items()]
    strided += ["element = (origin + element_offset).to(tl.int32)"] * variant.random
    strided += _load_lines(variant, "count")
    unit = BLOCK if variant.quantized else 8

    text = f"""\
# {variant.rule.name} on a table of tensors: {_describe(variant)}.
{SCALAR}
{fma_source(oldest)}
{_HYPERPARAMETER}
{arithmetic.helpers}
{dense.helper}
{rounding.SOURCE if variant.random else ""}
{quantization.SOURCE if variant.quantized else ""}

@triton.jit
def update({block_arguments}, end):
{indent(_block_lines(variant, arithmetic), 1)}


@triton.jit
def {name}(rows, owners, tickets, live, directions, grad_norm, grad_scale, found_inf):
{indent(chunk_lines(geometry, columns), 1)}
    zero = (numel * 0).to(tl.float64)
    if (grad != {NO_GRADIENT}) & (scalar(found_inf, zero) == 0):
        one = (zero + 1).to({type_of(variant.math)})
{indent(_row_lines(variant, columns), 2)}

        aligned = (({" | ".join(f"{each}_base" for each in dtypes)}) & 15) == 0
        vectors = tl.where(dense & aligned, count, 0) // {unit} * {unit}
{indent(starts + dense.before, 2)}

{indent(_group_lines(variant), 2)}
{indent(arithmetic.scalar_lines, 2)}

        for start in range(0, vectors, {geometry.block}):
{indent(dense.turn, 3)}
            update({block_arguments}, vectors)
        for start in range(vectors, count, {strided_block}):
{indent(strided, 3)}
            update({block_arguments}, count)

{indent(_counting_lines(variant, geometry, oldest), 2)}
"""
    addresses = [Param(n, "i64") for n in ("directions", "grad_norm", "grad_scale", "found_inf")]
    return KernelSource(name, text, (*TABLE_PARAMS, *addresses), geometry.warps)


def _row_lines(variant: Variant, columns: Columns) -> list[str]:
    """Reads what is particular to the tensor."""
    lines = ["grad_base = grad"]
    lines += [f"{name}_base = tl.load(row + {columns.word(name)})" for name in columns.addressed]
    lines += [f"has_{name} = ({name}_base != 0).to(tl.int32)" for name in _optional(variant)]
    if variant.phase != "whole":
        lines += [f"direction_base = directions + tl.load(row + {field('direction')})"]
    lines += [f"h_lr_scale = tl.load(row + {field('lr_scale')}).to(tl.float64, bitcast=True)"]
    if variant.counts:
        lines += [f"step_at = {pointer('step_base', torch.float32)}", "step = tl.load(step_at) + 1"]
    else:
        lines += ["step = one"]
    lines += [f"h_step = step.to({type_of(variant.math)})"]
    if variant.random:
        lines += [
            f"key = key_of_step(tl.load(row + {field('key')}).to(tl.int32), step)",
            f"origin = tl.load(row + {field('origin')})",
        ]
    return lines


def _group_lines(variant: Variant) -> list[str]:
    """Reads the group's record in the live table, and makes the factors of the gradient."""
    rule, math = variant.rule, type_of(variant.math)
    switches = enumerate(rule.switches, 2 * len(rule.scalars))
    return [
        f"group = live + tl.load(row + {field('group')})",
        *(f"h_{x.name} = hyperparameter(group + {2 * i})" for i, x in enumerate(rule.scalars)),
        *(f"h_{name} = tl.load(group + {word}) != 0" for word, name in switches),
        f"clips = tl.load(row + {field('clips')}) != 0",
        f"clip = h_max_grad_norm.to({math}) / (scalar(grad_norm, zero).to({math}) + one / 1000000)",
        "clip = tl.where(clips, tl.where(clip > 1, one, clip), one)",
        "h_gain = tl.where(h_maximize, 0 - clip, clip)",
        "scaled = (grad_scale != 0).to(tl.int32)",
        f"unscale = one / scalar(grad_scale, zero + 1).to({math})",
    ]


def _lane_lines(variant: Variant, size: int) -> list[str]:
    """Numbers `size` elements. With 8-bit moments they are a matrix, with a scale for each row."""
    if not variant.quantized:
        return [f"lane = start + tl.arange(0, {size})"]
    return [
        f"blocks = start // {BLOCK} + tl.arange(0, {size // BLOCK})[:, None]",
        f"heads = blocks * {BLOCK}",
        f"lane = heads + tl.arange(0, {BLOCK})[None, :]",
        *(f"{name}_at = {name}_first + blocks" for name in map(scale_key, variant.moments)),
    ]


def _dense_loop(variant: Variant, block: int, prefetch: bool) -> _DenseLoop:
    """How the loop over dense, aligned elements finds and loads each block."""
    pointers = _lane_lines(variant, block) + [
        f"{n}_at = {n}_first + lane" for n in variant.tensors()
    ]
    loads = _load_lines(variant, "vectors")
    numbers = ["element = (origin + first).to(tl.int32) + lane"] * variant.random
    if not prefetch:
        return _DenseLoop("", [], pointers + loads + numbers)

    given = [f"{name}_first" for name in dict.fromkeys([*variant.tensors(), *_read(variant)])]
    arguments = ", ".join([*given, *(f"has_{name}" for name in _optional(variant)), "vectors"])
    current, ahead = (", ".join(f"{n}_{when}" for n in _read(variant)) for when in ("raw", "next"))
    helper = f"""
@triton.jit
def load_block({arguments}, start):
{indent(pointers + loads, 1)}
    return {current}
"""
    turn = [f"{current} = {ahead}", f"{ahead} = load_block({arguments}, start + {block})"]
    return _DenseLoop(helper, [f"{ahead} = load_block({arguments}, 0)"], turn + pointers + numbers)


def _load_lines(variant: Variant, end: str) -> list[str]:
    """Loads one block of everything that the pass reads, as it is stored."""
    # Without `other`, Triton 2.0.0 lets a masked 16-bit lane spill into its neighbour.
    return [
        f"{name}_raw = tl.load({name}_at, mask={_mask(variant, name, end)}, other=0)"
        for name in _read(variant)
    ]


def _mask(variant: Variant, name: str, end: str = "end") -> str:
    """Which lanes of the tensor `name` exist."""
    owners = {scale_key(moment): moment for moment in _coded(variant)}
    index, name = ("heads", owners[name]) if name in owners else ("lane", name)
    return f"{index} < {end} * has_{name}" if name in _optional(variant) else f"{index} < {end}"


def _block_lines(variant: Variant, arithmetic: Arithmetic) -> list[str]:
    """The work on one block, once it is loaded."""
    dtypes, coded, outputs = variant.tensors(), _coded(variant), arithmetic.outputs
    kinds = {name: "squared" if variant.is_squared(name) else "signed" for name in variant.moments}

    def decode(name: str) -> str:
        value = f"{name}_raw"
        if name in coded:
            value = f"decode_{kinds[name]}({value}, {scale_key(name)}_raw)"
        return f"{name}_in = {convert(value, dtypes[name], variant.math)}"

    def store(name: str, value: str, noise: str | None = None, end: str = "end") -> str:
        if noise is None:
            rounded = convert(value, dtypes[name], dtypes[name])
        else:
            kind = "bf16" if dtypes[name] == torch.bfloat16 else "fp16"
            rounded = f"stochastic_{kind}({value}.to(tl.float32), {noise})"
        return f"tl.store({name}_at, {rounded}, mask={_mask(variant, name, end)})"

    lines = [decode(name) for name in _read(variant) if name in dtypes]
    if variant.rounding == "kahan":
        lines += ["param_in = param_in + compensation_in"]
    if "grad" in dtypes:
        lines += ["grad_in = grad_in * unscale", store("grad", "grad_in", end="end * scaled")]
    lines += arithmetic.element_lines
    lines += ["param_noise, signed_noise, squared_noise = draw(key, element)"] * variant.random
    lines += ["signed_noise, squared_noise = draw_for_codes(key, element)"] * bool(coded)
    for name, kind in kinds.items():
        value, noise = outputs[name], f"{kind}_noise" if variant.dither_moments else None
        if name in coded:
            lines += [f"codes, {scale_key(name)} = encode_{kind}({value}.to(tl.float32), {noise})"]
            value, noise = "codes", None
        lines += [store(name, value, noise)]
    if variant.phase == "direction":
        lines += [store("direction", outputs["direction"])]
    else:
        new = outputs["param"]
        lines += [store("param", new, "param_noise" if variant.rounding == "stochastic" else None)]
        if variant.rounding == "kahan":
            lines += [
                f"lost = {new} - {new}.to({type_of(variant.param)}).to(tl.float32)",
                "lost = tl.where(lost - lost == 0, lost, 0.0)",
                store("compensation", "lost", "param_noise"),
            ]
    if coded:
        lines += ["tl.debug_barrier()  # Several threads read each scale, and one writes it."]
        lines += [f"tl.store({n}_at, {n}, mask={_mask(variant, n)})" for n in map(scale_key, coded)]
    return lines


def _counting_lines(variant: Variant, geometry: Geometry, oldest: bool) -> list[str]:
    if not variant.counts or variant.phase == "direction":
        return []
    # The atomics of Triton 2.0.0 are all relaxed, and take no argument for it.
    return [
        "# Every program of a tensor reads its step count, so the last to finish advances it.",
        *ticket_lines("tickets + owner", geometry, "" if oldest else ', sem="relaxed"'),
        f"last = (thread == 0) & (ticket == tl.load(row + {field('programs')}) - 1)",
        "tl.store(step_at + thread, step, mask=last)",
        "tl.store(tickets + owner + thread, 0, mask=last)",
    ]


def _read(variant: Variant) -> list[str]:
    """The tensors that the pass loads."""
    names = [name for name in variant.tensors() if name != "direction" or variant.phase == "apply"]
    return [*names, *map(scale_key, _coded(variant))]


def _coded(variant: Variant) -> tuple[str, ...]:
    return variant.moments if variant.quantized else ()


def _optional(variant: Variant) -> list[str]:
    """The moments that some tensors of a table may lack."""
    return [m.name for m in variant.rule.moments if m.when and m.name in variant.moments]


def _describe(variant: Variant) -> str:
    tensors = ", ".join(f"{name} {short(dtype)}" for name, dtype in variant.tensors().items())
    return (
        f"{tensors}; {variant.rounding} rounding{', stochastic moments' * variant.dither_moments}"
    )
