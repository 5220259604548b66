load("//tools:pytest.bzl", "pytest_tests")

pytest_tests(
    name = "cli",
    srcs = ["test_cli.py"],
    deps = [
        "//cli",
        "//tests/backends:programs",
    ],
)
