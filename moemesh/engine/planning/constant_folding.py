"""Works out an instruction's result from known inputs. It knows as much integer arithmetic as loops' bounds need."""

import itertools
import math
import operator
import re
from collections.abc import Callable, Mapping, Sequence

from moemesh.engine.planning.xla_dump import Instruction, integers

type Value = list[int] | tuple[Value, ...] | None  # a flat array of integers, a tuple, or not known

_INTEGER_ARRAY = re.compile(r"(?:[su]\d+|pred)\[[\d,]*\](?:\{([\d,]*))?")  # the group is its layout
# By opcode, or by the direction of a comparison.
_ELEMENTWISE: dict[str, Callable[..., int]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "maximum": max,
    "minimum": min,
    "select": lambda test, yes, no: yes if test else no,
    "LT": operator.lt,
    "LE": operator.le,
    "GT": operator.gt,
    "GE": operator.ge,
    "EQ": operator.eq,
    "NE": operator.ne,
}


def tuple_element(value: Value, path: Sequence[int]) -> Value:
    """Follows a path of indices into nested tuples."""
    for index in path:
        value = value[index] if isinstance(value, tuple) else None
    return value


def evaluate(instruction: Instruction, inputs: Sequence[Value], computation: Mapping[str, Instruction]) -> Value:
    """Returns None if an input is not known, or if the instruction is of a kind that is not followed."""
    arrays = [value for value in inputs if isinstance(value, list)]
    if len(arrays) < len(inputs) or not _is_row_major_integers(instruction):
        return None

    opcode = instruction.opcode
    if opcode == "constant":
        return _constant(instruction)
    if opcode in ("bitcast", "copy", "reshape"):
        return arrays[0]
    if opcode in ("slice", "dynamic-slice"):
        return _slice(instruction, arrays, computation)

    operation = instruction.find(r"direction=(\w+)") if opcode == "compare" else opcode
    if operation in _ELEMENTWISE:
        return [int(result) for result in map(_ELEMENTWISE[operation], *arrays)]
    return None


def _is_row_major_integers(instruction: Instruction) -> bool:
    """In any other layout, a bitcast of the result would not keep the order of its elements."""
    array = _INTEGER_ARRAY.match(instruction.shape)
    if array is None:
        return False
    layout = integers(array[1] or "")
    return layout == sorted(layout, reverse=True)


def _constant(instruction: Instruction) -> Value:
    text = instruction.operand_text.replace("true", "1").replace("false", "0")
    elements = integers(text)
    return elements if elements else None


def _slice(instruction: Instruction, arrays: list[list[int]], computation: Mapping[str, Instruction]) -> Value:
    operand = instruction.operands[0]
    if operand.path:  # only a whole instruction's dimensions are known
        return None
    source, *starts = arrays
    dimensions = computation[operand.name].dimensions

    ranges = []
    if instruction.opcode == "slice":
        for bounds in re.findall(r"\[(\d+:[\d:]+)\]", instruction.attributes):
            ranges.append(range(*integers(bounds)))
    else:
        for (start,), length, size in zip(starts, dimensions, instruction.dimensions, strict=True):
            first = min(max(start, 0), length - size)  # XLA moves a slice that would cross an edge
            ranges.append(range(first, first + size))

    strides = [math.prod(dimensions[axis + 1 :]) for axis in range(len(dimensions))]
    elements = []
    for index in itertools.product(*ranges):
        offset = sum(map(operator.mul, index, strides))
        elements.append(source[offset])
    return elements
