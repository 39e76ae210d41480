"""Matches a model's weights with a checkpoint's tensors, and accounts for every one of both."""

import fnmatch
import re
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from flax import nnx

from moemesh.convert.checkpoint import DTYPES, Tensor
from moemesh.errors import CheckpointError
from moemesh.model.decoder import Decoder
from moemesh.model.weights import Source, Weight

FLOATS = frozenset(DTYPES[name] for name in ("F64", "F32", "F16", "BF16"))
PROBLEMS_SHOWN = 6


@dataclass(frozen=True)
class Binding:
    """A weight, with the spelling that this checkpoint uses for it."""

    weight: Weight
    source: Source
    experts: int | None  # None for a weight that is not a routed expert's

    @property
    def is_fused(self) -> bool:
        return self.experts is not None and "{expert}" not in self.source.name

    @property
    def matrix_shape(self) -> tuple[int, ...]:
        """The published shape of the weight, for one layer and one expert."""
        return tuple(axis.size for axis in self.weight.buffer.axes[1 if self.experts is None else 2 :])

    @property
    def tensor_shape(self) -> tuple[int, ...]:
        rows, *rest = self.matrix_shape
        shape = (rows * self.source.parts, *rest)
        return (self.experts, *shape) if self.experts and self.is_fused else shape

    def name(self, layer: int, expert: int = 0) -> str:
        return self.source.name.format(layer=layer, expert=expert)

    def names(self) -> Iterator[str]:
        experts = range(1 if self.experts is None or self.is_fused else self.experts)
        return (self.name(layer, expert) for layer in self.weight.origin.layers for expert in experts)


def bind_weights(model: Decoder, present: Container[str] = ()) -> list[Binding]:
    """Gives each weight the first of its spellings that is `present`, or else its usual one."""
    bindings = []
    for _, weight in nnx.iter_graph(model):
        if isinstance(weight, Weight):
            experts = model.moe_shape[1] if weight.buffer.axes[1].name == "slots" else None
            options = [Binding(weight, source, experts) for source in weight.origin.sources]
            bindings.append(next((option for option in options if next(option.names()) in present), options[0]))
    return bindings


def check_tensors(bindings: list[Binding], tensors: Mapping[str, Tensor], skipped: tuple[str, ...]) -> None:
    """Reports together every tensor that is missing, of the wrong kind, or neither used nor skipped."""
    problems, used = {}, set()
    for binding in bindings:
        shape = binding.tensor_shape
        for name in binding.names():
            used.add(name)
            if problem := _problem_with(tensors.get(name), shape, binding.weight.buffer.dtype):
                problems[name] = problem
    is_skipped = re.compile("|".join(map(fnmatch.translate, skipped))).match
    problems |= {name: "is not part of this model" for name in tensors if name not in used and not is_skipped(name)}
    if problems:
        shown = [f"{name} {problem}" for name, problem in list(problems.items())[:PROBLEMS_SHOWN]]
        more = f"; and {len(problems) - len(shown)} more" if len(problems) > len(shown) else ""
        raise CheckpointError(f"the checkpoint does not match its config.json: {'; '.join(shown)}{more}")


def _problem_with(tensor: Tensor | None, shape: tuple[int, ...], dtype: np.dtype) -> str | None:
    if tensor is None:
        return "is missing"
    if tensor.shape != shape:
        return f"has shape {list(tensor.shape)}, not {list(shape)}"
    if tensor.dtype != dtype and not (tensor.dtype in FLOATS and dtype in FLOATS):
        return f"has type {tensor.dtype}, which cannot be loaded as {dtype}"
    return None
