"""A program's inputs: described by a few words, and made from them on any device."""

import functools
import math
from dataclasses import dataclass

import torch

TYPES = {
    "boolean": torch.bool,
    "uint8": torch.uint8,
    "int8": torch.int8,
    "int16": torch.int16,
    "int32": torch.int32,
    "int64": torch.int64,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "float32": torch.float32,
    "float64": torch.float64,
}
FLOATS = [name for name, dtype in TYPES.items() if dtype.is_floating_point]
LAYOUTS = ("contiguous", "reversed", "channels_last", "strided", "unaligned", "expanded")

# In a shape, the size that may differ from call to call.
ROWS = "n"
# How many edge values each type has. A square of this side holds every pair of them.
EDGES = 16

# Neither 0 nor -1, in any integer type: to divide by those is undefined, or ends the process.
_DIVISORS = (1, 2, 3, -3, 7, -5, 101, -2)
_TIES = (-2, -1, -0.5, 0, 0, 0.3, 0.5, 0.8, 1, 1, 1.2, 1.5, 2, 2.5, 3)
_SPECIAL = (math.nan, math.inf, -math.inf, 0.0, -0.0, 1e4, -300.0, 1e-4)


@dataclass(frozen=True)
class Input:
    """One argument of a program.

    Attributes:
        values: "normal", "positive", "ties", "special", "divisors", "indices" below `bound`,
            or the type's edge values along "rows", "columns" or "diagonals".
    """

    name: str
    shape: tuple
    dtype: str
    values: str = "normal"
    seed: int = 0
    layout: str = "contiguous"
    requires_grad: bool = False
    bound: int = 0

    def make(self, rows, device):
        """A new leaf tensor."""
        storage, geometry = _laid_out(self, rows)
        tensor = storage.to(device, copy=True).as_strided(*geometry).detach()
        return tensor.requires_grad_(self.requires_grad)


@functools.lru_cache(maxsize=1024)
def _laid_out(spec, rows):
    shape = [rows if size == ROWS else size for size in spec.shape]
    order = list(range(len(shape)))  # From the outermost dim in memory to the innermost.
    if spec.layout == "reversed":
        order.reverse()
    elif spec.layout == "channels_last":
        order = order[:1] + order[2:] + order[1:2]
    strides, step = [0] * len(shape), 2 if spec.layout == "strided" else 1
    for dim in reversed(order):
        strides[dim], step = step, step * shape[dim]
    offset, values = int(spec.layout == "unaligned"), _values(spec, shape)
    storage = torch.full((step + offset,), 77).to(values.dtype)
    storage.as_strided(shape, strides, offset).copy_(values)
    if spec.layout == "expanded" and shape:
        strides[0] = 0
    return storage, (shape, strides, offset)


def _values(spec, shape):
    dtype, generator = TYPES[spec.dtype], torch.Generator().manual_seed(spec.seed)

    def among(choices):
        return choices[torch.randint(len(choices), shape, generator=generator)]

    if spec.values == "indices":
        return among(torch.arange(spec.bound)).to(dtype)
    if spec.values == "divisors":
        return among(torch.tensor(_DIVISORS)).to(dtype)
    if spec.values in ("rows", "columns", "diagonals"):
        at = torch.arange(math.prod(shape)).view(shape) + spec.seed
        row, column = at // EDGES, at % EDGES
        at = {"rows": row, "columns": column, "diagonals": 3 * row + 5 * column}[spec.values]
        return _edges(dtype)[at % EDGES]
    values = torch.randn(shape, generator=generator, dtype=torch.float64)
    if spec.values == "ties":
        values = among(torch.tensor(_TIES, dtype=torch.float64))
    elif spec.values == "positive":
        values = values.abs() + 0.1
    if dtype is torch.bool:
        return values > 0.3
    if not dtype.is_floating_point:
        values = (values * (2 if spec.values == "ties" else 20)).long()
    if spec.values == "special":
        special = torch.tensor(_SPECIAL) if dtype.is_floating_point else _edges(dtype)
        # Rare enough that some rows have none.
        rare = torch.rand(shape, generator=generator) < 1 / (2 + max(shape, default=0))
        values = torch.where(rare, among(special).to(values.dtype), values)
    return values.to(dtype)


def _edges(dtype):
    if dtype is torch.bool:
        return torch.arange(EDGES) % 3 == 0
    if dtype.is_floating_point:
        info = torch.finfo(dtype)
        plain = [0.0, -0.0, 1, -1, 0.2, -0.5, 1.2, 2, -3, 2.5, 300]
        limits = [info.tiny, info.max, math.inf, -math.inf, math.nan]
        return torch.tensor(plain + limits, dtype=torch.float64).to(dtype)
    info = torch.iinfo(dtype)
    # 257, 2049 and 2**24 + 1 are the first that bfloat16, float16 and float32 cannot hold.
    plain = [0, 1, -1, 2, -3, 7, 44, 127, 200, 257, 300, 2049, 2**24 + 1, -(2**31) - 5]
    return torch.tensor([*plain, info.min, info.max]).to(dtype)
