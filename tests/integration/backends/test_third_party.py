"""examples/numpy_backend, installed by pip and found through its entry points."""

import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.integration.backends.deployment import run_deployed
from truefold import backends

EXAMPLE = Path(__file__).parents[3] / "examples" / "numpy_backend"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    if not importlib.util.find_spec("pip"):
        pytest.skip("this Python has no pip")
    folder = tmp_path_factory.mktemp("third_party")
    source = shutil.copytree(EXAMPLE, folder / "source")
    options = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir", "--quiet"]
    install = [sys.executable, "-m", "pip", "install", *options, "--target", folder / "site"]
    subprocess.run([*install, source], check=True)
    assert not backends.has_preprocess("numpy")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder / "site")
        yield folder / "site"


def test_lowered_here_it_runs_where_neither_compiler_half_is_imported(site, tmp_path):
    model, x = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Tanh()), torch.ones(1, 3)
    backends.lower(torch.export.export(model, (x,)), "numpy").save(tmp_path / "m.tfold")
    code = f"""
import sys, torch
from truefold import backends
print(*backends.load("{tmp_path}/m.tfold")(torch.ones(1, 3))[0].tolist())
assert "truefold_numpy.runtime" in sys.modules and "truefold_numpy.compiler" not in sys.modules
"""
    got = map(float, run_deployed(code, tmp_path, [site]).split())
    assert list(got) == pytest.approx(model(x)[0].tolist(), abs=1e-6)


def test_it_conforms_and_declines_the_rest(site):
    report = backends.check_conformance("numpy")
    assert report, str(report)
    assert "two methods: saved and loaded" in report.passed and "torch.cond" in report.declined


def test_its_name_is_taken(site):
    with pytest.raises(ValueError, match="already registered"):
        backends.register_preprocess("numpy", print)


def test_a_package_that_fails_to_import_is_an_unavailable_backend(tmp_path, monkeypatch):
    (metadata := tmp_path / "broken-1.0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: broken\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[truefold.backends]\nbroken = no_such_sdk:Backend")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(backends.BackendUnavailableError, match="No module named 'no_such_sdk'"):
        backends.check_conformance("broken")
