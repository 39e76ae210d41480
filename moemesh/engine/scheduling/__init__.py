"""Which tokens of which sequences run in each step. It imports no JAX."""
