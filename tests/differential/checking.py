"""Runs a batch on its path, and gives a verdict on each of its programs."""

import itertools
import traceback
import warnings
from dataclasses import dataclass, field

import torch

from tests.differential import oracle, paths
from tests.differential.program import Batch, define, source
from tests.differential.tensors import ROWS
from truefold import compat, reductions

# A kernel of the backend takes 24 buffers, and a case of the sweep has up to four.
_JOINED = 5


@dataclass
class Verdict:
    """What became of one program.

    Attributes:
        status: "agreed" if a kernel read its inputs and all was right; "raised" if it raised as
            eager does; "wrong"; or one that proves nothing: "in torch", "refused", "skipped".
        batch: For a wrong one, the programs that it ran with.
    """

    label: str
    status: str
    why: str = ""
    notes: set = field(default_factory=set)
    batch: Batch | None = None


def check(batch, device):
    """A verdict for each program."""
    flags = {} if batch.tl_reduce else {"tl_reduce": False}
    with warnings.catch_warnings(), compat.override(**flags), paths.scheduled(batch.schedule):
        warnings.simplefilter("ignore")
        verdicts, runnable, expected = [], [], {}
        for program in batch.programs:
            try:
                outcomes = _eager(program, batch, device)
                if "no backward" in outcomes[0].notes:
                    program = program.with_inputs(requires_grad=False)
                    outcomes = _eager(program, batch, device)
            except (RuntimeError, TypeError, OverflowError, IndexError) as error:
                verdicts.append(_must_raise(batch.of([program]), error, device))
            else:
                runnable.append(program)
                expected[program.label] = outcomes
        # One program whose backward pass is torch's would take the whole batch's with it.
        apart = [each for each in runnable if _spoils_backward(batch, each, device)]
        for part in ([each for each in runnable if each not in apart], apart):
            step = batch.traced or len(batch.programs)
            for start in range(0, len(part), step):
                verdicts += _check(batch.of(part[start : start + step]), expected, device)
        return verdicts


def _spoils_backward(batch, program, device):
    fused = batch.path == "fuse" and batch.mode == "enable_grad" and len(batch.programs) > 1
    if not (fused and any(each.requires_grad for each in program.inputs)):
        return False
    inputs = [each.make(batch.rows[0], device) for each in program.inputs]
    return paths.leaves_backward_to_torch(define(source([program])), inputs)


def _eager(program, batch, device):
    return [oracle.eager(program, rows, batch.mode, device) for rows in batch.rows]


def _must_raise(batch, error, device):
    (program,) = batch.programs
    try:
        _run(batch, None, device)
    except reductions.NotFusable as refusal:
        return Verdict(program.label, "refused", str(refusal))
    except Exception as ours:
        # Tracing wraps an error in its own, and a meta function may choose another class.
        if batch.path != "fuse" or isinstance(ours, RuntimeError | TypeError | type(error)):
            return Verdict(program.label, "raised")
        why = f"it raised {_line(ours)}, and eager raises {_line(error)}"
    else:
        why = f"it gave a result, and eager raises {_line(error)}"
    return Verdict(program.label, "wrong", why, batch=batch)


def _check(batch, expected, device):
    if not batch.programs:
        return []
    label, alone = batch.programs[0].label, len(batch.programs) == 1
    try:
        calls = _run(batch, expected, device)
    except Exception as error:
        if not alone:
            return _in_parts(batch, expected, device, error)
        if isinstance(error, reductions.NotFusable):
            return [Verdict(label, "refused", str(error))]
        if isinstance(error, paths.Untraceable) or _torch_is_wrong_too(batch, expected, device):
            return [Verdict(label, "skipped", f"torch's tracing fails: {_line(error)}")]
        return [Verdict(label, "wrong", _raised(error), batch=batch)]
    if batch.path == "fuse" and not alone and "kernel" not in calls[0][0].notes:
        parts = _by_route(batch, device)
        if len(parts) > 1:
            return [each for part in parts for each in _check(batch.of(part), expected, device)]
    verdicts = []
    for program, outcomes in zip(batch.programs, zip(*calls, strict=True), strict=True):
        why = _disagreement(batch, program, outcomes, expected, device)
        notes = set().union(*(each.notes for each in outcomes))
        if why is None:
            status = "agreed" if "kernel" in notes else "in torch"
            verdicts.append(Verdict(program.label, status, notes=notes - {"kernel"}))
        elif _torch_is_wrong_too(batch.of([program]), expected, device):
            verdicts.append(Verdict(program.label, "skipped", f"torch's tracing is wrong: {why}"))
        else:
            verdicts.append(Verdict(program.label, "wrong", why, batch=batch))
    return verdicts


