"""Bazel 7's native C++ rules, under the names that rules_cc gives them."""

cc_binary = native.cc_binary

cc_library = native.cc_library

cc_toolchain = native.cc_toolchain

cc_toolchain_suite = native.cc_toolchain_suite
