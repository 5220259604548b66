"""Plans: how many kernels and how much scratch they take, and how they are cached and explained."""

import doctest
import gc
import math
import random
import re
import weakref

import pytest
import torch

from tests.reductions import specimens
from tests.reductions.checks import check_against_torch, on_kernel
from truefold import compat, reductions
from truefold.compat import compiler, routes
from truefold.kernelgen.aten.catalog import OPERATIONS, Arguments
from truefold.kernelgen.ir.computation import TensorSpec
from truefold.kernelgen.plan import make_plan
from truefold.kernelgen.tiling import forcing
from truefold.reductions import define_api, fusion, inspection, laws, operations, override
from truefold.reductions.eager import plan_cache
from truefold.reductions.losses import cross_entropy
from truefold.reductions.losses.head import functional as head
from truefold.reductions.selection import functional as selection


def plan(name, sizes, dim, dtype=torch.bfloat16):
    operation = OPERATIONS[name]
    call = operation.resolve(sizes, dtype, Arguments(dim, parameter=1))
    return make_plan(operation.describe(TensorSpec.contiguous(sizes, dtype), call))


@pytest.mark.parametrize("rows", [64, 100_000])
@pytest.mark.parametrize(
    "lengths",
    [range(1, 1001), random.Random(0).sample(range(1, 200_000), 1000)],
    ids=["short", "long"],
)
@pytest.mark.parametrize(
    ("name", "dtype"), [("argmax", torch.bfloat16), ("softmax", torch.float32)]
)
def test_a_thousand_lengths_make_few_kernels(name, dtype, rows, lengths):
    plans = [plan(name, (rows, length), 1, dtype) for length in lengths]
    assert len({launch.source for each in plans for launch in each.launches}) <= 20


@pytest.mark.parametrize("name", ["max", "var_mean", "softmax"])
def test_scratch_is_under_a_hundredth_of_the_input(name):
    shapes = [(2**k, 2 ** (total - k)) for total in (22, 27) for k in range(total + 1)]
    plans = [(plan(name, s, dim), s) for s in shapes for dim in (0, 1) if s[dim] > 1]
    assert any(each.scratch_bytes for each, _ in plans)
    assert all(each.scratch_bytes < 2 * math.prod(shape) / 100 for each, shape in plans)


@pytest.mark.parametrize(
    ("rows", "length", "schedule"),
    [(130, 21, "persistent"), (40, 200, "persistent"), (20, 600, "looped"), (9, 5000, "split")],
)
def test_softmax_across_the_layout_takes_many_rows_at_once(kernel_device, rows, length, schedule):
    x = torch.randn(rows, length, device=kernel_device).t()
    check_against_torch("softmax", x, 0, schedule=schedule)
    together = re.search(r"(\d+) to a program", reductions.explain(reductions.softmax, x, 0).source)
    assert int(together[1]) >= 16


@pytest.mark.parametrize("offset", [0, 1, 31])
def test_long_rows_are_stored_from_the_start_of_a_cache_line(kernel_device, offset):
    x = torch.randn(offset + 2 * 16411, device=kernel_device)[offset:].view(2, -1)
    check_against_torch("softmax", x, 1, schedule="looped")
    assert "& 31)" in reductions.explain(reductions.softmax, x, 1).source


def test_offsets_past_32_bits_are_wide():
    for sizes, wide in [((2**15, 2**15), False), ((2**16, 2**15 + 1), True), ((2**32,), True)]:
        params = plan("argmax", sizes, -1).launches[0].source.params
        assert {each.type for each in params if each.name == "length"} == {"i64" if wide else "i32"}


@pytest.mark.parametrize("forced", ["looped", "split", "column"])
def test_wide_kernels_are_right(kernel_device, form, forced, monkeypatch):
    for module in ("ir.computation", "tiling.layout"):
        monkeypatch.setattr(f"truefold.kernelgen.{module}.INT32_LIMIT", 0)
    x = torch.randint(5, (3, 45), device=kernel_device).float()
    with forcing.forced(forced):
        assert "tl.int64" in reductions.explain(reductions.sum, x, 1).source
        assert on_kernel(reductions.argmax, x, 1).equal(x.argmax(1))
        torch.testing.assert_close(on_kernel(reductions.softmax, x, 1), x.softmax(1))


def test_the_plan_cache_is_bounded(kernel_device, monkeypatch):
    plan_cache.forget()
    monkeypatch.setattr(plan_cache, "MAX_PLANS", 6)
    for length in [*range(9, 16), 9]:
        assert on_kernel(reductions.sum, torch.ones(length, device=kernel_device)) == length
        assert len(plan_cache.plans) <= 6


def test_plans_are_keyed_by_flags_strides_and_alignment(kernel_device, monkeypatch):
    if not compat.features().tl_reduce:
        pytest.skip("needs both forms")
    plan_cache.forget()
    texts, load = [], routes.load
    monkeypatch.setattr(routes, "load", lambda s, device: texts.append(s.text) or load(s, device))
    base = torch.randn(257, device=kernel_device)
    tensors = [base[:256].view(16, 16), base[1:].view(16, 16), base[:256].view(16, 16).t()]
    for flag in (True, False, True, False):
        with compat.override(tl_reduce=flag):
            assert all(reductions.argmax(x, 1).equal(x.argmax(1)) for x in tensors)
    assert len(set(texts)) == len(texts) == 6


def test_a_kernel_that_does_not_compile_is_an_error(kernel_device, monkeypatch):
    def refuse(source, device):
        raise compiler.CompileError("no")

    plan_cache.forget()
    monkeypatch.setattr(routes, "load", refuse)
    with pytest.raises(compiler.CompileError):
        reductions.sum(torch.ones(3, device=kernel_device))


def test_explain_gives_each_reason(monkeypatch):
    x = torch.ones(3)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    for args, reason in [((x,), "on the CPU"), ((x[:0],), "empty"), ((x.to("meta"),), "meta")]:
        explanation = reductions.explain(reductions.sum, *args)
        assert (explanation.route, explanation.source) == ("aten", None)
        assert reason in explanation.reason
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with compat.override(triton=False):
        assert "Triton is" in reductions.explain(reductions.sum, x).reason
        assert reductions.sum(x) == 3


@pytest.mark.parametrize("regime", {**specimens.REGIMES, **specimens.MORE_REGIMES})
def test_the_rule_reaches_each_schedule(regime):
    schedule, shape, dim = specimens.Specimen("sum", regime, torch.float32).geometry
    assert plan("sum", shape, dim).schedule == schedule


@pytest.mark.parametrize(
    "module",
    [
        reductions,
        operations,
        inspection,
        fusion,
        define_api,
        laws,
        cross_entropy,
        head,
        selection,
        override,
    ],
)
def test_doctests(module):
    names = {"torch": torch, "reductions": reductions, "compat": compat}
    result = doctest.testmod(module, extraglobs=names)
    assert result.attempted and not result.failed


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=["kernel", "refused"])
def test_explain_leaves_no_cycle_that_holds_its_tensors(dtype):
    x = torch.ones(3, 4, dtype=dtype)
    alive = weakref.ref(x)
    gc.disable()
    try:
        reductions.explain(reductions.sum, x, 1)
        del x
        assert alive() is None
    finally:
        gc.enable()
