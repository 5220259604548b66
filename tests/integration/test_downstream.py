"""Another team takes one target: on Bazel 7 with a WORKSPACE or Bzlmod, and on Bazel 9."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.integration import workspaces
from tests.integration.checkout import LIBRARIES, ROOT, copy_to

BUILD = """
load("@rules_python//python:defs.bzl", "py_binary")

py_binary(name = "app", srcs = ["app.py"], deps = ["@{name}//reductions"])
py_binary(name = "sizes", srcs = ["sizes.py"], deps = ["@{name}//symshape"])
py_binary(name = "flags", srcs = ["flags.py"], deps = ["@{name}//compat:features"])
filegroup(name = "takes_all", srcs = {everything})
"""

SIZES = """
import importlib.util
from truefold import symshape

print(symshape.ShapeEnv().symbol("n", hint=7) * 2, importlib.util.find_spec("symshape"))
"""

APP = """
import importlib.util, pkgutil, torch, truefold
from truefold import compat, reductions

x = torch.tensor([1.0, 5.0, 5.0, 0.0])
print(reductions.argmax(x).item())
print(*sorted(module.name for module in pkgutil.iter_modules(truefold.__path__)))
print([name for name in ("compat", "reductions") if importlib.util.find_spec(name)])
if compat.features().triton:
    assert reductions.precompile(reductions.argmax, x, arch="sm_90")[0].cubin
"""

PUBLIC = [
    "//backends/compiler",
    "//backends/runtime",
    "//backends/runtime:generation",
    "//cli",
    "//compat",
    "//compat:compiler",
    "//compat:features",
    "//compat:launcher",
    "//compat:torch_internals",
    "//frameguard",
    "//hf",
    "//optim",
    "//reductions",
    "//symshape",
    "//symshape:torch_bridge",
]

# A library's package, a target, and whether the one may depend on the other.
EDGES = [
    ("optim", "//compat", True),
    ("optim", "//reductions", False),
    ("reductions", "//optim", False),
    ("kernelgen", "//reductions", False),
    ("backends/runtime", "//kernelgen", False),
    ("frameguard", "//compat:compiler", False),
    ("symshape", "//compat:launcher", False),
    ("compat", "//symshape", False),
    ("backends/compiler", "//reductions", True),
    ("backends/runtime", "//backends/compiler", False),
    ("backends/runtime", "//compat:compiler", False),
    ("backends/runtime", "//reductions", False),
]


def bazel_7():
    program = os.environ.get("TRUEFOLD_BAZEL") or shutil.which("bazel")
    return program or pytest.skip("needs Bazel: run it with tools/test")


def team_beside(checkout, folder, name):
    """A folder with the binaries of a team that calls this repository `name`."""
    everything = [f"@{name}{each}" for each in PUBLIC]
    files = {
        "BUILD": BUILD.format(name=name, everything=everything),
        "app.py": APP,
        "sizes.py": SIZES,
        "flags.py": "from truefold import compat; compat.features()",
    }
    workspaces.write(checkout.with_name(folder), files)
    return checkout.with_name(folder)


def output_of(done):
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    folder = copy_to(tmp_path_factory.mktemp("downstream") / "checkout")
    for index, (package, target, _) in enumerate(EDGES):
        with (folder / package / "BUILD").open("a") as build:
            build.write(f'\ntruefold_library(name = "edge{index}", srcs = [], deps = ["{target}"])')
    return folder


@pytest.fixture(scope="module")
def bazel(checkout):
    """Bazel 7, in a WORKSPACE that knows this repository as @folds."""
    team = team_beside(checkout, "folds", "folds")
    workspaces.with_workspace(team, "folds")
    with workspaces.server(bazel_7(), team) as run:
        yield run


def test_a_binary_that_takes_reductions_runs_and_receives_only_what_that_needs(bazel):
    assert output_of(bazel("run", "//:app")) == ["1", "compat kernelgen reductions", "[]"]


def test_a_workspace_may_name_the_repository_truefold(checkout):
    team = team_beside(checkout, "named", "truefold")
    workspaces.with_workspace(team, "truefold")
    with workspaces.server(bazel_7(), team) as run:
        assert output_of(run("run", "//:sizes")) == ["2*n None"]
        assert output_of(run("run", "--build_python_zip", "//:sizes")) == ["2*n None"]


@pytest.mark.parametrize("version", [7, 9])
def test_a_module_takes_a_target_with_bzlmod(checkout, version):
    program, java = os.environ.get("TRUEFOLD_BAZEL9"), None
    if version == 7:
        program = bazel_7()
    elif program:
        java = Path(program).parent.parent / "lib" / "jvm"
    else:
        pytest.skip("needs conda-forge's Bazel 9: run it with tools/test")
    team = team_beside(checkout, f"module{version}", "truefold")
    workspaces.with_module(team, version)
    with workspaces.server(program, team, java) as run:
        output_of(run("build", "//:sizes", "//:takes_all"))
        env = {"PYTHON": sys.executable}
        done = subprocess.run([team / "bazel-bin/sizes"], env=env, capture_output=True, text=True)
        assert output_of(done) == ["2*n None"]


def test_a_zip_runs_alone_and_names_a_python_package_that_it_lacks(bazel, checkout, tmp_path):
    output_of(bazel("build", "--build_python_zip", "//:sizes", "//:flags"))
    for name in ("sizes", "flags"):
        shutil.copy(checkout.with_name("folds") / "bazel-bin" / f"{name}.zip", tmp_path)
    # This stands before the toolchain's own `packaging`, and fails as a missing one does.
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['packaging'] = None")

    def run(name):
        command, env = [sys.executable, f"{name}.zip"], {"PYTHONPATH": str(tmp_path)}
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)

    assert output_of(run("sizes")) == ["2*n None"]
    assert "No module named 'packaging" in run("flags").stderr.splitlines()[-1]


def test_every_source_is_in_the_srcs_of_a_library(bazel):
    query = "labels(srcs, kind(py_library, @folds//truefold_site/...))"
    listed = output_of(bazel("query", query))
    files = {label.partition("truefold_site/truefold/")[2].replace(":", "/") for label in listed}
    sources = (file for library in LIBRARIES for file in (ROOT / library).rglob("*.py"))
    assert files == {str(file.relative_to(ROOT)) for file in sources}


def test_each_target_brings_those_that_its_row_names(bazel):
    page = (ROOT / "docs" / "bazel.md").read_text()
    rows = re.findall(r"^\| `(//\S+)` \|.*?\|(.*?)\|", page, re.M)
    missing = [
        f"(@folds//truefold_site/truefold/{each} except deps(@folds{target}))"
        for target, brings in rows
        for each in re.findall(r"`//(\S+)`", brings)
    ]
    assert missing and output_of(bazel("query", "--noimplicit_deps", " union ".join(missing))) == []


def test_every_documented_target_is_visible_downstream(bazel):
    output_of(bazel("build", "--nobuild", "//:takes_all"))
    page = (ROOT / "docs" / "bazel.md").read_text()
    assert [target for target in PUBLIC if f"| `{target}` |" not in page] == []


@pytest.mark.parametrize("edge", EDGES, ids=lambda edge: f"{edge[0]} on {edge[1]}")
def test_visibility_holds_the_dependency_table(bazel, edge):
    package, _, allowed = edge
    done = bazel("build", "--nobuild", f"@folds//{package}:edge{EDGES.index(edge)}")
    assert (done.returncode == 0, "not visible" in done.stderr) == (allowed, not allowed), (
        done.stderr
    )
