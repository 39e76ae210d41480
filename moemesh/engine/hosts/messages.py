"""Everything that travels between processes, and its form in bytes.

A message is a line of JSON, followed by the bytes of the arrays that it mentions. Nothing is pickled, and only the
classes of `WIRE_CLASSES` can be built from it.
"""

import io
import json
from dataclasses import dataclass
from typing import TypeAliasType, get_args

import numpy as np

from moemesh.engine.hosts.orders import ArrayType, Change, Order
from moemesh.type_aliases import Json, JsonObject


@dataclass(frozen=True)
class Hello:
    """A follower's first message."""

    process: int


@dataclass(frozen=True)
class Gathered:
    """A follower's own value for `Cluster.gather`, or the leader's answer with those of all processes."""

    values: list[Json]


@dataclass(frozen=True)
class StageReply:
    """A follower's answer to `StageChange`."""

    ticket: int
    error: str | None  # why it could not stage the change
    samples: dict[str, int]  # checksums of the files that it read, as in `Checkpoint.samples`


@dataclass(frozen=True)
class CaughtUp:
    """A follower has reached `Cluster.wait_for_followers`."""


@dataclass(frozen=True)
class Copied:
    """A follower is through with the host cache's copies, up to this one."""

    ticket: int


@dataclass(frozen=True)
class Closed:
    """The sender's engine has closed, and it sends nothing more."""


@dataclass(frozen=True)
class Lost:
    """A process has failed or died, so the job must end."""

    reason: str


type Message = Order | Hello | Gathered | StageReply | CaughtUp | Copied | Closed | Lost


def classes_of(union: TypeAliasType | type) -> list[type]:
    """The members of a union, with those of any union inside it."""
    if not isinstance(union, TypeAliasType):
        return [union]
    classes = []
    for member in get_args(union.__value__):
        classes += classes_of(member)
    return classes


WIRE_CLASSES = {cls.__name__: cls for cls in (*classes_of(Message), *classes_of(Change), ArrayType)}


def encode(message: Message) -> bytes:
    arrays: list[np.ndarray] = []

    def to_json(value: object) -> JsonObject:
        if isinstance(value, np.ndarray):
            arrays.append(value)
            return {"__array__": value.dtype.name, "shape": value.shape}
        name = type(value).__name__
        if WIRE_CLASSES.get(name) is not type(value):
            raise TypeError(f"a {name} cannot be sent to another process")
        return {"__class__": name, "fields": vars(value)}

    header = json.dumps(message, default=to_json).encode()
    contents = [array.tobytes() for array in arrays]
    return b"".join([header, b"\n", *contents])


def decode(encoded: bytes) -> Message:
    stream = io.BytesIO(encoded)

    def from_json(value: JsonObject) -> object:
        # A user chooses the keys of an update's dicts, but their values are never strings.
        if isinstance(value.get("__class__"), str):
            cls = WIRE_CLASSES[value["__class__"]]
            return cls(**value["fields"])
        if isinstance(value.get("__array__"), str):
            array = np.empty(value["shape"], value["__array__"])
            as_bytes = array.reshape(-1).view(np.uint8)
            stream.readinto(as_bytes.data)
            return array
        return value

    header = stream.readline()
    return json.loads(header, object_hook=from_json)
