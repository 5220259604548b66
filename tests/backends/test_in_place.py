"""State is written where it lies, on both backends, and only by a call that is not refused."""

import copy

import pytest
import torch
from torch import nn

from tests.backends.programs import fused, kernels, lowered
from truefold import backends

COPYING = ("index_copy", "index_put", "scatter", "slice_scatter", "select_scatter", "index_add")


class Cached(nn.Module):
    def __init__(self, update):
        super().__init__()
        self.update = update
        self.register_buffer("cache", torch.randn(2, 9, 4))
        self.register_buffer("small", torch.randn(5, 4))

    def forward(self, x, at):
        return self.update(self, x, at)


def _index_copy(m, x, at):
    m.cache.index_copy_(1, at, x.sin())
    return m.cache.sum(1)


def _apart(m, x, at):
    m.cache[at % 2, :, at % 4] = x[0, :, :1] * 2
    return m.cache[1]


def _stacked(m, x, at):
    m.cache[0, at] = x[0]
    m.cache[1, at] = x[1] + m.cache[0].sum(0)
    return m.cache * 1


def _slices(m, x, at):
    m.cache[:1, 3:5] = x[1:].exp()
    m.cache[1, 2].add_(x[0, 0])
    return m.cache.mean(0)


def _own_rows(m, x, at):
    m.cache[:, 1:] = m.cache[:, :-1].clone()
    return m.cache + 1


def _read_before(m, x, at):
    before = m.cache * 2
    m.cache[:, at] = x
    return (before + m.cache).relu()


def _scatter(m, x, at):
    m.small.index_add_(0, at, x[0])
    return m.cache.scatter_(1, at[None, :, None].expand_as(x), x).sum()


def _old_value_is_kept(m, x, at):
    old = m.cache.clone()
    m.cache[:, at] = x
    return m.cache - old


@pytest.fixture(params=["reference", "triton"])
def lower(request):
    if request.param == "reference":
        return lowered
    request.getfixturevalue("kernel_device")
    return fused


def operators(module):
    method = module.processed_module["methods"]["forward"]
    return {step["op"].split(".")[1] for step in method.get("plain", method)["steps"]}


def call(module, *inputs):
    return module(*(x.to(module.device) for x in inputs))


@pytest.mark.parametrize(
    "update",
    [_index_copy, _apart, _stacked, _slices, _own_rows, _read_before, _scatter, _old_value_is_kept],
)
def test_updates_agree_with_eager_and_copy_nothing(lower, update):
    torch.manual_seed(0)
    model = Cached(update)
    module = lower(model, torch.ones(2, 2, 4), torch.tensor([0, 1]))
    assert operators(module).isdisjoint(COPYING) == (update is not _old_value_is_kept)
    results = []
    for at in ([1, 4], [3, 0]):
        inputs = torch.randn(2, 2, 4), torch.tensor(at)
        results.append((call(module, *inputs), model(*inputs).clone()))
    torch.testing.assert_close(*zip(*results, strict=True), check_device=False)
    state = {name: module.state_dict()[name] for name in ["cache"]}
    torch.testing.assert_close(state, {"cache": model.cache}, check_device=False)


def test_a_kernel_stores_into_the_state_itself(kernel_device):
    module = fused(Cached(_index_copy), torch.ones(2, 2, 4), torch.tensor([0, 1]))
    assert ["sin", "index_copy_"] in kernels(module)


def test_an_input_is_updated_in_place_whatever_its_strides(lower):
    def update(cache, x, at):
        before = cache.sum(0)
        cache[at] = x
        return cache * before

    module = lower(update, torch.ones(6, 4), torch.ones(1, 4), torch.tensor([0]))
    assert operators(module).isdisjoint(COPYING)
    theirs, x, at = torch.randn(4, 6).t(), torch.randn(1, 4), torch.tensor([-2])
    ours = theirs.to(module.device, copy=True)
    got = [call(module, ours, x, at), ours]
    torch.testing.assert_close(got, [update(theirs, x, at), theirs], check_device=False)


def test_inputs_with_one_dim_must_agree_however_narrow_its_range(lower):
    dims = [{0: torch.export.Dim("batch", min=1, max=2)}] * 2
    module = lower(torch.add, torch.ones(2, 4), torch.ones(2, 4), dims=dims)
    with pytest.raises(backends.InputError, match="must be batch, which is 2"):
        call(module, torch.ones(2, 4), torch.ones(1, 4))


def _two_buffers(m, x, at):
    m.cache[:, at] = x
    m.small[at] = x[0]
    return m.cache.sum()


def _looked_up(m, x, at):
    m.cache[:, at] = x + m.small.index_select(0, at)
    return m.cache.sum()


def _checked_late(m, x, at):
    m.cache[:, at] = x
    torch._assert_async((at < 5).all(), "too far")
    return m.cache.sum()


def _checks_the_result(m, x, at):
    m.cache[:, at] = x
    torch._assert_async((m.cache[:, 7] < 100).all(), "too large")
    return m.cache.sum()


@pytest.mark.parametrize(
    "update, message",
    [
        (_two_buffers, "out of range for a dim of size (9 or )?5"),
        (_looked_up, "out of range"),
        (_checked_late, "too far"),
        (_checks_the_result, "too large"),
    ],
)
def test_a_refused_call_changes_no_state(lower, update, message):
    module = lower(Cached(update), torch.ones(2, 2, 4), torch.tensor([0, 1]))
    if module.device.type == "cuda":
        pytest.skip("on a GPU, a failed assertion ends the process's use of CUDA")
    before = copy.deepcopy(module.state_dict())
    with pytest.raises((IndexError, RuntimeError), match=message):
        module(torch.full((2, 2, 4), 200.0), torch.tensor([2, 7]))
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
