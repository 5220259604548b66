"""Flags, with the real Triton of this leg and with made-up ones."""

import doctest
import importlib.metadata
import json
import threading

import pytest
from absl.testing import parameterized
from packaging.version import Version

from tests.harness.process import run_python
from truefold import compat
from truefold.compat import versions

LANGUAGE_2_0 = "load = sum = None\n"
LANGUAGE_2_1 = LANGUAGE_2_0 + "reduce = None\n"

REPORT = """
    import json, sys
    from truefold import compat
    flags = dict(vars(compat.features()), imported=list({"torch", "triton"} & set(sys.modules)))
    print(json.dumps(flags, default=str))
"""


def fake_triton(site, version, language=LANGUAGE_2_1, distribution="triton", init="jit = None\n"):
    (site / "triton" / "language").mkdir(parents=True)
    (site / "triton" / "__init__.py").write_text(init)
    (site / "triton" / "language" / "__init__.py").write_text(language)
    if distribution:
        (site / f"{distribution}-{version}.dist-info").mkdir()


def flags_with(site, **variables):
    cache = site / "cache"
    return json.loads(run_python(REPORT, path=[site], TRUEFOLD_CACHE_DIR=cache, **variables))


def test_flags_describe_the_installed_packages():
    flags = compat.features()
    assert flags.torch_version == Version(importlib.metadata.version("torch")) or (
        flags.torch_version.public == importlib.metadata.version("torch")
    )
    try:
        import triton.language as tl
    except ImportError:
        assert (flags.triton, flags.tl_reduce, flags.triton_version) == (False, False, None)
        assert flags.triton_problem == "Triton is not installed"
    else:
        assert flags.triton and flags.triton_problem is None
        assert flags.triton_version == Version(importlib.metadata.version("triton"))
        assert flags.tl_reduce == hasattr(tl, "reduce")


def test_asking_imports_neither_torch_nor_triton():
    assert json.loads(run_python(REPORT))["imported"] == []


@pytest.mark.parametrize(
    ("distribution", "version", "language", "tl_reduce"),
    [
        ("triton", "2.0.0", LANGUAGE_2_0, False),
        ("triton", "2.0.0", LANGUAGE_2_1, False),
        ("triton", "3.1.0", LANGUAGE_2_0, False),  # A vendored build that claims too much.
        ("triton", "10.0.0", LANGUAGE_2_1, True),
        ("pytorch_triton", "2.1.0+7d1a95b046", LANGUAGE_2_1, True),
        ("triton_nightly", "2.1.0.dev20230822000928", LANGUAGE_2_1, True),
    ],
)
def test_a_flag_needs_both_the_version_and_the_module(
    tmp_path, distribution, version, language, tl_reduce
):
    fake_triton(tmp_path, version, language, distribution)
    flags = flags_with(tmp_path)
    assert (flags["triton_version"], flags["triton"]) == (version, True)
    assert (flags["tl_reduce"], flags["interpreter"]) == (tl_reduce, False)


def test_a_source_build_is_known_by_its_own_version(tmp_path):
    fake_triton(tmp_path, None, distribution=None, init="__version__ = '2.2.0'\njit = None\n")
    assert flags_with(tmp_path)["triton_version"] == "2.2.0"


@pytest.mark.parametrize(
    ("version", "init", "problem"),
    [
        ("3.0.0", "raise ImportError('libfoo.so is missing')", "libfoo.so is missing"),
        ("3.0.0", "import os; os.abort()", "signal 6"),
        ("3.0.0", "", "has no kernel language"),
        ("1.1.1", "jit = None", "older than 2.0"),
    ],
)
def test_an_unusable_triton_is_reported_and_not_raised(tmp_path, version, init, problem):
    fake_triton(tmp_path, version, init=init)
    flags = flags_with(tmp_path)
    assert not flags["triton"] and not flags["tl_reduce"]
    assert problem in flags["triton_problem"]


def test_the_probe_runs_once_for_each_installation(tmp_path):
    imports = tmp_path / "imports"
    fake_triton(tmp_path, "2.1.0", init=f"jit = None\nopen({str(imports)!r}, 'a').write('x')\n")
    assert flags_with(tmp_path)["tl_reduce"] and flags_with(tmp_path)["tl_reduce"]
    assert imports.read_text() == "x"
    (tmp_path / "triton" / "language" / "__init__.py").write_text(LANGUAGE_2_0)
    assert not flags_with(tmp_path)["tl_reduce"]


def test_the_variable_turns_features_off(tmp_path):
    fake_triton(tmp_path, "2.1.0")
    flags = flags_with(tmp_path, TRUEFOLD_DISABLE=" tl_reduce, custom_ops,")
    assert (flags["triton"], flags["tl_reduce"], flags["custom_ops"]) == (True, False, False)


def test_an_unknown_name_lists_the_known_ones(monkeypatch):
    with (
        pytest.raises(ValueError, match=r"'tl_redcue'.*tl_reduce"),
        compat.override(tl_redcue=False),
    ):
        pass
    monkeypatch.setenv("TRUEFOLD_DISABLE", "nothing")
    with pytest.raises(ValueError, match=r"TRUEFOLD_DISABLE.*'nothing'.*tl_reduce"):
        compat.features()


def test_overrides_nest_unwind_and_reach_other_threads():
    before, seen = compat.features(), []
    if not before.triton:
        pytest.skip("needs a Triton to turn off")
    with pytest.raises(KeyError), compat.override(triton=False) as off:
        assert not off.tl_reduce and off.triton_problem == "Triton is turned off"
        assert off.fingerprint != before.fingerprint
        with compat.override(triton=True):
            assert compat.features() == before
        thread = threading.Thread(target=lambda: seen.append(compat.features()))
        thread.start()
        thread.join()
        raise KeyError
    assert seen == [off]
    assert compat.features() == before


def test_an_override_cannot_add_a_feature(tmp_path):
    fake_triton(tmp_path, "2.0.0", LANGUAGE_2_0)
    code = """
        from truefold import compat
        try:
            compat.override(tl_reduce=True).__enter__()
        except ValueError as error:
            print(error)
    """
    said = run_python(code, path=[tmp_path], TRUEFOLD_CACHE_DIR=tmp_path / "cache")
    assert "cannot turn tl_reduce on" in said and "Triton 2.0.0" in said


class VersionOrderTest(parameterized.TestCase):
    @parameterized.parameters(
        ("2.1.0a0+git1234", "2.1", True),
        ("2.1.0.dev20230822", "2.1", True),
        ("2.0.0.post1", "2.1", False),
        ("2.10.0", "2.9", True),
        ("3.0.0-vendor_build", "3.0", True),
        ("unknown", "2.0", False),
    )
    def test_at_least(self, text, release, expected):
        self.assertEqual(versions.at_least(versions.parse(text), release), expected)


def test_a_feature_of_a_later_torch_says_which():
    with pytest.raises(RuntimeError, match=r"time travel needs torch 99\.0 or later, but torch 2"):
        versions.require_torch("99.0", "time travel")


@pytest.mark.parametrize("module", [compat, versions])
def test_doctests(module):
    result = doctest.testmod(module)
    assert result.attempted and not result.failed


def test_each_part_keeps_to_its_imports():
    code = """
        import sys
        import truefold.compat.compiler
        assert not {"torch", "triton"} & set(sys.modules)
        import truefold.compat.launcher, truefold.compat.routes, truefold.compat.torch_internals
        print("triton" in sys.modules)
    """
    assert run_python(code) == "False"
