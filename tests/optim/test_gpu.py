"""What only a GPU can show: launches, waits, CUDA graphs, memory and very large tensors."""

import contextlib
import copy

import pytest
import torch

from tests.optim.reference import (
    Shadow,
    assert_same_bits,
    everything,
    follow,
    give_gradients,
    kinds,
    parameters,
    twins,
)
from truefold import compat, optim
from truefold.optim.engine import matrix_batches

pytestmark = pytest.mark.gpu


@pytest.fixture(params=["kernel", "accelerator"])
def gpu(request):
    return request.getfixturevalue(request.param)


def on_gpu(value):
    return torch.tensor(value, device="cuda")


def kernels_launched(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    events = [e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    return [e.name for e in events if not e.name.startswith(("Memcpy", "Optimizer."))]


@contextlib.contextmanager
def never_waiting():
    """Fails if the block waits for the GPU, whether through torch or inside the driver."""
    torch.cuda.synchronize()
    busy = torch.cuda.Event()
    torch.cuda._sleep(2_000_000_000)
    busy.record()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not busy.query()


def captured(call):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return graph


def refill_gradients(params):
    for param in params:
        param.grad.copy_(torch.randn_like(param))


@pytest.mark.parametrize("limit", [None, 1.0])
def test_a_step_is_one_launch_and_the_norm_one_more(kernel, limit):
    params = parameters("cuda", *[(33, 65)] * 300)
    groups = [{"params": params[:100], "amsgrad": True}, {"params": params[100:]}]
    betas = (on_gpu([[0.9]]), torch.tensor(0.99))
    optimizer = optim.AdamW(groups, lr=on_gpu(0.1), betas=betas, max_grad_norm=limit)
    give_gradients(params)
    optimizer.step()
    give_gradients(params)
    expected = ["gradient_norm", "adam_update"] if limit else ["adam_update"]
    assert kernels_launched(optimizer.step) == expected


def test_no_step_waits_for_the_gpu(gpu):
    params = parameters("cuda", 5000, (3, 3))
    lr, beta2 = on_gpu(0.1), torch.tensor(0.99)
    optimizer = optim.AdamW(params, lr=lr, betas=(on_gpu(0.9), beta2), max_grad_norm=1.0)
    scaler = torch.amp.GradScaler("cuda")

    def train():
        optimizer.zero_grad()
        scaler.scale(sum((param * param).sum() for param in params)).backward()
        scaler.step(optimizer)
        scaler.update()
        lr.mul_(0.9)
        beta2.mul_(0.9)
        optimizer.param_groups[0]["eps"] *= 2
        params[0].data = params[0].data.clone()

    # CUDA loads a kernel at its first launch, and may wait to do so.
    train()
    train()
    with never_waiting():
        train()
        train()
    gpu.check(optimizer)


def test_queued_steps_keep_their_own_floats_and_gradients(kernel):
    params = parameters("cuda", 5000, 7)
    copies = twins(params)
    grads = [[torch.randn_like(param) for param in params] for _ in range(20)]

    def train(params, wait):
        optimizer = optim.AdamW(params)
        for index, each in enumerate(grads):
            optimizer.param_groups[0]["lr"] = 0.01 * index
            params[0].grad, params[1].grad = each
            optimizer.step()
            wait()

    train(params, torch.cuda.synchronize)
    with never_waiting():
        train(copies, lambda: None)
    assert_same_bits(copies, params)


@pytest.mark.parametrize("warm", [False, True])
def test_a_replayed_graph_sees_tensors_changed_in_place(gpu, warm):
    params = parameters("cuda", 9000, (4, 5))
    lr, beta1 = on_gpu([0.1]), on_gpu([[[0.9]]])
    groups = [{"params": params[:1]}, {"params": params[1:], "betas": (beta1, 0.99)}]
    shadow = Shadow(optim.AdamW(groups, lr=lr, max_grad_norm=on_gpu(1.0)))
    give_gradients(params)
    if warm:
        shadow.step()
    graph = captured(shadow.optimizer.step)
    gpu.check(shadow.optimizer)
    for _ in range(3):
        refill_gradients(params)
        lr.mul_(0.5)
        beta1.sub_(0.1)
        shadow.step_reference(lr=lr.item())
        graph.replay()
    shadow.check()
    assert shadow.optimizer.grad_norm.item() == pytest.approx(shadow.grad_norm.item())


def test_a_graph_survives_eager_steps_and_load_state_dict(gpu):
    params = parameters("cuda", 9000, 5, dtype=torch.bfloat16)
    optimizer = optim.AdamW(params, lr=on_gpu(0.1), rounding="kahan")
    give_gradients(params)
    fresh = copy.deepcopy(optimizer.state_dict())
    optimizer.step()
    stepped = copy.deepcopy(optimizer.state_dict())
    graph = captured(optimizer.step)
    for saved in (stepped, fresh):
        optimizer.param_groups[0]["lr"].fill_(0.5)
        optimizer.step()
        optimizer.load_state_dict(saved)
        copies = twins(params)
        expected = optim.AdamW(copies, lr=on_gpu(0.0))
        expected.load_state_dict(saved)
        for twin, param in zip(copies, params, strict=True):
            twin.grad = param.grad
        expected.step()
        graph.replay()
        assert_same_bits(everything(optimizer), everything(expected))


def test_a_whole_training_step_is_captured(kernel):
    model = torch.nn.Sequential(torch.nn.Linear(64, 96), torch.nn.Tanh(), torch.nn.Linear(96, 1))
    models = [model.cuda(), copy.deepcopy(model)]
    optimizers = [optim.AdamW(each.parameters(), max_grad_norm=0.1) for each in models]
    x = torch.randn(32, 64, device="cuda")

    def train(index):
        optimizers[index].zero_grad()
        models[index](x).square().mean().backward()
        optimizers[index].step()

    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        train(0)
    torch.cuda.synchronize()
    graph = captured(lambda: train(0))
    train(1)
    for _ in range(5):
        graph.replay()
        train(1)
    torch.testing.assert_close(*map(everything, optimizers))


def test_the_functional_form_is_captured(kernel):
    p, g, m, v = torch.ones(4, 100, device="cuda")
    step = on_gpu(0.0)
    options = {"lr": 0.1, "beta1": 0.0, "beta2": 0.0, "eps": 0.0, "weight_decay": 0.0}

    def take(step):
        optim.adam([p], [g], [m], [v], [], [step], amsgrad=False, maximize=False, **options)

    graph = captured(lambda: take(step))
    graph.replay()
    graph.replay()
    assert step == 2
    torch.testing.assert_close(p, torch.full_like(p, 0.8))
    with pytest.raises(RuntimeError, match="on the CPU"):
        captured(lambda: (g.add_(0), take(torch.tensor(0.0))))


def test_a_graph_refuses_a_cpu_tensor_that_it_would_freeze(kernel):
    params = parameters("cuda", 5)
    give_gradients(params)
    optimizer = optim.AdamW(params, eps=torch.tensor(1e-8))
    with pytest.raises(RuntimeError, match="eps of parameter group 0 is a tensor on cpu"):
        captured(lambda: (params[0].grad.add_(0), optimizer.step()))
    assert not optimizer.state


def test_parameters_on_the_cpu_and_the_gpu_share_one_norm(kernel):
    params = parameters("cpu", 30) + parameters("cuda", 5000) + parameters("cpu", 4)
    shadow = Shadow(optim.AdamW(params, lr=on_gpu(0.1), max_grad_norm=1.0, eps=0.01))
    for _ in range(3):
        give_gradients(params)
        shadow.step()
    shadow.check()
    assert [part.route for part in optim.explain(shadow.optimizer)] == ["aten", "gpu"]
    assert shadow.optimizer.grad_norm.is_cuda


def test_without_triton_it_is_torchs_fused_step():
    results = []
    for make in (optim.AdamW, torch.optim.AdamW):
        torch.manual_seed(0)
        params = parameters("cuda", 5000, (3, 3))
        optimizer, scaler = make(params, fused=True), torch.amp.GradScaler("cuda")
        for factor in (1.0, float("inf"), 2.0):
            optimizer.zero_grad()
            scaler.scale(sum((param * param).sum() for param in params) * factor).backward()
            with compat.override(triton=False):
                scaler.step(optimizer)
            scaler.update()
        results.append(everything(optimizer))
    assert_same_bits(*results)


def test_without_triton_clipping_does_not_wait():
    params = parameters("cuda", 5_000_000, (3, 3)) + parameters("cuda", 9, dtype=torch.bfloat16)
    shadow = Shadow(optim.AdamW(params, betas=(0.5, 0.75), max_grad_norm=100.0))
    give_gradients(params)
    with compat.override(triton=False):
        shadow.step()
        shadow.step_reference()
        with never_waiting():
            shadow.optimizer.step()
    shadow.check()


def test_steps_on_other_streams(kernel):
    params = parameters("cuda", 50_000)
    shadow = Shadow(optim.AdamW(params, max_grad_norm=1.0))
    for stream in [torch.cuda.Stream(), torch.cuda.Stream()] * 2:
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            give_gradients(params)
            shadow.step()
    torch.cuda.synchronize()
    shadow.check()


def test_many_programs_agree_on_the_step_and_the_norm(kernel):
    params = [torch.ones(size, device="cuda") for size in (30_000_001, 5, 4_000_000)]
    optimizer = optim.AdamW(params, max_grad_norm=1e9)
    norms = []
    for index in range(200):
        for param in params:
            param.grad = torch.full_like(param, 1 + index % 2)
        optimizer.step()
        norms.append(optimizer.grad_norm)
    assert [optimizer.state[param]["step"] for param in params] == [200] * 3
    assert torch.cat(params).unique().numel() == 1
    expected = on_gpu([1.0, 2.0] * 100).double() * sum(map(len, params)) ** 0.5
    assert_same_bits(torch.stack(norms), expected.float())


def test_a_large_model_follows_the_reference(kernel):
    follow(kernel, parameters("cuda", (1031, 1029), *[17] * 700), steps=2, max_grad_norm=1.0)


def test_a_step_makes_no_temporary_of_a_parameters_size(gpu):
    params = [torch.randn(8192, 8192, device="cuda") for _ in range(2)]
    params[0].grad, params[1].grad = torch.randn_like(params[0]), torch.randn_like(params[0]).t()
    optimizer = optim.AdamW(params, max_grad_norm=1.0)
    optimizer.step()
    torch.cuda.reset_peak_memory_stats()
    optimizer.step()
    extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    assert extra < (1 << 16 if gpu.name == "gpu" else params[0].nbytes / 4)


@pytest.mark.parametrize("transposed", [False, True])
def test_more_than_2_to_the_31_elements(kernel, transposed):
    if torch.cuda.mem_get_info()[0] < 20 << 30:
        pytest.skip("needs 20 GiB of free GPU memory")
    shape = (2**16 + 1, 2**15)
    param = torch.ones(shape, dtype=torch.bfloat16, device="cuda")
    param.grad = param.new_zeros(shape[::-1]).t() if transposed else torch.zeros_like(param)
    param.grad[0, 1], param.grad[-1, -2] = 3, -4
    optimizer = optim.AdamW([param], 0.25, weight_decay=2, max_grad_norm=10, rounding="stochastic")
    optimizer.step()
    kernel.check(optimizer)
    assert optimizer.grad_norm == 5
    assert [param[0, 1].item(), param[-1, -2].item()] == pytest.approx([0.25, 0.75], abs=0.005)
    param[0, 1] = param[-1, -2] = 0.5
    assert [each.item() for each in param.aminmax()] == [0.5, 0.5]
    del param, optimizer
    torch.cuda.empty_cache()


@pytest.mark.parametrize(
    ("kind", "name"), [(optim.AdamW, "adam"), (optim.SGD, "sgd"), (optim.Lion, "lion")]
)
@pytest.mark.parametrize("state_dtype", [None, torch.int8], ids=str)
def test_each_rule_is_one_launch(kernel, kind, name, state_dtype):
    params = parameters("cuda", *[(33, 65)] * 50)
    options = {"momentum": 0.9} if kind is optim.SGD else {}
    optimizer = kind(params, lr=on_gpu([0.1]), state_dtype=state_dtype, **options)
    give_gradients(params)
    optimizer.step()
    assert kernels_launched(optimizer.step) == [f"{name}_update"]


@kinds(max_grad_norm=1.0, state_dtype=torch.int8, skip_nonfinite=True)
def test_skipping_never_waits(gpu, make):
    params = parameters("cuda", (70, 90), (90, 70))
    optimizer = make(params, lr=on_gpu([[0.1]]))
    give_gradients(params)
    for _ in range(3):
        optimizer.step()
    before = everything(optimizer)
    params[1].grad[-1, -1] = float("inf")
    with never_waiting():
        optimizer.step()
    gpu.check(optimizer)
    assert_same_bits(everything(optimizer), before)
    assert optimizer.skipped_steps == 1


@kinds(max_grad_norm=1.0, skip_nonfinite=True)
@pytest.mark.parametrize("state_dtype", [None, torch.int8], ids=str)
def test_a_captured_first_step_replays_as_eager_steps(kernel, make, state_dtype):
    params = parameters("cuda", (70, 90), (90, 70))
    copies, lr = twins(params), on_gpu(0.1)
    replayed, eager = (make(each, lr=lr, state_dtype=state_dtype) for each in (params, copies))
    give_gradients(params)
    for twin, param in zip(copies, params, strict=True):
        twin.grad = param.grad
    torch.bmm(
        *torch.ones(2, 1, 8, 8, device="cuda").bfloat16()
    )  # cuBLAS cannot start in a capture.
    graph = captured(replayed.step)
    for factor in (1.0, float("nan"), 1.0):
        refill_gradients(params)
        params[0].grad.mul_(factor)
        lr.mul_(0.5)
        graph.replay()
        eager.step()
    assert_same_bits(everything(replayed), everything(eager))
    assert replayed.skipped_steps == 1


def test_eight_bit_moments_over_many_programs_are_those_of_the_cpu(kernel, cpu):
    # With these betas and gradients, the arithmetic is exact and only the rounding is left.
    grads = torch.randint(-60, 60, (2, 1031, 1029)).float()
    states = []
    for device, transposed in [("cpu", False), ("cuda", False), ("cuda", True)]:
        param = torch.zeros(1031, 1029, device=device)
        optimizer = optim.Adam([param], betas=(0.5, 0.5), state_dtype=torch.int8)
        for grad in grads.to(device):
            param.grad = grad.t().contiguous().t() if transposed else grad
            optimizer.step()
        states.append(optimizer.state[param])
    kernel.check(optimizer)
    assert_same_bits(states, [states[0]] * 3)


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has no Muon")
def test_muon_in_panels_follows_torch_in_bounded_scratch(kernel, monkeypatch):
    monkeypatch.setattr(matrix_batches, "BATCH_ELEMENTS", 1 << 23)
    shapes = [(1100, 2100), (2100, 1100), (2048, 2048)] * 6
    params = [torch.zeros(shape, device="cuda") for shape in shapes]
    copies = twins(params)
    ours, theirs = optim.Muon(params), torch.optim.Muon(copies)
    for _ in range(2):
        for param, twin in zip(params, copies, strict=True):
            param.grad = twin.grad = torch.randn_like(param)
        theirs.step()
        torch.cuda.reset_peak_memory_stats()
        ours.step()
    kernel.check(ours)
    scratch = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    assert scratch <= 10 * matrix_batches.BATCH_ELEMENTS
    for param, twin in zip(params, copies, strict=True):
        assert (param - twin).norm() < 0.06 * twin.norm()