def _in_parts(batch, expected, device, error):
    """A batch that raises is split, until the program to blame is alone."""
    refused, programs = isinstance(error, reductions.NotFusable), batch.programs
    parts = _by_route(batch, device) if refused else []
    if len(parts) < 2:
        parts = [programs[: len(programs) // 2], programs[len(programs) // 2 :]]
    verdicts = [each for part in parts for each in _check(batch.of(part), expected, device)]
    blamed = any(each.status in ("wrong", "skipped") for each in verdicts)
    if not (refused or blamed or isinstance(error, paths.Untraceable)):
        verdicts[0] = Verdict(verdicts[0].label, "wrong", _raised(error), batch=batch)
    return verdicts


def _by_route(batch, device):
    """The programs for which `fuse` has a kernel, together, and each of the others alone."""

    def fuses(program):
        inputs = [each.make(batch.rows[0], device) for each in program.inputs]
        try:
            with getattr(torch, batch.mode)():
                fused = reductions.fuse(define(source([program])))
                return reductions.explain(fused, *inputs).route != "aten"
        except Exception:
            return False

    fusable = list(filter(fuses, batch.programs))
    others = [[each] for each in batch.programs if each not in fusable]
    return [fusable, *others] if fusable else others


def _disagreement(batch, program, outcomes, expected, device):
    for rows, found, wanted in zip(batch.rows, outcomes, expected[program.label], strict=True):
        references = oracle.references(program, rows, batch, device)
        if why := oracle.disagreement(program, found, wanted, references, not batch.joined):
            return why if len(batch.rows) == 1 else f"with n = {rows}, {why}"
    return None


def _torch_is_wrong_too(batch, expected, device):
    """Whether the graph that export or Dynamo made differs from eager before we touch it."""
    if batch.path == "fuse":
        return False
    try:
        outcomes = [each for (each,) in _run(batch, expected, device, ours=False)]
    except Exception:
        return True
    return bool(_disagreement(batch, batch.programs[0], outcomes, expected, device))


def _run(batch, expected, device, ours=True):
    """For each of the batch's sizes, the outcome of each program."""
    specs = [each for program in batch.programs for each in program.inputs]
    function = define(source(batch.programs, _joining(batch, expected)))
    dynamic = [[d for d, size in enumerate(each.shape) if size == ROWS] for each in specs]
    with paths.launches(device) as seen:
        examples = [each.make(batch.rows[0], device) for each in specs]
        function = paths.through(
            batch.path, function, examples, dynamic if len(batch.rows) > 1 else None, ours
        )
        return [_call(batch, function, rows, device, seen) for rows in batch.rows]


def _joining(batch, expected):
    """Lines that connect outputs of one shape and change none, so that they share a kernel.

    The mask is as large as they are, since the backend joins kernels that share their main input.
    """
    if not (batch.joined and expected):
        return
    alike = {}
    for program in batch.programs:
        for name, x in zip(program.outputs, expected[program.label][0].outputs, strict=True):
            alike.setdefault((x.shape, program.inputs[0].shape), []).append(name)
    for names in alike.values():
        for at, name in enumerate(names):
            if at % _JOINED == 0:
                yield f"true = torch.ones({name}.shape, dtype=boolean, device={name}.device)"
            yield f"{name} = torch.where(true, {name}, {name}.detach())"


def _call(batch, function, rows, device, seen):
    inputs = [[each.make(rows, device) for each in program.inputs] for program in batch.programs]
    flat = list(itertools.chain(*inputs))
    seen.clear()
    with getattr(torch, batch.mode)():
        returned = function(*flat)
    forward = seen[:]
    names = [name for program in batch.programs for name in program.outputs]
    outputs = dict(zip(names, returned, strict=True))
    gradients, cotangents = None, {}
    if batch.mode == "enable_grad":
        cotangents = {name: oracle.cotangent(each) for name, each in outputs.items()}
        gradients = oracle.gradients(outputs.values(), cotangents.values(), flat)
    backward, supply = seen[len(forward) :], iter(gradients or itertools.repeat(None))
    outcomes = []
    for program, own in zip(batch.programs, inputs, strict=True):
        found = list(itertools.islice(supply, len(own)))
        outcome = oracle.Outcome([outputs[name] for name in program.outputs], own, found)
        if paths.touched(forward, own):
            outcome.notes.add("kernel")
        if found := [each for each in found if each is not None]:
            outcome.notes.add("gradients")
            if paths.touched(backward, own + found):
                outcome.notes.add("gradients from a kernel")
        outcomes.append(outcome)
    return outcomes


def _line(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def _raised(error):
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"it raised {_line(error)} (in {frame.name}, line {frame.lineno})"
