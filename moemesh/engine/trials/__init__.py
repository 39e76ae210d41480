"""Tries kernels against their XLA versions, in child processes."""
