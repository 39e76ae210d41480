"""Typed access to a checkpoint's config.json."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from moemesh import checks
from moemesh.errors import CheckpointError, InputError, brief

MAX_LAYERS = 1024
MAX_SIZE = 2**24  # of any width, and of the vocabulary


@dataclass(frozen=True)
class Config:
    """Each getter takes a field's spellings and reads the first that is set. No default means required."""

    fields: Mapping[str, Any]
    origin: str = "config.json"
    implied: frozenset[str] = frozenset()  # the fields that hold a family's default, because the file has none

    def has(self, name: str) -> bool:
        return self.fields.get(name) is not None

    def integer(self, *names: str, default: int | None = None, low: int = 1, high: int = MAX_SIZE) -> int:
        return self._read(names, default, lambda name, value: checks.integer(name, _whole(value), low, high))

    def number(self, *names: str, default: float | None = None, low: float = 0, high: float = 1e30) -> float:
        return self._read(names, default, lambda name, value: checks.number(name, value, low, high))

    def positive(self, *names: str, default: float | None = None) -> float:
        return self._read(names, default, lambda name, value: checks.number(name, value, 0, 1e30, above=True))

    def flag(self, *names: str, default: bool) -> bool:
        """As in transformers, null is false."""
        is_null = any(name in self.fields for name in names)
        return self._read(names, False if is_null else default, checks.flag)

    def choice(self, *names: str, among: Collection[str], default: str | None = None) -> str:
        return self._read(names, default, lambda name, value: checks.choice(name, value, among))

    def integers(self, name: str) -> list[int]:
        """A list of integers, or a single one; empty when unset."""

        def check(name: str, values: Any) -> list[int]:
            return [checks.integer(name, _whole(n), 0) for n in (values if isinstance(values, list) else [values])]

        return self._read([name], [], check)

    def strings(self, name: str) -> list[str]:
        """Empty when unset."""

        def check(name: str, values: Any) -> list[str]:
            if not isinstance(values, list) or not all(isinstance(value, str) for value in values):
                raise InputError(f"{name} must be a list of strings, not {brief(values)}")
            return values

        return self._read([name], [], check)

    def per_layer(self, name: str, *, among: Collection[str]) -> list[str]:
        if len(kinds := self.strings(name)) != len(self.layers):
            raise self.error(f"{name} has {len(kinds)} entries for {len(self.layers)} layers")
        return [Config({name: kind}, self.origin).choice(name, among=among) for kind in kinds]

    def text_model(self) -> "Config":
        """A multimodal config nests its text model's fields, but may leave a few of them outside."""
        inner = {k: v for k, v in self.section("text_config").fields.items() if v is not None or not self.has(k)}
        return Config({**self.fields, **inner}, self.origin)

    def section(self, *names: str) -> "Config":
        """A nested object; empty when unset."""

        def check(name: str, value: Any) -> Config:
            if not isinstance(value, Mapping):
                raise InputError(f"{name} must be an object, not {brief(value)}")
            return Config(value, f"{self.origin}, {name}")

        return self._read(names, Config({}, self.origin), check)

    def with_defaults(self, **defaults: Any) -> "Config":
        """A field that is null stays unset: transformers gives null a meaning of its own."""
        implied = self.implied | (defaults.keys() - self.fields.keys())
        return Config({**defaults, **self.fields}, self.origin, implied)

    def overriding(self, **fields: Any) -> "Config":
        """Sets these fields, in a nested text model too."""
        changed = {**self.fields, **fields}
        if self.has("text_config"):
            changed["text_config"] = {**self.section("text_config").fields, **fields}
        return replace(self, fields=changed)

    def require(self, **supported: Any) -> None:
        """Refuses any of these fields that is set to another value, so that no feature is ignored."""
        for name, value in supported.items():
            if self.has(name) and self.fields[name] != value:
                raise self.error(f"{name}={brief(self.fields[name])} is not supported; only {value!r} is")

    def error(self, problem: str) -> CheckpointError:
        return CheckpointError(f"{self.origin}: {problem}")

    @property
    def layers(self) -> range:
        return range(self.integer("num_hidden_layers", high=MAX_LAYERS))

    @property
    def max_positions(self) -> int:
        return self.integer("max_position_embeddings", high=2**31 - 1)

    def _read[T](self, names: Collection[str], default: T | None, check: Callable[[str, Any], T]) -> T:
        name = next(filter(self.has, names), None)
        if name is None:
            if default is None:
                raise self.error(f"{' or '.join(names)} is missing")
            return default
        try:
            return check(name, self.fields[name])
        except InputError as error:
            raise self.error(str(error)) from None


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value
