"""Facts about Hopper GPUs, for code that must not import Pallas."""

LANES = 128  # the threads of a warpgroup; a vector's length must be a multiple of it
WGMMA_ROWS = 64  # of the left operand of `wgmma`, the tensor cores' matmul instruction
ALIGNMENT = 8  # rows: where a copy into swizzled memory may start
CORES = 132  # the SMs of an H100 or H200; only the size of grids is tuned by it
