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
from typing import NamedTuple, Self

import jax
from jax.experimental.compilation_cache import compilation_cache

from moemesh.engine.step.gpu_options import gpu_options
from moemesh.errors import MoemeshError

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) [^\n]*\n(.*?)^\}", re.M | re.S)
_INSTRUCTION = re.compile(r"^ +(ROOT )?%(\S+) = (.+?) ([a-z][a-z-]*)\((.*?)\)(,.*|)$", re.M)
# A thunk is one action of XLA's runtime. The groups are its instruction, its number and its kind.
_THUNK = re.compile(r'annotation: "(.*)"\s+thunk_id: (\d+)\s+\}\s+thunk_kind: "(\w+)"')
_NOT_A_LAUNCH = re.compile(r"k(While|Conditional|Sequential|CommandBuffer|Async.*|.*Done)")


class Operand(NamedTuple):
    name: str  # of the instruction that makes it
    path: list[int]  # to an element, if it is part of a tuple, as in %x#2


@dataclass(frozen=True)
class Instruction:
    """One line of XLA's text, in its parts."""

    name: str
    is_root: bool
    shape: str
    opcode: str
    operand_text: str  # a constant's value, or a parameter's number
    attributes: str

    def find(self, pattern: str) -> str:
        """Searches the attributes and returns the pattern's first group; empty if there is no match."""
        match = re.search(pattern, self.attributes)
        return match[1] if match else ""

    @cached_property
    def operands(self) -> list[Operand]:
        found = re.findall(r"%([^\s,#]+)([#\d]*)", self.operand_text)
        return [Operand(name, integers(path)) for name, path in found]

    @cached_property
    def callee(self) -> str:
        """The computation that a call, a fusion or an asynchronous start runs."""
        attribute = "to_apply" if self.opcode == "call" else "calls"
        return self.find(rf"{attribute}=%([^\s,]+)")

    @cached_property
    def dimensions(self) -> list[int]:
        _, _, after_type = self.shape.partition("[")
        sizes, _, _ = after_type.partition("]")
        return integers(sizes)

    @cached_property
    def array_bytes(self) -> tuple[int, ...]:
        """The size of each array in its result."""
        sizes = []
        for bits, dimensions in re.findall(r"\b[a-z]+(\d*)\w*\[([\d,]*)\]", self.shape):
            element_bits = int(bits) if bits else 8  # `pred` has no width in its name
            sizes.append(element_bits * math.prod(integers(dimensions)) // 8)
        return tuple(sizes)

    @property
    def result_bytes(self) -> int:
        return sum(self.array_bytes)


@dataclass(frozen=True)
class Dump:
    """An optimised program, and what XLA's runtime does for its instructions."""

    computations: dict[str, dict[str, Instruction]]
    entry: str
    launches: Counter[str]  # by instruction: kernels, library calls, copies, memsets and collectives
    captured: set[str]  # the instructions inside CUDA graphs

    @classmethod
    def read(cls, path: Path) -> Self:
        """`path` is the optimised program's text. XLA's files on its thunks lie beside it."""
        computations, entry = parse_program(path.read_text())
        module, _, _ = path.name.rpartition(".sm_")

        metadata = path.with_name(f"{module}.thunk_metadata.txt")
        thunks = _THUNK.findall(metadata.read_text())
        launches = Counter(name for name, _, kind in thunks if not _NOT_A_LAUNCH.fullmatch(kind))
        unmatched = set(launches).difference(*computations.values())
        if not launches or unmatched:
            raise MoemeshError(f"cannot match the launches of {module} with its instructions in JAX {jax.__version__}")

        sequence = path.with_name(f"{module}.thunk_sequence_after_thunk_passes.txt")
        in_graphs: set[str] = set()
        if sequence.exists():  # it is absent if no graph was made
            in_graphs.update(_thunks_in_graphs(sequence.read_text()))
        captured = {name for name, number, _ in thunks if number in in_graphs}
        return cls(computations, entry, launches, captured)


def parse_program(text: str) -> tuple[dict[str, dict[str, Instruction]], str]:
    """Returns each computation's instructions by name, and the name of the entry computation."""
    computations = {}
    entry = ""
    for is_entry, computation, body in _COMPUTATION.findall(text):
        instructions = {}
        for root, name, shape, opcode, operand_text, attributes in _INSTRUCTION.findall(body):
            instructions[name] = Instruction(name, bool(root), shape, opcode, operand_text, attributes)
        computations[computation] = instructions
        if is_entry:
            entry = computation
    return computations, entry


def compile_and_dump(lowered: jax.stages.Lowered) -> tuple[jax.stages.Compiled, Dump]:
    """Compiles a program and reads its dump. The files are kept only if XLA_FLAGS names a folder for them."""
    wanted = re.search(r"--xla_dump_to=(\S+)", os.environ.get("XLA_FLAGS", ""))
    with tempfile.TemporaryDirectory() as scratch, _without_the_compilation_cache():
        folder = Path(wanted[1] if wanted else scratch)
        program = lowered.compile({**gpu_options(), "xla_dump_to": str(folder), "xla_dump_large_constants": True})
        paths = folder.glob("*.sm_*_gpu_after_optimizations.txt")
        newest = max(paths, key=lambda path: path.stat().st_mtime_ns)
        return program, Dump.read(newest)


def integers(text: str) -> list[int]:
    """All the integers in a piece of XLA's text, outside its comments."""
    without_comments = re.sub(r"/\*.*?\*/", "", text)
    return [int(number) for number in re.findall(r"-?\d+", without_comments)]


def _thunks_in_graphs(sequence: str) -> Iterator[str]:
    """Yields the numbers of the thunks in CUDA graphs, which the dump indents under a command buffer."""
    graph_depth = math.inf
    for indent, number, kind in re.findall(r"( *)(\d+): (k[A-Z]\w+) +\[", sequence):
        if len(indent) > graph_depth:
            yield str(int(number))
        else:
            graph_depth = len(indent) if kind == "kCommandBuffer" else math.inf


@contextmanager
def _without_the_compilation_cache() -> Iterator[None]:
    """XLA does not dump a program that JAX finds in the cache."""
    was_enabled = jax.config.jax_enable_compilation_cache
    jax.config.update("jax_enable_compilation_cache", False)
    compilation_cache.reset_cache()  # JAX decides only once whether it has a cache
    try:
        yield
    finally:
        jax.config.update("jax_enable_compilation_cache", was_enabled)
        compilation_cache.reset_cache()
