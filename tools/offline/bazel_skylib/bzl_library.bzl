"""Enough of bzl_library for Bazel's built-in Java toolchains to load."""

def bzl_library(name, srcs = [], visibility = None, **_unused):
    native.filegroup(name = name, srcs = srcs, visibility = visibility)
