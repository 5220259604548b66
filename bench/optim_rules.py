"""SGD, Lion, Muon and 8-bit AdamW beside their peers and the memory floor, in wall time.

Usage: python -m bench.optim_rules [--compare=sgd,int8,muon,tiles,panels] [--toy]

The last two time the alternatives to the constants that the library has. A peer that is not
installed is left out: bitsandbytes, flashoptim.
"""

from __future__ import annotations

import functools
import importlib
import math
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch
from absl import app, flags
from torch import Tensor

from bench import contest, timing
from bench import optim as adamw
from bench.optim import BF16, FP32, Rows, Shapes
from truefold import optim
from truefold.optim.engine import matrix_batches
from truefold.optim.rules import newton_schulz
from truefold.optim.triton_step import update_kernel
from truefold.optim.triton_step.skeleton import Geometry

Make = Callable[[list[Tensor]], Any]

_LLAMA_LAYER: Shapes = [(2048, 2048), (512, 2048), (8192, 2048), (2048,)] * 2 + [(2048, 8192)]
MODELS = {
    "GPT-2": adamw.MODELS["GPT-2"],
    "Llama 3.2 1B": [(128256, 2048), *_LLAMA_LAYER * 16, (2048,)],
}
_EMBEDDINGS = {"GPT-2": 2, "Llama 3.2 1B": 1}
_NAMES = {FP32: "fp32", BF16: "bf16"}
_TOY = flags.DEFINE_bool("toy", False, "Only try the benchmark out: tiny tensors, on the CPU.")


def peer(path: str, **options: Any) -> Make:
    """Makes the optimizer at `path`, which is imported only then."""
    module, _, name = path.rpartition(".")
    return lambda params: getattr(importlib.import_module(module), name)(params, **options)


def hidden_matrices(model: str) -> Shapes:
    return [shape for shape in MODELS[model][_EMBEDDINGS[model] :] if len(shape) == 2]


def floor(shapes: Shapes, moved: float) -> float | None:
    """The time to move that many bytes for each element, at the rate of a plain kernel."""
    if _TOY.value:
        return None
    return adamw.floor_per_byte(FP32) * moved * sum(map(math.prod, shapes))


