load("@rules_python//python:defs.bzl", "py_library")
load("//tools:pytest.bzl", "pytest_tests")

py_library(
    name = "tester",
    testonly = True,
    srcs = glob(
        ["*.py"],
        exclude = ["test_*.py"],
    ),
    deps = [
        "//backends/compiler",
        "//kernelgen",
        "//reductions",
    ],
)

pytest_tests(
    name = "differential",
    srcs = glob(["test_*.py"]),
    deps = [":tester"],
)
