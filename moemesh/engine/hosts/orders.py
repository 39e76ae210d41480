"""What process 0 tells the other processes to do.

Every process must launch the same programs in the same order. So each thing that the devices do is an order, which
process 0 sends to the others before it does the same itself. `Executor.execute` carries them out.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from moemesh.engine.hosts.host_copies import HostCopy

# The kinds of change to a running model. `LiveWeights` stages and commits them.


@dataclass(frozen=True)
class UpdateFromFiles:
    """Replaces weights with those of a checkpoint."""

    source: str  # a folder, hub id or URL


@dataclass(frozen=True)
class ArrayType:
    """Describes an array that only process 0 has."""

    dtype: str
    shape: list[int]


@dataclass(frozen=True)
class UpdateFromArrays:
    """Replaces weights with arrays in memory, which have the names of a checkpoint's tensors."""

    on_host: dict[str, np.ndarray]
    on_devices: dict[str, ArrayType]  # JAX arrays travel between the devices, and never through a socket


@dataclass(frozen=True)
class LoadAdapter:
    """Loads an adapter, in place of any that has its name."""

    name: str
    source: str  # a folder, hub id or URL


@dataclass(frozen=True)
class LoadAdapterArrays:
    """As `LoadAdapter`, from a trainer's arrays, which only process 0 has."""

    name: str
    arrays: dict[str, ArrayType]  # by "MODULE.a" and "MODULE.b"
    alpha: float


@dataclass(frozen=True)
class UnloadAdapter:
    """Removes the adapter of this name."""

    name: str


@dataclass(frozen=True)
class BeginRebalance:
    """Makes room for experts to move. `MoveExperts` orders follow it."""


type Change = UpdateFromFiles | UpdateFromArrays | LoadAdapter | LoadAdapterArrays | UnloadAdapter | BeginRebalance

# The orders.


@dataclass(frozen=True)
class RunForward:
    """Starts a step's forward pass."""

    bucket_index: int
    packed_input: np.ndarray  # int32 [rows, words], from `pack_step`
    gathers: bool  # whether process 0 needs the activations of all hosts
    resolves_runs: bool = False  # if so the input is from `pack_runs`, and `AcceptRuns` must end the step


@dataclass(frozen=True)
class RunSampler:
    """Samples from the logits of the latest forward pass."""

    stages: int  # the value of a `Stages`
    biases: np.ndarray | None  # from `pack_biases`
    banned: np.ndarray | None  # from `pack_banned`


@dataclass(frozen=True)
class AcceptRuns:
    """Ends the runs of the latest step after their kept guesses, and has any drafter make the next ones."""

    cuts: np.ndarray | None  # from `pack_cuts`
    depth: int  # the most guesses that any sequence is to get
    guessing: int = 0  # the most sequences of one data row that are to get any
    is_greedy: bool = False  # whether all of those are


@dataclass(frozen=True)
class FeedDrafter:
    """Adds tokens to the drafter's cache: chunks for a draft model, or for a head the latest step, without runs."""

    bucket_index: int = 0  # among the draft model's own
    packed_input: np.ndarray | None = None  # from `pack_step`


@dataclass(frozen=True)
class CopyRequestSlots:
    """Makes one `RequestSlotCopy` in each data row."""

    packed_copies: np.ndarray  # int32 [rows, 2 + pages of a sequence]


@dataclass(frozen=True)
class ComputeLogits:
    """Runs the output head alone."""

    hidden: np.ndarray  # float32 [rows, HEAD_ROWS, hidden]


@dataclass(frozen=True)
class ComputeScores:
    """Runs the output head, and scores the token that follows each state. The fields are those of `GivenTokens`."""

    hidden: np.ndarray  # float32 [rows, HEAD_ROWS, hidden]
    token_ids: np.ndarray  # int32 [rows, HEAD_ROWS]
    temperatures: np.ndarray  # float32 [rows, HEAD_ROWS]
    vocab_sizes: np.ndarray  # int32 [rows, HEAD_ROWS]


@dataclass(frozen=True)
class WarmUp:
    """Compiles every program."""


@dataclass(frozen=True)
class StageChange:
    """Reads and checks a change, without applying it. Each follower answers with a `StageReply`."""

    ticket: int  # the reply repeats it
    change: Change
    hub_commit: str | None  # the one that process 0 found, if the change's source is a hub id


@dataclass(frozen=True)
class CommitChange:
    """Applies the staged change."""


@dataclass(frozen=True)
class DiscardChange:
    """Frees what the staged change holds, whether or not it was committed."""


@dataclass(frozen=True)
class MoveExperts:
    """Gives some layers their rows of a new placement."""

    layers: list[int]
    physical_to_logical: np.ndarray  # int [layers, slots]


@dataclass(frozen=True)
class SetSleep:
    """Frees or restores the cache and the weights, where they are not so yet. Followers answer with a `StageReply`."""

    ticket: int  # the reply repeats it
    frees_cache: bool
    offloads_weights: bool


@dataclass(frozen=True)
class CallModel:
    """Runs a call of `engine.model`, or with `cotangents` its backward pass."""

    inputs: list[np.ndarray | None]  # the fields of `Inputs`
    wanted: dict[str, Any]  # the fields of `Wanted`
    sampled_vocab: int
    factors: dict[str, list[ArrayType]]  # an adapter's a and b, by `Matrix.name`
    cotangents: list[ArrayType]


type Order = (
    RunForward
    | RunSampler
    | AcceptRuns
    | FeedDrafter
    | CopyRequestSlots
    | ComputeLogits
    | ComputeScores
    | WarmUp
    | StageChange
    | CommitChange
    | DiscardChange
    | MoveExperts
    | SetSleep
    | CallModel
    | HostCopy
)
