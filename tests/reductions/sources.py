"""The kernels that test_old_triton.py launches, for tools/old_triton.py to compile."""

from tests.reductions import heads, scans, selections, specimens
from truefold.reductions.inspection import kernels_of


def sources():
    for specimen in specimens.every_specimen():
        yield from kernels_of(specimen.function, specimen.meta)
    for function, args in specimens.composites("meta").values():
        yield from kernels_of(function, *args)
    for function, _, args, options in heads.specimens("meta").values():
        yield from kernels_of(function, *args, **options)
    for function, args, options in selections.specimens("meta").values():
        yield from kernels_of(function, *args, **options)
    for scan in scans.a_few_specimens():
        yield from scan.kernels()
