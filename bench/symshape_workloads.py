"""The shape arithmetic that bench/symshape.py times. Each runs on any library's symbolic ints.

A workload takes `lib`, which has `sym_min` and `sym_max`, and its sizes. It returns the sizes that
it computed, so that the libraries can be compared.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple


class Workload(NamedTuple):
    function: Callable[..., list[Any]]
    hints: tuple[int, ...]


def _allocate(lib: Any, shape: Sequence[Any]) -> Any:
    """What making a tensor asks of its sizes: their signs, its strides, and whether it is empty."""
    stride = 1
    for size in reversed(shape):
        assert size >= 0
        stride = stride * lib.sym_max(size, 1)
    count = math.prod(shape)
    assert count != 0
    return count


def _view(shape: Sequence[Any], *leading: Any) -> tuple[Any, ...]:
    """`view(*leading, -1)`."""
    count, known = math.prod(shape), math.prod(leading)
    assert count % known == 0
    return (*leading, count // known)


def _add(a: Sequence[Any], b: Sequence[Any]) -> None:
    for x, y in zip(a, b, strict=True):
        assert x == 1 or y == 1 or x == y


def transformer(lib: Any, batch: Any, tokens: Any, cached: Any) -> list[Any]:
    """GPT-2's twelve layers, with a key-value cache, a sliding window and tiled attention."""
    width, heads = 768, 12
    assert cached + tokens <= 1024
    x = (batch, tokens, width)
    sizes = []
    for _ in range(12):
        rows = _view(x, batch * tokens)
        sizes.append(_allocate(lib, (rows[0], 3 * width)))
        query = _view(x, batch, tokens, heads)
        keys = lib.sym_min(cached + tokens, 512)
        sizes.append(_allocate(lib, (batch, heads, keys, query[-1])))
        sizes.append(_allocate(lib, (batch * heads, tokens, keys)))
        padded = keys if keys % 8 == 0 else (keys + 7) // 8 * 8
        sizes.append(batch * heads * ((tokens + 63) // 64) * padded)
        merged = _view(query, batch, tokens)
        _add(x, merged)
        sizes.append(_allocate(lib, (batch, tokens, 4 * width)))
        assert sizes[-1] < 2**31
        _add(x, _view(rows, batch, tokens))
    return sizes


def conv_net(lib: Any, batch: Any, height: Any, width: Any) -> list[Any]:
    """ResNet-50: the stem, sixteen bottleneck blocks with their shortcuts, and the head."""
    sizes = []

    def window(x: Sequence[Any], channels: int, kernel: int, stride: int) -> tuple[Any, ...]:
        padded = [size + 2 * (kernel // 2) for size in x[2:]]
        assert all(size >= kernel for size in padded)
        out = (x[0], channels, *((size - (kernel - 1) - 1) // stride + 1 for size in padded))
        sizes.append(_allocate(lib, out))
        return out

    x = window(window((batch, 3, height, width), 64, 7, 2), 64, 3, 2)
    for stage, blocks in enumerate((3, 4, 6, 3)):
        channels = 64 << stage
        for block in range(blocks):
            stride = 2 if stage and not block else 1
            y = window(window(window(x, channels, 1, 1), channels, 3, stride), 4 * channels, 1, 1)
            _add(y, x if block else window(x, 4 * channels, 1, stride))
            x = y
    return [*sizes, *_view(x, batch)]


def launch(lib: Any, rows: Any, columns: Any, stride: Any) -> list[Any]:
    """Choosing a reduction's block, splits and grid, for eight limits on the block."""
    sizes = []
    for limit in (64 << k for k in range(8)):
        block = 8
        while block < limit and block < columns:
            block *= 2
        steps = (columns + block - 1) // block
        splits = lib.sym_min(steps, lib.sym_max(1056 // rows, 1)) if rows < 132 else 1
        wide = (rows - 1) * stride + columns >= 2**31
        aligned = stride % 16 == 0 and columns % 16 == 0
        sizes += [steps, rows * splits * (8 if wide else 4), block if aligned else 1]
    return sizes


def polynomials(lib: Any, a: Any, b: Any, c: Any) -> list[Any]:
    """Sums and products alone, each met once: no branch, and little for a cache to save."""
    return [(a + k) * (b + 2 * k) * c - k * a * c + (b - k) for k in range(1, 41)]


WORKLOADS = {
    "transformer": Workload(transformer, (4, 100, 29)),
    "conv net": Workload(conv_net, (8, 224, 200)),
    "launch": Workload(launch, (64, 3000, 3072)),
    "polynomials": Workload(polynomials, (3, 5, 7)),
}


# How the time grows. Each of these takes a ShapeEnv of ours and a number of steps.


def arithmetic(env: Any, steps: int) -> None:
    a, b = env.symbol(hint=5), env.symbol(hint=9)
    total = a
    for k in range(steps):
        total = total + (a + k) * b
        (total + k) // 8


def guards_on_one_symbol(env: Any, steps: int) -> None:
    n = env.symbol(hint=10**9 + 7)
    for k in range(steps):
        assert n > k and n % (k + 2) != 0
    assert env.holds(env.hints)


def guards_on_many_symbols(env: Any, steps: int) -> None:
    previous = env.symbol(hint=1)
    for k in range(steps):
        size, twin = env.symbol(hint=k + 2), env.symbol(hint=k + 2)
        assert previous < size and twin == size
        previous = twin
    assert env.holds(env.hints)


def one_long_sum(env: Any, steps: int) -> None:
    total = sum(env.symbol(hint=2) for _ in range(steps))
    assert total > 0


GROWTH = {
    "arithmetic": arithmetic,
    "guards on one symbol": guards_on_one_symbol,
    "guards on many symbols": guards_on_many_symbols,
    "one long sum": one_long_sum,
}
