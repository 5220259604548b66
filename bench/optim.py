"""AdamW's step beside torch's and beside the memory floor, in wall time with the host's work.

Usage: python -m bench.optim [--tables=step,clip,rounding,layouts,scaling,cpu]
"""

from __future__ import annotations

import functools
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from absl import app, flags
from torch import Tensor

from bench import contest, table, timing
from truefold import optim
from truefold.compat import routes
from truefold.compat.kernel import KernelSource, Param

Shapes = list[tuple[int, ...]]
Step = Callable[[], object]
Rows = Iterator[Sequence[object]]

FP32, BF16 = torch.float32, torch.bfloat16


def gpt2(layers: int, width: int) -> Shapes:
    """The shapes of GPT-2's parameters."""
    norm: Shapes = [(width,), (width,)]
    linears = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    block = norm * 2 + [shape for linear in linears for shape in (linear, linear[1:])]
    return [(50257, width), (1024, width), *block * layers, *norm]


MODELS: dict[str, Shapes] = {
    "GPT-2": gpt2(12, 768),
    "GPT-2 large": gpt2(36, 1280),
    "LoRA": [(16, 4096), (4096, 16)] * 448,
}
SETS = [*itertools.product(("GPT-2", "GPT-2 large"), (FP32, BF16)), ("LoRA", FP32)]

# Long enough to hide the host's work before a run's first launch.
_RUN_MICROSECONDS = 3e4

_FLOOR = """
@triton.jit
def floor(p, g, m, v):
    at = tl.program_id(0).to(tl.int64) * {block} + tl.arange(0, {block})
    x, y, z, w = tl.load(p + at), tl.load(g + at), tl.load(m + at), tl.load(v + at)
    larger = (x + y).to(tl.float32) > (z + w).to(tl.float32)
    tl.store(p + at, tl.where(larger, z, y))
    tl.store(m + at, tl.where(larger, w, x))
    tl.store(v + at, tl.where(larger, x, z))
"""


def make(shapes: Shapes, dtype: torch.dtype, device: str = "cuda") -> list[Tensor]:
    """Parameters with gradients, the same at each call."""
    torch.manual_seed(0)
    params = [torch.nn.Parameter(torch.randn(s, dtype=dtype, device=device)) for s in shapes]
    for param in params:
        param.grad = torch.randn_like(param)
    return list(params)


def microseconds(step: Step) -> float:
    """Back-to-back steps. A model is many times the L2 cache, so none finds its data there."""
    calls = round(_RUN_MICROSECONDS / timing.wall_microseconds(step, calls=1, runs=1))
    return timing.wall_microseconds(step, calls=min(max(calls, 1), 50), runs=3)


def floor(model: str, dtype: torch.dtype) -> float:
    """The time to read four arrays of the model's size and write three."""
    return floor_per_byte(dtype) * 7 * dtype.itemsize * sum(map(math.prod, MODELS[model]))


