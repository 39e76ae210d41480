"""The build hook that compiles the CPU kernels into the wheel. Without them moemesh runs on XLA alone."""

import importlib.util
import os
import platform
import shlex
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

LIBRARY = "moemesh/kernels/native/libmoemesh_cpu.so"
COMMON_FLAGS = ["-O3", "-std=c++17", "-fPIC", "-fvisibility=hidden", "-ffp-contract=fast", "-DNDEBUG", "-w"]
# Only these files may use the wider instructions: the rest must run on any x86-64.
INSTRUCTION_FLAGS = {
    "attention_avx2.cc": ["-mavx2", "-mfma", "-mf16c"],
    "attention_avx512.cc": ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma", "-mf16c"],
    "convolution_avx2.cc": ["-mavx2", "-mfma"],
    "delta_rule_avx2.cc": ["-mavx2", "-mfma"],
    "gemm_avx2.cc": ["-mavx2", "-mfma"],
    "gemm_avx512.cc": ["-mavx512f", "-mfma"],
    "matmul_avx2.cc": ["-mavx2", "-mfma", "-mf16c"],
    "matmul_avx512.cc": ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma"],
    "matmul_avx512_bf16.cc": ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512bf16", "-mfma"],
}


def compile_library(library: Path) -> None:
    jaxlib = importlib.util.find_spec("jaxlib")
    if platform.machine() != "x86_64" or jaxlib is None or jaxlib.origin is None:
        raise OSError(f"the kernels are for x86-64, and this is {platform.machine()}")
    headers = Path(jaxlib.origin).with_name("include")
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    with tempfile.TemporaryDirectory() as folder:
        objects = []
        for source in sorted(library.parent.glob("*.cc")):
            objects.append(Path(folder, f"{source.stem}.o"))
            flags = [*COMMON_FLAGS, *INSTRUCTION_FLAGS.get(source.name, []), f"-I{headers}"]
            subprocess.run([*compiler, *flags, "-c", source, "-o", objects[-1]], check=True)
        subprocess.run([*compiler, "-shared", *objects, "-o", library], check=True)


class NativeKernels(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        library = Path(self.root, LIBRARY)
        library.unlink(missing_ok=True)
        try:
            compile_library(library)
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"Building moemesh without its native CPU kernels: {error}")
            return
        build_data["artifacts"].append(f"/{LIBRARY}")
        build_data["pure_python"] = False
        # The library does not link to Python, so one wheel serves every version.
        build_data["tag"] = "py3-none-" + sysconfig.get_platform().replace("-", "_").replace(".", "_")
