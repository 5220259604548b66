load("@rules_python//python:defs.bzl", "py_library")
load("//tools:pytest.bzl", "pytest_tests")

py_library(
    name = "support",
    testonly = True,
    srcs = glob(
        ["*.py"],
        exclude = ["test_*.py"],
    ),
    deps = [
        "//kernelgen",
        "//tests/reductions:support",
    ],
)

pytest_tests(
    name = "kernelgen",
    srcs = glob(["test_*.py"]),
    deps = [":support"],
)
