"""One pytest target for each test file."""

load("@rules_python//python:defs.bzl", "py_test")
load(":matrix.bzl", "LEGS")

def pytest_tests(name, srcs, deps = [], data = [], tags = [], timeout = "long"):
    """Makes a py_test of each file, tagged with the legs that run it.

    Args:
      name: the test_suite that gathers them.
      srcs: the test files.
      deps: the libraries that they import. Any other truefold import fails.
      data: files that they read.
      tags: further tags.
      timeout: Bazel's timeout class.
    """
    main = Label(":pytest_main.py")
    names = [src.removesuffix(".py") for src in srcs]
    for stem in names:
        path = native.package_name().removeprefix("tests/") + "/" + stem
        legs = [leg for leg, spec in LEGS.items() if path.startswith(tuple(spec["tests"]))]
        py_test(
            name = stem,
            srcs = [stem + ".py", main],
            main = main,
            args = ["$(rootpath {}.py)".format(stem)],
            data = data + [Label("//:pyproject.toml")],
            deps = deps + [Label("//tests:harness")],
            tags = tags + legs,
            timeout = timeout,
        )
    native.test_suite(name = name, tests = names)
