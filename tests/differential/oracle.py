"""What a program should give, and whether what it gave is near enough."""

import contextlib
import itertools
from dataclasses import dataclass, field

import torch

from tests.differential.perturbation import Perturbed
from tests.differential.program import define, source

_TRIALS = 48
# A result may be this many times as far from eager's as the farthest trial is.
_SLACK = 2


@dataclass
class Outcome:
    """One call of one program.

    Attributes:
        gradients: For each input; None as a whole if there was no backward pass.
        inputs: As they are after the call.
    """

    outputs: list
    inputs: list
    gradients: list | None = None
    notes: set = field(default_factory=set)


def cotangent(output):
    """A gradient for `output`: exact in every type, with zeros and both signs."""
    steps = torch.arange(output.numel(), device=output.device).view(output.shape)
    return ((steps * 5 % 13 - 3) / 4).to(output.dtype)


def gradients(outputs, cotangents, inputs):
    """For each input; None as a whole if no output needs one."""
    pairs = [pair for pair in zip(outputs, cotangents, strict=True) if pair[0].requires_grad]
    leaves = [each for each in inputs if each.requires_grad and each.is_leaf]
    if not pairs or not leaves:
        return None
    roots, seeds = zip(*pairs, strict=True)
    found = torch.autograd.grad(roots, leaves, seeds, allow_unused=True)
    by_leaf = dict(zip(map(id, leaves), found, strict=True))
    return [by_leaf.get(id(each)) for each in inputs]


def eager(program, rows, mode, device, perturbed=None):
    """The outcome in torch. An error in the backward pass leaves the note "no backward"."""
    inputs = [each.make(rows, device) for each in program.inputs]
    function = define(source([program]))
    with getattr(torch, mode)(), perturbed or contextlib.nullcontext():
        outcome = Outcome(list(function(*inputs)), inputs)
    if mode == "enable_grad" and any(each.requires_grad for each in outcome.outputs):
        cotangents = list(map(cotangent, outcome.outputs))
        if perturbed:
            perturbed.backward = True
        try:
            with perturbed or contextlib.nullcontext():
                outcome.gradients = gradients(outcome.outputs, cotangents, inputs)
        except RuntimeError:
            if perturbed:
                raise
            outcome.notes.add("no backward")
    return outcome


def disagreement(program, found, expected, references, strides=True):
    """How `found` is wrong, or None. Whatever needed `references` is noted in `found`.

    `references` are other right outcomes. They are made one by one, while a difference remains.
    """
    doubts = []
    for place, what, ours, theirs in _pairs(program, found, expected):
        if ours is None or theirs is None:
            if ours is not theirs:
                return f"{what} is {_brief(ours)}, and eager's is {_brief(theirs)}"
            continue
        for quality, read in _qualities(place[0], theirs, strides):
            if read(ours) != read(theirs):
                return f"{what} has {quality} {read(ours)}, and eager's has {read(theirs)}"
        if (doubt := _Doubt(place, what, ours, theirs)).wrong.any():
            doubts.append(doubt)
    for reference in references if doubts else ():
        found.notes.add("needed a perturbed reference")
        doubts = [doubt for doubt in doubts if doubt.remains_beside(reference)]
        if not doubts:
            break
    return str(doubts[0]) if doubts else None


def references(program, rows, batch, device):
    """Other outcomes that are as right as eager's."""
    # Under inference mode, a dispatch mode sees composite operators whole.
    mode = "no_grad" if batch.mode == "inference_mode" else batch.mode
    for trial in range(_TRIALS):
        yield eager(program, rows, mode, device, Perturbed(trial, batch.keeps_fp32))


def _pairs(program, found, expected):
    inputs = [each.name for each in program.inputs]
    titles = {
        "outputs": program.outputs,
        "inputs": [f"{name}, after the call," for name in inputs],
        "gradients": [f"the gradient of {name}" for name in inputs],
    }
    for kind, names in titles.items():
        both = (getattr(each, kind) or itertools.repeat(None) for each in (found, expected))
        for number, (what, ours, theirs) in enumerate(zip(names, *both, strict=False)):
            yield (kind, number), what, ours, theirs


def _qualities(kind, expected, strides):
    yield "type", lambda x: x.dtype
    yield "shape", lambda x: list(x.shape)
    yield "device", lambda x: x.device
    if kind == "outputs" and strides:
        yield "requires_grad", lambda x: x.requires_grad
        # A view with gaps or overlaps has no equal among new tensors.
        if torch.empty_like(expected, device="meta").stride() == expected.stride():
            yield (
                "strides",
                lambda x: [s for s, n in zip(x.stride(), x.shape, strict=True) if n > 1],
            )


def _brief(tensor):
    return "None" if tensor is None else f"a tensor that starts {tensor.flatten()[:3].tolist()}"


class _Doubt:
    """The elements of one tensor that differ from eager's, and that nothing has yet excused."""

    def __init__(self, place, what, ours, theirs):
        self.place, self.what, self.dtype = place, what, theirs.dtype
        self.ours, self.theirs = _comparable(ours), _comparable(theirs)
        self.wrong = self._differ(self.ours, self.theirs)
        self.spread = torch.zeros(theirs.shape, dtype=torch.float64)
        if place[0] == "gradients":
            # Eager's formulas make NaN of zero times infinity, and better ones need not.
            self.wrong &= self.theirs.isfinite()

    def remains_beside(self, reference):
        kind, number = self.place
        other = getattr(reference, kind)[number]
        other, theirs = _comparable(other.detach().to(self.dtype)), self.theirs
        moved = self._differ(other, theirs)
        if not self.dtype.is_floating_point:
            self.wrong &= ~moved
            return self.wrong.any()
        # An element that the trials make finite, infinite or NaN by turns has no right value.
        self.wrong &= ~(moved & ~(other.isfinite() & theirs.isfinite()))
        self.spread = torch.fmax(self.spread, (other - theirs).abs())
        near = (self.ours - theirs).abs() <= _SLACK * self.spread
        self.wrong &= ~(near & (moved | (self.spread > 0)))
        return self.wrong.any()

    def _differ(self, a, b):
        differ = (a != b) & ~(a.isnan() & b.isnan())
        if self.dtype.is_floating_point and self.place[0] != "gradients":
            differ |= (a == 0) & (b == 0) & (a.signbit() != b.signbit())
        return differ

    def __str__(self):
        at = tuple(self.wrong.nonzero()[0].tolist())
        return (
            f"{self.what} is {self.ours[at].item()} at {list(at)}, and eager's is "
            f"{self.theirs[at].item()} (trials move it by {self.spread[at].item():.2g}; "
            f"{int(self.wrong.sum())} of {self.wrong.numel()} elements are wrong)"
        )


def _comparable(tensor):
    tensor = tensor.detach().cpu()
    return tensor.double() if tensor.is_floating_point() else tensor
