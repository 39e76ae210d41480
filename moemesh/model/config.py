"""Typed access to a checkpoint's config.json."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial

from moemesh import checks
from moemesh.errors import CheckpointError, InputError, brief
from moemesh.type_aliases import Json

MAX_LAYERS = 1024
MAX_SIZE = 2**24  # of any width, and of the vocabulary
MAX_NUMBER = 1e30


@dataclass(frozen=True)
class Config:
    """A JSON object whose getters check what they read, and raise errors that name the file and the field.

    A getter takes a field's spellings and reads the first that is set. A field with no default is required.
    """

    fields: Mapping[str, Json]
    origin: str = "config.json"  # what messages call it
    implied: frozenset[str] = frozenset()  # the fields that hold a family's default, because the file has none

    def has(self, name: str) -> bool:
        """Whether a field is set. One that is null is not."""
        return self.fields.get(name) is not None

    def integer(self, *names: str, default: int | None = None, low: int = 1, high: int = MAX_SIZE) -> int:
        def check(name: str, value: object) -> int:
            return checks.integer(name, _as_int_if_whole(value), low, high)

        return self._read(names, default, check)

    def number(self, *names: str, default: float | None = None, low: float = 0, high: float = MAX_NUMBER) -> float:
        return self._read(names, default, partial(checks.number, low=low, high=high))

    def positive(self, *names: str, default: float | None = None) -> float:
        return self._read(names, default, partial(checks.number, low=0, high=MAX_NUMBER, above=True))

    def flag(self, *names: str, default: bool) -> bool:
        """Reads a boolean. As in transformers, null is false, so `default` is only for a field that is absent."""
        is_present = any(name in self.fields for name in names)
        when_unset = False if is_present else default
        return self._read(names, when_unset, checks.flag)

    def choice(self, *names: str, among: Collection[str], default: str | None = None) -> str:
        return self._read(names, default, lambda name, value: checks.choice(name, value, among))

    def integers(self, name: str) -> list[int]:
        """Reads a list of integers, or a single one. It is empty when unset."""

        def check(name: str, value: object) -> list[int]:
            items = value if isinstance(value, list) else [value]
            return [checks.integer(name, _as_int_if_whole(item), 0) for item in items]

        return self._read([name], [], check)

    def strings(self, name: str) -> list[str]:
        """Reads a list of strings, which is empty when unset."""

        def check(name: str, value: object) -> list[str]:
            if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
                raise InputError(f"{name} must be a list of strings, not {brief(value)}")
            return value

        return self._read([name], [], check)

    def per_layer(self, name: str, *, among: Collection[str]) -> list[str]:
        """Reads a list that has one of `among` for each layer."""
        kinds = self.strings(name)
        if len(kinds) != len(self.layers):
            raise self.error(f"{name} has {len(kinds)} entries for {len(self.layers)} layers")
        for kind in kinds:
            Config({name: kind}, self.origin).choice(name, among=among)
        return list(kinds)

    def section(self, *names: str) -> "Config":
        """Reads a nested object, which is empty when unset."""

        def check(name: str, value: object) -> Config:
            if not isinstance(value, Mapping):
                raise InputError(f"{name} must be an object, not {brief(value)}")
            return Config(value, f"{self.origin}, {name}")

        return self._read(names, Config({}, self.origin), check)

    def text_model(self) -> "Config":
        """The text model's fields. A multimodal config nests them, but may leave a few of them outside."""
        fields = dict(self.fields)
        for name, value in self.section("text_config").fields.items():
            if value is not None or not self.has(name):
                fields[name] = value
        return Config(fields, self.origin)

    def with_defaults(self, **defaults: object) -> "Config":
        """Adds the fields that are absent. One that is null stays unset: transformers gives null a meaning."""
        added = defaults.keys() - self.fields.keys()
        return Config({**defaults, **self.fields}, self.origin, self.implied | added)

    def overriding(self, **fields: object) -> "Config":
        """Sets these fields, in a nested text model too."""
        changed = {**self.fields, **fields}
        if self.has("text_config"):
            changed["text_config"] = {**self.section("text_config").fields, **fields}
        return replace(self, fields=changed)

    def require(self, **supported: object) -> None:
        """Refuses any of these fields that is set to another value, so that no feature is ignored."""
        for name, value in supported.items():
            if self.has(name) and self.fields[name] != value:
                raise self.error(f"{name}={brief(self.fields[name])} is not supported; only {value!r} is")

    def error(self, problem: str) -> CheckpointError:
        """An error that names this file, for the caller to raise."""
        return CheckpointError(f"{self.origin}: {problem}")

    @property
    def layers(self) -> range:
        return range(self.integer("num_hidden_layers", high=MAX_LAYERS))

    @property
    def max_positions(self) -> int:
        return self.integer("max_position_embeddings", high=2**31 - 1)

    def _read[T](self, names: Collection[str], default: T | None, check: Callable[[str, object], T]) -> T:
        for name in names:
            if self.has(name):
                try:
                    return check(name, self.fields[name])
                except InputError as error:
                    raise self.error(str(error)) from None

        if default is None:
            raise self.error(f"{' or '.join(names)} is missing")
        return default


def _as_int_if_whole(value: object) -> object:
    """Some configs write an integer as 4096.0."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value
