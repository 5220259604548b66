"""The route without our kernels: torch's fused step where it is right, and else its operations.

The operations run on pieces of a tensor. No temporary is as large as a parameter, and on the CPU
a piece stays in the cache from one operation to the next.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from truefold.compat.torch_internals import optimizer as internals
from truefold.optim.aten_step import fused
from truefold.optim.aten_step.schedule import Schedule
from truefold.optim.engine import capture, layout, quantization, rounding
from truefold.optim.engine.operands import Entry, Operands
from truefold.optim.engine.param_info import ParamInfo, math_dtype
from truefold.optim.engine.quantization import scale_key
from truefold.optim.rules.program import trace
from truefold.optim.rules.rule import Scalar

CPU_PIECE = 1 << 19
ACCELERATOR_PIECE = 1 << 22

Index = tuple[slice, ...]


def is_host(device: torch.device) -> bool:
    """Whether reading a value on `device` costs no wait."""
    return device.type == "cpu"


def widest_float(device: torch.device) -> torch.dtype:
    """fp64, on a device that has it."""
    return torch.float32 if device.type == "mps" else torch.float64


def clip_factor(limit: Scalar, norm: Scalar) -> Scalar:
    """What `torch.nn.utils.clip_grad_norm_` multiplies gradients by. NaN stays NaN."""
    factor = limit / (norm + 1e-6)
    return factor.clamp(max=1.0) if isinstance(factor, Tensor) else min(factor, 1.0)


class AtenUpdate:
    """One pass over parameters that share a group, a device and a variant."""

    def __init__(self, infos: Sequence[ParamInfo]) -> None:
        self._infos = infos
        self._device, self._variant = infos[0].device, infos[0].variant
        variant = self._variant
        self._program = trace(variant.rule, variant.moments, variant.phase, unfused=True)
        self._fused = variant.rule.fused if all(map(fused.is_fusable, infos)) else None
        self._dtypes = variant.tensors()
        self._in_place = set(self._dtypes.values()) == {variant.math} and not infos[0].obstacle
        self._on_host = is_host(self._device) and not any(info.obstacle for info in infos)

    def unscale(self, operands: Operands, grad_scale: Tensor) -> None:
        """Divides the gradients by GradScaler's scale, in place, as torch's optimizers do."""
        if self._variant.phase == "apply":
            return
        inverse = capture.moved(grad_scale, self._device, widest_float(self._device)).reciprocal()
        for info in self._infos:
            if (grad := operands.grads[info.number]) is not None:
                grad.mul_(inverse.reshape(()))

    def run(
        self, operands: Operands, grad_norm: Tensor | None, directions: Tensor | None = None
    ) -> None:
        """Takes the pass, on gradients that are already unscaled."""
        infos = [info for info in self._infos if operands.grads[info.number] is not None]
        found_inf, variant = operands.scaling.found_inf, self._variant
        skip = None if found_inf is None else self._scalar(found_inf)
        if not infos or (isinstance(skip, float) and skip):
            return
        skipped = skip != 0 if isinstance(skip, Tensor) else None
        found_inf = None if skipped is None else skipped.float()
        given = operands.values[infos[0].group]
        scalars = [self._scalar(value) for value in given.scalars]
        options = given._replace(scalars=scalars).by_name(variant.rule)
        clip: Scalar = 1.0
        if infos[0].clips and grad_norm is not None:
            clip = clip_factor(options["max_grad_norm"], self._scalar(grad_norm))

        if self._fused is not None and self._fused.suits(options, variant.moments):
            columns = _columns(infos, operands)
            factor = clip.to(variant.math) if isinstance(clip, Tensor) else clip
            fused.run(self._fused, columns, options, found_inf, factor, _piece_size(self._device))
            return

        @functools.cache
        def schedule_at(step: Scalar, lr_scale: float) -> Schedule:
            gain = -clip if options["maximize"] else clip
            inputs = {**options, "gain": gain, "step": step, "lr_scale": lr_scale}
            return Schedule(self._program, inputs, variant.math)

        entries = [operands.entry(info.slots) for info in infos]
        for info, entry, count in zip(infos, entries, self._count(entries, found_inf), strict=True):
            if directions is not None:
                shape = entry["param"].shape
                entry["direction"] = directions.narrow(0, info.direction, shape.numel()).view(shape)
            self._update(info, entry, schedule_at(count, info.lr_scale), skipped)

    def _count(self, entries: list[Entry], found_inf: Tensor | None) -> list[Scalar]:
        """This step's number for each entry, which it leaves as the entry's "step" too."""
        if not self._variant.counts:
            return [1.0] * len(entries)
        if self._variant.phase == "direction":
            # It is the second pass that stores the new count.
            for entry in entries:
                entry["step"] = entry["step"].clone()
        steps = [entry["step"] for entry in entries]
        internals.count_step(steps, found_inf)
        return torch.stack(steps).tolist() if self._on_host else list(map(self._scalar, steps))

    def _update(
        self, info: ParamInfo, entry: Entry, schedule: Schedule, skipped: Tensor | None
    ) -> None:
        variant = self._variant
        if entry["param"].is_complex():
            entry = {name: as_real(tensor) for name, tensor in entry.items()}
        model, tensors = entry["param"], {name: entry[name] for name in self._dtypes}
        if variant.quantized:
            for index, blocks in quantization.pieces(model.shape, _piece_size(self._device)):
                piece = {name: tensor[index] for name, tensor in tensors.items()}
                piece |= {key: entry[key][blocks] for key in map(scale_key, variant.moments)}
                self._update_copies(piece, schedule, _noise(info, entry, index), skipped)
            return
        for cut in _cuts(model):
            piece = tensors if cut is None else {name: x[cut] for name, x in tensors.items()}
            if self._in_place and skipped is None:
                for name, value in schedule.run(piece).items():
                    if value is not piece[name]:
                        piece[name].copy_(value)
            else:
                index = cut or tuple(slice(0, size) for size in model.shape)
                self._update_copies(piece, schedule, _noise(info, entry, index), skipped)

    def _update_copies(
        self, piece: Entry, schedule: Schedule, noise: rounding.Noise | None, skipped: Tensor | None
    ) -> None:
        """Runs `schedule` on copies in the dtype of the arithmetic, and rounds them back."""
        variant = self._variant

        def load(name: str) -> Tensor:
            if variant.quantized and name in variant.moments:
                scales, squared = piece[scale_key(name)], variant.is_squared(name)
                return quantization.decode(piece[name], scales, squared).to(variant.math)
            return piece[name].to(variant.math, copy=name in self._program.outputs)

        def store(name: str, value: Tensor, bits: Tensor | None = None) -> None:
            target = piece[name]
            if bits is not None:
                value = rounding.stochastic(value, target.dtype, bits)
            if skipped is not None:
                value = torch.where(skipped, target, value.to(target.dtype))
            target.copy_(value)

        wide = {name: load(name) for name in self._dtypes}
        if variant.rounding == "kahan":
            wide["param"].add_(wide["compensation"])
        results = schedule.run(wide)

        for name in variant.moments:
            squared, bits = variant.is_squared(name), None
            if noise is not None and variant.dither_moments:
                bits = (noise.for_codes if variant.quantized else noise.for_moment)(squared)
            if variant.quantized:
                codes, scales = quantization.encode(results[name], squared, bits)
                store(name, codes)
                store(scale_key(name), scales)
            else:
                store(name, results[name], bits)
        if variant.phase == "direction":
            store("direction", results["direction"])
            return
        bits = None if noise is None or variant.rounding == "nearest" else noise.for_param()
        store("param", results["param"], bits if variant.rounding == "stochastic" else None)
        if variant.rounding == "kahan":
            lost = results["param"] - piece["param"]
            store("compensation", lost.nan_to_num_(0.0, 0.0, 0.0), bits)

    def _scalar(self, value: Scalar) -> Scalar:
        """A number where the host can read it for nothing, and else a tensor on the device."""
        if not isinstance(value, Tensor):
            return value
        if self._on_host:
            return float(value.item())
        return capture.moved(value, self._device, widest_float(self._device)).reshape(())


def sum_of_squares(infos: Sequence[ParamInfo], operands: Operands) -> Tensor:
    """The squared norm of the gradients of `infos`, which share a device."""
    device = infos[0].device
    sums = [torch.zeros((), dtype=widest_float(device), device=device)]
    for info in infos:
        if (grad := operands.grads[info.number]) is not None:
            real = as_real(grad)
            for index in _cuts(real):
                piece = (real if index is None else real[index]).to(math_dtype(real.dtype))
                sums.append((piece * piece).sum())
    return torch.stack(sums).sum()


def _columns(infos: Sequence[ParamInfo], operands: Operands) -> dict[str, list[Tensor]]:
    written = operands.written
    columns: dict[str, list[Any]] = {
        name: [written[info.slots[name]] for info in infos] for name in infos[0].slots
    }
    columns["grad"] = [operands.grads[info.number] for info in infos]
    if any(map(Tensor.is_complex, columns["param"])):
        return {name: list(map(as_real, column)) for name, column in columns.items()}
    return columns


def _noise(info: ParamInfo, entry: Entry, index: Index) -> rounding.Noise | None:
    if not info.variant.random:
        return None
    return rounding.Noise(info.key, entry["step"], info.numbering, index)


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _piece_size(device: torch.device) -> int:
    return CPU_PIECE if device.type == "cpu" else ACCELERATOR_PIECE


def _cuts(tensor: Tensor) -> Sequence[Index | None]:
    """The pieces of `tensor`, or None for the whole. Not every subclass can be sliced."""
    limit = _piece_size(tensor.device)
    if tensor.numel() <= limit or not internals.is_ordinary(tensor):
        return [None]
    return list(layout.pieces(tensor.shape, tensor.stride(), limit))
