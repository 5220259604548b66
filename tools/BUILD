exports_files([
    "environments.py",
    "matrix.bzl",
    "module_main.py",
    "pytest_main.py",
])
