load("@rules_python//python:defs.bzl", "py_library")
load("//tools:pytest.bzl", "pytest_tests")

py_library(
    name = "reference",
    testonly = True,
    srcs = [
        "conftest.py",
        "reference.py",
        "released.py",
        "sources.py",
    ],
    data = glob(["data/*"]),
    visibility = ["//tests/integration/optim:__pkg__"],
    deps = ["//optim"],
)

pytest_tests(
    name = "optim",
    srcs = glob(["test_*.py"]),
    deps = [":reference"],
)
