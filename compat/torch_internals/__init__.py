"""torch's private names, one module for each topic, the same on every supported torch.

Nothing is imported here: a library loads only the topics that it uses.
"""
