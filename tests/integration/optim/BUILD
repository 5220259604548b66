load("@rules_python//python:defs.bzl", "py_library")
load("//tools:pytest.bzl", "pytest_tests")

py_library(
    name = "scenarios",
    testonly = True,
    srcs = [
        "ranks.py",
        "scenarios.py",
    ],
    deps = ["//optim"],
)

pytest_tests(
    name = "optim",
    srcs = glob(["test_*.py"]),
    deps = [
        ":scenarios",
        "//tests/optim:reference",
    ],
)
