load("//tools:pytest.bzl", "pytest_tests")

pytest_tests(
    name = "compat",
    srcs = glob(["test_*.py"]),
    deps = ["//compat"],
)
