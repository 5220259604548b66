exports_files([
    "environments.py",
    "matrix.bzl",
    "pytest_main.py",
])
