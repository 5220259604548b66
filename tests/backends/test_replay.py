"""`mode="reduce-overhead"`: on a GPU with CUDA graphs, and on the CPU with a stand-in for them."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from tests.backends import architectures
from tests.backends.compiling import compiled, notes
from truefold import backends
from truefold.backends.compiler.jit import recording, replay
from truefold.backends.compiler.jit.program import Program


class RerunGraph:
    """As a CUDA graph does, it reads the addresses that it saw, and writes the same memory."""

    def __init__(self, program, inputs, pool):
        self._program, self._inputs, self._pool = program, list(inputs), pool or object()
        # Recording runs nothing: it changes no input, and leaves the results' memory as it was.
        tensors = [x for x in inputs if isinstance(x, torch.Tensor)]
        before, generator = [x.clone() for x in tensors], torch.get_rng_state()
        self.outputs = program(inputs)
        torch.set_rng_state(generator)
        for x, old in zip(tensors, before, strict=True):
            x.data.copy_(old)
        given = set(map(recording.storage_address, tensors))
        own = {i: x for i, x in enumerate(self.outputs) if isinstance(x, torch.Tensor)}
        self._own = {i: x for i, x in own.items() if recording.storage_address(x) not in given}
        for x in self._own.values():
            x.untyped_storage().fill_(255)

    def pool(self):
        return self._pool

    def replay(self):
        outputs = self._program(list(self._inputs))
        for index, x in self._own.items():
            x.untyped_storage().copy_(outputs[index].untyped_storage())


class Stream:
    turn = contextlib.nullcontext

    def retire(self, graphs):
        pass


@pytest.fixture
def replays(kernel_device, monkeypatch):
    """Gets each recording as it is replayed."""
    if kernel_device.type == "cpu":

        def capture(self, program, inputs, pool):
            graph = RerunGraph(program, inputs, pool)
            return graph, graph.outputs

        monkeypatch.setattr(replay, "stream_for", lambda device: Stream())
        monkeypatch.setattr(replay.Replayer, "_capture", capture)
    calls, run = [], recording.Recording.replay
    monkeypatch.setattr(recording.Recording, "replay", lambda *a: calls.append(a[0]) or run(*a))
    torch.compiler.reset()
    return calls


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        self.seen += 1
        return self.second(self.first(x).sin()).cos()


@pytest.fixture
def models(kernel_device, replays):
    """A compiled model whose passes are both recorded, and an eager copy of it."""
    torch.manual_seed(0)
    eager = Model().to(kernel_device)
    fast = compiled(copy.deepcopy(eager), mode="reduce-overhead")
    for model in (fast, eager) * 2:
        model(torch.ones(4, 8, device=kernel_device)).sum().backward()
        model.zero_grad()
    assert len(replays) == 2
    replays.clear()
    return fast, eager


def _accumulated(model, xs):
    outputs = []
    for x in xs:
        outputs.append(model(x))
        outputs[-1].square().sum().backward()
    return outputs


def _two_at_once(model, xs):
    outputs = [model(x) for x in xs[:2]]
    (outputs[0] * outputs[1]).sum().backward()
    return outputs


def _backward_twice(model, xs):
    y = model(xs[0])
    y.sum().backward(retain_graph=True)
    other = model(xs[1])
    y.square().sum().backward()
    return y, other


def _one_abandoned(model, xs):
    return model(xs[0]).detach(), _accumulated(model, xs[1:])


def _checkpointed(model, xs):
    return _accumulated(lambda x: checkpoint(model, x, use_reentrant=False), xs)


@pytest.mark.parametrize(
    ("steps", "count"),
    [
        (_accumulated, 6),
        (_two_at_once, 2),
        (_backward_twice, 2),
        (_one_abandoned, 5),
        (_checkpointed, 0),
    ],
)
def test_nothing_is_overwritten(kernel_device, models, replays, steps, count):
    xs, results = torch.randn(3, 4, 8, device=kernel_device), []
    for model in models:
        outputs = steps(model, [x.clone() for x in xs])
        results.append([outputs, [each.grad for each in model.parameters()]])
    torch.testing.assert_close(*results)
    assert len(replays) == count
    assert steps is _checkpointed or models[0].seen == models[1].seen


def test_a_parameter_that_moves_is_followed(kernel_device, models, replays):
    x, results = torch.randn(4, 8, device=kernel_device), []
    for model in models:
        model.first.weight.data = model.first.weight.data * 2
        model.second.weight.data.mul_(3)
        results.append([_accumulated(model, [x] * 3), [each.grad for each in model.parameters()]])
    torch.testing.assert_close(*results)
    assert len(replays) == 4


def test_each_size_has_a_recording(kernel_device, replays):
    def function(x):
        return (x.sin() @ x.t()).exp()

    fast = compiled(function, mode="reduce-overhead", dynamic=True)
    for rows in (3, 5, 3, 5, 3):
        x = torch.rand(rows, 4, device=kernel_device, requires_grad=True)
        torch.testing.assert_close(*(torch.autograd.grad(f(x).sum(), x) for f in (fast, function)))
    assert (len(replays), len(set(replays))) == (6, 4)


def test_dropout_draws_anew_in_each_replay(kernel_device, replays):
    fast = compiled(lambda x: F.dropout(x, 0.5), mode="reduce-overhead")
    x, masks = torch.ones(256, device=kernel_device, requires_grad=True), set()
    for _ in range(4):
        y = fast(x)
        assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)
        masks.add(tuple(y.tolist()))
    assert len(masks) == 4 and len(replays) == 6


def test_results_alias_as_eagers_do_in_inference(kernel_device, replays):
    fast = compiled(lambda x: (y := x.exp() * 2, y[1:], x[1:]), mode="reduce-overhead")
    xs = [torch.randn(4, device=kernel_device) for _ in range(3)]
    for x, (y, tail, view) in [(x, fast(x)) for x in xs]:
        torch.testing.assert_close(y, x.exp() * 2)
        assert (tail.data_ptr(), view.data_ptr()) == (y[1:].data_ptr(), x[1:].data_ptr())
    assert len(replays) == 2


def test_a_graph_that_cannot_be_recorded_says_why(kernel_device, replays):
    fast = compiled(lambda x: x.mul_(2).sin(), mode="reduce-overhead")
    x = torch.ones(2, device=kernel_device)
    found = [backends.explain(fast, x) for _ in range(3)]
    assert "changes an input" in notes(found[-1]) and x.tolist() == [8, 8] and not replays


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name", ["GPT2LMHeadModel", "BertForMaskedLM", "ResNetForImageClassification"]
)
def test_a_real_model_trains_as_in_the_default_mode(kernel_device, replays, name):
    batch, curves = architectures.batch(name, kernel_device, length=16), []
    for mode in ("default", "reduce-overhead"):
        model, losses = architectures.build(name, kernel_device), []
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        fast = compiled(lambda model: model(**batch).loss, mode=mode)
        for _ in range(6):
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.bfloat16):
                losses.append(fast(model))
            losses[-1].backward()
            optimizer.step()
        curves.append(losses)
    torch.testing.assert_close(*curves, rtol=0.01, atol=0.01)
    assert len(replays) == 10


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x * torch.tensor(2.0).sqrt(), None),
        (lambda x: x * torch.rand(()), "rand works on the cpu"),
        (lambda x: x * torch.ones(()).to(x.device, torch.half), "it copies a tensor from the CPU"),
        (lambda x: (x + 1).as_strided((2,), (1,), 1), None),
        (
            lambda x: x.as_strided((2,), (1,), 1),
            "as_strided depends on where an input lies in its storage",
        ),
        (lambda x: x.nonzero(), "nonzero makes the host wait for the GPU"),
    ],
)
def test_what_a_recording_cannot_stand_in_for(function, reason):
    module = make_fx(function, tracing_mode="symbolic")(x := torch.empty(3, device="meta"))
    assert Program(module, x.device).uncapturable == reason


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["CUDNN_ATTENTION", "EFFICIENT_ATTENTION", "FLASH_ATTENTION"])
def test_attentions_dropout_is_the_same_in_both_passes(kernel_device, replays, kernel):
    def function(query, value):
        return F.scaled_dot_product_attention(query, query, value, dropout_p=0.5)

    fast, sums = compiled(function, mode="reduce-overhead"), set()
    query = torch.zeros(1, 1, 64, 64, device=kernel_device, dtype=torch.bfloat16)
    value = torch.eye(64).to(query).view_as(query).requires_grad_()
    for retain in (False, False, True, False):
        with sdpa_kernel(getattr(SDPBackend, kernel)):
            weights = fast(query, value)
        (gradient,) = torch.autograd.grad(weights, value, value.detach(), retain_graph=retain)
        torch.testing.assert_close(gradient, weights.detach().mT)
        sums.add(tuple(weights.sum(-1).flatten().tolist()))
        del weights
    assert len(sums) == 4 and len(replays) == 5
