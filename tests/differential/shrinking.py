"""Makes a failing batch as small as it can be while it still fails."""

import dataclasses
import time

from tests.differential.checking import check
from tests.differential.tensors import ROWS


def shrink(verdict, device, seconds):
    """The verdict on the smallest failing batch that is found in that time."""
    deadline = time.monotonic() + seconds
    while True:
        for candidate in _smaller(verdict.batch, verdict.label):
            if time.monotonic() > deadline:
                return verdict
            found = [each for each in check(candidate, device) if _same_fault(each, verdict)]
            if found:
                verdict = found[0]
                break
        else:
            return verdict


def _same_fault(found, verdict):
    """A smaller program that raises where the first gave a wrong value has another fault."""
    kinds = {("it raised" in each.why, "eager raises" in each.why) for each in (found, verdict)}
    return found.status == "wrong" and len(kinds) == 1


def _smaller(batch, label):
    programs = batch.programs
    if len(programs) > 1:
        yield batch.of(each for each in programs if each.label == label)
        for at in range(len(programs)):
            yield batch.of(programs[:at] + programs[at + 1 :])
    for at, program in enumerate(programs):
        for simpler in _simpler(program):
            yield batch.of([*programs[:at], simpler, *programs[at + 1 :]])
    if len(batch.rows) > 1:
        for rows in batch.rows:
            yield dataclasses.replace(batch, rows=(rows,))
    elif any(ROWS in each.shape for program in programs for each in program.inputs):
        for rows in range(1, min(batch.rows[0], 3)):
            yield dataclasses.replace(batch, rows=(rows,))
    if not batch.tl_reduce:
        yield dataclasses.replace(batch, tl_reduce=True)


def _simpler(program):
    for step in program.steps:
        if program.outputs != (step.name,):
            yield dataclasses.replace(program, outputs=(step.name,)).pruned()
    for step in reversed(program.steps):
        for operand in dict.fromkeys(step.operands) if step.name not in program.outputs else ():
            yield _bypassing(program, step.name, operand)
    for at, each in enumerate(program.inputs):
        for change in ({"layout": "contiguous"}, {"requires_grad": False}):
            if (plainer := dataclasses.replace(each, **change)) != each:
                inputs = (*program.inputs[:at], plainer, *program.inputs[at + 1 :])
                yield dataclasses.replace(program, inputs=inputs)


def _bypassing(program, name, operand):
    """The program in which the readers of `name` read `operand`."""
    steps = tuple(
        dataclasses.replace(
            step, operands=tuple(operand if x == name else x for x in step.operands)
        )
        for step in program.steps
    )
    return dataclasses.replace(program, steps=steps).pruned()
