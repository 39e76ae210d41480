"""A hash of everything that a call could read, found without making the call.

It follows an object to its attributes and its class, a class to its methods, and a function to its bytecode, its
closure and the globals that it names. So it sees a new field, a user's family and a test's patch alike. It stops at
the libraries of `LIBRARIES`, for which their versions must stand.
"""

import functools
import hashlib
import importlib
import logging
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from enum import Enum
from types import CellType, FunctionType, GenericAlias, MappingProxyType, MethodType, ModuleType, UnionType
from typing import Any, ParamSpec, TypeAliasType, TypeVar, TypeVarTuple

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from moemesh.engine.runtime.code_facts import CodeFacts, Import, code_facts
from moemesh.engine.runtime.snapshot import Snapshot

LIBRARIES = ("jax", "jaxlib", "flax", "numpy", "ml_dtypes")
MOST_OBJECTS = 500_000  # more would take longer than tracing does

_OWN_PACKAGE = __name__.partition(".")[0]
_FIXED_PACKAGES = (sys.stdlib_module_names - {"unittest"}) | {*LIBRARIES}  # a mock is anything but fixed
_CLASS_MAKERS = ("abc", "types")
_PLAIN = {type(None), type(...), bool, int, float, complex, str, bytes, range}
_KNOWN_BY_REPR = (np.dtype, PartitionSpec, GenericAlias, UnionType)
_ANNOTATIONS = (TypeAliasType, TypeVar, TypeVarTuple, ParamSpec)
# JAX's values cannot change, but cache things as they are used. Watching a variable would keep its array alive.
_UNWATCHED = (Mesh, NamedSharding, jax.ShapeDtypeStruct, jax.Device, nnx.Variable)
_BOOKKEEPING = {"_abc_impl", "_pytree__state", "_value2member_map_"}  # of abc, Flax and enum, which changes with use

type Parts = tuple[object, ...]
type StandIns = Mapping[type, Callable[[Any], object]]


class Unsure(Exception):
    """Something is within reach whose state cannot be read."""


class Fingerprints:
    """Hashes of calls that have much in common, such as a model. That part is read again only once it has changed.

    Args:
        stand_ins: for the objects of some classes, a function that gives all of one that can have an effect.
        follows_imports: whether to import, and to follow, the modules of moemesh that functions import as they run.
    """

    def __init__(self, common: object, *, stand_ins: StandIns, follows_imports: bool) -> None:
        self._common = common
        self._new_walk = functools.partial(_Walk, stand_ins, follows_imports)
        self._known: tuple[_Walk, Snapshot] | None = None

    def of(self, call: object) -> str:
        """Equal for two calls only if they behave alike, in any process. Raises `Unsure` if it cannot tell."""
        known = self._known
        if known is None or not known[1].is_current:
            walk = self._new_walk(self._common)
            changeable = [value for value in walk.met if not issubclass(type(value), _UNWATCHED)]
            known = (walk, Snapshot([*changeable, *walk.modules]))
            self._known = known
        return self._new_walk(call, after=known[0]).digest


