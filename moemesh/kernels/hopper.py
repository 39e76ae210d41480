"""Facts about Hopper GPUs, for code that must not import Pallas."""

LANES = 128  # the threads of a warpgroup; a vector's length must be a multiple of it
WGMMA_ROWS = 64
ALIGNMENT = 8  # rows: where a copy into swizzled memory may start
CORES = 132  # of an H100 or H200; only the size of grids is tuned by it
