"""What each part may not import, and that compat alone knows versions and private names."""

import ast
import graphlib
import re

import pytest

from tests.harness.process import run_python
from tests.integration import imports
from tests.integration.checkout import LIBRARIES, ROOT, sources

HEAVY = ["triton", "sympy", "torch._dynamo", "torch._inductor"]
OURS = [f"truefold.{library}" for library in LIBRARIES]


def others_than(*libraries):
    return [name for name in OURS if name.removeprefix("truefold.") not in libraries]


def everything_in(folder, but="__main__"):
    """Code that imports each module under `folder`, so that a lazy facade can hide nothing."""
    files = [file for file in sources(folder) if not file.stem.startswith(("__", but))]
    assert files, f"{folder} holds no module"
    modules = (".".join(file.relative_to(ROOT).with_suffix("").parts) for file in files)
    return "".join(f"import truefold.{module}\n" for module in modules)


# For each part: code that loads all of it, and the modules that must then be absent.
PARTS = {
    "compat:features": (
        "from truefold import compat; compat.features()",
        ["torch", "triton", *others_than("compat")],
    ),
    "compat:compiler": (
        "import truefold.compat.compiler",
        ["torch", "triton", *others_than("compat")],
    ),
    "compat:launcher": (
        "import truefold.compat.launcher",
        [*HEAVY, "truefold.compat.compiler", *others_than("compat")],
    ),
    "compat:torch_internals": (
        everything_in("compat/torch_internals"),
        [*HEAVY, *others_than("compat")],
    ),
    "symshape": (
        everything_in("symshape", but="torch_") + "from truefold.symshape import *",
        ["torch", "sympy", *others_than("symshape")],
    ),
    "frameguard": (
        everything_in("frameguard") + "truefold.frameguard.guarded(lambda: 0)()",
        [*HEAVY, *others_than("frameguard", "compat")],
    ),
    "kernelgen": (everything_in("kernelgen"), ["triton", *others_than("kernelgen", "compat")]),
    "reductions": (
        everything_in("reductions"),
        ["triton", *others_than("reductions", "kernelgen", "compat")],
    ),
    "optim": (everything_in("optim"), ["triton", *others_than("optim", "compat")]),
    "backends/runtime": (
        everything_in("backends/runtime") + "truefold.backends.load",
        [
            *HEAVY,
            "truefold.backends.compiler",
            "truefold.compat.compiler",
            *others_than("backends", "compat", "symshape"),
        ],
    ),
}


@pytest.mark.parametrize("part", PARTS)
def test_in_a_fresh_process_a_part_loads_nothing_that_it_must_not(part):
    code, forbidden = PARTS[part]
    loaded = set(run_python(code + "\nimport sys; print(*sys.modules)").split())
    assert "truefold." + re.split("[:/]", part)[0] in loaded
    assert loaded.intersection(forbidden) == set()


def test_no_library_has_an_import_circle():
    # An import inside a function counts: it hides a circle, and does not remove it.
    try:
        graphlib.TopologicalSorter(imports.graph()).prepare()
    except graphlib.CycleError as error:
        pytest.fail(" imports ".join(reversed(error.args[1])))


@pytest.mark.parametrize(
    ("code", "found"),
    [
        ("import a.b", ["a.b"]),
        ("from a import b, name", ["a.b", "a"]),
        ("def f():\n from a.b import name", ["a.b"]),
        ("if TYPE_CHECKING:\n import a\nelse:\n import a.b", ["a.b"]),
        ("import os; from os import path", []),
    ],
)
def test_the_search_for_imports_finds_those_that_run(code, found):
    assert list(imports.imports_in(ast.parse(code), {"a", "a.b"})) == found


@pytest.mark.parametrize(
    ("part", "topic"),
    [("backends/runtime", "calls"), ("frameguard", "state"), ("symshape", "graphs")],
)
def test_a_part_takes_only_the_topic_of_torchs_internals_that_it_uses(part, topic):
    prefix = "truefold.compat.torch_internals."
    used = imports.reachable(imports.graph(), map(imports.name_of, sources(part)))
    topics = {name.removeprefix(prefix).partition(".")[0] for name in used if prefix in name}
    assert topics - {"pytree"} == {topic}
    targets = re.findall(r'"//compat(:torch_\w+|)"', (ROOT / part / "BUILD").read_text())
    assert set(targets) == {f":torch_{topic}"}


