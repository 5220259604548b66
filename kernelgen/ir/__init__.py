"""What is computed: operations, expressions, monoids, gradients, and evaluation by torch."""
