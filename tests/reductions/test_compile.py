"""Every Triton compiles every schedule and kind of reduction, with no GPU."""

import itertools
import re

import pytest
import torch

from tests.harness.process import run_python
from tests.reductions import heads, scans, selections, specimens
from tests.reductions.specimens import DTYPES, KINDS, REGIMES, Specimen
from truefold import compat, reductions
from truefold.compat import compiler
from truefold.reductions.inspection import kernels_of

needs_triton = pytest.mark.skipif(not compat.features().triton, reason="needs a Triton")

# The other kinds are these folds with other pointwise work.
FOLDS = ("argmax", "amax", "sum", "prod", "var_mean", "softmax", "top2")
TRITON_2_0 = (
    "arange broadcast_to exp load max maximum min minimum multiple_of pointer_type program_id "
    "store sum where bfloat16 float16 float32 float64 int8 int16 int32 int64 uint8"
)


def with_rotating_types():
    types = itertools.cycle(DTYPES)
    for regime, kind in itertools.product(REGIMES, FOLDS):
        yield Specimen(kind, regime, next(each for each in types if specimens.takes(kind, each)))


@needs_triton
@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize("specimen", list(with_rotating_types()), ids=str)
def test_it_compiles(specimen, arch):
    kernels = reductions.precompile(specimen.function, specimen.meta, arch=arch)
    assert len(kernels) == (2 if specimen.regime in ("split", "column") else 1)
    for kernel in kernels:
        assert kernel.cubin.startswith(b"\x7fELF")
        assert f"_{specimen.schedule}" in kernel.source.splitlines()[0]


@needs_triton
@pytest.mark.parametrize("name", specimens.composites("meta"))
def test_gathers_and_dependent_and_serial_folds_compile(name):
    function, args = specimens.composites("meta")[name]
    assert all(kernel.cubin for kernel in reductions.precompile(function, *args, arch="sm_90"))


@needs_triton
@pytest.mark.parametrize("name", ["rich", "entropy"])
def test_the_head_compiles_forward_and_backward(name):
    function, _, args, options = heads.specimens("meta")[name]
    kernels = reductions.precompile(function, *args, arch="sm_90", **options)
    assert all(kernel.cubin for kernel in kernels)
    assert any("def head_bias_gradient" in kernel.source for kernel in kernels)


@needs_triton
@pytest.mark.parametrize(
    "name",
    [
        "router, torch.int64",
        "columns, torch.bfloat16",
        "groups and threshold, torch.bfloat16",
        "sample, filtered",
    ],
)
def test_top_k_and_sampling_compile(name):
    function, args, options = selections.specimens("meta")[name]
    assert all(
        each.cubin for each in reductions.precompile(function, *args, arch="sm_90", **options)
    )
    with compat.override(tl_reduce=False):
        source = "".join(kernel.text for kernel in kernels_of(function, *args, **options))
    assert set(re.findall(r"\btl\.(\w+)", source)) <= set(TRITON_2_0.split())


@needs_triton
def test_the_keys_of_the_smallest_are_not_negated():
    """For sm_90, ptxas 12.8 loses one negation in a maximum of three."""
    x = torch.empty(2048, 4096, device="meta")
    maxima, *_ = reductions.precompile(reductions.topk, x, 2, largest=False, arch="sm_90")
    assert "def topk_maxima" in maxima.source and "neg.s32" not in maxima.ptx


@needs_triton
@pytest.mark.parametrize("regime", ["unrolled", "looped", "split", "column"])
def test_loads_are_wide_even_from_unaligned_rows(regime):
    if regime in ("split", "column") and not compat.features().tl_reduce:
        pytest.skip("Triton 2.0.0 counts a stride's alignment in bytes, and finds too little")
    specimen = Specimen("sum", regime, torch.float32)
    assert ".v4." in reductions.precompile(specimen.function, specimen.meta, arch="sm_90")[0].ptx


@pytest.mark.parametrize("kind", KINDS)
def test_with_the_flag_off_the_source_suits_triton_2_0(kind):
    with compat.override(tl_reduce=False):
        kernels = [
            kernel
            for specimen in specimens.every_specimen()
            if specimen.kind == kind
            for kernel in kernels_of(specimen.function, specimen.meta)
        ]
    used = {name for kernel in kernels for name in re.findall(r"\btl\.(\w+)", kernel.text)}
    assert "load" in used and used <= set(TRITON_2_0.split())


@needs_triton
@pytest.mark.parametrize(
    "specimen",
    [
        scans.Specimen("cumsum", "tiny rows", torch.float32),
        scans.Specimen("cummax", "long columns", torch.float32),
        scans.Specimen("cumsum", "few odd rows", torch.bfloat16),
        scans.Specimen("recurrence", "many rows", torch.bfloat16),
    ],
    ids=str,
)
def test_a_scan_compiles_with_wide_loads_in_either_direction(specimen):
    for kernel in compiler.compile_kernels(specimen.kernels(), "sm_90"):
        assert kernel.cubin.startswith(b"\x7fELF")
        assert ("tl.associative_scan(" in kernel.source) <= compat.features().tl_scan
        assert not compat.features().tl_scan or re.search(r"ld\.global\S*\.v[24]\.", kernel.ptx)


@pytest.mark.skipif(not compat.features().tl_scan, reason="needs tl.associative_scan")
def test_a_look_back_polls_and_publishes_whole_words():
    """A plain load could be served from the L1 cache for ever."""
    *_, kernel = scans.Specimen("cummax", "one row", torch.int64).kernels()
    ptx = compiler.compile_kernel(kernel, "sm_90").ptx
    assert set(re.findall(r"ld\.volatile\.global\.(\w+)", ptx)) == {"b64"}
    assert re.search(r"atom\.global\S*\.exch\.b64", ptx)


def test_with_the_flag_off_a_scan_suits_triton_2_0():
    with compat.override(tl_reduce=False):
        texts = [kernel.text for each in scans.a_few_specimens() for kernel in each.kernels()]
    used = set(re.findall(r"\btl\.(\w+)", "".join(texts)))
    assert "sum" in used and used <= set(TRITON_2_0.split())


def test_the_flag_chooses_the_form(form):
    (kernel,) = kernels_of(reductions.argmax, torch.empty(9, 100, device="meta"), 1)
    assert ("tl.reduce(" in kernel.text) == (form == "tl_reduce")


@needs_triton
def test_a_warm_cache_starts_no_compiler(tmp_path):
    code = """
        import sys, torch
        from truefold import reductions
        from truefold.compat import worker
        reductions.precompile(reductions.sum, torch.empty(9, 9, device="meta"), 1, arch="sm_90")
        print(len(worker._idle), "triton" in sys.modules)
    """
    said = [run_python(code, TRUEFOLD_CACHE_DIR=tmp_path) for _ in range(2)]
    assert said == ["1 False", "0 False"]


def test_precompile_says_why_there_is_nothing_to_compile():
    x = torch.empty(3, dtype=torch.complex64, device="meta")
    with pytest.raises(ValueError, match=r"no kernel for torch\.complex64"):
        reductions.precompile(reductions.sum, x, arch="sm_90")
    with pytest.raises(TypeError, match="not one of truefold's reductions"):
        reductions.precompile(torch.sum, x, arch="sm_90")
