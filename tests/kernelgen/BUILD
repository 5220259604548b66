load("//tools:pytest.bzl", "pytest_tests")

pytest_tests(
    name = "kernelgen",
    srcs = glob(["test_*.py"]),
    deps = [
        "//kernelgen",
        "//tests/reductions:support",
    ],
)
