load("@rules_python//python:defs.bzl", "py_library")
load("//tools:pytest.bzl", "pytest_tests")

py_library(
    name = "deployment",
    testonly = True,
    srcs = ["deployment.py"],
    deps = ["//backends/compiler"],
)

pytest_tests(
    name = "backends",
    srcs = glob(["test_*.py"]),
    data = ["//examples/numpy_backend"],
    deps = [":deployment"],
)
