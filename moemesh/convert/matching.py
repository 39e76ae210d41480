"""Matches a model's weights with a checkpoint's tensors, and accounts for every one of both."""

import fnmatch
import math
import re
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from flax import nnx

from moemesh.convert.safetensors import DTYPES, Tensor
from moemesh.convert.values import FLOATS
from moemesh.errors import CheckpointError
from moemesh.kernels.rounding import ceil_div
from moemesh.model.decoder import LayeredModel
from moemesh.model.matrix_stack import format_in, stacks_of
from moemesh.model.mixers.cache_format import cache_scales_of
from moemesh.model.weights import Source, Weight

PROBLEMS_SHOWN = 6
_INTERCHANGEABLE = (
    {DTYPES["U8"], DTYPES["I8"]},  # bytes of codes
    {DTYPES["U8"], DTYPES["F8_E8M0"]},  # exponents
)


@dataclass(frozen=True)
class Binding:
    """A weight, with the spelling that this checkpoint uses for it."""

    weight: Weight
    source: Source
    experts: int | None  # how many a layer has; None for a weight that is not a routed expert's
    moe_layers: tuple[int, ...] = ()  # the model's, each of which has a row in a placement

    @property
    def is_fused(self) -> bool:
        """Whether one tensor holds all of a layer's experts."""
        return self.experts is not None and not self.source.is_per_expert

    @property
    def matrix_shape(self) -> tuple[int, ...]:
        """The shape of the values for one layer and one expert, before they are split over devices."""
        stacking_axes = 1 if self.experts is None else 2  # the layers, and for experts the slots
        shape = tuple(axis.size for axis in self.weight.buffer.axes[stacking_axes:])
        derive = self.weight.origin.derive
        return shape if derive is None else (shape[0], derive.columns)

    @property
    def own_rows(self) -> range:
        """Which of the tensor's rows, once they are repeated, are the weight's."""
        return self.source.own_rows(self.matrix_shape[0])

    @property
    def repeated_rows(self) -> np.ndarray:
        """For each row of a weight with `repeats`, the tensor's row that it is a copy of."""
        row_repeats, _ = self.weight.origin.repeats
        rows = np.array(self.own_rows)
        restart = self.source.restart
        if restart is None:
            return rows // row_repeats
        return rows // restart * ceil_div(restart, row_repeats) + rows % restart // row_repeats

    @property
    def stored_shape(self) -> tuple[int, int]:
        """The rows of all parts, and the columns, that a tensor has for one expert. `Source.transposed` swaps them.

        A weight that is not a matrix counts as one, with all its later axes as columns.
        """
        height, *later_axes = self.matrix_shape
        row_repeats, column_repeats = self.weight.origin.repeats
        rows = ceil_div(self.source.all_rows(height), row_repeats)
        if self.source.restart is not None:
            rows = int(self.repeated_rows[-1]) + 1
        columns = ceil_div(math.prod(later_axes), column_repeats)
        return rows, columns

    @property
    def tensor_shape(self) -> tuple[int, ...]:
        """The shape that each of its tensors must have in the checkpoint."""
        rows, columns = self.stored_shape
        if self.source.shape is not None:
            shape = self.source.shape
        elif len(self.matrix_shape) != 2:
            shape = (rows, *self.matrix_shape[1:])
        elif self.source.transposed:
            shape = (columns, rows)
        else:
            shape = (rows, columns)
        return (self.experts, *shape) if self.experts and self.is_fused else shape

    @property
    def is_float(self) -> bool:
        """Whether its tensors may be of any float type."""
        return self.weight.origin.dtype in FLOATS

    def placement_row(self, entry: int) -> int:
        """The row of a placement for one entry of an expert's stack, which may have only some of the MoE layers."""
        return self.moe_layers.index(self.weight.origin.layers[entry])

    def name(self, layer: int, expert: int = 0) -> str:
        """The name of the tensor that holds one layer and expert."""
        return self.source.name.format(layer=layer, expert=expert)

    def names(self, held: Sequence[Iterable[int]] | None = None) -> Iterator[str]:
        """Names all its tensors, or only those for the experts in `held`, which has a list for each MoE layer."""
        for entry, layer in enumerate(self.weight.origin.layers):
            if self.experts is None or self.is_fused:
                yield self.name(layer)
                continue
            experts = range(self.experts) if held is None else held[self.placement_row(entry)]
            for expert in experts:
                yield self.name(layer, expert)

    def places(self) -> Iterator[tuple[str, tuple[int, int]]]:
        """Names each tensor, with its entry in the stack of layers and its expert, or 0 if it is not one expert's."""
        tensors_per_layer = 1 if self.experts is None or self.is_fused else self.experts
        for entry, layer in enumerate(self.weight.origin.layers):
            for expert in range(tensors_per_layer):
                yield self.name(layer, expert), (entry, expert)

    def fits(self, tensor: Tensor | None) -> bool:
        """Whether a tensor is known to have the right shape. That of a file that is not open is None."""
        return tensor is not None and tensor.shape == self.tensor_shape


