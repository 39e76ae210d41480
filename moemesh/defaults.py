"""Defaults that the command line shows without importing JAX."""

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
DTYPES = ("bfloat16", "float32")
