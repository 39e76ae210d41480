"""Checks a caller's request, and builds its reply. It imports no JAX."""
