load("//tools:pytest.bzl", "pytest_tests")

pytest_tests(
    name = "reductions",
    srcs = ["test_sharded.py"],
    data = ["scenarios.py"],
    deps = [
        "//tests/integration/optim:ranks",
        "//tests/reductions:support",
    ],
)
