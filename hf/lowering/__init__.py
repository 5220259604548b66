"""From a causal language model to a module that `backends.generate` runs.

The model never sees a cache. It runs with an attention function of ours (`attention`), which
keeps one. `probe` finds what that cache must hold, and `lower` exports the result.
"""
