"""The files that describe the matrix and the package agree with each other and with the tree."""

import ast
import re
import sys

import pytest
from packaging.requirements import Requirement

from tests.integration.checkout import LEGS, LIBRARIES, ROOT, pins_of, sources
from truefold import compat
from truefold.compat import versions


@pytest.fixture(scope="module")
def pyproject():
    tomllib = pytest.importorskip("tomllib", reason="it came with Python 3.11")
    return tomllib.loads((ROOT / "pyproject.toml").read_text())


def test_each_leg_has_a_bazel_config_that_picks_its_python_and_its_tests():
    text = (ROOT / ".bazelrc").read_text()
    assert set(re.findall(r"^\w+:(\w+) ", text, re.M)) == set(LEGS)
    for leg in LEGS:
        assert f"build:{leg} --repo_env=TRUEFOLD_LEG={leg} --platform_suffix={leg}\n" in text
        assert f"test:{leg} --test_tag_filters={leg} --test_env=TRUEFOLD_LEG={leg}\n" in text


def test_the_workflow_runs_each_leg_and_the_linters():
    workflow = (ROOT / ".github" / "workflows" / "test.yml").read_text()
    assert re.search(r"part: \[(.*)\]", workflow)[1].split(", ") == [*LEGS, "lint"]
    assert "run: tools/test ${{ matrix.part }}\n" in workflow


@pytest.mark.parametrize("leg", LEGS)
def test_the_support_page_gives_the_versions_that_a_leg_installs(leg):
    pins = pins_of(leg)
    row = f"| `{leg}` | {pins['torch']} | {pins.get('triton', 'none')} |"
    assert row in (ROOT / "docs" / "support.md").read_text()


def test_every_prefix_of_a_leg_names_a_test_file():
    files = [str(file.relative_to(ROOT / "tests")) for file in ROOT.glob("tests/**/test_*.py")]
    prefixes = {prefix for leg in LEGS.values() for prefix in leg["tests"]}
    assert {each for each in prefixes if not any(f.startswith(each) for f in files)} == set()


def test_doctor_knows_the_newest_versions_that_are_tested():
    pins = pins_of("newest")
    for name, release in versions.NEWEST_TESTED.items():
        assert pins[name.lower()].startswith(f"{release}.")


def test_one_version_of_truefold_is_named_everywhere(pyproject):
    assert pyproject["project"]["version"] == compat.__version__
    assert f'    version = "{compat.__version__}",' in (ROOT / "MODULE.bazel").read_text()


def test_one_bazel_version_is_named_everywhere():
    version = (ROOT / ".bazelversion").read_text().strip()
    assert f'"bazel={version}"' in (ROOT / "tools" / "programs.py").read_text()


def test_every_folder_of_source_is_a_listed_package(pyproject):
    folders = {file.parent.relative_to(ROOT) for each in LIBRARIES for file in sources(each)}
    setuptools = pyproject["tool"]["setuptools"]
    assert set(setuptools["packages"]) == {".".join(["truefold", *f.parts]) for f in folders}
    assert setuptools["package-dir"] == {f"truefold.{each}": each for each in LIBRARIES}


def test_every_library_is_linked_into_the_checkouts_site():
    links = {link.name: link.resolve() for link in (ROOT / "tools/site/truefold").iterdir()}
    assert links == {each: ROOT / each for each in LIBRARIES}


def test_every_package_that_a_library_imports_is_declared(pyproject):
    project = pyproject["project"]
    extras = [each for group in project["optional-dependencies"].values() for each in group]
    declared = {Requirement(each).name for each in project["dependencies"] + extras}
    imported = set()
    for file in (file for library in LIBRARIES for file in sources(library)):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.partition(".")[0])
    # pytest imports the plugin, and the other two come with torch.
    given = {"truefold", "pytest", "sympy", "typing_extensions", *sys.stdlib_module_names}
    assert {{"absl": "absl-py"}.get(name, name) for name in imported - given} == declared
