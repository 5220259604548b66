filegroup(
    name = "numpy_backend",
    srcs = ["pyproject.toml"] + glob(["truefold_numpy/*.py"]),
    visibility = ["//tests:__subpackages__"],
)