def race(
    shapes: Shapes,
    dtype: torch.dtype,
    rivals: Sequence[Make],
    error: float,
    microseconds: Callable[[adamw.Step], float] = adamw.microseconds,
) -> list[Any]:
    """Each rival's microseconds, if its first step is within a relative `error` of the first's."""
    if _TOY.value:
        shapes = [tuple(min(size, 96) // 4 for size in shape) for shape in shapes[:8]]
    expected: list[Tensor] = []

    def measure(make: Make) -> float:
        params = adamw.make(shapes, dtype, "cpu" if _TOY.value else "cuda")
        for param in params:
            param.detach().zero_()  # So that the weights after a step are that step.
        optimizer = make(params)
        optimizer.step()
        if isinstance(optimizer, optim.Optimizer) and not _TOY.value:
            assert {part.route for part in optim.explain(optimizer)} == {"gpu"}, "not our kernels"
        expected.append(torch.cat([param.detach().flatten()[:1000] for param in params]).float())
        distance = (expected[-1] - expected[0]).norm() / expected[0].norm()
        assert distance <= error, f"its first step is off by {distance:.1%}"
        if _TOY.value:
            return timing.wall_microseconds(optimizer.step, calls=1, runs=1)
        return microseconds(optimizer.step)

    return [contest.cell(f"rival {index}", measure, make) for index, make in enumerate(rivals)]


def sgd_table() -> Rows:
    yield "us a step", "floor", "ours", "peer", "ours / floor", "peer / ours"
    fused = functools.partial(peer, "torch.optim.SGD", fused=True)
    gpt2 = [("GPT-2", FP32), ("GPT-2", BF16)]
    cases: list[tuple[str, int, Make, Make, list[tuple[str, torch.dtype]]]] = [
        ("SGD", 3, optim.SGD, fused(), [*gpt2, ("Llama 3.2 1B", BF16)]),
        ("SGD, momentum", 5, functools.partial(optim.SGD, momentum=0.9), fused(momentum=0.9), gpt2),
        ("Lion", 5, optim.Lion, peer("bitsandbytes.optim.Lion"), gpt2),
    ]
    for name, accesses, ours, other, sets in cases:
        for model, dtype in sets:
            least = floor(MODELS[model], accesses * dtype.itemsize)
            mine, theirs = race(MODELS[model], dtype, [ours, other], error=0.02)
            ratios = contest.ratio(mine, least), contest.ratio(theirs, mine)
            yield f"{name}, {model}, {_NAMES[dtype]}", least, mine, theirs, *ratios


def int8_table() -> Rows:
    yield (
        "AdamW, us a step",
        "floor",
        "ours",
        "8-bit",
        "FlashAdamW",
        "bitsandbytes",
        "8-bit / floor",
    )
    rivals: list[Make] = [
        optim.AdamW,
        functools.partial(optim.AdamW, state_dtype=torch.int8),
        peer("flashoptim.FlashAdamW", master_weight_bits=None),
        peer("bitsandbytes.optim.AdamW8bit"),
    ]
    for model, dtype in [("GPT-2", FP32), ("GPT-2", BF16), ("Llama 3.2 1B", BF16)]:
        least = floor(MODELS[model], 3 * dtype.itemsize + 2 * 2.125)
        times = race(MODELS[model], dtype, rivals, error=0.02)
        yield f"{model}, {_NAMES[dtype]}", least, *times, contest.ratio(times[1], least)


def muon_table() -> Rows:
    yield "Muon on hidden matrices, us a step", "ours", "torch's", "torch's / ours"
    for model in MODELS:
        for dtype in (FP32, BF16):
            rivals: list[Make] = [optim.Muon, peer("torch.optim.Muon")]
            mine, theirs = race(hidden_matrices(model), dtype, rivals, error=0.1)
            yield f"{model}, {_NAMES[dtype]}", mine, theirs, contest.ratio(theirs, mine)


def tiles_table() -> Rows:
    yield "GPT-2 in bf16", "chunk, block, strided block, warps, prefetch", "us of the GPU's time"

    def stepped_once(make: Make, geometry: Geometry, params: list[Tensor]) -> Any:
        optimizer = make(params)
        with mock.patch.object(update_kernel, "geometry_of", lambda _: geometry):
            optimizer.step()
        return optimizer

    narrow = [(2048, 512, 256, 2, False), (2048, 512, 256, 2, True), (8192, 512, 256, 2, True)]
    coded = [(4096, 256, 64, 1, False), (2048, 256, 64, 1, True), (4096, 512, 128, 2, True)]
    cases: list[tuple[str, Make, bool, list[tuple[int, int, int, int, bool]]]] = [
        ("SGD", optim.SGD, False, narrow),
        ("AdamW", optim.AdamW, False, narrow),
        ("8-bit AdamW", functools.partial(optim.AdamW, state_dtype=torch.int8), True, coded),
    ]
    for name, make, quantized, others in cases:
        geometries = [update_kernel.GEOMETRIES[True, quantized], *map(Geometry._make, others)]
        rivals = [functools.partial(stepped_once, make, geometry) for geometry in geometries]
        times = race(MODELS["GPT-2"], BF16, rivals, 1e-3, timing.gpu_microseconds)
        for geometry, time in zip(geometries, times, strict=True):
            yield name, ", ".join(map(str, geometry)), time


def panels_table() -> Rows:
    yield "Muon in bf16, us a step: panel rows, most panels, pairing ratio, batch", *MODELS
    names = ("PANEL_ROWS", "MOST_PANELS", "PAIRING_RATIO")
    usual = (*(getattr(newton_schulz, name) for name in names), matrix_batches.BATCH_ELEMENTS)
    others = [
        (512, 1, 2, 1 << 27),
        (512, 2, 2, 1 << 27),
        (256, 4, 2, 1 << 27),
        (512, 4, 99, 1 << 27),
        (512, 4, 2, 1 << 28),
    ]
    for *values, batch in [usual, *others]:
        with (
            mock.patch.dict(vars(newton_schulz), zip(names, values, strict=True)),
            mock.patch.object(matrix_batches, "BATCH_ELEMENTS", batch),
        ):
            times = [race(hidden_matrices(model), BF16, [optim.Muon], 0)[0] for model in MODELS]
        yield ", ".join(map(str, [*values, batch])), *times


TABLES = {
    "sgd": sgd_table,
    "int8": int8_table,
    "muon": muon_table,
    "tiles": tiles_table,
    "panels": panels_table,
}
_COMPARE = flags.DEFINE_list("compare", ["sgd", "int8", "muon"], "Which tables to print.")


def main(argv: Sequence[str]) -> None:
    if len(argv) > 1 or not set(_COMPARE.value) <= set(TABLES):
        raise app.UsageError(f"--compare takes some of {','.join(TABLES)}")
    if not _TOY.value:
        timing.require_gpu()
    print(timing.machine())
    for name in _COMPARE.value:
        contest.cell(name, adamw.show, TABLES[name]())


if __name__ == "__main__":
    app.run(main)
