"""The reductions, shapes and types that are measured, and the floor that each is held to."""

from __future__ import annotations

import functools
import itertools
import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from bench import timing
from truefold import reductions
from truefold.compat import routes
from truefold.compat.kernel import KernelSource, Param

OPERATIONS = ("argmax", "max", "sum", "var_mean", "logsumexp", "softmax")
DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}
# The sizes, the reduced dim, and perhaps the dim that is contiguous in place of the last.
Geometry = tuple[tuple[int, ...], int | None] | tuple[tuple[int, ...], int, int]
SHAPES: list[Geometry] = [
    ((1028, 1028), 1),
    ((1, 131072), 1),
    ((64, 131072), 1),
    ((32768, 4096), 1),
    ((4096, 50257), 1),
    ((4194304, 8), 1),
    ((1048576, 100), 1),
    ((32768, 4096), 0),
    ((2097152, 16), 0),
    ((16, 21, 512, 512), 1),
    ((2**27,), None),
]
# Awkward ones: odd, narrow, between the rule's thresholds, transposed and channels-last.
OTHER_SHAPES: list[Geometry] = [
    ((8388608, 5), 1),
    ((2000000, 33), 1),
    ((524288, 256), 1),
    ((131072, 768), 1),
    ((100000, 1001), 1),
    ((20000, 5000), 1),
    ((300, 300007), 1),
    ((3, 20000000), 0),
    ((20001, 4097), 0),
    ((16000000, 3), 0),
    ((256, 512, 768), 1),
    ((130000, 513), 1),
    ((65536, 256, 3), 1),
    ((64, 1000000), 0),
    ((4096, 16384), 0, 0),
    ((16, 21, 512, 512), 1, 1),
]


def random_shapes(seed: int, count: int = 12) -> list[Geometry]:
    """Matrices of log-uniform widths. Two in three are folded along their rows."""
    rng, shapes = random.Random(seed), list[Geometry]()
    for number in range(count):
        width = round(2 ** rng.uniform(3, 17))
        shapes.append(((round(2 ** rng.uniform(26, 27)) // width, width), int(number % 3 > 0)))
    return shapes


# The shared memory of one multiprocessor of an H100. A longer row is read twice by softmax.
_ON_CHIP_BYTES = 227 * 1024
_SECTOR_BYTES = 32

_MOVE = """
@triton.jit
def move(source, target, reads, writes):
    index = tl.program_id(0) * {block} + tl.arange(0, {block})
    words = tl.load(source + index, mask=index < reads, other=1)
    tl.store(target + index, words, mask=index < writes)
    # No word is negative, but the compiler cannot know, and must keep every load.
    if tl.min(words, 0) < 0:
        tl.store(target, 0)
"""


@dataclass(frozen=True)
class Case:
    operation: str
    dtype: str
    shape: tuple[int, ...]
    dim: int | None
    inner: int = -1

    @property
    def label(self) -> str:
        sizes = " x ".join(map(str, self.shape))
        order = "" if self.inner < 0 else f" with dim {self.inner} contiguous"
        return f"{sizes}{order}, {'all' if self.dim is None else self.dim}"

    @property
    def input_bytes(self) -> int:
        return math.prod(self.shape) * torch.finfo(DTYPES[self.dtype]).bits // 8

    def tensor(self, device: str = "cuda") -> torch.Tensor:
        return _last_tensor(self.shape, self.inner, self.dtype, device)

    def function(self, module: Any = reductions) -> Callable[[torch.Tensor], Any]:
        """The call, of our function or of torch's."""
        function, dim = getattr(module, self.operation), self.dim or 0
        return lambda x: function(x, dim)

    def traffic(self) -> tuple[int, int]:
        """The bytes that this call must read, and write."""
        x, dim = _tensor(self.shape, self.inner, self.dtype, "meta"), self.dim or 0
        results = self.function(torch)(x)
        results = [results] if isinstance(results, torch.Tensor) else results
        row_bytes = self.shape[dim] * (x.element_size() if x.stride(dim) == 1 else _SECTOR_BYTES)
        passes = 2 if self.operation == "softmax" and row_bytes > _ON_CHIP_BYTES else 1
        return passes * self.input_bytes, sum(r.numel() * r.element_size() for r in results)

    def floor_microseconds(self) -> float:
        """A plain kernel that reads and writes as many bytes."""
        return _floor(*self.traffic())


def cases(shapes: list[Geometry], operations: tuple[str, ...] = OPERATIONS) -> list[Case]:
    return [
        Case(operation, dtype, *geometry)
        for geometry, dtype, operation in itertools.product(shapes, DTYPES, operations)
    ]


def _tensor(shape: tuple[int, ...], inner: int, dtype: str, device: str) -> torch.Tensor:
    in_memory = torch.empty(shape, device="meta").movedim(inner, -1).shape
    return torch.randn(in_memory, dtype=DTYPES[dtype], device=device).movedim(-1, inner)


_last_tensor = functools.lru_cache(maxsize=1)(_tensor)


@functools.cache
def _floor(read_bytes: int, written_bytes: int) -> float:
    """The best of a few plain kernels, so that the floor is not an easy one."""
    reads, writes = (-(-count // 64) * 16 for count in (read_bytes, written_bytes))
    source = torch.randint(1, 2**30, (reads,), dtype=torch.int32, device="cuda")
    target = torch.empty(max(writes, 16), dtype=torch.int32, device="cuda")
    params = (
        *(Param(name, "*i32", True) for name in ("source", "target")),
        *(Param(name, "i32", True) for name in ("reads", "writes")),
    )
    times = []
    for block, warps in ((1024, 4), (2048, 4), (4096, 8), (16384, 16)):
        text = _MOVE.format(block=block)
        kernel = routes.load(KernelSource("move", text, params, warps), source.device)
        grid = (-(-max(reads, writes) // block), 1, 1)
        launch = kernel.bind(grid, source.data_ptr(), target.data_ptr(), reads, writes)
        times.append(timing.gpu_microseconds(launch, runs=7))
    return min(times)
