"""The triton backend on random graphs, and on real architectures."""

import hypothesis
import pytest
import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from torch.export import Dim

from tests.backends.programs import BATCH, fused, kernels, layouts, report
from tests.harness.depth import examples
from truefold import backends, compat

WIDTH = 8
WEIGHT = torch.arange(WIDTH * WIDTH, dtype=torch.float64).view(WIDTH, WIDTH).sin() / 2

# Each takes two tensors of (batch, seq, WIDTH), and gives another. None has a jump that a last
# bit could trip, and none grows fast.
STEPS = {
    "add": lambda a, b: a + b,
    "gate": lambda a, b: F.silu(a) * b.sigmoid(),
    "gelu": lambda a, b: F.gelu(a) - b,
    "maximum": lambda a, b: torch.maximum(a, b * 0.5),
    "where": lambda a, b: torch.where(torch.arange(a.shape[1])[:, None] % 2 == 0, a, b),
    "layer norm": lambda a, b: F.layer_norm(a, [WIDTH], b[0, 0], eps=0.1),
    "softmax": lambda a, b: a.softmax(-1),
    "softmax over seq": lambda a, b: a.log_softmax(1),
    "mean over batch": lambda a, b: b - a.mean(0),
    "sum of all": lambda a, b: b + a.sum() / a.numel(),
    "row maximum": lambda a, b: b - a.max(-1).values.unsqueeze(-1),
    "variance": lambda a, b: b / (a.var((1, 2), keepdim=True) + 1),
    "product": lambda a, b: a @ WEIGHT,
    "flat product": lambda a, b: (a.reshape(-1, WIDTH) @ WEIGHT).tanh().view_as(b),
    "cumsum": lambda a, b: a.cumsum(-1) / 4,
    "transposed": lambda a, b: (a.transpose(0, 2) * 2).contiguous().permute(2, 1, 0) - b,
    "heads": lambda a, b: a.unflatten(2, (2, -1)).transpose(2, 3).softmax(-1).flatten(2),
    "regrouped": lambda a, b: a.transpose(0, 1).reshape(b.shape).cos(),
    "rotated": lambda a, b: torch.cat([-a[..., 3:], b[..., :3]], -1),
    "appended": lambda a, b: torch.cat([a[:, -1:], b], 1)[:, :-1],
    "broadcast": lambda a, b: a[:, :1].expand_as(b) * b[-1].tanh(),
    "halves": lambda a, b: torch.stack(a.chunk(2, -1)[::-1], -1).flatten(-2),
    "copy": lambda a, b: a.clone(),
}


@st.composite
def graphs(draw):
    count = draw(st.integers(2, 8))
    earlier = lambda index: st.integers(max(0, index - 2), index + 1)  # noqa: E731
    steps = [
        draw(st.tuples(st.sampled_from(list(STEPS)), earlier(i), earlier(i))) for i in range(count)
    ]
    return steps, draw(st.lists(st.integers(2, count), max_size=2))


@pytest.mark.parametrize("tl_reduce", [True, False])
def test_random_graphs(kernel_device, tl_reduce):
    launches = []
    on_gpu = kernel_device.type == "cuda"

    @hypothesis.seed(tl_reduce)
    @hypothesis.settings(max_examples=8 if on_gpu else examples(brief=8, deep=30))
    @hypothesis.given(graphs(), st.integers(1, 3), st.integers(1, 5), st.integers(0, 3))
    def run(graph, batch, seq, layout):
        def function(*values):
            for name, a, b in graph[0]:
                values = (*values, STEPS[name](values[a], values[b]))
            return values[-1], *(values[index] for index in graph[1])

        dims = [{0: Dim("batch", min=1, max=3), 1: Dim("seq", min=1, max=5)}] * 2
        torch.manual_seed(0)
        module = fused(function, *(torch.ones(2, 3, WIDTH).double() for _ in "xy"), dims=dims)
        # Export itself can assume that the two sizes differ, or that one is not 1.
        env = module._signatures["forward"].symbols.env
        hypothesis.assume(env.holds({"batch": batch, "seq": seq}))
        launches.extend(kernels(module))
        x, y = torch.randn(2, batch, seq, WIDTH).double()
        got = module([x := x.to(kernel_device), *layouts(x)][layout], y.to(kernel_device))
        torch.testing.assert_close(got, function(x.cpu(), y), check_device=False)

    with compat.override(tl_reduce=tl_reduce):
        run()
    assert max(map(len, launches)) > 3


SMALL = {"vocab_size": 99, "num_hidden_layers": 2, "hidden_size": 32, "num_attention_heads": 4}
ARCHITECTURES = {
    "GPT2LMHeadModel": {"use_cache": False, "bos_token_id": 0, "eos_token_id": 0},
    "BertModel": {"intermediate_size": 64},
    "LlamaForCausalLM": {"use_cache": False, "intermediate_size": 64, "num_key_value_heads": 2},
}


@pytest.mark.parametrize(("tl_reduce", "masked"), [(True, True), (False, False)])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_real_architectures(kernel_device, name, tl_reduce, masked):
    transformers = pytest.importorskip("transformers", reason="the models are transformers'")
    torch.manual_seed(0)
    cls = getattr(transformers, name)
    model = cls(cls.config_class(**SMALL, **ARCHITECTURES[name])).eval().requires_grad_(False)

    def inputs(batch, seq):
        mask = torch.arange(seq) < torch.randint(1, seq + 1, (batch, 1))
        ids = {"input_ids": torch.randint(99, (batch, seq))}
        return ids | {"attention_mask": mask.long()} if masked else ids

    example = inputs(2, 3)
    dims = {name: {0: BATCH, 1: Dim("seq", min=1, max=64)} for name in example}
    with compat.override(tl_reduce=tl_reduce):
        module = fused(model, dims=dims, **example)
        for given in (inputs(1, 1), inputs(3, 5)):
            got = module(**{name: x.to(kernel_device) for name, x in given.items()})
            limits = {"rtol": 1e-4, "atol": 1e-4, "check_device": False}
            torch.testing.assert_close(dict(got), dict(model(**given)), **limits)
    left = " ".join(row["op"] for row in report(module)["left to ATen"])
    assert not [name for name in ("norm", "gelu", "silu", "mean", ".mul", "pow") if name in left]


def test_a_size_that_is_a_multiple_runs_at_its_least(kernel_device):
    module = fused(lambda x: x.exp() * 2, torch.ones(6), dims=[{0: 2 * Dim("k", min=1, max=9)}])
    assert module(torch.zeros(2, device=kernel_device)).tolist() == [2, 2]


@pytest.mark.parametrize("start", [0, 4])
def test_as_strided_counts_its_offset_from_the_start_of_the_storage(kernel_device, start):
    def function(x):
        return x.as_strided((3,), (1,), 1) + 0

    x = torch.arange(12.0, device=kernel_device)
    with pytest.raises(backends.LoweringError, match="as_strided"):
        fused(lambda x: function(x[4:]), x)
    assert fused(function, x[:8].clone())(x[start : start + 8]).tolist() == [1, 2, 3]
