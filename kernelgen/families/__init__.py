"""The families of kernel. Each plans the computations that it suits, and declines the others."""