def possible_bindings(model: LayeredModel) -> Iterator[list[Binding]]:
    """For each weight, a binding to each of its spellings, with the usual one first."""
    for _, node in nnx.iter_graph(model):
        if isinstance(node, Weight):
            is_routed = node.buffer.axes[1].name == "slots"
            experts = model.moe_shape[1] if is_routed else None
            yield [Binding(node, source, experts, model.moe_layers) for source in node.origin.sources]


def bind_weights(model: LayeredModel, tensors: Mapping[str, Tensor | None] | None = None) -> list[Binding]:
    """Gives each weight the first of its spellings that fits the tensors, or else its usual one."""

    def score(binding: Binding) -> int:
        """2 if its first tensor is there in the right shape, 1 if it is there at all, and otherwise 0."""
        name = next(binding.names())
        if tensors is None or name not in tensors:
            return 0
        return 2 if binding.fits(tensors[name]) else 1

    return [max(options, key=score) for options in possible_bindings(model)]


def needed_tensors(model: LayeredModel, listed: Container[str], held: Sequence[Iterable[int]]) -> list[str]:
    """Names the tensors that a process reads if it has the experts in `held`, which has a list for each layer.

    This needs only the checkpoint's names, so it can say which files to open. Binding needs their headers too.
    """
    names: list[str] = []
    for options in possible_bindings(model):
        found = [binding for binding in options if next(binding.names()) in listed]
        binding = found[0] if found else options[0]
        names.extend(binding.names(held))
    return names


def is_quantized_as_stored(model: LayeredModel, tensors: Mapping[str, Tensor | None]) -> bool:
    """Whether each of the model's matrices has, in each layer, the format that these tensors show; and its cache."""
    if model.target.quantization is None:
        return True
    if not all(scale.is_as_stored(tensors) for scale in cache_scales_of(model)):
        return False
    stored = replace(model.target.quantization, tensors=tensors)
    for stack in stacks_of(model):
        if stack is model.embed_tokens:  # it is always floats, whatever a head that is tied to it may be
            continue
        if any(format_in(layer, stack.sources, stack.role, stored) != stack.format for layer in stack.layers):
            return False
    return True


def expected_tensors(bindings: list[Binding]) -> dict[str, Tensor]:
    """The tensors of a checkpoint for these weights, as its publisher would write them."""
    tensors: dict[str, Tensor] = {}
    for binding in bindings:
        tensor = Tensor(binding.weight.origin.dtype, binding.tensor_shape)
        tensors |= dict.fromkeys(binding.names(), tensor)
    return tensors


def without(tensors: Mapping[str, Tensor | None], names: Container[str]) -> Mapping[str, Tensor | None]:
    """The tensors that have none of these names."""
    return {name: tensor for name, tensor in tensors.items() if name not in names} if names else tensors


def check_tensors(
    bindings: list[Binding], tensors: Mapping[str, Tensor | None], skipped: tuple[str, ...], *, is_partial: bool = False
) -> None:
    """Reports together every tensor that is missing, of the wrong kind, or neither used nor skipped.

    Args:
        tensors: None stands for one whose file is not open. The host that reads it checks it.
        skipped: the patterns of tensors that may go unused.
        is_partial: whether tensors may be missing, as in an update.
    """
    expected = expected_tensors(bindings)
    problems = []
    for name, wanted in expected.items():
        if name in tensors:
            problem = _mismatch(tensors[name], wanted)
            if problem is not None:
                problems.append(f"{name} {problem}")
        elif not is_partial:
            problems.append(f"{name} is missing")

    skipped_pattern = re.compile("|".join(fnmatch.translate(pattern) for pattern in skipped))
    for name in tensors:
        if name not in expected and not skipped_pattern.match(name):
            problems.append(f"{name} is not part of this model")

    if problems:
        summary = "the update does not fit the model" if is_partial else "the checkpoint does not match its config.json"
        shown = problems[:PROBLEMS_SHOWN]
        if len(problems) > len(shown):
            shown.append(f"and {len(problems) - PROBLEMS_SHOWN} more")
        raise CheckpointError(f"{summary}: {'; '.join(shown)}")


def _mismatch(tensor: Tensor | None, wanted: Tensor) -> str | None:
    """Says what is wrong with a tensor's shape or type, if anything is known to be."""
    if tensor is None:
        return None
    are_single_numbers = math.prod(tensor.shape) == math.prod(wanted.shape) == 1  # quantisers write both [] and [1]
    if tensor.shape != wanted.shape and not are_single_numbers:
        return f"has shape {list(tensor.shape)}, not {list(wanted.shape)}"
    if tensor.dtype == wanted.dtype:
        return None

    # A float may be stored as any other, and a scale also as its exponent alone.
    if wanted.dtype in FLOATS and (tensor.dtype in FLOATS or tensor.dtype == DTYPES["F8_E8M0"]):
        return None
    if wanted.dtype == np.int64 and tensor.dtype == np.int32:  # JAX narrows a table of indices
        return None
    for types in _INTERCHANGEABLE:
        if {tensor.dtype, wanted.dtype} <= types:
            return None
    return f"has type {tensor.dtype}, not {wanted.dtype}"
