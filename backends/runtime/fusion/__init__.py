"""The triton backend's runtime: launches, size tables and CUDA graphs."""
