"""The step under torch.compile, and the kernels under each Triton's compiler."""

import re

import pytest
import torch

from tests.harness.depth import DEEP
from tests.optim.reference import (
    assert_same_bits,
    everything,
    give_gradients,
    kinds,
    parameters,
    twins,
)
from tests.optim.sources import VARIANTS, label, source_of
from truefold import compat, optim
from truefold.compat import compiler
from truefold.compat.torch_internals import optimizer as internals
from truefold.optim.engine.param_info import KERNEL_DTYPES
from truefold.optim.triton_step import norm_kernel

traceable = pytest.mark.skipif(not internals.STEP_IS_TRACEABLE, reason="needs torch 2.11")
FP32, BF16 = torch.float32, torch.bfloat16


def vector_accesses(source, kind):
    ptx = compiler.compile_kernel(source, "sm_90").ptx
    return len(re.findall(rf"\b{kind}\.global\.(?:v4\.b32|v2\.b64)", ptx))


@pytest.fixture
def oldest():
    if not compat.features().triton:
        pytest.skip("needs Triton")
    return not compat.features().tl_reduce


@pytest.mark.parametrize("variant", VARIANTS, ids=label)
def test_the_update_moves_every_operand_in_16_byte_accesses(variant, oldest):
    source = source_of(variant, oldest)
    wide = [name for name, dtype in variant.tensors().items() if dtype != torch.int8]
    assert vector_accesses(source, "ld") >= len(wide) - (variant.phase == "direction")
    assert vector_accesses(source, "st") >= len(wide) - (variant.phase == "apply")


def test_only_eight_bit_moments_take_the_approximate_forms(oldest):
    for variant in VARIANTS:
        is_approximate = "approx.ftz" in source_of(variant, oldest).text
        assert is_approximate == (variant.quantized and compat.features().tl_inline_asm)


@pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=str)
def test_the_norm_reads_in_16_byte_accesses(dtype, oldest):
    assert vector_accesses(norm_kernel.norm_source(dtype, norm_kernel.GEOMETRY, oldest), "ld")


@pytest.fixture
def counter():
    """A backend that counts its graphs. Inductor's C++ compiler is too slow for every leg."""
    from torch._dynamo.testing import CompileCounterWithBackend

    torch._dynamo.reset()
    return CompileCounterWithBackend("aot_eager")


def race(params, make, compile_step, steps=4):
    """Checks a compiled run against an eager one. `make` returns an optimizer and a scheduler."""
    copies = twins(params)
    (compiled, schedule), (eager, eager_schedule) = make(params), make(copies)
    step = compile_step(compiled.step)
    for _ in range(steps):
        give_gradients([param for param in params if param.numel() != 1 or not param.dim()])
        for twin, param in zip(copies, params, strict=True):
            twin.grad = param.grad
        step()
        eager.step()
        for scheduler in filter(None, (schedule, eager_schedule)):
            scheduler.step()
        assert_same_bits(compiled.grad_norm, eager.grad_norm)
    assert_same_bits(everything(compiled), everything(eager))
    return eager


@traceable
@pytest.mark.filterwarnings("error:.*lr_scheduler.step")
def test_tensor_betas_and_a_scheduler_make_one_graph(kernel, counter):
    def make(params):
        lr, beta1 = torch.tensor([0.1], device=kernel.device), torch.tensor([[[0.9]]])
        groups = [{"params": params[:2], "amsgrad": True}, {"params": params[2:]}]
        options = {"max_grad_norm": 1.0, "rounding": "kahan"}
        optimizer = optim.AdamW(groups, lr, (beta1.to(kernel.device), 0.99), **options)
        rates = [lambda step: 0.5**step, lambda step: 1 / (1 + step)]
        return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, rates)

    # The parameter of shape (1,) never gets a gradient.
    params = parameters(kernel.device, (), 1, (3, 4)) + parameters(kernel.device, 9, dtype=BF16)
    kernel.check(race(params, make, lambda f: torch.compile(f, backend=counter, fullgraph=True)))
    assert counter.frame_count == 1


@traceable
def test_compiling_while_a_state_dict_is_held(cpu, counter):
    saved = []

    def make(params):
        for param in params:
            param.grad = torch.ones_like(param)
        optimizer = optim.AdamW(params)
        optimizer.step()
        saved.append(optimizer.state_dict()["state"])
        return optimizer, None

    race(parameters("cpu", 5), make, lambda f: torch.compile(f, backend=counter, fullgraph=True))
    assert counter.frame_count == 1
    assert [each[0]["step"] for each in saved] == [5, 5]


