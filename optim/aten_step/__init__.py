"""The step in torch's own operations, for where no kernel runs."""
