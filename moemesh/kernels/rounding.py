"""Rounding of sizes to whole tiles."""

from jax import Array


def ceil_div[Number: (int, Array)](dividend: Number, divisor: Number | int) -> Number:
    """The quotient, rounded up. Inside a GPU kernel, use `mosaic.ceil_div`."""
    return -(-dividend // divisor)


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple
