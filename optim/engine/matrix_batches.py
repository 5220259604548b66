"""Runs a rule's matrix stage on batches of matrices of one shape, in bounded scratch.

A batch takes three steps: one pass writes its parameters' directions side by side, the rule
transforms them all at once, and a second pass applies them. The next batch reuses the memory.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from truefold.optim.engine import capture
from truefold.optim.engine.exchange import Exchange
from truefold.optim.engine.operands import Operands
from truefold.optim.engine.param_info import DIRECTION_DTYPE, ParamInfo, describe
from truefold.optim.engine.passes import Passes
from truefold.optim.options import GroupConfig

# How many elements are transformed at once, unless one matrix has more.
BATCH_ELEMENTS = 1 << 27


class _Kind(NamedTuple):
    """What the parameters of a batch share.

    Attributes:
        exchange: None if this rank has whole matrices.
    """

    group: int
    device: torch.device
    rows: int
    columns: int
    exchange: Exchange | None


class MatrixBatch:
    """A whole step for parameters of one kind."""

    def __init__(
        self, kind: _Kind, infos: Sequence[ParamInfo], operands: Operands, passes: Passes
    ) -> None:
        self._kind, self._numbers = kind, [info.number for info in infos]
        self._config = config = operands.structure.configs[kind.group]
        assert config.rule.matrix is not None
        self._stage = config.rule.matrix
        if kind.exchange is None:
            sizes = [operands.written[info.number].numel() for info in infos]
        else:
            sizes = [kind.exchange.slot] * kind.exchange.padded(len(infos))
        *starts, self._size = accumulate(sizes, initial=0)
        lr_scale = self._stage.lr_scale(kind.rows, kind.columns, config.settings)

        def placed(each: Sequence[ParamInfo]) -> list[ParamInfo]:
            pairs = zip(each, starts, strict=False)
            return [info._replace(direction=start, lr_scale=lr_scale) for info, start in pairs]

        applied = [describe(operands, i.slots, i.group, i.shard, "apply") for i in infos]
        self._before, self._after = passes.over(placed(infos)), passes.over(placed(applied))

    def run(self, operands: Operands, grad_norm: Tensor | None) -> None:
        """Queues the step. With no gradient, a direction is whatever was there, and goes unused."""
        if all(operands.grads[number] is None for number in self._numbers):
            return
        kind = self._kind
        directions = torch.empty(self._size, dtype=DIRECTION_DTYPE, device=kind.device)
        for each in self._before:
            each.run(operands, grad_norm, directions)
        options = operands.values[kind.group].by_name(self._config.rule)
        for name, value in options.items():
            if isinstance(value, Tensor):
                options[name] = capture.moved(value, kind.device, value.dtype).reshape(())
        if kind.exchange is None:
            directions = self._transform(directions, options)
        else:
            owned = kind.exchange.gather(directions, len(self._numbers))
            owned = self._transform(owned, options)
            directions = kind.exchange.scatter(owned, len(self._numbers))
        for each in self._after:
            each.run(operands, grad_norm, directions)

    def _transform(self, flat: Tensor, options: dict[str, Any]) -> Tensor:
        if not flat.numel():
            return flat
        rows, columns, settings = self._kind.rows, self._kind.columns, self._config.settings
        pieces = flat.view(-1, rows, columns).split(max(1, BATCH_ELEMENTS // (rows * columns)))
        if len(pieces) == 1:
            return self._stage.transform(pieces[0], options, settings).contiguous().view(-1)
        for piece in pieces:
            piece.copy_(self._stage.transform(piece, options, settings))
        return flat


def batches(
    infos: Sequence[ParamInfo], operands: Operands, passes: Passes
) -> Iterator[MatrixBatch]:
    """The batches of `infos`, which describe first passes. Every rank makes the same exchanges."""
    kinds: dict[_Kind, list[ParamInfo]] = defaultdict(list)
    for info in infos:
        config = operands.structure.configs[info.group]
        kinds[_kind(info, operands.written[info.number], config)].append(info)
    for kind, alike in kinds.items():
        if kind.exchange is None:
            largest, ranks = max(operands.written[info.number].numel() for info in alike), 1
        else:
            largest, ranks = math.prod(kind.exchange.shape), len(kind.exchange.boxes)
        most = max(1, BATCH_ELEMENTS // max(largest, 1)) * ranks
        for start in range(0, len(alike), most):
            yield MatrixBatch(kind, alike[start : start + most], operands, passes)


def _kind(info: ParamInfo, param: Tensor, config: GroupConfig) -> _Kind:
    assert config.rule.matrix is not None
    shape = info.shard.shape if info.shard else tuple(param.shape)
    stack = config.rule.matrix.stack_dims(len(shape), config.settings)
    exchange = Exchange.of(info.shard, param, stack) if info.shard else None
    return _Kind(info.group, info.device, shape[stack], math.prod(shape[stack + 1 :]), exchange)