@functools.cache
def floor_per_byte(dtype: torch.dtype) -> float:
    """From the best of a few kernels that only read four long arrays and write three."""
    size = (1 << 31) // dtype.itemsize
    arrays = [torch.randn(size, dtype=dtype, device="cuda") for _ in range(4)]
    addresses = [array.data_ptr() for array in arrays]
    kind = {FP32: "*fp32", BF16: "*bf16"}[dtype]
    params = tuple(Param(name, kind, divisible_by_16=True) for name in "pgmv")
    launches = []
    for block in (512, 1024, 2048):
        source = KernelSource("floor", _FLOOR.format(block=block), params)
        kernel = routes.load(source, arrays[0].device)
        launches.append(functools.partial(kernel.launch, (size // block, 1, 1), *addresses))
    least = min(timing.wall_microseconds(launch, calls=2, runs=3) for launch in launches)
    return least / (7 * dtype.itemsize * size)


def ours(params: list[Tensor], *, exposed: bool = False, **options: Any) -> Step:
    """Our step after a checkpoint, as a kernel on a GPU. With `exposed`, `.state` was read too."""
    optimizer = optim.AdamW(params, **options)
    optimizer.step()
    optimizer.state_dict()
    if exposed:
        assert optimizer.state
    assert all(part.route == "gpu" for part in optim.explain(optimizer)) or params[0].is_cpu
    return optimizer.step


def theirs(params: list[Tensor], max_grad_norm: float | None = None, **options: Any) -> Step:
    """torch's step. Like `ours`, it has been taken once."""
    optimizer = torch.optim.AdamW(params, **options)

    def step() -> None:
        if max_grad_norm is not None:
            torch.nn.utils.clip_grad_norm_(params, max_grad_norm)
        optimizer.step()

    step()
    return step


def race(
    shapes: Shapes,
    dtype: torch.dtype,
    rivals: Sequence[Callable[[list[Tensor]], Step]],
    *,
    moving: bool = False,
    device: str = "cuda",
) -> list[float]:
    """Each rival's time, once its first step has matched the first rival's."""
    times, expected = [], None
    for rival in rivals:
        params = make(shapes, dtype, device)
        step = rival(params)
        result = torch.cat([param.detach().flatten()[:1000] for param in params])
        expected = result if expected is None else expected
        torch.testing.assert_close(result, expected, atol=5e-5, rtol=4 * torch.finfo(dtype).eps)
        if moving:
            times.append(_with_moving_gradients(step, params))
        else:
            times.append(microseconds(step) if device == "cuda" else _on_cpu(step))
        del params, step
    return times


def _on_cpu(step: Step) -> float:
    return timing.wall_microseconds(step, calls=1, runs=5)


def _with_moving_gradients(step: Step, params: list[Tensor]) -> float:
    """The time of `step` on new gradients, at other addresses, each time."""
    sets = itertools.cycle([[torch.randn_like(param) for param in params] for _ in range(3)])
    on_host = []

    def moved() -> None:
        for param, grad in zip(params, next(sets), strict=True):
            param.grad = grad
        start = time.perf_counter()
        step()
        on_host.append(time.perf_counter() - start)

    microseconds(moved)
    # Assigning the gradients is left out, so the GPU must not use that time to catch up.
    return max(1e6 * statistics.median(on_host), microseconds(step))


def _name(model: str, dtype: torch.dtype) -> str:
    return f"{model}, {'fp32' if dtype == FP32 else 'bf16'}"


def step_table() -> Rows:
    yield "us a step", "floor", "ours", "fused", "foreach", "ours / floor", "fused / ours"
    rivals = [functools.partial(ours)]
    rivals += [functools.partial(theirs, fused=True), functools.partial(theirs, foreach=True)]
    for model, dtype, moving in [*((*each, False) for each in SETS), ("LoRA", FP32, True)]:
        least = floor(model, dtype)
        mine, fused, foreach = race(MODELS[model], dtype, rivals, moving=moving)
        name = _name(model, dtype) + ", gradients move" * moving
        yield name, least, mine, fused, foreach, mine / least, fused / mine


def clip_table() -> Rows:
    yield "us a clipped step", "floor", "ours", "clip + fused", "ours / floor", "theirs / ours"
    rivals = [
        functools.partial(ours, max_grad_norm=1.0),
        functools.partial(theirs, max_grad_norm=1.0, fused=True),
    ]
    for model, dtype in SETS:
        least = floor(model, dtype) * 8 / 7  # The gradients are read twice.
        mine, fused = race(MODELS[model], dtype, rivals)
        yield _name(model, dtype), least, mine, fused, mine / least, fused / mine


def rounding_table() -> Rows:
    yield "GPT-2", "bytes an element", "floor", "us a step", "ours / floor", "temporary bytes"
    shapes = MODELS["GPT-2"]
    per_byte = floor_per_byte(BF16) * sum(map(math.prod, shapes))
    cases: list[tuple[torch.dtype, dict[str, Any], int]] = [
        (BF16, {"rounding": "stochastic"}, 14),
        (BF16, {"rounding": "kahan"}, 18),
        (FP32, {"state_dtype": BF16}, 20),
        (FP32, {"amsgrad": True}, 36),
        (FP32, {"max_grad_norm": 1.0}, 32),
    ]
    for dtype, options, moved in cases:
        step = ours(make(shapes, dtype), **options)
        mine, least = microseconds(step), per_byte * moved
        name = _name("", dtype)[2:] + "".join(f", {k}={v}" for k, v in options.items())
        yield name, moved, least, mine, mine / least, timing.extra_bytes(step)


def layouts_table() -> Rows:
    yield "GPT-2's gradients", "floor", "us a step", "ours / floor"
    shapes = MODELS["GPT-2"]
    layouts: dict[str, Callable[[Tensor], Tensor]] = {
        "unaligned": lambda p: p.new_empty(p.numel() + 1)[1:].view_as(p).normal_(),
        "transposed": lambda p: p.new_empty(p.shape[::-1]).t().normal_(),
    }
    for (name, gradient), dtype in itertools.product(layouts.items(), (FP32, BF16)):
        params = make(shapes, dtype)
        for param in params:
            param.grad = gradient(param)
        mine, least = microseconds(ours(params)), floor("GPT-2", dtype)
        yield _name(name, dtype), least, mine, mine / least


def scaling_table() -> Rows:
    yield "tensors of 1024 elements", "ours", "after .state", "fused", "ours, for each tensor"
    rivals = [functools.partial(ours, exposed=exposed) for exposed in (False, True)]
    rivals += [functools.partial(theirs, fused=True)]
    for count in (10, 100, 1000, 10000):
        mine, exposed, fused = race([(1024,)] * count, FP32, rivals)
        yield count, mine, exposed, fused, mine / count


def cpu_table() -> Rows:
    yield f"ms on {torch.get_num_threads()} CPU threads", "ours", "torch's default", "theirs / ours"
    cases: list[tuple[str, Shapes, torch.dtype, dict[str, Any]]] = [
        ("GPT-2", MODELS["GPT-2"], FP32, {}),
        ("GPT-2", MODELS["GPT-2"], BF16, {}),
        ("GPT-2, clipped", MODELS["GPT-2"], FP32, {"max_grad_norm": 1.0}),
        ("LoRA", MODELS["LoRA"], FP32, {}),
        ("1000 tiny tensors", [(64,)] * 1000, FP32, {}),
        ("1000 tiny tensors, clipped", [(64,)] * 1000, FP32, {"max_grad_norm": 1.0}),
    ]
    for name, shapes, dtype, options in cases:
        rivals = [functools.partial(rival, **options) for rival in (ours, theirs)]
        mine, default = race(shapes, dtype, rivals, device="cpu")
        yield _name(name, dtype), mine / 1e3, default / 1e3, default / mine


TABLES = {
    "step": step_table,
    "clip": clip_table,
    "rounding": rounding_table,
    "layouts": layouts_table,
    "scaling": scaling_table,
    "cpu": cpu_table,
}
_TABLES = flags.DEFINE_list(
    "tables", list(TABLES), "Which tables to print. All but cpu need a GPU."
)


def show(rows: Rows) -> None:
    """Prints a table, whose first row is its header."""
    header, *body = rows
    print(f"\n{table.markdown([str(cell) for cell in header], body)}", flush=True)


def main(argv: Sequence[str]) -> None:
    if len(argv) > 1 or not set(_TABLES.value) <= set(TABLES):
        raise app.UsageError(f"the only argument is --tables, some of {','.join(TABLES)}")
    if set(_TABLES.value) != {"cpu"} and not torch.cuda.is_available():
        raise app.UsageError("there is no GPU: only --tables=cpu runs without one")
    print(timing.machine())
    for name in _TABLES.value:
        contest.cell(name, show, TABLES[name]())


if __name__ == "__main__":
    app.run(main)
