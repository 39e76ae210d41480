"""Matches a model's weights with a checkpoint's tensors, and accounts for every one of both."""

import fnmatch
import re
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from flax import nnx

from moemesh.convert.safetensors import DTYPES, Tensor
from moemesh.convert.values import FLOATS
from moemesh.errors import CheckpointError
from moemesh.model.decoder import Decoder
from moemesh.model.matrix import Matrix, matrices_of
from moemesh.model.weights import Source, Weight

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
        """The shape in the checkpoint, before it is split, for one layer and one expert."""
        shape = tuple(axis.size for axis in self.weight.buffer.axes[1 if self.experts is None else 2 :])
        return (shape[0], derive.columns) if (derive := self.weight.origin.derive) else shape

    @property
    def tensor_shape(self) -> tuple[int, ...]:
        if self.source.shape:
            return self.source.shape
        repeats = zip(self.matrix_shape, (*self.weight.origin.repeats, 1), strict=False)
        rows, *rest = (-(-size // times) for size, times in repeats)
        shape = (rows * self.source.parts, *rest)
        return (self.experts, *shape) if self.experts and self.is_fused else shape

    @property
    def is_float(self) -> bool:
        return self.weight.origin.dtype in FLOATS

    def places(self) -> Iterator[tuple[str, tuple[int, int]]]:
        """Each tensor's name, with its entry in the stack and its expert if it has one of its own."""
        experts = range(1 if self.experts is None or self.is_fused else self.experts)
        for entry, layer in enumerate(self.weight.origin.layers):
            yield from ((self.name(layer, expert), (entry, expert)) for expert in experts)

    def name(self, layer: int, expert: int = 0) -> str:
        return self.source.name.format(layer=layer, expert=expert)

    def names(self, held: Sequence[Iterable[int]] | None = None) -> Iterator[str]:
        """Of all its tensors, or only those that hold the experts in `held`, which has a list for each layer."""
        for entry, layer in enumerate(self.weight.origin.layers):
            if self.experts is None or self.is_fused:
                yield self.name(layer)
            else:
                yield from (
                    self.name(layer, expert) for expert in (range(self.experts) if held is None else held[entry])
                )


def bind_weights(model: Decoder, tensors: Mapping[str, Tensor | None] | None = None) -> list[Binding]:
    """Gives each weight the first of its spellings that fits the tensors, or else its usual one."""

    def fit(option: Binding) -> int:
        if not tensors or (name := next(option.names())) not in tensors:
            return 0
        return 1 + (getattr(tensors[name], "shape", None) == option.tensor_shape)

    return [max(spellings, key=fit) for spellings in _spellings_of_each_weight(model)]


def needed_tensors(model: Decoder, listed: Container[str], held: Sequence[Iterable[int]]) -> list[str]:
    """Names the tensors that a process reads if it has the experts in `held`, which has a list for each layer.

    This needs only the checkpoint's names, so it can say which files to open. Binding needs their headers too.
    """
    names: list[str] = []
    for spellings in _spellings_of_each_weight(model):
        found = [spelling for spelling in spellings if next(spelling.names()) in listed]
        spelling = found[0] if found else spellings[0]
        names.extend(spelling.names(held))
    return names


def is_quantized_as_stored(model: Decoder, tensors: Mapping[str, Tensor | None]) -> bool:
    """Whether the model has scales for just the matrices that these tensors have them for, and of the right type."""
    if model.target.quantization is None:
        return True
    stored = replace(model.target.quantization, tensors=tensors)
    for matrix in matrices_of(model):
        first_layer = matrix.weight.origin.layers[0]
        names = [source.name.format(layer=first_layer, expert=0) for source in matrix.sources]
        scale_type = stored.scale_type(names, by_default=True)
        built_type = _type_of_stored_scales(matrix)
        if scale_type != built_type:
            return False
    return True


def _type_of_stored_scales(matrix: Matrix) -> np.dtype | None:
    """Scales that are computed at loading are not the checkpoint's."""
    if matrix.scales is None or matrix.scales.origin.derive:
        return None
    return matrix.scales.origin.dtype


def _spellings_of_each_weight(model: Decoder) -> Iterator[list[Binding]]:
    for _, weight in nnx.iter_graph(model):
        if isinstance(weight, Weight):
            is_routed = weight.buffer.axes[1].name == "slots"
            experts = model.moe_shape[1] if is_routed else None
            yield [Binding(weight, source, experts) for source in weight.origin.sources]


def expected_tensors(bindings: list[Binding]) -> dict[str, Tensor]:
    """The tensors of a checkpoint for these weights, as its publisher would write them."""
    tensors: dict[str, Tensor] = {}
    for binding in bindings:
        tensors |= dict.fromkeys(binding.names(), Tensor(binding.weight.origin.dtype, binding.tensor_shape))
    return tensors


def check_tensors(
    bindings: list[Binding], tensors: Mapping[str, Tensor | None], skipped: tuple[str, ...], *, is_partial: bool = False
) -> None:
    """Reports together every tensor that is missing, of the wrong kind, or neither used nor skipped.

    A tensor whose file is not open is None: the host that reads it checks it.
    """
    expected = expected_tensors(bindings)
    expected = {name: want for name, want in expected.items() if name in tensors} if is_partial else expected
    problems = {name: problem for name, want in expected.items() if (problem := _problem_with(tensors, name, want))}
    is_skipped = re.compile("|".join(map(fnmatch.translate, skipped))).match
    problems |= {name: "is not part of this model" for name in tensors if name not in expected and not is_skipped(name)}
    if problems:
        shown = [f"{name} {problem}" for name, problem in list(problems.items())[:PROBLEMS_SHOWN]]
        more = f"; and {len(problems) - len(shown)} more" if len(problems) > len(shown) else ""
        misfit = "the update does not fit the model" if is_partial else "the checkpoint does not match its config.json"
        raise CheckpointError(f"{misfit}: {'; '.join(shown)}{more}")


def _problem_with(tensors: Mapping[str, Tensor | None], name: str, want: Tensor) -> str | None:
    if (tensor := tensors.get(name)) is None:
        return None if name in tensors else "is missing"
    if tensor.shape != want.shape:
        return f"has shape {list(tensor.shape)}, not {list(want.shape)}"
    is_scale_as_exponent = tensor.dtype == DTYPES["F8_E8M0"] and want.dtype in FLOATS
    if tensor.dtype != want.dtype and not ({tensor.dtype, want.dtype} <= FLOATS or is_scale_as_exponent):
        return f"has type {tensor.dtype}, not {want.dtype}"
    return None
