"""Calling ATen, cuBLAS and cuDNN from a lowered program."""
