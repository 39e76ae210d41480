"""Compiles a program for a GPU, and reads from XLA's dump its instructions and what each of them launches."""

import math
import os
import re
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache

from moemesh.engine.step.gpu_options import gpu_options
from moemesh.errors import MoemeshError

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) [^\n]*\n(.*?)^\}", re.M | re.S)
_INSTRUCTION = re.compile(r"^ +(ROOT )?%(\S+) = (.+?) ([a-z][a-z-]*)\((.*?)\)(,.*|)$", re.M)
_THUNK = re.compile(r'annotation: "(.*)"\s+thunk_id: (\d+)\s+\}\s+thunk_kind: "(\w+)"')
_NOT_A_LAUNCH = re.compile(r"k(While|Conditional|Sequential|CommandBuffer|Async.*|.*Done)")


@dataclass(frozen=True)
class Instruction:
    name: str
    is_root: bool
    shape: str
    opcode: str
    operand_text: str  # a constant's value, or a parameter's number
    attributes: str

    def find(self, pattern: str) -> str:
        """The pattern's group among the attributes; empty if it is not there."""
        match = re.search(pattern, self.attributes)
        return match[1] if match else ""

    @cached_property
    def operands(self) -> list[tuple[str, list[int]]]:
        """Each one's name, and the path to an element if it is part of a tuple, as in %x#2."""
        return [(name, integers(path)) for name, path in re.findall(r"%([^\s,#]+)([#\d]*)", self.operand_text)]

    @cached_property
    def callee(self) -> str:
        """The computation that a call, a fusion or an asynchronous start runs."""
        return self.find(r"to_apply=%([^\s,]+)" if self.opcode == "call" else r"calls=%([^\s,]+)")

    @cached_property
    def dimensions(self) -> list[int]:
        return integers(self.shape.partition("[")[2].partition("]")[0])

    @cached_property
    def array_bytes(self) -> tuple[int, ...]:
        """Of each array in its result."""
        arrays = re.findall(r"\b[a-z]+(\d*)\w*\[([\d,]*)\]", self.shape)
        return tuple(int(bits or 8) * math.prod(integers(dimensions)) // 8 for bits, dimensions in arrays)

    @property
    def result_bytes(self) -> int:
        return sum(self.array_bytes)


@dataclass(frozen=True)
class Dump:
    computations: dict[str, dict[str, Instruction]]
    entry: str
    launches: Counter[str]  # by instruction: kernels, library calls, copies, memsets and collectives
    captured: set[str]  # the instructions inside CUDA graphs

    @classmethod
    def read(cls, path: Path) -> "Dump":
        """`path` is the optimised program's text. XLA's files on its thunks lie beside it."""
        computations, entry = parse_program(path.read_text())
        module = path.name.rpartition(".sm_")[0]
        thunks = _THUNK.findall(path.with_name(f"{module}.thunk_metadata.txt").read_text())
        launches = Counter(name for name, _, kind in thunks if not _NOT_A_LAUNCH.fullmatch(kind))
        if not launches or set(launches).difference(*computations.values()):
            raise MoemeshError(f"cannot match the launches of {module} with its instructions in JAX {jax.__version__}")
        sequence = path.with_name(f"{module}.thunk_sequence_after_thunk_passes.txt")  # absent if no graph was made
        in_graphs = set(_thunks_in_graphs(sequence.read_text() if sequence.exists() else ""))
        return cls(computations, entry, launches, {name for name, number, _ in thunks if number in in_graphs})


def parse_program(text: str) -> tuple[dict[str, dict[str, Instruction]], str]:
    """Each computation's instructions by name, and the name of the entry computation."""
    computations = {}
    entry = ""
    for is_entry, name, body in _COMPUTATION.findall(text):
        lines = _INSTRUCTION.findall(body)
        computations[name] = {own: Instruction(own, bool(root), *rest) for root, own, *rest in lines}
        entry = name if is_entry else entry
    return computations, entry


def compile_and_dump(lowered: jax.stages.Lowered) -> tuple[jax.stages.Compiled, Dump]:
    """The files are kept only if XLA_FLAGS names a folder for them."""
    wanted = re.search(r"--xla_dump_to=(\S+)", os.environ.get("XLA_FLAGS", ""))
    with tempfile.TemporaryDirectory() as scratch, _without_the_compilation_cache():
        folder = Path(wanted[1] if wanted else scratch)
        program = lowered.compile({**gpu_options(), "xla_dump_to": str(folder), "xla_dump_large_constants": True})
        paths = folder.glob("*.sm_*_gpu_after_optimizations.txt")
        return program, Dump.read(max(paths, key=lambda path: path.stat().st_mtime_ns))


def integers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"-?\d+", re.sub(r"/\*.*?\*/", "", text))]


def _thunks_in_graphs(sequence: str) -> Iterator[str]:
    """The numbers of those that are indented under a command buffer."""
    graph_depth = math.inf
    for indent, number, kind in re.findall(r"( *)(\d+): (k[A-Z]\w+) +\[", sequence):
        if len(indent) > graph_depth:
            yield str(int(number))
        else:
            graph_depth = len(indent) if kind == "kCommandBuffer" else math.inf


@contextmanager
def _without_the_compilation_cache() -> Iterator[None]:
    """A program that is found there is not dumped."""
    was_enabled = jax.config.jax_enable_compilation_cache
    jax.config.update("jax_enable_compilation_cache", False)
    compilation_cache.reset_cache()  # JAX decides only once whether it has a cache
    try:
        yield
    finally:
        jax.config.update("jax_enable_compilation_cache", was_enabled)
        compilation_cache.reset_cache()