class _Walk:
    """Writes a line for each object that `root` leads to, in which other objects appear by their numbers."""

    def __init__(self, stand_ins: StandIns, follows_imports: bool, root: object, after: "_Walk | None" = None) -> None:
        self._stand_ins = stand_ins
        self._follows_imports = follows_imports
        self.met: list[object] = []  # this keeps them alive, so that no id is used twice
        self.modules: set[ModuleType] = set()  # those of which it has read some attributes
        self.numbers: dict[int, str] = dict(after.numbers) if after else {}

        lines = [after.digest if after else "", self._token(root)]
        for value in self.met:  # which grows meanwhile
            if len(lines) > MOST_OBJECTS:
                raise Unsure(f"over {MOST_OBJECTS} objects")
            lines.append(self._token(self._parts(value)))
        self.digest: str = hashlib.sha256("\n".join(lines).encode()).hexdigest()

    def _token(self, value: object) -> str:
        """Values are written out, since whether equal ones are one object differs from process to process."""
        if type(value) in _PLAIN:
            return repr(value)
        if type(value) is tuple:
            return f"({','.join(map(self._token, value))})"
        number = self.numbers.get(id(value))
        if number is not None:
            return number
        if issubclass(type(value), _KNOWN_BY_REPR):
            return f"<{value!r}>"
        self.numbers[id(value)] = f"#{len(self.numbers)}"
        self.met.append(value)
        return self.numbers[id(value)]

    def _parts(self, value: object) -> Parts:
        """All that an object consists of."""
        if type(value) is FunctionType and not _is_fixed(value.__globals__.get("__name__")):
            return "function", *self._function_parts(value), *self._globals_read(value)
        if isinstance(value, type):
            return _class_parts(value)
        if type(value) in self._stand_ins:
            return "stand-in", self._stand_ins[type(value)](value)
        if type(value) in (list, dict, MappingProxyType, set, frozenset):
            return type(value).__name__, *_items(value)
        return _jax_parts(value) or self._callable_parts(value) or _python_parts(value) or _instance_parts(value)

    def _function_parts(self, function: FunctionType) -> Parts:
        cells = tuple(_contents(cell) for cell in function.__closure__ or ())
        facts = code_facts(function.__code__)
        return facts.digest, function.__defaults__, function.__kwdefaults__, cells, *vars(function).items()

    def _globals_read(self, function: FunctionType) -> Iterator[object]:
        facts = code_facts(function.__code__)
        yield from self._named_in(function.__globals__, facts, ())
        for statement in facts.imports:
            yield from self._imported(statement, facts)
        if not facts.names.isdisjoint(("environ", "getenv")):
            named = [value for name, value in function.__globals__.items() if name in facts.names]
            strings = facts.strings | {value for value in named if isinstance(value, str)}
            yield tuple(sorted(item for item in os.environ.items() if item[0] in strings))

    def _imported(self, statement: Import, facts: CodeFacts) -> Iterator[object]:
        if _is_fixed(statement.module):
            return
        if statement.module.partition(".")[0] != _OWN_PACKAGE:
            raise Unsure(f"a function imports {statement.module}")
        if self._follows_imports:
            module = importlib.__import__(statement.module, fromlist=statement.names)
            yield from self._named_in(vars(module), facts, (module,))

    def _named_in(
        self, namespace: Mapping[str, object], facts: CodeFacts, path: tuple[ModuleType, ...]
    ) -> Iterator[object]:
        """What code may read of a namespace, and of the modules in it. `path` has the modules that led here."""
        self.modules.update(path)
        is_library = bool(path) and _is_fixed(path[-1].__name__)
        for name in sorted([name for name in facts.names if name in namespace]):
            value = namespace[name]
            if not isinstance(value, ModuleType):
                yield name, type(value) if is_library and _is_library_state(value) else value
            elif "getattr" in facts.names and not _is_fixed(value.__name__):
                yield name, value
            elif value not in path:
                yield name, value.__name__, *self._named_in(vars(value), facts, (*path, value))

    def _callable_parts(self, value: object) -> Parts | None:
        """A library's function, or one of its wrappers around another."""
        if isinstance(value, MethodType):
            return "method", value.__func__, value.__self__
        if isinstance(value, staticmethod | classmethod):
            return type(value), value.__func__
        if isinstance(value, property):
            return type(value), value.fget, value.fset
        if isinstance(value, functools.cached_property):
            return type(value), value.func
        if not callable(value) or not _is_library_class(type(value)):
            return None
        if isinstance(value, functools.partial):  # whose arguments count, even if it has a `__wrapped__`
            return None

        name = _library_name(value)
        if name is not None:
            return "library", name
        if isinstance(value, FunctionType):
            return "wrapper", *self._function_parts(value)
        if hasattr(value, "__wrapped__"):  # as of `jax.jit`, `jax.custom_vjp` and `functools.cache`
            attributes = [item for item in getattr(value, "__dict__", {}).items() if not _is_special(item[0])]
            return type(value), value.__wrapped__, *attributes
        return None


def without(value: object, *names: str) -> Parts:
    """An object's class and its attributes, but for these, and for those that are computed at their first use."""
    kind = type(value)
    kept = []
    for name, attribute in getattr(value, "__dict__", {}).items():
        is_computed = isinstance(getattr(kind, name, None), functools.cached_property)
        if name not in names and name not in _BOOKKEEPING and not is_computed:
            kept.append((name, attribute))
    return kind, *kept


