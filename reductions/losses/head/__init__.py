"""A linear layer and its loss, computed a chunk of logits at a time.

`functional` checks a call and routes it. `passes` decides which gradients the forward pass makes.
`sweeps` runs the products, in the chunks that `chunking` sizes, with `kernels` between them.
"""
