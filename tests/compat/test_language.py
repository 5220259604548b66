"""What each flag promises of Triton's language: it compiles, and gives torch's values."""

import dataclasses
import re

import pytest
import torch

from truefold import compat
from truefold.compat import compiler, routes
from truefold.compat.kernel import WAIT_MARKER, KernelSource, Param

TILE = "i = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]"
AFFINE = "@triton.jit\ndef affine(a, b, c, d):\n    return a * c, b * c + d\n\n"


def source(*lines, x="*fp32", y="*fp32", helpers=""):
    body = "".join(f"    {line}\n" for line in (TILE, *lines))
    text = f"{helpers}@triton.jit\ndef kernel(x, y):\n{body}"
    return KernelSource("kernel", text, (Param("x", x, True), Param("y", y, True)))


def recurrence(axis, reverse):
    return source(
        "v = tl.load(x + i)",
        f"_, h = tl.associative_scan((v, v + 1), {axis}, affine, reverse={reverse})",
        "tl.store(y + i, h)",
        helpers=AFFINE,
    )


ROUND = source(
    'v = tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $1, 0f00000000;", "=r,r", '
    "[tl.load(x + i)], tl.float32, True, 1)",
    "tl.store(y + i, v)",
)
SORT = source("tl.store(y + i, tl.sort(tl.load(x + i), descending=True))")
SQUARE = source("v = tl.load(x + i)", "tl.store(y + i, tl.dot(v, v))", x="*bf16")
PREFETCH = source("v = tl.load(x + i)", WAIT_MARKER, "tl.store(y + i, v + tl.load(y + i))")
BY_FLAG = {
    "tl_scan": recurrence(1, True),
    "tl_sort": SORT,
    "tl_dot": SQUARE,
    "tl_inline_asm": ROUND,
}


def tile(device):
    return torch.randn(16, 16, generator=torch.Generator().manual_seed(0)).to(device)


def run(kernel, x, dtype=torch.float32):
    y = torch.zeros_like(x, dtype=dtype)
    routes.load(kernel, x.device).launch((1, 1, 1), x.data_ptr(), y.data_ptr())
    return y


@pytest.mark.parametrize("flag", BY_FLAG)
def test_what_a_flag_promises_compiles(flag):
    if not getattr(compat.features(), flag):
        pytest.skip(f"needs a Triton with {flag}")
    assert compiler.compile_kernel(BY_FLAG[flag], "sm_90").cubin
    with compat.override(tl_reduce=False) as flags:
        assert not getattr(flags, flag)


@pytest.mark.parametrize(("axis", "reverse"), [(0, False), (1, False), (1, True)])
def test_a_scan_keeps_its_operands_in_order(kernel_device, axis, reverse):
    x, state = tile(kernel_device), 0
    expected = torch.empty_like(x)
    for step in range(16)[:: -1 if reverse else 1]:
        state = state * x.select(axis, step) + x.select(axis, step) + 1
        expected.select(axis, step).copy_(state)
    torch.testing.assert_close(run(recurrence(axis, reverse), x), expected)


def test_the_built_in_scan_and_sort(kernel_device):
    x = tile(kernel_device)
    cumsum = source("tl.store(y + i, tl.cumsum(tl.load(x + i), 1))")
    torch.testing.assert_close(run(cumsum, x), x.cumsum(1))
    assert torch.equal(run(SORT, x), x.sort(descending=True).values)


def test_a_product_of_bf16(kernel_device):
    x = tile(kernel_device).bfloat16()
    torch.testing.assert_close(run(SQUARE, x), (x.double() @ x.double()).float())


def test_one_instruction_rounds_to_bf16(kernel_device):
    x = tile(kernel_device)
    x[0, :7] = torch.tensor([1.00390625, 1.01171875, 3.4e38, 1e-40, -0.0, torch.nan, -torch.inf])
    torch.testing.assert_close(run(ROUND, x), x.bfloat16().float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("fp32", torch.float32), ("fp16", torch.half), ("bf16", torch.bfloat16), ("i64", torch.long)],
)
def test_atomic_additions_to_one_address_all_count(kernel_device, name, dtype):
    if name == "bf16" and compat.features().triton_version.release < (3, 4):
        pytest.skip("Triton has bf16 atomics from 3.4")
    x = (2 * tile(kernel_device)).round().to(dtype)
    add = "tl.atomic_add(y + i % 16, tl.load(x + i), mask=i < 240)"
    y = run(source(add, x=f"*{name}", y=f"*{name}"), x, dtype)
    assert torch.equal(y[0], x[:15].sum(0)) and not y[1:].any()


@pytest.mark.skipif(not compat.features().triton, reason="needs a Triton")
@pytest.mark.parametrize(("arch", "allowed"), [("sm_80", True), ("sm_90", True), ("sm_90", False)])
def test_a_kernel_loads_before_its_wait(arch, allowed):
    kernel = dataclasses.replace(PREFETCH, leads=True, follows=True)
    with compat.override(**({} if allowed else {"dependent_launch": False})) as flags:
        binary = compiler.compile_kernel(kernel, arch)
    steps = re.findall(r"griddepcontrol\.(\w+)", binary.ptx)
    assert binary.follows == (flags.dependent_launch and arch == "sm_90")
    assert steps == (["launch_dependents", "wait"] if binary.follows else [])
    if binary.follows:
        before, after = binary.ptx.split("griddepcontrol.wait")
        assert "ld.global" in before and "st.global" not in before and "ld.global" in after


def test_a_kernel_with_a_wait_runs(kernel_device):
    x = tile(kernel_device)
    assert torch.equal(run(dataclasses.replace(PREFETCH, follows=True), x), x)


def test_a_wait_may_stand_in_every_arm():
    arm = [f"    {WAIT_MARKER}", "    tl.store(y + i, 1.0)"]
    both = dataclasses.replace(source("if tl.program_id(0):", *arm, "else:", *arm), follows=True)
    assert both.text_to_run(dependent_launch=True).count("gdc_wait()") == 2
    assert "wait" not in both.text_to_run(dependent_launch=False)


@pytest.mark.parametrize("lines", [[WAIT_MARKER] * 2, ["if x:", f"    {WAIT_MARKER}"]])
def test_a_wait_that_might_not_run_once_is_refused(lines):
    with pytest.raises(ValueError, match="may stand once in kernel"):
        source(*lines).text_to_run(dependent_launch=False)


@pytest.mark.skipif(not compat.features().tl_dot, reason="needs a Triton with tl_dot")
def test_stages_pipeline_a_loop():
    loop = source(
        "total = tl.zeros((16, 16), tl.float32)",
        "for k in range(64):",
        "    total = tl.dot(tl.load(x + k * 256 + i), tl.load(x + k * 512 + i), total)",
        "tl.store(y + i, total)",
        x="*bf16",
    )
    plain, staged = compiler.compile_kernels(
        [loop, dataclasses.replace(loop, num_stages=3)], "sm_80"
    )
    assert "cp.async" in staged.ptx and "cp.async" not in plain.ptx
