"""`apply`, and its three parts: compiled `layers`, the fused `head`, and the `optimizer`.

No module is replaced for longer than a call, so a model keeps its classes and its keys.
"""
