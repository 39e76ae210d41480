"""Counts the machine instructions in the inner loop of the 4-bit expert matmuls, compiled for an H100.

    python benchmarks/instructions.py

It needs the extra `gpu-compile`, and CUDA 13's `ptxas` and `nvdisasm` on the PATH, but no GPU. One trip of the loop
decodes 64 x 256 weights and multiplies them by a decode step's tile of 16 rows.
"""

import os
import re
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import jax

from moemesh.engine.runtime.gpus import absent_gpus
from moemesh.kernels.packed import Code
from moemesh.kernels.selection import MOSAIC
from moemesh.kernels.trials.matmul import matmul_trial

TARGETS: dict[Code, int] = {"mxfp4": 900, "int4": 600}
INSTRUCTION = re.compile(r"^\s+/\*[0-9a-f]+\*/", re.M)


def machine_code(code: Code) -> str:
    trial = matmul_trial(code, "decode", [2, 0, 9], 3072, 3584)
    (device,) = absent_gpus(1)
    sharding = jax.sharding.SingleDeviceSharding(device)
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), trial.arguments)
    with tempfile.TemporaryDirectory() as folder, jax.default_device(device):
        os.environ["MOSAIC_GPU_DUMP_TO"] = folder
        jax.jit(partial(trial.function, version=MOSAIC)).lower(*shapes).compile()
        (ptx,) = Path(folder).glob("*.ptx")
        binary = ptx.with_suffix(".cubin")
        subprocess.run(["ptxas", "--gpu-name=sm_90a", ptx, "--output-file", binary], check=True)
        return subprocess.check_output(["nvdisasm", "--print-code", binary], text=True)


def inner_loop_length(sass: str) -> int:
    """A loop runs from a label to a later branch to it. The inner one is the shortest with a matrix product."""
    loops = [sass[sass.index(f"{branch[1]}:") : branch.end()] for branch in re.finditer(r"BRA `\((\S+)\)", sass)]
    return min(len(INSTRUCTION.findall(loop)) for loop in loops if "HGMMA" in loop)


def main() -> None:
    for code, target in TARGETS.items():
        print(f"{code}: {inner_loop_length(machine_code(code))} instructions; the target is {target}")


if __name__ == "__main__":
    main()
