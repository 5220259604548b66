load("//tools:pytest.bzl", "pytest_tests")

pytest_tests(
    name = "example",
    srcs = ["test_language_model.py"],
    deps = ["//examples"],
)
