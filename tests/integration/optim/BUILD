load("@rules_python//python:defs.bzl", "py_library")
load("//tools:pytest.bzl", "pytest_tests")

py_library(
    name = "scenarios",
    testonly = True,
    srcs = ["scenarios.py"],
    deps = [
        ":ranks",
        "//optim",
    ],
)

py_library(
    name = "ranks",
    testonly = True,
    srcs = ["ranks.py"],
    visibility = ["//tests:__subpackages__"],
)

pytest_tests(
    name = "optim",
    srcs = glob(["test_*.py"]),
    deps = [
        ":scenarios",
        "//tests/optim:reference",
    ],
)