def _instance_parts(value: object) -> Parts:
    """An object as pickle would take it apart. That refuses one with hidden state, such as a lock or a file."""
    kind = type(value)
    attributes = getattr(value, "__dict__", {})  # first, since asking makes it, and pickle's answer then differs
    try:
        reduced = value.__reduce_ex__(4)
    except Exception as error:
        raise Unsure(f"a {kind.__module__}.{kind.__qualname__}") from error
    if isinstance(reduced, str):  # the name of a global
        return kind, getattr(value, "__module__", None), reduced

    constructor, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
    if isinstance(state, dict) and state.keys() <= attributes.keys():
        state = None
    return constructor, arguments, state, tuple(items or ()), tuple(pairs or ()), *without(value)


def _is_library_state(value: object) -> bool:
    """Whether this attribute of a library's module is the library's own affair, as `os.environ` is, and no patch."""
    is_telling = type(value) in _PLAIN or callable(value)
    return not is_telling and _is_fixed(type(value).__module__)


def _is_library_class(kind: type) -> bool:
    """`__module__` alone does not tell: a class that a call of `type` or `types.new_class` made may name Python's."""
    if not _is_fixed(kind.__module__) or "<locals>" in kind.__qualname__:
        return False
    return kind.__module__ not in _CLASS_MAKERS or getattr(sys.modules[kind.__module__], kind.__name__, None) is kind


def _class_parts(kind: type) -> Parts:
    if _is_library_class(kind):
        return "class", kind.__module__, kind.__qualname__
    members = [
        (name, member)
        for name, member in vars(kind).items()
        if name not in _BOOKKEEPING and (callable(member) or not _is_special(name))
    ]
    return "class", kind.__module__, kind.__qualname__, type(kind), kind.__bases__, *members


def _jax_parts(value: object) -> Parts | None:
    if isinstance(value, nnx.Variable):
        metadata = value.get_metadata()
        is_argument = "buffer" in metadata  # as each of a model's arrays is, since it changes while a program lives
        return type(value), None if is_argument else value.get_raw_value(), *metadata.items()
    if isinstance(value, jax.ShapeDtypeStruct):
        return "shape", repr(value), value.sharding
    if isinstance(value, NamedSharding):
        return "sharding", value.mesh, value.spec, value.memory_kind
    if isinstance(value, Mesh):
        return "mesh", repr(value.abstract_mesh), *value.devices.flat
    if isinstance(value, jax.Device):
        return "device", value.platform, value.device_kind, value.id, value.process_index
    if isinstance(value, jax.tree_util.PyTreeDef):
        return "tree", value.node_data(), *value.children()
    if isinstance(value, jax.Array):
        raise Unsure("an array on the devices")
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        return type(value), value.dtype, value.shape, hashlib.sha256(value.tobytes()).hexdigest()
    return None


def _python_parts(value: object) -> Parts | None:
    if isinstance(value, ModuleType):
        members = () if _is_fixed(value.__name__) else vars(value).items()
        return "module", value.__name__, *(member for member in members if not _is_special(member[0]))
    if isinstance(value, Enum):
        return type(value), value.name, value.value
    if isinstance(value, ContextVar):
        return "context", value.name, value.get(None)
    if isinstance(value, re.Pattern):
        return "pattern", value.pattern, value.flags
    if isinstance(value, (logging.Logger, *_ANNOTATIONS)):
        return (type(value),)
    return None


def _items(container: Any) -> list[object]:
    if isinstance(container, Mapping):
        return list(container.items())
    if isinstance(container, list):
        return container
    return sorted(container, key=repr)


def _contents(cell: CellType) -> Parts:
    try:
        return (cell.cell_contents,)
    except ValueError:  # its variable has no value yet
        return ()


def _library_name(function: Callable[..., object]) -> str | None:
    """The name under which a library's module has this very function, if one does."""
    name = getattr(function, "__name__", "")
    for module in (getattr(function, "__module__", ""), "jax.numpy"):  # JAX's ufuncs do not say where they are
        if _is_fixed(module) and getattr(sys.modules.get(module), "__dict__", {}).get(name) is function:
            return f"{module}.{name}"
    return None


def _is_fixed(module: str | None) -> bool:
    return module is not None and module.partition(".")[0] in _FIXED_PACKAGES


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")