@traceable
@kinds(max_grad_norm=1.0, state_dtype=torch.int8, skip_nonfinite=True)
def test_every_optimizer_is_one_graph(cpu, counter, make):
    (param,) = params = parameters("cpu", (3, 4))
    compiled, eager = make(params), make(copies := twins(params))
    step = torch.compile(compiled.step, backend=counter, fullgraph=True)
    for factor in (1.0, float("nan"), 1.0):
        param.grad = copies[0].grad = factor * torch.randn(3, 4)
        step()
        eager.step()
    assert_same_bits(everything(compiled), everything(eager))
    assert (counter.frame_count, compiled.skipped_steps) == (1, 1)


@traceable
@pytest.mark.parametrize("kind", [optim.SGD, optim.Muon])
def test_no_state_and_groups_of_two_rules_compile(cpu, counter, kind):
    def make(params):
        return kind([{"params": params[:1]}, {"params": params[1:], "use_muon": False}]), None

    params = parameters("cpu", (3, 4), 5)
    race(params, make, lambda f: torch.compile(f, backend=counter, fullgraph=True), steps=2)
    assert counter.frame_count == 1


@traceable
def test_floats_that_change_at_every_step_do_not_keep_recompiling(kernel, counter):
    def make(params):
        optimizer = optim.AdamW(params)
        return optimizer, torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=20)

    params = parameters(kernel.device, 5)
    race(params, make, lambda f: torch.compile(f, backend=counter, fullgraph=True), steps=12)
    # torch.compile takes a float for a constant until it has seen it change once.
    assert counter.frame_count == 2


@traceable
@pytest.mark.skipif(not (DEEP or torch.cuda.is_available()), reason="Inductor is slow to start")
@pytest.mark.parametrize("mode", [None, pytest.param("reduce-overhead", marks=pytest.mark.gpu)])
def test_inductor_steps_in_place(kernel, mode):
    def make(params):
        tensors = [torch.tensor([[x]], device=kernel.device) for x in (0.1, 0.9, 0.99)]
        optimizer = optim.Adam(params, tensors[0], tensors[1:])
        return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    torch._dynamo.reset()
    params = parameters(kernel.device, (), (3, 4))
    race(params, make, lambda step: torch.compile(step, fullgraph=True, mode=mode))


@traceable
def test_the_functional_form_compiles(cpu, counter):
    def step(p, g, m, v, count):
        options = {"lr": 0.1, "eps": 1e-8, "weight_decay": 0.1, "amsgrad": False, "maximize": False}
        optim.adamw([p], [g], [m], [v], [], [count], beta1=0.9, beta2=0.99, **options)

    compiled = [torch.rand(5) for _ in range(4)] + [torch.tensor(3.0)]
    eager = [tensor.clone() for tensor in compiled]
    torch.compile(step, backend=counter, fullgraph=True)(*compiled)
    step(*eager)
    assert_same_bits(compiled, eager)
    assert eager[-1] == 4


@traceable
def test_a_compiled_training_step_with_a_grad_scaler(cpu, counter):
    results = []
    for wrap in (lambda f: f, lambda f: torch.compile(f, backend=counter)):
        param = torch.ones(4, requires_grad=True)
        optimizer = optim.AdamW([param], lr=0.1, max_grad_norm=1.0)
        optimizer.step = wrap(optimizer.step)
        scaler = torch.amp.GradScaler("cpu")
        for factor in (1.0, float("inf"), 2.0):
            optimizer.zero_grad()
            scaler.scale((param * param).sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
        results.append([*everything(optimizer), param.grad, optimizer.grad_norm])
    assert_same_bits(*results)
    assert counter.frame_count


@traceable
def test_a_compiled_closure(cpu, counter):
    def train(wrap):
        param = torch.ones(4, requires_grad=True)
        optimizer = optim.AdamW([param], lr=0.1)

        def closure():
            optimizer.zero_grad()
            loss = (param * param).sum()
            loss.backward()
            return loss

        step = wrap(optimizer.step)
        return [step(closure).detach() for _ in range(3)], everything(optimizer)

    assert_same_bits(train(lambda f: torch.compile(f, backend=counter)), train(lambda f: f))


@traceable
def test_where_the_step_cannot_be_traced_it_runs_eagerly(cpu, counter, monkeypatch):
    monkeypatch.setattr(internals, "STEP_IS_TRACEABLE", False)
    params = parameters("cpu", 5)
    race(params, lambda p: (optim.Adam(p), None), lambda f: torch.compile(f, backend=counter))
    assert counter.op_count == 0