FROM_PYTHON = {"_asdict", "_field_defaults", "_fields", "_getframe", "_make", "_replace"}
VERSION_TOOLS = {"torch_at_least", "packaging", "TorchVersion"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def names_defined_in(tree):
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                yield name
            case ast.Name(id=name, ctx=ast.Store()):
                yield name
            case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
                yield name
            case ast.Dict(keys=keys):  # The namespace of a class that `type` makes.
                yield from (key.value for key in keys if isinstance(key, ast.Constant))
            case ast.Assign(targets=[ast.Name(id="__slots__")], value=ast.Tuple(elts=slots)):
                yield from (slot.value for slot in slots)


def is_version(node):
    return re.search(r"__version__|(torch|triton)_version\b", ast.unparse(node))


def trespasses(tree, our_names):
    """Each line that compares a version, or uses a private name that is not among `our_names`."""
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=aliases):
                paths = [alias.name.split(".") for alias in aliases]
            case ast.ImportFrom(module=str(module), names=aliases):
                paths = [[*module.split("."), alias.name] for alias in aliases]
            case (
                ast.Attribute(value=owner, attr=name)
                | ast.Call(
                    func=ast.Name(id="getattr" | "hasattr" | "setattr"),
                    args=[owner, ast.Constant(value=str(name)), *_],
                )
            ):
                path = [*ast.unparse(owner).split("."), name]
                # An operator's name, such as aten._softmax, is part of every exported program.
                if {"aten", "_aten"} & set(path[:-1]):
                    continue
                paths = [path]
                if path[-2:] == ["versions", "at_least"] or path[-2] == "__version__":
                    yield node.lineno
                if is_private(name) and name not in our_names | FROM_PYTHON:
                    yield node.lineno
            case ast.Compare(left=left, ops=operators, comparators=rest):
                by_value = not isinstance(operators[0], ast.Is | ast.IsNot)
                if by_value and any(map(is_version, [left, *rest])):
                    yield node.lineno
                continue
            case _:
                continue
        for path in paths:
            theirs = path[0] in ("torch", "triton") and any(map(is_private, path))
            if theirs or VERSION_TOOLS & set(path):
                yield node.lineno


@pytest.fixture(scope="module")
def inherited():
    """What a library's class may inherit from one of compat's."""
    nodes = (node for file in sources("compat") for node in ast.walk(ast.parse(file.read_bytes())))
    members = (each for node in nodes if isinstance(node, ast.ClassDef) for each in node.body)
    return {each.name for each in members if isinstance(each, ast.FunctionDef)}


@pytest.mark.parametrize("library", [each for each in LIBRARIES if each != "compat"])
def test_only_compat_compares_a_version_or_touches_a_private_name(library, inherited):
    trees = {file: ast.parse(file.read_bytes()) for file in sources(library)}
    ours = {name for tree in trees.values() for name in names_defined_in(tree)} | inherited
    ours.add(f"_{library}")
    found = {
        f"{file.relative_to(ROOT)}:{line}: {file.read_text().splitlines()[line - 1].strip()}"
        for file, tree in trees.items()
        for line in trespasses(tree, ours)
    }
    assert not found, "\n".join(sorted(found))


@pytest.mark.parametrize(
    ("code", "allowed"),
    [
        ("import torch._dynamo", False),
        ("from torch.utils import _pytree", False),
        ("from triton._C import libtriton", False),
        ("torch._plan", False),
        ("tensor._version", False),
        ("getattr(tensor, '_base', None)", False),
        ("torch.__version__ < '2.4'", False),
        ("triton.__version__.startswith('2.')", False),
        ("versions.at_least(installed, '2.4')", False),
        ("from packaging.version import Version", False),
        ("versions.torch_at_least('2.4')", False),
        ("features().triton_version.major >= 3", False),
        ("features().triton_version is None", True),
        ("f'torch {torch.__version__} lacks it'", True),
        ("versions.require_torch('2.4', 'this')", True),
        ("torch.ops.aten._softmax.default", True),
        ("runner._plan, call._replace(dim=0)", True),
    ],
)
def test_the_search_tells_a_trespass_from_what_is_allowed(code, allowed):
    assert allowed == (not list(trespasses(ast.parse(code), {"_plan"})))
