"""Each row of docs/support.md's "What needs which torch": it works from the release that it
names, and before that does what the row says. A leg for each torch of the matrix runs this."""

import re

import pytest
import torch

from tests.harness.process import run_python
from tests.integration.checkout import LEGS, ROOT, pins_of
from truefold import backends, compat, reductions, symshape
from truefold.compat import versions
from truefold.symshape import torch_bridge

PAGE = (ROOT / "docs" / "support.md").read_text()


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(8, 4)

    def forward(self, x):
        return self.linear(x).relu().softmax(-1)


def exported(model):
    rows = {"x": {0: torch.export.Dim("rows", min=2)}}
    return torch.export.export(model, (torch.ones(3, 8),), dynamic_shapes=rows)


def output_sizes(tmp_path):
    n = symshape.ShapeEnv().symbol("n", hint=7, min=2)
    assert str(torch_bridge.output_sizes(Model(), torch_bridge.meta_tensor((n, 8)))) == "(n, 4)"


def from_exported(tmp_path):
    program = exported(Model()) if versions.torch_at_least("2.9") else None
    assert len(torch_bridge.from_exported(program).env.symbols) == 1


def load(tmp_path):
    module = backends.load(ROOT / "tests" / "backends" / "data" / "version1.tfold")
    options = {"gain": 2, "shift": torch.tensor([[0.5]])}
    result = module(torch.tensor([[1.0, 0.0, 2.0]]), options=options)
    assert result["y"].tolist() == [[24.5, 100.5, 176.5]]


def lower(tmp_path):
    model, x = Model(), torch.randn(5, 8)
    program = exported(model) if versions.torch_at_least("2.9") else None
    backends.lower(program, "reference").save(tmp_path / "model.tfold")
    torch.testing.assert_close(backends.load(tmp_path / "model.tfold")(x), model(x))


def compile_for_training(tmp_path):
    from truefold.backends.compiler import dynamo

    model, x = Model(), torch.randn(5, 8)
    compiled = torch.compile(model, backend=dynamo.backend, fullgraph=True)
    ours, theirs = (
        torch.autograd.grad(each(x).square().sum(), list(model.parameters()))
        for each in (compiled, model)
    )
    torch.testing.assert_close(ours, theirs)


def enable(tmp_path):
    with reductions.enable():
        assert torch.tensor([1.0, 5.0, 5.0]).argmax() == 1


CLAIMS = {
    "`symshape.torch_bridge.meta_tensor` and `output_sizes`": output_sizes,
    "loading and running a `.tfold` file": load,
    "`reductions.enable`": enable,
    "`backends.lower`": lower,
    '`torch.compile(backend="truefold")`': compile_for_training,
    "`symshape.torch_bridge.from_exported`": from_exported,
}


def first_release(feature):
    return re.search(rf"^\| {re.escape(feature)} \| ([\d.]+) \|", PAGE, re.M)[1]


@pytest.mark.parametrize("feature", CLAIMS, ids=lambda feature: CLAIMS[feature].__name__)
def test_a_feature_works_from_its_release_and_names_that_release_before(feature, tmp_path):
    release = first_release(feature)
    if versions.torch_at_least(release):
        CLAIMS[feature](tmp_path)
    else:
        with pytest.raises(RuntimeError, match=f"torch {release} or later"):
            CLAIMS[feature](tmp_path)


@pytest.mark.skipif(not versions.torch_at_least("2.4"), reason="torch 2.0 has no Dynamo for 3.11")
def test_a_compiled_graph_gives_torchs_results_and_from_its_release_holds_operators(monkeypatch):
    def ours(x, target):
        top, loss = (reductions, reductions) if claimed else (torch, torch.nn.functional)
        best = reductions.max(x, dim=1).values + top.topk(x, 2).values[:, 1]
        return best + loss.cross_entropy(x, target)

    def backend(graph, inputs):
        called.update(str(node.target) for node in graph.graph.nodes)
        return graph

    feature = "reductions, losses, `topk` and `sample` as operators in a compiled graph"
    claimed, called = versions.torch_at_least(first_release(feature)), set()
    x, target = torch.randn(3, 5), torch.tensor([0, 4, 2])
    expected = x.amax(1) + x.topk(2).values[:, 1] + torch.nn.functional.cross_entropy(x, target)
    compiled = torch.compile(ours, backend=backend, fullgraph=True)
    monkeypatch.setenv("TRITON_INTERPRET", "1")  # So that a graph on the CPU calls the operators.
    with compat.override(triton=False):
        torch.testing.assert_close(compiled(x, target), expected)
    assert ("truefold.reduce" in called) == claimed


def test_doctor_runs_on_every_torch():
    report = run_python("from truefold.cli.main import main; main(['truefold', 'doctor'])")
    assert ("lowering: available" in report) == versions.torch_at_least("2.9"), report


def test_a_leg_has_the_first_release_of_each_feature():
    legs = [leg for leg in LEGS if "integration/test_claims" in LEGS[leg]["tests"]]
    assert {f"{first_release(each)}.0" for each in CLAIMS} <= {pins_of(x)["torch"] for x in legs}
